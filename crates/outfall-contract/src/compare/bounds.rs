//! Checks that a writer stays within a reader's JSON Schema bounds, such as `maximum` and `pattern`.

use std::mem::discriminant;

use outfall_core::text::printable;
use serde_json::Value;

use super::finding::{Direction, Finding, Verdict};
use crate::model::Node;

/// Returns a finding for each of the reader's bounds that the writer may exceed.
pub fn check(reader: &Node, writer: &Node, direction: Direction) -> Vec<Finding> {
    let mut findings = Vec::new();
    if discriminant(&reader.shape) != discriminant(&writer.shape) {
        return findings;
    }
    for (keyword, reader_bound) in &reader.bounds {
        let verdict = check_bound(keyword, reader_bound, writer);
        if verdict == Verdict::Compatible {
            continue;
        }
        let why = format!(
            "has the {keyword} {} in the {} schema, and {} in the {}",
            describe(reader_bound),
            direction.reader,
            writer.bounds.get(keyword).map_or("none".into(), describe),
            direction.writer,
        );
        findings.push(Finding { path: String::new(), verdict, why });
    }
    findings
}

fn check_bound(keyword: &str, reader_bound: &Value, writer: &Node) -> Verdict {
    let writer_bound = writer.bounds.get(keyword);
    // A length or a count is always at least zero.
    let is_always_met = matches!(keyword, "minLength" | "minItems" | "minProperties") && *reader_bound == 0;
    if writer_bound == Some(reader_bound) || is_always_met {
        return Verdict::Compatible;
    }
    let is_lower = keyword.starts_with("min") || keyword == "exclusiveMinimum";
    let is_upper = keyword.starts_with("max") || keyword == "exclusiveMaximum";
    if let Some(reader_limit) = reader_bound.as_f64()
        && let Some(writer_limit) = writer_bound.and_then(Value::as_f64)
        && ((is_lower && writer_limit >= reader_limit) || (is_upper && writer_limit <= reader_limit))
    {
        return Verdict::Compatible;
    }
    // The comparison does not work out how `minimum` relates to `exclusiveMinimum`, or one pattern to another.
    let writer_has_counterpart = counterpart(keyword).is_some_and(|other| writer.bounds.contains_key(other));
    let is_unordered = writer_bound.is_some() && !is_lower && !is_upper;
    if writer_has_counterpart || is_unordered { Verdict::CannotTell } else { Verdict::Incompatible }
}

/// The exclusive form of an inclusive bound, or the reverse.
fn counterpart(keyword: &str) -> Option<&'static str> {
    match keyword {
        "minimum" => Some("exclusiveMinimum"),
        "exclusiveMinimum" => Some("minimum"),
        "maximum" => Some("exclusiveMaximum"),
        "exclusiveMaximum" => Some("maximum"),
        _ => None,
    }
}

fn describe(bound: &Value) -> String {
    printable(bound.to_string().as_bytes())
}
