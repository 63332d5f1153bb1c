//! Publishes the rows of the sources with `backfill = "every-start"` again, once each time that a worker starts the connector.
//!
//! The stream skips nothing because of this. So a table's changes since the last run follow or precede its rows, and lead
//! to the same state either way.

use std::sync::atomic::Ordering;

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Lsn;

use super::old_rows::{self, NewTable};
use crate::backfill::copy;
use crate::backfill::work_table::SnapshotSession;
use crate::dead_letters;
use crate::kafka::Failure;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::context::RunContext;
use crate::postgres::{Session, schema};

/// Adds the rows to `checkpoint`, unless this worker has done so before, or earlier ones are still to be published.
pub async fn plan(
    context: &RunContext,
    session: &Session,
    catalog: &Catalog,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let connector = &*context.connector;
    let sources = connector
        .sources()
        .enumerate()
        .filter(|(_, source)| source.old_rows() == OldRows::PublishAtEveryStart);
    let choices = Vec::from_iter(sources.map(|(index, _)| (index, OldRows::Publish)));
    if choices.is_empty() || context.has_started.load(Ordering::Relaxed) || checkpoint.old_rows_left() > 0 {
        return Ok(());
    }
    old_rows::prepare(connector, session, catalog, &choices, false).await?;
    let tables = NewTable::among(catalog, &choices);
    let outboxes = choices.iter().filter(|(source, _)| connector.source(*source).outbox().is_some());
    let mut copied =
        Vec::from_iter(outboxes.filter_map(|(source, _)| Some((*source, catalog.table(*source)?))));
    let copied_tables = tables.iter().filter(|new| new.is_copied(connector)).map(|new| new.table);
    let locked = Vec::from_iter(copied.iter().map(|(_, table)| *table).chain(copied_tables));
    let (view, _) = SnapshotSession::open_without_slot(session.connect_again().await?, &locked).await?;
    let tables = old_rows::plan_snapshots(connector, &view, &tables, checkpoint).await?;
    copied.extend(tables.iter().map(|new| (new.source, new.table)));
    for table in copied {
        copy::start_backfill(connector, &view, table, None, checkpoint).await?;
    }
    view.commit().await?;
    // Backfilled rows sort before the transaction at the checkpoint, of which a part is already published.
    if checkpoint.cursor.is_some() && checkpoint.backfill.remaining() > 0 {
        if schema::DEAD_LETTERS.are_usable(session).await? {
            dead_letters::store::close_generation(
                session,
                &connector.postgres.slot,
                Some(checkpoint),
                Some(Lsn::ZERO),
            )
            .await?;
        }
        checkpoint.generation = checkpoint.generation.saturating_add(1);
    }
    checkpoint.revision += 1;
    Ok(())
}
