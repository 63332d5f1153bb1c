//! Decides when to commit to Kafka and when to confirm progress to Postgres.
//!
//! The [`Committer`] is a state machine. The publisher tells it about each event that it has handed to the
//! producer, and about the time. The committer answers with actions, in a cycle of two steps:
//!
//! ```text
//! Event, Event, ...  ->  Commit(checkpoint)    commit the events and the checkpoint to Kafka
//! Saved              ->  Confirm(checkpoint)   let the slot advance to the checkpoint
//! ```
//!
//! A crash before the commit aborts both the events and the checkpoint, so the next run publishes those events.
//! A crash after the commit leaves the slot behind the checkpoint, so the next run receives those events again
//! and skips them. Either way, consumers see each event once. This depends on three rules:
//!
//! - The checkpoint in a `Commit` covers exactly the events that have been handed in so far. If it covered
//!   more, a crash would lose events. If it covered fewer, a crash would repeat them.
//! - A checkpoint never decreases, whatever positions arrive.
//! - `Confirm` carries a `D`, which is the checkpoint store's proof that the checkpoint is saved. The committer
//!   cannot create a `D`, so it cannot confirm an LSN that the store does not hold. This applies to progress
//!   without events too, which is why a slot above the checkpoint always means a gap.
//!
//! A blocked table is the exception to the first rule. The checkpoint covers its changes, and records that they are still
//! to be published. So while such a table catches up, its events advance that record, and not the checkpoint's LSN.
//!
//! In normal running, a commit does not wait for a timer. It happens as soon as the stream has nothing more to
//! deliver. So a single event is committed at once, and the events that arrive during one commit form the
//! next. The [`CommitLimits`] bound a Kafka transaction when the stream does not pause.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::checkpoint::{BlockedFrom, Checkpoint, Cursor, Observation, Transaction};
use crate::event::{Lsn, Mark, Position, SnapshotProgress};

/// How large and how old a Kafka transaction may grow.
#[derive(Clone, Copy, Debug)]
pub struct CommitLimits {
    /// Once the uncommitted events reach this size, commit at the end of the current Postgres transaction.
    pub group_bytes: usize,
    /// The same as `group_bytes`, for the age of the oldest uncommitted event.
    pub group_age: Duration,
    /// Once the uncommitted events reach this size, commit even in the middle of a Postgres transaction.
    pub split_bytes: usize,
    /// The same as `split_bytes`, for the age of the oldest uncommitted event.
    pub split_age: Duration,
    pub idle: IdlePolicy,
}

/// When to save a checkpoint if the WAL advances without any events. Until one is saved, the slot cannot
/// advance.
#[derive(Clone, Copy, Debug)]
pub enum IdlePolicy {
    /// Save once the progress has been unsaved for this long.
    Every(Duration),
    /// Save once the WAL has advanced by this much. This is for checkpoints that are stored in the same
    /// database. There, each save advances the WAL, so a timer would cause saves for ever.
    AfterWalBytes(u64),
}

/// Something that the committer must be told. `D` is the proof that a checkpoint is saved.
#[derive(Debug)]
pub enum CommitterInput<D> {
    /// This event has been handed to the producer.
    Event {
        position: Position,
        bytes: usize,
    },
    /// A batch of rows from a table snapshot has been handed to the producer.
    SnapshotRows {
        progress: Box<SnapshotProgress>,
        /// What holds once these rows are published, such as that the snapshot has ended.
        observations: Vec<Observation>,
        bytes: usize,
    },
    Mark(Mark),
    /// The inputs that follow depend on this many writes to the dead-letter tables.
    DeadLetterWrites(u64),
    /// The queue is empty, and Postgres has nothing more to send.
    CaughtUp,
    /// Commit any unsaved progress, even in the middle of a Postgres transaction.
    Flush,
    /// The time that [`Committer::deadline`] gave has come.
    Tick,
    /// The answer to [`CommitterAction::Commit`]. No other input may come between the two.
    Saved(D),
}

/// Something that the caller must do.
#[derive(Debug, PartialEq, Eq)]
pub enum CommitterAction<D> {
    /// Commit the events so far together with this checkpoint, and then send [`CommitterInput::Saved`].
    Commit(Box<Checkpoint>),
    /// Tell Postgres that the slot may advance to this saved checkpoint.
    Confirm(D),
}

#[derive(Debug)]
pub struct Committer<D> {
    /// The caller may change these at any time.
    pub limits: CommitLimits,
    /// Progress that reaches this LSN is saved at once, so that a run with `--until-caught-up` can end.
    goal: Option<Lsn>,
    /// The last checkpoint that was saved.
    durable: D,
    /// The checkpoint that a commit would save now.
    next: Checkpoint,
    /// The Postgres transaction whose `Begin` has arrived, but not its `Commit`.
    open_transaction: Option<Transaction>,
    /// The transaction of the latest `Silent` mark, until the next checkpoint covers it.
    silent_transaction: Option<Transaction>,
    /// The blocked tables whose changes this run is publishing, until the stream reaches the checkpoint.
    catching_up: BTreeSet<u32>,
    /// The position of their latest event.
    caught_up_to: Option<Position>,
    /// The events since the last commit. `None` if there are none.
    uncommitted: Option<Uncommitted>,
    /// When a `Commit` or `Idle` mark first advanced the LSN since the last commit.
    idle_since: Option<Instant>,
    /// The stream has shown that it continues the checkpoint's history. Nothing is confirmed before that,
    /// because the database may have been restored.
    is_history_verified: bool,
    commit_due: bool,
    confirm_due: bool,
}

#[derive(Debug)]
struct Uncommitted {
    /// When the first of the events was handed in.
    since: Instant,
    bytes: usize,
}

impl<D: AsRef<Checkpoint> + Clone> Committer<D> {
    /// Starts from the saved checkpoint `durable`.
    pub fn new(durable: D, limits: CommitLimits, goal: Option<Lsn>) -> Self {
        Committer {
            limits,
            goal,
            next: durable.as_ref().clone(),
            catching_up: durable.as_ref().blocked_tables.keys().copied().collect(),
            caught_up_to: None,
            durable,
            open_transaction: None,
            silent_transaction: None,
            uncommitted: None,
            idle_since: None,
            is_history_verified: false,
            commit_due: false,
            confirm_due: true,
        }
    }

    /// Processes one input. After every input, call [`Committer::poll`] until it returns `None`.
    pub fn handle(&mut self, now: Instant, input: CommitterInput<D>) {
        match input {
            CommitterInput::Event { position, bytes } => {
                self.uncommitted.get_or_insert(Uncommitted { since: now, bytes: 0 }).bytes += bytes;
                self.advance_to_event(position);
            }
            CommitterInput::SnapshotRows { progress, observations, bytes } => {
                let SnapshotProgress { position, snapshot } = *progress;
                self.next.snapshots.retain(|other| other.oid != snapshot.oid);
                self.next.snapshots.insert(0, snapshot);
                for observation in &observations {
                    self.next.record_observation(observation);
                }
                return self.handle(now, CommitterInput::Event { position, bytes });
            }
            CommitterInput::Mark(Mark::Skipped(position)) => {
                return self.handle(now, CommitterInput::Event { position, bytes: 0 });
            }
            CommitterInput::Mark(Mark::Silent(transaction)) => {
                // The stream may repeat a transaction that is older than the one which the checkpoint has.
                let last = self.next.last_silent_transaction;
                let is_repeated = transaction.commit_lsn < self.next.lsn
                    && last.is_some_and(|last| transaction.commit_lsn < last.commit_lsn);
                if !is_repeated {
                    self.silent_transaction = Some(transaction);
                }
            }
            CommitterInput::Mark(Mark::Blocked { table_oid, from }) => {
                self.catching_up.remove(&table_oid);
                self.next.revision +=
                    u32::from(self.next.blocked_tables.insert(table_oid, from) != Some(from));
            }
            CommitterInput::Mark(Mark::Unblocked { table_oid }) => {
                self.next.revision += u32::from(self.next.blocked_tables.remove(&table_oid).is_some());
            }
            CommitterInput::DeadLetterWrites(writes) => self.next.dead_letter_writes = Some(writes),
            CommitterInput::Mark(Mark::Begin(transaction)) => {
                self.open_transaction = Some(transaction);
                self.is_history_verified = true;
            }
            CommitterInput::Mark(Mark::Commit { end_lsn }) => {
                self.open_transaction = None;
                self.advance_to_lsn(now, end_lsn, false);
            }
            CommitterInput::Mark(Mark::Idle { .. }) if self.open_transaction.is_some() => {}
            CommitterInput::Mark(Mark::Idle { lsn, urgent }) => self.advance_to_lsn(now, lsn, urgent),
            CommitterInput::CaughtUp => {
                self.commit_due |= self.uncommitted.is_some() && self.open_transaction.is_none()
            }
            CommitterInput::Flush => self.commit_due |= self.has_progress(),
            CommitterInput::Tick => {}
            CommitterInput::Saved(durable) => {
                assert!(
                    durable.as_ref().rank() >= self.durable.as_ref().rank(),
                    "a checkpoint never decreases"
                );
                self.durable = durable;
                self.confirm_due = true;
            }
        }
        // A new revision is saved between two Postgres transactions, even if no event follows.
        let is_revised = self.next.revision > self.durable.as_ref().revision;
        self.commit_due |= self.is_at_limit(now) || (is_revised && self.open_transaction.is_none());
    }

    /// Edits the next checkpoint, to record something that belongs to an event, such as the first use of a
    /// topic. The edit does not cause a commit, because that event has not been handed in yet. If it raises the
    /// revision, the next input does.
    pub fn edit_next_checkpoint(&mut self, edit: impl FnOnce(&mut Checkpoint)) {
        edit(&mut self.next);
    }

    /// Returns the next action that is due.
    pub fn poll(&mut self) -> Option<CommitterAction<D>> {
        if std::mem::take(&mut self.commit_due) {
            self.record_catch_up();
            self.uncommitted = None;
            self.idle_since = None;
            return Some(CommitterAction::Commit(Box::new(self.next.clone())));
        }
        if self.is_history_verified && std::mem::take(&mut self.confirm_due) {
            return Some(CommitterAction::Confirm(self.durable.clone()));
        }
        None
    }

    /// When to send [`CommitterInput::Tick`] if nothing else arrives.
    pub fn deadline(&self) -> Option<Instant> {
        match (&self.uncommitted, self.limits.idle) {
            (Some(uncommitted), _) if self.open_transaction.is_some() => {
                Some(uncommitted.since + self.limits.split_age)
            }
            (Some(uncommitted), _) => Some(uncommitted.since + self.limits.group_age),
            (None, IdlePolicy::Every(interval)) => self.idle_since.map(|since| since + interval),
            (None, IdlePolicy::AfterWalBytes(_)) => None,
        }
    }

    /// Whether a commit now would make part of a Postgres transaction visible.
    pub fn would_split(&self) -> bool {
        let is_last_published = |transaction: Transaction| {
            (self.next.cursor.is_some() && transaction.commit_lsn == self.next.lsn)
                || self.caught_up_to.is_some_and(|position| position.commit_lsn == transaction.commit_lsn)
        };
        self.uncommitted.is_some() && self.open_transaction.is_some_and(is_last_published)
    }

    fn is_at_limit(&self, now: Instant) -> bool {
        let max_bytes =
            if self.open_transaction.is_some() { self.limits.split_bytes } else { self.limits.group_bytes };
        let is_full = self.uncommitted.as_ref().is_some_and(|events| events.bytes >= max_bytes);
        is_full || self.deadline().is_some_and(|deadline| now >= deadline)
    }

    fn has_progress(&self) -> bool {
        self.uncommitted.is_some() || self.next.rank() > self.durable.as_ref().rank()
    }

    /// Moves the tables that are catching up past the events that have been handed in.
    fn record_catch_up(&mut self) {
        let Some(reached) = self.caught_up_to.map(BlockedFrom::after) else { return };
        let tables = self.next.blocked_tables.iter_mut();
        for (_, from) in tables.filter(|(oid, from)| self.catching_up.contains(oid) && **from < reached) {
            *from = reached;
            self.next.revision += 1;
        }
    }

    /// Call this when the stream has reached the checkpoint. A table that has not been blocked again has caught up.
    fn end_catch_up(&mut self) {
        while let Some(oid) = self.catching_up.pop_first() {
            self.next.blocked_tables.remove(&oid);
            self.next.revision += 1;
        }
    }

    /// Makes the next checkpoint cover the event at `position`.
    fn advance_to_event(&mut self, position: Position) {
        if position.is_backfill() {
            let backfill = &mut self.next.backfill;
            assert!(position.index > backfill.done, "backfilled rows come once and in order");
            backfill.done = position.index;
            if backfill.remaining() == 0 {
                backfill.parts.clear();
                self.commit_due = true;
            }
        } else if self.next.covers(position) {
            let is_catching_up = !self.catching_up.is_empty() && Some(position) > self.caught_up_to;
            assert!(is_catching_up, "events come once and in order");
            self.caught_up_to = Some(position);
        } else {
            self.end_catch_up();
            self.next.lsn = position.commit_lsn;
            self.next.cursor = Some(Cursor { change_lsn: position.change_lsn, index: position.index });
            self.next.last_transaction = self.open_transaction;
        }
    }

    /// Makes the next checkpoint cover every commit below `lsn`.
    fn advance_to_lsn(&mut self, now: Instant, lsn: Lsn, urgent: bool) {
        self.is_history_verified = true;
        if lsn >= self.next.first_uncovered_commit() {
            self.end_catch_up();
        }
        if lsn > self.next.lsn {
            self.next.lsn = lsn;
            self.next.cursor = None;
            self.idle_since.get_or_insert(now);
        }
        if let Some(silent) = self.silent_transaction.take_if(|silent| silent.commit_lsn < lsn) {
            self.next.last_silent_transaction = Some(silent);
        }
        let unsaved_bytes = self.next.lsn.bytes_since(self.durable.as_ref().lsn);
        let is_far_ahead =
            matches!(self.limits.idle, IdlePolicy::AfterWalBytes(bytes) if unsaved_bytes >= bytes);
        let has_reached_goal = self.goal.take_if(|goal| self.next.lsn >= *goal).is_some();
        self.commit_due |= (urgent || is_far_ahead || has_reached_goal) && self.has_progress();
    }
}

impl AsRef<Checkpoint> for Checkpoint {
    fn as_ref(&self) -> &Checkpoint {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a script such as `begin 110; event 40; wait 5`, and returns the actions that it caused. The
    /// group limits are 100 bytes and 1 s, and the split limits are 300 bytes and 5 s.
    fn play(idle: IdlePolicy, script: &str) -> String {
        let seconds = Duration::from_secs;
        let limits = CommitLimits {
            group_bytes: 100,
            group_age: seconds(1),
            split_bytes: 300,
            split_age: seconds(5),
            idle,
        };
        let mut committer = Committer::new(crate::testing::checkpoint(100), limits, Some(Lsn(9000)));
        let mut now = Instant::now();
        let mut position = Position::default();
        let mut log = Vec::new();
        for step in script.split("; ") {
            let (command, number) = step.split_once(' ').unwrap_or((step, "0"));
            let number: u64 = number.parse().unwrap();
            let input = match command {
                "begin" => {
                    position =
                        Position { generation: 1, commit_lsn: Lsn(number), change_lsn: Lsn(1), index: 0 };
                    CommitterInput::Mark(Mark::Begin(Transaction {
                        commit_lsn: Lsn(number),
                        xid: 1,
                        commit_time_us: 0,
                    }))
                }
                "event" => {
                    position.index += 1;
                    CommitterInput::Event { position, bytes: number as usize }
                }
                "end" => CommitterInput::Mark(Mark::Commit { end_lsn: Lsn(number) }),
                "idle" | "urgent" => {
                    CommitterInput::Mark(Mark::Idle { lsn: Lsn(number), urgent: command == "urgent" })
                }
                "dry" => CommitterInput::CaughtUp,
                "flush" => CommitterInput::Flush,
                _ => {
                    now += seconds(number);
                    CommitterInput::Tick
                }
            };
            committer.handle(now, input);
            while let Some(action) = committer.poll() {
                match action {
                    CommitterAction::Commit(checkpoint) => {
                        let cursor =
                            checkpoint.cursor.map_or(String::new(), |cursor| format!("+{}", cursor.index));
                        log.push(format!("commit {}{cursor}", checkpoint.lsn.0));
                        committer.handle(now, CommitterInput::Saved(*checkpoint));
                    }
                    CommitterAction::Confirm(checkpoint) => log.push(format!("confirm {}", checkpoint.lsn.0)),
                }
            }
        }
        log.join("; ")
    }

    #[test]
    fn a_commit_happens_when_caught_up_or_at_a_limit() {
        for (script, expected) in [
            ("begin 110; event 1; end 120", ""),
            ("begin 110; event 1; end 120; dry", "; commit 120; confirm 120"),
            ("begin 110; event 1; dry; wait 4; idle 500", ""),
            ("begin 110; event 1; end 120; wait 1", "; commit 120; confirm 120"),
            (
                "begin 110; event 60; end 120; begin 120; event 60; event 60; end 130",
                "; commit 130; confirm 130",
            ),
            ("begin 110; event 200; event 200; event 1", "; commit 110+2; confirm 110"),
            (
                "begin 110; event 1; wait 5; end 120; wait 10",
                "; commit 110+1; confirm 110; commit 120; confirm 120",
            ),
            ("begin 110; event 1; flush; flush", "; commit 110+1; confirm 110"),
            ("idle 150; dry; wait 9", ""),
            ("idle 150; wait 9; idle 160; wait 1; wait 100", "; commit 160; confirm 160"),
            ("idle 100; urgent 150; urgent 150", "; commit 150; confirm 150"),
            ("idle 100; urgent 50; wait 100", ""),
            ("idle 8999; idle 9000; idle 9001", "; commit 9000; confirm 9000"),
        ] {
            assert_eq!(
                play(IdlePolicy::Every(Duration::from_secs(10)), script),
                format!("confirm 100{expected}"),
                "{script}"
            );
        }
    }

    #[test]
    fn a_blocked_table_keeps_the_slot_back_until_it_has_caught_up() {
        let at =
            |commit, index| Position { generation: 1, commit_lsn: Lsn(commit), change_lsn: Lsn(1), index };
        let blocked = |table_oid, commit| Mark::Blocked { table_oid, from: BlockedFrom::at(at(commit, 0)) };
        let event = |commit| CommitterInput::Event { position: at(commit, 0), bytes: 1 };
        let idle = |lsn| CommitterInput::Mark(Mark::Idle { lsn: Lsn(lsn), urgent: false });
        let run = |start: Checkpoint, inputs: Vec<CommitterInput<Checkpoint>>| {
            let hour = Duration::from_secs(3600);
            let idle = IdlePolicy::Every(hour);
            let limits =
                CommitLimits { group_bytes: 99, group_age: hour, split_bytes: 99, split_age: hour, idle };
            let mut committer = Committer::new(start.clone(), limits, None);
            for input in inputs.into_iter().chain([CommitterInput::Flush]) {
                committer.handle(Instant::now(), input);
            }
            let Some(CommitterAction::Commit(next)) = committer.poll() else { panic!("no commit") };
            assert!(next.rank() > start.rank());
            *next
        };
        let marks = [blocked(7, 110), blocked(8, 130)].map(CommitterInput::Mark);
        let both =
            run(crate::testing::checkpoint(100), marks.into_iter().chain([event(150), idle(200)]).collect());
        assert_eq!([both.oldest_needed_lsn(), both.lsn], [Lsn(110), Lsn(200)]);

        let partly = run(both.clone(), vec![event(110), event(120)]);
        let expected = [(7, BlockedFrom::at(at(120, 1))), (8, BlockedFrom::at(at(130, 0)))];
        assert_eq!(partly.blocked_tables, expected.into());

        let one = run(partly, vec![CommitterInput::Mark(blocked(8, 130)), event(140), idle(200)]);
        assert_eq!(one.blocked_tables, [(8, BlockedFrom::at(at(130, 0)))].into());
        assert_eq!(run(both, vec![event(110), event(130), event(210)]).oldest_needed_lsn(), Lsn(210));
    }

    #[test]
    fn nothing_is_confirmed_before_the_stream_has_verified_the_history() {
        assert_eq!(play(IdlePolicy::Every(Duration::from_secs(10)), "wait 100; dry; flush"), "");
    }

    #[test]
    fn a_store_in_postgres_does_not_save_again_because_of_its_own_writes() {
        let script = "idle 150; wait 1000; idle 1100; idle 1150; wait 1000";
        assert_eq!(play(IdlePolicy::AfterWalBytes(1000), script), "confirm 100; commit 1100; confirm 1100");
    }
}
