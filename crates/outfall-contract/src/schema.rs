//! A schema of any format, with the files that it refers to.

use std::borrow::Cow;
use std::fmt;

use outfall_core::json::{Violation, check_limits};
use outfall_core::text::quoted;
use serde_json::Value;

use crate::avro::{self, parse};
use crate::model::Model;
use crate::{json_schema, protobuf};

const MAX_DOCUMENTS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Avro,
    Json,
    Protobuf,
}

/// Gives the text that a schema refers to by this name: an Avro type's, or a file's. An error completes "it ...".
pub type ReferenceResolver<'a> = &'a dyn Fn(&str) -> Result<String, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    pub name: String,
    pub text: String,
    /// Each with the name that this one knows it by. They are all earlier ones.
    pub references: Vec<(String, usize)>,
}

pub struct Schema {
    /// The schema itself is the last.
    pub documents: Vec<Document>,
    pub(super) model: Model,
    codec: Codec,
}

enum Codec {
    Avro(avro::Plan),
    Json(json_schema::Validator),
    Protobuf(protobuf::Message),
}

/// Collects a schema's documents as its parser comes upon them.
pub struct DocumentCollector<'a> {
    source: ReferenceResolver<'a>,
    pub documents: Vec<Document>,
    /// Those that are being read, the innermost last.
    open: Vec<Document>,
}

impl Format {
    pub const ALL: [(Format, &str, &str); 3] = [
        (Format::Avro, "AVRO", "avsc"),
        (Format::Json, "JSON", "json"),
        (Format::Protobuf, "PROTOBUF", "proto"),
    ];

    /// As a registry spells it.
    pub fn name(self) -> &'static str {
        Format::ALL[self as usize].1
    }
}

impl DocumentCollector<'_> {
    pub fn current(&self) -> &str {
        self.open.last().map_or("", |document| &document.name)
    }

    /// Notes that the current document refers to this one, if that has been read.
    pub fn refer(&mut self, spelt: &str, name: &str) -> bool {
        let Some(at) = self.documents.iter().position(|document| document.name == name) else { return false };
        if let Some(current) =
            self.open.last_mut().filter(|current| !current.references.contains(&(spelt.into(), at)))
        {
            current.references.push((spelt.into(), at));
        }
        true
    }

    /// Makes it the current one, until [`DocumentCollector::close`]. Returns its text.
    pub fn open(&mut self, name: &str) -> Result<String, String> {
        let refuse = |why: &str| format!("it refers to {}, which {why}", quoted(name));
        if self.open.iter().any(|document| document.name == name) {
            return Err(refuse("refers back to it, and no registry can hold such a circle"));
        } else if self.open.len() + self.documents.len() >= MAX_DOCUMENTS || self.open.len() > 16 {
            return Err(refuse("is one too many: a schema has at most 100 files, 16 deep"));
        }
        let text = (self.source)(name).map_err(|why| refuse(&why))?;
        self.open.push(Document { name: name.into(), text: text.clone(), references: Vec::new() });
        Ok(text)
    }

    pub fn close(&mut self) {
        self.documents.extend(self.open.pop());
    }

    /// The name of the file that `relative` leads to from the current one.
    pub fn resolve(&self, relative: &str) -> Option<String> {
        let mut parts: Vec<_> = self.current().split('/').collect();
        parts.pop();
        for part in relative.split('/') {
            match part {
                "." => {}
                ".." => drop(parts.pop()?),
                _ if part.is_empty() || part.contains([':', '\\']) => return None,
                _ => parts.push(part),
            }
        }
        Some(parts.join("/"))
    }
}

pub fn parse_json(text: &str) -> Result<Value, String> {
    check_limits(text.as_bytes()).map_err(|breach| format!("it {}", breach.rule))?;
    serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))
}

impl Schema {
    /// `name` is its file's, without a folder. For Protobuf it stands for the first message.
    pub fn parse(
        format: Format,
        name: &str,
        text: &str,
        source: ReferenceResolver<'_>,
    ) -> Result<Schema, String> {
        let root = Document { name: name.into(), text: text.into(), references: Vec::new() };
        let mut shelf = DocumentCollector { source, documents: Vec::new(), open: vec![root] };
        let parsed = match format {
            Format::Avro => parse::parse(text, &mut shelf).map(|(plan, model)| (Codec::Avro(plan), model)),
            Format::Json => {
                json_schema::parse(text, &mut shelf).map(|(check, model)| (Codec::Json(check), model))
            }
            Format::Protobuf => protobuf::parse(text, &mut shelf).map(|message| {
                let model = message.model();
                (Codec::Protobuf(message), model)
            }),
        };
        let (codec, model) = parsed.map_err(|why| match shelf.open.len() {
            ..=1 => why,
            _ => format!("in {}, {why}", quoted(shelf.current())),
        })?;
        shelf.close();
        Ok(Schema { documents: shelf.documents, model, codec })
    }

    /// Another message of a Protobuf file, by its name or by its place.
    pub fn with_message(&self, choice: Result<&str, &[usize]>) -> Result<Schema, String> {
        let Codec::Protobuf(first) = &self.codec else {
            return Err("only a .proto file has messages".into());
        };
        let message = first.sibling(choice)?;
        Ok(Schema {
            documents: self.documents.clone(),
            model: message.model(),
            codec: Codec::Protobuf(message),
        })
    }

    pub fn format(&self) -> Format {
        match self.codec {
            Codec::Avro(_) => Format::Avro,
            Codec::Json(_) => Format::Json,
            Codec::Protobuf(_) => Format::Protobuf,
        }
    }

    pub fn document(&self) -> &Document {
        self.documents.last().expect("a schema has its own document")
    }

    /// The record's or the message's full name, or the title.
    pub fn record_name(&self) -> Option<&str> {
        match &self.codec {
            Codec::Avro(plan) => plan.name.as_deref(),
            Codec::Json(validator) => validator.whole["title"].as_str(),
            Codec::Protobuf(message) => Some(message.name()),
        }
    }

    pub fn message_path(&self) -> &[usize] {
        if let Codec::Protobuf(message) = &self.codec { &message.path } else { &[] }
    }

    /// As one document, which is to stand at the JSON pointer `place`. Protobuf's imports are left as they are.
    pub(super) fn whole(&self, place: &str) -> Value {
        match &self.codec {
            Codec::Avro(plan) => plan.whole.clone(),
            Codec::Json(validator) => validator.placed_at(place),
            Codec::Protobuf(_) => self.document().text.clone().into(),
        }
    }

    /// Appends the body. After an error `out` may hold a part of it.
    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
        match &self.codec {
            Codec::Avro(plan) => plan.encode(payload, out),
            Codec::Json(validator) => validator.check(payload).map(|()| out.extend_from_slice(payload)),
            Codec::Protobuf(message) => message.encode(payload, out),
        }
    }

    /// As JSON. Equal values give equal text, whatever order a map's entries had. `None`: it is not of this schema.
    pub fn decode<'a>(&self, body: &'a [u8]) -> Option<Cow<'a, str>> {
        match &self.codec {
            Codec::Avro(plan) => plan.decode(body).map(Cow::from),
            Codec::Json(_) => str::from_utf8(body).ok().map(Cow::from),
            Codec::Protobuf(message) => message.decode(body).map(Cow::from),
        }
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Schema({:?})", self.document().name)
    }
}
