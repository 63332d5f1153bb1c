//! Compares the sources of a connector file with those that the checkpoint tracks.

use std::collections::{BTreeMap, BTreeSet};

use super::resume::StartFacts;
use crate::checkpoint::{Checkpoint, PassedOver, Publication, TrackedTable};
use crate::event::TableName;
use crate::fault::{Code, Fault};
use crate::text::{quoted, shell_word};

/// What the catalog and the file say about the sources, beyond the list of them.
#[derive(Clone, Debug, Default)]
pub struct SourceFacts {
    /// The tables that the checkpoint knows, and that could still be sources of their own.
    pub existing_oids: BTreeSet<u32>,
    /// The config came through the Connect API, where every worker gets the same one.
    pub may_be_removed: bool,
    /// The sources of WAL messages whose section has no `trust`.
    pub without_trust: Vec<TableName>,
    /// See [`Checkpoint::publication_versions`].
    pub publication_versions: BTreeMap<u32, u32>,
    /// The name that the checkpoint's publication has now, if it still exists.
    pub publication_name: Option<String>,
    /// Every later table has a higher OID. Known only where the checkpoint lacks [`PassedOver`].
    pub newest_oid: Option<u32>,
}

/// Fails if running with this file would pass over events that nobody has agreed to lose.
pub fn check_file(facts: &StartFacts) -> Result<(), Fault> {
    let Some(checkpoint) = &facts.checkpoint else { return Ok(()) };
    if let Some(table) = unlisted(facts).find(|table| !table.may_leave && !facts.sources.may_be_removed) {
        let cause = format!(
            "the connector publishes {}, and this file lacks it, so running with this file would pass over its events",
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
    let was_open = |name: &&TableName| {
        TrackedTable::find(&checkpoint.tables, TrackedTable::MESSAGES, name)
            .is_some_and(|at| checkpoint.tables[at].signing.is_none())
    };
    let Some(name) = facts.sources.without_trust.iter().find(was_open) else { return Ok(()) };
    Err(Fault::new(
        Code::MessageTrust,
        format!(
            "the connector has so far published the WAL messages with the prefix {} of every role, and its file does not say whom to trust",
            quoted(&name.name)
        ),
        "If the applications call outfall.emit_message, apply `outfall sql` and set `trust = \"signed\"` under [[messages]]. \
         If they call pg_logical_emit_message themselves, set `trust = \"every-role\"`. Either way, the messages that wait are published.",
    ))
}

fn check_message_keys(checkpoint: &Checkpoint, tables: &[TrackedTable]) -> Result<(), Fault> {
    let has_other_key = |table: &&TrackedTable| {
        let known = table.find_in(&checkpoint.tables).and_then(|at| checkpoint.tables[at].signing.as_ref());
        known.zip(table.signing.as_ref()).is_some_and(|(known, now)| known.key_id != now.key_id)
    };
    let Some(table) = tables.iter().find(has_other_key) else { return Ok(()) };
    Err(Fault::new(
        Code::MessageTrust,
        format!(
            "outfall.message_key has lost the key that signed the WAL messages with the prefix {}, so those that wait cannot be checked",
            quoted(&table.name.name)
        ),
        "Restore its row. Or run once with `trust = \"every-role\"` under [[messages]], which publishes them unchecked.",
    ))
}

/// The sources that the connector publishes, that still exist, and that the file lacks.
pub fn unlisted(facts: &StartFacts) -> impl Iterator<Item = &TrackedTable> {
    let known = facts.checkpoint.as_ref().map_or(&[][..], |checkpoint| &checkpoint.tables);
    let listed = BTreeSet::from_iter(facts.tables.iter().filter_map(|table| table.find_in(known)));
    let exists = |table: &TrackedTable| {
        table.oid == TrackedTable::MESSAGES || facts.sources.existing_oids.contains(&table.oid)
    };
    let unlisted = known
        .iter()
        .enumerate()
        .filter(move |(at, table)| !listed.contains(at) && !table.left && exists(table));
    unlisted.map(|(_, table)| table)
}

/// Fails if the checkpoint's publication still exists, and the file or the catalog has another name for it.
pub fn check_publication_name(checkpoint: &Checkpoint, facts: &StartFacts) -> Result<(), Fault> {
    let Some(now) = &facts.sources.publication_name else { return Ok(()) };
    let old = quoted(&checkpoint.publication.name);
    if *now != checkpoint.publication.name {
        let cause = format!(
            "the publication {old} was renamed to {}, and one stream cannot have both names",
            quoted(now)
        );
        return Err(Fault::gap(Code::PublicationLost, cause));
    }
    if facts.publication.as_ref() == Some(&checkpoint.publication) {
        return Ok(());
    }
    let cause = format!("the slot is read with the publication {old}, and the file names another");
    let fault = Fault::gap(Code::PublicationLost, cause);
    Err(Fault {
        fix: format!("Set `postgres.publication` back to {old}. Or, to change over: {}", fault.fix),
        ..fault
    })
}

/// Postgres decides what to send by the catalog as it was at each commit. Rows from a time when a
/// table was out of the publication never arrive, however right the publication looks today.
pub fn check_tables(
    checkpoint: &Checkpoint,
    publication: Option<&Publication>,
    tables: &[TrackedTable],
) -> Result<(), Fault> {
    let name = quoted(&checkpoint.publication.name);
    let lost = |cause: String| Err(Fault::gap(Code::PublicationLost, cause));
    match publication {
        None => {
            return lost(format!(
                "the publication {name} was dropped, so Postgres cannot send the rows committed since"
            ));
        }
        Some(now) if now.oid != checkpoint.publication.oid => {
            return lost(format!(
                "the publication {} is not the one that the slot started with ({name} was dropped or replaced), \
                 so Postgres cannot send the rows committed in between",
                quoted(&now.name)
            ));
        }
        Some(_) => {}
    }
    for table in tables {
        let Some(known) = table.find_in(&checkpoint.tables).map(|at| &checkpoint.tables[at]) else {
            continue;
        };
        if known.left {
            return lost(format!(
                "{} was out of the connector file for a time, and its rows were passed over",
                table.name
            ));
        }
        if known.has_lost_rows {
            return lost(format!(
                "{} was written to before the publication had it, and not all of those rows can be found (rows were deleted, or it has been a partition)",
                table.name
            ));
        }
        if known.membership != table.membership {
            return lost(format!(
                "{} has been out of the publication (it was removed, or dropped and made again), \
                 and Postgres does not send the rows written meanwhile",
                table.name
            ));
        }
    }
    Ok(())
}

/// The OIDs of the publications whose catalog row has changed since the checkpoint noted it.
pub fn changed_publications(checkpoint: &Checkpoint, versions: &BTreeMap<u32, u32>) -> Vec<u32> {
    let has_changed =
        |(oid, known): &(&u32, &u32)| versions.get(oid).is_some_and(|version| version != *known);
    checkpoint.publication_versions.iter().filter(has_changed).map(|(oid, _)| *oid).collect()
}

pub fn check_versions(checkpoint: &Checkpoint, versions: &BTreeMap<u32, u32>) -> Result<(), Fault> {
    let Some(oid) = changed_publications(checkpoint, versions).pop() else { return Ok(()) };
    let publication = match oid == checkpoint.publication.oid {
        true => format!("the publication {}", quoted(&checkpoint.publication.name)),
        false => "the publication of the [[table]] sections".to_owned(),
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

/// Brings the checkpoint's sources up to date, notes those that have left, and returns the new ones.
pub fn track(checkpoint: &mut Checkpoint, facts: &StartFacts) -> Vec<usize> {
    let tables = &facts.tables;
    let found: Vec<_> = tables.iter().map(|table| table.find_in(&checkpoint.tables)).collect();
    for (at, known) in checkpoint.tables.iter_mut().enumerate() {
        match found.iter().position(|found| *found == Some(at)) {
            Some(index) => update(known, &tables[index]),
            None => known.left = true,
        }
    }
    checkpoint.snapshots.retain_mut(|snapshot| {
        let table = tables.iter().find(|table| table.oid == snapshot.oid);
        table.map(|table| snapshot.table = table.name.clone()).is_some()
    });
    checkpoint.publication_versions = facts.sources.publication_versions.clone();
    match &mut checkpoint.passed_over {
        Some(passed) => passed.oids.retain(|oid| facts.sources.existing_oids.contains(oid)),
        none => {
            *none = facts
                .sources
                .newest_oid
                .map(|known_above_oid| PassedOver { known_above_oid, oids: BTreeSet::new() })
        }
    }
    (0..tables.len()).filter(|index| found[*index].is_none()).collect()
}

fn update(known: &mut TrackedTable, now: &TrackedTable) {
    (known.name, known.oid) = (now.name.clone(), now.oid);
    for (setting, since) in &now.columns {
        known.columns.entry(setting.clone()).or_insert(*since);
    }
    // What was written before signing began cannot be checked. It is published.
    if known.signing.is_some() != now.signing.is_some() {
        known.signing = now.signing.clone();
    }
}
