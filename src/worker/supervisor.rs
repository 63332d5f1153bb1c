//! Keeps one connector running, on a thread of its own and under the one retry policy.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Fault};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::config::Connector;
use crate::pipeline::{End, Runner, SharedStatus, State};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A failed connector tries again this often, so that a mended fault clears by itself.
pub const FAILED_PAUSE: Duration = Duration::from_secs(30);
/// A fault that lasts is logged again this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// Runs it to its end. `None`: it has failed, which only `until_caught_up` allows.
pub async fn supervise(
    connector: Arc<Connector>,
    status: SharedStatus,
    stop: CancellationToken,
    until_caught_up: bool,
) -> Option<End> {
    let ((done, outcome), name) = (oneshot::channel(), connector.name.clone());
    let keeper = Supervisor { connector, status, stop, until_caught_up, runtime: Handle::current() };
    // The thread is for speed. The publisher waits in librdkafka at every commit, and on one of the runtime's
    // worker threads each such wait would have to wake another thread to take over the other tasks.
    if let Err(error) =
        std::thread::Builder::new().name("connector".into()).spawn(move || done.send(keeper.keep()))
    {
        tracing::error!(connector = name, "could not start a thread: {error}");
        tokio::time::sleep(LONGEST_PAUSE).await;
    }
    outcome.await.ok().flatten()
}

struct Supervisor {
    connector: Arc<Connector>,
    status: SharedStatus,
    stop: CancellationToken,
    until_caught_up: bool,
    runtime: Handle,
}

impl Supervisor {
    fn keep(self) -> Option<End> {
        let _span = tracing::error_span!("run", connector = self.connector.name).entered();
        let mut runner =
            Runner::new(self.connector.clone(), self.status.clone(), self.stop.clone(), self.until_caught_up);
        let (mut backoff, mut logged_at) = (FIRST_PAUSE, Instant::now());
        let end = loop {
            let (began, published) = (Instant::now(), self.status.get().events_published);
            let outcome = catch_unwind(AssertUnwindSafe(|| self.runtime.block_on(runner.run())));
            let fault = match outcome.unwrap_or_else(|_| Err(Fault::internal("the publisher"))) {
                Ok(end) => break end,
                Err(fault) => fault.for_file(&self.connector.file),
            };
            let before = self.status.get();
            if before.fault.as_ref().is_none_or(|known| known.code != fault.code)
                || logged_at.elapsed() >= REMINDER_INTERVAL
            {
                log(&fault);
                logged_at = Instant::now();
            }
            let was_well = before.events_published > published
                || (before.fault.is_none() && began.elapsed() >= LONGEST_PAUSE);
            backoff = if was_well { FIRST_PAUSE } else { (backoff * 2).min(LONGEST_PAUSE) };
            let (state, pause) = match fault.class {
                Class::Retry => (State::Retrying, backoff.mul_f64(0.5 + fastrand::f64() / 2.0)),
                Class::NeedsPerson => (State::Failed, FAILED_PAUSE),
            };
            self.status.with(|status| status.fail(state, fault));
            if state == State::Failed && self.until_caught_up {
                return None;
            }
            if self
                .runtime
                .block_on(async { tokio::time::timeout(pause, self.stop.cancelled()).await })
                .is_ok()
            {
                break End::Stopped;
            }
        };
        self.status.with(|status| status.enter(State::Stopped));
        let published = outfall_core::text::counted(self.status.get().events_published, "event");
        tracing::info!(
            "{}, after publishing {published}",
            if end == End::CaughtUp { "caught up" } else { "stopped" }
        );
        Some(end)
    }
}

fn log(fault: &Fault) {
    match fault.class {
        Class::Retry => tracing::warn!(code = fault.code.name(), "retrying: {fault}"),
        Class::NeedsPerson => tracing::error!(code = fault.code.name(), "failed: {fault}"),
    }
}
