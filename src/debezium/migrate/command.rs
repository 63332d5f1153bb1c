//! `outfall migrate`: runs a subcommand, and prints its result.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, shell_word, with_commas};
use tokio_util::sync::CancellationToken;

use super::arguments::{Live, Migrate, Plan, Waivers};
use super::connect_client::ConnectClient;
use super::draft::Draft;
use super::migration::{self, Migration};
use super::schemas::Review;
use super::{comparison, cutover, rollback, shadow};
use crate::cli::consent::carry_out;
use crate::cli::files::{read_and_resolve, read_one};
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::cli::shared_arguments::ChangeArguments;
use crate::cli::signals::Signals;
use crate::config::{Connector, WorkerDefaults, WorkerSettings};
use crate::pipeline;

pub async fn run(command: Migrate, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        Migrate::Plan(plan) => run_plan(&plan, settings).await,
        Migrate::Shadow { live, waivers, duration, events, patience } => {
            let (migration, file) = open(&live, &waivers, settings).await?;
            let limits =
                shadow::Limits { duration, events: events.unwrap_or(u64::MAX), final_wait: patience };
            run_shadow(&migration, file, &limits, live.json).await
        }
        Migrate::Cutover { live, waivers, yes } => {
            let (migration, file) = open(&live, &waivers, settings).await?;
            run_cutover(
                &migration,
                file,
                &ChangeArguments { path: file_path(&live), yes, reason: None, json: live.json },
            )
            .await
        }
        Migrate::Rollback { live, yes } => {
            let path = file_path(&live);
            let defaults = defaults_with(Some(&read_one(&path, settings)?), settings)?;
            let connect = ConnectClient::new(&live.connect, &live.connector)?;
            let migration = Migration::for_rollback(&connect, defaults).await.map_err(CommandError)?;
            run_rollback(&migration, &ChangeArguments { path, yes, reason: None, json: live.json }, settings)
                .await
        }
    }
}

fn file_path(live: &Live) -> PathBuf {
    live.output.clone().unwrap_or_else(|| format!("{}.toml", live.connector.replace('/', "_")).into())
}

/// Returns the worker's defaults. If they have no brokers, they get those of the connector file.
fn defaults_with(
    file: Option<&Connector>,
    settings: &WorkerSettings,
) -> Result<WorkerDefaults, CommandError> {
    let defaults = settings.defaults().map_err(CommandError)?;
    let cluster = defaults.cluster.or_else(|| Some(file?.kafka.clone()));
    Ok(WorkerDefaults { cluster, ..defaults })
}

/// Returns the live connector, and its connector file if that exists.
async fn open(
    live: &Live,
    waivers: &Waivers,
    settings: &WorkerSettings,
) -> Result<(Migration, Option<Connector>), CommandError> {
    let path = file_path(live);
    let file = if path.exists() { Some(read_one(&path, settings)?) } else { None };
    let connect = ConnectClient::new(&live.connect, &live.connector)?;
    let draft = migration::draft(&connect, defaults_with(file.as_ref(), settings)?, &waivers.options).await?;
    Ok((Migration::new(&connect, draft).map_err(CommandError)?, file))
}

/// Prints the plan even if options are refused, and then fails with those.
async fn run_plan(arguments: &Plan, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let defaults = settings.defaults().map_err(CommandError)?;
    let name = arguments.connector.as_deref();
    let waived = &arguments.waivers.options;
    let mut review = Review::default();
    let draft = if let Some(path) = &arguments.file {
        let mut draft = Draft::of_file(path, name, defaults)?;
        draft.waive(waived)?;
        draft
    } else {
        // Without a file, the parser of the arguments requires these two.
        let connect =
            ConnectClient::new(arguments.connect.as_deref().unwrap_or_default(), name.unwrap_or_default())?;
        let draft = migration::draft(&connect, defaults, waived).await?;
        let examination = draft.examine();
        if let Some(connector) = examination.connector.filter(|_| examination.refusals.is_empty()) {
            review = migration::review_schemas(&connect, connector).await;
        }
        draft
    };
    if let Some(path) = &arguments.output {
        write_new_file(path, &draft.plan(false, &review).file)?;
        print_stderr(&format!("Wrote {}, with the secrets that are hidden here.\n", printable_path(path)));
    }
    let plan = draft.plan(true, &review);
    if arguments.json {
        print_json(&plan)?;
    } else {
        print(&plan.file)?;
    }
    if plan.refused.is_empty() { Ok(Exit::Done) } else { Err(CommandError(draft.examine().faults())) }
}

async fn run_shadow(
    migration: &Migration,
    file: Option<Connector>,
    limits: &shadow::Limits,
    json: bool,
) -> Result<Exit, CommandError> {
    if let Some(file) = &file {
        migration.require_same_slot(file)?;
    }
    let connector = pipeline::resolve(&file.map_or(migration.connector.clone(), Arc::new)).await?;
    let stop = CancellationToken::new();
    let mut signals = Signals::catch()?;
    let stop_on_signal = stop.clone();
    tokio::spawn(async move {
        signals.next().await;
        stop_on_signal.cancel();
    });
    let report = shadow::shadow(migration, &connector, limits, &stop).await?;
    if json {
        print_json(&report)?;
    } else {
        print(&describe_shadow(&report))?;
    }
    Ok(if report.differences.is_empty() { Exit::Done } else { Exit::Failed })
}

async fn run_cutover(
    migration: &Migration,
    file: Option<Connector>,
    changing: &ChangeArguments,
) -> Result<Exit, CommandError> {
    let writes_file = file.is_none();
    let connector = cutover::connector(migration, file).await?;
    let mut proposal = cutover::propose(migration, &connector).await?;
    let is_already_done = proposal.steps.is_empty();
    let file_name = shell_word(&printable_path(&changing.path));
    if writes_file {
        proposal.steps.insert(0, format!("Write {file_name}, which only its owner may read."));
    }
    let act = async {
        if writes_file {
            write_new_file(&changing.path, &migration.draft.plan(false, &Review::default()).file)?;
        }
        if is_already_done { Ok(None) } else { cutover::act(migration, &connector).await.map(Some) }
    };
    let describe =
        |outcome: &Option<cutover::Outcome>| (describe_cutover(outcome.as_ref(), &file_name), Exit::Done);
    carry_out(changing, &connector, proposal, act, describe).await
}

async fn run_rollback(
    migration: &Migration,
    changing: &ChangeArguments,
    settings: &WorkerSettings,
) -> Result<Exit, CommandError> {
    let connector = read_and_resolve(&changing.path, settings).await?;
    let proposal = rollback::propose(migration, &connector).await?;
    let describe =
        |outcome: &rollback::Outcome| (format!("Done. Debezium continues from {}.", outcome.lsn), Exit::Done);
    carry_out(changing, &connector, proposal, rollback::act(migration, &connector), describe).await
}

/// Creates the file atomically, and fails if it exists. Only its owner may read it, since it may hold a password.
fn write_new_file(path: &Path, text: &str) -> Result<(), Fault> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let write = || -> std::io::Result<()> {
        let mut file =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o600)).tempfile_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map_err(|error| error.error)?;
        Ok(())
    };
    write().map_err(|error| {
        let cause = format!("{} cannot be written ({})", printable_path(path), error.kind());
        Fault::new(Code::File, cause, "Give --output a new file in a folder that exists.")
    })
}

fn printable_path(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

/// `outcome` is `None` if the cutover had been made before, and only the file was written.
fn describe_cutover(outcome: Option<&cutover::Outcome>, file_name: &str) -> String {
    let mut text = "Done.".to_owned();
    if let Some(outcome) = outcome {
        let events = counted(outcome.published, "event");
        text += &format!(" The checkpoint is at {}, after {events} that Debezium had left out.", outcome.lsn);
        if outcome.bad_rows > 0 {
            let rows = counted(outcome.bad_rows, "row");
            text += &format!(" Debezium had already processed {rows} that Outfall cannot publish.");
        }
    }
    format!("{text}\nNow start: outfall run {file_name}")
}

fn describe_shadow(report: &comparison::Report) -> String {
    let mut text =
        format!("{} of {} are equal.\n", with_commas(report.equal), counted(report.compared, "record"));
    for (difference, finding) in &report.differences {
        let ids = finding.ids.join(", ");
        text += &format!("{difference}: {}, such as the ids {ids}\n", with_commas(finding.count));
    }
    text
}
