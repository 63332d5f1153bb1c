//! The text of arrays and of hstore.

use super::cast::Cast;
use super::datum::Datum;

/// Postgres's own limit.
const MAX_DIMENSIONS: usize = 6;

pub fn read(text: &[u8], cast: Cast) -> Option<Datum<'static>> {
    // Bounds that do not start at 1 stand in front, as in `[0:1]={a,b}`.
    let mut rest = &text[memchr::memchr(b'{', text)?..];
    list(&mut rest, cast, MAX_DIMENSIONS).filter(|_| rest.is_empty())
}

fn list(rest: &mut &[u8], cast: Cast, depth_left: usize) -> Option<Datum<'static>> {
    *rest = rest.strip_prefix(b"{")?;
    let mut items = Vec::new();
    while *rest.first()? != b'}' {
        items.push(match rest[0] {
            b'{' => list(rest, cast, depth_left.checked_sub(1)?)?,
            b'"' => cast.read(&unquote(rest)?)?.into_owned(),
            _ => match rest.split_off(..memchr::memchr2(b',', b'}', rest)?)? {
                b"NULL" => Datum::Null,
                word => cast.read(word)?.into_owned(),
            },
        });
        *rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
    *rest = &rest[1..];
    Some(Datum::List(items))
}

fn unquote(rest: &mut &[u8]) -> Option<Vec<u8>> {
    *rest = rest.strip_prefix(b"\"")?;
    let mut text = Vec::new();
    loop {
        match *rest.split_off_first()? {
            b'"' => return Some(text),
            b'\\' => text.push(*rest.split_off_first()?),
            byte => text.push(byte),
        }
    }
}

/// As the text of a JSON object.
pub fn hstore(mut rest: &[u8]) -> Option<Datum<'static>> {
    let mut members = Vec::new();
    while !rest.is_empty() {
        let name = String::from_utf8_lossy(&unquote(&mut rest)?).into_owned();
        rest = rest.strip_prefix(b"=>")?;
        let value = match rest.strip_prefix(b"NULL") {
            Some(after) => {
                rest = after;
                Datum::Null
            }
            None => Datum::Text(unquote(&mut rest)?.into()),
        };
        members.push((name.into(), value));
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    Some(Datum::Text(Datum::Struct(members).to_json().into()))
}
