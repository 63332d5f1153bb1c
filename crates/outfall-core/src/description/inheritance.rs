//! Passes a table's protections on to another table that may hold the same data.
//!
//! That is a table that has taken its name, as in `DROP TABLE o; ALTER TABLE o_new RENAME TO o`, one of its
//! partitions that has been detached, or the table that it has been attached to. Their columns have other numbers, so here they are matched by name.

use super::definition::{Attribute, TableDefinition};
use super::stored::{Protection, Reading, TableDescription};

/// The number for protected names that no column of the table has had.
const NO_COLUMN: u16 = 0;

/// How sure it is that a table holds another table's data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Relationship {
    /// The table has taken the other's name, or the other has been attached to it.
    Certain,
    /// The table may have been a partition of the other.
    Assumed,
}

/// Adds the protections of `other` to `description`, if the table `definition` has replaced `other` or may have been
/// one of its partitions.
pub(super) fn inherit(
    description: &mut TableDescription,
    definition: &TableDefinition,
    other: &TableDescription,
) {
    let was_partition = other.partitions.former.iter().any(|oid| stores_rows_in(definition, *oid))
        || other.readings.iter().any(|reading| may_have_been_partition(definition, &reading.definition));
    if other.has_had_name(&definition.name) {
        let latest = &other.readings[other.readings.len().saturating_sub(1)..];
        take_over(description, definition, other, latest, Relationship::Certain);
        description.partitions.has_kept_rows |= other.partitions.has_kept_rows;
        // `columns` may still list these.
        let is_absent = |name: &&String| definition.attribute_named(name).is_none();
        description.retired_fields.extend(other.retired_fields.iter().filter(is_absent).cloned());
    } else if was_partition {
        // The partition may have been detached under any of the readings.
        take_over(description, definition, other, &other.readings, Relationship::Assumed);
    }
}

/// Protects each column of `definition` that may hold the data of a protected column of `other`. `readings` are those of
/// `other` that the columns may come from.
pub(super) fn take_over(
    description: &mut TableDescription,
    definition: &TableDefinition,
    other: &TableDescription,
    readings: &[Reading],
    relationship: Relationship,
) {
    // A transform may hide data only in the other table's topic. The encoder needs that table's names to notice this.
    // A table that has taken the other's name also has its topic, so the transform still applies to it.
    let may_skip_steps = other.settings.as_ref().is_some_and(|settings| settings.withholds_by_topic)
        && !other.has_had_name(&definition.name);
    if other.protected.is_empty() && !may_skip_steps {
        return;
    }
    // The file may name a protected column together with one of these names.
    for name in other.names() {
        if relationship == Relationship::Certain && other.has_had_name(name) {
            description.add_name(name);
        } else {
            description.assume_name(name);
        }
    }
    let known = readings.iter().flat_map(|reading| &reading.definition.attributes);
    // With `columns` alone, a column with a new name is withheld anyway, unless the user has listed it.
    let suspects_new_names = other.settings.as_ref().is_none_or(|settings| !settings.denied.is_empty());
    let has_new_name = |own: &&Attribute| {
        suspects_new_names && known.clone().all(|attribute| attribute.column.name != own.column.name)
    };
    for (number, protection) in &other.protected {
        let versions = known.clone().filter(|attribute| attribute.number == *number);
        let names = Vec::from_iter(versions.map(|attribute| &attribute.column.name));
        let namesakes = definition.attributes.iter().filter(|own| names.contains(&&own.column.name));
        let mut heirs = Vec::from_iter(namesakes.map(|own| own.number));
        // A column with a new name may be the protected one after a rename. If there is a namesake, that was then added
        // later, and so comes after it.
        if !names.is_empty() {
            let last_namesake = heirs.last().copied().unwrap_or(u16::MAX);
            let renamed = definition.attributes.iter().filter(has_new_name).map(|own| own.number);
            heirs.extend(renamed.filter(|number| *number < last_namesake));
        }
        if heirs.is_empty() {
            heirs.push(NO_COLUMN);
        }
        for heir in heirs {
            let unnamed = || Protection { is_masked: protection.is_masked, ..Protection::default() };
            let inherited = description.protected.entry(heir).or_insert_with(unnamed);
            inherited.names.extend(protection.names.iter().cloned());
        }
    }
}

fn stores_rows_in(table: &TableDefinition, oid: u32) -> bool {
    table.storage.iter().any(|storage| storage.oid == oid)
}

/// Whether `table` is a partition in the reading `parent`, or could have been one between two readings. That is so if it
/// is the younger of the two, and has the same columns.
fn may_have_been_partition(table: &TableDefinition, parent: &TableDefinition) -> bool {
    if !parent.is_partitioned {
        return false;
    }
    let has_same_columns = table.attributes.len() == parent.attributes.len()
        && table.attributes.iter().all(|attribute| parent.attribute_named(&attribute.column.name).is_some());
    let is_listed = parent.storage.iter().any(|partition| stores_rows_in(table, partition.oid));
    is_listed || (table.oid > parent.oid && has_same_columns)
}
