//! Asks an issuer's token endpoint for an access token.

use std::path::Path;
use std::time::{Duration, SystemTime};

use openssl::x509::X509;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};

use super::reply::{self, IssuedToken, UNAVAILABLE_FIX};
use crate::support::credentials::{ReloadingSecret, key_store};
use crate::support::http_client::{self, Authorization, ErrorKind, Options, Request, Trust};
use crate::support::urls;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 256 * 1024;
const TRUST_FIX: &str = "https.ca.location must hold the root CA of the issuer, whose certificate must name the URL's host. \
    In a Debezium config, that is the trust store in sasl.jaas.config.";

/// The secrets and the files are read again for each request.
pub struct Settings {
    pub token_url: String,
    pub client_id: ReloadingSecret,
    pub client_secret: ReloadingSecret,
    /// Whether the id and the secret are form-encoded in the `Authorization` header. RFC 6749 asks for that, but
    /// Kafka's clients do not do it by default, and not every issuer decodes them.
    pub encodes_credentials: bool,
    pub scope: Option<String>,
    pub audience: Option<String>,
    pub cas: IssuerCas,
}

/// The CAs that may have signed the issuer's certificate.
pub enum IssuerCas {
    System,
    /// A trust store in any format that [`key_store`] reads.
    File {
        path: String,
        password: ReloadingSecret,
    },
    Pem(ReloadingSecret),
}

pub async fn fetch(settings: &Settings) -> Result<IssuedToken, Fault> {
    // The rest of the URL is left out of messages, because it can hold a key.
    let host = urls::host(&settings.token_url).unwrap_or_default();
    let failed = |fault: Fault| Fault {
        cause: format!("could not get an OAuth token from {}: {}", quoted(&host), fault.cause),
        ..fault
    };
    let trust = read_trust(&settings.cas).map_err(|why| failed(Fault::new(Code::Tls, why, TRUST_FIX)))?;
    let client = http_client::Client::new(Options {
        // A proxy could read a request without TLS, and cannot reach this machine's loopback address.
        uses_proxy: urls::is_https(&settings.token_url) && !urls::is_loopback(&host),
        trust,
        authorization: Some(authorization(settings)),
        ..Options::new(TIMEOUT, MAX_REPLY_BYTES)
    });
    let request = Request::new("POST", &settings.token_url)
        .header("content-type", "application/x-www-form-urlencoded")
        .header("accept", "application/json")
        .body(form(settings));

    let sent_at = SystemTime::now();
    let reply = client.send(request).await.map_err(|error| failed(no_reply(&error)))?;
    reply::read(reply.status, &reply.body, sent_at).map_err(failed)
}

fn read_trust(cas: &IssuerCas) -> Result<Trust, String> {
    match cas {
        IssuerCas::System => Ok(Trust::SystemCas),
        IssuerCas::File { path, password } => {
            key_store::read_trusted(Path::new(path), password.get().expose()).map(Trust::Cas)
        }
        IssuerCas::Pem(text) => match X509::stack_from_pem(text.get().expose().as_bytes()) {
            Ok(certificates) if !certificates.is_empty() => Ok(Trust::Cas(certificates)),
            _ => Err("the text of its CAs does not hold certificates in PEM form".into()),
        },
    }
}

fn authorization(settings: &Settings) -> Authorization {
    let read = |secret: &ReloadingSecret| -> String {
        let secret = secret.get();
        let text = secret.expose().trim();
        if settings.encodes_credentials {
            form_urlencoded::byte_serialize(text.as_bytes()).collect()
        } else {
            text.to_owned()
        }
    };
    let password = ReloadingSecret::fixed(read(&settings.client_secret));
    Authorization::Basic { user: read(&settings.client_id), password }
}

fn form(settings: &Settings) -> String {
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.append_pair("grant_type", "client_credentials");
    for (name, value) in [("scope", &settings.scope), ("audience", &settings.audience)] {
        if let Some(value) = value {
            form.append_pair(name, value);
        }
    }
    form.finish()
}

fn no_reply(error: &http_client::Error) -> Fault {
    let cause = printable(error.to_string().as_bytes());
    match error.kind {
        ErrorKind::Certificate => Fault::new(Code::Tls, cause, TRUST_FIX),
        _ => Fault::new(Code::OauthUnavailable, cause, UNAVAILABLE_FIX),
    }
}
