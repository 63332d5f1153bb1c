//! The five steps of the start protocol, for a slot that exists and appears to be free.

use std::sync::atomic::Ordering;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{self, StartPlan};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};

use super::add_sources::add_sources;
use super::every_start;
use super::first_start::adopt_slot;
use crate::cleanup;
use crate::cleanup::task::Goal;
use crate::config::{Connector, TableMemory, WaitingTable};
use crate::dead_letters::store::DeadLetterWriter;
use crate::kafka::{Delivery, Failure};
use crate::pipeline::blocked_tables;
use crate::pipeline::catalog::{Catalog, read_topic_ids};
use crate::pipeline::checkpoint_store::{CheckpointStore, Durable};
use crate::pipeline::context::RunContext;
use crate::pipeline::crash::crash_point;
use crate::pipeline::decoder::Blocks;
use crate::pipeline::decoder::Decoder;
use crate::postgres::catalog::publication;
use crate::postgres::catalog::slot::{self, SlotState};
use crate::postgres::{Replication, Reporter, ServerIdentity, Session, SessionFactory, Stream, schema};

/// Everything that a run needs in order to publish.
pub struct Started {
    pub stream: Stream,
    pub reporter: Reporter,
    pub store: CheckpointStore,
    /// The checkpoint to continue from.
    pub durable: Durable,
    pub decoder: Decoder,
    pub dead_letter_writer: DeadLetterWriter,
    /// With `--until-caught-up`, the point that the run must reach.
    pub goal: Option<Goal>,
    pub sessions: SessionFactory,
}

/// What a start needs to know of the checkpoint before it takes the slot.
///
/// The checkpoint decides which tables are sources, and with which publications the stream is opened. But the slot is
/// taken by opening the stream, and the checkpoint can be trusted only after that. So a start guesses from an unfenced
/// read, and begins again if the guess was wrong.
#[derive(Default)]
pub struct Assumptions {
    /// `None` until the checkpoint has been read, and again when it may have changed. The inner `None` means that there
    /// is no checkpoint.
    pub checkpoint: Option<Option<Checkpoint>>,
    /// The tables that this start has found unable to join.
    pub waiting: Vec<WaitingTable>,
}

impl Assumptions {
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()?.as_ref()
    }
}

/// Takes the slot, fences the previous producer, and loads and checks the checkpoint. `seen_slot` is the slot as it
/// was before this call.
///
/// `None` means that something has changed, and that the start must begin again. The slot is then released.
pub async fn take_slot(
    context: &RunContext,
    session: &Session,
    mut catalog: Catalog,
    mut store: CheckpointStore,
    seen_slot: &SlotState,
    assumed: &mut Assumptions,
    goal: Option<Goal>,
) -> Result<Option<Started>, Failure> {
    let connector = &*context.connector;
    let settings = &connector.postgres;
    let (replication, identity) = Replication::connect(session).await?;
    let claim = SlotClaim { connector, session, identity: &identity, seen_slot, walsender: replication.pid };

    // Step 1: take the slot.
    let Some(replication) = claim.prepare_slot(&catalog, replication).await? else { return Ok(None) };
    let guessed_from =
        assumed.checkpoint().and_then(|checkpoint| catalog.reached_table_publication_start(checkpoint));
    let Some((stream, reporter)) = replication.start(settings, Lsn::ZERO, guessed_from).await? else {
        return Ok(None);
    };
    let Some(slot) = claim.held_slot().await? else {
        return Err(claim.explain_lost_slot(&catalog, stream).await.into());
    };
    crash_point("after-taking-slot");
    if slot::is_under_repair(session, settings).await? {
        return Ok(None);
    }

    // Steps 2 to 4: check whose checkpoint it is, fence, and load.
    catalog.check_before_fencing(session, connector, &identity, Some(&slot)).await?;
    let slot_lsn = slot.slot.confirmed_lsn;
    let stored = store.take_over(session, Some(slot_lsn)).await?;

    // Step 5: compare.
    let stored_checkpoint = stored.as_ref().map(|stored| stored.as_ref().clone());
    if connector.has_tables() {
        assumed.checkpoint = Some(stored_checkpoint.clone());
        if TableMemory::of(assumed.checkpoint()) != connector.selection.memory {
            return Ok(None);
        }
    }
    let mut facts =
        catalog.start_facts(session, connector, &identity, Some(&slot), stored_checkpoint).await?;
    read_topic_ids(&mut facts, &store.producer.topic_ids()).await?;
    // If this process was frozen meanwhile, it may have lost the slot, and then the facts are out of date.
    if claim.held_slot().await?.is_none() {
        return Err(claim.explain_lost_slot(&catalog, stream).await.into());
    }
    if slot::is_under_repair(session, settings).await? {
        return Ok(None);
    }
    let mut checkpoint = match delivery::resume(&facts)? {
        StartPlan::Backfill(checkpoint) | StartPlan::Stream(checkpoint) => checkpoint,
        StartPlan::Extend { mut checkpoint, added } => {
            remember_exclusions(connector, &mut checkpoint);
            assumed.checkpoint = None;
            assumed.waiting.extend(add_sources(context, session, catalog, store, checkpoint, &added).await?);
            return Ok(None);
        }
        StartPlan::Adopt => {
            assumed.checkpoint = None;
            adopt_slot(context, session, catalog, store, facts.source, slot_lsn).await?;
            return Ok(None);
        }
        StartPlan::Fresh { .. } => return Err(unexpected_new_slot().into()),
    };
    if catalog.reached_table_publication_start(&checkpoint) != guessed_from {
        // The plan's checkpoint can be lower than the stored one, after a promotion.
        let stored = facts.checkpoint.map(|stored| Checkpoint { lsn: checkpoint.lsn, ..stored });
        assumed.checkpoint = Some(stored);
        return Ok(None);
    }

    remember_exclusions(connector, &mut checkpoint);
    every_start::plan(context, session, &catalog, &mut checkpoint).await?;
    let durable = finish_start(connector, session, &mut catalog, &mut store, stored, checkpoint).await?;
    context.has_started.store(true, Ordering::Relaxed);
    let stream_start = slot_lsn.max(guessed_from.unwrap_or_default());
    let mut decoder = Decoder::new(context.connector.clone(), &catalog, durable.as_ref(), stream_start);
    blocked_tables::warn_of_departed(connector, durable.as_ref());
    decoder.publish_boundaries();
    decoder.blocks = Blocks::of_run(durable.as_ref());
    if guessed_from.is_none() {
        decoder.reopen_at = catalog.table_publication_start(durable.as_ref());
    }
    let dead_letter_writer = DeadLetterWriter::new(&settings.slot, claim.walsender);
    let sessions = session.factory();
    Ok(Some(Started { stream, reporter, store, durable, decoder, dead_letter_writer, goal, sessions }))
}

/// Stores the exclusions that the connector has found, without those that the checkpoint has passed.
fn remember_exclusions(connector: &Connector, checkpoint: &mut Checkpoint) {
    let mut exclusions = if connector.has_tables() {
        connector.selection.exclusions.clone()
    } else {
        checkpoint.exclusions.clone()
    };
    exclusions.forget_before(checkpoint.oldest_needed_lsn(), &checkpoint.tables);
    if exclusions != checkpoint.exclusions {
        checkpoint.exclusions = exclusions;
        checkpoint.revision += 1;
    }
}

/// One replication connection's attempt to hold the slot.
struct SlotClaim<'a> {
    connector: &'a Connector,
    session: &'a Session,
    identity: &'a ServerIdentity,
    /// The slot as it was before the attempt.
    seen_slot: &'a SlotState,
    /// The pid of the Postgres process that serves the replication connection.
    walsender: i32,
}

impl SlotClaim<'_> {
    /// Returns `replication` if the slot can be taken as it is, and fails if the slot is invalidated. If the slot's
    /// `failover` option must be changed, this uses up the connection to do so, and returns `None`.
    async fn prepare_slot(
        &self,
        catalog: &Catalog,
        replication: Replication,
    ) -> Result<Option<Replication>, Fault> {
        let settings = &self.connector.postgres;
        let failover = settings.failover_slot.unwrap_or(true);
        let must_set_failover = catalog.server.has_failover_slots() && self.seen_slot.failover != failover;
        if self.seen_slot.slot.invalidated.is_none() && !must_set_failover {
            return Ok(Some(replication));
        }
        // The forecast of the start gives the fault for an invalidated slot. It also keeps Outfall from altering
        // another program's slot.
        let (_, plan) =
            catalog.forecast(self.session, self.connector, self.identity, Some(self.seen_slot)).await?;
        plan?;
        replication.set_failover(&settings.slot, failover).await?;
        Ok(None)
    }

    /// Reads the slot again. Returns `None` unless this attempt's walsender holds it.
    async fn held_slot(&self) -> Result<Option<SlotState>, Fault> {
        let slot = slot::read(self.session, &self.connector.postgres).await?;
        Ok(slot.filter(|state| state.holder == Some(self.walsender)))
    }

    /// Finds out why the walsender has ended. A walsender that misses the publication fails at once, and in that
    /// case a comparison with the checkpoint can give a more precise fault.
    async fn explain_lost_slot(&self, catalog: &Catalog, stream: Stream) -> Fault {
        let fault = stream.read_final_fault().await;
        if fault.code != Code::PublicationLost {
            return fault;
        }
        match catalog.forecast(self.session, self.connector, self.identity, Some(self.seen_slot)).await {
            Ok((_, Err(more_precise))) => more_precise,
            _ => fault,
        }
    }
}

/// Brings the publication and the dead-letter tables in line with the connector file, and saves `checkpoint` if it
/// then differs from `stored`. Returns the checkpoint that the run continues from.
async fn finish_start(
    connector: &Connector,
    session: &Session,
    catalog: &mut Catalog,
    store: &mut CheckpointStore,
    stored: Option<Durable>,
    mut checkpoint: Checkpoint,
) -> Result<Durable, Failure> {
    let settings = &connector.postgres;
    if catalog.widen_publication(session, settings).await? {
        checkpoint.publication_versions = catalog.publication_versions();
        checkpoint.revision += 1;
    }
    if let Some(warning) = catalog.moved_rows_warning(session, settings).await? {
        tracing::warn!("{warning}");
    }
    cleanup::spare_filtered_rows(connector, session, catalog, &mut checkpoint).await?;
    if connector.keeps_bad_rows() {
        schema::DEAD_LETTERS.ensure(session).await?;
        checkpoint.dead_letter_writes.get_or_insert(0);
    }
    // The run is about to undo the dead-letter writes that lie beyond the checkpoint. Without fencing, an old run
    // could still save a checkpoint that covers them. The higher revision keeps that checkpoint from counting.
    if checkpoint.dead_letter_writes.is_some() && connector.kafka.delivery == Delivery::AtLeastOnce {
        checkpoint.revision += 1;
    }
    let durable = match stored {
        Some(stored) if *stored.as_ref() == checkpoint => stored,
        _ => store.save(checkpoint).await?,
    };
    crash_point("after-final-checkpoint");
    if let Some(state) = &catalog.publication {
        publication::mark_used(session, settings, state, &connector.name).await;
    }
    Ok(durable)
}

fn unexpected_new_slot() -> Fault {
    Fault::new(Code::Internal, "a start planned a new slot while it held one", "Please report this.")
}
