//! Resolves a host to its addresses, and opens a TCP or Unix socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};

use super::conninfo::Host;

const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);

/// A byte stream to the server: TCP, a Unix socket, or TLS on top of TCP.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {
    /// The underlying TCP socket, if there is one.
    fn tcp(&self) -> Option<BorrowedFd<'_>>;
}

impl Transport for TcpStream {
    fn tcp(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }
}

impl Transport for UnixStream {
    fn tcp(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Transport for tokio_openssl::SslStream<Socket> {
    fn tcp(&self) -> Option<BorrowedFd<'_>> {
        self.get_ref().tcp()
    }
}

pub type Socket = Box<dyn Transport>;

#[derive(Clone, Debug)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// Looks the host up without caching, so that a failover that changes a DNS record is followed.
    pub async fn resolve(host: &Host) -> io::Result<Vec<Address>> {
        let location = host.address.as_ref().unwrap_or(&host.name);
        if location.starts_with('/') {
            return Ok(vec![Address::Unix(format!("{location}/.s.PGSQL.{}", host.port).into())]);
        }
        Ok(lookup_host((location.as_str(), host.port)).await?.map(Address::Tcp).collect())
    }

    pub async fn open(&self) -> io::Result<Socket> {
        match self {
            Address::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Address::Tcp(address) => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_IDLE))?;
                Ok(Box::new(socket))
            }
        }
    }
}
