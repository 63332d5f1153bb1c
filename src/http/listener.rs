//! Starts the listener: binds its address, and puts the guard in front of its routes.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::{Router, middleware};
use outfall_core::fault::{Code, Fault};
use tokio::net::TcpListener;

use super::guard::{self, Guard, RequestFilter};
use super::tls::Acceptor;
use super::{peer, server};
use crate::config::WorkerSettings;

/// A shorter token is accepted, with a warning.
const MIN_SAFE_TOKEN_BYTES: usize = 16;

/// Binds the address, and serves `router` in the background until the process ends.
pub async fn serve(address: SocketAddr, settings: &WorkerSettings, router: Router) -> Result<(), Fault> {
    serve_with(address, settings, router, |_, _| false).await
}

/// Like [`serve`], but with a choice of what any local user may request without a token.
pub async fn serve_with(
    address: SocketAddr,
    settings: &WorkerSettings,
    router: Router,
    is_open_to_local_users: RequestFilter,
) -> Result<(), Fault> {
    let guard = Arc::new(Guard {
        token: settings.api_token()?,
        is_on_loopback: address.ip().to_canonical().is_loopback(),
        own_uid: peer::own_uid(),
        is_open_to_local_users,
    });
    let tls = Acceptor::from_settings(settings)?;
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Fault::new(
            Code::File,
            format!("could not listen on {address}: {error}"),
            "Give --listen another address, or off.",
        )
    })?;
    tracing::info!("listening on {}", listener.local_addr().unwrap_or(address));
    log_access_notes(&guard, tls.as_ref());
    let router = router
        .layer(DefaultBodyLimit::max(guard::MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(guard.clone(), guard::middleware));
    tokio::spawn(server::accept_forever(listener, tls, guard, router));
    Ok(())
}

/// Logs what the operator should know about a token that is missing, short or sent unencrypted.
fn log_access_notes(guard: &Guard, tls: Option<&Acceptor>) {
    let Some(token) = &guard.token else {
        if !guard.is_on_loopback {
            tracing::info!("only health and metrics are served, since OUTFALL_API_TOKEN is not set");
        }
        return;
    };
    if token.initial().len() < MIN_SAFE_TOKEN_BYTES {
        tracing::warn!(
            "the API token has fewer than {MIN_SAFE_TOKEN_BYTES} characters, so it can be guessed"
        );
    }
    if !guard.is_on_loopback && tls.is_none() {
        tracing::warn!(
            "the API token travels in the clear. Set --tls-cert and --tls-key, unless a proxy adds TLS."
        );
    }
}
