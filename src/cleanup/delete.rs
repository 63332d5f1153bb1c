//! Deletes an outbox's published rows. It goes through the table by page number, so it needs no index on the
//! outbox, and each of its transactions is short.

use outfall_core::fault::Fault;

use super::sql::{OutboxCleanup, is_older_than};
use super::{migrated_rows, spared};
use crate::backfill::work_table::column_text_sql;
use crate::postgres::row::Row;

/// How many pages one statement covers. With the usual page size, this is 512 KiB.
const BATCH_PAGES: u64 = 64;

/// Deletes the rows below `horizon` that meet the SQL `condition` and are not spared. Returns how many it deleted.
pub async fn delete_published_rows(
    outbox: &OutboxCleanup<'_>,
    horizon: u64,
    floor: Option<u64>,
    condition: &str,
) -> Result<u64, Fault> {
    let id = format!("(SELECT {})", column_text_sql(outbox.id_column));
    let is_not_spared = match floor {
        Some(floor) => spared::is_not_listed(outbox, floor, &id),
        None => "true".to_owned(),
    };
    let is_not_migrated = migrated_rows::is_not_listed(outbox, &id);
    let mut deleted = 0;
    for first_page in (0..page_count(outbox).await?).step_by(BATCH_PAGES as usize) {
        let sql = format!(
            "WITH gone AS (DELETE FROM {} WHERE ctid >= '({first_page},0)' AND ctid < '({},0)' AND {} AND {is_not_spared} AND {is_not_migrated} AND {condition} RETURNING 1) \
             SELECT count(*) FROM gone",
            outbox.table.name.sql(),
            first_page + BATCH_PAGES,
            is_older_than(horizon)
        );
        deleted += Row::first_of(outbox.session.query(&outbox.doing(), &sql).await?)?.get::<u64>(0)?;
    }
    Ok(deleted)
}

/// Returns the number of pages in the table, or in its largest partition.
async fn page_count(outbox: &OutboxCleanup<'_>) -> Result<u64, Fault> {
    let sql = format!(
        "SELECT max(pg_relation_size(relid)) / current_setting('block_size')::int FROM (SELECT {0}::regclass UNION SELECT relid FROM pg_partition_tree({0})) t(relid)",
        outbox.table.oid
    );
    outbox.session.query_one(&outbox.doing(), &sql).await?.get(0)
}
