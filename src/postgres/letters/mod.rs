//! The tables of dead letters and replays.
//!
//! A run writes here before it commits to Kafka, so the tables may be ahead of the checkpoint and
//! never behind it. `settle` takes back what is ahead, and the stream then brings it again.

pub mod desk;
mod writer;

use std::sync::Arc;

use tokio_postgres::Row;

pub use writer::{Outcome, Refusal, Writer};

use super::error::Error;
use super::row::literal;
use super::schema::DEAD_LETTERS;
use super::table::Table;
use super::{Session, backfill};
use crate::event::{Checkpoint, Entity, Fault, Identifier, Letter, Lsn, Position, Replay, Shape};

const READING: &str = "read the dead letters";
const PAGE_ROWS: usize = 500;
const PAGE_BYTES: usize = 4 * 1024 * 1024;
/// Enough for any topic and any usual key.
const SHORT_CELL_BYTES: usize = 1024;
/// Neither published nor discarded.
const WAITING: &str = "published_as IS NULL AND discarded_at IS NULL";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    DeadLetters,
    Replays,
}

impl Shelf {
    fn table(self) -> &'static str {
        if self == Shelf::DeadLetters { "outfall.dead_letters" } else { "outfall.replays" }
    }
}

pub struct Waiting {
    /// Unless it is due, its long cells are left out.
    pub letter: Letter,
    /// It is to be published, unless an earlier event of its entity still waits.
    pub is_due: bool,
    pub replay: Option<Replay>,
}

/// How often the connector's runs have written here.
pub async fn writes(session: &Session, slot: &str) -> Result<u64, Fault> {
    if !DEAD_LETTERS.inspect(session).await? {
        return Ok(0);
    }
    session
        .query_one(
            READING,
            &format!("SELECT coalesce(max(writes), 0) FROM outfall.runs WHERE slot = {}", literal(slot)),
        )
        .await?
        .get(0)
}

/// The next few that wait after the position `after`. Only with a `signal`'s position is any due.
pub async fn page(
    session: &Session,
    slot: &str,
    shelf: Shelf,
    after: &str,
    signal: Option<Lsn>,
) -> Result<Vec<Waiting>, Fault> {
    let (due, replay) = match (signal, shelf) {
        (None, _) => ("false".to_owned(), "NULL"),
        (Some(_), Shelf::DeadLetters) => ("requested OR cause IS NULL".to_owned(), "NULL"),
        (Some(lsn), Shelf::Replays) => (format!("requested AND after_lsn <= '{lsn}'"), "replay"),
    };
    // A row may have become a dead letter after it was copied for a replay.
    let cause = match shelf {
        Shelf::DeadLetters => "cause",
        Shelf::Replays => {
            "CASE WHEN (table_oid, id) IN (SELECT table_oid, id FROM outfall.dead_letters WHERE slot = $1 AND published_as IS NULL) \
                           THEN 'it is a dead letter' END"
        }
    };
    let sql = format!(
        "SELECT position, source, id, topic, key, \
           CASE WHEN due THEN cells ELSE ARRAY(SELECT CASE WHEN octet_length(cell) <= {SHORT_CELL_BYTES} THEN cell END FROM unnest(cells) cell) END, \
           timestamp_ms, {cause}, due, {replay}::text FROM ( \
           SELECT *, sum(weight) OVER (ORDER BY position) - weight AS before FROM ( \
             SELECT *, {due} AS due, CASE WHEN {due} THEN bytes ELSE least(bytes, cardinality(cells) * {SHORT_CELL_BYTES}) + coalesce(octet_length(key), 0) END AS weight \
             FROM {} WHERE slot = $1 AND position > $2 AND {WAITING} ORDER BY position LIMIT {PAGE_ROWS}) rows) weighed \
         WHERE before < {PAGE_BYTES} ORDER BY position",
        shelf.table()
    );
    let read = |row: &Row| {
        let replay = row.try_get::<_, Option<&str>>(9).ok()?.map(serde_json::from_str).transpose().ok()?;
        Some(Waiting { letter: read_letter(row)?, is_due: row.try_get(8).ok()?, replay })
    };
    session.shun_sorts(READING).await?;
    session
        .bound_query(READING, &sql, &[&slot, &after])
        .await?
        .iter()
        .map(|row| read(row).ok_or_else(malformed))
        .collect()
}

/// From the columns `position, source, id, topic, key, cells, timestamp_ms, cause`.
fn read_letter(row: &Row) -> Option<Letter> {
    Some(Letter {
        position: row.try_get(0).ok()?,
        shape: Arc::new(serde_json::from_str(row.try_get(1).ok()?).ok()?),
        id: row.try_get(2).ok()?,
        entity: Entity { topic: row.try_get(3).ok()?, key: row.try_get(4).ok()? },
        cells: row.try_get::<_, Option<_>>(5).ok()?.unwrap_or_default(),
        timestamp_ms: row.try_get(6).ok()?,
        cause: row.try_get(7).ok()?,
    })
}

fn malformed() -> Fault {
    Error::Protocol("a dead letter that Outfall did not write").fault(READING)
}

fn shape_json(shape: &Shape) -> String {
    serde_json::to_string(shape).expect("a shape has only string keys")
}

/// Statements that take back what the checkpoint does not cover. Without one, every mark is in doubt.
/// New dead letters are kept where the stream will not bring them again.
fn settle(slot: &str, checkpoint: Option<&Checkpoint>, read_again_from: Option<Lsn>) -> String {
    let (slot, boundary) = (literal(slot), checkpoint.map(Checkpoint::boundary).unwrap_or_default());
    let unmark = |shelf: Shelf| {
        format!(
            "UPDATE {} SET published_as = NULL WHERE slot = {slot} AND published_as > '{boundary}' AND cells IS NOT NULL;",
            shelf.table()
        )
    };
    let delete = read_again_from.map_or(String::new(), |lsn| {
        format!("DELETE FROM outfall.dead_letters WHERE slot = {slot} AND position > '{boundary}' AND substr(position, 6, 16) >= '{:016X}';", lsn.0)
    });
    [unmark(Shelf::DeadLetters), unmark(Shelf::Replays), delete].concat()
}

/// Settles the tables against `checkpoint` before positions start anew, and shuts every run out.
/// The caller must hold the slot or the repair lock.
pub async fn close_generation(
    session: &Session,
    slot: &str,
    checkpoint: Option<&Checkpoint>,
    read_again_from: Option<Lsn>,
) -> Result<(), Fault> {
    let name = literal(slot);
    let sql = format!(
        "UPDATE outfall.runs SET run = 0 WHERE slot = {name}; {} UPDATE outfall.replays SET after_lsn = '0/0' WHERE slot = {name}",
        settle(slot, checkpoint, read_again_from.filter(|_| checkpoint.is_some()))
    );
    session.long_query("settle the dead letters", &sql).await?;
    tidy(session, slot, checkpoint.map(Checkpoint::boundary).unwrap_or_default()).await
}

/// Deletes the letters beyond `boundary` whose rows are in `table` and meet `condition`. A backfill
/// then brings those rows again, in their place among the earlier ones that were not published either.
pub async fn hand_back(
    session: &Session,
    slot: &str,
    boundary: Position,
    table: &Table,
    id: &Identifier,
    condition: &str,
) -> Result<(), Fault> {
    // Without statistics the planner expects one letter, and would read the table once for each.
    let sql = format!(
        "SET LOCAL enable_nestloop = off; DELETE FROM outfall.dead_letters WHERE slot = {} AND table_oid = {} AND position > '{boundary}' AND {WAITING} \
         AND id IN (SELECT {} FROM {} WHERE {condition}); RESET enable_nestloop",
        literal(slot),
        table.oid,
        id_bytes(table, id),
        table.name.sql()
    );
    session.long_query("settle the dead letters", &sql).await.map(drop)
}

fn id_bytes(table: &Table, id: &Identifier) -> String {
    format!(
        "convert_to({}, pg_client_encoding())",
        backfill::printed(table.column(id).map_or(&id.text, |column| &column.name))
    )
}

/// Lets go of what was published up to `boundary`. A dead letter's row stays, as a record.
pub async fn tidy(session: &Session, slot: &str, boundary: Position) -> Result<(), Fault> {
    let slot = literal(slot);
    let published = format!("slot = {slot} AND published_as <= '{boundary}' AND cells IS NOT NULL");
    let sql = format!(
        "UPDATE outfall.dead_letters SET cells = NULL, settled_at = now() WHERE {published}; DELETE FROM outfall.replays WHERE {published}; \
         DELETE FROM outfall.refusals WHERE slot = {slot} AND position <= '{boundary}'"
    );
    session.long_query("tidy the dead letters", &sql).await.map(drop)
}

/// A condition that holds for the rows of `table` that have a dead letter, as far as it meets `further`.
pub fn has_letter(slot: &str, table: &Table, id: &Identifier, further: &str) -> String {
    format!(
        "coalesce({} IN (SELECT l.id FROM outfall.dead_letters l \
         WHERE l.slot = {} AND (l.table_oid = {} OR l.table_name = {}) AND l.id IS NOT NULL AND ({further})), false)",
        id_bytes(table, id),
        literal(slot),
        table.oid,
        literal(&table.name.to_string())
    )
}
