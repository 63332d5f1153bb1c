//! Changes that registries let through, and after which a reader gets a wrong value and no error.

use std::collections::{BTreeSet, HashSet, VecDeque};

use outfall_core::text::quoted;

use super::{Finding, Verdict};
use crate::model::{Field, Id, Model, Shape};

const MAX_PAIRS: usize = 200_000;
const MAX_FINDINGS: usize = 50;
/// Protobuf's types that read one another, with the ones among them that lose nothing of an earlier one.
const WIDER: [(&str, &[&str]); 10] = [
    ("int32", &["int64", "enum"]),
    ("enum", &["int32", "int64"]),
    ("uint32", &["uint64", "int64"]),
    ("bool", &["int32", "int64", "uint32", "uint64", "enum"]),
    ("sint32", &["sint64"]),
    ("int64", &[]),
    ("uint64", &[]),
    ("sint64", &[]),
    ("fixed32", &[]),
    ("fixed64", &[]),
];

struct Walk<'a> {
    old: &'a Model,
    new: &'a Model,
    finds_renames: bool,
    open: VecDeque<(Id, Id, String)>,
    findings: Vec<Finding>,
}

pub fn changes(old: &Model, new: &Model, finds_renames: bool) -> Vec<Finding> {
    let mut walk = Walk { old, new, finds_renames, open: VecDeque::new(), findings: Vec::new() };
    let mut seen = HashSet::new();
    walk.enter((old.root, None), (new.root, None), String::new());
    while let Some((old, new, path)) = walk.open.pop_front().filter(|_| walk.findings.len() < MAX_FINDINGS) {
        if seen.len() == MAX_PAIRS {
            walk.findings.push(Finding::new(Verdict::CannotTell, "is too intricate to compare".into()));
            break;
        } else if seen.insert((old, new)) {
            walk.compare(old, new, &path);
        }
    }
    walk.findings
}

impl Walk<'_> {
    fn report(&mut self, path: &str, why: String) {
        self.findings.push(Finding::new(Verdict::Incompatible, why).within(path));
    }

    /// Each side is a node, with the unit of the field that has it. Giving a unit where there was none changes nothing.
    fn enter(
        &mut self,
        (old, old_unit): (Id, Option<&str>),
        (new, new_unit): (Id, Option<&str>),
        path: String,
    ) {
        let after = new_unit.or(self.new.unit(new));
        if let Some(before) = old_unit.or(self.old.unit(old)).filter(|before| Some(*before) != after) {
            self.report(
                &path,
                format!(
                    "changes its x-unit from {} to {}",
                    quoted(before),
                    after.map_or("none".into(), quoted)
                ),
            );
        }
        let hidden = |model: &Model, id| {
            String::from_iter(
                model
                    .closure(id)
                    .iter()
                    .map(|id| serde_json::json!(model.nodes[*id].opaque).to_string())
                    .filter(|text| text.contains("x-unit")),
            )
        };
        let before = hidden(self.old, old);
        if !before.is_empty() && before != hidden(self.new, new) {
            let why =
                "has an x-unit within keywords that have changed, and that this comparison does not follow";
            self.findings.push(Finding::new(Verdict::CannotTell, why.into()).within(&path));
        }
        let news = self.new.branches(new);
        for old in self.old.branches(old) {
            let likeness = |new: &Id| likeness(&self.old.nodes[old].shape, &self.new.nodes[*new].shape);
            let heir = news.iter().rev().copied().filter(|new| likeness(new) > 0).max_by_key(likeness);
            self.open.extend(heir.map(|new| (old, new, path.clone())));
        }
    }

    fn compare(&mut self, old: Id, new: Id, path: &str) {
        let (before, after) = (&self.old.nodes[old], &self.new.nodes[new]);
        let is_narrowed = match (&before.shape, &after.shape) {
            (Shape::Scalar(from), Shape::Scalar(to)) if from.name != to.name => {
                from.name.starts_with("sfixed")
                    || WIDER.iter().any(|(name, wider)| *name == from.name && !wider.contains(&to.name))
            }
            _ => false,
        };
        if before.meaning != after.meaning || is_narrowed {
            let (from, to) = (self.old.kind(old), self.new.kind(new));
            self.report(
                path,
                format!("changes from {from} to {to}, so the same bytes stand for another value"),
            );
        }
        for (number, from) in &before.labels {
            if let Some(to) = after.labels.get(number).filter(|to| *to != from) {
                self.report(
                    path,
                    format!("gives the number of its value {} to {}", quoted(from), quoted(to)),
                );
            }
        }
        match (&before.shape, &after.shape) {
            (Shape::Enum(_, olds, was_open), Shape::Enum(_, news, is_open))
                if self.finds_renames && (*was_open || *is_open) =>
            {
                let [gone, come] = [(olds, news), (news, olds)]
                    .map(|(own, others)| own.iter().find(|symbol| !others.contains(symbol)));
                if let Some((gone, come)) = gone.zip(come) {
                    self.report(
                        path,
                        format!(
                            "loses {} as it gains {}, and a reader will get the default for either",
                            quoted(gone),
                            quoted(come)
                        ),
                    );
                }
            }
            (Shape::Array(old), Shape::Array(new)) | (Shape::Map(old), Shape::Map(new)) => {
                self.enter((*old, None), (*new, None), format!("{path}/*"))
            }
            (Shape::Record(_, olds, _), Shape::Record(_, news, _)) => self.fields(olds, news, path),
            _ => {}
        }
    }

    fn fields(&mut self, olds: &[Field], news: &[Field], path: &str) {
        let mut kept = HashSet::new();
        for (old, new) in news.iter().filter_map(|new| Some((new.source(olds)?, new))) {
            kept.insert(&old.name);
            let place = format!("{path}{}", old.step());
            if old.name != new.name && old.number.is_some() {
                self.report(
                    &place,
                    format!("gives its number to {}, which old readers will take for it", quoted(&new.name)),
                );
            } else if self.finds_renames && old.source(news).is_none() && !old.is_needed {
                self.report(
                    &place,
                    format!(
                        "is renamed to {}, and old readers will get its default with no error",
                        quoted(&new.name)
                    ),
                );
            }
            self.enter((old.node, old.unit.as_deref()), (new.node, new.unit.as_deref()), place);
        }
        let kinds = |model: &Model, field: &Field| {
            BTreeSet::from_iter(
                model.branches(field.node).into_iter().map(|id| model.kind(id)).filter(|kind| kind != "null"),
            )
        };
        for old in
            olds.iter().filter(|old| self.finds_renames && !kept.contains(&old.name)).collect::<Vec<_>>()
        {
            let is_heir = |new: &&Field| {
                new.source(olds).is_none()
                    && !(old.is_needed && new.is_needed)
                    && (new.name == old.name || kinds(self.old, old) == kinds(self.new, new))
            };
            if let Some(new) = news.iter().find(is_heir) {
                let why = format!(
                    "goes as {} comes, which looks like a rename: a reader will get a default in place of the value, with no error",
                    quoted(&new.name)
                );
                self.report(&format!("{path}{}", old.step()), why);
            }
        }
    }
}

/// Zero: the one is never read as the other.
fn likeness(old: &Shape, new: &Shape) -> u8 {
    match (old, new) {
        (Shape::Scalar(old), Shape::Scalar(new)) if old.name == new.name => 2,
        (Shape::Scalar(old), Shape::Scalar(new)) => {
            u8::from(new.reads.contains(&old.name) || old.reads.contains(&new.name))
        }
        (Shape::Record(old, ..), Shape::Record(new, ..)) | (Shape::Fixed(old, _), Shape::Fixed(new, _)) => {
            1 + u8::from(new.reads(old))
        }
        (Shape::Array(_), Shape::Array(_)) | (Shape::Map(_), Shape::Map(_)) => 2,
        _ => 0,
    }
}
