//! Finds the last event that a slot's previous reader has published, and publishes any earlier ones that it left out.
//! That reader is Debezium in a cutover, and Outfall in a rollback.
//!
//! A reader without Kafka transactions has published more than its stored offset says. The extra events are not
//! a prefix of the stream, because each partition ends at a different event. So this module decodes the events
//! beyond the offset from a copy of the slot, and looks for them in the topics. It publishes those that are
//! missing before the last one that it found, and puts the new checkpoint at that last one.
//!
//! Order is kept, because each partition held a prefix of its own events. The caller saves the checkpoint only
//! afterwards, so an interrupted handover can be run again.

use std::collections::HashSet;

use outfall_core::checkpoint::{Checkpoint, Cursor, Stage};
use outfall_core::event::{BatchEntry, Lsn, Mark};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{quoted, with_commas};

use super::search::Search;
use crate::debezium::offsets::Offset;
use crate::kafka::Failure;
use crate::ops::recover::carry_over;
use crate::ops::repair_session::RepairSession;
use crate::ops::slot_backlog::SlotBacklog;
use crate::pipeline::{self, Traffic, start};
use crate::postgres::Server;
use crate::postgres::catalog::slot;

/// The most events that are looked for. It is more than Debezium publishes between two offsets.
const MAX_EVENTS: usize = 3_000_000;
/// If an event is found beyond this many, published events may also lie beyond [`MAX_EVENTS`].
const MAX_PUBLISHED_EVENTS: usize = MAX_EVENTS / 10 * 9;

/// How far the new checkpoint goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// To the last event that the offset covers. The topics are not searched.
    Offset,
    /// To the last event that the offset covers or that is found in the topics.
    LastFound,
    /// To the end of a Postgres transaction. With `searches`, that is the transaction of the last event found.
    Commit { searches: bool },
}

pub struct Settled {
    /// The new checkpoint. The caller must save it, which also commits the events that were sent.
    pub checkpoint: Checkpoint,
    /// How many events beyond the starting checkpoint were already published.
    pub found: u64,
    /// How many events were missing, and have been sent.
    pub sent: u64,
    /// How many rows the new checkpoint skips because Outfall cannot turn them into events.
    pub bad_rows: u64,
}

impl RepairSession {
    /// Returns the slot's position. Fails if the slot is missing or invalidated.
    pub fn slot_lsn(&self) -> Result<Lsn, Fault> {
        if let Some(slot) = self.facts.slot.as_ref().filter(|slot| slot.invalidated.is_none()) {
            return Ok(slot.confirmed_lsn);
        }
        let name = quoted(&self.facts.source.slot);
        let cause = format!("the replication slot {name} does not exist, or is invalidated");
        Err(Fault::new(Code::File, cause, "There is no position to continue from."))
    }

    /// Returns the first checkpoint of a new generation. It is at `lsn`, or at the slot if that is further.
    pub async fn start_at(&mut self, lsn: Lsn) -> Result<Checkpoint, Fault> {
        let lsn = lsn.max(self.slot_lsn()?);
        let RepairSession { connector, session, catalog, facts, .. } = self;
        let mut checkpoint =
            catalog.checkpoint_in_adopted_slot(session, connector, facts.source.clone(), lsn).await?;
        let stored = facts.checkpoint.as_ref();
        start::history::continue_from(connector, session, stored, Some(lsn), &mut checkpoint).await?;
        if let Some(stored) = stored.filter(|stored| stored.stage == Stage::Final) {
            carry_over(stored, &mut checkpoint);
        } else {
            // Debezium wrote last, and it spreads keys over all partitions. So no earlier pinned count holds.
            checkpoint.partitions.clear();
            checkpoint.topic_ids.clear();
        }
        Ok(checkpoint)
    }

    /// Advances the slot to `start`, and settles the events beyond it. The previous reader must have published
    /// everything that `start` covers.
    pub async fn align_with_topics(
        &mut self,
        start: Checkpoint,
        offset: Option<&Offset>,
        reach: Reach,
    ) -> Result<Settled, Failure> {
        slot::advance(&self.session, &self.connector.postgres, start.lsn).await?;
        let mut published = self.find_published(&start, offset, reach).await?;
        while published.last() == Some(&false) {
            published.pop();
        }
        if published.len() > MAX_PUBLISHED_EVENTS {
            let limit = with_commas(MAX_PUBLISHED_EVENTS as u64);
            let cause = format!("more than {limit} events were published after the last stored position");
            let fix = "Let the connector run until it has stored a later one.";
            return Err(Fault::new(Code::Connect, cause, fix).into());
        }
        let found = published.iter().filter(|is_published| **is_published).count() as u64;
        let mut settled = Settled { checkpoint: start, found, sent: 0, bad_rows: 0 };
        self.send_missing(&published, reach, &mut settled).await?;
        Ok(settled)
    }

    /// Returns whether each event beyond `start` has been published, in the order of the stream.
    /// The borrow is exclusive so that the future is `Send`, because a `RepairSession` is not `Sync`.
    async fn find_published(
        &mut self,
        start: &Checkpoint,
        offset: Option<&Offset>,
        reach: Reach,
    ) -> Result<Vec<bool>, Fault> {
        let searches = matches!(reach, Reach::LastFound | Reach::Commit { searches: true });
        let mut search = Search::new(&self.connector, &self.catalog);
        let backlog = SlotBacklog::open(&self.connector, &self.session).await?;
        let end = Server::mark_wal_position(&self.session).await?;
        let mut reader = backlog.start(&self.connector, &self.catalog, start).await?;
        reader.publish_boundaries();
        let mut published = Vec::new();
        let mut open_transaction = None;
        while reader.reached < end && published.len() < MAX_EVENTS {
            for entry in reader.next(&self.session).await?.entries() {
                match (entry, open_transaction) {
                    (BatchEntry::Mark(Mark::Begin(transaction)), _) => open_transaction = Some(transaction),
                    (BatchEntry::Event(event), Some(transaction)) => {
                        let is_covered =
                            offset.is_some_and(|offset| offset.covers(&transaction, event.position()));
                        if !searches && !is_covered {
                            return Ok(published);
                        }
                        published.push(is_covered);
                        search.add(event, &transaction);
                    }
                    _ => {}
                }
            }
            reader.take_bad_rows();
        }
        drop(reader);
        if searches {
            for (is_published, is_found) in published.iter_mut().zip(search.run().await?) {
                *is_published |= is_found;
            }
        }
        Ok(published)
    }

    /// Reads the events again, sends those that are not `published`, and moves the checkpoint past all of them.
    async fn send_missing(
        &mut self,
        published: &[bool],
        reach: Reach,
        settled: &mut Settled,
    ) -> Result<(), Failure> {
        let checkpoint = &mut settled.checkpoint;
        let mut published = published.iter();
        let must_end_at_commit = matches!(reach, Reach::Commit { .. });
        let is_done = |events_left: usize, checkpoint: &Checkpoint| {
            let is_inside_transaction = checkpoint.cursor.is_some();
            events_left == 0 && !(must_end_at_commit && is_inside_transaction)
        };
        if is_done(published.len(), checkpoint) {
            return Ok(());
        }
        let backlog = SlotBacklog::open(&self.connector, &self.session).await?;
        let mut reader = backlog.start(&self.connector, &self.catalog, checkpoint).await?;
        reader.publish_boundaries();
        let mut traffic = Traffic::default();
        loop {
            let batch = reader.next(&self.session).await?;
            // The other skipped rows are those that `where` leaves out.
            let bad_positions =
                HashSet::<_>::from_iter(reader.take_bad_rows().into_iter().map(|row| row.position));
            for entry in batch.entries() {
                match entry {
                    BatchEntry::Mark(Mark::Begin(transaction)) => {
                        checkpoint.last_transaction = Some(transaction);
                    }
                    BatchEntry::Mark(Mark::Commit { end_lsn: lsn } | Mark::Idle { lsn, .. })
                        if lsn > checkpoint.lsn =>
                    {
                        checkpoint.lsn = lsn;
                        checkpoint.cursor = None;
                    }
                    BatchEntry::Mark(Mark::Skipped(position))
                        if bad_positions.contains(&position.to_string()) =>
                    {
                        settled.bad_rows += 1;
                    }
                    BatchEntry::Mark(_) => {}
                    BatchEntry::Event(event) => {
                        if published.next() != Some(&true) {
                            let producer = &mut self.store.producer;
                            if let Some(pin) =
                                pipeline::send(producer, event, checkpoint, &mut traffic).await?
                            {
                                checkpoint.pin_topic(pin);
                            }
                            settled.sent += 1;
                        }
                        let position = event.position();
                        checkpoint.lsn = position.commit_lsn;
                        checkpoint.cursor =
                            Some(Cursor { change_lsn: position.change_lsn, index: position.index });
                    }
                }
                if is_done(published.len(), checkpoint) {
                    return Ok(());
                }
            }
            reader.take_bad_rows();
        }
    }
}
