//! The SQL that the parts of clean-up share.
//!
//! Outfall keeps transaction ids in their 64-bit form, but a row's `xmin` has only 32 bits and wraps around. So
//! `xmin` is compared by its distance from the present, modulo 2^32. A new row is then never mistaken for an old
//! one. A very old row can look new, which only delays its deletion. But it also means that `xmin` cannot protect
//! old rows that were never published, and that is why those are listed by id.

use outfall_core::fault::Fault;

use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, literal};

/// Put at the end of a subquery, this makes Postgres look each row up in the index. Otherwise it may hash the whole
/// list of spared ids, once for every batch.
pub(super) const ROW_BY_ROW: &str = "OFFSET 0";
/// An expression for a transaction id that is above that of every row that the statement can see.
pub(super) const CURRENT_XID: &str = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)";

/// The outbox that is being cleaned up, and the connection to do it with.
pub(super) struct OutboxCleanup<'a> {
    pub session: &'a Session,
    pub slot: &'a str,
    /// The checkpoint's generation. A horizon from another generation does not count.
    pub generation: u16,
    pub table: &'a Table,
    pub id_column: &'a str,
    pub publication_oid: u32,
}

impl OutboxCleanup<'_> {
    /// A condition that selects this outbox's rows in `outfall.horizons` or `outfall.spared`.
    pub fn this_outbox(&self) -> String {
        format!("slot = {} AND table_oid = {}", literal(self.slot), self.table.oid)
    }

    /// Describes the work for the message of a fault.
    pub fn doing(&self) -> String {
        format!("clean up {}", self.table.name)
    }
}

/// Returns a transaction id below which every transaction has ended.
pub async fn horizon(session: &Session) -> Result<u64, Fault> {
    session
        .query_one("read the oldest open transaction", "SELECT pg_snapshot_xmin(pg_current_snapshot())")
        .await?
        .get(0)
}

/// Returns a transaction id above that of every transaction that has written so far.
pub async fn next_transaction(session: &Session) -> Result<u64, Fault> {
    session.query_one("take a transaction id", "SELECT pg_current_xact_id()").await?.get(0)
}

/// A condition on `xmin` that never holds for a row from the transaction `xid` or a later one.
pub(super) fn is_older_than(xid: u64) -> String {
    format!("(({CURRENT_XID} - xmin::text::bigint - 1) & 4294967295) >= {CURRENT_XID} - {xid}")
}

/// Deletes everything that clean-up has recorded for the connector with this slot.
pub async fn erase(session: &Session, slot: &str) -> Result<(), Fault> {
    let delete = |table| format!("DELETE FROM outfall.{table} WHERE slot = {};", literal(slot));
    session
        .long_query("delete the records of clean-up", &["horizons", "spared"].map(delete).concat())
        .await?;
    Ok(())
}
