//! What an operator does with dead letters and replays. Each change commits with a signal and a
//! record of itself, and leaves the publishing to the connector's run.

use outfall_core::event::{DeadLetter, Identifier, Lsn, Position, Replay};
use outfall_core::fault::Fault;
use tokio_postgres::types::ToSql;

use super::{PAGE_ROWS, READING, WAITING, malformed, read_letter, shape_json};
use crate::backfill::work_table::Selection;
use crate::pipeline::signal::Signal;
use crate::postgres::row::Row;
use crate::postgres::{Session, literal};

/// Which of a connector's dead letters are meant.
#[derive(Clone, Debug)]
pub enum Choice {
    All,
    Id(String),
    Key(String),
    Position(String),
}

impl Choice {
    fn sql(&self, slot: &str) -> String {
        let bytes = |text: &String| format!("decode('{}', 'hex')", hex::encode(text));
        let narrowed = match self {
            Choice::All => "true".to_owned(),
            Choice::Id(id) => format!("id = {}", bytes(id)),
            Choice::Key(key) => format!("key = {}", bytes(key)),
            Choice::Position(position) => format!("position = {}", literal(position)),
        };
        format!("slot = {} AND {narrowed}", literal(slot))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Waiting {
        is_requested: bool,
    },
    /// Marked as published, which the checkpoint may not cover yet.
    Leaving,
    Published,
    Discarded,
}

pub struct StoredLetter {
    pub letter: DeadLetter,
    pub bytes: u64,
    pub stage: Stage,
    pub is_corrected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Waiting,
    /// One at a time, with its cells.
    WaitingWhole,
    /// Those that are done with too.
    History,
}

/// The next few after the position `after`.
pub async fn page(
    session: &Session,
    slot: &str,
    choice: &Choice,
    after: &str,
    detail: Detail,
) -> Result<Vec<StoredLetter>, Fault> {
    let (cells, limit) =
        if detail == Detail::WaitingWhole { ("cells", 1) } else { ("NULL::bytea[]", PAGE_ROWS) };
    let sql = format!(
        "SELECT position, source, id, topic, key, {cells}, timestamp_ms, cause, bytes, requested, original IS NOT NULL, \
           discarded_at IS NOT NULL, published_as IS NOT NULL, cells IS NULL \
         FROM outfall.dead_letters WHERE {} AND position > $1 AND {} ORDER BY position LIMIT {limit}",
        choice.sql(slot),
        if detail == Detail::History { "true" } else { WAITING }
    );
    let read = |row: &tokio_postgres::Row| {
        let flag = |at| row.try_get::<_, bool>(at).ok();
        let stage = match (flag(11)?, flag(12)?, flag(13)?) {
            (true, ..) => Stage::Discarded,
            (_, true, true) => Stage::Published,
            (_, true, false) => Stage::Leaving,
            _ => Stage::Waiting { is_requested: flag(9)? },
        };
        Some(StoredLetter {
            letter: read_letter(row)?,
            bytes: row.try_get::<_, i64>(8).ok()? as u64,
            stage,
            is_corrected: flag(10)?,
        })
    };
    session.disable_sorts(READING).await?;
    session
        .bound_query(READING, &sql, &[&after])
        .await?
        .iter()
        .map(|row| read(row).ok_or_else(malformed))
        .collect()
}

/// How many wait, how many of those are only held, and the position of the last.
pub async fn count(session: &Session, slot: &str, choice: &Choice) -> Result<(u64, u64, String), Fault> {
    let sql = format!(
        "SELECT count(*), count(*) - count(cause), coalesce(max(position), '') FROM outfall.dead_letters WHERE {} AND {WAITING}",
        choice.sql(slot)
    );
    let row = session.query_one(READING, &sql).await?;
    Ok((row.get(0)?, row.get(1)?, row.get(2)?))
}

/// A change that is under way. Dropping its session takes it back.
pub struct AdminTransaction<'a> {
    session: &'a Session,
    slot: &'a str,
}

impl<'a> AdminTransaction<'a> {
    pub async fn begin(session: &'a Session, slot: &'a str) -> Result<AdminTransaction<'a>, Fault> {
        session.query("begin a transaction", "BEGIN").await.map(|_| AdminTransaction { session, slot })
    }

    /// Asks for a retry of the chosen letters, and returns how many they are.
    pub async fn request(&self, choice: &Choice) -> Result<u64, Fault> {
        self.update("requested = true", &choice.sql(self.slot)).await
    }

    /// Spares those after the position `last`, which came after the plan was made.
    pub async fn discard(&self, choice: &Choice, last: &str) -> Result<u64, Fault> {
        self.update(
            "discarded_at = now()",
            &format!("{} AND position <= {}", choice.sql(self.slot), literal(last)),
        )
        .await
    }

    async fn update(&self, change: &str, condition: &str) -> Result<u64, Fault> {
        let sql = format!(
            "WITH done AS (UPDATE outfall.dead_letters SET {change} WHERE {condition} AND {WAITING} RETURNING 1) SELECT count(*) FROM done"
        );
        Row::first_of(self.session.long_query("change the dead letters", &sql).await?)?.get(0)
    }

    /// The letter's cells as they were before any correction.
    pub async fn original_cells(&self, letter: &DeadLetter) -> Result<Vec<Option<Vec<u8>>>, Fault> {
        let sql =
            "SELECT coalesce(original, cells) FROM outfall.dead_letters WHERE slot = $1 AND position = $2";
        let rows = self.session.bound_query(READING, sql, &[&self.slot, &letter.position]).await?;
        rows.first().and_then(|row| row.try_get(0).ok()).ok_or_else(malformed)
    }

    /// Stores the letter's cells in place of the old ones, which are kept beside them.
    pub async fn correct(&self, letter: &DeadLetter) -> Result<(), Fault> {
        let sql = format!(
            "UPDATE outfall.dead_letters SET original = coalesce(original, cells), cells = $3, bytes = $4 WHERE slot = $1 AND position = $2 AND {WAITING}"
        );
        let values: [&(dyn ToSql + Sync); 4] =
            [&self.slot, &letter.position, &letter.cells, &(letter.size_bytes() as i64)];
        self.session.bound_query("correct the dead letter", &sql, &values).await.map(drop)
    }

    /// Has the event at `position` kept when the stream brings it.
    pub async fn refuse(&self, position: Position, cause: &str) -> Result<(), Fault> {
        let sql = format!(
            "INSERT INTO outfall.refusals VALUES ({}, '{position}', {}) ON CONFLICT DO NOTHING",
            literal(self.slot),
            literal(cause)
        );
        self.session.query("set the event aside", &sql).await.map(drop)
    }

    /// Copies the rows for a replay, numbered on from `after`, and returns the last number.
    pub async fn copy(
        &self,
        replay: &Replay,
        selection: &Selection<'_>,
        id: &Identifier,
        after: u64,
    ) -> Result<u64, Fault> {
        let table = selection.table;
        let id_cell = id.find(table.columns.iter().map(|column| &*column.name)).map_or(0, |at| at + 1);
        // The position is taken after the statement's snapshot, so it is above the commit of every row.
        let sql = format!(
            "WITH done AS (INSERT INTO outfall.replays (slot, position, table_name, table_oid, source, id, cells, bytes, timestamp_ms, requested, replay, after_lsn) \
               SELECT {}, {} || lpad(number::text, 20, '0'), {}, {}, {}, convert_to(cells[{id_cell}], pg_client_encoding()), \
                 ARRAY(SELECT convert_to(cell, pg_client_encoding()) FROM unnest(cells) cell), bytes, \
                 (extract(epoch FROM now()) * 1000)::bigint, true, {}, (SELECT pg_current_wal_insert_lsn()) FROM ({}) rows RETURNING 1) \
             SELECT {after} + count(*) FROM done",
            literal(self.slot),
            literal(&format!("{}/", replay.id)),
            literal(&table.name.to_string()),
            table.oid,
            literal(&shape_json(&table.shape())),
            literal(&serde_json::to_string(replay).expect("a replay has only text")),
            selection.sql(after)
        );
        Row::first_of(self.session.long_query(&format!("copy the rows of {}", table.name), &sql).await?)?
            .get(0)
    }

    /// Returns a position that the slot passes only once the run has seen the change.
    ///
    /// The signal within the transaction survives the command. Its position is of no use, since it lies
    /// before the commit and the slot can pass it in between. So a second signal follows the commit.
    pub async fn commit(self, record: &serde_json::Value) -> Result<Lsn, Fault> {
        let sql = format!(
            "INSERT INTO outfall.audit (slot, record) VALUES ({}, {}); {}; COMMIT",
            literal(self.slot),
            literal(&record.to_string()),
            Signal::Sweep.sql(self.slot)
        );
        self.session.query("commit the change", &sql).await?;
        Signal::Sweep.send(self.session, self.slot).await
    }
}

/// Removes all of a connector's rows but its records.
pub async fn erase(session: &Session, slot: &str) -> Result<(), Fault> {
    let delete = |table| format!("DELETE FROM outfall.{table} WHERE slot = {};", literal(slot));
    session
        .long_query(
            "delete the dead letters",
            &["dead_letters", "replays", "refusals", "runs"].map(delete).concat(),
        )
        .await
        .map(drop)
}
