//! The requests that `outfall sandbox` sends to the route map.

use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Fault};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::arguments::CreateArguments;
use crate::config::WorkerSettings;
use crate::sandboxes::explain::{Explanation, RecordLocation};
use crate::sandboxes::ledger::{Sandbox, State};
use crate::sandboxes::lifecycle::SandboxStatus;
use crate::sandboxes::members::Readers;
use crate::sandboxes::remote::RouteServerClient;
use crate::sandboxes::request::{CreateRequest, ReleaseRequest, RenewRequest};
use crate::support::urls::escape;

/// Longer than the time after which the route map's listener gives up on a request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(35);
/// How long a request is retried while the route map is unavailable.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait for the route map after a drain. A consumer that was killed stays in its group for
/// `session.timeout.ms`, which is 45 s by default, and the group cannot be deleted before that.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(90);

pub struct RouteMapClient {
    remote: RouteServerClient,
    /// One URL, or several separated by commas.
    url_list: String,
}

impl RouteMapClient {
    pub fn new(url_list: String, settings: &WorkerSettings) -> Result<RouteMapClient, Fault> {
        let remote = RouteServerClient::new(&url_list, settings.api_token()?, REQUEST_TIMEOUT)?;
        Ok(RouteMapClient { remote, url_list })
    }

    pub fn url_list(&self) -> &str {
        &self.url_list
    }

    /// The environment variables that make a consumer run as this sandbox.
    pub fn consumer_variables<'a>(&'a self, sandbox: &'a Sandbox) -> [(&'static str, &'a str); 3] {
        [
            ("OUTFALL_ROUTES_URL", &self.url_list),
            ("OUTFALL_SERVICE", &sandbox.service),
            ("OUTFALL_SANDBOX", &sandbox.id),
        ]
    }

    pub async fn create(&self, arguments: &CreateArguments) -> Result<Sandbox, Fault> {
        let request = CreateRequest {
            name: arguments.sandbox.name.clone(),
            topics: arguments.topic.iter().cloned().collect(),
            keys: arguments.key.iter().cloned().collect(),
            ttl_seconds: Some(arguments.ttl),
        };
        let path = format!("{}/sandboxes", service_path(&arguments.sandbox.of.service));
        self.call(path, Some(json!(request))).await
    }

    pub async fn renew(&self, sandbox: &Sandbox, ttl_seconds: u32) -> Result<Sandbox, Fault> {
        let path = format!("{}/renew", sandbox_path(&sandbox.service, &sandbox.id));
        self.call(path, Some(json!(RenewRequest { ttl_seconds: Some(ttl_seconds) }))).await
    }

    pub async fn readers(&self, sandbox: &Sandbox) -> Result<Readers, Fault> {
        self.call(format!("{}/readers", sandbox_path(&sandbox.service, &sandbox.id)), None).await
    }

    /// Ends the sandbox's claims, and returns without waiting for the drain.
    pub async fn release(&self, service: &str, name: &str, drain_seconds: u32) -> Result<Sandbox, Fault> {
        // The release goes by id, so that a retry cannot release a newer sandbox that has the same name.
        let sandbox: Sandbox = self.call(sandbox_path(service, name), None).await?;
        let path = format!("{}/release", sandbox_path(&sandbox.service, &sandbox.id));
        self.call(path, Some(json!(ReleaseRequest { drain_seconds: Some(drain_seconds) }))).await
    }

    /// Waits until the sandbox has reached `state`, for at most the rest of its drain plus [`CLOSING_TIMEOUT`].
    /// Returns the latest status, even after a timeout.
    pub async fn wait_for(
        &self,
        sandbox: &Sandbox,
        state: State,
        drain_seconds: u32,
    ) -> Result<SandboxStatus, Fault> {
        let timeout = Duration::from_secs(drain_seconds.into()) + CLOSING_TIMEOUT;
        let started_at = Instant::now();
        loop {
            let status: SandboxStatus = self.call(sandbox_path(&sandbox.service, &sandbox.id), None).await?;
            if status.sandbox.state >= state || started_at.elapsed() >= timeout {
                return Ok(status);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn list(&self, only_service: Option<&str>, with_released: bool) -> Result<Vec<Sandbox>, Fault> {
        let mut path = format!("/v1/sandboxes?all={with_released}");
        if let Some(service) = only_service {
            path += &format!("&service={}", escape(service));
        }
        self.call(path, None).await
    }

    pub async fn explain(&self, service: &str, location: &RecordLocation) -> Result<Explanation, Fault> {
        let RecordLocation { topic, partition, offset } = location;
        let query = format!("topic={}&partition={partition}&offset={offset}", escape(topic));
        self.call(format!("{}/explain?{query}", service_path(service)), None).await
    }

    pub async fn reset(&self, service: &str) -> Result<(), Fault> {
        self.call::<Value>(format!("{}/reset", service_path(service)), Some(json!({}))).await?;
        Ok(())
    }

    /// Sends a GET, or a POST if there is a body, and retries it through a short outage.
    async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        path: String,
        body: Option<Value>,
    ) -> Result<T, Fault> {
        let started_at = Instant::now();
        loop {
            match self.remote.call(path.clone(), body.clone()).await {
                Err(fault) if fault.class == Class::Retry && started_at.elapsed() < RETRY_TIMEOUT => {
                    tokio::time::sleep(RETRY_INTERVAL).await
                }
                outcome => return outcome,
            }
        }
    }
}

fn service_path(service: &str) -> String {
    format!("/v1/services/{}", escape(service))
}

fn sandbox_path(service: &str, id_or_name: &str) -> String {
    format!("{}/sandboxes/{}", service_path(service), escape(id_or_name))
}
