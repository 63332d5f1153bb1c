//! Finds the changes that a registry accepts, but after which a reader gets a wrong value and no error.
//!
//! Examples are a timestamp that changes from milliseconds to microseconds, an `x-unit` that changes from euros
//! to cents, and a renamed field whose readers get its default.

use std::collections::{HashSet, VecDeque};

use outfall_core::text::quoted;
use serde_json::{Value, json};

use super::finding::Finding;
use crate::model::{Field, Model, NodeId, Record, Shape};
use crate::readers::node_at;

const MAX_PAIRS: usize = 200_000;
const MAX_FINDINGS: usize = 50;

/// Walks both models breadth first, and compares each old type with the new type that replaces it.
struct Comparison<'a> {
    old: &'a Model,
    new: &'a Model,
    detects_renames: bool,
    /// The versions between the two, if they are known.
    between: &'a [&'a Model],
    defaults: Vec<ComparedDefault>,
    renamed_without_default: Vec<String>,
    pending: VecDeque<Pair>,
    findings: Vec<Finding>,
}

/// An old type and the new type that replaces it. Neither is a union.
struct Pair {
    old: NodeId,
    new: NodeId,
    path: String,
}

/// A field that has a default in both versions.
#[derive(Debug)]
pub struct ComparedDefault {
    pub path: String,
    /// This is `None` if the default has stayed the same.
    pub change: Option<Finding>,
}

pub struct Changes {
    pub findings: Vec<Finding>,
    pub defaults: Vec<ComparedDefault>,
    /// The old name from each finding about a renamed field, if the field is null under both names when absent.
    pub renamed_without_default: Vec<String>,
}

/// A field or a symbol that is removed while another is added counts as renamed, unless one of the versions
/// `between` has neither of them. If those versions are not known, nothing counts as renamed.
pub fn changes(old: &Model, new: &Model, between: Option<&[&Model]>) -> Changes {
    let mut comparison = Comparison {
        old,
        new,
        detects_renames: between.is_some(),
        between: between.unwrap_or_default(),
        defaults: Vec::new(),
        renamed_without_default: Vec::new(),
        pending: VecDeque::new(),
        findings: Vec::new(),
    };
    comparison.visit(old.root, new.root, "");
    let mut seen = HashSet::new();
    while comparison.findings.len() < MAX_FINDINGS
        && let Some(pair) = comparison.pending.pop_front()
    {
        if seen.len() == MAX_PAIRS {
            comparison.findings.push(Finding::cannot_tell("is too complex to compare"));
            break;
        }
        if seen.insert((pair.old, pair.new)) {
            comparison.compare_pair(pair.old, pair.new, &pair.path);
        }
    }
    let Comparison { findings, defaults, mut renamed_without_default, pending, .. } = comparison;
    // A comparison that was cut short may have missed changes, so its renames do not explain its findings.
    if !pending.is_empty() {
        renamed_without_default.clear();
    }
    Changes { findings, defaults, renamed_without_default }
}

impl Comparison<'_> {
    fn report(&mut self, path: &str, why: String) {
        self.findings.push(Finding::incompatible(why).within(path));
    }

    /// Visits the root, or the items of an array or a map.
    fn visit(&mut self, old: NodeId, new: NodeId, path: &str) {
        self.compare_units(self.old.unit(old), self.new.unit(new), path);
        self.compare_opaque_units(old, new, path);
        self.queue_branches(old, new, path);
    }

    fn visit_field(&mut self, old: &Field, new: &Field, path: &str) {
        let old_unit = old.unit.as_deref().or(self.old.unit(old.node));
        let new_unit = new.unit.as_deref().or(self.new.unit(new.node));
        self.compare_units(old_unit, new_unit, path);
        self.compare_opaque_units(old.node, new.node, path);
        self.queue_branches(old.node, new.node, path);
    }

    /// Adding a unit where there was none is not a change. Removing one is.
    fn compare_units(&mut self, old: Option<&str>, new: Option<&str>, path: &str) {
        if let Some(old) = old
            && new != Some(old)
        {
            let new = new.map_or("none".into(), quoted);
            self.report(path, format!("changes its x-unit from {} to {new}", quoted(old)));
        }
    }

    fn compare_opaque_units(&mut self, old: NodeId, new: NodeId, path: &str) {
        let before = opaque_keywords_with_units(self.old, old);
        if !before.is_empty() && before != opaque_keywords_with_units(self.new, new) {
            let why =
                "has an x-unit within keywords that have changed, and that this comparison does not follow";
            self.findings.push(Finding::cannot_tell(why).within(path));
        }
    }

    /// Pairs each branch of the old type with the first of the new branches that match it best.
    fn queue_branches(&mut self, old: NodeId, new: NodeId, path: &str) {
        let new_branches = self.new.branches(new);
        for old in self.old.branches(old) {
            let score = |new: &NodeId| similarity(&self.old.nodes[old].shape, &self.new.nodes[*new].shape);
            let candidates = new_branches.iter().copied().filter(|new| score(new) > Similarity::None);
            if let Some(new) = candidates.rev().max_by_key(score) {
                self.pending.push_back(Pair { old, new, path: path.to_owned() });
            }
        }
    }

    fn compare_pair(&mut self, old: NodeId, new: NodeId, path: &str) {
        let before = &self.old.nodes[old];
        let after = &self.new.nodes[new];
        if before.meaning != after.meaning || can_lose_values(&before.shape, &after.shape) {
            let from = self.old.describe(old);
            let to = self.new.describe(new);
            self.report(
                path,
                format!("changes from {from} to {to}, so the same bytes stand for another value"),
            );
        }
        for (number, old_name) in &before.enum_names {
            if let Some(new_name) = after.enum_names.get(number)
                && new_name != old_name
            {
                let why =
                    format!("gives the number of its value {} to {}", quoted(old_name), quoted(new_name));
                self.report(path, why);
            }
        }
        match (&before.shape, &after.shape) {
            (Shape::Array(old), Shape::Array(new)) | (Shape::Map(old), Shape::Map(new)) => {
                self.visit(*old, *new, &format!("{path}/*"));
            }
            (Shape::Record(old), Shape::Record(new)) => {
                self.compare_fields(&old.fields, &new.fields, path);
                if let (Some(old), Some(new)) = (old.additional_fields, new.additional_fields) {
                    self.visit(old, new, &format!("{path}/*"));
                }
            }
            (
                Shape::Enum { symbols: old_symbols, has_default: had_default, .. },
                Shape::Enum { symbols: new_symbols, has_default, .. },
            ) if self.detects_renames && (*had_default || *has_default) => {
                self.detect_renamed_symbol(old_symbols, new_symbols, path);
            }
            _ => {}
        }
    }

    fn detect_renamed_symbol(&mut self, old_symbols: &[String], new_symbols: &[String], path: &str) {
        let added = Vec::from_iter(new_symbols.iter().filter(|symbol| !old_symbols.contains(symbol)));
        let removed = old_symbols.iter().filter(|symbol| !new_symbols.contains(symbol));
        let mut pairs = removed.flat_map(|removed| added.iter().map(move |added| (removed, *added)));
        let has_no_gap = |(removed, added): &(&String, &String)| {
            self.between
                .iter()
                .all(|model| has_symbol(model, path, removed) || has_symbol(model, path, added))
        };
        if let Some((removed, added)) = pairs.find(has_no_gap) {
            let why = format!(
                "loses {} as it gains {}, and a reader will get the default for either",
                quoted(removed),
                quoted(added)
            );
            self.report(path, why);
        }
    }

    fn compare_fields(&mut self, old_fields: &[Field], new_fields: &[Field], path: &str) {
        let mut kept = HashSet::new();
        for new in new_fields {
            let Some(old) = new.find_in(old_fields) else { continue };
            kept.insert(&old.name);
            let field_path = format!("{path}{}", old.pointer());
            let new_name = quoted(&new.name);
            if old.name != new.name && old.number.is_some() {
                self.report(
                    &field_path,
                    format!("gives its number to {new_name}, which old readers will take for it"),
                );
            } else if self.detects_renames && old.find_in(new_fields).is_none() && !old.is_required {
                // An Avro alias lets new readers find the old field, but does not let old readers find the new one.
                let why =
                    format!("is renamed to {new_name}, and old readers will get its default with no error");
                self.report(&field_path, why);
            }
            if !has_taken_over_default(new, old, old_fields) && !has_taken_over_default(old, new, new_fields)
            {
                self.compare_defaults(old, new, &field_path);
            } else {
                self.defaults.push(ComparedDefault { path: field_path.clone(), change: None });
            }
            self.visit_field(old, new, &field_path);
        }
        if !self.detects_renames {
            return;
        }
        for removed in old_fields.iter().filter(|old| !kept.contains(&old.name)) {
            let added_fields = new_fields.iter().filter(|new| new.find_in(old_fields).is_none());
            let successors =
                Vec::from_iter(added_fields.filter(|added| self.is_silent_rename(removed, added, path)));
            if let Some(added) = successors.first() {
                let is_null_if_absent = |field: &Field| {
                    field.number.is_none() && field.default.as_ref().is_none_or(Value::is_null)
                };
                if is_null_if_absent(removed) && successors.iter().all(|field| is_null_if_absent(field)) {
                    self.renamed_without_default.push(removed.name.clone());
                }
                let why = format!(
                    "is removed while {} is added, which looks like a rename: a reader will get a default \
                     in place of the value, with no error",
                    quoted(&added.name)
                );
                self.report(&format!("{path}{}", removed.pointer()), why);
            }
        }
    }

    fn compare_defaults(&mut self, old: &Field, new: &Field, path: &str) {
        let (Some(before), Some(after)) = (&old.default, &new.default) else { return };
        let is_record = |branch: &NodeId| matches!(self.new.nodes[*branch].shape, Shape::Record(_));
        let is_same = is_same_default(before, after, self.new.branches(new.node).iter().any(is_record));
        let change = (!is_same).then(|| {
            let why = "changes its default, so the earlier events that leave it out would get another value";
            Finding::incompatible(why).within(path)
        });
        self.defaults.push(ComparedDefault { path: path.to_owned(), change });
    }

    /// Whether an added field seems to replace a removed one. It does if it has the same type, or if it is a
    /// Protobuf field with the same name and a new number.
    fn is_silent_rename(&self, removed: &Field, added: &Field, path: &str) -> bool {
        // If both are required, readers fail in both directions, and the compatibility check reports that.
        if removed.is_required && added.is_required {
            return false;
        }
        let has =
            |model: &Model, field: &Field| node_at(model, &format!("{path}{}", field.pointer())).is_some();
        let is_alike = added.name == removed.name
            || self.old.describe_without_null(removed.node) == self.new.describe_without_null(added.node);
        is_alike && self.between.iter().all(|model| has(model, removed) || has(model, added))
    }
}

fn has_symbol(model: &Model, path: &str, symbol: &String) -> bool {
    let mut branches = node_at(model, path).into_iter().flat_map(|node| model.branches(node));
    branches
        .any(|id| matches!(&model.nodes[id].shape, Shape::Enum { symbols, .. } if symbols.contains(symbol)))
}

/// Whether `field` differs from its `other` version only in that a rename has handed it the default of one of
/// `other_fields`. An event that has neither name keeps its value then.
fn has_taken_over_default(field: &Field, other: &Field, other_fields: &[Field]) -> bool {
    let source = other_fields.iter().find(|source| field.default_from.as_ref() == Some(&source.name));
    other.default == Some(Value::Null) && source.is_some_and(|source| source.default == field.default)
}

/// A number may become a floating-point one, and a record's default gains and loses members with the record.
fn is_same_default(old: &Value, new: &Value, is_record: bool) -> bool {
    match (old, new) {
        (Value::Number(old), Value::Number(new)) if old.is_f64() || new.is_f64() => {
            old.as_f64() == new.as_f64()
        }
        (Value::Object(old), Value::Object(new)) if is_record => {
            old.iter().all(|(name, old)| new.get(name).is_none_or(|new| is_same_default(old, new, false)))
        }
        _ => old == new,
    }
}

/// Returns the JSON text of a type's opaque keywords, wherever those mention an `x-unit`.
fn opaque_keywords_with_units(model: &Model, id: NodeId) -> String {
    let texts = model.opaque_keywords(id).map(|keywords| json!(keywords).to_string());
    texts.filter(|text| text.contains("x-unit")).collect()
}

/// Whether a change between two Protobuf integer types alters some values, as `int64` to `int32` does.
fn can_lose_values(old: &Shape, new: &Shape) -> bool {
    let (Shape::Scalar(old), Shape::Scalar(new)) = (old, new) else { return false };
    let lossless_changes: &[&str] = match old.name {
        "int32" => &["int64", "enum"],
        "enum" => &["int32", "int64"],
        "uint32" => &["uint64", "int64"],
        "bool" => &["int32", "int64", "uint32", "uint64", "enum"],
        "sint32" => &["sint64"],
        "int64" | "uint64" | "sint64" | "fixed32" | "fixed64" | "sfixed32" | "sfixed64" => &[],
        _ => return false,
    };
    old.name != new.name && !lossless_changes.contains(&new.name)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Similarity {
    /// The two types are not compared with each other.
    None,
    /// The types differ, but they are of the same kind, or one can be read as the other.
    Related,
    Same,
}

fn similarity(old: &Shape, new: &Shape) -> Similarity {
    match (old, new) {
        (Shape::Scalar(old), Shape::Scalar(new)) if old.name == new.name => Similarity::Same,
        (Shape::Scalar(old), Shape::Scalar(new)) if new.can_read(old.name) || old.can_read(new.name) => {
            Similarity::Related
        }
        (Shape::Record(Record { name: old, .. }), Shape::Record(Record { name: new, .. }))
        | (Shape::Enum { name: old, .. }, Shape::Enum { name: new, .. })
        | (Shape::Fixed { name: old, .. }, Shape::Fixed { name: new, .. }) => {
            if new.can_read(old) {
                Similarity::Same
            } else {
                Similarity::Related
            }
        }
        (Shape::Array(_), Shape::Array(_)) | (Shape::Map(_), Shape::Map(_)) => Similarity::Same,
        _ => Similarity::None,
    }
}
