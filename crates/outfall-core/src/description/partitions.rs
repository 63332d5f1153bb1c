//! Compares the partitions in two readings of a table. Attaching, detaching, dropping or truncating a partition changes
//! the table's rows, and the stream shows none of these.

use std::collections::BTreeSet;

use super::definition::{Attribute, Storage, TableDefinition};
use super::stored::{Reading, StaleRows, Staleness, TableDescription};
use crate::capture::{RemovedPartitions, TableConfig};
use crate::event::{Lsn, Operation, TableName};
use crate::fault::{Code, Fault};

/// How many former partitions a description remembers.
const MAX_FORMER: usize = 256;

/// Returns the partitions of `after` that were attached since `before`, and so may have brought rows with them.
pub(super) fn attached_since<'a>(
    before: &'a TableDefinition,
    after: &'a TableDefinition,
) -> impl Iterator<Item = u32> {
    let is_new = |partition: &&Storage| partition.was_attached && find_again(before, partition).is_none();
    after.storage.iter().filter(is_new).map(|partition| partition.oid)
}

/// Finds `partition` in another reading. One that was detached and attached again in between counts as another.
fn find_again<'a>(definition: &'a TableDefinition, partition: &Storage) -> Option<&'a Storage> {
    let index = definition.storage.binary_search_by_key(&partition.oid, |storage| storage.oid).ok()?;
    Some(&definition.storage[index]).filter(|found| found.link_xids == partition.link_xids)
}

/// Records what has happened to the partitions between `before` and `after`. `empty` lists attached partitions that
/// are known to have no rows.
pub(super) fn compare(
    description: &mut TableDescription,
    section: &TableConfig,
    (before, after): (&Reading, &Reading),
    empty: &BTreeSet<u32>,
) -> Result<(), Fault> {
    if !after.definition.is_partitioned {
        return Ok(());
    }
    let now = after.read_at;
    let mut is_any_removed = false;
    let mut remaining = 0;
    let mut truncate_xids = Vec::new();
    for old in &before.definition.storage {
        let Some(new) = find_again(&after.definition, old) else {
            remember_former(description, old.oid);
            is_any_removed = true;
            continue;
        };
        remaining += 1;
        truncate_xids.extend(new.truncate_xid.filter(|_| new.file != old.file));
    }

    let may_be_whole_table =
        truncate_xids.len() == remaining && truncate_xids.iter().all(|xid| *xid == truncate_xids[0]);
    if is_any_removed || (!truncate_xids.is_empty() && !may_be_whole_table) {
        record_removal(description, section, now)?;
    } else if let Some(&xid) = truncate_xids.first()
        && description.partitions.streamed_truncate_xid != Some(xid)
    {
        description.partitions.awaited_truncate_xid = Some(xid);
        description.partitions.awaits_truncate_until = Some(now);
    }

    // Any rewrite of a partition may hide that it was truncated, and a resync must not delete rows that were to be kept.
    if section.removed_partitions == RemovedPartitions::Keep
        && has_new_file(before, after)
        && truncate_xids.is_empty()
    {
        description.partitions.has_kept_rows = true;
    }
    // A rewrite of the whole table erases the signs of an earlier `TRUNCATE`, so the resync for it checks the keys too.
    if section.removed_partitions == RemovedPartitions::Delete && was_rewritten_by_migration(before, after) {
        description.mark_stale(Staleness::of_keys(now, "it was rewritten"));
    }

    let attached = attached_since(&before.definition, &after.definition).filter(|oid| !empty.contains(oid));
    let attached = BTreeSet::from_iter(attached);
    if !attached.is_empty() {
        let rows = StaleRows::Partitions(attached);
        description.mark_stale(Staleness { rows, ..Staleness::of_rows(now, "a partition was attached") });
    }
    Ok(())
}

fn was_rewritten_by_migration(before: &Reading, after: &Reading) -> bool {
    let is_altered =
        |new: &Attribute| before.definition.attribute(new.number).is_none_or(|old| old.xid != new.xid);
    after.definition.attributes.iter().any(is_altered) && has_new_file(before, after)
}

fn has_new_file(before: &Reading, after: &Reading) -> bool {
    let is_new = |new: &Storage| find_again(&before.definition, new).is_some_and(|old| old.file != new.file);
    after.definition.storage.iter().any(is_new)
}

pub(super) fn remember_former(description: &mut TableDescription, partition_oid: u32) {
    let former = &mut description.partitions.former;
    if !former.contains(&partition_oid) {
        former.push(partition_oid);
    }
    if former.len() > MAX_FORMER {
        former.remove(0);
    }
}

/// Handles the rows of a partition that was truncated, detached or dropped, as the section says.
pub(super) fn record_removal(
    description: &mut TableDescription,
    section: &TableConfig,
    now: Lsn,
) -> Result<(), Fault> {
    // A topic that gets no deletes is not meant to lose rows.
    let is_log = !section.publishes(Operation::Delete);
    match section.removed_partitions {
        RemovedPartitions::Delete if !is_log => {
            description.mark_stale(Staleness::of_keys(now, "a partition was truncated, detached or dropped"));
        }
        RemovedPartitions::Undecided if !is_log => {
            return Err(undecided_fault(
                &description.name,
                "has had a partition truncated, detached or dropped",
            ));
        }
        _ => description.partitions.has_kept_rows = true,
    }
    Ok(())
}

/// The fault for a partitioned table whose section lacks `removed_partitions`. `what` follows the table's name.
pub(super) fn undecided_fault(table: &TableName, what: &str) -> Fault {
    Fault::new(
        Code::Table,
        format!(
            "{table} {what}, and the connector file does not say what becomes of a removed partition's rows"
        ),
        "In its section, set `removed_partitions = \"delete\"` to publish a delete for each of those rows, or \
        `removed_partitions = \"keep\"` to leave them in the topic, as for a partition that is archived.",
    )
}
