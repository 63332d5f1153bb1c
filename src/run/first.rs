//! A connector's first start, and the first start with another outbox.
//!
//! Both need a clean cut between the rows that are already there and those that the stream will
//! bring. A temporary slot gives one: its snapshot holds exactly the commits below its position. It
//! vanishes with its connection, so a start that fails or dies leaves no slot behind. It gets its
//! lasting name only once a checkpoint for it is saved, so a slot of ours never lacks one.

use super::backfill::{Batches, selection};
use super::traffic::Traffic;
use super::{Connector, Runner, State, Store, Survey, publisher, step};
use crate::capture::{OldRows, Outbox, Sieve};
use crate::delivery::{self, Plan};
use crate::event::text::{counted, grouped, quoted};
use crate::event::{Checkpoint, Code, Fault, Lsn, Source};
use crate::kafka::{Delivery, Failure};
use crate::postgres::backfill::{self, View};
use crate::postgres::table::{MAX_COUNTED_ROWS, Table};
use crate::postgres::{Replication, Session, cleanup, letters, publication, schema, slot};

/// Returns without a slot if another instance is making it.
pub async fn create_slot(
    runner: &Runner,
    session: &Session,
    mut survey: Survey,
    mut store: Store,
) -> Result<(), Failure> {
    let (connector, settings) = (&*runner.connector, &runner.connector.postgres);
    let (mut link, identity) = Replication::connect(session).await?;
    let verdict = survey.check_before_fencing(session, connector, &identity, None).await;
    if slot::read(session, settings).await?.is_some() {
        return Ok(());
    }
    verdict?;
    let all: Vec<_> =
        connector.outboxes.iter().map(|outbox| outbox.old_rows.when(true)).enumerate().collect();
    let is_direct = prepare(connector, session, &survey, &all, true).await?;
    survey.server.require_free_slots(2)?;
    let state = publication::ensure(session, settings, &survey.tables).await?;
    let publication = survey.publication.insert(state).publication.clone();
    step("after-publication");
    link.expire_when_idle().await?;
    let Some(snapshot) = link.create_temporary_slot(settings, session).await? else { return Ok(()) };
    step("after-temporary-slot");
    if slot::read(session, settings).await?.is_some() || slot::is_under_repair(session, settings).await? {
        return Ok(());
    }
    let view = View::open(session.sibling().await?, Some(&snapshot)).await?;
    link.while_alive(store.create(session)).await?;
    let stored =
        link.while_alive(store.take_over(session, None)).await?.map(|stored| stored.as_ref().clone());
    let Plan::Fresh { revision } =
        delivery::resume(&survey.facts(session, connector, &identity, None, stored).await?)?
    else {
        return Ok(());
    };
    let mut checkpoint = Checkpoint {
        revision,
        ..Checkpoint::first(
            snapshot.lsn,
            survey.server.source(settings, &identity),
            publication,
            survey.tracked(),
        )
    };
    let settle_old_rows = async {
        for (index, (outbox, table)) in connector.outboxes.iter().zip(&survey.tables).enumerate() {
            checkpoint.tables[index].unpublished_below =
                leave_old_rows(session, &view, outbox.old_rows.when(true), table).await?;
            match outbox.old_rows.when(true) {
                OldRows::Publish if is_direct => {
                    publish_directly(runner, &view, &mut store, index, table, &mut checkpoint).await?
                }
                OldRows::Publish => copy(connector, &view, index, table, &mut checkpoint).await?,
                _ => {}
            }
        }
        Ok::<_, Failure>(view.commit().await?)
    };
    link.while_alive(settle_old_rows).await?;
    step("after-backfill-copy");
    link.while_alive(store.save(checkpoint)).await?;
    step("after-provisional-checkpoint");
    link.keep_slot(settings).await?;
    step("after-slot-copy");
    tracing::info!("made the replication slot {} at {}", quoted(&settings.slot), snapshot.lsn);
    Ok(())
}

/// Gives a slot that another program has made its first checkpoint, where the slot stands.
pub async fn adopt_slot(
    runner: &Runner,
    session: &Session,
    mut survey: Survey,
    mut store: Store,
    source: Source,
    lsn: Lsn,
) -> Result<(), Failure> {
    let slot = &runner.connector.postgres.slot;
    if backfill::count(session, slot, 0).await? > 0 {
        return Err(Fault::gap(
            Code::NoCheckpoint,
            "the connector's checkpoint is gone, and its backfill had not ended",
        )
        .into());
    }
    let checkpoint = survey.adopted(session, &runner.connector, source, lsn).await?;
    store.create(session).await?;
    store.save(checkpoint).await?;
    tracing::warn!(
        "took the replication slot {} over at {lsn}. What its last reader published after that goes out again, and a snapshot that it had not finished stays so. `outfall migrate cutover` avoids both.",
        quoted(slot)
    );
    Ok(())
}

/// Settles the old rows of the outboxes that are new in the file, and saves a checkpoint that has them.
pub async fn add_outboxes(
    runner: &Runner,
    session: &Session,
    mut survey: Survey,
    mut store: Store,
    mut checkpoint: Checkpoint,
    added: &[usize],
) -> Result<(), Failure> {
    let (connector, settings) = (&*runner.connector, &runner.connector.postgres);
    let was_published =
        Vec::from_iter(survey.tracked().iter().map(|table| table.membership != publication::NOT_LISTED));
    // The rows of a table that is younger than the publication are not old, though the stream lacks them.
    let is_missed = |index: usize| {
        connector.outboxes[index].selector.is_some()
            && !was_published[index]
            && survey.tables[index].oid > checkpoint.publication.oid
    };
    let added = Vec::from_iter(added.iter().map(|&index| match &connector.outboxes[index] {
        _ if is_missed(index) => (index, OldRows::Publish),
        Outbox { selector: Some(_), old_rows: OldRows::Undecided, .. } if was_published[index] => {
            (index, OldRows::Leave)
        }
        outbox => (index, outbox.old_rows.when(false)),
    }));
    prepare(connector, session, &survey, &added, false).await?;
    survey.server.require_free_slots(1)?;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        letters::close_generation(session, &settings.slot, Some(&checkpoint), Some(Lsn::ZERO)).await?;
    }
    survey.publication = Some(publication::ensure(session, settings, &survey.tables).await?);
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
    let (view, waiting) =
        (View::open(session.sibling().await?, Some(&snapshot)).await?, checkpoint.backfill.remaining());
    drop(link);
    for (index, old_rows) in added {
        let mut table = survey.tracked().swap_remove(index);
        let outbox = &connector.outboxes[index];
        // A run stops before the first row of a table that a pattern brings, if need be inside a transaction.
        table.from =
            Lsn(checkpoint.lsn.0 + u64::from(checkpoint.cursor.is_some() && outbox.selector.is_none()));
        table.unpublished_below = leave_old_rows(session, &view, old_rows, &survey.tables[index]).await?;
        if (outbox.old_rows, old_rows) == (OldRows::PublishAtFirstStart, OldRows::Leave)
            && !was_published[index]
        {
            tracing::warn!(
                "any rows that {} holds already are not published. `outfall replay` can publish them.",
                table.name
            );
        }
        if old_rows == OldRows::Publish {
            copy(connector, &view, index, &survey.tables[index], &mut checkpoint).await?;
            table.from = snapshot.lsn;
        }
        tracing::info!("{} is now an outbox of this connector", table.name);
        checkpoint.tables.push(table);
    }
    view.commit().await?;
    // Backfilled rows sort before the transaction at the checkpoint, of which some is already out.
    if checkpoint.cursor.is_some() && checkpoint.backfill.remaining() > waiting {
        checkpoint.generation = checkpoint.generation.saturating_add(1);
    }
    checkpoint.revision += 1;
    store.save(checkpoint).await.map(drop)
}

/// Refuses what can be refused before anything is made. Returns whether old rows must go straight
/// from the snapshot to Kafka, for want of a working table.
async fn prepare(
    connector: &Connector,
    session: &Session,
    survey: &Survey,
    outboxes: &[(usize, OldRows)],
    is_first: bool,
) -> Result<bool, Fault> {
    for &(index, old_rows) in outboxes {
        check_old_rows(session, old_rows, &survey.tables[index]).await?;
    }
    if connector.keeps_bad_rows() {
        schema::DEAD_LETTERS.ensure(session).await?;
    }
    if !outboxes.iter().any(|(_, old_rows)| *old_rows == OldRows::Publish) {
        return Ok(false);
    }
    match schema::BACKFILL.ensure(session).await {
        Err(fault)
            if fault.code == Code::PostgresDenied
                && is_first
                && !connector.keeps_bad_rows()
                && connector.kafka.delivery == Delivery::AtLeastOnce =>
        {
            Ok(true)
        }
        outcome => outcome.map(|()| false),
    }
}

/// Rows that are already there are neither published nor skipped unless the file says which.
pub async fn check_old_rows(session: &Session, old_rows: OldRows, table: &Table) -> Result<(), Fault> {
    let rows = match old_rows {
        OldRows::Publish | OldRows::PublishAtFirstStart => return table.require_reading(session),
        OldRows::Leave => return Ok(()),
        OldRows::Undecided => match table.count_rows(session).await? {
            0 => return Ok(()),
            count @ ..=MAX_COUNTED_ROWS => counted(count, "row"),
            _ => format!("more than {} rows", grouped(MAX_COUNTED_ROWS)),
        },
    };
    Err(Fault::new(
        Code::OldRows,
        format!(
            "{} already holds {rows}, and the connector file does not say what to do with old rows",
            table.name
        ),
        "In its [[outbox]] section, set `backfill = true` to publish them first, or `backfill = false` to leave them unpublished.",
    ))
}

/// Counts the old rows again, since some may have come after the first count. Where they are left
/// unpublished, returns a transaction id that is above all of theirs.
async fn leave_old_rows(
    session: &Session,
    view: &View,
    old_rows: OldRows,
    table: &Table,
) -> Result<Option<u64>, Fault> {
    check_old_rows(&view.session, old_rows, table).await?;
    Ok(if old_rows == OldRows::Leave { Some(cleanup::next_transaction(session).await?) } else { None })
}

async fn copy(
    connector: &Connector,
    view: &View,
    index: usize,
    table: &Table,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let ((selection, warning), before) =
        (selection(&connector.outboxes[index], table, "true".into()), checkpoint.backfill.last_number());
    tracing::info!("copying the old rows of {}", table.name);
    view.copy(&connector.postgres.slot, &selection, &mut checkpoint.backfill).await?;
    if let Some(warning) = warning.filter(|_| checkpoint.backfill.last_number() > before) {
        tracing::warn!("{warning}");
    }
    Ok(())
}

/// No checkpoint is saved until the last row is out, so a crash starts over with a new snapshot.
async fn publish_directly(
    runner: &Runner,
    view: &View,
    store: &mut Store,
    index: usize,
    table: &Table,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let (connector, done) = (&*runner.connector, checkpoint.backfill.done);
    let ((selection, warning), part) =
        (selection(&connector.outboxes[index], table, "true".into()), view.part(table, u64::MAX));
    tracing::info!(
        "publishing the old rows of {} straight from the snapshot, since this role may not use outfall.backfill",
        table.name
    );
    warning.inspect(|warning| tracing::warn!("{warning}"));
    let rows = view.rows(&selection, done, connector.max_row_bytes(checkpoint)).await?;
    let mut traffic = Traffic::default();
    let mut batches = Batches::new(connector, Some(index), &part, checkpoint, done, rows)?;
    while let Some(batch) = batches.next(&mut Sieve::default()).await? {
        for event in batch.events() {
            if let Some((topic, partitions)) =
                publisher::send(&mut store.producer, event, checkpoint, &mut traffic).await?
            {
                checkpoint.partitions.insert(topic, partitions);
            }
        }
        checkpoint.backfill.done = batches.done;
        runner.status.with(|status| {
            status.enter(State::Backfilling);
            status.follow_backfill(checkpoint);
            status.events_published += batch.events().count() as u64;
        });
        step("after-batch");
    }
    Ok(())
}
