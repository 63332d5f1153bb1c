//! Schema files and readers' declarations on disk.

use std::path::{Path, PathBuf};

use outfall_contract::readers::{Reader, pointer};
use outfall_contract::{Format, Schema};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use toml::de::DeTable;

use crate::config::Environment;
use crate::config::section::{Document, Section};
use crate::support::files::read_text;

/// A reader, and which of the contracts that share its folder it reads. What is left out matches all.
pub struct Declaration {
    pub reader: Reader,
    pub topic: Option<String>,
    pub event_type: Option<String>,
}

/// The error completes "the schema cannot be used: ...".
pub fn schema(path: &Path, message: Option<&str>) -> Result<Schema, String> {
    let is_its = |(_, _, extension): &(Format, &str, &str)| {
        path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    };
    let (format, ..) =
        Format::ALL.into_iter().find(is_its).ok_or("its name must end in .avsc, .json or .proto")?;
    let text = read_text(path).map_err(|why| format!("it {why}"))?;
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let source = |name: &str| match format {
        Format::Avro => {
            let short = name.rsplit('.').next().unwrap_or(name);
            let files = [name, short, &short.to_lowercase()].map(|stem| format!("{stem}.avsc"));
            let file = files.iter().find(|file| folder.join(file).exists());
            read_within(
                folder,
                file.ok_or(format!("it does not define, and there is no {short}.avsc beside it"))?,
            )
        }
        _ => read_within(folder, name),
    };
    let schema =
        Schema::parse(format, &path.file_name().unwrap_or_default().to_string_lossy(), &text, &source)?;
    message.map(|name| schema.with_message(Ok(name))).unwrap_or(Ok(schema))
}

/// Links are followed first, so that none leads out.
fn read_within(folder: &Path, name: &str) -> Result<String, String> {
    let is_plain = Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)));
    match (folder.canonicalize(), folder.join(name).canonicalize()) {
        (Ok(folder), Ok(path)) if is_plain && path.starts_with(&folder) && path.is_file() => read_text(&path),
        _ => Err("is no file within the schema's folder".into()),
    }
}

/// Each problem is added to `problems`.
pub fn declarations(files: &[PathBuf], problems: &mut Vec<Fault>) -> Vec<Declaration> {
    let read = |path: &PathBuf| {
        let file = printable(path.as_os_str().as_encoded_bytes());
        let form = "Write it like: service = \"billing\", and on the next line: reads = [\"/amount\"]";
        let mut refuse = |why: &str| problems.push(Fault::new(Code::File, format!("{file} {why}"), form));
        let text = read_text(path).map_err(|why| refuse(&why)).ok()?;
        let table = DeTable::parse(&text)
            .map_err(|error| refuse(&format!("is not TOML: {}", printable(error.message().as_bytes()))))
            .ok()?;
        // Other teams write these, so they get none of this process's variables or files.
        if text.contains("${") {
            refuse("holds ${...}, which a declaration may not");
            return None;
        }
        let defaults = Default::default();
        let environment = Environment::of_api(&defaults);
        let document = Document {
            file: &file,
            text: &text,
            origins: &[],
            environment: &environment,
            problems: Default::default(),
        };
        let mut top = Section::new(&document, String::new(), 0, table.get_ref());
        let service = top.require("service", "service = \"billing\"").and_then(|field| field.text());
        let reads = top.require("reads", "reads = [\"/amount\"]").and_then(|field| field.list());
        let [owner, topic, event_type] =
            ["owner", "topic", "type"].map(|key| top.get(key).and_then(|field| field.text()));
        top.finish();
        problems.extend(document.problems.take().into_iter().map(|(_, fault)| fault));
        let reads = reads?.iter().map(|typed| pointer(typed)).collect();
        Some(Declaration {
            reader: Reader { service: service?, owner, reads, file: file.clone() },
            topic,
            event_type,
        })
    };
    files.iter().filter_map(read).collect()
}
