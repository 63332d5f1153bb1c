//! Reads a backlog in large bursts, which lets Postgres send it faster. Pacing changes only when bytes are read.
//!
//! Postgres sends each row as a packet of its own. A reader that keeps up is woken for each packet, and the
//! walsender spends half of its time on sending. So during a backlog the reader pauses between bursts, and tells
//! the kernel not to wake it during a pause.
//!
//! On loopback, the reader also keeps its TCP receive window small. The window is then full for most of a pause,
//! and rows merge into large packets in the sender's buffer. Across a network, the window is left alone and the
//! pauses stay short: a small window would limit the rate, and the sender's buffer may be too small for a long pause.

use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::SockRef;

use super::socket::Socket;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_LOOPBACK_PAUSE: Duration = Duration::from_millis(16);
const LOOPBACK_WINDOW_BYTES: usize = 128 * 1024;
/// Pauses start after this many bytes without catching up. Less is an ordinary transaction, which must not wait.
const BACKLOG_BYTES: usize = 256 * 1024;
/// A read that returns less than this has emptied the sender's buffer, and ends a burst.
const SHORT_READ_BYTES: usize = 32 * 1024;
/// How much should accumulate during one pause. This is well within a sender's buffer.
const BURST_BYTES: usize = 1024 * 1024;

pub struct ReadPacer {
    /// A second handle on the stream's socket, for setting options. `None` for a Unix socket.
    tcp: Option<socket2::Socket>,
    schedule: PauseSchedule,
}

impl ReadPacer {
    pub fn new(socket: &Socket) -> ReadPacer {
        let tcp = socket.tcp().and_then(|socket| SockRef::from(&socket).try_clone().ok());
        let mut longest_pause = SHORTEST_PAUSE;
        if let Some(tcp) = &tcp
            && is_loopback(tcp)
            && tcp.set_recv_buffer_size(LOOPBACK_WINDOW_BYTES).is_ok()
        {
            longest_pause = LONGEST_LOOPBACK_PAUSE;
        }
        ReadPacer { tcp, schedule: PauseSchedule::new(longest_pause) }
    }

    pub fn record_read(&mut self, bytes: usize) {
        self.schedule.record_read(bytes);
    }

    /// Pauses if a pause is due. Call this before each read.
    ///
    /// This is not cancel-safe: if the future is dropped during a pause, small reads no longer wake the reader.
    /// So drop it only to end the stream.
    pub async fn wait(&mut self, is_behind: bool) {
        if let Some(pause) = self.schedule.next_pause(is_behind) {
            self.set_low_water_mark(BURST_BYTES as libc::c_int);
            tokio::time::sleep(pause).await;
            self.set_low_water_mark(1);
        }
    }

    /// Tells the kernel not to report the socket as readable until it holds this many bytes.
    #[expect(unsafe_code, reason = "std, socket2 and rustix have no setter for SO_RCVLOWAT")]
    fn set_low_water_mark(&self, bytes: libc::c_int) {
        let Some(tcp) = &self.tcp else { return };
        let value = std::ptr::from_ref(&bytes).cast();
        let size = size_of_val(&bytes) as libc::socklen_t;
        // SAFETY: `tcp` keeps the descriptor open, and `value` points to a live int of `size` bytes.
        unsafe { libc::setsockopt(tcp.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) };
    }
}

fn is_loopback(tcp: &socket2::Socket) -> bool {
    let peer = tcp.peer_addr().ok().and_then(|address| address.as_socket());
    peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
}

/// Decides when to pause and for how long, so that a burst has about [`BURST_BYTES`]. It does no I/O.
#[derive(Debug)]
struct PauseSchedule {
    longest_pause: Duration,
    /// The length of the last pause. Zero while there is no backlog.
    pause: Duration,
    last_read_bytes: usize,
    /// The bytes read since the last pause, or since the reader last caught up.
    burst_bytes: usize,
}

impl PauseSchedule {
    fn new(longest_pause: Duration) -> PauseSchedule {
        PauseSchedule { longest_pause, pause: Duration::ZERO, last_read_bytes: 0, burst_bytes: 0 }
    }

    fn record_read(&mut self, bytes: usize) {
        self.last_read_bytes = bytes;
        self.burst_bytes = self.burst_bytes.saturating_add(bytes);
    }

    /// Returns how long to pause before the next read, or `None` to read at once.
    fn next_pause(&mut self, is_behind: bool) -> Option<Duration> {
        if !is_behind {
            *self = PauseSchedule::new(self.longest_pause);
            return None;
        }
        let is_mid_burst = self.last_read_bytes >= SHORT_READ_BYTES;
        let is_backlog = !self.pause.is_zero() || self.burst_bytes >= BACKLOG_BYTES;
        if is_mid_burst || !is_backlog {
            return None;
        }
        let pause = match std::mem::take(&mut self.burst_bytes) / BURST_BYTES {
            0 => self.pause * 2,
            1 => self.pause,
            _ => self.pause / 2,
        };
        self.pause = pause.clamp(SHORTEST_PAUSE, self.longest_pause);
        Some(self.pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the pause after each read, in milliseconds. A read is given as its size in KiB, which is negative
    /// if the reader has caught up after it.
    fn pauses(reads: &[i32]) -> Vec<u128> {
        let mut schedule = PauseSchedule::new(Duration::from_millis(4));
        let pause_after = |kib: &i32| {
            schedule.record_read(kib.unsigned_abs() as usize * 1024);
            schedule.next_pause(*kib > 0).map_or(0, |pause| pause.as_millis())
        };
        reads.iter().map(pause_after).collect()
    }

    #[test]
    fn ordinary_transactions_never_wait() {
        assert_eq!(pauses(&[1, 1, -1, 200, 20, -30, 200, 1, -1]), [0; 9]);
    }

    #[test]
    fn a_backlog_is_read_in_bursts_of_about_a_megabyte_until_it_ends() {
        assert_eq!(pauses(&[300, 1, 1, 1, 1, 1500, 1, 3000, 1, -1, 1]), [0, 1, 2, 4, 4, 0, 4, 0, 2, 0, 0]);
    }
}
