//! The SQL of clean-up, which needs no timestamp and no flag in the outbox.
//!
//! Take a horizon, below which every transaction has ended, and then a WAL position. Once the slot
//! has passed that position, each row whose `xmin` is below the horizon has been through the stream.
//!
//! `xmin` has 32 bits, so it is compared by its distance from the present, modulo 2^32. A row newer
//! than the horizon is then never taken for older. A very old row can look new, and just waits.
//! That is no way to protect rows that were never published, so those are listed by id.

use std::time::Duration;

use outfall_core::fault::Fault;

use super::migrated_rows::{self, DOUBTED};
use crate::backfill::work_table::printed;
use crate::postgres::catalog::table::Table;
use crate::postgres::row::Row;
use crate::postgres::{Session, literal};

/// A batch is this many pages of the table, which makes 512 KiB.
const BATCH_PAGES: u64 = 64;
/// Ends a subquery, so that Postgres looks each row up in the index. Otherwise it may hash the whole list of
/// spared ids, once for every batch.
pub const ROW_BY_ROW: &str = "OFFSET 0";
const NOW: &str = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)";

/// Every transaction below this has ended.
pub async fn horizon(session: &Session) -> Result<u64, Fault> {
    session
        .query_one("read the oldest open transaction", "SELECT pg_snapshot_xmin(pg_current_snapshot())")
        .await?
        .get(0)
}

/// Every transaction that has written so far is below this.
pub async fn next_transaction(session: &Session) -> Result<u64, Fault> {
    session.query_one("take a transaction id", "SELECT pg_current_xact_id()").await?.get(0)
}

/// A condition on `xmin` that never holds for a row from the transaction `xid` or a later one.
pub fn is_older_than(xid: u64) -> String {
    format!("(({NOW} - xmin::text::bigint - 1) & 4294967295) >= {NOW} - {xid}")
}

/// One outbox's clean-up.
pub struct OutboxCleanup<'a> {
    pub session: &'a Session,
    pub slot: &'a str,
    pub generation: u16,
    pub table: &'a Table,
    pub id_column: &'a str,
    pub publication_oid: u32,
}

impl OutboxCleanup<'_> {
    pub(super) fn ours(&self) -> String {
        format!("slot = {} AND table_oid = {}", literal(self.slot), self.table.oid)
    }

    pub(super) fn doing(&self) -> String {
        format!("clean up {}", self.table.name)
    }

    /// Notes that the rows below `horizon` have been published by now.
    pub async fn note(&self, horizon: u64) -> Result<(), Fault> {
        let OutboxCleanup { slot, generation, table, .. } = self;
        let sql = format!(
            "INSERT INTO outfall.horizons VALUES ({}, {}, {generation}, {horizon}, now()) ON CONFLICT DO NOTHING",
            literal(slot),
            table.oid
        );
        self.session.query(&self.doing(), &sql).await.map(drop)
    }

    /// The highest horizon that was noted at least `keep` ago.
    pub async fn due(&self, keep: Duration) -> Result<Option<u64>, Fault> {
        let sql = format!(
            "SELECT max(horizon) FROM outfall.horizons WHERE {} AND generation = {} AND now() - published_at >= make_interval(secs => {})",
            self.ours(),
            self.generation,
            keep.as_secs()
        );
        self.session.query_one(&self.doing(), &sql).await?.optional(0)
    }

    /// Lists, once, the rows from transactions below `floor`. All of those must have ended.
    pub async fn spare(&self, floor: u64) -> Result<(), Fault> {
        let (ours, slot, oid) = (self.ours(), literal(self.slot), self.table.oid);
        let is_listed = format!(
            "SELECT EXISTS (SELECT FROM outfall.spared WHERE {ours} AND floor = {floor} AND id IS NULL)"
        );
        if self.session.query_one(&self.doing(), &is_listed).await?.flag(0) {
            return Ok(());
        }
        // Rows on an earlier list stay on it, as an update may have made them look new since.
        let sql = format!(
            "WITH earlier AS (DELETE FROM outfall.spared WHERE {ours} AND floor > {DOUBTED} RETURNING id) \
             INSERT INTO outfall.spared (slot, table_oid, floor, id) SELECT {slot}, {oid}, {floor}, id FROM ( \
               SELECT {} AS id FROM {} WHERE {} OR xmin::text::bigint < 3 OR {NOW} - {floor} >= 4294967296 OR tableoid IN ({}) \
               UNION SELECT id FROM earlier UNION SELECT NULL) ids",
            printed(self.id_column),
            self.table.name.sql(),
            is_older_than(floor),
            migrated_rows::disturbed_partitions(self.table, self.publication_oid)
        );
        self.session.long_query(&self.doing(), &sql).await.map(drop)
    }

    pub async fn pages(&self) -> Result<impl Iterator<Item = u64> + use<>, Fault> {
        let sql = format!(
            "SELECT max(pg_relation_size(relid)) / current_setting('block_size')::int FROM (SELECT {0}::regclass UNION SELECT relid FROM pg_partition_tree({0})) t(relid)",
            self.table.oid
        );
        Ok((0..self.session.query_one(&self.doing(), &sql).await?.get(0)?).step_by(BATCH_PAGES as usize))
    }

    /// Deletes one batch of the rows below `horizon` that meet `condition`, and returns how many.
    pub async fn delete(
        &self,
        first_page: u64,
        horizon: u64,
        floor: Option<u64>,
        condition: &str,
    ) -> Result<u64, Fault> {
        let id = format!("(SELECT {})", printed(self.id_column));
        // Without a complete list for this floor, nothing is deleted.
        let is_not_spared = floor.map_or("true".to_owned(), |floor| {
            let listed = format!("SELECT FROM outfall.spared s(s1, s_slot, s_oid, s_floor, s_id) WHERE s_slot = {} AND s_oid = {} AND s_floor = {floor}", literal(self.slot), self.table.oid);
            format!("{id} IS NOT NULL AND EXISTS ({listed} AND s_id IS NULL) AND NOT EXISTS ({listed} AND s_id = {id} COLLATE \"default\" {ROW_BY_ROW})")
        });
        let is_not_doubted = migrated_rows::is_not_listed(self, &id);
        let sql = format!(
            "WITH gone AS (DELETE FROM {} WHERE ctid >= '({first_page},0)' AND ctid < '({},0)' AND {} AND {is_not_spared} AND {is_not_doubted} AND {condition} RETURNING 1) \
             SELECT count(*) FROM gone",
            self.table.name.sql(),
            first_page + BATCH_PAGES,
            is_older_than(horizon)
        );
        Row::first_of(self.session.query(&self.doing(), &sql).await?)?.get(0)
    }

    /// Forgets the horizons that a finished pass has used up.
    pub async fn forget(&self, horizon: u64) -> Result<(), Fault> {
        let sql = format!(
            "DELETE FROM outfall.horizons WHERE {} AND (generation < {1} OR (generation = {1} AND horizon <= {horizon}))",
            self.ours(),
            self.generation
        );
        self.session.query(&self.doing(), &sql).await.map(drop)
    }
}

pub async fn erase(session: &Session, slot: &str) -> Result<(), Fault> {
    let delete = |table| format!("DELETE FROM outfall.{table} WHERE slot = {};", literal(slot));
    session
        .long_query("delete what clean-up has noted", &["horizons", "spared"].map(delete).concat())
        .await
        .map(drop)
}
