//! A worker's routes. They only read what the runs have written down.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::metrics;
use crate::ops::status::{WorkerConfigs, WorkerReport};
use crate::run::Status;
use crate::worker::Roster;

pub fn router(roster: Roster) -> Router {
    Router::new()
        .route("/health/live", get(|State(roster)| async move { health(&roster, Status::is_live) }))
        .route("/health/ready", get(|State(roster)| async move { health(&roster, Status::is_ready) }))
        .route(
            "/metrics",
            get(|State(roster)| async move {
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&roster))
            }),
        )
        .route("/status", get(|State(roster)| async move { Json(reports(&roster)) }))
        .route("/settings", get(|State(roster)| async move { Json(configs(&roster)) }))
        .with_state(roster)
}

fn health(roster: &Roster, is_well: fn(&Status) -> bool) -> (StatusCode, Json<serde_json::Value>) {
    let statuses: Vec<_> = roster.iter().map(|(connector, status)| (&connector.name, status.get())).collect();
    let ok = statuses.iter().all(|(_, status)| is_well(status));
    let describe = |(name, status): &(&String, Status)| json!({ "connector": name, "ok": is_well(status), "state": status.state, "fault": status.fault.as_ref().map(|fault| fault.code) });
    let code = if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, Json(json!({ "ok": ok, "connectors": statuses.iter().map(describe).collect::<Vec<_>>() })))
}

fn reports(roster: &Roster) -> Vec<WorkerReport> {
    roster.iter().map(|(connector, status)| WorkerReport::new(connector, &status.get())).collect()
}

fn configs(roster: &Roster) -> WorkerConfigs {
    let configs = roster.iter().map(|(connector, status)| (&connector.name, status.get().kafka_settings));
    configs.filter_map(|(name, settings)| Some((name.clone(), (*settings?).clone()))).collect()
}
