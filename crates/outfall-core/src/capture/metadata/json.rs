//! Reads the top level of a JSON object.
//!
//! Values are not parsed, so a number keeps every digit, and deep nesting uses no stack. Strings are read as
//! bytes, so an unpaired surrogate is not an error.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::baggage;
use super::member::{Bytes, Member, is_named};
use crate::capture::headers::header;

/// The content of a JSON string, as bytes.
struct Text<'a>(Bytes<'a>);

impl<'de> Deserialize<'de> for Text<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextVisitor;
        impl<'de> Visitor<'de> for TextVisitor {
            type Value = Text<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Text<'de>, E> {
                Ok(Text(Cow::Borrowed(bytes)))
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text<'de>, E> {
                Ok(Text(Cow::Owned(bytes.to_vec())))
            }
        }
        deserializer.deserialize_bytes(TextVisitor)
    }
}

/// An object's members in order, repeats included.
struct Object<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ObjectVisitor;
        impl<'de> Visitor<'de> for ObjectVisitor {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Object)
            }
        }
        deserializer.deserialize_map(ObjectVisitor)
    }
}

/// Returns the string's content if all of `text` is one JSON string.
pub fn string(text: &[u8]) -> Option<Bytes<'_>> {
    if !text.starts_with(b"\"") {
        return None;
    }
    let Text(content) = serde_json::from_slice(text).ok()?;
    Some(content)
}

/// Returns the content of a string, `None` for null, and the JSON text of any other value.
fn value_text(value: &RawValue) -> Option<Bytes<'_>> {
    let text = value.get().as_bytes();
    (text != b"null").then(|| string(text).unwrap_or(text.into()))
}

fn object(text: &[u8]) -> Result<Object<'_>, String> {
    serde_json::from_slice(text).map_err(|error| match text.first() {
        _ if !error.is_data() => {
            format!("is not valid JSON (line {}, column {})", error.line(), error.column())
        }
        Some(b'[') => "holds a JSON array, where an object is needed".to_owned(),
        _ => "holds JSON that is not an object".to_owned(),
    })
}

/// Returns the JSON text of the last member with this name. Errors are as in [`members`].
pub fn member<'a>(text: &'a [u8], wanted: &str) -> Result<Option<&'a [u8]>, String> {
    let Object(members) = object(text)?;
    let found = members.into_iter().rfind(|(Text(name), _)| **name == *wanted.as_bytes());
    Ok(found.map(|(_, value)| value.get().as_bytes()))
}

/// Returns the members of the object in `text`. An error completes the sentence "its metadata column ...".
pub fn members(text: &[u8]) -> Result<Vec<Member<'_>>, String> {
    let Object(members) = object(text)?;
    let member = |(Text(name), value)| {
        let value = if is_named(&name, header::BAGGAGE) { baggage_text(value) } else { value_text(value) };
        (name, value)
    };
    Ok(members.into_iter().map(member).collect())
}

/// Converts a `baggage` member to the text of a baggage header. It is normally a string already. But some
/// libraries store a list of headers or an object of members, and these must not lose their routing key
/// either.
fn baggage_text(value: &RawValue) -> Option<Bytes<'_>> {
    let mut text = Vec::new();
    match value.get().as_bytes().first() {
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
            for item in items.into_iter().filter_map(value_text) {
                text.extend_from_slice(&item);
                text.push(b',');
            }
        }
        Some(b'{') => {
            let Object(members) = serde_json::from_str(value.get()).ok()?;
            for (Text(name), value) in members {
                if let Some(value) = value_text(value).filter(|_| baggage::is_token(&name)) {
                    baggage::write_member(&mut text, &name, &value);
                    text.push(b',');
                }
            }
        }
        _ => return value_text(value),
    }
    Some(text.into())
}
