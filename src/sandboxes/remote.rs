//! The client for a route server, which is either Outfall's route map or Signadot's. Both speak JSON over HTTP.

use std::time::Duration;

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::{printable, quoted};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::support::credentials::ReloadingSecret;
use crate::support::http_client::{Authorization, Client, ErrorKind, Options, Reply, Request};
use crate::support::urls::{is_http_url, split_urls};

const MAX_REPLY_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct RouteServerClient {
    client: Client,
    /// The URLs of the server's replicas, in the order in which they are tried.
    urls: Vec<String>,
}

impl RouteServerClient {
    /// `url_list` is one URL, or several separated by commas. `timeout` applies to each replica separately.
    pub fn new(
        url_list: &str,
        token: Option<ReloadingSecret>,
        timeout: Duration,
    ) -> Result<RouteServerClient, Fault> {
        let urls = split_urls(url_list);
        // Faults quote the URL, so it must have no user info or query that could hold a secret.
        if !urls.iter().all(|url| is_http_url(url) && !url.contains(['@', '?'])) {
            return Err(Fault::new(
                Code::File,
                "a route server's address is not a plain URL",
                "Write it like http://routes:8084. A token goes in OUTFALL_API_TOKEN.",
            ));
        }
        let authorization = token.map(Authorization::Bearer);
        let client = Client::new(Options { authorization, ..Options::new(timeout, MAX_REPLY_BYTES) });
        Ok(RouteServerClient { client, urls })
    }

    /// Sends a GET, or a POST if there is a body. After a fault that is worth retrying, the request goes to the
    /// next replica, so a POST must be safe to repeat.
    pub async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        path: String,
        body: Option<Value>,
    ) -> Result<T, Fault> {
        let mut last_fault = Fault::internal("a call without a URL");
        for url in &self.urls {
            match self.call_replica(url, &path, body.as_ref()).await {
                Err(fault) if fault.class == Class::Retry => last_fault = fault,
                outcome => return outcome,
            }
        }
        Err(last_fault)
    }

    async fn call_replica<T: DeserializeOwned>(
        &self,
        url: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T, Fault> {
        let target = format!("{url}{path}");
        let request = match body {
            Some(body) => Request::new("POST", &target)
                .header("content-type", "application/json")
                .body(body.to_string()),
            None => Request::new("GET", &target),
        };
        let reply = self.client.send(request).await.map_err(|error| match error.kind {
            ErrorKind::IllegalRequest | ErrorKind::Internal => Fault::internal("a call to a route server"),
            _ => unavailable(url, &format!("does not answer: {error}")),
        })?;
        if reply.status != 200 {
            return Err(fault_of_reply(url, &reply));
        }
        serde_json::from_slice(&reply.body).map_err(|_| unavailable(url, "gave a reply of the wrong shape"))
    }
}

/// The fault for a reply whose status is not 200.
fn fault_of_reply(url: &str, reply: &Reply) -> Fault {
    // The route map sends its own faults as JSON. Their text is escaped, since it will reach a terminal.
    if let Ok(fault) = serde_json::from_slice::<Fault>(&reply.body) {
        return Fault {
            cause: printable(fault.cause.as_bytes()),
            fix: printable(fault.fix.as_bytes()),
            ..fault
        };
    }
    let status = reply.status;
    if !matches!(status, 401 | 403) {
        return unavailable(url, &format!("answered with status {status}"));
    }
    let fix = match reply.message() {
        Some(message) if status == 403 => printable(message.as_bytes()),
        _ => "Set the same OUTFALL_API_TOKEN here and for the route map.".into(),
    };
    Fault::new(Code::File, format!("{} refuses the request with status {status}", quoted(url)), fix)
}

fn unavailable(url: &str, problem: &str) -> Fault {
    Fault::new(
        Code::RouteMapUnavailable,
        format!("{} {}", quoted(url), printable(problem.as_bytes())),
        "Check the URL, and that the server is running.",
    )
}
