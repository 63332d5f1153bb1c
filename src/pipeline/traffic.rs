//! Which keys and partitions get the events. It only counts, and its size is fixed.
//!
//! Keys go through Misra and Gries's sketch. A key's count there is never above its true one, and at
//! most 1/129 of all events below it, so every key with a larger share is among the counters.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use outfall_core::text::printable;
use serde::{Deserialize, Serialize};

const COUNTERS: usize = 128;
const SHOWN_KEYS: usize = 5;
const SHOWN_KEY_BYTES: usize = 120;
/// All counts are halved on reaching this, so the figures follow the last million events or so.
const HALVING_EVENTS: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotKey {
    pub topic: String,
    pub key: String,
    /// Of all the connector's recent events, at least.
    pub share: f64,
}

#[derive(Default)]
pub struct Traffic {
    events: u64,
    hasher: RandomState,
    keys: HashMap<u64, Counter>,
    /// Each topic also says whether it has been used since it was last asked for.
    partitions: HashMap<Vec<u8>, (Vec<u64>, bool)>,
}

struct Counter {
    count: u64,
    /// Topic and key. Most keys never come a second time, and are not copied.
    name: Option<(String, String)>,
}

impl Traffic {
    pub fn count(&mut self, topic: &[u8], key: Option<&[u8]>, partition: i32, partitions: i32) {
        match self.partitions.get_mut(topic) {
            Some((counts, is_used)) => {
                (counts[partition as usize], *is_used) = (counts[partition as usize] + 1, true)
            }
            None => drop(self.partitions.insert(
                topic.into(),
                ((0..partitions).map(|at| u64::from(at == partition)).collect(), true),
            )),
        }
        if let Some(key) = key {
            self.count_key(topic, key);
        }
        self.events += 1;
        if self.events == HALVING_EVENTS {
            self.events /= 2;
            self.partitions.values_mut().flat_map(|(counts, _)| counts).for_each(|count| *count /= 2);
            self.lower(|count| count / 2);
        }
    }

    fn count_key(&mut self, topic: &[u8], key: &[u8]) {
        let (hash, has_room) = (self.hasher.hash_one((topic, key)), self.keys.len() < COUNTERS);
        match self.keys.get_mut(&hash) {
            Some(counter) => {
                counter.count += 1;
                counter.name.get_or_insert_with(|| {
                    (printable(topic), printable(&key[..key.len().min(SHOWN_KEY_BYTES)]))
                });
            }
            None if has_room => drop(self.keys.insert(hash, Counter { count: 1, name: None })),
            None => self.lower(|count| count - 1),
        }
    }

    fn lower(&mut self, lower: impl Fn(u64) -> u64) {
        self.keys.retain(|_, counter| {
            counter.count = lower(counter.count);
            counter.count > 0
        });
    }

    /// The heaviest keys that have at least one event in a hundred.
    pub fn hot_keys(&self) -> Vec<HotKey> {
        let hot = |counter: &Counter| {
            let (topic, key) = counter.name.clone().filter(|_| counter.count * 100 >= self.events)?;
            Some(HotKey { topic, key, share: counter.count as f64 / self.events as f64 })
        };
        let mut keys: Vec<_> = self.keys.values().filter_map(hot).collect();
        keys.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.key.cmp(&b.key)));
        keys.truncate(SHOWN_KEYS);
        keys
    }

    pub fn take_used_topics(&mut self) -> impl Iterator<Item = String> {
        self.partitions
            .iter_mut()
            .filter_map(|(topic, (_, is_used))| std::mem::take(is_used).then(|| printable(topic)))
    }

    pub fn skews(&self) -> Vec<(String, f64)> {
        self.partitions
            .iter()
            .filter_map(|(topic, (counts, _))| Some((printable(topic), skew(counts)?)))
            .collect()
    }
}

/// The busiest partition's count over the mean: 1 is even.
pub fn skew(counts: &[u64]) -> Option<f64> {
    let most = counts.iter().max().filter(|most| **most > 0)?;
    Some(*most as f64 * counts.len() as f64 / counts.iter().sum::<u64>() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_key_is_named_among_a_million_and_forgotten_when_it_cools() {
        let (mut traffic, mut random) = (Traffic::default(), fastrand::Rng::with_seed(1));
        let mut feed = |traffic: &mut Traffic, hot: &str| {
            for _ in 0..1_500_000 {
                let key =
                    if random.u32(..10) < 3 { hot.to_owned() } else { random.u32(..1_000_000).to_string() };
                traffic.count(b"t", Some(key.as_bytes()), crate::kafka::partition(key.as_bytes(), 10), 10);
                assert!(traffic.keys.len() <= COUNTERS);
            }
        };
        feed(&mut traffic, "whale");
        let hot = traffic.hot_keys();
        assert!(hot.len() == 1 && hot[0].key == "whale" && (0.29..0.305).contains(&hot[0].share), "{hot:?}");
        assert!((3.6..3.8).contains(&traffic.skews()[0].1));
        feed(&mut traffic, "shark");
        assert_eq!(traffic.hot_keys()[0].key, "shark");
    }
}
