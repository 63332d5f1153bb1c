//! The reading half of a replication connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::pgoutput::{self, Change, Input};
use postgres_protocol::message::backend::{self, ErrorFields};
use tokio::io::ReadHalf;

use super::frames::{Frame, Frames};
use super::read_pacing::Pace;
use super::reporter::Progress;
use super::socket::Socket;
use crate::postgres::error::{Error, UNDEFINED_OBJECT, WRONG_STATE, within};

const DOING: &str = "read the replication stream";
const MIN_SILENCE: Duration = Duration::from_secs(5);
/// A server that is shutting down waits until its last position is confirmed. If Kafka keeps us
/// from that for this long, we hang up instead.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(2);
const SHUTDOWN_REQUESTS: u32 = 5;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The function of Postgres that warns while it waits for `synchronized_standby_slots`.
const STANDBY_WAIT_ROUTINE: &[u8] = b"StandbySlotsHaveCaughtup";
/// The function of Postgres 18 that warns of a missing publication, and goes on without its rows.
const PUBLICATION_ROUTINE: &[u8] = b"LoadPublications";

pub struct Stream {
    socket: ReadHalf<Socket>,
    pace: Pace,
    frames: Frames,
    progress: Arc<Progress>,
    pleas: Pleas,
    standby_wait: StandbyWait,
    /// The server answers our questions well within its own time-out, even while it decodes.
    pub silence_limit: Duration,
    /// The change that the server could not send, once the stream has failed at one.
    pub failed_at: Option<Lsn>,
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
    /// The server has more to send, but waits for a standby. `why` is its warning.
    Held { why: String },
    /// Nothing to act on.
    Other,
}

/// Follows the server's wait for `synchronized_standby_slots`.
#[derive(Default)]
struct StandbyWait {
    is_waiting: bool,
    keepalive_lsn: Lsn,
    warned_at: Option<Instant>,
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
        Stream {
            socket,
            pace,
            frames,
            progress,
            pleas,
            standby_wait: StandbyWait::default(),
            failed_at: None,
            silence_limit: sender_timeout.max(MIN_SILENCE),
        }
    }

    /// Of a larger message, only the head is kept.
    pub fn limit_rows_to(&mut self, bytes: usize) {
        self.frames.limit_bytes = bytes;
    }

    /// The next message that has arrived. After `None`, call [`Stream::fill`].
    pub fn buffered(&mut self) -> Result<Option<Message<'_>>, Fault> {
        let Some(frame) = self.frames.next().map_err(|error| error.fault(DOING))? else { return Ok(None) };
        let message =
            read(&frame).inspect_err(|_| self.failed_at = failed_change(frame.body())).map_err(explain)?;
        if let Message::Keepalive { lsn, wants_reply: true } = message {
            self.progress.reply_now();
            if self.pleas.mean_shutdown(lsn) {
                return Err(Error::Connection("the server is shutting down".into()).fault(DOING));
            }
        }
        Ok(Some(self.standby_wait.filter(message)))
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
        count.map(|count| self.pace.count(count)).map_err(|error| match error {
            Error::Silence(_) => error.fault(DOING).because(Reason::StreamSilent),
            _ => error.fault(DOING),
        })
    }
}

impl StandbyWait {
    /// Drops the keepalives that repeat a position during a wait, since they would pass for "caught up".
    fn filter<'a>(&mut self, message: Message<'a>) -> Message<'a> {
        match &message {
            Message::Held { why } => {
                self.is_waiting = true;
                if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                    self.warned_at = Some(Instant::now());
                    tracing::warn!(
                        "Postgres holds events back until a standby has them: {why}. \
                         Start that standby, or take its slot out of synchronized_standby_slots."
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

impl Pleas {
    fn mean_shutdown(&mut self, lsn: Lsn) -> bool {
        if lsn != self.lsn {
            *self = Pleas { lsn, since: Instant::now(), count: 0 };
        }
        self.count += 1;
        self.count >= SHUTDOWN_REQUESTS && self.since.elapsed() >= SHUTDOWN_PATIENCE
    }
}

pub fn read<'a>(frame: &Frame<'a>) -> Result<Message<'a>, Error> {
    if frame.tag() != b'd' {
        return match frame.parse()? {
            backend::Message::ErrorResponse(body) => Err(Error::from_fields(body.fields())),
            backend::Message::NoticeResponse(body) => read_notice(&body),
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

/// Several warnings share one SQLSTATE, and their text follows `lc_messages`. The function that raised one tells them apart.
fn read_notice(body: &backend::NoticeResponseBody) -> Result<Message<'static>, Error> {
    match Error::from_fields(body.fields()) {
        Error::Server { message, .. } if is_raised_by(body.fields(), STANDBY_WAIT_ROUTINE) => {
            Ok(Message::Held { why: message })
        }
        Error::Server { message, .. } if is_raised_by(body.fields(), PUBLICATION_ROUTINE) => {
            Err(Error::Other(publication_lost(&message)))
        }
        // An unknown warning of this kind may mean skipped rows too.
        notice if notice.is(WRONG_STATE) => Err(notice),
        _ => Ok(Message::Other),
    }
}

/// The context of an error from the output plugin ends with the change's LSN.
fn failed_change(error: &[u8]) -> Option<Lsn> {
    let context = error.split(|byte| *byte == 0).find(|field| field.starts_with(b"W"))?;
    str::from_utf8(context.rsplit(|byte| *byte == b' ').next()?).ok()?.parse().ok()
}

fn is_raised_by(mut fields: ErrorFields<'_>, routine: &[u8]) -> bool {
    fields.any(|field| Ok(field.type_() == b'R' && field.value_bytes() == routine)).unwrap_or(false)
}

fn explain(error: Error) -> Fault {
    match &error {
        Error::Server { message, .. }
            if error.is(UNDEFINED_OBJECT) || (error.is(WRONG_STATE) && message.contains("publication")) =>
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
        assert_eq!(
            outcome(b'N', b"SWARNUNG\0C55000\0MPublikation\0RLoadPublications\0\0"),
            Err(Code::PublicationLost)
        );
        assert_eq!(
            outcome(b'N', b"SWARNING\0C55000\0Mpublication_replica\0RStandbySlotsHaveCaughtup\0\0"),
            Ok("Held { why: \"publication_replica\" }".into())
        );
        assert_eq!(outcome(b'N', b"SWARNING\0C01000\0Msomething else\0\0"), Ok("Other".into()));
        assert_eq!(
            outcome(b'E', b"SFATAL\0C57P01\0Mterminating connection\0\0"),
            Err(Code::PostgresUnavailable)
        );
        assert_eq!(outcome(b'd', b"k\0\0"), Err(Code::Protocol));
    }
}
