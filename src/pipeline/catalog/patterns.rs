//! Finds the tables that a connector's patterns stand for. It is done anew for each run, and a run
//! ends when it meets a table that has come since, so the next one takes that table up before its first row.

use std::sync::Arc;

use outfall_core::capture::SourceTarget;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};

use crate::config::Connector;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::{publication, replica_identity};

const MAX_TABLES: usize = 2000;

/// A table, its OID, and the partitioned tables that it is part of.
type Candidate = (TableName, u32, Vec<u32>);

/// It connects only if there are patterns.
pub async fn resolve(connector: &Arc<Connector>) -> Result<Arc<Connector>, Fault> {
    if !connector.has_patterns() {
        return Ok(connector.clone());
    }
    resolve_in(connector, &Session::connect(&connector.postgres.conninfo).await?).await.map(Arc::new)
}

/// Those that are named come first, and then those that match. An outbox is never an ordinary table too.
pub async fn resolve_in(connector: &Connector, session: &Session) -> Result<Connector, Fault> {
    let (mut resolved, settings) = (connector.clone(), &connector.postgres);
    resolved.outboxes.retain(|outbox| outbox.target.selector.is_none());
    resolved.tables.retain(|captured| captured.target.selector.is_none());
    let named = Vec::from_iter(
        resolved
            .sources()
            .take(resolved.outboxes.len() + resolved.tables.len())
            .map(|feed| feed.target().clone()),
    );
    let mut candidates = Table::candidates(session).await?;

    let patterns = Vec::from_iter(connector.outbox_patterns.iter().map(|outbox| &outbox.target));
    for (at, (table, ..)) in matches(session, &settings.publication, &candidates, &patterns, &named).await? {
        resolved.outboxes.push(connector.outbox_patterns[at].clone());
        resolved.outboxes.last_mut().iter_mut().for_each(|outbox| outbox.target.narrow_to(table));
    }
    let is_outbox = |table: &TableName| {
        resolved.outboxes.iter().any(|it| it.target.is_named(table))
            || patterns.iter().any(|it| it.selects(table))
    };
    let outboxes =
        Vec::from_iter(candidates.iter().filter(|(table, ..)| is_outbox(table)).map(|(_, oid, _)| *oid));
    candidates.retain(|(_, oid, above)| !above.iter().chain([oid]).any(|oid| outboxes.contains(oid)));

    let patterns = Vec::from_iter(connector.table_patterns.iter().map(|captured| &captured.target));
    let found = matches(session, &settings.table_publication, &candidates, &patterns, &named).await?;
    let oids = Vec::from_iter(found.iter().map(|(_, (_, oid, _))| *oid));
    let unfit = replica_identity::unpublishable(session, &oids, &settings.table_publication).await?;
    resolved.skipped_tables.clear();
    for (at, (table, oid, _)) in found {
        let mut captured = connector.table_patterns[at].clone();
        captured.target.narrow_to(table);
        if unfit.contains(oid) {
            resolved.skipped_tables.push(table.clone())
        } else {
            resolved.tables.push(captured)
        }
    }
    Ok(resolved)
}

/// The tables that no section names, each with the first pattern that selects it.
async fn matches<'a>(
    session: &Session,
    publication: &str,
    candidates: &'a [Candidate],
    patterns: &[&SourceTarget],
    named: &[SourceTarget],
) -> Result<Vec<(usize, &'a Candidate)>, Fault> {
    let is_named = |table: &TableName| named.iter().any(|target| target.is_named(table));
    let pattern = |table: &TableName| patterns.iter().position(|target| target.selects(table));
    let found = Vec::from_iter(
        candidates
            .iter()
            .filter(|(table, ..)| !patterns.is_empty() && (pattern(table).is_some() || is_named(table))),
    );
    if found.len() > MAX_TABLES {
        let cause = format!("the connector's patterns match more than {MAX_TABLES} tables");
        return Err(Fault::new(Code::Table, cause, "Narrow them."));
    }
    // Of a partitioned table and its partitions, the stream names only one.
    let by_root = publication::is_via_root(session, publication).await?;
    let is_shadowed = |oid: &u32, above: &[u32]| match by_root {
        true => found.iter().any(|(_, other, _)| above.contains(other)),
        false => found.iter().any(|(_, _, others)| others.contains(oid)),
    };
    let matched = found.iter().filter(|(table, oid, above)| !is_named(table) && !is_shadowed(oid, above));
    Ok(matched.filter_map(|candidate| Some((pattern(&candidate.0)?, *candidate))).collect())
}

/// A start that does not find the table either gives this to its user.
pub fn unknown_table(table: &TableName) -> Fault {
    Fault::new(
        Code::Table,
        format!(
            "the stream has rows of {table}, which matches the connector's patterns, and has been dropped or renamed since"
        ),
        "To go on without those rows, exclude that name from the patterns.",
    )
}
