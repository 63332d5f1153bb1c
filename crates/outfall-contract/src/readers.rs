//! Who reads which field, and whether a schema leaves each of them what it reads.

use std::collections::{BTreeMap, HashSet};

use outfall_core::json::escape;
use outfall_core::text::{nearest, quoted};
use serde::Serialize;

use crate::model::{Id, Model, Rest, Shape};
use crate::schema::Schema;

#[derive(Clone, Debug, Serialize)]
pub struct Reader {
    pub service: String,
    pub owner: Option<String>,
    /// JSON pointers, with `*` for the items of an array or a map. One covers all that is below it.
    pub reads: Vec<String>,
    pub file: String,
}

/// A field as a reader sees it.
#[derive(Clone, Copy)]
struct Part {
    node: Id,
    number: Option<u32>,
    is_always_written: bool,
}

/// From `amount`, `/amount` or `/`, which is the whole event.
pub fn pointer(typed: &str) -> String {
    let bare = typed.trim().trim_matches('/');
    if bare.is_empty() { String::new() } else { format!("/{bare}") }
}

/// Whether one is the other, or lies within it.
pub fn overlap(one: &str, other: &str) -> bool {
    one.split('/').zip(other.split('/')).all(|(one, other)| one == other)
}

pub fn has_field(schema: &Schema, path: &str) -> bool {
    !matches!(find(&schema.model, path), Err(Some(_)))
}

impl std::fmt::Display for Reader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&quoted(&self.service))?;
        self.owner.iter().try_for_each(|owner| write!(f, " (owner {})", quoted(owner)))
    }
}

impl Reader {
    /// Each completes "it reads ...".
    pub fn losses(&self, old: Option<&Schema>, new: &Schema) -> Vec<String> {
        let loss = |path: &String| {
            let (before, after) = (
                old.and_then(|old| Some((&old.model, find(&old.model, path).ok()?))),
                find(&new.model, path),
            );
            match (before, after) {
                (Some((old, before)), Ok(after)) => change(old, before, &new.model, after, path),
                (Some(_), Err(_)) => Some(format!("{}, which this schema removes", quoted(path))),
                (None, Err(Some(hint))) => {
                    Some(format!("{}, which is not in this schema{hint}", quoted(path)))
                }
                (None, _) => None,
            }
        };
        self.reads.iter().filter_map(loss).collect()
    }
}

/// By their steps in a pointer. Where a union has several records, their fields count together.
fn parts(model: &Model, id: Id) -> BTreeMap<String, Part> {
    let mut parts = BTreeMap::new();
    let items = |node| ("*".to_owned(), Part { node, number: None, is_always_written: false });
    for branch in model.branches(id).into_iter().rev() {
        match &model.nodes[branch].shape {
            Shape::Array(node) | Shape::Map(node) => parts.extend([items(*node)]),
            Shape::Record(_, fields, rest) => {
                parts.extend(fields.iter().map(|field| {
                    (
                        escape(&field.name),
                        Part {
                            node: field.node,
                            number: field.number,
                            is_always_written: field.is_always_written,
                        },
                    )
                }));
                if let Rest::Held(node) = rest
                    && !matches!(&*model.kind(*node), "anything" | "nothing")
                {
                    parts.extend([items(*node)]);
                }
            }
            _ => {}
        }
    }
    parts
}

/// The error is a hint, or `None` where the way leads into a part that the model cannot see.
fn find(model: &Model, path: &str) -> Result<Part, Option<String>> {
    let root = Part { node: model.root, number: None, is_always_written: true };
    path.split('/').skip(1).try_fold(root, |part, step| {
        let parts = parts(model, part.node);
        let is_seen = model.closure(part.node).into_iter().all(|id| model.nodes[id].opaque.is_empty());
        let hint = || {
            nearest(step, parts.keys().map(|name| &**name))
                .map_or(String::new(), |near| format!(", though it has {}", quoted(near)))
        };
        parts.get(step).copied().ok_or_else(|| is_seen.then(hint))
    })
}

/// The first thing at or below `path` that is gone or is of another type.
fn change(old: &Model, before: Part, new: &Model, after: Part, path: &str) -> Option<String> {
    let (mut open, mut seen) = (vec![(before, Some(after), path.to_owned())], HashSet::new());
    while let Some((before, after, path)) = open.pop() {
        let shown = quoted(if path.is_empty() { "/" } else { &path });
        let Some(after) = after else { return Some(format!("{shown}, which this schema removes")) };
        let (from, to) = (old.kind(before.node), new.kind(after.node));
        if from != to {
            return Some(format!("{shown}, which this schema changes from {from} to {to}"));
        } else if before.number != after.number {
            return Some(format!("{shown}, to which this schema gives another number"));
        } else if before.is_always_written && !after.is_always_written {
            return Some(format!("{shown}, which this schema no longer requires"));
        } else if seen.insert((before.node, after.node)) {
            let heirs = parts(new, after.node);
            open.extend(
                parts(old, before.node)
                    .into_iter()
                    .map(|(step, part)| (part, heirs.get(&step).copied(), format!("{path}/{step}"))),
            );
        }
    }
    None
}
