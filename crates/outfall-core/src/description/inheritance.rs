//! Passes a table's protections on to another table that may hold the same data.
//!
//! That is a table that has taken its name, as in `DROP TABLE o; ALTER TABLE o_new RENAME TO o`, or one of its
//! partitions that has been detached. Their columns have other numbers, so here they are matched by name.

use super::definition::TableDefinition;
use super::stored::{Protection, TableDescription};

/// The number for protected names that no column of the table has had.
const NO_COLUMN: u16 = 0;

/// Adds the protections of `other` to `description`, if the table `definition` has replaced `other` or may have been
/// one of its partitions.
pub(super) fn inherit(
    description: &mut TableDescription,
    definition: &TableDefinition,
    other: &TableDescription,
) {
    if other.protected.is_empty() {
        return;
    }
    let was_partition = other.partitions.former.contains(&definition.oid)
        || other.readings.iter().any(|reading| may_have_been_partition(definition, &reading.definition));
    // A partition may have been detached under any of the readings.
    let readings = if was_partition {
        &other.readings[..]
    } else if other.names().any(|name| *name == definition.name) {
        &other.readings[other.readings.len().saturating_sub(1)..]
    } else {
        return;
    };
    // The file may name a protected column together with one of these names.
    for name in other.names() {
        description.add_name(name);
    }

    let known = readings.iter().flat_map(|reading| &reading.definition.attributes);
    let numbers_named = |is_wanted: &dyn Fn(&str) -> bool| {
        let attributes = definition.attributes.iter().filter(|attribute| is_wanted(&attribute.column.name));
        Vec::from_iter(attributes.map(|attribute| attribute.number))
    };
    for (number, protection) in &other.protected {
        let versions = known.clone().filter(|attribute| attribute.number == *number);
        let names = Vec::from_iter(versions.map(|attribute| &*attribute.column.name));
        let mut heirs = numbers_named(&|name| names.contains(&name));
        // The column existed, and has no namesake. Any column with a new name may hold its data.
        if heirs.is_empty() && !names.is_empty() {
            heirs = numbers_named(&|name| known.clone().all(|attribute| attribute.column.name != name));
        }
        if heirs.is_empty() {
            heirs.push(NO_COLUMN);
        }
        for heir in heirs {
            let unnamed = || Protection { is_masked: protection.is_masked, ..Protection::default() };
            description
                .protected
                .entry(heir)
                .or_insert_with(unnamed)
                .names
                .extend(protection.names.iter().cloned());
        }
    }
}

/// Whether `table` is a partition in the reading `parent`, or could have been one between two readings. That is so if it
/// is the younger of the two, and has the same columns.
fn may_have_been_partition(table: &TableDefinition, parent: &TableDefinition) -> bool {
    if !parent.is_partitioned {
        return false;
    }
    let has_same_columns = table.attributes.len() == parent.attributes.len()
        && table.attributes.iter().all(|attribute| parent.attribute_named(&attribute.column.name).is_some());
    let is_listed = parent.storage.iter().any(|partition| partition.oid == table.oid);
    is_listed || (table.oid > parent.oid && has_same_columns && !table.is_partitioned)
}
