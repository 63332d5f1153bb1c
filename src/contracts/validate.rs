//! `outfall contracts validate`, which checks sample payloads as the connector would, and needs no server.

use std::io::Read;
use std::path::{Path, PathBuf};

use outfall_contract::{Contract, Contracts};
use outfall_core::capture::BadRow;
use outfall_core::fault::{Code, Fault};
use outfall_core::json::{Violation, not_json};
use outfall_core::text::{counted, format_bytes, printable, quoted};
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::arguments::{ContractSelection, Validate};
use crate::cli::output::{CommandError, Exit, print, print_json};

const MAX_FILE_BYTES: u64 = 256 << 20;
const STANDARD_INPUT: &str = "-";

/// A payload that would be a bad event.
#[derive(Serialize)]
struct Failure {
    file: String,
    /// The line on which the payload starts.
    line: usize,
    /// A JSON pointer to the invalid value.
    path: String,
    problem: String,
}

pub fn run(contracts: &Contracts, arguments: &Validate) -> Result<Exit, CommandError> {
    let contract = select(contracts, &arguments.selection)?;
    let standard_input = [PathBuf::from(STANDARD_INPUT)];
    let files = if arguments.files.is_empty() { &standard_input[..] } else { &arguments.files };
    let mut payloads = 0;
    let mut failures = Vec::new();
    for path in files {
        let is_standard_input = path == Path::new(STANDARD_INPUT);
        let file = if is_standard_input {
            "standard input".into()
        } else {
            printable(path.as_os_str().as_encoded_bytes())
        };
        let text = read(path).map_err(|why| {
            Fault::new(
                Code::File,
                format!("{file} {why}"),
                "Give one or more JSON payloads, such as one on each line.",
            )
        })?;
        for (line, payload) in payloads_in(&text) {
            payloads += 1;
            let outcome =
                payload.and_then(|payload| contract.schema.encode(payload.as_bytes(), &mut Vec::new()));
            if let Err(violation) = outcome {
                let problem = violation.to_string();
                failures.push(Failure { file: file.clone(), line, path: violation.path, problem });
            }
        }
    }
    if arguments.json {
        let Contract { topic, event_type, .. } = contract;
        print_json(
            &json!({ "topic": topic, "type": event_type, "payloads": payloads, "failures": failures }),
        )?;
    } else {
        for Failure { file, line, problem, .. } in &failures {
            print(&format!("{file}, line {line}: {problem}\n"))?;
        }
        let outcome = if failures.is_empty() { "ok".into() } else { format!("{} invalid", failures.len()) };
        print(&format!("{contract}: {}, {outcome}\n", counted(payloads, "payload")))?;
    }
    Ok(if failures.is_empty() { Exit::Done } else { Exit::Failed })
}

/// Finds the one contract that the flags mean. A type that no contract covers is a failure, because the command
/// would otherwise pass a producer that has misspelled it.
fn select<'a>(contracts: &'a Contracts, selection: &ContractSelection) -> Result<&'a Contract, Fault> {
    let is_on_topic =
        |contract: &&Contract| selection.topic.as_ref().is_none_or(|topic| *topic == contract.topic);
    let on_topic = Vec::from_iter(contracts.0.iter().filter(is_on_topic));
    let of_type = |event_type: Option<&String>| {
        Vec::from_iter(on_topic.iter().copied().filter(|contract| contract.event_type.as_ref() == event_type))
    };
    let matching = match &selection.event_type {
        Some(event_type) => {
            Some(of_type(Some(event_type))).filter(|it| !it.is_empty()).unwrap_or_else(|| of_type(None))
        }
        None if selection.topic.is_some() && !of_type(None).is_empty() => of_type(None),
        None => on_topic.clone(),
    };
    let list = |contracts: &[&Contract]| Vec::from_iter(contracts.iter().map(ToString::to_string)).join(", ");
    match matching[..] {
        [contract] => Ok(contract),
        [] => {
            let event_type = selection.event_type.as_deref().map(str::as_bytes);
            let cause = match on_topic
                .first()
                .map(|first| contracts.check_unchecked(first.topic.as_bytes(), event_type))
            {
                Some(Err(BadRow(cause))) => cause,
                Some(Ok(())) => {
                    format!("no contract covers the type {}", quoted(event_type.unwrap_or_default()))
                }
                None => format!(
                    "the topic {} has no contract",
                    quoted(selection.topic.as_deref().unwrap_or_default())
                ),
            };
            let fix = format!(
                "Name one of these, or add a [[contract]]: {}.",
                list(&Vec::from_iter(contracts.0.iter()))
            );
            Err(Fault::new(Code::Contract, cause, fix))
        }
        _ => {
            let cause = format!("several contracts could be meant: {}", list(&matching));
            Err(Fault::new(Code::File, cause, "Choose one with --type or --topic."))
        }
    }
}

/// Reads UTF-8, or UTF-16 with a byte order mark. The error completes a sentence that starts with the file's name.
fn read(path: &Path) -> Result<String, String> {
    let cannot_read = |error: std::io::Error| format!("cannot be read ({})", error.kind());
    let input: Box<dyn Read> = if path == Path::new(STANDARD_INPUT) {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).map_err(cannot_read)?)
    };
    let mut bytes = Vec::new();
    input.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(cannot_read)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("is larger than {}", format_bytes(MAX_FILE_BYTES)));
    }
    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err("is not text in UTF-8 or UTF-16".into());
    }
    // An empty input must not pass, because it usually means that the program which writes the samples has failed.
    if text.trim().is_empty() {
        return Err("holds no payload".into());
    }
    Ok(text.into_owned())
}

/// Splits text into its JSON values, each with the line on which it starts. A syntax error is the last entry.
fn payloads_in(text: &str) -> Vec<(usize, Result<&str, Violation>)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut payloads = Vec::new();
    let mut line = 1;
    let mut counted_to = 0;
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted_to..start].matches('\n').count();
        counted_to = start;
        match values.next() {
            Some(Ok(value)) => payloads.push((line, Ok(value.get()))),
            Some(Err(error)) => {
                payloads.push((line, Err(not_json(&error))));
                return payloads;
            }
            None => return payloads,
        }
    }
}
