//! Turns a WAL message into an event. Its content is read as a row of an imaginary outbox, and from there it
//! takes the same path as an inserted row. A section can also copy its messages to one topic, in Debezium's form.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use outfall_core::capture::side_topic::{EventCounts, MessageEncoder};
use outfall_core::capture::{BadRow, ChangeOrigin, OutboxEncoder, Unwritten};
use outfall_core::checkpoint::Transaction;
use outfall_core::event::{Batch, Mark, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::context::ChangeContext;
use super::relations::{Encoder, KnownTable};
use super::request::Request;
use crate::config::Connector;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline::encoders::{outbox_encoder, row_too_large};
use crate::wal_messages;
use crate::wal_messages::guard::MessageGuard;

/// Adds the message's event to `batch`. `table` is the imaginary outbox for `prefix`.
///
/// A message that lacks a required signature is skipped. If the keys may have changed since they were last
/// checked, this then returns a request to check them.
pub fn decode(
    context: ChangeContext<'_>,
    table: &KnownTable,
    (prefix, content): (&[u8], &[u8]),
    (guard, encoders, filter): (&mut MessageGuard, &mut MessageEncoders, &mut DeadLetterFilter),
    batch: &mut Batch,
) -> Result<Option<Request>, Fault> {
    let ChangeContext { connector, checkpoint, overlap, open, boundaries, frame, position } = context;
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
    let is_new = overlap.is_new_change(position)?;
    let order =
        boundaries.count((open, checkpoint), (table.source, &EventCounts::messages_table()), || 1, batch)?;
    if !is_new {
        return Ok(None);
    }

    open.mark_begin(batch);
    if let Some(full_bytes) = frame.untruncated_bytes {
        return Err(row_too_large(encoder, &[], position, full_bytes));
    }
    if let Some((topic, form)) = section.messages.copy.as_deref() {
        let refusal = |BadRow(why): BadRow| {
            let cause = format!(
                "the WAL message with the prefix {} at position {position} cannot be published: {why}",
                quoted(prefix)
            );
            let fix = "Change its [[messages]] section to accept it, or leave its prefix out until the connector has passed it.";
            Fault::new(Code::BadEvent, cause, fix).at_position(position)
        };
        let copier = match encoders.copiers.entry(table.source) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(
                MessageEncoder::new(topic, *form, &checkpoint.source.database, connector.schema_ids())
                    .map_err(refusal)?,
            ),
        };
        let Transaction { xid, commit_time_us, .. } = open.transaction;
        let origin = ChangeOrigin {
            position,
            xid,
            commit_time_us,
            read_at_us: frame.sent_at_us,
            order,
            ..ChangeOrigin::default()
        };
        let entries_before = batch.len();
        copier.write(table.source, (prefix, content), &origin, batch).map_err(
            |unwritten| match unwritten {
                Unwritten::Bad(bad) => refusal(bad),
                Unwritten::Waiting(fault) => fault.at_position(position),
            },
        )?;
        if batch.len() == entries_before {
            batch.push_mark(Mark::Skipped(position));
        }
        return Ok(None);
    }
    let encoder = match section.messages.typed_members {
        Some(_) => encoders.typed(connector, (table.source, encoder), content),
        None => encoder,
    };
    let (cells, problem) = wal_messages::content::cells(content, encoder.shape(), &section.payload.column);
    let row: Vec<_> = cells.iter().map(|cell| cell.as_deref().map_or(Value::Null, Value::Text)).collect();
    match problem {
        Some(bad_row) => filter.reject(encoder, &row, bad_row, position, open.commit_time_ms(), batch)?,
        None => filter.admit(encoder, &row, position, open.commit_time_ms(), batch)?,
    }
    Ok(None)
}

/// The encoders that are built when a message first needs them.
#[derive(Default)]
pub struct MessageEncoders {
    /// By source.
    copiers: HashMap<usize, MessageEncoder>,
    /// By source, and by the type of each member.
    typed: HashMap<(usize, Vec<&'static str>), Result<OutboxEncoder, BadRow>>,
}

impl MessageEncoders {
    /// When there are this many typed encoders, they are all forgotten.
    const MAX_TYPED: usize = 256;

    /// Returns an encoder like `untyped`, whose columns have the types of the members of `content`.
    fn typed<'a>(
        &'a mut self,
        connector: &Connector,
        (source, untyped): (usize, &'a OutboxEncoder),
        content: &[u8],
    ) -> &'a OutboxEncoder {
        if self.typed.len() >= Self::MAX_TYPED {
            self.typed.clear();
        }
        let types = wal_messages::content::member_types(content, untyped.shape());
        let encoder = self.typed.entry((source, types)).or_insert_with_key(|(_, types)| {
            outbox_encoder(
                connector,
                source,
                &wal_messages::content::typed_shape(untyped.shape(), types),
                None,
            )
        });
        encoder.as_ref().unwrap_or(untyped)
    }
}
