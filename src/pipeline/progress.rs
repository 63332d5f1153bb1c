//! Shows the publisher's progress in the connector's status and in the log. Delivery does not depend on it.

use std::time::{Duration, Instant, SystemTime};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::text::{counted, with_commas};

use super::checkpoint_store::Durable;
use super::status::{SharedStatus, State, Status};
use super::traffic::Traffic;

/// How often the hot keys and the partition skews are copied to the status.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);
/// How often the event rate is computed, and a backfill's progress is logged.
const RATE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    status: SharedStatus,
    uncommitted_events: u64,
    uncommitted_bytes: u64,
    /// When the event rate was last computed.
    sampled_at: Instant,
    /// How many events had been published at `sampled_at`.
    sampled_events: u64,
    pub traffic: Traffic,
    traffic_reported_at: Option<Instant>,
}

impl Progress {
    /// Reports that a run begins to publish from `durable`. `has_barrier` means that the event at which the
    /// previous run failed is still unpublished.
    pub fn start(status: SharedStatus, durable: &Durable, has_barrier: bool) -> Progress {
        let checkpoint = durable.as_ref();
        let events_published = status.with(|status| {
            status.update_backfill_progress(checkpoint);
            status.durable = Some(durable.clone());
            status.published_through.get_or_insert_with(SystemTime::now);
            update_state(status, checkpoint, has_barrier);
            status.events_published
        });
        Progress {
            status,
            uncommitted_events: 0,
            uncommitted_bytes: 0,
            sampled_at: Instant::now(),
            sampled_events: events_published,
            traffic: Traffic::default(),
            traffic_reported_at: None,
        }
    }

    /// Counts an event that the producer has taken. The status shows it only after the next commit.
    pub fn count_event(&mut self, bytes: usize) {
        self.uncommitted_events += 1;
        self.uncommitted_bytes += bytes as u64;
    }

    pub fn has_uncommitted_events(&self) -> bool {
        self.uncommitted_events > 0
    }

    /// Reports that the events counted so far were committed, together with `durable`.
    pub fn report_commit(&mut self, durable: &Durable, has_barrier: bool) {
        let checkpoint = durable.as_ref();
        let events = std::mem::take(&mut self.uncommitted_events);
        let bytes = std::mem::take(&mut self.uncommitted_bytes);
        self.status.with(|status| {
            status.events_published += events;
            status.bytes_published += bytes;
            status.commits += 1;
            status.active_at = Instant::now();
            status.durable = Some(durable.clone());
            status.update_backfill_progress(checkpoint);
            if events > 0
                && let Some(last) = checkpoint.last_transaction
            {
                let since_epoch = Duration::from_micros(last.commit_time_us.max(0) as u64);
                status.published_through = Some(SystemTime::UNIX_EPOCH + since_epoch);
            }
            update_state(status, checkpoint, has_barrier);
        });
    }

    /// Reports that a batch was handled. `caught_up` means that Postgres had nothing more to send after it.
    pub fn report_batch(&mut self, durable: &Durable, caught_up: bool) {
        self.status.with(|status| {
            status.active_at = Instant::now();
            status.is_caught_up = caught_up && self.uncommitted_events == 0;
            if status.is_caught_up {
                status.published_through = Some(SystemTime::now());
            }
            if self.traffic_reported_at.is_none_or(|at| at.elapsed() >= TRAFFIC_INTERVAL) {
                status.hot_keys = self.traffic.hot_keys();
                status.skews = self.traffic.skews();
                status.topics.extend(self.traffic.take_used_topics());
                self.traffic_reported_at = Some(Instant::now());
            }
            if self.sampled_at.elapsed() >= RATE_INTERVAL {
                let events = status.events_published - self.sampled_events;
                status.events_per_second = events as f64 / self.sampled_at.elapsed().as_secs_f64();
                self.sampled_at = Instant::now();
                self.sampled_events = status.events_published;
                log_backfill(durable.as_ref());
            }
        });
    }
}

/// Sets the state to streaming or backfilling, whichever `checkpoint` shows.
fn update_state(status: &mut Status, checkpoint: &Checkpoint, has_barrier: bool) {
    // The connector keeps its fault until it gets past the event that stopped the previous run.
    if has_barrier && status.fault.is_some() {
        return;
    }
    match (status.state, checkpoint.old_rows_left()) {
        (State::Streaming, 0) | (State::Backfilling, 1..) => {}
        (_, 0) => {
            tracing::info!("streaming from {}", checkpoint.lsn);
            status.enter(State::Streaming);
        }
        (_, remaining) => {
            let about = if checkpoint.snapshots.is_empty() { "" } else { "about " };
            tracing::info!("backfill: {about}{} to publish", counted(remaining, "row"));
            status.enter(State::Backfilling);
        }
    }
}

/// Logs the progress of the backfill or of the current table snapshot, if there is one.
fn log_backfill(checkpoint: &Checkpoint) {
    let backfill = &checkpoint.backfill;
    if backfill.remaining() > 0 {
        let done = counted(backfill.done, "row");
        let remaining = with_commas(backfill.remaining());
        tracing::info!("backfill: {done} published, {remaining} to go");
    } else if let Some(snapshot) = checkpoint.snapshots.first() {
        tracing::info!("{snapshot}: {}", snapshot.describe_progress());
    }
}
