//! One column as a Kafka Connect field: its schema, its default, and the conversion of its text.

use std::borrow::Cow;

use super::cast::Cast;
use super::containers;
use super::datum::Datum;
use super::mapping::{map_decimal, map_type};
use super::schema::Schema;
use super::settings::{Decimals, Types};
use crate::event::ColumnType;

/// One column's schema, and the conversion from its text to its typed value.
#[derive(Clone, Debug)]
pub struct Field {
    pub schema: Schema,
    cast: Cast,
    is_array: bool,
    /// What is written for this column of an old row if the WAL does not have its value. A required column
    /// cannot be null, so it gets its default or the zero of its type.
    pub unlogged_value: Datum<'static>,
}

impl Field {
    pub fn new(column: &ColumnType, types: Types) -> Field {
        let (cast, mut schema) = map_type(column, types);
        if column.is_array {
            schema = Schema::array(schema);
        }
        let default = default_value(column, cast);
        schema.is_optional = !column.is_required;
        schema.default = default.as_ref().map(Datum::to_json);
        let unlogged_value = if column.is_required {
            default.or_else(|| zero_value(column, cast)).unwrap_or(Datum::Null)
        } else {
            Datum::Null
        };
        Field { schema, cast, is_array: column.is_array, unlogged_value }
    }

    /// Returns `placeholder` as a value that fits the column's type as far as possible. It stands for a value
    /// that Postgres left out of an update.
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

    /// Converts the column's text. Returns `None` if the text is not what Postgres prints for the type, or if
    /// the value is out of range.
    pub fn read<'a>(&self, text: &'a [u8]) -> Option<Datum<'a>> {
        if self.is_array {
            containers::read_array(text, &|element| self.cast.read(element))
        } else {
            self.cast.read(text)
        }
    }

    pub fn is_text(&self) -> bool {
        self.schema.kind == "string"
    }
}

/// The zero of the column's type, such as `0`, the empty string or the start of 1970.
fn zero_value(column: &ColumnType, cast: Cast) -> Option<Datum<'static>> {
    if column.is_array {
        return Some(Datum::List(Vec::new()));
    }
    let (precise_cast, _) = map_decimal(column, Decimals::Precise);
    match (cast, precise_cast) {
        // As text, a decimal zero has as many fractional digits as the column's scale.
        (Cast::DecimalText, Cast::Decimal { scale }) => {
            Some(Datum::text(format!("{:.*}", scale.max(0) as usize, 0.0)))
        }
        (Cast::ZonedTimestamp { .. }, _) => Some(Datum::text("1970-01-01T00:00:00Z")),
        _ => cast.read(cast.zero_text().as_bytes()),
    }
}

/// The default that the column's schema shows. It must match Debezium's, because the schema can be part of a
/// key's bytes, which determine the partition.
fn default_value(column: &ColumnType, cast: Cast) -> Option<Datum<'static>> {
    if column.is_array {
        return None;
    }
    let text = default_text(column.default.as_deref()?, column, cast)?;
    cast.read(text.as_bytes()).filter(|value| *value != Datum::Null).map(Datum::into_owned)
}

/// Returns the text of the default expression `sql` if it is a constant. For any other expression, such as
/// `now()`, it returns the zero of the column's type. Some types never show a default.
fn default_text<'a>(sql: &'a str, column: &ColumnType, cast: Cast) -> Option<Cow<'a, str>> {
    if matches!(cast, Cast::Binary(_) | Cast::VariableDecimal | Cast::Point | Cast::Hstore)
        || sql.starts_with("NULL")
    {
        return None;
    }
    // Postgres prints a string constant as `'text'::type`.
    let quoted = sql.strip_prefix('\'').and_then(|rest| rest.rsplit_once("'::"));
    Some(match (quoted, &*column.base) {
        (Some((text, _)), _) => text.replace("''", "'").into(),
        _ if sql.parse::<f64>().is_ok() || matches!(sql, "true" | "false") => sql.into(),
        (_, "uuid") => "00000000-0000-0000-0000-000000000000".into(),
        (_, "json" | "jsonb") => "{}".into(),
        _ => cast.zero_text().into(),
    })
}
