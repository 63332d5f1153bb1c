//! Decides when to commit to Kafka and when to confirm to Postgres.
//!
//! It sees positions and sizes, never payloads, and is told the time. Three rules keep it safe:
//!
//! - The checkpoint in a `Commit` covers exactly the events handed in so far.
//! - A checkpoint never decreases, whatever positions arrive.
//! - `Confirm` carries the store's own proof `D` that a checkpoint is saved, so Postgres cannot be
//!   told of a position that Kafka does not hold. That goes for idle progress too, which is why a
//!   slot above the checkpoint always means a gap.
//!
//! There is no commit timer in normal running. A commit happens when the stream runs dry, so a lone
//! event waits for nothing, and whatever arrives during one commit forms the next.

use std::time::{Duration, Instant};

use crate::checkpoint::{Checkpoint, Cursor, Transaction};
use crate::event::{BackfillProgress, Lsn, Mark, Position};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Past either of these, commit at the end of the Postgres transaction.
    pub group_bytes: usize,
    pub group_age: Duration,
    /// Past either of these, commit in the middle of it.
    pub split_bytes: usize,
    pub split_age: Duration,
    pub idle: IdlePolicy,
}

/// When progress without events is worth a checkpoint.
#[derive(Clone, Copy, Debug)]
pub enum IdlePolicy {
    Every(Duration),
    /// For a store in the same database, where each save is itself progress and a timer would
    /// never come to rest.
    AfterWalBytes(u64),
}

#[derive(Debug)]
pub enum Input<D> {
    /// This event has been handed to the producer.
    Event {
        position: Position,
        bytes: usize,
    },
    /// These rows of a snapshot have all been handed to the producer.
    Rows {
        progress: Box<BackfillProgress>,
        bytes: usize,
    },
    Mark(Mark),
    /// What follows rests on this many writes of dead letters.
    LetterWrites(u64),
    /// Nothing waits in the queue, and Postgres has nothing more.
    Dry,
    /// Commit what there is, even in the middle of a transaction.
    Flush,
    /// The deadline has come.
    Tick,
    /// The answer to `Commit`. No other input may come between the two.
    Saved(D),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action<D> {
    Commit(Box<Checkpoint>),
    Confirm(D),
}

#[derive(Debug)]
pub struct Committer<D> {
    limits: Limits,
    /// Progress that reaches this is saved at once.
    goal: Option<Lsn>,
    durable: D,
    /// What a commit would save now.
    next: Checkpoint,
    /// The Postgres transaction that is part-way in.
    open: Option<Transaction>,
    /// The events since the last commit.
    group: Option<Group>,
    idle_since: Option<Instant>,
    /// The stream has shown that it continues the checkpoint's history.
    verified: bool,
    commit_due: bool,
    confirm_due: bool,
}

#[derive(Debug)]
struct Group {
    since: Instant,
    bytes: usize,
}

impl<D: AsRef<Checkpoint> + Clone> Committer<D> {
    pub fn new(durable: D, limits: Limits, goal: Option<Lsn>) -> Self {
        Committer {
            limits,
            goal,
            next: durable.as_ref().clone(),
            durable,
            open: None,
            group: None,
            idle_since: None,
            verified: false,
            commit_due: false,
            confirm_due: true,
        }
    }

    /// Call [`Committer::poll`] until it is empty after every input.
    pub fn handle(&mut self, now: Instant, input: Input<D>) {
        match input {
            Input::Event { position, bytes } => {
                self.group.get_or_insert(Group { since: now, bytes: 0 }).bytes += bytes;
                self.pass_event(position);
            }
            Input::Rows { progress, bytes } => {
                let BackfillProgress { position, snapshot, is_finished } = *progress;
                self.next.snapshots.retain(|known| known.oid != snapshot.oid);
                self.next.snapshots.splice(..0, (!is_finished).then_some(snapshot));
                self.commit_due |= is_finished && self.next.snapshots.is_empty();
                return self.handle(now, Input::Event { position, bytes });
            }
            Input::Mark(Mark::Passed(position)) => {
                return self.handle(now, Input::Event { position, bytes: 0 });
            }
            Input::LetterWrites(writes) => self.next.letter_writes = Some(writes),
            Input::Mark(Mark::Begin(transaction)) => {
                self.open = Some(transaction);
                self.verified = true;
            }
            Input::Mark(Mark::Commit { end_lsn }) => {
                self.open = None;
                self.pass_lsn(now, end_lsn, false);
            }
            Input::Mark(Mark::Idle { .. }) if self.open.is_some() => {}
            Input::Mark(Mark::Idle { lsn, urgent }) => self.pass_lsn(now, lsn, urgent),
            Input::Dry => self.commit_due |= self.group.is_some() && self.open.is_none(),
            Input::Flush => self.commit_due |= self.has_progress(),
            Input::Tick => {}
            Input::Saved(durable) => {
                assert!(
                    durable.as_ref().rank() >= self.durable.as_ref().rank(),
                    "a checkpoint never decreases"
                );
                self.durable = durable;
                self.confirm_due = true;
            }
        }
        let limit_bytes = if self.open.is_some() { self.limits.split_bytes } else { self.limits.group_bytes };
        self.commit_due |= self.group.as_ref().is_some_and(|group| group.bytes >= limit_bytes)
            || self.deadline().is_some_and(|deadline| now >= deadline);
    }

    /// Notes something in the next checkpoint that goes with an event, such as a topic's first use. This causes
    /// no commit, since that event is not yet counted.
    pub fn amend(&mut self, edit: impl FnOnce(&mut Checkpoint)) {
        edit(&mut self.next);
    }

    pub fn poll(&mut self) -> Option<Action<D>> {
        if std::mem::take(&mut self.commit_due) {
            (self.group, self.idle_since) = (None, None);
            return Some(Action::Commit(Box::new(self.next.clone())));
        }
        (self.verified && std::mem::take(&mut self.confirm_due))
            .then(|| Action::Confirm(self.durable.clone()))
    }

    /// When to send [`Input::Tick`] if nothing else arrives.
    pub fn deadline(&self) -> Option<Instant> {
        match (&self.group, self.limits.idle) {
            (Some(group), _) if self.open.is_some() => Some(group.since + self.limits.split_age),
            (Some(group), _) => Some(group.since + self.limits.group_age),
            (None, IdlePolicy::Every(interval)) => self.idle_since.map(|since| since + interval),
            (None, IdlePolicy::AfterWalBytes(_)) => None,
        }
    }

    /// Whether a commit now would make part of a Postgres transaction visible.
    pub fn would_split(&self) -> bool {
        self.group.is_some()
            && self.next.cursor.is_some()
            && self.open.is_some_and(|open| open.commit_lsn == self.next.lsn)
    }

    fn has_progress(&self) -> bool {
        self.next.rank() > self.durable.as_ref().rank()
    }

    fn pass_event(&mut self, position: Position) {
        if position.is_backfill() {
            let backfill = &mut self.next.backfill;
            assert!(position.index > backfill.done, "backfilled rows come once and in order");
            backfill.done = position.index;
            if backfill.remaining() == 0 {
                backfill.parts.clear();
                self.commit_due = true;
            }
        } else {
            assert!(!self.next.covers(position), "events come once and in order");
            self.next.lsn = position.commit_lsn;
            self.next.cursor = Some(Cursor { change_lsn: position.change_lsn, index: position.index });
            self.next.last_transaction = self.open;
        }
    }

    fn pass_lsn(&mut self, now: Instant, lsn: Lsn, urgent: bool) {
        self.verified = true;
        if lsn > self.next.lsn {
            (self.next.lsn, self.next.cursor) = (lsn, None);
            self.idle_since.get_or_insert(now);
        }
        let unsaved_bytes = self.next.lsn.bytes_since(self.durable.as_ref().lsn);
        let is_far = matches!(self.limits.idle, IdlePolicy::AfterWalBytes(bytes) if unsaved_bytes >= bytes);
        let is_goal = self.goal.take_if(|goal| self.next.lsn >= *goal).is_some();
        self.commit_due |= (urgent || is_far || is_goal) && self.has_progress();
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

    /// Plays a script such as `begin 110; event 40; wait 5` and returns what it caused. The limits
    /// are 100 bytes or 1 s for a group, and 300 bytes or 5 s for a split.
    fn play(idle: IdlePolicy, script: &str) -> String {
        let seconds = Duration::from_secs;
        let limits =
            Limits { group_bytes: 100, group_age: seconds(1), split_bytes: 300, split_age: seconds(5), idle };
        let mut committer = Committer::new(crate::testing::checkpoint(100), limits, Some(Lsn(9000)));
        let (mut now, mut position, mut log) = (Instant::now(), Position::default(), Vec::new());
        for step in script.split("; ") {
            let (word, number) =
                step.split_once(' ').map_or((step, 0), |(word, number)| (word, number.parse().unwrap()));
            let input = match word {
                "begin" => {
                    position =
                        Position { generation: 1, commit_lsn: Lsn(number), change_lsn: Lsn(1), index: 0 };
                    Input::Mark(Mark::Begin(Transaction {
                        commit_lsn: Lsn(number),
                        xid: 1,
                        commit_time_us: 0,
                    }))
                }
                "event" => {
                    position.index += 1;
                    Input::Event { position, bytes: number as usize }
                }
                "end" => Input::Mark(Mark::Commit { end_lsn: Lsn(number) }),
                "idle" | "urgent" => Input::Mark(Mark::Idle { lsn: Lsn(number), urgent: word == "urgent" }),
                "dry" => Input::Dry,
                "flush" => Input::Flush,
                _ => {
                    now += seconds(number);
                    Input::Tick
                }
            };
            committer.handle(now, input);
            while let Some(action) = committer.poll() {
                match action {
                    Action::Commit(checkpoint) => {
                        let cursor =
                            checkpoint.cursor.map_or(String::new(), |cursor| format!("+{}", cursor.index));
                        log.push(format!("commit {}{cursor}", checkpoint.lsn.0));
                        committer.handle(now, Input::Saved(*checkpoint));
                    }
                    Action::Confirm(checkpoint) => log.push(format!("confirm {}", checkpoint.lsn.0)),
                }
            }
        }
        log.join("; ")
    }

    #[test]
    fn commits_come_when_dry_or_at_a_limit() {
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
    fn nothing_is_confirmed_before_the_stream_has_spoken() {
        assert_eq!(play(IdlePolicy::Every(Duration::from_secs(10)), "wait 100; dry; flush"), "");
    }

    #[test]
    fn a_store_in_postgres_does_not_chase_its_own_writes() {
        let script = "idle 150; wait 1000; idle 1100; idle 1150; wait 1000";
        assert_eq!(play(IdlePolicy::AfterWalBytes(1000), script), "confirm 100; commit 1100; confirm 1100");
    }
}
