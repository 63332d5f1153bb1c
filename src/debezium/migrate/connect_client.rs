//! Reads and controls one connector of a Kafka Connect cluster, through Connect's REST API.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::quoted;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::config::DebeziumRelease;
use crate::debezium::config::{self, ConnectConfig};
use crate::debezium::offsets::Offset;
use crate::support::http_client::{Client, ErrorKind, Options, Reply, Request};
use crate::support::urls::{escape, is_http_url};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(100);
/// How long to wait for a rebalance to end, or for the connector to stop or resume.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REPLY_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct ConnectClient {
    client: Client,
    /// The cluster's URL without its user and password, so that faults may quote it.
    url: String,
    /// The value of the `Authorization` header.
    authorization: Option<Secret>,
    /// The connector's name.
    pub name: String,
}

impl ConnectClient {
    /// `url` may hold a percent-encoded user and password. Its scheme defaults to `http`.
    pub fn new(url: &str, name: &str) -> Result<ConnectClient, Fault> {
        let (scheme, mut address) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let mut authorization = None;
        if let Some((user_info, rest)) = address.rsplit_once('@') {
            let user_and_password: Vec<u8> = percent_decode_str(user_info).collect();
            authorization = Some(Secret::new(format!("Basic {}", STANDARD.encode(user_and_password))));
            address = rest;
        }
        let url = format!("{}://{}", scheme.to_ascii_lowercase(), address.trim_end_matches('/'));
        if !is_http_url(&url) {
            return Err(Fault::new(
                Code::File,
                "--connect is not a URL",
                "Write it like http://connect:8083.",
            ));
        }
        let client = Client::new(Options::new(REQUEST_TIMEOUT, MAX_REPLY_BYTES));
        Ok(ConnectClient { client, url, authorization, name: name.to_owned() })
    }

    /// The path of one of the connector's resources, such as `/connectors/shop-orders/status`. Faults show
    /// this path, so `-` and `_` are left unescaped.
    pub fn resource_path(&self, resource: &str) -> String {
        format!("/connectors/{}/{resource}", escape(&self.name)).replace("%2D", "-").replace("%5F", "_")
    }

    pub async fn config(&self) -> Result<ConnectConfig, Fault> {
        config::from_json(&self.get("config").await?).map_err(|_| self.malformed("a config"))
    }

    /// The release of the cluster's newest Debezium Postgres plug-in, if it has one.
    pub async fn debezium_release(&self) -> Result<Option<DebeziumRelease>, Fault> {
        let plugins = self.call("GET", "/connector-plugins", None).await?;
        let plugins = plugins.as_array().into_iter().flatten();
        Ok(plugins
            .filter(|plugin| plugin["class"] == config::CONNECTOR_CLASS)
            .filter_map(|plugin| DebeziumRelease::parse(plugin["version"].as_str()?))
            .max())
    }

    /// The topics that the connector has written to. The list is empty if the request fails, as it does when
    /// the cluster has topic tracking turned off.
    pub async fn topics(&self) -> Vec<String> {
        let reply = self.get("topics").await.unwrap_or_default();
        serde_json::from_value(reply[&self.name]["topics"].clone()).unwrap_or_default()
    }

    /// Whether the connector is in the state STOPPED and its tasks have ended.
    pub async fn is_stopped(&self) -> Result<bool, Fault> {
        let status = self.get("status").await?;
        Ok(status["connector"]["state"] == "STOPPED" && status["tasks"].as_array().is_some_and(Vec::is_empty))
    }

    /// Stops or resumes the connector, and waits until its status shows the change.
    pub async fn set_stopped(&self, should_be_stopped: bool) -> Result<(), Fault> {
        let action = if should_be_stopped { "stop" } else { "resume" };
        let deadline = Instant::now() + WAIT_TIMEOUT;
        self.call("PUT", &self.resource_path(action), None).await?;
        while self.is_stopped().await? != should_be_stopped {
            if Instant::now() >= deadline {
                let seconds = WAIT_TIMEOUT.as_secs();
                return Err(Fault::new(
                    Code::Connect,
                    format!("the connector {} did not {action} within {seconds} s", quoted(&self.name)),
                    "Look at Kafka Connect's log.",
                ));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// The offset that Debezium has stored under the server name in `config`, if there is one.
    pub async fn offset(&self, config: &ConnectConfig) -> Result<Option<Offset>, Fault> {
        let reply = self.get("offsets").await?;
        let server = config::server_name(config).unwrap_or_default();
        let entries = reply["offsets"].as_array().ok_or_else(|| self.malformed("offsets"))?;
        let Some(entry) = entries.iter().find(|entry| entry["partition"]["server"] == server) else {
            return Ok(None);
        };
        serde_json::from_value(entry["offset"].clone()).map_err(|_| self.malformed("an offset"))
    }

    pub async fn set_offset(&self, config: &ConnectConfig, offset: &Offset) -> Result<(), Fault> {
        let partition = json!({ "server": config::server_name(config) });
        let body = json!({ "offsets": [{ "partition": partition, "offset": offset }] });
        self.call("PATCH", &self.resource_path("offsets"), Some(&body)).await?;
        Ok(())
    }

    async fn get(&self, resource: &str) -> Result<Value, Fault> {
        self.call("GET", &self.resource_path(resource), None).await
    }

    /// Sends a request, and repeats it while the cluster starts or rebalances. Returns the reply's JSON, or
    /// null if the reply has none.
    async fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, Fault> {
        let failed = |problem: String, fix: &str| {
            let cause = format!("{method} {path} failed: Kafka Connect at {} {problem}", quoted(&self.url));
            Fault::new(Code::Connect, cause, fix)
        };
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let reply =
                self.client.send(self.request(method, path, body)).await.map_err(|error| {
                    match error.kind {
                        ErrorKind::Internal => Fault::internal("a call to Kafka Connect"),
                        _ => failed(
                            format!("does not answer: {}", quoted(error.to_string())),
                            "Check --connect.",
                        ),
                    }
                })?;
            if (200..300).contains(&reply.status) {
                return Ok(serde_json::from_slice(&reply.body).unwrap_or_default());
            }
            if !is_temporary_failure(&reply) || Instant::now() >= deadline {
                let message = quoted(reply.message().unwrap_or_default());
                let problem = format!("answers with status {} ({message})", reply.status);
                return Err(failed(problem, fix_for_status(reply.status)));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Request {
        let mut request =
            Request::new(method, &format!("{}{path}", self.url)).header("content-type", "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization.expose());
        }
        request.body(body.map(Value::to_string).unwrap_or_default())
    }

    fn malformed(&self, what: &str) -> Fault {
        Fault::new(
            Code::Connect,
            format!("the server at {} gives {what} in a form that is not Kafka Connect's", quoted(&self.url)),
            "Check --connect.",
        )
    }
}

/// Whether the Connect worker is starting or rebalancing. It reports that with several different statuses.
fn is_temporary_failure(reply: &Reply) -> bool {
    match reply.status {
        409 | 503 => true,
        500 => reply.message().is_some_and(|message| message.to_lowercase().contains("rebalanc")),
        _ => false,
    }
}

fn fix_for_status(status: u16) -> &'static str {
    match status {
        401 | 403 => "Put a user and a password into the URL, which OUTFALL_CONNECT can hold.",
        404 | 405 => {
            "Check the connector's name. A cutover needs Kafka Connect 3.5 or later, and a rollback 3.6."
        }
        _ => "Look at Kafka Connect's log.",
    }
}
