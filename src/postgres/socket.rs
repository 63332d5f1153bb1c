//! Finding and opening the socket, the same way for SQL and for replication.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};

use super::conninfo::Host;

const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Socket = Box<dyn Duplex>;

/// One server. All connections of a run go to the same one, whatever DNS says meanwhile.
#[derive(Clone, Debug)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// Asks DNS every time, so that a failover by name is followed.
    pub async fn resolve(host: &Host) -> io::Result<Vec<Address>> {
        if host.name.starts_with('/') {
            return Ok(vec![Address::Unix(format!("{}/.s.PGSQL.{}", host.name, host.port).into())]);
        }
        Ok(lookup_host((&*host.name, host.port)).await?.map(Address::Tcp).collect())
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

    /// Sends one packet on a connection of its own. It blocks, so that a destructor can call it.
    pub fn send_once(&self, packet: &[u8]) -> io::Result<()> {
        match self {
            Address::Unix(path) => std::os::unix::net::UnixStream::connect(path)?.write_all(packet),
            Address::Tcp(address) => {
                std::net::TcpStream::connect_timeout(address, CANCEL_TIMEOUT)?.write_all(packet)
            }
        }
    }
}
