//! Explains what consumers will and will not see of each ordinary table. That depends mostly on the table's
//! replica identity.

use std::collections::BTreeMap;

use outfall_core::capture::{OnMigration, Pattern, TableConfig};
use outfall_core::event::TableName;
use outfall_core::text::quoted;

use super::report::{NeededTopic, Report};
use crate::config::{Connector, Source};
use crate::pipeline::{self, Catalog};
use crate::postgres::catalog::replica_identity;
use crate::postgres::literal;

/// Adds notes and warnings for each ordinary table, and returns the tables' topics.
pub fn explain<'a>(connector: &'a Connector, catalog: &Catalog, report: &mut Report) -> Vec<NeededTopic> {
    let mut topics = Vec::new();
    for (source, table) in catalog.ordinary_sources() {
        if connector.source(source).table().is_some_and(|section| section.has_signals) {
            continue;
        }
        let name = &table.name;
        let encoder =
            pipeline::present_encoder(connector, source, &table.definition, None, &Default::default());
        let identity = &table.identity;
        // The catalog has already reported why there is no encoder.
        let Ok(encoder) = encoder else { continue };
        topics.push(NeededTopic { source, topic: encoder.topic().to_owned() });
        let key = Vec::from_iter(encoder.key_columns().map(quoted)).join(", ");
        if key.is_empty() {
            report.warnings.push(format!(
                "{name} has no key, so its records have none: they keep no order, and a delete has no tombstone. Set `key`."
            ));
        }
        let ignores_repairs =
            matches!(connector.source(source), Source::Table(it) if it.on_migration == OnMigration::Ignore);
        if identity.has_deferrable_key && ignores_repairs {
            report.warnings.push(format!(
                "the primary key of {name} is deferrable. Where rows swap their keys, a key's delete can follow its new row, and a consumer then loses that row. Remove `on_migration = \"ignore\"` to prevent that."
            ));
        }
        let subject = if key.is_empty() { name.to_string() } else { format!("{name} is keyed by {key}. It") };
        if let Some(table_or_partition) = &identity.table_without_identity {
            report.warnings.push(replica_identity::missing_fault(table_or_partition).to_string());
        } else if identity.is_full {
            report.notes.push(format!(
                "{subject} has REPLICA IDENTITY FULL, so an update or a delete shows the whole old row."
            ));
        } else {
            let large_values = if identity.has_large_values {
                ", and a large value that an update leaves alone shows as a placeholder"
            } else {
                ""
            };
            report.notes.push(format!(
                "{subject} has a key as its replica identity, so an update shows no old row, a delete shows only that key{large_values}. \
                 For whole rows, at the cost of more WAL, run ALTER TABLE {name} REPLICA IDENTITY FULL;"
            ));
        }
        if !identity.tracks_context
            && let Some(column) = encoder.metadata_column()
        {
            report.warnings.push(stale_metadata_warning(name, column));
        }
    }
    for pattern in unmatched(connector, catalog, |section| section.except_columns.iter().collect()) {
        report.warnings.push(format!(
            "the exclusion {} matches no column of a captured table, so it excludes nothing.",
            quoted(pattern)
        ));
    }
    let masked = |section: &'a TableConfig| section.masks.iter().map(|(pattern, _)| pattern).collect();
    for pattern in unmatched(connector, catalog, masked) {
        report.warnings.push(format!(
            "the mask for {} matches no column of a captured table, so it masks nothing.",
            quoted(pattern)
        ));
    }
    topics
}

fn stale_metadata_warning(table: &TableName, column: &str) -> String {
    format!(
        "the column {} of {table} supplies the headers, and no trigger refreshes it, so an update that does not set it would carry an old routing key. \
         Run SELECT outfall.track_context({}, {}); Or set `metadata = false`.",
        quoted(column),
        literal(&table.to_string()),
        literal(column)
    )
}

/// Returns those of the sections' `patterns` that match no column of any table to which they apply.
fn unmatched<'a>(
    connector: &'a Connector,
    catalog: &Catalog,
    patterns: impl Fn(&'a TableConfig) -> Vec<&'a Pattern>,
) -> Vec<&'a str> {
    let mut has_match = BTreeMap::<&str, bool>::new();
    for (source, table) in catalog.ordinary_sources() {
        let Source::Table(table_config) = connector.source(source) else { continue };
        for pattern in patterns(table_config) {
            *has_match.entry(pattern.text()).or_default() |= table
                .all_columns()
                .any(|column| pattern.matches_column(std::slice::from_ref(&table.name), column));
        }
    }
    has_match.into_iter().filter(|(_, has_match)| !has_match).map(|(pattern, _)| pattern).collect()
}
