//! The handlers for connector plug-ins. The only plug-in is Debezium's Postgres connector, which Outfall replaces.
//! They list its options and validate a config.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use outfall_core::fault::Fault;
use serde_json::{Value, json};

use super::request::parse_config;
use crate::config::Connector;
use crate::debezium::config::options::{self, Group, Treatment};
use crate::debezium::config::{self, ConnectConfig};
use crate::http::api::{ApiResult, bad_request, not_found, ok, parse_body};
use crate::postgres::{Server, Session};
use crate::worker::Worker;

const REQUIRED_OPTIONS: [&str; 6] =
    ["name", "connector.class", "topic.prefix", "database.hostname", "database.user", "database.dbname"];
/// The heading under which a user interface shows the options that Outfall acts on.
const COMMON_GROUP: &str = "Common";
/// The heading for all other options.
const UNUSED_GROUP: &str = "Without effect";

pub struct Validation {
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
}

pub struct Problem {
    /// The option under which the API reports the fault.
    option: String,
    pub fault: Fault,
}

pub async fn list() -> ApiResult {
    ok(json!([{ "class": config::CONNECTOR_CLASS, "type": "source", "version": config::VERSION }]))
}

pub async fn definitions(Path(plugin): Path<String>) -> ApiResult {
    if config::is_connector_class(&plugin) {
        ok(all_definitions())
    } else {
        Err(not_found("Plugin", &plugin))
    }
}

/// Replies with the definition, the value and the errors of every option.
pub async fn validate(
    State(worker): State<Arc<Worker>>,
    Path(plugin): Path<String>,
    body: Bytes,
) -> ApiResult {
    let config = parse_config(&parse_body(&body)?)?;
    let has_known_class =
        config.get("connector.class").is_some_and(|class| config::is_connector_class(class));
    if !config::is_connector_class(&plugin) || !has_known_class {
        return Err(bad_request(format!(
            "The plug-in and `connector.class` must both be {}.",
            config::CONNECTOR_CLASS
        )));
    }
    let name = config.get("name").map_or("", |name| name.trim());
    let problems = validate_config(&worker, name, &config).await.problems;

    // The reply can show an error only under a definition, so an unlisted option that has a problem gets one.
    let mut definitions = all_definitions();
    for Problem { option, .. } in &problems {
        if definitions.iter().all(|known| known["name"] != *option) {
            definitions.push(definition(option, None, None, definitions.len() + 1));
        }
    }
    let configs: Vec<_> =
        definitions.iter().map(|definition| validated_option(definition, &config, &problems)).collect();
    ok(json!({
        "name": config::CONNECTOR_CLASS,
        "error_count": problems.len(),
        "groups": [COMMON_GROUP, UNUSED_GROUP],
        "configs": configs,
    }))
}

/// Checks a config. Like Debezium, this also connects to the database and checks its settings.
pub async fn validate_config(worker: &Worker, name: &str, config: &ConnectConfig) -> Validation {
    let loaded = worker.load_api_config(name, config, |_| true);
    let Some(connector) = loaded.connector.filter(|_| loaded.problems.is_empty()) else {
        let problems = loaded.problem_options.into_iter().zip(loaded.problems);
        let problems = problems.map(|(option, fault)| Problem { option, fault }).collect();
        return Validation { problems, warnings: Vec::new() };
    };
    let faults = match read_server(&connector).await {
        Ok(server) => server.problems(&connector.postgres),
        Err(fault) => vec![fault],
    };
    let to_problem =
        |fault: Fault| Problem { option: "database.hostname".into(), fault: fault.for_file("FILE") };
    Validation {
        problems: faults.into_iter().map(to_problem).collect(),
        warnings: connector.warnings().collect(),
    }
}

async fn read_server(connector: &Connector) -> Result<Server, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    Server::read(&session).await
}

/// The definitions of all options, except patterns such as `internal.*`.
fn all_definitions() -> Vec<Value> {
    let mut definitions = Vec::new();
    for group in options::GROUPS.iter() {
        for (name, default) in group.options().filter(|(name, _)| !name.ends_with('*')) {
            definitions.push(definition(name, default, Some(group), definitions.len() + 1));
        }
    }
    definitions
}

/// Describes an option in the form of Kafka Connect's `ConfigKeyInfo`. `group` is `None` for an unlisted option.
fn definition(name: &str, default: Option<&str>, group: Option<&Group>, order: usize) -> Value {
    let has_effect =
        group.is_none_or(|group| matches!(group.treatment, Treatment::Same | Treatment::Different));
    let is_required = REQUIRED_OPTIONS.contains(&name);
    let note = group.map(|group| group.note).filter(|note| !note.is_empty());
    json!({
        "name": name,
        "type": if name.contains("password") { "PASSWORD" } else { "STRING" },
        "required": is_required,
        "default_value": default,
        "importance": if is_required { "HIGH" } else { "LOW" },
        "documentation": note.unwrap_or("As in Debezium."),
        "group": if has_effect { COMMON_GROUP } else { UNUSED_GROUP },
        "order_in_group": order,
        "width": "MEDIUM",
        "display_name": name,
        "dependents": [],
    })
}

/// Pairs an option's definition with its value in `config` and its errors.
fn validated_option(definition: &Value, config: &ConnectConfig, problems: &[Problem]) -> Value {
    let name = definition["name"].as_str().unwrap_or_default();
    let own_problems = problems.iter().filter(|problem| problem.option == name);
    let errors: Vec<_> = own_problems.map(|problem| problem.fault.to_string()).collect();
    let value = match config.get(name) {
        Some(value) => json!(config::mask_secret(name, value)),
        None => definition["default_value"].clone(),
    };
    json!({
        "definition": definition,
        "value": { "name": name, "value": value, "recommended_values": [], "errors": errors, "visible": true },
    })
}
