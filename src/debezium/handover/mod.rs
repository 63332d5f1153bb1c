//! Moves a slot from one reader to another at the exact event.
//!
//! A reader without transactions has published more than it has noted, and not as a prefix: each
//! partition ends somewhere else. So the events beyond its note are decoded from a copy of the slot and
//! looked for in the topics. Those that are missing before the last that is found are published here,
//! and the new checkpoint stands at that last one. Each partition held a prefix of its own events, so
//! order is kept. Nothing is saved before all that, so it can be cut off and done again.

mod search;

use outfall_core::checkpoint::{Checkpoint, Cursor, Stage};
use outfall_core::event::{BatchEntry, Lsn, Mark};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{quoted, with_commas};
use search::Search;

use super::offsets::Offset;
use crate::kafka::Failure;
use crate::ops::pending::SlotBacklog;
use crate::ops::recover::carry_over;
use crate::ops::repair_session::RepairSession;
use crate::pipeline::{self, Traffic, start};
use crate::postgres::Server;
use crate::postgres::catalog::slot;

/// More than Debezium publishes between two offsets.
const MAX_EVENTS: usize = 3_000_000;

/// How far the new checkpoint goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Nothing is looked for.
    Offset,
    LastFound,
    /// On to the end of a Postgres transaction.
    Commit {
        searches: bool,
    },
}

pub struct Settled {
    /// It is yet to be saved, with the events that were sent.
    pub checkpoint: Checkpoint,
    /// Beyond the offset.
    pub found: u64,
    pub sent: u64,
    /// Rows that it passes over, and of which Outfall can make no event.
    pub bad_rows: u64,
}

/// The steps with which a slot passes between Outfall and another program.
impl RepairSession {
    pub fn slot_lsn(&self) -> Result<Lsn, Fault> {
        let usable = self.facts.slot.as_ref().filter(|slot| slot.invalidated.is_none());
        usable.map(|slot| slot.confirmed_lsn).ok_or_else(|| {
            Fault::new(
                Code::File,
                format!(
                    "the replication slot {} does not exist, or is invalidated",
                    quoted(&self.facts.source.slot)
                ),
                "There is no position to carry on from.",
            )
        })
    }

    /// A new history's checkpoint at `lsn`, or where the slot is past that, at the slot.
    pub async fn start_at(&mut self, lsn: Lsn) -> Result<Checkpoint, Fault> {
        let lsn = lsn.max(self.slot_lsn()?);
        let mut checkpoint =
            self.survey.adopted(&self.session, &self.connector, self.facts.source.clone(), lsn).await?;
        let stored = self.facts.checkpoint.as_ref();
        start::history::continue_from(&self.connector, &self.session, stored, Some(lsn), &mut checkpoint)
            .await?;
        match stored {
            Some(stored) if stored.stage == Stage::Final => carry_over(stored, &mut checkpoint),
            // Debezium has written since, over all the partitions.
            _ => (checkpoint.partitions, checkpoint.topic_ids) = Default::default(),
        }
        Ok(checkpoint)
    }

    /// All up to `start` has been published. It moves the slot there.
    pub async fn settle(
        &mut self,
        start: Checkpoint,
        offset: Option<&Offset>,
        reach: Reach,
    ) -> Result<Settled, Failure> {
        slot::advance(&self.session, &self.connector.postgres, start.lsn).await?;
        let mut published = self.look(&start, offset, reach).await?;
        let found = published.iter().filter(|is_published| **is_published).count() as u64;
        published
            .truncate(published.iter().rposition(|is_published| *is_published).map_or(0, |last| last + 1));
        if published.len() > MAX_EVENTS / 10 * 9 {
            let cause = format!(
                "more than {} events were published after the last stored position",
                with_commas(MAX_EVENTS as u64 / 10 * 9)
            );
            return Err(Fault::new(
                Code::Connect,
                cause,
                "Let the connector run until it has stored a later one.",
            )
            .into());
        }
        let mut settled = Settled { checkpoint: start, found, sent: 0, bad_rows: 0 };
        self.fill(&published, matches!(reach, Reach::Commit { .. }), &mut settled).await?;
        Ok(settled)
    }

    /// For each event beyond `start`, whether it has been published.
    /// The borrow is exclusive so that the future is `Send`: a `RepairSession` is not `Sync`.
    async fn look(
        &mut self,
        start: &Checkpoint,
        offset: Option<&Offset>,
        reach: Reach,
    ) -> Result<Vec<bool>, Fault> {
        let searches = matches!(reach, Reach::LastFound | Reach::Commit { searches: true });
        let (mut search, mut published, mut open) =
            (Search::new(&self.connector, &self.survey), Vec::new(), None);
        let (pending, end) = (
            SlotBacklog::open(&self.connector, &self.session).await?,
            Server::mark_wal_position(&self.session).await?,
        );
        let mut reading = pending.start(&self.connector, &self.survey, start).await?;
        while reading.reached < end && published.len() < MAX_EVENTS {
            for entry in reading.next(&self.session).await?.entries() {
                match (entry, open) {
                    (BatchEntry::Mark(Mark::Begin(transaction)), _) => open = Some(transaction),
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
            reading.take_bad_rows();
        }
        drop(reading);
        if searches {
            published
                .iter_mut()
                .zip(search.run().await?)
                .for_each(|(is_published, is_found)| *is_published |= is_found);
        }
        Ok(published)
    }

    /// Sends the events that are not `published`, and moves the checkpoint over all of them.
    async fn fill(
        &mut self,
        published: &[bool],
        to_commit: bool,
        settled: &mut Settled,
    ) -> Result<(), Failure> {
        let (checkpoint, mut published) = (&mut settled.checkpoint, published.iter());
        let is_done =
            |left: usize, checkpoint: &Checkpoint| left == 0 && !(to_commit && checkpoint.cursor.is_some());
        if is_done(published.len(), checkpoint) {
            return Ok(());
        }
        let pending = SlotBacklog::open(&self.connector, &self.session).await?;
        let (mut reading, mut traffic) =
            (pending.start(&self.connector, &self.survey, checkpoint).await?, Traffic::default());
        loop {
            for entry in reading.next(&self.session).await?.entries() {
                match entry {
                    BatchEntry::Mark(Mark::Begin(transaction)) => {
                        checkpoint.last_transaction = Some(transaction)
                    }
                    BatchEntry::Mark(Mark::Commit { end_lsn: lsn } | Mark::Idle { lsn, .. })
                        if lsn > checkpoint.lsn =>
                    {
                        (checkpoint.lsn, checkpoint.cursor) = (lsn, None)
                    }
                    BatchEntry::Mark(Mark::Skipped(_)) => settled.bad_rows += 1,
                    BatchEntry::Mark(_) => {}
                    BatchEntry::Event(event) => {
                        if published.next() != Some(&true) {
                            let pin =
                                pipeline::send(&mut self.store.producer, event, checkpoint, &mut traffic)
                                    .await?;
                            pin.into_iter().for_each(|pin| checkpoint.pin_topic(pin));
                            settled.sent += 1;
                        }
                        let position = event.position();
                        (checkpoint.lsn, checkpoint.cursor) = (
                            position.commit_lsn,
                            Some(Cursor { change_lsn: position.change_lsn, index: position.index }),
                        );
                    }
                }
                if is_done(published.len(), checkpoint) {
                    return Ok(());
                }
            }
            reading.take_bad_rows();
        }
    }
}
