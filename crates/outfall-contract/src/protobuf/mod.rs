//! Protobuf: a `.proto` file, compiled without `protoc`, and one of its messages.

mod encode;
mod model;

use outfall_core::json::{Json, MAX_DEPTH, Violation};
use outfall_core::text::{nearest, printable, quoted};
use prost_reflect::prost::Message as _;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use crate::model::Model;
use crate::schema::DocumentCollector;

pub struct Message {
    descriptor: MessageDescriptor,
    /// Its place among the file's messages, level by level.
    pub path: Vec<usize>,
}

#[derive(Default)]
struct Files(Vec<File>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        self.0
            .iter()
            .find(|file| file.name() == name)
            .cloned()
            .ok_or_else(|| protox::Error::file_not_found(name))
    }
}

pub fn parse(text: &str, shelf: &mut DocumentCollector<'_>) -> Result<Message, String> {
    let (name, mut files, mut resolver) =
        (shelf.current().to_owned(), Files::default(), ChainFileResolver::new());
    gather(text, shelf, &mut files)?;
    resolver.add(GoogleFileResolver::new());
    resolver.add(files);
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    compiler.open_file(&name).map_err(complaint)?;
    let first = compiler.descriptor_pool().get_file_by_name(&name).and_then(|file| file.messages().next());
    Ok(Message { descriptor: first.ok_or("it has no message")?, path: vec![0] })
}

/// Only the debug form has the line.
fn complaint(error: protox::Error) -> String {
    printable(format!("{error:?}").as_bytes())
}

fn gather(text: &str, shelf: &mut DocumentCollector<'_>, files: &mut Files) -> Result<(), String> {
    if depth_of(text) > MAX_DEPTH {
        return Err(format!("it nests deeper than {MAX_DEPTH} levels"));
    }
    let file = File::from_source(shelf.current(), text).map_err(complaint)?;
    for import in &file.file_descriptor_proto().dependency {
        if GoogleFileResolver::new().open_file(import).is_err() && !shelf.refer(import, import) {
            gather(&shelf.open(import)?, shelf, files)?;
            shelf.close();
            shelf.refer(import, import);
        }
    }
    files.0.push(file);
    Ok(())
}

/// The parser recurses without a limit of its own.
fn depth_of(mut text: &str) -> usize {
    let (mut depth, mut deepest) = (0usize, 0);
    while let Some(at) = text.find(['{', '}', '<', '>', '[', ']', '"', '\'', '/']) {
        let (mark, rest) = (&text[at..=at], &text[at + 1..]);
        let after =
            |end: &str| rest.get(1..).and_then(|rest| rest.split_once(end)).map_or("", |(_, after)| after);
        text = match mark {
            "/" if rest.starts_with('/') => after("\n"),
            "/" if rest.starts_with('*') => after("*/"),
            "\"" | "'" => {
                let mut is_escaped = false;
                let end = rest.find(|c| {
                    !std::mem::replace(&mut is_escaped, false) && {
                        is_escaped = c == '\\';
                        mark.starts_with(c)
                    }
                });
                end.map_or("", |end| &rest[end + 1..])
            }
            _ => rest,
        };
        depth = (depth + usize::from("{<[".contains(mark))).saturating_sub(usize::from("}>]".contains(mark)));
        deepest = deepest.max(depth);
    }
    deepest
}

impl Message {
    pub fn name(&self) -> &str {
        self.descriptor.full_name()
    }

    /// Every message of the file. The entries of maps are none, since the file does not declare them.
    fn all(&self) -> Vec<Message> {
        let number = |above: &[usize], messages: &mut dyn Iterator<Item = MessageDescriptor>| {
            let declared = messages.filter(|message| !message.is_map_entry()).enumerate();
            Vec::from_iter(
                declared.map(|(at, descriptor)| Message { descriptor, path: [above, &[at]].concat() }),
            )
        };
        let (mut all, mut next) = (number(&[], &mut self.descriptor.parent_file().messages()), 0);
        while let Some(Message { descriptor, path }) = all.get(next) {
            let nested = number(path, &mut descriptor.child_messages());
            all.extend(nested);
            next += 1;
        }
        all
    }

    pub fn sibling(&self, choice: Result<&str, &[usize]>) -> Result<Message, String> {
        let (mut all, package) = (self.all(), self.descriptor.package_name());
        let is_it = |message: &Message| match choice {
            Ok(name) => message.name() == name || message.name() == format!("{package}.{name}"),
            Err(path) => message.path == path,
        };
        let Some(at) = all.iter().position(is_it) else {
            let (name, names) =
                (choice.unwrap_or_default(), all.iter().map(|message| message.descriptor.name()));
            let hint = nearest(name, names).map(|near| format!(", but one called {}", quoted(near)));
            return Err(format!("it has no message {}{}", quoted(name), hint.unwrap_or_default()));
        };
        Ok(all.swap_remove(at))
    }

    pub fn model(&self) -> Model {
        Model {
            declared: self.all().iter().map(|message| message.name().to_owned()).collect(),
            ..model::of(&self.descriptor)
        }
    }

    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
        encode::message(&self.descriptor, Json::parse(payload)?)?
            .encode(out)
            .map_err(|_| Violation::new("is too large"))
    }

    /// By way of a `Value`, which sorts the entries of maps.
    pub fn decode(&self, body: &[u8]) -> Option<String> {
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false)
            .stringify_64_bit_integers(false);
        let message = DynamicMessage::decode(self.descriptor.clone(), body).ok()?;
        let mut value = message.serialize_with_options(serde_json::value::Serializer, &options).ok()?;
        value.sort_all_objects();
        Some(value.to_string())
    }
}
