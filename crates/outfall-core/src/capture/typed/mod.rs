//! Columns as the typed values of Kafka Connect's data model, which is what consumers of Debezium's
//! records have been written against. The mapping was read off a running Debezium 3.7.

mod array;
mod cast;
mod datum;
mod schema;
#[cfg(test)]
mod tests;
mod time;

use std::borrow::Cow;

use cast::Cast;
pub use datum::{Datum, java_double, write_json_text};
pub use schema::Schema;
use time::Unit;
pub use time::instant_us;

use crate::event::ColumnType;

/// How the types that have more than one form are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Types {
    pub decimals: Decimals,
    pub times: Times,
    pub binary: Binary,
    pub intervals_as_text: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decimals {
    #[default]
    Precise,
    Double,
    String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Times {
    /// Milliseconds where the column has no more, and else microseconds.
    #[default]
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binary {
    #[default]
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

/// One column's schema, and the way from its text to its value.
#[derive(Clone, Debug)]
pub struct Field {
    pub schema: Schema,
    cast: Cast,
    is_array: bool,
    /// For a column of an old row that the WAL does not keep. A schema that requires it needs some value.
    pub stand_in: Datum<'static>,
}

impl Field {
    pub fn new(column: &ColumnType, types: Types) -> Field {
        let ((cast, mut schema), mut default) = (choose(column, types), None);
        if column.is_array {
            schema = Schema::array(schema);
        } else if let Some(text) = column.default.as_deref().and_then(|sql| default_text(sql, column, cast)) {
            default = cast.read(text.as_bytes()).filter(|it| *it != Datum::Null).map(Datum::into_owned);
        }
        (schema.is_optional, schema.default) = (!column.is_required, default.as_ref().map(Datum::to_json));
        let stand_in = if column.is_required { default.or_else(|| zero(column, cast)) } else { None };
        Field { schema, cast, is_array: column.is_array, stand_in: stand_in.unwrap_or(Datum::Null) }
    }

    /// For a value that Postgres left out of an update, as near to the column's type as it can be.
    pub fn unavailable(&self, placeholder: &[u8]) -> Datum<'static> {
        let schema = self.schema.items.as_deref().unwrap_or(&self.schema);
        let text = || Datum::Text(placeholder.to_vec().into());
        let value = match schema.kind {
            "int16" | "int32" | "int64" if self.is_array => {
                return Datum::List(placeholder.iter().map(Datum::number).collect());
            }
            "bytes" => Datum::Bytes(placeholder.into()),
            _ if self.cast == Cast::Hstore => Datum::Text(
                Datum::Struct(vec![(String::from_utf8_lossy(placeholder), text())]).to_json().into(),
            ),
            _ => text(),
        };
        if self.is_array { Datum::List(vec![value]) } else { value }
    }

    /// `None`: the text is not what Postgres prints for the type.
    pub fn read<'a>(&self, text: &'a [u8]) -> Option<Datum<'a>> {
        if self.is_array { array::read(text, self.cast) } else { self.cast.read(text) }
    }

    pub fn is_text(&self) -> bool {
        self.schema.kind == "string"
    }
}

fn zero(column: &ColumnType, cast: Cast) -> Option<Datum<'static>> {
    match (cast, decimal(column, Decimals::Precise).0) {
        _ if column.is_array => Some(Datum::List(Vec::new())),
        (Cast::DecimalText, Cast::Decimal { scale }) => {
            Some(Datum::text(format!("{:.*}", scale.max(0) as usize, 0.0)))
        }
        (Cast::ZonedTimestamp { .. }, _) => Some(Datum::text("1970-01-01T00:00:00Z")),
        _ => cast.read(cast.zero().as_bytes()),
    }
}

fn choose(column: &ColumnType, types: Types) -> (Cast, Schema) {
    let data = |kind, name: &str| Schema::logical(kind, format!("io.debezium.data.{name}"));
    let clock = |kind, name: &str| Schema::logical(kind, format!("io.debezium.time.{name}"));
    let digits = column.modifier.unwrap_or(6).clamp(0, 6) as u8;
    match &*column.base {
        "bool" => (Cast::Boolean, Schema::of("boolean")),
        "bit" if column.modifier.is_none_or(|length| length == 1) => (Cast::Boolean, Schema::of("boolean")),
        "bit" | "varbit" => {
            (Cast::Bits, data("bytes", "Bits").with("length", column.modifier.unwrap_or(i32::MAX)))
        }
        "int2" => (Cast::Integer, Schema::of("int16")),
        "int4" => (Cast::Integer, Schema::of("int32")),
        "int8" | "oid" => (Cast::Integer, Schema::of("int64")),
        "float4" => (Cast::Float, Schema::of("float")),
        "float8" => (Cast::Double, Schema::of("double")),
        "numeric" | "money" => decimal(column, types.decimals),
        "bytea" => (
            Cast::Binary(types.binary),
            Schema::of(if types.binary == Binary::Bytes { "bytes" } else { "string" }),
        ),
        "uuid" => (Cast::Text, data("string", "Uuid")),
        "json" | "jsonb" => (Cast::Text, data("string", "Json")),
        "hstore" => (Cast::Hstore, data("string", "Json")),
        "xml" => (Cast::Text, data("string", "Xml")),
        "ltree" => (Cast::Text, data("string", "Ltree")),
        "tsvector" => (Cast::Text, data("string", "Tsvector")),
        "enum" => (Cast::Text, data("string", "Enum").with("allowed", column.labels.join(","))),
        "point" => {
            let fields = [
                ("x", Schema::of("double").required()),
                ("y", Schema::of("double").required()),
                ("wkb", Schema::of("bytes")),
                ("srid", Schema::of("int32")),
            ];
            (
                Cast::Point,
                Schema {
                    doc: Some("Geometry (POINT)"),
                    ..data("struct", "geometry.Point").with_fields(fields)
                },
            )
        }
        "timestamptz" => (Cast::ZonedTimestamp { digits }, clock("string", "ZonedTimestamp")),
        "timetz" => (Cast::ZonedTime, clock("string", "ZonedTime")),
        "interval" if types.intervals_as_text => (Cast::IntervalText, clock("string", "Interval")),
        "interval" => (Cast::Interval, clock("int64", "MicroDuration")),
        base @ ("date" | "time" | "timestamp") => {
            let unit = match types.times {
                Times::Connect => Unit::Connect,
                Times::IsoString => Unit::Iso,
                Times::Nanoseconds if base != "date" => Unit::Nano,
                Times::Microseconds if base != "date" => Unit::Micro,
                Times::AdaptiveTimeMicroseconds if base == "time" => Unit::Micro,
                _ if digits > 3 && base != "date" => Unit::Micro,
                _ => Unit::Milli,
            };
            let (cast, name, coarse) = match base {
                "date" => (Cast::Date(unit), "Date", "int32"),
                "time" => (Cast::Time(unit), "Time", "int32"),
                _ => (Cast::Timestamp(unit), "Timestamp", "int64"),
            };
            let schema = match unit {
                Unit::Milli => clock(coarse, name),
                Unit::Micro => clock("int64", &format!("Micro{name}")),
                Unit::Nano => clock("int64", &format!("Nano{name}")),
                Unit::Iso => clock("string", &format!("Iso{name}")),
                Unit::Connect => Schema::logical(coarse, format!("org.apache.kafka.connect.data.{name}")),
            };
            (cast, schema)
        }
        _ => (Cast::Text, Schema::of("string")),
    }
}

fn decimal(column: &ColumnType, decimals: Decimals) -> (Cast, Schema) {
    let fixed = |scale: i32| {
        let schema = Schema::logical("bytes", "org.apache.kafka.connect.data.Decimal".into());
        (Cast::Decimal { scale }, schema.with("scale", scale))
    };
    match (decimals, column.modifier.map(|modifier| modifier.saturating_sub(4))) {
        (Decimals::Double, _) => (Cast::DecimalDouble, Schema::of("double")),
        (Decimals::String, _) => (Cast::DecimalText, Schema::of("string")),
        _ if column.base == "money" => fixed(2),
        // The scale is the low eleven bits, with a sign.
        (_, Some(modifier)) => {
            let (cast, schema) = fixed(((modifier & 0x7ff) ^ 0x400) - 0x400);
            (cast, schema.with("connect.decimal.precision", modifier >> 16))
        }
        (_, None) => {
            let fields =
                [("scale", Schema::of("int32").required()), ("value", Schema::of("bytes").required())];
            let schema = Schema::logical("struct", "io.debezium.data.VariableScaleDecimal".into());
            (
                Cast::VariableDecimal,
                Schema { doc: Some("Variable scaled decimal"), ..schema.with_fields(fields) },
            )
        }
    }
}

/// The default that a schema shows: the column's own if it is a constant, and else a zero of its type.
/// It is part of a key's bytes, and so decides the partition.
fn default_text<'a>(sql: &'a str, column: &ColumnType, cast: Cast) -> Option<Cow<'a, str>> {
    if matches!(cast, Cast::Binary(_) | Cast::VariableDecimal | Cast::Point | Cast::Hstore)
        || sql.starts_with("NULL")
    {
        return None;
    }
    let quoted = sql.strip_prefix('\'').and_then(|rest| rest.rsplit_once("'::"));
    Some(match (quoted, &*column.base) {
        (Some((text, _)), _) => text.replace("''", "'").into(),
        _ if sql.parse::<f64>().is_ok() || matches!(sql, "true" | "false") => sql.into(),
        (_, "uuid") => "00000000-0000-0000-0000-000000000000".into(),
        (_, "json" | "jsonb") => "{}".into(),
        _ => cast.zero().into(),
    })
}
