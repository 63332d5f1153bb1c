//! The route map's tables. Their JSON is opaque here.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use tokio::sync::Semaphore;

use crate::postgres::row::Row;
use crate::postgres::{Conninfo, Session, literal, schema};

const DOING: &str = "use the route map's tables";
const MAX_SESSIONS: usize = 4;
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct RouteStore {
    conninfo: Conninfo,
    idle: Mutex<Vec<(Session, Instant)>>,
    places: Semaphore,
}

pub struct Stored {
    pub revision: i64,
    pub seals: String,
    /// `None`: as it was.
    pub book: Option<String>,
    pub due_at: Option<i64>,
}

impl RouteStore {
    pub fn new(conninfo: Conninfo) -> RouteStore {
        RouteStore { conninfo, idle: Mutex::default(), places: Semaphore::new(MAX_SESSIONS) }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Session, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn connect(&self) -> Result<Session, Fault> {
        let session = Session::connect(&self.conninfo).await?;
        schema::ROUTES.ensure(&session).await?;
        // A seal that a gate has seen must survive a failover, as far as the server can promise that.
        session.query(DOING, "SET synchronous_commit = on").await?;
        Ok(session)
    }

    async fn query(&self, sql: &str) -> Result<Vec<Row>, Fault> {
        let _place = self.places.acquire().await;
        let reused = {
            let mut idle = self.idle();
            idle.retain(|(session, since)| since.elapsed() < IDLE_TIMEOUT && !session.is_closed());
            idle.pop()
        };
        let session = match reused {
            Some((session, _)) => session,
            None => self.connect().await?,
        };
        let rows = session.query(DOING, sql).await?;
        self.idle().push((session, Instant::now()));
        Ok(rows)
    }

    /// The book is left out if the revision is `known`.
    pub async fn read(&self, service: &str, known: i64) -> Result<Option<Stored>, Fault> {
        let sql = format!(
            "SELECT revision, seals, CASE WHEN revision <> {known} THEN book END, due_at FROM outfall.services WHERE service = {}",
            literal(service)
        );
        let stored = |row: Row| {
            Ok(Stored {
                revision: row.get(0)?,
                seals: row.get(1)?,
                book: row.optional(2)?,
                due_at: row.optional(3)?,
            })
        };
        self.query(&sql).await?.pop().map(stored).transpose()
    }

    /// Returns whether the row was still at the revision `before`. `None` stands for no row.
    pub async fn replace(&self, service: &str, before: Option<i64>, new: &Stored) -> Result<bool, Fault> {
        let (service, revision, seals) = (literal(service), new.revision, literal(&new.seals));
        let (book, due_at) = (
            new.book.as_deref().map_or("book".into(), literal),
            new.due_at.map_or("NULL".into(), |at| at.to_string()),
        );
        let sql = match before {
            None => format!(
                "INSERT INTO outfall.services VALUES ({service}, {revision}, {seals}, {book}, {due_at}) ON CONFLICT DO NOTHING"
            ),
            Some(before) => format!(
                "UPDATE outfall.services SET revision = {revision}, seals = {seals}, book = {book}, due_at = {due_at} \
                 WHERE service = {service} AND revision = {before}"
            ),
        };
        Ok(!self.query(&format!("{sql} RETURNING 1")).await?.is_empty())
    }

    /// All of them, or those that need attention by `due_by`.
    pub async fn services(&self, due_by: Option<i64>) -> Result<Vec<String>, Fault> {
        let condition = due_by.map_or("true".into(), |now| format!("due_at <= {now}"));
        self.query(&format!("SELECT service FROM outfall.services WHERE {condition} ORDER BY 1"))
            .await?
            .iter()
            .map(|row| row.get(0))
            .collect()
    }

    /// Keeps the shorter list. A later look can only find less, unless the group has been deleted.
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
        self.query(&sql).await.map(drop)
    }

    pub async fn abandoned(&self, service: &str, sandbox: &str) -> Result<Option<String>, Fault> {
        let sql = format!(
            "SELECT records FROM outfall.abandoned WHERE service = {} AND sandbox = {}",
            literal(service),
            literal(sandbox)
        );
        self.query(&sql).await?.pop().map(|row| row.get(0)).transpose()
    }

    pub async fn forget_abandoned(&self, service: &str, sandbox: &str) -> Result<(), Fault> {
        let sql = format!(
            "DELETE FROM outfall.abandoned WHERE service = {} AND sandbox = {}",
            literal(service),
            literal(sandbox)
        );
        self.query(&sql).await.map(drop)
    }

    /// A session that holds the lock on mirroring, unless another replica has it. A replica that
    /// freezes loses it within a minute.
    pub async fn lead(&self) -> Result<Option<Session>, Fault> {
        let session = Session::connect(&self.conninfo).await?;
        let row = session
            .query_one(DOING, "SET idle_session_timeout = '60s'; SELECT pg_try_advisory_lock(1869968486, -2)")
            .await?;
        Ok(row.flag(0).then_some(session))
    }
}
