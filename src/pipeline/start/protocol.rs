//! The start protocol: take the slot, look, fence, load, compare.
//!
//! The order is what makes it safe. The slot is the only lock between instances, so nothing is
//! written to Kafka without it, and a standby cannot fence the instance that is publishing. The
//! checkpoint is read after fencing, so no predecessor can add to it. Every change of the ground (a new
//! slot, a new source) is followed by a start from the top, so there is one way into streaming.

use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use outfall_core::delivery::{self, StartPlan};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::first_start;
use crate::cleanup::task::Goal;
use crate::config::Connector;
use crate::dead_letters::store::DeadLetterWriter;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::kafka::{Delivery, Failure};
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checkpoint_store::{CheckpointStore, Durable, peek};
use crate::pipeline::context::RunContext;
use crate::pipeline::crash::step;
use crate::pipeline::decoder::Decoder;
use crate::pipeline::signal::Signal;
use crate::pipeline::status::State;
use crate::postgres::catalog::{publication, slot};
use crate::postgres::{Replication, Reporter, Session, SessionFactory, Stream, schema};
use crate::registry;

const STANDBY_POLL: Duration = Duration::from_millis(100);
/// A standby's session is renewed this often, so that it never holds up a smart shutdown for long.
const STANDBY_SESSION: Duration = Duration::from_secs(5);

/// An ordinary start goes round no more often. Beyond it, something keeps changing under us.
const HASTY_ROUNDS: u32 = 5;

pub struct Started {
    pub stream: Stream,
    pub reporter: Reporter,
    pub store: CheckpointStore,
    pub durable: Durable,
    pub decoder: Decoder,
    pub writer: DeadLetterWriter,
    pub goal: Option<Goal>,
    pub dialer: SessionFactory,
}

/// `None`: another instance has published all that `--until-caught-up` asks for.
pub async fn start(context: &RunContext, batch_bytes: usize) -> Result<Option<Started>, Failure> {
    let (connector, settings) = (&context.connector, &context.connector.postgres);
    enrol(connector).await?;
    let (mut rounds, mut tables_from) = (0, None);
    loop {
        rounds += 1;
        if rounds > HASTY_ROUNDS {
            tokio::time::sleep(STANDBY_POLL).await;
        }
        let session = Session::connect(&settings.conninfo).await?;
        let slot = slot::read(&session, settings).await?;
        context.status.with(|status| status.slot = slot.clone());
        let survey = Catalog::for_stream(&session, connector).await?;
        let goal = goal(context, &session).await?;
        // Without Kafka the slot is not taken, so an outage there never delays a shutdown of Postgres.
        let store = CheckpointStore::connect(connector, &session, batch_bytes).await?;
        let kafka_settings = Some(store.producer.effective_settings().into());
        context.status.with(|status| status.kafka_settings = kafka_settings);
        if is_taken(context, &session, slot.as_ref()).await? {
            drop(store);
            if let Some(slot) = slot.as_ref().filter(|slot| slot.holder.is_some()) {
                survey.check_standby(&session, connector, slot).await?;
            }
            match stand_by(context, session, goal.map(|goal| goal.lsn)).await? {
                true if !has_snapshots(connector).await? => return Ok(None),
                _ => continue,
            }
        }
        match slot {
            None => first_start::create_slot(context, &session, survey, store).await?,
            Some(slot) => {
                if tables_from.is_none() && survey.table_publication.is_some() {
                    let guess =
                        peek(connector, &session, Some(slot.slot.confirmed_lsn), ReadMode::Latest).await?;
                    tables_from = Some(guess.and_then(|checkpoint| survey.open_from(&checkpoint)));
                }
                if let Some(started) =
                    take_slot(context, &session, survey, store, &slot, &mut tables_from).await?
                {
                    return Ok(Some(Started { goal, ..started }));
                }
            }
        }
    }
}

/// The slot's position says nothing of them.
async fn has_snapshots(connector: &Connector) -> Result<bool, Fault> {
    if !connector.has_tables() {
        return Ok(false);
    }
    let checkpoint =
        peek(connector, &Session::connect(&connector.postgres.conninfo).await?, None, ReadMode::Settled)
            .await?;
    Ok(checkpoint.is_none_or(|checkpoint| !checkpoint.snapshots.is_empty()))
}

/// The ids outlast the run, so only a process's first start needs the registry.
async fn enrol(connector: &Connector) -> Result<(), Fault> {
    let contracts = connector.contracts.clone();
    // A reader's field must be there even in a schema that is registered already, as after a rollback.
    contracts
        .0
        .iter()
        .flat_map(|contract| registry::Review::without_registry(contract).problems)
        .next()
        .map_or(Ok(()), Err)?;
    let Some(settings) =
        connector.registry.clone().filter(|_| contracts.0.iter().any(|it| it.id.get().is_none()))
    else {
        return Ok(());
    };
    let span = tracing::Span::current();
    let enrol = move || span.in_scope(|| registry::assign_schema_ids(&settings, &contracts.0));
    tokio::task::spawn_blocking(enrol)
        .await
        .map_err(|_| Fault::internal("the registration of the schemas"))?
}

async fn is_taken(
    context: &RunContext,
    session: &Session,
    slot: Option<&slot::SlotState>,
) -> Result<bool, Fault> {
    let settings = &context.connector.postgres;
    let holder = match slot {
        Some(state) => state.holder,
        None => slot::creator_pid(session, settings).await?,
    };
    Ok(holder.is_some() || slot::is_under_repair(session, settings).await?)
}

/// Waits until the slot is free, or has reached `goal`, and returns whether it has.
async fn stand_by(context: &RunContext, mut session: Session, goal: Option<Lsn>) -> Result<bool, Fault> {
    let (settings, mut renew_at) = (&context.connector.postgres, Instant::now() + STANDBY_SESSION);
    // An idle holder confirms only now and then, and with its checkpoints in Postgres hardly ever.
    if goal.is_some() {
        let _ = Signal::Ping.send(&session, &settings.slot).await;
    }
    loop {
        tokio::time::sleep(STANDBY_POLL).await;
        if Instant::now() >= renew_at {
            (session, renew_at) =
                (Session::connect(&settings.conninfo).await?, Instant::now() + STANDBY_SESSION);
        }
        let slot = slot::read(&session, settings).await?;
        if !is_taken(context, &session, slot.as_ref()).await? {
            return Ok(false);
        }
        if goal
            .zip(slot.as_ref())
            .is_some_and(|(goal, state)| state.holder.is_some() && state.slot.confirmed_lsn >= goal)
        {
            return Ok(true);
        }
        context.status.with(|status| {
            if status.state != State::Standby {
                tracing::info!("standing by: another process has the slot {}", quoted(&settings.slot));
            }
            status.enter(State::Standby);
            status.slot = slot;
        });
    }
}

/// `None`: things have changed, and the start must begin again. The stream is asked for before the checkpoint
/// can be trusted, so `tables_from` is a guess at [`Catalog::open_from`], which this corrects.
async fn take_slot(
    context: &RunContext,
    session: &Session,
    mut survey: Catalog,
    mut store: CheckpointStore,
    seen: &slot::SlotState,
    tables_from: &mut Option<Option<Lsn>>,
) -> Result<Option<Started>, Failure> {
    let (connector, settings) = (&*context.connector, &context.connector.postgres);
    let (link, identity) = Replication::connect(session).await?;
    let failover = settings.failover_slot.unwrap_or(true);
    let needs_option = survey.server.has_failover_slots()
        && seen.failover != failover
        && (failover || settings.failover_slot.is_some());
    if seen.slot.invalidated.is_some() || needs_option {
        // The forecast explains an invalidated slot, and keeps us from altering another program's.
        survey.forecast(session, connector, &identity, Some(seen)).await?.1?;
        link.set_failover(&settings.slot, failover).await?;
        return Ok(None);
    }
    let walsender = link.pid;
    let asked_from = tables_from.flatten();
    let Some((stream, reporter)) = link.start(settings, Lsn::ZERO, asked_from).await? else {
        return Ok(None);
    };
    // A walsender that meets a gap dies of it at once. The checkpoint can say more about it.
    let lost = async |stream: Stream| {
        let fault = stream.read_final_fault().await;
        let forecast = (fault.code == Code::PublicationLost)
            .then(|| survey.forecast(session, connector, &identity, Some(seen)));
        OptionFuture::from(forecast).await.and_then(|forecast| forecast.ok()?.1.err()).unwrap_or(fault)
    };
    let Some(slot) = held_slot(context, session, walsender).await? else {
        return Err(lost(stream).await.into());
    };
    step("after-taking-slot");
    if slot::is_under_repair(session, settings).await? {
        return Ok(None);
    }
    survey.check_before_fencing(session, connector, &identity, Some(&slot)).await?;
    let slot_lsn = slot.slot.confirmed_lsn;
    let stored = store.take_over(session, Some(slot_lsn)).await?;
    let mut facts = survey
        .facts(
            session,
            connector,
            &identity,
            Some(&slot),
            stored.as_ref().map(|stored| stored.as_ref().clone()),
        )
        .await?;
    crate::pipeline::catalog::read_topic_ids(&mut facts, &store.producer.topic_ids()).await?;
    // An instance that was frozen may have lost the slot by now, and what it has learnt is stale.
    if held_slot(context, session, walsender).await?.is_none() {
        return Err(lost(stream).await.into());
    }
    if slot::is_under_repair(session, settings).await? {
        return Ok(None);
    }
    let mut checkpoint = match delivery::resume(&facts)? {
        StartPlan::Backfill(checkpoint) | StartPlan::Stream(checkpoint) => checkpoint,
        StartPlan::Extend { checkpoint, added } => {
            return first_start::add_sources(context, session, survey, store, checkpoint, &added)
                .await
                .map(|()| None);
        }
        StartPlan::Adopt => {
            return first_start::adopt_slot(context, session, survey, store, facts.source, slot_lsn)
                .await
                .map(|()| None);
        }
        StartPlan::Fresh { .. } => {
            return Err(Fault::new(
                Code::Internal,
                "a start planned a new slot while it held one",
                "Please report this.",
            )
            .into());
        }
    };
    if *tables_from.insert(survey.open_from(&checkpoint)) != asked_from {
        return Ok(None);
    }
    if survey.widen_publication(session, settings).await? {
        checkpoint.publication_versions = survey.publication_versions();
        checkpoint.revision += 1;
    }
    if let Some(warning) = survey.moved_rows_warning(session, settings).await? {
        tracing::warn!("{warning}");
    }
    if connector.keeps_bad_rows() {
        schema::DEAD_LETTERS.ensure(session).await?;
        checkpoint.letter_writes.get_or_insert(0);
    }
    // Dead letters beyond the checkpoint are about to be taken back. Where nothing fences an old run,
    // a checkpoint that it saves late must not count, as it would cover them.
    if checkpoint.letter_writes.is_some() && connector.kafka.delivery == Delivery::AtLeastOnce {
        checkpoint.revision += 1;
    }
    let durable = match stored.filter(|stored| *stored.as_ref() == checkpoint) {
        Some(stored) => stored,
        None => store.save(checkpoint).await?,
    };
    step("after-final-checkpoint");
    if let Some(state) = &survey.publication {
        publication::mark_used(session, settings, state, &connector.name).await;
    }
    let mut decoder = Decoder::new(
        context.connector.clone(),
        &survey,
        durable.as_ref(),
        slot_lsn.max(asked_from.unwrap_or_default()),
    );
    decoder.until = survey.tables_from(durable.as_ref()).filter(|_| asked_from.is_none());
    let writer = DeadLetterWriter::new(&settings.slot, walsender);
    Ok(Some(Started {
        stream,
        reporter,
        store,
        durable,
        decoder,
        writer,
        goal: None,
        dialer: session.factory(),
    }))
}

/// The slot, provided that our walsender has it.
async fn held_slot(
    context: &RunContext,
    session: &Session,
    walsender: i32,
) -> Result<Option<slot::SlotState>, Fault> {
    Ok(slot::read(session, &context.connector.postgres)
        .await?
        .filter(|state| state.holder == Some(walsender)))
}

/// With `--until-caught-up`, the position that the run must reach.
async fn goal(context: &RunContext, session: &Session) -> Result<Option<Goal>, Fault> {
    if !context.until_caught_up {
        return Ok(None);
    }
    Ok(Some(Goal {
        horizon: crate::cleanup::sql::horizon(session).await?,
        lsn: crate::postgres::Server::mark_wal_position(session).await?,
    }))
}
