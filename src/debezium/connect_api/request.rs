//! The steps with which several handlers start: reading the request, and catching up with the config topic.

use serde_json::Value;

use crate::debezium::config::{self, ConnectConfig};
use crate::http::api::{ApiError, bad_request};
use crate::worker::{ConfigTopic, Worker};

/// The parameters of a query string, in which a name may occur more than once.
pub type Parameters = Vec<(String, String)>;

/// Whether the query has the parameter with this value, in any letter case.
pub fn has_parameter(parameters: &Parameters, name: &str, value: &str) -> bool {
    parameters.iter().any(|(key, given)| key == name && given.eq_ignore_ascii_case(value))
}

pub fn parse_config(json: &Value) -> Result<ConnectConfig, ApiError> {
    config::from_json(json).map_err(|problem| bad_request(format!("The config {problem}.")))
}

/// Waits until this worker has read everything that other workers have written to the config topic so far.
pub async fn synced_config_topic(worker: &Worker) -> Result<&ConfigTopic, ApiError> {
    let Some(config_topic) = &worker.config_topic else {
        return Err(bad_request(
            "This worker has no brokers of its own, so it has nowhere to keep a change. Start it with --brokers.",
        ));
    };
    // A write without updates only reads the topic to its end.
    config_topic.write("", &[]).await?;
    Ok(config_topic)
}
