//! Calls the SQL functions of `sql/008_inbox.sql`.
//!
//! Those functions make every decision of the inbox and the sequence guard, so that the kits cannot
//! disagree. Each method has the name of the function that it calls.

use serde_json::json;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Transaction};

use super::options::Options;
use super::window::PartitionId;
use crate::event::Event;
use crate::inbox::flatten_headers;

type Argument<'a> = (&'a (dyn ToSql + Sync), Type);

pub struct InboxStore {
    /// The service, sandbox and options as JSON, which the SQL functions take as their `consumer` argument.
    consumer: String,
}

/// What a worker wants `outfall.admit` to do with a record.
#[derive(Clone, Copy)]
pub enum Intent {
    /// This version owns the record.
    Handle,
    /// Another version owns the record, so only its sequence number is marked as done.
    Pass,
    /// The handler failed on its last attempt, so the record is parked even if it is next in order.
    Park,
}

/// What `outfall.admit` decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Call the handler now, in the same transaction.
    Handle,
    /// The entity has a parked event that can run.
    Ready,
    /// The record was set aside, because its sequence number is late or invalid.
    Aside,
    /// There is nothing to do. The record is a duplicate, or was parked to wait for its turn.
    Done,
}

pub struct Admission {
    pub verdict: Verdict,
    /// The id of the entity's row in `outfall.entities`, if it has one.
    pub entity: Option<i64>,
    /// The number of the record's row in `outfall.parked`, if it was parked.
    pub parked_number: Option<i64>,
}

/// An entity that a sweep found. Either it has a parked event that can run, or its gap has timed out.
pub struct DueEntity {
    pub entity: i64,
    pub partition_id: PartitionId,
    /// The entity's Kafka key, or the digest of a long key.
    pub name: Vec<u8>,
    /// Describes the gap that timed out. `None` means that the entity is ready to run.
    pub gap_message: Option<String>,
}

impl InboxStore {
    pub fn new(service: &str, sandbox: Option<&str>, options: &Options) -> InboxStore {
        let Options { inbox, replays, guard, first, on_gap, gap_timeout, max_parked, .. } = options;
        let consumer = json!({
            "service": service, "sandbox": sandbox.unwrap_or_default(), "inbox": inbox, "replays": replays,
            "guard": guard, "first": first, "on_gap": on_gap, "gap_timeout_ms": gap_timeout.as_millis() as u64,
            "max_parked": max_parked,
        });
        InboxStore { consumer: consumer.to_string() }
    }

    /// Passes a record from Kafka through the inbox and the guard.
    pub async fn admit(
        &self,
        transaction: &Transaction<'_>,
        intent: Intent,
        event: &Event,
    ) -> Result<Admission, Error> {
        let intent = match intent {
            Intent::Handle => "handle",
            Intent::Pass => "pass",
            Intent::Park => "park",
        };
        let headers = flatten_headers(event);
        let arguments: [Argument<'_>; 9] = [
            (&self.consumer, Type::TEXT),
            (&intent, Type::TEXT),
            (&event.topic, Type::TEXT),
            (&event.partition, Type::INT4),
            (&event.offset, Type::INT8),
            (&event.timestamp_ms, Type::INT8),
            (&event.key, Type::BYTEA),
            (&event.value, Type::BYTEA),
            (&headers, Type::BYTEA_ARRAY),
        ];
        let sql = "SELECT * FROM outfall.admit($1::jsonb, $2, $3, $4, $5, $6, $7, $8, $9)";
        let row = transaction.query_typed_one(sql, &arguments).await?;
        let verdict = match row.try_get(0)? {
            "handle" => Verdict::Handle,
            "ready" => Verdict::Ready,
            "aside" => Verdict::Aside,
            _ => Verdict::Done,
        };
        Ok(Admission { verdict, entity: row.try_get(1)?, parked_number: row.try_get(2)? })
    }

    /// Takes the entity's next parked event if one can run, and returns it with its number in
    /// `outfall.parked`.
    pub async fn take(
        &self,
        transaction: &Transaction<'_>,
        entity: i64,
    ) -> Result<Option<(i64, Event)>, Error> {
        let sql = r#"SELECT number, topic, partition, "offset", timestamp_ms, key, value, headers FROM outfall.take($1)"#;
        let Some(row) = transaction.query_typed_opt(sql, &[(&entity, Type::INT8)]).await? else {
            return Ok(None);
        };
        let flat: Vec<Option<&[u8]>> = row.try_get(7)?;
        let header = |[name, value]: &[Option<&[u8]>; 2]| {
            (String::from_utf8_lossy(name.unwrap_or_default()).into(), value.map(Vec::from))
        };
        let event = Event {
            topic: row.try_get(1)?,
            partition: row.try_get(2)?,
            offset: row.try_get(3)?,
            timestamp_ms: row.try_get(4)?,
            key: row.try_get(5)?,
            value: row.try_get(6)?,
            headers: flat.as_chunks().0.iter().map(header).collect(),
        };
        Ok(Some((row.try_get(0)?, event)))
    }

    /// Marks the entity's next parked event as a dead letter. Returns `false` if another instance has already
    /// dealt with it.
    pub async fn bury(
        &self,
        transaction: &Transaction<'_>,
        entity: Option<i64>,
        parked_number: Option<i64>,
        cause: &str,
    ) -> Result<bool, Error> {
        let arguments: [Argument<'_>; 3] =
            [(&entity, Type::INT8), (&parked_number, Type::INT8), (&cause, Type::TEXT)];
        transaction.query_typed_one("SELECT outfall.bury($1, $2, $3)", &arguments).await?.try_get(0)
    }

    /// Finds the entities of the `assigned` partitions that need attention. A gap can time out only in a
    /// `settled` partition, which is one that was read without interruption for the whole gap timeout.
    pub async fn sweep(
        &self,
        transaction: &Transaction<'_>,
        assigned: &[PartitionId],
        settled: &[PartitionId],
    ) -> Result<Vec<DueEntity>, Error> {
        let format_all = |partitions: &[PartitionId]| -> Vec<String> {
            partitions.iter().map(|(topic, partition)| format!("{topic}/{partition}")).collect()
        };
        let assigned = format_all(assigned);
        let settled = format_all(settled);
        let arguments: [Argument<'_>; 3] =
            [(&self.consumer, Type::TEXT), (&assigned, Type::TEXT_ARRAY), (&settled, Type::TEXT_ARRAY)];
        let rows =
            transaction.query_typed("SELECT * FROM outfall.sweep($1::jsonb, $2, $3)", &arguments).await?;
        let due = |row: &tokio_postgres::Row| {
            let partition_id = (row.try_get(1)?, row.try_get(2)?);
            Ok(DueEntity {
                entity: row.try_get(0)?,
                partition_id,
                name: row.try_get(3)?,
                gap_message: row.try_get(4)?,
            })
        };
        rows.iter().map(due).collect()
    }
}
