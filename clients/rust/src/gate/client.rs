//! The HTTP client for the route map's API.

use std::fmt;
use std::time::{Duration, Instant};

use serde::Deserialize;
use ureq::http::{Method, Request, Uri};

use super::http::{agent_config, escape, exchange, split_urls};
use super::settings::{Settings, SetupError};
use crate::snapshot::Snapshot;

const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const MAX_REPLY_BYTES: u64 = 64 << 20;
const MAX_MESSAGE_CHARS: usize = 2000;
/// The status with which the route map refuses a sandbox whose baseline has a member without a gate.
const CONFLICT: u16 = 409;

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

pub enum RequestError {
    /// The route map answered with a status other than 200.
    Refused { status: u16, message: String },
    /// No answer arrived, or it could not be used.
    Failed(String),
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
        if settings.token.as_ref().is_some_and(|token| !is_graphic(token)) {
            return Err(SetupError("OUTFALL_API_TOKEN must be printable ASCII without spaces.".into()));
        }
        Ok(Some(RouteMapClient {
            agent: agent_config().timeout_global(Some(TIMEOUT)).build().new_agent(),
            urls,
            service: settings.service.clone().unwrap_or_else(|| group.to_owned()),
            token: settings.token.clone(),
        }))
    }

    pub fn service(&self) -> &str {
        &self.service
    }

    pub fn snapshot(&mut self, topic: &str) -> Result<Snapshot, RequestError> {
        let service = self.service.clone();
        let path = format!("snapshot?topic={}", escape(topic));
        self.request(&path, None, |reply| Snapshot::parse(reply, &service, topic))
    }

    pub fn sandbox(&mut self, name: &str) -> Result<Sandbox, RequestError> {
        self.request(&format!("sandboxes/{}", escape(name)), None, parse_sandbox)
    }

    /// Waits until the sandbox with this name or id is open or draining.
    ///
    /// A sandbox may be created shortly after its consumer starts, so this retries until `timeout`. It fails
    /// at once for the id of a sandbox that has ended, because ids are never reused. It also fails at once if
    /// `baseline_group` has a member without a gate, which would handle the sandbox's records too.
    pub fn resolve(
        &mut self,
        name: &str,
        baseline_group: &str,
        timeout: Duration,
    ) -> Result<Sandbox, SetupError> {
        let deadline = Instant::now() + timeout;
        let path = format!("sandboxes/{}?baseline_group={}", escape(name), escape(baseline_group));
        let lead = format!("cannot run as the sandbox {name:?} of {:?}", self.service);
        let give_up = |reason: String| SetupError(format!("{lead}: {reason}. See `outfall sandbox list`."));
        loop {
            let reason = match self.request(&path, None, parse_sandbox) {
                Ok(found) if matches!(&*found.state, "open" | "draining") => return Ok(found),
                Ok(found) if found.has_ended() && found.id == name => {
                    return Err(give_up(format!("it is {}", found.state)));
                }
                Ok(found) => format!("it is {}", found.state),
                Err(RequestError::Refused { status: CONFLICT, message }) => {
                    return Err(SetupError(format!("{lead}: {message}")));
                }
                Err(error) => error.to_string(),
            };
            if Instant::now() >= deadline {
                return Err(give_up(reason));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Reports that the sandbox had `count` parked events at a time of its database's clock.
    #[cfg(all(feature = "kafka", feature = "postgres"))]
    pub fn report_parked(&mut self, sandbox: &str, count: i64, as_of_us: i64) -> Result<(), RequestError> {
        let report = serde_json::json!({ "count": count, "as_of": as_of_us }).to_string();
        self.request(&format!("sandboxes/{}/parked", escape(sandbox)), Some(report), |_| Some(()))
    }

    /// Requests a path of this service, with a POST if there is a `json` body and otherwise with a GET. After any
    /// failure, the next request goes to the next instance.
    fn request<T>(
        &mut self,
        path: &str,
        json: Option<String>,
        parse: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, RequestError> {
        let mut request =
            Request::get(format!("{}/v1/services/{}/{path}", self.urls[0], escape(&self.service)));
        if json.is_some() {
            request = request.method(Method::POST).header("content-type", "application/json");
        }
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let outcome = match exchange(&self.agent, request, json.unwrap_or_default(), MAX_REPLY_BYTES) {
            Ok((200, body)) => parse(&body).ok_or_else(|| {
                RequestError::Failed("the reply is malformed, or does not match the request".into())
            }),
            Ok((status, body)) => Err(RequestError::Refused { status, message: error_message(&body) }),
            Err(error) => Err(RequestError::Failed(error.to_string())),
        };
        if outcome.is_err() {
            self.urls.rotate_left(1);
        }
        outcome
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RequestError::Refused { status, message } => write!(f, "status {status} {message:?}"),
            RequestError::Failed(reason) => f.write_str(reason),
        }
    }
}

fn parse_sandbox(reply: &[u8]) -> Option<Sandbox> {
    serde_json::from_slice(reply).ok()
}

/// Returns the message of an error reply as one line of limited length. It is empty if the reply has none.
fn error_message(body: &[u8]) -> String {
    let message = serde_json::from_slice(body).map(|reply: ErrorReply| reply.message).unwrap_or_default();
    message.chars().take(MAX_MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Whether this is an HTTP or HTTPS URL with a host, and without credentials, a query or a fragment.
fn is_base_url(url: &str) -> bool {
    let Ok(parsed) = url.parse::<Uri>() else { return false };
    let Some(authority) = parsed.authority() else { return false };
    // `Uri` accepts any text as a port, and then reports that there is none.
    let has_valid_port = authority.port_u16().is_some() || authority.as_str() == authority.host();
    matches!(parsed.scheme_str(), Some("http" | "https"))
        && !authority.host().is_empty()
        && has_valid_port
        && is_graphic(url)
        && !url.contains(['@', '?', '#'])
}

/// Whether the text is not empty, and has only printable ASCII characters other than the space.
fn is_graphic(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic())
}
