//! Each connector's last ten minutes, so that a chart is full when the page opens.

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
    /// In Unix seconds.
    at: i64,
    #[serde(skip)]
    published: u64,
    /// Since the sample before.
    rate: f32,
    lag: Option<f32>,
    wal: Option<f32>,
}

#[derive(Clone, Default)]
pub struct History(Arc<Mutex<HashMap<String, VecDeque<Sample>>>>);

impl History {
    /// Takes samples for as long as the process lasts.
    pub fn follow(worker: Arc<Worker>) -> History {
        let (history, mut ticks) = (History::default(), tokio::time::interval(INTERVAL));
        let recorder = history.clone();
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        tokio::spawn(async move {
            loop {
                ticks.tick().await;
                recorder.record(&worker);
            }
        });
        history
    }

    fn record(&self, worker: &Worker) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut before = std::mem::take(&mut *all);
        for member in worker.members() {
            let mut samples = before.remove(&member.name).unwrap_or_default();
            if samples.len() == MAX_SAMPLES {
                samples.pop_front();
            }
            samples.push_back(member.status.with(|status| sample(status, samples.back())));
            all.insert(member.name, samples);
        }
    }

    pub fn latest(&self, name: &str, count: usize) -> Vec<Sample> {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let tail = |samples: &VecDeque<Sample>| {
            samples.range(samples.len().saturating_sub(count)..).copied().collect()
        };
        all.get(name).map(tail).unwrap_or_default()
    }
}

fn sample(status: &Status, last: Option<&Sample>) -> Sample {
    let events = last.map_or(0, |last| status.events_published.saturating_sub(last.published));
    Sample {
        at: jiff::Timestamp::now().as_second(),
        published: status.events_published,
        rate: events as f32 / INTERVAL.as_secs_f32(),
        lag: status.lag().map(|lag| lag.as_secs_f32()),
        wal: status.slot.as_ref().map(|slot| slot.retained_bytes as f32),
    }
}
