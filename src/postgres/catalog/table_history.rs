//! What the catalog, the statistics and the pages tell of a table's time before Postgres began to send its rows.

use outfall_core::fault::Fault;

use super::table::Table;
use crate::postgres::row::Row;
use crate::postgres::session::Session;

const DOING: &str = "look for rows that were written before the publication had their table";

#[derive(Clone, Copy)]
pub struct TableActivity {
    pub was_written: bool,
    /// Postgres may count a deletion up to ten seconds late.
    pub has_deletions: bool,
}

/// A change to the catalog, by its transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CatalogChange(u32);

pub async fn wear(session: &Session, table: &Table) -> Result<TableActivity, Fault> {
    let sql = format!(
        "SELECT coalesce(bool_or(pg_relation_size(oid) > 0), false), \
           coalesce(bool_or(pg_stat_get_tuples_deleted(oid) > 0 \
             OR (relfilenode <> oid AND pg_stat_get_tuples_inserted(oid) > pg_stat_get_live_tuples(oid))), false), \
           coalesce(sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid)), 0) \
         FROM pg_class WHERE relkind = 'r' AND oid IN (SELECT {0}::oid UNION SELECT relid FROM pg_partition_tree({0}))",
        table.oid
    );
    let row = session.query_one(DOING, &sql).await?;
    let (was_written, mut has_deletions) = (row.flag(0), row.flag(1));
    if was_written && !has_deletions && table.require_reading(session).is_ok() {
        // The statistics may be late or reset. A deleted row also leaves an unused place in its page.
        let sql = format!(
            "SELECT coalesce(sum(rows), 0), coalesce(sum(places), 0) FROM ( \
               SELECT count(*) AS rows, max((ctid::text::point)[1])::int AS places FROM {} \
               GROUP BY tableoid, (ctid::text::point)[0]) pages",
            table.own_rows()
        );
        let pages = Row::only(session.long_query(DOING, &sql).await?)?;
        let (counted, rows, places): (u64, u64, u64) = (row.get(2)?, pages.get(0)?, pages.get(1)?);
        has_deletions = rows == 0 || (rows < places && counted < places);
    }
    Ok(TableActivity { was_written, has_deletions })
}

/// No later change rewrites the catalog row of a system column.
pub async fn created(session: &Session, table: &Table) -> Result<CatalogChange, Fault> {
    let sql = format!("SELECT xmin FROM pg_attribute WHERE attrelid = {} AND attnum = -1", table.oid);
    session.query_one(DOING, &sql).await?.get(0).map(CatalogChange)
}

/// `membership` is that of a [`crate::event::TrackedTable`] which has a catalog row.
pub async fn published(session: &Session, membership: u32) -> Result<CatalogChange, Fault> {
    let mut sql = format!("SELECT xmin FROM pg_publication_rel WHERE oid = {membership}");
    if session.major_version >= 15 {
        sql += &format!(" UNION ALL SELECT xmin FROM pg_publication_namespace WHERE oid = {membership}");
    }
    session.query_one(DOING, &sql).await?.get(0).map(CatalogChange)
}

/// When the table stopped being a partition, if it was one. DETACH PARTITION rewrites the catalog row of every
/// column at once, which no ordinary change does.
pub async fn detached(session: &Session, table: &Table) -> Result<Option<CatalogChange>, Fault> {
    let sql = format!(
        "SELECT min(a.xmin::text) FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid \
         WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped AND NOT relispartition HAVING count(DISTINCT a.xmin::text) = 1",
        table.oid
    );
    let Some(row) = session.query(DOING, &sql).await?.pop() else { return Ok(None) };
    let (moment, created) = (CatalogChange(row.get(0)?), created(session, table).await?);
    Ok((moment != created).then_some(moment))
}

/// The rows of that very transaction count.
pub async fn has_rows_until(session: &Session, table: &Table, moment: CatalogChange) -> Result<bool, Fault> {
    has_rows(session, table, &format!("age(xmin) >= age('{}'::xid)", moment.0)).await
}

/// The rows of that very transaction count.
pub async fn has_rows_since(session: &Session, table: &Table, moment: CatalogChange) -> Result<bool, Fault> {
    has_rows(session, table, &format!("age(xmin) BETWEEN 0 AND age('{}'::xid)", moment.0)).await
}

async fn has_rows(session: &Session, table: &Table, condition: &str) -> Result<bool, Fault> {
    table.require_reading(session)?;
    let sql = format!("SELECT EXISTS (SELECT FROM {} WHERE {condition})", table.own_rows());
    Ok(Row::only(session.long_query(DOING, &sql).await?)?.flag(0))
}
