//! Compares two readings of a table, and finds the migrations that leave its topic stale.
//!
//! Such a migration changes what the rows' records would be, and sends no change through the stream. Adding a column
//! that is NULL, dropping a column and `VACUUM FULL` are not among them.

use super::definition::{Attribute, TableDefinition};
use super::stored::{Staleness, TableDescription};
use crate::capture::TableConfig;
use crate::event::{ColumnType, Lsn};
use crate::text::quoted;

const RENAMED_LABEL: &str = "has an enum label that was renamed";

/// Marks the description as stale if the step from `before` to `after` changed what the table's records would be.
/// `key` has the numbers of the record key's columns in `after`.
pub(super) fn compare(
    description: &mut TableDescription,
    section: &TableConfig,
    (before, after): (&TableDefinition, &TableDefinition),
    key: &[u16],
    now: Lsn,
) {
    let is_withheld = |description: &TableDescription, number: u16| {
        description.protected.get(&number).is_some_and(|protection| !protection.is_masked)
    };
    for old in before.streamed_attributes() {
        if after.attribute(old.number).is_none() && !is_withheld(description, old.number) {
            description.retired_fields.insert(old.column.name.clone());
        }
    }

    confirm_labels(description, after, now);

    let was_rewritten = after.storage.iter().any(|storage| {
        before.storage.iter().any(|earlier| earlier.oid == storage.oid && earlier.file != storage.file)
    });
    for new in after.streamed_attributes() {
        let is_in_key = key.contains(&new.number);
        let is_filtered = section.filters_by(&new.column.name);
        if is_withheld(description, new.number) && !is_in_key && !is_filtered {
            continue;
        }
        let was_retired = description.retired_fields.remove(&new.column.name);
        let change = match before.attribute(new.number) {
            Some(old) if is_in_key && section.key_format.has_schema() && old.column != new.column => {
                Some("was altered, which changes the schema in each key")
            }
            Some(old) => altered_column(old, new, was_rewritten),
            None if was_retired => Some("has the name of a dropped column"),
            None if new.has_stored_default || was_rewritten => Some("was added with a value in each row"),
            None => None,
        };
        if let Some(change) = change {
            let reason = format!("its column {} {change}", quoted(&new.column.name));
            let has_extra_keys = is_in_key || is_filtered;
            description.mark_stale(Staleness { has_extra_keys, ..Staleness::of_rows(now, reason) });
        }
    }
}

/// Marks the description as stale if the stream has shown an enum label that the reading `later` lacks.
pub(super) fn confirm_labels(description: &mut TableDescription, later: &TableDefinition, read_at: Lsn) {
    for (number, label) in std::mem::take(&mut description.unconfirmed_labels) {
        if let Some(attribute) =
            later.attribute(number).filter(|it| !it.column.details.labels.contains(&label))
        {
            let reason = format!("its column {} {RENAMED_LABEL}", quoted(&attribute.column.name));
            let has_extra_keys = description.settings.as_ref().is_some_and(|it| it.key.contains(&number));
            description.mark_stale(Staleness { has_extra_keys, ..Staleness::of_rows(read_at, reason) });
        }
    }
}

/// Says how a column's records have changed, or returns `None` if they have not.
fn altered_column(old: &Attribute, new: &Attribute, was_rewritten: bool) -> Option<&'static str> {
    if old.column.name != new.column.name {
        Some("was renamed")
    } else if old.is_generated {
        Some("is no longer generated")
    } else if !has_same_form(&old.column.details, &new.column.details) || old.type_fields != new.type_fields {
        Some("has another type")
    } else if !keeps_labels(&old.column.details, &new.column.details) {
        Some(RENAMED_LABEL)
    } else if was_rewritten && old.xid != new.xid && !has_only_lost_stored_default(old, new) {
        Some("was rewritten")
    } else {
        None
    }
}

/// Whether `VACUUM FULL` or `CLUSTER` explains why the column's catalog row has changed.
fn has_only_lost_stored_default(old: &Attribute, new: &Attribute) -> bool {
    let is_cleared = old.has_stored_default && !new.has_stored_default;
    is_cleared && new.was_altered_after_table && old.column == new.column && old.type_oid == new.type_oid
}

/// Whether a value that keeps its bytes in the table also keeps its form in a record.
pub(super) fn has_same_form(old: &ColumnType, new: &ColumnType) -> bool {
    let is_text = |column: &ColumnType| matches!(&*column.base, "text" | "varchar");
    // The low bits of a numeric's modifier hold its scale.
    let scale = |column: &ColumnType| column.modifier.map(|modifier| modifier & 0xFFFF);
    let is_same_type = match &*old.base {
        "numeric" => new.base == "numeric" && scale(old) == scale(new),
        _ if is_text(old) => is_text(new),
        _ => old.base == new.base && old.modifier == new.modifier,
    };
    is_same_type && old.is_array == new.is_array
}

/// Whether the new enum has all of the old labels, in their old order.
pub(super) fn keeps_labels(old: &ColumnType, new: &ColumnType) -> bool {
    let mut new_labels = new.labels.iter();
    old.labels.iter().all(|label| new_labels.any(|other| other == label))
}
