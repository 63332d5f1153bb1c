//! The one plug-in that Outfall stands in for, its options, and the check of a config.

use axum::body::Bytes;
use axum::extract::{Path, State};
use outfall_core::fault::Fault;
use serde_json::{Value, json};

use super::changes::flat;
use super::{Answer, Shared, bad_request, body, not_found, ok};
use crate::debezium::config::options::{self, Group, Treatment};
use crate::debezium::config::{self, ConnectConfig};
use crate::postgres::{Server, Session};
use crate::worker::Worker;

const REQUIRED: [&str; 6] =
    ["name", "connector.class", "topic.prefix", "database.hostname", "database.user", "database.dbname"];
const GROUPS: [&str; 2] = ["Common", "Without effect"];

pub async fn list() -> Answer {
    ok(json!([{ "class": config::CLASS, "type": "source", "version": config::VERSION }]))
}

fn definition(name: &str, default: Option<&str>, group: Option<&Group>, order: usize) -> Value {
    let is_used = group.is_none_or(|group| matches!(group.treatment, Treatment::Same | Treatment::Different));
    json!({
        "name": name,
        "type": if name.contains("password") { "PASSWORD" } else { "STRING" },
        "required": REQUIRED.contains(&name),
        "default_value": default,
        "importance": if REQUIRED.contains(&name) { "HIGH" } else { "LOW" },
        "documentation": group.map(|group| group.note).filter(|note| !note.is_empty()).unwrap_or("As in Debezium."),
        "group": GROUPS[usize::from(!is_used)],
        "order_in_group": order,
        "width": "MEDIUM",
        "display_name": name,
        "dependents": [],
    })
}

fn all_definitions() -> Vec<Value> {
    let all = options::GROUPS.iter().flat_map(|group| group.options().map(move |option| (option, group)));
    let named = all.filter(|((name, _), _)| !name.ends_with('*')).zip(1..);
    named.map(|(((name, default), group), order)| definition(name, default, Some(group), order)).collect()
}

pub async fn definitions(Path(plugin): Path<String>) -> Answer {
    if config::is_class(&plugin) { ok(all_definitions()) } else { Err(not_found("Plugin", &plugin)) }
}

/// Its problems, each with its option, and its warnings. Like Debezium, it asks the database.
pub async fn examine(
    worker: &Worker,
    name: &str,
    config: &ConnectConfig,
) -> (Vec<(String, Fault)>, Vec<String>) {
    let loaded = worker.load(name, config, |_| true);
    let Some(connector) = loaded.connector.filter(|_| loaded.problems.is_empty()) else {
        return (loaded.options.into_iter().zip(loaded.problems).collect(), Vec::new());
    };
    let look = async { Server::read(&Session::connect(&connector.postgres.conninfo).await?).await };
    let problems = look.await.map_or_else(|fault| vec![fault], |server| server.problems(&connector.postgres));
    (
        problems.into_iter().map(|fault| ("database.hostname".into(), fault.for_file("FILE"))).collect(),
        connector.warnings().collect(),
    )
}

pub async fn validate(State(worker): Shared, Path(plugin): Path<String>, bytes: Bytes) -> Answer {
    let config = flat(&body(&bytes)?)?;
    if !config::is_class(&plugin)
        || !config.get("connector.class").is_some_and(|class| config::is_class(class))
    {
        return Err(bad_request(format!(
            "The plug-in and `connector.class` must both be {}.",
            config::CLASS
        )));
    }
    let (problems, _) = examine(&worker, config.get("name").map_or("", |name| name.trim()), &config).await;
    let mut definitions = all_definitions();
    for (option, _) in &problems {
        if definitions.iter().all(|known| known["name"] != *option) {
            definitions.push(definition(option, None, None, definitions.len() + 1));
        }
    }
    let entry = |definition: Value| {
        let name = definition["name"].as_str().unwrap_or_default();
        let errors = Vec::from_iter(
            problems.iter().filter(|(option, _)| option == name).map(|(_, fault)| fault.to_string()),
        );
        let value = config
            .get(name)
            .map_or(definition["default_value"].clone(), |value| json!(config::shown(name, value)));
        json!({ "definition": definition, "value": { "name": name, "value": value, "recommended_values": [], "errors": errors, "visible": true } })
    };
    let configs = Vec::from_iter(definitions.into_iter().map(entry));
    ok(json!({ "name": config::CLASS, "error_count": problems.len(), "groups": GROUPS, "configs": configs }))
}
