//! The loop of the start protocol. Each round reads the slot, the sources and the catalog afresh, and then waits for the slot,
//! creates it or takes it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::Fault;

use super::old_rows::{self, NewTable};
use super::standby::{self, WaitEnd};
use super::take_slot::{Assumptions, Started, take_slot};
use super::{first_start, new_tables};
use crate::cleanup;
use crate::cleanup::task::Goal;
use crate::config::{Connector, TableMemory};
use crate::kafka::Failure;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::catalog::resolve::resolve_in;
use crate::pipeline::checkpoint_store::{CheckpointStore, peek_checkpoint};
use crate::pipeline::context::RunContext;
use crate::pipeline::contracts;
use crate::postgres::catalog::slot::{self, SlotState};
use crate::postgres::{Server, Session};

/// An ordinary start needs at most this many rounds. After that, something keeps changing, and each further
/// round waits for [`ROUND_DELAY`] first.
const ROUNDS_WITHOUT_DELAY: u32 = 5;
const ROUND_DELAY: Duration = Duration::from_millis(100);

pub enum StartOutcome {
    /// This worker holds the slot, and can publish.
    Started(Box<Started>),
    /// Another worker has published everything that `--until-caught-up` asks for.
    CaughtUp,
}

/// Starts a run. While another worker holds the slot, this waits without a time limit.
/// It leaves the resolved connector in `context`.
pub async fn start(context: &mut RunContext, batch_bytes: usize) -> Result<StartOutcome, Failure> {
    contracts::start(&context.connector, &context.status).await?;
    let mut rounds = 0;
    let mut has_stood_by = false;
    let mut assumed = Assumptions::default();
    loop {
        rounds += 1;
        if rounds > ROUNDS_WITHOUT_DELAY {
            tokio::time::sleep(ROUND_DELAY).await;
        }
        // A standby that takes over skips the queue, because its connector is paused until it has started.
        let is_taking_over = std::mem::take(&mut has_stood_by);
        let turn = if is_taking_over { None } else { Some(super::turns::take(&context.connector).await) };
        let session = Session::connect(&context.connector.postgres.conninfo).await?;
        let slot = slot::read(&session, &context.connector.postgres).await?;
        context.status.with(|status| status.slot = slot.clone());
        resolve_sources(context, &session, slot.as_ref(), &mut assumed).await?;
        let context = &*context;
        let connector = &context.connector;
        let catalog = Catalog::for_stream(&session, connector).await?;
        let goal = catch_up_goal(context, &session).await?;
        // Kafka must be reachable before the slot is taken. Otherwise an outage of Kafka could delay a shutdown
        // of Postgres, which waits for the slot's holder.
        let store = CheckpointStore::connect(connector, &session, batch_bytes).await?;
        let kafka_settings = Some(store.producer.effective_settings().into());
        context.status.with(|status| status.kafka_settings = kafka_settings);

        if standby::is_slot_taken(context, &session, slot.as_ref()).await? {
            drop((store, turn));
            if let Some(slot) = slot.as_ref().filter(|slot| slot.holder.is_some()) {
                catalog.check_standby_worker(&session, connector, slot).await?;
            }
            let wait_end = standby::wait(context, session, goal.map(|goal| goal.lsn)).await?;
            if wait_end == WaitEnd::GoalReached && !has_unfinished_tables(connector, &catalog).await? {
                return Ok(StartOutcome::CaughtUp);
            }
            assumed = Assumptions::default();
            has_stood_by = true;
            continue;
        }
        let Some(slot) = slot else {
            first_start::create_slot(context, &session, catalog, store).await?;
            assumed = Assumptions::default();
            continue;
        };
        // Only a connector without ordinary tables gets here without the checkpoint.
        if assumed.checkpoint.is_none() && catalog.table_publication.is_some() {
            let slot_lsn = Some(slot.slot.confirmed_lsn);
            assumed.checkpoint =
                Some(peek_checkpoint(connector, Some(&session), slot_lsn, ReadMode::Latest).await?);
        }
        if let Some(started) = take_slot(context, &session, catalog, store, &slot, &mut assumed, goal).await?
        {
            return Ok(StartOutcome::Started(Box::new(started)));
        }
    }
}

/// Finds the connector's present sources, and logs the warnings about its tables that are new.
async fn resolve_sources(
    context: &mut RunContext,
    session: &Session,
    slot: Option<&SlotState>,
    assumed: &mut Assumptions,
) -> Result<(), Fault> {
    let connector = &context.connector;
    if assumed.checkpoint.is_none() && connector.has_tables() {
        let slot_lsn = slot.map(|state| state.slot.confirmed_lsn);
        assumed.checkpoint =
            Some(peek_checkpoint(connector, Some(session), slot_lsn, ReadMode::Latest).await?);
    }
    let resolved =
        resolve_in(connector, session, TableMemory::of(assumed.checkpoint()), &assumed.waiting).await?;
    let warnings = BTreeSet::from_iter(resolved.table_warnings());
    for warning in warnings.difference(&context.table_warnings) {
        tracing::warn!("{warning}");
    }
    context.table_warnings = warnings;
    let selection = &resolved.selection;
    let waiting = selection.waiting.iter().map(|(table, _)| table);
    let with_cause = |table: &crate::config::WaitingTable| {
        Some((selection.tables.get(&table.oid)?.to_string(), resolved.explain(table.cause.clone())))
    };
    let waiting = waiting.filter_map(with_cause).collect();
    context.status.with(|status| status.waiting_tables = waiting);
    context.connector = Arc::new(resolved);
    Ok(())
}

/// With `--until-caught-up`, returns the point that the run must reach.
async fn catch_up_goal(context: &RunContext, session: &Session) -> Result<Option<Goal>, Fault> {
    if !context.until_caught_up {
        return Ok(None);
    }
    let horizon = cleanup::sql::horizon(session).await?;
    let lsn = Server::mark_wal_position(session).await?;
    Ok(Some(Goal { horizon, lsn }))
}

/// Whether a table has still to join, or its snapshot is unfinished. The slot's position shows neither, so this reads the
/// checkpoint. It fails if a table cannot join until a person has acted.
async fn has_unfinished_tables(connector: &Connector, catalog: &Catalog) -> Result<bool, Fault> {
    if !connector.has_tables() {
        return Ok(false);
    }
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let Some(checkpoint) = peek_checkpoint(connector, Some(&session), None, ReadMode::Settled).await? else {
        return Ok(true);
    };
    let tracked = BTreeSet::from_iter(checkpoint.tables.iter().map(|table| table.oid));
    let untracked = catalog.ordinary_sources().filter(|(_, table)| !tracked.contains(&table.oid));
    let added = Vec::from_iter(untracked.map(|(source, _)| source));
    if added.is_empty() {
        return Ok(checkpoint.has_rows_to_read(checkpoint.lsn));
    }
    catalog.plan_publications(&session, &connector.postgres).await?;
    let new_sources = new_tables::plan(connector, &session, catalog, &checkpoint, &added).await?;
    let choices = Vec::from_iter(new_sources.iter().map(|new| (new.index, new.old_rows)));
    old_rows::check(&session, &NewTable::among(catalog, &choices)).await?;
    Ok(true)
}
