//! Finds out what happened to a table before it was in the publication.
//!
//! The stream has nothing from that time. The evidence is the `xmin` of catalog rows and of the table's own rows,
//! the statistics, and the unused slots in the table's pages.

use std::collections::BTreeSet;

use outfall_core::fault::Fault;

use super::table::Table;
use crate::postgres::row::{Row, oid_array};
use crate::postgres::session::Session;

const DOING: &str = "look for rows that were written before the publication had their table";

#[derive(Clone, Copy)]
pub struct TableActivity {
    /// Whether the table or one of its partitions has any page on disk.
    pub was_written: bool,
    /// Whether rows were deleted or truncated. Postgres's statistics may show a deletion up to ten seconds late.
    pub has_deletions: bool,
}

/// A change to the catalog, identified by the id of its transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CatalogChange(u32);

/// Returns those of the tables that have certainly had their name and their schema since they were created. A rename also
/// rewrites the catalog row of the table's row type, which hardly any other change does.
pub async fn never_renamed(session: &Session, oids: &[u32]) -> Result<BTreeSet<u32>, Fault> {
    let sql = format!(
        "SELECT c.oid FROM pg_class c JOIN pg_type t ON t.oid = reltype \
           JOIN pg_attribute system ON attrelid = c.oid AND attnum = -1 \
         WHERE c.oid = ANY ({}) AND t.xmin = system.xmin AND t.cmin = system.cmin",
        oid_array(oids)
    );
    session.query(DOING, &sql).await?.iter().map(|row| row.get(0)).collect()
}

/// Finds out whether the table was ever written to, and whether rows were removed from it.
pub async fn activity(session: &Session, table: &Table) -> Result<TableActivity, Fault> {
    let sql = format!(
        "SELECT coalesce(bool_or(pg_relation_size(oid) > 0), false), \
           coalesce(bool_or(pg_stat_get_tuples_deleted(oid) > 0 \
             OR (relfilenode <> oid AND pg_stat_get_tuples_inserted(oid) > pg_stat_get_live_tuples(oid))), false), \
           coalesce(sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid)), 0) \
         FROM pg_class WHERE relkind = 'r' AND oid IN (SELECT {0}::oid UNION SELECT relid FROM pg_partition_tree({0}))",
        table.oid
    );
    let row = session.query_one(DOING, &sql).await?;
    let was_written = row.flag(0);
    let mut has_deletions = row.flag(1);
    if was_written && !has_deletions && table.require_reading(session).is_ok() {
        // The statistics may be late, or may have been reset. But a deleted row also leaves an unused item slot in its
        // page. So do updates and rolled-back inserts, but the statistics count those as writes.
        let sql = format!(
            "SELECT coalesce(sum(rows), 0), coalesce(sum(places), 0) FROM ( \
               SELECT count(*) AS rows, max((ctid::text::point)[1])::int AS places FROM {} \
               GROUP BY tableoid, (ctid::text::point)[0]) pages",
            table.sql_from_item()
        );
        let pages = Row::first_of(session.long_query(DOING, &sql).await?)?;
        let counted_writes: u64 = row.get(2)?;
        let rows: u64 = pages.get(0)?;
        let item_slots: u64 = pages.get(1)?;
        has_deletions = rows == 0 || (rows < item_slots && counted_writes < item_slots);
    }
    Ok(TableActivity { was_written, has_deletions })
}

/// Returns the transaction that created the table. It reads the catalog row of a system column, which no later
/// change rewrites.
pub async fn created(session: &Session, table: &Table) -> Result<CatalogChange, Fault> {
    let sql = format!("SELECT xmin FROM pg_attribute WHERE attrelid = {} AND attnum = -1", table.oid);
    session.query_one(DOING, &sql).await?.get(0).map(CatalogChange)
}

/// Returns the transaction that added a table to the publication. `membership` is the OID of the catalog row that
/// lists the table or its schema, as in [`outfall_core::checkpoint::TrackedTable`].
pub async fn published(session: &Session, membership: u32) -> Result<CatalogChange, Fault> {
    let mut sql = format!("SELECT xmin FROM pg_publication_rel WHERE oid = {membership}");
    if session.major_version >= 15 {
        sql += &format!(" UNION ALL SELECT xmin FROM pg_publication_namespace WHERE oid = {membership}");
    }
    session.query_one(DOING, &sql).await?.get(0).map(CatalogChange)
}

/// Returns the transaction that detached the table, if it was once a partition. DETACH PARTITION can be recognized
/// because it rewrites the catalog rows of all columns at once, which no ordinary change does.
pub async fn detached(session: &Session, table: &Table) -> Result<Option<CatalogChange>, Fault> {
    let sql = format!(
        "SELECT min(a.xmin::text) FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid \
         WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped AND NOT relispartition HAVING count(DISTINCT a.xmin::text) = 1",
        table.oid
    );
    let Some(row) = session.query(DOING, &sql).await?.pop() else { return Ok(None) };
    let rewrite = CatalogChange(row.get(0)?);
    let creation = created(session, table).await?;
    Ok((rewrite != creation).then_some(rewrite))
}

/// Whether the table has a row that was written by the transaction of `change`, or by an earlier one.
pub async fn has_rows_until(session: &Session, table: &Table, change: CatalogChange) -> Result<bool, Fault> {
    has_rows(session, table, &format!("age(xmin) >= age('{}'::xid)", change.0)).await
}

/// Whether the table has a row that was written by the transaction of `change`, or by a later one.
pub async fn has_rows_since(session: &Session, table: &Table, change: CatalogChange) -> Result<bool, Fault> {
    has_rows(session, table, &format!("age(xmin) BETWEEN 0 AND age('{}'::xid)", change.0)).await
}

async fn has_rows(session: &Session, table: &Table, condition: &str) -> Result<bool, Fault> {
    table.require_reading(session)?;
    let sql = format!("SELECT EXISTS (SELECT FROM {} WHERE {condition})", table.sql_from_item());
    Ok(Row::first_of(session.long_query(DOING, &sql).await?)?.flag(0))
}
