//! Decodes an Avro datum to JSON, in a form that the encoder accepts.
//!
//! The datum comes from Kafka, so it may hold any bytes. Each function returns `None` if they are malformed.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outfall_core::decimal;
use outfall_core::json::{MAX_BYTES, MAX_DEPTH, MAX_DIGITS};
use serde_json::Value;

use super::types::{AvroSchema, Decimal, RecordField, Type};
use crate::model::NodeId;
use crate::wire::read_long;

const MAX_RECURSION: usize = 4 * MAX_DEPTH;
/// The input's size does not limit the output's, because a few bytes can declare any number of nulls.
const MAX_OUTPUT_BYTES: usize = 2 * MAX_BYTES;

struct Decoder<'a> {
    schema: &'a AvroSchema,
    /// The bytes that have not been read yet.
    input: &'a [u8],
    out: String,
}

/// Returns `None` unless `body` is exactly one datum of this schema.
pub fn decode(schema: &AvroSchema, body: &[u8]) -> Option<String> {
    let mut decoder = Decoder { schema, input: body, out: String::new() };
    decoder.decode(schema.root, 0)?;
    if decoder.input.is_empty() { Some(decoder.out) } else { None }
}

impl<'a> Decoder<'a> {
    /// Reads one value, and appends its JSON to the output.
    fn decode(&mut self, id: NodeId, depth: usize) -> Option<()> {
        if depth > MAX_RECURSION || self.out.len() > MAX_OUTPUT_BYTES {
            return None;
        }
        let json = match &self.schema.types[id] {
            Type::Null => "null".into(),
            Type::Boolean => match self.input.split_off_first()? {
                0 => "false".into(),
                1 => "true".into(),
                _ => return None,
            },
            Type::Int(_) | Type::Long(_) => read_long(&mut self.input)?.to_string(),
            Type::Float => float_to_json(f32::from_le_bytes(self.read_array()?)),
            Type::Double => float_to_json(f64::from_le_bytes(self.read_array()?)),
            Type::Bytes { fixed_size } => format!("\"{}\"", STANDARD.encode(self.read_bytes(*fixed_size)?)),
            Type::Decimal(Decimal { fixed_size, scale, .. }) => {
                let bytes = self.read_bytes(*fixed_size).filter(|bytes| bytes.len() <= MAX_DIGITS)?;
                decimal::to_text(bytes, *scale)
            }
            Type::String { .. } => self.read_string_as_json()?,
            Type::Enum(symbols) => format!("\"{}\"", symbols.get(self.read_usize()?)?),
            Type::Array(item_type) => return self.decode_array(*item_type, depth + 1),
            Type::Map(value_type) => return self.decode_map(*value_type, depth + 1),
            Type::Record(fields) => return self.decode_record(fields, depth + 1),
            Type::Union(union) => {
                let index = self.read_usize()?;
                let branch = union.branches.iter().find(|branch| branch.index == index)?;
                return self.decode(branch.type_id, depth + 1);
            }
        };
        self.out += &json;
        Some(())
    }

    fn decode_array(&mut self, item_type: NodeId, depth: usize) -> Option<()> {
        self.out.push('[');
        self.decode_blocks(|decoder| decoder.decode(item_type, depth))?;
        self.out.push(']');
        Some(())
    }

    fn decode_map(&mut self, value_type: NodeId, depth: usize) -> Option<()> {
        self.out.push('{');
        self.decode_blocks(|decoder| {
            let key = decoder.read_string_as_json()?;
            decoder.out += &key;
            decoder.out.push(':');
            decoder.decode(value_type, depth)
        })?;
        self.out.push('}');
        Some(())
    }

    fn decode_record(&mut self, fields: &[RecordField], depth: usize) -> Option<()> {
        self.out.push('{');
        for (index, field) in fields.iter().enumerate() {
            if index > 0 {
                self.out.push(',');
            }
            self.out += &format!("\"{}\":", field.name);
            self.decode(field.type_id, depth)?;
        }
        self.out.push('}');
        Some(())
    }

    /// Reads the blocks of an array or a map. It calls `decode_item` for each item, with commas between them.
    fn decode_blocks(&mut self, decode_item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        let mut is_first = true;
        loop {
            let count = read_long(&mut self.input)?;
            if count == 0 {
                return Some(());
            }
            // A negative count is followed by the block's size in bytes, which is not needed here.
            if count < 0 {
                self.read_usize()?;
            }
            for _ in 0..count.unsigned_abs() {
                if !is_first {
                    self.out.push(',');
                }
                is_first = false;
                decode_item(self)?;
            }
        }
    }

    /// Reads a length or an index.
    fn read_usize(&mut self) -> Option<usize> {
        read_long(&mut self.input)?.try_into().ok()
    }

    fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.input.split_off(..N)?.try_into().ok()
    }

    fn read_bytes(&mut self, fixed_size: Option<usize>) -> Option<&'a [u8]> {
        let size = fixed_size.or_else(|| self.read_usize())?;
        self.input.split_off(..size)
    }

    fn read_string_as_json(&mut self) -> Option<String> {
        let text = str::from_utf8(self.read_bytes(None)?).ok()?;
        Some(Value::from(text).to_string())
    }
}

/// JSON has no NaN or infinity, so these become strings, as they do in Postgres.
fn float_to_json(number: impl std::fmt::Debug) -> String {
    match format!("{number:?}").as_str() {
        "NaN" => "\"NaN\"".into(),
        "inf" => "\"Infinity\"".into(),
        "-inf" => "\"-Infinity\"".into(),
        text => text.into(),
    }
}
