//! Looks up single facts about publications, and about the connectors that use them.

use outfall_core::event::TableName;
use outfall_core::fault::Fault;

use super::comment::{self, CONNECTOR_SEPARATOR, PREFIX};
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::table_lookup;
use crate::postgres::row::{literal, oid_array};
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

const DOING: &str = "read the publication";

/// Returns the name of the connector that last streamed from the slot. That is known only if the slot exists and
/// Outfall created its publication.
pub async fn last_connector(session: &Session, settings: &Settings) -> Result<Option<String>, Fault> {
    let sql = format!(
        "SELECT description FROM pg_publication p, obj_description(p.oid, 'pg_publication') description, pg_replication_slots \
         WHERE slot_name = {} AND starts_with(description, {}) ORDER BY p.oid DESC LIMIT 1",
        literal(&settings.slot),
        literal(&format!("{},", comment::created(&settings.slot)))
    );
    let Some(row) = session.query(DOING, &sql).await?.pop() else { return Ok(None) };
    Ok(row.get::<String>(0)?.split_once(CONNECTOR_SEPARATOR).map(|(_, connector)| connector.to_owned()))
}

/// Returns the current name of the publication with this OID, or `None` if it does not exist.
pub async fn name_of(session: &Session, oid: u32) -> Result<Option<String>, Fault> {
    let sql = format!("SELECT pubname FROM pg_publication WHERE oid = {oid}");
    session.query(DOING, &sql).await?.first().map(|row| row.get(0)).transpose()
}

/// Returns the OID and name of each table that the publication lists by name, except for the `known` tables and
/// their partitions.
pub async fn other_tables(
    session: &Session,
    oid: u32,
    known: &[u32],
) -> Result<Vec<(u32, TableName)>, Fault> {
    let sql = format!("SELECT prrelid::oid FROM pg_publication_rel WHERE prpubid = {oid}");
    let rows = session.query(DOING, &sql).await?;
    let mut oids = rows.iter().map(|row| row.get(0)).collect::<Result<Vec<u32>, _>>()?;
    oids.retain(|oid| !known.contains(oid));
    Ok(table_lookup::existing(session, &oids, known).await?.into_iter().collect())
}

/// Returns an SQL condition for the rows of an ordinary table that the connector's publication sends.
pub async fn row_filter(session: &Session, settings: &Settings, table_oid: u32) -> Result<String, Fault> {
    if session.major_version < 15 {
        return Ok("true".into());
    }
    let sql = format!(
        "SELECT coalesce(min(pg_get_expr(prqual, prrelid)), 'true') FROM pg_publication_rel \
         JOIN pg_publication p ON p.oid = prpubid WHERE pubname = {} AND prrelid = {table_oid}",
        literal(&settings.table_publication)
    );
    session.query_one(DOING, &sql).await?.get(0)
}

/// Whether the publication has `publish_via_partition_root`, which sends a partition's rows under the name of the
/// partitioned table. This is true for a missing publication, since Outfall would create it with that option.
pub async fn is_via_root(session: &Session, name: &str) -> Result<bool, Fault> {
    let sql = format!("SELECT pubviaroot FROM pg_publication WHERE pubname = {}", literal(name));
    Ok(session.query(DOING, &sql).await?.first().is_none_or(|row| row.flag(0)))
}

/// Whether the publication exists, has `publish_via_partition_root`, and was not created by Outfall.
pub async fn is_external_and_via_root(session: &Session, name: &str) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT FROM pg_publication WHERE pubname = {} AND pubviaroot AND NOT starts_with(coalesce(obj_description(oid, 'pg_publication'), ''), '{PREFIX}')",
        literal(name)
    );
    Ok(!session.query(DOING, &sql).await?.is_empty())
}

/// Finds other Outfall connectors in this database whose publication has one of `tables`. Returns the name of each
/// connector's slot, with the name of one such table.
pub async fn other_slots(
    session: &Session,
    settings: &Settings,
    tables: &[Table],
) -> Result<Vec<(String, String)>, Fault> {
    let oids = oid_array(&Vec::from_iter(tables.iter().map(|table| table.oid)));
    let sql = format!(
        "WITH covering AS MATERIALIZED (\
           SELECT pubname, split_part(obj_description(p.oid, 'pg_publication'), ',', 1) AS mark, t.relid \
           FROM pg_publication p, pg_get_publication_tables(pubname) t WHERE t.relid = ANY ({oids})) \
         SELECT DISTINCT ON (slot_name) slot_name, relid::regclass FROM pg_replication_slots, covering \
         WHERE database = current_database() AND NOT temporary AND slot_name <> {slot} AND starts_with(slot_name, 'outfall_') \
           AND (pubname = slot_name OR mark = '{PREFIX} ' || slot_name OR (pubname = {publication} AND pubname <> {slot})) LIMIT 20",
        slot = literal(&settings.slot),
        publication = literal(&settings.publication)
    );
    let rows = session.query("look for other connectors' slots", &sql).await?;
    rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
}
