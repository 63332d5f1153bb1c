//! Dead letters within a run: storing new ones, and publishing those that are due when a signal comes.
//!
//! All of it happens in the reader, which stores a batch's letters and marks before it hands the
//! batch over. So Postgres has them before Kafka has the checkpoint, and the publisher needs to know
//! nothing. A sweep goes through the waiting letters in order, and builds the set of held entities
//! anew from those that stay. It may be cut off and done again at any point.

use std::sync::Arc;

use super::decoder::{Decoder, Signalled};
use super::queue::Sender;
use super::{Connector, SharedStatus, step};
use crate::capture::{BadRow, Binding, Held, Sieve, check_size};
use crate::event::text::{counted, quoted};
use crate::event::{Batch, Checkpoint, Fault, Position};
use crate::postgres::letters::{self, Outcome, Shelf, Waiting, Writer};
use crate::postgres::{LazySession, schema, signal};

pub struct Letters {
    connector: Arc<Connector>,
    status: SharedStatus,
    writer: Writer,
    pub session: LazySession,
    /// The checkpoint that the run started from.
    checkpoint: Checkpoint,
    is_open: bool,
}

impl Letters {
    pub fn new(
        connector: Arc<Connector>,
        status: SharedStatus,
        writer: Writer,
        session: LazySession,
        checkpoint: Checkpoint,
    ) -> Letters {
        Letters { connector, status, writer, session, checkpoint, is_open: false }
    }

    /// Takes the tables over, and sets the sieve up from them.
    pub async fn open(&mut self, decoder: &mut Decoder) -> Result<(), Fault> {
        let session = self.session.get().await?;
        self.writer.take_over(session, &self.checkpoint).await?;
        let mut sieve = self.connector.sieve();
        sieve.refusals = self.writer.refusals(session, self.checkpoint.boundary()).await?;
        let mut after = String::new();
        loop {
            let page = letters::page(session, &self.writer.slot, Shelf::DeadLetters, &after, None).await?;
            publish(&self.connector, decoder, &page, &mut sieve.held, &mut Position::default());
            let Some(last) = page.into_iter().next_back() else { break };
            after = last.letter.position;
        }
        self.is_open = true;
        self.status.with(|status| (status.uses_letters, status.dead_letters) = (true, sieve.held.count));
        decoder.sieve = sieve;
        Ok(())
    }

    /// Stores the letters that `batch` passes over.
    pub async fn store(&mut self, sieve: &mut Sieve, batch: &mut Batch) -> Result<(), Fault> {
        if sieve.letters.is_empty() {
            self.session.rest();
            return Ok(());
        }
        let new = std::mem::take(&mut sieve.letters);
        batch.letter_writes = Some(self.writer.insert(self.session.get().await?, &new).await?);
        step("after-dead-letters");
        let mut bad = new.iter().filter_map(|letter| Some((letter, letter.cause.as_ref()?)));
        if let Some((letter, cause)) = bad.next() {
            let more = Some(bad.count() as u64).filter(|more| *more > 0).map_or(String::new(), |more| {
                format!(" So {} {}.", if more == 1 { "is" } else { "are" }, counted(more, "other row"))
            });
            let (id, table) = (quoted(letter.id.as_deref().unwrap_or_default()), &letter.shape.table);
            tracing::warn!("the row with id {id} of {table} is kept as a dead letter: {cause}.{more}");
        }
        self.status.with(|status| status.dead_letters = sieve.held.count);
        Ok(())
    }

    /// Publishes what is due, in order. Returns the position after the last.
    pub async fn sweep(
        &mut self,
        decoder: &mut Decoder,
        Signalled { first: mut next, xid }: Signalled,
        queue: &Sender,
    ) -> Result<Position, Fault> {
        if !self.is_open {
            // Any role can send a signal, and that must not stop a connector that has no use for one.
            if !schema::DEAD_LETTERS.are_usable(self.session.get().await?).await? {
                tracing::warn!(
                    "passing over a signal to retry or replay, since this role cannot use outfall.dead_letters"
                );
                return Ok(next);
            }
            self.open(decoder).await?;
        }
        if !signal::wait_until_visible(self.session.get().await?, xid).await? {
            tracing::warn!(
                "a request to retry or replay still waits for its commit. It is carried out with the next one."
            );
        }
        let mut held = Held::default();
        for shelf in [Shelf::DeadLetters, Shelf::Replays] {
            let mut after = String::new();
            loop {
                let session = self.session.get().await?;
                let page =
                    letters::page(session, &self.writer.slot, shelf, &after, Some(next.commit_lsn)).await?;
                let Some(last) = page.last() else { break };
                after = last.letter.position.clone();
                let (mut batch, outcomes) = publish(&self.connector, decoder, &page, &mut held, &mut next);
                if !outcomes.is_empty() {
                    let writes = self.writer.mark(session, shelf, &outcomes).await?;
                    batch.letter_writes = self.checkpoint.letter_writes.map(|_| writes);
                    step("after-marks");
                }
                if !queue.send(batch).await {
                    return Ok(next);
                }
            }
        }
        self.status.with(|status| status.dead_letters = held.count);
        decoder.sieve.held = held;
        Ok(next)
    }
}

/// Makes events of those that can go. Dead letters that stay are added to `held`.
fn publish(
    connector: &Connector,
    decoder: &Decoder,
    page: &[Waiting],
    held: &mut Held,
    next: &mut Position,
) -> (Batch, Vec<(String, Outcome)>) {
    let (mut batch, mut outcomes, mut bound) = (Batch::default(), Vec::new(), None::<Binding>);
    for Waiting { letter, is_due, replay } in page {
        let (first_index, row) = (next.index, letter.values());
        let binding = bound
            .take()
            .filter(|binding| *binding.shape() == letter.shape)
            .map_or_else(|| decoder.relations.bind_shape(&letter.shape), Ok);
        let binding = binding.map(|binding| &*bound.insert(binding));
        // A correction, or a change to the file, may have given it another entity than it was stored with.
        let entity = binding
            .as_ref()
            .ok()
            .filter(|_| replay.is_none())
            .map(|binding| binding.entity(&row))
            .unwrap_or_default();
        if *is_due && !held.holds(&letter.entity) && !held.holds(&entity) {
            let written = match (replay, &letter.cause) {
                (Some(_), Some(cause)) => Err(BadRow(cause.clone())),
                _ => binding.and_then(|binding| {
                    binding.write(&row, *next, letter.timestamp_ms, replay.as_ref(), &mut batch)
                }),
            };
            let outcome = match written
                .and_then(|()| check_size(&mut batch, connector.kafka.max_event_bytes()))
            {
                Err(BadRow(cause)) => Outcome::Bad(cause),
                Ok(()) => {
                    Outcome::Published(std::mem::replace(next, Position { index: next.index + 1, ..*next }))
                }
            };
            outcomes.push((letter.position.clone(), outcome));
        }
        if next.index == first_index && replay.is_none() {
            held.add(&letter.entity);
            held.hold(&entity);
        }
    }
    (batch, outcomes)
}
