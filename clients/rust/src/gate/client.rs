//! The HTTP client with which a gate fetches snapshots and sandboxes from the route map.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::http::{agent_config, escape, exchange, split_urls};
use super::settings::{Settings, SetupError};
use crate::snapshot::Snapshot;

const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const MAX_REPLY_BYTES: u64 = 64 << 20;

pub struct RouteMapClient {
    agent: ureq::Agent,
    /// The route map's instances. Requests go to the first, and an instance that fails moves to the back.
    urls: Vec<String>,
    service: String,
    token: Option<String>,
}

#[derive(Deserialize)]
pub struct Sandbox {
    #[serde(rename = "sandbox")]
    pub id: String,
    pub group: String,
    state: String,
}

#[derive(Deserialize)]
struct ErrorReply {
    message: String,
}

impl Sandbox {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.state, "closing" | "released")
    }
}

impl RouteMapClient {
    /// Validates the settings. Returns `None` for a baseline that has no route map.
    pub fn new(settings: &Settings, group: &str) -> Result<Option<RouteMapClient>, SetupError> {
        let Some(list) = &settings.routes_url else {
            if settings.sandbox.is_some() {
                let message = "a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX.";
                return Err(SetupError(message.into()));
            }
            return Ok(None);
        };
        let urls = split_urls(list);
        if !urls.iter().all(|url| is_base_url(url)) {
            return Err(SetupError(
                "OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.".into(),
            ));
        }
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|b| b.is_ascii_graphic())) {
            return Err(SetupError("OUTFALL_API_TOKEN must be printable ASCII without spaces.".into()));
        }
        Ok(Some(RouteMapClient {
            agent: agent_config().timeout_global(Some(TIMEOUT)).build().new_agent(),
            urls,
            service: settings.service.clone().unwrap_or_else(|| group.to_owned()),
            token: settings.token.clone(),
        }))
    }

    pub fn snapshot(&mut self, topic: &str) -> Result<Snapshot, String> {
        let service = self.service.clone();
        self.get(&format!("snapshot?topic={}", escape(topic)), |reply| {
            Snapshot::parse(reply, &service, topic)
        })
    }

    pub fn sandbox(&mut self, name: &str) -> Result<Sandbox, String> {
        self.get(&format!("sandboxes/{}", escape(name)), |reply| serde_json::from_slice(reply).ok())
    }

    /// Waits until the sandbox with this name or id is open or draining.
    ///
    /// A sandbox may be created shortly after its consumer starts, so this retries until `timeout`. It fails
    /// at once for the id of a sandbox that has ended, because ids are never reused.
    pub fn resolve(&mut self, name: &str, timeout: Duration) -> Result<Sandbox, SetupError> {
        let deadline = Instant::now() + timeout;
        loop {
            let (reason, is_permanent) = match self.sandbox(name) {
                Ok(found) if matches!(&*found.state, "open" | "draining") => return Ok(found),
                Ok(found) => (format!("it is {}", found.state), found.has_ended() && found.id == name),
                Err(reason) => (reason, false),
            };
            if is_permanent || Instant::now() >= deadline {
                let service = &self.service;
                return Err(SetupError(format!(
                    "cannot run as the sandbox {name:?} of {service:?}: {reason}. See `outfall sandbox list`."
                )));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Requests a path of this service. After any failure, the next request goes to the next instance.
    fn get<T>(&mut self, path: &str, parse: impl FnOnce(&[u8]) -> Option<T>) -> Result<T, String> {
        let url = format!("{}/v1/services/{}/{path}", self.urls[0], escape(&self.service));
        let mut request = ureq::http::Request::get(url);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let outcome = match exchange(&self.agent, request, String::new(), MAX_REPLY_BYTES) {
            Ok((200, body)) => {
                parse(&body).ok_or_else(|| "the reply is malformed, or does not match the request".to_owned())
            }
            Ok((status, body)) => {
                let message =
                    serde_json::from_slice(&body).map(|reply: ErrorReply| reply.message).unwrap_or_default();
                Err(format!("status {status} {message:?}"))
            }
            Err(error) => Err(error.to_string()),
        };
        if outcome.is_err() {
            self.urls.rotate_left(1);
        }
        outcome
    }
}

/// Whether this is an HTTP or HTTPS URL without credentials, a query or spaces.
fn is_base_url(url: &str) -> bool {
    let url = url.to_ascii_lowercase();
    let has_scheme = url.starts_with("http://") || url.starts_with("https://");
    has_scheme && !url.contains(['@', '?', ' '])
}
