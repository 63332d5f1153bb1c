//! The two questions that a gate asks of the route map.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{Settings, SetupError};
use crate::http::{agent_config, escape, exchange, split_urls};
use crate::snapshot::Snapshot;

const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const MAX_REPLY_BYTES: u64 = 64 << 20;

pub struct Client {
    agent: ureq::Agent,
    /// The first is the one to ask. One that fails goes to the back.
    urls: Vec<String>,
    service: String,
    token: Option<String>,
}

#[derive(Deserialize)]
pub struct Sandbox {
    pub sandbox: String,
    pub group: String,
    state: String,
}

#[derive(Deserialize)]
struct Refusal {
    message: String,
}

impl Sandbox {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.state, "closing" | "released")
    }
}

impl Client {
    /// `None`: a baseline without a route map.
    pub fn new(settings: &Settings, group: &str) -> Result<Option<Client>, SetupError> {
        let Some(list) = &settings.routes_url else {
            let why =
                "a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX.";
            return settings.sandbox.as_ref().map_or(Ok(None), |_| Err(SetupError(why.into())));
        };
        let urls = split_urls(list);
        if !urls.iter().all(|url| {
            ["http://", "https://"].iter().any(|scheme| url.to_ascii_lowercase().starts_with(scheme))
                && !url.contains(['@', '?', ' '])
        }) {
            return Err(SetupError(
                "OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.".into(),
            ));
        }
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|b| b.is_ascii_graphic())) {
            return Err(SetupError("OUTFALL_API_TOKEN is not one word of ASCII.".into()));
        }
        Ok(Some(Client {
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

    /// A name may be claimed a moment after its consumer starts. An id that has ended never comes back.
    pub fn resolve(&mut self, name: &str, timeout: Duration) -> Result<Sandbox, SetupError> {
        let deadline = Instant::now() + timeout;
        loop {
            let (why, is_final) = match self.sandbox(name) {
                Ok(found) if matches!(&*found.state, "open" | "draining") => return Ok(found),
                Ok(found) => (format!("it is {}", found.state), found.has_ended() && found.sandbox == name),
                Err(why) => (why, false),
            };
            if is_final || Instant::now() >= deadline {
                let service = &self.service;
                return Err(SetupError(format!(
                    "cannot run as the sandbox {name:?} of {service:?}: {why}. See `outfall sandbox list`."
                )));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn get<T>(&mut self, path: &str, parse: impl FnOnce(&[u8]) -> Option<T>) -> Result<T, String> {
        let mut request = ureq::http::Request::get(format!(
            "{}/v1/services/{}/{path}",
            self.urls[0],
            escape(&self.service)
        ));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let outcome = match exchange(&self.agent, request, String::new(), MAX_REPLY_BYTES) {
            Ok((200, body)) => parse(&body).ok_or_else(|| "the reply is not what was asked for".to_owned()),
            Ok((status, body)) => {
                let message =
                    serde_json::from_slice(&body).map(|refusal: Refusal| refusal.message).unwrap_or_default();
                Err(format!("status {status} {message:?}"))
            }
            Err(error) => Err(error.to_string()),
        };
        outcome.inspect_err(|_| self.urls.rotate_left(1))
    }
}
