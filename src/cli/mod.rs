//! Arguments, terminal output and exit status. Results go to stdout, and everything else to stderr.

mod arguments;
mod contracts;
mod files;
mod inbox;
mod letters;
mod manual;
mod migrate;
mod policy;
mod repair;
mod reports;
mod routes;
mod run;
mod sandbox;
mod signals;

use std::io::Write;

use clap::Parser;

use arguments::routes::Routes;
use arguments::{Arguments, Command};

use crate::config::{LogFormat, WorkerSettings};
use crate::event::text::printable;
use crate::event::{Code, Fault};
use crate::ops::init;
use crate::postgres::schema;
use crate::worker::log;

/// The run of a connector needs two threads besides its own: one to read, one to keep reporting.
const MIN_THREADS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Exit {
    Done,
    Failed,
    WrongInput,
    /// That of a command that was run.
    Passed(u8),
}

/// Faults that end a command.
struct Stop(Vec<Fault>);

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Stop {
        Stop(vec![fault])
    }
}

/// Returns the exit status.
pub fn main() -> u8 {
    let arguments = Arguments::parse();
    let file =
        arguments.command.file().map_or("FILE".into(), |path| printable(path.as_os_str().as_encoded_bytes()));
    let settings = WorkerSettings::load(&arguments.worker_flags(), |name| std::env::var(name).ok());
    let is_json = settings.as_ref().is_ok_and(|settings| settings.log_format == LogFormat::Json);
    let outcome = settings.map_err(Stop::from).and_then(|settings| {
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
        runtime.shutdown_background();
        outcome
    });
    let exit = outcome.unwrap_or_else(|Stop(faults)| {
        for fault in &faults {
            let fault = &fault.clone().for_file(&file);
            match is_json {
                true => tracing::error!(code = fault.code.name(), "{fault}"),
                false => tell(&reports::problem("error", fault)),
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

async fn dispatch(command: Command, settings: &WorkerSettings) -> Result<Exit, Stop> {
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
                    tell(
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
        Command::Check(reporting) => reports::check(&reporting, settings).await,
        Command::Status { reporting, effective_config, .. } => {
            reports::status(&reporting, settings, effective_config).await
        }
        Command::Policy(arguments) => policy::run(arguments, settings).await,
        Command::Migrate(command) => migrate::run(command, settings).await,
        Command::Contracts(command) => contracts::run(command, settings).await,
        Command::Tail(tail) => reports::tail(tail, settings).await,
        Command::Verify(verify) => reports::verify(&verify, settings).await,
        Command::Replay(replay) => repair::replay(replay, settings).await,
        Command::DeadLetters(command) => letters::run(command, settings).await,
        Command::Repartition(repartition) => repair::repartition(repartition, settings).await,
        Command::Sources(command) => repair::sources(command, settings).await,
        Command::Recover(recover) => repair::recover(recover, settings).await,
        Command::Routes(Routes::Serve(serve)) => routes::serve(serve, settings).await,
        Command::Sandbox(sandbox) => sandbox::run(sandbox, settings).await,
        Command::Inbox(command) => inbox::run(command).await,
        Command::Drop(changing) => repair::drop(&changing, settings).await,
    }
}

fn exit_for(faults: &[Fault]) -> Exit {
    faults
        .iter()
        .map(|fault| if fault.code == Code::File { Exit::WrongInput } else { Exit::Failed })
        .max()
        .unwrap_or(Exit::Done)
}

/// Writes to stdout. False: its reader has gone, as `head` does, which is no error.
fn print(text: &str) -> Result<bool, Stop> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Fault::new(
            Code::Internal,
            format!("could not write the output: {error}"),
            "Send it somewhere else.",
        )
        .into()),
        Ok(()) => Ok(true),
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<bool, Stop> {
    print(&(serde_json::to_string_pretty(value).expect("reports have only string keys") + "\n"))
}

/// Writes to stderr.
fn tell(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
