//! Counts published events by topic and kind, and by the time from their commit in Postgres to their commit in Kafka.

use std::collections::BTreeMap;

use foldhash::HashMap;
use outfall_core::event::{Event, RecordKind};
use outfall_core::text::printable;

/// Further topics are counted together, because each topic adds series to Prometheus.
const MAX_TOPICS: usize = 100;
/// No topic can have this name.
const OTHER_TOPICS: &str = "(other)";
/// The upper bounds of the histogram's buckets, in seconds.
pub const DELAY_BOUNDS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0, 3600.0, f64::MAX];

/// One count for each of [`RecordKind::NAMES`].
type ByKind = [u64; RecordKind::NAMES.len()];

#[derive(Clone, Debug, Default)]
pub struct EventCounts {
    pub by_topic: BTreeMap<String, ByKind>,
    /// One count for each of [`DELAY_BOUNDS`]. An event is counted only in the first bucket that it fits.
    pub by_delay: [u64; DELAY_BOUNDS.len()],
    pub delay_sum_seconds: f64,
}

/// The events that Kafka has yet to commit.
#[derive(Default)]
pub struct UncommittedEvents {
    by_topic: HashMap<Vec<u8>, ByKind>,
    /// Each commit time in Unix milliseconds, with its number of events.
    commit_times: Vec<(i64, u64)>,
}

impl UncommittedEvents {
    pub fn add(&mut self, event: Event<'_>) {
        let counts = match self.by_topic.get_mut(event.topic()) {
            Some(counts) => counts,
            None => self.by_topic.entry(event.topic().to_vec()).or_default(),
        };
        counts[event.kind() as usize] += 1;
        // The commit time of an old row is unknown.
        if event.kind() == RecordKind::Read || event.position().is_backfill() {
            return;
        }
        match self.commit_times.last_mut() {
            Some((time, count)) if *time == event.commit_time_ms() => *count += 1,
            _ => self.commit_times.push((event.commit_time_ms(), 1)),
        }
    }

    /// Moves the events to `published`. Kafka has committed them at `now_ms`.
    pub fn commit(&mut self, published: &mut EventCounts, now_ms: i64) {
        for (topic, counts) in self.by_topic.drain() {
            let mut topic = printable(&topic);
            if published.by_topic.len() >= MAX_TOPICS && !published.by_topic.contains_key(&topic) {
                topic = OTHER_TOPICS.to_owned();
            }
            for (total, count) in published.by_topic.entry(topic).or_default().iter_mut().zip(counts) {
                *total += count;
            }
        }
        for (commit_ms, count) in self.commit_times.drain(..) {
            let seconds = now_ms.saturating_sub(commit_ms).max(0) as f64 / 1000.0;
            published.by_delay[DELAY_BOUNDS.partition_point(|bound| *bound < seconds)] += count;
            published.delay_sum_seconds += seconds * count as f64;
        }
    }
}

#[cfg(test)]
mod tests {
    use outfall_core::event::{Batch, Lsn, Position};

    use super::*;

    #[test]
    fn topics_beyond_the_limit_share_one_count_and_each_delay_has_its_bucket() {
        let mut batch = Batch::default();
        for index in 0..150 {
            let position = Position { change_lsn: Lsn(9), ..Position::default() };
            let mut event = batch.start_event(0, position, if index < 50 { 9990 } else { 7000 });
            event.topic(|out| std::io::Write::write_all(out, format!("t{index}").as_bytes())).unwrap();
            event.finish();
        }
        let mut uncommitted = UncommittedEvents::default();
        batch.events().for_each(|event| uncommitted.add(event));
        let mut counts = EventCounts::default();
        uncommitted.commit(&mut counts, 10_000);
        assert_eq!((counts.by_topic.len(), counts.by_topic[OTHER_TOPICS][0]), (101, 50));
        assert_eq!((counts.by_delay[1], counts.by_delay[9], counts.delay_sum_seconds), (50, 100, 300.5));
    }
}
