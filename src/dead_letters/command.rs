//! `outfall dead-letters`.

use std::io::Read;
use std::path::Path;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, format_bytes, printable, quoted};

use super::arguments::{DeadLetters, Which};
use super::correction::Correction;
use super::operations::{self, Outcome};
use super::store::admin::{Choice, Detail, Stage, StoredLetter};
use crate::cli::consent::carry_out;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::config::{Connector, WorkerSettings};
use crate::ops::views;

pub async fn run(command: DeadLetters, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        DeadLetters::List { path, which, json } => {
            list(&*load_one(&path, settings).await?, &choose(which, false)?, Detail::Waiting, json).await
        }
        DeadLetters::Show { path, which, json } => {
            list(&*load_one(&path, settings).await?, &choose(which, true)?, Detail::WaitingWhole, json).await
        }
        DeadLetters::Retry { path, which, payload, set, json } => {
            let (connector, choice) = (load_one(&path, settings).await?, choose(which, true)?);
            let correction = Correction {
                payload: payload.as_deref().map(read_payload).transpose()?,
                columns: set.iter().map(|pair| assignment(pair)).collect::<Result<_, _>>()?,
            };
            let outcome = operations::retry(&connector, &choice, &correction).await?;
            if json { print_json(&outcome) } else { print(&(outcome.of_retry() + "\n")) }?;
            Ok(if outcome.is_carried_out && outcome.still_waiting > 0 { Exit::Failed } else { Exit::Done })
        }
        DeadLetters::Discard { changing, which } => {
            let (connector, choice) = (load_one(&changing.path, settings).await?, choose(which, true)?);
            let (proposal, last) = operations::propose_discard(&connector, &choice).await?;
            let describe = |outcome: &Outcome| (outcome.of_discard(), Exit::Done);
            carry_out(
                &changing,
                &connector,
                proposal,
                operations::discard(&connector, &choice, &last),
                describe,
            )
            .await
        }
    }
}

fn choose(which: Which, is_required: bool) -> Result<Choice, Fault> {
    let choice = which
        .id
        .map(Choice::Id)
        .or(which.key.map(Choice::Key))
        .or(which.position.map(|position| Choice::Position(position.to_string())));
    choice.or((which.all || !is_required).then_some(Choice::All)).ok_or_else(|| {
        Fault::new(Code::File, "no dead letter is chosen", "Add --id, --key, --position or --all.")
    })
}

fn assignment(pair: &str) -> Result<(String, String), Fault> {
    let (column, value) = pair
        .split_once('=')
        .ok_or_else(|| Fault::new(Code::File, "--set has no =", "Write --set column=value."))?;
    Ok((column.to_owned(), value.to_owned()))
}

/// Its bytes exactly, since a payload need not be text.
fn read_payload(path: &Path) -> Result<Vec<u8>, Fault> {
    let (mut bytes, limit) = (Vec::new(), Connector::MAX_DEAD_LETTER_ROW_BYTES / 2);
    let source: std::io::Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(std::io::stdin()))
    } else {
        std::fs::File::open(path).map(|file| Box::new(file) as _)
    };
    let read = tokio::task::block_in_place(|| source?.take(limit as u64 + 1).read_to_end(&mut bytes));
    let why = match read {
        Ok(count) if count <= limit => return Ok(bytes),
        Ok(_) => format!("is larger than {}", format_bytes(limit as u64)),
        Err(error) => format!("cannot be read ({})", error.kind()),
    };
    Err(Fault::new(
        Code::File,
        format!("the payload file {} {why}", quoted(path.as_os_str().as_encoded_bytes())),
        "Give --payload a file, or - for standard input.",
    ))
}

/// Entries are printed as they come, so that their number does not matter.
async fn list(
    connector: &Connector,
    choice: &Choice,
    detail: Detail,
    json: bool,
) -> Result<Exit, CommandError> {
    let (mut written, mut separator) = (Ok(true), "[\n");
    let show = |entry: &StoredLetter| {
        written = print(&if json {
            format!("{}{}", std::mem::replace(&mut separator, ",\n"), views::letter(entry, usize::MAX))
        } else {
            describe(entry)
        });
        matches!(written, Ok(true))
    };
    let count = operations::visit(connector, choice, detail, show).await?;
    written?;
    if json {
        print(if count == 0 { "[]\n" } else { "\n]\n" })?;
    } else {
        print_stderr(&format!("{}\n", counted(count, "dead letter")));
    }
    Ok(if count == 0 && detail == Detail::WaitingWhole { Exit::Failed } else { Exit::Done })
}

fn describe(StoredLetter { letter, bytes, stage, .. }: &StoredLetter) -> String {
    let show = |bytes: &Option<Vec<u8>>| bytes.as_deref().map_or("(null)".into(), printable);
    let cause = letter.cause.as_ref().map_or("held behind an earlier event of its entity".into(), |cause| {
        format!("bad: {}", printable(cause.as_bytes()))
    });
    let requested =
        if *stage == (Stage::Waiting { is_requested: true }) { " (a retry is asked for)" } else { "" };
    let cells: String = letter
        .shape
        .columns
        .iter()
        .zip(&letter.cells)
        .map(|(column, cell)| format!("  {}: {}\n", printable(column.name.as_bytes()), show(cell)))
        .collect();
    let (table, topic) = (
        printable(letter.shape.table.to_string().as_bytes()),
        show(&letter.entity.topic.clone().map(String::into_bytes)),
    );
    format!(
        "{}  {table}  id={}  topic={topic}  key={}  {}\n  {cause}{requested}\n{cells}",
        letter.position,
        show(&letter.id),
        show(&letter.entity.key),
        format_bytes(*bytes)
    )
}
