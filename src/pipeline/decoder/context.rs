//! What the decoder knows about the change that it is handling.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::Overlap;
use outfall_core::event::{Lsn, Position};

use super::boundaries::Boundaries;
use super::transaction::OpenTransaction;
use crate::config::Connector;

/// What the replication protocol sends along with each change. See [`crate::postgres::Message::Change`].
#[derive(Clone, Copy)]
pub struct Frame {
    pub lsn: Lsn,
    pub sent_at_us: i64,
    /// The message's full size, if it was too large and only part of it was kept.
    pub untruncated_bytes: Option<usize>,
}

/// Where one change stands in the stream, and what is needed to tell whether it was already published.
pub struct ChangeContext<'a> {
    pub connector: &'a Connector,
    /// The checkpoint that the run started from.
    pub checkpoint: &'a Checkpoint,
    pub overlap: &'a mut Overlap,
    pub open: &'a mut OpenTransaction,
    pub boundaries: &'a Boundaries,
    pub frame: Frame,
    /// The first of the positions that are reserved for the change.
    pub position: Position,
}
