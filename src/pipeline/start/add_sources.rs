//! Adds sources to a connector that already has a slot and a checkpoint.
//!
//! As in a first start, each row of a new source must be either backfilled or streamed. A temporary slot gives that
//! boundary: the rows in its snapshot are backfilled, and the commits from its position on are streamed. The
//! temporary slot is needed only for its snapshot. The events still come through the connector's own slot.

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::{Checkpoint, LatePublication, TrackedTable};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::new_tables::{self, ExistingRows};
use crate::backfill::copy;
use crate::backfill::work_table::SnapshotSession;
use crate::config::{Connector, Source};
use crate::dead_letters;
use crate::kafka::Failure;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checkpoint_store::CheckpointStore;
use crate::pipeline::context::RunContext;
use crate::pipeline::describe;
use crate::postgres::catalog::publication;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Replication, Session, schema};

/// The plan for one source that the checkpoint lacks.
struct NewSource {
    /// The source's index in the connector.
    index: usize,
    /// Whether the stream already included the table before this start changed the publications.
    was_streamed: bool,
    existing_rows: ExistingRows,
    /// Whether the table's rows are backfilled.
    old_rows: OldRows,
}

/// The boundary between the backfill and the stream: `view` sees exactly the commits below `lsn`.
struct Boundary {
    view: SnapshotSession,
    lsn: Lsn,
}

/// Adds the sources with the indexes `added` to the publications, prepares their backfill, and saves a checkpoint
/// that has them. The caller must hold the slot.
pub async fn add_sources(
    context: &RunContext,
    session: &Session,
    mut catalog: Catalog,
    mut store: CheckpointStore,
    mut checkpoint: Checkpoint,
    added: &[usize],
) -> Result<(), Failure> {
    let connector = &*context.connector;
    let settings = &connector.postgres;
    catalog.check_columns(None)?;
    let descriptions = describe::describe_sources(session, connector, &catalog, Some(&checkpoint)).await?;
    let new_sources = plan(connector, session, &catalog, &checkpoint, added).await?;
    let choices: Vec<_> = new_sources.iter().map(|new| (new.index, new.old_rows)).collect();
    copy::prepare(connector, session, &catalog, &choices, false).await?;
    catalog.server.require_free_slots(1)?;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        dead_letters::store::close_generation(session, &settings.slot, Some(&checkpoint), Some(Lsn::ZERO))
            .await?;
    }

    catalog.ensure_publications(session, settings).await?;
    // The new versions are saved at once. After a crash, Outfall's own change would otherwise look like someone
    // else's.
    if checkpoint.publication_versions != catalog.publication_versions() {
        checkpoint.publication_versions = catalog.publication_versions();
        checkpoint.revision += 1;
        store.save(checkpoint.clone()).await?;
    }

    let boundary = open_boundary(connector, session).await?;
    describe::record(descriptions, &mut checkpoint);
    let earlier_backfill_rows = checkpoint.backfill.remaining();
    if catalog.table_publication_start(&checkpoint).is_none() {
        checkpoint.table_publication =
            catalog.table_publication_oid().map(|oid| LatePublication { oid, from: boundary.lsn });
    }
    let tracked_sources = catalog.tracked_sources();
    for new in &new_sources {
        let mut tracked = tracked_sources[new.index].clone();
        // The previous run stopped just before the first row of a table that matches a pattern, even if that was
        // inside a transaction. So the rest of that transaction counts for such a table.
        let is_from_pattern = connector.source(new.index).target().selector.is_some();
        tracked.from = if is_from_pattern { checkpoint.lsn } else { checkpoint.first_uncovered_commit() };
        if let Some(signing) = &mut tracked.signing {
            signing.from = Lsn::ZERO;
        }
        if let Some(table) = catalog.table(new.index)
            && new.existing_rows != ExistingRows::InStream
        {
            handle_old_rows(connector, session, &boundary, new, table, &mut tracked, &mut checkpoint).await?;
        }
        tracing::info!("{} is now a source of this connector", tracked.name);
        checkpoint.tables.push(tracked);
    }
    boundary.view.commit().await?;

    // Backfilled rows sort before the transaction at the checkpoint. If a part of that transaction is already
    // published, only a new generation keeps the positions rising.
    if checkpoint.cursor.is_some() && checkpoint.backfill.remaining() > earlier_backfill_rows {
        checkpoint.generation = checkpoint.generation.saturating_add(1);
    }
    checkpoint.revision += 1;
    store.save(checkpoint).await?;
    Ok(())
}

/// Decides what happens to the rows of each new source. It must run before the publications are changed.
async fn plan(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    checkpoint: &Checkpoint,
    added: &[usize],
) -> Result<Vec<NewSource>, Fault> {
    let streams_table_publication = catalog.reached_table_publication_start(checkpoint).is_some();
    let tracked_sources = catalog.tracked_sources();
    let mut new_sources = Vec::new();
    for &index in added {
        let source = connector.source(index);
        let tracked = &tracked_sources[index];
        let was_streamed = tracked.membership != publication::NOT_LISTED
            && (streams_table_publication || !catalog.table_publication_sources().contains(&index));
        let existing_rows = match catalog.table(index) {
            Some(table) => {
                new_tables::locate_rows(session, source, table, tracked, was_streamed, checkpoint).await?
            }
            None => ExistingRows::Old,
        };
        let old_rows = match (existing_rows, source.old_rows()) {
            (ExistingRows::InTable, _) => OldRows::Publish,
            (ExistingRows::InStream | ExistingRows::PublishedAsPartition | ExistingRows::MaybeLost, _) => {
                OldRows::Leave
            }
            (ExistingRows::Old, OldRows::Undecided) if source.target().selector.is_some() && was_streamed => {
                OldRows::Leave
            }
            (ExistingRows::Old, configured) => configured.resolve(false),
        };
        new_sources.push(NewSource { index, was_streamed, existing_rows, old_rows });
    }
    Ok(new_sources)
}

/// Creates a temporary slot, imports its snapshot, and releases the slot again.
async fn open_boundary(connector: &Connector, session: &Session) -> Result<Boundary, Fault> {
    let settings = &connector.postgres;
    let (mut replication, _) = Replication::connect(session).await?;
    let Some(snapshot) = replication.create_temporary_slot(settings, session).await? else {
        let cause = format!("the temporary slot {} is still in use", quoted(settings.temporary_slot()));
        let fix = "Postgres drops it when the connection that created it ends.";
        return Err(Fault::new(Code::PostgresUnavailable, cause, fix));
    };
    let view = SnapshotSession::open(session.connect_again().await?, Some(&snapshot)).await?;
    Ok(Boundary { view, lsn: snapshot.lsn })
}

/// Adds the table's rows to the backfill in `checkpoint`, or records in `tracked` that they stay unpublished.
async fn handle_old_rows(
    connector: &Connector,
    session: &Session,
    boundary: &Boundary,
    new: &NewSource,
    table: &Table,
    tracked: &mut TrackedTable,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let source = connector.source(new.index);
    tracked.has_lost_rows = match new.existing_rows {
        ExistingRows::InTable if source.outbox().is_some() => {
            new_tables::has_lost_rows(session, table).await?
        }
        other => other == ExistingRows::MaybeLost,
    };
    if new.existing_rows == ExistingRows::PublishedAsPartition {
        tracing::warn!(
            "{} has been a partition, so its rows count as published. If they were not, `outfall replay` publishes them.",
            table.name
        );
    }
    tracked.unpublished_below = copy::skip_old_rows(session, &boundary.view, new.old_rows, table).await?;
    warn_if_too_late_for_backfill(source, new, table);
    if new.old_rows == OldRows::Publish {
        copy::start_backfill(connector, &boundary.view, (new.index, table), None, checkpoint).await?;
        // A copy holds every commit below the boundary, so the stream must skip those. A snapshot in chunks needs
        // no boundary, and the stream may already have published some of the table's changes.
        let keeps_streaming = new.was_streamed && copy::is_read_in_chunks(connector, new.index, table);
        if !keeps_streaming {
            tracked.from = boundary.lsn;
        }
    }
    Ok(())
}

/// Warns if the source asks for a backfill only at the connector's first start, which it has missed.
fn warn_if_too_late_for_backfill(source: Source<'_>, new: &NewSource, table: &Table) {
    if source.old_rows() == OldRows::PublishAtFirstStart
        && new.old_rows == OldRows::Leave
        && !new.was_streamed
        && new.existing_rows == ExistingRows::Old
    {
        let command = if source.outbox().is_some() { "replay" } else { "recover --from-table" };
        tracing::warn!(
            "any rows that {} holds already are not published. `outfall {command}` can publish them.",
            table.name
        );
    }
}
