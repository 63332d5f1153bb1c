//! Turns a signal in the stream into a request to the reader.
//!
//! The events that a signal asks for take their positions from the signal. So if a run crashes while it publishes
//! them, the next run meets the same signal, and continues after the last position that the checkpoint covers.

use outfall_core::event::{Batch, Lsn, Position};

use super::request::{ReceivedSignal, Request};
use super::transaction::ChangeContext;
use crate::pipeline::signal::Signal;

/// Returns `None` if the signal needs no action. `awaited_token` identifies the chunk of a snapshot that this run
/// is waiting for. A signal for any other chunk is ignored.
pub fn decode(
    context: ChangeContext<'_>,
    signal: Signal,
    awaited_token: Option<u64>,
    batch: &mut Batch,
) -> Option<Request> {
    let ChangeContext { checkpoint, open, position, .. } = context;
    // A WAL message has the LSN of its end, which the next row may have too. No other change has the LSN one
    // byte earlier, so every index there is free.
    let change_lsn = Lsn(position.change_lsn.0 - 1);
    let position_at = |index| Position { change_lsn, index, ..position };
    if checkpoint.covers(position_at(u64::MAX)) {
        return None;
    }
    let request = match signal {
        Signal::Sweep => Request::Sweep,
        Signal::Resync => Request::Resync,
        Signal::Chunk(token) if awaited_token == Some(token) => Request::PublishChunk,
        Signal::Chunk(_) | Signal::Ping => return None,
    };
    let first_index = match checkpoint.cursor {
        Some(cursor) if checkpoint.covers(position_at(0)) => cursor.index + 1,
        _ => 0,
    };
    open.mark_begin(batch);
    Some(request(ReceivedSignal { first: position_at(first_index), xid: open.transaction.xid }))
}
