//! `outfall contracts diff`, which compares a new schema file with earlier versions of it.

use std::path::{Path, PathBuf};

use outfall_contract::compare::{
    DeploymentOrder, Difference, Verdict, compare, report_changed_defaults, strictest_level,
};
use outfall_contract::{Level, Schema};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};
use serde_json::{Value, json};

use super::schema_files;
use crate::cli::output::{CommandError, Exit, print, print_json};

/// The result of comparing the new schema with each earlier version.
struct Diff<'a> {
    level: Level,
    /// The files of the earlier versions, in the same order as `differences`.
    old_files: &'a [PathBuf],
    differences: Vec<Difference>,
    /// The strictest level that the change passes, apart from `NONE`.
    passing_level: Option<Level>,
}

/// `files` has the oldest version first, and the new schema last.
pub fn run(
    files: &[PathBuf],
    level: Level,
    message: Option<&str>,
    as_json: bool,
) -> Result<Exit, CommandError> {
    let schemas = load_versions(files, message)?;
    let Some((new, old_schemas)) = schemas.split_last() else { return Ok(Exit::WrongInput) };
    let mut differences = Vec::new();
    for (index, old) in old_schemas.iter().enumerate() {
        differences.push(compare(old, new, index + 1 == old_schemas.len()));
    }
    report_changed_defaults(differences.iter_mut().rev());
    let passing_level = strictest_level(differences.iter().rev());
    // A level that is not transitive only covers the latest version. Silent changes count for every version,
    // because old events stay in the topic.
    if !level.transitive {
        for difference in differences.iter_mut().rev().skip(1) {
            difference.backward.clear();
            difference.forward.clear();
        }
    }
    let diff = Diff { level, old_files: &files[..old_schemas.len()], differences, passing_level };
    if as_json {
        print_json(&diff.to_json())?;
    } else {
        print(&diff.to_text())?;
    }
    Ok(if diff.verdict() == Verdict::Compatible && !diff.changes_meaning() {
        Exit::Done
    } else {
        Exit::Failed
    })
}

/// Loads each file. Unless `message` is given, each `.proto` file uses the message that comes first in the
/// oldest file, or its own first message if it does not have that one.
fn load_versions(files: &[PathBuf], message: Option<&str>) -> Result<Vec<Schema>, Fault> {
    let mut schemas = Vec::new();
    let mut compared_message = message.map(str::to_owned);
    for path in files {
        let schema = schema_files::load_schema(path, message).map_err(|why| {
            let cause = format!("the schema {} cannot be used: {why}", quoted(file_name(path)));
            Fault::new(Code::File, cause, "Correct it.")
        })?;
        let name =
            compared_message.get_or_insert_with(|| schema.record_name().unwrap_or_default().to_owned());
        schemas.push(schema.with_message_named(name).unwrap_or(schema));
    }
    Ok(schemas)
}

fn file_name(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

impl Diff<'_> {
    fn verdict(&self) -> Verdict {
        let verdicts = self.differences.iter().map(|difference| difference.verdict(self.level));
        verdicts.max().unwrap_or(Verdict::Compatible)
    }

    fn changes_meaning(&self) -> bool {
        self.differences.iter().any(Difference::changes_meaning)
    }

    fn to_json(&self) -> Value {
        let mut against = Vec::new();
        for (path, Difference { backward, forward, silent, .. }) in
            self.old_files.iter().zip(&self.differences)
        {
            let file = file_name(path);
            against.push(json!({ "file": file, "backward": backward, "forward": forward, "silent": silent }));
        }
        json!({
            "level": self.level.name(),
            "verdict": self.verdict(),
            "passes": self.passing_level.unwrap_or(Level::NONE).name(),
            "changes_meaning": self.changes_meaning(),
            "deployment": DeploymentOrder::of(&self.differences).name(),
            "against": against,
        })
    }

    fn to_text(&self) -> String {
        let mut text = String::new();
        for (path, difference) in self.old_files.iter().zip(&self.differences) {
            for (heading, findings) in [
                ("The new schema may not read the events of", &difference.backward),
                ("The new events may not be read by", &difference.forward),
                ("A meaning changes silently since", &difference.silent),
            ] {
                if !findings.is_empty() {
                    text += &format!("{heading} {}:\n", file_name(path));
                }
                for finding in findings {
                    text += &format!("  {finding}\n");
                }
            }
        }
        let verdict = match self.verdict() {
            Verdict::Compatible => "compatible",
            Verdict::CannotTell => "cannot tell",
            Verdict::Incompatible => "incompatible",
        };
        let meaning = if self.changes_meaning() {
            ", and a reader would get a wrong value without an error"
        } else {
            ""
        };
        let advice = DeploymentOrder::of(&self.differences).advice();
        text += &format!("{}: {verdict}{meaning}. {advice}\n", self.level.name());
        if let Some(level) = self.passing_level
            && self.verdict() != Verdict::Compatible
            && !self.changes_meaning()
        {
            text += &format!("The strictest level that the change passes is {}.\n", level.name());
        }
        text
    }
}
