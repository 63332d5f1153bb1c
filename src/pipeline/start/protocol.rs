//! The loop of the start protocol. Each round reads the slot and the catalog afresh, and then waits for the slot,
//! creates it or takes it.

use std::time::Duration;

use outfall_core::fault::Fault;

use super::first_start;
use super::standby::{self, WaitEnd};
use super::take_slot::{Started, TablesFrom, take_slot};
use crate::cleanup::task::Goal;
use crate::config::Connector;
use crate::kafka::Failure;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checkpoint_store::{CheckpointStore, peek_checkpoint};
use crate::pipeline::context::RunContext;
use crate::postgres::catalog::slot;
use crate::postgres::{Server, Session};
use crate::{cleanup, registry};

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
pub async fn start(context: &RunContext, batch_bytes: usize) -> Result<StartOutcome, Failure> {
    let connector = &context.connector;
    let settings = &connector.postgres;
    register_schemas(connector).await?;
    let mut rounds = 0;
    let mut tables_from = TablesFrom::Unknown;
    loop {
        rounds += 1;
        if rounds > ROUNDS_WITHOUT_DELAY {
            tokio::time::sleep(ROUND_DELAY).await;
        }
        let session = Session::connect(&settings.conninfo).await?;
        let slot = slot::read(&session, settings).await?;
        context.status.with(|status| status.slot = slot.clone());
        let catalog = Catalog::for_stream(&session, connector).await?;
        let goal = catch_up_goal(context, &session).await?;
        // Kafka must be reachable before the slot is taken. Otherwise an outage of Kafka could delay a shutdown
        // of Postgres, which waits for the slot's holder.
        let store = CheckpointStore::connect(connector, &session, batch_bytes).await?;
        let kafka_settings = Some(store.producer.effective_settings().into());
        context.status.with(|status| status.kafka_settings = kafka_settings);

        if standby::is_slot_taken(context, &session, slot.as_ref()).await? {
            drop(store);
            if let Some(slot) = slot.as_ref().filter(|slot| slot.holder.is_some()) {
                catalog.check_standby_worker(&session, connector, slot).await?;
            }
            let wait_end = standby::wait(context, session, goal.map(|goal| goal.lsn)).await?;
            if wait_end == WaitEnd::GoalReached && !may_have_unfinished_snapshot(connector).await? {
                return Ok(StartOutcome::CaughtUp);
            }
            continue;
        }
        let Some(slot) = slot else {
            first_start::create_slot(context, &session, catalog, store).await?;
            continue;
        };
        if tables_from == TablesFrom::Unknown && catalog.table_publication.is_some() {
            let unfenced =
                peek_checkpoint(connector, &session, Some(slot.slot.confirmed_lsn), ReadMode::Latest).await?;
            tables_from = TablesFrom::Known(
                unfenced.and_then(|checkpoint| catalog.reached_table_publication_start(&checkpoint)),
            );
        }
        if let Some(started) =
            take_slot(context, &session, catalog, store, &slot, &mut tables_from, goal).await?
        {
            return Ok(StartOutcome::Started(Box::new(started)));
        }
    }
}

/// Checks the connector's contracts, and gets their schema ids from the registry. The ids are kept in the
/// connector, so later runs of this process do not need the registry.
async fn register_schemas(connector: &Connector) -> Result<(), Fault> {
    let contracts = connector.contracts.clone();
    // The fields that readers need are checked even if the schema is already registered, as after a rollback.
    for contract in contracts.0.iter() {
        if let Some(problem) = registry::Review::without_registry(contract).problems.into_iter().next() {
            return Err(problem);
        }
    }
    let Some(settings) = connector.registry.clone() else { return Ok(()) };
    if contracts.0.iter().all(|contract| contract.id.get().is_some()) {
        return Ok(());
    }
    let span = tracing::Span::current();
    let register = move || span.in_scope(|| registry::assign_schema_ids(&settings, &contracts.0));
    tokio::task::spawn_blocking(register)
        .await
        .map_err(|_| Fault::internal("the registration of the schemas"))?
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

/// Whether a table snapshot may be unfinished. The slot's position does not show this, so it reads the checkpoint.
async fn may_have_unfinished_snapshot(connector: &Connector) -> Result<bool, Fault> {
    if !connector.has_tables() {
        return Ok(false);
    }
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let checkpoint = peek_checkpoint(connector, &session, None, ReadMode::Settled).await?;
    Ok(checkpoint.is_none_or(|checkpoint| !checkpoint.snapshots.is_empty()))
}
