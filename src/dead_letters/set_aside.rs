//! `outfall recover --dead-letter`: has the next run keep one event as a dead letter.

use std::sync::Arc;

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
use crate::ops::pending::SlotBacklog;
use crate::ops::recover::Method;
use crate::ops::repair_session::RepairSession;
use crate::pipeline::Catalog;
use crate::postgres::{Server, Session, schema};

/// Fails unless an event that can be kept waits at `position`.
pub async fn check(
    connector: &Arc<Connector>,
    (session, survey): (&Session, &Catalog),
    facts: &StartFacts,
    position: Position,
) -> Result<(), Fault> {
    let way = Method::DeadLetter(position);
    if connector.outbox_sections().next().is_none() {
        return Err(way.refusal(
            "the changes of a [[table]] are never dead letters",
            "Mend what the connector's message names.",
        ));
    }
    delivery::resume(facts)?;
    let is_ahead = |stored: &&Checkpoint| {
        position.generation == stored.generation && position > stored.last_covered_position()
    };
    let Some(stored) = facts.checkpoint.as_ref().filter(is_ahead) else {
        return Err(way.refusal(
            "no event at that position is waiting to be published",
            "Take the position from the message of the connector's latest stop.",
        ));
    };
    let can_be_kept = match position.is_backfill() {
        true => is_in_backfill(connector, session, facts, stored, position).await?,
        false => is_in_stream(connector, (session, survey), stored, position).await?,
    };
    if can_be_kept {
        return Ok(());
    }
    let cause = format!(
        "no event that can be kept waits at that position (a dead letter is no change of a [[table]], has at most {}, \
         and has the columns that the file names)",
        format_bytes(Connector::MAX_DEAD_LETTER_ROW_BYTES as u64)
    );
    let fix = format!(
        "Mend what the connector's message names. Or correct or delete an outbox's row, and run `outfall recover {} --from-table`.",
        Fault::FILE
    );
    Err(way.refusal(&cause, &fix))
}

async fn is_in_backfill(
    connector: &Connector,
    session: &Session,
    facts: &StartFacts,
    stored: &Checkpoint,
    position: Position,
) -> Result<bool, Fault> {
    let Some(part) = stored.backfill.parts.iter().find(|part| position.index <= part.last_number) else {
        return Ok(false);
    };
    let source = TrackedTable::find(&facts.tables, part.table_oid, &part.table);
    let bytes = work_table::row_bytes(session, &connector.postgres.slot, part, position.index).await?;
    Ok(source.is_some_and(|source| connector.source(source).outbox().is_some())
        && bytes.is_some_and(|bytes| bytes <= Connector::MAX_DEAD_LETTER_ROW_BYTES))
}

async fn is_in_stream(
    connector: &Arc<Connector>,
    (session, survey): (&Session, &Catalog),
    stored: &Checkpoint,
    position: Position,
) -> Result<bool, Fault> {
    let (wanted, mut is_found) = (position.to_string(), false);
    let end = Lsn(position.commit_lsn.0.saturating_add(1)).min(Server::mark_wal_position(session).await?);
    let look = async |row: &DeadLetter, _: &OutboxEncoder| {
        is_found |= row.position == wanted;
        Ok(())
    };
    SlotBacklog::rows(connector, (session, survey), stored, end, look).await?;
    Ok(is_found)
}

/// Returns the checkpoint to save.
pub async fn act(repair: &RepairSession, position: Position) -> Result<Checkpoint, Fault> {
    let RepairSession { connector, session, survey, facts, .. } = repair;
    check(connector, (session, survey), facts, position).await?;
    schema::DEAD_LETTERS.ensure(session).await?;
    schema::DEAD_LETTERS.inspect_for(session, true).await?;
    let change = store::admin::AdminTransaction::begin(session, &connector.postgres.slot).await?;
    change.refuse(position, "an operator set it aside").await?;
    let details = serde_json::json!({ "position": position.to_string() });
    change.commit(&audit_record(connector, "recover --dead-letter", details)).await?;
    let mut checkpoint = repair.stored().cloned().ok_or_else(|| Fault::internal("the repair"))?;
    checkpoint.letter_writes.get_or_insert(0);
    Ok(checkpoint)
}
