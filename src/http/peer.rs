//! Finds the local user at the other end of a loopback connection.
//!
//! TCP carries no credentials. But both ends of a loopback connection are sockets on this machine, and Linux
//! reports the owner of a socket through `sock_diag(7)`. That interface looks up one socket by its addresses,
//! whereas reading `/proc/net/tcp` would list every socket on the machine for each request.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use bytes::{Buf, BufMut};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::TcpStream;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;
const LOOPBACK_INTERFACE: u32 = 1;
/// The size of `struct nlmsghdr`.
const HEADER_BYTES: usize = 16;
/// The size of `struct inet_diag_req_v2`.
const REQUEST_BYTES: usize = 56;
/// The size of `struct inet_diag_msg`.
const REPLY_BYTES: usize = 72;
// The offsets of `idiag_state`, `idiag_uid` and `idiag_inode` in `struct inet_diag_msg`.
const STATE_OFFSET: usize = 1;
const UID_OFFSET: usize = 64;
const INODE_OFFSET: usize = 68;
/// Inside a user namespace, every user that the namespace does not map appears to have this uid.
const OVERFLOW_UID: u32 = 65534;

/// The effective uid of this process. Returns `None` if other users appear under the same uid, since a client
/// with that uid could then be anyone.
pub fn own_uid() -> Option<u32> {
    let uid = rustix::process::geteuid().as_raw();
    if uid == OVERFLOW_UID && !namespace_maps_every_user() { None } else { Some(uid) }
}

fn namespace_maps_every_user() -> bool {
    std::fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// The uid of the user who opened the client's end of an accepted connection. This does not block.
pub fn client_uid(accepted: &TcpStream) -> io::Result<u32> {
    let request = encode_request(accepted.peer_addr()?, accepted.local_addr()?);
    let netlink = Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::DGRAM.nonblocking(),
        Some(Protocol::from(libc::NETLINK_SOCK_DIAG)),
    )?;
    // The kernel queues its reply before `send` returns.
    netlink.send(&request)?;
    let mut reply = [0; HEADER_BYTES + REPLY_BYTES];
    let length = (&netlink).read(&mut reply)?;
    let uid = decode_owner(&reply[..length])?;
    // If the connection was reset, another user's connection may have taken the same addresses, and the uid
    // would be that user's. This call fails after a reset.
    accepted.peer_addr()?;
    Ok(uid)
}

/// Builds the netlink request for the client's socket. An IPv4-mapped IPv6 address is sent as IPv4, because the
/// kernel indexes such a socket under its IPv4 address.
fn encode_request(client: SocketAddr, server: SocketAddr) -> Vec<u8> {
    let family = if client.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = Vec::with_capacity(HEADER_BYTES + REQUEST_BYTES);
    request.put_u32_ne((HEADER_BYTES + REQUEST_BYTES) as u32);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    request.put_bytes(0, 8); // sequence number and sender
    request.put_u8(family as u8);
    request.put_u8(libc::IPPROTO_TCP as u8);
    request.put_bytes(0, 2); // no extensions, and padding
    request.put_u32_ne(u32::MAX); // any state
    request.put_u16(client.port());
    request.put_u16(server.port());
    for address in [client, server] {
        match address.ip().to_canonical() {
            IpAddr::V4(ip) => request.extend(ip.octets().into_iter().chain([0; 12])),
            IpAddr::V6(ip) => request.extend(ip.octets()),
        }
    }
    request.put_u32_ne(LOOPBACK_INTERFACE);
    request.put_u64_ne(u64::MAX); // no cookie
    request
}

/// Reads the owner's uid from the kernel's reply, and fails unless the socket is still open and established.
fn decode_owner(reply: &[u8]) -> io::Result<u32> {
    let malformed = || io::Error::other("the kernel's reply is malformed");
    let (header, mut body) = reply.split_at_checked(HEADER_BYTES).ok_or_else(malformed)?;
    let kind = (&header[4..]).get_u16_ne();
    if i32::from(kind) == libc::NLMSG_ERROR {
        let errno = body.try_get_i32_ne()?.saturating_neg();
        return Err(match errno {
            libc::ENOENT => io::Error::other("the kernel does not find the client's socket"),
            _ => io::Error::from_raw_os_error(errno),
        });
    }
    if kind != SOCK_DIAG_BY_FAMILY || body.len() < REPLY_BYTES {
        return Err(malformed());
    }
    let state = body[STATE_OFFSET];
    let uid = (&body[UID_OFFSET..]).get_u32_ne();
    let inode = (&body[INODE_OFFSET..]).get_u32_ne();
    // A socket that the client has closed has no inode. The kernel reports its owner as root, whoever opened it.
    if state != TCP_ESTABLISHED || inode == 0 {
        return Err(io::Error::other("the client has closed its end of the connection"));
    }
    Ok(uid)
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::time::Duration;

    use tokio::net::TcpListener;

    use super::*;

    /// Returns the client's end and the accepted end of a new connection.
    async fn connect(listen: &str, target: &str) -> (std::net::TcpStream, TcpStream) {
        let listener = TcpListener::bind((listen, 0)).await.unwrap();
        let client = std::net::TcpStream::connect((target, listener.local_addr().unwrap().port())).unwrap();
        (client, listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn only_an_open_socket_has_an_owner_in_each_address_family() {
        const MAPPED: &str = "::ffff:127.0.0.1";
        for (listen, target) in [
            ("127.0.0.1", "127.0.0.1"),
            ("127.0.0.2", "127.0.0.2"),
            ("::1", "::1"),
            ("127.0.0.1", MAPPED),
            (MAPPED, "127.0.0.1"),
            (MAPPED, MAPPED),
        ] {
            let case = format!("{target} to {listen}");
            let (client, accepted) = connect(listen, target).await;
            assert_eq!(Some(client_uid(&accepted).expect(&case)), own_uid(), "{case}");
            client.shutdown(Shutdown::Write).unwrap();
            assert!(client_uid(&accepted).is_err(), "half closed, {case}");
            drop(client);
            assert!(client_uid(&accepted).is_err(), "closed, {case}");

            let (client, accepted) = connect(listen, target).await;
            socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
            drop(client);
            assert!(client_uid(&accepted).is_err(), "reset, {case}");
        }
    }

    #[test]
    fn an_owner_is_read_only_from_a_complete_reply_about_an_established_socket() {
        const FIN_WAIT2: u8 = 5;
        const LISTEN: u8 = 10;
        let reply = |kind: u16, state: u8, uid: u32, inode: u32| {
            [
                &[0; 4][..],
                &kind.to_ne_bytes(),
                &[0; 11],
                &[state],
                &[0; 62],
                &uid.to_ne_bytes(),
                &inode.to_ne_bytes(),
            ]
            .concat()
        };
        let whole = reply(SOCK_DIAG_BY_FAMILY, TCP_ESTABLISHED, 1000, 77);
        assert_eq!(decode_owner(&whole).unwrap(), 1000);
        assert!((0..whole.len()).all(|length| decode_owner(&whole[..length]).is_err()));
        for refused in [
            reply(SOCK_DIAG_BY_FAMILY, TCP_ESTABLISHED, 0, 0),
            reply(SOCK_DIAG_BY_FAMILY, FIN_WAIT2, 0, 0),
            reply(SOCK_DIAG_BY_FAMILY, LISTEN, 0, 77),
            reply(libc::NLMSG_ERROR as u16, TCP_ESTABLISHED, 0, 77),
            reply(libc::NLMSG_DONE as u16, TCP_ESTABLISHED, 0, 77),
        ] {
            assert!(decode_owner(&refused).is_err(), "{refused:?}");
        }
    }
}
