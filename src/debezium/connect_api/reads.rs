//! The handlers that show connectors. They reply from what the worker already knows, and change nothing.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use serde_json::{Map, Value, json};

use super::connector_view::{ConnectorView, connector_names, require_started};
use super::request::Parameters;
use crate::http::api::{ApiResult, ok};
use crate::worker::Worker;

/// Replies with the connectors' names. With `?expand=status` or `?expand=info`, it replies with an object that
/// has those details under each name.
pub async fn list(State(worker): State<Arc<Worker>>, Query(parameters): Query<Parameters>) -> ApiResult {
    require_started(&worker)?;
    let expansions: Vec<_> =
        parameters.iter().filter(|(key, _)| key == "expand").map(|(_, value)| value.as_str()).collect();
    if expansions.is_empty() {
        return ok(connector_names(&worker));
    }
    let mut connectors = Map::new();
    for name in connector_names(&worker) {
        let Ok(view) = ConnectorView::find(&worker, &name) else { continue };
        let mut details = Map::new();
        if expansions.contains(&"status") {
            details.insert("status".into(), view.status());
        }
        if expansions.contains(&"info") {
            details.insert("info".into(), view.info());
        }
        connectors.insert(name, Value::Object(details));
    }
    ok(connectors)
}

pub async fn info(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    ok(ConnectorView::find(&worker, &name)?.info())
}

pub async fn config(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    ok(ConnectorView::find(&worker, &name)?.config)
}

pub async fn status(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    ok(ConnectorView::find(&worker, &name)?.status())
}

pub async fn tasks(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    let view = ConnectorView::find(&worker, &name)?;
    let tasks: Vec<_> = view.task_ids().iter().map(|id| json!({ "id": id, "config": view.config })).collect();
    ok(tasks)
}

pub async fn task_status(
    State(worker): State<Arc<Worker>>,
    Path((name, task_id)): Path<(String, String)>,
) -> ApiResult {
    let view = ConnectorView::find(&worker, &name)?;
    view.require_task(&task_id)?;
    ok(&view.status()["tasks"][0])
}

/// Replies with the topics that this worker has published to, and those that are recorded in the config topic.
pub async fn topics(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    let member = worker.member(&name);
    let mut topics =
        member.map(|member| member.status.with(|status| status.topics.clone())).unwrap_or_default();
    topics.extend(worker.shared_state(&name).topics);
    ok(json!({ &name: { "topics": topics } }))
}
