//! A replication connection, up to the moment when it starts to stream.
//!
//! It is built on postgres-protocol, because tokio-postgres has no replication mode. The crates that have one
//! each lack Unix sockets, several hosts, or control over which position is confirmed.

use std::time::Duration;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use outfall_core::delivery::Timeline;
use outfall_core::event::{Identifier, Lsn};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use postgres_protocol::message::backend::{DataRowBody, Message};
use postgres_protocol::message::frontend;
use tokio::io::AsyncWriteExt;

use super::cancel::CancelRequest;
use super::connection::Connection;
use super::frames::Frames;
use super::login::ConnectionKind;
use super::read_pacing::ReadPacer;
use super::reporter::Reporter;
use super::socket::Socket;
use super::stream::Stream;
use crate::postgres::catalog::holder_lock;
use crate::postgres::error::{Error, within};
use crate::postgres::row::{Row, literal};
use crate::postgres::server_text;
use crate::postgres::session::{PINNED_SETTINGS, QUERY_TIMEOUT, Session, SessionFactory};
use crate::postgres::settings::Settings;
use crate::postgres::sqlstate::{
    DUPLICATE_OBJECT, OBJECT_IN_USE, SYNTAX_ERROR, UNDEFINED_FILE, UNDEFINED_OBJECT,
};

const ALTER_SLOT_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTING: &str = "open a replication connection";
/// The longest `wal_sender_timeout` that a connection runs with. After that time, Postgres frees the slot of a
/// worker that is frozen or cut off.
const MAX_SENDER_TIMEOUT: Duration = Duration::from_secs(20);
/// How often [`Replication::with_heartbeats`] shows the server that this process is alive.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// No command here returns more than a few rows.
const MAX_ROWS: usize = 16;

pub struct Replication {
    socket: Socket,
    frames: Frames,
    cancel_request: CancelRequest,
    sessions: SessionFactory,
    /// The `wal_sender_timeout` of this connection.
    sender_timeout: Duration,
    /// The PID of the walsender process.
    pub pid: i32,
}

/// Identifies a cluster and its WAL history, so that a restore or a failover can be detected.
#[derive(Clone, Debug)]
pub struct ServerIdentity {
    pub system_id: String,
    pub timeline: u32,
    /// The earlier timelines. Empty if there are none, or if the server has no history file.
    pub history: Vec<Timeline>,
}

/// An exported snapshot of the database at `lsn`, where a new slot starts. Other sessions can import it by `name`,
/// until the next command on the replication connection.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub lsn: Lsn,
    pub name: String,
}

impl Replication {
    /// Connects to the same server as `session`.
    pub async fn connect(session: &Session) -> Result<(Replication, ServerIdentity), Fault> {
        let opened = session.endpoint.open(ConnectionKind::Replication).await;
        let Connection { socket, frames, cancel_request } = opened.map_err(|error| match error {
            Error::Server { message, .. } if server_text::is_unsupported_startup_parameter(&message) => {
                pooler_fault()
            }
            error => error.fault(CONNECTING),
        })?;
        let mut replication = Replication {
            socket,
            frames,
            cancel_request,
            sessions: session.factory(),
            sender_timeout: MAX_SENDER_TIMEOUT,
            pid: 0,
        };
        let system = match replication.try_command("IDENTIFY_SYSTEM").await {
            Ok(rows) => Row::first_of(rows)?,
            // A pooler has dropped the `replication` parameter, so the server reads the command as SQL.
            Err(error) if error.has_sqlstate(SYNTAX_ERROR) => return Err(pooler_fault()),
            Err(error) => return Err(error.fault(CONNECTING)),
        };
        replication.pin_settings().await?;
        let system_id = system.get(0)?;
        let timeline = system.get(1)?;
        let history = replication.read_history(timeline).await?;
        Ok((replication, ServerIdentity { system_id, timeline, history }))
    }

    /// Applies the settings that SQL sessions have, limits `wal_sender_timeout`, and learns the walsender's PID.
    async fn pin_settings(&mut self) -> Result<(), Fault> {
        let limit_ms = MAX_SENDER_TIMEOUT.as_millis();
        let sql = format!(
            "{PINNED_SETTINGS}; SELECT ms, set_config('wal_sender_timeout', ms::text, false) FROM \
             (SELECT least(nullif(setting::int, 0), {limit_ms}) AS ms FROM pg_settings WHERE name = 'wal_sender_timeout') s"
        );
        // The first row is from `PINNED_SETTINGS`, and the second has the timeout.
        let mut rows = self.command(CONNECTING, &sql).await?;
        let timeout_row = Row::first_of(rows.split_off(rows.len().min(1)))?;
        self.sender_timeout = Duration::from_millis(timeout_row.get(0)?);
        self.pid = Row::first_of(rows)?.get(0)?;
        Ok(())
    }

    /// Reads the timelines that came before `timeline`.
    async fn read_history(&mut self, timeline: u32) -> Result<Vec<Timeline>, Fault> {
        if timeline <= 1 {
            return Ok(Vec::new());
        }
        match self.try_command(&format!("TIMELINE_HISTORY {timeline}")).await {
            Ok(rows) => Ok(parse_history(&Row::first_of(rows)?.get::<String>(1)?)),
            // A promoted server may lack the history file. Whether that matters depends on the checkpoint.
            Err(error) if error.has_sqlstate(UNDEFINED_FILE) => Ok(Vec::new()),
            Err(error) => Err(error.fault(CONNECTING)),
        }
    }

    /// Makes Postgres close this connection, and so free its temporary slot, if this process freezes or is cut off.
    /// After this call, any long work must run inside [`Replication::with_heartbeats`].
    pub async fn expire_when_idle(&mut self) -> Result<(), Fault> {
        let ms = self.sender_timeout.max(5 * HEARTBEAT_INTERVAL).as_millis();
        let sql = format!("SET idle_session_timeout = {ms}; SET idle_in_transaction_session_timeout = {ms}");
        self.command("set a timeout", &sql).await?;
        Ok(())
    }

    /// Runs `work` while sending heartbeats. It succeeds only if the connection is still alive after `work`.
    ///
    /// A heartbeat ends the export of a [`Snapshot`], so import the snapshot before calling this.
    pub async fn with_heartbeats<T, E: From<Fault>>(
        &mut self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let mut work = std::pin::pin!(work);
        loop {
            let outcome = tokio::time::timeout(HEARTBEAT_INTERVAL, &mut work).await;
            self.command("keep the temporary slot", "SELECT").await?;
            if let Ok(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// Creates the temporary slot, which lasts as long as this connection. Returns `None` if another worker has it.
    ///
    /// Postgres first waits for every open transaction that has written, up to `lock_timeout`. `observer` logs
    /// which transaction that is. If the wait is abandoned, the command is cancelled on the server, and this
    /// connection must not be used again.
    pub async fn create_temporary_slot(
        &mut self,
        settings: &Settings,
        observer: &Session,
    ) -> Result<Option<Snapshot>, Fault> {
        let doing = format!("create the replication slot {}", quoted(&settings.slot));
        let command = format!(
            "CREATE_REPLICATION_SLOT {} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
            Identifier::quote(&settings.temporary_slot())
        );
        let cancel = self.cancel_request.send_on_drop();
        let answer = observer.supervise(self.pid, &doing, self.exchange(&command)).await?;
        cancel.disarm();
        match answer {
            Ok(rows) => {
                let row = Row::first_of(rows)?;
                Ok(Some(Snapshot { lsn: row.get(1)?, name: row.get(2)? }))
            }
            Err(error) if error.has_sqlstate(DUPLICATE_OBJECT) => Ok(None),
            Err(error) => Err(error.fault(&doing)),
        }
    }

    /// Copies this connection's temporary slot to a permanent slot with the connector's slot name, and drops the
    /// temporary one.
    pub async fn persist_slot(mut self, settings: &Settings) -> Result<(), Fault> {
        let from = literal(&settings.temporary_slot());
        let to = literal(&settings.slot);
        let sql = format!(
            "SELECT pg_copy_logical_replication_slot({from}, {to}, false); SELECT pg_drop_replication_slot({from})"
        );
        self.command(&format!("create the replication slot {}", quoted(&settings.slot)), &sql).await?;
        Ok(())
    }

    /// Copies `slot` to a temporary slot named `copy`, and returns the copy's position.
    pub async fn copy_slot_temporarily(&mut self, slot: &str, copy: &str) -> Result<Lsn, Fault> {
        let sql = format!(
            "SELECT lsn FROM pg_copy_logical_replication_slot({}, {}, true)",
            literal(slot),
            literal(copy)
        );
        let doing = format!("copy the replication slot {}", quoted(slot));
        Row::first_of(self.command(&doing, &sql).await?)?.get(0)
    }

    /// Sets the slot's `failover` option. This needs Postgres 17.
    ///
    /// If another worker has just taken the slot, Postgres waits until that worker lets go of it. So this gives up after
    /// [`ALTER_SLOT_TIMEOUT`], without a fault, and the caller must read the slot again.
    pub async fn set_failover(mut self, slot: &str, failover: bool) -> Result<(), Fault> {
        let command = format!("ALTER_REPLICATION_SLOT {} (FAILOVER {failover})", Identifier::quote(slot));
        let doing = format!("set the failover option of the replication slot {}", quoted(slot));
        let cancel = self.cancel_request.send_on_drop();
        if let Ok(answer) = tokio::time::timeout(ALTER_SLOT_TIMEOUT, self.command(&doing, &command)).await {
            cancel.disarm();
            answer?;
        }
        Ok(())
    }

    /// Takes the slot and starts to stream, from the slot's position or from `from`, whichever is later.
    /// Returns `None` if another worker holds the slot, or if the slot does not exist.
    ///
    /// With `tables_from`, the stream also has the ordinary tables' publication, and starts no earlier than that LSN.
    pub async fn start(
        mut self,
        settings: &Settings,
        from: Lsn,
        tables_from: Option<Lsn>,
    ) -> Result<Option<(Stream, Reporter)>, Fault> {
        let mut publications = vec![Identifier::quote(&settings.publication)];
        if tables_from.is_some() {
            publications.push(Identifier::quote(&settings.table_publication));
        }
        // The replication grammar has no backslash escapes, so `literal` would be wrong here.
        let names = publications.join(",").replace('\'', "''");
        let lsn = from.max(tables_from.unwrap_or_default());
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {lsn} (proto_version '1', publication_names '{names}', messages 'true')",
            Identifier::quote(&settings.slot)
        );
        let _ = self.try_command(&holder_lock::taking(settings)).await;
        let pacer = ReadPacer::new(&self.socket);
        if let Err(error) = self.try_command(&command).await {
            if error.has_sqlstate(OBJECT_IN_USE) || error.has_sqlstate(UNDEFINED_OBJECT) {
                return Ok(None);
            }
            return Err(error.fault(&format!("read the replication slot {}", quoted(&settings.slot))));
        }
        let (input, output) = tokio::io::split(self.socket);
        let reporter = Reporter::spawn(output, self.sessions, self.sender_timeout);
        let stream = Stream::new(input, pacer, self.frames, reporter.progress(), self.sender_timeout);
        Ok(Some((stream, reporter)))
    }

    async fn command(&mut self, doing: &str, command: &str) -> Result<Vec<Row>, Fault> {
        self.try_command(command).await.map_err(|error| error.fault(doing))
    }

    async fn try_command(&mut self, command: &str) -> Result<Vec<Row>, Error> {
        within(QUERY_TIMEOUT, self.exchange(command)).await
    }

    /// Sends a command, and collects its rows until it ends or the stream starts. There is no time limit.
    async fn exchange(&mut self, command: &str) -> Result<Vec<Row>, Error> {
        let mut out = BytesMut::new();
        frontend::query(command, &mut out)?;
        self.socket.write_all_buf(&mut out).await?;
        let mut rows = Vec::new();
        loop {
            match self.frames.receive(&mut self.socket).await? {
                None | Some(Message::ReadyForQuery(_)) => return Ok(rows),
                Some(Message::ErrorResponse(body)) => {
                    // ReadyForQuery follows, unless the error closed the connection.
                    let _ = self.frames.receive(&mut self.socket).await;
                    return Err(Error::from_fields(body.fields()));
                }
                Some(Message::DataRow(_)) if rows.len() == MAX_ROWS => {
                    return Err(Error::Protocol("too many rows"));
                }
                Some(Message::DataRow(body)) => rows.push(parse_row(&body)?),
                Some(_) => {}
            }
        }
    }
}

fn parse_row(body: &DataRowBody) -> Result<Row, Error> {
    let text = |range| String::from_utf8_lossy(body.buffer().get(range).unwrap_or_default()).into_owned();
    Ok(Row(body.ranges().map(|range| Ok(range.map(text))).collect()?))
}

/// Parses a timeline history file. Each line has a timeline, the LSN where it ended, and a reason.
fn parse_history(file: &str) -> Vec<Timeline> {
    let parse_line = |line: &str| {
        let mut words = line.split_whitespace();
        Some(Timeline { id: words.next()?.parse().ok()?, end_lsn: words.next()?.parse().ok()? })
    };
    file.lines().filter_map(parse_line).collect()
}

fn pooler_fault() -> Fault {
    Fault::new(
        Code::PostgresSetup,
        "the server does not accept replication commands, so `postgres.url` leads to a connection pooler or a proxy",
        "Point it at Postgres itself. On Supabase and Neon that is the direct host, which may need IPv6.",
    )
}
