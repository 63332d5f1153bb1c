//! A position in the form in which Debezium stores it in Kafka Connect, and its conversion from a checkpoint.

use outfall_core::checkpoint::{Checkpoint, Transaction};
use outfall_core::event::{Lsn, Position};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The source offset of Debezium's Postgres connector, with Debezium's field names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offset {
    /// The LSN of the last change that was published.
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
    /// Returns the offset that Debezium would have stored at the same point as `checkpoint`.
    pub fn of(checkpoint: &Checkpoint) -> Offset {
        let lsn = checkpoint.cursor.map_or(checkpoint.lsn, |cursor| cursor.change_lsn).0;
        let last = checkpoint.last_transaction;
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

    /// Whether Debezium was in the middle of a snapshot, other than an incremental one. It has written these
    /// fields both as booleans and as strings.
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

    /// Returns a position below which every commit was published. A row's own LSN will not do, because it says
    /// nothing about other transactions.
    pub fn floor(&self) -> Lsn {
        Lsn(self.lsn_commit.unwrap_or(if self.xid.is_some() { 0 } else { self.lsn }))
    }

    /// Whether this offset shows that the event at `position` was published. The event's commit must be at or
    /// above [`Offset::floor`].
    pub fn covers(&self, transaction: &Transaction, position: Position) -> bool {
        // The stream gives transaction ids without their epoch.
        let is_same_transaction = self.xid.map(|xid| xid as u32) == Some(transaction.xid);
        let first_unpublished = (self.lsn, self.lsn_events_processed.unwrap_or(1).max(1));
        self.is_inside_transaction()
            && is_same_transaction
            && (position.change_lsn.0, position.index) < first_unpublished
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
            let transaction = Transaction { commit_lsn: Lsn(80), xid, commit_time_us: 0 };
            assert_eq!(offset(more.clone()).covers(&transaction, position), expected, "{more}");
        }
        assert!(offset(json!({ "snapshot": "INITIAL", "snapshot_completed": false })).is_inside_snapshot());
        assert!(!offset(json!({ "snapshot": true, "last_snapshot_record": true })).is_inside_snapshot());
    }
}
