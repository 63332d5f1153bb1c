//! The client for every HTTP request that Outfall sends: to a schema registry, a route map, Signadot,
//! Kafka Connect, AWS, an OAuth issuer or a worker.
//!
//! Every request has a timeout and a limit on the size of its reply. The client never follows a redirect,
//! so credentials go only to the URL that the caller named. Any HTTP status counts as a reply, because each
//! server gives statuses its own meaning. An error never holds a header's value or a body.

use std::error::Error as StdError;
use std::fmt;
use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::error::ErrorStack;
use openssl::x509::X509;
use tokio::runtime::{Handle, RuntimeFlavor};
use ureq::http::{self, HeaderMap};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Proxy, Timeout};

use super::credentials::{ReloadingSecret, tls};
use super::pinned_tls;

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Options {
    /// The time allowed for a whole request, from the DNS lookup to the last byte of the reply.
    pub timeout: Duration,
    /// The part of `timeout` that connecting may take, including the TLS handshake.
    pub connect_timeout: Option<Duration>,
    /// The part of `timeout` that the server may take to send the reply's headers.
    pub reply_timeout: Option<Duration>,
    pub max_reply_bytes: u64,
    /// Whether to use the proxy that environment variables such as `HTTPS_PROXY` name.
    pub uses_proxy: bool,
    pub trust: Trust,
    /// Not used with [`Trust::Pinned`].
    pub client_certificate: Option<ClientCertificate>,
    pub authorization: Option<Authorization>,
}

impl Options {
    /// Options for a direct connection that trusts the system's CAs and sends no credentials.
    pub fn new(timeout: Duration, max_reply_bytes: u64) -> Options {
        Options {
            timeout,
            connect_timeout: Some(DEFAULT_CONNECT_TIMEOUT),
            reply_timeout: None,
            max_reply_bytes,
            uses_proxy: false,
            trust: Trust::SystemCas,
            client_certificate: None,
            authorization: None,
        }
    }
}

/// Which server certificates the client accepts.
pub enum Trust {
    /// A certificate for the URL's host, issued by one of the system's CAs.
    SystemCas,
    /// A certificate for the URL's host, issued by one of these CAs. The system's CAs are not trusted.
    Cas(Vec<X509>),
    /// Only this certificate, whatever its host name, issuer or expiry date.
    Pinned(X509),
}

/// The certificate that the client presents for mutual TLS.
pub struct ClientCertificate(ClientCert);

impl ClientCertificate {
    /// Returns `None` if the key is of an unsupported kind.
    pub fn new(certified_key: tls::CertifiedKey) -> Option<ClientCertificate> {
        let key = PrivateKey::from_pem(&certified_key.key_as_pkcs8_pem().ok()?).ok()?;
        let chain: Vec<_> = certified_key.full_chain().map(to_ureq_certificate).collect();
        Some(ClientCertificate(ClientCert::new_with_certs(&chain, key)))
    }
}

/// The credentials for the `Authorization` header. The secret is reloaded for each request.
#[derive(Clone)]
pub enum Authorization {
    Basic {
        user: String,
        password: ReloadingSecret,
    },
    /// Basic authentication, with `user:password` as one secret.
    Login(ReloadingSecret),
    Bearer(ReloadingSecret),
}

impl Authorization {
    fn header_value(&self) -> String {
        match self {
            Authorization::Basic { user, password } => {
                format!("Basic {}", STANDARD.encode(format!("{user}:{}", password.get().expose())))
            }
            Authorization::Login(login) => format!("Basic {}", STANDARD.encode(login.get().expose().trim())),
            Authorization::Bearer(token) => format!("Bearer {}", token.get().expose().trim()),
        }
    }
}

pub struct Request {
    /// An illegal method, URL or header is remembered here, and reported when the request is sent.
    head: http::request::Builder,
    body: Vec<u8>,
}

impl Request {
    pub fn new(method: &str, url: &str) -> Request {
        Request { head: http::Request::builder().method(method).uri(url), body: Vec::new() }
    }

    pub fn header(self, name: &str, value: &str) -> Request {
        Request { head: self.head.header(name, value), ..self }
    }

    /// Sets the body. A GET request is always sent without one.
    pub fn body(self, body: impl Into<Vec<u8>>) -> Request {
        Request { body: body.into(), ..self }
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    /// The `message` field of a JSON body. Registries, Kafka Connect and Outfall all explain an error there.
    pub fn message(&self) -> Option<String> {
        let body: serde_json::Value = serde_json::from_slice(&self.body).ok()?;
        body["message"].as_str().map(str::to_owned)
    }
}

/// Clones of a client share their idle connections.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    max_reply_bytes: u64,
    authorization: Option<Authorization>,
}

impl Client {
    /// Does no I/O. The client connects when it sends its first request.
    pub fn new(options: Options) -> Client {
        let roots = match &options.trust {
            Trust::Cas(cas) => {
                RootCerts::new_with_certs(&Vec::from_iter(cas.iter().map(to_ureq_certificate)))
            }
            Trust::SystemCas | Trust::Pinned(_) => RootCerts::PlatformVerifier,
        };
        let tls = TlsConfig::builder()
            .provider(TlsProvider::NativeTls)
            .root_certs(roots)
            .client_cert(options.client_certificate.map(|certificate| certificate.0))
            .build();
        let proxy = if options.uses_proxy { Proxy::try_from_env() } else { None };
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(proxy)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(options.timeout))
            .timeout_connect(options.connect_timeout)
            .timeout_recv_response(options.reply_timeout)
            .build();
        let agent = match options.trust {
            Trust::Pinned(certificate) => pinned_tls::agent(config, certificate),
            Trust::SystemCas | Trust::Cas(_) => config.new_agent(),
        };
        Client { agent, max_reply_bytes: options.max_reply_bytes, authorization: options.authorization }
    }

    /// Sends the request on one of Tokio's blocking threads. Dropping the future does not cancel the request.
    pub async fn send(&self, request: Request) -> Result<Reply, Error> {
        let client = self.clone();
        match tokio::task::spawn_blocking(move || client.exchange(request)).await {
            Ok(outcome) => outcome,
            Err(_) => Err(Error { kind: ErrorKind::Internal, message: "the request was aborted".into() }),
        }
    }

    /// Sends the request on this thread. If this is one of Tokio's worker threads, its other tasks first move
    /// to another thread, so that a slow server cannot stall them.
    pub fn send_blocking(&self, request: Request) -> Result<Reply, Error> {
        if Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread) {
            tokio::task::block_in_place(|| self.exchange(request))
        } else {
            self.exchange(request)
        }
    }

    fn exchange(&self, mut request: Request) -> Result<Reply, Error> {
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", &authorization.header_value());
        }
        let request = request.head.body(request.body).map_err(ureq::Error::Http)?;
        let response = if request.method() == http::Method::GET {
            self.agent.run(request.map(|_body| ()))?
        } else {
            self.agent.run(request)?
        };
        let (head, mut body) = response.into_parts();
        let body = body.with_config().limit(self.max_reply_bytes).read_to_vec()?;
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }
}

fn to_ureq_certificate(certificate: &X509) -> Certificate<'static> {
    Certificate::from_der(&certificate.to_der().unwrap_or_default()).to_owned()
}

/// Why a request got no reply.
#[derive(Debug)]
pub struct Error {
    pub kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The method, the URL or a header is not legal in HTTP, so nothing was sent.
    IllegalRequest,
    /// No connection could be opened.
    Unreachable,
    /// The client rejected the server's certificate, or the server rejected or required the client's.
    Certificate,
    TimedOut,
    /// The thread that sent the request panicked, or the runtime is shutting down.
    Internal,
    /// For example, the connection broke, or the reply is too large or is not HTTP.
    Other,
}

impl From<ureq::Error> for Error {
    fn from(error: ureq::Error) -> Error {
        let kind = match &error {
            ureq::Error::Http(_) => ErrorKind::IllegalRequest,
            ureq::Error::HostNotFound
            | ureq::Error::ConnectionFailed
            | ureq::Error::Timeout(Timeout::Resolve | Timeout::Connect) => ErrorKind::Unreachable,
            ureq::Error::Io(cause) if is_failure_to_connect(cause) => ErrorKind::Unreachable,
            ureq::Error::Timeout(_) => ErrorKind::TimedOut,
            ureq::Error::Tls(_) => ErrorKind::Certificate,
            ureq::Error::NativeTls(cause) if is_caused_by_certificate(cause) => ErrorKind::Certificate,
            // In TLS 1.3 the server's verdict on a client certificate arrives after the handshake, at a read.
            ureq::Error::Io(cause) if is_caused_by_certificate(cause) => ErrorKind::Certificate,
            _ => ErrorKind::Other,
        };
        Error { kind, message: error.to_string() }
    }
}

fn is_failure_to_connect(error: &io::Error) -> bool {
    use io::ErrorKind::{AddrNotAvailable, ConnectionRefused, HostUnreachable, NetworkUnreachable};
    matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable | AddrNotAvailable)
}

fn is_caused_by_certificate(error: &(dyn StdError + 'static)) -> bool {
    std::iter::successors(Some(error), |error| (*error).source())
        .filter_map(|error| error.downcast_ref::<ErrorStack>())
        .any(tls::is_certificate_error)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {}

#[cfg(test)]
mod tests;
