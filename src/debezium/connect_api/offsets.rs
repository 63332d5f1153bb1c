//! The handlers that read and change a connector's checkpoint, which they present as a Debezium source offset.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use outfall_core::fault::Fault;
use serde_json::{Value, json};

use super::connector_view::ConnectorView;
use super::request::synced_config_topic;
use crate::config::Connector;
use crate::debezium::config;
use crate::debezium::handover::stored_offset;
use crate::debezium::offsets::Offset;
use crate::http::api::{ApiError, ApiResult, bad_request, ok, parse_body};
use crate::ops::audit::Attribution;
use crate::pipeline;
use crate::worker::Worker;

pub async fn read(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    let view = ConnectorView::find(&worker, &name)?;
    let connector = loaded_connector(&view)?;
    let offset = stored_offset::read(&connector).await?;
    let entry = offset.map(|offset| json!({ "partition": source_partition(&view), "offset": offset }));
    ok(json!({ "offsets": entry.as_slice() }))
}

pub async fn alter(State(worker): State<Arc<Worker>>, Path(name): Path<String>, body: Bytes) -> ApiResult {
    let request = parse_body(&body)?;
    let view = find_stopped(&worker, &name).await?;
    let partition = source_partition(&view);
    let entry = match request["offsets"].as_array().map(Vec::as_slice) {
        Some([entry]) if entry["partition"] == partition => entry,
        _ => return Err(bad_request(format!("Give one offset, for the partition {partition}."))),
    };
    let offset: Option<Offset> = serde_json::from_value(entry["offset"].clone())
        .map_err(|_| bad_request("An offset needs `lsn`, as a whole number."))?;
    set_offset(&view, offset).await
}

pub async fn reset(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> ApiResult {
    let view = find_stopped(&worker, &name).await?;
    set_offset(&view, None).await
}

/// An `offset` of `None` resets the offset.
async fn set_offset(view: &ConnectorView, offset: Option<Offset>) -> ApiResult {
    let connector = loaded_connector(view)?;
    let message = match offset {
        Some(_) => "The offsets for this connector have been altered successfully.",
        None => "The offsets for this connector have been reset successfully. Its slot stays where it is.",
    };
    // The change runs in a task of its own, so that it finishes even if the client disconnects.
    let set = async move { stored_offset::set(&pipeline::resolve(&connector).await?, offset.as_ref()).await };
    tokio::spawn(Attribution::current().scope(set)).await.map_err(|_| Fault::internal("a request"))??;
    ok(json!({ "message": message }))
}

/// Finds the connector, and returns an error unless it is stopped.
async fn find_stopped(worker: &Worker, name: &str) -> Result<ConnectorView, ApiError> {
    synced_config_topic(worker).await?;
    let view = ConnectorView::find(worker, name)?;
    if !view.is_stopped() {
        return Err(bad_request(
            "Connectors must be in the STOPPED state before their offsets can be modified.",
        ));
    }
    Ok(view)
}

fn loaded_connector(view: &ConnectorView) -> Result<Arc<Connector>, ApiError> {
    let connector = view.member.as_ref().and_then(|member| member.connector.clone());
    connector
        .ok_or_else(|| bad_request("This worker has not read the connector's config. Its status says why."))
}

/// The key under which Debezium stores its offset. Connect calls it a partition, but it is not a Kafka partition.
fn source_partition(view: &ConnectorView) -> Value {
    json!({ "server": config::server_name(&view.config).unwrap_or(&view.name) })
}
