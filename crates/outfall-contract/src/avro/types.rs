//! A parsed Avro schema, in the form that the encoder and the decoder use.

use serde_json::Value;

use super::time::TimeType;
use crate::model::NodeId;

pub struct AvroSchema {
    /// Each type has the same index here as its node has in the model.
    pub(super) types: Vec<Type>,
    pub(super) root: NodeId,
    /// The root type's full name, if it is a named type.
    pub name: Option<String>,
    /// The schema as one document. Each type from another file is defined where it is first used.
    pub bundled: Value,
}

impl AvroSchema {
    /// Whether the whole schema is the type `bytes`, with or without a logical type.
    pub fn is_bytes(&self) -> bool {
        matches!(
            self.types[self.root],
            Type::Bytes { fixed_size: None } | Type::Decimal(Decimal { fixed_size: None, .. })
        )
    }
}

#[derive(Clone)]
pub enum Type {
    Null,
    Boolean,
    Int(Option<TimeType>),
    Long(Option<TimeType>),
    Float,
    Double,
    /// Avro's `bytes`, or a `fixed` if it has a size.
    Bytes {
        fixed_size: Option<usize>,
    },
    Decimal(Decimal),
    String {
        is_uuid: bool,
    },
    /// An enum, with its symbols.
    Enum(Vec<String>),
    Array(NodeId),
    Map(NodeId),
    Record(Vec<RecordField>),
    Union(Union),
}

#[derive(Clone, Copy)]
pub struct Decimal {
    /// The size in bytes, if the decimal is stored as a `fixed`.
    pub fixed_size: Option<usize>,
    pub precision: usize,
    pub scale: u32,
}

#[derive(Clone)]
pub struct RecordField {
    pub name: String,
    pub type_id: NodeId,
    /// The default value, as JSON text.
    pub default: Option<String>,
    pub moved_default: Option<MovedDefault>,
}

/// The default that a renamed field has handed to its new name. It is only for a payload that has neither name.
/// Avro's own `default` cannot say that, and would hide the value that a payload has under the other name.
#[derive(Clone)]
pub struct MovedDefault {
    /// The index of the field with the old name.
    pub from: usize,
    /// The value, as JSON text.
    pub value: String,
}

#[derive(Clone)]
pub struct Union {
    /// The branches, in the order in which the encoder tries them for a payload's value.
    pub branches: Vec<Branch>,
    /// Names the union in an error, as in `long or null`.
    pub description: String,
}

#[derive(Clone, Copy)]
pub struct Branch {
    /// The branch's position in the schema, which the encoding writes before the value.
    pub index: usize,
    pub type_id: NodeId,
}
