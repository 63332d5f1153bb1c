//! The route map's tables, `outfall.services` and `outfall.abandoned`, behind a small pool of sessions.
//!
//! This file treats their JSON columns as plain text.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use tokio::sync::Semaphore;

use crate::postgres::row::Row;
use crate::postgres::{Conninfo, Session, literal, schema};

const ACTION: &str = "use the route map's tables";
const MAX_SESSIONS: usize = 4;
/// A session that has been idle for this long is not used again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct RouteStore {
    conninfo: Conninfo,
    idle_sessions: Mutex<Vec<IdleSession>>,
    /// Limits the sessions that are in use to [`MAX_SESSIONS`].
    permits: Semaphore,
}

struct IdleSession {
    session: Session,
    since: Instant,
}

/// A row of `outfall.services`.
pub struct ServiceRow {
    /// A random positive number that changes with every write.
    pub revision: i64,
    pub seals: String,
    /// `None` means unchanged, both in a read and in a write. The book is large, and rarely changes.
    pub book: Option<String>,
    /// When the reaper next has work to do for the service, in Unix seconds.
    pub due_at: Option<i64>,
}

impl RouteStore {
    pub fn new(conninfo: Conninfo) -> RouteStore {
        RouteStore { conninfo, idle_sessions: Mutex::default(), permits: Semaphore::new(MAX_SESSIONS) }
    }

    fn idle_sessions(&self) -> MutexGuard<'_, Vec<IdleSession>> {
        self.idle_sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_idle_session(&self) -> Option<Session> {
        let mut sessions = self.idle_sessions();
        sessions.retain(|idle| idle.since.elapsed() < IDLE_TIMEOUT && !idle.session.is_closed());
        sessions.pop().map(|idle| idle.session)
    }

    async fn connect(&self) -> Result<Session, Fault> {
        let session = Session::connect(&self.conninfo).await?;
        schema::ROUTES.ensure(&session).await?;
        // A seal that a gate has seen must survive a failover, as far as the server can promise that.
        session.query(ACTION, "SET synchronous_commit = on").await?;
        Ok(session)
    }

    /// Runs one statement. A session in which a statement fails does not return to the pool.
    async fn query(&self, sql: &str) -> Result<Vec<Row>, Fault> {
        let _permit = self.permits.acquire().await;
        let session = match self.take_idle_session() {
            Some(session) => session,
            None => self.connect().await?,
        };
        let rows = session.query(ACTION, sql).await?;
        self.idle_sessions().push(IdleSession { session, since: Instant::now() });
        Ok(rows)
    }

    /// Reads the service's row, if it has one. The book is left out if the row is still at `cached_revision`.
    pub async fn read(&self, service: &str, cached_revision: i64) -> Result<Option<ServiceRow>, Fault> {
        let sql = format!(
            "SELECT revision, seals, CASE WHEN revision <> {cached_revision} THEN book END, due_at FROM outfall.services WHERE service = {}",
            literal(service)
        );
        let Some(row) = self.query(&sql).await?.pop() else { return Ok(None) };
        Ok(Some(ServiceRow {
            revision: row.get(0)?,
            seals: row.get(1)?,
            book: row.optional(2)?,
            due_at: row.optional(3)?,
        }))
    }

    /// Writes the service's row if it is still at `old_revision`, and returns whether it did. With `None`, the row
    /// must not exist yet.
    pub async fn compare_and_set(
        &self,
        service: &str,
        old_revision: Option<i64>,
        new: &ServiceRow,
    ) -> Result<bool, Fault> {
        let service = literal(service);
        let revision = new.revision;
        let seals = literal(&new.seals);
        // Setting the column to itself keeps the stored book.
        let book = new.book.as_deref().map_or("book".into(), literal);
        let due_at = new.due_at.map_or("NULL".into(), |time| time.to_string());
        let sql = match old_revision {
            None => format!(
                "INSERT INTO outfall.services VALUES ({service}, {revision}, {seals}, {book}, {due_at}) ON CONFLICT DO NOTHING"
            ),
            Some(old_revision) => format!(
                "UPDATE outfall.services SET revision = {revision}, seals = {seals}, book = {book}, due_at = {due_at} \
                 WHERE service = {service} AND revision = {old_revision}"
            ),
        };
        let written = self.query(&format!("{sql} RETURNING 1")).await?;
        Ok(!written.is_empty())
    }

    /// The names of all services, in order.
    pub async fn services(&self) -> Result<Vec<String>, Fault> {
        self.services_where("true").await
    }

    /// The services for which the reaper has work to do at `time`.
    pub async fn services_due_by(&self, time: i64) -> Result<Vec<String>, Fault> {
        self.services_where(&format!("due_at <= {time}")).await
    }

    async fn services_where(&self, condition: &str) -> Result<Vec<String>, Fault> {
        let rows =
            self.query(&format!("SELECT service FROM outfall.services WHERE {condition} ORDER BY 1")).await?;
        rows.iter().map(|row| row.get(0)).collect()
    }

    /// Saves a sandbox's abandoned records, unless a list that is no longer than this one is already saved.
    ///
    /// The shorter list is the more accurate one. Consumers only commit more, so a later search finds more records
    /// only if another instance has deleted the group, and its offsets with it.
    pub async fn save_abandoned(
        &self,
        service: &str,
        sandbox: &str,
        count: u64,
        records: &str,
    ) -> Result<(), Fault> {
        let sql = format!(
            "INSERT INTO outfall.abandoned AS old VALUES ({}, {}, {count}, {}) ON CONFLICT (service, sandbox) \
             DO UPDATE SET count = excluded.count, records = excluded.records WHERE excluded.count < old.count",
            literal(service),
            literal(sandbox),
            literal(records)
        );
        self.query(&sql).await?;
        Ok(())
    }

    pub async fn read_abandoned(&self, service: &str, sandbox: &str) -> Result<Option<String>, Fault> {
        let sql = format!(
            "SELECT records FROM outfall.abandoned WHERE service = {} AND sandbox = {}",
            literal(service),
            literal(sandbox)
        );
        self.query(&sql).await?.pop().map(|row| row.get(0)).transpose()
    }

    pub async fn delete_abandoned(&self, service: &str, sandbox: &str) -> Result<(), Fault> {
        let sql = format!(
            "DELETE FROM outfall.abandoned WHERE service = {} AND sandbox = {}",
            literal(service),
            literal(sandbox)
        );
        self.query(&sql).await?;
        Ok(())
    }

    /// Takes the advisory lock for mirroring Signadot, and returns the session that holds it. Returns `None` if
    /// another instance holds the lock. An instance that freezes loses the lock within a minute.
    pub async fn try_lock_mirror(&self) -> Result<Option<Session>, Fault> {
        let session = Session::connect(&self.conninfo).await?;
        let sql = "SET idle_session_timeout = '60s'; SELECT pg_try_advisory_lock(1869968486, -2)";
        let is_locked = session.query_one(ACTION, sql).await?.flag(0);
        Ok(is_locked.then_some(session))
    }
}
