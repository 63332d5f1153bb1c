//! Stores a run's new dead letters, and publishes the waiting ones that are due.
//!
//! All of this happens in the reader task. The reader writes a batch's changes to the dead-letter tables before it
//! queues the batch. So Postgres has those changes before Kafka has the checkpoint, and the publisher thread needs
//! to know nothing about the tables.
//!
//! A signal starts a sweep. The sweep goes through the waiting dead letters in order, publishes those that are due,
//! and rebuilds the set of held entities from those that remain. It then publishes the rows of any replays. A sweep
//! can be interrupted at any point, and repeated.

use std::collections::BTreeMap;
use std::sync::Arc;

use outfall_core::capture::BadRow;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, DeadLetter, Entity, LetterKind, Position};
use outfall_core::fault::Fault;
use outfall_core::text::{counted, quoted};

use super::encoder_cache::EncoderCache;
use super::filter::{DeadLetterFilter, RefusedKeys};
use super::held_entities::HeldEntities;
use super::held_rows::HeldRows;
use super::store::{self, DeadLetterWriter, PublishOutcome, RowTable, WaitingRow};
use crate::config::Connector;
use crate::kafka::TopicRules;
use crate::pipeline::decoder::ReceivedSignal;
use crate::pipeline::queue::Sender;
use crate::pipeline::{Decoder, RunContext, SharedStatus, crash_point, signal};
use crate::postgres::{LazySession, Session, schema};

pub struct DeadLetterPublisher {
    connector: Arc<Connector>,
    status: SharedStatus,
    writer: DeadLetterWriter,
    /// The checkpoint that the run started from.
    checkpoint: Checkpoint,
    rules: TopicRules,
    refused_keys: RefusedKeys,
    /// Whether this run has taken over the dead-letter tables.
    is_open: bool,
    /// The write count at the start of the run, if the filter will skip events that an earlier run stored. The
    /// checkpoint depends on those writes once it is past these events, so the first batch carries this count.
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
            refused_keys: context.refused_keys.clone(),
            writer,
            checkpoint,
            is_open: false,
            earlier_writes: None,
        }
    }

    /// Takes the dead-letter tables over from earlier runs, and builds the decoder's filter from their contents.
    pub async fn open(&mut self, session: &Session, decoder: &mut Decoder) -> Result<(), Fault> {
        self.writer.take_over(session, &self.checkpoint).await?;
        let mut filter = self.connector.dead_letter_filter();
        let rules = self.rules.clone();
        filter.topic_refusal = Some(Box::new(move |event| rules.refusal(event)));
        filter.refusals = self.writer.refusals(session, self.checkpoint.last_settled_position()).await?;

        // After the takeover, a dead letter is beyond the checkpoint only if an operator has decided on it.
        let slot = &self.writer.slot;
        let decided = store::positions_beyond(session, slot, &self.checkpoint).await?;
        if !decided.is_empty() && self.checkpoint.dead_letter_writes.is_some() {
            self.earlier_writes = Some(store::write_count(session, slot).await?);
        }
        filter.rows = HeldRows::with_decided(&decided);
        filter.refused_keys = self.refused_keys.clone();
        filter.decided = decided.into_iter().map(|position| (position, None)).collect();

        let mut after = String::new();
        loop {
            let page = store::waiting_page(session, slot, RowTable::DeadLetters, &after, None).await?;
            let mut encoders = EncoderCache::default();
            for WaitingRow { letter, .. } in &page {
                if letter.kind == LetterKind::Row {
                    filter.rows.add(letter);
                    continue;
                }
                let entity = encoders.get(decoder, letter).map(|encoder| encoder.entity(&letter.values()));
                filter.add_stored(letter, &entity.unwrap_or_default());
            }
            let Some(last) = page.into_iter().next_back() else { break };
            after = last.letter.position;
        }
        self.is_open = true;
        self.status.with(|status| {
            status.uses_dead_letters = true;
            status.dead_letters = filter.waiting_count();
        });
        decoder.filter = filter;
        Ok(())
    }

    /// Sends a new signal if a retry or a replay is still requested. An earlier run may have skipped the operator's
    /// own signal, for example because its role had no permission to use the tables.
    pub async fn repeat_lost_signal(&self, session: &Session) -> Result<(), Fault> {
        if store::has_requests(session, &self.writer.slot).await? {
            signal::Signal::Sweep.send(session, &self.writer.slot).await?;
        }
        Ok(())
    }

    /// Stores the dead letters whose events `batch` skips. The caller must do this before it queues the batch.
    pub async fn store(
        &mut self,
        session: &mut LazySession,
        filter: &mut DeadLetterFilter,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        batch.dead_letter_writes = self.earlier_writes.take();
        if !filter.has_unstored() {
            session.close_if_idle();
            return Ok(());
        }
        let dead_letters = std::mem::take(&mut filter.new_dead_letters);
        if !dead_letters.is_empty() {
            batch.dead_letter_writes = Some(self.writer.insert(session.get().await?, &dead_letters).await?);
            crash_point("after-dead-letters");
            log_bad_rows(&dead_letters);
        }
        let outcomes = std::mem::take(&mut filter.rows.outcomes);
        if !outcomes.is_empty() {
            batch.dead_letter_writes =
                Some(self.writer.record_row_outcomes(session.get().await?, &outcomes).await?);
            crash_point("after-marks");
        }
        self.status.with(|status| status.dead_letters = filter.waiting_count());
        Ok(())
    }

    /// Acts on a signal: queues the dead letters that are due, in order, and then the rows of replays. Returns the
    /// position after the last event that it queued.
    pub async fn sweep(
        &mut self,
        session: &mut LazySession,
        decoder: &mut Decoder,
        ReceivedSignal { first: mut next_position, xid }: ReceivedSignal,
        queue: &Sender,
    ) -> Result<Position, Fault> {
        if !self.is_open {
            // Any role can send a signal, and that must not stop a connector that does not use dead letters.
            if !schema::DEAD_LETTERS.are_usable(session.get().await?).await? {
                tracing::warn!(
                    "skipping a signal to retry or replay, because this role cannot use outfall.dead_letters"
                );
                return Ok(next_position);
            }
            self.open(session.get().await?, decoder).await?;
        }
        if !signal::wait_until_visible(session.get().await?, xid).await? {
            tracing::warn!(
                "the commit of a request to retry or replay is not visible to queries yet. \
                 The connector will carry out that request together with the next one."
            );
        }
        // The operator may have raised a topic's limit, so the retried events must really be sent to the broker.
        self.rules.forget_before(next_position);
        let mut held = HeldEntities::default();
        decoder.filter.rows.forget_before(next_position);
        for table in [RowTable::DeadLetters, RowTable::Replays] {
            let mut after = String::new();
            loop {
                let session = session.get().await?;
                let page =
                    store::waiting_page(session, &self.writer.slot, table, &after, Some(next_position))
                        .await?;
                let Some(last) = page.last() else { break };
                after = last.letter.position.clone();
                let (rows, page): (Vec<_>, Vec<_>) =
                    page.into_iter().partition(|row| row.letter.kind == LetterKind::Row);
                for WaitingRow { letter, is_due, .. } in rows {
                    decoder.filter.rows.add(&letter);
                    if is_due {
                        decoder.filter.rows.retry(letter, next_position.commit_lsn);
                    }
                }
                let (mut batch, outcomes) = encode_due_rows(decoder, &page, &mut held, &mut next_position)?;
                if !outcomes.is_empty() {
                    let writes = self.writer.record_outcomes(session, table, &outcomes).await?;
                    // A connector that only replays has no write count in its checkpoint, and does not start one.
                    batch.dead_letter_writes = self.checkpoint.dead_letter_writes.map(|_| writes);
                    log_replay_failures(&outcomes);
                    crash_point("after-marks");
                }
                if !queue.send(batch).await {
                    return Ok(next_position);
                }
            }
        }
        decoder.filter.resume_after_sweep(next_position, held);
        self.status.with(|status| status.dead_letters = decoder.filter.waiting_count());
        Ok(next_position)
    }
}

/// Logs one warning, which names the first bad row and counts the others. Held events are not logged.
fn log_bad_rows(dead_letters: &[DeadLetter]) {
    let mut bad_rows = dead_letters.iter().filter_map(|letter| Some((letter, letter.cause.as_ref()?)));
    let Some((first, cause)) = bad_rows.next() else { return };
    let others = match bad_rows.count() as u64 {
        0 => String::new(),
        1 => " So is 1 other row.".to_owned(),
        count => format!(" So are {}.", counted(count, "other row")),
    };
    let id = quoted(first.id.as_deref().unwrap_or_default());
    let table = &first.shape.table;
    tracing::warn!("the row with id {id} of {table} is kept as a dead letter: {cause}.{others}");
}

/// Logs one warning for each replay that has rows which could not be published.
fn log_replay_failures(outcomes: &[(&WaitingRow, PublishOutcome)]) {
    let mut failures = BTreeMap::new();
    for (row, outcome) in outcomes {
        if let (Some(replay), PublishOutcome::Bad(cause)) = (&row.replay, outcome) {
            let (rows, _first_cause) = failures.entry(&replay.id).or_insert((0, cause));
            *rows += 1;
        }
    }
    for (id, (rows, cause)) in failures {
        tracing::warn!("the replay {id} leaves out {}. For the first, {cause}.", counted(rows, "row"));
    }
}

type Outcomes<'a> = Vec<(&'a WaitingRow, PublishOutcome)>;

/// Tries to encode each row of `page` that is due and not held. Returns the events, and the outcome of each row that
/// was tried. The dead letters that keep waiting are added to `held`, so that they hold the rows after them.
fn encode_due_rows<'a>(
    decoder: &Decoder,
    page: &'a [WaitingRow],
    held: &mut HeldEntities,
    next_position: &mut Position,
) -> Result<(Batch, Outcomes<'a>), Fault> {
    let mut batch = Batch::default();
    let mut outcomes = Vec::new();
    let mut encoders = EncoderCache::default();
    for row in page {
        let WaitingRow { letter, is_due, replay, .. } = row;
        let values = letter.values();
        let encoder = encoders.get(decoder, letter);
        // A correction, or a change to the connector file, may have changed the entity since the row was stored.
        // A replayed row is given no entity, so it is never held.
        let current_entity = match (&encoder, replay) {
            (Ok(encoder), None) => encoder.entity(&values),
            _ => Entity::default(),
        };
        let mut is_bad = letter.cause.is_some();
        if *is_due && !held.holds(&letter.entity) && !held.holds(&current_entity) {
            let written = match (encoder, replay, &letter.cause) {
                // A replayed row has a cause only if it has become a dead letter since it was copied.
                (_, Some(_), Some(cause)) => Err(BadRow(cause.clone())),
                (Ok(encoder), None, _) if encoder.admits(&values) != Ok(true) => Err(BadRow(
                    "`where` or a Filter leaves it out, or `where` cannot be evaluated on it. Discard it, or change that key"
                        .into(),
                )),
                (Ok(encoder), ..) => encoder
                    .write(&values, *next_position, letter.timestamp_ms, replay.as_ref(), &mut batch)
                    .map_err(Fault::without_position)?,
                (Err(bad), ..) => Err(bad),
            };
            match written.and_then(|()| decoder.filter.check_last_event(&mut batch)) {
                Ok(()) => {
                    outcomes.push((row, PublishOutcome::Published(*next_position)));
                    next_position.index += 1;
                    continue;
                }
                Err(BadRow(cause)) => {
                    outcomes.push((row, PublishOutcome::Bad(cause)));
                    is_bad = true;
                }
            }
        }
        if replay.is_none() {
            held.add_event([&letter.entity, &current_entity], is_bad);
        }
    }
    Ok((batch, outcomes))
}
