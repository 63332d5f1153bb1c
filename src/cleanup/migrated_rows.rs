//! Keeps clean-up away from rows that a migration may have brought in, or made unrecognisable.
//!
//! A partition that is attached brings rows that never went through the stream, and so does a partition that was
//! unlogged for a while. A change to the id column makes the list of spared ids useless.
//!
//! To notice these, clean-up stores *marks*. A mark is a text that changes when a partition is attached or gets a
//! new file, or when the id column is altered. On finding a mark that it has not stored, clean-up lists the rows
//! that may be affected, and never deletes them.
//!
//! The marks and the list are both stored in `outfall.spared`, under floors that no transaction id can have.

use outfall_core::fault::Fault;

use super::sql::{OutboxCleanup, ROW_BY_ROW, is_older_than};
use crate::backfill::work_table::column_text_sql;
use crate::postgres::literal;

/// The floor under which the ids of these rows are stored.
pub const MIGRATED_FLOOR: i64 = 0;
/// The floor under which the marks are stored.
const MARKS_FLOOR: i64 = -1;

/// A query with one row for each leaf partition, and these columns besides `relid` and `mark`:
///
/// - `is_attached`: the partition, or a table above it, was created on its own and attached afterwards.
/// - `is_recent`: it became a partition after the publication was created.
/// - `is_rewritten`: it has got a new file since then, as happens with SET LOGGED.
///
/// The catalog shows how a partition was added. CREATE TABLE … PARTITION OF writes the columns' rows in the same
/// transaction as the row in `pg_inherits`, and before it. ATTACH PARTITION rewrites every column's row.
fn partitions(outbox: &OutboxCleanup<'_>) -> String {
    let OutboxCleanup { table, publication_oid, .. } = outbox;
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

/// The text after `FROM` that selects the id column's catalog row.
fn id_attribute(outbox: &OutboxCleanup<'_>) -> String {
    format!("pg_attribute WHERE attrelid = {} AND attname = {}", outbox.table.oid, literal(outbox.id_column))
}

/// A query for the marks that the table has now.
fn marks(outbox: &OutboxCleanup<'_>) -> String {
    format!(
        "SELECT mark FROM ({}) p UNION ALL SELECT 'id ' || attnum || ' ' || xmin FROM {}",
        partitions(outbox),
        id_attribute(outbox)
    )
}

/// A query for the OIDs of the table or its partitions in which `xmin` does not show when a row was inserted.
/// Either rows were updated there, or the table was rewritten after the publication was created. A rewrite can be
/// dated because the new file's number comes from the same counter as the OIDs.
pub fn partitions_with_unreliable_xmin(outbox: &OutboxCleanup<'_>) -> String {
    let OutboxCleanup { table, publication_oid, .. } = outbox;
    format!(
        "SELECT oid FROM pg_class WHERE oid IN (SELECT {0}::oid UNION SELECT relid FROM pg_partition_tree({0})) \
           AND (pg_stat_get_tuples_updated(oid) > 0 OR (relfilenode <> oid AND relfilenode NOT BETWEEN oid AND {publication_oid}))",
        table.oid
    )
}

/// If the table has a new mark, lists the rows that may be affected, and stores the current marks. `floor` is the
/// outbox's floor, if it has one.
pub async fn list_rows(outbox: &OutboxCleanup<'_>, floor: Option<u64>) -> Result<(), Fault> {
    let this_outbox = outbox.this_outbox();
    let stored_marks = format!("SELECT id FROM outfall.spared WHERE {this_outbox} AND floor = {MARKS_FLOOR}");
    let is_unchanged = format!("SELECT NOT EXISTS ({} EXCEPT {stored_marks})", marks(outbox));
    if outbox.session.query_one(&outbox.doing(), &is_unchanged).await?.flag(0) {
        return Ok(());
    }
    let is_first_pass = format!("NOT EXISTS ({stored_marks})");
    let id_predates_floor = floor.map_or("true".to_owned(), is_older_than);
    // If the id column has changed since ids were listed, the listed rows cannot be recognised, so all are kept.
    let has_new_id = format!(
        "EXISTS (SELECT FROM {} AND 'id ' || attnum || ' ' || xmin NOT IN ({stored_marks}) AND NOT ({is_first_pass} AND {id_predates_floor})) \
         AND EXISTS (SELECT FROM outfall.spared WHERE {this_outbox} AND floor >= {MIGRATED_FLOOR} AND id IS NOT NULL)",
        id_attribute(outbox)
    );
    let new_partitions = format!(
        "SELECT relid FROM ({}) p WHERE mark NOT IN ({stored_marks}) AND (is_rewritten OR (is_attached AND (is_recent OR NOT {is_first_pass})))",
        partitions(outbox)
    );
    // An UPDATE that moves a row to another partition counts as a deletion. The moved row could be in any
    // partition, so all rows are kept.
    let has_moved_rows =
        format!("EXISTS ({new_partitions} AND is_attached AND pg_stat_get_tuples_deleted(relid) > 0)");
    let slot = literal(outbox.slot);
    let oid = outbox.table.oid;
    let id = column_text_sql(outbox.id_column);
    let table = outbox.table.name.sql();
    // This is a single statement, so the marks and the listed rows come from the same snapshot.
    let sql = format!(
        "WITH old_marks AS (DELETE FROM outfall.spared WHERE {this_outbox} AND floor = {MARKS_FLOOR}), \
           doubt AS MATERIALIZED (SELECT ({has_new_id}) OR {has_moved_rows} AS outfall_all, ARRAY({new_partitions}) AS outfall_new) \
         INSERT INTO outfall.spared (slot, table_oid, floor, id) \
         SELECT {slot}, {oid}::oid, {MIGRATED_FLOOR}, coalesce({id}, '') COLLATE \"default\" FROM {table} \
           WHERE (SELECT outfall_all OR outfall_new <> '{{}}' FROM doubt) \
             AND ((SELECT outfall_all FROM doubt) OR tableoid IN (SELECT unnest(outfall_new) FROM doubt)) \
         UNION ALL SELECT {slot}, {oid}, {MARKS_FLOOR}, mark FROM ({}) marks",
        marks(outbox)
    );
    outbox.session.long_query(&outbox.doing(), &sql).await?;
    Ok(())
}

/// A condition that holds for a row that is not on the list. `id` is an expression for the row's id as text.
/// If the table has got a new mark since [`list_rows`], the condition holds for no row.
pub fn is_not_listed(outbox: &OutboxCleanup<'_>, id: &str) -> String {
    let listed = format!(
        "FROM outfall.spared d(d1, d_slot, d_oid, d_floor, d_id) WHERE d_slot = {} AND d_oid = {}",
        literal(outbox.slot),
        outbox.table.oid
    );
    format!(
        "NOT EXISTS ({} EXCEPT SELECT d_id {listed} AND d_floor = {MARKS_FLOOR}) \
         AND NOT EXISTS (SELECT {listed} AND d_floor = {MIGRATED_FLOOR} AND d_id = coalesce({id}, '') COLLATE \"default\" {ROW_BY_ROW})",
        marks(outbox)
    )
}
