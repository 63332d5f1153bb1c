//! An SQL connection to the primary, with fixed settings and a limit on every wait.
//!
//! Sessions are short-lived, because an idle one would hold up a smart shutdown of Postgres.

use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Code, Fault};
use tokio_postgres::config::SslMode;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::error::{CANNOT_CONNECT_NOW, Error, within};
use super::row::Row;
use super::wire::connection::Endpoint;
use super::wire::conninfo::Conninfo;
use super::wire::socket::Address;

pub const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const SUPERVISION_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(200);

/// What a value's text looks like depends on these, and the stream and a snapshot must agree. The
/// rest undo defaults that a role or a database may carry. With `row_security` off, a policy that
/// would hide rows is an error instead. `SQL_ASCII` cannot be converted, so its bytes pass as they are.
pub const PINNED_SETTINGS: &str = "SET search_path = pg_catalog; SET DateStyle = 'ISO, MDY'; \
    SET IntervalStyle = postgres; SET TimeZone = 'UTC'; SET bytea_output = hex; SET extra_float_digits = 3; \
    SET lc_monetary = 'C'; SET quote_all_identifiers = off; SET statement_timeout = 0; SET lock_timeout = '5min'; \
    SET idle_in_transaction_session_timeout = 0; SET idle_session_timeout = 0; SET client_min_messages = warning; \
    SET row_security = off; SET default_transaction_read_only = off; SET synchronous_commit = local; \
    SET default_transaction_isolation = 'read committed'; SET jit = off; \
    SELECT pg_backend_pid(), pg_is_in_recovery(), current_setting('server_version_num'), \
    set_config('client_encoding', CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, false), \
    CASE WHEN current_setting('transaction_timeout', true) <> '0' THEN set_config('transaction_timeout', '0', false) END";

pub struct Session {
    pub client: Client,
    pub(super) target: Endpoint,
    pub pid: i32,
    /// Such as 15.
    pub major_version: u32,
    _close: DropGuard,
}

impl Session {
    /// Tries each address of each host, and takes the first that is a primary.
    pub async fn connect(conninfo: &Conninfo) -> Result<Session, Fault> {
        let mut faults = Vec::new();
        for host in &conninfo.hosts {
            let doing = format!("connect to Postgres at {host}");
            match within(conninfo.connect_timeout, Address::resolve(host)).await {
                Err(error) => faults.push(error.fault(&doing)),
                Ok(addresses) => {
                    for address in addresses {
                        let target = Endpoint { conninfo: conninfo.current(), host: host.clone(), address };
                        match Session::open(target, &doing).await {
                            Ok(session) => return Ok(session),
                            Err(fault) => faults.push(fault),
                        }
                    }
                }
            }
        }
        faults.dedup();
        if let Some(fault) = faults.iter().find(|fault| fault.class == Class::NeedsPerson) {
            return Err(fault.clone());
        }
        let mut fault = Error::Connection(String::new()).fault("");
        fault.reason = faults.last().map(|last| last.reason.clone()).unwrap_or_default();
        fault.cause = faults.into_iter().map(|fault| fault.cause).collect::<Vec<_>>().join("; ");
        Err(fault)
    }

    /// Whether a failed connection means that the server is shutting down.
    pub fn is_shutdown(fault: &Fault) -> bool {
        fault.has_sqlstate(CANNOT_CONNECT_NOW)
    }

    /// Another session on the same server.
    pub async fn sibling(&self) -> Result<Session, Fault> {
        self.dialer().connect().await
    }

    /// `lines` are in the text format of `COPY`.
    pub async fn copy_in(&self, doing: &str, table: &str, lines: bytes::Bytes) -> Result<(), Fault> {
        let copy = async {
            let sink = self.client.copy_in(&format!("COPY {table} FROM STDIN")).await?;
            let mut sink = std::pin::pin!(sink);
            futures_util::SinkExt::send(&mut sink, lines).await?;
            sink.finish().await
        };
        within(QUERY_TIMEOUT, copy).await.map(drop).map_err(|error: Error| error.fault(doing))
    }

    pub fn dialer(&self) -> SessionFactory {
        SessionFactory(self.target.clone())
    }

    /// The name that it logged in under.
    pub fn role(&self) -> &str {
        &self.target.conninfo.user
    }

    async fn open(target: Endpoint, doing: &str) -> Result<Session, Fault> {
        let socket = target.open(false).await.map_err(|error| error.fault(doing))?.into_welcomed();
        let mut config = Config::new();
        config.user(&target.conninfo.user).ssl_mode(SslMode::Disable);
        let closed = CancellationToken::new();
        let close = closed.clone().drop_guard();
        let prepare = async {
            let (client, connection) = config.connect_raw(socket, NoTls).await?;
            tokio::spawn(async move {
                let given_up = async {
                    closed.cancelled().await;
                    tokio::time::sleep(GOODBYE_TIMEOUT).await;
                };
                tokio::select! { _ = connection => {}, () = given_up => {} }
            });
            let rows = simple_query(&client, PINNED_SETTINGS).await?;
            Ok::<_, Error>((client, rows))
        };
        let (client, rows) =
            within(target.conninfo.connect_timeout, prepare).await.map_err(|error| match error {
                Error::Server { message, .. } if message.contains("idle_session_timeout") => Fault::new(
                    Code::PostgresSetup,
                    format!("could not {doing}: it is older than Postgres 14"),
                    "Upgrade Postgres.",
                ),
                error => error.fault(doing),
            })?;
        let row = Row::only(rows)?;
        if row.flag(1) {
            return Err(Error::Connection("it is a standby".into()).fault(doing));
        }
        let (pid, major_version) = (row.get(0)?, row.get::<u32>(2)? / 10_000);
        Ok(Session { client, target, pid, major_version, _close: close })
    }

    pub(super) async fn try_query(&self, sql: &str) -> Result<Vec<Row>, Error> {
        within(QUERY_TIMEOUT, simple_query(&self.client, sql)).await
    }

    /// `doing` completes "could not ...".
    pub async fn query(&self, doing: &str, sql: &str) -> Result<Vec<Row>, Fault> {
        self.try_query(sql).await.map_err(|error| error.fault(doing))
    }

    pub async fn query_one(&self, doing: &str, sql: &str) -> Result<Row, Fault> {
        Row::only(self.query(doing, sql).await?)
    }

    /// From now on, rows that an index has in order are read by it. Our tables fill in a moment, and have no
    /// statistics then. The planner would sort all that is left of one, for each page and after each restart.
    pub async fn shun_sorts(&self, doing: &str) -> Result<(), Fault> {
        self.query(doing, "SET enable_sort = off").await.map(drop)
    }

    /// For values that are bytes, or too large to write into SQL.
    pub async fn bound_query(
        &self,
        doing: &str,
        sql: &str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<tokio_postgres::Row>, Fault> {
        within(QUERY_TIMEOUT, self.client.query(sql, values)).await.map_err(|error| error.fault(doing))
    }

    /// For a statement whose time grows with a table.
    pub async fn long_query(&self, doing: &str, sql: &str) -> Result<Vec<Row>, Fault> {
        // Ends the statement if this process dies. Not every platform has it.
        let _ = self
            .try_query(
                "DO $$BEGIN SET client_connection_check_interval = 1000; EXCEPTION WHEN OTHERS THEN END$$",
            )
            .await;
        self.supervise(self.pid, doing, simple_query(&self.client, sql))
            .await?
            .map_err(|error| error.fault(doing))
    }

    /// Waits for `work` for as long as the backend `pid` is seen to be busy, and logs who blocks it.
    pub async fn supervise<T>(
        &self,
        pid: i32,
        doing: &str,
        work: impl Future<Output = T>,
    ) -> Result<T, Fault> {
        let watch = async {
            let (mut idle_for, mut blockers) = (Duration::ZERO, None);
            let sql = format!(
                "SELECT state LIKE 'idle%' OR wait_event = 'ClientWrite' FROM pg_stat_activity WHERE pid = {pid}"
            );
            while idle_for < QUERY_TIMEOUT {
                tokio::time::sleep(SUPERVISION_INTERVAL).await;
                let observer = self.sibling().await?;
                let now = observer.blockers(pid).await?;
                let is_idle =
                    now.is_none() && observer.query(doing, &sql).await?.first().is_none_or(|row| row.flag(0));
                idle_for = if is_idle { idle_for + SUPERVISION_INTERVAL } else { Duration::ZERO };
                if let Some(advice) = now.as_ref().filter(|_| now != blockers) {
                    tracing::warn!("waiting to {doing}: {advice}");
                }
                blockers = now;
            }
            Err(Error::Silence(idle_for).fault(doing))
        };
        tokio::select! { biased; done = work => Ok(done), fault = watch => fault }
    }

    /// Names the transactions that the backend `pid` waits for, and how to end the wait.
    pub async fn blockers(&self, pid: i32) -> Result<Option<String>, Fault> {
        let sql = format!("SELECT unnest(pg_blocking_pids({pid})) LIMIT 1");
        Ok(match self.query("look for a blocking transaction", &sql).await?.first().map(|row| row.get(0)).transpose()? {
            None => None,
            Some(0) => Some("a prepared transaction is open. Find it in pg_prepared_xacts, and commit it or roll it back.".into()),
            Some(pid) => Some(format!(
                "a transaction is open in the Postgres process with PID {pid}. Let it end, or run SELECT pg_terminate_backend({pid});"
            )),
        })
    }
}

/// Opens sessions on one server, without keeping any open.
#[derive(Clone)]
pub struct SessionFactory(Endpoint);

impl SessionFactory {
    pub async fn connect(&self) -> Result<Session, Fault> {
        Session::open(
            Endpoint { conninfo: self.0.conninfo.current(), ..self.0.clone() },
            "connect to Postgres",
        )
        .await
    }
}

/// A session that is open only while it is in use.
pub struct LazySession {
    dialer: SessionFactory,
    session: Option<Session>,
    used_at: Instant,
}

impl LazySession {
    pub fn new(dialer: SessionFactory) -> LazySession {
        LazySession { dialer, session: None, used_at: Instant::now() }
    }

    pub async fn get(&mut self) -> Result<&Session, Fault> {
        self.used_at = Instant::now();
        let session = match self.session.take() {
            Some(session) => session,
            None => self.dialer.connect().await?,
        };
        Ok(self.session.insert(session))
    }

    /// Closes it if it has been idle.
    pub fn rest(&mut self) {
        self.session.take_if(|_| self.used_at.elapsed() >= IDLE_TIMEOUT);
    }
}

async fn simple_query(client: &Client, sql: &str) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for message in client.simple_query(sql).await? {
        if let SimpleQueryMessage::Row(row) = message {
            let values = (0..row.len()).map(|at| row.try_get(at).map(|text| text.map(str::to_owned)));
            rows.push(Row(values
                .collect::<Result<_, _>>()
                .map_err(|_| Error::Protocol("a name that is not UTF-8"))?));
        }
    }
    Ok(rows)
}
