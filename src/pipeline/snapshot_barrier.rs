//! Recognises that a run has failed at the same row of a table snapshot as the run before it.
//!
//! A snapshot's rows get new positions in each run, because each run sends its own signals. So the barrier for such a
//! row is the snapshot's own progress.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, Position, SnapshotProgress};

/// The end of the batch of a snapshot in which a run has failed.
#[derive(Clone, Copy, Debug)]
pub struct SnapshotBarrier {
    pub oid: u32,
    pub is_resync: bool,
    /// The snapshot's rows and deleted keys, up to and including that batch.
    count: u64,
}

impl SnapshotBarrier {
    pub fn is_passed(&self, checkpoint: &Checkpoint) -> bool {
        let snapshot = checkpoint.snapshots.iter().find(|snapshot| snapshot.oid == self.oid);
        snapshot.is_none_or(|snapshot| snapshot.rows + snapshot.deleted_keys() > self.count)
    }
}

/// The batches of snapshots that a failure can still be about. They are those since the last commit, and the one
/// before.
#[derive(Default)]
pub struct RecentBatches(Vec<(Position, SnapshotBarrier)>);

impl RecentBatches {
    pub fn add(&mut self, SnapshotProgress { position, snapshot }: &SnapshotProgress) {
        let count = snapshot.rows + snapshot.deleted_keys();
        self.0.push((
            *position,
            SnapshotBarrier { oid: snapshot.oid, is_resync: snapshot.resync.is_some(), count },
        ));
    }

    /// Adds `batch` if it has rows that were read afresh. Like a resync, a reread is given up if Kafka rejects a row.
    pub fn add_reread(&mut self, batch: &Batch) {
        if let Some(oid) = batch.reread_table
            && let Some(last) = batch.last_event()
        {
            self.0.push((last.position(), SnapshotBarrier { oid, is_resync: true, count: 0 }));
        }
    }

    pub fn forget_committed(&mut self) {
        self.0.drain(..self.0.len().saturating_sub(1));
    }

    /// Returns the barrier for the event at `position`, if that event is from a snapshot.
    pub fn barrier_for(&self, position: Position) -> Option<SnapshotBarrier> {
        let mut of_same_signal = self.0.iter().filter(|(end, _)| end.commit_lsn == position.commit_lsn);
        of_same_signal.find(|(end, _)| position <= *end).map(|(_, barrier)| *barrier)
    }
}
