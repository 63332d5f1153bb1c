//! `outfall migrate`: runs a subcommand, and prints its result.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, shell_word, with_commas};
use tokio_util::sync::CancellationToken;

use super::arguments::{Live, Migrate};
use super::connect_client::ConnectClient;
use super::migration::Migration;
use super::schemas::Review;
use super::{comparison, cutover, rollback, shadow};
use crate::cli::consent::carry_out;
use crate::cli::files::{read_and_resolve, read_one};
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::cli::shared_arguments::ChangeArguments;
use crate::cli::signals::Signals;
use crate::config::{Connector, WorkerSettings};
use crate::debezium::config::Converter;
use crate::pipeline;

pub async fn run(command: Migrate, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let (Migrate::Plan(live)
    | Migrate::Shadow { live, .. }
    | Migrate::Cutover { live, .. }
    | Migrate::Rollback { live, .. }) = &command;
    let default_path = || PathBuf::from(format!("{}.toml", live.connector.replace('/', "_")));
    let path = live.output.clone().unwrap_or_else(default_path);
    let mut defaults = settings.defaults().map_err(CommandError)?;
    let reads_file = match command {
        Migrate::Plan(_) => false,
        Migrate::Shadow { .. } | Migrate::Cutover { .. } => path.exists(),
        Migrate::Rollback { .. } => true,
    };
    let file = if reads_file { Some(read_one(&path, settings)?) } else { None };
    if defaults.cluster.is_none() {
        defaults.cluster = file.as_ref().map(|file| file.kafka.clone());
    }
    if matches!(command, Migrate::Rollback { .. }) {
        // A rollback publishes in the file's own formats. Setting any converter avoids having to infer one.
        defaults.key_converter = Some(Converter::String);
        defaults.value_converter = Some(Converter::String);
    }
    let connect = ConnectClient::new(&live.connect, &live.connector)?;
    let migration = Migration::open(connect, defaults).await.map_err(CommandError)?;
    let json = live.json;
    match command {
        Migrate::Plan(live) => run_plan(&migration, &live).await,
        Migrate::Shadow { duration, events, patience, .. } => {
            let limits =
                shadow::Limits { duration, events: events.unwrap_or(u64::MAX), final_wait: patience };
            run_shadow(&migration, file, &limits, json).await
        }
        Migrate::Cutover { yes, .. } => {
            run_cutover(&migration, file, &ChangeArguments { path, yes, json }).await
        }
        Migrate::Rollback { yes, .. } => {
            run_rollback(&migration, &ChangeArguments { path, yes, json }, settings).await
        }
    }
}

async fn run_plan(migration: &Migration, live: &Live) -> Result<Exit, CommandError> {
    let review = migration.review_schemas().await;
    let plan = migration.plan(true, &review);
    if let Some(path) = &live.output {
        write_new_file(path, &migration.plan(false, &review).file)?;
        print_stderr(&format!("Wrote {}, with the secrets that are hidden here.\n", printable_path(path)));
    }
    if live.json {
        print_json(&plan)?;
    } else {
        print(&plan.file)?;
    }
    Ok(Exit::Done)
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
            write_new_file(&changing.path, &migration.plan(false, &Review::default()).file)?;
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
