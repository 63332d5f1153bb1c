//! A table's replica identity, which decides what the WAL keeps of a row that is updated or deleted.
//!
//! If a table has none, Postgres refuses the application's updates and deletes as soon as any publication includes
//! them. Outfall therefore checks before it publishes those operations.

use outfall_core::fault::{Code, Fault};

/// An SQL condition on the `pg_class` row `c`. It is true for a table or partition whose updates and deletes would fail
/// if they were published. That includes a partitioned table without a primary key, because that table's next partition
/// would have no identity.
pub(super) const IS_MISSING: &str = "relkind IN ('r', 'p') AND CASE \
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

/// An SQL condition that is true if the table or one of its partitions has no replica identity.
/// `oid` is an SQL expression.
pub fn is_missing_sql(oid: &str) -> String {
    format!(
        "EXISTS (WITH RECURSIVE tree(oid) AS (SELECT {oid}::oid UNION SELECT inhrelid FROM tree \
           JOIN pg_inherits ON inhparent = tree.oid JOIN pg_class part ON part.oid = inhrelid AND part.relispartition) \
         SELECT FROM tree JOIN pg_class c USING (oid) WHERE {IS_MISSING})"
    )
}

/// An SQL condition that is true if the table lacks a replica identity, and is not in the publication yet.
/// Adding such a table would break its updates and deletes. Both arguments are SQL expressions.
pub fn is_unpublishable_sql(oid: &str, publication: &str) -> String {
    format!(
        "{} AND {oid} NOT IN (SELECT relid FROM pg_publication, pg_get_publication_tables(pubname::text) WHERE pubname = {publication})",
        is_missing_sql(oid)
    )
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
