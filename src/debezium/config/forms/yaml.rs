//! Reads the configs in a YAML file, which may hold other documents too.

use serde_json::Value;

use super::error::FormError;
use super::{json, strimzi};
use crate::debezium::config::connect_config::{ConnectConfig, is_connector_class};

const MAX_DEPTH: usize = 64;
/// These two limits also count what aliases repeat.
const MAX_NODES: usize = 200_000;
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_DOCUMENTS: usize = 1000;

/// Whether the text has a connector for Postgres, or seems meant to. A Compose file or a Job that only posts one does not.
pub(super) fn looks_like_config(text: &str) -> bool {
    match parse(text) {
        Ok(configs) => configs
            .iter()
            .any(|config| config.get("connector.class").is_some_and(|it| is_meant_for_postgres(it))),
        Err(_) => text.contains("kind: KafkaConnector") && text.contains("PostgresConnector"),
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<ConnectConfig>, FormError> {
    documents(text).and_then(configs_of).map_err(|unusable| {
        if !text.contains("{{") {
            return unusable;
        }
        let fix = "If it is a Helm template, give Outfall the output of `helm template`. Otherwise correct the file.";
        FormError { fix, ..unusable }
    })
}

fn documents(text: &str) -> Result<Vec<Value>, FormError> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            max_documents: MAX_DOCUMENTS,
        },
        // Kafka Connect's options are text, so a password such as 0123, 1_000 or no must stay as it is.
        leading_zero_numbers_as_strings: true,
        allow_numeric_underscores: false,
        strict_booleans: true,
        with_snippet: false,
    };
    // The library's own messages could quote a password.
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map_or(String::new(), |place| format!(", at line {}", place.line()));
        FormError {
            cause: format!("cannot be read as YAML{line}"),
            fix: "Correct its syntax, and set no key twice. A file can have 1,000 documents and 64 levels, and with its aliases \
                  expanded 200,000 values and 8 MiB of text.",
        }
    })
}

/// A misspelled class counts too, so that its connector is refused and not skipped.
fn is_meant_for_postgres(class: &str) -> bool {
    is_connector_class(class) || class.trim().starts_with("io.debezium.connector.postgres")
}

fn is_strimzis(resource: &Value) -> bool {
    resource["kind"] == "KafkaConnector"
}

/// Returns `None` if the resource is not a connector.
fn class_of(resource: &Value) -> Option<&str> {
    if is_strimzis(resource) {
        return Some(resource["spec"]["class"].as_str().unwrap_or_default());
    }
    resource["config"]["connector.class"].as_str().or(resource["connector.class"].as_str())
}

/// Returns the connectors for Postgres. If there are only others, it returns the first, which is then refused by name.
fn configs_of(documents: Vec<Value>) -> Result<Vec<ConnectConfig>, FormError> {
    // `kubectl get -o yaml` puts the resources into a list.
    let resources =
        Vec::from_iter(documents.iter().flat_map(|document| match document["items"].as_array() {
            Some(items) => items.as_slice(),
            None => std::slice::from_ref(document),
        }));
    let mut connectors =
        Vec::from_iter(resources.iter().filter_map(|resource| Some((*resource, class_of(resource)?))));
    let is_for_postgres = |(_, class): &(&Value, &str)| is_meant_for_postgres(class);
    if connectors.iter().any(is_for_postgres) {
        connectors.retain(is_for_postgres);
    } else {
        connectors.truncate(1);
    }
    let config_of = |(connector, _): (&Value, &str)| {
        if is_strimzis(connector) {
            strimzi::config_of(connector, &resources)
        } else {
            json::config_of(connector)
        }
    };
    if !connectors.is_empty() {
        return Ok(connectors.into_iter().map(config_of).collect::<Result<_, _>>()?);
    }
    let fix = if resources.iter().any(|resource| resource["kind"] == "Template") {
        "For an OpenShift template, give Outfall the output of `oc process -o yaml`."
    } else {
        "Give Outfall the file that has the connector's config."
    };
    Err(FormError { cause: "has no KafkaConnector, and no map with \"connector.class\"".into(), fix })
}
