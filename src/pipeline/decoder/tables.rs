//! Turns a change to an ordinary table into events.
//!
//! One change can produce several events, such as a delete and its tombstone. The checkpoint may lie between
//! them, and then only the later ones are published. A change can also produce no event, for example if the row filter
//! drops its row. The checkpoint must learn of that too, as [`outfall_core::delivery::Overlap`] explains.

use outfall_core::capture::ChangeOrigin;
use outfall_core::description::TypeNames;
use outfall_core::event::{Batch, Lsn, Position, RowChange};
use outfall_core::fault::Fault;

use super::blocks::Blocks;
use super::context::ChangeContext;
use super::key_repairs::{KeyRepairs, Uniqueness};
use super::table_versions::{Current, TableVersions, table_section};
use crate::backfill::snapshot::window::{RereadWindow, Window};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline::encoders::change_too_large;

/// The table whose snapshot is being read. The decoder records that table's changes in `window`, so that an old
/// row from the snapshot never overwrites a newer change.
pub struct ActiveSnapshot {
    pub oid: u32,
    /// Identifies the signal of the chunk that is published next.
    pub token: u64,
    pub window: Window,
}

/// Adds the events of `change` to `batch`. `snapshot` is `Some` if this table's snapshot is being read, and
/// `reread` if single rows of it are.
pub fn decode(
    context: ChangeContext<'_>,
    (tables, blocks, table_oid): (&mut TableVersions, &mut Blocks, u32),
    type_names: &TypeNames,
    mut change: RowChange<'_>,
    (snapshot, reread): (Option<&mut ActiveSnapshot>, Option<&mut RereadWindow>),
    (filter, batch): (&mut DeadLetterFilter, &mut Batch),
) -> Result<(), Fault> {
    let ChangeContext { connector, checkpoint, overlap, open, boundaries, frame, position } = context;
    let Some(table) = tables.get(table_oid).filter(|table| table.start.includes(&open.transaction)) else {
        // A corrected connector file may select the name that the table had for this change.
        if tables.is_known(table_oid) {
            open.mark_silent(batch);
        }
        return Ok(());
    };
    let source = table.source;
    let table_config = table_section(connector, source)?;
    let position_at = |offset: u64| Position { index: position.index + offset, ..position };
    let is_published = |offset: &u64| {
        checkpoint.covers(position_at(*offset)) && !blocks.has_held_back(table_oid, position_at(*offset))
    };
    let published_positions = (0..change.max_events()).take_while(is_published).count() as u64;

    if change == RowChange::Truncate && published_positions == 0 {
        tables.descriptions.record_truncate(
            table_config,
            table_oid,
            open.transaction.xid,
            position.commit_lsn,
        );
    }
    if !table_config.publishes(change.operation()) {
        if published_positions == 0 {
            open.mark_silent(batch);
        }
        return Ok(());
    }
    if !overlap.is_new_change(position)? && published_positions == change.max_events() {
        // The rest of this transaction depends on which keys its published part has written.
        let end_of_transaction = Position { change_lsn: Lsn(u64::MAX), ..position };
        if (position.commit_lsn == checkpoint.lsn
            || boundaries.is_counting()
            || blocks.has_held_back(table_oid, end_of_transaction))
            && let Ok(Current { version, encoder: Some(Ok(encoder)), uniqueness, .. }) =
                tables.current(table_oid, &open.transaction, [None; 2], type_names)
        {
            change.fill_unsent_values();
            KeyRepairs::find(table_config, (version, encoder, *uniqueness), &change, &mut open.duplicates);
            boundaries.count(
                (open, checkpoint),
                (source, encoder.table()),
                || encoder.event_count(&change),
                batch,
            )?;
        }
        return Ok(());
    }

    let whole_rows = match &change {
        RowChange::Insert(new) | RowChange::Update(None, new) => [None, Some(&new[..])],
        RowChange::Update(Some(old), new) => [old.is_whole.then_some(&old.values[..]), Some(&new[..])],
        RowChange::Delete(old) => [old.is_whole.then_some(&old.values[..]), None],
        RowChange::Truncate => [None; 2],
    };
    let current = tables.current(table_oid, &open.transaction, whole_rows, type_names)?;
    change.fill_unsent_values();
    let order = match &current.encoder {
        Some(Ok(encoder)) => boundaries.count(
            (open, checkpoint),
            (source, encoder.table()),
            || encoder.event_count(&change),
            batch,
        )?,
        _ => None,
    };
    let Some(encoder) =
        current.encoder.as_ref().filter(|_| !blocks.passes_over(table_oid, &current.version.shape.table))
    else {
        open.mark_silent(batch);
        return Ok(());
    };
    if let Ok(encoder) = encoder
        && !blocks.admit(connector, encoder, position_at(published_positions), batch)?
    {
        open.mark_silent(batch);
        return Ok(());
    }
    open.mark_begin(batch);
    let encoder = encoder.as_ref().map_err(|fault| fault.clone().at_position(position))?;
    // A snapshot must not learn of a skipped update. It would leave the row to that update's record.
    // And while two rows may share a key, each record decides which of them the topic has.
    if !matches!(current.uniqueness, Uniqueness::AtCommit) && encoder.skips(&change) {
        open.mark_silent(batch);
        return Ok(());
    }
    if let Some(snapshot) = snapshot {
        snapshot.window.record(open.transaction.xid, &current.layout, &change);
    }
    if let Some(reread) = reread {
        reread.record(open.transaction.xid, (&current.layout, &current.key_layout), &change);
    }
    let table = (&current.version, encoder, current.uniqueness);
    let repairs = KeyRepairs::find(table_config, table, &change, &mut open.duplicates);
    let mut origin = ChangeOrigin {
        position,
        published_positions,
        xid: open.transaction.xid,
        commit_time_us: open.transaction.commit_time_us,
        read_at_us: frame.sent_at_us,
        baggage: &open.baggage,
        order,
    };
    if repairs.skips_delete {
        origin.skip_delete();
    }
    filter.admit_change(encoder, &change, &origin, batch, |change, origin, batch| {
        match frame.untruncated_bytes {
            // The filter may ask for one half of a key change.
            _ if !table_config.publishes(change.operation()) => Ok(()),
            Some(bytes) if encoder.needs_omitted_value(change) => {
                Err(change_too_large(encoder, change.row(), origin.position, bytes))
            }
            _ => encoder.write_change(change, origin, batch),
        }
    })?;
    repairs.request(&mut tables.descriptions, table_config, table_oid, position.commit_lsn);
    let has_record = batch.last_event().is_some_and(|event| event.position() >= position);
    if !has_record {
        open.mark_silent(batch);
    }
    Ok(())
}
