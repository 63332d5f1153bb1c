//! `outfall recover --dead-letter`: tells the next run to keep one event as a dead letter, and to continue.

use outfall_core::capture::OutboxEncoder;
use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::delivery::{self, StartFacts};
use outfall_core::event::{DeadLetter, Lsn, Position};
use outfall_core::fault::Fault;
use outfall_core::text::format_bytes;

use super::store;
use crate::backfill::work_table;
use crate::config::Connector;
use crate::ops::audit_record;
use crate::ops::inspection::Database;
use crate::ops::recover::Method;
use crate::ops::repair_session::RepairSession;
use crate::ops::slot_backlog::{SlotBacklog, Stretch};
use crate::postgres::{Server, schema};

/// Fails unless an event that can become a dead letter waits at `position`.
pub async fn check(database: Database<'_>, facts: &StartFacts, position: Position) -> Result<(), Fault> {
    let method = Method::DeadLetter(position);
    if database.connector.outbox_sections().next().is_none() {
        return Err(method.refusal(
            "a single change of a [[table]] cannot be set aside",
            "Set `on_error = \"dead-letter\"` in its section, or fix the problem that the connector's fault names.",
        ));
    }
    delivery::resume(facts)?;
    let is_ahead = |stored: &&Checkpoint| {
        position.generation == stored.generation && position > stored.last_covered_position()
    };
    let Some(stored) = facts.checkpoint.as_ref().filter(is_ahead) else {
        return Err(method.refusal(
            "no event at that position is waiting to be published",
            "Take the position from the message of the connector's latest stop.",
        ));
    };
    let can_be_kept = if position.is_backfill() {
        is_in_backfill(database, facts, stored, position).await?
    } else {
        is_in_stream(database, stored, position).await?
    };
    if can_be_kept {
        return Ok(());
    }
    let cause = format!(
        "there is no unpublished event at that position that can become a dead letter (it must not be a \
         change of a [[table]], must have at most {}, and must have the columns that the file names)",
        format_bytes(Connector::MAX_DEAD_LETTER_ROW_BYTES as u64)
    );
    let fix = format!(
        "Fix the problem that the connector's fault names. Or correct or delete an outbox's row, and run `outfall recover {} --from-table`.",
        Fault::FILE
    );
    Err(method.refusal(&cause, &fix))
}

async fn is_in_backfill(
    database: Database<'_>,
    facts: &StartFacts,
    stored: &Checkpoint,
    position: Position,
) -> Result<bool, Fault> {
    let Database { connector, session, .. } = database;
    let Some(part) = stored.backfill.parts.iter().find(|part| position.index <= part.last_number) else {
        return Ok(false);
    };
    let source = TrackedTable::find(&facts.tables, part.table_oid, &part.table);
    let bytes = work_table::row_bytes(session, &connector.postgres.slot, part, position.index).await?;
    Ok(source.is_some_and(|source| connector.source(source).outbox().is_some())
        && bytes.is_some_and(|bytes| bytes <= Connector::MAX_DEAD_LETTER_ROW_BYTES))
}

async fn is_in_stream(
    database: Database<'_>,
    stored: &Checkpoint,
    position: Position,
) -> Result<bool, Fault> {
    let after_its_commit = Lsn(position.commit_lsn.0.saturating_add(1));
    let end = after_its_commit.min(Server::mark_wal_position(database.session).await?);
    let wanted = position.to_string();
    let mut is_found = false;
    let compare = async |row: &DeadLetter, _: &OutboxEncoder| {
        is_found |= row.position == wanted;
        Ok(())
    };
    SlotBacklog::rows(database, Stretch { after: stored, end }, compare).await?;
    Ok(is_found)
}

/// Records in Postgres that the event must become a dead letter, and returns the checkpoint to save.
pub async fn act(repair: &RepairSession, position: Position) -> Result<Checkpoint, Fault> {
    let RepairSession { connector, session, facts, .. } = repair;
    check(repair.database(), facts, position).await?;
    schema::DEAD_LETTERS.ensure(session).await?;
    schema::DEAD_LETTERS.inspect_for(session, true).await?;
    let transaction = store::admin::AdminTransaction::begin(session, &connector.postgres.slot).await?;
    transaction.set_aside(position, "an operator set it aside").await?;
    let details = serde_json::json!({ "position": position.to_string() });
    transaction.commit(&audit_record(connector, "recover --dead-letter", details)).await?;
    let mut checkpoint = repair.stored().cloned().ok_or_else(|| Fault::internal("the repair"))?;
    // This makes the next run use the dead-letter tables, even if the connector file keeps no bad rows.
    checkpoint.dead_letter_writes.get_or_insert(0);
    Ok(checkpoint)
}
