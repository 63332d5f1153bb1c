//! Builds the [`Model`] of a Protobuf message. Scalar types can read each other if they share an encoding.

use std::collections::HashMap;

use prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor, Value};

use crate::model::{Field, Model, NodeId, Record, Scalar, Shape, TypeName};

/// The types that are encoded as a plain varint.
const VARINTS: &[&str] = &["int32", "int64", "uint32", "uint64", "bool", "enum"];

#[derive(Default)]
struct Builder {
    model: Model,
    /// The node of each message that has been seen, by full name.
    message_nodes: HashMap<String, NodeId>,
    /// The messages whose nodes are still placeholders.
    pending: Vec<(NodeId, MessageDescriptor)>,
}

pub fn build(root: &MessageDescriptor) -> Model {
    let mut builder = Builder::default();
    builder.model.root = builder.message_node(root);
    while let Some((id, message)) = builder.pending.pop() {
        let full_name = message.full_name();
        let name = TypeName { full: full_name.into(), significant: full_name.into(), aliases: Vec::new() };
        let fields = message.fields().map(|field| builder.field(&field)).collect();
        builder.model.nodes[id].shape = Shape::Record(Record { name, fields, additional_fields: None });
    }
    builder.model
}

impl Builder {
    fn field(&mut self, field: &FieldDescriptor) -> Field {
        let node = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let values = self.type_node(&entry.map_entry_value_field().kind());
                let id = self.model.add(Shape::Map(values));
                // `Shape::Map` has no key type. Putting it in the meaning lets a comparison notice a change.
                self.model.nodes[id].meaning =
                    Some(format!("map by {:?}", entry.map_entry_key_field().kind()));
                id
            }
            kind if field.is_list() => {
                let items = self.type_node(&kind);
                self.model.add(Shape::Array(items))
            }
            kind => self.type_node(&kind),
        };
        let is_required = field.cardinality() == Cardinality::Required;
        // The compiler puts each proto3 `optional` field in a synthetic oneof of its own.
        let oneof = field.containing_oneof().filter(|oneof| !oneof.is_synthetic());
        Field {
            name: field.name().into(),
            aliases: Vec::new(),
            number: Some(field.number()),
            oneof: oneof.map(|oneof| oneof.name().into()),
            node,
            is_required,
            is_always_written: is_required,
            has_default_value: !field.supports_presence() && !field.is_list() && !field.is_map(),
            default: Some(default_of(field)),
            default_from: None,
            unit: unit_from_option(field).or_else(|| unit_from_comment(field)),
        }
    }

    /// Returns a message's node. A new node is filled in later, so that a recursive message needs no recursion.
    fn message_node(&mut self, message: &MessageDescriptor) -> NodeId {
        *self.message_nodes.entry(message.full_name().into()).or_insert_with(|| {
            let id = self.model.add(Shape::Any);
            self.pending.push((id, message.clone()));
            id
        })
    }

    fn type_node(&mut self, kind: &Kind) -> NodeId {
        let (name, also_reads): (_, &[&str]) = match kind {
            Kind::Message(message) => return self.message_node(message),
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
        let id = self.model.add(Shape::Scalar(Scalar { name, also_reads }));
        if let Kind::Enum(descriptor) = kind {
            self.model.nodes[id].enum_names =
                descriptor.values().map(|value| (value.number(), value.name().to_owned())).collect();
        }
        id
    }
}

/// The text of a proto2 field's `default` option, or null if the field reads as zero when it is absent.
fn default_of(field: &FieldDescriptor) -> serde_json::Value {
    let is_zero = || Value::default_value_for_field(field) == Value::default_value(&field.kind());
    field.field_descriptor_proto().default_value.clone().filter(|_| !is_zero()).into()
}

/// Reads a field's unit from a custom option that is called `unit` or `x_unit`.
fn unit_from_option(field: &FieldDescriptor) -> Option<String> {
    let options = field.options();
    let (_, value) = options.extensions().find(|(option, _)| matches!(option.name(), "unit" | "x_unit"))?;
    value.as_str().map(str::to_owned)
}

/// Reads a field's unit from a comment before or after it, such as `// x-unit: cents`.
fn unit_from_comment(field: &FieldDescriptor) -> Option<String> {
    let file = field.parent_file();
    let source_info = file.file_descriptor_proto().source_code_info.as_ref()?;
    let location = source_info.location.iter().find(|location| location.path == field.path())?;
    let comments = [location.leading_comments(), location.trailing_comments()];
    let (_, after_label) = comments.into_iter().find_map(|comment| comment.split_once("x-unit:"))?;
    Some(after_label.lines().next()?.trim().to_owned())
}
