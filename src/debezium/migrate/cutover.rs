//! Stops Debezium, and gives its slot a checkpoint at the last event that it published.
//!
//! Every refusal that can be foreseen comes before the stop. After it, the one step that counts is the
//! saving of the checkpoint, so a cutover that is cut off is simply run again.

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

use super::Migration;
use crate::config::{CheckpointLocation, Connector};
use crate::debezium::config;
use crate::debezium::handover::Reach;
use crate::debezium::offsets::Offset;
use crate::kafka::{Failure, checkpoint_topic};
use crate::ops::Proposal;
use crate::ops::repair_session::{Purpose, RepairSession};
use crate::pipeline::{Catalog, step};
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, Session};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub lsn: Lsn,
    /// Events that Debezium had published in its last transaction or beyond its offset.
    pub found: u64,
    /// Events before the last of those that it had not, and that went out now.
    pub published: u64,
    pub bad_rows: u64,
}

pub fn slot_would_be_dropped() -> Fault {
    Fault::new(
        Code::Connect,
        "the connector has slot.drop.on.stop=true, so stopping it would drop its slot and all that it has not published",
        "Changing that option stops it once too. So hold the application's writes, let it catch up, set it to false, and write again.",
    )
}

/// Debezium's tables and records, with the checkpoint where `file` keeps it.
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

/// It has no steps if the cutover has been made.
pub async fn propose(migration: &Migration, connector: &Connector) -> Result<Proposal, Fault> {
    if config::drops_slot(&migration.config) {
        return Err(slot_would_be_dropped());
    }
    let (settings, name) = (&connector.postgres, quoted(&migration.connect.name));
    let session = Session::connect(&settings.conninfo).await?;
    let (survey, (_, identity)) =
        (Catalog::validated(&session, connector).await?, Replication::connect(&session).await?);
    let slot = slot::read(&session, settings)
        .await?
        .filter(|state| state.slot.invalidated.is_none())
        .ok_or_else(|| {
            Fault::new(
                Code::Connect,
                format!("the connector's slot {} does not exist, or is invalidated", quoted(&settings.slot)),
                "Get Debezium to stream first.",
            )
        })?;
    let (facts, verdict) = survey.forecast(&session, connector, &identity, Some(&slot)).await?;
    match verdict {
        Err(fault) if fault.code == Code::OtherDatabase => return Err(fault),
        Ok(StartPlan::Stream(_) | StartPlan::Backfill(_) | StartPlan::Extend { .. })
            if migration.connect.is_stopped().await? =>
        {
            return Ok(Proposal {
                steps: Vec::new(),
                warnings: vec!["Outfall has the slot already.".into()],
            });
        }
        _ => {}
    }
    survey.server.require_free_slots(1)?;
    survey.plan_publications(&session, settings).await?;
    if facts.checkpoint.is_none() && connector.checkpoints == CheckpointLocation::Kafka {
        checkpoint_topic::validate_creation(&connector.kafka).await?;
    }
    let offset = migration.connect.offset(&migration.config).await?;
    if slot.holder.is_none() && !migration.connect.is_stopped().await? {
        require_snapshot_done(connector, &session, &survey, offset.as_ref()).await?;
    }
    let mut warnings = vec!["Nothing is published from then until `outfall run` starts. Do not resume the connector by hand: use `outfall migrate rollback`.".to_owned()];
    if !connector.outboxes.iter().zip(&survey.tables).all(|(outbox, table)| table.is_keyed_by(&outbox.id)) {
        warnings.push("The event id is not the primary key. Events with the same id, key and payload cannot be told apart at the cut.".into());
    }
    if connector.has_tables() {
        warnings.push("Ordinary tables go on from the offset that Debezium stores as it stops. If it has failed or does not stop cleanly, their latest changes are published again.".into());
    }
    let steps = [
        format!("Stop the Debezium connector {name}. It stays in Kafka Connect, for a rollback."),
        "Find the last event that it published, and publish any before that one that it did not.".into(),
        format!("Save a checkpoint there for the slot {}.", quoted(&settings.slot)),
    ];
    Ok(Proposal { steps: steps.into(), warnings })
}

async fn require_snapshot_done(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
    offset: Option<&Offset>,
) -> Result<(), Fault> {
    let mut is_unfinished = offset.is_some_and(Offset::is_inside_snapshot);
    for (feed, table) in connector.sources().zip(survey.all_tables()) {
        is_unfinished |=
            offset.is_none() && feed.old_rows() != OldRows::Leave && table.count_rows(session).await? > 0;
    }
    match is_unfinished {
        true => Err(Fault::new(
            Code::Connect,
            "Debezium has not stored that its snapshot is finished",
            "Let it run until it streams and has stored an offset, which takes up to a minute.",
        )),
        false => Ok(()),
    }
}

pub async fn act(migration: &Migration, connector: &Arc<Connector>) -> Result<Outcome, Fault> {
    migration.connect.set_stopped(true).await?;
    step("after-debezium-stop");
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
    let offset = migration.connect.offset(&migration.config).await?;
    require_snapshot_done(connector, &repair.session, &repair.survey, offset.as_ref()).await?;
    // After a rollback that was cut off, Outfall's own checkpoint is the later one.
    let own = repair
        .stored()
        .filter(|stored| matches!(stored.stage, Stage::Final | Stage::HandedBack))
        .map(|stored| stored.lsn);
    let start = repair.start_at(offset.as_ref().map(Offset::floor).max(own).unwrap_or_default()).await?;
    let settled = repair.settle(start, offset.as_ref(), Reach::LastFound).await?;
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

/// Ending Debezium's connection would only make it connect again.
async fn wait_for_release(connector: &Connector) -> Result<(), Fault> {
    let (session, deadline) =
        (Session::connect(&connector.postgres.conninfo).await?, Instant::now() + RELEASE_TIMEOUT);
    while let Some(pid) = slot::read(&session, &connector.postgres).await?.and_then(|state| state.holder) {
        if Instant::now() >= deadline {
            return Err(Fault::new(
                Code::Connect,
                format!("the Postgres process with PID {pid} still reads the slot"),
                "Stop the program behind it.",
            ));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
