//! JSON over HTTP: to a route map, and to Signadot's route server.

use std::time::Duration;

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::{printable, quoted};
use outfall_kit::http::{agent_config, exchange, split_urls};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::support::credentials::ReloadingSecret;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Remote {
    agent: ureq::Agent,
    /// Replicas, which are tried in turn.
    urls: Vec<String>,
    token: Option<ReloadingSecret>,
}

impl Remote {
    /// `list` is one URL, or several with commas between them.
    pub fn new(list: &str, token: Option<ReloadingSecret>, timeout: Duration) -> Result<Remote, Fault> {
        let urls = split_urls(list);
        let is_url = |url: &String| {
            url.parse::<ureq::http::Uri>().is_ok_and(|uri| {
                matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['@', '?'])
            })
        };
        if !urls.iter().all(is_url) {
            return Err(Fault::new(
                Code::File,
                "a route server's address is not a plain URL",
                "Write it like http://routes:8084. A token goes in OUTFALL_API_TOKEN.",
            ));
        }
        Ok(Remote {
            agent: agent_config()
                .timeout_connect(Some(CONNECT_TIMEOUT))
                .timeout_global(Some(timeout))
                .build()
                .new_agent(),
            urls,
            token,
        })
    }

    /// With a body it is a POST, which must be safe to repeat.
    pub async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        path: String,
        body: Option<Value>,
    ) -> Result<T, Fault> {
        let remote = self.clone();
        let call = move || {
            let mut outcome = Err(Fault::internal("a call without a URL"));
            for url in &remote.urls {
                outcome = remote.exchange(url, &path, body.as_ref());
                if !outcome.as_ref().is_err_and(|fault| fault.class == Class::Retry) {
                    break;
                }
            }
            outcome
        };
        tokio::task::spawn_blocking(call).await.map_err(|_| Fault::internal("a call to a route server"))?
    }

    fn exchange<T: DeserializeOwned>(&self, url: &str, path: &str, body: Option<&Value>) -> Result<T, Fault> {
        let failed = |code, why: &str, fix| {
            Fault::new(code, format!("{} {}", quoted(url), printable(why.as_bytes())), fix)
        };
        let unavailable = |why: &str| {
            failed(Code::RouteMapUnavailable, why, "Check the URL, and that the server is running.")
        };
        let mut request = ureq::http::Request::builder().uri(format!("{url}{path}"));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {}", token.get().expose()));
        }
        if body.is_some() {
            request = request.method("POST").header("content-type", "application/json");
        }
        let reply =
            exchange(&self.agent, request, body.map(Value::to_string).unwrap_or_default(), MAX_REPLY_BYTES);
        let (status, text) = reply.map_err(|error| match error {
            ureq::Error::Http(_) => Fault::internal("the making of a request"),
            error => unavailable(&format!("does not answer: {error}")),
        })?;
        match (status, serde_json::from_slice::<Fault>(&text)) {
            (200, _) => {
                serde_json::from_slice(&text).map_err(|_| unavailable("gave a reply of the wrong shape"))
            }
            (_, Ok(fault)) => Err(Fault {
                cause: printable(fault.cause.as_bytes()),
                fix: printable(fault.fix.as_bytes()),
                ..fault
            }),
            (401 | 403, _) => {
                let reply: Value = serde_json::from_slice(&text).unwrap_or_default();
                let fix = match reply["message"].as_str() {
                    Some(reason) if status == 403 => printable(reason.as_bytes()),
                    _ => "Set the same OUTFALL_API_TOKEN here and for the route map.".into(),
                };
                let cause = format!("{} refuses the request with status {status}", quoted(url));
                Err(Fault::new(Code::File, cause, fix))
            }
            _ => Err(unavailable(&format!("answered with status {status}"))),
        }
    }
}
