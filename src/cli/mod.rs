//! The command line: a thin shell that parses the arguments, starts the runtime and calls a feature.
//!
//! A feature's folder holds the arguments and the output of its own commands, as `inbox/arguments.rs` and
//! `inbox/command.rs` do. This folder holds what the commands share, and a few small commands.
//! Results go to stdout, and everything else goes to stderr.
//!
//! | File | Job |
//! |---|---|
//! | `arguments`, `shared_arguments` | The list of commands, and the flags that several of them take |
//! | `files` | Reads the connector files that a command names |
//! | `consent` | Shows a plan, and asks for confirmation |
//! | `output` | Printing, and the exit status |
//! | `signals` | SIGTERM, SIGINT and SIGHUP |
//! | `run`, `manual` | `outfall run`, and `outfall man` and `outfall completions` |

mod arguments;
pub mod consent;
pub mod files;
mod manual;
pub mod output;
mod run;
pub mod shared_arguments;
pub mod signals;

use arguments::{Arguments, Command};
use clap::Parser;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use output::{CommandError, Exit, exit_for, print, print_stderr};

use crate::config::{LogFormat, WorkerSettings};
use crate::dead_letters::{self, replay_command};
use crate::debezium::migrate;
use crate::ops::{
    check, drop, init, policy, recover, repartition, resync, sources, status, tail, trace, verify,
};
use crate::postgres::schema;
use crate::sandboxes::command::arguments::RoutesCommand;
use crate::sandboxes::command::{sandbox, serve};
use crate::worker::log;
use crate::{contracts, inbox};

/// A command that reads a slot needs one thread for that, and one to keep reporting meanwhile.
const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 8;

/// Runs the command that the process's arguments name, and returns the exit status.
pub fn main() -> u8 {
    let arguments = Arguments::parse();
    let file = match arguments.command.file() {
        Some(path) => printable(path.as_os_str().as_encoded_bytes()),
        None => "FILE".into(),
    };
    let settings = match WorkerSettings::load(&arguments.worker_flags(), |name| std::env::var(name).ok()) {
        Ok(settings) => settings,
        Err(fault) => return report_error(fault.into(), &file, "", LogFormat::Text).status(),
    };
    log::start(settings.log_level, settings.log_format);
    let exit = match run_on_runtime(arguments.command, &settings) {
        Ok(exit) => exit,
        Err(error) => report_error(error, &file, settings.command_flags(), settings.log_format),
    };
    exit.status()
}

fn run_on_runtime(command: Command, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let cores = std::thread::available_parallelism().map_or(MIN_THREADS, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.clamp(MIN_THREADS, MAX_THREADS))
        .enable_all()
        .build()
        .map_err(|error| {
            Fault::new(
                Code::Internal,
                format!("could not start threads: {error}"),
                "Raise the process's limits.",
            )
        })?;
    let outcome = runtime.block_on(dispatch(command, settings));
    runtime.block_on(crate::postgres::wait_for_cancel_requests());
    // Dropping the runtime would wait for blocking calls to servers that may never answer.
    runtime.shutdown_background();
    outcome
}

/// Prints the faults that ended a command. `file` and `flags` complete the commands in their fixes.
fn report_error(CommandError(faults): CommandError, file: &str, flags: &str, log_format: LogFormat) -> Exit {
    let exit = exit_for(&faults);
    for fault in faults {
        let fault = fault.for_command_line(file, flags);
        match log_format {
            LogFormat::Json => tracing::error!(code = fault.code.name(), "{fault}"),
            LogFormat::Text => print_stderr(&output::format_fault("error", &fault)),
        }
    }
    exit
}

async fn dispatch(command: Command, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        Command::Run { paths, until_caught_up, .. } => run::run(paths, settings, until_caught_up).await,
        Command::Init { url, name, table } => run_init(url, name, table, settings).await,
        Command::Sql => print(&schema::all()).map(|_| Exit::Done),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Man { folder } => manual::write_man_pages(&folder),
        Command::Check(reporting) => check::command::check(&reporting, settings).await,
        Command::Status { reporting, effective_config, .. } => {
            status::command::status(&reporting, settings, effective_config).await
        }
        Command::Policy(arguments) => policy::command::run(arguments, settings).await,
        Command::Migrate(command) => migrate::command::run(command, settings).await,
        Command::Contracts(command) => contracts::command::run(command, settings).await,
        Command::Tail(tail) => tail::command::tail(tail, settings).await,
        Command::Trace(trace) => trace::command::trace(trace, settings).await,
        Command::Verify(verify) => verify::command::verify(&verify, settings).await,
        Command::Replay(replay) => replay_command::replay(replay, settings).await,
        Command::Resync(resync) => resync::command::resync(resync, settings).await,
        Command::DeadLetters(command) => dead_letters::command::run(command, settings).await,
        Command::Repartition(repartition) => repartition::command::repartition(repartition, settings).await,
        Command::Sources(command) => sources::command::sources(command, settings).await,
        Command::Recover(recover) => recover::command::recover(recover, settings).await,
        Command::Routes(RoutesCommand::Serve(serve)) => serve::serve(serve, settings).await,
        Command::Sandbox(sandbox) => sandbox::run(sandbox, settings).await,
        Command::Inbox(command) => inbox::command::run(command).await,
        Command::Drop(changing) => drop::command::drop(&changing, settings).await,
    }
}

async fn run_init(
    url: String,
    name: Option<String>,
    table: Option<String>,
    settings: &WorkerSettings,
) -> Result<Exit, CommandError> {
    let Some(brokers) = settings.brokers.clone() else {
        return Err(Fault::new(
            Code::File,
            "no brokers are named",
            "Give --brokers, or set OUTFALL_BROKERS.",
        )
        .into());
    };
    let text = match init::init(&init::Request { url, brokers, name, table }).await? {
        init::Output::ConnectorFile(file) => file,
        init::Output::Sql(sql) => {
            print_stderr(
                "This database has no table with \"outbox\" in its name, and none of a framework that Outfall knows. Apply the SQL printed here and run this again, or name a table with --table.\n",
            );
            sql
        }
    };
    print(&text)?;
    Ok(Exit::Done)
}
