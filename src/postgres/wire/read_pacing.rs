//! Reads a backlog in gulps. It changes when bytes are read, and never which.
//!
//! Postgres sends each row as a packet of its own. A reader that keeps up is woken for each, and half
//! of the walsender's time goes into sending. So the reader pauses, and has the kernel not wake it
//! meanwhile. On loopback it also keeps its window small: the window is then full for most of a pause,
//! and rows merge into large packets in the sender's buffer. Across a network a small window would
//! limit the rate, and the sender's buffer may be too small for a long pause.

use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::SockRef;

use super::socket::Socket;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_LOOPBACK_PAUSE: Duration = Duration::from_millis(16);
const LOOPBACK_WINDOW_BYTES: usize = 128 * 1024;
/// Less is an ordinary transaction, which must not wait.
const BACKLOG_BYTES: usize = 256 * 1024;
/// A read that gives less has emptied the sender's buffer.
const SHORT_READ_BYTES: usize = 32 * 1024;
/// What a pause should pile up: well within a sender's buffer.
const GULP_BYTES: usize = 1024 * 1024;

pub struct Pace {
    /// A second handle on the stream's socket, if that is TCP.
    tcp: Option<socket2::Socket>,
    rhythm: Rhythm,
}

#[derive(Debug)]
struct Rhythm {
    longest_pause: Duration,
    /// Zero: there is no backlog.
    pause: Duration,
    last_read_bytes: usize,
    /// Since the last pause, or since the stream last ran dry.
    gulp_bytes: usize,
}

impl Pace {
    pub fn new(socket: &Socket) -> Pace {
        let tcp = socket.tcp().and_then(|socket| SockRef::from(&socket).try_clone().ok());
        let peer = tcp.as_ref().and_then(|tcp| tcp.peer_addr().ok()?.as_socket());
        let is_narrowed = peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback())
            && tcp.as_ref().is_some_and(|tcp| tcp.set_recv_buffer_size(LOOPBACK_WINDOW_BYTES).is_ok());
        Pace { tcp, rhythm: Rhythm::new(if is_narrowed { LONGEST_LOOPBACK_PAUSE } else { SHORTEST_PAUSE }) }
    }

    pub fn count(&mut self, read_bytes: usize) {
        self.rhythm.count(read_bytes);
    }

    /// To be called before each read. It must not be cancelled, except to end the stream.
    pub async fn wait(&mut self, is_behind: bool) {
        if let Some(pause) = self.rhythm.next_pause(is_behind) {
            self.wake_at(GULP_BYTES as libc::c_int);
            tokio::time::sleep(pause).await;
            self.wake_at(1);
        }
    }

    /// The kernel wakes nobody for the socket until it holds so many bytes.
    fn wake_at(&self, bytes: libc::c_int) {
        let (value, size) = (std::ptr::from_ref(&bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
        if let Some(tcp) = &self.tcp {
            // SAFETY: the socket is open, and the value is an int that comes with its size.
            unsafe { libc::setsockopt(tcp.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) };
        }
    }
}

impl Rhythm {
    fn new(longest_pause: Duration) -> Rhythm {
        Rhythm { longest_pause, pause: Duration::ZERO, last_read_bytes: 0, gulp_bytes: 0 }
    }

    fn count(&mut self, read_bytes: usize) {
        (self.last_read_bytes, self.gulp_bytes) = (read_bytes, self.gulp_bytes.saturating_add(read_bytes));
    }

    fn next_pause(&mut self, is_behind: bool) -> Option<Duration> {
        if !is_behind {
            *self = Rhythm::new(self.longest_pause);
            return None;
        } else if self.last_read_bytes >= SHORT_READ_BYTES
            || (self.pause.is_zero() && self.gulp_bytes < BACKLOG_BYTES)
        {
            return None;
        }
        let pause = match std::mem::take(&mut self.gulp_bytes) / GULP_BYTES {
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

    /// Each read is its KiB, and negative if the stream is dry after it.
    fn pauses(reads: &[i32]) -> Vec<u128> {
        let mut rhythm = Rhythm::new(Duration::from_millis(4));
        let pause = |kib: &i32| {
            rhythm.count(kib.unsigned_abs() as usize * 1024);
            rhythm.next_pause(*kib > 0).map_or(0, |pause| pause.as_millis())
        };
        reads.iter().map(pause).collect()
    }

    #[test]
    fn ordinary_transactions_never_wait() {
        assert_eq!(pauses(&[1, 1, -1, 200, 20, -30, 200, 1, -1]), [0; 9]);
    }

    #[test]
    fn a_backlog_is_read_in_gulps_of_about_a_megabyte_until_it_ends() {
        assert_eq!(pauses(&[300, 1, 1, 1, 1, 1500, 1, 3000, 1, -1, 1]), [0, 1, 2, 4, 4, 0, 4, 0, 2, 0, 0]);
    }
}
