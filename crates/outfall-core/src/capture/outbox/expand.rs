//! A JSON payload as a typed value, the way that Debezium's `table.expand.json.payload` makes one.
//!
//! Debezium infers one type for each array, and leaves a payload as a string where there is none.
//! Consumers see that, so it is the same here. What it would lose is kept: digits beyond a double's,
//! and members that only some of an array's objects have.

use std::borrow::Cow;

use indexmap::IndexMap;

use crate::capture::typed::{Datum, Schema, java_double};
use crate::json::{Json, check_limits};

/// Each object of an array gets a null for every member of the others, which can square its size.
const MAX_VALUES: usize = 4_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expand {
    pub keeps_nulls: bool,
    pub keeps_empty_arrays: bool,
}

type Members<'a, T> = IndexMap<Cow<'a, str>, T, foldhash::fast::RandomState>;

enum Node<'a> {
    Null,
    Scalar(&'static str, Datum<'a>),
    List(Vec<Node<'a>>),
    Object(Members<'a, Node<'a>>),
}

#[derive(PartialEq)]
pub struct Inferred<'a>(Kind<'a>);

#[derive(PartialEq)]
enum Kind<'a> {
    Null,
    Scalar(&'static str),
    EmptyList,
    List(Box<Kind<'a>>),
    /// It is merged if it stands for objects of different shapes.
    Object {
        members: Members<'a, Kind<'a>>,
        is_merged: bool,
    },
}

/// The payload has no one type.
struct Untyped;

impl Expand {
    /// `None`: it stays a string. The error completes "its payload".
    pub fn apply(self, text: &[u8]) -> Result<Option<(Datum<'_>, Inferred<'_>)>, String> {
        if !text.starts_with(b"{") {
            return Ok(None);
        }
        check_limits(text).map_err(|breach| breach.rule)?;
        let Some(node) = Json::parse(text).ok().and_then(|json| read(json).ok()) else { return Ok(None) };
        let Ok(Some(kind)) = self.infer(&node) else { return Ok(None) };
        let datum =
            fill(node, &kind, &mut { MAX_VALUES }).ok_or("expands to more than four million values")?;
        Ok(Some((datum, Inferred(kind))))
    }

    /// `None`: it is left out.
    fn infer<'a>(self, node: &Node<'a>) -> Result<Option<Kind<'a>>, Untyped> {
        Ok(match node {
            Node::Null => self.keeps_nulls.then_some(Kind::Null),
            Node::Scalar(kind, _) => Some(Kind::Scalar(kind)),
            Node::List(items) if items.is_empty() => self.keeps_empty_arrays.then_some(Kind::EmptyList),
            Node::List(items) => {
                let mut present = items.iter().filter(|item| !matches!(item, Node::Null));
                let first = present.next().unwrap_or(&Node::Null);
                let mut kind = match self.infer(first)?.ok_or(Untyped)? {
                    Kind::EmptyList => Kind::List(Box::new(Kind::Scalar("string"))),
                    kind => kind,
                };
                for item in present {
                    merge(&mut kind, self.infer(item)?.unwrap_or(Kind::EmptyList))?;
                }
                Some(Kind::List(Box::new(kind)))
            }
            Node::Object(all) => {
                let mut members = Members::default();
                for (name, node) in all {
                    members.extend(self.infer(node)?.map(|kind| (name.clone(), kind)));
                }
                if members.contains_key("") {
                    return Err(Untyped);
                }
                Some(Kind::Object { members, is_merged: false })
            }
        })
    }
}

fn read(json: Json<'_>) -> Result<Node<'_>, Untyped> {
    let (text, literal) = (json.raw(), Datum::Literal(json.raw().as_bytes().into()));
    Ok(match text.as_bytes().first() {
        Some(b'{') => {
            let members = json.members().map_err(|_| Untyped)?.into_iter();
            Node::Object(members.map(|(name, value)| Ok((name, read(value)?))).collect::<Result<_, _>>()?)
        }
        Some(b'[') => {
            Node::List(json.items().map_err(|_| Untyped)?.into_iter().map(read).collect::<Result<_, _>>()?)
        }
        Some(b'"') => Node::Scalar(
            "string",
            Datum::Text(match json.text().map_err(|_| Untyped)? {
                Cow::Borrowed(text) => text.as_bytes().into(),
                Cow::Owned(text) => text.into_bytes().into(),
            }),
        ),
        Some(b'n') => Node::Null,
        Some(b't' | b'f') => Node::Scalar("boolean", literal),
        _ if text.contains(['.', 'e', 'E']) => Node::Scalar("double", exact_double(text).unwrap_or(literal)),
        _ => match text.parse::<i64>().map_err(|_| Untyped)? {
            0 => Node::Scalar("int32", Datum::number(0)),
            number => Node::Scalar(if i32::try_from(number).is_ok() { "int32" } else { "int64" }, literal),
        },
    })
}

/// Java's form of the number, if that is the same number.
fn exact_double(text: &str) -> Option<Datum<'static>> {
    let shortest = format!("{:e}", text.parse::<f64>().ok().filter(|number| number.is_finite())?);
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    (digits(text) == digits(&shortest)).then(|| Datum::number(java_double(&shortest)))
}

fn merge<'a>(known: &mut Kind<'a>, new: Kind<'a>) -> Result<(), Untyped> {
    match (&mut *known, new) {
        (known, new) if *known == new => {}
        (_, Kind::Null) | (Kind::List(_), Kind::EmptyList) => {}
        (Kind::Null, new) | (Kind::EmptyList, new @ Kind::List(_)) => *known = new,
        (Kind::List(known), Kind::List(new)) => merge(known, *new)?,
        (Kind::Object { members, is_merged }, Kind::Object { members: more, .. }) => {
            *is_merged = true;
            for (name, kind) in more {
                merge(members.entry(name).or_insert(Kind::Null), kind)?;
            }
        }
        _ => return Err(Untyped),
    }
    Ok(())
}

fn fill<'a>(node: Node<'a>, kind: &Kind<'a>, room: &mut usize) -> Option<Datum<'a>> {
    *room = room.checked_sub(1)?;
    Some(match (node, kind) {
        (Node::Scalar(_, datum), _) => datum,
        (Node::List(items), Kind::List(kind)) => {
            Datum::List(items.into_iter().map(|item| fill(item, kind, room)).collect::<Option<_>>()?)
        }
        (Node::List(_), _) => Datum::List(Vec::new()),
        (Node::Object(mut own), Kind::Object { members, .. }) => {
            let member = |(name, kind): (&Cow<'a, str>, &Kind<'a>)| {
                Some((name.clone(), fill(own.swap_remove(name).unwrap_or(Node::Null), kind, room)?))
            };
            Datum::Struct(members.iter().map(member).collect::<Option<_>>()?)
        }
        (Node::Null | Node::Object(_), _) => Datum::Null,
    })
}

impl Inferred<'_> {
    /// Each struct is named after its path from `name`.
    pub fn schema(&self, name: &str) -> Schema {
        schema(&self.0, Some(name))
    }
}

fn schema(kind: &Kind<'_>, name: Option<&str>) -> Schema {
    match kind {
        Kind::Null => Schema::of("bytes"),
        Kind::Scalar(kind) => Schema::of(kind),
        Kind::EmptyList => Schema::array(Schema::of("string")),
        Kind::List(items) => {
            Schema::array(schema(items, name.filter(|_| matches!(**items, Kind::Object { .. }))))
        }
        Kind::Object { members, is_merged } => {
            let field = |(own, kind): (&Cow<'_, str>, _)| {
                let path = name.map_or(own.to_string(), |name| format!("{name}.{own}"));
                (own.to_string(), schema(kind, Some(&path)))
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
