//! A worker's routes. Its own only read what the runs have written down.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::metrics;
use crate::debezium::connect_api;
use crate::ops::status::{WorkerConfigs, WorkerReport};
use crate::pipeline::Status;
use crate::worker::{Member, Worker};

type Shared = State<Arc<Worker>>;

pub fn router(worker: Arc<Worker>) -> Router {
    // A worker that is out of service could not be told to mend or delete a connector.
    let is_ready = |member: &Member, status: &Status| !member.is_from_file || status.is_ready();
    connect_api::routes()
        .route(
            "/health/live",
            get(async |State(worker): Shared| health(&worker, |_, status| status.is_live())),
        )
        .route("/health/ready", get(async move |State(worker): Shared| health(&worker, is_ready)))
        .route(
            "/metrics",
            get(async |State(worker): Shared| {
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&worker.members()))
            }),
        )
        .route("/status", get(async |State(worker): Shared| Json(reports(&worker))))
        .route("/settings", get(async |State(worker): Shared| Json(configs(&worker))))
        .with_state(worker)
}

fn health(worker: &Worker, is_well: fn(&Member, &Status) -> bool) -> (StatusCode, Json<serde_json::Value>) {
    let describe = |member: &Member| {
        let status = member.status.get();
        json!({ "connector": member.name, "ok": is_well(member, &status), "state": status.state, "fault": status.fault.map(|fault| fault.code) })
    };
    let connectors = Vec::from_iter(worker.members().iter().map(describe));
    let ok = connectors.iter().all(|connector| connector["ok"] == true);
    (
        if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        Json(json!({ "ok": ok, "connectors": connectors })),
    )
}

fn reports(worker: &Worker) -> Vec<WorkerReport> {
    worker.members().iter().map(|member| WorkerReport::new(&member.name, &member.status.get())).collect()
}

fn configs(worker: &Worker) -> WorkerConfigs {
    worker
        .members()
        .into_iter()
        .filter_map(|member| Some((member.name, (*member.status.get().kafka_settings?).clone())))
        .collect()
}
