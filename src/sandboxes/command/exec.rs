//! `outfall sandbox exec`, which keeps a sandbox for as long as a command runs.

use std::ffi::OsString;

use tokio::process::Command;

use super::arguments::CreateArguments;
use super::client::RouteMapClient;
use super::lease::{Interruption, Lease};
use super::process::Process;
use crate::cli::output::{CommandError, Exit, print_stderr};

pub async fn run(
    client: &RouteMapClient,
    create: &CreateArguments,
    drain_seconds: u32,
    command: &[OsString],
    is_json: bool,
) -> Result<Exit, CommandError> {
    let mut lease = Lease::create(client, create).await?;
    let variables = client.consumer_variables(&lease.sandbox);
    let mut process = match Process::start(Command::new(&command[0]).args(&command[1..]).envs(variables)) {
        Ok(process) => process,
        Err(fault) => {
            lease.cancel().await?;
            return Err(fault.into());
        }
    };
    let ending = lease.hold(process.wait()).await;

    let drain = lease.drain(drain_seconds).await;
    // The command's status counts only if the command ended by itself, and not because of a signal.
    let command_status = match ending {
        Ok(status) => Some(status),
        Err(Interruption::SandboxEnded) => process.status(),
        Err(Interruption::Signal) => None,
    };
    process.stop_consumer().await;
    drain?;
    let release_exit = lease.finish(is_json).await?;
    Ok(match command_status {
        Some(status @ 1..) => Exit::Child(status),
        None if ending == Err(Interruption::SandboxEnded) => {
            print_stderr(
                "The command was stopped before its end, since its sandbox had expired or been released.\n",
            );
            Exit::Failed
        }
        _ => release_exit,
    })
}
