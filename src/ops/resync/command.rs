//! `outfall resync`: arguments and output. The doc comments of the arguments are the help text.

use std::time::{Duration, Instant};

use clap::Args;
use outfall_core::checkpoint::TableSnapshot;
use outfall_core::text::counted;

use super::{Request, Submitted};
use crate::backfill::snapshot::requests::Action;
use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, format_fault, print_stderr};
use crate::cli::shared_arguments::{ChangeArguments, trimmed};
use crate::config::WorkerSettings;
use crate::support::progress::{Rate, describe_pace};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(group(clap::ArgGroup::new("kind")))]
pub struct Resync {
    #[command(flatten)]
    pub changing: ChangeArguments,
    /// The table, from a [[table]] section
    #[arg(long, value_name = "T", value_parser = trimmed)]
    table: String,
    /// Publish only the rows that match this SQL condition, and no deletes
    #[arg(long = "where", value_name = "SQL", value_parser = trimmed, group = "kind")]
    condition: Option<String>,
    /// Also delete the rows that the topic has kept from removed partitions
    #[arg(long, group = "kind")]
    delete_kept_rows: bool,
    /// First give up the changes that wait because the table is blocked
    #[arg(long, group = "kind")]
    skip_blocked: bool,
    /// Publish nothing. End the table's resync, and stop showing the table as stale
    #[arg(long, group = "kind")]
    dismiss: bool,
    /// Exit once the request is stored, even if a connector is running
    #[arg(long)]
    no_wait: bool,
}

pub async fn resync(arguments: Resync, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Resync { changing, table, condition, delete_kept_rows, skip_blocked, dismiss, no_wait } = arguments;
    let flags = [
        (dismiss, Action::Dismiss),
        (delete_kept_rows, Action::DeleteKeptRows),
        (skip_blocked, Action::SkipBlocked),
    ];
    let action = flags.into_iter().find(|(is_set, _)| *is_set).map_or(Action::Resync, |(_, action)| action);
    let connector = read_and_resolve(&changing.path, settings).await?;
    let request = Request { table, action, condition };
    let (proposal, table_oid) = super::propose(&connector, &request).await?;
    let mut shown_at: Option<Instant> = None;
    let mut rate = None;
    let show_progress = |snapshot: &TableSnapshot| {
        let per_second = rate.get_or_insert_with(|| Rate::starting_at(snapshot.rows)).update(snapshot.rows);
        if shown_at.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL) {
            shown_at = Some(Instant::now());
            let pace = describe_pace(per_second, Some(snapshot.remaining()));
            print_stderr(&format!("{snapshot}: {}{pace}\n", snapshot.describe_progress()));
        }
    };
    let act = async {
        let mut submitted = super::submit(&connector, &request, table_oid).await?;
        if !no_wait {
            super::wait(&connector, &mut submitted, show_progress).await?;
        }
        Ok(submitted)
    };
    carry_out(&changing, &connector, proposal, act, |submitted| describe(submitted, action)).await
}

fn describe(submitted: &Submitted, action: Action) -> (String, Exit) {
    let Some(outcome) = &submitted.result else {
        let text = "The request is stored. The connector carries it out while it runs, and `outfall status` shows the progress.";
        return (text.into(), Exit::Done);
    };
    let mut lines = vec![match action {
        Action::Dismiss if outcome.fault.is_none() => "The table no longer counts as stale.".to_owned(),
        _ => format!(
            "Read {}, and deleted {}.",
            counted(outcome.rows, "row"),
            counted(outcome.deleted_keys, "key")
        ),
    }];
    lines.extend(outcome.notes.iter().cloned());
    lines.extend(outcome.fault.iter().map(|fault| format_fault("problem", fault).trim_end().to_owned()));
    (lines.join("\n"), if outcome.fault.is_some() { Exit::Failed } else { Exit::Done })
}
