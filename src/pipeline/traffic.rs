//! Counts events by key and by partition, in order to report hot keys and uneven partitions. Its memory does not
//! grow with the number of keys.
//!
//! Keys are counted with the Misra-Gries algorithm. A key's count is never above its true count, and is below it by
//! at most 1/129 of all events. So every key with a larger share has one of the 128 counters.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use outfall_core::text::printable;
use serde::{Deserialize, Serialize};

const COUNTERS: usize = 128;
const SHOWN_KEYS: usize = 5;
const SHOWN_KEY_BYTES: usize = 120;
/// When the number of events reaches this, all counts are halved. So the figures reflect about the last million
/// events.
const HALVING_EVENTS: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotKey {
    pub topic: String,
    pub key: String,
    /// A lower bound for the key's share of the connector's recent events, between 0 and 1.
    pub share: f64,
}

#[derive(Default)]
pub struct Traffic {
    events: u64,
    hasher: RandomState,
    /// The counters, by the hash of topic and key.
    keys: HashMap<u64, KeyCounter>,
    topics: HashMap<Vec<u8>, TopicCounts>,
}

struct KeyCounter {
    count: u64,
    /// The topic and the key. They are copied only at the second event, because most keys never have one.
    name: Option<(String, String)>,
}

struct TopicCounts {
    by_partition: Vec<u64>,
    /// Whether the topic has had an event since the last call of [`Traffic::take_used_topics`].
    is_used: bool,
}

impl Traffic {
    /// Counts one event. `partition_count` is the topic's pinned partition count.
    pub fn count(&mut self, topic: &[u8], key: Option<&[u8]>, partition: i32, partition_count: i32) {
        if let Some(counts) = self.topics.get_mut(topic) {
            counts.by_partition[partition as usize] += 1;
            counts.is_used = true;
        } else {
            let by_partition = (0..partition_count).map(|index| u64::from(index == partition)).collect();
            self.topics.insert(topic.into(), TopicCounts { by_partition, is_used: true });
        }
        if let Some(key) = key {
            self.count_key(topic, key);
        }
        self.events += 1;
        if self.events == HALVING_EVENTS {
            self.events /= 2;
            for count in self.topics.values_mut().flat_map(|counts| &mut counts.by_partition) {
                *count /= 2;
            }
            self.lower_key_counts(|count| count / 2);
        }
    }

    fn count_key(&mut self, topic: &[u8], key: &[u8]) {
        let hash = self.hasher.hash_one((topic, key));
        if let Some(counter) = self.keys.get_mut(&hash) {
            counter.count += 1;
            let shown_key = &key[..key.len().min(SHOWN_KEY_BYTES)];
            counter.name.get_or_insert_with(|| (printable(topic), printable(shown_key)));
        } else if self.keys.len() < COUNTERS {
            self.keys.insert(hash, KeyCounter { count: 1, name: None });
        } else {
            self.lower_key_counts(|count| count - 1);
        }
    }

    /// Applies `lower` to every key's count, and frees the counters that reach zero.
    fn lower_key_counts(&mut self, lower: impl Fn(u64) -> u64) {
        self.keys.retain(|_, counter| {
            counter.count = lower(counter.count);
            counter.count > 0
        });
    }

    /// Returns the busiest keys, busiest first. Keys with less than 1% of the events are left out.
    pub fn hot_keys(&self) -> Vec<HotKey> {
        let hot = |counter: &KeyCounter| {
            let (topic, key) = counter.name.clone().filter(|_| counter.count * 100 >= self.events)?;
            Some(HotKey { topic, key, share: counter.count as f64 / self.events as f64 })
        };
        let mut keys: Vec<_> = self.keys.values().filter_map(hot).collect();
        keys.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.key.cmp(&b.key)));
        keys.truncate(SHOWN_KEYS);
        keys
    }

    /// Returns the topics that have had an event since the last call.
    pub fn take_used_topics(&mut self) -> impl Iterator<Item = String> {
        self.topics
            .iter_mut()
            .filter_map(|(topic, counts)| std::mem::take(&mut counts.is_used).then(|| printable(topic)))
    }

    /// Returns the [`skew`] of each topic that has recent events.
    pub fn skews(&self) -> Vec<(String, f64)> {
        self.topics
            .iter()
            .filter_map(|(topic, counts)| Some((printable(topic), skew(&counts.by_partition)?)))
            .collect()
    }
}

/// Divides the busiest partition's count by the mean count, so 1 means an even spread. `None` if all counts are zero.
pub fn skew(counts: &[u64]) -> Option<f64> {
    let most = counts.iter().max().filter(|most| **most > 0)?;
    Some(*most as f64 * counts.len() as f64 / counts.iter().sum::<u64>() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_is_found_among_a_million_and_later_replaced_by_another() {
        let mut traffic = Traffic::default();
        let mut random = fastrand::Rng::with_seed(1);
        // The hot key gets 30% of the events.
        let mut send_events = |traffic: &mut Traffic, hot: &str| {
            for _ in 0..1_500_000 {
                let key =
                    if random.u32(..10) < 3 { hot.to_owned() } else { random.u32(..1_000_000).to_string() };
                traffic.count(b"t", Some(key.as_bytes()), crate::kafka::partition(key.as_bytes(), 10), 10);
                assert!(traffic.keys.len() <= COUNTERS);
            }
        };
        send_events(&mut traffic, "whale");
        let hot = traffic.hot_keys();
        assert!(hot.len() == 1 && hot[0].key == "whale" && (0.29..0.305).contains(&hot[0].share), "{hot:?}");
        assert!((3.6..3.8).contains(&traffic.skews()[0].1));
        send_events(&mut traffic, "shark");
        assert_eq!(traffic.hot_keys()[0].key, "shark");
    }
}
