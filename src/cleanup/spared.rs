//! Lists in `outfall.spared` the ids of the rows below an outbox's floor, which may never have been published.
//!
//! Each list also has an entry whose id is NULL. That entry shows that the list exists, even if it has no ids.

use outfall_core::fault::Fault;

use super::migrated_rows::{self, MIGRATED_FLOOR};
use super::sql::{CURRENT_XID, OutboxCleanup, ROW_BY_ROW, is_older_than};
use crate::backfill::work_table::column_text_sql;
use crate::postgres::literal;

/// Lists the rows from the transactions below `floor`, unless that has been done. All of those transactions must
/// have ended.
pub async fn list_rows(outbox: &OutboxCleanup<'_>, floor: u64) -> Result<(), Fault> {
    let this_outbox = outbox.this_outbox();
    let is_listed = format!(
        "SELECT EXISTS (SELECT FROM outfall.spared WHERE {this_outbox} AND floor = {floor} AND id IS NULL)"
    );
    if outbox.session.query_one(&outbox.doing(), &is_listed).await?.flag(0) {
        return Ok(());
    }
    // A row is listed if it is older than the floor, or if its age is unknown. That is so if its `xmin` is one of
    // the special values below 3, if the ids have wrapped around since the floor, or if its partition was updated
    // or rewritten. The rows of an earlier list are taken over, because an update may have made them look new.
    let slot = literal(outbox.slot);
    let oid = outbox.table.oid;
    let sql = format!(
        "WITH earlier AS (DELETE FROM outfall.spared WHERE {this_outbox} AND floor > {MIGRATED_FLOOR} RETURNING id) \
         INSERT INTO outfall.spared (slot, table_oid, floor, id) SELECT {slot}, {oid}, {floor}, id FROM ( \
           SELECT {} AS id FROM {} WHERE {} OR xmin::text::bigint < 3 OR {CURRENT_XID} - {floor} >= 4294967296 OR tableoid IN ({}) \
           UNION SELECT id FROM earlier UNION SELECT NULL) ids",
        column_text_sql(outbox.id_column),
        outbox.table.name.sql(),
        is_older_than(floor),
        migrated_rows::partitions_with_unreliable_xmin(outbox)
    );
    outbox.session.long_query(&outbox.doing(), &sql).await?;
    Ok(())
}

/// A condition that holds for a row that is not on the list for `floor`. `id` is an expression for the row's id as
/// text. The condition holds for no row while the list does not exist, and never for a row without an id.
pub fn is_not_listed(outbox: &OutboxCleanup<'_>, floor: u64, id: &str) -> String {
    let listed = format!(
        "SELECT FROM outfall.spared s(s1, s_slot, s_oid, s_floor, s_id) WHERE s_slot = {} AND s_oid = {} AND s_floor = {floor}",
        literal(outbox.slot),
        outbox.table.oid
    );
    format!(
        "{id} IS NOT NULL AND EXISTS ({listed} AND s_id IS NULL) \
         AND NOT EXISTS ({listed} AND s_id = {id} COLLATE \"default\" {ROW_BY_ROW})"
    )
}
