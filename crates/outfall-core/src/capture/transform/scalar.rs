//! Single values as Java has them, and Java's conversions between them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::capture::typed::{CONNECT_TYPES, DECIMAL, Datum, Schema, java_double, time};
use crate::decimal;

const DAY_MS: i64 = 86_400_000;
pub const NOT_OF_ITS_TYPE: &str = "holds a placeholder or a special value in place of one of its type";
const NOT_A_NUMBER: &str = "is not a number that fits the new type";

/// Java's class for the values of a schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Integer,
    Float,
    Double,
    Boolean,
    Text,
    Bytes,
    Decimal {
        scale: u32,
    },
    /// Kafka Connect's own date, time or timestamp. Its number counts units of this many milliseconds.
    Date {
        unit_ms: i64,
    },
    /// An array, a map or a struct.
    Container,
}

pub enum Scalar {
    Integer(i64),
    Float(f32),
    Double(f64),
    Boolean(bool),
    Text(String),
    Bytes(Vec<u8>),
    /// The digits, such as `-10.50`.
    Decimal(String),
    Date {
        number: i64,
        unit_ms: i64,
    },
}

impl Class {
    pub fn of(schema: &Schema) -> Class {
        if schema.name.as_deref() == Some(DECIMAL) && schema.kind == "bytes" {
            let scale = schema.parameter("scale").and_then(|scale| scale.parse().ok());
            return Class::Decimal { scale: scale.unwrap_or(0) };
        }
        match (schema.name.as_deref().and_then(|name| name.strip_prefix(CONNECT_TYPES)), schema.kind) {
            (Some("Date"), "int32") => Class::Date { unit_ms: DAY_MS },
            (Some("Time"), "int32") | (Some("Timestamp"), "int64") => Class::Date { unit_ms: 1 },
            (_, "int8" | "int16" | "int32" | "int64") => Class::Integer,
            (_, "float") => Class::Float,
            (_, "double") => Class::Double,
            (_, "boolean") => Class::Boolean,
            (_, "string") => Class::Text,
            (_, "bytes") => Class::Bytes,
            _ => Class::Container,
        }
    }

    /// Reads a value that is not null.
    pub fn read(self, datum: &Datum<'_>) -> Result<Scalar, &'static str> {
        let scalar = match (self, datum) {
            (Class::Container, _) => return Err("is an array, a map or a struct"),
            (Class::Decimal { .. }, Datum::Logical(_, text)) => Some(Scalar::Decimal(text.to_string())),
            (_, Datum::Logical(inner, _)) => return self.read(inner),
            (Class::Decimal { scale }, Datum::Bytes(bytes)) => {
                Some(Scalar::Decimal(decimal::to_text(bytes, scale)))
            }
            (Class::Bytes, Datum::Bytes(bytes)) => Some(Scalar::Bytes(bytes.clone())),
            (_, Datum::Literal(text) | Datum::Text(text)) => self.parse(&String::from_utf8_lossy(text)),
            _ => None,
        };
        scalar.ok_or(NOT_OF_ITS_TYPE)
    }

    /// Reads a schema's default, which is JSON.
    pub fn read_default(self, json: &[u8]) -> Option<Scalar> {
        let Ok(text) = serde_json::from_slice::<String>(json) else {
            return self.parse(str::from_utf8(json).ok()?);
        };
        match self {
            Class::Bytes | Class::Decimal { .. } => {
                self.read(&Datum::Bytes(STANDARD.decode(text).ok()?)).ok()
            }
            _ => self.parse(&text),
        }
    }

    fn parse(self, text: &str) -> Option<Scalar> {
        Some(match self {
            Class::Integer => Scalar::Integer(text.parse().ok()?),
            Class::Float => Scalar::Float(text.parse().ok()?),
            Class::Double => Scalar::Double(text.parse().ok()?),
            Class::Boolean => Scalar::Boolean(text.parse().ok()?),
            Class::Text => Scalar::Text(text.to_owned()),
            Class::Date { unit_ms } => Scalar::Date { number: text.parse().ok()?, unit_ms },
            Class::Bytes | Class::Decimal { .. } | Class::Container => return None,
        })
    }
}

impl Scalar {
    /// Converts the value to the type `kind`. As in Java, a number that is too large keeps only its low bits.
    pub fn cast(&self, kind: &str) -> Result<Datum<'static>, &'static str> {
        Ok(match kind {
            "string" => Datum::text(self.to_text().ok_or("is a time outside the calendar")?),
            "boolean" => Datum::number(match self {
                Scalar::Text(text) => text.eq_ignore_ascii_case("true"),
                _ => self.to_integer(64)? != 0,
            }),
            "float" => float(match self {
                Scalar::Text(text) | Scalar::Decimal(text) => parse_float(text)?,
                Scalar::Integer(number) | Scalar::Date { number, .. } => *number as f32,
                _ => self.to_double()? as f32,
            }),
            "double" => float(self.to_double()?),
            "int8" => Datum::number(self.to_integer(8)?),
            "int16" => Datum::number(self.to_integer(16)?),
            "int32" => Datum::number(self.to_integer(32)?),
            _ => Datum::number(self.to_integer(64)?),
        })
    }

    fn to_integer(&self, bits: u32) -> Result<i64, &'static str> {
        let narrow = |number: i64| number << (64 - bits) >> (64 - bits);
        Ok(narrow(match self {
            Scalar::Integer(number) | Scalar::Date { number, .. } => *number,
            Scalar::Boolean(flag) => i64::from(*flag),
            Scalar::Float(_) | Scalar::Double(_) if bits == 64 => self.to_double()? as i64,
            Scalar::Float(_) | Scalar::Double(_) => i64::from(self.to_double()? as i32),
            Scalar::Text(text) => {
                text.parse().ok().filter(|number| narrow(*number) == *number).ok_or(NOT_A_NUMBER)?
            }
            Scalar::Decimal(text) => {
                let digits = text.bytes().take_while(|byte| *byte != b'.').filter(u8::is_ascii_digit);
                let add = |sum: i64, digit: u8| sum.wrapping_mul(10).wrapping_add((digit - b'0').into());
                digits.fold(0, add).wrapping_mul(if text.starts_with('-') { -1 } else { 1 })
            }
            Scalar::Bytes(_) => return Err(NOT_A_NUMBER),
        }))
    }

    fn to_double(&self) -> Result<f64, &'static str> {
        match self {
            Scalar::Float(number) => Ok((*number).into()),
            Scalar::Double(number) => Ok(*number),
            Scalar::Text(text) | Scalar::Decimal(text) => parse_float(text),
            _ => Ok(self.to_integer(64)? as f64),
        }
    }

    fn to_text(&self) -> Option<String> {
        Some(match self {
            Scalar::Integer(number) => number.to_string(),
            Scalar::Float(number) => float_text(*number),
            Scalar::Double(number) => float_text(*number),
            Scalar::Boolean(flag) => flag.to_string(),
            Scalar::Text(text) => text.clone(),
            Scalar::Bytes(bytes) => STANDARD.encode(bytes),
            Scalar::Decimal(text) => decimal_text(text),
            Scalar::Date { number, unit_ms } => time::connect_text(number.checked_mul(*unit_ms)?)?,
        })
    }
}

/// Rust also reads words such as `inf`, which Java does not.
fn parse_float<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    let text = text.trim();
    let unsigned = text.trim_start_matches(['+', '-']);
    let is_java = matches!(unsigned, "NaN" | "Infinity") || !unsigned.starts_with(char::is_alphabetic);
    text.parse().ok().filter(|_| is_java).ok_or(NOT_A_NUMBER)
}

fn float_text<T: Into<f64> + std::fmt::LowerExp + Copy>(number: T) -> String {
    match number.into() {
        f64::INFINITY => "Infinity".to_owned(),
        f64::NEG_INFINITY => "-Infinity".to_owned(),
        double if double.is_nan() => "NaN".to_owned(),
        _ => java_double(&format!("{number:e}")),
    }
}

/// JSON has no NaN or infinities, so these become strings.
pub fn float<T: Into<f64> + std::fmt::LowerExp + Copy>(number: T) -> Datum<'static> {
    let text = float_text(number);
    if number.into().is_finite() { Datum::number(text) } else { Datum::text(text) }
}

/// Java prints a decimal below a millionth in scientific notation, so `0.00000012` becomes `1.2E-7`.
fn decimal_text(text: &str) -> String {
    let (sign, magnitude) = text.split_at(usize::from(text.starts_with('-')));
    let Some(fraction) = magnitude.strip_prefix("0.").filter(|fraction| !fraction.is_empty()) else {
        return text.to_owned();
    };
    let zeros = fraction.bytes().take_while(|digit| *digit == b'0').count().min(fraction.len() - 1);
    let (Some(first), Some(rest), 6..) = (fraction.get(zeros..=zeros), fraction.get(zeros + 1..), zeros)
    else {
        return text.to_owned();
    };
    format!("{sign}{first}{}{rest}E-{}", if rest.is_empty() { "" } else { "." }, zeros + 1)
}
