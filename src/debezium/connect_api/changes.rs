//! The calls that change a connector. Each writes a note to the board, on which every worker then acts.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use outfall_core::text::quoted;
use serde_json::{Value, json};

use super::views::{self, ConnectorView};
use super::{Answer, ApiError, Shared, bad_request, body, fresh_board, not_found, ok, plugins};
use crate::debezium::config::{self, ConnectConfig};
use crate::worker::{Update, Wanted, Worker};

const MAX_CONNECTORS: usize = 1000;
const MAX_CONFIG_BYTES: usize = 256 * 1024;

pub fn flat(config: &Value) -> Result<ConnectConfig, ApiError> {
    config::from_json(config).map_err(|why| bad_request(format!("The config {why}.")))
}

fn require_changeable(entry: &ConnectorView) -> Result<(), ApiError> {
    match entry.is_from_file() {
        true => Err(bad_request(format!(
            "The connector {} comes from a file. Change the file, and restart the workers.",
            quoted(&entry.name)
        ))),
        false => Ok(()),
    }
}

/// Checks the config and stores it. With `first`, the connector is new and starts in that state.
async fn store(worker: &Arc<Worker>, name: &str, mut config: ConnectConfig, first: Option<Wanted>) -> Answer {
    if name.is_empty() || config.entry("name".into()).or_insert(name.into()).trim() != name {
        return Err(bad_request("The connector's name is empty, or differs from the one in its config."));
    } else if matches!(name, "." | "..") {
        return Err(bad_request(
            "No URL can name a connector that is called . or .., so choose another name.",
        ));
    } else if config.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_CONFIG_BYTES {
        return Err(bad_request("A config has at most 256 KiB."));
    } else if first.is_some() && views::names(worker).len() >= MAX_CONNECTORS {
        return Err(bad_request("There are 1,000 connectors already, which is the limit."));
    }
    let (problems, warnings) = plugins::examine(worker, name, &config).await;
    if !problems.is_empty() {
        let list = String::from_iter(problems.iter().map(|(_, fault)| format!("\n{fault}")));
        return Err(bad_request(format!(
            "Connector configuration is invalid and contains the following {} error(s):{list}",
            problems.len()
        )));
    }
    warnings.iter().for_each(|warning| tracing::warn!(connector = name, "{warning}"));
    let board = fresh_board(worker).await?;
    if first.is_some() && ConnectorView::find(worker, name).is_ok() {
        return Err(exists(name));
    }
    board
        .write(name, &Vec::from_iter(first.map(Update::Wanted).into_iter().chain([Update::Config(config)])))
        .await?;
    let mut info = ConnectorView::find(worker, name)?.info();
    if first.is_none() {
        return ok(info);
    }
    info["tasks"] = json!([]);
    let location = format!("/connectors/{}", outfall_kit::http::escape(name))
        .replace("%2D", "-")
        .replace("%2E", ".")
        .replace("%5F", "_");
    Ok((StatusCode::CREATED, [(header::LOCATION, location)], Json(info)).into_response())
}

fn exists(name: &str) -> ApiError {
    ApiError(StatusCode::CONFLICT, format!("Connector {} already exists", quoted(name).trim_matches('"')))
}

pub async fn create(State(worker): Shared, bytes: Bytes) -> Answer {
    let request = body(&bytes)?;
    let name = request["name"].as_str().unwrap_or_default().trim();
    let first = match request["initial_state"].as_str().map(str::to_ascii_lowercase) {
        None => Wanted::Running,
        Some(state) => serde_json::from_value(json!(state))
            .map_err(|_| bad_request("`initial_state` is RUNNING, PAUSED or STOPPED."))?,
    };
    fresh_board(&worker).await?;
    if ConnectorView::find(&worker, name).is_ok() {
        return Err(exists(name));
    }
    store(&worker, name, flat(&request["config"])?, Some(first)).await
}

pub async fn replace(State(worker): Shared, Path(name): Path<String>, bytes: Bytes) -> Answer {
    let config = flat(&body(&bytes)?)?;
    fresh_board(&worker).await?;
    let known = ConnectorView::find(&worker, &name).ok();
    known.iter().try_for_each(require_changeable)?;
    store(&worker, &name, config, known.is_none().then_some(Wanted::Running)).await
}

pub async fn patch(State(worker): Shared, Path(name): Path<String>, bytes: Bytes) -> Answer {
    let changes = body(&bytes)?;
    fresh_board(&worker).await?;
    let mut entry = ConnectorView::find(&worker, &name)?;
    require_changeable(&entry)?;
    entry.config.retain(|key, _| changes.get(key).is_none());
    entry.config.extend(flat(&changes)?);
    store(&worker, &name, entry.config, None).await
}

pub async fn delete(State(worker): Shared, Path(name): Path<String>) -> Answer {
    let board = fresh_board(&worker).await?;
    let entry = ConnectorView::find(&worker, &name)?;
    require_changeable(&entry)?;
    board.write(&name, &[Update::Delete]).await?;
    if let Some(connector) = entry.member.and_then(|member| member.connector) {
        tracing::warn!(
            connector = name,
            "deleted. The slot {} stays, and holds WAL until it is dropped.",
            quoted(&connector.postgres.slot)
        );
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn want(State(worker): Shared, Path(name): Path<String>, wanted: Wanted) -> Answer {
    let board = fresh_board(&worker).await?;
    ConnectorView::find(&worker, &name)?;
    board.write(&name, &[Update::Wanted(wanted)]).await?;
    Ok(if wanted == Wanted::Stopped { StatusCode::NO_CONTENT } else { StatusCode::ACCEPTED }.into_response())
}

async fn start_anew(worker: &Worker, entry: &ConnectorView) -> Result<(), ApiError> {
    match worker.board.as_ref().filter(|board| board.has_topic()) {
        Some(board) => board.write(&entry.name, &[Update::Restart]).await?,
        None => entry.member.iter().for_each(|member| member.restart.notify_one()),
    }
    Ok(())
}

pub async fn restart(
    State(worker): Shared,
    Path(name): Path<String>,
    Query(query): Query<Vec<(String, String)>>,
) -> Answer {
    let is_set =
        |flag: &str| query.iter().any(|(key, value)| key == flag && value.eq_ignore_ascii_case("true"));
    let (entry, with_tasks, only_failed) =
        (ConnectorView::find(&worker, &name)?, is_set("includeTasks"), is_set("onlyFailed"));
    let mut status = entry.status();
    if !only_failed || (with_tasks && entry.has_failed()) {
        start_anew(&worker, &entry).await?;
        status["tasks"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .for_each(|task| task["state"] = json!("RESTARTING"));
    }
    if !only_failed {
        status["connector"]["state"] = json!("RESTARTING");
    }
    Ok(if with_tasks || only_failed {
        (StatusCode::ACCEPTED, Json(status)).into_response()
    } else {
        StatusCode::NO_CONTENT.into_response()
    })
}

pub async fn restart_task(State(worker): Shared, Path((name, task)): Path<(String, String)>) -> Answer {
    let entry = ConnectorView::find(&worker, &name)?;
    if !entry.has_task(&task) {
        return Err(not_found("Task", &format!("{name}-{task}")));
    }
    start_anew(&worker, &entry).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn reset_topics(State(worker): Shared, Path(name): Path<String>) -> Answer {
    worker.member(&name).inspect(|member| member.status.with(|status| status.topics.clear()));
    if let Some(board) = worker.board.as_ref().filter(|_| !worker.listing(&name).topics.is_empty()) {
        board.write(&name, &[Update::Topics(Default::default())]).await?;
    }
    Ok(StatusCode::ACCEPTED.into_response())
}
