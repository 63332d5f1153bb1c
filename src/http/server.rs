//! The listener's connections, and their limits. `axum::serve` has none of them.
//!
//! A connection carries one request and has a fixed life, so no client can hold a place for long.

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
/// So that one client cannot shut the health probes out.
const MAX_CONNECTIONS_PER_PEER: usize = 64;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 64;
/// For the TLS handshake, and again for the request's head.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_LIFE: Duration = Duration::from_secs(60);
/// When the process has no file descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BUSY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-length: 22\r\n\r\nToo many connections.\n";

type Counts = Arc<Mutex<HashMap<IpAddr, usize>>>;

/// One of the connections that a peer may have.
struct Place(Counts, IpAddr);

impl Place {
    fn take(counts: &Counts, peer: IpAddr) -> Option<Place> {
        let mut open = counts.lock().unwrap_or_else(PoisonError::into_inner);
        if open.values().sum::<usize>() >= MAX_CONNECTIONS
            || open.get(&peer) >= Some(&MAX_CONNECTIONS_PER_PEER)
        {
            return None;
        }
        *open.entry(peer).or_default() += 1;
        Some(Place(counts.clone(), peer))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        open.entry(self.1).and_modify(|count| *count -= 1);
        open.retain(|_, count| *count > 0);
    }
}

pub async fn accept(listener: TcpListener, mut tls: Option<Acceptor>, guard: Arc<Guard>, router: Router) {
    let counts = Counts::default();
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Some(place) = Place::take(&counts, peer.ip()) else {
            if let (Ok(mut socket), None) = (socket.into_std(), &tls) {
                let _ = socket.write(BUSY);
            }
            continue;
        };
        let Ok(session) = tls.as_mut().map(Acceptor::session).transpose() else { continue };
        let caller = guard.identify(&socket);
        let work = tokio::time::timeout(CONNECTION_LIFE, open(socket, session, caller, router.clone()));
        tokio::spawn(async move {
            let _ = work.await;
            drop(place);
        });
    }
}

async fn open(socket: TcpStream, session: Option<Ssl>, caller: Caller, router: Router) {
    let Some(session) = session else { return answer(socket, caller, router).await };
    if let Ok(mut stream) = SslStream::new(session, socket)
        && let Ok(Ok(())) = tokio::time::timeout(OPENING_TIMEOUT, Pin::new(&mut stream).accept()).await
    {
        answer(stream, caller, router).await;
    }
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, caller: Caller, router: Router) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(OPENING_TIMEOUT).keep_alive(false).half_close(true);
    http.max_buf_size(MAX_HEAD_BYTES).max_headers(MAX_HEADERS);
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}
