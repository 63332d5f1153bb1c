//! What consumers will and will not see of each ordinary table, which its replica identity decides.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::text::quoted;

use super::Report;
use crate::config::{Connector, Source};
use crate::pipeline::{self, Catalog};
use crate::postgres::Session;
use crate::postgres::catalog::replica_identity;

/// Returns each table's topic, with its source.
pub async fn explain(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
    report: &mut Report,
) -> Vec<(usize, String)> {
    let mut topics = Vec::new();
    for (table, &source) in survey.captured.iter().zip(&survey.sources[survey.tables.len()..]) {
        let (name, recorder) = (
            &table.name,
            pipeline::change_encoder(connector, source, &table.shape(), table.default_record_key(), ""),
        );
        let (Some(identity), Ok(recorder)) =
            (report.note(replica_identity::read(session, table).await), recorder)
        else {
            continue;
        };
        topics.push((source, recorder.topic().to_owned()));
        let key = Vec::from_iter(recorder.key_columns().map(quoted)).join(", ");
        if key.is_empty() {
            report.warnings.push(format!("{name} has no key, so its records have none: they keep no order, and a delete has no tombstone. Set `key`."));
        }
        if identity.has_deferrable_key {
            report.warnings.push(format!(
                "the primary key of {name} is deferrable. Where rows swap their keys, a key's delete can follow its new row, and a consumer then loses that row."
            ));
        }
        let keyed = if key.is_empty() { String::new() } else { format!(" is keyed by {key}. It") };
        match &identity.table_without_identity {
            Some(part) => report.warnings.push(replica_identity::missing_fault(part).to_string()),
            None if identity.is_full => report.notes.push(format!(
                "{name}{keyed} has REPLICA IDENTITY FULL, so an update or a delete shows the whole old row."
            )),
            None => {
                let large = if identity.has_large_values {
                    ", and a large value that an update leaves alone shows as a placeholder"
                } else {
                    ""
                };
                report.notes.push(format!(
                    "{name}{keyed} has a key as its replica identity, so an update shows no old row, a delete shows only that key{large}. \
                     For whole rows, at the cost of more WAL, run ALTER TABLE {name} REPLICA IDENTITY FULL;"
                ))
            }
        }
        if let Some(column) = recorder.metadata_column().filter(|_| !identity.tracks_context) {
            report.warnings.push(format!(
                "the column {} of {name} seeds the headers, and nothing keeps it fresh, so an untagged update would carry an old routing key. \
                 Run SELECT outfall.track_context({}, {}); Or set `metadata = false`.",
                quoted(column),
                crate::postgres::literal(&name.to_string()),
                crate::postgres::literal(column)
            ));
        }
    }
    report.warnings.extend(idle_exclusions(connector, survey));
    topics
}

fn idle_exclusions(connector: &Connector, survey: &Catalog) -> BTreeSet<String> {
    let sections =
        survey.captured.iter().zip(&survey.sources[survey.tables.len()..]).filter_map(|(table, &source)| {
            let Source::Table(captured) = connector.source(source) else { return None };
            Some((table, captured))
        });
    let mut hides = BTreeMap::<&str, bool>::new();
    for (table, captured) in sections {
        for pattern in &captured.except_columns {
            *hides.entry(pattern.text()).or_default() |=
                table.all_columns().any(|column| captured.matches_column(pattern, &table.name, column));
        }
    }
    let warn = |(text, _)| {
        format!(
            "the exclusion {} matches no column of a captured table, so it keeps nothing in.",
            quoted(text)
        )
    };
    hides.into_iter().filter(|(_, hides)| !hides).map(warn).collect()
}
