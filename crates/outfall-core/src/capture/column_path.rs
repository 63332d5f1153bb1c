//! A column, or a member of the JSON in a column, such as `headers->>PARTITION_ID`.
//!
//! ```text
//! path = column { ( "->" | "->>" ) member } [ "::json" | "::base64" ]
//! ```
//!
//! As in SQL, a last `->>` takes the quotes off a string, and a last `->` leaves the member as JSON.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::value::RawValue;

use super::metadata::json;
use crate::event::{ColumnKind, Identifier};

/// Where a setting finds its value in a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnPath {
    pub column: Identifier,
    /// The names of the members, from the outermost to the innermost.
    pub members: Vec<String>,
    /// The last operator is `->`.
    keeps_quotes: bool,
    cast: Option<Cast>,
    /// The whole path, as the connector file has it.
    written: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cast {
    Json,
    Base64,
}

/// What a path finds in one row.
#[derive(Debug, PartialEq, Eq)]
pub enum Found {
    Value(Vec<u8>),
    Null,
    /// An object lacks one of the path's members.
    NoMember,
}

impl Found {
    pub fn into_value(self) -> Option<Vec<u8>> {
        match self {
            Found::Value(value) => Some(value),
            Found::Null | Found::NoMember => None,
        }
    }
}

impl ColumnPath {
    /// Reads a setting's value. A text that is no well-formed path is the name of a column.
    pub fn new(name: &Identifier) -> ColumnPath {
        let written = name.to_string();
        let whole = ColumnPath {
            column: name.clone(),
            members: Vec::new(),
            keeps_quotes: false,
            cast: None,
            written,
        };
        whole.split().unwrap_or(whole)
    }

    fn split(&self) -> Option<ColumnPath> {
        let (column, mut rest) = split_name(&self.written)?;
        if rest.is_empty() {
            return None;
        }
        let mut path = ColumnPath { column: Identifier::new(column), ..self.clone() };
        while let Some(after_arrow) = rest.strip_prefix("->") {
            path.keeps_quotes = !after_arrow.starts_with('>');
            let (member, after) = split_name(after_arrow.strip_prefix('>').unwrap_or(after_arrow))?;
            path.members.push(unquote(member));
            rest = after;
        }
        if let Some(cast) = rest.strip_prefix("::") {
            path.cast = match cast.trim().to_ascii_lowercase().as_str() {
                "json" => Some(Cast::Json),
                "base64" => Some(Cast::Base64),
                _ => return None,
            };
        }
        Some(path)
    }

    /// Whether the value is simply that of the column.
    pub fn is_whole_column(&self) -> bool {
        self.members.is_empty() && self.cast.is_none()
    }

    /// The name of the Postgres type that the path's value has, unless it is a whole column.
    pub(super) fn type_name(&self) -> &'static str {
        match self.cast {
            Some(Cast::Base64) => "bytea",
            Some(Cast::Json) => "json",
            None if self.keeps_quotes => "json",
            None => "text",
        }
    }

    /// Follows the path from the column's text. An error completes the sentence "its column ...", and quotes
    /// nothing from the row.
    pub fn read(&self, text: &[u8], kind: ColumnKind) -> Result<Found, String> {
        if self.is_whole_column() {
            return Ok(Found::Value(text.to_vec()));
        }
        if kind == ColumnKind::Bytea {
            let bytes = text.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits).ok());
            return self.read(&bytes.ok_or("was not sent as hex")?, ColumnKind::Other);
        }
        let mut value = text.trim_ascii();
        for name in &self.members {
            if value.is_empty() || value == b"null" {
                return Ok(Found::Null);
            }
            let Some(member) = json::member(value, name)? else { return Ok(Found::NoMember) };
            value = member;
        }
        if value == b"null" && (!self.members.is_empty() || kind == ColumnKind::Json) {
            return Ok(Found::Null);
        }
        let takes_quotes_off =
            self.cast == Some(Cast::Base64) || (!self.members.is_empty() && !self.keeps_quotes);
        let content = if takes_quotes_off { json::string(value) } else { None };
        let value = content.as_deref().unwrap_or(value);
        match self.cast {
            Some(Cast::Base64) => {
                let unpadded = value.strip_suffix(b"==").or(value.strip_suffix(b"=")).unwrap_or(value);
                STANDARD_NO_PAD.decode(unpadded).map(Found::Value).map_err(|_| "does not hold base64".into())
            }
            Some(Cast::Json) if serde_json::from_slice::<&RawValue>(value).is_err() => {
                Err("does not hold valid JSON".into())
            }
            _ => Ok(Found::Value(value.to_vec())),
        }
    }
}

impl fmt::Display for ColumnPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

const QUOTES: [char; 2] = ['"', '\''];

/// Splits `text` before its first operator outside quotes. Returns `None` if the name is empty or its quote is open.
fn split_name(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let mut after_quotes = 0;
    if let Some(quote) = text.chars().next().filter(|first| QUOTES.contains(first)) {
        // A doubled quote ends one quoted stretch, and starts the next.
        while text[after_quotes..].starts_with(quote) {
            after_quotes += text[after_quotes + 1..].find(quote)? + 2;
        }
    }
    let operator = ["->", "::"].into_iter().filter_map(|operator| text[after_quotes..].find(operator)).min();
    let (name, rest) = text.split_at(operator.map_or(text.len(), |index| after_quotes + index));
    (!name.is_empty()).then(|| (name.trim_end(), rest))
}

fn unquote(name: &str) -> String {
    for quote in QUOTES {
        if let Some(inner) = name.strip_prefix(quote).and_then(|rest| rest.strip_suffix(quote)) {
            return inner.replace(&format!("{quote}{quote}"), &quote.to_string());
        }
    }
    name.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> ColumnPath {
        ColumnPath::new(&Identifier::new(text))
    }

    #[test]
    fn a_path_is_split_at_operators_outside_quotes() {
        let cases: [(&str, &str, &[&str]); 11] = [
            ("headers", "headers", &[]),
            ("headers->>PARTITION_ID", "headers", &["PARTITION_ID"]),
            (" a -> 'b' ->> 'it''s' ", "a", &["b", "it's"]),
            (r#""A->b"->>"c::d""#, "A->b", &["c::d"]),
            ("a->Headers->>cap-kafka-key", "a", &["Headers", "cap-kafka-key"]),
            ("a->>é.x::BASE64", "a", &["é.x"]),
            ("a::json", "a", &[]),
            (r#""a->>b""#, "a->>b", &[]),
            ("a->>", "a->>", &[]),
            ("a->>'open", "a->>'open", &[]),
            ("a->>b::int", "a->>b::int", &[]),
        ];
        for (text, column, members) in cases {
            assert_eq!(path(text).column.text, column, "{text}");
            assert_eq!(path(text).members, members, "{text}");
        }
    }

    #[test]
    fn a_path_finds_a_value_a_null_or_no_member() {
        let value = |text: &str| Found::Value(text.into());
        for (written, text, expected) in [
            ("c->>k", r#"{"k": "a\u002Bb"}"#, value("a+b")),
            ("c->k", r#"{"k": "a\u002Bb"}"#, value(r#""a\u002Bb""#)),
            ("c->>k", r#"{"k": 12345678901234567890.10}"#, value("12345678901234567890.10")),
            ("c->>k", r#"{"k": "first", "in": {"k": "inner"}, "\u006b": "last"}"#, value("last")),
            ("c->>k", r#"{"k": "null", "other": "\ud800\u0000"}"#, value("null")),
            ("c->a->>k", r#" {"a": {"k": [1, 2]}} "#, value("[1, 2]")),
            ("c->>k", r#"{"k": ""}"#, value("")),
            ("c->>k", r#"{"K": "x"}"#, Found::NoMember),
            ("c->k", r#"{"k": null}"#, Found::Null),
            ("c->a->>k", r#"{"a": null}"#, Found::Null),
            ("c->>k", " ", Found::Null),
            ("c->>k::base64", r#"{"k": "aGk="}"#, value("hi")),
            ("c->>k::json", r#"{"k": "{\"a\":1}"}"#, value(r#"{"a":1}"#)),
            ("c::json", r#""text""#, value(r#""text""#)),
        ] {
            assert_eq!(
                path(written).read(text.as_bytes(), ColumnKind::Other),
                Ok(expected),
                "{written} {text}"
            );
        }
        let bytea = format!("\\x{}", hex::encode(r#"{"k":"a"}"#));
        assert_eq!(path("c->>k").read(bytea.as_bytes(), ColumnKind::Bytea), Ok(value("a")));
    }

    #[test]
    fn text_that_the_path_cannot_follow_is_an_error_that_quotes_none_of_it() {
        for (written, text, expected) in [
            ("c->>k", r#"{"k": "4111""#, "is not valid JSON"),
            ("c->>k", "[4111]", "array"),
            ("c->a->>k", r#"{"a": "4111"}"#, "not an object"),
            ("c->>k::base64", r#"{"k": "4111!"}"#, "base64"),
            ("c::json", "4111 x", "valid JSON"),
        ] {
            let error = path(written).read(text.as_bytes(), ColumnKind::Other).unwrap_err();
            assert!(error.contains(expected) && !error.contains("4111"), "{error}");
        }
    }
}
