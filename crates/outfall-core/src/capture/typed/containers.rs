//! Parses the text that Postgres prints for arrays and for hstore.

use super::datum::Datum;

/// The most dimensions that Postgres allows an array to have.
const MAX_DIMENSIONS: usize = 6;

/// Parses an array such as `{1,NULL,3}`, and converts each element with `read_element`.
pub fn read_array(text: &[u8], read_element: &impl Fn(&[u8]) -> Option<Datum<'_>>) -> Option<Datum<'static>> {
    // An array whose bounds do not start at 1 has them in front, as in `[0:1]={a,b}`.
    let mut rest = &text[memchr::memchr(b'{', text)?..];
    read_list(&mut rest, read_element, MAX_DIMENSIONS).filter(|_| rest.is_empty())
}

/// Consumes one list in braces from the start of `rest`.
fn read_list(
    rest: &mut &[u8],
    read_element: &impl Fn(&[u8]) -> Option<Datum<'_>>,
    depth_left: usize,
) -> Option<Datum<'static>> {
    *rest = rest.strip_prefix(b"{")?;
    let mut items = Vec::new();
    while *rest.first()? != b'}' {
        items.push(match rest[0] {
            b'{' => read_list(rest, read_element, depth_left.checked_sub(1)?)?,
            b'"' => read_element(&read_quoted(rest)?)?.into_owned(),
            _ => match rest.split_off(..memchr::memchr2(b',', b'}', rest)?)? {
                b"NULL" => Datum::Null,
                word => read_element(word)?.into_owned(),
            },
        });
        *rest = rest.strip_prefix(b",").unwrap_or(rest);
    }
    *rest = &rest[1..];
    Some(Datum::List(items))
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

/// Converts an hstore such as `"a"=>"1", "b"=>NULL` to a string that holds a JSON object.
pub fn read_hstore(mut rest: &[u8]) -> Option<Datum<'static>> {
    let mut members = Vec::new();
    while !rest.is_empty() {
        let name = String::from_utf8_lossy(&read_quoted(&mut rest)?).into_owned();
        rest = rest.strip_prefix(b"=>")?;
        let value = match rest.strip_prefix(b"NULL") {
            Some(after) => {
                rest = after;
                Datum::Null
            }
            None => Datum::Text(read_quoted(&mut rest)?.into()),
        };
        members.push((name.into(), value));
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    Some(Datum::Text(Datum::Struct(members).to_json().into()))
}
