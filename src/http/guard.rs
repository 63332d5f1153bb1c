//! Who may ask what. It stands before every route, and all but four are closed unless it opens them,
//! so a new route cannot be left open by mistake.
//!
//! Without a token, a listener on loopback admits only the user that it runs as, and root. Both can read
//! its credentials anyway.
//!
//! A web page is kept out in two ways. A browser says where a request comes from, and another origin is
//! refused. A page whose own name has been made to resolve to loopback counts as the same origin, but
//! it sends that name as `Host`, which is refused too unless a token is asked for.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use base64::Engine;
use openssl::sha::sha256;
use serde_json::json;
use tokio::net::TcpStream;

use super::peer;
use crate::support::credentials::ReloadingSecret;

pub const MAX_BODY_BYTES: usize = 1024 * 1024;
const ROOT_UID: u32 = 0;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Probes and scrapers have no token. These show no payload, key or setting.
const OPEN_PATHS: [&str; 4] = ["/health", "/health/live", "/health/ready", "/metrics"];
const ANSWER_HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

pub struct Guard {
    pub token: Option<ReloadingSecret>,
    pub is_on_loopback: bool,
    /// `None`: this process's user cannot be told from other users.
    pub own_uid: Option<u32>,
    pub local_reads: LocalReads,
}

/// Who may send GET and HEAD requests to a listener on loopback that has no token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LocalReads {
    /// The listener's own user and root, as for any other request.
    OwnerOnly,
    AnyUser,
}

/// The local user who opened a connection.
#[derive(Clone)]
pub enum Caller {
    User(u32),
    Unknown { why: String },
}

type Denial = (StatusCode, String);

pub async fn admit(
    State(guard): State<Arc<Guard>>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Response {
    let outcome = match guard.judge(&caller, request.method(), request.uri().path(), request.headers()) {
        Ok(()) => tokio::time::timeout(REQUEST_TIMEOUT, next.run(request))
            .await
            .map_err(|_| (StatusCode::REQUEST_TIMEOUT, "The request took more than 30 s.".into())),
        Err(refusal) => Err(refusal),
    };
    let mut response = outcome.unwrap_or_else(|(status, message)| {
        (status, Json(json!({ "error_code": status.as_u16(), "message": message }))).into_response()
    });
    let challenge = (response.status() == StatusCode::UNAUTHORIZED)
        .then_some(("www-authenticate", "Basic realm=\"outfall\""));
    for (name, value) in ANSWER_HEADERS.into_iter().chain(challenge) {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

impl Guard {
    pub fn identify(&self, connection: &TcpStream) -> Caller {
        if self.token.is_some() || !self.is_on_loopback {
            return Caller::Unknown { why: "this listener does not look users up".into() };
        }
        match peer::client_uid(connection) {
            Ok(uid) => Caller::User(uid),
            Err(error) => Caller::Unknown { why: error.to_string() },
        }
    }

    fn judge(&self, caller: &Caller, method: &Method, path: &str, headers: &HeaderMap) -> Result<(), Denial> {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let only_reads = [Method::GET, Method::HEAD].contains(method);
        let is_foreign = match (header("sec-fetch-site"), header("origin")) {
            (Some("same-origin" | "none"), _) => false,
            // A link that a person follows shows its answer to that person alone.
            (Some(_), _) => !(only_reads && header("sec-fetch-dest") == Some("document")),
            (None, Some(origin)) => origin
                .split_once("://")
                .zip(header("host"))
                .is_none_or(|((_, from), host)| !from.eq_ignore_ascii_case(host)),
            (None, None) => false,
        };
        if is_foreign {
            return Err((
                StatusCode::FORBIDDEN,
                "A page on another origin may not use this listener.".into(),
            ));
        } else if header("content-length")
            .is_some_and(|length| !length.parse().is_ok_and(|length: usize| length <= MAX_BODY_BYTES))
        {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "A body has at most 1 MiB.".into()));
        } else if only_reads && OPEN_PATHS.contains(&path) {
            return Ok(());
        }
        match &self.token {
            Some(token)
                if header("authorization")
                    .and_then(offered_token)
                    .is_some_and(|offered| is_same(&offered, token)) =>
            {
                Ok(())
            }
            Some(_) => Err((
                StatusCode::UNAUTHORIZED,
                "Send the worker's OUTFALL_API_TOKEN as `Authorization: Bearer TOKEN`, or as the password of any user.".into(),
            )),
            None if !self.is_on_loopback => Err((
                StatusCode::FORBIDDEN,
                "This listener is not on loopback, so this needs a token. Start the worker with OUTFALL_API_TOKEN.".into(),
            )),
            None if header("host").is_some_and(|host| !is_beyond_dns(host)) => Err((
                StatusCode::FORBIDDEN,
                "Ask for localhost or an IP address, or start the worker with OUTFALL_API_TOKEN.".into(),
            )),
            None if only_reads && self.local_reads == LocalReads::AnyUser => Ok(()),
            None if ["forwarded", "x-forwarded-for"].iter().any(|name| headers.contains_key(*name)) => Err((
                StatusCode::FORBIDDEN,
                "A proxy hides who sent the request, so this needs a token. Start the worker with OUTFALL_API_TOKEN.".into(),
            )),
            None => self.require_owner(caller).map_err(|message| (StatusCode::FORBIDDEN, message)),
        }
    }

    fn require_owner(&self, caller: &Caller) -> Result<(), String> {
        const SET_TOKEN: &str = "start the listener with OUTFALL_API_TOKEN and send that token";
        match caller {
            Caller::User(uid) if *uid == ROOT_UID || Some(*uid) == self.own_uid => Ok(()),
            Caller::User(uid) if self.own_uid.is_none() => Err(format!(
                "This listener runs in a user namespace that cannot tell its user from others, and the request came from uid {uid}. Use sudo, or {SET_TOKEN}."
            )),
            Caller::User(uid) => Err(format!(
                "Without a token, only root and the user that runs this listener may do this, and the request came from uid {uid}. Use sudo, or {SET_TOKEN}."
            )),
            Caller::Unknown { why } => Err(format!(
                "This listener cannot tell which user sent the request: {why}. Keep the connection open until the answer comes, or {SET_TOKEN}."
            )),
        }
    }
}

fn offered_token(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, value) = authorization.trim().split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let pair = base64::engine::general_purpose::STANDARD.decode(value.trim()).ok()?;
            Some(pair[memchr::memchr(b':', &pair)? + 1..].to_vec())
        }
        _ => None,
    }
}

/// Its time tells nothing of the token, not even the length.
fn is_same(offered: &[u8], token: &ReloadingSecret) -> bool {
    openssl::memcmp::eq(&sha256(offered), &sha256(token.get().expose().as_bytes()))
}

/// Whether nobody else can choose where this `Host` leads.
fn is_beyond_dns(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost")
        || name.trim_start_matches('[').trim_end_matches(']').parse::<std::net::IpAddr>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: u32 = 1000;

    fn local_guard() -> Guard {
        Guard { token: None, is_on_loopback: true, own_uid: Some(OWNER), local_reads: LocalReads::OwnerOnly }
    }

    /// `request` is a request line and headers, with `|` between them.
    fn status(guard: &Guard, caller: &Caller, request: &str) -> u16 {
        let mut lines = request.split('|');
        let (method, path) = lines.next().unwrap().split_once(' ').unwrap();
        let pairs = lines.map(|line| line.split_once(": ").unwrap());
        let headers = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        let verdict = guard.judge(caller, &method.parse().unwrap(), path, &headers);
        verdict.map_or_else(|(status, _)| status.as_u16(), |()| 200)
    }

    #[test]
    fn a_request_passes_only_from_a_place_and_with_a_token_that_its_path_allows() {
        const LOCAL: (bool, Option<&str>) = (true, None);
        const WIDE: (bool, Option<&str>) = (false, None);
        const LOCKED: (bool, Option<&str>) = (false, Some("s3cret"));
        for ((is_on_loopback, token), request, expected) in [
            (LOCAL, "GET /status|host: localhost:8083", 200),
            (LOCAL, "POST /anything|host: [::1]:8083", 200),
            (LOCAL, "POST /anything|host: 127.0.0.1:8083|origin: http://127.0.0.1:8083", 200),
            (LOCAL, "GET /status|host: rebound.example:8083|sec-fetch-site: same-origin", 403),
            (LOCAL, "GET /status|host: localhost.example", 403),
            (LOCAL, "POST /anything|host: localhost:8083|origin: http://localhost:3000", 403),
            (LOCAL, "POST /anything|host: localhost:8083|origin: null", 403),
            (LOCAL, "GET /metrics|sec-fetch-site: same-site|sec-fetch-dest: script", 403),
            (LOCAL, "GET /status|sec-fetch-site: cross-site|sec-fetch-dest: iframe", 403),
            (LOCAL, "GET /status|sec-fetch-site: cross-site|sec-fetch-dest: document", 200),
            (LOCAL, "POST /status|sec-fetch-site: cross-site|sec-fetch-dest: document", 403),
            (LOCAL, "POST /status|content-length: 1048577", 413),
            (LOCAL, "GET /status|x-forwarded-for: 192.0.2.7", 403),
            (LOCAL, "GET /metrics|forwarded: for=192.0.2.7", 200),
            (WIDE, "GET /metrics|host: worker.example", 200),
            (WIDE, "POST /metrics", 403),
            (WIDE, "GET /status|host: localhost", 403),
            (WIDE, "GET /metrics/../status", 403),
            (LOCKED, "GET /health/ready", 200),
            (LOCKED, "GET /settings", 401),
            (LOCKED, "GET /settings|authorization: Bearer s3cre", 401),
            (LOCKED, "GET /settings|authorization: bearer  s3cret|host: worker.example", 200),
            (LOCKED, "GET /settings|authorization: Basic bWU6czNjcmV0", 200),
            (LOCKED, "GET /settings|authorization: Basic czNjcmV0", 401),
            (LOCKED, "POST /x|authorization: Basic bWU6czNjcmV0|sec-fetch-site: cross-site", 403),
            ((true, Some("s3cret")), "GET /status|host: localhost", 401),
        ] {
            let guard = Guard { token: token.map(ReloadingSecret::fixed), is_on_loopback, ..local_guard() };
            assert_eq!(status(&guard, &Caller::User(OWNER), request), expected, "{request}");
        }
    }

    #[test]
    fn without_a_token_other_users_get_only_health_metrics_and_the_route_maps_reads() {
        let worker = local_guard();
        let route_map = Guard { local_reads: LocalReads::AnyUser, ..local_guard() };
        let wide_route_map =
            Guard { is_on_loopback: false, local_reads: LocalReads::AnyUser, ..local_guard() };
        let unmapped = Guard { own_uid: None, ..local_guard() };
        let locked = Guard {
            token: Some(ReloadingSecret::fixed("s3cret")),
            local_reads: LocalReads::AnyUser,
            ..local_guard()
        };
        let callers = [
            Caller::User(OWNER),
            Caller::User(ROOT_UID),
            Caller::User(OWNER + 1),
            Caller::Unknown { why: "closed".into() },
        ];
        for (guard, request, expected) in [
            (&worker, "GET /health/ready", [200, 200, 200, 200]),
            (&worker, "GET /metrics", [200, 200, 200, 200]),
            (&worker, "GET /console/api/tail", [200, 200, 403, 403]),
            (&worker, "POST /console/api/dead-letters/retry", [200, 200, 403, 403]),
            (&worker, "GET /status|authorization: Bearer anything", [200, 200, 403, 403]),
            (&unmapped, "GET /status", [403, 200, 403, 403]),
            (&route_map, "GET /v1/sandboxes", [200, 200, 200, 200]),
            (&route_map, "GET /v1/sandboxes|host: rebound.example", [403, 403, 403, 403]),
            (&route_map, "POST /v1/services/s/reset", [200, 200, 403, 403]),
            (&wide_route_map, "GET /v1/sandboxes", [403, 403, 403, 403]),
            (&locked, "GET /v1/sandboxes", [401, 401, 401, 401]),
            (&locked, "POST /v1/services/s/reset|authorization: Bearer s3cret", [200, 200, 200, 200]),
        ] {
            assert_eq!(
                callers.each_ref().map(|caller| status(guard, caller, request)),
                expected,
                "{request}"
            );
        }
    }
}
