//! Arguments, terminal output and exit status. Results go to stdout, and everything else to stderr.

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
use crate::ops::{check, drop, init, policy, recover, repartition, sources, status, tail, verify};
use crate::postgres::schema;
use crate::sandboxes::command::arguments::Routes;
use crate::sandboxes::command::{sandbox, serve};
use crate::worker::log;
use crate::{contracts, inbox};

/// The run of a connector needs two threads besides its own: one to read, one to keep reporting.
const MIN_THREADS: usize = 2;

/// Returns the exit status.
pub fn main() -> u8 {
    let arguments = Arguments::parse();
    let file =
        arguments.command.file().map_or("FILE".into(), |path| printable(path.as_os_str().as_encoded_bytes()));
    let settings = WorkerSettings::load(&arguments.worker_flags(), |name| std::env::var(name).ok());
    let is_json = settings.as_ref().is_ok_and(|settings| settings.log_format == LogFormat::Json);
    let outcome = settings.map_err(CommandError::from).and_then(|settings| {
        log::start(settings.log_level, settings.log_format);
        let threads =
            std::thread::available_parallelism().map_or(MIN_THREADS, usize::from).clamp(MIN_THREADS, 8);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
        let runtime = runtime.map_err(|error| {
            Fault::new(
                Code::Internal,
                format!("could not start threads: {error}"),
                "Raise the process's limits.",
            )
        })?;
        let outcome = runtime.block_on(dispatch(arguments.command, &settings));
        runtime.block_on(crate::postgres::wait_for_cancel_requests());
        runtime.shutdown_background();
        outcome
    });
    let exit = outcome.unwrap_or_else(|CommandError(faults)| {
        for fault in &faults {
            let fault = &fault.clone().for_file(&file);
            match is_json {
                true => tracing::error!(code = fault.code.name(), "{fault}"),
                false => print_stderr(&output::problem("error", fault)),
            }
        }
        exit_for(&faults)
    });
    match exit {
        Exit::Done => 0,
        Exit::Failed => 1,
        Exit::WrongInput => 2,
        Exit::Passed(status) => status,
    }
}

async fn dispatch(command: Command, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        Command::Run { paths, until_caught_up, .. } => {
            run::run(files::read(&paths, settings)?, settings, until_caught_up).await
        }
        Command::Init { url, name, table } => {
            let brokers = settings.brokers.clone().ok_or_else(|| {
                Fault::new(Code::File, "no brokers are named", "Give --brokers, or set OUTFALL_BROKERS.")
            })?;
            match init::init(&init::Request { url, brokers, name, table }).await? {
                init::Output::ConnectorFile(file) => print(&file),
                init::Output::Sql(sql) => {
                    print_stderr(
                        "This database has no table with \"outbox\" in its name. Apply the SQL printed here and run this again, or name a table with --table.\n",
                    );
                    print(&sql)
                }
            }?;
            Ok(Exit::Done)
        }
        Command::Sql => print(&schema::all()).map(|_| Exit::Done),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { folder } => manual::pages(&folder),
        Command::Check(reporting) => check::command::check(&reporting, settings).await,
        Command::Status { reporting, effective_config, .. } => {
            status::command::status(&reporting, settings, effective_config).await
        }
        Command::Policy(arguments) => policy::command::run(arguments, settings).await,
        Command::Migrate(command) => migrate::command::run(command, settings).await,
        Command::Contracts(command) => contracts::command::run(command, settings).await,
        Command::Tail(tail) => tail::command::tail(tail, settings).await,
        Command::Verify(verify) => verify::command::verify(&verify, settings).await,
        Command::Replay(replay) => replay_command::replay(replay, settings).await,
        Command::DeadLetters(command) => dead_letters::command::run(command, settings).await,
        Command::Repartition(repartition) => repartition::command::repartition(repartition, settings).await,
        Command::Sources(command) => sources::command::sources(command, settings).await,
        Command::Recover(recover) => recover::command::recover(recover, settings).await,
        Command::Routes(Routes::Serve(serve)) => serve::serve(serve, settings).await,
        Command::Sandbox(sandbox) => sandbox::run(sandbox, settings).await,
        Command::Inbox(command) => inbox::command::run(command).await,
        Command::Drop(changing) => drop::command::drop(&changing, settings).await,
    }
}
