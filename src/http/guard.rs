//! Decides which requests the listener serves.
//!
//! The guard runs before every route. Only the health and metrics paths are public, so a new route is protected
//! by default. Every other request needs the API token if one is set. Without a token, the listener must be on
//! loopback, and it serves only root and the user that it runs as. Both could read its credentials anyway.
//!
//! Two checks keep out a web page that is open in that user's browser:
//!
//! - A browser says which origin a request comes from, and the guard refuses other origins.
//! - With DNS rebinding, a page makes its own host name resolve to loopback, and then counts as the same origin.
//!   But the browser sends that name as `Host`. So a listener without a token refuses every name but `localhost`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::sha::sha256;
use tokio::net::TcpStream;

use super::api::ApiError;
use super::peer;
use crate::support::credentials::ReloadingSecret;

pub const MAX_BODY_BYTES: usize = 1024 * 1024;
const ROOT_UID: u32 = 0;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Anyone may read these, because probes and scrapers have no token. They show no payload, key or setting.
const PUBLIC_PATHS: [&str; 4] = ["/health", "/health/live", "/health/ready", "/metrics"];
/// Every reply gets these headers, unless its handler has set a header of the same name.
const SECURITY_HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

pub struct Guard {
    pub token: Option<ReloadingSecret>,
    pub is_on_loopback: bool,
    /// `None` if this process's user cannot be told apart from other users.
    pub own_uid: Option<u32>,
    pub is_open_to_local_users: RequestFilter,
}

/// Selects, by method and path, the requests that any local user may send to a listener on loopback that has no
/// token. Only root and the listener's own user may send the others.
pub type RequestFilter = fn(&Method, &str) -> bool;

/// The local user who opened a connection.
#[derive(Clone)]
pub enum Caller {
    User(u32),
    Unknown { reason: String },
}

/// Runs the route's handler, with a timeout, if the guard allows the request.
pub async fn middleware(
    State(guard): State<Arc<Guard>>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.check(&caller, request.method(), request.uri().path(), request.headers()) {
        Ok(()) => match tokio::time::timeout(REQUEST_TIMEOUT, next.run(request)).await {
            Ok(response) => response,
            Err(_elapsed) => {
                ApiError::new(StatusCode::REQUEST_TIMEOUT, "The request took more than 30 s.").into_response()
            }
        },
        Err(denial) => denial.into_response(),
    };
    for (name, value) in SECURITY_HEADERS {
        add_default_header(&mut response, name, value);
    }
    if response.status() == StatusCode::UNAUTHORIZED {
        // This makes a browser ask for a password, which is how a person gives the console the token.
        add_default_header(&mut response, "www-authenticate", "Basic realm=\"outfall\"");
    }
    response
}

fn add_default_header(response: &mut Response, name: &'static str, value: &'static str) {
    response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
}

impl Guard {
    /// Looks up the local user who opened a connection, if this listener decides by user.
    pub fn identify(&self, connection: &TcpStream) -> Caller {
        if self.token.is_some() || !self.is_on_loopback {
            return Caller::Unknown { reason: "this listener does not look users up".into() };
        }
        match peer::client_uid(connection) {
            Ok(uid) => Caller::User(uid),
            Err(error) => Caller::Unknown { reason: error.to_string() },
        }
    }

    fn check(
        &self,
        caller: &Caller,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<(), ApiError> {
        let is_read = [Method::GET, Method::HEAD].contains(method);
        if is_from_other_origin(headers, is_read) {
            return Err(forbidden("A page on another origin may not use this listener."));
        }
        if let Some(length) = header(headers, "content-length")
            && !length.parse::<usize>().is_ok_and(|length| length <= MAX_BODY_BYTES)
        {
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "A body has at most 1 MiB."));
        }
        if is_read && PUBLIC_PATHS.contains(&path) {
            return Ok(());
        }
        if let Some(token) = &self.token {
            return require_token(headers, token);
        }

        if !self.is_on_loopback {
            return Err(forbidden(
                "This listener is not on loopback, so this needs a token. Start the worker with OUTFALL_API_TOKEN.",
            ));
        }
        if header(headers, "host").is_some_and(|host| !is_safe_from_dns_rebinding(host)) {
            return Err(forbidden(
                "Ask for localhost or an IP address, or start the worker with OUTFALL_API_TOKEN.",
            ));
        }
        if (self.is_open_to_local_users)(method, path) {
            return Ok(());
        }
        if headers.contains_key("forwarded") || headers.contains_key("x-forwarded-for") {
            return Err(forbidden(
                "A proxy hides who sent the request, so this needs a token. Start the worker with OUTFALL_API_TOKEN.",
            ));
        }
        self.require_owner_or_root(caller)
    }

    fn require_owner_or_root(&self, caller: &Caller) -> Result<(), ApiError> {
        const SET_TOKEN: &str = "start the listener with OUTFALL_API_TOKEN and send that token";
        match caller {
            Caller::User(uid) if *uid == ROOT_UID || Some(*uid) == self.own_uid => Ok(()),
            Caller::User(uid) if self.own_uid.is_none() => Err(forbidden(format!(
                "This listener runs in a user namespace that cannot tell its user from others, \
                 and the request came from uid {uid}. Use sudo, or {SET_TOKEN}."
            ))),
            Caller::User(uid) => Err(forbidden(format!(
                "Without a token, only root and the user that runs this listener may do this, \
                 and the request came from uid {uid}. Use sudo, or {SET_TOKEN}."
            ))),
            Caller::Unknown { reason } => Err(forbidden(format!(
                "This listener cannot tell which user sent the request: {reason}. \
                 Keep the connection open until the answer comes, or {SET_TOKEN}."
            ))),
        }
    }
}

fn forbidden(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, message)
}

/// A value that is not ASCII is returned as "?", so that the header still counts as present.
fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Whether a browser sent the request on behalf of a page from another origin.
fn is_from_other_origin(headers: &HeaderMap, is_read: bool) -> bool {
    match header(headers, "sec-fetch-site") {
        Some("same-origin" | "none") => false,
        Some(_) => {
            // Following a link is allowed, because the reply is shown to the person and not to the other page.
            let is_followed_link = is_read && header(headers, "sec-fetch-dest") == Some("document");
            !is_followed_link
        }
        // A browser does not always send `Sec-Fetch-Site`. Its `Origin` must then name this listener.
        None => header(headers, "origin").is_some_and(|origin| !names_host(origin, header(headers, "host"))),
    }
}

fn names_host(origin: &str, host: Option<&str>) -> bool {
    match (origin.split_once("://"), host) {
        (Some((_scheme, origin_host)), Some(host)) => origin_host.eq_ignore_ascii_case(host),
        _ => false,
    }
}

/// Whether a `Host` header is `localhost` or an IP address. No DNS server can choose where those lead.
fn is_safe_from_dns_rebinding(host: &str) -> bool {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    };
    let is_ip_address = name.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>().is_ok();
    is_ip_address || name.eq_ignore_ascii_case("localhost")
}

fn require_token(headers: &HeaderMap, token: &ReloadingSecret) -> Result<(), ApiError> {
    let offered = header(headers, "authorization").and_then(offered_token);
    if offered.is_some_and(|offered| matches_token(&offered, token)) {
        return Ok(());
    }
    Err(ApiError::new(
        StatusCode::UNAUTHORIZED,
        "Send the worker's OUTFALL_API_TOKEN as `Authorization: Bearer TOKEN`, or as the password of any user.",
    ))
}

/// Extracts a bearer token, or the password of basic authentication, from an `Authorization` header.
fn offered_token(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, value) = authorization.trim().split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let user_and_password = STANDARD.decode(value.trim()).ok()?;
            let colon = memchr::memchr(b':', &user_and_password)?;
            Some(user_and_password[colon + 1..].to_vec())
        }
        _ => None,
    }
}

/// Compares digests in constant time, so that the timing reveals nothing about the token, not even its length.
fn matches_token(offered: &[u8], token: &ReloadingSecret) -> bool {
    openssl::memcmp::eq(&sha256(offered), &sha256(token.get().expose().as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: u32 = 1000;

    fn local_guard() -> Guard {
        Guard {
            token: None,
            is_on_loopback: true,
            own_uid: Some(OWNER),
            is_open_to_local_users: |_, _| false,
        }
    }

    /// The status with which the guard refuses a request, or 200 if it allows the request. `request` is a method
    /// and a path, followed by headers, with `|` before each header.
    fn status(guard: &Guard, caller: &Caller, request: &str) -> u16 {
        let mut lines = request.split('|');
        let (method, path) = lines.next().unwrap().split_once(' ').unwrap();
        let pairs = lines.map(|line| line.split_once(": ").unwrap());
        let headers = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        match guard.check(caller, &method.parse().unwrap(), path, &headers) {
            Ok(()) => 200,
            Err(denial) => denial.status.as_u16(),
        }
    }

    #[test]
    fn a_request_needs_the_origin_host_and_token_that_its_path_requires() {
        // Each pair says whether the listener is on loopback, and gives its token.
        const LOOPBACK: (bool, Option<&str>) = (true, None);
        const EXPOSED: (bool, Option<&str>) = (false, None);
        const WITH_TOKEN: (bool, Option<&str>) = (false, Some("s3cret"));
        for ((is_on_loopback, token), request, expected) in [
            (LOOPBACK, "GET /status|host: localhost:8083", 200),
            (LOOPBACK, "POST /anything|host: [::1]:8083", 200),
            (LOOPBACK, "POST /anything|host: 127.0.0.1:8083|origin: http://127.0.0.1:8083", 200),
            (LOOPBACK, "GET /status|host: rebound.example:8083|sec-fetch-site: same-origin", 403),
            (LOOPBACK, "GET /status|host: localhost.example", 403),
            (LOOPBACK, "POST /anything|host: localhost:8083|origin: http://localhost:3000", 403),
            (LOOPBACK, "POST /anything|host: localhost:8083|origin: null", 403),
            (LOOPBACK, "GET /metrics|sec-fetch-site: same-site|sec-fetch-dest: script", 403),
            (LOOPBACK, "GET /status|sec-fetch-site: cross-site|sec-fetch-dest: iframe", 403),
            (LOOPBACK, "GET /status|sec-fetch-site: cross-site|sec-fetch-dest: document", 200),
            (LOOPBACK, "POST /status|sec-fetch-site: cross-site|sec-fetch-dest: document", 403),
            (LOOPBACK, "POST /status|content-length: 1048577", 413),
            (LOOPBACK, "GET /status|x-forwarded-for: 192.0.2.7", 403),
            (LOOPBACK, "GET /metrics|forwarded: for=192.0.2.7", 200),
            (EXPOSED, "GET /metrics|host: worker.example", 200),
            (EXPOSED, "POST /metrics", 403),
            (EXPOSED, "GET /status|host: localhost", 403),
            (EXPOSED, "GET /metrics/../status", 403),
            (WITH_TOKEN, "GET /health/ready", 200),
            (WITH_TOKEN, "GET /settings", 401),
            (WITH_TOKEN, "GET /settings|authorization: Bearer s3cre", 401),
            (WITH_TOKEN, "GET /settings|authorization: bearer  s3cret|host: worker.example", 200),
            (WITH_TOKEN, "GET /settings|authorization: Basic bWU6czNjcmV0", 200),
            (WITH_TOKEN, "GET /settings|authorization: Basic czNjcmV0", 401),
            (WITH_TOKEN, "POST /x|authorization: Basic bWU6czNjcmV0|sec-fetch-site: cross-site", 403),
            ((true, Some("s3cret")), "GET /status|host: localhost", 401),
        ] {
            let guard = Guard { token: token.map(ReloadingSecret::fixed), is_on_loopback, ..local_guard() };
            assert_eq!(status(&guard, &Caller::User(OWNER), request), expected, "{request}");
        }
    }

    #[test]
    fn without_a_token_other_users_get_only_health_metrics_and_the_route_maps_reads() {
        let worker = local_guard();
        let route_map = Guard { is_open_to_local_users: |method, _| method == Method::GET, ..local_guard() };
        let exposed_route_map = Guard {
            is_on_loopback: false,
            is_open_to_local_users: |method, _| method == Method::GET,
            ..local_guard()
        };
        let unmapped = Guard { own_uid: None, ..local_guard() };
        let with_token = Guard {
            token: Some(ReloadingSecret::fixed("s3cret")),
            is_open_to_local_users: |method, _| method == Method::GET,
            ..local_guard()
        };
        let callers = [
            Caller::User(OWNER),
            Caller::User(ROOT_UID),
            Caller::User(OWNER + 1),
            Caller::Unknown { reason: "closed".into() },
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
            (&exposed_route_map, "GET /v1/sandboxes", [403, 403, 403, 403]),
            (&with_token, "GET /v1/sandboxes", [401, 401, 401, 401]),
            (&with_token, "POST /v1/services/s/reset|authorization: Bearer s3cret", [200, 200, 200, 200]),
        ] {
            assert_eq!(
                callers.each_ref().map(|caller| status(guard, caller, request)),
                expected,
                "{request}"
            );
        }
    }
}
