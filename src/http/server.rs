//! Accepts the listener's connections and enforces limits on them, which `axum::serve` does not.
//!
//! A connection carries one request and has a maximum lifetime, so no client can occupy one for long.

use std::collections::HashMap;
use std::io::Write;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use openssl::ssl::Ssl;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_openssl::SslStream;

use super::guard::{Caller, Guard};
use super::tls::Acceptor;

const MAX_CONNECTIONS: usize = 256;
/// This keeps one client from taking every connection and locking the health probes out.
const MAX_CONNECTIONS_PER_PEER: usize = 64;
/// The limit on a request line and its headers together.
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTION_LIFETIME: Duration = Duration::from_secs(60);
/// The pause after `accept` fails, which it does when the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BUSY_REPLY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
    connection: close\r\nretry-after: 1\r\ncontent-length: 22\r\n\r\nToo many connections.\n";

/// The number of open connections from each IP address.
type ConnectionCounts = Arc<Mutex<HashMap<IpAddr, usize>>>;

/// Counts one connection against the limits until it is dropped.
struct Permit {
    counts: ConnectionCounts,
    peer: IpAddr,
}

impl Permit {
    /// Returns `None` if the listener or the peer is at its limit.
    fn acquire(counts: &ConnectionCounts, peer: IpAddr) -> Option<Permit> {
        let mut open = counts.lock().unwrap_or_else(PoisonError::into_inner);
        let total: usize = open.values().sum();
        let from_peer = open.get(&peer).copied().unwrap_or(0);
        if total >= MAX_CONNECTIONS || from_peer >= MAX_CONNECTIONS_PER_PEER {
            return None;
        }
        open.insert(peer, from_peer + 1);
        Some(Permit { counts: counts.clone(), peer })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut open = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        open.entry(self.peer).and_modify(|count| *count -= 1);
        open.retain(|_, count| *count > 0);
    }
}

pub async fn accept_forever(
    listener: TcpListener,
    mut tls: Option<Acceptor>,
    guard: Arc<Guard>,
    router: Router,
) {
    let counts = ConnectionCounts::default();
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Some(permit) = Permit::acquire(&counts, peer.ip()) else {
            // A TLS client could not read a reply without a handshake, so it is only disconnected.
            if tls.is_none()
                && let Ok(mut socket) = socket.into_std()
            {
                let _ = socket.write(BUSY_REPLY);
            }
            continue;
        };
        let Ok(tls_session) = tls.as_mut().map(Acceptor::new_session).transpose() else { continue };
        let caller = guard.identify(&socket);
        let connection = serve_connection(socket, tls_session, caller, router.clone());
        let connection = tokio::time::timeout(MAX_CONNECTION_LIFETIME, connection);
        tokio::spawn(async move {
            let _ = connection.await;
            drop(permit);
        });
    }
}

async fn serve_connection(socket: TcpStream, tls_session: Option<Ssl>, caller: Caller, router: Router) {
    let Some(tls_session) = tls_session else { return serve_request(socket, caller, router).await };
    if let Ok(mut stream) = SslStream::new(tls_session, socket)
        && let Ok(Ok(())) = tokio::time::timeout(HANDSHAKE_TIMEOUT, Pin::new(&mut stream).accept()).await
    {
        serve_request(stream, caller, router).await;
    }
}

async fn serve_request(stream: impl AsyncRead + AsyncWrite + Unpin, caller: Caller, router: Router) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).keep_alive(false).half_close(true);
    http.max_buf_size(MAX_HEAD_BYTES).max_headers(MAX_HEADERS);
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}
