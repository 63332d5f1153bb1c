//! The rows that a table holds when a connector first meets it: whether they are published, and which way.

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, with_commas};

use super::batches::{Batches, selection};
use super::snapshot::chunk;
use super::work_table::{Selection, SnapshotSession};
use crate::cleanup;
use crate::config::{Connector, Source};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::kafka::{Delivery, Failure};
use crate::pipeline::{self, Catalog, CheckpointStore, RunContext, State, Traffic, change_encoder, step};
use crate::postgres::catalog::table::{MAX_COUNTED_ROWS, Table};
use crate::postgres::{Session, schema};

/// An ordinary table with only the columns that reach its records.
fn narrowed(connector: &Connector, source: usize, table: &Table) -> Option<Table> {
    let (recorder, mut table) = (
        change_encoder(connector, source, &table.shape(), table.default_record_key(), "").ok()?,
        table.clone(),
    );
    table.columns.retain(|column| recorder.uses_column(&column.name));
    Some(table)
}

/// Otherwise its rows are copied to the working table, and go out before the stream. A checkpoint
/// holds the key that a snapshot has reached, so that key must be one that may leave the process.
pub fn is_read_in_chunks(connector: &Connector, source: usize, table: &Table) -> bool {
    let shows_key =
        |used: Table| table.row_key.iter().all(|name| used.columns.iter().any(|it| it.name == *name));
    table.has_comparable_key && narrowed(connector, source, table).is_some_and(shows_key)
}

/// Refuses what can be refused before anything is made. Returns whether old rows must go straight
/// from the snapshot to Kafka, for want of a working table.
pub async fn prepare(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
    sources: &[(usize, OldRows)],
    is_first: bool,
) -> Result<bool, Fault> {
    let mut copies = false;
    for &(source, old_rows) in sources {
        if let Some(table) = survey.table(source) {
            check_old_rows(session, old_rows, table).await?;
            copies |= old_rows == OldRows::Publish && !is_read_in_chunks(connector, source, table);
        }
    }
    if connector.keeps_bad_rows() {
        schema::DEAD_LETTERS.ensure(session).await?;
    }
    let may_go_straight =
        is_first && !connector.keeps_bad_rows() && connector.kafka.delivery == Delivery::AtLeastOnce;
    match if copies { schema::BACKFILL.ensure(session).await } else { Ok(()) } {
        Err(fault) if fault.code == Code::PostgresDenied && may_go_straight => Ok(true),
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
            _ => format!("more than {} rows", with_commas(MAX_COUNTED_ROWS)),
        },
    };
    Err(Fault::new(
        Code::OldRows,
        format!(
            "{} already holds {rows}, and the connector file does not say what to do with old rows",
            table.name
        ),
        "In its section, set `backfill = true` to publish them first, or `backfill = false` to leave them unpublished.",
    ))
}

/// Counts the old rows again, since some may have come after the first count. Where they are left
/// unpublished, returns a transaction id that is above all of theirs.
pub async fn leave(
    session: &Session,
    view: &SnapshotSession,
    old_rows: OldRows,
    table: &Table,
) -> Result<Option<u64>, Fault> {
    check_old_rows(&view.session, old_rows, table).await?;
    Ok(if old_rows == OldRows::Leave { Some(cleanup::sql::next_transaction(session).await?) } else { None })
}

/// Has `checkpoint` publish the rows that `view` sees, or with `direct`, publishes them now.
pub async fn take(
    connector: &Connector,
    view: &SnapshotSession,
    (source, table): (usize, &Table),
    direct: Option<(&RunContext, &mut CheckpointStore)>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    if is_read_in_chunks(connector, source, table) {
        return Ok(take_again(view, table, checkpoint).await?);
    }
    let narrowed = narrowed(connector, source, table);
    let (selection, warning) = match connector.source(source) {
        Source::Outbox(outbox) => selection(outbox, table, "true".into()),
        _ => (Selection::unordered(narrowed.as_ref().unwrap_or(table), "true".into()), None),
    };
    let before = checkpoint.backfill.last_number();
    match direct {
        Some((context, store)) => {
            publish_directly(context, view, store, source, &selection, checkpoint).await?
        }
        None => {
            tracing::info!("copying the old rows of {}", table.name);
            view.copy(&connector.postgres.slot, &selection, &mut checkpoint.backfill).await?
        }
    }
    if let Some(warning) = warning.filter(|_| checkpoint.backfill.last_number() > before) {
        tracing::warn!("{warning}");
    }
    Ok(())
}

/// Starts the table's snapshot, from its first row.
pub async fn take_again(
    view: &SnapshotSession,
    table: &Table,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    table.require_reading(&view.session)?;
    checkpoint.snapshots.retain(|snapshot| snapshot.oid != table.oid);
    checkpoint.snapshots.extend(chunk::plan(&view.session, table).await?);
    Ok(())
}

/// No checkpoint is saved until the last row is out, so a crash starts over with a new snapshot.
async fn publish_directly(
    context: &RunContext,
    view: &SnapshotSession,
    store: &mut CheckpointStore,
    source: usize,
    selection: &Selection<'_>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let (connector, done, table) = (&*context.connector, checkpoint.backfill.done, selection.table);
    let part = view.part(table, u64::MAX);
    tracing::info!(
        "publishing the old rows of {} straight from the snapshot, since this role may not use outfall.backfill",
        table.name
    );
    let rows = view.rows(selection, done, connector.max_row_bytes(checkpoint)).await?;
    let mut traffic = Traffic::default();
    let mut batches = Batches::new(connector, Some(source), None, &part, checkpoint, done, rows)?;
    while let Some(batch) = batches.next(&mut DeadLetterFilter::default()).await? {
        for event in batch.events() {
            if let Some(pin) = pipeline::send(&mut store.producer, event, checkpoint, &mut traffic).await? {
                checkpoint.pin_topic(pin);
            }
        }
        checkpoint.backfill.done = batches.done;
        context.status.with(|status| {
            status.enter(State::Backfilling);
            status.follow_backfill(checkpoint);
            status.events_published += batch.events().count() as u64;
        });
        step("after-batch");
    }
    Ok(())
}
