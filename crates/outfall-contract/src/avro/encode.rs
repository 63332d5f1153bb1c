//! Encodes a plain JSON payload as an Avro datum.
//!
//! The encoder never rounds, truncates or drops a value. It refuses a payload that it cannot encode exactly.
//!
//! Plain JSON does not name the branch of a union, so the encoder tries each branch in turn. With nested
//! unions that can take exponential time, and defaults that contain other defaults can grow in the same way.
//! Each payload therefore has a budget of work, and is refused when the budget runs out.

use std::borrow::Cow;

use outfall_core::decimal;
use outfall_core::json::{Json, MAX_BYTES, MAX_DEPTH, Violation};
use outfall_core::text::quoted;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::time::integer_or_time;
use super::types::{AvroSchema, Decimal, RecordField, Type, Union};
use crate::model::NodeId;
use crate::wire::write_long;

/// How deeply the encoder may recurse. This exceeds the limit on JSON, because unions and defaults add levels.
const MAX_RECURSION: usize = 4 * MAX_DEPTH;
/// The budget that every payload gets, however small it is.
const BASE_BUDGET: usize = 1 << 22;
/// The most that a payload's size can add to its budget.
const MAX_EXTRA_BUDGET: usize = 16 * MAX_BYTES;
/// What visiting a value costs, in addition to the length of its JSON text.
const COST_PER_VALUE: usize = 16;

struct Encoder<'a> {
    schema: &'a AvroSchema,
    out: &'a mut Vec<u8>,
    /// The work that is still allowed, roughly in bytes of JSON read.
    budget: usize,
    /// Whether the current value is part of a field's default. Defaults follow the Avro specification's rules
    /// for JSON: for example, bytes are a string of characters from U+0000 to U+00FF.
    in_default: bool,
}

pub fn encode(schema: &AvroSchema, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
    Encoder::new(schema, payload.len(), out).write(schema.root, Json::parse(payload)?, 0)
}

/// Checks that each field's default can be encoded as the field's type.
pub fn check_defaults(schema: &AvroSchema) -> Result<(), String> {
    for avro_type in &schema.types {
        let Type::Record(fields) = avro_type else { continue };
        for field in fields {
            let moved = field.moved_default.as_ref().map(|moved| &moved.value);
            for default in field.default.iter().chain(moved) {
                let result = Encoder::new(schema, default.len(), &mut Vec::new()).write_default(
                    field.type_id,
                    default,
                    0,
                );
                if let Err(violation) = result {
                    return Err(format!(
                        "the default of the field {} {}",
                        quoted(&field.name),
                        violation.rule
                    ));
                }
            }
        }
    }
    Ok(())
}

impl<'a> Encoder<'a> {
    fn new(schema: &'a AvroSchema, json_length: usize, out: &'a mut Vec<u8>) -> Encoder<'a> {
        let budget = BASE_BUDGET + (MAX_RECURSION * json_length).min(MAX_EXTRA_BUDGET);
        Encoder { schema, out, budget, in_default: false }
    }

    fn spend(&mut self, cost: usize) {
        self.budget = self.budget.saturating_sub(cost);
    }

    fn write(&mut self, id: NodeId, json: Json<'_>, depth: usize) -> Result<(), Violation> {
        self.spend(json.raw().len() + COST_PER_VALUE);
        if self.budget == 0 || depth > MAX_RECURSION {
            return Err(over_budget());
        }
        match &self.schema.types[id] {
            Type::Null if json.is_null() => {}
            Type::Null => return Err(Violation::must_be("null")),
            Type::Boolean => self.out.push(json.boolean()?.into()),
            Type::Int(time_type) => {
                let number: i32 = integer_or_time(json, *time_type, "a whole number of 32 bits")?;
                write_long(number.into(), self.out);
            }
            Type::Long(time_type) => {
                let number: i64 = integer_or_time(json, *time_type, "a whole number of 64 bits")?;
                write_long(number, self.out);
            }
            Type::Float => self.out.extend(json.float::<f32>()?.to_le_bytes()),
            Type::Double => self.out.extend(json.float::<f64>()?.to_le_bytes()),
            Type::Bytes { fixed_size } | Type::Decimal(Decimal { fixed_size, .. }) if self.in_default => {
                self.write_bytes(&default_bytes(json)?, *fixed_size)?;
            }
            Type::Bytes { fixed_size } => self.write_bytes(&json.bytes()?, *fixed_size)?,
            Type::Decimal(decimal) => self.write_decimal(*decimal, json)?,
            Type::String { is_uuid } => {
                let text = json.text()?;
                if *is_uuid && !self.in_default && !is_hyphenated_uuid(&text) {
                    return Err(Violation::must_be("a UUID"));
                }
                self.write_bytes(text.as_bytes(), None)?;
            }
            Type::Enum(symbols) => {
                let index =
                    json.text().ok().and_then(|text| symbols.iter().position(|symbol| *symbol == text));
                let index = index.ok_or_else(|| Violation::must_be("one of the enum's symbols"))?;
                write_long(index as i64, self.out);
            }
            Type::Array(item_type) => self.write_array(*item_type, json, depth + 1)?,
            Type::Map(value_type) => self.write_map(*value_type, json, depth + 1)?,
            Type::Record(fields) => self.write_record(fields, json, depth + 1)?,
            Type::Union(union) => self.write_union(union, json, depth + 1)?,
        }
        Ok(())
    }

    fn write_bytes(&mut self, bytes: &[u8], fixed_size: Option<usize>) -> Result<(), Violation> {
        match fixed_size {
            Some(size) if size != bytes.len() => {
                return Err(Violation::must_be(&format!("{size} bytes long")));
            }
            Some(_) => {}
            None => write_long(bytes.len() as i64, self.out),
        }
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn write_decimal(&mut self, decimal_type: Decimal, json: Json<'_>) -> Result<(), Violation> {
        let Decimal { fixed_size, precision, scale } = decimal_type;
        let number = json.decimal().ok_or_else(|| Violation::must_be("a decimal number"))?;
        let Some(digits) = number.scaled(scale) else {
            return Err(Violation::new(format!("has more than {scale} decimal places")));
        };
        if digits.clone().nth(precision).is_some() {
            return Err(Violation::new(format!("has more than {precision} digits")));
        }
        let mut bytes = decimal::to_bytes(digits, number.is_negative);
        // A `fixed` is filled by extending the sign of the two's complement number.
        let sign_byte = if bytes[0] >= 0x80 { 0xff } else { 0 };
        let padding = fixed_size.unwrap_or(0).saturating_sub(bytes.len());
        // Converting digits to binary takes quadratic time.
        self.spend(padding + precision * precision / 8);
        bytes.splice(..0, std::iter::repeat_n(sign_byte, padding));
        self.write_bytes(&bytes, fixed_size)
    }

    fn write_array(&mut self, item_type: NodeId, json: Json<'_>, depth: usize) -> Result<(), Violation> {
        let items = json.items()?;
        self.start_block(items.len());
        for (index, item) in items.into_iter().enumerate() {
            self.write(item_type, item, depth).map_err(|violation| violation.within(index))?;
        }
        self.end_blocks();
        Ok(())
    }

    fn write_map(&mut self, value_type: NodeId, json: Json<'_>, depth: usize) -> Result<(), Violation> {
        let entries = json.members()?;
        self.start_block(entries.len());
        for (key, value) in entries {
            self.write_bytes(key.as_bytes(), None)?;
            // A map's keys are payload data, so an error shows `*` instead of the key.
            self.write(value_type, value, depth).map_err(|violation| violation.within('*'))?;
        }
        self.end_blocks();
        Ok(())
    }

    /// Starts the single block that holds all the items of an array or a map. An empty one has no block.
    fn start_block(&mut self, count: usize) {
        if count > 0 {
            write_long(count as i64, self.out);
        }
    }

    /// Writes the count of zero that ends an array or a map.
    fn end_blocks(&mut self) {
        self.out.push(0);
    }

    fn write_record(
        &mut self,
        fields: &[RecordField],
        json: Json<'_>,
        depth: usize,
    ) -> Result<(), Violation> {
        // Avro writes fields in the schema's order, and the payload may have them in any order.
        let mut values = vec![None; fields.len()];
        for (name, value) in json.members()? {
            let Some(index) = fields.iter().position(|field| field.name == name) else {
                return Err(Violation::unknown(&name, fields.iter().map(|field| field.name.as_str())));
            };
            if values[index].replace(value).is_some() {
                return Err(Violation::new("is there twice").within(name));
            }
        }
        for (RecordField { name, type_id, default, moved_default }, value) in fields.iter().zip(&values) {
            let moved = moved_default.as_ref().filter(|moved| values[moved.from].is_none());
            match (*value, moved.map(|moved| &moved.value).or(default.as_ref())) {
                (Some(value), _) => {
                    self.write(*type_id, value, depth).map_err(|violation| violation.within(name))?;
                }
                (None, Some(default)) => self.write_default(*type_id, default, depth)?,
                // An absent field with no default is written as null, if its type allows that.
                (None, None) => {
                    self.write(*type_id, Json::NULL, depth).map_err(|_| Violation::missing(name))?
                }
            }
        }
        Ok(())
    }

    fn write_default(&mut self, id: NodeId, default: &str, depth: usize) -> Result<(), Violation> {
        let json = Json::parse(default.as_bytes())?;
        let was_in_default = std::mem::replace(&mut self.in_default, true);
        let result = self.write(id, json, depth);
        self.in_default = was_in_default;
        result
    }

    /// Writes the value as the first branch that accepts it.
    fn write_union(&mut self, union: &Union, json: Json<'_>, depth: usize) -> Result<(), Violation> {
        let mut branches = Cow::from(&union.branches);
        if self.in_default {
            // The Avro specification gives a default to the first matching branch in the schema's own order.
            branches.to_mut().sort_by_key(|branch| branch.index);
        }
        let start = self.out.len();
        let mut violations = Vec::new();
        for branch in branches.iter() {
            let is_null_branch = matches!(self.schema.types[branch.type_id], Type::Null);
            if is_null_branch != json.is_null() {
                continue;
            }
            write_long(branch.index as i64, self.out);
            match self.write(branch.type_id, json, depth) {
                Ok(()) => return Ok(()),
                Err(_) if self.budget == 0 => return Err(over_budget()),
                Err(violation) => violations.push(violation),
            }
            self.out.truncate(start);
        }
        Err(union_violation(union, violations))
    }
}

/// Chooses the error for a value that no branch accepts. That is the error of the first branch that got deepest
/// into the value. If several branches were tried and each refused the value itself, the error lists the types.
fn union_violation(union: &Union, violations: Vec<Violation>) -> Violation {
    let tried_one_branch = violations.len() == 1;
    let deepest = violations.into_iter().rev().max_by_key(|violation| violation.path.matches('/').count());
    match deepest {
        Some(violation) if tried_one_branch || !violation.path.is_empty() => violation,
        _ => Violation::must_be(&union.description),
    }
}

fn over_budget() -> Violation {
    Violation::new("takes too long to match against the schema's unions and defaults")
}

/// Reads the default of a `bytes`, a `fixed` or a decimal, in which each character stands for one byte.
fn default_bytes(json: Json<'_>) -> Result<Vec<u8>, Violation> {
    let bytes: Result<_, _> = json.text()?.chars().map(u8::try_from).collect();
    bytes.map_err(|_| Violation::must_be("characters up to \\u00ff"))
}

/// Avro requires the form with hyphens. The length excludes the other forms that the uuid crate can parse.
fn is_hyphenated_uuid(text: &str) -> bool {
    text.len() == Hyphenated::LENGTH && Uuid::try_parse(text).is_ok()
}
