//! Small questions about the dead-letter tables, which starts, repairs and clean-up ask. Nothing here writes.

use std::collections::HashSet;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Identifier, Position};
use outfall_core::fault::Fault;

use super::reconcile::{BACKFILL_NOTE, is_read_again};
use super::tables::{READING, WAITING, id_bytes_sql, is_row_sql};
use crate::postgres::catalog::table::Table;
use crate::postgres::schema::DEAD_LETTERS;
use crate::postgres::{Session, literal};

/// Returns how many times the connector's runs have written to the tables. It is 0 if the tables do not exist.
pub async fn write_count(session: &Session, slot: &str) -> Result<u64, Fault> {
    if !DEAD_LETTERS.inspect(session).await? {
        return Ok(0);
    }
    let sql = format!("SELECT coalesce(max(writes), 0) FROM outfall.runs WHERE slot = {}", literal(slot));
    session.query_one(READING, &sql).await?.get(0)
}

/// Returns the generation of the newest dead letter, or 0 if there are no dead letters.
pub async fn newest_generation(session: &Session, slot: &str) -> Result<u16, Fault> {
    let sql = format!("SELECT max(position) FROM outfall.dead_letters WHERE slot = {}", literal(slot));
    let newest = session.query_one(READING, &sql).await?.optional::<Position>(0)?;
    Ok(newest.map_or(0, |position| position.generation))
}

/// Returns whether an operator has requested a retry or a replay that no run has carried out. The answer is false if
/// the role cannot use the tables.
pub async fn has_requests(session: &Session, slot: &str) -> Result<bool, Fault> {
    let is_requested = format!("slot = {} AND requested AND {WAITING}", literal(slot));
    let sql = format!(
        "SELECT EXISTS (SELECT FROM outfall.replays WHERE {is_requested}) \
             OR EXISTS (SELECT FROM outfall.dead_letters WHERE {is_requested})"
    );
    Ok(DEAD_LETTERS.are_usable(session).await? && session.query_one(READING, &sql).await?.flag(0))
}

/// Returns the positions of the dead letters that `checkpoint` does not cover.
pub async fn positions_beyond(
    session: &Session,
    slot: &str,
    checkpoint: &Checkpoint,
) -> Result<Vec<Position>, Fault> {
    let sql = format!(
        "SELECT position FROM outfall.dead_letters WHERE slot = {} AND {}",
        literal(slot),
        is_read_again(checkpoint, "position")
    );
    session.long_query(READING, &sql).await?.iter().map(|row| row.get(0)).collect()
}

/// Returns the record keys of an ordinary table's waiting dead letters. There are none if the role cannot use the tables.
pub async fn held_record_keys(
    session: &Session,
    slot: &str,
    table_oid: u32,
) -> Result<HashSet<Vec<u8>>, Fault> {
    if !DEAD_LETTERS.are_usable(session).await? {
        return Ok(HashSet::new());
    }
    let sql = format!(
        "SELECT key FROM outfall.dead_letters WHERE slot = $1 AND table_oid = $2 AND {WAITING} AND {}",
        is_row_sql()
    );
    let rows = session.bound_query(READING, &sql, &[&slot, &table_oid]).await?;
    Ok(rows.iter().filter_map(|row| row.try_get(0).ok()).collect())
}

/// Returns an SQL condition for the rows of `table` that have a dead letter which meets `condition`. In `condition`,
/// the dead letter's alias is `l`. A dead letter that was handed back to a backfill does not count.
pub fn has_dead_letter_sql(slot: &str, table: &Table, id: &Identifier, condition: &str) -> String {
    // `coalesce` makes the result false for a row whose id is NULL, so that callers can negate it.
    format!(
        "coalesce({row_id} IN (\
           SELECT l.id FROM outfall.dead_letters l \
           WHERE l.slot = {slot} AND (l.table_oid = {oid} OR l.table_name = {name}) \
             AND l.id IS NOT NULL AND ({condition}) \
             AND l.position NOT IN (\
               SELECT r.position FROM outfall.refusals r \
               WHERE r.slot = {slot} AND starts_with(r.cause, '{BACKFILL_NOTE}'))), false)",
        row_id = id_bytes_sql(table, id),
        oid = table.oid,
        name = literal(&table.name.to_string()),
        slot = literal(slot),
    )
}
