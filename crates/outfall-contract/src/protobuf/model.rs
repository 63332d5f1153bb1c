//! A Protobuf message as a model. Types that share a form on the wire read one another.

use std::collections::HashMap;

use prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor};

use crate::model::{Field, Id, Model, Name, Rest, Scalar, Shape};

const VARINTS: &[&str] = &["int32", "int64", "uint32", "uint64", "bool", "enum"];

#[derive(Default)]
struct Builder {
    model: Model,
    known: HashMap<String, Id>,
    open: Vec<(Id, MessageDescriptor)>,
}

pub fn of(root: &MessageDescriptor) -> Model {
    let mut builder = Builder::default();
    builder.model.root = builder.single(&Kind::Message(root.clone()));
    while let Some((id, message)) = builder.open.pop() {
        let name = Name {
            full: message.full_name().into(),
            significant: message.full_name().into(),
            aliases: Vec::new(),
        };
        let fields = message.fields().map(|field| builder.field(&field)).collect();
        builder.model.nodes[id].shape = Shape::Record(name, fields, Rest::Skipped);
    }
    builder.model
}

/// From an option that is called `unit`, or else from a comment `x-unit: cents` on the field.
fn unit(field: &FieldDescriptor) -> Option<String> {
    let options = field.options();
    let option = options.extensions().find(|(option, _)| matches!(option.name(), "unit" | "x_unit"));
    option.and_then(|(_, value)| Some(value.as_str()?.to_owned())).or_else(|| {
        let file = field.parent_file();
        let place = file
            .file_descriptor_proto()
            .source_code_info
            .as_ref()?
            .location
            .iter()
            .find(|place| place.path == field.path())?;
        let (_, rest) = [place.leading_comments(), place.trailing_comments()]
            .into_iter()
            .find_map(|text| text.split_once("x-unit:"))?;
        Some(rest.lines().next()?.trim().to_owned())
    })
}

impl Builder {
    fn field(&mut self, field: &FieldDescriptor) -> Field {
        let node = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let values = self.single(&entry.map_entry_value_field().kind());
                let id = self.model.add(Shape::Map(values));
                self.model.nodes[id].meaning =
                    Some(format!("map by {:?}", entry.map_entry_key_field().kind()));
                id
            }
            kind if field.is_list() => {
                let items = self.single(&kind);
                self.model.add(Shape::Array(items))
            }
            kind => self.single(&kind),
        };
        let is_needed = field.cardinality() == Cardinality::Required;
        Field {
            name: field.name().into(),
            aliases: Vec::new(),
            number: Some(field.number()),
            oneof: field
                .containing_oneof()
                .filter(|oneof| !oneof.is_synthetic())
                .map(|oneof| oneof.name().into()),
            node,
            is_needed,
            is_always_written: is_needed,
            unit: unit(field),
        }
    }

    fn single(&mut self, kind: &Kind) -> Id {
        let (name, reads): (_, &[&str]) = match kind {
            Kind::Message(message) => {
                return *self.known.entry(message.full_name().into()).or_insert_with(|| {
                    self.open.push((self.model.nodes.len(), message.clone()));
                    self.model.add(Shape::Any)
                });
            }
            Kind::Double => ("double", &[]),
            Kind::Float => ("float", &[]),
            Kind::Int32 => ("int32", VARINTS),
            Kind::Int64 => ("int64", VARINTS),
            Kind::Uint32 => ("uint32", VARINTS),
            Kind::Uint64 => ("uint64", VARINTS),
            Kind::Bool => ("bool", VARINTS),
            Kind::Enum(_) => ("enum", VARINTS),
            Kind::Sint32 => ("sint32", &["sint64"]),
            Kind::Sint64 => ("sint64", &["sint32"]),
            Kind::Fixed32 => ("fixed32", &["sfixed32"]),
            Kind::Sfixed32 => ("sfixed32", &["fixed32"]),
            Kind::Fixed64 => ("fixed64", &["sfixed64"]),
            Kind::Sfixed64 => ("sfixed64", &["fixed64"]),
            Kind::String => ("string", &["bytes"]),
            Kind::Bytes => ("bytes", &["string"]),
        };
        let id = self.model.add(Shape::Scalar(Scalar { name, reads }));
        let values = kind.as_enum().into_iter().flat_map(|descriptor| descriptor.values());
        self.model.nodes[id].labels = values.map(|value| (value.number(), value.name().to_owned())).collect();
        id
    }
}
