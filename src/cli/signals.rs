//! SIGTERM and SIGINT.

use outfall_core::fault::{Code, Fault};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

impl Signals {
    /// From here on, neither ends the process by itself.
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
        Ok(Signals([catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}
