//! Skips and checks the WAL between the slot and the checkpoint, which Postgres sends a second time.
//!
//! Skipping this overlap unchecked would lose events after a restore from a disk copy. The cluster and the
//! timeline then look the same as before, but new commits reuse the old LSNs. So the overlap must look as it
//! did the first time:
//!
//! - If the checkpoint's last transaction lies within the overlap, that same transaction must arrive again.
//! - There must be no event between that transaction and the checkpoint.
//!
//! A change of an ordinary table or a WAL message is not always an event, and whether it is depends on settings that may
//! have been edited since. So the checkpoint also has the last *silent* transaction, in which such a change produced no
//! record. Such changes are skipped up to that transaction, provided that it then arrives too.
//!
//! No LSN counts as progress until the stream has reached the checkpoint.

use crate::checkpoint::{Checkpoint, Transaction};
use crate::event::{Lsn, Position};
use crate::fault::{Code, Fault};

#[derive(Debug)]
pub struct Overlap {
    checkpoint: Checkpoint,
    /// The checkpoint's last transaction, until the stream has delivered it again.
    expected: Option<Transaction>,
    /// The checkpoint's last silent transaction, until the stream has delivered it again. It becomes the expected one once
    /// a change has been skipped because of it.
    silent: Option<Transaction>,
}

impl Overlap {
    pub fn new(checkpoint: &Checkpoint, slot_lsn: Lsn) -> Overlap {
        let expected = checkpoint.last_transaction.filter(|last| last.commit_lsn >= slot_lsn);
        Overlap { checkpoint: checkpoint.clone(), expected, silent: checkpoint.last_silent_transaction }
    }

    /// Checks a transaction that the stream begins. Fails if it takes the place of the checkpoint's last
    /// transaction, or comes after that place.
    pub fn check_transaction(&mut self, transaction: Transaction) -> Result<(), Fault> {
        self.silent.take_if(|silent| *silent == transaction);
        match self.expected {
            Some(expected) if expected == transaction => self.expected = None,
            Some(expected) if expected.commit_lsn <= transaction.commit_lsn => {
                return Err(self.restored_fault());
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the event at `position` is still to be published. Fails if the checkpoint covers the event,
    /// but no earlier run can have seen it.
    pub fn is_new(&self, position: Position) -> Result<bool, Fault> {
        if !self.checkpoint.covers(position) {
            return Ok(true);
        }
        match self.checkpoint.last_transaction {
            Some(last) if position.commit_lsn <= last.commit_lsn => Ok(false),
            _ => Err(self.restored_fault()),
        }
    }

    /// Like [`Overlap::is_new`], for a change that an earlier run may have passed without a record.
    pub fn is_new_change(&mut self, position: Position) -> Result<bool, Fault> {
        let last_silent = self.checkpoint.last_silent_transaction;
        match self.is_new(position) {
            Err(_) if last_silent.is_some_and(|silent| position.commit_lsn <= silent.commit_lsn) => {
                self.expected = self.silent;
                // A transaction that has the silent one's place must be that transaction.
                match self.silent {
                    Some(silent) if silent.commit_lsn == position.commit_lsn => Err(self.restored_fault()),
                    _ => Ok(false),
                }
            }
            result => result,
        }
    }

    /// Call this when the stream has delivered every commit below `lsn`. Returns whether the stream has left
    /// the overlap, so that `lsn` counts as progress. Fails if the checkpoint's last transaction did not
    /// arrive.
    pub fn is_progress(&self, lsn: Lsn) -> Result<bool, Fault> {
        match self.expected {
            Some(expected) if expected.commit_lsn < lsn => Err(self.restored_fault()),
            Some(_) => Ok(false),
            None => Ok(lsn >= self.checkpoint.lsn),
        }
    }

    fn restored_fault(&self) -> Fault {
        let cause = format!(
            "the WAL before the checkpoint at {} holds other transactions than those that were published, \
             so the database was restored from an older copy",
            self.checkpoint.lsn
        );
        Fault::gap(Code::Restored, cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST: Transaction = Transaction { commit_lsn: Lsn(80), xid: 7, commit_time_us: 1 };

    fn overlap(slot: u64) -> Overlap {
        Overlap::new(
            &Checkpoint { last_transaction: Some(LAST), ..crate::testing::checkpoint(100) },
            Lsn(slot),
        )
    }

    fn at(commit: u64) -> Position {
        Position { generation: 1, commit_lsn: Lsn(commit), change_lsn: Lsn(1), index: 0 }
    }

    #[test]
    fn the_same_history_is_skipped_and_then_counts_as_progress() {
        let mut overlap = overlap(50);
        assert_eq!(overlap.is_new(at(60)), Ok(false));
        assert_eq!(overlap.is_progress(Lsn(80)), Ok(false));
        assert_eq!(overlap.check_transaction(LAST), Ok(()));
        assert_eq!(overlap.is_new(at(80)), Ok(false));
        assert_eq!(overlap.is_progress(Lsn(99)), Ok(false));
        assert_eq!(overlap.is_progress(Lsn(100)), Ok(true));
        assert_eq!(overlap.is_new(at(100)), Ok(true));
    }

    #[test]
    fn changes_without_records_are_skipped_only_if_the_last_of_them_arrives_again() {
        let silent = Transaction { commit_lsn: Lsn(90), xid: 9, commit_time_us: 2 };
        let checkpoint = Checkpoint { last_silent_transaction: Some(silent), ..overlap(0).checkpoint };
        let after_a_skipped_change = || {
            let mut overlap = Overlap::new(&checkpoint, Lsn(81));
            assert_eq!(overlap.is_new_change(at(85)), Ok(false));
            overlap
        };
        let mut same = after_a_skipped_change();
        assert_eq!(same.check_transaction(silent), Ok(()));
        assert_eq!(same.is_new_change(at(90)), Ok(false));
        assert!(same.is_new_change(at(95)).is_err());
        assert_eq!(same.is_progress(Lsn(100)), Ok(true));

        let other = Transaction { xid: 10, ..silent };
        assert!(after_a_skipped_change().check_transaction(other).is_err());
        assert!(after_a_skipped_change().is_progress(Lsn(100)).is_err());
        assert!(after_a_skipped_change().is_new(at(86)).is_err(), "an outbox's row is always an event");
        let mut restored = Overlap::new(&checkpoint, Lsn(81));
        assert_eq!(restored.check_transaction(other), Ok(()));
        assert!(restored.is_new_change(at(90)).is_err());

        // After a failover, the silent transaction may be gone. That loses nothing.
        assert_eq!(Overlap::new(&checkpoint, Lsn(81)).is_progress(Lsn(100)), Ok(true));
    }

    #[test]
    fn another_history_is_a_restore() {
        assert!(overlap(50).check_transaction(Transaction { commit_time_us: 2, ..LAST }).is_err());
        assert!(overlap(50).check_transaction(Transaction { commit_lsn: Lsn(81), ..LAST }).is_err());
        assert!(overlap(80).is_progress(Lsn(81)).is_err());
        assert!(overlap(85).is_new(at(90)).is_err(), "an event where the first reading saw none");
    }
}
