//! Dead letters within a run: storing new ones, and publishing those that are due when a signal comes.
//!
//! All of it happens in the reader, which stores a batch's letters and marks before it hands the
//! batch over. So Postgres has them before Kafka has the checkpoint, and the publisher needs to know
//! nothing. A sweep goes through the waiting letters in order, and builds the set of held entities
//! anew from those that stay. It may be cut off and done again at any point.

use std::collections::BTreeMap;
use std::sync::Arc;

use outfall_core::capture::{BadRow, OutboxEncoder};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, DeadLetter, Entity, Position};
use outfall_core::fault::Fault;
use outfall_core::text::{counted, quoted};

use super::filter::DeadLetterFilter;
use super::held_entities::HeldEntities;
use super::store::{self, DeadLetterWriter, Outcome, RowTable, Waiting};
use crate::config::Connector;
use crate::kafka::TopicRules;
use crate::pipeline::decoder::Signalled;
use crate::pipeline::queue::Sender;
use crate::pipeline::{Decoder, RunContext, SharedStatus, signal, step};
use crate::postgres::{LazySession, Session, schema};

pub struct DeadLetterPublisher {
    connector: Arc<Connector>,
    status: SharedStatus,
    writer: DeadLetterWriter,
    /// The checkpoint that the run started from.
    checkpoint: Checkpoint,
    rules: TopicRules,
    is_open: bool,
    /// The count of writes that stored the sieve's decided letters, until a batch has taken it along.
    earlier_writes: Option<u64>,
}

impl DeadLetterPublisher {
    pub fn new(
        context: &RunContext,
        writer: DeadLetterWriter,
        checkpoint: Checkpoint,
    ) -> DeadLetterPublisher {
        DeadLetterPublisher {
            connector: context.connector.clone(),
            status: context.status.clone(),
            rules: context.rules.clone(),
            writer,
            checkpoint,
            is_open: false,
            earlier_writes: None,
        }
    }

    /// Takes the tables over, and sets the sieve up from them.
    pub async fn open(&mut self, session: &Session, decoder: &mut Decoder) -> Result<(), Fault> {
        self.writer.take_over(session, &self.checkpoint).await?;
        let mut sieve = self.connector.dead_letter_filter();
        let rules = self.rules.clone();
        sieve.topic_refusal = Some(Box::new(move |event| rules.refusal(event)));
        sieve.refusals = self.writer.refusals(session, self.checkpoint.last_covered_position()).await?;
        let slot = &self.writer.slot;
        let decided = store::beyond(session, slot, &self.checkpoint).await?;
        if !decided.is_empty() && self.checkpoint.letter_writes.is_some() {
            self.earlier_writes = Some(store::writes(session, slot).await?);
        }
        sieve.decided = decided.into_iter().map(|position| (position, None)).collect();
        let mut after = String::new();
        loop {
            let page = store::page(session, slot, RowTable::DeadLetters, &after, None).await?;
            let mut bindings = Bindings { decoder, last: None };
            for Waiting { letter, .. } in &page {
                let entity = bindings.of(letter).map(|binding| binding.entity(&letter.values()));
                sieve.add_stored(letter, &entity.unwrap_or_default());
            }
            let Some(last) = page.into_iter().next_back() else { break };
            after = last.letter.position;
        }
        self.is_open = true;
        self.status.with(|status| (status.uses_letters, status.dead_letters) = (true, sieve.waiting()));
        decoder.filter = sieve;
        Ok(())
    }

    /// An earlier run may have passed over an operator's signal, for example without the right to act on it.
    pub async fn repeat_lost_signal(&self, session: &Session) -> Result<(), Fault> {
        if store::has_requests(session, &self.writer.slot).await? {
            signal::Signal::Sweep.send(session, &self.writer.slot).await?;
        }
        Ok(())
    }

    /// Stores the letters that `batch` passes over.
    pub async fn store(
        &mut self,
        session: &mut LazySession,
        sieve: &mut DeadLetterFilter,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        batch.dead_letter_writes = self.earlier_writes.take();
        if sieve.letters.is_empty() {
            session.close_if_idle();
            return Ok(());
        }
        let new = std::mem::take(&mut sieve.letters);
        batch.dead_letter_writes = Some(self.writer.insert(session.get().await?, &new).await?);
        step("after-dead-letters");
        let mut bad = new.iter().filter_map(|letter| Some((letter, letter.cause.as_ref()?)));
        if let Some((letter, cause)) = bad.next() {
            let more = Some(bad.count() as u64).filter(|more| *more > 0).map_or(String::new(), |more| {
                format!(" So {} {}.", if more == 1 { "is" } else { "are" }, counted(more, "other row"))
            });
            let (id, table) = (quoted(letter.id.as_deref().unwrap_or_default()), &letter.shape.table);
            tracing::warn!("the row with id {id} of {table} is kept as a dead letter: {cause}.{more}");
        }
        self.status.with(|status| status.dead_letters = sieve.waiting());
        Ok(())
    }

    /// Publishes what is due, in order. Returns the position after the last.
    pub async fn sweep(
        &mut self,
        session: &mut LazySession,
        decoder: &mut Decoder,
        Signalled { first: mut next, xid }: Signalled,
        queue: &Sender,
    ) -> Result<Position, Fault> {
        if !self.is_open {
            // Any role can send a signal, and that must not stop a connector that has no use for one.
            if !schema::DEAD_LETTERS.are_usable(session.get().await?).await? {
                tracing::warn!(
                    "passing over a signal to retry or replay, since this role cannot use outfall.dead_letters"
                );
                return Ok(next);
            }
            self.open(session.get().await?, decoder).await?;
        }
        if !signal::wait_until_visible(session.get().await?, xid).await? {
            tracing::warn!(
                "a request to retry or replay still waits for its commit. It is carried out with the next one."
            );
        }
        self.rules.forget_before(next);
        let mut held = HeldEntities::default();
        for shelf in [RowTable::DeadLetters, RowTable::Replays] {
            let mut after = String::new();
            loop {
                let session = session.get().await?;
                let page = store::page(session, &self.writer.slot, shelf, &after, Some(next)).await?;
                let Some(last) = page.last() else { break };
                after = last.letter.position.clone();
                let (mut batch, outcomes) = publish(decoder, &page, &mut held, &mut next);
                if !outcomes.is_empty() {
                    let writes = self.writer.mark(session, shelf, &outcomes).await?;
                    batch.dead_letter_writes = self.checkpoint.letter_writes.map(|_| writes);
                    log_replay_failures(&outcomes);
                    step("after-marks");
                }
                if !queue.send(batch).await {
                    return Ok(next);
                }
            }
        }
        decoder.filter.restart_at(next, held);
        self.status.with(|status| status.dead_letters = decoder.filter.waiting());
        Ok(next)
    }
}

fn log_replay_failures(outcomes: &[(&Waiting, Outcome)]) {
    let mut failures = BTreeMap::new();
    for (waiting, outcome) in outcomes {
        if let (Some(replay), Outcome::Bad(cause)) = (&waiting.replay, outcome) {
            failures.entry(&replay.id).or_insert((0, cause)).0 += 1;
        }
    }
    for (id, (rows, cause)) in failures {
        tracing::warn!("the replay {id} leaves out {}. For the first, {cause}.", counted(rows, "row"));
    }
}

/// Binds the shapes of stored rows, which mostly have the shape of the row before.
struct Bindings<'a> {
    decoder: &'a Decoder,
    last: Option<OutboxEncoder>,
}

impl Bindings<'_> {
    fn of(&mut self, letter: &DeadLetter) -> Result<&OutboxEncoder, BadRow> {
        let binding = match self.last.take() {
            Some(last) if *last.shape() == letter.shape => last,
            _ => self.decoder.relations.bind_shape(&letter.shape)?,
        };
        Ok(self.last.insert(binding))
    }
}

/// Makes events of those that can go. Dead letters that stay are added to `held`.
fn publish<'a>(
    decoder: &Decoder,
    page: &'a [Waiting],
    held: &mut HeldEntities,
    next: &mut Position,
) -> (Batch, Vec<(&'a Waiting, Outcome)>) {
    let mut batch = Batch::default();
    let mut outcomes = Vec::new();
    let mut bindings = Bindings { decoder, last: None };
    for waiting in page {
        let Waiting { letter, is_due, replay, .. } = waiting;
        let row = letter.values();
        let binding = bindings.of(letter);
        // A correction, or a change to the file, may have given it another entity than it was stored with.
        let entity = match (&binding, replay) {
            (Ok(binding), None) => binding.entity(&row),
            _ => Entity::default(),
        };
        let mut is_bad = letter.cause.is_some();
        if *is_due && !held.holds(&letter.entity) && !held.holds(&entity) {
            let written = match (replay, &letter.cause) {
                (Some(_), Some(cause)) => Err(BadRow(cause.clone())),
                _ => binding.and_then(|binding| {
                    binding.write(&row, *next, letter.timestamp_ms, replay.as_ref(), &mut batch)
                }),
            };
            match written.and_then(|()| decoder.filter.check_last(&mut batch)) {
                Ok(()) => {
                    outcomes.push((waiting, Outcome::Published(*next)));
                    next.index += 1;
                    continue;
                }
                Err(BadRow(cause)) => outcomes.push((waiting, Outcome::Bad(cause))),
            }
            is_bad = true;
        }
        if replay.is_none() {
            held.add_event([&letter.entity, &entity], is_bad);
        }
    }
    (batch, outcomes)
}
