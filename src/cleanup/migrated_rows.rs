//! Keeps clean-up away from rows that a migration may have brought in, or made unrecognisable.
//!
//! A partition that is attached brings rows that never went through the stream, and so does one that has been
//! unlogged. A change to the id column makes the list of spared ids useless. Clean-up keeps a mark for each
//! partition's attachment and file, and for the id column.
//! When it meets one without a mark, it lists the rows that are there, and keeps them for good.
//!
//! Both live in `outfall.spared`, under floors that no transaction has.

use outfall_core::fault::Fault;

use super::sql::{OutboxCleanup, ROW_BY_ROW, is_older_than};
use crate::backfill::work_table::printed;
use crate::postgres::catalog::table::Table;
use crate::postgres::literal;

/// The floor of the rows that are kept.
pub const DOUBTED: i64 = 0;
/// The floor of the marks.
const MARKED: i64 = -1;

/// Yields `relid, mark, is_attached, is_recent, is_rewritten` for each partition. `is_attached`: it, or a table
/// above it, was created on its own and attached afterwards. `is_recent`: that happened after the publication was
/// made. `is_rewritten`: it has got a new file since then, as SET LOGGED gives it.
///
/// ATTACH PARTITION rewrites the catalog row of every column. CREATE TABLE … PARTITION OF writes those rows
/// in the same transaction as the row in `pg_inherits`, and before it.
fn partitions(chore: &OutboxCleanup<'_>) -> String {
    let OutboxCleanup { table, publication_oid, .. } = chore;
    format!(
        "SELECT leaf.relid::oid, 'partition ' || leaf.relid::oid || ' ' || string_agg(i.xmin::text, ' ' ORDER BY i.inhrelid) \
             || ' ' || pg_relation_filenode(leaf.relid) AS mark, \
           bool_or(NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = i.inhrelid AND a.attnum > 0 AND NOT a.attisdropped \
             AND a.xmin = i.xmin AND a.cmin::text::bigint < i.cmin::text::bigint)) AS is_attached, \
           bool_or(age(i.xmin) <= coalesce((SELECT max(age(xmin)) FILTER (WHERE age(xmin) > 0) FROM pg_depend \
             WHERE refclassid = 'pg_publication'::regclass AND refobjid = {publication_oid}), 2147483647)) AS is_recent, \
           pg_relation_filenode(leaf.relid) > greatest(leaf.relid::oid, {publication_oid}::oid) AS is_rewritten \
         FROM pg_partition_tree({0}) leaf, pg_partition_ancestors(leaf.relid) above \
           JOIN pg_inherits i ON i.inhrelid = above.relid \
         WHERE leaf.isleaf AND above.relid IN (SELECT relid FROM pg_partition_tree({0}) WHERE level > 0) GROUP BY leaf.relid",
        table.oid
    )
}

fn id_attribute(chore: &OutboxCleanup<'_>) -> String {
    format!("pg_attribute WHERE attrelid = {} AND attname = {}", chore.table.oid, literal(chore.id_column))
}

/// Yields the marks that the table has now.
fn marks(chore: &OutboxCleanup<'_>) -> String {
    format!(
        "SELECT mark FROM ({}) p UNION ALL SELECT 'id ' || attnum || ' ' || xmin FROM {}",
        partitions(chore),
        id_attribute(chore)
    )
}

/// Yields the table or those of its partitions in which `xmin` no longer tells a row's age: rows were updated
/// there, or it was rewritten after the publication was made. A rewrite takes its file's number from the OIDs.
pub fn disturbed_partitions(table: &Table, publication_oid: u32) -> String {
    format!(
        "SELECT oid FROM pg_class WHERE oid IN (SELECT {0}::oid UNION SELECT relid FROM pg_partition_tree({0})) \
           AND (pg_stat_get_tuples_updated(oid) > 0 OR (relfilenode <> oid AND relfilenode NOT BETWEEN oid AND {publication_oid}))",
        table.oid
    )
}

/// Lists the rows that are in doubt, and brings the marks up to date. `floor` is that of the spared rows.
pub async fn review(chore: &OutboxCleanup<'_>, floor: Option<u64>) -> Result<(), Fault> {
    let (ours, slot, oid) = (chore.ours(), literal(chore.slot), chore.table.oid);
    let known = format!("SELECT id FROM outfall.spared WHERE {ours} AND floor = {MARKED}");
    let is_unchanged = format!("SELECT NOT EXISTS ({} EXCEPT {known})", marks(chore));
    if chore.session.query_one(&chore.doing(), &is_unchanged).await?.flag(0) {
        return Ok(());
    }
    let is_first = format!("NOT EXISTS ({known})");
    let was_id_settled = floor.map_or("true".to_owned(), is_older_than);
    let has_new_id = format!(
        "EXISTS (SELECT FROM {} AND 'id ' || attnum || ' ' || xmin NOT IN ({known}) AND NOT ({is_first} AND {was_id_settled})) \
         AND EXISTS (SELECT FROM outfall.spared WHERE {ours} AND floor >= {DOUBTED} AND id IS NOT NULL)",
        id_attribute(chore)
    );
    let new_partitions = format!(
        "SELECT relid FROM ({}) p WHERE mark NOT IN ({known}) AND (is_rewritten OR (is_attached AND (is_recent OR NOT {is_first})))",
        partitions(chore)
    );
    // An UPDATE that moves a row to another partition counts as a deletion.
    let has_moved_rows =
        format!("EXISTS ({new_partitions} AND is_attached AND pg_stat_get_tuples_deleted(relid) > 0)");
    let (id, table) = (printed(chore.id_column), chore.table.name.sql());
    // One statement sees one catalog, so the marks describe the rows that were listed.
    let sql = format!(
        "WITH old_marks AS (DELETE FROM outfall.spared WHERE {ours} AND floor = {MARKED}), \
           doubt AS MATERIALIZED (SELECT ({has_new_id}) OR {has_moved_rows} AS outfall_all, ARRAY({new_partitions}) AS outfall_new) \
         INSERT INTO outfall.spared (slot, table_oid, floor, id) \
         SELECT {slot}, {oid}::oid, {DOUBTED}, coalesce({id}, '') COLLATE \"default\" FROM {table} \
           WHERE (SELECT outfall_all OR outfall_new <> '{{}}' FROM doubt) \
             AND ((SELECT outfall_all FROM doubt) OR tableoid IN (SELECT unnest(outfall_new) FROM doubt)) \
         UNION ALL SELECT {slot}, {oid}, {MARKED}, mark FROM ({}) marks",
        marks(chore)
    );
    chore.session.long_query(&chore.doing(), &sql).await.map(drop)
}

/// A condition on a row whose printed id is `id`. It holds for no row once the table has changed since [`review`].
pub fn is_not_listed(chore: &OutboxCleanup<'_>, id: &str) -> String {
    let listed = format!(
        "FROM outfall.spared d(d1, d_slot, d_oid, d_floor, d_id) WHERE d_slot = {} AND d_oid = {}",
        literal(chore.slot),
        chore.table.oid
    );
    format!(
        "NOT EXISTS ({} EXCEPT SELECT d_id {listed} AND d_floor = {MARKED}) \
         AND NOT EXISTS (SELECT {listed} AND d_floor = {DOUBTED} AND d_id = coalesce({id}, '') COLLATE \"default\" {ROW_BY_ROW})",
        marks(chore)
    )
}
