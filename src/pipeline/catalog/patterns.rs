//! Finds the tables that a connector's patterns match.
//!
//! Each run does this at its start. A run ends when it meets a matching table that was created since, so the
//! next run adds that table before its first row.

use std::sync::Arc;

use outfall_core::capture::SourceTarget;
use outfall_core::description::TableDefinition;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::Relation;

use crate::config::Connector;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::{publication, replica_identity};

const MAX_TABLES: usize = 2000;

/// A table that a pattern could match.
struct Candidate {
    name: TableName,
    oid: u32,
    /// The OIDs of the partitioned tables that this one is a partition of, at any level.
    ancestors: Vec<u32>,
}

/// A table, and the index of the first pattern that matches it.
struct Match<'a> {
    pattern: usize,
    table: &'a Candidate,
}

/// Returns the connector with one section for each table that its patterns match. It connects to Postgres only
/// if there are patterns.
pub async fn resolve(connector: &Arc<Connector>) -> Result<Arc<Connector>, Fault> {
    if !connector.has_patterns() {
        return Ok(connector.clone());
    }
    resolve_in(connector, &Session::connect(&connector.postgres.conninfo).await?).await.map(Arc::new)
}

/// Like [`resolve`], over an open session. The tables that a section names come before those that match a
/// pattern. An outbox never also becomes an ordinary table.
pub async fn resolve_in(connector: &Connector, session: &Session) -> Result<Connector, Fault> {
    let settings = &connector.postgres;
    let mut resolved = connector.clone();
    resolved.outboxes.retain(|outbox| outbox.target.selector.is_none());
    resolved.tables.retain(|table_config| table_config.target.selector.is_none());
    let named_count = resolved.outboxes.len() + resolved.tables.len();
    let named = Vec::from_iter(resolved.sources().take(named_count).map(|source| source.target().clone()));
    let tables = Table::candidates(session).await?.into_iter();
    let mut candidates =
        Vec::from_iter(tables.map(|(name, oid, ancestors)| Candidate { name, oid, ancestors }));

    let patterns = Vec::from_iter(connector.outbox_patterns.iter().map(|outbox| &outbox.target));
    for found in find_matches(session, &settings.publication, &candidates, &patterns, &named).await? {
        let mut outbox = connector.outbox_patterns[found.pattern].clone();
        outbox.target.narrow_to(&found.table.name);
        resolved.outboxes.push(outbox);
    }
    let is_outbox = |table: &&Candidate| {
        resolved.outboxes.iter().any(|outbox| outbox.target.is_named(&table.name))
            || patterns.iter().any(|pattern| pattern.selects(&table.name))
    };
    let outbox_oids = Vec::from_iter(candidates.iter().filter(is_outbox).map(|table| table.oid));
    candidates
        .retain(|table| !table.ancestors.iter().chain([&table.oid]).any(|oid| outbox_oids.contains(oid)));

    let patterns = Vec::from_iter(connector.table_patterns.iter().map(|table_config| &table_config.target));
    let matches = find_matches(session, &settings.table_publication, &candidates, &patterns, &named).await?;
    let oids = Vec::from_iter(matches.iter().map(|found| found.table.oid));
    let unpublishable = replica_identity::unpublishable(session, &oids, &settings.table_publication).await?;
    resolved.skipped_tables.clear();
    for Match { pattern, table } in matches {
        if unpublishable.contains(&table.oid) {
            resolved.skipped_tables.push(table.name.clone());
        } else {
            let mut table_config = connector.table_patterns[pattern].clone();
            table_config.target.narrow_to(&table.name);
            resolved.tables.push(table_config);
        }
    }
    Ok(resolved)
}

/// Returns the candidates that match one of `patterns`, except those that a section names.
async fn find_matches<'a>(
    session: &Session,
    publication: &str,
    candidates: &'a [Candidate],
    patterns: &[&SourceTarget],
    named: &[SourceTarget],
) -> Result<Vec<Match<'a>>, Fault> {
    let is_named = |table: &Candidate| named.iter().any(|target| target.is_named(&table.name));
    let first_pattern = |table: &Candidate| patterns.iter().position(|target| target.selects(&table.name));
    let is_selected =
        |table: &&Candidate| !patterns.is_empty() && (first_pattern(table).is_some() || is_named(table));
    let selected = Vec::from_iter(candidates.iter().filter(is_selected));
    if selected.len() > MAX_TABLES {
        let cause = format!("the connector's patterns match more than {MAX_TABLES} tables");
        return Err(Fault::new(Code::Table, cause, "Narrow them."));
    }
    // The stream names either a partitioned table or its partitions. If both are selected, only one kind counts.
    let is_via_root = publication::is_via_root(session, publication).await?;
    let is_covered_by_another = |table: &Candidate| {
        if is_via_root {
            selected.iter().any(|other| table.ancestors.contains(&other.oid))
        } else {
            selected.iter().any(|other| other.ancestors.contains(&table.oid))
        }
    };
    let mut matches = Vec::new();
    for &table in &selected {
        if !is_named(table)
            && !is_covered_by_another(table)
            && let Some(pattern) = first_pattern(table)
        {
            matches.push(Match { pattern, table });
        }
    }
    Ok(matches)
}

/// Whether the changes of a table are published, if its name matches a pattern and it was not a source when the run
/// started. `definition` is `None` if the table has been dropped since.
pub fn admits_streamed_table(
    _connector: &Connector,
    _relation: &Relation,
    definition: Option<&TableDefinition>,
) -> bool {
    definition.is_none_or(|definition| !definition.is_from_extension)
}

/// Returns the fault for rows of a matching table that is not among the run's sources. The user sees it only if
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
