//! One message type of a compiled `.proto` file, with which payloads are encoded and decoded.

use outfall_core::json::{Json, Violation};
use outfall_core::text::{closest_match, quoted};
use prost_reflect::prost::Message as _;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor, SerializeOptions};

use super::{from_json, model};
use crate::model::Model;

pub struct MessageType {
    descriptor: MessageDescriptor,
    /// The [message path](crate::wire), which identifies this message within its file.
    pub path: Vec<usize>,
}

impl MessageType {
    pub fn first_in(file: &FileDescriptor) -> Result<MessageType, String> {
        let descriptor = file.messages().next().ok_or("it has no message")?;
        Ok(MessageType { descriptor, path: vec![0] })
    }

    /// The full name, including the package.
    pub fn name(&self) -> &str {
        self.descriptor.full_name()
    }

    /// Finds a message in the same file. The name may leave out the package.
    pub fn find_by_name(&self, name: &str) -> Result<MessageType, String> {
        let mut messages = self.all_in_file();
        let qualified = format!("{}.{name}", self.descriptor.package_name());
        if let Some(index) =
            messages.iter().position(|message| message.name() == name || message.name() == qualified)
        {
            return Ok(messages.swap_remove(index));
        }
        let hint = match closest_match(name, messages.iter().map(|message| message.descriptor.name())) {
            Some(similar) => format!(", but one called {}", quoted(similar)),
            None => String::new(),
        };
        Err(format!("it has no message {}{hint}", quoted(name)))
    }

    /// Finds a message in the same file.
    pub fn find_by_path(&self, path: &[usize]) -> Result<MessageType, String> {
        let found = self.all_in_file().into_iter().find(|message| message.path == path);
        found.ok_or_else(|| format!("it has no message at the indexes {path:?}"))
    }

    /// Lists every message that the file declares, with outer messages before nested ones.
    fn all_in_file(&self) -> Vec<MessageType> {
        let mut messages = with_paths(&[], self.descriptor.parent_file().messages());
        let mut next = 0;
        while let Some(parent) = messages.get(next) {
            let nested = with_paths(&parent.path, parent.descriptor.child_messages());
            messages.extend(nested);
            next += 1;
        }
        messages
    }

    pub fn model(&self) -> Model {
        let declared_messages = self.all_in_file().iter().map(|message| message.name().to_owned()).collect();
        Model { declared_messages, ..model::build(&self.descriptor) }
    }

    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
        let message = from_json::message(&self.descriptor, Json::parse(payload)?)?;
        message.encode(out).map_err(|_| Violation::new("is too large"))
    }

    /// Decodes a body to JSON, or returns `None` if it is not a message of this type.
    pub fn decode(&self, body: &[u8]) -> Option<String> {
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false)
            .stringify_64_bit_integers(false);
        let message = DynamicMessage::decode(self.descriptor.clone(), body).ok()?;
        // A map's entries have no fixed order. Sorting them makes equal messages give equal text.
        let mut json = message.serialize_with_options(serde_json::value::Serializer, &options).ok()?;
        json.sort_all_objects();
        Some(json.to_string())
    }
}

/// Gives each message under one parent its path. The compiler generates an entry message for each map field,
/// and those do not count, because the file does not declare them.
fn with_paths(parent_path: &[usize], children: impl Iterator<Item = MessageDescriptor>) -> Vec<MessageType> {
    children
        .filter(|descriptor| !descriptor.is_map_entry())
        .enumerate()
        .map(|(index, descriptor)| MessageType { descriptor, path: [parent_path, &[index]].concat() })
        .collect()
}
