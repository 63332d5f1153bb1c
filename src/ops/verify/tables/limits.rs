//! What cannot be verified about a table, and which differences its settings ask for.

use outfall_core::capture::{ChangeEncoder, Format, OldRows, TableConfig};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Operation;

use super::report::{KeyVerdict, TableReport};
use crate::ops::inspection::Database;
use crate::postgres::catalog::table::Table;

/// Returns why the table's topic cannot be compared with it at all, as a clause.
pub fn obstacle(
    database: Database<'_>,
    checkpoint: &Checkpoint,
    table: &Table,
    encoder: &ChangeEncoder,
) -> Option<String> {
    let Database { connector, catalog, .. } = database;
    if encoder.key_columns().next().is_none() {
        return Some("its records have no key".into());
    }
    if connector
        .table_source(&table.name)
        .and_then(|source| connector.source(source).table())
        .is_some_and(|it| it.has_signals)
    {
        return Some("its rows are signals".into());
    }
    if encoder.has_transforms() {
        return Some("its section has transforms, so its records need not show its rows".into());
    }
    let shares_topic = |(section, other): &(&TableConfig, &Table)| {
        other.oid != table.oid && section.topic_of(&other.name).is_ok_and(|topic| topic == encoder.topic())
    };
    if let Some((_, other)) = connector.tables.iter().zip(&catalog.ordinary_tables).find(shares_topic) {
        return Some(format!("it shares its topic with {}, whose keys could be the same", other.name));
    }
    if !checkpoint.tables.iter().any(|tracked| tracked.oid == table.oid && !tracked.left) {
        return Some("the connector has not begun to publish it".into());
    }
    if checkpoint.blocked_tables.contains_key(&table.oid) {
        return Some("it is blocked. `outfall status` says why".into());
    }
    let backfill = &checkpoint.backfill;
    let is_in_backfill =
        backfill.parts.iter().any(|part| part.table_oid == table.oid && part.last_number > backfill.done);
    if is_in_backfill || checkpoint.snapshots.iter().any(|snapshot| snapshot.oid == table.oid) {
        return Some("its snapshot has not finished. `outfall status` shows the progress".into());
    }
    None
}

/// Returns the kinds of difference that the settings ask for, each with the reason.
pub fn intended(section: &TableConfig, checkpoint: &Checkpoint, oid: u32) -> Vec<(KeyVerdict, &'static str)> {
    let has_kept_rows = checkpoint.descriptions.get(&oid).is_some_and(|known| known.partitions.has_kept_rows);
    let cases = [
        (
            !section.publishes(Operation::Insert),
            KeyVerdict::Missing,
            "Missing keys are not reported, because `operations` lacks insert.",
        ),
        (
            !section.publishes(Operation::Update),
            KeyVerdict::Stale,
            "Stale keys are not reported, because `operations` lacks update.",
        ),
        (
            !section.publishes(Operation::Delete),
            KeyVerdict::Extra,
            "Extra keys are not reported, because the section publishes no deletes.",
        ),
        (
            has_kept_rows,
            KeyVerdict::Extra,
            "Extra keys are not reported, because the topic keeps the rows of a removed partition.",
        ),
    ];
    cases.into_iter().filter(|(applies, ..)| *applies).map(|(_, verdict, why)| (verdict, why)).collect()
}

/// Returns notes that help to interpret a table's counts.
pub fn explain(
    report: &TableReport,
    section: &TableConfig,
    checkpoint: &Checkpoint,
    oid: u32,
) -> Vec<String> {
    let has = |verdict| report.count(verdict) > 0;
    let has_skipped_rows = section.old_rows == OldRows::Leave
        || section.backfill_where.is_some()
        || checkpoint.tables.iter().any(|table| table.oid == oid && table.unpublished_below.is_some());
    let cases = [
        (
            section.value_format == Format::String,
            "Only the keys are compared, because the fields of the format \"string\" cannot be told apart.",
        ),
        (
            has(KeyVerdict::Missing) && has_skipped_rows,
            "Rows that `backfill`, `backfill_where` or an accepted gap left out count as missing. Leave them out with --where.",
        ),
        (
            has(KeyVerdict::Extra) && !section.publishes(Operation::Truncate),
            "This section publishes no record for a TRUNCATE, so the rows that one removed count as extra.",
        ),
        (
            has(KeyVerdict::UnknownValue),
            "A value is unknown if the topic has only the `unavailable` placeholder for it, because compaction or \
             retention has removed the earlier record. REPLICA IDENTITY FULL prevents that.",
        ),
        (
            has(KeyVerdict::Repeated),
            "Several rows have the same key, and folding keeps only one. Choose a `key` that is unique.",
        ),
        (has(KeyVerdict::Held), "A held key waits as a dead letter. `outfall dead-letters list` says why."),
        (
            has(KeyVerdict::Unpublishable),
            "An unpublishable row cannot be encoded with these settings, or its key is NULL.",
        ),
        (
            has(KeyVerdict::OtherWriter),
            "The topic also has keys that another connector or another table published.",
        ),
    ];
    let mut notes =
        Vec::from_iter(cases.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()));
    if let Some(stale) = checkpoint.descriptions.get(&oid).and_then(|known| known.stale.as_ref()) {
        notes.push(format!("The table is marked as stale, because {}.", stale.reason));
    }
    notes
}
