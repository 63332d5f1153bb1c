//! Shows the publisher's progress in the connector's status and in the log. Delivery does not depend on it.

use std::time::{Duration, Instant, SystemTime};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Event;
use outfall_core::text::{counted, with_commas};

use super::checkpoint_store::Durable;
use super::event_counts::UncommittedEvents;
use super::status::{SharedStatus, State, Status};
use super::traffic::Traffic;
use crate::support::progress::{Rate, describe_pace};

/// How often the hot keys and the partition skews are copied to the status.
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);
/// How often a backfill's progress is logged.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    status: SharedStatus,
    uncommitted_events: u64,
    uncommitted_bytes: u64,
    uncommitted: UncommittedEvents,
    /// The events that this run has handed to the producer. A rate of commits would jump, as they can be seconds apart.
    sent_events: u64,
    event_rate: Rate,
    /// The old rows that this run has got through.
    old_rows_done: u64,
    old_row_rate: Rate,
    logged_at: Instant,
    pub traffic: Traffic,
    traffic_reported_at: Option<Instant>,
}

impl Progress {
    /// Reports that a run begins to publish from `durable`. `has_barrier` means that the event at which the
    /// previous run failed is still unpublished.
    pub fn start(status: SharedStatus, durable: &Durable, has_barrier: bool) -> Progress {
        let checkpoint = durable.as_ref();
        status.with(|status| {
            status.update_backfill_progress(checkpoint);
            status.durable = Some(durable.clone());
            status.published_through.get_or_insert_with(SystemTime::now);
            update_state(status, checkpoint, has_barrier);
        });
        Progress {
            status,
            uncommitted_events: 0,
            uncommitted_bytes: 0,
            uncommitted: UncommittedEvents::default(),
            sent_events: 0,
            event_rate: Rate::starting_at(0),
            old_rows_done: 0,
            old_row_rate: Rate::starting_at(0),
            logged_at: Instant::now(),
            traffic: Traffic::default(),
            traffic_reported_at: None,
        }
    }

    /// Counts an event that the producer has taken. The status shows it only after the next commit.
    pub fn count_event(&mut self, event: Event<'_>, bytes: usize) {
        self.uncommitted.add(event);
        self.sent_events += 1;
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
            self.uncommitted.commit(&mut status.event_counts, jiff::Timestamp::now().as_millisecond());
            let earlier = status.durable.replace(durable.clone());
            self.old_rows_done +=
                earlier.map_or(0, |it| old_rows_read(checkpoint).saturating_sub(old_rows_read(it.as_ref())));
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
            status.events_per_second = self.event_rate.update(self.sent_events);
            status.old_rows_per_second = self.old_row_rate.update(self.old_rows_done);
            if self.logged_at.elapsed() >= LOG_INTERVAL {
                self.logged_at = Instant::now();
                log_backfill(durable.as_ref(), status.old_rows_per_second);
            }
        });
    }
}

fn old_rows_read(checkpoint: &Checkpoint) -> u64 {
    checkpoint.backfill.done + checkpoint.snapshots.iter().map(|snapshot| snapshot.rows).sum::<u64>()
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
fn log_backfill(checkpoint: &Checkpoint, rows_per_second: f64) {
    let pace = describe_pace(rows_per_second, Some(checkpoint.old_rows_left()));
    let backfill = &checkpoint.backfill;
    if backfill.remaining() > 0 {
        let done = counted(backfill.done, "row");
        let remaining = with_commas(backfill.remaining());
        tracing::info!("backfill: {done} published, {remaining} to go{pace}");
    } else if let Some(snapshot) = checkpoint.snapshots.first() {
        tracing::info!("{snapshot}: {}{pace}", snapshot.describe_progress());
    }
}
