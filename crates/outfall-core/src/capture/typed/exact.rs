//! Recognises the values whose usual typed form would stand for another value.
//!
//! With a schema, a form must also have the schema's type. Kafka Connect reads any other JSON in a numeric field as
//! zero, and reports no error.

use super::cast::Cast;
use super::datum::Datum;
use super::time::Unit;

/// Why a value has no typed form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// The text is not what Postgres prints for the type, or the value is out of range.
    Unreadable,
    /// The typed form would stand for another value. This names the kind of value, for an error message.
    Inexact(&'static str),
}

/// Checks `datum`, which `cast` has made from `text`. Returns it, or another form that fits the schema.
pub fn check<'a>(cast: Cast, text: &[u8], datum: Datum<'a>, has_schema: bool) -> Result<Datum<'a>, Unfit> {
    let contains = |word: &[u8]| memchr::memmem::find(text, word).is_some();
    let kind = match (cast, &datum) {
        (Cast::Decimal { .. } | Cast::VariableDecimal, Datum::Null) => {
            "a decimal that is NaN or infinite, which needs `decimals = \"string\"` in [types]"
        }
        (Cast::DecimalDouble, Datum::Text(_)) if text.last().is_some_and(u8::is_ascii_digit) => {
            "a decimal that is too large for a double"
        }
        (Cast::Float | Cast::Double | Cast::DecimalDouble, Datum::Text(_)) if has_schema => match text {
            // A number beyond the range of a double reads as an infinity.
            b"Infinity" => return Ok(Datum::Literal(b"1.0E999".into())),
            b"-Infinity" => return Ok(Datum::Literal(b"-1.0E999".into())),
            _ => "NaN",
        },
        (Cast::Point, _) if has_schema && (contains(b"NaN") || contains(b"Infinity")) => {
            "a point that is not finite"
        }
        (Cast::Interval, _) if contains(b"mon") || contains(b"year") => {
            "an interval with months or years, which needs `intervals = \"string\"` in [types]"
        }
        (Cast::Interval | Cast::Timestamp(Unit::Micro), Datum::Literal(number))
            if matches!(&**number, b"9223372036854775807" | b"-9223372036854775808")
                && !text.ends_with(b"infinity") =>
        {
            "a finite time whose number stands for infinity"
        }
        _ => return Ok(datum),
    };
    Err(Unfit::Inexact(kind))
}
