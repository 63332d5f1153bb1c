//! Reads Strimzi's `KafkaConnector` resource, and what it inherits from a `KafkaConnect` resource in the same file.

use serde_json::Value;

use crate::debezium::config::connect_config::{ConnectConfig, PARTS, from_json};
use crate::debezium::config::converters;
use crate::debezium::config::kafka::COMPRESSION;
use crate::debezium::config::option_reader::OptionReader;
use crate::debezium::config::release::PLUGIN_VERSION;

const DEFAULT_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";
const CLUSTER_LABEL: &str = "strimzi.io/cluster";
/// The two fields that can keep a connector from running, each with the value that lets it run.
const STATE_FIELDS: [(&str, &str); 2] = [("spec.state", "running"), ("spec.pause", "false")];

/// The error completes a sentence that starts with the file's name.
pub(super) fn config_of(connector: &Value, resources: &[&Value]) -> Result<ConnectConfig, String> {
    let spec = &connector["spec"];
    let mut config = options_of(spec)?;
    config.extend(from_json(&serde_json::json!({
        "name": connector["metadata"]["name"],
        "connector.class": spec["class"],
        PLUGIN_VERSION: spec["version"],
        "spec.state": spec["state"],
        "spec.pause": spec["pause"],
    }))?);
    let cluster_name = &connector["metadata"]["labels"][CLUSTER_LABEL];
    let is_its_cluster = |resource: &&&Value| {
        resource["kind"] == "KafkaConnect" && resource["metadata"]["name"] == *cluster_name
    };
    if let Some(cluster) = resources.iter().find(is_its_cluster) {
        inherit(&mut config, options_of(&cluster["spec"])?);
    }
    Ok(config)
}

fn options_of(spec: &Value) -> Result<ConnectConfig, String> {
    if spec["config"].is_null() {
        return Ok(ConnectConfig::new());
    }
    from_json(&spec["config"]).map_err(|why| format!("has a spec.config that {why}"))
}

/// Adds the settings of the Connect workers that decide what a record looks like.
fn inherit(config: &mut ConnectConfig, mut worker: ConnectConfig) {
    for key in ["key.converter", "value.converter"] {
        worker.entry(key.into()).or_insert(DEFAULT_CONVERTER.into());
    }
    for part in PARTS {
        let options = worker.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        converters::inherit_part(config, part, options);
    }
    if let Some(codec) = worker.get("producer.compression.type") {
        config.entry(COMPRESSION.into()).or_insert_with(|| codec.clone());
    }
}

/// Refuses a connector that its resource does not let run. It may have been stopped for a migration, or for good.
pub(in crate::debezium::config) fn check_state(reader: &mut OptionReader<'_>) {
    for (key, running) in STATE_FIELDS {
        if reader.get(key).is_some_and(|value| !value.eq_ignore_ascii_case(running)) {
            let fix = "To run it in Outfall, remove that line from Outfall's copy of the file. \
                       Keep it in Kubernetes, so that Debezium stays stopped.";
            reader.refuse(key, "says that the connector must not run", fix);
        }
    }
}
