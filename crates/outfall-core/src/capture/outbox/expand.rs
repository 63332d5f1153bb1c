//! Turns a JSON payload into a typed value, as Debezium's `table.expand.json.payload` does.
//!
//! Debezium infers one element type for each array. If an array has no single type, Debezium leaves the whole
//! payload as a string. Consumers can see this difference, so Outfall does the same. But Outfall keeps two things
//! that Debezium would lose: digits beyond the precision of a double, and members that only some of an array's
//! objects have.

use std::borrow::Cow;

use indexmap::IndexMap;

use crate::capture::typed::{Datum, Schema, java_double};
use crate::json::{Json, check_limits};

/// The most values in an expanded payload. Each object in an array gets a null for every member that only the
/// others have, which can square the array's size.
const MAX_VALUES: usize = 4_000_000;

/// The settings for expanding a payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expand {
    /// Members whose value is null are kept, instead of being left out.
    pub keeps_nulls: bool,
    /// Members whose value is an empty array are kept, instead of being left out.
    pub keeps_empty_arrays: bool,
}

type Members<'a, T> = IndexMap<Cow<'a, str>, T, foldhash::fast::RandomState>;

/// A parsed JSON value.
enum Node<'a> {
    Null,
    /// The name of a Kafka Connect type, and the value.
    Scalar(&'static str, Datum<'a>),
    List(Vec<Node<'a>>),
    Object(Members<'a, Node<'a>>),
}

/// The type of an expanded payload, from which its schema can be built.
#[derive(PartialEq)]
pub struct InferredType<'a>(JsonType<'a>);

#[derive(PartialEq)]
enum JsonType<'a> {
    Null,
    Scalar(&'static str),
    EmptyList,
    List(Box<JsonType<'a>>),
    Object {
        members: Members<'a, JsonType<'a>>,
        /// The type stands for several objects with different members.
        is_merged: bool,
    },
}

/// The payload has no Kafka Connect type, so it stays a string.
struct NotExpandable;

impl Expand {
    /// Returns the expanded payload and its type, or `None` if the payload stays a string. An error completes
    /// the sentence "its payload ...".
    pub fn apply(self, text: &[u8]) -> Result<Option<(Datum<'_>, InferredType<'_>)>, String> {
        if !text.starts_with(b"{") {
            return Ok(None);
        }
        check_limits(text).map_err(|violation| violation.rule)?;
        let Some(node) = Json::parse(text).ok().and_then(|json| read(json).ok()) else { return Ok(None) };
        let Ok(Some(kind)) = self.infer(&node) else { return Ok(None) };
        let mut values_left = MAX_VALUES;
        let datum =
            to_datum(node, &kind, &mut values_left).ok_or("expands to more than four million values")?;
        Ok(Some((datum, InferredType(kind))))
    }

    /// Returns the node's type, or `None` if the settings leave the node out.
    fn infer<'a>(self, node: &Node<'a>) -> Result<Option<JsonType<'a>>, NotExpandable> {
        Ok(match node {
            Node::Null => self.keeps_nulls.then_some(JsonType::Null),
            Node::Scalar(kind, _) => Some(JsonType::Scalar(kind)),
            Node::List(items) if items.is_empty() => self.keeps_empty_arrays.then_some(JsonType::EmptyList),
            Node::List(items) => {
                let mut present = items.iter().filter(|item| !matches!(item, Node::Null));
                let first = present.next().unwrap_or(&Node::Null);
                let mut kind = match self.infer(first)?.ok_or(NotExpandable)? {
                    JsonType::EmptyList => JsonType::List(Box::new(JsonType::Scalar("string"))),
                    kind => kind,
                };
                for item in present {
                    merge(&mut kind, self.infer(item)?.unwrap_or(JsonType::EmptyList))?;
                }
                Some(JsonType::List(Box::new(kind)))
            }
            Node::Object(nodes) => {
                let mut members = Members::default();
                for (name, node) in nodes {
                    if let Some(kind) = self.infer(node)? {
                        members.insert(name.clone(), kind);
                    }
                }
                if members.contains_key("") {
                    return Err(NotExpandable);
                }
                Some(JsonType::Object { members, is_merged: false })
            }
        })
    }
}

fn read(json: Json<'_>) -> Result<Node<'_>, NotExpandable> {
    let text = json.raw();
    let literal = Datum::Literal(text.as_bytes().into());
    Ok(match text.as_bytes().first() {
        Some(b'{') => {
            let members = json.members().map_err(|_| NotExpandable)?.into_iter();
            Node::Object(members.map(|(name, value)| Ok((name, read(value)?))).collect::<Result<_, _>>()?)
        }
        Some(b'[') => Node::List(
            json.items().map_err(|_| NotExpandable)?.into_iter().map(read).collect::<Result<_, _>>()?,
        ),
        Some(b'"') => Node::Scalar(
            "string",
            Datum::Text(match json.text().map_err(|_| NotExpandable)? {
                Cow::Borrowed(text) => text.as_bytes().into(),
                Cow::Owned(text) => text.into_bytes().into(),
            }),
        ),
        Some(b'n') => Node::Null,
        Some(b't' | b'f') => Node::Scalar("boolean", literal),
        _ if text.contains(['.', 'e', 'E']) => Node::Scalar("double", exact_double(text).unwrap_or(literal)),
        _ => match text.parse::<i64>().map_err(|_| NotExpandable)? {
            // This turns `-0` into `0`.
            0 => Node::Scalar("int32", Datum::number(0)),
            number => Node::Scalar(if i32::try_from(number).is_ok() { "int32" } else { "int64" }, literal),
        },
    })
}

/// Returns the number as Java prints a double, or `None` if that would change its digits.
fn exact_double(text: &str) -> Option<Datum<'static>> {
    let shortest = format!("{:e}", text.parse::<f64>().ok().filter(|number| number.is_finite())?);
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    (digits(text) == digits(&shortest)).then(|| Datum::number(java_double(&shortest)))
}

/// Widens `merged`, the type of an array's elements so far, to cover an element of the type `new` as well.
fn merge<'a>(merged: &mut JsonType<'a>, new: JsonType<'a>) -> Result<(), NotExpandable> {
    match (&mut *merged, new) {
        (merged, new) if *merged == new => {}
        (_, JsonType::Null) | (JsonType::List(_), JsonType::EmptyList) => {}
        (JsonType::Null, new) | (JsonType::EmptyList, new @ JsonType::List(_)) => *merged = new,
        (JsonType::List(merged), JsonType::List(new)) => merge(merged, *new)?,
        (JsonType::Object { members, is_merged }, JsonType::Object { members: more, .. }) => {
            *is_merged = true;
            for (name, kind) in more {
                merge(members.entry(name).or_insert(JsonType::Null), kind)?;
            }
        }
        _ => return Err(NotExpandable),
    }
    Ok(())
}

/// Converts a node to a value of the type `kind`, with a null for each member that an object lacks. Returns
/// `None` if that takes more than `values_left` values.
fn to_datum<'a>(node: Node<'a>, kind: &JsonType<'a>, values_left: &mut usize) -> Option<Datum<'a>> {
    *values_left = values_left.checked_sub(1)?;
    Some(match (node, kind) {
        (Node::Scalar(_, datum), _) => datum,
        (Node::List(items), JsonType::List(kind)) => Datum::List(
            items.into_iter().map(|item| to_datum(item, kind, values_left)).collect::<Option<_>>()?,
        ),
        (Node::List(_), _) => Datum::List(Vec::new()),
        (Node::Object(mut values), JsonType::Object { members, .. }) => {
            let member = |(name, kind): (&Cow<'a, str>, &JsonType<'a>)| {
                Some((
                    name.clone(),
                    to_datum(values.swap_remove(name).unwrap_or(Node::Null), kind, values_left)?,
                ))
            };
            Datum::Struct(members.iter().map(member).collect::<Option<_>>()?)
        }
        (Node::Null | Node::Object(_), _) => Datum::Null,
    })
}

impl InferredType<'_> {
    /// Builds the payload's schema. Each struct is named after its path, which starts with `name`.
    pub fn schema(&self, name: Option<&str>) -> Schema {
        schema(&self.0, name)
    }
}

fn schema(kind: &JsonType<'_>, name: Option<&str>) -> Schema {
    match kind {
        JsonType::Null => Schema::of("bytes"),
        JsonType::Scalar(kind) => Schema::of(kind),
        JsonType::EmptyList => Schema::array(Schema::of("string")),
        JsonType::List(items) => {
            Schema::array(schema(items, name.filter(|_| matches!(**items, JsonType::Object { .. }))))
        }
        JsonType::Object { members, is_merged } => {
            let field = |(member, kind): (&Cow<'_, str>, _)| {
                let path = name.map_or(member.to_string(), |name| format!("{name}.{member}"));
                (member.to_string(), schema(kind, Some(&path)))
            };
            Schema {
                is_optional: !is_merged,
                ..Schema::record(name.map(str::to_owned), members.iter().map(field).collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(expand: Expand, text: &str) -> Option<String> {
        expand.apply(text.as_bytes()).unwrap().map(|(datum, _)| String::from_utf8(datum.to_json()).unwrap())
    }

    #[test]
    fn a_payload_is_expanded_as_debezium_does_it_but_loses_nothing() {
        for (text, expected) in [
            (
                r#"{"a": null, "b": [], "c": {}, "d": 10.50, "e": 1e7, "a": 2}"#,
                Some(r#"{"a":2,"c":{},"d":10.5,"e":1.0E7}"#),
            ),
            (
                r#"{"a": 0.1234567890123456789, "b": 1e999, "c": 1e-999}"#,
                Some(r#"{"a":0.1234567890123456789,"b":1e999,"c":1e-999}"#),
            ),
            (
                r#"{"a": [{"y": {"p": 1}}, {"y": {"q": 2}}]}"#,
                Some(r#"{"a":[{"y":{"p":1,"q":null}},{"y":{"p":null,"q":2}}]}"#),
            ),
            (r#"{"a": [{"l": []}, {"l": [null, 1]}]}"#, Some(r#"{"a":[{"l":[]},{"l":[null,1]}]}"#)),
            (r#"{"a": [1, 2.5]}"#, None),
            (r#"{"a": [1, 3000000000]}"#, None),
            (r#"{"a": [{}, []]}"#, None),
            (r#"{"a": [null]}"#, None),
            (r#"{"a": 12345678901234567890}"#, None),
            ("[1]", None),
            (" {}", None),
            ("{", None),
        ] {
            assert_eq!(expanded(Expand::default(), text).as_deref(), expected, "{text}");
        }
        let text = r#"{"a":null,"b":[],"c":[null]}"#;
        assert_eq!(expanded(Expand { keeps_nulls: true, keeps_empty_arrays: true }, text).unwrap(), text);
    }

    #[test]
    fn what_is_too_deep_or_grows_too_much_is_refused() {
        let deep = format!("{}1{}", "{\"a\":".repeat(100), "}".repeat(100));
        let wide = format!(
            "{{\"a\": [{}]}}",
            Vec::from_iter((0..2100).map(|n| format!("{{\"k{n}\": 1}}"))).join(",")
        );
        for (text, rule) in [(deep, "deeper"), (wide, "million")] {
            assert!(Expand::default().apply(text.as_bytes()).is_err_and(|why| why.contains(rule)));
        }
    }
}
