//! Reads the definitions of any number of tables in one query.
//!
//! The query takes no lock on the tables, so it does not wait for a migration that is running. That is why it walks
//! `pg_inherits` itself, and does not give `pg_get_expr` the table's OID.

use std::collections::BTreeSet;
use std::sync::Arc;

use outfall_core::capture::typed::money_modifier;
use outfall_core::description::{CatalogReading, TableDefinition};
use outfall_core::event::Column;
use outfall_core::fault::Fault;

use crate::postgres::error::Error;
use crate::postgres::row::oid_array;
use crate::postgres::session::Session;
use crate::postgres::visibility::Visibility;

const DOING: &str = "read the catalog";

/// The query, with `$oids` in place of the tables' OIDs. Its first row has the snapshot and the end of the WAL.
const DEFINITIONS: &str = include_str!("definitions.sql");

/// Reads the tables with these OIDs. Also returns which transactions the reading includes.
pub async fn read(session: &Session, oids: &[u32]) -> Result<(CatalogReading, Visibility), Fault> {
    let rows = session.query(DOING, &DEFINITIONS.replace("$oids", &oid_array(oids))).await?;
    let malformed = || Error::Protocol("a table's definition in another form").fault(DOING);
    let (first, tables) = rows.split_first().ok_or_else(malformed)?;
    let mut reading = CatalogReading {
        money_scale: session.money_scale,
        read_at: first.get(1)?,
        tables: oids.iter().map(|oid| (*oid, None)).collect(),
        empty_partitions: BTreeSet::new(),
    };
    for row in tables {
        let mut definition: TableDefinition =
            serde_json::from_str(&row.get::<String>(0)?).map_err(|_| malformed())?;
        // The query leaves each column's kind to be derived from its type.
        for attribute in &mut definition.attributes {
            let mut details = std::mem::take(&mut attribute.column.details);
            details.modifier = money_modifier(&details.base, session.money_scale).or(details.modifier);
            attribute.column = Column::with_type(std::mem::take(&mut attribute.column.name), details);
        }
        reading.tables.insert(definition.oid, Some(Arc::new(definition)));
    }
    Ok((reading, first.get(0)?))
}

/// Reads one table. Returns `None` if it does not exist.
pub async fn read_one(session: &Session, oid: u32) -> Result<Option<Arc<TableDefinition>>, Fault> {
    let (mut reading, _) = read(session, &[oid]).await?;
    Ok(reading.tables.remove(&oid).flatten())
}

/// Returns those of the tables that have never held a row. A table that a migration has locked does not count.
pub async fn without_rows(session: &Session, oids: &[u32]) -> Result<BTreeSet<u32>, Fault> {
    if oids.is_empty() {
        return Ok(BTreeSet::new());
    }
    let sql = format!(
        "SELECT t FROM unnest({}) t \
         WHERE CASE WHEN t NOT IN (SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND relation > 0) \
         THEN pg_relation_size(t) = 0 END",
        oid_array(oids)
    );
    session.query(DOING, &sql).await?.iter().map(|row| row.get(0)).collect()
}
