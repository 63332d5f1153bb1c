//! Turns a signal in the stream into a request to the reader.
//!
//! The events that a signal asks for take their positions from the signal. So if a run crashes while it publishes
//! them, the next run meets the same signal, and continues after the last position that the checkpoint covers.

use outfall_core::event::{Batch, Lsn, Position, Value};
use outfall_core::fault::Fault;

use super::context::ChangeContext;
use super::request::{ReceivedSignal, Request};
use super::table_versions::TableVersions;
use crate::backfill::snapshot::signal_table::TableSignal;
use crate::backfill::snapshot::window::RereadWindow;
use crate::pipeline::signal::Signal;

/// Returns `None` if the signal needs no action. `awaited_token` identifies the chunk of a snapshot that this run
/// is waiting for, and `rereads` have the tokens of other chunks. A signal for any further chunk is ignored.
pub fn decode(
    context: ChangeContext<'_>,
    signal: Signal,
    (awaited_token, rereads): (Option<u64>, &[RereadWindow]),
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
    let first_index = match checkpoint.cursor {
        Some(cursor) if checkpoint.covers(position_at(0)) => cursor.index + 1,
        _ => 0,
    };
    let received = ReceivedSignal { first: position_at(first_index), xid: open.transaction.xid };
    let request = match signal {
        Signal::Sweep => Request::Sweep(received),
        Signal::Resync => Request::Resync(received),
        Signal::Chunk(token) if awaited_token == Some(token) => Request::PublishChunk(received),
        Signal::Chunk(token) => {
            Request::PublishReread(rereads.iter().find(|window| window.token == token)?.oid, received)
        }
        Signal::Ping => return None,
    };
    open.mark_begin(batch);
    Some(request)
}

/// Returns `None` unless `row` is a new row of a signal table, and asks for something that Outfall does.
pub fn decode_row(
    context: &mut ChangeContext<'_>,
    (tables, table_oid): (&TableVersions, u32),
    row: &[Value<'_>],
    batch: &mut Batch,
) -> Result<Option<Request>, Fault> {
    let Some(table) = tables.get(table_oid) else { return Ok(None) };
    let section = context.connector.source(table.source).table();
    if !section.is_some_and(|section| section.has_signals) || !table.start.includes(&context.open.transaction)
    {
        return Ok(None);
    }
    context.boundaries.begin((context.open, context.checkpoint), table.source, batch)?;
    if context.checkpoint.covers(context.position) {
        return Ok(None);
    }
    let signal = TableSignal::read(row).unwrap_or_else(|why| {
        tracing::warn!("the signal at position {} has no effect, because {why}", context.position);
        None
    });
    Ok(signal.map(|signal| {
        context.open.mark_begin(batch);
        Request::TableSignal(context.position, signal)
    }))
}
