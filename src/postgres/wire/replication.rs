//! A replication connection, up to the moment when it starts to stream.
//!
//! It is written on postgres-protocol because tokio-postgres has no replication mode, and the
//! crates that have one each lack Unix sockets, several hosts or control over what is confirmed.

use std::time::Duration;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use outfall_core::delivery::Timeline;
use outfall_core::event::{Identifier, Lsn};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::AsyncWriteExt;

use super::connection::{Canceller, Connection};
use super::frames::Frames;
use super::read_pacing::Pace;
use super::reporter::Reporter;
use super::socket::Socket;
use super::stream::Stream;
use crate::postgres::error::{
    DUPLICATE_OBJECT, Error, OBJECT_IN_USE, SYNTAX_ERROR, UNDEFINED_OBJECT, within,
};
use crate::postgres::row::{Row, literal};
use crate::postgres::session::{PINNED_SETTINGS, QUERY_TIMEOUT, Session, SessionFactory};
use crate::postgres::settings::Settings;

/// Postgres frees the slot of a frozen or cut-off instance after this, or after its own
/// `wal_sender_timeout` where that is shorter.
const MAX_SENDER_TIMEOUT: Duration = Duration::from_secs(20);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ROWS: usize = 16;

pub struct Replication {
    socket: Socket,
    frames: Frames,
    canceller: Canceller,
    dialer: SessionFactory,
    sender_timeout: Duration,
    /// The walsender's process.
    pub pid: i32,
}

/// Which history a server has.
#[derive(Clone, Debug)]
pub struct ServerIdentity {
    pub system_id: String,
    pub timeline: u32,
    pub history: Vec<Timeline>,
}

/// The database as it was at `lsn`, where a new slot starts. It lasts until its connection is used again.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub lsn: Lsn,
    pub name: String,
}

impl Replication {
    /// Connects to the server of `session`.
    pub async fn connect(session: &Session) -> Result<(Replication, ServerIdentity), Fault> {
        let doing = "open a replication connection";
        let opened = session.target.open(true).await;
        let Connection { socket, frames, canceller } = opened.map_err(|error| match error {
            Error::Server { message, .. } if message.contains("startup parameter") => pooler(),
            error => error.fault(doing),
        })?;
        let mut link = Replication {
            socket,
            frames,
            canceller,
            dialer: session.dialer(),
            sender_timeout: MAX_SENDER_TIMEOUT,
            pid: 0,
        };
        let system = match within(QUERY_TIMEOUT, link.exchange("IDENTIFY_SYSTEM")).await {
            Err(error) if error.is(SYNTAX_ERROR) => return Err(pooler()),
            rows => Row::only(rows.map_err(|error| error.fault(doing))?)?,
        };
        let limit_ms = MAX_SENDER_TIMEOUT.as_millis();
        let sql = format!(
            "{PINNED_SETTINGS}; SELECT ms, set_config('wal_sender_timeout', ms::text, false) FROM \
             (SELECT least(nullif(setting::int, 0), {limit_ms}) AS ms FROM pg_settings WHERE name = 'wal_sender_timeout') s"
        );
        let mut rows = link.command(doing, &sql).await?;
        link.sender_timeout = Duration::from_millis(Row::only(rows.split_off(rows.len().min(1)))?.get(0)?);
        link.pid = Row::only(rows)?.get(0)?;
        let mut identity =
            ServerIdentity { system_id: system.get(0)?, timeline: system.get(1)?, history: Vec::new() };
        if identity.timeline > 1 {
            // A promoted server may lack the file. The checkpoint then decides whether that matters.
            match within(QUERY_TIMEOUT, link.exchange(&format!("TIMELINE_HISTORY {}", identity.timeline)))
                .await
            {
                Err(error) if error.is("58P01") => {}
                rows => {
                    identity.history =
                        read_history(&Row::only(rows.map_err(|error| error.fault(doing))?)?.get::<String>(1)?)
                }
            }
        }
        Ok((link, identity))
    }

    async fn exchange(&mut self, command: &str) -> Result<Vec<Row>, Error> {
        let (mut out, mut rows) = (BytesMut::new(), Vec::new());
        frontend::query(command, &mut out)?;
        self.socket.write_all_buf(&mut out).await?;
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
                Some(Message::DataRow(body)) => {
                    let text = |range| {
                        String::from_utf8_lossy(body.buffer().get(range).unwrap_or_default()).into_owned()
                    };
                    rows.push(Row(body.ranges().map(|range| Ok(range.map(text))).collect()?));
                }
                Some(_) => {}
            }
        }
    }

    async fn command(&mut self, doing: &str, command: &str) -> Result<Vec<Row>, Fault> {
        within(QUERY_TIMEOUT, self.exchange(command)).await.map_err(|error| error.fault(doing))
    }

    /// Has Postgres close this connection, and so free its temporary slot, if this process freezes or
    /// is cut off. From here on, long work must go through [`Replication::while_alive`].
    pub async fn expire_when_idle(&mut self) -> Result<(), Fault> {
        let ms = self.sender_timeout.max(5 * HEARTBEAT_INTERVAL).as_millis();
        self.command(
            "set a time-out",
            &format!("SET idle_session_timeout = {ms}; SET idle_in_transaction_session_timeout = {ms}"),
        )
        .await
        .map(drop)
    }

    /// Succeeds only if the connection outlasts `work`. It ends an exported snapshot, so open that first.
    pub async fn while_alive<T, E: From<Fault>>(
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

    /// Makes the slot that lasts as long as this connection. `None`: another instance has it.
    ///
    /// Postgres first waits for every open transaction that has written, up to `lock_timeout`.
    pub async fn create_temporary_slot(
        &mut self,
        settings: &Settings,
        observer: &Session,
    ) -> Result<Option<Snapshot>, Fault> {
        let name = settings.temporary_slot();
        let doing = format!("make the replication slot {}", quoted(&settings.slot));
        let command = format!(
            "CREATE_REPLICATION_SLOT {} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
            Identifier::quote(&name)
        );
        let mut cancel = Cancel(Some(self.canceller.clone()));
        let answer = observer.supervise(self.pid, &doing, self.exchange(&command)).await?;
        cancel.0 = None;
        match answer {
            Err(error) if error.is(DUPLICATE_OBJECT) => Ok(None),
            Err(error) => Err(error.fault(&doing)),
            Ok(rows) => {
                let row = Row::only(rows)?;
                Ok(Some(Snapshot { lsn: row.get(1)?, name: row.get(2)? }))
            }
        }
    }

    /// Copies this connection's temporary slot to its lasting name, and drops the temporary one.
    pub async fn keep_slot(mut self, settings: &Settings) -> Result<(), Fault> {
        let (from, to) = (literal(&settings.temporary_slot()), literal(&settings.slot));
        let sql = format!(
            "SELECT pg_copy_logical_replication_slot({from}, {to}, false); SELECT pg_drop_replication_slot({from})"
        );
        self.command(&format!("make the replication slot {}", quoted(&settings.slot)), &sql).await.map(drop)
    }

    /// Makes a copy of the slot that lasts as long as this connection, and returns where it stands.
    pub async fn borrow_slot(&mut self, slot: &str, copy: &str) -> Result<Lsn, Fault> {
        let sql = format!(
            "SELECT lsn FROM pg_copy_logical_replication_slot({}, {}, true)",
            literal(slot),
            literal(copy)
        );
        Row::only(self.command(&format!("copy the replication slot {}", quoted(slot)), &sql).await?)?.get(0)
    }

    /// Needs Postgres 17, and a slot that nobody holds.
    pub async fn set_failover(mut self, slot: &str, failover: bool) -> Result<(), Fault> {
        let command = format!("ALTER_REPLICATION_SLOT {} (FAILOVER {failover})", Identifier::quote(slot));
        self.command(&format!("set the failover option of the replication slot {}", quoted(slot)), &command)
            .await
            .map(drop)
    }

    /// Takes the slot, from wherever it stands but not below `from`. `None`: another instance has it, or it is gone.
    /// With `tables_from` it names the tables' publication too, and starts no lower than that.
    pub async fn start(
        mut self,
        settings: &Settings,
        from: Lsn,
        tables_from: Option<Lsn>,
    ) -> Result<Option<(Stream, Reporter)>, Fault> {
        let names =
            [&settings.publication].into_iter().chain(tables_from.map(|_| &settings.table_publication));
        // The replication grammar has no backslash escapes, so `literal` would be wrong here.
        let names = Vec::from_iter(names.map(|name| Identifier::quote(name))).join(",").replace('\'', "''");
        let lsn = from.max(tables_from.unwrap_or_default());
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {lsn} (proto_version '1', publication_names '{names}', messages 'true')",
            Identifier::quote(&settings.slot)
        );
        match within(QUERY_TIMEOUT, self.exchange(&command)).await {
            Err(error) if error.is(OBJECT_IN_USE) || error.is(UNDEFINED_OBJECT) => return Ok(None),
            Err(error) => {
                return Err(error.fault(&format!("read the replication slot {}", quoted(&settings.slot))));
            }
            Ok(_) => {}
        }
        let pace = Pace::new(&self.socket);
        let (input, output) = tokio::io::split(self.socket);
        let reporter = Reporter::spawn(output, self.dialer, self.sender_timeout);
        Ok(Some((Stream::new(input, pace, self.frames, reporter.progress(), self.sender_timeout), reporter)))
    }
}

/// A walsender that waits for a transaction does not notice a closed socket, and would keep the
/// slot's name. So an abandoned command is cancelled on the server.
struct Cancel(Option<Canceller>);

impl Drop for Cancel {
    fn drop(&mut self) {
        self.0.iter().for_each(Canceller::cancel);
    }
}

fn pooler() -> Fault {
    Fault::new(
        Code::PostgresSetup,
        "the server does not take replication commands, so `postgres.url` leads to a connection pooler or a proxy",
        "Point it at Postgres itself. On Supabase and Neon that is the direct host, which may need IPv6.",
    )
}

/// Each line of a history file has a timeline, the LSN where it ended, and a reason.
fn read_history(file: &str) -> Vec<Timeline> {
    let read = |line: &str| {
        let mut words = line.split_whitespace();
        Some(Timeline { id: words.next()?.parse().ok()?, end_lsn: words.next()?.parse().ok()? })
    };
    file.lines().filter_map(read).collect()
}
