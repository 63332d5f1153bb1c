//! Tells Postgres how far we are, from a task of its own, so that back-pressure never looks like
//! a dead client.
//!
//! A report has a write, a flush and an apply position. The flush position moves the slot. It also makes the
//! client a candidate for `synchronous_standby_names`, which a reload can change at any time. Postgres would
//! then acknowledge commits that no replica has. Two rules prevent that:
//!
//! - A position is reported as flushed only after a later look at that setting has found no match.
//! - The same write takes the flush position back. Postgres never counts a client that has none, so a later
//!   reload cannot release the commits that are waiting for a real standby.
//!
//! Every other report has only a write position, which is what Kafka holds. A server that is shutting down
//! waits for that position, and needs no look, for which it would refuse the connection.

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

const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// A server that is shutting down asks again as soon as it is answered.
const MIN_REPEAT: Duration = Duration::from_millis(50);
/// Each move of the slot costs a short connection, so a busy connector moves it no more often than this.
const MOVE_INTERVAL: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Progress {
    /// What Kafka holds.
    confirmed: AtomicU64,
    /// What may be reported as flushed.
    cleared: AtomicU64,
    /// A goodbye has been asked for.
    closing: CancellationToken,
    /// The last look is over, so the goodbye can go.
    is_finished: AtomicBool,
    report_due: Notify,
    look_due: Notify,
}

impl Progress {
    pub fn reply_now(&self) {
        self.report_due.notify_one();
    }
}

pub struct Reporter {
    progress: Arc<Progress>,
    failure: watch::Receiver<Option<Fault>>,
    task: JoinHandle<()>,
}

impl Reporter {
    pub(super) fn spawn(
        socket: WriteHalf<Socket>,
        dialer: SessionFactory,
        sender_timeout: Duration,
    ) -> Reporter {
        let progress = Arc::new(Progress::default());
        let interval = (sender_timeout / 4).clamp(MIN_REPEAT, MAX_INTERVAL);
        let shared = progress.clone();
        let (failed, failure) = watch::channel(None);
        let work = async move {
            let reports = async {
                report(socket, &shared, interval).await.map_err(|error| error.fault("report to Postgres"))
            };
            if let Err(fault) = tokio::try_join!(reports, clear_positions(&dialer, &shared)) {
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
        self.progress.confirmed.fetch_max(lsn.0, SeqCst);
        self.progress.report_due.notify_one();
        self.progress.look_due.notify_one();
    }

    /// Sends the last position and a goodbye. The server then ends the stream.
    pub fn close(&self) {
        self.progress.closing.cancel();
    }

    /// Waits until the connection cannot be written to, or Postgres would take it for a synchronous standby.
    pub async fn failure(&self) -> Fault {
        let mut failure = self.failure.clone();
        if let Ok(fault) = failure.wait_for(Option::is_some).await
            && let Some(fault) = &*fault
        {
            return fault.clone();
        }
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

/// All of a process's connectors ask at the same moments, so that it wakes once for all of them.
fn next_beat(interval: Duration) -> Instant {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    let since_beat = FIRST.elapsed().as_nanos() % interval.as_nanos();
    Instant::now() + interval - Duration::from_nanos(since_beat as u64)
}

/// Raises `cleared` to `confirmed` after each look that finds no match. While no look succeeds, the slot stays
/// where it is, and events still flow.
async fn clear_positions(dialer: &SessionFactory, progress: &Progress) -> Result<(), Fault> {
    let mut warned_at: Option<Instant> = None;
    loop {
        let is_last = progress.closing.is_cancelled();
        let confirmed = progress.confirmed.load(SeqCst);
        let is_behind = confirmed > progress.cleared.load(SeqCst);
        if is_behind {
            match async { synchronous::check(&dialer.connect().await?).await }.await {
                Ok(()) => {
                    progress.cleared.store(confirmed, SeqCst);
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
            () = progress.look_due.notified(), if !is_behind => {}
            () = progress.closing.cancelled() => {}
        }
    }
}

async fn report(mut socket: WriteHalf<Socket>, progress: &Progress, interval: Duration) -> Result<(), Error> {
    let mut out = BytesMut::new();
    let mut sent_at = Instant::now();
    let mut written = 0;
    let mut flushed = 0;
    let mut next_question = next_beat(interval);
    loop {
        tokio::select! { () = progress.report_due.notified() => {}, () = sleep_until(next_question) => {} }
        let has_news = progress.confirmed.load(SeqCst) > written || progress.cleared.load(SeqCst) > flushed;
        if !has_news && !progress.is_finished.load(SeqCst) {
            sleep_until(sent_at + MIN_REPEAT).await;
        }
        let is_last = progress.is_finished.load(SeqCst);
        let cleared = progress.cleared.load(SeqCst);
        if cleared > flushed {
            flushed = cleared;
            write_status(&mut out, flushed, flushed, false)?;
        }
        sent_at = Instant::now();
        // The answer shows that the connection is alive.
        let asks = sent_at >= next_question;
        if asks {
            next_question = next_beat(interval);
        }
        written = progress.confirmed.load(SeqCst);
        write_status(&mut out, written, Lsn::ZERO.0, asks)?;
        if is_last {
            frontend::terminate(&mut out);
        }
        within(QUERY_TIMEOUT, socket.write_all_buf(&mut out)).await?;
        if is_last {
            return Ok(());
        }
    }
}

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
