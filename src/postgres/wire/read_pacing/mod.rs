//! Reads a backlog in large bursts, which lets Postgres send it faster. Pacing changes only when bytes are read.
//!
//! Postgres sends each row as a packet of its own. A reader that keeps up is woken for each packet, and the
//! walsender spends half of its time on sending. So during a backlog the reader pauses between bursts, and tells
//! the kernel not to wake it during a pause.
//!
//! On a short link, the reader also keeps a narrow TCP receive window. The window is then full for most of a pause,
//! and rows merge into large packets in the sender's buffer.
//!
//! - `schedule` decides when to pause and whether the window is narrow, from what it measures.
//! - `tcp` reads the connection's statistics and sets its options. It works below TLS.

mod schedule;
mod tcp;

use std::time::Instant;

use super::socket::Socket;
use schedule::Schedule;
use tcp::Tcp;

/// During a pause, the kernel wakes the reader only for this many bytes.
const PAUSED_LOW_WATER_BYTES: libc::c_int = 1024 * 1024;

pub struct ReadPacer {
    /// `None` for a Unix socket, which is not paced.
    tcp: Option<Tcp>,
    schedule: Schedule,
}

impl ReadPacer {
    /// Call this before the stream starts. A buffer that shrinks while data is under way can drop packets.
    pub fn new(socket: &Socket) -> ReadPacer {
        // The benchmarks compare a build for tests with and without pacing.
        let is_off = cfg!(feature = "crash-points") && std::env::var_os("OUTFALL_NO_PACING").is_some();
        let tcp = socket.tcp().filter(|_| !is_off).and_then(Tcp::new);
        let is_window_narrow = tcp.as_ref().is_some_and(|tcp| {
            schedule::narrow_window_bytes(tcp.statistics()).is_some_and(|bytes| tcp.narrow_window(bytes))
        });
        ReadPacer { tcp, schedule: Schedule::new(is_window_narrow) }
    }

    /// Runs `read`, which returns a number of bytes, and records how long it had to wait for them.
    pub async fn watch<E>(&mut self, read: impl Future<Output = Result<usize, E>>) -> Result<usize, E> {
        let mut read = std::pin::pin!(read);
        let began = Instant::now();
        // The last poll copies and decrypts the bytes, which is work and not waiting.
        let mut last_poll = began;
        let bytes = std::future::poll_fn(|context| {
            last_poll = Instant::now();
            read.as_mut().poll(context)
        })
        .await?;

        let was_window_narrow = self.schedule.is_window_narrow();
        self.schedule.record_read(last_poll, bytes, last_poll - began);
        if let Some(tcp) =
            self.tcp.as_ref().filter(|_| was_window_narrow && !self.schedule.is_window_narrow())
        {
            tracing::debug!(
                "the reader mostly waits for Postgres, so its TCP window is no longer kept narrow"
            );
            tcp.open_window();
        }
        Ok(bytes)
    }

    /// Pauses if a pause is due. Call this before each read.
    ///
    /// This is not cancel-safe: if the future is dropped during a pause, small reads no longer wake the reader.
    /// So drop it only to end the stream.
    pub async fn wait(&mut self, is_behind: bool) {
        let Some(tcp) = &self.tcp else { return };
        let Some(pause) = self.schedule.next_pause(Instant::now(), is_behind, || tcp.statistics()) else {
            return;
        };
        tcp.set_low_water_mark(PAUSED_LOW_WATER_BYTES);
        tokio::time::sleep(pause).await;
        tcp.set_low_water_mark(1);
        self.schedule.end_pause(tcp.statistics());
    }
}
