//! A run's writes to the tables of dead letters and replays.
//!
//! Kafka's fencing does not stop an old run from writing to Postgres, so these tables have a fence of their own.
//! `outfall.runs` names the only run that may write. Each write is one statement that first locks that row, and checks
//! that the row still names this run. A run writes its id there only while its walsender holds the slot, in the
//! transaction that also reconciles the tables with its checkpoint.

use std::collections::{BTreeMap, HashMap};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{DeadLetter, Position};
use outfall_core::fault::{Code, Fault};
use tokio_postgres::types::ToSql;

use super::reconcile;
use super::tables::{PAGE_ROWS, READING, RowTable, WAITING, is_row_sql, malformed_row, source_json};
use super::waiting::WaitingRow;
use crate::postgres::{Session, literal};

const WRITING: &str = "save the dead letters";
/// The first common table expression of every write. It counts the write, and returns no row if another run has taken
/// over. Each change joins with `fence`, so a fenced run changes nothing. `$1` is the slot, and `$2` is the run's id.
const FENCE: &str =
    "fence AS (UPDATE outfall.runs SET writes = writes + 1 WHERE slot = $1 AND run = $2 RETURNING writes)";
/// The number of a write's first parameter after those of [`FENCE`].
const FIRST_PARAMETER: usize = 3;
/// The SQL types of the values that [`DeadLetterWriter::insert`] sends for each dead letter.
const INSERT_TYPES: [&str; 11] =
    ["text", "text", "oid", "text", "bytea", "text", "bytea", "bytea[]", "int8", "int8", "text"];
/// Updates each row `l` whose position is in the array `$3`, and between `$6` and `$7`. The row finds its outcome by its
/// index in the parallel arrays `$4` and `$5`. A published row gets its new position. A bad row gets its new cause, and
/// its request is cleared.
///
/// These tables fill quickly, so the planner may believe that they are empty. With a join, it would then compare every
/// row with every outcome. A range without a join leaves it one cheap plan, whatever it believes.
const SET_OUTCOMES: &str = "SET (published_as, cause, requested) = ( \
       SELECT ($4::text[])[at], coalesce(($5::text[])[at], l.cause), l.requested AND ($5::text[])[at] IS NULL \
       FROM array_position($3::text[], l.position) at) \
     FROM fence \
     WHERE l.slot = $1 AND l.position BETWEEN $6 AND $7 AND l.position = ANY ($3)";

type Parameter<'a> = &'a (dyn ToSql + Sync);

#[derive(Clone, Debug)]
pub struct DeadLetterWriter {
    pub slot: String,
    /// A random, positive number that identifies this run in `outfall.runs`.
    run_id: i64,
    /// The Postgres backend that streams the slot to this run.
    walsender_pid: i32,
}

/// What happened when a sweep tried to publish a row.
pub enum PublishOutcome {
    /// The row's event was added to a batch, at this position.
    Published(Position),
    /// The row cannot be published, for this cause.
    Bad(String),
}

impl PublishOutcome {
    /// Returns the new values of `published_as` and `cause`.
    fn columns(&self) -> (Option<String>, Option<&String>) {
        match self {
            PublishOutcome::Published(position) => (Some(position.to_string()), None),
            PublishOutcome::Bad(cause) => (None, Some(cause)),
        }
    }
}

/// Why Kafka did not accept an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KafkaRejection {
    /// The event itself is bad. If it came from the stream, it becomes a dead letter only with `may_keep`.
    Event { may_keep: bool },
    /// The event's topic cannot be used. For an event from the stream, that stops the connector. A retried dead letter
    /// only goes back to waiting, and a replay ends.
    Topic,
}

/// The result of a write that passed the fence.
struct Written {
    /// The write count in `outfall.runs`, including this write.
    writes: u64,
    /// The value of the caller's `count_sql`.
    count: i64,
}

impl DeadLetterWriter {
    pub fn new(slot: &str, walsender_pid: i32) -> DeadLetterWriter {
        DeadLetterWriter { slot: slot.to_owned(), run_id: fastrand::i64(1..), walsender_pid }
    }

    /// Fences earlier runs, and reconciles what they wrote beyond `checkpoint`. If this run has lost the slot, it fails
    /// and changes nothing.
    pub async fn take_over(&self, session: &Session, checkpoint: &Checkpoint) -> Result<(), Fault> {
        let DeadLetterWriter { run_id, walsender_pid, .. } = self;
        let slot = literal(&self.slot);
        let reconcile = reconcile::start_sql(session, &self.slot, checkpoint).await?;
        // These statements run as one transaction. The slot is checked after the row is locked, so a run that has lost
        // the slot cannot overwrite the entry of its successor.
        let sql = format!(
            "INSERT INTO outfall.runs VALUES ({slot}, {run_id}, 0) \
             ON CONFLICT (slot) DO UPDATE SET run = excluded.run; \
             DO $$BEGIN \
               IF NOT EXISTS (\
                 SELECT FROM pg_replication_slots WHERE active_pid = {walsender_pid} AND slot_name = {slot}) \
               THEN RAISE object_in_use USING MESSAGE = 'this instance has lost the slot'; \
               END IF; \
             END$$; \
             {reconcile}"
        );
        session.long_query(reconcile::RECONCILING, &sql).await?;
        Ok(())
    }

    /// Returns the positions after `after` whose events must become dead letters, each with its cause. It reads only
    /// the first 100,000.
    pub async fn refusals(
        &self,
        session: &Session,
        after: Position,
    ) -> Result<HashMap<Position, String>, Fault> {
        let sql = format!(
            "SELECT position, cause FROM outfall.refusals \
             WHERE slot = {} AND position > '{after}' \
             ORDER BY 1 LIMIT 100000",
            literal(&self.slot)
        );
        session.query(READING, &sql).await?.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    }

    /// Stores new dead letters. Returns the write count, which the checkpoint must record.
    pub async fn insert(&self, session: &Session, dead_letters: &[DeadLetter]) -> Result<u64, Fault> {
        let mut writes = 0;
        for page in dead_letters.chunks(PAGE_ROWS) {
            writes = self.insert_page(session, page).await?;
        }
        Ok(writes)
    }

    async fn insert_page(&self, session: &Session, dead_letters: &[DeadLetter]) -> Result<u64, Fault> {
        // The parameters borrow these values, so they are computed first.
        let computed: Vec<_> = dead_letters
            .iter()
            .map(|letter| (letter.shape.table.to_string(), source_json(letter), letter.size_bytes() as i64))
            .collect();
        let mut parameters: Vec<Parameter<'_>> = Vec::new();
        let mut rows = Vec::new();
        for (dead_letter, (table_name, source, bytes)) in dead_letters.iter().zip(&computed) {
            let DeadLetter { position, shape, id, entity, cells, timestamp_ms, cause, .. } = dead_letter;
            rows.push(row_placeholders(FIRST_PARAMETER + parameters.len()));
            parameters.extend::<[Parameter<'_>; INSERT_TYPES.len()]>([
                position,
                table_name,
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
        let changes = format!(
            "done AS (\
               INSERT INTO outfall.dead_letters \
                 (slot, position, table_name, table_oid, source, id, topic, key, cells, bytes, timestamp_ms, cause) \
               SELECT $1, v.* FROM fence, (VALUES {}) v \
               ON CONFLICT DO NOTHING)",
            rows.join(",")
        );
        Ok(self.write(session, &changes, "0", &parameters).await?.writes)
    }

    /// Records what a sweep did with each row, and returns the write count.
    ///
    /// It fails if an operator has changed one of the rows since it was read. The other rows are marked even then, and
    /// the next run undoes the marks of those that were to be published.
    pub async fn record_outcomes(
        &self,
        session: &Session,
        table: RowTable,
        outcomes: &[(&WaitingRow, PublishOutcome)],
    ) -> Result<u64, Fault> {
        let mut positions = Vec::new();
        let mut versions = Vec::new();
        let mut published_as = Vec::new();
        let mut causes = Vec::new();
        for (row, outcome) in outcomes {
            positions.push(&row.letter.position);
            versions.push(&row.version);
            let (position, cause) = outcome.columns();
            published_as.push(position);
            causes.push(cause);
        }
        let first = positions.iter().min();
        let last = positions.iter().max();
        // A row whose `xmin` has changed is left alone.
        let changes = format!(
            "done AS (\
               UPDATE {} l {SET_OUTCOMES} \
                 AND l.xmin::text = ($8::text[])[array_position($3::text[], l.position)] \
               RETURNING 1)",
            table.name()
        );
        // These are `$3` to `$8`.
        let parameters: [Parameter<'_>; 6] = [&positions, &published_as, &causes, &first, &last, &versions];
        let written = self.write(session, &changes, "(SELECT count(*) FROM done)", &parameters).await?;
        if written.count != outcomes.len() as i64 {
            return Err(Fault::new(
                Code::Fenced,
                "an operator changed a dead letter while it was being published",
                "The connector starts again, and follows that decision.",
            ));
        }
        Ok(written.writes)
    }

    /// Records what has become of the dead letters of ordinary tables, and returns the write count. One that an operator
    /// has discarded meanwhile stays discarded.
    pub async fn record_row_outcomes(
        &self,
        session: &Session,
        outcomes: &BTreeMap<String, PublishOutcome>,
    ) -> Result<u64, Fault> {
        let changes = format!(
            "done AS (\
               UPDATE outfall.dead_letters l {SET_OUTCOMES} AND {WAITING})"
        );
        let mut writes = 0;
        for page in Vec::from_iter(outcomes).chunks(PAGE_ROWS) {
            let positions = Vec::from_iter(page.iter().map(|(position, _)| *position));
            let (published_as, causes): (Vec<_>, Vec<_>) =
                page.iter().map(|(_, outcome)| outcome.columns()).unzip();
            let parameters: [Parameter<'_>; 5] =
                [&positions, &published_as, &causes, &positions.first(), &positions.last()];
            writes = self.write(session, &changes, "0", &parameters).await?.writes;
        }
        Ok(writes)
    }

    /// Records that Kafka rejected the event at `position`. Returns true if anything was recorded, which means that the
    /// next run will not send the event again.
    pub async fn record_rejection(
        &self,
        session: &Session,
        position: Position,
        cause: &str,
        rejection: KafkaRejection,
    ) -> Result<bool, Fault> {
        let is_rejected = "published_as = $3 AND cells IS NOT NULL";
        // The event came from one of three places:
        // - `letter`: a retried dead letter waits again, with the new cause.
        // - `replay`: a replayed row has failed. If the topic is at fault, the replay's other rows are cancelled too.
        // - `new`: any other event came from the stream or a backfill. If it may be kept, it gets a refusal, so that
        //   the next run stores it as a dead letter. A change that released a table's key comes again, so it gets one too.
        let is_row = is_row_sql();
        let changes = format!(
            "letter AS (\
               UPDATE outfall.dead_letters SET published_as = NULL, requested = false, cause = $4 FROM fence \
               WHERE slot = $1 AND {is_rejected} \
               RETURNING {is_row} AS is_row), \
             replay AS (\
               UPDATE outfall.replays SET published_as = nullif(published_as, $3), requested = false, cause = $4 \
               FROM fence \
               WHERE slot = $1 AND ({is_rejected} \
                 OR ($6 AND replay IN (SELECT replay FROM outfall.replays WHERE slot = $1 AND {is_rejected}))) \
               RETURNING false), \
             known AS (TABLE letter UNION ALL TABLE replay), \
             new AS (\
               INSERT INTO outfall.refusals SELECT $1, $3, $4 FROM fence \
               WHERE coalesce((SELECT bool_or(is_row) AND NOT $6 FROM known), $5) \
               ON CONFLICT DO NOTHING RETURNING 1)"
        );
        let count_sql = "(SELECT count(*) FROM known) + (SELECT count(*) FROM new)";
        let position = position.to_string();
        let may_keep = rejection == KafkaRejection::Event { may_keep: true };
        let is_topic = rejection == KafkaRejection::Topic;
        // These are `$3` to `$6`.
        let parameters: [Parameter<'_>; 4] = [&position, &cause, &may_keep, &is_topic];
        let written = self.write(session, &changes, count_sql, &parameters).await?;
        Ok(written.count > 0)
    }

    /// Runs one statement behind the fence. `changes` is a list of common table expressions, each of whose writes must
    /// join with `fence`. `count_sql` is an expression over them. `parameters` start at `$3`.
    async fn write(
        &self,
        session: &Session,
        changes: &str,
        count_sql: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Written, Fault> {
        let sql = format!("WITH {FENCE}, {changes} SELECT writes, ({count_sql})::int8 FROM fence");
        let fence_parameters: [Parameter<'_>; 2] = [&self.slot, &self.run_id];
        let parameters = [&fence_parameters[..], parameters].concat();
        let Some(row) = session.bound_query(WRITING, &sql, &parameters).await?.pop() else {
            return Err(Fault::new(
                Code::Fenced,
                "another worker or a repair has taken over the dead letters",
                "The connector starts again on this worker.",
            ));
        };
        let column = |index| row.try_get::<_, i64>(index).map_err(|_| malformed_row());
        Ok(Written { writes: column(0)? as u64, count: column(1)? })
    }
}

/// Returns one row of an insert's `VALUES` list, such as `($3::text,$4::text,$5::oid,...)`.
fn row_placeholders(first_parameter: usize) -> String {
    let placeholders: Vec<_> = INSERT_TYPES
        .iter()
        .zip(first_parameter..)
        .map(|(sql_type, number)| format!("${number}::{sql_type}"))
        .collect();
    format!("({})", placeholders.join(","))
}
