//! The stretch of WAL between the slot and the checkpoint, which Postgres sends a second time.
//!
//! Dropping it unseen would be wrong after a restore from a disk copy: the cluster and the timeline
//! look the same, but new commits reuse the old LSNs. So the stretch must look as it did the first
//! time. It must hold the checkpoint's last transaction, where that lies in it, and no event after
//! that. Until the stream has come out at the far end, no position counts as progress.

use crate::checkpoint::{Checkpoint, Transaction};
use crate::event::{Lsn, Position};
use crate::fault::{Code, Fault};

#[derive(Debug)]
pub struct Overlap {
    checkpoint: Checkpoint,
    /// The checkpoint's last transaction, while it is still to come.
    awaited: Option<Transaction>,
}

impl Overlap {
    pub fn new(checkpoint: &Checkpoint, slot_lsn: Lsn) -> Overlap {
        let awaited = checkpoint.last_transaction.filter(|last| last.commit_lsn >= slot_lsn);
        Overlap { checkpoint: checkpoint.clone(), awaited }
    }

    pub fn begin(&mut self, transaction: Transaction) -> Result<(), Fault> {
        match self.awaited {
            Some(awaited) if awaited == transaction => self.awaited = None,
            Some(awaited) if awaited.commit_lsn <= transaction.commit_lsn => return Err(self.restored()),
            _ => {}
        }
        Ok(())
    }

    /// Whether the event at `position` is still to be published.
    pub fn is_new(&self, position: Position) -> Result<bool, Fault> {
        if !self.checkpoint.covers(position) {
            return Ok(true);
        }
        match self.checkpoint.last_transaction {
            Some(last) if position.commit_lsn <= last.commit_lsn => Ok(false),
            _ => Err(self.restored()),
        }
    }

    /// The stream has passed every commit below `lsn`. Returns whether that is progress.
    pub fn reach(&self, lsn: Lsn) -> Result<bool, Fault> {
        match self.awaited {
            Some(awaited) if awaited.commit_lsn < lsn => Err(self.restored()),
            Some(_) => Ok(false),
            None => Ok(lsn >= self.checkpoint.lsn),
        }
    }

    fn restored(&self) -> Fault {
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
    fn the_same_history_is_dropped_and_then_counts_as_progress() {
        let mut overlap = overlap(50);
        assert_eq!((overlap.is_new(at(60)), overlap.reach(Lsn(80))), (Ok(false), Ok(false)));
        assert_eq!((overlap.begin(LAST), overlap.is_new(at(80))), (Ok(()), Ok(false)));
        assert_eq!((overlap.reach(Lsn(99)), overlap.reach(Lsn(100))), (Ok(false), Ok(true)));
        assert_eq!(overlap.is_new(at(100)), Ok(true));
    }

    #[test]
    fn another_history_is_a_restore() {
        assert!(overlap(50).begin(Transaction { commit_time_us: 2, ..LAST }).is_err());
        assert!(overlap(50).begin(Transaction { commit_lsn: Lsn(81), ..LAST }).is_err());
        assert!(overlap(80).reach(Lsn(81)).is_err());
        assert!(overlap(85).is_new(at(90)).is_err(), "an event where the first reading saw none");
    }
}
