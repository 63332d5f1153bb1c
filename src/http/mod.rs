//! The listener, for a worker and for the route map alike.

pub mod console;
mod guard;
pub mod metrics;
mod peer;
mod server;
mod tls;
pub mod worker;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::{Router, middleware};
use guard::Guard;
pub use guard::LocalReads;
use outfall_core::fault::{Code, Fault};
use tokio::net::TcpListener;

use crate::config::WorkerSettings;

const SHORT_TOKEN_BYTES: usize = 16;

/// Binds the address, and serves it in the background for as long as the process lasts.
pub async fn serve(address: SocketAddr, settings: &WorkerSettings, router: Router) -> Result<(), Fault> {
    serve_with(address, settings, router, LocalReads::OwnerOnly).await
}

/// As [`serve`], with a choice of who may read.
pub async fn serve_with(
    address: SocketAddr,
    settings: &WorkerSettings,
    router: Router,
    local_reads: LocalReads,
) -> Result<(), Fault> {
    let guard = Arc::new(Guard {
        token: settings.api_token()?,
        is_on_loopback: address.ip().to_canonical().is_loopback(),
        own_uid: peer::own_uid(),
        local_reads,
    });
    let tls = tls::Acceptor::of(settings)?;
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Fault::new(
            Code::File,
            format!("could not listen on {address}: {error}"),
            "Give --listen another address, or off.",
        )
    })?;
    tracing::info!("listening on {}", listener.local_addr().unwrap_or(address));
    match &guard.token {
        None if !guard.is_on_loopback => {
            tracing::info!("only health and metrics are served, since OUTFALL_API_TOKEN is not set")
        }
        Some(token) if token.first().len() < SHORT_TOKEN_BYTES => tracing::warn!(
            "the API token has fewer than {SHORT_TOKEN_BYTES} characters, so it can be guessed"
        ),
        _ => {}
    }
    if guard.token.is_some() && !guard.is_on_loopback && tls.is_none() {
        tracing::warn!(
            "the API token travels in the clear. Set --tls-cert and --tls-key, unless a proxy adds TLS."
        );
    }
    let router = router
        .layer(DefaultBodyLimit::max(guard::MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(guard.clone(), guard::admit));
    tokio::spawn(server::accept(listener, tls, guard, router));
    Ok(())
}
