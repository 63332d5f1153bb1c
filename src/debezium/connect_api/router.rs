//! The table of Kafka Connect's routes, and the handlers that describe the worker itself.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde_json::json;

use super::{changes, loggers, offsets, plugins, reads};
use crate::http::api::{ApiError, ApiResult, ok};
use crate::worker::{ConfigTopic, TargetState, Worker};

/// The version of Kafka Connect whose API this is. It is reported instead of Outfall's own version, because
/// clients use it to decide which features they can use.
const CONNECT_VERSION: &str = "4.4.0";

pub fn routes() -> Router<Arc<Worker>> {
    let set_state = |wanted| put(move |worker, name| changes::set_wanted_state(worker, name, wanted));
    let routes = [
        ("/health", get(health)),
        ("/connectors", get(reads::list).post(changes::create)),
        ("/connectors/{name}", get(reads::info).delete(changes::delete)),
        ("/connectors/{name}/config", get(reads::config).put(changes::replace).patch(changes::patch)),
        ("/connectors/{name}/status", get(reads::status)),
        ("/connectors/{name}/pause", set_state(TargetState::Paused)),
        ("/connectors/{name}/resume", set_state(TargetState::Running)),
        ("/connectors/{name}/stop", set_state(TargetState::Stopped)),
        ("/connectors/{name}/restart", post(changes::restart)),
        ("/connectors/{name}/tasks", get(reads::tasks)),
        ("/connectors/{name}/tasks/{task}/status", get(reads::task_status)),
        ("/connectors/{name}/tasks/{task}/restart", post(changes::restart_task)),
        ("/connectors/{name}/topics", get(reads::topics)),
        ("/connectors/{name}/topics/reset", put(changes::reset_topics)),
        ("/connectors/{name}/offsets", get(offsets::read).patch(offsets::alter).delete(offsets::reset)),
        ("/connector-plugins", get(plugins::list)),
        ("/connector-plugins/{plugin}/config", get(plugins::definitions)),
        ("/connector-plugins/{plugin}/config/validate", put(plugins::validate)),
        ("/admin/loggers", get(loggers::list)),
        ("/admin/loggers/{logger}", get(loggers::read).put(loggers::set)),
    ];
    let mut router = Router::new().route("/", get(server_info));
    for (path, handlers) in routes {
        // Kafka Connect accepts every path with a trailing slash too.
        router = router.route(path, handlers.clone()).route(&format!("{path}/"), handlers);
    }
    router
        .fallback(async || status_error(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async || status_error(StatusCode::METHOD_NOT_ALLOWED))
}

fn status_error(status: StatusCode) -> ApiError {
    ApiError::new(status, format!("HTTP {status}"))
}

async fn server_info(State(worker): State<Arc<Worker>>) -> ApiResult {
    let cluster_id = worker.config_topic.as_ref().and_then(ConfigTopic::cluster_id).unwrap_or_default();
    ok(json!({
        "version": CONNECT_VERSION,
        "commit": concat!("outfall-", env!("CARGO_PKG_VERSION")),
        "kafka_cluster_id": cluster_id,
    }))
}

async fn health(State(worker): State<Arc<Worker>>) -> Response {
    let is_starting =
        worker.config_topic.as_ref().is_some_and(|config_topic| config_topic.shared_states().is_none());
    if is_starting {
        let body =
            json!({ "status": "starting", "message": "The worker has yet to read the shared connectors." });
        (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
    } else {
        Json(json!({ "status": "healthy", "message": "The worker is ready to handle requests." }))
            .into_response()
    }
}
