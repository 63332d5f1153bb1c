//! Describes a schema's types in the same way for Avro, JSON Schema and Protobuf.
//!
//! The comparison of schemas and the check of their readers see only this model. Types can be recursive, so
//! the model is a graph, whose nodes refer to each other by index.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::json::escape_pointer_step;
use serde_json::Value;

/// The attribute with which a renamed Avro field hands its default to the new name, until it is removed.
pub const MOVED_DEFAULT: &str = "x-moved-default";

/// An index into [`Model::nodes`].
pub type NodeId = usize;

#[derive(Debug, Default)]
pub struct Model {
    pub nodes: Vec<Node>,
    pub root: NodeId,
    /// The full names of all messages in a Protobuf file. The reader's file must declare every message that
    /// the writer's file declares.
    pub declared_messages: BTreeSet<String>,
}

/// One type in a schema.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub shape: Shape,
    /// How the stored value is interpreted, such as `timestamp-millis`. Registries do not compare this.
    pub meaning: Option<String>,
    /// The `x-unit` that is written on the type.
    pub unit: Option<String>,
    /// The names of a Protobuf enum's values, by number.
    pub enum_names: BTreeMap<i32, String>,
    /// JSON Schema's limits, such as `maxLength`, by keyword.
    pub bounds: BTreeMap<&'static str, Value>,
    /// The JSON Schema keywords that the model cannot express, such as `not`, exactly as they are written.
    pub opaque_keywords: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default)]
pub enum Shape {
    #[default]
    Any,
    Scalar(Scalar),
    /// An Avro `fixed`.
    Fixed {
        name: TypeName,
        size: usize,
    },
    /// An Avro enum. If it has a default, it reads any unknown symbol as that default.
    Enum {
        name: TypeName,
        symbols: Vec<String>,
        has_default: bool,
    },
    /// The values that JSON Schema's `enum` or `const` allows.
    Values(Vec<Value>),
    /// An array, with the type of its items.
    Array(NodeId),
    /// A map, with the type of its values.
    Map(NodeId),
    Record(Record),
    /// A choice of types. A union with no branches allows no value at all.
    Union(Vec<NodeId>),
}

#[derive(Clone, Copy, Debug)]
pub struct Scalar {
    pub name: &'static str,
    /// The other scalar types whose values this type can read. For example, Avro's `long` also reads `int`.
    pub also_reads: &'static [&'static str],
}

/// The name of a record, enum or `fixed`. It is empty in JSON Schema, whose types have no names.
#[derive(Clone, Debug, Default)]
pub struct TypeName {
    pub full: String,
    /// The part of the name that must be equal in two versions: the unqualified name in Avro, and the full
    /// name in Protobuf.
    pub significant: String,
    pub aliases: Vec<String>,
}

/// An Avro record, a Protobuf message or a JSON object.
#[derive(Clone, Debug)]
pub struct Record {
    pub name: TypeName,
    pub fields: Vec<Field>,
    /// The type of any undeclared fields, from JSON Schema's `additionalProperties`. It is `None` in Avro and
    /// Protobuf, which never write undeclared fields and skip them when reading.
    pub additional_fields: Option<NodeId>,
}

#[derive(Clone, Debug, Default)]
pub struct Field {
    pub name: String,
    pub aliases: Vec<String>,
    /// The Protobuf field number. Fields that have one are matched by number, and not by name.
    pub number: Option<u32>,
    /// The Protobuf oneof that the field belongs to.
    pub oneof: Option<String>,
    pub node: NodeId,
    /// Whether reading fails if the field is absent.
    pub is_required: bool,
    pub is_always_written: bool,
    /// Whether an absent field reads as a value other than null, so that a reader cannot tell that it was absent.
    pub has_default_value: bool,
    /// The value of an event that leaves the field out, if the schema gives one. Protobuf's zero is null here.
    pub default: Option<Value>,
    /// During the rename of an Avro field, the old field from which this one has taken over its default.
    pub default_from: Option<String>,
    /// The `x-unit` that is written on the field. It takes precedence over one on the field's type.
    pub unit: Option<String>,
}

/// Reads the `x-unit` attribute of an Avro or JSON Schema object. A value that is not a string is kept as JSON.
pub fn unit_attribute(schema: &Value) -> Option<String> {
    match schema.get("x-unit")? {
        Value::String(unit) => Some(unit.clone()),
        other => Some(other.to_string()),
    }
}

impl Scalar {
    pub fn can_read(&self, writer_type: &str) -> bool {
        self.name == writer_type || self.also_reads.contains(&writer_type)
    }
}

impl TypeName {
    /// Whether a reader's type of this name matches the writer's type, by name or by alias.
    pub fn can_read(&self, writer: &TypeName) -> bool {
        self.significant == writer.significant || self.aliases.contains(&writer.full)
    }
}

impl Field {
    /// Finds the field of another version from which this field gets its value.
    pub fn find_in<'a>(&self, fields: &'a [Field]) -> Option<&'a Field> {
        if self.number.is_some() {
            return fields.iter().find(|other| other.number == self.number);
        }
        let mut names = std::iter::once(&self.name).chain(&self.aliases);
        names.find_map(|name| fields.iter().find(|other| other.name == *name))
    }

    /// The JSON pointer to this field from its record, such as `/amount`.
    pub fn pointer(&self) -> String {
        format!("/{}", escape_pointer_step(&self.name))
    }
}

impl Model {
    pub fn add(&mut self, shape: Shape) -> NodeId {
        self.nodes.push(Node { shape, ..Node::default() });
        self.nodes.len() - 1
    }

    /// Lists the types that a value of this node can have, with nested unions flattened. A node that is not a
    /// union is its own only branch.
    pub fn branches(&self, id: NodeId) -> Vec<NodeId> {
        let mut ids = self.branches_and_unions(id);
        ids.retain(|id| !matches!(self.nodes[*id].shape, Shape::Union(_)));
        ids
    }

    /// Like [`Model::branches`], but also lists the unions, which can have attributes of their own.
    fn branches_and_unions(&self, id: NodeId) -> Vec<NodeId> {
        let mut found = Vec::new();
        let mut seen = BTreeSet::new();
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            if seen.insert(id) {
                found.push(id);
                if let Shape::Union(branches) = &self.nodes[id].shape {
                    pending.extend(branches.iter().rev());
                }
            }
        }
        found
    }

    /// Names the type for a message, without its fields or items. An example is `long or null`.
    pub fn describe(&self, id: NodeId) -> String {
        let names = BTreeSet::from_iter(self.branches(id).into_iter().map(|id| self.nodes[id].describe()));
        if names.is_empty() { "nothing".into() } else { Vec::from_iter(names).join(" or ") }
    }

    /// Like [`Model::describe`], but leaves out null.
    pub fn describe_without_null(&self, id: NodeId) -> String {
        let names = self.branches(id).into_iter().map(|id| self.nodes[id].describe());
        Vec::from_iter(BTreeSet::from_iter(names.filter(|name| name != "null"))).join(" or ")
    }

    /// The first `x-unit` on the node or on any of its branches.
    pub fn unit(&self, id: NodeId) -> Option<&str> {
        self.branches_and_unions(id).into_iter().find_map(|id| self.nodes[id].unit.as_deref())
    }

    /// The opaque keywords of the node and of each of its branches.
    pub fn opaque_keywords(&self, id: NodeId) -> impl Iterator<Item = &BTreeMap<String, Value>> {
        self.branches_and_unions(id).into_iter().map(|id| &self.nodes[id].opaque_keywords)
    }

    /// Whether the model expresses every keyword of the node and of its branches.
    pub fn is_fully_modelled(&self, id: NodeId) -> bool {
        self.opaque_keywords(id).all(BTreeMap::is_empty)
    }
}

impl Node {
    pub fn has_opaque_keywords(&self) -> bool {
        !self.opaque_keywords.is_empty()
    }

    fn describe(&self) -> String {
        if let Some(meaning) = &self.meaning {
            return meaning.clone();
        }
        match &self.shape {
            Shape::Any | Shape::Union(_) => "anything".into(),
            Shape::Scalar(scalar) => scalar.name.into(),
            Shape::Fixed { size, .. } => format!("fixed({size})"),
            Shape::Enum { .. } | Shape::Values(_) => "enum".into(),
            Shape::Array(_) => "array".into(),
            Shape::Map(_) => "map".into(),
            Shape::Record(_) => "object".into(),
        }
    }
}
