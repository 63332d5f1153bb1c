//! Finds the tables that a connector's patterns stand for. It is done anew for each run, and a run
//! ends when it meets a table that has come since, so the next one takes that table up before its first row.

use std::sync::Arc;

use super::Connector;
use crate::capture::Outbox;
use crate::event::{Code, Fault, Identifier, TableName};
use crate::postgres::table::Table;
use crate::postgres::{Session, publication};

const MAX_TABLES: usize = 2000;

/// It connects only if there are patterns.
pub async fn resolve(connector: &Arc<Connector>) -> Result<Arc<Connector>, Fault> {
    if connector.patterns.is_empty() {
        return Ok(connector.clone());
    }
    let outboxes = outboxes(connector, &Session::connect(&connector.postgres.conninfo).await?).await?;
    Ok(Arc::new(Connector { outboxes, ..(**connector).clone() }))
}

/// Those that are named, and then those that match.
pub async fn outboxes(connector: &Connector, session: &Session) -> Result<Vec<Outbox>, Fault> {
    let mut outboxes =
        Vec::from_iter(connector.outboxes.iter().filter(|outbox| outbox.selector.is_none()).cloned());
    let is_named = |table: &TableName| {
        let is = |typed: &Identifier, name: &str| typed.find([name].into_iter()).is_some();
        outboxes.iter().any(|outbox| is(&outbox.schema, &table.schema) && is(&outbox.table, &table.name))
    };
    let pattern = |table: &TableName| {
        connector.patterns.iter().find(|it| it.selector.as_ref().is_some_and(|it| it.selects(table)))
    };
    let mut found = Table::candidates(session).await?;
    found.retain(|(table, ..)| pattern(table).is_some() || is_named(table));
    // Of a partitioned table and its partitions, the stream names only one.
    let by_root = publication::names_roots(session, &connector.postgres).await?;
    let is_shadowed = |oid: &u32, above: &[u32]| match by_root {
        true => found.iter().any(|(_, other, _)| above.contains(other)),
        false => found.iter().any(|(_, _, others)| others.contains(oid)),
    };
    if found.len() > MAX_TABLES {
        return Err(Fault::new(
            Code::Table,
            format!("the connector's patterns match more than {MAX_TABLES} tables"),
            "Narrow them.",
        ));
    }
    let matched = found
        .iter()
        .filter(|(table, oid, above)| !is_named(table) && !is_shadowed(oid, above))
        .filter_map(|(table, ..)| {
            Some(Outbox {
                schema: Identifier::exact(&table.schema),
                table: Identifier::exact(&table.name),
                ..pattern(table)?.clone()
            })
        });
    outboxes.extend(Vec::from_iter(matched));
    Ok(outboxes)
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
