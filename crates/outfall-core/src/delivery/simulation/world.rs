//! The simulated workers and application, and the random steps that they take.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::servers::{CommittedTransaction, Insert, Kafka, Postgres, StreamMessage};
use crate::checkpoint::{BackfillPart, Checkpoint, Stage, Transaction};
use crate::delivery::{
    CommitLimits, Committer, CommitterAction, CommitterInput, IdlePolicy, Overlap, Slot, StartFacts,
    StartPlan, resume,
};
use crate::event::{Lsn, Mark, Position};
use crate::fault::Fault;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    ExactlyOnce,
    AtLeastOnce,
    /// Breaks the protocol on purpose: a new worker does not fence the old one.
    Unfenced,
}

/// A worker that holds the slot, or believes that it does.
pub struct Worker {
    /// The slot's confirmed LSN when the worker took the slot.
    slot_lsn: Lsn,
    /// Postgres has sent this worker every commit below this LSN.
    sent_lsn: Lsn,
    socket: VecDeque<StreamMessage>,
    run: Option<Run>,
}

struct Run {
    epoch: u32,
    overlap: Overlap,
    committer: Committer<Checkpoint>,
    backfill: VecDeque<(u64, Position)>,
    /// The transaction whose `Begin` mark is held back until it has an event.
    pending_begin: Option<Transaction>,
    has_events: bool,
    uncommitted: Vec<(u64, Position)>,
}

enum RunEnd {
    Crash,
    Stop(Fault),
}

impl From<Fault> for RunEnd {
    fn from(fault: Fault) -> RunEnd {
        RunEnd::Stop(fault)
    }
}

pub struct World {
    pub rng: Rng,
    mode: Mode,
    crash_percent: u8,
    now: Instant,
    /// The source of unique row numbers and commit times.
    counter: u64,
    pub postgres: Postgres,
    pub kafka: Kafka,
    /// The worker that holds the slot.
    pub holder: Option<Worker>,
    /// Workers that have lost the slot and do not know it. They can still reach Kafka.
    pub frozen: Vec<Worker>,
    /// The fault that stopped the connector, if any.
    pub fault: Option<Fault>,
}

impl World {
    pub fn new(seed: u64, mode: Mode) -> World {
        let postgres = Postgres { wal_end: 10, ..Postgres::default() };
        World {
            rng: Rng::with_seed(seed),
            mode,
            crash_percent: 8,
            now: Instant::now(),
            counter: 0,
            postgres,
            kafka: Kafka::default(),
            holder: None,
            frozen: Vec::new(),
            fault: None,
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(0..100) < percent
    }

    fn may_crash(&mut self) -> Result<(), RunEnd> {
        if self.chance(self.crash_percent) { Err(RunEnd::Crash) } else { Ok(()) }
    }

    /// Writes one WAL record: an open transaction aborts, commits or inserts some rows.
    pub fn write_wal(&mut self) {
        let postgres = &mut self.postgres;
        if postgres.open.len() < 3 {
            postgres.open.push(Vec::new());
        }
        let chosen = self.rng.usize(..postgres.open.len());
        let lsn = Lsn(postgres.wal_end);
        postgres.wal_end += 1;
        match self.rng.u8(0..10) {
            0 => drop(postgres.open.remove(chosen)),
            1..=4 => {
                self.counter += 1;
                let transaction =
                    Transaction { commit_lsn: lsn, xid: chosen as u32, commit_time_us: self.counter as i64 };
                postgres.committed.push(CommittedTransaction {
                    transaction,
                    end_lsn: Lsn(postgres.wal_end),
                    rows: postgres.open.remove(chosen),
                });
            }
            _ => {
                for index in 0..self.rng.u64(1..6) {
                    self.counter += 1;
                    postgres.open[chosen].push(Insert { change_lsn: lsn, index, row: self.counter });
                }
            }
        }
    }

    /// The rows that were committed below `lsn`, in commit order.
    pub fn rows_below(&self, lsn: Lsn) -> Vec<u64> {
        let below = self.postgres.committed.iter().filter(|committed| committed.transaction.commit_lsn < lsn);
        below.flat_map(|committed| committed.rows.iter().map(|insert| insert.row)).collect()
    }

    fn facts(&self, slot: Option<Lsn>) -> StartFacts {
        let Checkpoint { source, publication, tables, .. } = crate::testing::checkpoint(0);
        let slot = slot.map(|confirmed_lsn| Slot { confirmed_lsn, invalidated: None });
        let wal_end = Lsn(self.postgres.wal_end);
        let checkpoint = self.kafka.checkpoint.clone();
        StartFacts {
            has_run_before: false,
            claimant: Default::default(),
            sources: Default::default(),
            topic_ids: Default::default(),
            adopts_slot: false,
            table_publication: None,
            table_publication_sources: 0..0,
            dead_letter_writes: 0,
            source,
            past_timelines: Vec::new(),
            wal_end,
            slot,
            publication: Some(publication),
            tables,
            checkpoint,
        }
    }

    /// Commits `events` and `checkpoint` to Kafka. The worker may crash just before or just after the commit.
    fn save(
        &mut self,
        epoch: u32,
        events: Vec<(u64, Position)>,
        checkpoint: &Checkpoint,
    ) -> Result<(), RunEnd> {
        self.may_crash()?;
        let is_highest =
            self.kafka.checkpoint.as_ref().is_none_or(|stored| checkpoint.rank() >= stored.rank());
        if self.mode == Mode::ExactlyOnce {
            if epoch != self.kafka.epoch {
                return Err(RunEnd::Crash);
            }
            assert!(is_highest, "the checkpoint decreased");
        }
        self.kafka.visible.extend(events);
        if is_highest {
            self.kafka.checkpoint = Some(checkpoint.clone());
        }
        self.may_crash()
    }

    fn first_start(&mut self) -> Result<(), RunEnd> {
        self.kafka.epoch += 1;
        let StartPlan::Fresh { revision } = resume(&self.facts(None))? else {
            panic!("only a fresh plan needs no slot")
        };
        let lsn = Lsn(self.postgres.wal_end);
        let mut checkpoint =
            Checkpoint { revision, stage: Stage::Provisional, ..crate::testing::checkpoint(lsn.0) };
        let table = checkpoint.tables[0].name.clone();
        let last_number = self.rows_below(lsn).len() as u64;
        if last_number > 0 {
            let part = BackfillPart {
                table_oid: 20,
                table,
                columns: Vec::new(),
                key: Vec::new(),
                masking: None,
                snapshot_lsn: lsn,
                snapshot_time_ms: 0,
                last_number,
            };
            checkpoint.backfill.parts.push(part);
        }
        self.save(self.kafka.epoch, Vec::new(), &checkpoint)?;
        self.postgres.slot = Some(lsn);
        self.postgres.slot_on_disk = Some(lsn);
        Ok(())
    }

    fn start(&mut self, slot_lsn: Lsn) -> Result<Run, RunEnd> {
        self.kafka.epoch += 1;
        let (StartPlan::Stream(checkpoint) | StartPlan::Backfill(checkpoint)) =
            resume(&self.facts(Some(slot_lsn)))?
        else {
            panic!("a slot and its checkpoint lead to the stream")
        };
        self.save(self.kafka.epoch, Vec::new(), &checkpoint)?;
        let old_rows =
            checkpoint.backfill.parts.first().map_or(Vec::new(), |part| self.rows_below(part.snapshot_lsn));
        let position =
            |index| Position { generation: 1, commit_lsn: checkpoint.lsn, change_lsn: Lsn::ZERO, index };
        let backfill =
            old_rows.into_iter().zip((1..).map(position)).skip(checkpoint.backfill.done as usize).collect();
        let seconds = Duration::from_secs;
        let limits = CommitLimits {
            group_bytes: self.rng.usize(1..8),
            group_age: seconds(1),
            split_bytes: self.rng.usize(3..12),
            split_age: seconds(5),
            idle: if self.rng.bool() { IdlePolicy::Every(seconds(10)) } else { IdlePolicy::AfterWalBytes(5) },
        };
        let overlap = Overlap::new(&checkpoint, slot_lsn);
        let committer = Committer::new(checkpoint, limits, None);
        Ok(Run {
            epoch: self.kafka.epoch,
            overlap,
            committer,
            backfill,
            pending_begin: None,
            has_events: false,
            uncommitted: Vec::new(),
        })
    }

    /// Sends the worker the next transaction or a keepalive. A keepalive's LSN may be below the slot's.
    fn send(&mut self, worker: &mut Worker) {
        let next = self
            .postgres
            .committed
            .iter()
            .find(|committed| committed.transaction.commit_lsn >= worker.sent_lsn)
            .cloned();
        match next {
            Some(CommittedTransaction { transaction, end_lsn, rows }) if self.chance(80) => {
                worker.socket.push_back(StreamMessage::Begin(transaction));
                for Insert { change_lsn, index, row } in rows {
                    let position =
                        Position { generation: 1, commit_lsn: transaction.commit_lsn, change_lsn, index };
                    worker.socket.push_back(StreamMessage::Row(position, row));
                }
                worker.socket.push_back(StreamMessage::Commit(end_lsn));
                worker.sent_lsn = end_lsn;
            }
            _ => {
                let limit = next.map_or(self.postgres.wal_end, |next| next.transaction.commit_lsn.0);
                let lsn = if self.chance(80) { limit } else { self.rng.u64(..=limit) };
                worker.socket.push_back(StreamMessage::Keepalive { lsn: Lsn(lsn), urgent: self.chance(20) });
            }
        }
    }

    /// Lets a worker do a little work. `connected` says whether it still has its connection to Postgres.
    fn step(&mut self, worker: &mut Worker, connected: bool) -> Result<(), RunEnd> {
        if connected {
            self.send(worker);
        }
        let Some(run) = &mut worker.run else {
            worker.run = Some(self.start(worker.slot_lsn)?);
            return Ok(());
        };
        for _ in 0..self.rng.usize(1..8) {
            if let Some((row, position)) = run.backfill.pop_front() {
                self.produce(run, row, position, connected)?;
            } else if let Some(message) = worker.socket.pop_front() {
                self.read(run, message, connected)?;
            }
        }
        self.now += Duration::from_millis(self.rng.u64(..2000));
        self.apply(
            run,
            if worker.socket.is_empty() { CommitterInput::CaughtUp } else { CommitterInput::Tick },
            connected,
        )
    }

    fn read(&mut self, run: &mut Run, message: StreamMessage, connected: bool) -> Result<(), RunEnd> {
        match message {
            StreamMessage::Begin(transaction) => {
                run.overlap.check_transaction(transaction)?;
                run.pending_begin = Some(transaction);
            }
            StreamMessage::Row(position, row) if run.overlap.is_new(position)? => {
                if let Some(transaction) = run.pending_begin.take() {
                    self.apply(run, CommitterInput::Mark(Mark::Begin(transaction)), connected)?;
                }
                run.has_events = true;
                self.produce(run, row, position, connected)?;
            }
            StreamMessage::Commit(end_lsn) if std::mem::take(&mut run.has_events) => {
                self.apply(run, CommitterInput::Mark(Mark::Commit { end_lsn }), connected)?
            }
            StreamMessage::Commit(lsn) if run.overlap.is_progress(lsn)? => {
                self.apply(run, CommitterInput::Mark(Mark::Idle { lsn, urgent: false }), connected)?
            }
            StreamMessage::Keepalive { lsn, urgent } if run.overlap.is_progress(lsn)? => {
                self.apply(run, CommitterInput::Mark(Mark::Idle { lsn, urgent }), connected)?
            }
            _ => {}
        }
        Ok(())
    }

    fn produce(
        &mut self,
        run: &mut Run,
        row: u64,
        position: Position,
        connected: bool,
    ) -> Result<(), RunEnd> {
        let log = if self.mode == Mode::AtLeastOnce { &mut self.kafka.visible } else { &mut run.uncommitted };
        log.push((row, position));
        self.apply(run, CommitterInput::Event { position, bytes: 1 }, connected)
    }

    /// Gives the committer an input, and carries out its actions.
    fn apply(
        &mut self,
        run: &mut Run,
        input: CommitterInput<Checkpoint>,
        connected: bool,
    ) -> Result<(), RunEnd> {
        run.committer.handle(self.now, input);
        while let Some(action) = run.committer.poll() {
            match action {
                CommitterAction::Commit(checkpoint) => {
                    self.save(run.epoch, std::mem::take(&mut run.uncommitted), &checkpoint)?;
                    run.committer.handle(self.now, CommitterInput::Saved(*checkpoint));
                }
                CommitterAction::Confirm(checkpoint) if connected => {
                    self.postgres.slot = self.postgres.slot.max(Some(checkpoint.lsn));
                    assert!(
                        self.postgres.slot <= self.kafka.checkpoint.as_ref().map(|stored| stored.lsn),
                        "the slot passed the checkpoint"
                    );
                    self.may_crash()?;
                }
                CommitterAction::Confirm(_) => {}
            }
        }
        Ok(())
    }

    fn run_holder(&mut self) {
        let result = match (self.holder.take(), self.postgres.slot) {
            (Some(mut worker), _) => self.step(&mut worker, true).map(|()| Some(worker)),
            (None, Some(slot_lsn)) => {
                Ok(Some(Worker { slot_lsn, sent_lsn: slot_lsn, socket: VecDeque::new(), run: None }))
            }
            (None, None) => self.first_start().map(|()| None),
        };
        match result {
            Ok(holder) => self.holder = holder,
            Err(RunEnd::Stop(fault)) => self.fault = Some(fault),
            Err(RunEnd::Crash) => {}
        }
    }

    pub fn run_random_steps(&mut self, steps: usize) {
        for _ in 0..steps {
            match self.rng.u8(0..100) {
                0..30 => self.write_wal(),
                // Postgres saves the slot to disk.
                30..32 => self.postgres.slot_on_disk = self.postgres.slot,
                // Postgres crashes.
                32..34 => {
                    self.postgres.slot = self.postgres.slot_on_disk;
                    self.holder = None;
                }
                // The holder freezes with unread messages in its socket, and loses the slot.
                34..38 => {
                    if let Some(mut worker) = self.holder.take() {
                        for _ in 0..5 {
                            self.send(&mut worker);
                        }
                        self.frozen.push(worker);
                    }
                }
                // A frozen worker wakes up for one step.
                38..48 if !self.frozen.is_empty() => {
                    let mut worker = self.frozen.swap_remove(self.rng.usize(..self.frozen.len()));
                    if self.step(&mut worker, false).is_ok() {
                        self.frozen.push(worker);
                    }
                }
                _ => self.run_holder(),
            }
        }
    }

    /// Lets the connector catch up without crashes, and returns the rows that a consumer sees.
    pub fn catch_up(&mut self) -> Vec<u64> {
        self.crash_percent = 0;
        for _ in 0..600 {
            self.run_holder();
        }
        self.kafka.visible.iter().map(|(row, _)| *row).collect()
    }
}
