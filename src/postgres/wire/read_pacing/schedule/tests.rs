//! Runs the schedule against a model of a walsender and its link.

use super::*;

const ROW_BYTES: usize = 400;
const PACKET_BYTES: usize = 1448;
const WINDOW_BYTES: usize = 48 * 1024;
const BYTES_PER_SECOND: f64 = 80e6;

struct Model {
    schedule: Schedule,
    now: Instant,
    statistics: Statistics,
    paused: Duration,
}

impl Model {
    fn new(is_window_narrow: bool) -> Model {
        Model {
            schedule: Schedule::new(is_window_narrow),
            now: Instant::now(),
            statistics: Statistics { max_packet_bytes: PACKET_BYTES as u32, ..Statistics::default() },
            paused: Duration::ZERO,
        }
    }

    /// Reads `bytes` that arrive after `wait`, in packets of `packet_bytes`. Returns the pause that follows.
    fn read(&mut self, wait: Duration, bytes: usize, packet_bytes: usize) -> Option<Duration> {
        self.now += wait;
        self.statistics.bytes += bytes as u64;
        self.statistics.packets += bytes.div_ceil(packet_bytes) as u32;
        self.schedule.record_read(self.now, bytes, wait);
        let pause = self.schedule.next_pause(self.now, true, || self.statistics)?;
        self.now += pause;
        self.paused += pause;
        self.schedule.end_pause(self.statistics);
        Some(pause)
    }

    /// Reads single rows as the walsender produces them, until the reader pauses.
    fn read_until_pause(&mut self) -> Duration {
        let wait = Duration::from_secs_f64(ROW_BYTES as f64 / BYTES_PER_SECOND);
        (0..10_000).find_map(|_| self.read(wait, ROW_BYTES, ROW_BYTES)).expect("a pause")
    }

    /// Drains a backlog from a sender whose buffer holds `capacity` bytes. Returns the share of the time in which
    /// the sender could work, and the average size of a burst.
    fn drain(&mut self, capacity: usize) -> (f64, usize) {
        const BURSTS: usize = 5000;
        let began = self.now;
        for _ in 0..BURSTS {
            let mut queued =
                ((self.read_until_pause().as_secs_f64() * BYTES_PER_SECOND) as usize).min(capacity);
            // Over a real network, a burst can arrive in small reads.
            while queued >= 10 * PACKET_BYTES {
                assert_eq!(self.read(Duration::ZERO, 10 * PACKET_BYTES, PACKET_BYTES), None);
                queued -= 10 * PACKET_BYTES;
            }
        }
        let bytes = self.statistics.bytes;
        (bytes as f64 / BYTES_PER_SECOND / (self.now - began).as_secs_f64(), bytes as usize / BURSTS)
    }
}

#[test]
fn the_window_is_narrow_only_on_a_short_link_and_grows_with_its_length() {
    for (round_trip_us, max_packet_bytes, expected) in [
        (0, 1448, None),
        (20, 1448, Some(48 * 1024)),
        (20, 32_768, Some(128 * 1024)),
        (250, 8949, Some(100_000)),
        (500, 1448, Some(200_000)),
        (501, 1448, None),
        (20_000, 32_768, None),
    ] {
        let round_trip = Duration::from_micros(round_trip_us);
        let link = Statistics { round_trip, max_packet_bytes, ..Statistics::default() };
        assert_eq!(narrow_window_bytes(link), expected, "{link:?}");
    }
}

#[test]
fn ordinary_transactions_never_wait() {
    let mut model = Model::new(true);
    for _ in 0..100 {
        for _ in 0..600 {
            model.read(Duration::from_micros(5), ROW_BYTES, ROW_BYTES);
        }
        assert_eq!(model.schedule.next_pause(model.now, false, Statistics::default), None);
    }
    assert_eq!(model.paused, Duration::ZERO);
}

#[test]
fn a_backlog_comes_in_large_bursts_that_do_not_fill_the_senders_buffer() {
    for capacity in [250_000, 600_000, 4_000_000] {
        let mut model = Model::new(true);
        let (working_share, burst_bytes) = model.drain(capacity);
        assert!(working_share > 0.88, "{capacity}: {working_share}");
        assert!(burst_bytes > (capacity / 3).min(800_000), "{capacity}: {burst_bytes}");
        assert!(model.schedule.is_window_narrow());
    }
}

#[test]
fn with_an_open_window_every_pause_is_short() {
    let mut model = Model::new(false);
    model.drain(4_000_000);
    assert_eq!(model.paused, 5000 * SHORTEST_PAUSE);
}

#[test]
fn a_link_that_becomes_long_opens_the_window_and_a_silent_postgres_does_not() {
    for (round_trip_ms, silences, is_narrow) in [(1, 0, false), (100, 0, false), (0, 10, true)] {
        let mut model = Model::new(true);
        for number in 0..200 {
            let wait_ms = if number < silences { 10_000 } else { round_trip_ms };
            assert_eq!(model.read(Duration::from_millis(wait_ms), WINDOW_BYTES, PACKET_BYTES), None);
        }
        assert_eq!(model.schedule.is_window_narrow(), is_narrow, "{round_trip_ms} ms");
    }
}
