//! Checks that the stream still has every row of the connector's sources, and keeps the checkpoint's list of
//! sources up to date.
//!
//! A healthy slot does not prove this. Rows are also lost if a source is missing from the connector file, or
//! if the publication was changed.

use std::collections::{BTreeMap, BTreeSet};

pub use super::start_facts::SourceFacts;
use super::start_facts::StartFacts;
use crate::checkpoint::{Checkpoint, Publication, SkippedTables, TrackedTable};
use crate::event::TableName;
use crate::fault::{Code, Fault};
use crate::text::{quoted, shell_word};

/// Fails if running with this connector file would skip events that nobody has agreed to lose.
pub fn check_connector_file(facts: &StartFacts) -> Result<(), Fault> {
    let Some(checkpoint) = &facts.checkpoint else { return Ok(()) };
    if let Some(table) =
        missing_from_file(facts).find(|table| !table.may_leave && !facts.sources.may_be_removed)
    {
        let cause = format!(
            "the connector publishes {}, and this file lacks it, so running with this file would skip its events",
            table.name
        );
        let fix = format!(
            "If the file is out of date, deploy the newer one; until then this worker leaves the slot to the others. \
             To stop publishing it, run `outfall sources remove {} --table {}`.",
            Fault::FILE,
            shell_word(&table.name.to_string())
        );
        return Err(Fault::new(Code::SourceMissing, cause, fix));
    }
    check_message_keys(checkpoint, &facts.tables)?;
    check_trust_is_set(checkpoint, &facts.sources)
}

/// Fails if a source has published WAL messages from every role, and the file does not set `trust` for it.
fn check_trust_is_set(checkpoint: &Checkpoint, sources: &SourceFacts) -> Result<(), Fault> {
    let trusted_every_role = |name: &&TableName| {
        TrackedTable::find(&checkpoint.tables, TrackedTable::MESSAGES_OID, name)
            .is_some_and(|index| checkpoint.tables[index].signing.is_none())
    };
    let Some(name) = sources.without_trust.iter().find(trusted_every_role) else { return Ok(()) };
    Err(Fault::new(
        Code::MessageTrust,
        format!(
            "the connector has so far published the WAL messages with the prefix {} of every role, and its file does not say whom to trust",
            quoted(&name.name)
        ),
        "If the applications call outfall.emit_message, apply `outfall sql` and set `trust = \"signed\"` under [[messages]]. \
         If they call pg_logical_emit_message themselves, set `trust = \"every-role\"`. Either way, the messages that are waiting in the slot are published.",
    ))
}

/// Fails if the database no longer has the key that signed a source's WAL messages.
fn check_message_keys(checkpoint: &Checkpoint, tables: &[TrackedTable]) -> Result<(), Fault> {
    let has_other_key = |table: &&TrackedTable| {
        let tracked =
            table.find_in(&checkpoint.tables).and_then(|index| checkpoint.tables[index].signing.as_ref());
        tracked.zip(table.signing.as_ref()).is_some_and(|(tracked, current)| tracked.key_id != current.key_id)
    };
    let Some(table) = tables.iter().filter(|table| table.signing.is_some()).find(has_other_key) else {
        return Ok(());
    };
    Err(Fault::new(
        Code::MessageTrust,
        format!(
            "outfall.message_key has lost the key that signed the WAL messages with the prefix {}, so the messages that are waiting in the slot cannot be checked",
            quoted(&table.name.name)
        ),
        "Restore its row. Or run once with `trust = \"every-role\"` under [[messages]], which publishes them unchecked.",
    ))
}

/// The sources that the connector publishes and that still exist, but that are missing from the connector
/// file.
pub fn missing_from_file(facts: &StartFacts) -> impl Iterator<Item = &TrackedTable> {
    let tracked = facts.checkpoint.as_ref().map_or(&[][..], |checkpoint| &checkpoint.tables);
    let listed = BTreeSet::from_iter(facts.tables.iter().filter_map(|table| table.find_in(tracked)));
    let exists = |table: &TrackedTable| {
        let SourceFacts { existing_oids, departed_oids, .. } = &facts.sources;
        table.oid == TrackedTable::MESSAGES_OID
            || (existing_oids.contains(&table.oid) && !departed_oids.contains(&table.oid))
    };
    let unlisted = tracked
        .iter()
        .enumerate()
        .filter(move |(index, table)| !listed.contains(index) && !table.left && exists(table));
    unlisted.map(|(_, table)| table)
}

/// Fails if the checkpoint's publication still exists, but was renamed, or is not the one that the connector
/// file names.
pub fn check_publication_name(checkpoint: &Checkpoint, facts: &StartFacts) -> Result<(), Fault> {
    let Some(current) = &facts.sources.publication_name else { return Ok(()) };
    let old = quoted(&checkpoint.publication.name);
    if *current != checkpoint.publication.name {
        let cause = format!(
            "the publication {old} was renamed to {}, and one stream cannot have both names",
            quoted(current)
        );
        return Err(Fault::gap(Code::PublicationLost, cause));
    }
    if facts.publication.as_ref() == Some(&checkpoint.publication) {
        return Ok(());
    }
    let cause = format!("the slot is read with the publication {old}, and the file names another");
    let fault = Fault::gap(Code::PublicationLost, cause);
    Err(Fault {
        fix: format!(
            "Set `postgres.publication` back to {old}. Or, to switch to the other publication: {}",
            fault.fix
        ),
        ..fault
    })
}

/// Fails if the publication was replaced, or if one of `tables` has been out of the publication or the
/// connector file.
///
/// Postgres decides what to send from the catalog as it was at each commit. Rows that were written while a
/// table was out of the publication never arrive, even if the publication is correct now.
pub fn check_tables(
    checkpoint: &Checkpoint,
    publication: Option<&Publication>,
    tables: &[TrackedTable],
) -> Result<(), Fault> {
    let name = quoted(&checkpoint.publication.name);
    let publication_lost = |cause: String| Err(Fault::gap(Code::PublicationLost, cause));
    match publication {
        None => {
            return publication_lost(format!(
                "the publication {name} was dropped, so Postgres cannot send the rows committed since then"
            ));
        }
        Some(current) if current.oid != checkpoint.publication.oid => {
            return publication_lost(format!(
                "the publication {} is not the one that the slot started with ({name} was dropped or replaced), \
                 so Postgres cannot send the rows committed in between",
                quoted(&current.name)
            ));
        }
        Some(_) => {}
    }
    for table in tables {
        let Some(tracked) = table.find_in(&checkpoint.tables).map(|index| &checkpoint.tables[index]) else {
            continue;
        };
        if tracked.left {
            return publication_lost(format!(
                "{} was out of the connector file for a time, and its rows were skipped",
                table.name
            ));
        }
        if tracked.has_lost_rows {
            return publication_lost(format!(
                "{} was written to before the publication had it, and not all of those rows can be found (rows were deleted, or it has been a partition)",
                table.name
            ));
        }
        if tracked.membership != table.membership {
            return publication_lost(format!(
                "{} has been out of the publication (it was removed, or dropped and created again), \
                 and Postgres does not send the rows written meanwhile",
                table.name
            ));
        }
    }
    Ok(())
}

/// The OIDs of the publications whose catalog row has changed since the checkpoint recorded it.
pub fn changed_publications(checkpoint: &Checkpoint, versions: &BTreeMap<u32, u32>) -> Vec<u32> {
    let has_changed =
        |(oid, tracked): &(&u32, &u32)| versions.get(oid).is_some_and(|version| version != *tracked);
    checkpoint.publication_versions.iter().filter(has_changed).map(|(oid, _)| *oid).collect()
}

/// Fails if a publication was altered. The catalog does not show what the change was, so a person must decide
/// whether it was harmless.
pub fn check_publication_versions(
    checkpoint: &Checkpoint,
    versions: &BTreeMap<u32, u32>,
) -> Result<(), Fault> {
    let Some(oid) = changed_publications(checkpoint, versions).pop() else { return Ok(()) };
    let publication = if oid == checkpoint.publication.oid {
        format!("the publication {}", quoted(&checkpoint.publication.name))
    } else {
        "the publication of the [[table]] sections".to_owned()
    };
    let file = Fault::FILE;
    Err(Fault::new(
        Code::PublicationChanged,
        format!(
            "{publication} was altered, and if its `publish` was wrong for a while, Postgres has left rows out"
        ),
        format!(
            "If the change was harmless, such as a new owner, run `outfall recover {file} --accept-gap`. Otherwise run \
             `outfall recover {file} --from-table` to publish the rows that the topics lack. Both keep the slot."
        ),
    ))
}

/// Updates the checkpoint's sources from the catalog, marks those that have left the connector file, and
/// forgets the ordinary tables that are gone.
/// Returns the indexes in `facts.tables` of the new sources, which are not added to the checkpoint here.
pub fn update_tracked_sources(checkpoint: &mut Checkpoint, facts: &StartFacts) -> Vec<usize> {
    let tables = &facts.tables;
    let needed_from = checkpoint.oldest_needed_lsn();
    // For each source of the file, the index of its entry in the checkpoint.
    let entries: Vec<_> = tables.iter().map(|table| table.find_in(&checkpoint.tables)).collect();
    for (entry, tracked) in checkpoint.tables.iter_mut().enumerate() {
        match entries.iter().position(|other| *other == Some(entry)) {
            Some(index) => update_tracked_table(tracked, &tables[index]),
            None => tracked.left |= !facts.sources.departed_oids.contains(&tracked.oid),
        }
        tracked.copied.take_if(|copied| copied.until <= needed_from);
    }
    checkpoint.tables.retain(|tracked| {
        // An entry also says which of the table's changes in the backlog are skipped.
        let is_in_use = tracked.from > needed_from || tracked.copied.is_some();
        let is_awaited = facts.sources.awaited_oids.contains(&tracked.oid);
        is_in_use || is_awaited || !facts.sources.departed_oids.contains(&tracked.oid)
    });
    checkpoint.snapshots.retain_mut(|snapshot| {
        let Some(table) = tables.iter().find(|table| table.oid == snapshot.oid) else { return false };
        snapshot.table = table.name.clone();
        true
    });
    checkpoint.publication_versions = facts.sources.publication_versions.clone();
    if let Some(skipped) = &mut checkpoint.skipped_tables {
        skipped.oids.retain(|oid| facts.sources.existing_oids.contains(oid));
    } else if let Some(known_above_oid) = facts.sources.newest_oid {
        checkpoint.skipped_tables = Some(SkippedTables { known_above_oid, oids: BTreeSet::new() });
    }
    (0..tables.len()).filter(|index| entries[*index].is_none()).collect()
}

fn update_tracked_table(tracked: &mut TrackedTable, current: &TrackedTable) {
    tracked.name = current.name.clone();
    tracked.oid = current.oid;
    tracked.is_ordinary = current.is_ordinary;
    for (setting, since) in &current.columns {
        tracked.columns.entry(setting.clone()).or_insert(*since);
    }
    // `signing` changes only when `trust` does. Messages from before `signing.from` have no signature to
    // check, and are published.
    if tracked.signing.is_some() != current.signing.is_some() {
        tracked.signing = current.signing.clone();
    }
}
