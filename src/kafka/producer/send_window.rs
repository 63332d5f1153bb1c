//! How many bytes the producer may queue before it waits for the brokers to acknowledge them.
//!
//! A transaction cannot commit until every queued record has been delivered. So the queue must hold no more
//! than the brokers can accept in a small part of the transaction's timeout. The window therefore grows by a
//! share of each acknowledged byte, and decays over time. It settles at the amount that the brokers accept in
//! about a tenth of the timeout.
//!
//! The window grows slowly because of how Kafka enforces a quota: a client may send ten seconds' worth at full
//! speed before it is first throttled. A window that doubled would overshoot the timeout. But a slow growth costs
//! more flushes at the start of a backlog, so the share is higher if the timeout is long enough for that.

use std::time::{Duration, Instant};

/// The size at the start of a run. It is small, so that the run after a timeout makes progress even on a very
/// slow broker.
const FIRST_BYTES: f64 = 16.0 * 1024.0;
/// Idleness shrinks the window no further than this, so that a small burst needs only one round trip.
const IDLE_BYTES: f64 = 128.0 * 1024.0;
/// The window's ceiling limits librdkafka's memory. It rises with the number of partitions, because a flush
/// costs one request for each partition.
const CEILING_BYTES_PER_PARTITION: usize = 32 * 1024;
const LOWEST_CEILING_BYTES: usize = 4 << 20;
const HIGHEST_CEILING_BYTES: usize = 32 << 20;
/// The window grows by this share of each acknowledged byte. With a short timeout, it grows by as little as half of that.
const FASTEST_GROWTH_PER_BYTE: f64 = 0.5;
const TIMEOUT_FOR_FASTEST_GROWTH: Duration = Duration::from_secs(30);
/// A window that has settled can be flushed about this many times within the transaction's timeout.
const FLUSHES_PER_TIMEOUT: f64 = 12.0;

pub struct SendWindow {
    size_bytes: f64,
    queued_bytes: usize,
    growth_per_byte: f64,
    /// In this time the window decays to 1/e of its size.
    decay_time: Duration,
    decayed_at: Instant,
    /// The number of partitions that have had a record.
    partitions: usize,
}

impl SendWindow {
    pub fn new(now: Instant, transaction_timeout: Duration) -> SendWindow {
        let timeout_share = transaction_timeout.div_duration_f64(TIMEOUT_FOR_FASTEST_GROWTH);
        let growth_per_byte = FASTEST_GROWTH_PER_BYTE * timeout_share.clamp(0.5, 1.0);
        // Growth and decay cancel out when a flush takes about `growth_per_byte * decay_time`.
        let decay_time = transaction_timeout.div_f64(FLUSHES_PER_TIMEOUT * growth_per_byte);
        SendWindow {
            growth_per_byte,
            size_bytes: FIRST_BYTES,
            queued_bytes: 0,
            decay_time: decay_time.max(Duration::from_millis(1)),
            decayed_at: now,
            partitions: 0,
        }
    }

    /// Whether the producer must flush before the next record. An empty window accepts a record of any size.
    pub fn is_full(&self) -> bool {
        self.queued_bytes as f64 > self.size_bytes
    }

    /// Call this when a partition gets its first record.
    pub fn add_partition(&mut self) {
        self.partitions += 1;
    }

    pub fn partitions(&self) -> usize {
        self.partitions
    }

    /// Counts a record as queued. The first record after a flush also applies the decay of the idle time.
    pub fn queue(&mut self, now: Instant, bytes: usize) {
        if self.queued_bytes == 0 {
            let floor = self.size_bytes.min(IDLE_BYTES);
            self.decay(now);
            self.size_bytes = self.size_bytes.max(floor);
        }
        self.queued_bytes += bytes;
    }

    /// Call this when the brokers have acknowledged every queued record.
    pub fn acknowledge(&mut self, now: Instant) {
        if self.queued_bytes == 0 {
            return;
        }
        self.decay(now);
        let growth = std::mem::take(&mut self.queued_bytes) as f64 * self.growth_per_byte;
        let ceiling = (self.partitions * CEILING_BYTES_PER_PARTITION)
            .clamp(LOWEST_CEILING_BYTES, HIGHEST_CEILING_BYTES);
        self.size_bytes = (self.size_bytes + growth).min(ceiling as f64);
    }

    fn decay(&mut self, now: Instant) {
        self.size_bytes *= (-(now - self.decayed_at).div_duration_f64(self.decay_time)).exp();
        self.decayed_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// Fills the window with records of 100 bytes, and waits for a broker of that speed. Returns the bytes sent.
    fn flush(window: &mut SendWindow, now: &mut Instant, bytes_per_second: f64) -> usize {
        while !window.is_full() {
            window.queue(*now, 100);
        }
        let bytes = window.queued_bytes;
        *now += Duration::from_secs_f64(bytes as f64 / bytes_per_second);
        window.acknowledge(*now);
        bytes
    }

    #[test]
    fn a_flush_takes_a_small_part_of_the_timeout_at_any_speed() {
        for bytes_per_second in [2e3, 60e3, 1e6] {
            let mut now = Instant::now();
            let mut window = SendWindow::new(now, TIMEOUT);
            let mut seconds = || flush(&mut window, &mut now, bytes_per_second) as f64 / bytes_per_second;
            let flushes: Vec<_> = (0..60).map(|_| seconds()).collect();
            assert!(flushes.iter().all(|seconds| *seconds < 10.0), "{bytes_per_second}: {flushes:?}");
            assert!((3.0..4.0).contains(&flushes[59]), "{bytes_per_second}: {flushes:?}");
        }
    }

    #[test]
    fn the_first_throttle_of_a_quota_is_well_within_the_timeout() {
        const QUOTA: f64 = 200e3;
        for timeout_seconds in [10, 15, 20, 30, 120] {
            let timeout = Duration::from_secs(timeout_seconds);
            let mut now = Instant::now();
            let mut window = SendWindow::new(now, timeout);
            let mut sent_bytes = 0;
            while (sent_bytes as f64) < 10.0 * QUOTA {
                sent_bytes += flush(&mut window, &mut now, 200e6);
            }
            // The broker delays its next answer until the quota covers all that was sent.
            sent_bytes += flush(&mut window, &mut now, 200e6);
            let throttle_seconds = sent_bytes as f64 / QUOTA - 10.0;
            assert!(throttle_seconds < 0.6 * timeout.as_secs_f64(), "{timeout:?}: {throttle_seconds}");
        }
    }

    #[test]
    fn a_fast_broker_soon_gets_the_whole_ceiling_and_idleness_takes_it_back() {
        for (partitions, ceiling_mib) in [(3, 4), (256, 8), (4000, 32)] {
            let mut now = Instant::now();
            let mut window = SendWindow::new(now, TIMEOUT);
            for _ in 0..partitions {
                window.add_partition();
            }
            let flushes: Vec<_> = (0..22).map(|_| flush(&mut window, &mut now, 200e6)).collect();
            assert_eq!(flushes[21] >> 20, ceiling_mib);
            now += Duration::from_secs(3600);
            assert_eq!(flush(&mut window, &mut now, 200e6) >> 10, 128);
        }
    }
}
