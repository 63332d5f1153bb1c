//! What a schema, a reader or an event shows about a field that is being renamed.
//!
//! During a rename the schema has both names. A reader can see which of them an event has, and falls back from the
//! new name to the old one. The old field's default is only for an event that has neither name, and ends up as the
//! default of the new field.

use std::collections::HashSet;

use outfall_core::json::escape_pointer_step;
use serde_json::Value;

use crate::model::{Field, NodeId, Shape};
use crate::readers::{self, Reader};
use crate::schema::{Format, Schema};

/// The search for a field's paths gives up after this many types.
const MAX_VISITS: usize = 100_000;

/// The two names of a field, in one place of a schema.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rename {
    /// The JSON pointer to the record that has the field, with `*` for the items of an array or a map.
    pub parent: String,
    pub old: String,
    pub new: String,
}

/// What a reader's declaration says about a rename.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReaderStage {
    Unaffected,
    /// The reader would miss the value of an event that has only the new name.
    NeedsOld,
    /// The reader has both names as optional.
    FallsBack,
    /// The reader would miss the value of an event that has only the old name.
    NeedsNew,
}

/// Which names an event has a value under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NamesUsed {
    pub has_old: bool,
    /// A reader of only the new name would miss a value.
    pub has_only_old: bool,
    pub has_new: bool,
    /// Both names have a value, and the values differ.
    pub disagrees: bool,
}

impl Rename {
    pub fn old_path(&self) -> String {
        format!("{}/{}", self.parent, escape_pointer_step(&self.old))
    }

    pub fn new_path(&self) -> String {
        format!("{}/{}", self.parent, escape_pointer_step(&self.new))
    }

    pub fn has_old(&self, schema: &Schema) -> bool {
        self.field(schema, &self.old).is_some()
    }

    pub fn has_new(&self, schema: &Schema) -> bool {
        self.field(schema, &self.new).is_some()
    }

    /// Whether an event cannot go without a value under the old name. That is so if the field is required, and also
    /// if it has an Avro default, which is written into the record.
    pub fn is_old_always_filled(&self, schema: &Schema) -> bool {
        let old = self.field(schema, &self.old);
        old.is_some_and(|old| old.is_required || (old.is_always_written && old.has_default_value))
    }

    /// Whether the old field is a member of a Protobuf oneof, which can have no optional copy.
    pub fn is_in_oneof(&self, schema: &Schema) -> bool {
        self.field(schema, &self.old).is_some_and(|field| field.oneof.is_some())
    }

    /// If the schema has both fields, says why the new one cannot take the place of the old one. The result
    /// completes a sentence whose subject is the new field.
    pub fn flaw_of_new(&self, schema: &Schema) -> Option<String> {
        let old = self.field(schema, &self.old)?;
        let new = self.field(schema, &self.new)?;
        let old_type = schema.model.describe_without_null(old.node);
        let new_type = schema.model.describe_without_null(new.node);
        if old_type != new_type {
            Some(format!("is of the type {new_type}, and not {old_type}"))
        } else if new.is_required {
            Some("is required, so a reader of it cannot read the earlier events".into())
        } else if new.has_default_value {
            Some(
                "has a default value, which a reader would get in place of the value under the old name"
                    .into(),
            )
        } else if schema.format() == Format::Protobuf && new.default != old.default {
            Some(
                "has another `default` option, so an event that has neither name would change its value"
                    .into(),
            )
        } else {
            None
        }
    }

    fn field<'a>(&self, schema: &'a Schema, name: &str) -> Option<&'a Field> {
        let parent = readers::node_at(&schema.model, &self.parent)?;
        schema.model.branches(parent).into_iter().find_map(|branch| match &schema.model.nodes[branch].shape {
            Shape::Record(record) => record.fields.iter().find(|field| field.name == name),
            _ => None,
        })
    }

    pub fn stage_of(&self, reader: &Reader) -> ReaderStage {
        let old = self.old_path();
        let new = self.new_path();
        match (reader.reads_within(&old), reader.reads_within(&new)) {
            (false, false) => ReaderStage::Unaffected,
            (false, true) => ReaderStage::NeedsNew,
            (true, true) if !reader.needs(&old) && !reader.needs(&new) => ReaderStage::FallsBack,
            (true, _) => ReaderStage::NeedsOld,
        }
    }

    /// Adds what `event` has at this place to `used`. The event is a payload, or a record that was decoded to JSON.
    pub fn add_names_used(&self, schema: &Schema, event: &Value, used: &mut NamesUsed) {
        let format = schema.format();
        let default = self.field(schema, &self.old).and_then(|old| old.default.as_ref());
        let has_default = default.is_some_and(|default| !default.is_null());
        let mut parents = vec![event];
        for step in self.parent.split('/').skip(1) {
            let name = step.replace("~1", "/").replace("~0", "~");
            for value in std::mem::take(&mut parents) {
                match (step, value) {
                    ("*", Value::Array(items)) => parents.extend(items),
                    ("*", Value::Object(entries)) => parents.extend(entries.values()),
                    _ => parents.extend(value_of(format, value, &name)),
                }
            }
        }
        for parent in parents {
            let old = value_of(format, parent, &self.old);
            let new = value_of(format, parent, &self.new);
            let old = if format == Format::Protobuf {
                // Zero is what a reader gets for an absent field, unless the field has another default.
                old.filter(|value| has_default || !is_zero(value))
            } else if has_default && parent.get(&self.new).is_none() {
                // Null is a value too, because a reader of the new name would get the default in its place.
                parent.get(&self.old)
            } else {
                old
            };
            used.has_old |= old.is_some();
            used.has_new |= new.is_some();
            used.has_only_old |=
                old.is_some() && new.is_none_or(|new| format == Format::Protobuf && is_empty(new));
            used.disagrees |= old.is_some() && new.is_some() && old != new;
        }
    }
}

/// The member's value, unless it is null. A Protobuf field also has a name in camel case.
fn value_of<'a>(format: Format, object: &'a Value, name: &str) -> Option<&'a Value> {
    let folded = |name: &str| name.replace('_', "").to_lowercase();
    let is_other_spelling =
        |key: &str| format == Format::Protobuf && !key.contains('_') && folded(key) == folded(name);
    let members = object.as_object()?;
    let value = members.get(name).or_else(|| Some(members.iter().find(|(key, _)| is_other_spelling(key))?.1));
    value.filter(|value| !value.is_null())
}

fn is_zero(value: &Value) -> bool {
    value.as_f64() == Some(0.0) || *value == false || *value == "" || is_empty(value)
}

fn is_empty(value: &Value) -> bool {
    value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(|object| object.is_empty())
}

/// Lists the JSON pointer to each record that has a field of this name. One type can be used in several places.
/// Returns `None` if such a record is within a recursive type, and so has no end of places.
pub fn parents_of(schema: &Schema, name: &str) -> Option<Vec<String>> {
    let model = &schema.model;
    let mut parents = Vec::new();
    let mut recursive_paths = Vec::new();
    // Each entry is a type, its path, and the records that contain it, with the lengths of their paths.
    let mut pending = vec![(model.root, String::new(), Vec::<(NodeId, usize)>::new())];
    for _ in 0..MAX_VISITS {
        let Some((node, path, mut ancestors)) = pending.pop() else {
            let is_recursive =
                |parent: &String| recursive_paths.iter().any(|path: &String| readers::contains(path, parent));
            return if parents.iter().any(is_recursive) { None } else { Some(parents) };
        };
        let branches = model.branches(node);
        let is_container = |id: &NodeId| {
            matches!(model.nodes[*id].shape, Shape::Record(_) | Shape::Array(_) | Shape::Map(_))
        };
        let containers = HashSet::<NodeId>::from_iter(branches.into_iter().filter(is_container));
        if let Some((_, length)) = ancestors.iter().find(|(ancestor, _)| containers.contains(ancestor)) {
            recursive_paths.push(path[..*length].to_owned());
            continue;
        }
        ancestors.extend(containers.iter().map(|id| (*id, path.len())));
        for (step, child) in readers::child_nodes(model, node) {
            if step == name {
                parents.push(path.clone());
            }
            pending.push((child, format!("{path}/{step}"), ancestors.clone()));
        }
    }
    None
}
