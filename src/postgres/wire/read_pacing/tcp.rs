//! The statistics and options of a TCP connection for which std, socket2 and rustix have no functions.

#![expect(unsafe_code, reason = "these socket options need libc")]

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use libc::c_int;

/// The window from which the kernel's own sizing continues.
const OPEN_WINDOW_BYTES: c_int = 2 * 1024 * 1024;

/// A second handle on a connection's socket.
pub struct Tcp(OwnedFd);

/// What the kernel knows about a connection. If it does not answer, everything is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    /// The shortest round trip of the last few minutes.
    pub round_trip: Duration,
    /// The most data that one packet can carry, as far as this host knows. The kernel's estimate of the peer's limit is
    /// no better, because it falls to the size of a row whenever two equal rows arrive.
    pub max_packet_bytes: u32,
    /// The number of packets with data that have arrived. It wraps around.
    pub packets: u32,
    pub bytes: u64,
}

impl Tcp {
    pub fn new(socket: BorrowedFd<'_>) -> Option<Tcp> {
        socket.try_clone_to_owned().ok().map(Tcp)
    }

    pub fn statistics(&self) -> Statistics {
        // SAFETY: `tcp_info` consists of integers, so zeros are valid.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut size = size_of_val(&info) as libc::socklen_t;
        let value = (&raw mut info).cast();
        // SAFETY: the descriptor is open, and the kernel writes at most `size` bytes to `info`.
        unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut size)
        };
        Statistics {
            round_trip: Duration::from_micros(info.tcpi_min_rtt.into()),
            max_packet_bytes: info.tcpi_snd_mss,
            packets: info.tcpi_data_segs_in,
            bytes: info.tcpi_bytes_received,
        }
    }

    /// Tells the kernel not to report the socket as readable until it holds this many bytes.
    pub fn set_low_water_mark(&self, bytes: c_int) {
        self.set_option(libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes);
    }

    /// Fixes the size of the receive buffer, and so of the window. Returns `false`, and changes nothing, if the kernel
    /// could not undo that. Linux can since version 5.14.
    pub fn narrow_window(&self, bytes: c_int) -> bool {
        if !self.unlock_buffer_sizes() {
            return false;
        }
        // Most kernels would keep the window's first limit of 64 KiB, even with a larger buffer.
        self.set_option(libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, bytes.saturating_mul(2));
        self.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, bytes)
    }

    /// Lets the kernel size the receive buffer again.
    pub fn open_window(&self) {
        self.unlock_buffer_sizes();
        // The kernel grows the buffer at once to hold the low-water mark. `SO_RCVBUF` could not do that, because
        // `net.core.rmem_max` usually limits it to 208 KiB.
        self.set_low_water_mark(OPEN_WINDOW_BYTES);
        self.set_low_water_mark(1);
    }

    fn unlock_buffer_sizes(&self) -> bool {
        self.set_option(libc::SOL_SOCKET, libc::SO_BUF_LOCK, 0)
    }

    /// Returns whether the kernel has accepted the option. A refusal costs only speed.
    fn set_option(&self, level: c_int, name: c_int, value: c_int) -> bool {
        let size = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the descriptor is open, and `value` is a live int of `size` bytes.
        unsafe { libc::setsockopt(self.0.as_raw_fd(), level, name, (&raw const value).cast(), size) == 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use socket2::SockRef;

    use super::*;

    #[test]
    fn the_kernel_reports_what_has_arrived_and_a_narrow_window_opens_again() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.write_all(&[0; 100]).unwrap();
        client.read_exact(&mut [0; 100]).unwrap();
        let tcp = Tcp::new(client.as_fd()).unwrap();
        let statistics = tcp.statistics();
        assert_eq!((statistics.packets, statistics.bytes), (1, 100));
        assert!(statistics.max_packet_bytes > 1000 && !statistics.round_trip.is_zero(), "{statistics:?}");

        let buffer_bytes = || SockRef::from(&client).recv_buffer_size().unwrap();
        assert!(tcp.narrow_window(50_000));
        tcp.set_low_water_mark(1_000_000);
        // The kernel doubles the size, to have room for its own records.
        assert_eq!(buffer_bytes(), 100_000);
        tcp.open_window();
        assert!(buffer_bytes() >= OPEN_WINDOW_BYTES as usize, "{}", buffer_bytes());
    }
}
