//! Both kinds of token are presigned URLs that nobody ever requests. No I/O.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub const LIFETIME: Duration = Duration::from_secs(900);
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn msk(credentials: &Credentials, region: &str, now: SystemTime) -> Result<Secret, Fault> {
    let place = format!("kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
    let signed = presign(&place, "kafka-cluster", credentials, region, now)?;
    let url = format!("https://{signed}&User-Agent=outfall%2F{}", env!("CARGO_PKG_VERSION"));
    Ok(Secret::new(BASE64_URL_SAFE_NO_PAD.encode(url)))
}

pub fn rds(
    credentials: &Credentials,
    region: &str,
    now: SystemTime,
    (host, port): (&str, u16),
    user: &str,
) -> Result<Secret, Fault> {
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_ascii_lowercase() };
    let place = format!("{host}:{port}/?Action=connect&DBUser={}", utf8_percent_encode(user, RESERVED));
    presign(&place, "rds-db", credentials, region, now).map(Secret::new)
}

/// `place` is a URL without its scheme, and so is the result.
fn presign(
    place: &str,
    service: &str,
    credentials: &Credentials,
    region: &str,
    now: SystemTime,
) -> Result<String, Fault> {
    let attempt = || {
        let (mut settings, identity) = (SigningSettings::default(), credentials.clone().into());
        (settings.signature_location, settings.expires_in) = (SignatureLocation::QueryParams, Some(LIFETIME));
        let builder = SigningParams::builder().identity(&identity).region(region).name(service);
        let parameters = builder.time(now).settings(settings).build().ok()?.into();
        let url = format!("https://{place}");
        url.parse::<ureq::http::Uri>().ok().filter(|url| url.host().is_some_and(|host| !host.is_empty()))?;
        let request = SignableRequest::new("GET", url, std::iter::empty(), SignableBody::Bytes(&[])).ok()?;
        let mut query = sign(request, &parameters).ok()?.into_parts().0.into_parts().1;
        // The order in which AWS's own signers write them.
        query.sort_by_key(|(name, _)| (*name == "X-Amz-Signature", *name == "X-Amz-Security-Token", *name));
        let pairs =
            query.iter().map(|(name, value)| format!("&{name}={}", utf8_percent_encode(value, RESERVED)));
        Some(format!("{place}{}", pairs.collect::<String>()))
    };
    attempt().ok_or_else(|| {
        let cause = format!("could not sign a token for {service}: the server's name is not a host name");
        Fault::new(Code::AwsCredentials, cause, "Name the server by its AWS endpoint.")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(session_token: Option<&str>) -> Credentials {
        Credentials::new("AKIDEXAMPLE", "example-secret", session_token.map(str::to_owned), None, "test")
    }

    fn new_year() -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_767_225_600)
    }

    fn scope(service: &str) -> String {
        format!(
            "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=AKIDEXAMPLE%2F20260101%2Fus-east-1%2F{service}%2Faws4_request\
             &X-Amz-Date=20260101T000000Z&X-Amz-Expires=900&X-Amz-SignedHeaders=host"
        )
    }

    /// The signatures are from aws-msk-iam-sasl-signer-python, with its clock frozen.
    #[test]
    fn msk_tokens_equal_those_of_amazons_signer() {
        for (session_token, rest) in [
            (None, "X-Amz-Signature=73d575ba10561f2d15defe4df521c98e60ef40e4f625665db97f31b3374b411b"),
            (
                Some("tok/en+="),
                "X-Amz-Security-Token=tok%2Fen%2B%3D&X-Amz-Signature=64400315ae12050b1af2b5be704711d3a5dfc0e4b23b505f25e051dea0e3877a",
            ),
        ] {
            let token = msk(&keys(session_token), "us-east-1", new_year()).unwrap();
            let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.expose()).unwrap()).unwrap();
            let start = "https://kafka.us-east-1.amazonaws.com/?Action=kafka-cluster%3AConnect";
            let expected = format!("{start}&{}&{rest}", scope("kafka-cluster"));
            assert_eq!(url.split_once("&User-Agent=outfall").unwrap().0, expected);
        }
    }

    /// From botocore's `generate_db_auth_token`, with its clock frozen.
    #[test]
    fn rds_tokens_equal_those_of_botocore() {
        let host = "db.example.us-east-1.rds.amazonaws.com";
        for (session_token, user, encoded, rest) in [
            (
                None,
                "outfall",
                "outfall",
                "X-Amz-Signature=d332109e837379227d1cc39cbf4910e0ebcb4b559daa32ae66e846bb8a71595e",
            ),
            (
                Some("tok/en+="),
                "o u@é",
                "o%20u%40%C3%A9",
                "X-Amz-Security-Token=tok%2Fen%2B%3D&X-Amz-Signature=24de1adb61d8e6dce77f3d53a71f1b83f248cda28db13a09aa7027ea6ee1040b",
            ),
        ] {
            let token = rds(&keys(session_token), "us-east-1", new_year(), (host, 5432), user).unwrap();
            let expected = format!("{host}:5432/?Action=connect&DBUser={encoded}&{}&{rest}", scope("rds-db"));
            assert_eq!(token.expose(), expected);
        }
    }

    #[test]
    fn a_socket_folder_is_no_host_to_sign_for() {
        for host in ["/var/run/postgresql", "a b", ""] {
            assert!(rds(&keys(None), "us-east-1", new_year(), (host, 5432), "u").is_err(), "{host}");
        }
    }
}
