//! Reads an Avro datum as JSON, in the form that the encoder takes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outfall_core::decimal;
use outfall_core::json::{MAX_BYTES, MAX_DEPTH, MAX_DIGITS};
use serde_json::Value;

use super::{Plan, Type};
use crate::model::Id;
use crate::wire::read_long;

struct Reader<'a> {
    plan: &'a Plan,
    rest: &'a [u8],
    out: String,
}

impl Plan {
    pub fn decode(&self, body: &[u8]) -> Option<String> {
        let mut reader = Reader { plan: self, rest: body, out: String::new() };
        reader.read(self.root, 0)?;
        reader.rest.is_empty().then_some(reader.out)
    }
}

impl<'a> Reader<'a> {
    fn read(&mut self, id: Id, depth: usize) -> Option<()> {
        // A few bytes can announce any number of nulls.
        if depth > 4 * MAX_DEPTH || self.out.len() > 2 * MAX_BYTES {
            return None;
        }
        let text = match &self.plan.types[id] {
            Type::Null => "null".into(),
            Type::Boolean => ["false", "true"].get(usize::from(*self.rest.split_off_first()?))?.to_string(),
            Type::Int(_) | Type::Long(_) => read_long(&mut self.rest)?.to_string(),
            Type::Float => float(f32::from_le_bytes(self.bytes(Some(4))?.try_into().ok()?)),
            Type::Double => float(f64::from_le_bytes(self.bytes(Some(8))?.try_into().ok()?)),
            Type::Bytes(size) => format!("\"{}\"", STANDARD.encode(self.bytes(*size)?)),
            Type::Decimal { size, scale, .. } => {
                decimal::to_text(self.bytes(*size).filter(|bytes| bytes.len() <= MAX_DIGITS)?, *scale)
            }
            Type::String { .. } => self.text()?,
            Type::Enum(symbols) => format!("\"{}\"", symbols.get(self.index()?)?),
            Type::Array(item) => self.blocks(['[', ']'], |reader| reader.read(*item, depth + 1))?,
            Type::Map(value) => self.blocks(['{', '}'], |reader| {
                let key = reader.text()?;
                reader.out += &format!("{key}:");
                reader.read(*value, depth + 1)
            })?,
            Type::Record(slots) => {
                self.out.push('{');
                for (at, slot) in slots.iter().enumerate() {
                    self.out += &format!("{}\"{}\":", if at == 0 { "" } else { "," }, slot.name);
                    self.read(slot.id, depth + 1)?;
                }
                "}".into()
            }
            Type::Union(branches, _) => {
                let wanted = self.index()?;
                return self.read(branches.iter().find(|(index, _)| *index == wanted)?.1, depth + 1);
            }
        };
        self.out += &text;
        Some(())
    }

    fn index(&mut self) -> Option<usize> {
        read_long(&mut self.rest)?.try_into().ok()
    }

    fn bytes(&mut self, size: Option<usize>) -> Option<&'a [u8]> {
        let size = size.or_else(|| self.index())?;
        self.rest.split_off(..size)
    }

    fn text(&mut self) -> Option<String> {
        Some(Value::from(str::from_utf8(self.bytes(None)?).ok()?).to_string())
    }

    /// Returns the closing bracket.
    fn blocks(&mut self, [open, close]: [char; 2], read: impl Fn(&mut Self) -> Option<()>) -> Option<String> {
        let mut separator = None;
        self.out.push(open);
        while let Some(count) = Some(read_long(&mut self.rest)?).filter(|count| *count != 0) {
            // A negative count is followed by the block's size.
            if count < 0 {
                self.index()?;
            }
            for _ in 0..count.unsigned_abs() {
                self.out.extend(separator.replace(','));
                read(self)?;
            }
        }
        Some(close.into())
    }
}

fn float(number: impl std::fmt::Debug) -> String {
    match &*format!("{number:?}") {
        "NaN" => "\"NaN\"".into(),
        "inf" => "\"Infinity\"".into(),
        "-inf" => "\"-Infinity\"".into(),
        text => text.into(),
    }
}
