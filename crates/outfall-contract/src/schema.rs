//! A parsed schema in any of the three formats, together with the files that it refers to.

use std::borrow::Cow;
use std::fmt;

use outfall_core::json::Violation;
use serde_json::Value;

use crate::avro::{self, AvroSchema};
use crate::documents::{Document, DocumentCollector, ReferenceResolver, References};
use crate::json_schema::{self, Validator};
use crate::model::Model;
use crate::protobuf::{self, MessageType};
use crate::wire;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Avro,
    Json,
    Protobuf,
}

impl Format {
    /// Each format, with its name in a registry and its file extension. The order is that of the variants.
    pub const ALL: [(Format, &str, &str); 3] = [
        (Format::Avro, "AVRO", "avsc"),
        (Format::Json, "JSON", "json"),
        (Format::Protobuf, "PROTOBUF", "proto"),
    ];

    /// The format's name in a registry's API.
    pub fn name(self) -> &'static str {
        let (_, name, _) = Format::ALL[self as usize];
        name
    }
}

pub struct Schema {
    /// The files that the schema refers to, followed by the schema's own file.
    pub documents: Vec<Document>,
    pub(crate) model: Model,
    codec: Codec,
}

enum Codec {
    Avro(AvroSchema),
    Json(Validator),
    Protobuf(MessageType),
}

impl Codec {
    fn parse(
        format: Format,
        text: &str,
        documents: &mut DocumentCollector<'_>,
    ) -> Result<(Codec, Model), String> {
        match format {
            Format::Avro => {
                let (schema, model) = avro::parse(text, documents)?;
                Ok((Codec::Avro(schema), model))
            }
            Format::Json => {
                let (validator, model) = json_schema::parse(text, documents)?;
                Ok((Codec::Json(validator), model))
            }
            Format::Protobuf => {
                let message = MessageType::first_in(&protobuf::compile(text, documents)?)?;
                let model = message.model();
                Ok((Codec::Protobuf(message), model))
            }
        }
    }
}

impl Schema {
    /// Parses a schema file, whose `name` has no folder. For a `.proto` file, it selects the first message.
    ///
    /// The error completes the sentence "the schema cannot be used: ...".
    pub fn parse(
        format: Format,
        name: &str,
        text: &str,
        resolver: ReferenceResolver<'_>,
    ) -> Result<Schema, String> {
        let mut documents = DocumentCollector::new(name, text, resolver);
        match Codec::parse(format, text, &mut documents) {
            Ok((codec, model)) => Ok(Schema { documents: documents.finish(), model, codec }),
            Err(error) => Err(documents.locate_error(error)),
        }
    }

    /// Selects a message of the same `.proto` file by its name, with or without the package.
    pub fn with_message_named(&self, name: &str) -> Result<Schema, String> {
        Ok(self.with_message_type(self.message_type()?.find_by_name(name)?))
    }

    /// Selects a message of the same `.proto` file by its [message path](crate::wire).
    pub fn with_message_at(&self, path: &[usize]) -> Result<Schema, String> {
        Ok(self.with_message_type(self.message_type()?.find_by_path(path)?))
    }

    /// Selects the Protobuf message that `other` has selected, if this file has one of that name.
    pub fn with_message_of(self, other: &Schema) -> Schema {
        other.record_name().and_then(|name| self.with_message_named(name).ok()).unwrap_or(self)
    }

    fn message_type(&self) -> Result<&MessageType, String> {
        match &self.codec {
            Codec::Protobuf(message) => Ok(message),
            _ => Err("only a .proto file has messages".into()),
        }
    }

    fn with_message_type(&self, message: MessageType) -> Schema {
        Schema { documents: self.documents.clone(), model: message.model(), codec: Codec::Protobuf(message) }
    }

    pub fn format(&self) -> Format {
        match self.codec {
            Codec::Avro(_) => Format::Avro,
            Codec::Json(_) => Format::Json,
            Codec::Protobuf(_) => Format::Protobuf,
        }
    }

    /// The schema's own file.
    pub fn document(&self) -> &Document {
        self.documents.last().expect("a schema has its own document")
    }

    /// The references with which each of the documents is registered.
    ///
    /// The error completes the sentence "the schema cannot be registered: ...".
    pub fn references_for_registry(&self) -> Result<Vec<References>, String> {
        match self.codec {
            Codec::Json(_) => json_schema::name_references(&self.documents),
            _ => Ok(self.documents.iter().map(|document| document.references.clone()).collect()),
        }
    }

    /// The full name of the Avro type or the Protobuf message, or the `title` of the JSON Schema.
    pub fn record_name(&self) -> Option<&str> {
        match &self.codec {
            Codec::Avro(schema) => schema.name.as_deref(),
            Codec::Json(validator) => validator.title(),
            Codec::Protobuf(message) => Some(message.name()),
        }
    }

    /// The [message path](crate::wire) of the selected Protobuf message. It is empty for the other formats.
    pub fn message_path(&self) -> &[usize] {
        match &self.codec {
            Codec::Protobuf(message) => &message.path,
            _ => &[],
        }
    }

    /// Returns the schema as one value, to embed in another document at the JSON pointer `location`. The files
    /// that it refers to are inlined, except for Protobuf's imports.
    pub(crate) fn embedded_at(&self, location: &str) -> Value {
        match &self.codec {
            Codec::Avro(schema) => schema.bundled.clone(),
            Codec::Json(validator) => validator.embedded_at(location),
            Codec::Protobuf(_) => self.document().text.clone().into(),
        }
    }

    /// Encodes a JSON payload and appends it to `out`. After an error, `out` may hold part of the body.
    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
        match &self.codec {
            Codec::Avro(schema) if schema.is_bytes() => {
                let mut datum = Vec::new();
                avro::encode(schema, payload, &mut datum)?;
                out.extend_from_slice(wire::without_length(&datum));
                Ok(())
            }
            Codec::Avro(schema) => avro::encode(schema, payload, out),
            Codec::Json(validator) => {
                validator.validate(payload)?;
                out.extend_from_slice(payload);
                Ok(())
            }
            Codec::Protobuf(message) => message.encode(payload, out),
        }
    }

    /// Decodes a body to JSON, or returns `None` if it was not encoded with this schema.
    ///
    /// Encoding the same payload twice and decoding it gives the same text, although Protobuf writes a map's
    /// entries in a random order.
    pub fn decode<'a>(&self, body: &'a [u8]) -> Option<Cow<'a, str>> {
        match &self.codec {
            Codec::Avro(schema) if schema.is_bytes() => {
                avro::decode(schema, &wire::with_length(body)).map(Cow::from)
            }
            Codec::Avro(schema) => avro::decode(schema, body).map(Cow::from),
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
