//! A worker's routes: health, metrics, status and settings, along with the Kafka Connect API.
//!
//! The handlers in this file read only each connector's status in memory. They never wait for Postgres or Kafka.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::{metrics, resyncs};
use crate::debezium::connect_api;
use crate::ops::status::{WorkerConfigs, WorkerReport};
use crate::pipeline::Status;
use crate::worker::{Member, Worker};

pub fn router(worker: Arc<Worker>) -> Router {
    connect_api::routes()
        .route("/health/live", get(liveness))
        .route("/health/ready", get(readiness))
        .route("/metrics", get(scrape))
        .route("/status", get(reports))
        .route("/settings", get(kafka_settings))
        .route("/connectors/{name}/resyncs", get(resyncs::list).post(resyncs::start))
        .with_state(worker)
}

async fn liveness(State(worker): State<Arc<Worker>>) -> Response {
    health(&worker, true, |_, status| status.is_live())
}

/// A connector that was created through the API never makes the worker unready. An unready worker gets no
/// traffic, so nobody could then use the API to fix or delete that connector.
async fn readiness(State(worker): State<Arc<Worker>>) -> Response {
    let runs_every_file = worker.file_problems.borrow().iter().all(|problem| problem.has_earlier_version);
    health(&worker, runs_every_file, |member, status| !member.is_from_file || status.is_ready())
}

/// Replies with status 200 if the worker and every connector are healthy, and 503 otherwise.
fn health(worker: &Worker, is_worker_healthy: bool, is_healthy: fn(&Member, &Status) -> bool) -> Response {
    let describe = |member: &Member| {
        let status = member.status.get();
        json!({
            "connector": member.name,
            "ok": is_healthy(member, &status),
            "state": status.state,
            "fault": status.fault.map(|fault| fault.code),
        })
    };
    let connectors: Vec<_> = worker.members().iter().map(describe).collect();
    let all_ok = is_worker_healthy && connectors.iter().all(|connector| connector["ok"] == true);
    let file_problems = worker.file_problems.borrow().len();
    let code = if all_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, Json(json!({ "ok": all_ok, "connectors": connectors, "file_problems": file_problems })))
        .into_response()
}

async fn scrape(State(worker): State<Arc<Worker>>) -> Response {
    match metrics::render(&worker) {
        Ok(text) => ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn reports(State(worker): State<Arc<Worker>>) -> Json<Vec<WorkerReport>> {
    Json(worker.reports())
}

/// The settings of each connector's latest Kafka producer, if it has had one.
async fn kafka_settings(State(worker): State<Arc<Worker>>) -> Json<WorkerConfigs> {
    let settings_of = |member: Member| {
        let settings = member.status.get().kafka_settings?;
        Some((member.name, (*settings).clone()))
    };
    Json(worker.members().into_iter().filter_map(settings_of).collect())
}
