//! Asks a worker's listener. One request of HTTP/1.0 to a pinned certificate is less code than
//! making a client library pin one.

use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use openssl::ssl::{Ssl, SslContext, SslMethod, SslVerifyMode};
use openssl::x509::X509;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use crate::config::WorkerSettings;
use crate::support::credentials::{ReloadingSecret, tls};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: u64 = 8 * 1024 * 1024;

pub struct WorkerClient {
    address: SocketAddr,
    token: Option<ReloadingSecret>,
    certificate: Option<X509>,
}

impl WorkerClient {
    /// `None`: the settings name no listener.
    pub fn of(settings: &WorkerSettings) -> Result<Option<WorkerClient>, Fault> {
        let Some(address) = settings.listen else { return Ok(None) };
        let read = |path| tls::certificates("certificate", path).map(|mut chain| chain.remove(0));
        let certificate = settings.tls_cert.as_deref().map(read).transpose();
        let certificate = certificate.map_err(|cause| {
            Fault::new(Code::File, cause, "Give --tls-cert the worker's own certificate.")
        })?;
        Ok(Some(WorkerClient { address, token: settings.api_token()?, certificate }))
    }

    /// `None` if nothing listens there, and with a warning if something does and gives no answer.
    pub async fn ask<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let socket = tokio::time::timeout(TIMEOUT, TcpStream::connect(self.address)).await.ok()?.ok()?;
        let talk = async {
            match &self.certificate {
                Some(pinned) => {
                    let stream =
                        secure(socket, pinned).await.ok_or("does not show the certificate of --tls-cert")?;
                    self.exchange(stream, path).await
                }
                None => self.exchange(socket, path).await,
            }
        };
        let answer = tokio::time::timeout(TIMEOUT, talk).await.unwrap_or(Err("does not answer".into()));
        answer
            .inspect_err(|why| {
                tracing::warn!(
                    "the listener at {} {why}, so this report lacks what only a worker knows",
                    self.address
                )
            })
            .ok()
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        mut socket: impl AsyncRead + AsyncWrite + Unpin,
        path: &str,
    ) -> Result<T, String> {
        let login = self
            .token
            .as_ref()
            .map_or(String::new(), |token| format!("Authorization: Bearer {}\r\n", token.first()));
        let (request, mut answer) =
            (format!("GET {path} HTTP/1.0\r\nHost: {}\r\n{login}\r\n", self.address), Vec::new());
        if socket.write_all(request.as_bytes()).await.is_ok() {
            let _ = socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await;
        }
        let answer = String::from_utf8_lossy(&answer);
        match (answer.get(9..12), answer.split_once("\r\n\r\n")) {
            (Some("401"), _) => Err("wants a token that OUTFALL_API_TOKEN does not hold".into()),
            (Some("403"), Some((_, body))) => {
                let reply: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
                let reason = reply["message"].as_str().unwrap_or("It gives no reason.");
                Err(format!("refuses the request ({})", printable(reason.as_bytes())))
            }
            (_, Some((_, body))) => {
                serde_json::from_str(body).map_err(|_| "is not Outfall's, or is busy".into())
            }
            (_, None) => Err("gives no answer in HTTP (for HTTPS, set --tls-cert)".into()),
        }
    }
}

async fn secure(socket: TcpStream, pinned: &X509) -> Option<SslStream<TcpStream>> {
    let mut context = SslContext::builder(SslMethod::tls_client()).ok()?;
    // The handshake proves that the peer has its certificate's key, and the comparison does the rest.
    context.set_verify(SslVerifyMode::NONE);
    let mut stream = SslStream::new(Ssl::new(&context.build()).ok()?, socket).ok()?;
    Pin::new(&mut stream).connect().await.ok()?;
    (stream.ssl().peer_certificate()? == *pinned).then_some(stream)
}
