//! The routes that start a table's resync, and that show the resyncs and the stale tables.
//!
//! They take no SQL condition. It would run as the connector's role, which may do far more than the API allows.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;

use super::api::{ApiError, ApiResult, bad_request, ok, parse_body};
use super::console::operations::{find_connector, find_member, run_operation};
use crate::backfill::snapshot::StaleTable;
use crate::backfill::snapshot::requests::Action;
use crate::ops::resync;
use crate::ops::status::SnapshotReport;
use crate::pipeline;
use crate::worker::Worker;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Body {
    table: String,
    action: Option<Action>,
}

/// Stores a request, and replies without waiting for the resync.
pub async fn start(State(worker): State<Arc<Worker>>, Path(name): Path<String>, body: Bytes) -> ApiResult {
    let connector = find_connector(&worker, &name)?;
    let Ok(Body { table, action }) = serde_json::from_value(parse_body(&body)?) else {
        return Err(bad_request(
            "The body must have \"table\", and may have an \"action\": \"resync\", \"delete-kept-rows\", \"skip-blocked\" or \"dismiss\". \
             For a condition, use `outfall resync --where`.",
        ));
    };
    let request = resync::Request { table, action: action.unwrap_or(Action::Resync), condition: None };
    let operation = run_operation(connector, async move |connector| {
        let connector = pipeline::resolve(&connector).await?;
        let (proposal, table_oid) = resync::propose(&connector, &request).await?;
        let submitted = resync::submit(&connector, &request, table_oid).await?;
        Ok(json!({ "request_id": submitted.request_id, "plan": proposal }))
    });
    Ok((StatusCode::ACCEPTED, Json(operation.await?)).into_response())
}

/// Replies from the last checkpoint that this worker has saved.
pub async fn list(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    let connector = find_connector(&worker, &name)?;
    let status = find_member(&worker, &name)?.status.get();
    let Some(checkpoint) = status.own_checkpoint() else {
        let message =
            "This worker is not publishing the connector. Ask the one that is, or run `outfall status`.";
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    };
    ok(json!({
        "snapshots": Vec::from_iter(checkpoint.snapshots.iter().map(SnapshotReport::new)),
        "stale_tables": StaleTable::list(&connector, checkpoint, &status.resync_failures),
    }))
}
