//! Stops Debezium, and gives its slot a checkpoint at the last event that it published.
//!
//! Every refusal that can be foreseen comes before Debezium is stopped. After that, nothing counts until the
//! checkpoint is saved, so an interrupted cutover can be run again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::Stage;
use outfall_core::delivery::StartPlan;
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;
use serde_json::json;

use super::draft::slot_would_be_dropped;
use super::migration::Migration;
use super::schemas;
use crate::config::{CheckpointLocation, Connector};
use crate::debezium::config;
use crate::debezium::handover::Reach;
use crate::debezium::offsets::Offset;
use crate::kafka::{Failure, checkpoint_topic};
use crate::ops::Proposal;
use crate::ops::inspection::{Forecast, Inspection, Purpose};
use crate::ops::repair_session::RepairSession;
use crate::pipeline::{Catalog, crash_point};
use crate::postgres::Session;
use crate::postgres::catalog::slot;

/// How long Debezium may take to release the slot after it was told to stop.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub lsn: Lsn,
    /// How many events Debezium had published in its last transaction or beyond its offset.
    pub found: u64,
    /// How many events before the last of those it had left out. The cutover published them.
    pub published: u64,
    /// How many rows before the checkpoint Outfall cannot turn into events.
    pub bad_rows: u64,
}

/// Returns the connector to cut over with. It has Debezium's sources and record format, so that its events match
/// Debezium's. If there is a connector file, it stores its checkpoint where that file will look for it.
pub async fn connector(migration: &Migration, file: Option<Connector>) -> Result<Arc<Connector>, Fault> {
    let live = migration.resolved().await?;
    let Some(file) = file else { return Ok(live) };
    migration.require_same_slot(&file)?;
    Ok(Arc::new(Connector {
        name: file.name,
        file: file.file,
        kafka: file.kafka,
        checkpoints: file.checkpoints,
        ..(*live).clone()
    }))
}

/// The proposal has no steps if the cutover has already been made.
pub async fn propose(migration: &Migration, connector: &Connector) -> Result<Proposal, Fault> {
    if config::drops_slot(&migration.draft.config) {
        return Err(slot_would_be_dropped());
    }
    let settings = &connector.postgres;
    let inspection = Inspection::open(connector).await?;
    let session = &inspection.session;
    let catalog = inspection.validated_catalog().await?;
    let Some(slot) = inspection.slot().await?.filter(|state| state.slot.invalidated.is_none()) else {
        let cause =
            format!("the connector's slot {} does not exist, or is invalidated", quoted(&settings.slot));
        return Err(Fault::new(Code::Connect, cause, "Get Debezium to stream first."));
    };
    let Forecast { facts, plan } = inspection.forecast(&catalog, Purpose::Edit).await?;
    let can_run =
        matches!(plan, Ok(StartPlan::Stream(_) | StartPlan::Backfill(_) | StartPlan::Extend { .. }));
    if can_run && migration.connect.is_stopped().await? {
        return Ok(Proposal::nothing_to_do("Outfall has the slot already."));
    }
    catalog.server.require_free_slots(1)?;
    catalog.plan_publications(session, settings).await?;
    if facts.checkpoint.is_none() && connector.checkpoints == CheckpointLocation::Kafka {
        checkpoint_topic::validate_creation(&connector.kafka).await?;
    }
    let offset = migration.connect.offset(&migration.draft.config).await?;
    if slot.holder.is_none() && !migration.connect.is_stopped().await? {
        require_snapshot_done(connector, session, &catalog, offset.as_ref()).await?;
    }
    let review = schemas::review(&migration.connect, connector).await?;
    if let Some(obstacle) = review.obstacles.into_iter().next() {
        return Err(obstacle);
    }
    let name = quoted(&migration.connect.name);
    let steps = vec![
        format!("Stop the Debezium connector {name}. It stays in Kafka Connect, for a rollback."),
        "Find the last event that it published, and publish any earlier events that it left out.".into(),
        format!("Save a checkpoint there for the slot {}.", quoted(&settings.slot)),
    ];
    Ok(Proposal { steps, warnings: [warnings(connector, &catalog), review.differences].concat() })
}

fn warnings(connector: &Connector, catalog: &Catalog) -> Vec<String> {
    let mut warnings = vec![
        "Nothing is published from then until `outfall run` starts. \
         Do not resume the connector by hand: use `outfall migrate rollback`.",
    ];
    if !connector
        .outboxes
        .iter()
        .zip(&catalog.outbox_tables)
        .all(|(outbox, table)| table.is_keyed_by(&outbox.id))
    {
        warnings.push(
            "The event id is not the primary key. \
             Events with the same id, key and payload cannot be told apart at the cutover.",
        );
    }
    if connector.has_tables() {
        warnings.push(
            "Ordinary tables continue from the offset that Debezium stores as it stops. \
             If it has failed or does not stop cleanly, their latest changes are published again.",
        );
    }
    warnings.into_iter().map(str::to_owned).chain(connector.table_warnings()).collect()
}

/// Fails if Debezium may not have finished its snapshot. Without any offset, that is so if a table that it would
/// take a snapshot of has rows.
async fn require_snapshot_done(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    offset: Option<&Offset>,
) -> Result<(), Fault> {
    let mut is_unfinished = offset.is_some_and(Offset::is_inside_snapshot);
    for (source, table) in connector.sources().zip(catalog.all_tables()) {
        is_unfinished |=
            offset.is_none() && source.old_rows() != OldRows::Leave && table.count_rows(session).await? > 0;
    }
    if is_unfinished {
        return Err(Fault::new(
            Code::Connect,
            "Debezium has not stored that its snapshot is finished",
            "Let it run until it streams and has stored an offset, which takes up to a minute.",
        ));
    }
    Ok(())
}

pub async fn act(migration: &Migration, connector: &Arc<Connector>) -> Result<Outcome, Fault> {
    migration.connect.set_stopped(true).await?;
    crash_point("after-debezium-stop");
    take_over(migration, connector).await.map_err(|failure| {
        let mut fault = connector.fault_for(failure);
        fault.fix += &format!(
            " Debezium is stopped. Run this again, or give up with PUT {}.",
            migration.connect.resource_path("resume")
        );
        fault
    })
}

async fn take_over(migration: &Migration, connector: &Arc<Connector>) -> Result<Outcome, Failure> {
    wait_for_release(connector).await?;
    let mut repair = RepairSession::open(connector, Purpose::Edit).await?;
    let offset = migration.connect.offset(&migration.draft.config).await?;
    require_snapshot_done(connector, &repair.session, &repair.catalog, offset.as_ref()).await?;
    // After an interrupted rollback, Outfall's own checkpoint is further than Debezium's offset.
    let own_lsn = repair
        .stored()
        .filter(|stored| matches!(stored.stage, Stage::Final | Stage::HandedBack))
        .map(|stored| stored.lsn);
    let debezium_lsn = offset.as_ref().map(Offset::floor);
    let start = repair.start_at(debezium_lsn.max(own_lsn).unwrap_or_default()).await?;
    let settled = repair.align_with_topics(start, offset.as_ref(), Reach::LastFound).await?;
    let outcome = Outcome {
        lsn: settled.checkpoint.lsn,
        found: settled.found,
        published: settled.sent,
        bad_rows: settled.bad_rows,
    };
    repair
        .save(settled.checkpoint, "migrate cutover", json!({ "offset": offset, "outcome": outcome }))
        .await?;
    Ok(outcome)
}

/// Waits until Debezium has released the slot. Ending its connection would only make it connect again.
async fn wait_for_release(connector: &Connector) -> Result<(), Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    while let Some(pid) = slot::read(&session, &connector.postgres).await?.and_then(|state| state.holder) {
        if Instant::now() >= deadline {
            return Err(Fault::new(
                Code::Connect,
                format!("the Postgres process with PID {pid} still reads the slot"),
                "Stop the program behind it.",
            ));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
