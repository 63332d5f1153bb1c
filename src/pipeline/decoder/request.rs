//! The work that the decoder leaves to the reader, because it needs I/O.

use outfall_core::event::Position;

use crate::backfill::snapshot::signal_table::TableSignal;

pub enum Request {
    /// Publish the dead letters and replays that are due.
    Sweep(ReceivedSignal),
    /// Publish the chunk of a table snapshot that was waiting for this signal.
    PublishChunk(ReceivedSignal),
    /// Publish the rows that were read afresh from the table with this OID.
    PublishReread(u32, ReceivedSignal),
    /// Take the request for a resync that came with this signal.
    Resync(ReceivedSignal),
    /// Carry out the row of the signal table at this position.
    TableSignal(Position, TableSignal),
    /// A WAL message was skipped for lack of a valid signature. Check that the keys have not changed.
    ConfirmMessageKeys,
    /// End the run, so that the next one opens the stream with the publication of the ordinary tables.
    ReopenStream,
}

/// Where a signal stands in the stream.
pub struct ReceivedSignal {
    /// The position for the first of the events that the signal asks for.
    pub first: Position,
    /// The transaction that sent the signal.
    pub xid: u32,
}
