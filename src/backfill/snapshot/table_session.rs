//! The transaction in which a snapshot reads its table. It locks the table, and ends with the signal.
//!
//! A table is known by its OID, but SQL needs its name. So each transaction looks the name up, and sends its signal
//! only if that name still means the same table. The transaction is read-only, because it may run an operator's
//! condition.

use std::sync::Arc;

use outfall_core::checkpoint::TableSnapshot;
use outfall_core::description::TableDefinition;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::writers::EarlierWriters;
use crate::pipeline::signal::Signal;
use crate::postgres::catalog::definitions;
use crate::postgres::row::Row;
use crate::postgres::{Session, SessionFactory, Visibility, literal, sqlstate};

/// A longer wait for a migration's lock ends the attempt, so that another table can have its turn.
const SET_LOCK_TIMEOUT: &str = "SET lock_timeout = '2s'";
/// The errors that show that a migration has locked the table, or has just renamed or dropped it.
const MIGRATION_ERRORS: [&str; 4] = [
    sqlstate::LOCK_NOT_AVAILABLE,
    sqlstate::DEADLOCK_DETECTED,
    sqlstate::UNDEFINED_TABLE,
    sqlstate::INVALID_SCHEMA_NAME,
];

/// Why an attempt has sent no signal.
pub enum Hindrance {
    /// A transaction is in the way, and the attempt can be repeated at once. It may have found out what queries see.
    Busy(Option<Visibility>),
    /// The table no longer exists.
    Dropped,
    Fault(Fault),
}

impl From<Fault> for Hindrance {
    fn from(fault: Fault) -> Hindrance {
        if MIGRATION_ERRORS.iter().any(|sqlstate| fault.has_sqlstate(sqlstate)) {
            Hindrance::Busy(None)
        } else {
            Hindrance::Fault(fault)
        }
    }
}

/// A table that the session's transaction has locked. No migration can rewrite it until the signal is sent.
pub struct LockedTable {
    pub definition: Arc<TableDefinition>,
    /// The transactions that the reads see.
    pub visibility: Visibility,
    /// The end of the WAL before the transaction began.
    pub wal_end: Lsn,
    pub time_us: i64,
}

pub struct TableSession {
    sessions: SessionFactory,
    slot: String,
    session: Option<Session>,
    writers: EarlierWriters,
}

impl TableSession {
    pub fn new(sessions: SessionFactory, slot: &str) -> TableSession {
        TableSession { sessions, slot: slot.into(), session: None, writers: EarlierWriters::default() }
    }

    pub async fn get(&mut self) -> Result<&Session, Fault> {
        let session = match self.session.take() {
            Some(session) => session,
            None => {
                let session = self.sessions.connect().await?;
                session.query("limit the wait for a lock", SET_LOCK_TIMEOUT).await?;
                session
            }
        };
        Ok(self.session.insert(session))
    }

    /// Ends the connection, and with it any transaction that a failed attempt has left open.
    pub fn close(&mut self) {
        self.session = None;
    }

    /// Succeeds once the transactions that were writing to the table at the first call have ended.
    pub async fn pass_earlier_writers(&mut self, snapshot: &TableSnapshot) -> Result<(), Hindrance> {
        let mut writers = std::mem::take(&mut self.writers);
        let waiting = async { writers.poll(self.get().await?, snapshot).await }.await;
        self.writers = writers;
        match waiting? {
            Some(visibility) => Err(Hindrance::Busy(Some(visibility))),
            None => Ok(()),
        }
    }

    /// Begins the transaction.
    pub async fn lock(&mut self, snapshot: &TableSnapshot) -> Result<LockedTable, Hindrance> {
        let doing = format!("read the rows of {}", snapshot.table);
        let oid = snapshot.oid;
        let session = self.get().await?;
        let find =
            format!("SELECT oid::regclass, pg_current_wal_insert_lsn() FROM pg_class WHERE oid = {oid}");
        let found = session.query(&doing, &find).await?.pop().ok_or(Hindrance::Dropped)?;
        let name: String = found.get(0)?;
        // The table is locked before the Postgres snapshot is taken. Otherwise the table could be rewritten after the
        // snapshot was taken, and would then look empty to it.
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; \
             SET LOCAL enable_sort = off; \
             LOCK {name} IN ACCESS SHARE MODE; \
             SELECT pg_current_snapshot(), (extract(epoch FROM now()) * 1000000)::int8, to_regclass({}) = {oid}::oid",
            literal(&name)
        );
        let transaction = Row::first_of(session.query(&doing, &begin).await?)?;
        if !transaction.flag(2) {
            return Err(Hindrance::Busy(None));
        }
        Ok(LockedTable {
            definition: definitions::read_one(session, oid).await?.ok_or(Hindrance::Dropped)?,
            visibility: transaction.get(0)?,
            wal_end: found.get(1)?,
            time_us: transaction.get(1)?,
        })
    }

    /// Sends the signal with `token`, and commits.
    pub async fn signal(&mut self, table: &LockedTable, token: u64) -> Result<(), Hindrance> {
        self.commit_after(&Signal::Chunk(token).sql(&self.slot), table).await
    }

    pub async fn commit(&mut self, table: &LockedTable) -> Result<(), Hindrance> {
        self.commit_after("SELECT 1", table).await
    }

    /// The table's lock does not keep its schema from being renamed, so `select` runs only if the name still fits.
    async fn commit_after(&mut self, select: &str, table: &LockedTable) -> Result<(), Hindrance> {
        let TableDefinition { name, oid, .. } = &*table.definition;
        let sql = format!("{select} WHERE to_regclass({}) = {oid}::oid; COMMIT", literal(&name.sql()));
        let rows = self.get().await?.query(&format!("read the rows of {name}"), &sql).await?;
        if rows.is_empty() { Err(Hindrance::Busy(None)) } else { Ok(()) }
    }
}
