//! Interprets the `logicalType` attribute of an Avro type.

use outfall_core::decimal;
use outfall_core::json::MAX_DIGITS;
use serde_json::Value;

use super::time::{MICROSECOND, MILLISECOND, NANOSECOND, TimeType};
use super::types::{Decimal, Type};
use crate::model::Node;

/// Applies the schema's `logicalType`, if it has one, to the underlying type and to its node in the model.
///
/// An unknown logical type does not affect the encoding, as the Avro specification requires. It still becomes
/// the node's meaning, so a comparison notices if it changes.
pub fn apply(schema: &Value, avro_type: &mut Type, node: &mut Node) -> Result<(), String> {
    let Some(name) = schema["logicalType"].as_str() else { return Ok(()) };
    let (family, suffix) = name.rsplit_once('-').unwrap_or((name, ""));
    let unit = match suffix {
        "millis" => Some(MILLISECOND),
        "micros" => Some(MICROSECOND),
        "nanos" => Some(NANOSECOND),
        _ => None,
    };
    node.meaning = Some(name.to_owned());
    match (&mut *avro_type, family, unit) {
        (Type::Int(time), "date", _) => *time = Some(TimeType::Date),
        (Type::Int(time), "time", Some(unit @ MILLISECOND)) => *time = Some(TimeType::TimeOfDay { unit }),
        (Type::Long(time), "time", Some(unit @ MICROSECOND)) => *time = Some(TimeType::TimeOfDay { unit }),
        (Type::Long(time), "timestamp", Some(unit)) => *time = Some(TimeType::Timestamp { unit }),
        (Type::Long(time), "local-timestamp", Some(unit)) => *time = Some(TimeType::LocalTimestamp { unit }),
        (Type::Bytes { fixed_size }, "decimal", _) => {
            let decimal = parse_decimal(schema, *fixed_size).ok_or(
                "a decimal needs a precision from 1 to 1000 that its size can hold, and a scale within that",
            )?;
            node.meaning = Some(format!("decimal with scale {}", decimal.scale));
            *avro_type = Type::Decimal(decimal);
        }
        (underlying, "uuid", _) => {
            // `uuid` restricts the values that are allowed, and does not change what any value means.
            node.meaning = None;
            if let Type::String { is_uuid } = underlying {
                *is_uuid = true;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Returns `None` if the precision or the scale is invalid.
fn parse_decimal(schema: &Value, fixed_size: Option<usize>) -> Option<Decimal> {
    let precision = schema["precision"].as_u64()?;
    let scale = match schema.get("scale") {
        Some(scale) => scale.as_u64()?,
        None => 0,
    };
    if !(1..=MAX_DIGITS as u64).contains(&precision) || scale > precision {
        return None;
    }
    let precision = precision as usize;
    if let Some(size) = fixed_size {
        let largest_value = decimal::to_bytes(std::iter::repeat_n(9, precision), false);
        if largest_value.len() > size {
            return None;
        }
    }
    Some(Decimal { fixed_size, precision, scale: scale as u32 })
}
