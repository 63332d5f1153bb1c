//! Finds the tables that a connector's patterns match, and decides about a matching table that the stream shows first.

use std::collections::BTreeSet;

use outfall_core::capture::SourceTarget;
use outfall_core::description::TableDefinition;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::Relation;

use crate::config::Connector;
use crate::pipeline::encoders::present_encoder;
use crate::postgres::catalog::publication::needs_identity;
use crate::postgres::catalog::table_lookup::Candidate;

const MAX_TABLES: usize = 2000;

/// A table, and the index of the first pattern that matches it.
pub(super) struct Match<'a> {
    pub pattern: usize,
    pub table: &'a Candidate,
}

/// Returns the candidates that match one of `patterns`, except for the `named` ones. `is_via_root` says whether the
/// publication sends a partition's rows under the name of its partitioned table.
pub(super) fn find_matches<'a>(
    candidates: impl Iterator<Item = &'a Candidate>,
    patterns: &[&SourceTarget],
    named: &BTreeSet<u32>,
    is_via_root: bool,
) -> Result<Vec<Match<'a>>, Fault> {
    let mut selected = Vec::new();
    for table in candidates.filter(|table| table.is_logged) {
        if named.contains(&table.oid) {
            selected.push((None, table));
        } else if let Some(pattern) = patterns.iter().position(|target| target.selects(&table.name)) {
            selected.push((Some(pattern), table));
        }
    }
    // The stream names either a partitioned table or its partitions. If both are selected, only one kind counts.
    let oids = BTreeSet::from_iter(selected.iter().map(|(_, table)| table.oid));
    let parents = BTreeSet::from_iter(selected.iter().flat_map(|(_, table)| &table.ancestors));
    let mut matches = Vec::new();
    for (pattern, table) in selected {
        let is_covered_by_another = if is_via_root {
            table.ancestors.iter().any(|oid| oids.contains(oid))
        } else {
            parents.contains(&table.oid)
        };
        if !is_covered_by_another && let Some(pattern) = pattern {
            matches.push(Match { pattern, table });
        }
    }
    if matches.len() > MAX_TABLES {
        let cause = format!("the connector's patterns match more than {MAX_TABLES} tables");
        return Err(Fault::new(Code::Table, cause, "Narrow them."));
    }
    Ok(matches)
}

/// Whether a table's changes are withheld although the file selects the name that they carry. This holds for every
/// table, including one that has been a source.
pub fn withholds_streamed_table(connector: &Connector, relation: &Relation) -> bool {
    let selection = &connector.selection;
    match selection.exclusions.tables.get(&relation.oid) {
        _ if selection.tables.contains_key(&relation.oid) => false,
        Some(excluded) if excluded.published_as.as_ref() == Some(&relation.name) => false,
        Some(_) => true,
        None => selection.passed_over.contains(&relation.oid),
    }
}

/// Whether the changes of a table are published, if the file selects its name and it was not a source when the run
/// started. `definition` is `None` if the table has been dropped since. `was_skipped` says whether the stream has passed
/// over earlier changes of the table.
///
/// In doubt the answer is no. If the table joins later, a snapshot then brings its rows.
pub fn admits_streamed_table(
    connector: &Connector,
    relation: &Relation,
    definition: Option<&TableDefinition>,
    was_skipped: bool,
) -> bool {
    let selection = &connector.selection;
    let Some(source) = connector.table_source(&relation.name) else { return false };
    let Some(section) = connector.source(source).table() else { return false };
    if selection.is_waiting(relation.oid) {
        return false;
    }
    let Ok(topic) = section.topic_of(&relation.name) else { return false };
    // Only a start compares the topics of all tables. One that a table of the same name has used is safe.
    let may_collide =
        section.exact_topic_of(&relation.name) != topic || selection.inexact_topics.contains(&topic);
    if may_collide && !selection.memory.names().any(|name| *name == relation.name) {
        return false;
    }
    if section.target.selector.is_some() && may_be_excluded(connector, relation, definition) {
        return false;
    }
    let Some(definition) = definition else { return true };
    let Ok(encoder) = present_encoder(connector, source, definition, None, &Default::default()) else {
        return false;
    };
    let is_in_identity =
        |name: &str| relation.columns.iter().any(|column| column.is_in_identity && column.name == name);
    let lacks_old_key = needs_identity(&section.operations) && !encoder.key_columns().all(is_in_identity);
    // The rows of a table without a key cannot be both streamed and copied, because nothing would merge the two.
    let must_be_copied = was_skipped && encoder.key_columns().next().is_none();
    !(lacks_old_key || must_be_copied || (section.refuses_partitioned && definition.is_partitioned))
}

/// Whether a start might keep the table out, although a pattern matches its name.
fn may_be_excluded(connector: &Connector, relation: &Relation, definition: Option<&TableDefinition>) -> bool {
    let selection = &connector.selection;
    let is_from_extension = match definition {
        Some(definition) => definition.is_from_extension,
        None => {
            let was_published = selection.memory.names().any(|name| name.schema == relation.name.schema);
            !was_published && !selection.ordinary_schemas.contains(&relation.name.schema)
        }
    };
    let was_excluded =
        |name: &TableName| selection.lifted_patterns.iter().any(|pattern| pattern.matches_table(name));
    let parents = definition.map_or(&[][..], |definition| &definition.parents);
    let has_excluded_parent = parents.iter().any(|parent| {
        connector.excludes(&parent.name) || selection.exclusions.tables.contains_key(&parent.oid)
    });
    let columns = Vec::from_iter(relation.columns.iter().map(|column| column.name.clone()));
    let may_have_been_partition =
        selection.exclusions.tables.range(..relation.oid).any(|(_, parent)| parent.resembles(&columns));
    is_from_extension || was_excluded(&relation.name) || has_excluded_parent || may_have_been_partition
}

/// Returns the fault for rows of a matching outbox that is not among the run's sources. The user sees it only if
/// the next start does not find that table either.
pub fn unknown_table(table: &TableName) -> Fault {
    Fault::new(
        Code::Table,
        format!(
            "the stream has rows of {table}, which matches the connector's patterns, and has been dropped or renamed since"
        ),
        "To continue without those rows, exclude that name from the patterns.",
    )
}
