//! The listener: health, metrics and status. It only reads what the runs have written down.

mod guard;
mod metrics;
mod server;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router, middleware};
use serde_json::json;
use tokio::net::TcpListener;

use guard::Guard;

use crate::config::WorkerSettings;
use crate::event::{Code, Fault};
use crate::ops::status::{WorkerConfigs, WorkerReport};
use crate::run::Status;
use crate::worker::Roster;

const SHORT_TOKEN_BYTES: usize = 16;

/// Binds the address, and serves it in the background for as long as the process lasts.
pub async fn serve(address: SocketAddr, settings: &WorkerSettings, roster: Roster) -> Result<(), Fault> {
    let guard =
        Guard { token: settings.api_token()?, is_on_loopback: address.ip().to_canonical().is_loopback() };
    let tls = tls::Acceptor::of(settings)?;
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Fault::new(
            Code::File,
            format!("could not listen on {address}: {error}"),
            "Give --listen another address, or off.",
        )
    })?;
    tracing::info!("listening on {}", listener.local_addr().unwrap_or(address));
    match &guard.token {
        None if !guard.is_on_loopback => {
            tracing::info!("only health and metrics are served, since OUTFALL_API_TOKEN is not set")
        }
        Some(token) if token.first().len() < SHORT_TOKEN_BYTES => tracing::warn!(
            "the API token has fewer than {SHORT_TOKEN_BYTES} characters, so it can be guessed"
        ),
        _ => {}
    }
    if guard.token.is_some() && !guard.is_on_loopback && tls.is_none() {
        tracing::warn!(
            "the API token travels in the clear. Set --tls-cert and --tls-key, unless a proxy adds TLS."
        );
    }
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
        .route("/settings", get(|State(roster)| async move { Json(configs(&roster)) }))
        .with_state(roster)
        .layer(DefaultBodyLimit::max(guard::MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::admit));
    tokio::spawn(server::accept(listener, tls, router));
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

fn configs(roster: &Roster) -> WorkerConfigs {
    let configs = roster.iter().map(|(connector, status)| (&connector.name, status.get().kafka_settings));
    configs.filter_map(|(name, settings)| Some((name.clone(), (*settings?).clone()))).collect()
}
