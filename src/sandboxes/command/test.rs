//! `outfall sandbox test`, which runs a test against a sandbox that is known to be reading.

use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};
use tokio::process::Command;

use super::arguments::{NameArguments, TestArguments};
use super::client::RouteMapClient;
use super::lease::{Interruption, Lease};
use super::process::Process;
use crate::cli::output::{CommandError, Exit, print_stderr};
use crate::sandboxes::ledger::{Sandbox, State};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The commands that have been started. They are kept outside the work that a signal cancels, so that they can be
/// stopped afterwards.
#[derive(Default)]
struct Processes {
    consumer: Option<Process>,
    test: Option<Process>,
}

pub async fn run(
    client: &RouteMapClient,
    arguments: &TestArguments,
    is_json: bool,
) -> Result<Exit, CommandError> {
    if arguments.consumer.is_some() {
        release_leftover(client, &arguments.create.sandbox).await?;
    }
    let mut lease = Lease::create(client, &arguments.create).await?;
    let sandbox = lease.sandbox.clone();
    let mut processes = Processes::default();
    let ending = lease.hold(run_test(client, &sandbox, arguments, &mut processes)).await;
    if let Some(test) = &mut processes.test {
        test.stop().await;
    }

    // If the test did not finish, the job has failed anyway, so the consumer gets no time to drain.
    let has_finished = matches!(ending, Ok(Ok(_)));
    let drain = lease.drain(if has_finished { arguments.drain.seconds } else { 0 }).await;
    if let Some(consumer) = &mut processes.consumer {
        consumer.stop_consumer().await;
    }
    drain?;
    let release_exit = lease.finish(is_json).await?;
    match ending {
        Ok(Ok(0)) => Ok(release_exit),
        Ok(Ok(test_status)) => Ok(Exit::Child(test_status)),
        Ok(Err(fault)) => Err(fault.into()),
        Err(interruption) => {
            print_stderr(match interruption {
                Interruption::SandboxEnded => {
                    "The test did not finish, since its sandbox had expired or been released.\n"
                }
                Interruption::Signal => "The test did not finish, since it was interrupted.\n",
            });
            Ok(Exit::Failed)
        }
    }
}

/// Releases an open sandbox with this name. It is left from an earlier job, whose consumer may still be reading, and
/// would then pass the test in place of the new code.
async fn release_leftover(client: &RouteMapClient, wanted: &NameArguments) -> Result<(), Fault> {
    for old in client.list(Some(&wanted.of.service), false).await? {
        if old.name == wanted.name && old.state <= State::Open {
            print_stderr(&format!("Releasing the earlier sandbox {}.\n", quoted(&old.id)));
            client.release(&old.service, &old.id, 0).await?;
        }
    }
    Ok(())
}

/// Starts the consumer and runs the test. Returns the test's status, or fails if the consumer exits first.
async fn run_test(
    client: &RouteMapClient,
    sandbox: &Sandbox,
    arguments: &TestArguments,
    processes: &mut Processes,
) -> Result<u8, Fault> {
    if let Some(script) = &arguments.consumer {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(script).envs(client.consumer_variables(sandbox));
        processes.consumer = Some(Process::start_as_group(&mut shell)?);
    }
    let test = async {
        wait_until_reading(client, sandbox, arguments.start_timeout).await?;
        print_stderr("The sandbox is reading. Starting the test.\n");
        let mut command = Command::new(&arguments.command[0]);
        command.args(&arguments.command[1..]);
        command
            .env("OUTFALL_ROUTES_URL", client.url_list())
            .env("OUTFALL_ROUTING_KEY", &arguments.create.key[0]);
        let status = processes.test.insert(Process::start_as_group(&mut command)?).wait().await;
        // A tagged row that reaches Kafka after the claims have ended would go to the baseline.
        tokio::time::sleep(Duration::from_secs(arguments.linger.into())).await;
        Ok(status)
    };
    tokio::select! {
        outcome = test => outcome,
        fault = consumer_failure(processes.consumer.as_mut()) => Err(fault),
    }
}

async fn wait_until_reading(
    client: &RouteMapClient,
    sandbox: &Sandbox,
    timeout_seconds: u32,
) -> Result<(), Fault> {
    let started_at = Instant::now();
    loop {
        let readers = client.readers(sandbox).await?;
        if let Some(member) = readers.ungated_members.first() {
            let cause =
                format!("the sandbox's consumer {} does not announce a gate", printable(member.as_bytes()));
            return Err(Fault::new(
                Code::Claim,
                cause,
                "Upgrade its kit. An earlier kit does not report its dead letters.",
            ));
        }
        let Some(topic) = readers.unread_topics.first() else { return Ok(()) };
        if started_at.elapsed().as_secs() >= timeout_seconds.into() {
            let cause =
                format!("after {timeout_seconds} s, the sandbox is not reading the topic {}", quoted(topic));
            let fix = if readers.members == 0 {
                "No consumer has joined its group. Check that the consumer uses a kit's gate and gets OUTFALL_SANDBOX, or raise --start-timeout."
            } else {
                "Its consumer is running. Pass to --topic only the topics that the consumer subscribes to."
            };
            return Err(Fault::new(Code::Claim, cause, fix));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns only if there is a consumer, and it exits.
async fn consumer_failure(consumer: Option<&mut Process>) -> Fault {
    let Some(consumer) = consumer else { return std::future::pending().await };
    let status = consumer.wait().await;
    Fault::new(
        Code::Claim,
        format!("the sandbox's consumer exited with status {status} before the test had ended"),
        "See its output above. The command of --consumer must stay in the foreground.",
    )
}
