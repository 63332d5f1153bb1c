//! The handlers that change a connector. A handler writes an update to the config topic, and every worker acts on
//! that update when it reads it.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use outfall_core::text::quoted;
use serde_json::json;

use super::connector_view::{ConnectorView, connector_names};
use super::plugins::{Validation, validate_config};
use super::request::{Parameters, has_parameter, parse_config, synced_config_topic};
use crate::debezium::config::ConnectConfig;
use crate::http::api::{ApiError, ApiResult, bad_request, ok, parse_body};
use crate::support::urls::escape;
use crate::worker::{TargetState, Update, Worker};

const MAX_CONNECTORS: usize = 1000;
const MAX_CONFIG_BYTES: usize = 256 * 1024;

pub async fn create(State(worker): State<Arc<Worker>>, body: Bytes) -> ApiResult {
    let request = parse_body(&body)?;
    let name = request["name"].as_str().unwrap_or_default().trim();
    let initial_state = match request["initial_state"].as_str() {
        None => TargetState::Running,
        Some(state) => serde_json::from_value(json!(state.to_ascii_lowercase()))
            .map_err(|_| bad_request("`initial_state` is RUNNING, PAUSED or STOPPED."))?,
    };
    synced_config_topic(&worker).await?;
    require_unused_name(&worker, name)?;
    store_new(&worker, name, parse_config(&request["config"])?, initial_state).await
}

/// Replaces the connector's config, or creates the connector if it does not exist.
pub async fn replace(State(worker): State<Arc<Worker>>, Path(name): Path<String>, body: Bytes) -> ApiResult {
    let config = parse_config(&parse_body(&body)?)?;
    synced_config_topic(&worker).await?;
    let Ok(view) = ConnectorView::find(&worker, &name) else {
        return store_new(&worker, &name, config, TargetState::Running).await;
    };
    require_not_from_file(&view)?;
    store_existing(&worker, &name, config).await
}

/// Changes the options that the body names. A null value removes an option.
pub async fn patch(State(worker): State<Arc<Worker>>, Path(name): Path<String>, body: Bytes) -> ApiResult {
    let changes = parse_body(&body)?;
    synced_config_topic(&worker).await?;
    let view = ConnectorView::find(&worker, &name)?;
    require_not_from_file(&view)?;
    let mut config = view.config;
    config.retain(|option, _| changes.get(option).is_none());
    config.extend(parse_config(&changes)?);
    store_existing(&worker, &name, config).await
}

async fn store_new(
    worker: &Worker,
    name: &str,
    config: ConnectConfig,
    initial_state: TargetState,
) -> ApiResult {
    let config = with_checked_name_and_size(name, config)?;
    if connector_names(worker).len() >= MAX_CONNECTORS {
        return Err(bad_request("There are 1,000 connectors already, which is the limit."));
    }
    require_valid(worker, name, &config).await?;
    // Validation waits for Postgres, and another request may have taken the name in that time.
    let config_topic = synced_config_topic(worker).await?;
    require_unused_name(worker, name)?;
    config_topic.write(name, &[Update::TargetState(initial_state), Update::Config(config)]).await?;

    let mut info = ConnectorView::find(worker, name)?.info();
    // Kafka Connect lists no tasks for a connector that it has just created.
    info["tasks"] = json!([]);
    let location =
        format!("/connectors/{}", escape(name)).replace("%2D", "-").replace("%2E", ".").replace("%5F", "_");
    Ok((StatusCode::CREATED, [(header::LOCATION, location)], Json(info)).into_response())
}

async fn store_existing(worker: &Worker, name: &str, config: ConnectConfig) -> ApiResult {
    let config = with_checked_name_and_size(name, config)?;
    require_valid(worker, name, &config).await?;
    synced_config_topic(worker).await?.write(name, &[Update::Config(config)]).await?;
    ok(ConnectorView::find(worker, name)?.info())
}

/// Adds the option `name` if the config lacks it, and checks the name and the config's size.
fn with_checked_name_and_size(name: &str, mut config: ConnectConfig) -> Result<ConnectConfig, ApiError> {
    let name_in_config = config.entry("name".into()).or_insert(name.into());
    if name.is_empty() || name_in_config.trim() != name {
        return Err(bad_request("The connector's name is empty, or differs from the one in its config."));
    }
    if matches!(name, "." | "..") {
        return Err(bad_request(
            "No URL can name a connector that is called . or .., so choose another name.",
        ));
    }
    let config_bytes: usize = config.iter().map(|(option, value)| option.len() + value.len()).sum();
    if config_bytes > MAX_CONFIG_BYTES {
        return Err(bad_request("A config has at most 256 KiB."));
    }
    Ok(config)
}

/// Returns an error that lists the config's problems. If it has none, this logs its warnings.
async fn require_valid(worker: &Worker, name: &str, config: &ConnectConfig) -> Result<(), ApiError> {
    let Validation { problems, warnings } = validate_config(worker, name, config).await;
    if !problems.is_empty() {
        let list: String = problems.iter().map(|problem| format!("\n{}", problem.fault)).collect();
        return Err(bad_request(format!(
            "Connector configuration is invalid and contains the following {} error(s):{list}",
            problems.len()
        )));
    }
    for warning in warnings {
        tracing::warn!(connector = name, "{warning}");
    }
    Ok(())
}

fn require_unused_name(worker: &Worker, name: &str) -> Result<(), ApiError> {
    if ConnectorView::find(worker, name).is_ok() {
        let message = format!("Connector {} already exists", quoted(name).trim_matches('"'));
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    }
    Ok(())
}

fn require_not_from_file(view: &ConnectorView) -> Result<(), ApiError> {
    if view.is_from_file() {
        return Err(bad_request(format!(
            "The connector {} comes from a file. Change the file on every worker.",
            quoted(&view.name)
        )));
    }
    Ok(())
}

pub async fn delete(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    let config_topic = synced_config_topic(&worker).await?;
    let view = ConnectorView::find(&worker, &name)?;
    require_not_from_file(&view)?;
    config_topic.write(&name, &[Update::Delete]).await?;
    if let Some(connector) = view.member.and_then(|member| member.connector) {
        tracing::warn!(
            connector = name,
            "deleted. The slot {} stays, and holds WAL until it is dropped.",
            quoted(&connector.postgres.slot)
        );
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Pauses, resumes or stops the connector on every worker.
pub async fn set_wanted_state(
    State(worker): State<Arc<Worker>>,
    Path(name): Path<String>,
    wanted: TargetState,
) -> ApiResult {
    let config_topic = synced_config_topic(&worker).await?;
    ConnectorView::find(&worker, &name)?;
    config_topic.write(&name, &[Update::TargetState(wanted)]).await?;
    let status = if wanted == TargetState::Stopped { StatusCode::NO_CONTENT } else { StatusCode::ACCEPTED };
    Ok(status.into_response())
}

/// Restarts the connector's run. Only a task can fail, never the connector itself, so `onlyFailed` restarts
/// nothing unless `includeTasks` is set too.
pub async fn restart(
    State(worker): State<Arc<Worker>>,
    Path(name): Path<String>,
    Query(parameters): Query<Parameters>,
) -> ApiResult {
    let view = ConnectorView::find(&worker, &name)?;
    let include_tasks = has_parameter(&parameters, "includeTasks", "true");
    let only_failed = has_parameter(&parameters, "onlyFailed", "true");
    let mut status = view.status();
    if !only_failed || (include_tasks && view.has_failed()) {
        request_restart(&worker, &view).await?;
        for task in status["tasks"].as_array_mut().into_iter().flatten() {
            task["state"] = json!("RESTARTING");
        }
    }
    if !only_failed {
        status["connector"]["state"] = json!("RESTARTING");
    }
    if include_tasks || only_failed {
        Ok((StatusCode::ACCEPTED, Json(status)).into_response())
    } else {
        Ok(StatusCode::NO_CONTENT.into_response())
    }
}

pub async fn restart_task(
    State(worker): State<Arc<Worker>>,
    Path((name, task_id)): Path<(String, String)>,
) -> ApiResult {
    let view = ConnectorView::find(&worker, &name)?;
    view.require_task(&task_id)?;
    request_restart(&worker, &view).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Restarts the connector on every worker if the config topic exists, and otherwise only on this worker.
async fn request_restart(worker: &Worker, view: &ConnectorView) -> Result<(), ApiError> {
    if let Some(config_topic) = &worker.config_topic
        && config_topic.has_topic()
    {
        config_topic.write(&view.name, &[Update::Restart]).await?;
    } else if let Some(member) = &view.member {
        member.restart.notify_one();
    }
    Ok(())
}

/// Clears the list of topics that the connector has published to.
pub async fn reset_topics(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    if let Some(member) = worker.member(&name) {
        member.status.with(|status| status.topics.clear());
    }
    if let Some(config_topic) = &worker.config_topic
        && !worker.shared_state(&name).topics.is_empty()
    {
        config_topic.write(&name, &[Update::Topics(Default::default())]).await?;
    }
    Ok(StatusCode::ACCEPTED.into_response())
}
