//! What the verifications of the outboxes and of the ordinary tables share.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::Fault;

use crate::ops::inspection::Database;
use crate::ops::slot_backlog::{SlotBacklog, skip_to};

pub struct Scope<'a> {
    pub database: Database<'a>,
    pub checkpoint: &'a Checkpoint,
    pub is_slot_readable: bool,
    pub checkpoint_fits_slot: bool,
    /// The connector file, as the user named it.
    pub file: &'a str,
    /// Only the rows that meet this SQL condition are verified.
    pub condition: Option<&'a str>,
    pub max_ids: usize,
}

impl Scope<'_> {
    /// Copies the slot, and returns the copy with the checkpoint from which to read it. Unless the checkpoint fits the
    /// slot, that is the slot's start. Returns `None` if the slot cannot be read.
    pub async fn copy_slot(&self) -> Result<Option<(SlotBacklog, Checkpoint)>, Fault> {
        if !self.is_slot_readable {
            return Ok(None);
        }
        let backlog = SlotBacklog::open(self.database.connector, self.database.session).await?;
        // The checkpoint was read before the slot was copied, so either may be ahead of the other.
        let mut start = self.checkpoint.clone();
        if start.lsn < backlog.slot_lsn || !self.checkpoint_fits_slot {
            skip_to(&mut start, backlog.slot_lsn);
        }
        Ok(Some((backlog, start)))
    }
}
