//! The listener: health, metrics and status. It only reads what the runs have written down.

mod metrics;

use std::net::SocketAddr;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tokio::net::TcpListener;

use crate::event::{Code, Fault};
use crate::ops::status::WorkerReport;
use crate::run::Status;
use crate::worker::Roster;

/// Binds the address, and serves it in the background for as long as the process lasts.
pub async fn serve(address: SocketAddr, roster: Roster) -> Result<(), Fault> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Fault::new(
            Code::File,
            format!("could not listen on {address}: {error}"),
            "Give --listen another address, or off.",
        )
    })?;
    tracing::info!("listening on {}", listener.local_addr().unwrap_or(address));
    let router = Router::new()
        .route("/health/live", get(|State(roster)| async move { health(&roster, Status::is_live) }))
        .route("/health/ready", get(|State(roster)| async move { health(&roster, Status::is_ready) }))
        .route(
            "/metrics",
            get(|State(roster)| async move {
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&roster))
            }),
        )
        .route("/status", get(|State(roster)| async move { Json(reports(&roster)) }))
        .with_state(roster);
    tokio::spawn(async move { axum::serve(listener, router).await });
    Ok(())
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
