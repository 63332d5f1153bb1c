//! Fetches reports from the HTTP listener of a running worker, for `outfall status`.

use std::net::SocketAddr;
use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use serde::de::DeserializeOwned;

use crate::config::WorkerSettings;
use crate::support::credentials::{ReloadingSecret, tls};
use crate::support::http_client::{Authorization, Client, ErrorKind, Options, Reply, Request, Trust};

/// The time that a worker has to accept the connection, and again to start its reply.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: u64 = 8 * 1024 * 1024;

pub struct WorkerClient {
    client: Client,
    scheme: &'static str,
    address: SocketAddr,
}

impl WorkerClient {
    /// Returns `None` if the settings turn the listener off. With `--tls-cert`, the client uses HTTPS and
    /// trusts only that certificate.
    pub fn from_settings(settings: &WorkerSettings) -> Result<Option<WorkerClient>, Fault> {
        let Some(address) = settings.listen else { return Ok(None) };
        let mut options = Options::new(2 * STEP_TIMEOUT, MAX_REPLY_BYTES);
        options.connect_timeout = Some(STEP_TIMEOUT);
        options.reply_timeout = Some(STEP_TIMEOUT);
        if let Some(path) = &settings.tls_cert {
            let mut chain = tls::read_certificates("certificate", path).map_err(|cause| {
                Fault::new(Code::File, cause, "Give --tls-cert the worker's own certificate.")
            })?;
            options.trust = Trust::Pinned(chain.remove(0));
        }
        if let Some(token) = settings.api_token()? {
            // The token is not reloaded, because its file may be a pipe that can be read only once.
            options.authorization = Some(Authorization::Bearer(ReloadingSecret::fixed(token.initial())));
        }
        let scheme = if settings.tls_cert.is_some() { "https" } else { "http" };
        Ok(Some(WorkerClient { client: Client::new(options), scheme, address }))
    }

    /// Fetches the JSON at `path`. Returns `None` if that fails, and also logs a warning unless the reason is
    /// that nothing listens at the address.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let address = self.address;
        let request = Request::new("GET", &format!("{}://{address}{path}", self.scheme));
        let problem = match self.client.send(request).await {
            Ok(reply) => match parse(&reply) {
                Ok(value) => return Some(value),
                Err(problem) => problem,
            },
            Err(error) => match error.kind {
                ErrorKind::Unreachable => return None,
                ErrorKind::Certificate => "does not show the certificate of --tls-cert".into(),
                ErrorKind::TimedOut => "does not answer".into(),
                ErrorKind::IllegalRequest => {
                    "cannot be sent the API token, which is not legal in HTTP".into()
                }
                ErrorKind::Internal | ErrorKind::Other => {
                    format!("gives no usable HTTP reply ({error}; if it serves HTTPS, set --tls-cert)")
                }
            },
        };
        tracing::warn!("the listener at {address} {problem}, so this report omits the worker's live status");
        None
    }
}

/// An error completes the sentence "the listener ...".
fn parse<T: DeserializeOwned>(reply: &Reply) -> Result<T, String> {
    match reply.status {
        401 => Err("wants a token that OUTFALL_API_TOKEN does not hold".into()),
        403 => {
            let reason = reply.message().unwrap_or_else(|| "It gives no reason.".into());
            Err(format!("refuses the request ({})", printable(reason.as_bytes())))
        }
        _ => serde_json::from_slice(&reply.body).map_err(|_| "is not Outfall's, or is busy".into()),
    }
}
