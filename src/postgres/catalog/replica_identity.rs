//! A table's replica identity, which decides what the WAL keeps of a row that is updated or deleted.
//!
//! If a table has none, Postgres refuses the application's updates and deletes as soon as any publication includes
//! them. Outfall therefore checks before it publishes those operations.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;

use super::table::Table;
use crate::postgres::row::{literal, oid_array};
use crate::postgres::session::Session;

const DOING: &str = "read the tables' replica identities";

/// A query for the tables and partitions whose updates and deletes would fail if they were published. It includes
/// a partitioned table without a primary key, because that table's next partition would have no identity.
const WITHOUT_IDENTITY: &str = "SELECT oid FROM pg_class c WHERE relkind IN ('r', 'p') AND CASE \
    WHEN relkind = 'p' THEN NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) \
    WHEN relreplident = 'f' THEN current_setting('server_version_num')::int >= 180000 \
      AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped) \
    ELSE NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate \
      AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END \
      AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey) AND attgenerated <> '' \
        AND current_setting('server_version_num')::int >= 180000)) END";

#[derive(Clone, Debug)]
pub struct ReplicaIdentity {
    /// Whether the table and all its partitions have REPLICA IDENTITY FULL.
    pub is_full: bool,
    /// The SQL name of the table or of one of its partitions, if that has no replica identity.
    pub table_without_identity: Option<String>,
    /// Whether the table or a partition has a TOAST table.
    pub has_large_values: bool,
    /// Whether the table has the trigger of `outfall.track_context`, and that trigger is enabled.
    pub tracks_context: bool,
    pub has_deferrable_key: bool,
}

/// A subquery for a table and all its partitions. `oid` is an SQL expression.
fn partition_tree(oid: &str) -> String {
    format!("(SELECT {oid}::regclass UNION SELECT relid FROM pg_partition_tree({oid}))")
}

pub async fn read(session: &Session, table: &Table) -> Result<ReplicaIdentity, Fault> {
    let sql = format!(
        "SELECT bool_and(relreplident = 'f'), ({WITHOUT_IDENTITY} AND c.oid IN {0} LIMIT 1)::regclass, bool_or(reltoastrelid <> 0), \
           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = {1} AND tgname = 'outfall_track_context' AND tgenabled <> 'D'), \
           EXISTS (SELECT FROM pg_index WHERE indrelid = {1} AND indisprimary AND NOT indimmediate) \
         FROM pg_class WHERE oid IN {0}",
        partition_tree(&table.oid.to_string()),
        table.oid
    );
    let row = session.query_one(DOING, &sql).await?;
    let table_without_identity = row.optional::<String>(1)?.map(|name| printable(name.as_bytes()));
    Ok(ReplicaIdentity {
        is_full: row.flag(0),
        table_without_identity,
        has_large_values: row.flag(2),
        tracks_context: row.flag(3),
        has_deferrable_key: row.flag(4),
    })
}

/// An SQL condition that is true if the table or one of its partitions has no replica identity.
/// `oid` is an SQL expression.
pub fn is_missing_sql(oid: &str) -> String {
    format!("EXISTS ({WITHOUT_IDENTITY} AND c.oid IN {})", partition_tree(oid))
}

/// An SQL condition that is true if the table lacks a replica identity, and is not in the publication yet.
/// Adding such a table would break its updates and deletes. Both arguments are SQL expressions.
pub fn is_unpublishable_sql(oid: &str, publication: &str) -> String {
    format!(
        "{} AND {oid} NOT IN (SELECT relid FROM pg_publication, pg_get_publication_tables(pubname::text) WHERE pubname = {publication})",
        is_missing_sql(oid)
    )
}

/// Returns those of `oids` that lack a replica identity, and are not in the publication yet.
pub async fn unpublishable(session: &Session, oids: &[u32], publication: &str) -> Result<Vec<u32>, Fault> {
    let sql = format!(
        "SELECT t FROM unnest({}) t WHERE {}",
        oid_array(oids),
        is_unpublishable_sql("t", &literal(publication))
    );
    session.query(DOING, &sql).await?.iter().map(|row| row.get(0)).collect()
}

/// The fault for a table or partition without a replica identity. `table` is its SQL name.
pub fn missing_fault(table: &str) -> Fault {
    Fault::new(
        Code::Table,
        format!(
            "{table} has no replica identity that Postgres can publish, so the application's updates and deletes there would fail once they were published"
        ),
        format!(
            "Give it a primary key that is not deferrable, and run ALTER TABLE {table} REPLICA IDENTITY DEFAULT; \
             Or run ALTER TABLE {table} REPLICA IDENTITY FULL; A partitioned table needs the key, since a new partition does not inherit FULL. \
             From Postgres 18 on, the identity may hold no generated column."
        ),
    )
}
