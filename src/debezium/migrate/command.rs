//! `outfall migrate`.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, shell_word, with_commas};
use tokio_util::sync::CancellationToken;

use super::arguments::{Live, Migrate};
use super::connect_client::ConnectClient;
use super::{Migration, cutover, rollback, shadow};
use crate::cli::consent::carry_out;
use crate::cli::files::{load_one, read_one};
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::cli::shared_arguments::Changing;
use crate::cli::signals::Signals;
use crate::config::WorkerSettings;
use crate::debezium::config::Converter;

pub async fn run(command: Migrate, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let (Migrate::Plan(live)
    | Migrate::Shadow { live, .. }
    | Migrate::Cutover { live, .. }
    | Migrate::Rollback { live, .. }) = &command;
    let path =
        live.output.clone().unwrap_or_else(|| format!("{}.toml", live.connector.replace('/', "_")).into());
    let (is_rollback, mut defaults) =
        (matches!(command, Migrate::Rollback { .. }), settings.defaults().map_err(CommandError)?);
    let file = (is_rollback || (path.exists() && !matches!(command, Migrate::Plan(_))))
        .then(|| read_one(&path, settings))
        .transpose()?;
    defaults.cluster = defaults.cluster.or_else(|| Some(file.as_ref()?.kafka.clone()));
    if is_rollback {
        // Only the file's own formats matter then.
        (defaults.key_converter, defaults.value_converter) =
            (Some(Converter::String), Some(Converter::String));
    }
    let migration = Migration::open(ConnectClient::new(&live.connect, &live.connector)?, defaults)
        .await
        .map_err(CommandError)?;
    let changing = |yes| Changing { path: path.clone(), yes, json: live.json };
    match command {
        Migrate::Plan(ref live) => plan(&migration, live),
        Migrate::Shadow { duration, events, patience, ref live } => {
            file.iter().try_for_each(|file| migration.require_same_slot(file))?;
            let connector =
                crate::pipeline::resolve(&file.map_or(migration.connector.clone(), Arc::new)).await?;
            let (stop, mut signals) = (CancellationToken::new(), Signals::catch()?);
            let interrupt = stop.clone();
            tokio::spawn(async move { (signals.next().await, interrupt.cancel()) });
            let limits = shadow::Limits { duration, events: events.unwrap_or(u64::MAX), patience };
            report_shadow(&shadow::shadow(&migration, &connector, &limits, &stop).await?, live.json)
        }
        Migrate::Cutover { yes, .. } => {
            let is_new = file.is_none();
            let connector = cutover::connector(&migration, file).await?;
            let mut proposal = cutover::propose(&migration, &connector).await?;
            let (is_made, shown) =
                (proposal.steps.is_empty(), shell_word(&printable(path.as_os_str().as_encoded_bytes())));
            if is_new {
                proposal.steps.insert(0, format!("Write {shown}, which only its owner may read."));
            }
            let act = async {
                if is_new {
                    write(&path, &migration.plan(false).file)?;
                }
                if is_made { Ok(None) } else { cutover::act(&migration, &connector).await.map(Some) }
            };
            let describe =
                |outcome: &Option<cutover::Outcome>| (describe_cutover(outcome.as_ref(), &shown), Exit::Done);
            carry_out(&changing(yes), &connector, proposal, act, describe).await
        }
        Migrate::Rollback { yes, .. } => {
            let connector = load_one(&path, settings).await?;
            let describe = |outcome: &rollback::Outcome| {
                (format!("Done. Debezium goes on from {}.", outcome.lsn), Exit::Done)
            };
            let proposal = rollback::propose(&migration, &connector).await?;
            carry_out(&changing(yes), &connector, proposal, rollback::act(&migration, &connector), describe)
                .await
        }
    }
}

fn plan(migration: &Migration, live: &Live) -> Result<Exit, CommandError> {
    let plan = migration.plan(true);
    if let Some(path) = &live.output {
        write(path, &migration.plan(false).file)?;
        print_stderr(&format!(
            "Wrote {}, with the secrets that are hidden here.\n",
            printable(path.as_os_str().as_encoded_bytes())
        ));
    }
    if live.json { print_json(&plan) } else { print(&plan.file) }.map(|_| Exit::Done)
}

/// Whole or not at all, and for its owner alone, since it may hold a password.
fn write(path: &Path, text: &str) -> Result<(), Fault> {
    let folder =
        path.parent().filter(|folder| *folder != Path::new("")).map_or(PathBuf::from("."), Path::to_owned);
    let attempt = || {
        let mut file =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o600)).tempfile_in(folder)?;
        file.write_all(text.as_bytes()).and_then(|()| file.as_file().sync_all())?;
        file.persist_noclobber(path).map(drop).map_err(|error| error.error)
    };
    attempt().map_err(|error: std::io::Error| {
        let cause = format!(
            "{} cannot be written ({})",
            printable(path.as_os_str().as_encoded_bytes()),
            error.kind()
        );
        Fault::new(Code::File, cause, "Give --output a new file in a folder that exists.")
    })
}

fn describe_cutover(outcome: Option<&cutover::Outcome>, file: &str) -> String {
    let details = outcome.map_or(String::new(), |outcome| {
        let bad = match outcome.bad_rows {
            0 => String::new(),
            rows => format!(
                " Debezium had gone past {} of which Outfall can make no event.",
                counted(rows, "row")
            ),
        };
        format!(
            " The checkpoint is at {}, after {} that Debezium had left out.{bad}",
            outcome.lsn,
            counted(outcome.published, "event")
        )
    });
    format!("Done.{details}\nNow start: outfall run {file}")
}

fn report_shadow(report: &shadow::Report, json: bool) -> Result<Exit, CommandError> {
    let describe = |(what, finding): (_, &shadow::Finding)| {
        format!("{what}: {}, such as the ids {}\n", with_commas(finding.count), finding.ids.join(", "))
    };
    let summary =
        format!("{} of {} are equal.\n", with_commas(report.equal), counted(report.compared, "record"));
    if json {
        print_json(report)
    } else {
        print(&(summary + &String::from_iter(report.differences.iter().map(describe))))
    }?;
    Ok(if report.differences.is_empty() { Exit::Done } else { Exit::Failed })
}
