//! Checks whether a reader's schema can read everything that a writer's schema can write.
//!
//! The check walks both models together, one pair of types at a time. In a recursive schema it meets a pair
//! again while that pair is still being checked, and then it treats the pair as compatible. That is sound,
//! because the first visit reports any problem within the cycle.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem::discriminant;

use outfall_core::text::{printable, quoted};
use serde_json::{Value, json};

use super::bounds;
use super::finding::{Direction, Finding, Verdict};
use crate::json_schema::types_of;
use crate::model::{Field, Model, Node, NodeId, Record, Shape};

const MAX_DEPTH: usize = 400;
const MAX_PAIRS: usize = 200_000;
const MAX_FINDINGS: usize = 50;

struct Checker<'a> {
    reader: &'a Model,
    writer: &'a Model,
    direction: Direction,
    /// The findings for each pair of a reader's node and a writer's node that has been visited.
    results: HashMap<(NodeId, NodeId), Vec<Finding>>,
    depth: usize,
}

/// Returns the reasons why `reader` may fail to read what `writer` writes.
pub fn check(reader: &Model, writer: &Model, direction: Direction) -> Vec<Finding> {
    let mut checker = Checker { reader, writer, direction, results: HashMap::new(), depth: 0 };
    let mut findings = checker.check_pair(reader.root, writer.root);
    for name in writer.declared_messages.difference(&reader.declared_messages) {
        findings.push(Finding::incompatible(format!(
            "has the message {} in the {} file, and not in the {}",
            quoted(name),
            direction.writer,
            direction.reader
        )));
    }
    findings
}

impl Checker<'_> {
    /// Checks a pair of types once, and returns its findings with the worst first.
    fn check_pair(&mut self, reader: NodeId, writer: NodeId) -> Vec<Finding> {
        if let Some(findings) = self.results.get(&(reader, writer)) {
            return findings.clone();
        }
        if self.depth == MAX_DEPTH || self.results.len() == MAX_PAIRS {
            return vec![Finding::cannot_tell("is too deep or too complex to compare")];
        }
        self.results.insert((reader, writer), Vec::new());
        self.depth += 1;
        let mut findings =
            if have_same_opaque_keywords(&self.reader.nodes[reader], &self.writer.nodes[writer]) {
                self.check_types(reader, writer)
            } else {
                self.check_opaque(reader, writer)
            };
        self.depth -= 1;
        findings.dedup();
        findings.sort_by_key(|finding| Reverse(finding.verdict));
        findings.truncate(MAX_FINDINGS);
        self.results.insert((reader, writer), findings.clone());
        findings
    }

    /// Checks a pair whose opaque keywords may differ. If one side merely wraps another type, as a `$ref` does,
    /// the wrapped type may still have the same keywords as the other side.
    fn check_opaque(&mut self, reader: NodeId, writer: NodeId) -> Vec<Finding> {
        let reader_node = &self.reader.nodes[reader];
        let writer_node = &self.writer.nodes[writer];
        match (&reader_node.shape, &writer_node.shape) {
            (Shape::Any, _) if !reader_node.has_opaque_keywords() => Vec::new(),
            (_, Shape::Union(wrapped)) if !writer_node.has_opaque_keywords() && wrapped.len() <= 1 => {
                wrapped.iter().flat_map(|wrapped| self.check_pair(reader, *wrapped)).collect()
            }
            (Shape::Union(wrapped), _) if !reader_node.has_opaque_keywords() && wrapped.len() == 1 => {
                self.check_pair(wrapped[0], writer)
            }
            _ => {
                let mut keywords =
                    reader_node.opaque_keywords.keys().chain(writer_node.opaque_keywords.keys());
                let keyword = quoted(keywords.next().map_or("", String::as_str));
                vec![Finding::cannot_tell(format!("uses {keyword}, which this comparison does not follow"))]
            }
        }
    }

    /// Checks a pair whose opaque keywords are the same, so that they can be ignored.
    fn check_types(&mut self, reader: NodeId, writer: NodeId) -> Vec<Finding> {
        let reader_node = &self.reader.nodes[reader];
        let writer_node = &self.writer.nodes[writer];
        match (&reader_node.shape, &writer_node.shape) {
            (Shape::Any, _) => Vec::new(),
            // Both sides are unwrapped together. Otherwise the reader's opaque keywords would be compared again,
            // with a branch that does not have them.
            (_, Shape::Union(_)) if writer_node.has_opaque_keywords() => {
                let reader_branches = self.reader.branches(reader);
                let writer_branches = self.writer.branches(writer);
                writer_branches
                    .into_iter()
                    .flat_map(|branch| self.check_any_branch(reader, &reader_branches, branch))
                    .collect()
            }
            (_, Shape::Union(branches)) => {
                branches.iter().flat_map(|branch| self.check_pair(reader, *branch)).collect()
            }
            (_, Shape::Values(values)) => {
                values.iter().filter_map(|value| self.check_value(reader, value)).collect()
            }
            (Shape::Union(branches), _) => self.check_any_branch(reader, branches, writer),
            _ => {
                let mut findings = self.check_shapes(reader, writer);
                findings.extend(bounds::check(reader_node, writer_node, self.direction));
                findings
            }
        }
    }

    /// Checks that one of the reader's branches can read the writer's type. If none can, the findings are those
    /// of a branch that might be able to, or else those of the first branch that resembles the writer's type.
    fn check_any_branch(&mut self, reader: NodeId, branches: &[NodeId], writer: NodeId) -> Vec<Finding> {
        let mut closest = None;
        for branch in branches {
            let findings = self.check_pair(*branch, writer);
            let is_similar = match (&self.reader.nodes[*branch].shape, &self.writer.nodes[writer].shape) {
                (Shape::Scalar(read), Shape::Scalar(written)) => read.can_read(written.name),
                (read, written) => discriminant(read) == discriminant(written) || branches.len() == 1,
            };
            match Verdict::worst(&findings) {
                Verdict::Compatible => return findings,
                Verdict::CannotTell => closest = Some(findings),
                Verdict::Incompatible if is_similar && closest.is_none() => closest = Some(findings),
                Verdict::Incompatible => {}
            }
        }
        closest.unwrap_or_else(|| vec![self.type_mismatch(reader, writer)])
    }

    /// Checks a pair in which neither type is a union.
    fn check_shapes(&mut self, reader: NodeId, writer: NodeId) -> Vec<Finding> {
        match (&self.reader.nodes[reader].shape, &self.writer.nodes[writer].shape) {
            (Shape::Scalar(read), Shape::Scalar(written)) if read.can_read(written.name) => Vec::new(),
            (Shape::Fixed { name: read, .. }, Shape::Fixed { name: written, .. })
            | (Shape::Enum { name: read, .. }, Shape::Enum { name: written, .. })
            | (Shape::Record(Record { name: read, .. }), Shape::Record(Record { name: written, .. }))
                if !read.can_read(written) =>
            {
                let Direction { reader, writer } = self.direction;
                vec![Finding::incompatible(format!(
                    "is of the type {} in the {writer} schema, and of {} in the {reader}",
                    quoted(&written.full),
                    quoted(&read.full)
                ))]
            }
            (Shape::Fixed { size: read, .. }, Shape::Fixed { size: written, .. }) if read == written => {
                Vec::new()
            }
            (Shape::Enum { has_default: true, .. }, Shape::Enum { .. }) => Vec::new(),
            (Shape::Enum { symbols: read, .. }, Shape::Enum { symbols: written, .. }) => {
                let unknown = written.iter().filter(|symbol| !read.contains(symbol));
                unknown.map(|symbol| self.unknown_symbol(symbol)).collect()
            }
            (Shape::Array(read), Shape::Array(written)) | (Shape::Map(read), Shape::Map(written)) => {
                self.check_child(*read, *written, "/*")
            }
            (Shape::Record(read), Shape::Record(written)) => {
                let mut findings = self.check_fields(read, written);
                findings
                    .extend(written.fields.iter().filter_map(|field| self.check_oneof(read, written, field)));
                findings
            }
            _ => vec![self.type_mismatch(reader, writer)],
        }
    }

    /// Checks the type of a field or an item, and puts `pointer` before the path of each finding.
    fn check_child(&mut self, reader: NodeId, writer: NodeId, pointer: &str) -> Vec<Finding> {
        self.check_pair(reader, writer).into_iter().map(|finding| finding.within(pointer)).collect()
    }

    fn check_fields(&mut self, reader: &Record, writer: &Record) -> Vec<Finding> {
        let mut findings = Vec::new();
        for field in &reader.fields {
            let written = field.find_in(&writer.fields);
            let type_findings = match written.map(|written| written.node).or(writer.additional_fields) {
                Some(written_type) => self.check_child(field.node, written_type, &field.pointer()),
                None => Vec::new(),
            };
            if field.is_required && !written.is_some_and(|written| written.is_always_written) {
                let Direction { reader, writer } = self.direction;
                let why = format!("can be absent under the {writer} schema, and the {reader} one needs it");
                findings.push(Finding::incompatible(why).within(&field.pointer()));
            } else {
                findings.extend(type_findings);
            }
        }
        // In JSON Schema, the fields that the reader does not declare must match its `additionalProperties`.
        if let Some(additional) = reader.additional_fields {
            for written in writer.fields.iter().filter(|written| written.find_in(&reader.fields).is_none()) {
                findings.extend(self.check_child(additional, written.node, &written.pointer()));
            }
            if let Some(written_additional) = writer.additional_fields {
                findings.extend(self.check_child(additional, written_additional, "/*"));
            }
        }
        findings
    }

    /// Checks one of the writer's Protobuf fields against the reader's oneofs.
    fn check_oneof(&self, reader: &Record, writer: &Record, written: &Field) -> Option<Finding> {
        let why = match written.find_in(&reader.fields) {
            // If the reader's oneof lacks this member, the reader cannot tell the member from an unset oneof.
            None => {
                oneof_members(reader, written.oneof.as_ref()?).next()?;
                format!("is a member of a oneof that the {} schema has without it", self.direction.reader)
            }
            // A reader keeps only one member of a oneof, so it loses a value if the writer sets two of them.
            Some(read) => {
                oneof_members(reader, read.oneof.as_ref()?)
                    .filter_map(|member| member.find_in(&writer.fields))
                    .find(|other| can_both_be_set(written, other))?;
                let Direction { reader, writer } = self.direction;
                format!(
                    "shares a oneof in the {reader} schema with a field that the {writer} one can write beside it"
                )
            }
        };
        Some(Finding::incompatible(why).within(&written.pointer()))
    }

    /// Checks that the reader accepts one of the values in the writer's `enum` or `const`.
    fn check_value(&self, reader: NodeId, value: &Value) -> Option<Finding> {
        let branches = self.reader.branches(reader);
        let best = branches.into_iter().map(|branch| accepts_value(&self.reader.nodes[branch], value)).min();
        if best == Some(Verdict::Compatible) && self.reader.is_fully_modelled(reader) {
            return None;
        }
        let Direction { reader, writer } = self.direction;
        let value = printable(value.to_string().as_bytes());
        Some(match best {
            Some(Verdict::Compatible | Verdict::CannotTell) => Finding::cannot_tell(format!(
                "can be {value} under the {writer} schema, and the {reader} one has limits"
            )),
            Some(Verdict::Incompatible) | None => Finding::incompatible(format!(
                "can be {value} under the {writer} schema, and not under the {reader}"
            )),
        })
    }

    fn type_mismatch(&self, reader: NodeId, writer: NodeId) -> Finding {
        let wanted = self.reader.describe(reader);
        let written = self.writer.describe(writer);
        let Direction { reader, writer } = self.direction;
        Finding::incompatible(match (wanted.as_str(), written.as_str()) {
            ("nothing", _) => {
                format!("can be there under the {writer} schema, and the {reader} one forbids it")
            }
            (_, "anything") => format!(
                "can be anything under the {writer} schema, which leaves it open, and the {reader} one wants {wanted}"
            ),
            _ => format!("can be {written} under the {writer} schema, and the {reader} one wants {wanted}"),
        })
    }

    fn unknown_symbol(&self, symbol: &str) -> Finding {
        let Direction { reader, writer } = self.direction;
        Finding::incompatible(format!(
            "can be {} under the {writer} schema, and the {reader} enum has neither that nor a default",
            quoted(symbol)
        ))
    }
}

/// Keywords that contain a `$ref` never count as the same, because the target may have changed.
fn have_same_opaque_keywords(reader: &Node, writer: &Node) -> bool {
    reader.opaque_keywords == writer.opaque_keywords
        && !json!(reader.opaque_keywords).to_string().contains("\"$ref\"")
}

fn oneof_members<'a>(record: &'a Record, oneof: &'a str) -> impl Iterator<Item = &'a Field> {
    record.fields.iter().filter(move |field| field.oneof.as_deref() == Some(oneof))
}

/// Whether two fields of one message can be set at the same time.
fn can_both_be_set(first: &Field, second: &Field) -> bool {
    let share_a_oneof = first.oneof.is_some() && first.oneof == second.oneof;
    first.number != second.number && !share_a_oneof
}

/// Decides whether a type accepts a value. It does not evaluate bounds, fields, items or opaque keywords.
fn accepts_value(node: &Node, value: &Value) -> Verdict {
    // The numbers 1 and 1.0 are equal in JSON Schema.
    let is_equal =
        |listed: &Value| listed == value || (listed.is_number() && listed.as_f64() == value.as_f64());
    match &node.shape {
        Shape::Values(listed) if listed.iter().any(is_equal) => Verdict::Compatible,
        Shape::Scalar(scalar) if !scalar.can_read(types_of(value)[0]) => Verdict::Incompatible,
        Shape::Scalar(_) if node.bounds.is_empty() => Verdict::Compatible,
        Shape::Any if !node.has_opaque_keywords() => Verdict::Compatible,
        Shape::Scalar(_) | Shape::Any => Verdict::CannotTell,
        Shape::Array(_) | Shape::Record(_) if value.is_array() || value.is_object() => Verdict::CannotTell,
        _ => Verdict::Incompatible,
    }
}
