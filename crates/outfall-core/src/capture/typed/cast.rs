//! Converts the text that Postgres prints for a value to a typed value.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};

use super::containers;
use super::datum::{Datum, java_double};
use super::settings::Binary;
use super::time::{self, Unit};
use crate::decimal;

/// The conversion for one type of column. `mapping` chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cast {
    Text,
    Boolean,
    Integer,
    Float,
    Double,
    Decimal {
        scale: i32,
    },
    /// A `numeric` without a declared scale, which becomes a struct of a scale and an unscaled value.
    VariableDecimal,
    DecimalDouble,
    DecimalText,
    Binary(Binary),
    Bits,
    /// An hstore as a string that holds JSON.
    Hstore,
    /// The same, with its members in Debezium's order.
    DebeziumHstore,
    HstoreMap,
    Point,
    Date(Unit),
    Time(Unit),
    Timestamp(Unit),
    /// A `timetz` with its own offset.
    ZonedTime,
    /// A `timetz` that is moved to UTC.
    UtcTime,
    ZonedTimestamp {
        digits: u8,
    },
    Interval,
    IntervalText,
}

impl Cast {
    /// Returns `None` if the text is not what Postgres prints for the type, or if the value is out of range.
    pub fn read(self, bytes: &[u8]) -> Option<Datum<'_>> {
        match self {
            Cast::Text => Some(Datum::Text(bytes.into())),
            Cast::Integer => {
                let digits = bytes.strip_prefix(b"-").unwrap_or(bytes);
                (!digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
                    .then(|| Datum::Literal(bytes.into()))
            }
            Cast::Boolean => match bytes {
                b"t" | b"true" | b"1" => Some(Datum::Literal(b"true".into())),
                b"f" | b"false" | b"0" => Some(Datum::Literal(b"false".into())),
                _ => None,
            },
            Cast::Hstore => containers::hstore_as_json(bytes),
            Cast::DebeziumHstore => containers::hstore_as_debezium_json(bytes),
            Cast::HstoreMap => containers::hstore_as_map(bytes),
            _ => self.read_ascii(str::from_utf8(bytes).ok().filter(|text| text.is_ascii())?),
        }
    }

    /// The type's zero, as Postgres would print it.
    pub fn zero_text(self) -> &'static str {
        match self {
            Cast::Text | Cast::Hstore | Cast::DebeziumHstore | Cast::HstoreMap | Cast::Bits => "",
            Cast::Binary(_) => "\\x",
            Cast::Point => "(0,0)",
            Cast::Date(_) => "1970-01-01",
            Cast::Time(_) | Cast::ZonedTime | Cast::UtcTime | Cast::Interval | Cast::IntervalText => {
                "00:00:00"
            }
            Cast::Timestamp(_) | Cast::ZonedTimestamp { .. } => "1970-01-01 00:00:00",
            _ => "0",
        }
    }

    /// Converts the types whose text is always ASCII.
    fn read_ascii(self, text: &str) -> Option<Datum<'_>> {
        let is_special = matches!(text, "NaN" | "Infinity" | "-Infinity");
        Some(match self {
            Cast::Float | Cast::Double | Cast::DecimalDouble if is_special => Datum::text(text),
            Cast::Float => {
                let number = text.parse::<f32>().ok().filter(|number| number.is_finite())?;
                Datum::number(java_double(&format!("{number:e}")))
            }
            Cast::Double => double(text.parse().ok()?),
            Cast::DecimalDouble => double(without_currency(text).parse().ok()?),
            Cast::DecimalText => Datum::text(match text {
                "NaN" => "NAN".into(),
                "Infinity" => "POSITIVE_INFINITY".into(),
                "-Infinity" => "NEGATIVE_INFINITY".into(),
                _ => without_currency(text),
            }),
            // An unscaled integer cannot represent NaN or an infinity.
            Cast::Decimal { .. } | Cast::VariableDecimal if is_special => Datum::Null,
            Cast::Decimal { scale } => {
                let text = without_currency(text);
                Datum::Logical(Box::new(unscaled(&text, scale)?), text)
            }
            Cast::VariableDecimal => {
                let text = if text.contains('.') { text.trim_end_matches('0') } else { text };
                let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len()) as i32;
                Datum::Struct(vec![
                    ("scale".into(), Datum::number(scale)),
                    ("value".into(), unscaled(text, scale)?),
                ])
            }
            Cast::Binary(binary) => {
                let digits = text.strip_prefix("\\x")?;
                match binary {
                    Binary::Bytes => Datum::Bytes(hex::decode(digits).ok()?),
                    Binary::Base64 => Datum::text(STANDARD.encode(hex::decode(digits).ok()?)),
                    Binary::Base64UrlSafe => Datum::text(URL_SAFE.encode(hex::decode(digits).ok()?)),
                    Binary::Hex => Datum::text(digits),
                }
            }
            // The least significant byte comes first, and leading zeros are dropped.
            Cast::Bits => {
                let byte = |bits: &[u8]| bits.iter().fold(0, |byte, bit| byte << 1 | bit & 1);
                Datum::Bytes(text.trim_start_matches('0').as_bytes().rchunks(8).map(byte).collect())
            }
            Cast::Point => {
                let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
                let x = x.parse::<f64>().ok()?;
                let y = y.parse::<f64>().ok()?;
                // Well-known binary: a 1 for little-endian, the 32-bit type 1 for a point, and the coordinates.
                let wkb = Datum::Bytes([&[1, 1, 0, 0, 0][..], &x.to_le_bytes(), &y.to_le_bytes()].concat());
                let fields = [("x", double(x)), ("y", double(y)), ("wkb", wkb), ("srid", Datum::Null)];
                Datum::Struct(fields.map(|(name, value)| (name.into(), value)).into())
            }
            Cast::Date(unit) => time::date(text, unit)?,
            Cast::Time(unit) => time::time(text, unit)?,
            Cast::Timestamp(unit) => time::timestamp(text, unit)?,
            Cast::ZonedTime => time::zoned_time(text)?,
            Cast::UtcTime => time::utc_time(text)?,
            Cast::ZonedTimestamp { digits } => time::zoned_timestamp(text, digits)?,
            Cast::Interval => time::interval_micros(text)?,
            Cast::IntervalText => time::interval_text(text)?,
            Cast::Text
            | Cast::Integer
            | Cast::Boolean
            | Cast::Hstore
            | Cast::DebeziumHstore
            | Cast::HstoreMap => return None,
        })
    }
}

/// Returns a number such as `-1.5` as a decimal with `scale` fractional digits, or `None` if it has more or is no number.
pub fn decimal(text: &str, scale: u32) -> Option<Datum<'static>> {
    let fits = text.split_once('.').is_none_or(|(_, fraction)| fraction.len() <= scale as usize);
    let Datum::Bytes(bytes) = unscaled(text, scale.try_into().ok().filter(|_| fits)?)? else { return None };
    let text = decimal::to_text(&bytes, scale);
    Some(Datum::Logical(Box::new(Datum::Bytes(bytes)), text.into()))
}

/// Postgres prints money with a currency sign, and then also with thousands separators.
fn without_currency(text: &str) -> Cow<'_, str> {
    if text.bytes().any(|byte| matches!(byte, b'$' | b',')) {
        text.replace(['$', ','], "").into()
    } else {
        text.into()
    }
}

/// JSON has no NaN or infinities, so these become strings.
fn double(number: f64) -> Datum<'static> {
    match number {
        _ if number.is_nan() => Datum::text("NaN"),
        f64::INFINITY => Datum::text("Infinity"),
        f64::NEG_INFINITY => Datum::text("-Infinity"),
        _ => Datum::number(java_double(&format!("{number:e}"))),
    }
}

/// Returns the number times ten to the power of `scale`, as bytes in two's complement.
fn unscaled(text: &str, scale: i32) -> Option<Datum<'static>> {
    let magnitude = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    if !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let count = whole.len().saturating_add_signed(scale as isize);
    let digits = digits.map(|digit| digit - b'0').chain(std::iter::repeat(0)).take(count);
    Some(Datum::Bytes(decimal::to_bytes(digits, text.starts_with('-'))))
}
