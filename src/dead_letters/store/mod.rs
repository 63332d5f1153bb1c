//! The tables of dead letters and replays.
//!
//! A run writes here before it commits to Kafka, so the tables may be ahead of the checkpoint and
//! never behind it. `settle` says what becomes of the rows that are ahead.

pub mod admin;
pub mod cast;
mod reconcile;
pub mod replays;
mod writer;

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{DeadLetter, Entity, Identifier, Position, Replay, TableShape};
use outfall_core::fault::Fault;
pub use reconcile::{close_generation, hand_back};
use tokio_postgres::Row;
pub use writer::{DeadLetterWriter, KafkaRejection, Outcome};

use crate::backfill::work_table;
use crate::postgres::catalog::table::Table;
use crate::postgres::error::Error;
use crate::postgres::schema::DEAD_LETTERS;
use crate::postgres::{Session, literal};

const READING: &str = "read the dead letters";
const PAGE_ROWS: usize = 500;
const PAGE_BYTES: usize = 4 * 1024 * 1024;
/// Enough for any topic and any usual key.
const SHORT_CELL_BYTES: usize = 1024;
/// Neither published nor discarded.
const WAITING: &str = "published_as IS NULL AND discarded_at IS NULL";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowTable {
    DeadLetters,
    Replays,
}

impl RowTable {
    fn table(self) -> &'static str {
        if self == RowTable::DeadLetters { "outfall.dead_letters" } else { "outfall.replays" }
    }
}

pub struct Waiting {
    /// Unless it is due, its long cells are left out.
    pub letter: DeadLetter,
    /// It is to be published, unless an earlier event of its entity still waits.
    pub is_due: bool,
    pub replay: Option<Replay>,
    /// The row's `xmin`, which shows whether an operator has changed the row since.
    pub version: String,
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

/// The generation of the newest dead letter. Zero: there is none.
pub async fn generation(session: &Session, slot: &str) -> Result<u16, Fault> {
    let sql = format!("SELECT max(position) FROM outfall.dead_letters WHERE slot = {}", literal(slot));
    Ok(session.query_one(READING, &sql).await?.optional::<Position>(0)?.map_or(0, |last| last.generation))
}

/// Whether an operator has asked for a retry or a replay that no run has carried out.
pub async fn has_requests(session: &Session, slot: &str) -> Result<bool, Fault> {
    let is_requested = format!("slot = {} AND requested AND {WAITING}", literal(slot));
    let sql = format!(
        "SELECT EXISTS (SELECT FROM outfall.replays WHERE {is_requested}) \
             OR EXISTS (SELECT FROM outfall.dead_letters WHERE {is_requested})"
    );
    Ok(DEAD_LETTERS.are_usable(session).await? && session.query_one(READING, &sql).await?.flag(0))
}

/// The next few that wait after the position `after`. Only with a `signal`'s position is any due.
/// A signal does not concern the dead letters whose events come after it in the stream.
pub async fn page(
    session: &Session,
    slot: &str,
    shelf: RowTable,
    after: &str,
    signal: Option<Position>,
) -> Result<Vec<Waiting>, Fault> {
    let due = match (signal, shelf) {
        (None, _) => "false".to_owned(),
        (Some(_), RowTable::DeadLetters) => "requested OR cause IS NULL".to_owned(),
        (Some(signal), RowTable::Replays) => format!("requested AND after_lsn <= '{}'", signal.commit_lsn),
    };
    let reached = match (signal, shelf) {
        (Some(signal), RowTable::DeadLetters) => format!("position < '{signal}'"),
        _ => "true".to_owned(),
    };
    let replay = if shelf == RowTable::Replays { "replay" } else { "NULL" };
    // A row may have become a dead letter after it was copied for a replay.
    let cause = match shelf {
        RowTable::DeadLetters => "cause",
        RowTable::Replays => {
            "CASE WHEN (table_oid, id) IN (SELECT table_oid, id FROM outfall.dead_letters WHERE slot = $1 AND published_as IS NULL) \
                           THEN 'it is a dead letter' END"
        }
    };
    let sql = format!(
        "SELECT position, source, id, topic, key, \
           CASE WHEN due THEN cells ELSE ARRAY(SELECT CASE WHEN octet_length(cell) <= {SHORT_CELL_BYTES} THEN cell END FROM unnest(cells) cell) END, \
           timestamp_ms, {cause}, due, {replay}::text, version FROM ( \
           SELECT *, sum(weight) OVER (ORDER BY position) - weight AS before FROM ( \
             SELECT *, xmin::text AS version, {due} AS due, CASE WHEN {due} THEN bytes ELSE least(bytes, cardinality(cells) * {SHORT_CELL_BYTES}) + coalesce(octet_length(key), 0) END AS weight \
             FROM {} WHERE slot = $1 AND position > $2 AND {reached} AND {WAITING} ORDER BY position LIMIT {PAGE_ROWS}) rows) weighed \
         WHERE before < {PAGE_BYTES} ORDER BY position",
        shelf.table()
    );
    let read = |row: &Row| {
        let replay = row.try_get::<_, Option<&str>>(9).ok()?.map(serde_json::from_str).transpose().ok()?;
        Some(Waiting {
            letter: read_letter(row)?,
            is_due: row.try_get(8).ok()?,
            replay,
            version: row.try_get(10).ok()?,
        })
    };
    session.disable_sorts(READING).await?;
    session
        .bound_query(READING, &sql, &[&slot, &after])
        .await?
        .iter()
        .map(|row| read(row).ok_or_else(malformed))
        .collect()
}

/// From the columns `position, source, id, topic, key, cells, timestamp_ms, cause`.
fn read_letter(row: &Row) -> Option<DeadLetter> {
    Some(DeadLetter {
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

fn shape_json(shape: &TableShape) -> String {
    serde_json::to_string(shape).expect("a shape has only string keys")
}

/// The positions of the dead letters that `checkpoint` does not cover.
pub async fn beyond(session: &Session, slot: &str, checkpoint: &Checkpoint) -> Result<Vec<Position>, Fault> {
    let sql = format!(
        "SELECT position FROM outfall.dead_letters WHERE slot = {} AND {}",
        literal(slot),
        reconcile::is_beyond(checkpoint, "position")
    );
    session.long_query(READING, &sql).await?.iter().map(|row| row.get(0)).collect()
}

fn id_bytes(table: &Table, id: &Identifier) -> String {
    format!(
        "convert_to({}, pg_client_encoding())",
        work_table::printed(table.column(id).map_or(&id.text, |column| &column.name))
    )
}

/// Lets go of what was published up to `boundary`. A dead letter's row stays, as a record.
pub async fn tidy(session: &Session, slot: &str, boundary: Position) -> Result<(), Fault> {
    let slot = literal(slot);
    let published = format!("slot = {slot} AND published_as <= '{boundary}' AND cells IS NOT NULL");
    let sql = format!(
        "UPDATE outfall.dead_letters SET cells = NULL, settled_at = now() WHERE {published}; \
         DELETE FROM outfall.replays WHERE ({published}) OR (slot = {slot} AND {}); \
         DELETE FROM outfall.refusals WHERE slot = {slot} AND position <= '{boundary}'",
        replays::has_expired()
    );
    session.long_query("tidy the dead letters", &sql).await.map(drop)
}

/// A condition that holds for the rows of `table` that have a dead letter, as far as it meets `further`.
/// A letter that was handed back to a backfill does not count.
pub fn has_letter(slot: &str, table: &Table, id: &Identifier, further: &str) -> String {
    format!(
        "coalesce({} IN (SELECT l.id FROM outfall.dead_letters l \
         WHERE l.slot = {slot} AND (l.table_oid = {} OR l.table_name = {}) AND l.id IS NOT NULL AND ({further}) \
           AND l.position NOT IN (SELECT r.position FROM outfall.refusals r WHERE r.slot = {slot} AND starts_with(r.cause, '{}'))), false)",
        id_bytes(table, id),
        table.oid,
        literal(&table.name.to_string()),
        reconcile::BACKFILL_NOTE,
        slot = literal(slot),
    )
}
