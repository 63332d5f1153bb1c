//! One connector of a Kafka Connect cluster, through its REST API.

use std::time::{Duration, Instant};

use base64::Engine;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::quoted;
use outfall_kit::http::{agent_config, escape, exchange};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::debezium::config::{self, ConnectConfig};
use crate::debezium::offsets::Offset;

const CALL_TIMEOUT: Duration = Duration::from_secs(100);
/// For a rebalance to end, or a connector to reach a state.
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(100);
const MAX_REPLY_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct ConnectClient {
    agent: ureq::Agent,
    url: String,
    login: Option<Secret>,
    pub name: String,
}

impl ConnectClient {
    /// The URL may hold a user and a password.
    pub fn new(url: &str, name: &str) -> Result<ConnectClient, Fault> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let (login, place) =
            rest.rsplit_once('@').map_or((None, rest), |(login, place)| (Some(login), place));
        let url = format!("{}://{}", scheme.to_ascii_lowercase(), place.trim_end_matches('/'));
        if !url.parse::<ureq::http::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
        {
            return Err(Fault::new(
                Code::File,
                "--connect is not a URL",
                "Write it like http://connect:8083.",
            ));
        }
        let encode = |login| {
            base64::engine::general_purpose::STANDARD.encode(Vec::from_iter(percent_decode_str(login)))
        };
        let agent = agent_config()
            .timeout_connect(Some(Duration::from_secs(5)))
            .timeout_global(Some(CALL_TIMEOUT))
            .build()
            .new_agent();
        Ok(ConnectClient { agent, url, login: login.map(encode).map(Secret::new), name: name.to_owned() })
    }

    fn exchange(&self, method: &str, path: &str, body: &Value) -> Result<(u16, Value), ureq::Error> {
        let mut request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("content-type", "application/json");
        if let Some(login) = &self.login {
            request = request.header("authorization", format!("Basic {}", login.expose()));
        }
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, text) = exchange(&self.agent, request, body, MAX_REPLY_BYTES)?;
        Ok((status, serde_json::from_slice(&text).unwrap_or_default()))
    }

    async fn call(&self, method: &'static str, path: String, body: Value) -> Result<Value, Fault> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (connect, sent) = (self.clone(), (path.clone(), body.clone()));
            let reply = tokio::task::spawn_blocking(move || connect.exchange(method, &sent.0, &sent.1)).await;
            let (why, fix) = match reply.map_err(|_| Fault::internal("a call to Kafka Connect"))? {
                Ok((200..300, value)) => return Ok(value),
                Ok((status, reply)) if is_passing(status, &reply) && Instant::now() < deadline => {
                    tokio::time::sleep(POLL).await;
                    continue;
                }
                Ok((status, reply)) => {
                    let fix = match status {
                        401 | 403 => {
                            "Put a user and a password into the URL, which OUTFALL_CONNECT can hold."
                        }
                        404 | 405 => {
                            "Check the connector's name. A cutover needs Kafka Connect 3.5 or later, and a rollback 3.6."
                        }
                        _ => "Look at its log.",
                    };
                    (
                        format!(
                            "answers with status {status} ({})",
                            quoted(reply["message"].as_str().unwrap_or_default())
                        ),
                        fix,
                    )
                }
                Err(error) => (format!("does not answer: {}", quoted(error.to_string())), "Check --connect."),
            };
            return Err(Fault::new(
                Code::Connect,
                format!("asked {method} {path}, Kafka Connect at {} {why}", quoted(&self.url)),
                fix,
            ));
        }
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/connectors/{}/{rest}", escape(&self.name)).replace("%2D", "-").replace("%5F", "_")
    }

    async fn get(&self, rest: &str) -> Result<Value, Fault> {
        self.call("GET", self.path(rest), Value::Null).await
    }

    fn malformed(&self, what: &str) -> Fault {
        Fault::new(
            Code::Connect,
            format!("the server at {} gives {what} in a form that is not Kafka Connect's", quoted(&self.url)),
            "Check --connect.",
        )
    }

    pub async fn config(&self) -> Result<ConnectConfig, Fault> {
        config::from_json(&self.get("config").await?).map_err(|_| self.malformed("a config"))
    }

    /// Major and minor.
    pub async fn debezium_version(&self) -> Result<Option<(u32, u32)>, Fault> {
        let plugins = self.call("GET", "/connector-plugins".into(), Value::Null).await?;
        let version = |plugin: &Value| {
            let mut parts =
                plugin["version"].as_str().filter(|_| plugin["class"] == config::CLASS)?.split('.');
            Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
        };
        Ok(plugins.as_array().into_iter().flatten().filter_map(version).max())
    }

    /// Empty where the workers do not track them.
    pub async fn topics(&self) -> Vec<String> {
        let reply = self.get("topics").await.unwrap_or_default();
        serde_json::from_value(reply[&self.name]["topics"].clone()).unwrap_or_default()
    }

    pub async fn is_stopped(&self) -> Result<bool, Fault> {
        let status = self.get("status").await?;
        Ok(status["connector"]["state"] == "STOPPED" && status["tasks"].as_array().is_some_and(Vec::is_empty))
    }

    /// Returns once it has stopped, or no longer is.
    pub async fn set_stopped(&self, is_stopped: bool) -> Result<(), Fault> {
        let (verb, deadline) = (if is_stopped { "stop" } else { "resume" }, Instant::now() + PATIENCE);
        self.call("PUT", self.path(verb), Value::Null).await?;
        while self.is_stopped().await? != is_stopped {
            if Instant::now() >= deadline {
                return Err(Fault::new(
                    Code::Connect,
                    format!("the connector {} was told to {verb}, and has not", quoted(&self.name)),
                    "Look at Kafka Connect's log.",
                ));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    pub async fn offset(&self, config: &ConnectConfig) -> Result<Option<Offset>, Fault> {
        let (reply, server) = (self.get("offsets").await?, config::server_name(config).unwrap_or_default());
        let all = reply["offsets"].as_array().ok_or_else(|| self.malformed("offsets"))?;
        let own = all.iter().find(|entry| entry["partition"]["server"] == server);
        own.map_or(Ok(None), |entry| {
            serde_json::from_value(entry["offset"].clone()).map_err(|_| self.malformed("an offset"))
        })
    }

    pub async fn set_offset(&self, config: &ConnectConfig, offset: &Offset) -> Result<(), Fault> {
        let body = json!({ "offsets": [{ "partition": { "server": config::server_name(config) }, "offset": offset }] });
        self.call("PATCH", self.path("offsets"), body).await.map(drop)
    }
}

/// A worker that is starting or rebalancing says so under several codes.
fn is_passing(status: u16, reply: &Value) -> bool {
    let is_rebalance = reply["message"].as_str().is_some_and(|text| text.to_lowercase().contains("rebalanc"));
    matches!(status, 409 | 503) || (status == 500 && is_rebalance)
}
