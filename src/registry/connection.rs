//! HTTP to a registry: its addresses, its logins, and what its refusals mean.

use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use outfall_kit::http::{agent_config, exchange};
use serde_json::Value;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig, TlsProvider};

use crate::support::credentials::{ReloadingSecret, is_loopback, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(20);
/// Every call is safe to repeat.
const TRIES: usize = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(300);
const MAX_REPLY_BYTES: u64 = 8 << 20;
const MAX_MESSAGE_CHARS: usize = 500;
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Nodes of one registry, which are tried in turn.
    pub urls: Vec<String>,
    /// Whether a run may register. Otherwise it only looks schemas up.
    pub registers: bool,
    pub basic: Option<(String, ReloadingSecret)>,
    pub token: Option<ReloadingSecret>,
    pub headers: Vec<(String, String)>,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub key_password: Option<ReloadingSecret>,
}

pub struct Connection {
    agent: ureq::Agent,
    settings: Settings,
}

pub struct Reply {
    pub status: u16,
    body: Vec<u8>,
}

impl Settings {
    pub fn warning(&self) -> Option<String> {
        let is_open = |url: &String| {
            url.parse::<ureq::http::Uri>()
                .is_ok_and(|uri| uri.scheme_str() == Some("http") && !uri.host().is_some_and(is_loopback))
        };
        ((self.basic.is_some() || self.token.is_some()) && self.urls.iter().any(is_open)).then(|| {
            "the registry's login crosses the network in the clear. Use https in `registry.url`.".into()
        })
    }

    /// Whether its address or its login holds this text.
    pub fn mentions(&self, text: &str) -> bool {
        let secrets =
            self.basic.iter().map(|(_, password)| password).chain(&self.token).chain(&self.key_password);
        secrets.map(ReloadingSecret::first).chain([&*format!("{self:?}")]).any(|part| part.contains(text))
    }

    fn tls(&self) -> Result<TlsConfig, String> {
        let own = |certificate: &openssl::x509::X509| {
            Certificate::from_der(&certificate.to_der().unwrap_or_default()).to_owned()
        };
        let roots = self.ca.as_ref().map(|path| tls::certificates("CA", path)).transpose()?;
        let roots = roots.map_or(RootCerts::PlatformVerifier, |all| {
            RootCerts::new_with_certs(&Vec::from_iter(all.iter().map(own)))
        });
        let mut config = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(roots);
        if let Some((certificate, key)) = &self.identity {
            let (chain, pem) = tls::CertifiedKey::read(
                certificate,
                key,
                self.key_password.as_ref().map(ReloadingSecret::get).as_ref(),
            )?
            .into_pkcs8();
            let key = PrivateKey::from_pem(&pem)
                .map_err(|_| tls::about("key", key, "holds a key of an unknown kind"))?;
            config = config
                .client_cert(Some(ClientCert::new_with_certs(&Vec::from_iter(chain.iter().map(own)), key)));
        }
        Ok(config.build())
    }
}

pub fn unavailable(doing: &str, why: &str) -> Fault {
    Fault::new(
        Code::RegistryUnavailable,
        format!("could not {doing}: {why}"),
        "Check `registry.url`, and that the registry is running.",
    )
}

pub fn shorten(text: &str) -> String {
    printable(String::from_iter(text.trim_end_matches('.').chars().take(MAX_MESSAGE_CHARS)).as_bytes())
}

impl Connection {
    pub fn new(settings: &Settings) -> Result<Connection, Fault> {
        let tls = settings
            .tls()
            .map_err(|why| Fault::new(Code::Tls, why, "Correct the files that [registry] names."))?;
        let config = agent_config()
            .tls_config(tls)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(TIMEOUT));
        Ok(Connection { agent: config.build().new_agent(), settings: settings.clone() })
    }

    /// `doing` completes "could not ...". An outage and a refused login are faults, and any other status is a reply.
    pub fn call(&self, doing: &str, method: &str, path: &str, body: Option<&Value>) -> Result<Reply, Fault> {
        let mut fault = Fault::internal("a call without a URL");
        for (number, url) in
            self.settings.urls.iter().cycle().take(self.settings.urls.len().max(TRIES)).enumerate()
        {
            std::thread::sleep(if number < self.settings.urls.len() { Duration::ZERO } else { RETRY_PAUSE });
            fault = match self.exchange(method, &format!("{url}{path}"), body) {
                Ok(Reply { status: status @ (401 | 403), .. }) => {
                    let fix = "Check the login under [registry], and its rights on this subject. With `register = false` it needs only to read.";
                    return Err(Fault::new(
                        Code::Registry,
                        format!("could not {doing}: the registry denies it with status {status}"),
                        fix,
                    ));
                }
                Ok(reply @ Reply { status: 408 | 429 | 500.., .. }) => unavailable(doing, &reply.complaint()),
                Ok(reply) => return Ok(reply),
                Err(ureq::Error::Http(_)) => Fault::new(
                    Code::Registry,
                    "a header for the registry is not legal in HTTP",
                    "Correct `token` or `headers` under [registry].",
                ),
                Err(error) if error.to_string().contains("certificate") => Fault::new(
                    Code::Tls,
                    format!("could not {doing}: {}", shorten(&error.to_string())),
                    "Under [registry], set `ca` to the registry's CA, and `certificate` and `key` if it wants a client's.",
                ),
                Err(error) => unavailable(doing, &shorten(&error.to_string())),
            };
        }
        Err(fault)
    }

    fn exchange(&self, method: &str, url: &str, body: Option<&Value>) -> Result<Reply, ureq::Error> {
        let Settings { basic, token, headers, .. } = &self.settings;
        let basic = basic.as_ref().map(|(user, password)| {
            format!("Basic {}", STANDARD.encode(format!("{user}:{}", password.get().expose())))
        });
        let login = basic.or(token.as_ref().map(|token| format!("Bearer {}", token.get().expose().trim())));
        let mut request = ureq::http::Request::builder()
            .method(method)
            .uri(url)
            .header("accept", format!("{MEDIA_TYPE}, application/json"));
        for (name, value) in headers
            .iter()
            .map(|(name, value)| (&**name, value))
            .chain(login.iter().map(|login| ("authorization", login)))
        {
            request = request.header(name, value);
        }
        if body.is_some() {
            request = request.header("content-type", MEDIA_TYPE);
        }
        let body = body.map(Value::to_string).unwrap_or_default();
        exchange(&self.agent, request, body, MAX_REPLY_BYTES).map(|(status, body)| Reply { status, body })
    }
}

impl Reply {
    fn complaint(&self) -> String {
        let message = serde_json::from_slice::<Value>(&self.body)
            .ok()
            .and_then(|body| Some(format!(" ({})", shorten(body["message"].as_str()?))));
        format!("the registry answers with status {}{}", self.status, message.unwrap_or_default())
    }

    pub fn value<T: serde::de::DeserializeOwned>(&self, doing: &str) -> Result<T, Fault> {
        let (code, fix) = match self.status {
            200 => {
                return serde_json::from_slice(&self.body)
                    .map_err(|_| unavailable(doing, "the answer is not a registry's"));
            }
            409 => (
                Code::Contract,
                format!(
                    "The change breaks the subject's level. `outfall contracts check {}` says how.",
                    Fault::FILE
                ),
            ),
            422 => {
                (Code::Contract, "Correct the schema, or check that the registry is not read-only.".into())
            }
            _ => (Code::Registry, "Check that `registry.url` leads straight to the registry's API.".into()),
        };
        Err(Fault::new(code, format!("could not {doing}: {}", self.complaint()), fix))
    }
}
