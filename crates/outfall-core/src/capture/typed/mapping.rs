//! Chooses the conversion and the Kafka Connect schema for each Postgres type, as Debezium does.

use super::cast::Cast;
use super::money;
use super::schema::{DECIMAL, Schema};
use super::settings::{Binary, Decimals, Times, Types};
use super::time::Unit;
use crate::event::ColumnType;

/// Maps a column's type. For an array, this maps the type of its elements.
pub fn map_type(column: &ColumnType, types: Types) -> (Cast, Schema) {
    // For the time types, the modifier is the number of fractional digits.
    let digits = column.modifier.unwrap_or(6).clamp(0, 6) as u8;
    match &*column.base {
        "bool" => (Cast::Boolean, Schema::of("boolean")),
        "bit" if column.modifier.is_none_or(|length| length == 1) => (Cast::Boolean, Schema::of("boolean")),
        // Bytes do not say how many bits they hold, and only `bit` has that number in its schema.
        "varbit" if !types.is_lossy => (Cast::Text, Schema::of("string")),
        "bit" | "varbit" => {
            (Cast::Bits, data_schema("bytes", "Bits").with("length", column.modifier.unwrap_or(i32::MAX)))
        }
        "int2" => (Cast::Integer, Schema::of("int16")),
        "int4" => (Cast::Integer, Schema::of("int32")),
        "int8" | "oid" => (Cast::Integer, Schema::of("int64")),
        "float4" => (Cast::Float, Schema::of("float")),
        "float8" => (Cast::Double, Schema::of("double")),
        "numeric" | "money" => map_decimal(column, types),
        "bytea" => (
            Cast::Binary(types.binary),
            Schema::of(if types.binary == Binary::Bytes { "bytes" } else { "string" }),
        ),
        "uuid" => (Cast::Text, data_schema("string", "Uuid")),
        "json" | "jsonb" => (Cast::Text, data_schema("string", "Json")),
        "hstore" if types.hstore_as_map => (Cast::HstoreMap, Schema::map(Schema::of("string"))),
        "hstore" if types.is_lossy => (Cast::DebeziumHstore, data_schema("string", "Json")),
        "hstore" => (Cast::Hstore, data_schema("string", "Json")),
        "xml" => (Cast::Text, data_schema("string", "Xml")),
        "ltree" => (Cast::Text, data_schema("string", "Ltree")),
        "tsvector" => (Cast::Text, data_schema("string", "Tsvector")),
        "enum" => (Cast::Text, data_schema("string", "Enum").with("allowed", column.labels.join(","))),
        "point" => (Cast::Point, point_schema()),
        "timestamptz" => (Cast::ZonedTimestamp { digits }, time_schema("string", "ZonedTimestamp")),
        "timetz" if types.is_lossy => (Cast::UtcTime, time_schema("string", "ZonedTime")),
        "timetz" => (Cast::ZonedTime, time_schema("string", "ZonedTime")),
        "interval" if types.intervals_as_text => (Cast::IntervalText, time_schema("string", "Interval")),
        "interval" => (Cast::Interval, time_schema("int64", "MicroDuration")),
        base @ ("date" | "time" | "timestamp") => map_local_time(base, digits, types.times),
        _ => (Cast::Text, Schema::of("string")),
    }
}

/// The schema of a logical type in `io.debezium.data`.
fn data_schema(kind: &'static str, name: &str) -> Schema {
    Schema::logical(kind, format!("io.debezium.data.{name}"))
}

/// The schema of a logical type in `io.debezium.time`.
fn time_schema(kind: &'static str, name: &str) -> Schema {
    Schema::logical(kind, format!("io.debezium.time.{name}"))
}

fn point_schema() -> Schema {
    let fields = [
        ("x", Schema::of("double").required()),
        ("y", Schema::of("double").required()),
        ("wkb", Schema::of("bytes")),
        ("srid", Schema::of("int32")),
    ];
    Schema { doc: Some("Geometry (POINT)"), ..data_schema("struct", "geometry.Point").with_fields(fields) }
}

/// Maps `date`, `time` or `timestamp`. `digits` is the column's number of fractional digits.
fn map_local_time(base: &str, digits: u8, times: Times) -> (Cast, Schema) {
    let unit = match times {
        Times::Connect => Unit::Connect,
        Times::IsoString => Unit::Iso,
        Times::Nanoseconds if base != "date" => Unit::Nano,
        Times::Microseconds if base != "date" => Unit::Micro,
        Times::AdaptiveTimeMicroseconds if base == "time" => Unit::Micro,
        _ if digits > 3 && base != "date" => Unit::Micro,
        _ => Unit::Milli,
    };
    let (cast, name, integer_kind) = match base {
        "date" => (Cast::Date(unit), "Date", "int32"),
        "time" => (Cast::Time(unit), "Time", "int32"),
        _ => (Cast::Timestamp(unit), "Timestamp", "int64"),
    };
    let schema = match unit {
        Unit::Milli => time_schema(integer_kind, name),
        Unit::Micro => time_schema("int64", &format!("Micro{name}")),
        Unit::Nano => time_schema("int64", &format!("Nano{name}")),
        Unit::Iso => time_schema("string", &format!("Iso{name}")),
        Unit::Connect => Schema::connect(integer_kind, name),
    };
    (cast, schema)
}

/// Maps `numeric` or `money`.
pub fn map_decimal(column: &ColumnType, types: Types) -> (Cast, Schema) {
    let fixed_scale = |scale: i32| {
        let schema = Schema::logical("bytes", DECIMAL.into());
        (Cast::Decimal { scale }, schema.with("scale", scale))
    };
    // The modifier of `numeric(precision, scale)` is 4 more than a number with the precision in its high 16 bits,
    // and the scale as a signed number in its low 11 bits.
    match (types.decimals, column.modifier.map(|modifier| modifier.saturating_sub(4))) {
        (Decimals::Double, _) => (Cast::DecimalDouble, Schema::of("double")),
        (Decimals::String, _) => (Cast::DecimalText, Schema::of("string")),
        // Debezium's schema has two fractional digits for a currency that has fewer.
        _ if column.base == "money" && types.is_lossy => fixed_scale(money::scale(column).max(2)),
        _ if column.base == "money" => fixed_scale(money::scale(column)),
        (_, Some(modifier)) => {
            let (cast, schema) = fixed_scale(((modifier & 0x7ff) ^ 0x400) - 0x400);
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
