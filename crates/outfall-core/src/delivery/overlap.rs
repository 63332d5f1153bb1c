//! Skips and checks the WAL between the slot and the checkpoint, which Postgres sends a second time.
//!
//! Skipping this overlap unchecked would lose events after a restore from a disk copy. The cluster and the
//! timeline then look the same as before, but new commits reuse the old LSNs. So the overlap must look as it
//! did the first time:
//!
//! - If the checkpoint's last transaction lies within the overlap, that same transaction must arrive again.
//! - There must be no event between that transaction and the checkpoint.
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
}

impl Overlap {
    pub fn new(checkpoint: &Checkpoint, slot_lsn: Lsn) -> Overlap {
        let expected = checkpoint.last_transaction.filter(|last| last.commit_lsn >= slot_lsn);
        Overlap { checkpoint: checkpoint.clone(), expected }
    }

    /// Checks a transaction that the stream begins. Fails if it takes the place of the checkpoint's last
    /// transaction, or comes after that place.
    pub fn check_transaction(&mut self, transaction: Transaction) -> Result<(), Fault> {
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
    fn another_history_is_a_restore() {
        assert!(overlap(50).check_transaction(Transaction { commit_time_us: 2, ..LAST }).is_err());
        assert!(overlap(50).check_transaction(Transaction { commit_lsn: Lsn(81), ..LAST }).is_err());
        assert!(overlap(80).is_progress(Lsn(81)).is_err());
        assert!(overlap(85).is_new(at(90)).is_err(), "an event where the first reading saw none");
    }
}
