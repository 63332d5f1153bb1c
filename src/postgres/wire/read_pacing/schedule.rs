//! Decides when the reader pauses, for how long, and whether its receive window is narrow. It does no I/O.
//!
//! A *burst* is what the reader reads between two pauses. Pacing must never hold the sender up, so three things are
//! measured:
//!
//! - **The size of the packets.** Full packets mean that rows are waiting in the sender's buffer, or are large anyway.
//!   The reader pauses only while the packets are small.
//! - **The size of the sender's buffer.** Postgres stops decoding when that buffer is full. Once a second a long pause,
//!   the *probe*, shows how much it holds. The other pauses collect half as much.
//! - **The length of the link.** A link carries one window for each round trip. So the window is narrow only if the
//!   round trip is short. If the reader still spends a long burst mostly waiting for data, the window opens for good.

use std::time::{Duration, Instant};

use super::tcp::Statistics;

/// Up to this round trip, the window is narrow.
const MAX_ROUND_TRIP: Duration = Duration::from_micros(500);
/// A narrow window can carry this rate, which is more than a walsender produces.
const NARROW_BYTES_PER_SECOND: f64 = 400e6;
const MIN_WINDOW_BYTES: u32 = 48 * 1024;
/// The window opens if the reader has waited for more than half of a burst, and for more than this many reads in it.
/// The count keeps a few long silences of Postgres from opening the window.
const MAX_WAITS: u32 = 100;
/// A shorter wait is not counted.
const NOTABLE_WAIT: Duration = Duration::from_micros(200);

/// With an open window, every pause has this length. A longer one would merge no rows.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);
const PROBE_PAUSE: Duration = Duration::from_millis(24);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Pauses start after this many bytes without catching up. Less is an ordinary transaction, which must not wait.
const BACKLOG_BYTES: usize = 256 * 1024;
/// Probes start after this many bytes. A probe would delay a smaller backlog by more than pacing can gain.
const PROBED_BACKLOG_BYTES: usize = 4 * 1024 * 1024;
/// A read of this size may have left more bytes in the socket.
const LARGE_READ_BYTES: usize = 32 * 1024;
const MAX_BURST_BYTES: usize = 1024 * 1024;

/// Returns `None` if the link is too long for a narrow window, or if its length is not known.
pub fn narrow_window_bytes(link: Statistics) -> Option<libc::c_int> {
    if link.round_trip.is_zero() || link.round_trip > MAX_ROUND_TRIP {
        return None;
    }
    let bytes_under_way = (NARROW_BYTES_PER_SECOND * link.round_trip.as_secs_f64()) as u32;
    // TCP stalls on a window of only a packet or two. That matters on loopback, where packets are huge.
    let several_packets = link.max_packet_bytes.saturating_mul(4);
    bytes_under_way.max(several_packets).max(MIN_WINDOW_BYTES).try_into().ok()
}

#[derive(Debug, Default)]
pub struct Schedule {
    is_window_narrow: bool,
    /// The bytes of the bursts that have ended since the reader last caught up.
    backlog_bytes: usize,
    burst: Burst,
    /// The length of the last pause that was no probe.
    pause: Duration,
    /// The statistics from which the size of the newest packets is worked out.
    earlier: Option<Statistics>,
    probe: Option<Probe>,
}

#[derive(Debug, Default)]
struct Burst {
    bytes: usize,
    last_read_bytes: usize,
    first_read_at: Option<Instant>,
    /// The number and the total length of the notable waits after the first read.
    waits: u32,
    waited: Duration,
}

#[derive(Debug)]
struct Probe {
    at: Instant,
    /// The size of the burst that followed. `None` until that burst has ended.
    bytes: Option<usize>,
}

impl Schedule {
    pub fn new(is_window_narrow: bool) -> Schedule {
        Schedule { is_window_narrow, ..Schedule::default() }
    }

    pub fn is_window_narrow(&self) -> bool {
        self.is_window_narrow
    }

    /// Records a read whose bytes had arrived at `now`, after a wait of `waited`.
    pub fn record_read(&mut self, now: Instant, bytes: usize, waited: Duration) {
        let burst = &mut self.burst;
        burst.bytes = burst.bytes.saturating_add(bytes);
        burst.last_read_bytes = bytes;
        let length = now - *burst.first_read_at.get_or_insert(now);
        if waited >= NOTABLE_WAIT && !length.is_zero() {
            burst.waits = burst.waits.saturating_add(1);
            burst.waited += waited;
        }
        if burst.bytes >= BACKLOG_BYTES && burst.waits > MAX_WAITS && burst.waited > length / 2 {
            self.is_window_narrow = false;
        }
    }

    /// Returns how long to pause before the next read, or `None` to read at once.
    pub fn next_pause(
        &mut self,
        now: Instant,
        is_behind: bool,
        statistics: impl FnOnce() -> Statistics,
    ) -> Option<Duration> {
        if !is_behind {
            *self = Schedule::new(self.is_window_narrow);
            return None;
        }
        let is_backlog = self.backlog_bytes.saturating_add(self.burst.bytes) >= BACKLOG_BYTES;
        if !is_backlog || self.burst.last_read_bytes >= LARGE_READ_BYTES {
            return None;
        }
        let statistics = statistics();
        let earlier = self.earlier.replace(statistics)?;
        has_small_packets(earlier, statistics).then(|| self.choose_pause(now))
    }

    /// Begins the next burst. The packets that arrived during the pause say nothing about the sender's buffer.
    pub fn end_pause(&mut self, statistics: Statistics) {
        self.earlier = Some(statistics);
        self.backlog_bytes = self.backlog_bytes.saturating_add(self.burst.bytes);
        self.burst = Burst::default();
    }

    fn choose_pause(&mut self, now: Instant) -> Duration {
        self.pause = self.pause.max(SHORTEST_PAUSE);
        if !self.is_window_narrow || self.backlog_bytes < PROBED_BACKLOG_BYTES {
            return SHORTEST_PAUSE;
        }
        let Some(probe) = self.probe.as_mut().filter(|probe| now - probe.at < PROBE_INTERVAL) else {
            self.probe = Some(Probe { at: now, bytes: None });
            return PROBE_PAUSE;
        };
        let Some(probe_bytes) = probe.bytes else {
            probe.bytes = Some(self.burst.bytes);
            return self.pause;
        };
        let wanted_bytes = (probe_bytes / 2).min(MAX_BURST_BYTES);
        let factor = wanted_bytes as f64 / self.burst.bytes.max(1) as f64;
        self.pause = self.pause.mul_f64(factor.clamp(0.75, 1.5)).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.pause
    }
}

/// Whether packets have arrived between the two statistics, and were on average less than three quarters full.
fn has_small_packets(earlier: Statistics, later: Statistics) -> bool {
    let room = u64::from(later.packets.wrapping_sub(earlier.packets)) * u64::from(later.max_packet_bytes);
    later.bytes.saturating_sub(earlier.bytes) < room / 4 * 3
}

#[cfg(test)]
mod tests;
