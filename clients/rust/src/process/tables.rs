//! The calls to the functions of sql/008_inbox.sql, which make every decision.

use serde_json::json;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Transaction};

use super::Options;
use super::window::Place;
use crate::Event;
use crate::inbox::flatten;

type Argument<'a> = (&'a (dyn ToSql + Sync), Type);

pub struct Tables {
    consumer: String,
}

#[derive(Default)]
pub struct Admission {
    pub verdict: String,
    pub entity: Option<i64>,
    /// The event's, if it has been parked.
    pub number: Option<i64>,
}

/// An entity that is ready, or one with a complaint about its gap.
pub struct Due {
    pub entity: i64,
    pub place: Place,
    pub name: Vec<u8>,
    pub complaint: Option<String>,
}

impl Tables {
    pub fn new(service: &str, sandbox: Option<&str>, options: &Options) -> Tables {
        let Options { inbox, replays, guard, first, on_gap, gap_timeout, max_parked, .. } = options;
        let consumer = json!({
            "service": service, "sandbox": sandbox.unwrap_or_default(), "inbox": inbox, "replays": replays,
            "guard": guard, "first": first, "on_gap": on_gap, "gap_timeout_ms": gap_timeout.as_millis() as u64,
            "max_parked": max_parked,
        });
        Tables { consumer: consumer.to_string() }
    }

    pub async fn admit(
        &self,
        transaction: &Transaction<'_>,
        intent: &str,
        event: &Event,
    ) -> Result<Admission, Error> {
        let headers = flatten(event);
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
        Ok(Admission { verdict: row.try_get(0)?, entity: row.try_get(1)?, number: row.try_get(2)? })
    }

    /// With its number.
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

    pub async fn bury(
        &self,
        transaction: &Transaction<'_>,
        parked: &Admission,
        cause: &str,
    ) -> Result<bool, Error> {
        let arguments: [Argument<'_>; 3] =
            [(&parked.entity, Type::INT8), (&parked.number, Type::INT8), (&cause, Type::TEXT)];
        transaction.query_typed_one("SELECT outfall.bury($1, $2, $3)", &arguments).await?.try_get(0)
    }

    pub async fn sweep(
        &self,
        transaction: &Transaction<'_>,
        places: &[Place],
        settled: &[Place],
    ) -> Result<Vec<Due>, Error> {
        let [places, settled] = [places, settled]
            .map(|some| Vec::from_iter(some.iter().map(|(topic, partition)| format!("{topic}/{partition}"))));
        let arguments: [Argument<'_>; 3] =
            [(&self.consumer, Type::TEXT), (&places, Type::TEXT_ARRAY), (&settled, Type::TEXT_ARRAY)];
        let rows =
            transaction.query_typed("SELECT * FROM outfall.sweep($1::jsonb, $2, $3)", &arguments).await?;
        let due = |row: &tokio_postgres::Row| {
            let place = (row.try_get(1)?, row.try_get(2)?);
            Ok(Due { entity: row.try_get(0)?, place, name: row.try_get(3)?, complaint: row.try_get(4)? })
        };
        rows.iter().map(due).collect()
    }
}
