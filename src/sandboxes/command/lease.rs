//! A sandbox that lasts for as long as `sandbox exec` or `sandbox test` runs.
//!
//! A release first ends the claims. The consumer is stopped only after the drain, so that it can finish its records.
//! A further signal cuts the current wait short. If this process is killed, nothing renews the sandbox, and it expires.
//!
//! Everything here is printed to stderr, because stdout belongs to the user's commands.

use std::time::Duration;

use outfall_core::fault::{Class, Code, Fault};
use serde_json::json;

use super::arguments::CreateArguments;
use super::client::RouteMapClient;
use super::output::{describe_release, describe_sandbox, exit_of_release};
use crate::cli::output::{Exit, print_stderr};
use crate::cli::signals::Signals;
use crate::sandboxes::ledger::{Sandbox, State};

const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

pub struct Lease<'a> {
    client: &'a RouteMapClient,
    pub sandbox: Sandbox,
    ttl_seconds: u32,
    signals: Signals,
}

/// Why a lease ended before its work did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    /// The sandbox expired, or somebody else released it.
    SandboxEnded,
    Signal,
}

impl<'a> Lease<'a> {
    pub async fn create(client: &'a RouteMapClient, arguments: &CreateArguments) -> Result<Lease<'a>, Fault> {
        let signals = Signals::catch()?;
        let sandbox = client.create(arguments).await?;
        print_stderr(&describe_sandbox(&sandbox));
        Ok(Lease { client, sandbox, ttl_seconds: arguments.ttl, signals })
    }

    /// Renews the sandbox while `work` runs.
    pub async fn hold<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interruption> {
        tokio::select! {
            outcome = work => Ok(outcome),
            () = keep_renewing(self.client, &self.sandbox, self.ttl_seconds) => Err(Interruption::SandboxEnded),
            () = self.signals.next() => Err(Interruption::Signal),
        }
    }

    /// Releases a sandbox whose consumer could not be started.
    pub async fn cancel(self) -> Result<(), Fault> {
        self.client.release(&self.sandbox.service, &self.sandbox.id, 0).await?;
        Ok(())
    }

    /// Ends the claims, and waits until the sandbox has committed its records or `seconds` have passed.
    pub async fn drain(&mut self, seconds: u32) -> Result<(), Fault> {
        let drain = async {
            self.client.release(&self.sandbox.service, &self.sandbox.id, seconds).await?;
            self.client.wait_for(&self.sandbox, State::Closing, seconds).await?;
            Ok(())
        };
        tokio::select! {
            outcome = drain => outcome,
            () = self.signals.next() => Ok(()),
        }
    }

    /// Waits for the end of the release, prints its result, and returns whether it was clean. The consumer must have
    /// been stopped.
    pub async fn finish(mut self, is_json: bool) -> Result<Exit, Fault> {
        let status = tokio::select! {
            status = self.client.wait_for(&self.sandbox, State::Released, 0) => status?,
            () = self.signals.next() => return Ok(Exit::Failed),
        };
        if is_json {
            print_stderr(&format!("{}\n", json!(status)));
        } else {
            print_stderr(&describe_release(&status));
        }
        Ok(exit_of_release(&status))
    }
}

/// Renews the sandbox at least three times in each TTL. Returns only if the sandbox has expired or been released.
async fn keep_renewing(client: &RouteMapClient, sandbox: &Sandbox, ttl_seconds: u32) {
    let interval = Duration::from_secs(ttl_seconds.into()).div_f64(3.0).min(MAX_RENEWAL_INTERVAL);
    loop {
        tokio::time::sleep(interval).await;
        match client.renew(sandbox, ttl_seconds).await {
            Ok(_) => {}
            Err(fault) if matches!(fault.code, Code::Claim | Code::NotFound) => {
                tracing::warn!("{}", fault.cause);
                return;
            }
            Err(fault) if fault.class == Class::Retry => {
                tracing::warn!("could not renew the sandbox: {fault}")
            }
            Err(fault) => tracing::error!("could not renew the sandbox: {fault}"),
        }
    }
}
