//! Brings the dead-letter tables in line with a checkpoint, at a start or in a repair.
//!
//! A run stores dead letters before it commits to Kafka, so after a crash some can be beyond the checkpoint. The next
//! run reads their events again. Such a dead letter is deleted, and the filter judges its event again. The exception
//! is a *decided* dead letter: one that an operator has discarded, retried or corrected. It stays, and the run skips
//! the event at its position.
//!
//! A repair gives the same events new positions. Before it does, it writes a *note* to `outfall.refusals` for each
//! dead letter whose event may be read again. The next start or repair moves the noted dead letters to their new
//! positions. The notes make a repair safe to interrupt, because they do no harm if it never saves its checkpoint.
//! They also tell these dead letters apart from those of an older WAL history, whose LSNs have no meaning in this one.
//!
//! The SQL takes positions apart as text. A position has four hexadecimal fields of fixed width:
//!
//! ```text
//! 0001-00000000016B3748-00000000016B3700-0000000000000002
//! │    │                │                └ index, or a backfilled row's number: substr(position, 40)
//! │    │                └ change LSN, which is zero for a backfilled row: substr(position, 23, 16)
//! │    └ commit LSN: substr(position, 6, 16)
//! └ generation: left(position, 4)
//! ```

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Identifier, Lsn, Position};
use outfall_core::fault::Fault;

use super::replays;
use super::tables::{RowTable, WAITING, id_bytes_sql, id_subscript};
use crate::postgres::catalog::table::Table;
use crate::postgres::schema::BACKFILL;
use crate::postgres::{Session, literal};

/// The action that a fault names when a statement of this file fails.
pub const RECONCILING: &str = "reconcile the dead letters with the checkpoint";
/// An SQL condition for a dead letter that an operator has discarded, retried or corrected.
const DECIDED: &str = "(discarded_at IS NOT NULL OR requested OR original IS NOT NULL)";
/// An SQL condition for the position of a backfilled row.
const IS_BACKFILL: &str = "substr(position, 23, 16) = '0000000000000000'";
/// A row of `outfall.refusals` whose `cause` starts with this text is a note, and not a refusal. The text is a stored
/// format.
const NOTE: &str = "read again";
/// The start of a note for a dead letter whose row a new backfill will copy from the outbox. The subscript of the id
/// among the copied cells follows it. The text is a stored format, and must start with [`NOTE`].
pub const BACKFILL_NOTE: &str = "read again by a backfill, with its id in cell ";

/// Returns an SQL condition that is true if `checkpoint` does not cover the position in `column`.
fn is_beyond(checkpoint: &Checkpoint, column: &str) -> String {
    let boundary = checkpoint.last_covered_position();
    match checkpoint.cursor {
        // The checkpoint has both an unfinished backfill and a partly published transaction. The backfill's positions
        // sort before the published part, so two ranges are not covered: the rest of the backfill, and everything
        // after the published part.
        Some(cursor) if checkpoint.backfill.remaining() > 0 => {
            let backfill_end = Position { index: u64::MAX, ..boundary };
            let published = Position { change_lsn: cursor.change_lsn, index: cursor.index, ..boundary };
            format!(
                "({column} > '{boundary}' AND ({column} <= '{backfill_end}' OR {column} > '{published}'))"
            )
        }
        _ => format!("{column} > '{boundary}'"),
    }
}

/// Like [`is_beyond`], for a row of `outfall.dead_letters`. It is also true where the row's table has yet to catch up.
pub fn is_read_again(checkpoint: &Checkpoint, column: &str) -> String {
    let blocked = checkpoint.blocked_tables.iter().map(|(oid, from)| {
        format!(" OR (table_oid = {oid} AND {column} >= '{}')", from.position(checkpoint.generation))
    });
    format!("({}{})", is_beyond(checkpoint, column), String::from_iter(blocked))
}

/// Returns an SQL condition for the position of a streamed event that committed at or after `lsn`.
fn commits_at_or_after(lsn: Lsn) -> String {
    format!("(NOT {IS_BACKFILL} AND substr(position, 6, 16) >= '{:016X}')", lsn.0)
}

/// Returns the statements that prepare the tables for a run that starts from `checkpoint`.
pub async fn start_sql(session: &Session, slot: &str, checkpoint: &Checkpoint) -> Result<String, Fault> {
    let slot_literal = literal(slot);
    let mut sql = apply_notes_sql(session, &slot_literal, checkpoint).await?;
    sql += &unmark_published_sql(&slot_literal, &is_beyond(checkpoint, "published_as"));
    sql += &delete_undecided_sql(&slot_literal, &is_read_again(checkpoint, "position"));
    Ok(sql)
}

/// Returns statements that make the dead letters and replayed rows that meet `condition` wait again. They are for
/// rows that are marked as published, although Kafka is not known to have committed them.
fn unmark_published_sql(slot_literal: &str, condition: &str) -> String {
    let unmark = |table: RowTable| {
        format!(
            "UPDATE {} SET published_as = NULL \
             WHERE slot = {slot_literal} AND {condition} AND cells IS NOT NULL;",
            table.name()
        )
    };
    [RowTable::DeadLetters, RowTable::Replays].map(unmark).concat()
}

/// Returns a statement that deletes the dead letters that meet `condition`, except for the decided ones.
fn delete_undecided_sql(slot_literal: &str, condition: &str) -> String {
    format!("DELETE FROM outfall.dead_letters WHERE slot = {slot_literal} AND {condition} AND NOT {DECIDED};")
}

/// Returns a statement that moves the noted dead letters, and the refusals, to the positions that their events have
/// under `checkpoint`.
async fn apply_notes_sql(
    session: &Session,
    slot_literal: &str,
    checkpoint: &Checkpoint,
) -> Result<String, Fault> {
    let candidates = new_positions_sql(session, slot_literal, checkpoint).await?;
    let is_beyond = is_beyond(checkpoint, "new");
    // - `moves` keeps the changes of position whose event is still to be read. If several old positions lead to the
    //   same new one, the latest wins.
    // - `letters` moves each dead letter, unless its new position is taken.
    // - `used` deletes every note, and the refusals that move.
    // - The insert writes those refusals again at their new positions.
    Ok(format!(
        "WITH moves AS (\
             SELECT DISTINCT ON (new) * FROM ({candidates}) m \
             WHERE new <> old AND {is_beyond} \
             ORDER BY new, old DESC), \
           letters AS (\
             UPDATE outfall.dead_letters SET position = new FROM moves \
             WHERE slot = {slot_literal} AND position = old \
               AND NOT EXISTS (\
                 SELECT FROM outfall.dead_letters taken \
                 WHERE taken.slot = {slot_literal} AND taken.position = new)), \
           used AS (\
             DELETE FROM outfall.refusals \
             WHERE slot = {slot_literal} \
               AND (starts_with(cause, '{NOTE}') OR position IN (SELECT old FROM moves))) \
         INSERT INTO outfall.refusals \
         SELECT {slot_literal}, new, cause FROM moves WHERE NOT starts_with(cause, '{NOTE}') \
         ON CONFLICT DO NOTHING;"
    ))
}

/// Returns a query with the columns `old, cause, new`. It gives each note and refusal the position that its event has
/// under `checkpoint`.
async fn new_positions_sql(
    session: &Session,
    slot_literal: &str,
    checkpoint: &Checkpoint,
) -> Result<String, Fault> {
    let boundary = checkpoint.last_covered_position().to_string();
    let generation = &boundary[..4];
    let generation_and_commit_lsn = &boundary[..21];
    let backfill_prefix = format!("{generation_and_commit_lsn}-0000000000000000-");
    let done = checkpoint.backfill.done;
    let last = checkpoint.backfill.last_number();
    // A streamed event keeps its LSNs and its index, and gets the checkpoint's generation. A backfilled row keeps only
    // its number, and moves only if the checkpoint's backfill has yet to publish that number.
    let mut sql = format!(
        "SELECT position AS old, cause, \
           CASE WHEN {IS_BACKFILL} THEN '{backfill_prefix}' || substr(position, 40) \
             ELSE '{generation}' || substr(position, 5) END COLLATE \"C\" AS new \
         FROM outfall.refusals \
         WHERE slot = {slot_literal} AND NOT starts_with(cause, '{BACKFILL_NOTE}') \
           AND (NOT {IS_BACKFILL} \
             OR (substr(position, 40) > '{done:016X}' AND substr(position, 40) <= '{last:016X}'))"
    );
    if last > done && BACKFILL.are_usable(session).await? {
        // A dead letter that was handed back gets the position of the copied row that has its id. The note says which
        // cell of the copy holds the id.
        let mut after_number = done;
        for part in &checkpoint.backfill.parts {
            sql += &format!(
                " UNION ALL \
                 SELECT position, r.cause, '{backfill_prefix}' || upper(lpad(to_hex(b.number), 16, '0')) \
                 FROM outfall.refusals r \
                   JOIN outfall.dead_letters l USING (slot, position) \
                   JOIN outfall.backfill b USING (slot) \
                 WHERE slot = {slot_literal} AND starts_with(r.cause, '{BACKFILL_NOTE}') AND l.table_oid = {oid} \
                   AND b.snapshot = '{snapshot}' AND b.number > {after_number} AND b.number <= {last_number} \
                   AND l.id = convert_to(\
                     b.cells[substring(r.cause FROM '^{BACKFILL_NOTE}([0-9]+)$')::int], pg_client_encoding())",
                oid = part.table_oid,
                snapshot = part.snapshot_lsn,
                last_number = part.last_number,
            );
            after_number = after_number.max(part.last_number);
        }
    }
    Ok(sql)
}

/// Frees what is not needed once Kafka has committed everything up to `boundary`. A published dead letter loses its
/// cells, and its row stays as a record. Published and expired rows of replays are deleted, and so are used refusals.
pub async fn clean_up_published(session: &Session, slot: &str, boundary: Position) -> Result<(), Fault> {
    let slot = literal(slot);
    let published = format!("slot = {slot} AND published_as <= '{boundary}' AND cells IS NOT NULL");
    let expired = replays::has_expired();
    let sql = format!(
        "UPDATE outfall.dead_letters SET cells = NULL, settled_at = now() WHERE {published}; \
         DELETE FROM outfall.replays WHERE ({published}) OR (slot = {slot} AND {expired}); \
         DELETE FROM outfall.refusals WHERE slot = {slot} AND position <= '{boundary}'"
    );
    session.long_query("clean up the published dead letters", &sql).await?;
    Ok(())
}

/// Prepares the tables for a new generation of positions. It fences every run, reconciles the tables with
/// `checkpoint`, and writes notes for the dead letters whose events will be read again.
///
/// The stream will deliver the commits from `read_again_from` on once more. `None` means that it will repeat none.
/// The caller must hold the slot or the repair lock.
pub async fn close_generation(
    session: &Session,
    slot: &str,
    checkpoint: Option<&Checkpoint>,
    read_again_from: Option<Lsn>,
) -> Result<(), Fault> {
    let slot_literal = literal(slot);
    let is_read_again = read_again_from.map_or("false".to_owned(), commits_at_or_after);
    // No run has the id 0, so this fences all of them.
    let mut sql = format!("UPDATE outfall.runs SET run = 0 WHERE slot = {slot_literal};");
    let generation;
    let is_backfilled_again;
    if let Some(checkpoint) = checkpoint {
        let is_uncovered = is_beyond(checkpoint, "position");
        sql += &apply_notes_sql(session, &slot_literal, checkpoint).await?;
        sql += &unmark_published_sql(&slot_literal, &is_beyond(checkpoint, "published_as"));
        sql += &delete_undecided_sql(&slot_literal, &format!("{is_uncovered} AND {is_read_again}"));
        generation = format!("'{:04X}'", checkpoint.generation);
        // The checkpoint's unfinished backfill may continue under the next checkpoint.
        is_backfilled_again = format!("({IS_BACKFILL} AND {is_uncovered})");
    } else {
        // Without a checkpoint, only the rows that have already lost their cells are known to be in Kafka.
        sql += &unmark_published_sql(&slot_literal, "published_as IS NOT NULL");
        generation =
            format!("(SELECT left(max(position), 4) FROM outfall.dead_letters WHERE slot = {slot_literal})");
        is_backfilled_again = "false".to_owned();
    }
    // A refusal is of no use if its event will not come again. A replay's `after_lsn` is reset if it is past the end of
    // the WAL, because after a restore the replay would wait for an LSN of the lost history.
    sql += &format!(
        "DELETE FROM outfall.refusals \
         WHERE slot = {slot_literal} AND NOT ({is_read_again} OR {is_backfilled_again}); \
         UPDATE outfall.replays SET after_lsn = '0/0' \
         WHERE slot = {slot_literal} AND after_lsn > pg_current_wal_insert_lsn()"
    );
    session.long_query(RECONCILING, &sql).await?;
    clean_up_published(session, slot, checkpoint.map(Checkpoint::last_covered_position).unwrap_or_default())
        .await?;
    let write_notes = format!(
        "INSERT INTO outfall.refusals \
         SELECT slot, position, '{NOTE}' FROM outfall.dead_letters \
         WHERE slot = {slot_literal} AND left(position, 4) = {generation} \
           AND ({is_backfilled_again} OR ({is_read_again} AND {DECIDED})) \
         ON CONFLICT DO NOTHING"
    );
    session.long_query(RECONCILING, &write_notes).await?;
    Ok(())
}

/// Hands the waiting dead letters beyond `boundary` back to a repair's backfill, if their rows are still in `table`
/// and meet `condition`. The backfill then puts each such row in order among the earlier rows that were not published
/// either.
///
/// - A corrected dead letter stays and gets a note, so that it will take the place of its copied row.
/// - Any other waiting dead letter is deleted, so the backfill is its retry.
/// - A discarded dead letter is not touched, and keeps its row out of the backfill.
pub async fn hand_back_to_backfill(
    session: &Session,
    slot: &str,
    boundary: Position,
    table: &Table,
    id: &Identifier,
    condition: &str,
) -> Result<(), Fault> {
    let slot = literal(slot);
    let id_subscript = id_subscript(table, id);
    let handed_back = format!(
        "outfall.dead_letters \
         WHERE slot = {slot} AND table_oid = {oid} AND position > '{boundary}' AND {WAITING} \
           AND id IN (SELECT {row_id} FROM {outbox} WHERE {condition})",
        oid = table.oid,
        row_id = id_bytes_sql(table, id),
        outbox = table.name.sql()
    );
    // Nested loops are turned off because the planner has no statistics. It would expect a single dead letter, and
    // scan the outbox once for each.
    let sql = format!(
        "SET LOCAL enable_nestloop = off; \
         DELETE FROM outfall.refusals WHERE slot = {slot} AND position IN (SELECT position FROM {handed_back}); \
         DELETE FROM {handed_back} AND original IS NULL; \
         INSERT INTO outfall.refusals SELECT slot, position, '{BACKFILL_NOTE}{id_subscript}' FROM {handed_back}; \
         RESET enable_nestloop"
    );
    session.long_query(RECONCILING, &sql).await?;
    Ok(())
}
