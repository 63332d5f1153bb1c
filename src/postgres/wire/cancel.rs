//! Cancels a command on the server when Outfall stops waiting for it.
//!
//! Closing the connection is not enough. A walsender that is waiting for a transaction does not notice a closed
//! socket, and would keep the name of its temporary slot. Postgres takes a cancel request only on a new
//! connection, so a destructor cannot send one without blocking. The destructor spawns a task instead, and the
//! process waits for those tasks before it exits.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use super::conninfo::tls_options::TlsOptions;
use super::socket::Address;
use super::tls;
use crate::postgres::error::{Error, within};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

/// The tasks that are sending cancel requests.
static IN_FLIGHT: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// Waits for the cancel requests that are being sent, each for at most [`CANCEL_TIMEOUT`].
/// Call this before shutting the runtime down.
pub async fn wait_for_cancel_requests() {
    IN_FLIGHT.close();
    IN_FLIGHT.wait().await;
}

/// Everything that is needed to cancel the current command of one connection.
#[derive(Clone)]
pub struct CancelRequest {
    pub address: Address,
    pub host_name: String,
    /// Set if the connection is encrypted. The request holds a secret key, so it is then encrypted too.
    pub tls: Option<TlsOptions>,
    /// The encoded CancelRequest message.
    pub message: BytesMut,
}

impl CancelRequest {
    /// Returns a guard that sends this request when it is dropped, unless it was disarmed.
    pub fn send_on_drop(&self) -> CancelGuard {
        CancelGuard { request: Some(self.clone()), runtime: Handle::current() }
    }

    async fn send(self) -> Result<(), Error> {
        let mut socket = self.address.open().await?;
        if let Some(options) = &self.tls {
            (socket, _) = tls::start(socket, options, &self.host_name).await?;
        }
        socket.write_all(&self.message).await?;
        // The server does not answer. It closes the connection once it has acted.
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
        Ok(())
    }
}

#[must_use]
pub struct CancelGuard {
    request: Option<CancelRequest>,
    runtime: Handle,
}

impl CancelGuard {
    /// Drops the guard without cancelling, because the command has finished.
    pub fn disarm(mut self) {
        self.request = None;
    }
}

impl Drop for CancelGuard {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            // If the request fails, the command ends when its wait does, or at `lock_timeout`.
            IN_FLIGHT.spawn_on(within(CANCEL_TIMEOUT, request.send()), &self.runtime);
        }
    }
}
