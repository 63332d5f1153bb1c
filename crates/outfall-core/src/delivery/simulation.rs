//! A seeded simulation of `resume`, `Overlap` and the `Committer` against models of Postgres and
//! Kafka. Every action can be cut short by a crash, before or after its effect. Instances freeze
//! and wake with stale data, the slot rewinds, and transactions interleave and share LSNs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;
use crate::checkpoint::{BackfillPart, Checkpoint, Stage, Transaction};
use crate::event::{Lsn, Mark, Position};
use crate::fault::{Code, Fault};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    ExactlyOnce,
    AtLeastOnce,
    /// Breaks the protocol on purpose: a new instance does not fence the old one.
    Unfenced,
}

#[derive(Clone)]
struct Committed {
    transaction: Transaction,
    end_lsn: Lsn,
    /// Change LSN, index and the row's unique number.
    rows: Vec<(Lsn, u64, u64)>,
}

#[derive(Clone, Default)]
struct Postgres {
    wal_end: u64,
    open: Vec<Vec<(Lsn, u64, u64)>>,
    committed: Vec<Committed>,
    slot: Option<Lsn>,
    /// Where the slot falls back to in a crash.
    slot_on_disk: Option<Lsn>,
}

#[derive(Default)]
struct Kafka {
    epoch: u32,
    visible: Vec<(u64, Position)>,
    checkpoint: Option<Checkpoint>,
}

enum Wire {
    Begin(Transaction),
    Row(Position, u64),
    Commit(Lsn),
    Keepalive(Lsn, bool),
}

/// An instance that holds, or believes that it holds, the slot.
struct Instance {
    slot_lsn: Lsn,
    sent_lsn: Lsn,
    socket: VecDeque<Wire>,
    run: Option<Run>,
}

struct Run {
    epoch: u32,
    overlap: Overlap,
    committer: Committer<Checkpoint>,
    backfill: VecDeque<(u64, Position)>,
    begin: Option<Transaction>,
    has_events: bool,
    uncommitted: Vec<(u64, Position)>,
}

enum End {
    Crash,
    Stop(Fault),
}

impl From<Fault> for End {
    fn from(fault: Fault) -> End {
        End::Stop(fault)
    }
}

struct World {
    rng: Rng,
    mode: Mode,
    crash_percent: u8,
    now: Instant,
    rows_made: u64,
    postgres: Postgres,
    kafka: Kafka,
    holder: Option<Instance>,
    frozen: Vec<Instance>,
    stop: Option<Fault>,
}

impl World {
    fn new(seed: u64, mode: Mode) -> World {
        let postgres = Postgres { wal_end: 10, ..Postgres::default() };
        let (rng, now, kafka) = (Rng::with_seed(seed), Instant::now(), Kafka::default());
        World {
            rng,
            mode,
            crash_percent: 8,
            now,
            rows_made: 0,
            postgres,
            kafka,
            holder: None,
            frozen: Vec::new(),
            stop: None,
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(0..100) < percent
    }

    fn may_crash(&mut self) -> Result<(), End> {
        if self.chance(self.crash_percent) { Err(End::Crash) } else { Ok(()) }
    }

    fn write(&mut self) {
        let pg = &mut self.postgres;
        if pg.open.len() < 3 {
            pg.open.push(Vec::new());
        }
        let (which, lsn) = (self.rng.usize(..pg.open.len()), Lsn(pg.wal_end));
        pg.wal_end += 1;
        match self.rng.u8(0..10) {
            0 => drop(pg.open.remove(which)),
            1..=4 => {
                self.rows_made += 1;
                let transaction =
                    Transaction { commit_lsn: lsn, xid: which as u32, commit_time_us: self.rows_made as i64 };
                pg.committed.push(Committed {
                    transaction,
                    end_lsn: Lsn(pg.wal_end),
                    rows: pg.open.remove(which),
                });
            }
            _ => {
                for index in 0..self.rng.u64(1..6) {
                    self.rows_made += 1;
                    pg.open[which].push((lsn, index, self.rows_made));
                }
            }
        }
    }

    fn rows_below(&self, lsn: Lsn) -> Vec<u64> {
        let below = self.postgres.committed.iter().filter(|committed| committed.transaction.commit_lsn < lsn);
        below.flat_map(|committed| committed.rows.iter().map(|row| row.2)).collect()
    }

    fn facts(&self, slot: Option<Lsn>) -> StartFacts {
        let Checkpoint { source, publication, tables, .. } = crate::testing::checkpoint(0);
        let slot = slot.map(|confirmed_lsn| Slot { confirmed_lsn, invalidated: None });
        let (wal_end, checkpoint) = (Lsn(self.postgres.wal_end), self.kafka.checkpoint.clone());
        StartFacts {
            has_run_before: false,
            claimant: Default::default(),
            sources: Default::default(),
            topic_ids: Default::default(),
            adopts_slot: false,
            table_publication: None,
            apart: 0..0,
            letter_writes: 0,
            source,
            history: Vec::new(),
            wal_end,
            slot,
            publication: Some(publication),
            tables,
            checkpoint,
        }
    }

    fn save(&mut self, epoch: u32, events: Vec<(u64, Position)>, checkpoint: &Checkpoint) -> Result<(), End> {
        self.may_crash()?;
        let is_highest =
            self.kafka.checkpoint.as_ref().is_none_or(|stored| checkpoint.rank() >= stored.rank());
        if self.mode == Mode::ExactlyOnce {
            if epoch != self.kafka.epoch {
                return Err(End::Crash);
            }
            assert!(is_highest, "the checkpoint decreased");
        }
        self.kafka.visible.extend(events);
        if is_highest {
            self.kafka.checkpoint = Some(checkpoint.clone());
        }
        self.may_crash()
    }

    fn first_start(&mut self) -> Result<(), End> {
        self.kafka.epoch += 1;
        let StartPlan::Fresh { revision } = resume(&self.facts(None))? else {
            panic!("only a fresh plan needs no slot")
        };
        let lsn = Lsn(self.postgres.wal_end);
        let mut checkpoint =
            Checkpoint { revision, stage: Stage::Provisional, ..crate::testing::checkpoint(lsn.0) };
        let (table, last_number) = (checkpoint.tables[0].name.clone(), self.rows_below(lsn).len() as u64);
        if last_number > 0 {
            let part = BackfillPart {
                table_oid: 20,
                table,
                columns: Vec::new(),
                key: Vec::new(),
                snapshot_lsn: lsn,
                snapshot_time_ms: 0,
                last_number,
            };
            checkpoint.backfill.parts.push(part);
        }
        self.save(self.kafka.epoch, Vec::new(), &checkpoint)?;
        (self.postgres.slot, self.postgres.slot_on_disk) = (Some(lsn), Some(lsn));
        Ok(())
    }

    fn start(&mut self, slot_lsn: Lsn) -> Result<Run, End> {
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
        let limits = Limits {
            group_bytes: self.rng.usize(1..8),
            group_age: seconds(1),
            split_bytes: self.rng.usize(3..12),
            split_age: seconds(5),
            idle: if self.rng.bool() { IdlePolicy::Every(seconds(10)) } else { IdlePolicy::AfterWalBytes(5) },
        };
        let (overlap, committer) =
            (Overlap::new(&checkpoint, slot_lsn), Committer::new(checkpoint, limits, None));
        Ok(Run {
            epoch: self.kafka.epoch,
            overlap,
            committer,
            backfill,
            begin: None,
            has_events: false,
            uncommitted: Vec::new(),
        })
    }

    /// The walsender sends the next transaction, or a keepalive, which may lie below the slot.
    fn send(&mut self, instance: &mut Instance) {
        let next = self
            .postgres
            .committed
            .iter()
            .find(|committed| committed.transaction.commit_lsn >= instance.sent_lsn)
            .cloned();
        match next {
            Some(Committed { transaction, end_lsn, rows }) if self.chance(80) => {
                instance.socket.push_back(Wire::Begin(transaction));
                for (change_lsn, index, row) in rows {
                    let position =
                        Position { generation: 1, commit_lsn: transaction.commit_lsn, change_lsn, index };
                    instance.socket.push_back(Wire::Row(position, row));
                }
                instance.socket.push_back(Wire::Commit(end_lsn));
                instance.sent_lsn = end_lsn;
            }
            _ => {
                let limit = next.map_or(self.postgres.wal_end, |next| next.transaction.commit_lsn.0);
                let lsn = if self.chance(80) { limit } else { self.rng.u64(..=limit) };
                instance.socket.push_back(Wire::Keepalive(Lsn(lsn), self.chance(20)));
            }
        }
    }

    fn step(&mut self, instance: &mut Instance, connected: bool) -> Result<(), End> {
        if connected {
            self.send(instance);
        }
        let Some(run) = &mut instance.run else {
            instance.run = Some(self.start(instance.slot_lsn)?);
            return Ok(());
        };
        for _ in 0..self.rng.usize(1..8) {
            if let Some((row, position)) = run.backfill.pop_front() {
                self.produce(run, row, position, connected)?;
            } else if let Some(wire) = instance.socket.pop_front() {
                self.read(run, wire, connected)?;
            }
        }
        self.now += Duration::from_millis(self.rng.u64(..2000));
        self.feed(run, if instance.socket.is_empty() { Input::Dry } else { Input::Tick }, connected)
    }

    fn read(&mut self, run: &mut Run, wire: Wire, connected: bool) -> Result<(), End> {
        match wire {
            Wire::Begin(transaction) => {
                run.overlap.begin(transaction)?;
                run.begin = Some(transaction);
            }
            Wire::Row(position, row) if run.overlap.is_new(position)? => {
                if let Some(transaction) = run.begin.take() {
                    self.feed(run, Input::Mark(Mark::Begin(transaction)), connected)?;
                }
                run.has_events = true;
                self.produce(run, row, position, connected)?;
            }
            Wire::Commit(end_lsn) if std::mem::take(&mut run.has_events) => {
                self.feed(run, Input::Mark(Mark::Commit { end_lsn }), connected)?
            }
            Wire::Commit(lsn) if run.overlap.reach(lsn)? => {
                self.feed(run, Input::Mark(Mark::Idle { lsn, urgent: false }), connected)?
            }
            Wire::Keepalive(lsn, urgent) if run.overlap.reach(lsn)? => {
                self.feed(run, Input::Mark(Mark::Idle { lsn, urgent }), connected)?
            }
            _ => {}
        }
        Ok(())
    }

    fn produce(&mut self, run: &mut Run, row: u64, position: Position, connected: bool) -> Result<(), End> {
        let log = if self.mode == Mode::AtLeastOnce { &mut self.kafka.visible } else { &mut run.uncommitted };
        log.push((row, position));
        self.feed(run, Input::Event { position, bytes: 1 }, connected)
    }

    fn feed(&mut self, run: &mut Run, input: Input<Checkpoint>, connected: bool) -> Result<(), End> {
        run.committer.handle(self.now, input);
        while let Some(action) = run.committer.poll() {
            match action {
                Action::Commit(checkpoint) => {
                    self.save(run.epoch, std::mem::take(&mut run.uncommitted), &checkpoint)?;
                    run.committer.handle(self.now, Input::Saved(*checkpoint));
                }
                Action::Confirm(checkpoint) if connected => {
                    self.postgres.slot = self.postgres.slot.max(Some(checkpoint.lsn));
                    assert!(
                        self.postgres.slot <= self.kafka.checkpoint.as_ref().map(|stored| stored.lsn),
                        "the slot passed the checkpoint"
                    );
                    self.may_crash()?;
                }
                Action::Confirm(_) => {}
            }
        }
        Ok(())
    }

    fn run_holder(&mut self) {
        let result = match (self.holder.take(), self.postgres.slot) {
            (Some(mut instance), _) => self.step(&mut instance, true).map(|()| Some(instance)),
            (None, Some(slot_lsn)) => {
                Ok(Some(Instance { slot_lsn, sent_lsn: slot_lsn, socket: VecDeque::new(), run: None }))
            }
            (None, None) => self.first_start().map(|()| None),
        };
        match result {
            Ok(holder) => self.holder = holder,
            Err(End::Stop(fault)) => self.stop = Some(fault),
            Err(End::Crash) => {}
        }
    }

    fn churn(&mut self, steps: usize) {
        for _ in 0..steps {
            match self.rng.u8(0..100) {
                0..30 => self.write(),
                30..32 => self.postgres.slot_on_disk = self.postgres.slot,
                32..34 => (self.postgres.slot, self.holder) = (self.postgres.slot_on_disk, None),
                34..38 => {
                    if let Some(mut instance) = self.holder.take() {
                        (0..5).for_each(|_| self.send(&mut instance));
                        self.frozen.push(instance);
                    }
                }
                38..48 if !self.frozen.is_empty() => {
                    let mut instance = self.frozen.swap_remove(self.rng.usize(..self.frozen.len()));
                    if self.step(&mut instance, false).is_ok() {
                        self.frozen.push(instance);
                    }
                }
                _ => self.run_holder(),
            }
        }
    }

    /// Lets the connector catch up in peace, and returns the rows that a consumer sees.
    fn settle(&mut self) -> Vec<u64> {
        self.crash_percent = 0;
        (0..600).for_each(|_| self.run_holder());
        self.kafka.visible.iter().map(|(row, _)| *row).collect()
    }
}

fn simulate(seed: u64, mode: Mode) -> (World, Vec<u64>, Vec<u64>) {
    let mut world = World::new(seed, mode);
    (0..seed % 20).for_each(|_| world.write());
    world.churn(400);
    let (seen, committed) = (world.settle(), world.rows_below(Lsn(u64::MAX)));
    (world, seen, committed)
}

#[test]
fn every_row_is_visible_once_and_in_commit_order() {
    for seed in 0..1000 {
        let (world, seen, committed) = simulate(seed, Mode::ExactlyOnce);
        assert_eq!((world.stop, seen), (None, committed), "seed {seed}");
        assert!(world.kafka.visible.is_sorted_by(|a, b| a.1 < b.1), "seed {seed}: positions must rise");
    }
}

#[test]
fn at_least_once_loses_nothing_and_repeats_with_the_same_position() {
    let mut repeats = 0;
    for seed in 0..500 {
        let (mut world, seen, committed) = simulate(seed, Mode::AtLeastOnce);
        let mut known = std::collections::HashSet::new();
        world.kafka.visible.retain(|event| known.insert(*event));
        let first_arrivals: Vec<_> = world.kafka.visible.iter().map(|(row, _)| *row).collect();
        repeats += seen.len() - first_arrivals.len();
        assert_eq!((world.stop, first_arrivals), (None, committed), "seed {seed}");
    }
    assert!(repeats > 0, "the crashes never caused a repeat");
}

#[test]
fn the_simulation_notices_when_fencing_is_left_out() {
    assert!(
        (0..100).map(|seed| simulate(seed, Mode::Unfenced)).any(|(_, seen, committed)| seen != committed)
    );
}

#[test]
fn a_restored_disk_copy_stops_the_connector_or_loses_nothing() {
    let mut stops = 0;
    for seed in 0..500 {
        let mut world = World::new(seed, Mode::ExactlyOnce);
        world.churn(100);
        let copy = Postgres { open: Vec::new(), ..world.postgres.clone() };
        world.churn(seed as usize % 100);
        (world.postgres, world.holder, world.frozen) = (copy, None, Vec::new());
        (0..world.rng.usize(..60)).for_each(|_| world.write());
        let seen = world.settle();
        match &world.stop {
            Some(fault) => {
                assert!(matches!(fault.code, Code::Restored | Code::SlotLost), "seed {seed}: {fault}");
                stops += 1;
            }
            None => assert_eq!(seen, world.rows_below(Lsn(u64::MAX)), "seed {seed}"),
        }
    }
    assert!(stops > 100, "only {stops} restores mattered");
}
