//! The reading half of a replication connection, where every streamed event enters Outfall. `frames` splits the
//! socket's bytes into messages, and this file parses each into a [`Message`] for the pipeline's reader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::pgoutput::{self, Change, FieldReader};
use postgres_protocol::message::backend;
use tokio::io::ReadHalf;

use super::frames::{Frame, Frames};
use super::read_pacing::ReadPacer;
use super::reporter::Progress;
use super::socket::Socket;
use crate::postgres::error::{Error, within};
use crate::postgres::server_text;
use crate::postgres::sqlstate::{OBJECT_NOT_IN_PREREQUISITE_STATE, UNDEFINED_OBJECT};

const DOING: &str = "read the replication stream";
const MIN_SILENCE_LIMIT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
const SHUTDOWN_REQUESTS: u32 = 5;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

const COPY_DATA: u8 = b'd';
const XLOG_DATA: u8 = b'w';
const KEEPALIVE: u8 = b'k';

/// The function in Postgres that warns while it waits for `synchronized_standby_slots`.
const REPLICA_WAIT_ROUTINE: &str = "StandbySlotsHaveCaughtup";
/// The function in Postgres 18 that warns of a missing publication, and then continues without its rows.
/// Earlier versions fail with `UNDEFINED_OBJECT` instead.
const PUBLICATION_ROUTINE: &str = "LoadPublications";

pub struct Stream {
    socket: ReadHalf<Socket>,
    pacer: ReadPacer,
    frames: Frames,
    progress: Arc<Progress>,
    reply_requests: ReplyRequests,
    replica_wait: ReplicaWait,
    /// How long the server may send nothing before the connection counts as dead. A live server answers the
    /// reporter's pings well within `wal_sender_timeout`, even while it is decoding.
    pub silence_limit: Duration,
    /// The LSN of the change that the server could not send, if the stream has failed at one.
    pub failed_at: Option<Lsn>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Change {
        lsn: Lsn,
        /// When the server sent the message, by its own clock, in microseconds since 1970.
        sent_at_us: i64,
        change: Change<'a>,
        /// The message's full size, if it was too large and only part of it was kept.
        untruncated_bytes: Option<usize>,
    },
    /// Every commit below `lsn` has been sent, unless the stream is in the middle of a transaction.
    Keepalive { lsn: Lsn, wants_reply: bool },
    /// The server has more to send, but is waiting for a Postgres replica. `why` is the server's warning.
    WaitingForReplica { why: String },
    /// A message that needs no action.
    Other,
}

impl Stream {
    pub(super) fn new(
        socket: ReadHalf<Socket>,
        pacer: ReadPacer,
        frames: Frames,
        progress: Arc<Progress>,
        sender_timeout: Duration,
    ) -> Stream {
        Stream {
            socket,
            pacer,
            frames,
            progress,
            reply_requests: ReplyRequests::new(Lsn::ZERO),
            replica_wait: ReplicaWait::default(),
            failed_at: None,
            silence_limit: sender_timeout.max(MIN_SILENCE_LIMIT),
        }
    }

    /// Sets the size above which only part of a message is kept.
    pub fn limit_rows_to(&mut self, bytes: usize) {
        self.frames.limit_bytes = bytes;
    }

    /// Returns the next message that has already arrived. After `None`, call [`Stream::fill`].
    pub fn next_buffered(&mut self) -> Result<Option<Message<'_>>, Fault> {
        let Some(frame) = self.frames.next().map_err(|error| error.fault(DOING))? else { return Ok(None) };
        let message = match decode(&frame) {
            Ok(message) => message,
            Err(error) => {
                self.failed_at = failed_change(frame.body());
                return Err(stream_fault(error));
            }
        };
        if let Message::Keepalive { lsn, wants_reply: true } = message {
            self.progress.reply_now();
            self.reply_requests.record(lsn);
            if self.reply_requests.indicate_shutdown() {
                return Err(Error::Connection("the server is shutting down".into()).fault(DOING));
            }
        }
        Ok(Some(self.replica_wait.filter(message)))
    }

    /// Waits for more bytes, for at most `silence_limit`.
    pub async fn fill(&mut self) -> Result<(), Fault> {
        match within(self.silence_limit, self.pacer.watch(self.frames.fill(&mut self.socket))).await {
            Ok(_) => Ok(()),
            Err(error @ Error::Timeout(_)) => Err(error.fault(DOING).with_reason(Reason::StreamSilent)),
            Err(error) => Err(error.fault(DOING)),
        }
    }

    /// During a backlog, lets rows accumulate for a moment. See [`ReadPacer::wait`], which is not cancel-safe.
    pub async fn pause(&mut self, is_behind: bool) {
        self.pacer.wait(is_behind).await;
    }

    /// Returns the fault with which the server has ended the stream. The messages before it are skipped.
    pub async fn read_final_fault(mut self) -> Fault {
        let deadline = Instant::now() + self.silence_limit;
        while Instant::now() < deadline {
            let outcome = match self.next_buffered() {
                Ok(Some(_)) => Ok(()),
                Ok(None) => self.fill().await,
                Err(fault) => Err(fault),
            };
            if let Err(fault) = outcome {
                return fault;
            }
        }
        Error::Connection("the slot was taken away".into()).fault(DOING)
    }

    /// Reads until the server closes the connection. Closing a socket that has unread data resets the connection,
    /// and the server might then never see the last report.
    pub async fn discard_rest(mut self) {
        let _ = tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await;
    }
}

/// Tracks whether the server is waiting for the replicas in `synchronized_standby_slots`.
#[derive(Default)]
struct ReplicaWait {
    is_waiting: bool,
    /// The highest position in a keepalive so far. A higher one ends the wait.
    keepalive_lsn: Lsn,
    warned_at: Option<Instant>,
}

impl ReplicaWait {
    /// Hides the keepalives that repeat a position during a wait. The reader would take them to mean that it has
    /// caught up.
    fn filter<'a>(&mut self, message: Message<'a>) -> Message<'a> {
        match &message {
            Message::WaitingForReplica { why } => {
                self.is_waiting = true;
                if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                    self.warned_at = Some(Instant::now());
                    tracing::warn!(
                        "Postgres holds events back until a replica has them: {why}. \
                         Start that replica, or take its slot out of synchronized_standby_slots."
                    );
                }
            }
            Message::Keepalive { lsn, .. } if *lsn > self.keepalive_lsn => {
                self.keepalive_lsn = *lsn;
                self.is_waiting = false;
            }
            Message::Keepalive { .. } if self.is_waiting => return Message::Other,
            _ => {}
        }
        message
    }
}

/// Counts the server's requests for a reply about one position, in order to detect a shutdown.
///
/// A server that is shutting down repeats its request until its last position is confirmed. If Kafka is down, that
/// may take a long time. So Outfall closes the connection after [`SHUTDOWN_REQUESTS`] requests and
/// [`SHUTDOWN_TIMEOUT`], and the shutdown can finish.
struct ReplyRequests {
    lsn: Lsn,
    since: Instant,
    count: u32,
}

impl ReplyRequests {
    fn new(lsn: Lsn) -> ReplyRequests {
        ReplyRequests { lsn, since: Instant::now(), count: 0 }
    }

    fn record(&mut self, lsn: Lsn) {
        if lsn != self.lsn {
            *self = ReplyRequests::new(lsn);
        }
        self.count += 1;
    }

    fn indicate_shutdown(&self) -> bool {
        self.count >= SHUTDOWN_REQUESTS && self.since.elapsed() >= SHUTDOWN_TIMEOUT
    }
}

/// Decodes one message of the stream. A change borrows from the frame.
pub(super) fn decode<'a>(frame: &Frame<'a>) -> Result<Message<'a>, Error> {
    if frame.tag() != COPY_DATA {
        return match frame.parse()? {
            backend::Message::ErrorResponse(body) => Err(Error::from_fields(body.fields())),
            backend::Message::NoticeResponse(body) => decode_notice(&body),
            backend::Message::ParameterStatus(_) => Ok(Message::Other),
            _ => Err(Error::Connection("the server ended the stream".into())),
        };
    }
    let mut input = FieldReader(frame.body());
    match input.byte()? {
        XLOG_DATA => {
            let lsn = input.lsn()?;
            let _wal_end = input.lsn()?;
            let sent_at_us = input.time()?;
            let change = pgoutput::read(input.0, frame.untruncated_bytes.is_some())?;
            Ok(Message::Change { lsn, sent_at_us, change, untruncated_bytes: frame.untruncated_bytes })
        }
        KEEPALIVE => {
            let lsn = input.lsn()?;
            let _sent_at = input.time()?;
            Ok(Message::Keepalive { lsn, wants_reply: input.byte()? != 0 })
        }
        _ => Err(Error::Protocol("an unknown kind of replication message")),
    }
}

/// Decodes a warning. One that may mean that the server skipped rows is an error.
fn decode_notice(body: &backend::NoticeResponseBody) -> Result<Message<'static>, Error> {
    // Both known warnings have the SQLSTATE `OBJECT_NOT_IN_PREREQUISITE_STATE`, so only the routine tells them apart.
    match Error::from_fields(body.fields()) {
        Error::Server { routine, message, .. } if routine == REPLICA_WAIT_ROUTINE => {
            Ok(Message::WaitingForReplica { why: message })
        }
        notice if notice.is_raised_by(PUBLICATION_ROUTINE) => Err(notice),
        // An unknown warning with that SQLSTATE may mean skipped rows too.
        notice if notice.has_sqlstate(OBJECT_NOT_IN_PREREQUISITE_STATE) => Err(notice),
        _ => Ok(Message::Other),
    }
}

/// Returns the LSN of the change that an ErrorResponse is about, if it names one.
fn failed_change(error_body: &[u8]) -> Option<Lsn> {
    // Each field starts with its type and ends with a zero byte. `W` is the context.
    let context = error_body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"W"))?;
    server_text::failed_change_lsn(context)
}

fn stream_fault(error: Error) -> Fault {
    match &error {
        Error::Server { message, .. }
            if error.has_sqlstate(UNDEFINED_OBJECT) || error.is_raised_by(PUBLICATION_ROUTINE) =>
        {
            publication_lost(message)
        }
        _ => error.fault(DOING),
    }
}

fn publication_lost(message: &str) -> Fault {
    Fault::gap(
        Code::PublicationLost,
        format!(
            "the slot holds changes from a time when the publication did not exist, and Postgres cannot send them ({message})"
        ),
    )
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn outcome(tag: u8, body: &[u8]) -> Result<String, Code> {
        let wire = [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat();
        let mut frames = Frames::new();
        frames.fill(&mut &wire[..]).now_or_never().unwrap().unwrap();
        decode(&frames.next().unwrap().unwrap())
            .map(|message| format!("{message:?}"))
            .map_err(|error| stream_fault(error).code)
    }

    #[test]
    fn a_warning_about_a_skipped_publication_is_a_gap_and_other_warnings_pass() {
        assert_eq!(
            outcome(b'N', b"SWARNING\0C55000\0Mskipped loading publication \"p\"\0RLoadPublications\0\0"),
            Err(Code::PublicationLost)
        );
        assert_eq!(
            outcome(b'E', b"SERROR\0C42704\0Mpublication \"p\" does not exist\0\0"),
            Err(Code::PublicationLost)
        );
        assert_eq!(
            outcome(b'N', b"SWARNUNG\0C55000\0MPublikation\0RLoadPublications\0\0"),
            Err(Code::PublicationLost)
        );
        assert_eq!(
            outcome(b'N', b"SWARNING\0C55000\0Mpublication_replica\0RStandbySlotsHaveCaughtup\0\0"),
            Ok("WaitingForReplica { why: \"publication_replica\" }".into())
        );
        assert_eq!(outcome(b'N', b"SWARNING\0C01000\0Msomething else\0\0"), Ok("Other".into()));
        assert_eq!(
            outcome(b'E', b"SFATAL\0C57P01\0Mterminating connection\0\0"),
            Err(Code::PostgresUnavailable)
        );
        assert_eq!(outcome(b'd', b"k\0\0"), Err(Code::Protocol));
    }

    #[test]
    fn an_unknown_warning_that_may_mean_skipped_rows_ends_the_stream() {
        assert_eq!(
            outcome(b'N', b"SWARNING\0C55000\0Mskipped\0RUnknown\0\0"),
            Err(Code::PostgresUnavailable)
        );
    }
}
