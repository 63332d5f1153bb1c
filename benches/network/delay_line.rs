//! A network link that delays every packet by a fixed time, and loses none.
//!
//! The link is two TUN devices, and threads that copy packets between them. So it also works on a kernel without
//! netem. Like a network card, the devices take up to 64 KiB of TCP data as one packet. Without that, the copying would
//! use more CPU than the programs that are measured.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// The largest IP packet, and room for the header that describes its segments.
const MAX_PACKET_BYTES: usize = 65_536 + 64;
/// While this many packets are under way, further ones wait in the device's queue.
const MAX_PACKETS: usize = 100_000;

/// Creates two devices with these names, and joins them. They last until this process ends.
pub fn connect(first_name: &str, second_name: &str, one_way_delay: Duration) {
    let first = create_device(first_name);
    let second = create_device(second_name);
    forward(first.try_clone().unwrap(), second.try_clone().unwrap(), one_way_delay);
    forward(second, first, one_way_delay);
}

fn create_device(name: &str) -> File {
    let device = File::options().read(true).write(true).open("/dev/net/tun").expect("/dev/net/tun");
    // SAFETY: an `ifreq` of zeros is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    // SAFETY: the descriptor is open. The first call gets a live `ifreq`, and the second takes a plain number.
    let is_created = unsafe {
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) == 0
            && libc::ioctl(device.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) == 0
    };
    assert!(is_created, "could not create the device {name}: {}", std::io::Error::last_os_error());
    device
}

fn forward(mut from: File, mut to: File, delay: Duration) {
    let (sender, under_way) = mpsc::sync_channel(MAX_PACKETS);
    std::thread::spawn(move || {
        let mut buffer = vec![0; MAX_PACKET_BYTES];
        while let Ok(length) = from.read(&mut buffer) {
            sender.send((Instant::now() + delay, buffer[..length].to_vec())).unwrap();
        }
    });
    std::thread::spawn(move || {
        for (due, packet) in under_way {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            // A write fails only while the device is not yet up.
            let _ = to.write(&packet);
        }
    });
}
