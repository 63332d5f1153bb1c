//! Tells Postgres how far we are, from a task of its own, so that back-pressure never looks like
//! a dead client.
//!
//! `flush` is what moves the slot, and only [`Reporter::confirm`] raises it. What has merely been
//! received goes out as `write`, which stops the server from repeating its keepalives.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use bytes::{BufMut, BytesMut};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use super::error::{Error, within};
use super::pgoutput::EPOCH_2000_US;
use super::session::QUERY_TIMEOUT;
use super::socket::Socket;
use crate::event::{Fault, Lsn};

const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// A server that is shutting down asks again as soon as it is answered.
const MIN_REPEAT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Progress {
    received: AtomicU64,
    confirmed: AtomicU64,
    closing: AtomicBool,
    wake: Notify,
}

impl Progress {
    pub fn receive(&self, lsn: Lsn, reply_now: bool) {
        self.received.fetch_max(lsn.0, SeqCst);
        if reply_now {
            self.wake.notify_one();
        }
    }
}

pub struct Reporter {
    progress: Arc<Progress>,
    failure: watch::Receiver<Option<Fault>>,
    task: JoinHandle<()>,
}

impl Reporter {
    pub(super) fn spawn(socket: WriteHalf<Socket>, sender_timeout: Duration) -> Reporter {
        let progress = Arc::new(Progress::default());
        let interval = (sender_timeout / 4).clamp(MIN_REPEAT, MAX_INTERVAL);
        let (shared, (failed, failure)) = (progress.clone(), watch::channel(None));
        let task = tokio::spawn(async move {
            if let Err(error) = report(socket, &shared, interval).await {
                failed.send_replace(Some(error.fault("report to Postgres")));
            }
        });
        Reporter { progress, failure, task }
    }

    pub(super) fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    /// Lets Postgres forget every commit below `lsn`.
    pub fn confirm(&self, lsn: Lsn) {
        self.progress.confirmed.fetch_max(lsn.0, SeqCst);
        self.progress.wake.notify_one();
    }

    /// Sends the last position and a goodbye. The server then ends the stream.
    pub fn close(&self) {
        self.progress.closing.store(true, SeqCst);
        self.progress.wake.notify_one();
    }

    /// Waits until the connection cannot be written to.
    pub async fn failure(&self) -> Fault {
        let mut failure = self.failure.clone();
        if let Ok(fault) = failure.wait_for(Option::is_some).await
            && let Some(fault) = &*fault
        {
            return fault.clone();
        }
        if self.progress.closing.load(SeqCst) {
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

async fn report(mut socket: WriteHalf<Socket>, progress: &Progress, interval: Duration) -> Result<(), Error> {
    let (mut out, mut last_sent) = (BytesMut::new(), (Instant::now(), 0));
    let mut next_question = next_beat(interval);
    loop {
        tokio::select! { () = progress.wake.notified() => {}, () = sleep_until(next_question) => {} }
        if progress.confirmed.load(SeqCst) == last_sent.1 && !progress.closing.load(SeqCst) {
            sleep_until(last_sent.0 + MIN_REPEAT).await;
        }
        let (closing, confirmed) = (progress.closing.load(SeqCst), progress.confirmed.load(SeqCst));
        last_sent = (Instant::now(), confirmed);
        // The answer shows that the connection is alive.
        let asks = last_sent.0 >= next_question;
        if asks {
            next_question = next_beat(interval);
        }
        let now_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let mut status = vec![b'r'];
        for lsn in [progress.received.load(SeqCst).max(confirmed), confirmed, confirmed] {
            status.put_u64(lsn);
        }
        status.put_i64(now_us - EPOCH_2000_US);
        status.put_u8(asks.into());
        frontend::CopyData::new(&status[..])?.write(&mut out);
        if closing {
            frontend::terminate(&mut out);
        }
        within(QUERY_TIMEOUT, socket.write_all_buf(&mut out)).await?;
        if closing {
            return Ok(());
        }
    }
}
