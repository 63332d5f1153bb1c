//! A run's writes to the tables of dead letters.
//!
//! Kafka's fencing does not reach Postgres, so each write is one statement that first checks, under
//! a row lock, that this run is still the one in `outfall.runs`. A run puts itself there only while
//! its walsender is seen to hold the slot, in the same transaction that settles the tables.

use std::collections::HashMap;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{DeadLetter, Position};
use outfall_core::fault::{Code, Fault};
use tokio_postgres::types::ToSql;

use super::{PAGE_ROWS, READING, RowTable, Waiting, malformed, reconcile, shape_json};
use crate::postgres::{Session, literal};

const WRITING: &str = "save the dead letters";
const FENCE: &str =
    "fence AS (UPDATE outfall.runs SET writes = writes + 1 WHERE slot = $1 AND run = $2 RETURNING writes)";

#[derive(Clone, Debug)]
pub struct DeadLetterWriter {
    pub slot: String,
    run: i64,
    walsender: i32,
}

/// What became of a letter that was due.
pub enum Outcome {
    Published(Position),
    Bad(String),
}

/// Why Kafka would not take an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KafkaRejection {
    /// With `may_keep`, an event from the stream becomes a dead letter.
    Event { may_keep: bool },
    /// Its topic cannot be used. That stops the stream, but only sends a retry back and ends a replay.
    Topic,
}

impl DeadLetterWriter {
    pub fn new(slot: &str, walsender: i32) -> DeadLetterWriter {
        DeadLetterWriter { slot: slot.to_owned(), run: fastrand::i64(1..), walsender }
    }

    /// Shuts earlier runs out, and settles what they wrote beyond the checkpoint.
    pub async fn take_over(&self, session: &Session, checkpoint: &Checkpoint) -> Result<(), Fault> {
        let DeadLetterWriter { run, walsender, .. } = self;
        let slot = literal(&self.slot);
        let sql = format!(
            "INSERT INTO outfall.runs VALUES ({slot}, {run}, 0) ON CONFLICT (slot) DO UPDATE SET run = excluded.run; \
             DO $$BEGIN IF NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = {walsender} AND slot_name = {slot}) \
               THEN RAISE object_in_use USING MESSAGE = 'this instance has lost the slot'; END IF; END$$; {}",
            reconcile::for_start(session, &self.slot, checkpoint).await?
        );
        session.long_query(reconcile::SETTLING, &sql).await.map(drop)
    }

    pub async fn refusals(
        &self,
        session: &Session,
        after: Position,
    ) -> Result<HashMap<Position, String>, Fault> {
        let sql = format!(
            "SELECT position, cause FROM outfall.refusals WHERE slot = {} AND position > '{after}' ORDER BY 1 LIMIT 100000",
            literal(&self.slot)
        );
        session.query(READING, &sql).await?.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    }

    /// Returns the count of writes, for the checkpoint.
    pub async fn insert(&self, session: &Session, letters: &[DeadLetter]) -> Result<u64, Fault> {
        const TYPES: [&str; 11] =
            ["text", "text", "oid", "text", "bytea", "text", "bytea", "bytea[]", "int8", "int8", "text"];
        let mut writes = 0;
        for letters in letters.chunks(PAGE_ROWS) {
            let derived: Vec<_> = letters
                .iter()
                .map(|letter| {
                    (letter.shape.table.to_string(), shape_json(&letter.shape), letter.size_bytes() as i64)
                })
                .collect();
            let (mut values, mut rows) = (Vec::<&(dyn ToSql + Sync)>::new(), Vec::new());
            for (
                DeadLetter { position, shape, id, entity, cells, timestamp_ms, cause },
                (table, source, bytes),
            ) in letters.iter().zip(&derived)
            {
                rows.push(format!(
                    "({})",
                    TYPES
                        .iter()
                        .zip(values.len() + 3..)
                        .map(|(kind, n)| format!("${n}::{kind}"))
                        .collect::<Vec<_>>()
                        .join(",")
                ));
                values.extend::<[&(dyn ToSql + Sync); 11]>([
                    position,
                    table,
                    &shape.oid,
                    source,
                    id,
                    &entity.topic,
                    &entity.key,
                    cells,
                    bytes,
                    timestamp_ms,
                    cause,
                ]);
            }
            let statement = format!(
                "done AS (INSERT INTO outfall.dead_letters (slot, position, table_name, table_oid, source, id, topic, key, cells, bytes, timestamp_ms, cause) \
                 SELECT $1, v.* FROM fence, (VALUES {}) v ON CONFLICT DO NOTHING)",
                rows.join(",")
            );
            writes = self.write(session, &statement, "0", &values).await?.0;
        }
        Ok(writes)
    }

    /// Notes each letter's outcome. It fails if an operator has changed one since it was read.
    pub async fn mark(
        &self,
        session: &Session,
        shelf: RowTable,
        outcomes: &[(&Waiting, Outcome)],
    ) -> Result<u64, Fault> {
        let (mut positions, mut published, mut causes) = (Vec::new(), Vec::new(), Vec::new());
        let mut versions = Vec::new();
        for (waiting, outcome) in outcomes {
            positions.push(&waiting.letter.position);
            versions.push(&waiting.version);
            published.push(if let Outcome::Published(at) = outcome { Some(at.to_string()) } else { None });
            causes.push(if let Outcome::Bad(cause) = outcome { Some(cause) } else { None });
        }
        // These tables fill in a moment, so the planner may take them for empty. It would then compare every row with
        // every outcome. A range and no join leave it one cheap plan, whatever it believes.
        let statement = format!(
            "done AS (UPDATE {} l SET (published_as, cause, requested) = ( \
               SELECT ($4::text[])[at], coalesce(($5::text[])[at], l.cause), l.requested AND ($5::text[])[at] IS NULL \
               FROM array_position($3::text[], l.position) at) \
             FROM fence WHERE l.slot = $1 AND l.position BETWEEN $6 AND $7 AND l.position = ANY ($3) \
               AND l.xmin::text = ($8::text[])[array_position($3::text[], l.position)] RETURNING 1)",
            shelf.table()
        );
        let (first, last) = (positions.iter().min(), positions.iter().max());
        let (writes, marked) = self
            .write(
                session,
                &statement,
                "(SELECT count(*) FROM done)",
                &[&positions, &published, &causes, &first, &last, &versions],
            )
            .await?;
        if marked != outcomes.len() as i64 {
            return Err(Fault::new(
                Code::Fenced,
                "an operator changed a dead letter while it was being published",
                "The connector starts again, and follows that decision.",
            ));
        }
        Ok(writes)
    }

    /// Notes that Kafka refused the event at `position`. Returns whether the next run will not send it.
    pub async fn refuse(
        &self,
        session: &Session,
        position: Position,
        cause: &str,
        refusal: KafkaRejection,
    ) -> Result<bool, Fault> {
        let is_it = "published_as = $3 AND cells IS NOT NULL";
        let statement = format!(
            "letter AS (UPDATE outfall.dead_letters SET published_as = NULL, requested = false, cause = $4 FROM fence WHERE slot = $1 AND {is_it} RETURNING 1), \
             replay AS (UPDATE outfall.replays SET published_as = nullif(published_as, $3), requested = false, cause = $4 FROM fence \
               WHERE slot = $1 AND ({is_it} OR ($6 AND replay IN (SELECT replay FROM outfall.replays WHERE slot = $1 AND {is_it}))) RETURNING 1), \
             known AS (TABLE letter UNION ALL TABLE replay), \
             new AS (INSERT INTO outfall.refusals SELECT $1, $3, $4 FROM fence WHERE $5 AND NOT EXISTS (TABLE known) ON CONFLICT DO NOTHING RETURNING 1)"
        );
        let count = "(SELECT count(*) FROM known) + (SELECT count(*) FROM new)";
        let (may_keep, is_topic) =
            (refusal == KafkaRejection::Event { may_keep: true }, refusal == KafkaRejection::Topic);
        Ok(self
            .write(session, &statement, count, &[&position.to_string(), &cause, &may_keep, &is_topic])
            .await?
            .1
            > 0)
    }

    /// Runs `statements` behind the fence, and returns the count of writes and the value of `figure`.
    async fn write(
        &self,
        session: &Session,
        statements: &str,
        figure: &str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<(u64, i64), Fault> {
        let sql = format!("WITH {FENCE}, {statements} SELECT writes, ({figure})::int8 FROM fence");
        let row = session
            .bound_query(WRITING, &sql, &[&[&self.slot as &(dyn ToSql + Sync), &self.run], values].concat())
            .await?
            .pop();
        let row = row.ok_or_else(|| {
            Fault::new(
                Code::Fenced,
                "another instance has taken the dead letters over",
                "This one starts again.",
            )
        })?;
        let read = |at| row.try_get::<_, i64>(at).map_err(|_| malformed());
        Ok((read(0)? as u64, read(1)?))
    }
}
