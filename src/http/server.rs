//! Accepts the listener's connections and enforces limits on them, which `axum::serve` does not.
//!
//! A connection carries one request and has a maximum lifetime, so no client can occupy one for long.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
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
use tokio::task::AbortHandle;
use tokio_openssl::SslStream;

use super::guard::{Caller, Guard};
use super::tls::Acceptor;
use crate::ops::audit::{Actor, Attribution};

const MAX_CONNECTIONS: usize = 256;
const MAX_CONNECTIONS_PER_PEER: usize = 64;
/// The limit on a request line and its headers together.
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTION_LIFETIME: Duration = Duration::from_secs(60);
/// The pause after `accept` fails, which it does when the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The open connections, oldest first.
#[derive(Default)]
struct Connections(Vec<(IpAddr, AbortHandle)>);

impl Connections {
    /// Adds a connection. Beyond a limit, this closes the oldest connection of the peer that has the most. A probe is
    /// answered at once, so slow clients can never keep it out.
    fn add(&mut self, peer: IpAddr, task: AbortHandle) {
        self.0.retain(|(_, task)| !task.is_finished());
        self.0.push((peer, task));
        let mut counts = HashMap::<IpAddr, usize>::new();
        for (peer, _) in &self.0 {
            *counts.entry(*peer).or_default() += 1;
        }
        let most = counts.values().copied().max().unwrap_or(0);
        if (self.0.len() > MAX_CONNECTIONS || most > MAX_CONNECTIONS_PER_PEER)
            && let Some(oldest) = self.0.iter().position(|(peer, _)| counts[peer] == most)
        {
            self.0.remove(oldest).1.abort();
        }
    }
}

pub async fn accept_forever(
    listener: TcpListener,
    mut tls: Option<Acceptor>,
    guard: Arc<Guard>,
    router: Router,
) {
    let mut connections = Connections::default();
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(tls_session) = tls.as_mut().map(Acceptor::new_session).transpose() else { continue };
        let caller = guard.identify(&socket);
        let connection = serve_connection(socket, tls_session, (caller, peer.ip()), router.clone());
        let task = tokio::spawn(tokio::time::timeout(MAX_CONNECTION_LIFETIME, connection));
        connections.add(peer.ip(), task.abort_handle());
    }
}

async fn serve_connection(
    socket: TcpStream,
    tls_session: Option<Ssl>,
    caller: (Caller, IpAddr),
    router: Router,
) {
    let Some(tls_session) = tls_session else { return serve_request(socket, caller, router).await };
    if let Ok(mut stream) = SslStream::new(tls_session, socket)
        && let Ok(Ok(())) = tokio::time::timeout(HANDSHAKE_TIMEOUT, Pin::new(&mut stream).accept()).await
    {
        serve_request(stream, caller, router).await;
    }
}

async fn serve_request(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    (caller, address): (Caller, IpAddr),
    router: Router,
) {
    let uid = if let Caller::User(uid) = caller { Some(uid) } else { None };
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        Attribution { actor: Actor::Http { address, uid }, reason: None }.scope(router.call(request))
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).keep_alive(false).half_close(true);
    http.max_buf_size(MAX_HEAD_BYTES).max_headers(MAX_HEADERS);
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}
