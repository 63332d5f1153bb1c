//! Finds the open transactions of this database that a table must wait for before it joins a connector.

use std::collections::BTreeSet;

use outfall_core::fault::Fault;

use crate::postgres::row::oid_array;
use crate::postgres::session::Session;

const DOING: &str = "look for open transactions";

/// A transaction that has a lock on a table, or on one of its partitions, or that waits for one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LockHolder {
    pub table_oid: u32,
    /// The transaction's virtual id.
    transaction: String,
    /// `None` for a prepared transaction.
    pub pid: Option<i32>,
}

/// Returns the transactions that write to one of these tables, or that alter it. A transaction keeps its locks until
/// other sessions can see its commit.
pub async fn lock_holders(session: &Session, oids: &[u32]) -> Result<BTreeSet<LockHolder>, Fault> {
    let sql = format!(
        "WITH RECURSIVE tree(root, oid) AS (SELECT t, t FROM unnest({}) t \
           UNION SELECT root, inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid) \
         SELECT root, virtualtransaction, pid FROM tree JOIN pg_locks ON relation = tree.oid \
         WHERE mode IN ('RowExclusiveLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') \
           AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        oid_array(oids)
    );
    let mut holders = BTreeSet::new();
    for row in session.query(DOING, &sql).await? {
        holders.insert(LockHolder {
            table_oid: row.get(0)?,
            transaction: row.get(1)?,
            pid: row.optional(2)?,
        });
    }
    Ok(holders)
}

/// Returns the id of each open transaction that has written to this database, with the PID of its process. A prepared
/// transaction has no process.
pub async fn writers(session: &Session) -> Result<Vec<(u32, Option<i32>)>, Fault> {
    let sql = "SELECT backend_xid, pid FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL; \
               SELECT transaction, NULL FROM pg_prepared_xacts WHERE database = current_database()";
    session.query(DOING, sql).await?.iter().map(|row| Ok((row.get(0)?, row.optional(1)?))).collect()
}
