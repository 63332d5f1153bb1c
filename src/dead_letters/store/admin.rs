//! An operator's reads and changes of dead letters and replays.
//!
//! Each change commits together with an audit record and a signal. The connector's run does the publishing when it
//! meets that signal.

use outfall_core::event::{DeadLetter, Identifier, Lsn, Position, Replay};
use outfall_core::fault::Fault;
use serde::Serialize;
use tokio_postgres::types::ToSql;

use super::tables::{
    PAGE_ROWS, READING, WAITING, id_subscript, is_row_sql, malformed_row, parse_dead_letter, shape_json,
};
use crate::backfill::work_table::Selection;
use crate::pipeline::signal::Signal;
use crate::postgres::row::Row;
use crate::postgres::{Session, literal};

/// Which of a connector's dead letters an operator has selected. Audit records store this as JSON.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    All,
    Id(String),
    Key(String),
    Position(String),
}

impl Choice {
    /// Returns an SQL condition for the selected rows of `outfall.dead_letters`.
    fn sql(&self, slot: &str) -> String {
        let bytes = |text: &String| format!("decode('{}', 'hex')", hex::encode(text));
        let selected = match self {
            Choice::All => "true".to_owned(),
            Choice::Id(id) => format!("id = {}", bytes(id)),
            Choice::Key(key) => format!("key = {}", bytes(key)),
            Choice::Position(position) => format!("position = {}", literal(position)),
        };
        format!("slot = {} AND {selected}", literal(slot))
    }
}

/// How far a dead letter has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Waiting {
        /// Whether an operator has requested a retry.
        is_requested: bool,
    },
    /// A sweep has marked the dead letter as published, but Kafka is not yet known to have committed it.
    Publishing,
    Published,
    Discarded,
}

/// A row of `outfall.dead_letters`, as an operator sees it.
pub struct StoredDeadLetter {
    pub letter: DeadLetter,
    /// The size of the whole dead letter, even if its cells were not read.
    pub bytes: u64,
    pub stage: Stage,
    pub is_corrected: bool,
}

/// Which dead letters a listing includes, and how much of each it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// The waiting dead letters, without their cells.
    Waiting,
    /// The same, without the held ones.
    Bad,
    /// The waiting dead letters with their cells. Each page has only one, because a row can be very large.
    WaitingWithCells,
    /// All dead letters, including the published and discarded ones, without their cells.
    History,
}

/// Reads the next selected dead letters after the position `after`, in order. An empty page means that there are no
/// more.
pub async fn page(
    session: &Session,
    slot: &str,
    choice: &Choice,
    after: &str,
    detail: Detail,
) -> Result<Vec<StoredDeadLetter>, Fault> {
    let with_cells = detail == Detail::WaitingWithCells;
    let cells = if with_cells { "cells" } else { "NULL::bytea[]" };
    let limit = if with_cells { 1 } else { PAGE_ROWS };
    let is_included = match detail {
        Detail::History => "true".to_owned(),
        Detail::Bad => format!("{WAITING} AND cause IS NOT NULL"),
        Detail::Waiting | Detail::WaitingWithCells => WAITING.to_owned(),
    };
    let is_selected = choice.sql(slot);
    let sql = format!(
        "SELECT position, source, id, topic, key, {cells}, timestamp_ms, cause, bytes, \
           requested, original IS NOT NULL, discarded_at IS NOT NULL, published_as IS NOT NULL, cells IS NULL \
         FROM outfall.dead_letters \
         WHERE {is_selected} AND position > $1 AND {is_included} \
         ORDER BY position LIMIT {limit}"
    );
    session.disable_sorts(READING).await?;
    let rows = session.bound_query(READING, &sql, &[&after]).await?;
    rows.iter().map(|row| parse_row(row).ok_or_else(malformed_row)).collect()
}

/// Parses a row of the query in [`page`].
fn parse_row(row: &tokio_postgres::Row) -> Option<StoredDeadLetter> {
    let flag = |index| row.try_get::<_, bool>(index).ok();
    let is_requested = flag(9)?;
    let is_corrected = flag(10)?;
    let is_discarded = flag(11)?;
    let is_marked_published = flag(12)?;
    // The cells are removed only once Kafka has committed the event.
    let is_committed = flag(13)?;
    let stage = if is_discarded {
        Stage::Discarded
    } else if !is_marked_published {
        Stage::Waiting { is_requested }
    } else if is_committed {
        Stage::Published
    } else {
        Stage::Publishing
    };
    let bytes = row.try_get::<_, i64>(8).ok()? as u64;
    Some(StoredDeadLetter { letter: parse_dead_letter(row)?, bytes, stage, is_corrected })
}

/// Counts the selected dead letters that are waiting. Returns their number, how many of them are held rather than
/// bad, and the position of the last one. That position is empty if none is waiting.
pub async fn count_waiting(
    session: &Session,
    slot: &str,
    choice: &Choice,
) -> Result<(u64, u64, String), Fault> {
    let sql = format!(
        "SELECT count(*), count(*) - count(cause), coalesce(max(position), '') \
         FROM outfall.dead_letters \
         WHERE {} AND {WAITING}",
        choice.sql(slot)
    );
    let row = session.query_one(READING, &sql).await?;
    Ok((row.get(0)?, row.get(1)?, row.get(2)?))
}

/// Counts all of a connector's waiting dead letters up to and including `last_position`.
pub async fn count_waiting_through(session: &Session, slot: &str, last_position: &str) -> Result<u64, Fault> {
    let sql = format!(
        "SELECT count(*) FROM outfall.dead_letters WHERE {} AND position <= {} AND {WAITING}",
        Choice::All.sql(slot),
        literal(last_position)
    );
    session.query_one(READING, &sql).await?.get(0)
}

/// Returns whether the latest of the selected dead letters has been published, or `None` if none is stored.
pub async fn is_latest_published(
    session: &Session,
    slot: &str,
    choice: &Choice,
) -> Result<Option<bool>, Fault> {
    let sql = format!(
        "SELECT published_as IS NOT NULL FROM outfall.dead_letters WHERE {} ORDER BY position DESC LIMIT 1",
        choice.sql(slot)
    );
    Ok(session.query(READING, &sql).await?.first().map(|row| row.flag(0)))
}

/// Counts the selected dead letters of ordinary tables that are waiting.
pub async fn count_rows(session: &Session, slot: &str, choice: &Choice) -> Result<u64, Fault> {
    let sql = format!(
        "SELECT count(*) FROM outfall.dead_letters WHERE {} AND {WAITING} AND {}",
        choice.sql(slot),
        is_row_sql()
    );
    session.query_one(READING, &sql).await?.get(0)
}

/// Returns whether a retry of a selected row of an ordinary table has no result yet. The slot must have passed
/// `confirmed`, so that Kafka has committed every row that is marked as published before it.
pub async fn has_unfinished_row_retry(
    session: &Session,
    slot: &str,
    choice: &Choice,
    confirmed: Lsn,
) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT EXISTS (\
           SELECT FROM outfall.dead_letters \
           WHERE {} AND {} AND requested AND discarded_at IS NULL AND cells IS NOT NULL \
             AND (published_as IS NULL OR substr(published_as, 6, 16) >= '{:016X}'))",
        choice.sql(slot),
        is_row_sql(),
        confirmed.0
    );
    Ok(session.query_one(READING, &sql).await?.flag(0))
}

/// An operator's open transaction. Dropping this value does not end the transaction. Postgres rolls it back when the
/// session is dropped.
pub struct AdminTransaction<'a> {
    session: &'a Session,
    slot: &'a str,
}

impl<'a> AdminTransaction<'a> {
    pub async fn begin(session: &'a Session, slot: &'a str) -> Result<AdminTransaction<'a>, Fault> {
        session.query("begin a transaction", "BEGIN").await?;
        Ok(AdminTransaction { session, slot })
    }

    /// Requests a retry of the selected dead letters that are waiting, and returns their number.
    pub async fn request_retry(&self, choice: &Choice) -> Result<u64, Fault> {
        self.update_waiting("requested = true", &choice.sql(self.slot)).await
    }

    /// Discards the selected dead letters that are waiting, and returns their number. It keeps those after
    /// `last_position`, which arrived after the operator saw the plan. It keeps the held ones too, unless `includes_held`.
    pub async fn discard(
        &self,
        choice: &Choice,
        last_position: &str,
        includes_held: bool,
    ) -> Result<u64, Fault> {
        let condition = format!(
            "{} AND position <= {} AND (cause IS NOT NULL OR {includes_held})",
            choice.sql(self.slot),
            literal(last_position)
        );
        self.update_waiting("discarded_at = now()", &condition).await
    }

    /// Applies `assignment` to the waiting dead letters that meet `condition`, and returns their number.
    async fn update_waiting(&self, assignment: &str, condition: &str) -> Result<u64, Fault> {
        let sql = format!(
            "WITH done AS (\
               UPDATE outfall.dead_letters SET {assignment} WHERE {condition} AND {WAITING} RETURNING 1) \
             SELECT count(*) FROM done"
        );
        let rows = self.session.long_query("change the dead letters", &sql).await?;
        Row::first_of(rows)?.get(0)
    }

    /// Returns the dead letter's cells as they were before any correction.
    pub async fn original_cells(&self, dead_letter: &DeadLetter) -> Result<Vec<Option<Vec<u8>>>, Fault> {
        let sql =
            "SELECT coalesce(original, cells) FROM outfall.dead_letters WHERE slot = $1 AND position = $2";
        let rows = self.session.bound_query(READING, sql, &[&self.slot, &dead_letter.position]).await?;
        rows.first().and_then(|row| row.try_get(0).ok()).ok_or_else(malformed_row)
    }

    /// Replaces the stored cells with those of `corrected`. The first correction saves the old cells in `original`.
    pub async fn save_correction(&self, corrected: &DeadLetter) -> Result<(), Fault> {
        let sql = format!(
            "UPDATE outfall.dead_letters SET original = coalesce(original, cells), cells = $3, bytes = $4 \
             WHERE slot = $1 AND position = $2 AND {WAITING}"
        );
        let bytes = corrected.size_bytes() as i64;
        let parameters: [&(dyn ToSql + Sync); 4] =
            [&self.slot, &corrected.position, &corrected.cells, &bytes];
        self.session.bound_query("correct the dead letter", &sql, &parameters).await?;
        Ok(())
    }

    /// Makes the event at `position` a dead letter when a run next reads it.
    pub async fn set_aside(&self, position: Position, cause: &str) -> Result<(), Fault> {
        let sql = format!(
            "INSERT INTO outfall.refusals VALUES ({}, '{position}', {}) ON CONFLICT DO NOTHING",
            literal(self.slot),
            literal(cause)
        );
        self.session.query("set the event aside", &sql).await?;
        Ok(())
    }

    /// Copies the selected outbox rows to `outfall.replays`, and numbers them from `after_number + 1`. Returns the
    /// last number, or `after_number` if no row was selected.
    pub async fn copy_for_replay(
        &self,
        replay: &Replay,
        selection: &Selection<'_>,
        id: &Identifier,
        after_number: u64,
    ) -> Result<u64, Fault> {
        let table = selection.table;
        // The number in `position` is padded, so that positions sort as text. `after_lsn` is read after the statement
        // has taken its snapshot, so it is above the commit of every copied row.
        let sql = format!(
            "WITH done AS (\
               INSERT INTO outfall.replays (slot, position, table_name, table_oid, source, \
                 id, cells, bytes, timestamp_ms, requested, replay, after_lsn) \
               SELECT {slot}, {prefix} || lpad(number::text, 20, '0'), {table_name}, {table_oid}, {source}, \
                 convert_to(cells[{id_subscript}], pg_client_encoding()), \
                 ARRAY(SELECT convert_to(cell, pg_client_encoding()) FROM unnest(cells) cell), \
                 bytes, (extract(epoch FROM now()) * 1000)::bigint, true, {replay_json}, \
                 (SELECT pg_current_wal_insert_lsn()) \
               FROM ({selected_rows}) rows \
               RETURNING 1) \
             SELECT {after_number} + count(*) FROM done",
            slot = literal(self.slot),
            prefix = literal(&format!("{}/", replay.id)),
            table_name = literal(&table.name.to_string()),
            table_oid = table.oid,
            source = literal(&shape_json(&table.shape())),
            id_subscript = id_subscript(table, id),
            replay_json = literal(&serde_json::to_string(replay).expect("a replay has only text")),
            selected_rows = selection.sql(after_number)
        );
        let doing = format!("copy the rows of {}", table.name);
        Row::first_of(self.session.long_query(&doing, &sql).await?)?.get(0)
    }

    /// Commits the change with its audit record, and signals the connector. Returns an LSN that the slot passes only
    /// after the run has seen the change.
    ///
    /// There are two signals. The first is part of the transaction, so the change takes effect even if the command
    /// dies right after the commit. But that signal's LSN is before the commit, and the slot can pass it too early. So
    /// a second signal follows the commit, and its LSN is the one that is returned.
    pub async fn commit(self, audit_record: &serde_json::Value) -> Result<Lsn, Fault> {
        let sql = format!(
            "INSERT INTO outfall.audit (slot, record) VALUES ({}, {}); {}; COMMIT",
            literal(self.slot),
            literal(&audit_record.to_string()),
            Signal::Sweep.sql(self.slot)
        );
        self.session.query("commit the change", &sql).await?;
        Signal::Sweep.send(self.session, self.slot).await
    }
}

/// Deletes all of a connector's rows from the dead-letter tables, except for its audit records.
pub async fn erase(session: &Session, slot: &str) -> Result<(), Fault> {
    let delete = |table| format!("DELETE FROM outfall.{table} WHERE slot = {};", literal(slot));
    let sql = ["dead_letters", "replays", "refusals", "runs"].map(delete).concat();
    session.long_query("delete the dead letters", &sql).await?;
    Ok(())
}
