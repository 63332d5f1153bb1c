//! An SQL connection to the primary, with fixed settings and a limit on every wait.
//!
//! Sessions are short-lived, because an idle one would hold up a smart shutdown of Postgres.
//!
//! Most methods take `doing`, which completes "could not ..." in the fault, as in "read the catalog".

use std::time::{Duration, Instant};

use futures_util::SinkExt;
use outfall_core::fault::{Class, Code, Fault};
use tokio_postgres::config::SslMode;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, CopyOutStream, NoTls, RowStream, SimpleQueryMessage};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::blockers::Wait;
use super::error::{Error, within};
use super::row::Row;
use super::sqlstate::{CANNOT_CONNECT_NOW, UNDEFINED_OBJECT};
use super::wire::connection::Endpoint;
use super::wire::conninfo::Conninfo;
use super::wire::logged_in_socket::LoggedInSocket;
use super::wire::login::ConnectionKind;
use super::wire::socket::Address;

/// How long a short statement may take.
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// How often to check that the backend of a long statement is still working.
const SUPERVISION_INTERVAL: Duration = Duration::from_secs(2);
/// How long a [`LazySession`] must be unused before it is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a dropped session has to close its connection cleanly.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

/// The first statements on every connection. They return one row, which starts with the backend's PID,
/// whether the server is a replica, `server_version_num`, and the number of fractional digits of `money`.
/// That number is read just before `lc_monetary` is replaced.
///
/// - Some of the settings decide how values are printed, on which the stream and a snapshot must agree.
/// - The others override defaults that a role or a database may have.
/// - With `row_security` off, a policy that would hide rows causes an error instead.
/// - Text in a `SQL_ASCII` database cannot be converted, so its bytes are passed through.
pub const PINNED_SETTINGS: &str = "SET search_path = pg_catalog; SET DateStyle = 'ISO, MDY'; \
    SET IntervalStyle = postgres; SET TimeZone = 'UTC'; SET bytea_output = hex; SET extra_float_digits = 3; \
    SET quote_all_identifiers = off; SET statement_timeout = 0; SET lock_timeout = '5min'; \
    SET idle_in_transaction_session_timeout = 0; SET idle_session_timeout = 0; SET client_min_messages = warning; \
    SET row_security = off; SET default_transaction_read_only = off; SET synchronous_commit = local; \
    SET default_transaction_isolation = 'read committed'; SET jit = off; \
    SELECT pg_backend_pid(), pg_is_in_recovery(), current_setting('server_version_num'), \
    scale(0::money::numeric), set_config('lc_monetary', 'C', false), \
    set_config('client_encoding', CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, false), \
    CASE WHEN current_setting('transaction_timeout', true) <> '0' THEN set_config('transaction_timeout', '0', false) END";

pub struct Session {
    client: Client,
    pub(super) endpoint: Endpoint,
    /// The PID of the session's backend process.
    pid: i32,
    /// The server's major version, such as 15.
    pub major_version: u32,
    /// The number of fractional digits that the database's own `lc_monetary` gives to `money`.
    pub money_scale: i32,
    /// Tells the connection's task that the session was dropped.
    _close: DropGuard,
}

impl Session {
    /// Tries each address of each host, and connects to the first that is a primary.
    pub async fn connect(conninfo: &Conninfo) -> Result<Session, Fault> {
        let mut faults = Vec::new();
        for host in &conninfo.hosts {
            let doing = format!("connect to Postgres at {host}");
            let addresses = match within(conninfo.connect_timeout, Address::resolve(host)).await {
                Ok(addresses) => addresses,
                Err(error) => {
                    faults.push(error.fault(&doing));
                    continue;
                }
            };
            for address in addresses {
                let endpoint =
                    Endpoint { conninfo: conninfo.with_current_credentials(), host: host.clone(), address };
                match Session::open(endpoint, &doing).await {
                    Ok(session) => return Ok(session),
                    Err(fault) => faults.push(fault),
                }
            }
        }
        Err(combine_connect_faults(faults))
    }

    async fn open(endpoint: Endpoint, doing: &str) -> Result<Session, Fault> {
        let connection = endpoint.open(ConnectionKind::Sql).await.map_err(|error| error.fault(doing))?;
        let socket = LoggedInSocket::new(connection);
        // The socket is already encrypted and logged in, so tokio-postgres has nothing to negotiate.
        let mut config = Config::new();
        config.user(&endpoint.conninfo.user).ssl_mode(SslMode::Disable);
        let dropped = CancellationToken::new();
        let close = dropped.clone().drop_guard();
        let prepare = async {
            let (client, connection) = config.connect_raw(socket, NoTls).await?;
            tokio::spawn(async move {
                let close_timed_out = async {
                    dropped.cancelled().await;
                    tokio::time::sleep(CLOSE_TIMEOUT).await;
                };
                tokio::select! { _ = connection => {}, () = close_timed_out => {} }
            });
            let rows = simple_query(&client, PINNED_SETTINGS).await?;
            Ok::<_, Error>((client, rows))
        };
        let (client, rows) = match within(endpoint.conninfo.connect_timeout, prepare).await {
            Ok(prepared) => prepared,
            // The server does not know one of the settings. The newest, `idle_session_timeout`, came with Postgres 14.
            Err(Error::Server { sqlstate, message, .. }) if sqlstate == UNDEFINED_OBJECT => {
                let cause = format!("could not {doing}: it is older than Postgres 14 ({message})");
                return Err(Fault::new(Code::PostgresSetup, cause, "Upgrade Postgres."));
            }
            Err(error) => return Err(error.fault(doing)),
        };
        let row = Row::first_of(rows)?;
        let is_replica = row.flag(1);
        if is_replica {
            return Err(Error::Connection("it is a replica, not the primary".into()).fault(doing));
        }
        let pid = row.get(0)?;
        let major_version = row.get::<u32>(2)? / 10_000;
        Ok(Session { client, endpoint, pid, major_version, money_scale: row.get(3)?, _close: close })
    }

    /// Whether a connection failed because the server is shutting down.
    pub fn is_shutdown(fault: &Fault) -> bool {
        fault.has_sqlstate(CANNOT_CONNECT_NOW)
    }

    /// Opens another session on the same server.
    pub async fn connect_again(&self) -> Result<Session, Fault> {
        self.factory().connect().await
    }

    /// Returns a factory for more sessions on the same server.
    pub fn factory(&self) -> SessionFactory {
        SessionFactory(self.endpoint.clone())
    }

    /// The role that the session logged in as.
    pub fn role(&self) -> &str {
        &self.endpoint.conninfo.user
    }

    /// Whether the connection is known to have closed. This does not contact the server.
    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Runs one or more short statements, and returns the rows of all of them.
    pub async fn query(&self, doing: &str, sql: &str) -> Result<Vec<Row>, Fault> {
        self.try_query(sql).await.map_err(|error| error.fault(doing))
    }

    /// Like [`Session::query`], for a caller that inspects or ignores the error.
    pub(super) async fn try_query(&self, sql: &str) -> Result<Vec<Row>, Error> {
        within(QUERY_TIMEOUT, simple_query(&self.client, sql)).await
    }

    /// Like [`Session::query`], but returns the first row, which must exist.
    pub async fn query_one(&self, doing: &str, sql: &str) -> Result<Row, Fault> {
        Row::first_of(self.query(doing, sql).await?)
    }

    /// Runs a short statement with bound parameters. Use it for values that are binary, or too large for a literal.
    pub async fn bound_query(
        &self,
        doing: &str,
        sql: &str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<tokio_postgres::Row>, Fault> {
        within(QUERY_TIMEOUT, self.client.query(sql, values)).await.map_err(|error| error.fault(doing))
    }

    /// Like [`Session::bound_query`], for exactly one row, and for a caller that inspects the error.
    pub async fn try_bound_query_one(
        &self,
        sql: &str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<tokio_postgres::Row, Error> {
        within(QUERY_TIMEOUT, self.client.query_one(sql, values)).await
    }

    /// Runs a statement whose duration grows with the size of a table. See [`Session::while_busy`] for its limit.
    pub async fn long_query(&self, doing: &str, sql: &str) -> Result<Vec<Row>, Fault> {
        // This setting makes Postgres end the statement if this process dies. Not every platform supports it.
        let check_connection =
            "DO $$BEGIN SET client_connection_check_interval = 1000; EXCEPTION WHEN OTHERS THEN END$$";
        let _ = self.try_query(check_connection).await;
        self.while_busy(doing, simple_query(&self.client, sql)).await?.map_err(|error| error.fault(doing))
    }

    /// Starts a query whose rows are read one at a time. The caller must limit the wait, for this call and for
    /// each row.
    pub async fn query_stream(&self, sql: &str) -> Result<RowStream, tokio_postgres::Error> {
        let no_parameters: [&str; 0] = [];
        self.client.query_raw(sql, no_parameters).await
    }

    /// Starts a `COPY ... TO STDOUT`. The caller must limit the wait, for this call and for each line.
    pub async fn copy_out(&self, sql: &str) -> Result<CopyOutStream, tokio_postgres::Error> {
        self.client.copy_out(sql).await
    }

    /// Inserts `lines`, which are in the text format of `COPY`, into `table`.
    pub async fn copy_in(&self, doing: &str, table: &str, lines: bytes::Bytes) -> Result<(), Fault> {
        let copy = async {
            let sink = self.client.copy_in(&format!("COPY {table} FROM STDIN")).await?;
            let mut sink = std::pin::pin!(sink);
            sink.send(lines).await?;
            sink.finish().await
        };
        within(QUERY_TIMEOUT, copy).await.map_err(|error| error.fault(doing))?;
        Ok(())
    }

    /// Makes the planner use an index for `ORDER BY` wherever it can, for the rest of the session.
    ///
    /// Outfall's working tables fill quickly, and have no statistics at first. Without this, the planner would
    /// sort all the remaining rows for each page that is read, and again after each restart.
    pub async fn disable_sorts(&self, doing: &str) -> Result<(), Fault> {
        self.query(doing, "SET enable_sort = off").await?;
        Ok(())
    }

    /// Waits for `work`, which runs a statement in this session, for as long as the session's backend is busy.
    pub async fn while_busy<T>(&self, doing: &str, work: impl Future<Output = T>) -> Result<T, Fault> {
        self.supervise(self.pid, doing, work).await
    }

    /// Waits for `work` for as long as the backend `pid` is busy, and logs any transaction that blocks it.
    ///
    /// A second connection watches the backend. The wait fails if that connection fails, or if the backend has
    /// been idle or gone for [`QUERY_TIMEOUT`], which means that its answer is not getting through.
    pub(super) async fn supervise<T>(
        &self,
        pid: i32,
        doing: &str,
        work: impl Future<Output = T>,
    ) -> Result<T, Fault> {
        let watch = async {
            let mut idle_for = Duration::ZERO;
            let mut wait: Option<Wait> = None;
            let is_idle_sql = format!(
                "SELECT state LIKE 'idle%' OR wait_event = 'ClientWrite' FROM pg_stat_activity WHERE pid = {pid}"
            );
            while idle_for < QUERY_TIMEOUT {
                tokio::time::sleep(SUPERVISION_INTERVAL).await;
                let observer = self.connect_again().await?;
                let blocker = observer.describe_blocker(pid).await?;
                let is_idle = blocker.is_none()
                    && observer.query(doing, &is_idle_sql).await?.first().is_none_or(|row| row.flag(0));
                idle_for = if is_idle { idle_for + SUPERVISION_INTERVAL } else { Duration::ZERO };
                let text = blocker.map(|description| format!("waiting to {doing}: {description}"));
                if text.as_ref() != wait.as_ref().map(|wait| &wait.text) {
                    wait = text.map(Wait::announce);
                }
            }
            Err(Error::Timeout(idle_for).fault(doing))
        };
        tokio::select! { biased; done = work => Ok(done), fault = watch => fault }
    }

    /// Names a transaction that blocks the backend `pid`, and says how to end it. Returns `None` if there is none.
    async fn describe_blocker(&self, pid: i32) -> Result<Option<String>, Fault> {
        let sql = format!("SELECT unnest(pg_blocking_pids({pid})) LIMIT 1");
        let rows = self.query("look for a blocking transaction", &sql).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        Ok(Some(match row.get::<i32>(0)? {
            0 => {
                "a prepared transaction is open. Find it in pg_prepared_xacts, and commit it or roll it back."
                    .into()
            }
            pid => format!(
                "a transaction is open in the Postgres process with PID {pid}. Let it end, or run SELECT pg_terminate_backend({pid});"
            ),
        }))
    }
}

/// Opens sessions on one server. It keeps no connection open itself.
#[derive(Clone)]
pub struct SessionFactory(Endpoint);

impl SessionFactory {
    pub async fn connect(&self) -> Result<Session, Fault> {
        let endpoint = Endpoint { conninfo: self.0.conninfo.with_current_credentials(), ..self.0.clone() };
        Session::open(endpoint, "connect to Postgres").await
    }
}

/// A session that connects on first use. Its owner calls [`LazySession::close_if_idle`] regularly.
pub struct LazySession {
    sessions: SessionFactory,
    session: Option<Session>,
    used_at: Instant,
}

impl LazySession {
    pub fn new(sessions: SessionFactory) -> LazySession {
        LazySession { sessions, session: None, used_at: Instant::now() }
    }

    pub async fn get(&mut self) -> Result<&Session, Fault> {
        self.used_at = Instant::now();
        let session = match self.session.take() {
            Some(session) => session,
            None => self.sessions.connect().await?,
        };
        Ok(self.session.insert(session))
    }

    /// Closes the connection if it has not been used for [`IDLE_TIMEOUT`].
    pub fn close_if_idle(&mut self) {
        if self.session.is_some() && self.used_at.elapsed() >= IDLE_TIMEOUT {
            self.session = None;
        }
    }
}

/// Reduces the faults of all addresses to one: the first that needs a person, or else an outage with every cause.
fn combine_connect_faults(mut faults: Vec<Fault>) -> Fault {
    faults.dedup();
    if let Some(fault) = faults.iter().find(|fault| fault.class == Class::NeedsPerson) {
        return fault.clone();
    }
    let mut outage = Error::Connection(String::new()).fault("");
    outage.reason = faults.last().map(|last| last.reason.clone()).unwrap_or_default();
    outage.cause = faults.into_iter().map(|fault| fault.cause).collect::<Vec<_>>().join("; ");
    outage
}

async fn simple_query(client: &Client, sql: &str) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for message in client.simple_query(sql).await? {
        let SimpleQueryMessage::Row(row) = message else { continue };
        let mut values = Vec::with_capacity(row.len());
        for index in 0..row.len() {
            let value = row.try_get(index).map_err(|_| Error::Protocol("a name that is not UTF-8"))?;
            values.push(value.map(str::to_owned));
        }
        rows.push(Row(values));
    }
    Ok(rows)
}
