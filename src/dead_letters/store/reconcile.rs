//! Brings the dead letters in line with a checkpoint, at a start or a repair.
//!
//! A run stores dead letters before it commits to Kafka, so some may lie beyond the checkpoint. The
//! next run reads their events again. Such a letter is deleted, and its event is judged anew, unless
//! an operator has discarded, retried or corrected it. Then the letter stays, and the run passes
//! over the event at its position.
//!
//! A repair gives the same events new positions. Before it does, it leaves a note in
//! `outfall.refusals` for each letter whose event may be read again. Whoever next settles the tables
//! moves those letters to their new positions. The notes make this safe to interrupt: they do no
//! harm if the repair never saves its checkpoint, and they tell these letters apart from those of an
//! older history, whose LSNs mean nothing now.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Identifier, Lsn, Position};
use outfall_core::fault::Fault;

use super::{RowTable, WAITING, id_bytes, tidy};
use crate::postgres::catalog::table::Table;
use crate::postgres::schema::BACKFILL;
use crate::postgres::{Session, literal};

pub const SETTLING: &str = "settle the dead letters";
const DECIDED: &str = "(discarded_at IS NOT NULL OR requested OR original IS NOT NULL)";
const IS_BACKFILL: &str = "substr(position, 23, 16) = '0000000000000000'";
/// Starts the `cause` of a row in `outfall.refusals` that is a note, and refuses nothing.
const NOTE: &str = "read again";
/// A note about a letter whose row a backfill brings. The number of the row's id cell follows.
pub const BACKFILL_NOTE: &str = "read again by a backfill, with its id in cell ";

/// A condition that holds if `checkpoint` does not cover the position in `column`.
pub fn is_beyond(checkpoint: &Checkpoint, column: &str) -> String {
    let boundary = checkpoint.last_covered_position();
    match checkpoint.cursor {
        // A backfill's positions sort before the part of a transaction that is already published.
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

fn commits_from(lsn: Lsn) -> String {
    format!("(NOT {IS_BACKFILL} AND substr(position, 6, 16) >= '{:016X}')", lsn.0)
}

/// The statements with which a run starts from `checkpoint`.
pub async fn for_start(session: &Session, slot: &str, checkpoint: &Checkpoint) -> Result<String, Fault> {
    let slot = literal(slot);
    Ok([
        follow_notes(session, &slot, checkpoint).await?,
        unmark(&slot, &is_beyond(checkpoint, "published_as")),
        take_back(&slot, &is_beyond(checkpoint, "position")),
    ]
    .concat())
}

/// Makes the letters and replays wait again whose publication is not known to be committed.
fn unmark(slot: &str, condition: &str) -> String {
    let unmark = |shelf: RowTable| {
        format!(
            "UPDATE {} SET published_as = NULL WHERE slot = {slot} AND {condition} AND cells IS NOT NULL;",
            shelf.table()
        )
    };
    [RowTable::DeadLetters, RowTable::Replays].map(unmark).concat()
}

fn take_back(slot: &str, condition: &str) -> String {
    format!("DELETE FROM outfall.dead_letters WHERE slot = {slot} AND {condition} AND NOT {DECIDED};")
}

/// Moves noted letters, and refusals, to the positions that their events have under `checkpoint`.
async fn follow_notes(session: &Session, slot: &str, checkpoint: &Checkpoint) -> Result<String, Fault> {
    let boundary = checkpoint.last_covered_position().to_string();
    let generation = &boundary[..4];
    let backfill_prefix = format!("{}-0000000000000000-", &boundary[..21]);
    let done = checkpoint.backfill.done;
    let last = checkpoint.backfill.last_number();
    let mut moves = format!(
        "SELECT position AS old, cause, CASE WHEN {IS_BACKFILL} THEN '{backfill_prefix}' || substr(position, 40) \
           ELSE '{generation}' || substr(position, 5) END COLLATE \"C\" AS new \
         FROM outfall.refusals WHERE slot = {slot} AND NOT starts_with(cause, '{BACKFILL_NOTE}') \
           AND (NOT {IS_BACKFILL} OR (substr(position, 40) > '{done:016X}' AND substr(position, 40) <= '{last:016X}'))"
    );
    if last > done && BACKFILL.are_usable(session).await? {
        let mut first = done;
        for part in &checkpoint.backfill.parts {
            moves += &format!(
                " UNION ALL SELECT position, r.cause, '{backfill_prefix}' || upper(lpad(to_hex(b.number), 16, '0')) \
                 FROM outfall.refusals r JOIN outfall.dead_letters l USING (slot, position) JOIN outfall.backfill b USING (slot) \
                 WHERE slot = {slot} AND starts_with(r.cause, '{BACKFILL_NOTE}') AND l.table_oid = {oid} \
                   AND b.snapshot = '{snapshot}' AND b.number > {first} AND b.number <= {end} \
                   AND l.id = convert_to(b.cells[substring(r.cause FROM '^{BACKFILL_NOTE}([0-9]+)$')::int], pg_client_encoding())",
                oid = part.table_oid,
                snapshot = part.snapshot_lsn,
                end = part.last_number,
            );
            first = first.max(part.last_number);
        }
    }
    Ok(format!(
        "WITH moves AS (SELECT DISTINCT ON (new) * FROM ({moves}) m WHERE new <> old AND {is_beyond} ORDER BY new, old DESC), \
           letters AS (UPDATE outfall.dead_letters SET position = new FROM moves WHERE slot = {slot} AND position = old \
             AND NOT EXISTS (SELECT FROM outfall.dead_letters taken WHERE taken.slot = {slot} AND taken.position = new)), \
           used AS (DELETE FROM outfall.refusals WHERE slot = {slot} AND (starts_with(cause, '{NOTE}') OR position IN (SELECT old FROM moves))) \
         INSERT INTO outfall.refusals SELECT {slot}, new, cause FROM moves WHERE NOT starts_with(cause, '{NOTE}') ON CONFLICT DO NOTHING;",
        is_beyond = is_beyond(checkpoint, "new")
    ))
}

/// Settles the tables against `checkpoint` before positions start anew, and shuts every run out.
/// The stream will bring the commits from `read_again_from` on once more, and none if that is `None`.
/// The caller must hold the slot or the repair lock.
pub async fn close_generation(
    session: &Session,
    slot: &str,
    checkpoint: Option<&Checkpoint>,
    read_again_from: Option<Lsn>,
) -> Result<(), Fault> {
    let name = literal(slot);
    let is_read_again = read_again_from.map_or("false".to_owned(), commits_from);
    let mut sql = format!("UPDATE outfall.runs SET run = 0 WHERE slot = {name};");
    // The backfill that the checkpoint has left may go on under the next one.
    let (generation, is_backfilled_again) = match checkpoint {
        Some(checkpoint) => {
            let is_beyond_it = is_beyond(checkpoint, "position");
            sql += &follow_notes(session, &name, checkpoint).await?;
            sql += &unmark(&name, &is_beyond(checkpoint, "published_as"));
            sql += &take_back(&name, &format!("{is_beyond_it} AND {is_read_again}"));
            (format!("'{:04X}'", checkpoint.generation), format!("({IS_BACKFILL} AND {is_beyond_it})"))
        }
        None => {
            sql += &unmark(&name, "published_as IS NOT NULL");
            let newest =
                format!("(SELECT left(max(position), 4) FROM outfall.dead_letters WHERE slot = {name})");
            (newest, "false".to_owned())
        }
    };
    // After a restore, a replay could otherwise wait for an LSN of the lost history.
    sql += &format!(
        "DELETE FROM outfall.refusals WHERE slot = {name} AND NOT ({is_read_again} OR {is_backfilled_again}); \
         UPDATE outfall.replays SET after_lsn = '0/0' WHERE slot = {name} AND after_lsn > pg_current_wal_insert_lsn()"
    );
    session.long_query(SETTLING, &sql).await?;
    tidy(session, slot, checkpoint.map(Checkpoint::last_covered_position).unwrap_or_default()).await?;
    let note = format!(
        "INSERT INTO outfall.refusals SELECT slot, position, '{NOTE}' FROM outfall.dead_letters WHERE slot = {name} \
           AND left(position, 4) = {generation} AND ({is_backfilled_again} OR ({is_read_again} AND {DECIDED})) ON CONFLICT DO NOTHING"
    );
    session.long_query(SETTLING, &note).await.map(drop)
}

/// Lets a backfill bring the rows again whose letters lie beyond `boundary`, as far as those rows are
/// in `table` and meet `condition`. Each then has its place among the earlier rows that were not
/// published either. A corrected letter will take its row's place. The other waiting ones are
/// deleted, so the backfill is their retry. A discarded letter stays, and keeps its row out.
pub async fn hand_back(
    session: &Session,
    slot: &str,
    boundary: Position,
    table: &Table,
    id: &Identifier,
    condition: &str,
) -> Result<(), Fault> {
    let slot = literal(slot);
    let id_cell = id.find(table.columns.iter().map(|column| &*column.name)).map_or(0, |at| at + 1);
    let chosen = format!(
        "outfall.dead_letters WHERE slot = {slot} AND table_oid = {} AND position > '{boundary}' AND {WAITING} \
         AND id IN (SELECT {} FROM {} WHERE {condition})",
        table.oid,
        id_bytes(table, id),
        table.name.sql()
    );
    // Without statistics the planner expects one letter, and would read the table once for each.
    let sql = format!(
        "SET LOCAL enable_nestloop = off; \
         DELETE FROM outfall.refusals WHERE slot = {slot} AND position IN (SELECT position FROM {chosen}); \
         DELETE FROM {chosen} AND original IS NULL; \
         INSERT INTO outfall.refusals SELECT slot, position, '{BACKFILL_NOTE}{id_cell}' FROM {chosen}; \
         RESET enable_nestloop"
    );
    session.long_query(SETTLING, &sql).await.map(drop)
}
