//! Decides whether the old rows of a newly added table are published, and starts their copy or their snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;

use outfall_core::capture::{ChangeEncoder, OldRows, TableConfig};
use outfall_core::checkpoint::{Checkpoint, repair_rows};
use outfall_core::description::{StaleRows, TableDescription};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, with_commas};

use super::batches::{Batches, selection};
use super::conditions;
use super::snapshot::key_order;
use super::table_copy::{TableCopy, reveals_row_key};
use super::work_table::{Selection, SnapshotSession};
use crate::cleanup;
use crate::config::{Connector, Source};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::kafka::{Delivery, Failure};
use crate::pipeline::{
    self, Catalog, CheckpointStore, RunContext, State, Traffic, crash_point, present_encoder,
};
use crate::postgres::catalog::table::{MAX_COUNTED_ROWS, Table};
use crate::postgres::{Session, schema};

/// Returns whether the table's old rows are published as a chunked snapshot. If not, they are copied to the work table,
/// and published before the stream.
///
/// The checkpoint stores the key that a snapshot has reached, and the value of an excluded or masked column must never
/// appear in a checkpoint. So every column of the key must be one that is published as it is.
pub fn is_read_in_chunks(connector: &Connector, source: usize, table: &Table) -> bool {
    let encoder = present_encoder(connector, source, &table.definition, None, &Default::default());
    table.has_comparable_key && encoder.is_ok_and(|encoder| reveals_row_key(&encoder, table))
}

/// Checks the old rows of `sources` before a slot is created for them, and creates the work tables that are needed.
///
/// Returns true if the old rows must go straight from the snapshot to Kafka, because the role may not use
/// `outfall.backfill`. That is allowed only at a first start, under at-least-once delivery, and without dead letters.
pub async fn prepare(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    sources: &[(usize, OldRows)],
    is_first_start: bool,
) -> Result<bool, Fault> {
    let mut needs_work_table = false;
    for &(source, old_rows) in sources {
        if let Some(table) = catalog.table(source) {
            check_old_rows(session, old_rows, table).await?;
            check_backfill_where(session, connector.source(source), table).await?;
            needs_work_table |= old_rows == OldRows::Publish && !is_read_in_chunks(connector, source, table);
        }
    }
    if connector.keeps_bad_rows() {
        schema::DEAD_LETTERS.ensure(session).await?;
    }
    if !needs_work_table {
        return Ok(false);
    }
    let may_publish_directly =
        is_first_start && !connector.keeps_bad_rows() && connector.kafka.delivery == Delivery::AtLeastOnce;
    match schema::BACKFILL.ensure(session).await {
        Ok(()) => Ok(false),
        Err(fault) if fault.code == Code::PostgresDenied && may_publish_directly => Ok(true),
        Err(fault) => Err(fault),
    }
}

pub async fn check_backfill_where(session: &Session, source: Source<'_>, table: &Table) -> Result<(), Fault> {
    match source.backfill_where() {
        Some(condition) => conditions::check(session, &table.name, Some(condition), "`backfill_where`").await,
        None => Ok(()),
    }
}

/// Fails if the table has old rows and the connector file does not say whether to publish them. Also fails if they are
/// to be published and the role cannot read them.
pub async fn check_old_rows(session: &Session, old_rows: OldRows, table: &Table) -> Result<(), Fault> {
    let rows = match old_rows {
        OldRows::Leave => return Ok(()),
        OldRows::Undecided => match table.count_rows(session).await? {
            0 => return Ok(()),
            count @ ..=MAX_COUNTED_ROWS => counted(count, "row"),
            _ => format!("more than {} rows", with_commas(MAX_COUNTED_ROWS)),
        },
        _ => return table.require_reading(session),
    };
    Err(undecided_fault(table, &rows))
}

/// The fault for a table whose section does not set `backfill`. `rows` says how many rows the table has.
pub fn undecided_fault(table: &Table, rows: &str) -> Fault {
    Fault::new(
        Code::OldRows,
        format!(
            "{} already holds {rows}, and the connector file does not say what to do with old rows",
            table.name
        ),
        "In its section, set `backfill = true` to publish them first, or `backfill = false` to leave them unpublished.",
    )
}

/// Repeats [`check_old_rows`] in the slot's snapshot, because rows may have been inserted since the first check.
///
/// If the old rows are to stay unpublished, returns a transaction id that is above the ids of all of them. Clean-up
/// uses that id to keep those rows.
pub async fn skip_old_rows(
    session: &Session,
    snapshot: &SnapshotSession,
    old_rows: OldRows,
    table: &Table,
) -> Result<Option<u64>, Fault> {
    check_old_rows(&snapshot.session, old_rows, table).await?;
    if old_rows != OldRows::Leave {
        return Ok(None);
    }
    Ok(Some(cleanup::sql::next_transaction(session).await?))
}

/// Adds the table's old rows to `checkpoint`, as a chunked snapshot or as a copy in the work table, so that a run will
/// publish them. With `direct`, rows that would be copied are published right away instead.
pub async fn start_backfill(
    connector: &Connector,
    snapshot: &SnapshotSession,
    (source, table): (usize, &Table),
    direct: Option<(&RunContext, &mut CheckpointStore)>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let outbox = match connector.source(source) {
        Source::Table(section) => {
            return start_table_backfill(connector, snapshot, (source, section, table), direct, checkpoint)
                .await;
        }
        Source::Outbox(outbox) | Source::Messages(outbox) => outbox,
    };
    let (selection, warning) =
        selection(outbox, table, conditions::or_true(outbox.backfill_where.as_deref()));
    let last_number_before = checkpoint.backfill.last_number();
    match direct {
        Some((context, store)) => {
            publish_directly(context, snapshot, store, (source, None), &selection, checkpoint).await?
        }
        None => {
            tracing::info!("copying the old rows of {}", table.name);
            snapshot.copy(&connector.postgres.slot, &selection, &mut checkpoint.backfill).await?
        }
    }
    let has_rows = checkpoint.backfill.last_number() > last_number_before;
    if has_rows && let Some(warning) = warning {
        tracing::warn!("{warning}");
    }
    Ok(())
}

async fn start_table_backfill(
    connector: &Connector,
    snapshot: &SnapshotSession,
    (source, section, table): (usize, &TableConfig, &Table),
    direct: Option<(&RunContext, &mut CheckpointStore)>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let copy = TableCopy::new(connector, (source, table), checkpoint)?;
    // Unlike `is_read_in_chunks`, this encoder knows of a protected column that has been renamed.
    if table.has_comparable_key && reveals_row_key(&copy.encoder, table) {
        return Ok(start_chunked_backfills(connector, snapshot, &[(source, table)], checkpoint).await?);
    }
    record_all_rows(snapshot, table, checkpoint);
    let Some((context, store)) = direct else {
        tracing::info!("copying the old rows of {}", table.name);
        return Ok(copy.store(connector, section, snapshot, checkpoint).await?);
    };
    let selection = copy.selection(connector, section, snapshot).await?;
    let encoder = TableCopy::new(connector, (source, table), checkpoint)?.encoder;
    connector.give_schema_ids(&encoder)?;
    publish_directly(context, snapshot, store, (source, Some(encoder)), &selection, checkpoint).await
}

/// Does [`start_chunked_snapshots`] for the old rows of these sources, to which `backfill_where` applies.
pub async fn start_chunked_backfills(
    connector: &Connector,
    snapshot: &SnapshotSession,
    sources: &[(usize, &Table)],
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    start_chunked_snapshots(snapshot, &Vec::from_iter(sources.iter().map(|(_, table)| *table)), checkpoint)
        .await?;
    for (_, table) in
        sources.iter().filter(|(source, _)| connector.source(*source).backfill_where().is_some())
    {
        for planned in checkpoint.snapshots.iter_mut().filter(|planned| planned.oid == table.oid) {
            planned.has_backfill_where = true;
        }
    }
    Ok(())
}

/// Adds a chunked snapshot of each whole table to `checkpoint`. It replaces any unfinished snapshot of that table.
pub async fn start_chunked_snapshots(
    snapshot: &SnapshotSession,
    tables: &[&Table],
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    if tables.is_empty() {
        return Ok(());
    }
    for table in tables {
        table.require_reading(&snapshot.session)?;
    }
    let definitions = Vec::from_iter(tables.iter().map(|table| &*table.definition));
    let planned = key_order::plan_all(&snapshot.session, &definitions, snapshot.lsn).await?;
    let mut planned = BTreeMap::from_iter(planned.into_iter().map(|planned| (planned.oid, planned)));
    for table in tables {
        checkpoint.snapshots.retain(|unfinished| unfinished.oid != table.oid);
        let Some(planned) = planned.remove(&table.oid) else {
            record_all_rows(snapshot, table, checkpoint);
            continue;
        };
        let is_protected = |description: &Arc<TableDescription>| {
            table.definition.snapshot_key().iter().any(|number| description.protected.contains_key(number))
        };
        let has_protected_key = checkpoint.descriptions.get(&table.oid).is_some_and(is_protected);
        checkpoint.snapshots.push(if has_protected_key { planned.without_keys() } else { planned });
    }
    Ok(())
}

/// Records that `checkpoint` publishes every row that `snapshot` sees in the table, so that none of them is stale.
fn record_all_rows(snapshot: &SnapshotSession, table: &Table, checkpoint: &mut Checkpoint) {
    if let Some(description) = checkpoint.descriptions.get_mut(&table.oid).filter(|it| it.stale.is_some()) {
        repair_rows(Arc::make_mut(description), &StaleRows::All, snapshot.lsn);
    }
}

/// Sends the selected rows straight from the snapshot to Kafka. No checkpoint is saved until the last row has been
/// sent, so after a crash the connector starts over with a new snapshot.
async fn publish_directly(
    context: &RunContext,
    snapshot: &SnapshotSession,
    store: &mut CheckpointStore,
    (source, table_encoder): (usize, Option<ChangeEncoder>),
    selection: &Selection<'_>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Failure> {
    let connector = &*context.connector;
    let done = checkpoint.backfill.done;
    let table = selection.table;
    let part = snapshot.part(table, u64::MAX);
    tracing::info!(
        "publishing the old rows of {} straight from the snapshot, since this role may not use outfall.backfill",
        table.name
    );
    let rows = snapshot.rows(selection, done, connector.max_row_bytes(checkpoint)).await?;
    let mut traffic = Traffic::default();
    let mut batches = Batches::new(connector, Some(source), None, &part, checkpoint, done, rows)?;
    if let Some(encoder) = table_encoder {
        batches.use_encoder(encoder);
    }
    while let Some(batch) = batches.next(&mut DeadLetterFilter::default()).await? {
        for event in batch.events() {
            if let Some(pin) = pipeline::send(&mut store.producer, event, checkpoint, &mut traffic).await? {
                checkpoint.pin_topic(pin);
            }
        }
        checkpoint.backfill.done = batches.done;
        context.status.with(|status| {
            status.enter(State::Backfilling);
            status.update_backfill_progress(checkpoint);
            status.events_published += batch.events().count() as u64;
        });
        crash_point("after-batch");
    }
    Ok(())
}
