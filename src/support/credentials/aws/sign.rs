//! Builds the login tokens for MSK and RDS, without any I/O.
//!
//! Each token is a URL that is presigned with AWS Signature Version 4. Outfall never requests that URL. It
//! sends the URL as its password, and the server checks the signature.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::support::urls;

pub const LIFETIME: Duration = Duration::from_secs(900);
/// The characters that Signature Version 4 requires to be percent-encoded.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn msk(credentials: &Credentials, region: &str, now: SystemTime) -> Result<Secret, Fault> {
    let target = format!("kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
    let signed = presign(&target, "kafka-cluster", credentials, region, now)?;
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
    let target = format!("{host}:{port}/?Action=connect&DBUser={}", utf8_percent_encode(user, RESERVED));
    presign(&target, "rds-db", credentials, region, now).map(Secret::new)
}

/// Appends the signature to `target`, which is a URL that has a query but no scheme.
fn presign(
    target: &str,
    service: &str,
    credentials: &Credentials,
    region: &str,
    now: SystemTime,
) -> Result<String, Fault> {
    let Some(signature) = signature_query(&format!("https://{target}"), service, credentials, region, now)
    else {
        let cause = format!("could not sign a token for {service}: the server's name is not a host name");
        return Err(Fault::new(Code::AwsCredentials, cause, "Name the server by its AWS endpoint."));
    };
    Ok(format!("{target}{signature}"))
}

/// Returns the query parameters that sign `url`, each preceded by `&`. Returns `None` if the URL is invalid.
fn signature_query(
    url: &str,
    service: &str,
    credentials: &Credentials,
    region: &str,
    now: SystemTime,
) -> Option<String> {
    if !urls::has_host(url) {
        return None;
    }
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFETIME);
    let identity = credentials.clone().into();
    let builder = SigningParams::builder().identity(&identity).region(region).name(service);
    let parameters = builder.time(now).settings(settings).build().ok()?.into();
    let request = SignableRequest::new("GET", url, std::iter::empty(), SignableBody::Bytes(&[])).ok()?;
    let (instructions, _signature) = sign(request, &parameters).ok()?.into_parts();
    let (_headers, mut query) = instructions.into_parts();
    // AWS's own signers sort by name, but put the security token and then the signature last.
    query.sort_by_key(|(name, _)| (*name == "X-Amz-Signature", *name == "X-Amz-Security-Token", *name));
    Some(
        query
            .iter()
            .map(|(name, value)| format!("&{name}={}", utf8_percent_encode(value, RESERVED)))
            .collect(),
    )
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

    /// The signatures are from botocore's `generate_db_auth_token`, with its clock frozen.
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
    fn a_token_is_refused_for_a_socket_folder_or_an_invalid_host() {
        for host in ["/var/run/postgresql", "a b", ""] {
            assert!(rds(&keys(None), "us-east-1", new_year(), (host, 5432), "u").is_err(), "{host}");
        }
    }
}
