//! Kafka Connect's REST API, with its routes, status codes and shapes.

mod changes;
mod loggers;
mod offsets;
mod plugins;
mod views;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use serde_json::{Value, json};

use crate::worker::{ConfigTopic, Wanted, Worker};

/// Clients turn features on by this, so it is the version of Kafka Connect whose API this is.
const CONNECT_VERSION: &str = "4.4.0";

type Shared = State<Arc<Worker>>;
pub type Answer = Result<Response, ApiError>;

pub struct ApiError(pub StatusCode, pub String);

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error_code": self.0.as_u16(), "message": self.1 }))).into_response()
    }
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> ApiError {
        let status = match (fault.code, fault.class) {
            (Code::File, _) => StatusCode::BAD_REQUEST,
            (_, Class::Retry) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        ApiError(status, fault.for_file("FILE").to_string())
    }
}

pub fn bad_request(message: impl Into<String>) -> ApiError {
    ApiError(StatusCode::BAD_REQUEST, message.into())
}

pub fn not_found(what: &str, name: &str) -> ApiError {
    ApiError(StatusCode::NOT_FOUND, format!("{what} {} not found", quoted(name).trim_matches('"')))
}

pub fn ok(value: impl serde::Serialize) -> Answer {
    Ok(Json(value).into_response())
}

pub fn body(bytes: &Bytes) -> Result<Value, ApiError> {
    // serde's own message could quote a password.
    serde_json::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes)).map_err(|error| {
        bad_request(format!("The body is not JSON, from line {}, column {}.", error.line(), error.column()))
    })
}

/// The board, once it has what other workers have written by now.
async fn fresh_board(worker: &Worker) -> Result<&ConfigTopic, ApiError> {
    let board = worker.board.as_ref().ok_or_else(|| {
        bad_request("This worker has no brokers of its own, so it has nowhere to keep a change. Start it with --brokers.")
    })?;
    board.write("", &[]).await?;
    Ok(board)
}

/// For work that blocks in librdkafka.
pub async fn apart<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, ApiError> {
    let runtime = tokio::runtime::Handle::current();
    Ok(tokio::task::spawn_blocking(move || runtime.block_on(work()))
        .await
        .map_err(|_| Fault::internal("a request"))??)
}

pub fn routes() -> Router<Arc<Worker>> {
    let want = |wanted| put(move |worker, name| changes::want(worker, name, wanted));
    let routes = [
        ("/health", get(health)),
        ("/connectors", get(views::list).post(changes::create)),
        ("/connectors/{name}", get(views::info).delete(changes::delete)),
        ("/connectors/{name}/config", get(views::config).put(changes::replace).patch(changes::patch)),
        ("/connectors/{name}/status", get(views::status)),
        ("/connectors/{name}/pause", want(Wanted::Paused)),
        ("/connectors/{name}/resume", want(Wanted::Running)),
        ("/connectors/{name}/stop", want(Wanted::Stopped)),
        ("/connectors/{name}/restart", post(changes::restart)),
        ("/connectors/{name}/tasks", get(views::tasks)),
        ("/connectors/{name}/tasks/{task}/status", get(views::task_status)),
        ("/connectors/{name}/tasks/{task}/restart", post(changes::restart_task)),
        ("/connectors/{name}/topics", get(views::topics)),
        ("/connectors/{name}/topics/reset", put(changes::reset_topics)),
        ("/connectors/{name}/offsets", get(offsets::read).patch(offsets::alter).delete(offsets::reset)),
        ("/connector-plugins", get(plugins::list)),
        ("/connector-plugins/{plugin}/config", get(plugins::definitions)),
        ("/connector-plugins/{plugin}/config/validate", put(plugins::validate)),
        ("/admin/loggers", get(loggers::list)),
        ("/admin/loggers/{logger}", get(loggers::read).put(loggers::set)),
    ];
    let refuse = |status: StatusCode| async move { ApiError(status, format!("HTTP {status}")) };
    routes
        .into_iter()
        .fold(Router::new().route("/", get(about)), |all, (path, methods)| {
            all.route(path, methods.clone()).route(&format!("{path}/"), methods)
        })
        .fallback(move || refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(move || refuse(StatusCode::METHOD_NOT_ALLOWED))
}

async fn about(State(worker): Shared) -> Answer {
    let cluster = worker.board.as_ref().and_then(ConfigTopic::cluster_id).unwrap_or_default();
    ok(
        json!({ "version": CONNECT_VERSION, "commit": concat!("outfall-", env!("CARGO_PKG_VERSION")), "kafka_cluster_id": cluster }),
    )
}

async fn health(State(worker): Shared) -> Response {
    let (code, status, message) = match worker.board.as_ref().is_some_and(|board| board.listings().is_none())
    {
        true => {
            (StatusCode::SERVICE_UNAVAILABLE, "starting", "The worker has yet to read the shared connectors.")
        }
        false => (StatusCode::OK, "healthy", "The worker is ready to handle requests."),
    };
    (code, Json(json!({ "status": status, "message": message }))).into_response()
}
