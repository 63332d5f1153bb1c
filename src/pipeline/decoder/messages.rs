//! Turns a WAL message into an event. Its content is read as a row of an imaginary outbox, and from there it
//! takes the same path as an inserted row.

use outfall_core::event::{Batch, Value};
use outfall_core::fault::Fault;

use super::relations::{Encoder, KnownTable};
use super::request::Request;
use super::transaction::ChangeContext;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline::encoders::row_too_large;
use crate::wal_messages;
use crate::wal_messages::guard::MessageGuard;

/// Adds the message's event to `batch`. `table` is the imaginary outbox for `prefix`.
///
/// A message that lacks a required signature is skipped. If the keys may have changed since they were last
/// checked, this then returns a request to check them.
pub fn decode(
    context: ChangeContext<'_>,
    table: &KnownTable,
    prefix: &[u8],
    content: &[u8],
    guard: &mut MessageGuard,
    filter: &mut DeadLetterFilter,
    batch: &mut Batch,
) -> Result<Option<Request>, Fault> {
    let ChangeContext { connector, checkpoint, overlap, open, frame, position } = context;
    let Encoder::Outbox(encoder) = &table.encoder else { return Ok(None) };
    let Ok(encoder) = &**encoder else { return Ok(None) };
    let Some(section) = connector.source(table.source).outbox() else { return Ok(None) };
    if position.commit_lsn < table.from {
        return Ok(None);
    }

    let is_cut = frame.untruncated_bytes.is_some();
    if !guard.is_genuine(table.signing.as_ref(), &open.transaction, prefix, content, is_cut) {
        if checkpoint.covers(position) {
            return Ok(None);
        }
        // A later run may trust this message.
        open.mark_silent(batch);
        guard.count_unsigned(prefix, open.transaction.xid);
        let may_have_new_key = position.commit_lsn >= guard.checked_below;
        return Ok(may_have_new_key.then_some(Request::ConfirmMessageKeys));
    }
    if !overlap.is_new_change(position)? {
        return Ok(None);
    }

    open.mark_begin(batch);
    if let Some(full_bytes) = frame.untruncated_bytes {
        return Err(row_too_large(encoder, &[], position, full_bytes));
    }
    let (cells, problem) = wal_messages::content::cells(content, encoder.shape(), &section.payload.column);
    let row: Vec<_> = cells.iter().map(|cell| cell.as_deref().map_or(Value::Null, Value::Text)).collect();
    match problem {
        Some(bad_row) => filter.reject(encoder, &row, bad_row, position, open.commit_time_ms(), batch)?,
        None => filter.admit(encoder, &row, position, open.commit_time_ms(), batch)?,
    }
    Ok(None)
}
