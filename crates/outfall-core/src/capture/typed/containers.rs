//! Converts the text that Postgres prints for arrays and for hstore.
//!
//! Where possible, each element is printed as soon as it is read, so memory does not grow with the number of elements beyond the
//! size of the output.

use std::borrow::Cow;

use super::datum::{Datum, Notation, sort_like_hash_map, write_json_text};

/// The most dimensions that Postgres allows an array to have.
const MAX_DIMENSIONS: usize = 6;

/// The most elements of an array or a map that are held in memory one by one.
const MAX_HELD_ELEMENTS: usize = 1_000_000;

/// Whether an array's indexes do not start at 1. Its bounds are then in front, as in `[0:1]={a,b}`.
pub fn has_bounds(array: &[u8]) -> bool {
    array.starts_with(b"[")
}

pub fn has_several_dimensions(array: &[u8]) -> bool {
    memchr::memchr(b'{', array).is_some_and(|start| array[start..].starts_with(b"{{"))
}

/// Prints an array such as `{1,NULL,3}` in `notation`, without its bounds. `read_element` converts each element.
pub fn print_array(
    text: &[u8],
    notation: Notation,
    read_element: &mut impl FnMut(&[u8]) -> Option<Datum<'_>>,
) -> Option<Vec<u8>> {
    let mut rest = &text[memchr::memchr(b'{', text)?..];
    let mut out = Vec::with_capacity(text.len());
    print_list(&mut rest, notation, read_element, MAX_DIMENSIONS, &mut out)?;
    rest.is_empty().then_some(out)
}

/// Consumes one list in braces from the start of `rest`.
fn print_list(
    rest: &mut &[u8],
    notation: Notation,
    read_element: &mut impl FnMut(&[u8]) -> Option<Datum<'_>>,
    depth_left: usize,
    out: &mut Vec<u8>,
) -> Option<()> {
    *rest = rest.strip_prefix(b"{")?;
    out.push(b'[');
    let mut separator = "";
    while *rest.first()? != b'}' {
        out.extend_from_slice(separator.as_bytes());
        separator = notation.list_separator();
        match rest[0] {
            b'{' => {
                print_list(rest, notation.of_inner_list(), read_element, depth_left.checked_sub(1)?, out)?
            }
            _ => match take_element(rest)? {
                Some(element) => read_element(&element)?.write_item(notation, out),
                None => Datum::Null.write_item(notation, out),
            },
        }
        *rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
    *rest = &rest[1..];
    out.push(b']');
    Some(())
}

/// Reads an array into a list, without its bounds. Unlike [`print_array`], this leaves the notation open.
pub fn read_list(
    text: &[u8],
    read_element: &mut impl FnMut(&[u8]) -> Option<Datum<'static>>,
) -> Option<Datum<'static>> {
    let mut rest = &text[memchr::memchr(b'{', text)?..];
    let mut open_lists = Vec::new();
    for _ in 0..MAX_HELD_ELEMENTS {
        while let Some(after) = rest.strip_prefix(b"{").filter(|_| open_lists.len() < MAX_DIMENSIONS) {
            rest = after;
            open_lists.push(Vec::new());
        }
        let item = match rest.strip_prefix(b"}") {
            Some(after) => {
                rest = after;
                Datum::List(open_lists.pop()?)
            }
            None => take_element(&mut rest)?.map_or(Some(Datum::Null), |element| read_element(&element))?,
        };
        let Some(list) = open_lists.last_mut() else { return rest.is_empty().then_some(item) };
        list.push(item);
        rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
    None
}

/// Calls `visit` with each element of an array of one dimension. A NULL element is `None`.
pub fn visit_elements(text: &[u8], mut visit: impl FnMut(Option<&[u8]>) -> Option<()>) -> Option<()> {
    let mut rest = &text[memchr::memchr(b'{', text)? + 1..];
    while rest != b"}" {
        visit(take_element(&mut rest)?.as_deref())?;
        rest = match rest {
            [b',', after @ ..] => after,
            b"}" => rest,
            _ => return None,
        };
    }
    Some(())
}

/// Consumes one element of an array from the start of `rest`. The inner `None` is a NULL.
fn take_element<'a>(rest: &mut &'a [u8]) -> Option<Option<Cow<'a, [u8]>>> {
    if rest.starts_with(b"\"") {
        return Some(Some(read_quoted(rest)?.into()));
    }
    let word = rest.split_off(..memchr::memchr2(b',', b'}', rest)?)?;
    Some((word != b"NULL").then_some(word.into()))
}

/// Consumes a string in double quotes from the start of `rest`, and returns it without its escapes.
fn read_quoted(rest: &mut &[u8]) -> Option<Vec<u8>> {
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

/// Calls `visit` with each key and value of an hstore such as `"a"=>"1", "b"=>NULL`.
fn visit_hstore(
    mut rest: &[u8],
    mut visit: impl FnMut(Vec<u8>, Option<Vec<u8>>) -> Option<()>,
) -> Option<()> {
    while !rest.is_empty() {
        let key = read_quoted(&mut rest)?;
        rest = rest.strip_prefix(b"=>")?;
        match rest.strip_prefix(b"NULL") {
            Some(after) => {
                rest = after;
                visit(key, None)?;
            }
            None => visit(key, Some(read_quoted(&mut rest)?))?,
        }
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    Some(())
}

/// Converts an hstore to a string that holds a JSON object.
pub fn hstore_as_json(text: &[u8]) -> Option<Datum<'static>> {
    let mut json = vec![b'{'];
    visit_hstore(text, |key, value| {
        if json.len() > 1 {
            json.push(b',');
        }
        write_json_text(&key, &mut json);
        json.push(b':');
        value.map_or(Datum::Null, |value| Datum::Text(value.into())).write_json(&mut json);
        Some(())
    })?;
    json.push(b'}');
    Some(Datum::Text(json.into()))
}

/// Like [`hstore_as_json`], with the members in the order that Debezium gives them.
pub fn hstore_as_debezium_json(text: &[u8]) -> Option<Datum<'static>> {
    // Only a map that is too large to hold, or whose keys are not UTF-8, keeps the order that Postgres gives it.
    hstore_as_map(text).map(|map| Datum::Text(map.to_json().into())).or_else(|| hstore_as_json(text))
}

/// Converts an hstore to a map, whose entries have the order that Debezium gives them.
pub fn hstore_as_map(text: &[u8]) -> Option<Datum<'static>> {
    let mut entries = Vec::<(Cow<'_, str>, _)>::new();
    visit_hstore(text, |key, value| {
        let value = value.map_or(Datum::Null, |value| Datum::Text(value.into()));
        entries.push((String::from_utf8(key).ok()?.into(), value));
        (entries.len() <= MAX_HELD_ELEMENTS).then_some(())
    })?;
    sort_like_hash_map(&mut entries, |(key, _)| key);
    Some(Datum::Map(entries))
}
