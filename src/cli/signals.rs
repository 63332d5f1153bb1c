//! Catches SIGTERM and SIGINT, so that a command can stop cleanly, and SIGHUP, which asks a worker to reload.

use outfall_core::fault::{Code, Fault};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// Installs the handlers. After this call, neither signal ends the process by itself.
    pub fn catch() -> Result<Signals, Fault> {
        Ok(Signals { terminate: catch(SignalKind::terminate())?, interrupt: catch(SignalKind::interrupt())? })
    }

    /// Waits for either signal.
    pub async fn next(&mut self) {
        tokio::select! { _ = self.terminate.recv() => {}, _ = self.interrupt.recv() => {} }
    }
}

/// After this call, SIGHUP no longer ends the process.
pub fn catch_hangup() -> Result<Signal, Fault> {
    catch(SignalKind::hangup())
}

fn catch(kind: SignalKind) -> Result<Signal, Fault> {
    signal(kind).map_err(|error| {
        Fault::new(Code::Internal, format!("could not catch signals: {error}"), "Raise the process's limits.")
    })
}
