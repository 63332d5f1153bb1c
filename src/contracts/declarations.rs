//! Loads the TOML files in which consumers declare the fields that they read.

use std::path::{Path, PathBuf};

use outfall_contract::readers::{Reader, pointer};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use toml::de::DeTable;

use crate::config::Environment;
use crate::config::section::{Document, Section};
use crate::support::files::read_text;

/// A reader, and the contracts that it reads. Several contracts can share one folder of declarations.
pub struct Declaration {
    pub reader: Reader,
    /// `None` matches every topic.
    pub topic: Option<String>,
    /// `None` matches every event type.
    pub event_type: Option<String>,
}

impl Declaration {
    /// Whether the declaration applies to the contract for this topic and event type. A contract that has no
    /// event type covers the whole topic, so it matches a declaration of any type.
    pub fn applies_to(&self, topic: &str, event_type: Option<&str>) -> bool {
        let topic_matches = self.topic.as_deref().is_none_or(|declared| declared == topic);
        let type_matches = match (self.event_type.as_deref(), event_type) {
            (Some(declared), Some(event_type)) => declared == event_type,
            _ => true,
        };
        topic_matches && type_matches
    }
}

/// Loads each file that is usable, and adds every problem to `problems`.
pub fn load(files: &[PathBuf], problems: &mut Vec<Fault>) -> Vec<Declaration> {
    let mut declarations = Vec::new();
    for path in files {
        match load_file(path, problems) {
            Ok(declaration) => declarations.extend(declaration),
            Err(fault) => problems.push(fault),
        }
    }
    declarations
}

/// Fails if the file as a whole cannot be used. Problems with its keys are added to `problems`, and the result
/// is `None` if a required key is among them.
fn load_file(path: &Path, problems: &mut Vec<Fault>) -> Result<Option<Declaration>, Fault> {
    let file = printable(path.as_os_str().as_encoded_bytes());
    let fault = |why: &str| {
        let fix = "Write it like: service = \"billing\", and on the next line: reads = [\"/amount\"]";
        Fault::new(Code::File, format!("{file} {why}"), fix)
    };
    let text = read_text(path).map_err(|why| fault(&why))?;
    let table = DeTable::parse(&text)
        .map_err(|error| fault(&format!("is not TOML: {}", printable(error.message().as_bytes()))))?;
    // Other teams write these files, so they must not be able to read this process's variables or files.
    if text.contains("${") {
        return Err(fault("contains ${...}, which is not allowed in a declaration"));
    }
    let defaults = Default::default();
    let environment = Environment::for_api(&defaults);
    let document = Document {
        file: &file,
        text: &text,
        origins: &[],
        environment: &environment,
        problems: Default::default(),
    };
    let declaration = parse(Section::new(&document, String::new(), 0, table.get_ref()), &file);
    problems.extend(document.problems.take().into_iter().map(|(_, fault)| fault));
    Ok(declaration)
}

fn parse(mut section: Section<'_>, file: &str) -> Option<Declaration> {
    let service = section.require("service", "service = \"billing\"").and_then(|field| field.text());
    let optional = section.list("optional");
    let reads = match optional {
        Some(_) => Some(section.list("reads").unwrap_or_default()),
        None => section.require("reads", "reads = [\"/amount\"]").and_then(|field| field.list()),
    };
    let owner = section.get("owner").and_then(|field| field.text());
    let topic = section.get("topic").and_then(|field| field.text());
    let event_type = section.get("type").and_then(|field| field.text());
    section.finish();
    let optional = Vec::from_iter(optional.iter().flatten().map(|path| pointer(path)));
    let mut reads = Vec::from_iter(reads?.iter().map(|path| pointer(path)));
    reads.retain(|path| !optional.contains(path));
    reads.extend(optional.iter().cloned());
    let reader = Reader { service: service?, owner, reads, optional, file: file.to_owned() };
    Some(Declaration { reader, topic, event_type })
}
