//! Columns as the typed values of Kafka Connect's data model, which is what consumers of Debezium's
//! records have been written against. The mapping was read off a running Debezium 3.7.

mod array;
mod cast;
mod datum;
mod schema;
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
}

impl Field {
    pub fn new(column: &ColumnType, types: Types) -> Field {
        let (cast, mut schema) = choose(column, types);
        if column.is_array {
            schema = Schema::array(schema);
        } else if let Some(text) = column.default.as_deref().and_then(|sql| default_text(sql, column, cast)) {
            schema.default =
                cast.read(text.as_bytes()).filter(|it| *it != Datum::Null).map(|it| it.to_json());
        }
        schema.is_optional = !column.is_required;
        Field { schema, cast, is_array: column.is_array }
    }

    /// `None`: the text is not what Postgres prints for the type.
    pub fn read<'a>(&self, text: &'a [u8]) -> Option<Datum<'a>> {
        if self.is_array { array::read(text, self.cast) } else { self.cast.read(text) }
    }

    pub fn is_text(&self) -> bool {
        self.schema.kind == "string"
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
        (_, "date") => "1970-01-01".into(),
        (_, "time" | "interval") => "00:00:00".into(),
        (_, "timetz") => "00:00:00+00".into(),
        (_, "timestamp" | "timestamptz") => "1970-01-01 00:00:00".into(),
        _ if cast == Cast::Text => "".into(),
        _ => "0".into(),
    })
}

#[cfg(test)]
mod tests;
