//! Records the last ten minutes of each connector, so that the charts already have data when the page opens.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use tokio::time::MissedTickBehavior;

use crate::ops::status::WorkerReport;
use crate::worker::Worker;

const INTERVAL: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 300;

#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    /// When the sample was taken, in seconds since the Unix epoch.
    at: i64,
    /// Events per second.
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
        for report in worker.reports() {
            let mut samples = previous.remove(&report.connector).unwrap_or_default();
            if samples.len() == MAX_SAMPLES {
                samples.pop_front();
            }
            samples.push_back(take_sample(&report));
            by_connector.insert(report.connector, samples);
        }
    }

    /// Returns up to `count` of the connector's newest samples, oldest first.
    pub fn latest(&self, connector: &str, count: usize) -> Vec<Sample> {
        let by_connector = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(samples) = by_connector.get(connector) else { return Vec::new() };
        samples.range(samples.len().saturating_sub(count)..).copied().collect()
    }
}

fn take_sample(report: &WorkerReport) -> Sample {
    Sample {
        at: jiff::Timestamp::now().as_second(),
        rate: report.events_per_second as f32,
        lag: report.lag_seconds.map(|lag| lag as f32),
        wal: report.retained_bytes.map(|bytes| bytes as f32),
    }
}
