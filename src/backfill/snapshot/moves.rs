//! Moves each stray key of a topic to the partition that it hashes to, its *home*.
//!
//! The comparison in `deletes` finds the strays, and removes those that the table lacks. Then the table is read in
//! chunks, as for a snapshot. Each stray gets a tombstone in its old partition, and at the very next position its row
//! in its home. Other rows are not published. So a consumer that folds the whole topic by position lacks a key for just
//! one record, and the row is whole even if the stream has sent only a placeholder for a large value since.
//!
//! The row has to follow the tombstone even if the stream has just published a newer version of it. So the window keeps
//! whole rows, and brings the chunk up to date with them.
//!
//! A key that is deleted or inserted during this work may be passed over. So another comparison follows, and the resync
//! ends only with one that finds no stray. Nothing of this is stored. After a crash the comparison begins again, and
//! no longer finds the keys whose moves were committed.

use std::sync::Arc;

use outfall_core::capture::ChangeEncoder;
use outfall_core::checkpoint::TableSnapshot;
use outfall_core::event::Batch;
use outfall_core::fault::{Code, Fault};

use super::chunk::Chunk;
use super::publish::SignalBatches;
use super::strays::Strays;
use super::window::NewerChanges;
use crate::pipeline::queue::BATCH_BYTES;

/// A resync fails if the comparison after this many passes still finds strays.
const MAX_PASSES: u32 = 20;

/// The moves of one resync.
#[derive(Default)]
pub struct Moves {
    /// The number of passes that have begun.
    passes: u32,
    pub pass: Option<Pass>,
}

/// One read of the table.
pub struct Pass {
    strays: Arc<Strays>,
    pub progress: TableSnapshot,
    pub moved_keys: u64,
}

impl Moves {
    pub fn has_begun(&self) -> bool {
        self.passes > 0
    }

    /// Begins a pass for the strays that the comparison of `snapshot` has found.
    pub fn begin_pass(&mut self, strays: Arc<Strays>, snapshot: &TableSnapshot) -> Result<(), Fault> {
        if self.passes == MAX_PASSES {
            let cause = format!(
                "after {MAX_PASSES} attempts, some keys of {} are still in their old partitions, because they keep being deleted and inserted",
                snapshot.table
            );
            return Err(Fault::new(Code::Table, cause, "Try again when the table is less busy."));
        }
        self.passes += 1;
        let progress = TableSnapshot::new(snapshot.oid, snapshot.table.clone(), None);
        self.pass = Some(Pass { strays, progress, moved_keys: 0 });
        Ok(())
    }
}

impl Pass {
    /// Adds the moves of the strays among the rows of `chunk`. Each batch carries `snapshot` as it is.
    pub async fn add_moves(
        &mut self,
        (chunk, newer): (&Chunk, &NewerChanges<'_>),
        encoder: &ChangeEncoder,
        (batches, snapshot): (&mut SignalBatches<'_>, &TableSnapshot),
    ) -> Result<(), Fault> {
        let mut row = Vec::new();
        let mut trial = Batch::default();
        for index in 0..chunk.len() {
            row.clear();
            row.extend(chunk.row(index));
            if !newer.bring_up_to_date(&mut row) {
                continue;
            }
            // This gives the key. It also ensures that no tombstone is written for a row that cannot follow it.
            trial.clear();
            encoder.write_snapshot_row(&row, &batches.origin, &mut trial)?;
            let Some(key) = trial.last_event().and_then(|event| event.key()) else { continue };
            let partitions = self.strays.partitions_of(key)?;
            if partitions.is_empty() {
                continue;
            }
            for partition in partitions {
                encoder.write_move_tombstone(key, partition, &batches.origin, &mut batches.batch)?;
                batches.origin.position.index += 1;
            }
            encoder.write_snapshot_row(&row, &batches.origin, &mut batches.batch)?;
            self.moved_keys += 1;
            if batches.batch.used_bytes() > BATCH_BYTES {
                batches.queue_batch(snapshot).await;
            }
            batches.origin.position.index += 1;
        }
        batches.set_progress(snapshot);
        self.progress = chunk.progress_after(chunk.len());
        chunk.check_size()
    }
}
