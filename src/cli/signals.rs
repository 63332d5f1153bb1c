//! Catches SIGTERM and SIGINT, so that a command can stop cleanly.

use outfall_core::fault::{Code, Fault};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// Installs the handlers. After this call, neither signal ends the process by itself.
    pub fn catch() -> Result<Signals, Fault> {
        let catch = |kind| {
            signal(kind).map_err(|error| {
                Fault::new(
                    Code::Internal,
                    format!("could not catch signals: {error}"),
                    "Raise the process's limits.",
                )
            })
        };
        Ok(Signals { terminate: catch(SignalKind::terminate())?, interrupt: catch(SignalKind::interrupt())? })
    }

    /// Waits for either signal.
    pub async fn next(&mut self) {
        tokio::select! { _ = self.terminate.recv() => {}, _ = self.interrupt.recv() => {} }
    }
}
