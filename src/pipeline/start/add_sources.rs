//! Adds sources to a connector that already has a slot and a checkpoint.
//!
//! As in a first start, each row of a new outbox must be either backfilled or streamed. A temporary slot gives that
//! boundary: the rows in its snapshot are backfilled, and the commits from its position on are streamed. The
//! temporary slot is needed only for its snapshot. The events still come through the connector's own slot.
//!
//! Creating a slot waits for every open transaction of the server, so ordinary tables do without one. A chunked snapshot
//! needs no boundary. For a table that is copied, the stream skips the transactions that the copy has seen.

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::{Checkpoint, CopiedCommits, LatePublication, TrackedTable};
use outfall_core::description::{Descriptions, Staleness};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::joins::{Attempt, Place};
use super::new_tables::{self, ExistingRows, NewSource};
use super::old_rows::{self, NewTable};
use crate::backfill::copy;
use crate::backfill::work_table::SnapshotSession;
use crate::config::{Connector, Source, WaitingTable};
use crate::dead_letters;
use crate::kafka::Failure;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checkpoint_store::CheckpointStore;
use crate::pipeline::context::RunContext;
use crate::pipeline::describe;
use crate::postgres::catalog::publication;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Replication, Server, Session, schema};

/// The boundary between the backfill and the stream.
struct Boundary {
    view: SnapshotSession,
    commits: SeenCommits,
    /// The LSN from which the stream can use a publication that this start has found or created.
    publication_from: Lsn,
}

/// The commits that a boundary's view sees.
enum SeenCommits {
    /// Exactly those below this LSN.
    Below(Lsn),
    Listed(CopiedCommits),
}

/// Adds the sources with the indexes `added` to the publications, prepares their backfill, and saves a checkpoint
/// that has them. The caller must hold the slot.
///
/// If some ordinary tables are not ready to join, this returns them and adds no source.
pub async fn add_sources(
    context: &RunContext,
    session: &Session,
    mut catalog: Catalog,
    mut store: CheckpointStore,
    mut checkpoint: Checkpoint,
    added: &[usize],
) -> Result<Vec<WaitingTable>, Failure> {
    let connector = &*context.connector;
    let settings = &connector.postgres;
    let needs_slot = needs_temporary_slot(connector, &catalog, &checkpoint, added);
    if needs_slot {
        catalog.check_columns(None)?;
    }
    let mut descriptions =
        describe::describe_sources(session, connector, &catalog, Some(&checkpoint)).await?;
    let new_sources = new_tables::plan(connector, session, &catalog, &checkpoint, added).await?;
    let choices = Vec::from_iter(new_sources.iter().map(|new| (new.index, new.old_rows)));

    if needs_slot {
        old_rows::prepare(connector, session, &catalog, &choices, false).await?;
        catalog.server.require_free_slots(1)?;
        catalog.ensure_publications(session, settings).await?;
    } else {
        let tables = NewTable::among(&catalog, &choices).iter().map(|new| new.table).collect();
        publication::prepare_for_partitioned(session, settings, &catalog.ordinary_spec(settings, tables))
            .await?;
        catalog.read_publications_again(session, settings).await?;
    }
    // The new versions are saved at once. After a crash, Outfall's own change would otherwise look like someone
    // else's.
    if checkpoint.publication_versions != catalog.publication_versions() {
        checkpoint.publication_versions = catalog.publication_versions();
        checkpoint.revision += 1;
        store.save(checkpoint.clone()).await?;
    }
    let boundary = if needs_slot {
        open_slot_boundary(connector, session).await?
    } else {
        let attempt = Attempt {
            context,
            connector,
            session,
            catalog: &catalog,
            checkpoint: &checkpoint,
            place: Place::Start,
        };
        match open_table_boundary(&attempt, &new_sources, &choices).await? {
            Ok(boundary) => boundary,
            Err(waiting) => return Ok(waiting),
        }
    };
    catalog.read_publications_again(session, settings).await?;
    // A publication that this start has created gets its first version here.
    for (oid, version) in catalog.publication_versions() {
        checkpoint.publication_versions.entry(oid).or_insert(version);
    }
    if schema::DEAD_LETTERS.are_usable(session).await? {
        dead_letters::store::close_generation(session, &settings.slot, Some(&checkpoint), Some(Lsn::ZERO))
            .await?;
    }

    mark_incomplete_tables(&catalog, &new_sources, &mut descriptions);
    describe::record(descriptions, &mut checkpoint);
    if catalog.table_publication_start(&checkpoint).is_none() {
        checkpoint.table_publication = catalog
            .table_publication_oid()
            .map(|oid| LatePublication { oid, from: boundary.publication_from });
    }
    track_sources(connector, session, &catalog, &boundary, &new_sources, &mut checkpoint).await?;
    boundary.view.commit().await?;
    checkpoint.revision += 1;
    store.save(checkpoint).await?;
    Ok(Vec::new())
}

/// Whether the sources with the indexes `added` can join only through a temporary slot. That is so unless all of them are
/// ordinary tables, and a run can do without them.
pub fn needs_temporary_slot(
    connector: &Connector,
    catalog: &Catalog,
    checkpoint: &Checkpoint,
    added: &[usize],
) -> bool {
    let has_table_without_publication = catalog.table_publication_start(checkpoint).is_none()
        && catalog.table_publication_sources().len() > added.len();
    has_table_without_publication || added.iter().any(|index| connector.source(*index).table().is_none())
}

/// Creates a temporary slot, imports its snapshot, and releases the slot again.
async fn open_slot_boundary(connector: &Connector, session: &Session) -> Result<Boundary, Fault> {
    let settings = &connector.postgres;
    let (mut replication, _) = Replication::connect(session).await?;
    let Some(snapshot) = replication.create_temporary_slot(settings, session).await? else {
        let cause = format!("the temporary slot {} is still in use", quoted(settings.temporary_slot()));
        let fix = "Postgres drops it when the connection that created it ends.";
        return Err(Fault::new(Code::PostgresUnavailable, cause, fix));
    };
    let view = SnapshotSession::open(session.connect_again().await?, Some(&snapshot)).await?;
    Ok(Boundary { view, commits: SeenCommits::Below(snapshot.lsn), publication_from: snapshot.lsn })
}

/// Gets ordinary tables ready and opens a view of them, or returns those that must wait.
async fn open_table_boundary(
    attempt: &Attempt<'_>,
    new_sources: &[NewSource],
    choices: &[(usize, OldRows)],
) -> Result<Result<Boundary, Vec<WaitingTable>>, Fault> {
    let Attempt { connector, session, catalog, .. } = *attempt;
    let tables = NewTable::among(catalog, choices);
    let mut waiting = attempt.run(new_sources).await?;
    let publication_from = Server::mark_wal_position(session).await?;
    if waiting.is_empty() && attempt.needs_late_publication() {
        waiting = attempt.wait_for_visibility(&tables).await?;
    }
    if !waiting.is_empty() {
        return Ok(Err(waiting));
    }
    old_rows::prepare(connector, session, catalog, choices, false).await?;
    let copied = Vec::from_iter(tables.iter().filter(|new| new.is_copied(connector)).map(|new| new.table));
    let (view, commits) = SnapshotSession::open_without_slot(session.connect_again().await?, &copied).await?;
    Ok(Ok(Boundary { view, commits: SeenCommits::Listed(commits), publication_from }))
}

/// Marks the tables as stale whose topics lack rows that can be neither streamed nor copied.
fn mark_incomplete_tables(catalog: &Catalog, new_sources: &[NewSource], descriptions: &mut Descriptions) {
    for new in new_sources.iter().filter(|new| new.existing_rows == ExistingRows::MaybeLost) {
        let Some(table) = catalog.table(new.index) else { continue };
        let staleness = Staleness::of_rows(catalog.read_at_lsn, "it had rows before the publication had it");
        descriptions.edit(table.oid, |description| description.mark_stale(staleness));
    }
}

/// Adds the new sources to `checkpoint`, together with their backfills and snapshots.
async fn track_sources(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    boundary: &Boundary,
    new_sources: &[NewSource],
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let earlier_backfill_rows = checkpoint.backfill.remaining();
    let choices = Vec::from_iter(new_sources.iter().map(|new| (new.index, new.old_rows)));
    let tables = NewTable::among(catalog, &choices);
    let copied = old_rows::plan_snapshots(connector, &boundary.view, &tables, checkpoint).await?;
    let tracked_sources = catalog.tracked_sources();
    for new in new_sources {
        let source = connector.source(new.index);
        let mut tracked = tracked_sources[new.index].clone();
        // The previous run stopped just before the first row of an outbox that matches a pattern, even if that was
        // inside a transaction. So the rest of that transaction counts, as it does for a table that the run published.
        let was_met = source.target().selector.is_some() || new.is_described;
        tracked.from = if was_met { checkpoint.lsn } else { checkpoint.first_uncovered_commit() };
        if let Some(signing) = &mut tracked.signing {
            signing.from = Lsn::ZERO;
        }
        let mut is_copied = copied.iter().any(|table| table.source == new.index);
        if let Some(table) = catalog.table(new.index) {
            if source.outbox().is_some() && new.existing_rows != ExistingRows::InStream {
                record_outbox_rows(session, boundary, new, table, &mut tracked).await?;
                is_copied = new.old_rows == OldRows::Publish;
            }
            warn_if_too_late_for_backfill(source, new, table);
            if is_copied {
                copy::start_backfill(connector, &boundary.view, (new.index, table), None, checkpoint).await?;
                match &boundary.commits {
                    // The copy has no deletes for rows that the topic already has, so the stream must skip nothing.
                    // Such a table has a key, and its changes lead to the same rows again.
                    _ if new.is_described => {}
                    SeenCommits::Below(lsn) => tracked.from = *lsn,
                    SeenCommits::Listed(commits) => tracked.copied = Some(commits.clone()),
                }
            }
        }
        if let Some(excluded) = checkpoint.exclusions.tables.get(&tracked.oid) {
            tracked.from = tracked.from.max(excluded.ended_at.unwrap_or(catalog.read_at_lsn));
        }
        tracing::info!("{} is now a source of this connector", tracked.name);
        checkpoint.tables.push(tracked);
    }
    // Backfilled rows sort before the transaction at the checkpoint. If a part of that transaction is already
    // published, only a new generation keeps the positions rising.
    if checkpoint.cursor.is_some() && checkpoint.backfill.remaining() > earlier_backfill_rows {
        checkpoint.generation = checkpoint.generation.saturating_add(1);
    }
    Ok(())
}

/// Records in `tracked` which of a new outbox's rows are lost, or stay unpublished.
async fn record_outbox_rows(
    session: &Session,
    boundary: &Boundary,
    new: &NewSource,
    table: &Table,
    tracked: &mut TrackedTable,
) -> Result<(), Fault> {
    tracked.has_lost_rows = match new.existing_rows {
        ExistingRows::InTable => new_tables::has_lost_rows(session, table).await?,
        other => other == ExistingRows::MaybeLost,
    };
    if new.existing_rows == ExistingRows::PublishedAsPartition {
        tracing::warn!(
            "{} has been a partition, so its rows count as published. If they were not, \
             `outfall replay FILE --table {0} --where true` publishes them.",
            table.name
        );
    }
    tracked.unpublished_below = copy::skip_old_rows(session, &boundary.view, new.old_rows, table).await?;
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
