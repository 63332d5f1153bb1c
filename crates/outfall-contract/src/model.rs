//! What a schema says of its fields, in words that the three formats share. Comparisons see nothing else.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::json::escape;
use serde_json::Value;

pub type Id = usize;

#[derive(Debug, Default)]
pub struct Model {
    pub nodes: Vec<Node>,
    pub root: Id,
    /// Protobuf's messages, of which a reader must have all that a writer has.
    pub declared: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub shape: Shape,
    /// What the stored value stands for, such as `timestamp-millis`. No registry looks at it.
    pub meaning: Option<String>,
    pub unit: Option<String>,
    /// A Protobuf enum's names, by number.
    pub labels: BTreeMap<i32, String>,
    /// JSON Schema's limits, by keyword.
    pub bounds: BTreeMap<&'static str, Value>,
    /// Keywords that the model cannot express.
    pub opaque: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default)]
pub enum Shape {
    #[default]
    Any,
    Scalar(Scalar),
    Fixed(Name, usize),
    /// Its symbols, and whether it takes any other.
    Enum(Name, Vec<String>, bool),
    /// JSON Schema's `enum` and `const`.
    Values(Vec<Value>),
    Array(Id),
    Map(Id),
    Record(Name, Vec<Field>, Rest),
    /// With no branch it holds nothing.
    Union(Vec<Id>),
}

#[derive(Clone, Copy, Debug)]
pub struct Scalar {
    pub name: &'static str,
    /// The other types whose values it reads.
    pub reads: &'static [&'static str],
}

/// Empty in JSON Schema, whose types have none.
#[derive(Clone, Debug, Default)]
pub struct Name {
    pub full: String,
    /// What must be equal in two versions, unless the reader has the writer's full name as an alias.
    pub significant: String,
    pub aliases: Vec<String>,
}

/// What a record does about fields that it does not declare.
#[derive(Clone, Copy, Debug)]
pub enum Rest {
    /// It writes none, and passes over any that it reads.
    Skipped,
    /// It may hold any, of this type.
    Held(Id),
}

#[derive(Clone, Debug, Default)]
pub struct Field {
    pub name: String,
    pub aliases: Vec<String>,
    /// Where there is one, fields are matched by it and not by name.
    pub number: Option<u32>,
    pub oneof: Option<String>,
    pub node: Id,
    /// A reader fails without it.
    pub is_needed: bool,
    pub is_always_written: bool,
    pub unit: Option<String>,
}

impl Name {
    pub fn reads(&self, writer: &Name) -> bool {
        self.significant == writer.significant || self.aliases.contains(&writer.full)
    }
}

impl Field {
    /// The one of `written` that this field reads.
    pub fn source<'a>(&self, written: &'a [Field]) -> Option<&'a Field> {
        if self.number.is_some() {
            return written.iter().find(|other| other.number == self.number);
        }
        [&self.name]
            .into_iter()
            .chain(&self.aliases)
            .find_map(|name| written.iter().find(|other| other.name == *name))
    }

    pub fn step(&self) -> String {
        format!("/{}", escape(&self.name))
    }
}

impl Model {
    pub fn add(&mut self, shape: Shape) -> Id {
        self.nodes.push(Node { shape, ..Node::default() });
        self.nodes.len() - 1
    }

    /// The node, or for a union all that it can be.
    pub fn branches(&self, id: Id) -> Vec<Id> {
        self.closure(id).into_iter().filter(|id| !matches!(self.nodes[*id].shape, Shape::Union(_))).collect()
    }

    /// The same, with the unions on the way.
    pub fn closure(&self, id: Id) -> Vec<Id> {
        let (mut found, mut seen, mut open) = (Vec::new(), BTreeSet::new(), vec![id]);
        while let Some(id) = open.pop() {
            if seen.insert(id) {
                found.push(id);
                if let Shape::Union(branches) = &self.nodes[id].shape {
                    open.extend(branches.iter().rev());
                }
            }
        }
        found
    }

    /// The type's name, without its parts.
    pub fn kind(&self, id: Id) -> String {
        let word = |id: &Id| match (&self.nodes[*id].meaning, &self.nodes[*id].shape) {
            (Some(meaning), _) => meaning.clone(),
            (_, Shape::Any | Shape::Union(_)) => "anything".into(),
            (_, Shape::Scalar(scalar)) => scalar.name.into(),
            (_, Shape::Fixed(_, size)) => format!("fixed({size})"),
            (_, Shape::Enum(..) | Shape::Values(_)) => "enum".into(),
            (_, Shape::Array(_)) => "array".into(),
            (_, Shape::Map(_)) => "map".into(),
            (_, Shape::Record(..)) => "object".into(),
        };
        let words = Vec::from_iter(BTreeSet::from_iter(self.branches(id).iter().map(word)));
        if words.is_empty() { "nothing".into() } else { words.join(" or ") }
    }

    /// The `x-unit` of a field's node, or of one of its branches.
    pub fn unit(&self, id: Id) -> Option<&str> {
        self.closure(id).into_iter().find_map(|id| self.nodes[id].unit.as_deref())
    }
}
