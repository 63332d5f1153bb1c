//! A connector's first start, and the first start with another source.
//!
//! Both need a clean cut between the rows that are already there and those that the stream will
//! bring. A temporary slot gives one: its snapshot holds exactly the commits below its position. It
//! vanishes with its connection, so a start that fails or dies leaves no slot behind. It gets its
//! lasting name only once a checkpoint for it is saved, so a slot of ours never lacks one.

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::{Checkpoint, LatePublication, SlotIdentity};
use outfall_core::delivery::{self, StartPlan};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::history;
use super::new_tables::{self, Arrival};
use super::renamed_file::check_not_renamed;
use crate::backfill::copy;
use crate::backfill::work_table::{self, SnapshotSession};
use crate::dead_letters;
use crate::kafka::Failure;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checkpoint_store::CheckpointStore;
use crate::pipeline::context::RunContext;
use crate::pipeline::crash::step;
use crate::postgres::catalog::{publication, slot};
use crate::postgres::{Replication, Session, schema};

/// Returns without a slot if another instance is making it.
pub async fn create_slot(
    context: &RunContext,
    session: &Session,
    mut survey: Catalog,
    mut store: CheckpointStore,
) -> Result<(), Failure> {
    let (connector, settings) = (&*context.connector, &context.connector.postgres);
    let (mut link, identity) = Replication::connect(session).await?;
    let verdict = survey.check_before_fencing(session, connector, &identity, None).await;
    if slot::read(session, settings).await?.is_some() {
        return Ok(());
    }
    verdict?;
    survey.check_columns(None)?;
    check_not_renamed(connector, session, &survey).await?;
    let all = Vec::from_iter(connector.sources().map(|feed| feed.old_rows().resolve(true)).enumerate());
    let is_direct = copy::prepare(connector, session, &survey, &all, true).await?;
    survey.server.require_free_slots(2)?;
    let publication = survey.ensure_publications(session, settings).await?;
    step("after-publication");
    link.expire_when_idle().await?;
    let Some(snapshot) = link.create_temporary_slot(settings, session).await? else { return Ok(()) };
    step("after-temporary-slot");
    if slot::read(session, settings).await?.is_some() || slot::is_under_repair(session, settings).await? {
        return Ok(());
    }
    let view = SnapshotSession::open(session.connect_again().await?, Some(&snapshot)).await?;
    link.with_heartbeats(store.create(session)).await?;
    let stored =
        link.with_heartbeats(store.take_over(session, None)).await?.map(|stored| stored.as_ref().clone());
    let StartPlan::Fresh { revision } =
        delivery::resume(&survey.facts(session, connector, &identity, None, stored).await?)?
    else {
        return Ok(());
    };
    let source = survey.server.slot_identity(settings, &identity);
    let mut checkpoint =
        Checkpoint { revision, ..survey.first_checkpoint(snapshot.lsn, source, publication) };
    history::follow_dead_letters(connector, session, &mut checkpoint).await?;
    let settle_old_rows = async {
        for ((source, choice), table) in all.into_iter().zip(survey.all_tables()) {
            checkpoint.tables[source].unpublished_below = copy::leave(session, &view, choice, table).await?;
            if choice == OldRows::Publish {
                let direct = is_direct.then_some((context, &mut store));
                copy::take(connector, &view, (source, table), direct, &mut checkpoint).await?;
            }
        }
        Ok::<_, Failure>(view.commit().await?)
    };
    link.with_heartbeats(settle_old_rows).await?;
    step("after-backfill-copy");
    link.with_heartbeats(store.save(checkpoint)).await?;
    step("after-provisional-checkpoint");
    link.persist_slot(settings).await?;
    step("after-slot-copy");
    tracing::info!("made the replication slot {} at {}", quoted(&settings.slot), snapshot.lsn);
    Ok(())
}

/// Gives a slot that another program has made its first checkpoint, where the slot stands.
pub async fn adopt_slot(
    context: &RunContext,
    session: &Session,
    mut survey: Catalog,
    mut store: CheckpointStore,
    source: SlotIdentity,
    lsn: Lsn,
) -> Result<(), Failure> {
    let slot = &context.connector.postgres.slot;
    if work_table::count(session, slot, 0).await? > 0 {
        return Err(Fault::gap(
            Code::NoCheckpoint,
            "the connector's checkpoint is gone, and its backfill had not ended",
        )
        .into());
    }
    let mut checkpoint = survey.adopted(session, &context.connector, source, lsn).await?;
    history::continue_from(&context.connector, session, None, Some(lsn), &mut checkpoint).await?;
    store.create(session).await?;
    store.save(checkpoint).await?;
    tracing::warn!(
        "took the replication slot {} over at {lsn}. What its last reader published after that goes out again, and a snapshot that it had not finished stays so. `outfall migrate cutover` avoids both.",
        quoted(slot)
    );
    Ok(())
}

/// Settles the old rows of the sources that are new in the file, and saves a checkpoint that has them.
pub async fn add_sources(
    context: &RunContext,
    session: &Session,
    mut survey: Catalog,
    mut store: CheckpointStore,
    mut checkpoint: Checkpoint,
    added: &[usize],
) -> Result<(), Failure> {
    let (connector, settings) = (&*context.connector, &context.connector.postgres);
    let is_open = survey.tables_from(&checkpoint).is_some_and(|from| from <= checkpoint.lsn);
    let was_published = Vec::from_iter(survey.tracked().iter().enumerate().map(|(source, table)| {
        table.membership != publication::NOT_LISTED && (is_open || !survey.apart().contains(&source))
    }));
    survey.check_columns(None)?;
    let tracked = survey.tracked();
    let mut arrivals = Vec::new();
    for &source in added {
        let (feed, is_published) = (connector.source(source), was_published[source]);
        arrivals.push(match survey.table(source) {
            Some(table) => {
                new_tables::decide(session, feed, (table, &tracked[source]), is_published, &checkpoint)
                    .await?
            }
            None => Arrival::WithOldRows,
        });
    }
    let choose = |(&source, arrival): (&usize, &Arrival)| {
        let feed = connector.source(source);
        let choice = match (arrival, feed.old_rows()) {
            (Arrival::Copied, _) => OldRows::Publish,
            (Arrival::Streamed | Arrival::Detached | Arrival::Gap, _) => OldRows::Leave,
            (_, OldRows::Undecided) if feed.target().selector.is_some() && was_published[source] => {
                OldRows::Leave
            }
            (_, choice) => choice.resolve(false),
        };
        (source, choice)
    };
    let added = Vec::from_iter(added.iter().zip(&arrivals).map(choose));
    copy::prepare(connector, session, &survey, &added, false).await?;
    survey.server.require_free_slots(1)?;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        dead_letters::store::close_generation(session, &settings.slot, Some(&checkpoint), Some(Lsn::ZERO))
            .await?;
    }
    survey.ensure_publications(session, settings).await?;
    // Saved at once, so that a crash does not leave Outfall's own change looking like a stranger's.
    if checkpoint.publication_versions != survey.publication_versions() {
        checkpoint.publication_versions = survey.publication_versions();
        checkpoint.revision += 1;
        store.save(checkpoint.clone()).await?;
    }
    let (mut link, _) = Replication::connect(session).await?;
    let Some(snapshot) = link.create_temporary_slot(settings, session).await? else {
        let cause = format!("the temporary slot {} is still in use", quoted(settings.temporary_slot()));
        return Err(Fault::new(
            Code::PostgresUnavailable,
            cause,
            "It goes when the connection that made it ends.",
        )
        .into());
    };
    let (view, waiting) = (
        SnapshotSession::open(session.connect_again().await?, Some(&snapshot)).await?,
        checkpoint.backfill.remaining(),
    );
    drop(link);
    if survey.tables_from(&checkpoint).is_none() {
        checkpoint.table_publication =
            survey.table_publication_oid().map(|oid| LatePublication { oid, from: snapshot.lsn });
    }
    let tracked = survey.tracked();
    for ((source, choice), arrival) in added.into_iter().zip(arrivals) {
        let (mut tracked, feed) = (tracked[source].clone(), connector.source(source));
        // A run stops before the first row of a table that a pattern brings, if need be inside a transaction.
        tracked.from = if feed.target().selector.is_some() {
            checkpoint.lsn
        } else {
            checkpoint.first_uncovered_commit()
        };
        tracked.signing.iter_mut().for_each(|signing| signing.from = Lsn::ZERO);
        if let Some(table) = survey.table(source).filter(|_| arrival != Arrival::Streamed) {
            tracked.has_lost_rows = match arrival {
                Arrival::Copied if feed.outbox().is_some() => {
                    new_tables::has_lost_rows(session, table).await?
                }
                other => other == Arrival::Gap,
            };
            if arrival == Arrival::Detached {
                tracing::warn!(
                    "{} has been a partition, so its rows count as published. If they were not, `outfall replay` publishes them.",
                    table.name
                );
            }
            tracked.unpublished_below = copy::leave(session, &view, choice, table).await?;
            if (feed.old_rows(), choice) == (OldRows::PublishAtFirstStart, OldRows::Leave)
                && !was_published[source]
                && arrival == Arrival::WithOldRows
            {
                let command = if feed.outbox().is_some() { "replay" } else { "recover --from-table" };
                tracing::warn!(
                    "any rows that {} holds already are not published. `outfall {command}` can publish them.",
                    table.name
                );
            }
            if choice == OldRows::Publish {
                copy::take(connector, &view, (source, table), None, &mut checkpoint).await?;
                // A copy holds every earlier commit. Chunks need no such cut, and the stream may have brought some.
                if !(was_published[source] && copy::is_read_in_chunks(connector, source, table)) {
                    tracked.from = snapshot.lsn;
                }
            }
        }
        tracing::info!("{} is now a source of this connector", tracked.name);
        checkpoint.tables.push(tracked);
    }
    view.commit().await?;
    // Backfilled rows sort before the transaction at the checkpoint, of which some is already out.
    if checkpoint.cursor.is_some() && checkpoint.backfill.remaining() > waiting {
        checkpoint.generation = checkpoint.generation.saturating_add(1);
    }
    checkpoint.revision += 1;
    store.save(checkpoint).await.map(drop)
}
