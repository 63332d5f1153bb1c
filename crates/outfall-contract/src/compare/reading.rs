//! Whether one schema reads all that another can write.
//!
//! A pair of types that is met again while it is being judged counts as readable. That is sound for types that
//! hold themselves, since any obstacle within the circle is found on the first way round.

use std::collections::HashMap;
use std::mem::discriminant;

use outfall_core::text::{printable, quoted};
use serde_json::Value;

use super::{Finding, Verdict, worst};
use crate::json_schema::model::type_of;
use crate::model::{Field, Id, Model, Name, Node, Rest, Shape};

const MAX_DEPTH: usize = 400;
const MAX_PAIRS: usize = 200_000;
const MAX_FINDINGS: usize = 50;

struct ReadCheck<'a> {
    reader: &'a Model,
    writer: &'a Model,
    /// What the two are called.
    sides: [&'a str; 2],
    known: HashMap<(Id, Id), Vec<Finding>>,
    depth: usize,
}

pub fn obstacles(reader: &Model, writer: &Model, sides: [&str; 2]) -> Vec<Finding> {
    let mut findings =
        ReadCheck { reader, writer, sides, known: HashMap::new(), depth: 0 }.pair(reader.root, writer.root);
    let lacking = |name| {
        format!("has the message {} in the {} file, and not in the {}", quoted(name), sides[1], sides[0])
    };
    findings.extend(writer.declared.difference(&reader.declared).map(lacking).flat_map(broken));
    findings
}

fn broken(why: String) -> Vec<Finding> {
    vec![Finding::new(Verdict::Incompatible, why)]
}

fn doubted(why: String) -> Vec<Finding> {
    vec![Finding::new(Verdict::CannotTell, why)]
}

fn within(findings: &[Finding], step: &str) -> Vec<Finding> {
    findings.iter().map(|finding| finding.within(step)).collect()
}

impl ReadCheck<'_> {
    fn pair(&mut self, reader: Id, writer: Id) -> Vec<Finding> {
        if let Some(known) = self.known.get(&(reader, writer)) {
            return known.clone();
        } else if self.depth == MAX_DEPTH || self.known.len() == MAX_PAIRS {
            return doubted("is too deep or too intricate to compare".into());
        }
        self.known.insert((reader, writer), Vec::new());
        self.depth += 1;
        let mut findings = self.judge(reader, writer);
        self.depth -= 1;
        findings.dedup();
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
        findings.truncate(MAX_FINDINGS);
        self.known.insert((reader, writer), findings.clone());
        findings
    }

    fn judge(&mut self, reader: Id, writer: Id) -> Vec<Finding> {
        let (ours, theirs) = (&self.reader.nodes[reader], &self.writer.nodes[writer]);
        // Equal text says nothing of what a $ref within it leads to.
        let is_same =
            ours.opaque == theirs.opaque && !serde_json::json!(ours.opaque).to_string().contains("\"$ref\"");
        match (&ours.shape, &theirs.shape) {
            (Shape::Any, _) if ours.opaque.is_empty() => return Vec::new(),
            _ if is_same => {}
            (_, Shape::Union(only))
                if theirs.opaque.is_empty() && only.len() <= 1 && !ours.opaque.is_empty() =>
            {
                return only.iter().flat_map(|only| self.pair(reader, *only)).collect();
            }
            (Shape::Union(only), _) if ours.opaque.is_empty() && only.len() == 1 => {
                return self.pair(only[0], writer);
            }
            _ => {
                let keyword =
                    ours.opaque.keys().chain(theirs.opaque.keys()).next().map_or("", |keyword| keyword);
                return doubted(format!("uses {}, which this comparison does not follow", quoted(keyword)));
            }
        }
        match (&ours.shape, &theirs.shape) {
            (Shape::Any, _) => Vec::new(),
            (_, Shape::Union(_)) if !theirs.opaque.is_empty() => {
                let (own, others) = (self.reader.branches(reader), self.writer.branches(writer));
                others.into_iter().flat_map(|other| self.choose(reader, &own, other)).collect()
            }
            (_, Shape::Union(branches)) => {
                branches.iter().flat_map(|branch| self.pair(reader, *branch)).collect()
            }
            (_, Shape::Values(values)) => values.iter().flat_map(|value| self.value(reader, value)).collect(),
            (Shape::Union(branches), _) => self.choose(reader, branches, writer),
            _ => [self.shapes(reader, writer), self.bounds(ours, theirs)].concat(),
        }
    }

    /// One branch must read it. If none does, the obstacles are those of the branch that is most like it.
    fn choose(&mut self, reader: Id, branches: &[Id], writer: Id) -> Vec<Finding> {
        let mut nearest = None;
        for branch in branches {
            let findings = self.pair(*branch, writer);
            let kind = |shape| discriminant(shape);
            let is_alike = match (&self.reader.nodes[*branch].shape, &self.writer.nodes[writer].shape) {
                (Shape::Scalar(ours), Shape::Scalar(theirs)) => {
                    ours.name == theirs.name || ours.reads.contains(&theirs.name)
                }
                (ours, theirs) => kind(ours) == kind(theirs) || branches.len() == 1,
            };
            match worst(&findings) {
                Verdict::Compatible => return findings,
                Verdict::CannotTell => nearest = Some(findings),
                Verdict::Incompatible => nearest = nearest.or(is_alike.then_some(findings)),
            }
        }
        nearest.unwrap_or_else(|| self.mismatch(reader, writer))
    }

    fn mismatch(&self, reader: Id, writer: Id) -> Vec<Finding> {
        let ([ours, theirs], own, other) = (self.sides, self.reader.kind(reader), self.writer.kind(writer));
        match (&*own, &*other) {
            ("nothing", _) => {
                broken(format!("can be there under the {theirs} schema, and the {ours} one forbids it"))
            }
            (_, "anything") => broken(format!(
                "can be anything under the {theirs} schema, which leaves it open, and the {ours} one wants {own}"
            )),
            _ => broken(format!("can be {other} under the {theirs} schema, and the {ours} one wants {own}")),
        }
    }

    fn shapes(&mut self, reader: Id, writer: Id) -> Vec<Finding> {
        let [ours, theirs] = self.sides;
        let renamed = |own: &Name, other: &Name| {
            broken(format!(
                "is of the type {} in the {theirs} schema, and of {} in the {ours}",
                quoted(&other.full),
                quoted(&own.full)
            ))
        };
        match (&self.reader.nodes[reader].shape, &self.writer.nodes[writer].shape) {
            (Shape::Scalar(own), Shape::Scalar(other))
                if own.name == other.name || own.reads.contains(&other.name) =>
            {
                Vec::new()
            }
            (Shape::Fixed(own, _), Shape::Fixed(other, _))
            | (Shape::Enum(own, ..), Shape::Enum(other, ..))
            | (Shape::Record(own, ..), Shape::Record(other, ..))
                if !own.reads(other) =>
            {
                renamed(own, other)
            }
            (Shape::Fixed(_, own), Shape::Fixed(_, other)) if own == other => Vec::new(),
            (Shape::Enum(_, own, is_open), Shape::Enum(_, others, _)) => {
                let lacking = |symbol| {
                    format!(
                        "can be {} under the {theirs} schema, and the {ours} enum has neither that nor a default",
                        quoted(symbol)
                    )
                };
                others
                    .iter()
                    .filter(|symbol| !is_open && !own.contains(symbol))
                    .map(lacking)
                    .flat_map(broken)
                    .collect()
            }
            (Shape::Array(own), Shape::Array(other)) | (Shape::Map(own), Shape::Map(other)) => {
                within(&self.pair(*own, *other), "/*")
            }
            (Shape::Record(_, own, own_rest), Shape::Record(_, others, other_rest)) => {
                [self.fields((own, *own_rest), (others, *other_rest)), self.oneofs(own, others)].concat()
            }
            _ => self.mismatch(reader, writer),
        }
    }

    fn fields(
        &mut self,
        (own, own_rest): (&[Field], Rest),
        (others, other_rest): (&[Field], Rest),
    ) -> Vec<Finding> {
        let ([ours, theirs], mut findings) = (self.sides, Vec::new());
        for field in own {
            let source = field.source(others);
            let mut found = match (source, other_rest) {
                (Some(&Field { node, .. }), _) | (None, Rest::Held(node)) => self.pair(field.node, node),
                (None, Rest::Skipped) => Vec::new(),
            };
            if field.is_needed && !source.is_some_and(|source| source.is_always_written) {
                found =
                    broken(format!("can be absent under the {theirs} schema, and the {ours} one needs it"));
            }
            findings.extend(within(&found, &field.step()));
        }
        if let Rest::Held(rest) = own_rest {
            for other in others.iter().filter(|other| other.source(own).is_none()) {
                findings.extend(within(&self.pair(rest, other.node), &other.step()));
            }
            if let Rest::Held(other_rest) = other_rest {
                findings.extend(within(&self.pair(rest, other_rest), "/*"));
            }
        }
        findings
    }

    /// A reader keeps one member of a oneof, and cannot tell a member that it lacks from none.
    fn oneofs(&self, own: &[Field], others: &[Field]) -> Vec<Finding> {
        let [ours, theirs] = self.sides;
        let judge = |other: &Field| {
            let field = other.source(own);
            let why = match (field.and_then(|field| field.oneof.as_ref()), &other.oneof) {
                (None, Some(oneof))
                    if field.is_none() && own.iter().any(|field| field.oneof.as_ref() == Some(oneof)) =>
                {
                    format!("is a member of a oneof that the {ours} schema has without it")
                }
                (Some(oneof), _)
                    if own
                        .iter()
                        .filter(|mate| mate.oneof.as_ref() == Some(oneof))
                        .filter_map(|mate| mate.source(others))
                        .any(|mate| {
                            mate.number != other.number && (mate.oneof.is_none() || mate.oneof != other.oneof)
                        }) =>
                {
                    format!(
                        "shares a oneof in the {ours} schema with a field that the {theirs} one can write beside it"
                    )
                }
                _ => return None,
            };
            Some(Finding::new(Verdict::Incompatible, why).within(&other.step()))
        };
        others.iter().filter_map(judge).collect()
    }

    fn value(&self, reader: Id, value: &Value) -> Vec<Finding> {
        let kind = type_of(value)[0];
        let judge = |id: Id| match &self.reader.nodes[id] {
            Node { shape: Shape::Values(own), .. }
                if own
                    .iter()
                    .any(|own| own == value || (own.is_number() && own.as_f64() == value.as_f64())) =>
            {
                Verdict::Compatible
            }
            Node { shape: Shape::Scalar(own), bounds, .. }
                if own.name == kind || own.reads.contains(&kind) =>
            {
                if bounds.is_empty() {
                    Verdict::Compatible
                } else {
                    Verdict::CannotTell
                }
            }
            Node { shape: Shape::Any, opaque, .. } => {
                if opaque.is_empty() {
                    Verdict::Compatible
                } else {
                    Verdict::CannotTell
                }
            }
            Node { shape: Shape::Array(_) | Shape::Record(..), .. }
                if value.is_array() || value.is_object() =>
            {
                Verdict::CannotTell
            }
            _ => Verdict::Incompatible,
        };
        let ([ours, theirs], shown) = (self.sides, printable(value.to_string().as_bytes()));
        let is_plain = self.reader.closure(reader).iter().all(|id| self.reader.nodes[*id].opaque.is_empty());
        match self.reader.branches(reader).into_iter().map(judge).min() {
            Some(Verdict::Compatible) if is_plain => Vec::new(),
            Some(Verdict::Compatible | Verdict::CannotTell) => {
                doubted(format!("can be {shown} under the {theirs} schema, and the {ours} one has limits"))
            }
            _ => broken(format!("can be {shown} under the {theirs} schema, and not under the {ours}")),
        }
    }

    /// The writer must keep within each of the reader's limits.
    fn bounds(&self, reader: &Node, writer: &Node) -> Vec<Finding> {
        let [ours, theirs] = self.sides;
        let judge = |(keyword, own): (&&str, &Value)| {
            let other = writer.bounds.get(keyword);
            let is_lower = keyword.to_lowercase().contains("min");
            let is_range = is_lower || keyword.to_lowercase().contains("max");
            let has_twin = keyword.ends_with("imum")
                && writer
                    .bounds
                    .keys()
                    .any(|twin| twin != keyword && twin.ends_with(&keyword[keyword.len() - 6..]));
            let verdict = match (own.as_f64(), other.and_then(Value::as_f64)) {
                _ if other == Some(own) || (*own == 0 && is_lower && !keyword.ends_with("imum")) => {
                    return None;
                }
                (Some(own), Some(other))
                    if is_range && (if is_lower { other >= own } else { other <= own }) =>
                {
                    return None;
                }
                _ if has_twin || (other.is_some() && !is_range) => Verdict::CannotTell,
                _ => Verdict::Incompatible,
            };
            let shown = |limit: Option<&Value>| {
                limit.map_or("none".into(), |limit| printable(limit.to_string().as_bytes()))
            };
            Some(Finding::new(
                verdict,
                format!(
                    "has the {keyword} {} in the {ours} schema, and {} in the {theirs}",
                    shown(Some(own)),
                    shown(other)
                ),
            ))
        };
        if discriminant(&reader.shape) == discriminant(&writer.shape) {
            reader.bounds.iter().filter_map(judge).collect()
        } else {
            Vec::new()
        }
    }
}
