//! `outfall sandbox exec`, which keeps a sandbox for as long as a command runs.
//!
//! On a signal, the claims end first. The command is stopped only after the drain, so that it can finish its
//! records. A further signal cuts the current wait short. If this process is killed, nothing renews the sandbox,
//! and it expires.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::process::{Child, Command};

use super::arguments::CreateArguments;
use super::client::RouteMapClient;
use super::output::{describe_release, describe_sandbox, exit_of_release};
use crate::cli::output::{CommandError, Exit, print_stderr};
use crate::cli::signals::Signals;
use crate::sandboxes::ledger::{Sandbox, State};

/// How long the command gets between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// What ended the wait for the command.
enum Ending {
    /// The command exited. Its status is `None` if it could not be read.
    Exited(Option<ExitStatus>),
    /// The sandbox expired, or somebody else released it.
    SandboxEnded,
    Signal,
}

/// Everything here is printed to stderr, because stdout belongs to the command.
pub async fn run(
    client: &RouteMapClient,
    create: &CreateArguments,
    drain_seconds: u32,
    command: &[OsString],
    is_json: bool,
) -> Result<Exit, CommandError> {
    let mut signals = Signals::catch()?;
    let sandbox = client.create(create).await?;
    print_stderr(&describe_sandbox(&sandbox));
    let program = &command[0];
    let mut child =
        match Command::new(program).args(&command[1..]).envs(client.consumer_variables(&sandbox)).spawn() {
            Ok(child) => child,
            Err(error) => {
                client.release(&sandbox.service, &sandbox.id, 0).await?;
                let cause = format!("could not run {}: {error}", quoted(program.as_encoded_bytes()));
                return Err(Fault::new(Code::File, cause, "Correct the command after --.").into());
            }
        };
    let ending = tokio::select! {
        status = child.wait() => Ending::Exited(status.ok()),
        () = keep_renewing(client, &sandbox, create.ttl) => Ending::SandboxEnded,
        () = signals.next() => Ending::Signal,
    };

    let drain = async {
        client.release(&sandbox.service, &sandbox.id, drain_seconds).await?;
        client.wait_for(&sandbox, State::Closing, drain_seconds).await
    };
    let drain_fault = tokio::select! {
        outcome = drain => outcome.err(),
        () = signals.next() => None,
    };
    // The command's status counts only if the command ended by itself, and not because of a signal.
    let command_status = match ending {
        Ending::Exited(status) => status,
        Ending::SandboxEnded => child.try_wait().ok().flatten(),
        Ending::Signal => None,
    };
    stop(&mut child).await;
    if let Some(fault) = drain_fault {
        return Err(fault.into());
    }

    let status = tokio::select! {
        status = client.wait_for(&sandbox, State::Released, 0) => status?,
        () = signals.next() => return Ok(Exit::Failed),
    };
    if is_json {
        print_stderr(&format!("{}\n", json!(status)));
    } else {
        print_stderr(&describe_release(&status));
    }
    Ok(match command_status {
        Some(command_status) if !command_status.success() => Exit::Child(shell_status(command_status)),
        None if matches!(ending, Ending::SandboxEnded) => {
            print_stderr(
                "The command was stopped before its end, since its sandbox had expired or been released.\n",
            );
            Exit::Failed
        }
        _ => exit_of_release(&status),
    })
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

/// Stops the command, if it is still running.
async fn stop(child: &mut Child) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
        // The child has not been waited for, so no other process can have its id yet.
        let _ = kill_process(pid, Signal::TERM);
        if tokio::time::timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

/// The status that a shell would report: the exit code, or 128 plus the number of the signal.
fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
