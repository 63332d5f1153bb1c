//! Runs the subcommands of `outfall dead-letters`, and prints their results.

use std::io::Read;
use std::path::Path;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, format_bytes, printable, quoted};

use super::arguments::{DeadLetters, Selector};
use super::correction::Correction;
use super::json;
use super::operations::{self, Discard, Outcome};
use super::store::admin::{Choice, Detail, Stage, StoredDeadLetter};
use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::config::{Connector, WorkerSettings};
use crate::ops::audit::Attribution;

pub async fn run(command: DeadLetters, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        DeadLetters::List { path, selector, bad, json } => {
            let connector = read_and_resolve(&path, settings).await?;
            let choice = optional_choice(selector).unwrap_or(Choice::All);
            list(&connector, &choice, if bad { Detail::Bad } else { Detail::Waiting }, json).await
        }
        DeadLetters::Show { path, selector, json } => {
            let connector = read_and_resolve(&path, settings).await?;
            let choice = required_choice(selector)?;
            list(&connector, &choice, Detail::WaitingWithCells, json).await
        }
        DeadLetters::Retry { path, selector, payload, set, reason, json } => {
            let connector = read_and_resolve(&path, settings).await?;
            let choice = required_choice(selector)?;
            let correction = Correction {
                payload: payload.as_deref().map(read_payload).transpose()?,
                columns: set.iter().map(|pair| parse_assignment(pair)).collect::<Result<_, _>>()?,
            };
            let outcome = Attribution::with_reason(reason)
                .scope(operations::retry(&connector, &choice, &correction))
                .await?;
            if json {
                print_json(&outcome)?;
            } else {
                print(&(outcome.describe_retry() + "\n"))?;
            }
            Ok(if outcome.has_retry_failed() { Exit::Failed } else { Exit::Done })
        }
        DeadLetters::Discard { changing, selector, include_held } => {
            let connector = read_and_resolve(&changing.path, settings).await?;
            let request = Discard { choice: required_choice(selector)?, includes_held: include_held };
            let (proposal, last_position) = operations::propose_discard(&connector, &request).await?;
            let discard = operations::discard(&connector, &request, &last_position);
            let describe = |outcome: &Outcome| (outcome.describe_discard(), Exit::Done);
            carry_out(&changing, &connector, proposal, discard, describe).await
        }
    }
}

/// Returns `None` if no flag selects any dead letters.
fn optional_choice(selector: Selector) -> Option<Choice> {
    match selector {
        Selector { id: Some(id), .. } => Some(Choice::Id(id)),
        Selector { key: Some(key), .. } => Some(Choice::Key(key)),
        Selector { position: Some(position), .. } => Some(Choice::Position(position.to_string())),
        Selector { all: true, .. } => Some(Choice::All),
        _ => None,
    }
}

fn required_choice(selector: Selector) -> Result<Choice, Fault> {
    optional_choice(selector).ok_or_else(|| {
        Fault::new(Code::File, "no dead letter is selected", "Add --id, --key, --position or --all.")
    })
}

/// Splits the argument of `--set` into the column and its value.
fn parse_assignment(pair: &str) -> Result<(String, String), Fault> {
    let (column, value) = pair.split_once('=').ok_or_else(|| {
        Fault::new(Code::File, "the argument of --set has no equals sign", "Write --set column=value.")
    })?;
    Ok((column.to_owned(), value.to_owned()))
}

/// Reads the file's exact bytes, because a payload need not be text. The path `-` means standard input.
fn read_payload(path: &Path) -> Result<Vec<u8>, Fault> {
    let limit = Connector::MAX_DEAD_LETTER_ROW_BYTES / 2;
    let source: std::io::Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(std::io::stdin()))
    } else {
        std::fs::File::open(path).map(|file| Box::new(file) as _)
    };
    let mut bytes = Vec::new();
    let read = tokio::task::block_in_place(|| source?.take(limit as u64 + 1).read_to_end(&mut bytes));
    let problem = match read {
        Ok(count) if count <= limit => return Ok(bytes),
        Ok(_) => format!("is larger than {}", format_bytes(limit as u64)),
        Err(error) => format!("cannot be read ({})", error.kind()),
    };
    Err(Fault::new(
        Code::File,
        format!("the payload file {} {problem}", quoted(path.as_os_str().as_encoded_bytes())),
        "Give --payload a file, or - for standard input.",
    ))
}

/// Prints the dead letters as they are read, so that memory does not grow with their number.
async fn list(
    connector: &Connector,
    choice: &Choice,
    detail: Detail,
    json: bool,
) -> Result<Exit, CommandError> {
    let mut last_print = Ok(true);
    let mut separator = "[\n";
    let print_entry = |entry: &StoredDeadLetter| {
        let text = if json {
            format!("{separator}{}", json::dead_letter(entry, usize::MAX))
        } else {
            describe(entry)
        };
        separator = ",\n";
        last_print = print(&text);
        // The listing ends early if printing fails, or if nobody reads the output any more.
        matches!(last_print, Ok(true))
    };
    let count = operations::visit(connector, choice, detail, String::new(), print_entry).await?;
    last_print?;
    if json {
        print(if count == 0 { "[]\n" } else { "\n]\n" })?;
    } else {
        print_stderr(&format!("{}\n", counted(count, "dead letter")));
    }
    // Finding nothing is a failure for `show`, but not for `list`.
    Ok(if count == 0 && detail == Detail::WaitingWithCells { Exit::Failed } else { Exit::Done })
}

/// Formats a dead letter for the terminal: a summary, the cause, and a line for each cell that was read.
fn describe(StoredDeadLetter { letter, bytes, stage, .. }: &StoredDeadLetter) -> String {
    let show = |bytes: Option<&[u8]>| bytes.map_or("(null)".into(), printable);
    let position = &letter.position;
    let table = printable(letter.shape.table.to_string().as_bytes());
    let id = show(letter.id.as_deref());
    let topic = show(letter.entity.topic.as_deref().map(str::as_bytes));
    let key = show(letter.entity.key.as_deref());
    let size = format_bytes(*bytes);
    let cause = match &letter.cause {
        Some(cause) => format!("bad: {}", printable(cause.as_bytes())),
        None => "held behind an earlier event of its entity".to_owned(),
    };
    let retry = match stage {
        Stage::Waiting { is_requested: true } => " (a retry is asked for)",
        _ => "",
    };
    let mut text =
        format!("{position}  {table}  id={id}  topic={topic}  key={key}  {size}\n  {cause}{retry}\n");
    for (column, cell) in letter.shape.columns.iter().zip(&letter.cells) {
        text += &format!("  {}: {}\n", printable(column.name.as_bytes()), show(cell.as_deref()));
    }
    text
}
