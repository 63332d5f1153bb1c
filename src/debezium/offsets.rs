//! A position as Debezium stores it, and the reading and setting of a checkpoint in that form.

use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, Transaction};
use outfall_core::event::{Lsn, Position};
use outfall_core::fault::{Code, Fault};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::handover::Reach;
use crate::config::Connector;
use crate::kafka::Failure;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::ops::repair_session::{Purpose, RepairSession};
use crate::pipeline;
use crate::postgres::Session;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offset {
    /// Of the last change that was published.
    pub lsn: u64,
    pub lsn_proc: Option<u64>,
    /// The end of the last commit before that change.
    pub lsn_commit: Option<u64>,
    /// How many of the changes at `lsn` were published.
    pub lsn_events_processed: Option<u64>,
    #[serde(rename = "txId", skip_serializing_if = "Option::is_none")]
    pub xid: Option<u64>,
    pub ts_usec: Option<i64>,
    #[serde(rename = "messageType")]
    pub message_type: Option<String>,
    #[serde(default, skip_serializing)]
    snapshot: Value,
    #[serde(default, skip_serializing)]
    snapshot_completed: Value,
    #[serde(default, skip_serializing)]
    last_snapshot_record: Value,
}

impl Offset {
    pub fn of(checkpoint: &Checkpoint) -> Offset {
        let (lsn, last) = (
            checkpoint.cursor.map_or(checkpoint.lsn, |cursor| cursor.change_lsn).0,
            checkpoint.last_transaction,
        );
        Offset {
            lsn,
            lsn_proc: Some(lsn),
            lsn_commit: Some(checkpoint.lsn.0),
            lsn_events_processed: Some(checkpoint.cursor.map_or(0, |cursor| cursor.index + 1)),
            xid: Some(last.map_or(0, |last| last.xid.into())),
            ts_usec: Some(last.map_or(0, |last| last.commit_time_us)),
            message_type: Some(if checkpoint.cursor.is_some() { "INSERT" } else { "COMMIT" }.into()),
            ..Offset::default()
        }
    }

    pub fn is_inside_snapshot(&self) -> bool {
        let is_true = |flag: &Value| *flag == true || *flag == "true";
        let is_snapshot = !(self.snapshot.is_null()
            || self.snapshot == false
            || self.snapshot == "false"
            || self.snapshot == "INCREMENTAL");
        is_snapshot && !is_true(&self.snapshot_completed) && !is_true(&self.last_snapshot_record)
    }

    fn is_inside_transaction(&self) -> bool {
        self.xid.is_some()
            && self.message_type.as_deref().is_some_and(|kind| !["BEGIN", "COMMIT"].contains(&kind))
    }

    /// Every commit below this was published. A row's own LSN says nothing of other transactions.
    pub fn floor(&self) -> Lsn {
        Lsn(self.lsn_commit.unwrap_or(if self.xid.is_some() { 0 } else { self.lsn }))
    }

    /// Whether it says that the event at `position`, at or above the floor, was published.
    pub fn covers(&self, transaction: &Transaction, position: Position) -> bool {
        let is_its = self.is_inside_transaction() && self.xid.map(|xid| xid as u32) == Some(transaction.xid);
        is_its
            && (position.change_lsn.0, position.index)
                < (self.lsn, self.lsn_events_processed.unwrap_or(1).max(1))
    }
}

pub async fn read(connector: &Connector) -> Result<Option<Offset>, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    Ok(pipeline::peek(connector, &session, None, ReadMode::Settled).await?.as_ref().map(Offset::of))
}

/// `None` removes the checkpoint.
pub async fn set(connector: &Arc<Connector>, offset: Option<&Offset>) -> Result<(), Fault> {
    let edit = async {
        let mut repair = RepairSession::open(connector, Purpose::Edit).await?;
        if repair.stored().is_some_and(|stored| stored.old_rows_left() > 0) {
            return Err(Fault::new(
                Code::File,
                "the connector is in the middle of its snapshot",
                "Let it finish first.",
            )
            .into());
        }
        let previous = repair.stored().map(Offset::of);
        let details = json!({ "previous": previous, "offset": offset });
        let Some(offset) = offset else { return repair.erase(true, "offsets", details).await };
        let (slot_lsn, wal_end) =
            (repair.slot_lsn()?, crate::postgres::Server::wal_end(&repair.session).await?);
        if offset.floor() < slot_lsn || offset.floor() > wal_end {
            let cause = format!(
                "the offset is at {}, and the slot can give only what lies from {slot_lsn} to {wal_end}",
                offset.floor()
            );
            return Err(Fault::new(
                Code::File,
                cause,
                "To publish earlier rows again, use `outfall replay`.",
            )
            .into());
        }
        let start = repair.start_at(offset.floor()).await?;
        let settled = repair.settle(start, Some(offset), Reach::Offset).await?;
        repair.save(settled.checkpoint, "offsets", details).await
    };
    edit.await.map_err(|failure: Failure| connector.fault_for(failure))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_covers_only_the_start_of_its_own_transaction() {
        let offset = |more: Value| {
            let mut offset = json!({ "lsn": 50, "lsn_commit": 70, "txId": 9, "messageType": "INSERT" });
            offset.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
            serde_json::from_value::<Offset>(offset).unwrap()
        };
        for (more, xid, change, index, expected) in [
            (json!({}), 9, 50, 0, true),
            (json!({}), 9, 50, 1, false),
            (json!({}), 8, 40, 0, false),
            (json!({ "lsn_events_processed": 3 }), 9, 50, 2, true),
            (json!({ "lsn_events_processed": 3 }), 9, 50, 3, false),
            (json!({ "txId": (1u64 << 32) + 9 }), 9, 40, 7, true),
            (json!({ "messageType": "COMMIT" }), 9, 40, 0, false),
        ] {
            let position = Position { generation: 1, commit_lsn: Lsn(80), change_lsn: Lsn(change), index };
            assert_eq!(
                offset(more.clone())
                    .covers(&Transaction { commit_lsn: Lsn(80), xid, commit_time_us: 0 }, position),
                expected,
                "{more}"
            );
        }
        assert!(offset(json!({ "snapshot": "INITIAL", "snapshot_completed": false })).is_inside_snapshot());
        assert!(!offset(json!({ "snapshot": true, "last_snapshot_record": true })).is_inside_snapshot());
    }
}
