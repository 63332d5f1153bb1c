//! Keeps one connector running, by starting a new run after each fault.
//!
//! Each connector has its own threads. So however long it takes over one row, it delays neither another connector nor the
//! HTTP listener.
//!
//! This file has the retry policy for all runs. A fault that can clear by itself is retried with exponential
//! backoff. A fault that needs a person marks the connector as failed, and is retried at a long, fixed interval.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::counted;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::config::Connector;
use crate::pipeline::{End, Runner, SharedStatus, State, Status};
use crate::postgres::wait_for_cancel_requests;

/// Besides the publisher's thread, a connector needs one to read from Postgres, and one to keep reporting meanwhile. A
/// snapshot can use a third.
const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 3;
/// How long a connector's tasks have to close their connections after it has ended.
const CLOSING_TIME: Duration = Duration::from_millis(300);
/// The same as for a process's main thread. A start is a deep chain of large futures, above all in a debug build.
const STACK_BYTES: usize = 8 << 20;
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A failed connector tries again this often, so that it needs no restart once the cause is fixed.
pub const FAILED_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// While it waits for that, it looks this often whether its contracts have been corrected.
const CONTRACT_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A fault that keeps happening is logged again this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// Runs the connector until `stop` is cancelled or, with `until_caught_up`, until it has caught up.
///
/// Returns `None` if the thread could not run. With `until_caught_up`, a fault that needs a person is not
/// retried, and also returns `None`.
pub async fn supervise(
    connector: Arc<Connector>,
    status: SharedStatus,
    stop: CancellationToken,
    until_caught_up: bool,
) -> Option<End> {
    let name = connector.name.clone();
    let own_status = status.clone();
    let (end_sender, end_receiver) = oneshot::channel();
    let work = move || {
        let cores = std::thread::available_parallelism().map_or(MIN_THREADS, usize::from);
        let mut builder = Builder::new_multi_thread();
        let runtime = match builder.worker_threads(cores.clamp(MIN_THREADS, MAX_THREADS)).enable_all().build()
        {
            Ok(runtime) => runtime,
            Err(error) => return drop(end_sender.send(Err(error))),
        };
        let supervisor =
            Supervisor { connector, status, stop, until_caught_up, runtime: runtime.handle().clone() };
        let _ = end_sender.send(Ok(supervisor.run()));
        runtime.block_on(async {
            tokio::time::sleep(CLOSING_TIME).await;
            wait_for_cancel_requests().await;
        });
        // Dropping the runtime would wait for blocking calls to servers that may never answer.
        runtime.shutdown_background();
    };
    // The thread is for speed. The publisher waits in librdkafka at every commit, and on one of the runtime's
    // worker threads each such wait would have to wake another thread to take over the other tasks.
    let thread = std::thread::Builder::new().name("connector".into()).stack_size(STACK_BYTES);
    let outcome = match thread.spawn(work) {
        Ok(_) => end_receiver.await.unwrap_or_else(|error| Err(std::io::Error::other(error))),
        Err(error) => Err(error),
    };
    match outcome {
        Ok(end) => end,
        Err(error) => {
            let cause = format!("could not start the connector's threads: {error}");
            let fault =
                Fault::new(Code::Internal, cause, "Raise the process's limits on threads and open files.");
            tracing::error!(connector = name, code = fault.code.name(), "failed: {fault}");
            own_status.with(|status| status.fail(State::Failed, fault));
            // The reconciler calls again as soon as this returns.
            tokio::time::sleep(MAX_BACKOFF).await;
            None
        }
    }
}

struct Supervisor {
    connector: Arc<Connector>,
    status: SharedStatus,
    stop: CancellationToken,
    until_caught_up: bool,
    runtime: Handle,
}

impl Supervisor {
    fn run(self) -> Option<End> {
        let _span = tracing::error_span!("run", connector = self.connector.name).entered();
        let mut runner =
            Runner::new(self.connector.clone(), self.status.clone(), self.stop.clone(), self.until_caught_up);
        let mut backoff = MIN_BACKOFF;
        let mut logged_at = Instant::now();
        let end = loop {
            let started_at = Instant::now();
            let Status { events_published: published_before, blockers, .. } = self.status.get();
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                self.runtime.block_on(blockers.collect(Box::pin(runner.run())))
            }));
            let fault = match outcome.unwrap_or_else(|_| Err(Fault::internal("the publisher"))) {
                Ok(end) => break end,
                Err(fault) => self.connector.explain(fault),
            };

            // This status does not include the new fault yet.
            let status = self.status.get();
            let is_new_fault = status.fault.as_ref().is_none_or(|previous| previous.code != fault.code);
            if is_new_fault || logged_at.elapsed() >= REMINDER_INTERVAL {
                log_fault(&fault);
                logged_at = Instant::now();
            }
            let was_healthy = status.events_published > published_before
                || (status.fault.is_none() && started_at.elapsed() >= MAX_BACKOFF);
            backoff = if was_healthy { MIN_BACKOFF } else { (backoff * 2).min(MAX_BACKOFF) };

            let (state, pause) = match fault.class {
                Class::Retry => (State::Retrying, with_jitter(backoff)),
                Class::NeedsPerson => (State::Failed, FAILED_RETRY_INTERVAL),
            };
            self.status.with(|status| status.fail(state, fault));
            if state == State::Failed && self.until_caught_up {
                return None;
            }
            if self.is_stopped_within(pause) {
                break End::Stopped;
            }
        };
        self.status.with(|status| status.enter(State::Stopped));
        let how = if end == End::CaughtUp { "caught up" } else { "stopped" };
        let published = counted(self.status.get().events_published, "event");
        tracing::info!("{how}, after publishing {published}");
        Some(end)
    }

    /// Blocks for `pause`, and returns `true` early if the connector is told to stop. A change to the files of its
    /// contracts ends the pause too.
    fn is_stopped_within(&self, pause: Duration) -> bool {
        let end = Instant::now() + pause;
        loop {
            let wait = end.saturating_duration_since(Instant::now()).min(CONTRACT_CHECK_INTERVAL);
            if self
                .runtime
                .block_on(async { tokio::time::timeout(wait, self.stop.cancelled()).await.is_ok() })
            {
                return true;
            }
            if Instant::now() >= end || self.connector.live_contracts.have_files_changed() {
                return false;
            }
        }
    }
}

/// A random time between half of `backoff` and all of it, so that connectors do not all retry at once.
fn with_jitter(backoff: Duration) -> Duration {
    backoff.mul_f64(0.5 + fastrand::f64() / 2.0)
}

fn log_fault(fault: &Fault) {
    match fault.class {
        Class::Retry => tracing::warn!(code = fault.code.name(), "retrying: {fault}"),
        Class::NeedsPerson => tracing::error!(code = fault.code.name(), "failed: {fault}"),
    }
}
