//! Allows only one request in flight to a partition whose broker may not know this producer.
//!
//! A broker checks sequence numbers only for a producer that it remembers. From any other producer, it accepts
//! whichever number comes first. If the first request then fails and the second succeeds, librdkafka concludes
//! that the first was written too, and its records are lost.
//!
//! A broker does not know a new producer. It also forgets a producer after `producer.id.expiration.ms`, and
//! when a replica is rebuilt after retention has deleted that producer's records. A client can see neither, so
//! only a very recent acknowledgement proves that the broker knows it. Without that proof, a partition gets no
//! more records between two flushes than librdkafka puts into one request.

use std::time::{Duration, Instant};

/// How long a broker is trusted to remember a write. Kafka's default is a day.
const BROKER_MEMORY: Duration = Duration::from_secs(1);

/// librdkafka sends a partition's queued records in one request if they stay within all of these limits.
pub struct RequestLimits {
    pub records: usize,
    pub bytes: usize,
    pub linger: Duration,
}

/// The records that were queued for one partition between two flushes.
#[derive(Clone)]
pub struct PartitionQueue {
    /// The flush that acknowledges these records, or zero if the partition has never had a record.
    flush_number: u64,
    first_queued_at: Instant,
    records: usize,
    bytes: usize,
    /// Until this time, earlier acknowledgements prove that the broker knows the producer.
    known_until: Instant,
    /// What `known_until` becomes once the queued records are acknowledged.
    next_known_until: Instant,
}

impl PartitionQueue {
    pub fn new(now: Instant) -> PartitionQueue {
        PartitionQueue {
            flush_number: 0,
            first_queued_at: now,
            records: 0,
            bytes: 0,
            known_until: now,
            next_known_until: now,
        }
    }

    pub fn is_unused(&self) -> bool {
        self.flush_number == 0
    }

    /// Whether the queued records must be acknowledged before another record of `bytes` may be queued.
    pub fn needs_flush(&self, now: Instant, flush_number: u64, bytes: usize, limits: &RequestLimits) -> bool {
        if self.flush_number != flush_number || now < self.known_until {
            return false;
        }
        // Halving leaves a margin, since librdkafka measures size and time for itself.
        self.records >= limits.records
            || self.bytes + bytes > limits.bytes / 2
            || now - self.first_queued_at >= limits.linger / 2
    }

    /// Counts a record as queued. `age` is how old the write will seem to the broker.
    pub fn add(&mut self, now: Instant, flush_number: u64, bytes: usize, age: Duration) {
        if self.flush_number != flush_number {
            let known_until = self.next_known_until;
            *self = PartitionQueue { flush_number, known_until, ..PartitionQueue::new(now) };
        }
        self.records += 1;
        self.bytes += bytes;
        self.next_known_until = now + BROKER_MEMORY.saturating_sub(age);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a script such as `send 10; wait 5; flush`, in bytes and milliseconds. `old` sends a record
    /// with an old timestamp. Returns whether one more record of 10 bytes needs a flush.
    fn run_script(script: &str) -> bool {
        let limits = RequestLimits { records: 3, bytes: 200, linger: Duration::from_millis(500) };
        let mut now = Instant::now();
        let mut queue = PartitionQueue::new(now);
        let mut flush_number = 1;
        for step in script.split("; ") {
            let (word, number) = step.split_once(' ').unwrap_or((step, "0"));
            let number: usize = number.parse().unwrap();
            match word {
                "send" => queue.add(now, flush_number, number, Duration::ZERO),
                "old" => queue.add(now, flush_number, number, Duration::from_secs(3600)),
                "wait" => now += Duration::from_millis(number as u64),
                _ => flush_number += 1,
            }
        }
        queue.needs_flush(now, flush_number, 10, &limits)
    }

    #[test]
    fn a_second_request_needs_a_recent_acknowledgement() {
        for (script, expected) in [
            ("wait 5000", false),
            ("send 10; wait 200; send 10", false),
            ("send 10; send 10; send 10", true),
            ("send 95", true),
            ("send 10; wait 250", true),
            ("send 95; flush", false),
            ("send 10; flush; wait 900; send 95", false),
            ("send 10; flush; wait 1000; send 95", true),
            ("send 10; flush; send 95; wait 1000", true),
            ("send 10; flush; wait 1000; send 10", false),
            ("old 10; flush; send 95", true),
        ] {
            assert_eq!(run_script(script), expected, "{script}");
        }
    }
}
