//! Reads the waiting dead letters and replayed rows for a run, in pages of bounded size.

use outfall_core::event::{DeadLetter, Position, Replay};
use outfall_core::fault::Fault;
use tokio_postgres::Row;

use super::tables::{PAGE_ROWS, READING, RowTable, WAITING, is_row_sql, malformed_row, parse_dead_letter};
use crate::postgres::Session;

/// A page ends with the row that takes it to this size.
const PAGE_BYTES: usize = 4 * 1024 * 1024;
/// A row that is not due is read only to find its entity, so cells above this size are left out. The size is enough
/// for any topic and any usual key.
const SHORT_CELL_BYTES: usize = 1024;

/// A waiting row of `outfall.dead_letters` or `outfall.replays`.
pub struct WaitingRow {
    /// If the row is an event that is not due, its long cells are NULL here.
    pub letter: DeadLetter,
    /// Whether the sweep should publish the row, provided that no earlier event of its entity is still waiting.
    pub is_due: bool,
    /// `None` for a dead letter.
    pub replay: Option<Replay>,
    /// The row's `xmin`. A later write compares it, to see whether an operator has changed the row in between.
    pub version: String,
}

/// Reads the next waiting rows after the position `after`, in order. An empty page means that there are no more.
///
/// `signal` is the position that a sweep has reached. Without it, no row is due.
pub async fn waiting_page(
    session: &Session,
    slot: &str,
    table: RowTable,
    after: &str,
    signal: Option<Position>,
) -> Result<Vec<WaitingRow>, Fault> {
    let sql = page_sql(table, signal);
    session.disable_sorts(READING).await?;
    let rows = session.bound_query(READING, &sql, &[&slot, &after]).await?;
    rows.iter().map(|row| parse_row(row).ok_or_else(malformed_row)).collect()
}

/// Returns the query for one page. `$1` is the slot, and `$2` is the position after which the page starts.
fn page_sql(table: RowTable, signal: Option<Position>) -> String {
    let due = match (signal, table) {
        (None, _) => "false".to_owned(),
        // A held event is due in every sweep, because the event in front of it may be gone.
        (Some(_), RowTable::DeadLetters) => "requested OR cause IS NULL".to_owned(),
        // An older signal must not publish a copy, or the copy could overtake the row's original event.
        (Some(signal), RowTable::Replays) => format!("requested AND after_lsn <= '{}'", signal.commit_lsn),
    };
    // A signal does not apply to the dead letters whose events come after it in the stream.
    let reached = match (signal, table) {
        (Some(signal), RowTable::DeadLetters) => format!("position < '{signal}'"),
        _ => "true".to_owned(),
    };
    let replay = match table {
        RowTable::DeadLetters => "NULL",
        RowTable::Replays => "replay",
    };
    let cause = match table {
        RowTable::DeadLetters => "cause",
        // A row may have become a dead letter after it was copied for a replay.
        RowTable::Replays => {
            "CASE WHEN (table_oid, id) IN \
               (SELECT table_oid, id FROM outfall.dead_letters WHERE slot = $1 AND published_as IS NULL) \
             THEN 'it is a dead letter' END"
        }
    };
    // The innermost query takes the next rows, and estimates as `weight` how many bytes each would send. The middle
    // query adds up the weight of the rows before each row. The outer query cuts the page off by that sum, so the
    // first row always fits, however large it is.
    format!(
        "SELECT position, source, id, topic, key, \
           CASE WHEN due OR {is_row} THEN cells ELSE ARRAY(\
             SELECT CASE WHEN octet_length(cell) <= {SHORT_CELL_BYTES} THEN cell END FROM unnest(cells) cell) END, \
           timestamp_ms, {cause}, due, {replay}::text, version \
         FROM ( \
           SELECT *, sum(weight) OVER (ORDER BY position) - weight AS before \
           FROM ( \
             SELECT *, xmin::text AS version, {due} AS due, \
               CASE WHEN {due} THEN bytes \
                 ELSE least(bytes, cardinality(cells) * {SHORT_CELL_BYTES}) + coalesce(octet_length(key), 0) \
               END AS weight \
             FROM {table} \
             WHERE slot = $1 AND position > $2 AND {reached} AND {WAITING} \
             ORDER BY position LIMIT {PAGE_ROWS}) rows) weighed \
         WHERE before < {PAGE_BYTES} \
         ORDER BY position",
        is_row = is_row_sql(),
        table = table.name()
    )
}

fn parse_row(row: &Row) -> Option<WaitingRow> {
    let replay_json: Option<&str> = row.try_get(9).ok()?;
    Some(WaitingRow {
        letter: parse_dead_letter(row)?,
        is_due: row.try_get(8).ok()?,
        replay: replay_json.map(serde_json::from_str).transpose().ok()?,
        version: row.try_get(10).ok()?,
    })
}
