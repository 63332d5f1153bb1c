//! `outfall contracts`.

use std::path::{Path, PathBuf};

use outfall_contract::compare::{self, Difference, Finding, Verdict};
use outfall_contract::{Level, readers};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, quoted};
use serde_json::json;

use super::arguments::Contracts;
use super::operations::{self, Report};
use super::schema_files;
use crate::cli::files::{load_one, read_offline, read_one};
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr, problem};
use crate::config::{self, Connector, WorkerSettings};

pub async fn run(command: Contracts, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        Contracts::Check { path, rows, json } => {
            let connector = if rows > 0 {
                load_one(&path, settings).await?
            } else {
                load_for_registry(&path, settings)?.into()
            };
            let mut reports = review(&connector, false)?;
            if rows > 0 {
                let hint = |fault: Fault| Fault {
                    fix: format!("{} With --rows 0 no database is needed.", fault.fix),
                    ..fault
                };
                operations::try_rows(&connector, rows, &mut reports).await.map_err(hint)?;
            }
            report(&connector, reports, json)
        }
        Contracts::Register { path, json } => {
            let connector = load_for_registry(&path, settings)?;
            if connector.registry.is_none() {
                return Err(Fault::new(
                    Code::File,
                    format!("{} names no registry", connector.file),
                    "Add [registry] with its `url`.",
                )
                .into());
            }
            report(&connector, review(&connector, true)?, json)
        }
        Contracts::Diff { files, level, message, json } => diff(&files, level, message, json),
        Contracts::Readers { path, field, json } => {
            list_readers(&read_offline(&path, settings)?, field.as_deref(), json)
        }
        Contracts::Asyncapi { path } => {
            print_json(&operations::asyncapi(&read_offline(&path, settings)?)).map(|_| Exit::Done)
        }
    }
}

/// A pipeline has the registry's login, and seldom the database's.
fn load_for_registry(path: &Path, settings: &WorkerSettings) -> Result<Connector, CommandError> {
    let connector = read_offline(path, settings)?;
    let lacks_name = connector
        .contracts
        .0
        .iter()
        .flat_map(|it| &it.subject)
        .any(|subject| subject.contains(config::STAND_IN));
    if lacks_name || connector.registry.as_ref().is_some_and(|registry| registry.mentions(config::STAND_IN)) {
        read_one(path, settings)
    } else {
        Ok(connector)
    }
}

fn review(connector: &Connector, registers: bool) -> Result<Vec<Report>, Fault> {
    match connector.contracts.0.is_empty() {
        true => Err(Fault::new(
            Code::File,
            format!("{} has no contract", connector.file),
            "Add a [[contract]] with its `topic` and `schema`.",
        )),
        false => operations::review(connector, registers),
    }
}

fn report(connector: &Connector, mut reports: Vec<Report>, is_json: bool) -> Result<Exit, CommandError> {
    for fault in reports.iter_mut().flat_map(|report| &mut report.review.problems) {
        *fault = fault.clone().for_file(&connector.file);
    }
    let describe = |(Report { subject, review, rows, .. }, contract): (&Report, _)| {
        let verdict = if review.problems.is_empty() {
            "ok".into()
        } else {
            counted(review.problems.len() as u64, "problem")
        };
        let standing = review
            .version
            .zip(review.id)
            .map_or("not registered".into(), |(version, id)| format!("version {version}, id {id}"));
        let mut lines = vec![format!("{contract}: {verdict}\n")];
        lines.extend(subject.as_ref().map(|subject| {
            format!(
                "  subject {}, {}: {standing}\n",
                quoted(subject),
                review.level.unwrap_or("level unknown")
            )
        }));
        lines.extend(rows.map(|rows| format!("  tried on {}\n", counted(rows, "recent row"))));
        lines.extend(
            review.deployment.filter(|_| review.problems.is_empty()).map(|advice| format!("  {advice}\n")),
        );
        lines.extend(review.problems.iter().map(|fault| problem("problem", fault)));
        lines.extend(review.warnings.iter().map(|warning| format!("warning: {warning}\n")));
        lines.concat()
    };
    if is_json {
        print_json(&reports)
    } else {
        print(&String::from_iter(reports.iter().zip(&*connector.contracts.0).map(describe)))
    }?;
    Ok(if reports.iter().all(|report| report.review.problems.is_empty()) { Exit::Done } else { Exit::Failed })
}

fn diff(
    files: &[PathBuf],
    level: Level,
    mut message: Option<String>,
    is_json: bool,
) -> Result<Exit, CommandError> {
    let (names, mut schemas) =
        (Vec::from_iter(files.iter().map(|path| printable(path.as_os_str().as_encoded_bytes()))), Vec::new());
    let is_chosen = message.is_some();
    for (path, name) in files.iter().zip(&names) {
        let schema = schema_files::schema(path, message.as_deref().filter(|_| is_chosen)).map_err(|why| {
            Fault::new(
                Code::File,
                format!("the schema {} cannot be used: {why}", quoted(name)),
                "Correct it.",
            )
        })?;
        let followed = message.get_or_insert_with(|| schema.record_name().unwrap_or_default().to_owned());
        schemas.push(schema.with_message(Ok(followed)).unwrap_or(schema));
    }
    let Some((new, olds)) = schemas.split_last() else { return Ok(Exit::WrongInput) };
    let compare = |(at, old)| match compare::compare(old, new, at + 1 == olds.len()) {
        all if level.transitive || at + 1 == olds.len() => all,
        Difference { silent, .. } => Difference { silent, ..Difference::default() },
    };
    let differences = Vec::from_iter(olds.iter().enumerate().map(compare));
    let verdict =
        differences.iter().map(|difference| difference.verdict(level)).max().unwrap_or(Verdict::Compatible);
    let (is_silent, (order, advice)) =
        (differences.iter().any(|one| !one.silent.is_empty()), compare::deployment(&differences));
    if is_json {
        let against = |(difference, file): (&Difference, _)| json!({ "file": file, "backward": difference.backward, "forward": difference.forward, "silent": difference.silent });
        let against = Vec::from_iter(differences.iter().zip(&names).map(against));
        print_json(
            &json!({ "level": level.name(), "verdict": verdict, "changes_meaning": is_silent, "deployment": order, "against": against }),
        )?;
    } else {
        let mut text = String::new();
        for (Difference { backward, forward, silent }, name) in differences.iter().zip(&names) {
            let headings = [
                "The new schema may not read the events of",
                "The new events may not be read by",
                "A meaning changes silently since",
            ];
            for (heading, findings) in headings
                .into_iter()
                .zip([backward, forward, silent])
                .filter(|(_, findings)| !findings.is_empty())
            {
                text += &format!(
                    "{heading} {name}:\n{}",
                    String::from_iter(findings.iter().map(|finding: &Finding| format!("  {finding}\n")))
                );
            }
        }
        let word = ["compatible", "cannot tell", "incompatible"][verdict as usize];
        print(&format!(
            "{text}{}: {word}{}. {advice}\n",
            level.name(),
            if is_silent { ", and a meaning changes" } else { "" }
        ))?;
    }
    Ok(if verdict == Verdict::Compatible && !is_silent { Exit::Done } else { Exit::Failed })
}

fn list_readers(connector: &Connector, field: Option<&str>, is_json: bool) -> Result<Exit, CommandError> {
    let wanted = readers::pointer(field.unwrap_or_default());
    let all = connector
        .contracts
        .0
        .iter()
        .flat_map(|contract| contract.readers.iter().map(move |reader| (contract, reader)));
    let found = Vec::from_iter(all.filter(|(_, reader)| {
        field.is_none() || reader.reads.iter().any(|path| readers::overlap(path, &wanted))
    }));
    // A slip would otherwise read as leave to remove the field.
    if found.is_empty()
        && !connector.contracts.0.iter().any(|contract| readers::has_field(&contract.schema, &wanted))
    {
        let cause = format!("no contract of {} has the field {}", connector.file, quoted(&wanted));
        return Err(Fault::new(Code::NotFound, cause, "Give its whole path, as in /sum/amount.").into());
    }
    if is_json {
        let entry = |(contract, reader): &(&outfall_contract::Contract, &readers::Reader)| {
            let mut entry = json!(reader);
            (entry["topic"], entry["type"]) = (json!(contract.topic), json!(contract.event_type));
            entry
        };
        return print_json(&Vec::from_iter(found.iter().map(entry))).map(|_| Exit::Done);
    }
    for (contract, reader) in &found {
        let paths = Vec::from_iter(reader.reads.iter().map(|path| if path.is_empty() { "/" } else { path }));
        print(&format!("{contract}: {reader} reads {}\n", printable(paths.join(", ").as_bytes())))?;
    }
    print_stderr(&format!("{}\n", counted(found.len() as u64, "reader")));
    Ok(Exit::Done)
}
