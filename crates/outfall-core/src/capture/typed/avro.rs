//! Writes typed values in Avro's binary encoding, for the Avro schema that is derived from their Kafka Connect schema.

use std::str::FromStr;

use super::datum::Datum;
use super::exact::Unfit;
use super::schema::Schema;

/// Appends a zigzag varint.
pub fn write_long(number: i64, out: &mut Vec<u8>) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

/// Appends a string or a binary value.
pub fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

/// Appends the branch of an optional value's union. Null is the first branch, unless the schema has a default.
pub fn write_branch(schema: &Schema, is_null: bool, out: &mut Vec<u8>) {
    if schema.is_optional {
        write_long(i64::from(is_null == schema.default.is_some()), out);
    }
}

/// Appends an array. `items` has `count` encoded values.
pub(super) fn write_array(count: usize, items: &[u8], out: &mut Vec<u8>) {
    if count > 0 {
        write_long(count as i64, out);
        out.extend_from_slice(items);
    }
    write_long(0, out);
}

pub fn write(schema: &Schema, datum: &Datum<'_>, out: &mut Vec<u8>) -> Result<(), Unfit> {
    let is_null = matches!(datum, Datum::Null);
    write_branch(schema, is_null, out);
    match is_null {
        true if schema.is_optional => Ok(()),
        true => Err(Unfit::Inexact("a null, or a NaN, in a field that is required")),
        false => write_present(schema, datum, out).ok_or(Unfit::Unreadable),
    }
}

/// Like [`write`], for a value that is not null, and without the branch of an optional one.
pub fn write_present(schema: &Schema, datum: &Datum<'_>, out: &mut Vec<u8>) -> Option<()> {
    match (datum, schema.kind) {
        (Datum::Logical(inner, _), _) => write_present(schema, inner, out)?,
        (Datum::Text(text), "string") => write_bytes(str::from_utf8(text).ok()?.as_bytes(), out),
        (Datum::Literal(text), "int64") => write_long(parse(text)?, out),
        (Datum::Literal(text), "int32" | "int16" | "int8") => write_long(parse::<i32>(text)?.into(), out),
        (Datum::Literal(text), "boolean") => out.push(parse::<bool>(text)?.into()),
        (Datum::Literal(text) | Datum::Text(text), "float") => out.extend(parse::<f32>(text)?.to_le_bytes()),
        (Datum::Literal(text) | Datum::Text(text), "double") => out.extend(parse::<f64>(text)?.to_le_bytes()),
        (Datum::Bytes(bytes), "bytes") => write_bytes(bytes, out),
        (Datum::Literal(encoded), "array") => out.extend_from_slice(encoded),
        (Datum::List(items), "array") => {
            let mut encoded = Vec::new();
            for item in items {
                write(schema.items.as_deref()?, item, &mut encoded).ok()?;
            }
            write_array(items.len(), &encoded, out);
        }
        (Datum::Map(entries), "map") => {
            let mut encoded = Vec::new();
            for (key, value) in entries {
                write_bytes(key.as_bytes(), &mut encoded);
                write(schema.items.as_deref()?, value, &mut encoded).ok()?;
            }
            write_array(entries.len(), &encoded, out);
        }
        (Datum::Struct(values), "struct") if values.len() == schema.fields.len() => {
            for ((_, value), (_, field)) in values.iter().zip(&schema.fields) {
                write(field, value, out).ok()?;
            }
        }
        _ => return None,
    }
    Some(())
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}
