//! Turns a change to an ordinary table into events.
//!
//! One change can produce several events, such as a delete and its tombstone. The checkpoint may lie between
//! them, and then only the later ones are published.

use outfall_core::capture::ChangeOrigin;
use outfall_core::event::{Batch, Position, RowChange};
use outfall_core::fault::Fault;

use super::relations::{KnownTable, TableEncoder};
use super::transaction::ChangeContext;
use crate::backfill::snapshot::window::Window;
use crate::config::Source;
use crate::pipeline::encoders::change_too_large;

/// The table whose snapshot is being read. The decoder records that table's changes in `window`, so that an old
/// row from the snapshot never overwrites a newer change.
pub struct ActiveSnapshot {
    pub oid: u32,
    /// Identifies the signal of the chunk that is published next.
    pub token: u64,
    pub window: Window,
}

/// Adds the events of `change` to `batch`. `snapshot` is `Some` if this table's snapshot is being read.
pub fn decode(
    context: ChangeContext<'_>,
    table: &KnownTable,
    table_encoder: &TableEncoder,
    mut change: RowChange<'_>,
    snapshot: Option<&mut ActiveSnapshot>,
    batch: &mut Batch,
) -> Result<(), Fault> {
    let ChangeContext { connector, checkpoint, overlap, open, frame, position } = context;
    let Source::Table(table_config) = connector.source(table.source) else { return Ok(()) };
    let is_covered =
        |offset: &u64| checkpoint.covers(Position { index: position.index + offset, ..position });
    let published_positions = (0..change.max_events()).take_while(is_covered).count() as u64;

    let operation = change.operation();
    if !table_config.publishes(operation) {
        let is_wanted = table_config.operations.contains(&operation);
        if is_wanted && change == RowChange::Truncate && published_positions == 0 {
            tracing::warn!("{} was truncated, but the flat format has no record for a truncate", table.name);
        }
        return Ok(());
    }
    if !overlap.is_new(position)? && published_positions == change.max_events() {
        return Ok(());
    }

    open.mark_begin(batch);
    let encoder = table_encoder.encoder.as_ref().map_err(|fault| fault.clone().at_position(position))?;
    change.fill_unsent_values();
    if let Some(full_bytes) = frame.untruncated_bytes
        && encoder.needs_omitted_value(&change)
    {
        return Err(change_too_large(&table.name, position, full_bytes));
    }
    if let Some(snapshot) = snapshot {
        snapshot.window.record(open.transaction.xid, &table_encoder.layout, &change);
    }
    let origin = ChangeOrigin {
        position,
        published_positions,
        xid: open.transaction.xid,
        commit_time_us: open.transaction.commit_time_us,
        read_at_us: frame.sent_at_us,
        baggage: &open.baggage,
    };
    encoder.write_change(&change, &origin, batch)
}
