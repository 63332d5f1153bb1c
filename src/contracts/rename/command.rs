//! Runs `outfall contracts rename`: writes the next schema if nothing blocks it, and prints the outcome.

use std::io::Write;
use std::path::Path;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{quoted, shell_word};
use serde_json::json;

use super::field::{self, RenamedField};
use super::steps::{NextStep, Planner, Step};
use crate::cli::output::{CommandError, Exit, print, print_json};
use crate::config::{Connector, WorkerSettings};
use crate::contracts::arguments::Rename;

pub async fn run(
    connector: &Connector,
    arguments: &Rename,
    settings: &WorkerSettings,
) -> Result<Exit, CommandError> {
    let Some(field) = field::find(&connector.contracts, arguments)? else {
        if arguments.json {
            print_json(&json!({ "step": null, "blockers": [], "written": null }))?;
        } else {
            let old = quoted(&arguments.old);
            print(&format!(
                "The rename is finished: the schema has {}, and not {old}.\n",
                quoted(&arguments.new)
            ))?;
        }
        return Ok(Exit::Done);
    };
    let planner = Planner { connector, path: &arguments.path, settings, field: &field, rows: arguments.rows };
    let mut next = planner.next_step().await?;
    for blocker in &mut next.blockers {
        blocker.fix = blocker.fix.replace(Fault::FILE, &shell_word(&connector.file));
    }
    let text_to_write = next.text.as_ref().filter(|_| !arguments.dry_run);
    if let Some(text) = text_to_write {
        replace_file(&field.file, text).map_err(|error| {
            let cause = format!("{} cannot be written ({})", field.file_name(), error.kind());
            Fault::new(
                Code::File,
                cause,
                "Run the command on a copy of the files that you can edit, and deploy that.",
            )
        })?;
    }
    if arguments.json {
        let written = text_to_write.map(|_| field.file_name());
        print_json(&json!({ "step": next.step, "blockers": next.blockers, "written": written }))?;
    } else {
        print(&describe(&field, &next, arguments.dry_run))?;
    }
    Ok(if next.blockers.is_empty() { Exit::Done } else { Exit::Failed })
}

fn describe(field: &RenamedField<'_>, next: &NextStep, is_dry_run: bool) -> String {
    let mut text = String::new();
    for field_use in &field.uses {
        let paths = Vec::from_iter(field_use.places.iter().map(|place| quoted(place.old_path())));
        text += &format!("{}: renaming {}\n", field_use.contract, paths.join(", "));
    }
    text += &format!("{}\n", next.step.title(&field.rename));
    for blocker in &next.blockers {
        text += &format!("  blocked: {}\n    fix: {}\n", blocker.cause, blocker.fix);
    }
    if next.text.is_none() {
        return text;
    }
    if is_dry_run {
        return text
            + &format!(
                "  Nothing blocks it. Without --dry-run, the command writes {}.\n",
                field.file_name()
            );
    }
    text += &format!("  wrote {}\n", field.file_name());
    let following = match next.step {
        Step::AddNew => Step::MoveReaders,
        Step::RelaxOld => Step::MoveProducer,
        _ => return text + "The rename is finished once the connector has that file.\n",
    };
    text + &format!("Once the connector has that file, go on with {}.\n", following.title(&field.rename))
}

/// Replaces the file in one step, so that a running connector never reads half of it. The file keeps its permissions
/// and its line endings, and a symbolic link to it stays a link.
fn replace_file(path: &Path, text: &str) -> std::io::Result<()> {
    let path = path.canonicalize()?;
    let has_windows_lines = std::fs::read(&path)?.contains(&b'\r');
    let text = if has_windows_lines { text.replace('\n', "\r\n") } else { text.to_owned() };
    let mut temporary = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().set_permissions(path.metadata()?.permissions())?;
    temporary.as_file().sync_all()?;
    temporary.persist(&path)?;
    Ok(())
}
