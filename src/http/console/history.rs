//! Records the last ten minutes of each connector, so that the charts already have data when the page opens.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use tokio::time::MissedTickBehavior;

use crate::pipeline::Status;
use crate::worker::Worker;

const INTERVAL: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 300;

#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    /// When the sample was taken, in seconds since the Unix epoch.
    at: i64,
    /// The total number of published events, from which the next sample calculates its rate.
    #[serde(skip)]
    events_published: u64,
    /// Events per second since the previous sample.
    rate: f32,
    /// The lag in seconds.
    lag: Option<f32>,
    /// The bytes of WAL that the slot retains.
    wal: Option<f32>,
}

/// The samples of each connector by its name, oldest first.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<HashMap<String, VecDeque<Sample>>>>);

impl History {
    /// Starts a task that takes samples until the process ends.
    pub fn start_recording(worker: Arc<Worker>) -> History {
        let history = History::default();
        let task_history = history.clone();
        let mut ticks = tokio::time::interval(INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        tokio::spawn(async move {
            loop {
                ticks.tick().await;
                task_history.record(&worker);
            }
        });
        history
    }

    /// Adds a sample for each connector, and forgets the connectors that the worker does not have any more.
    fn record(&self, worker: &Worker) {
        let mut by_connector = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut previous = std::mem::take(&mut *by_connector);
        for member in worker.members() {
            let mut samples = previous.remove(&member.name).unwrap_or_default();
            if samples.len() == MAX_SAMPLES {
                samples.pop_front();
            }
            samples.push_back(member.status.with(|status| take_sample(status, samples.back())));
            by_connector.insert(member.name, samples);
        }
    }

    /// Returns up to `count` of the connector's newest samples, oldest first.
    pub fn latest(&self, connector: &str, count: usize) -> Vec<Sample> {
        let by_connector = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(samples) = by_connector.get(connector) else { return Vec::new() };
        samples.range(samples.len().saturating_sub(count)..).copied().collect()
    }
}

fn take_sample(status: &Status, previous: Option<&Sample>) -> Sample {
    let new_events =
        previous.map_or(0, |previous| status.events_published.saturating_sub(previous.events_published));
    Sample {
        at: jiff::Timestamp::now().as_second(),
        events_published: status.events_published,
        rate: new_events as f32 / INTERVAL.as_secs_f32(),
        lag: status.lag().map(|lag| lag.as_secs_f32()),
        wal: status.slot.as_ref().map(|slot| slot.retained_bytes as f32),
    }
}
