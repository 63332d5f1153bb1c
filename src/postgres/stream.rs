//! The reading half of a replication connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use postgres_protocol::message::backend;
use tokio::io::ReadHalf;

use super::error::{Error, UNDEFINED_OBJECT, WRONG_STATE, within};
use super::frames::{Frame, Frames};
use super::pace::Pace;
use super::pgoutput::{self, Change, Input};
use super::reporter::Progress;
use super::socket::Socket;
use crate::event::{Code, Fault, Lsn};

const DOING: &str = "read the replication stream";
const MIN_SILENCE: Duration = Duration::from_secs(5);
/// A server that is shutting down waits until its last position is confirmed. If Kafka keeps us
/// from that for this long, we hang up instead.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);
const SHUTDOWN_REQUESTS: u32 = 5;

pub struct Stream {
    socket: ReadHalf<Socket>,
    pace: Pace,
    frames: Frames,
    progress: Arc<Progress>,
    pleas: Pleas,
    /// The server answers our questions well within its own time-out, even while it decodes.
    pub silence_limit: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Change {
        lsn: Lsn,
        /// By the server's clock, in microseconds since 1970.
        sent_at_us: i64,
        change: Change<'a>,
        /// The message's size, where it was too large to keep whole.
        cut_from: Option<usize>,
    },
    /// Every commit below `lsn` has been sent, unless a transaction is open.
    Keepalive { lsn: Lsn, wants_reply: bool },
    /// Nothing to act on.
    Other,
}

/// The server's requests for a reply about one position.
struct Pleas {
    lsn: Lsn,
    since: Instant,
    count: u32,
}

impl Stream {
    pub(super) fn new(
        socket: ReadHalf<Socket>,
        pace: Pace,
        frames: Frames,
        progress: Arc<Progress>,
        sender_timeout: Duration,
    ) -> Stream {
        let pleas = Pleas { lsn: Lsn::ZERO, since: Instant::now(), count: 0 };
        Stream { socket, pace, frames, progress, pleas, silence_limit: sender_timeout.max(MIN_SILENCE) }
    }

    /// Of a larger message, only the head is kept.
    pub fn limit_rows_to(&mut self, bytes: usize) {
        self.frames.limit_bytes = bytes;
    }

    /// The next message that has arrived. After `None`, call [`Stream::fill`].
    pub fn buffered(&mut self) -> Result<Option<Message<'_>>, Fault> {
        let Some(frame) = self.frames.next().map_err(|error| error.fault(DOING))? else { return Ok(None) };
        let message = read(&frame).map_err(explain)?;
        if let Message::Keepalive { lsn, wants_reply } = message {
            self.progress.receive(lsn, wants_reply);
            if wants_reply && self.pleas.mean_shutdown(lsn) {
                return Err(Error::Connection("the server is shutting down".into()).fault(DOING));
            }
        }
        Ok(Some(message))
    }

    /// Whether `fault` is the stream's own, for having waited past its `silence_limit`.
    pub fn is_silence(fault: &Fault) -> bool {
        fault.cause.starts_with(&format!("could not {DOING}: no answer"))
    }

    /// Why the server has ended the stream. What came before that is passed over.
    pub async fn last_words(mut self) -> Fault {
        let deadline = Instant::now() + self.silence_limit;
        while Instant::now() < deadline {
            let outcome = match self.buffered() {
                Ok(None) => self.fill().await,
                other => other.map(drop),
            };
            if let Err(fault) = outcome {
                return fault;
            }
        }
        Error::Connection("the slot was taken away".into()).fault(DOING)
    }

    /// Reads to the end. Closing a socket with unread data resets it, and the server may then never
    /// see what we sent last.
    pub async fn discard_rest(mut self) {
        let _ = tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await;
    }

    /// Where the stream is behind, lets rows pile up for a moment. See [`Pace`].
    pub async fn pause(&mut self, is_behind: bool) {
        self.pace.wait(is_behind).await;
    }

    /// Waits for more bytes.
    pub async fn fill(&mut self) -> Result<(), Fault> {
        let count = within(self.silence_limit, self.frames.fill(&mut self.socket)).await;
        count.map(|count| self.pace.count(count)).map_err(|error| error.fault(DOING))
    }
}

impl Pleas {
    fn mean_shutdown(&mut self, lsn: Lsn) -> bool {
        if lsn != self.lsn {
            *self = Pleas { lsn, since: Instant::now(), count: 0 };
        }
        self.count += 1;
        self.count >= SHUTDOWN_REQUESTS && self.since.elapsed() >= SHUTDOWN_PATIENCE
    }
}

pub(super) fn read<'a>(frame: &Frame<'a>) -> Result<Message<'a>, Error> {
    if frame.tag() != b'd' {
        return match frame.parse()? {
            backend::Message::ErrorResponse(body) => Err(Error::from_fields(body.fields())),
            // Postgres 18 only warns of a missing publication, and goes on without its rows.
            backend::Message::NoticeResponse(body) => match Error::from_fields(body.fields()) {
                notice if notice.is(WRONG_STATE) => Err(notice),
                _ => Ok(Message::Other),
            },
            backend::Message::ParameterStatus(_) => Ok(Message::Other),
            _ => Err(Error::Connection("the server ended the stream".into())),
        };
    }
    let mut input = Input(frame.body());
    match input.byte()? {
        b'w' => {
            let (lsn, _wal_end, sent_at_us) = (input.lsn()?, input.lsn()?, input.time()?);
            let change = pgoutput::read(input.0, frame.cut_from.is_some())?;
            Ok(Message::Change { lsn, sent_at_us, change, cut_from: frame.cut_from })
        }
        b'k' => {
            let (lsn, _sent_at) = (input.lsn()?, input.time()?);
            Ok(Message::Keepalive { lsn, wants_reply: input.byte()? != 0 })
        }
        _ => Err(Error::Protocol("an unknown kind of replication message")),
    }
}

fn explain(error: Error) -> Fault {
    match &error {
        Error::Server { message, .. }
            if error.is(UNDEFINED_OBJECT) || (error.is(WRONG_STATE) && message.contains("publication")) =>
        {
            Fault::gap(
                Code::PublicationLost,
                format!(
                    "the slot holds changes from a time when the publication did not exist, and Postgres cannot send them ({message})"
                ),
            )
        }
        _ => error.fault(DOING),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn outcome(tag: u8, body: &[u8]) -> Result<String, Code> {
        let wire = [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat();
        let mut frames = Frames::new();
        frames.fill(&mut &wire[..]).now_or_never().unwrap().unwrap();
        read(&frames.next().unwrap().unwrap())
            .map(|message| format!("{message:?}"))
            .map_err(|error| explain(error).code)
    }

    #[test]
    fn a_warning_about_a_skipped_publication_is_a_gap_and_other_warnings_pass() {
        assert_eq!(
            outcome(b'N', b"SWARNING\0C55000\0Mskipped loading publication \"p\"\0\0"),
            Err(Code::PublicationLost)
        );
        assert_eq!(
            outcome(b'E', b"SERROR\0C42704\0Mpublication \"p\" does not exist\0\0"),
            Err(Code::PublicationLost)
        );
        assert_eq!(outcome(b'N', b"SWARNING\0C01000\0Msomething else\0\0"), Ok("Other".into()));
        assert_eq!(
            outcome(b'E', b"SFATAL\0C57P01\0Mterminating connection\0\0"),
            Err(Code::PostgresUnavailable)
        );
        assert_eq!(outcome(b'd', b"k\0\0"), Err(Code::Protocol));
    }
}
