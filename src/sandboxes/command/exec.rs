//! `outfall sandbox exec`: a sandbox that lasts for as long as a command.
//!
//! On a signal the claims end first, and the command is stopped only after the drain, so that it can
//! finish its records. If this process is killed, nobody renews the sandbox, and it expires.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::process::{Child, Command};

use super::arguments::Create;
use super::sandbox::{CLOSING_TIMEOUT, Client, describe, exit_of, path_to, report};
use crate::cli::output::{CommandError, Exit, print_stderr};
use crate::cli::signals::Signals;
use crate::sandboxes::ledger::{Sandbox, State};
use crate::sandboxes::request::Renewal;

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(
    client: &Client,
    create: &Create,
    drain: u32,
    command: &[OsString],
) -> Result<Exit, CommandError> {
    let mut signals = Signals::catch()?;
    let sandbox = client.create(create).await?;
    print_stderr(&describe(&sandbox));
    let mut child =
        match Command::new(&command[0]).args(&command[1..]).envs(client.variables(&sandbox)).spawn() {
            Ok(child) => child,
            Err(error) => {
                client.release(&sandbox.service, &sandbox.id, 0).await?;
                let cause = format!("could not run {}: {error}", quoted(command[0].as_encoded_bytes()));
                return Err(Fault::new(Code::File, cause, "Correct the command after --.").into());
            }
        };
    let (status, was_taken) = tokio::select! {
        status = child.wait() => (status.ok(), false),
        () = keep_alive(client, &sandbox, create.ttl) => (None, true),
        () = signals.next() => (None, false),
    };
    let drained = async {
        client.release(&sandbox.service, &sandbox.id, drain).await?;
        client.wait_for(&sandbox, State::Closing, Duration::from_secs(drain.into()) + CLOSING_TIMEOUT).await
    };
    let drained = tokio::select! { drained = drained => Some(drained), () = signals.next() => None };
    let status = status.or_else(|| child.try_wait().ok()?.filter(|_| was_taken));
    stop(&mut child).await;
    drained.transpose()?;
    let standing = tokio::select! {
        standing = client.wait_for(&sandbox, State::Released, CLOSING_TIMEOUT) => standing?,
        () = signals.next() => return Ok(Exit::Failed),
    };
    // Standard output is the command's.
    print_stderr(&if client.is_json { format!("{}\n", json!(standing)) } else { report(&standing) });
    Ok(match status {
        Some(status) if !status.success() => Exit::Passed(code_of(status)),
        None if was_taken => {
            print_stderr(
                "The command was stopped before its end, since its sandbox had expired or been released.\n",
            );
            Exit::Failed
        }
        _ => exit_of(&standing),
    })
}

/// Returns if the sandbox has ended by other hands.
async fn keep_alive(client: &Client, sandbox: &Sandbox, ttl: u32) {
    loop {
        tokio::time::sleep(Duration::from_secs(ttl.into()).div_f64(3.0).min(Duration::from_secs(10))).await;
        match client
            .call::<Sandbox>(
                format!("{}/renew", path_to(sandbox)),
                Some(json!(Renewal { ttl_seconds: Some(ttl) })),
            )
            .await
        {
            Err(fault) if matches!(fault.code, Code::Claim | Code::NotFound) => {
                return tracing::warn!("{}", fault.cause);
            }
            Err(fault) if fault.class == Class::Retry => {
                tracing::warn!("could not renew the sandbox: {fault}")
            }
            Err(fault) => tracing::error!("could not renew the sandbox: {fault}"),
            Ok(_) => {}
        }
    }
}

async fn stop(child: &mut Child) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
        // The child has not been waited for, so no other process can have its id yet.
        let _ = kill_process(pid, Signal::TERM);
        if tokio::time::timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

/// As a shell has it.
fn code_of(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
