//! Checks that a schema keeps the fields that each consumer has declared that it reads.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use outfall_core::json::escape_pointer_step;
use outfall_core::text::{closest_match, quoted};
use serde::Serialize;

use crate::model::{Model, NodeId, Shape};
use crate::schema::Schema;

/// A consuming service, as its declaration describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reader {
    pub service: String,
    pub owner: Option<String>,
    /// JSON pointers, with `*` for the items of an array or a map. Each also covers everything below it.
    pub reads: Vec<String>,
    /// The entries of `reads` that the service can do without. A schema may make those optional.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub optional: Vec<String>,
    /// The file that holds the declaration.
    pub file: String,
}

/// What a JSON pointer leads to: the whole event, a field, or the items of an array or a map.
#[derive(Clone, Copy)]
struct Element {
    node: NodeId,
    /// The Protobuf field number.
    number: Option<u32>,
    is_always_written: bool,
}

/// The result of looking up a JSON pointer in a model.
enum Lookup {
    Found(Element),
    /// The schema has no such field. `similar` is the name of a field that may have been meant.
    Missing {
        similar: Option<String>,
    },
    /// The pointer leads into a type with opaque keywords, which may or may not define the field.
    Unknown,
}

/// Turns a field's path, as a user typed it, into a JSON pointer. Both `amount` and `/amount` give `/amount`.
/// A single `/` gives the empty pointer, which means the whole event.
pub fn pointer(path: &str) -> String {
    let trimmed = path.trim().trim_matches('/');
    if trimmed.is_empty() { String::new() } else { format!("/{trimmed}") }
}

/// Whether two JSON pointers are equal, or one lies within the other.
pub fn overlap(first: &str, second: &str) -> bool {
    first.split('/').zip(second.split('/')).all(|(first, second)| first == second)
}

/// Whether the JSON pointer `inner` is equal to `outer`, or lies within it.
pub fn contains(outer: &str, inner: &str) -> bool {
    outer.len() <= inner.len() && overlap(outer, inner)
}

/// The type that a JSON pointer leads to.
pub(crate) fn node_at(model: &Model, path: &str) -> Option<NodeId> {
    match look_up(model, path) {
        Lookup::Found(element) => Some(element.node),
        Lookup::Missing { .. } | Lookup::Unknown => None,
    }
}

/// The types directly below a type, by their segments in a JSON pointer.
pub(crate) fn child_nodes(model: &Model, id: NodeId) -> impl Iterator<Item = (String, NodeId)> {
    children(model, id).into_iter().map(|(segment, element)| (segment, element.node))
}

/// Whether the schema has this field. It is also true if the model cannot tell.
pub fn has_field(schema: &Schema, path: &str) -> bool {
    !matches!(look_up(&schema.model, path), Lookup::Missing { .. })
}

impl Reader {
    /// Describes each field that this reader reads, and that the new schema lacks or changes. `old` is the
    /// previous version, if there is one. Each description completes the sentence "the service reads ...".
    pub fn broken_fields(&self, old: Option<&Schema>, new: &Schema) -> Vec<String> {
        self.reads.iter().filter_map(|path| check_path(self, old, new, path)).collect()
    }

    /// Whether the reader reads this field, a field within it, or a field that contains it.
    pub fn reads_within(&self, path: &str) -> bool {
        self.reads.iter().any(|read| overlap(read, path))
    }

    /// Whether the reader reads any part of this field that it has not declared as optional.
    pub fn needs(&self, path: &str) -> bool {
        let mut overlapping = self.reads.iter().filter(|read| overlap(read, path));
        overlapping.any(|read| !self.is_optional(if contains(path, read) { read } else { path }))
    }

    pub fn is_optional(&self, path: &str) -> bool {
        self.optional.iter().any(|optional| contains(optional, path))
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quoted(&self.service))?;
        if let Some(owner) = &self.owner {
            write!(f, " (owner {})", quoted(owner))?;
        }
        Ok(())
    }
}

/// Describes what a reader of `path` loses with the new schema, if anything.
fn check_path(reader: &Reader, old: Option<&Schema>, new: &Schema, path: &str) -> Option<String> {
    let lookup = look_up(&new.model, path);
    if let Some(old) = old
        && let Lookup::Found(before) = look_up(&old.model, path)
    {
        let Lookup::Found(after) = lookup else {
            return Some(format!("{}, which this schema removes", quoted(path)));
        };
        return first_change(reader, &old.model, before, &new.model, after, path);
    }
    let Lookup::Missing { similar } = lookup else { return None };
    let hint = similar.map(|name| format!(", though it has {}", quoted(name))).unwrap_or_default();
    Some(format!("{}, which is not in this schema{hint}", quoted(path)))
}

fn look_up(model: &Model, path: &str) -> Lookup {
    let mut element = Element { node: model.root, number: None, is_always_written: true };
    for segment in path.split('/').skip(1) {
        let children = children(model, element.node);
        match children.get(segment) {
            Some(child) => element = *child,
            None if model.is_fully_modelled(element.node) => {
                let similar = closest_match(segment, children.keys().map(String::as_str));
                return Lookup::Missing { similar: similar.map(str::to_owned) };
            }
            None => return Lookup::Unknown,
        }
    }
    Lookup::Found(element)
}

/// Lists the elements directly below a type, by their segments in a JSON pointer. For a union, it lists those
/// of every branch, and the first branch wins if several have the same segment.
fn children(model: &Model, id: NodeId) -> BTreeMap<String, Element> {
    let items = |node| Element { node, number: None, is_always_written: false };
    let mut children = BTreeMap::new();
    for branch in model.branches(id).into_iter().rev() {
        match &model.nodes[branch].shape {
            Shape::Array(node) | Shape::Map(node) => {
                children.insert("*".into(), items(*node));
            }
            Shape::Record(record) => {
                for field in &record.fields {
                    let element = Element {
                        node: field.node,
                        number: field.number,
                        is_always_written: field.is_always_written,
                    };
                    children.insert(escape_pointer_step(&field.name), element);
                }
                // A JSON object whose `additionalProperties` have a type is a map.
                if let Some(node) = record.additional_fields
                    && !matches!(model.describe(node).as_str(), "anything" | "nothing")
                {
                    children.insert("*".into(), items(node));
                }
            }
            _ => {}
        }
    }
    children
}

/// Describes the first element at or below `path` that the new schema removes, renumbers, makes optional, or
/// gives another type. An element that the reader has declared as optional may become optional.
fn first_change(
    reader: &Reader,
    old: &Model,
    before: Element,
    new: &Model,
    after: Element,
    path: &str,
) -> Option<String> {
    let mut pending = vec![(before, Some(after), path.to_owned())];
    let mut seen = HashSet::new();
    while let Some((before, after, path)) = pending.pop() {
        let field = quoted(if path.is_empty() { "/" } else { &path });
        let Some(after) = after else { return Some(format!("{field}, which this schema removes")) };
        let old_type = old.describe(before.node);
        let new_type = new.describe(after.node);
        let is_optional = reader.is_optional(&path);
        let differs_only_in_null =
            old.describe_without_null(before.node) == new.describe_without_null(after.node);
        if old_type != new_type && !(is_optional && differs_only_in_null) {
            return Some(format!("{field}, which this schema changes from {old_type} to {new_type}"));
        }
        if before.number != after.number {
            return Some(format!("{field}, to which this schema gives another number"));
        }
        if before.is_always_written && !after.is_always_written && !is_optional {
            return Some(format!("{field}, which this schema no longer requires"));
        }
        if seen.insert((before.node, after.node)) {
            let new_children = children(new, after.node);
            for (segment, old_child) in children(old, before.node) {
                pending.push((old_child, new_children.get(&segment).copied(), format!("{path}/{segment}")));
            }
        }
    }
    None
}
