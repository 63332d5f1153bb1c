//! Reads and sets a connector's checkpoint as a Debezium offset, for the offset routes of Kafka Connect's API.

use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use serde_json::json;

use super::settle::Reach;
use crate::config::Connector;
use crate::debezium::offsets::Offset;
use crate::kafka::Failure;
use crate::ops::inspection::{Inspection, Purpose};
use crate::ops::repair_session::{History, RepairSession};
use crate::postgres::Server;

/// Returns `None` if the connector has no checkpoint.
pub async fn read(connector: &Connector) -> Result<Option<Offset>, Fault> {
    let inspection = Inspection::open(connector).await?;
    Ok(inspection.checkpoint().await?.as_ref().map(Offset::of))
}

/// Moves the checkpoint to `offset`. With `None`, it erases the checkpoint.
pub async fn set(connector: &Arc<Connector>, offset: Option<&Offset>) -> Result<(), Fault> {
    replace_checkpoint(connector, offset).await.map_err(|failure| connector.fault_for(failure))
}

async fn replace_checkpoint(connector: &Arc<Connector>, offset: Option<&Offset>) -> Result<(), Failure> {
    let mut repair = RepairSession::open(connector, Purpose::Edit).await?;
    if repair.stored().is_some_and(|stored| stored.old_rows_left() > 0) {
        let cause = "the connector is in the middle of its snapshot";
        return Err(Fault::new(Code::File, cause, "Let it finish first.").into());
    }
    let previous = repair.stored().map(Offset::of);
    let details = json!({ "previous": previous, "offset": offset });
    let Some(offset) = offset else { return repair.erase(History::Keep, "offsets", details).await };
    let slot_lsn = repair.slot_lsn()?;
    let wal_end = Server::wal_end(&repair.session).await?;
    let lsn = offset.floor();
    if lsn < slot_lsn || lsn > wal_end {
        let cause = format!(
            "the offset is at {lsn}, and the slot can give only what lies from {slot_lsn} to {wal_end}"
        );
        return Err(
            Fault::new(Code::File, cause, "To publish earlier rows again, use `outfall replay`.").into()
        );
    }
    let start = repair.start_at(lsn).await?;
    let settled = repair.align_with_topics(start, Some(offset), Reach::Offset).await?;
    repair.save(settled.checkpoint, "offsets", details).await
}
