//! Tells Postgres up to which LSN the events are committed to Kafka. The reports come from a separate task, so they
//! continue while the reader waits for Kafka. Without them, Postgres would close the connection as dead.
//!
//! A status report has a write, a flush and an apply position. The flush position moves the slot. It also makes
//! the client a candidate for `synchronous_standby_names`, which a reload can change at any time. If that setting
//! matched Outfall, Postgres would acknowledge commits that no replica has. Two rules prevent that:
//!
//! - Outfall reports a position as flushed only after it has checked that the setting does not match. The check
//!   starts after Kafka has confirmed the position.
//! - The same socket write has a second report, which resets the flush position to zero. Postgres ignores a client
//!   without a flush position, so a later reload cannot release commits that are waiting for a real replica.
//!
//! Every other report has only a write position, which is the position that Kafka holds. A server that is shutting
//! down waits for that position. It refuses new connections, so it matters that these reports need no check.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use bytes::{BufMut, BytesMut};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::EPOCH_2000_US;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::socket::Socket;
use crate::postgres::catalog::synchronous;
use crate::postgres::error::{Error, within};
use crate::postgres::session::{QUERY_TIMEOUT, Session, SessionFactory};

/// The longest time between two reports.
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// The shortest time between two reports that say the same. A server that is shutting down asks for another
/// report as soon as it gets one.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// The shortest time between two moves of the slot. Each move needs a check, which opens a connection.
const MOVE_INTERVAL: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The state that the reporter's task shares with the publisher and the stream.
#[derive(Default)]
pub struct Progress {
    /// The LSN up to which every commit has been handled. It is above `confirmed` while a table is blocked.
    handled: AtomicU64,
    /// The LSN up to which Kafka holds every commit.
    confirmed: AtomicU64,
    /// The highest value of `confirmed` that has passed the check, and so may be reported as flushed.
    flushable: AtomicU64,
    /// Cancelled by [`Reporter::close`].
    closing: CancellationToken,
    /// Set after the last check. The next report is then the last.
    is_finished: AtomicBool,
    report_due: Notify,
    check_due: Notify,
}

impl Progress {
    /// Sends a report soon, because the server has asked for one.
    pub fn reply_now(&self) {
        self.report_due.notify_one();
    }
}

/// The writing half of a replication connection. Dropping it stops the reports.
pub struct Reporter {
    progress: Arc<Progress>,
    failure: watch::Receiver<Option<Fault>>,
    task: JoinHandle<()>,
}

impl Reporter {
    pub(super) fn spawn(
        socket: WriteHalf<Socket>,
        sessions: SessionFactory,
        sender_timeout: Duration,
    ) -> Reporter {
        let progress = Arc::new(Progress::default());
        let interval = (sender_timeout / 4).clamp(MIN_INTERVAL, MAX_INTERVAL);
        let shared = progress.clone();
        let (failed, failure) = watch::channel(None);
        let work = async move {
            let reports = async {
                send_reports(socket, &shared, interval)
                    .await
                    .map_err(|error| error.fault("report to Postgres"))
            };
            if let Err(fault) = tokio::try_join!(reports, check_positions(&sessions, &shared)) {
                failed.send_replace(Some(fault));
            }
        };
        Reporter { progress, failure, task: tokio::spawn(work.in_current_span()) }
    }

    pub(super) fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    /// Lets Postgres forget every commit below `lsn`.
    pub fn confirm(&self, lsn: Lsn) {
        self.confirm_keeping(lsn, lsn);
    }

    /// Reports that every commit below `lsn` is handled, but lets Postgres forget only those below `keep_from`.
    pub fn confirm_keeping(&self, lsn: Lsn, keep_from: Lsn) {
        self.progress.handled.fetch_max(lsn.0, SeqCst);
        self.progress.confirmed.fetch_max(keep_from.0, SeqCst);
        self.progress.report_due.notify_one();
        self.progress.check_due.notify_one();
    }

    /// Sends the last position and a Terminate message. The server then ends the stream.
    pub fn close(&self) {
        self.progress.closing.cancel();
    }

    /// Waits until a report cannot be sent, or until `synchronous_standby_names` matches Outfall.
    pub async fn failure(&self) -> Fault {
        let mut failure = self.failure.clone();
        if let Ok(fault) = failure.wait_for(Option::is_some).await
            && let Some(fault) = &*fault
        {
            return fault.clone();
        }
        // The task has ended without a fault. That is expected only after `close`.
        if self.progress.closing.is_cancelled() {
            std::future::pending::<()>().await;
        }
        Fault::internal("the task that reports to Postgres")
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Returns the next multiple of `interval` on a clock that all connectors share, so that an idle process wakes once
/// for all of them.
fn next_tick(interval: Duration) -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let since_tick = ORIGIN.elapsed().as_nanos() % interval.as_nanos();
    Instant::now() + interval - Duration::from_nanos(since_tick as u64)
}

async fn check_standby_names(sessions: &SessionFactory) -> Result<(), Fault> {
    synchronous::check(&sessions.connect().await?).await
}

/// Raises `flushable` to `confirmed` after each successful check of `synchronous_standby_names`. While the setting
/// cannot be read, the slot does not move, but events are still published.
async fn check_positions(sessions: &SessionFactory, progress: &Progress) -> Result<(), Fault> {
    let mut warned_at: Option<Instant> = None;
    loop {
        let is_last = progress.closing.is_cancelled();
        let confirmed = progress.confirmed.load(SeqCst);
        let is_behind = confirmed > progress.flushable.load(SeqCst);
        if is_behind {
            match check_standby_names(sessions).await {
                Ok(()) => {
                    progress.flushable.store(confirmed, SeqCst);
                    progress.report_due.notify_one();
                }
                Err(fault) if fault.code == Code::SynchronousStandby => return Err(fault),
                Err(fault) if Session::is_shutdown(&fault) => {}
                Err(_) if warned_at.is_some_and(|at| at.elapsed() < WARNING_INTERVAL) => {}
                Err(fault) => {
                    warned_at = Some(Instant::now());
                    tracing::warn!(
                        "the slot keeps its WAL until Outfall can read synchronous_standby_names again: {}. {}",
                        fault.cause,
                        fault.fix
                    );
                }
            }
        }
        if is_last {
            progress.is_finished.store(true, SeqCst);
            progress.report_due.notify_one();
            return Ok(());
        }
        tokio::select! {
            () = tokio::time::sleep(MOVE_INTERVAL), if is_behind => {}
            () = progress.check_due.notified(), if !is_behind => {}
            () = progress.closing.cancelled() => {}
        }
    }
}

/// Sends a report when a position has advanced or the server asks for one, and at least once in each `interval`.
async fn send_reports(
    mut socket: WriteHalf<Socket>,
    progress: &Progress,
    interval: Duration,
) -> Result<(), Error> {
    let mut out = BytesMut::new();
    let mut sent_at = Instant::now();
    let mut written = 0;
    let mut flushed = 0;
    let mut next_ping = next_tick(interval);
    loop {
        tokio::select! { () = progress.report_due.notified() => {}, () = sleep_until(next_ping) => {} }
        let has_news = progress.handled.load(SeqCst) > written || progress.flushable.load(SeqCst) > flushed;
        if !has_news && !progress.is_finished.load(SeqCst) {
            sleep_until(sent_at + MIN_INTERVAL).await;
        }
        let is_last = progress.is_finished.load(SeqCst);
        let flushable = progress.flushable.load(SeqCst);
        if flushable > flushed {
            flushed = flushable;
            write_status(&mut out, flushed, flushed, false)?;
        }
        sent_at = Instant::now();
        // A ping asks the server for a keepalive, which shows the reader that the connection is alive.
        let is_ping = sent_at >= next_ping;
        if is_ping {
            next_ping = next_tick(interval);
        }
        written = progress.handled.load(SeqCst);
        // This also resets the flush position of the report above.
        write_status(&mut out, written, Lsn::ZERO.0, is_ping)?;
        if is_last {
            frontend::terminate(&mut out);
        }
        within(QUERY_TIMEOUT, socket.write_all_buf(&mut out)).await?;
        if is_last {
            return Ok(());
        }
    }
}

/// Appends a Standby Status Update message to `out`.
fn write_status(
    out: &mut BytesMut,
    write_lsn: u64,
    flush_lsn: u64,
    asks_for_reply: bool,
) -> Result<(), Error> {
    let now_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
    let mut status = vec![b'r'];
    status.put_u64(write_lsn);
    status.put_u64(flush_lsn);
    status.put_u64(flush_lsn); // the apply position
    status.put_i64(now_us - EPOCH_2000_US);
    status.put_u8(asks_for_reply.into());
    frontend::CopyData::new(&status[..])?.write(out);
    Ok(())
}
