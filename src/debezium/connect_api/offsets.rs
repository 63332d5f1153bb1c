//! A connector's checkpoint, as the offset of Kafka Connect.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use serde_json::json;

use super::views::ConnectorView;
use super::{Answer, ApiError, Shared, apart, bad_request, body, fresh_board, ok};
use crate::config::Connector;
use crate::debezium::config;
use crate::debezium::offsets::{self, Offset};
use crate::pipeline;
use crate::worker::Worker;

fn connector(entry: &ConnectorView) -> Result<Arc<Connector>, ApiError> {
    let connector = entry.member.as_ref().and_then(|member| member.connector.clone());
    connector
        .ok_or_else(|| bad_request("This worker has not read the connector's config. Its status says why."))
}

fn partition(entry: &ConnectorView) -> serde_json::Value {
    json!({ "server": config::server_name(&entry.config).unwrap_or(&entry.name) })
}

async fn stopped(worker: &Worker, name: &str) -> Result<ConnectorView, ApiError> {
    fresh_board(worker).await?;
    let entry = ConnectorView::find(worker, name)?;
    if entry.is_stopped() {
        Ok(entry)
    } else {
        Err(bad_request("Connectors must be in the STOPPED state before their offsets can be modified."))
    }
}

pub async fn read(State(worker): Shared, Path(name): Path<String>) -> Answer {
    let entry = ConnectorView::find(&worker, &name)?;
    let connector = connector(&entry)?;
    let offset = apart(async move || offsets::read(&connector).await).await?;
    ok(
        json!({ "offsets": Vec::from_iter(offset.map(|offset| json!({ "partition": partition(&entry), "offset": offset }))) }),
    )
}

pub async fn alter(State(worker): Shared, Path(name): Path<String>, bytes: Bytes) -> Answer {
    let (request, entry) = (body(&bytes)?, stopped(&worker, &name).await?);
    let offset = match request["offsets"].as_array().map(Vec::as_slice) {
        Some([one]) if one["partition"] == partition(&entry) => {
            serde_json::from_value::<Option<Offset>>(one["offset"].clone())
        }
        _ => return Err(bad_request(format!("Give one offset, for the partition {}.", partition(&entry)))),
    };
    change(&entry, offset.map_err(|_| bad_request("An offset needs `lsn`, as a whole number."))?).await
}

pub async fn reset(State(worker): Shared, Path(name): Path<String>) -> Answer {
    change(&stopped(&worker, &name).await?, None).await
}

async fn change(entry: &ConnectorView, offset: Option<Offset>) -> Answer {
    let connector = connector(entry)?;
    let message = match offset {
        Some(_) => "The offsets for this connector have been altered successfully.",
        None => "The offsets for this connector have been reset successfully. Its slot stays where it is.",
    };
    apart(async move || offsets::set(&pipeline::resolve(&connector).await?, offset.as_ref()).await).await?;
    ok(json!({ "message": message }))
}
