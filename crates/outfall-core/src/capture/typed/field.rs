//! One column as a Kafka Connect field: its schema, its default, and the conversion of its text.

use std::borrow::Cow;

use super::cast::Cast;
use super::datum::{Datum, Notation};
use super::exact::{self, Unfit};
use super::mapping::{map_decimal, map_type};
use super::schema::Schema;
use super::settings::{Decimals, Types};
use super::{avro, containers, money};
use crate::event::ColumnType;

/// One column's schema, and the conversion from its text to its typed value.
#[derive(Clone, Debug)]
pub struct Field {
    pub schema: Schema,
    cast: Cast,
    is_array: bool,
    /// The number of fractional digits of the currency, if the column holds `money`.
    money_scale: Option<i32>,
    fidelity: Fidelity,
    /// What is written for this column of an old row if the WAL does not have its value. A required column
    /// cannot be null, so it gets its default or the zero of its type.
    pub unlogged_value: Datum<'static>,
}

/// What becomes of a value whose usual form would stand for another value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fidelity {
    /// It keeps that form, as in Debezium.
    Lossy,
    /// It is written as the text that Postgres prints.
    Exact,
    /// It is refused, because the record's schema allows no other form.
    ExactWithSchema,
}

impl Field {
    /// `has_schema` says whether the value is written together with its schema.
    pub fn new(column: &ColumnType, types: Types, has_schema: bool) -> Field {
        let (cast, schema) = map_type(column, types);
        let mut field = Field {
            schema: if column.is_array { Schema::array(schema) } else { schema },
            cast,
            is_array: column.is_array,
            money_scale: (column.base == "money").then(|| money::scale(column)),
            fidelity: match (types.is_lossy, has_schema) {
                (true, _) => Fidelity::Lossy,
                (false, false) => Fidelity::Exact,
                (false, true) => Fidelity::ExactWithSchema,
            },
            unlogged_value: Datum::Null,
        };
        // Kafka Connect reads a null as the schema's default, so a column that can be NULL must not show one.
        let default = field.default_value(column).filter(|_| column.is_required || types.is_lossy);
        field.schema.is_optional = !column.is_required;
        field.schema.default = default.as_ref().map(Datum::to_json);
        if column.is_required {
            field.unlogged_value = default.or_else(|| zero_value(column, cast, types)).unwrap_or(Datum::Null);
        }
        field
    }

    /// Returns `placeholder` as a value of the column's type. It stands for a value that Postgres left out of an
    /// update. Returns `None` if the value must fit a schema, and the type cannot hold the placeholder.
    pub fn unavailable(&self, placeholder: &[u8], notation: Notation) -> Option<Datum<'static>> {
        let schema = self.schema.items.as_deref().filter(|_| self.is_array).unwrap_or(&self.schema);
        let must_fit = self.fidelity == Fidelity::ExactWithSchema || notation == Notation::Avro;
        let text = || Datum::Text(placeholder.to_vec().into());
        let bytes = || Datum::Bytes(placeholder.into());
        let numbers = || Datum::List(placeholder.iter().map(Datum::number).collect());
        let value = match schema.kind {
            "int16" | "int32" | "int64" if self.is_array => return Some(numbers()),
            "bytes" => bytes(),
            _ if self.cast == Cast::Hstore => Datum::Text(
                Datum::Struct(vec![(String::from_utf8_lossy(placeholder), text())]).to_json().into(),
            ),
            "map" => Datum::Map(vec![(String::from_utf8_lossy(placeholder).into_owned().into(), text())]),
            kind if kind == "string" || !must_fit => text(),
            "float" | "double" if self.is_array => return Some(numbers()),
            "boolean" if self.is_array => {
                let bits = |byte: &u8| [7, 6, 5, 4, 3, 2, 1, 0].map(|shift| byte >> shift & 1 == 1);
                return Some(Datum::List(placeholder.iter().flat_map(bits).map(Datum::number).collect()));
            }
            "struct" => {
                let field = |(name, field): &(String, Schema)| {
                    (name.clone().into(), if field.kind == "bytes" { bytes() } else { Datum::number(0) })
                };
                Datum::Struct(schema.fields.iter().map(field).collect())
            }
            _ => return None,
        };
        Some(if self.is_array { Datum::List(vec![value]) } else { value })
    }

    /// Returns the column's text, with the point of any `money` amount where the currency has it.
    pub fn corrected_text<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        self.money_scale.map_or(text.into(), |scale| money::rescale(text, scale))
    }

    /// Converts the column's text to a value, which must then be printed in `notation`.
    pub fn read<'a>(&self, text: &'a [u8], notation: Notation) -> Result<Datum<'a>, Unfit> {
        match self.corrected_text(text) {
            Cow::Borrowed(text) => self.read_corrected(text, notation),
            Cow::Owned(text) => self.read_corrected(&text, notation).map(Datum::into_owned),
        }
    }

    /// Like [`Field::read`], but nothing is printed yet, so a transform can move the value to another notation.
    /// `notation` only decides which values are refused.
    pub fn read_movable(&self, text: &[u8], notation: Notation) -> Result<Datum<'static>, Unfit> {
        let text = self.corrected_text(text);
        let read_scalar = |text: &[u8]| match self.cast {
            Cast::Float | Cast::Double if notation == Notation::Avro => {
                self.cast.read(text).map(Datum::into_owned).ok_or(Unfit::Unreadable)
            }
            _ => self.read_scalar(text, notation).map(Datum::into_owned),
        };
        let read_list = || {
            self.check_array(&text, notation)?;
            let mut failure = Unfit::Unreadable;
            containers::read_list(&text, &mut |element| {
                read_scalar(element).inspect_err(|unfit| failure = *unfit).ok()
            })
            .ok_or(failure)
        };
        let typed = if self.is_array { read_list() } else { read_scalar(&text) };
        self.or_text(typed, &text, notation).map(Datum::into_owned)
    }

    fn read_corrected<'a>(&self, text: &'a [u8], notation: Notation) -> Result<Datum<'a>, Unfit> {
        let typed =
            if self.is_array { self.read_array(text, notation) } else { self.read_scalar(text, notation) };
        self.or_text(typed, text, notation)
    }

    /// Replaces a value that has no exact typed form with its text, if the format allows that.
    #[inline]
    fn or_text<'a>(
        &self,
        typed: Result<Datum<'a>, Unfit>,
        text: &'a [u8],
        notation: Notation,
    ) -> Result<Datum<'a>, Unfit> {
        match typed {
            Err(Unfit::Inexact(_)) if self.fidelity == Fidelity::Exact => {
                let text = Datum::Text(text.into());
                // A bare JSON string could be taken for base64, and so for an amount. No type has this object's form.
                Ok(if notation == Notation::Json { Datum::Struct(vec![("text".into(), text)]) } else { text })
            }
            typed => typed,
        }
    }

    fn read_scalar<'a>(&self, text: &'a [u8], notation: Notation) -> Result<Datum<'a>, Unfit> {
        // Avro has every floating-point value, so the text needs neither Java's form nor a check.
        let is_avro = notation == Notation::Avro;
        if is_avro && matches!(self.cast, Cast::Float | Cast::Double) {
            return Ok(Datum::Literal(text.into()));
        }
        let datum = self.cast.read(text).ok_or(Unfit::Unreadable)?;
        match self.fidelity {
            Fidelity::Lossy => Ok(datum),
            fidelity => {
                exact::check(self.cast, text, datum, fidelity == Fidelity::ExactWithSchema && !is_avro)
            }
        }
    }

    fn check_array(&self, text: &[u8], notation: Notation) -> Result<(), Unfit> {
        if self.fidelity != Fidelity::Lossy && containers::has_bounds(text) {
            return Err(Unfit::Inexact("an array whose indexes do not start at 1"));
        }
        let must_fit = self.fidelity == Fidelity::ExactWithSchema || notation == Notation::Avro;
        if must_fit && containers::has_several_dimensions(text) {
            return Err(Unfit::Inexact("an array of several dimensions"));
        }
        Ok(())
    }

    fn read_array(&self, text: &[u8], notation: Notation) -> Result<Datum<'static>, Unfit> {
        self.check_array(text, notation)?;
        if notation == Notation::Avro {
            return self.encode_avro_array(text);
        }
        let mut failure = Unfit::Unreadable;
        let printed = containers::print_array(text, notation, &mut |element| {
            self.read_scalar(element, notation).inspect_err(|unfit| failure = *unfit).ok()
        });
        printed.map(|printed| Datum::Literal(printed.into())).ok_or(failure)
    }

    fn encode_avro_array(&self, text: &[u8]) -> Result<Datum<'static>, Unfit> {
        let item_schema = self.schema.items.as_deref().ok_or(Unfit::Unreadable)?;
        let mut items = Vec::new();
        let mut count = 0;
        let mut failure = Unfit::Unreadable;
        let visited = containers::visit_elements(text, |element| {
            count += 1;
            let datum = element.map_or(Ok(Datum::Null), |text| self.read_scalar(text, Notation::Avro));
            let written = datum.and_then(|datum| avro::write(item_schema, &datum, &mut items));
            written.inspect_err(|unfit| failure = *unfit).ok()
        });
        visited.ok_or(failure)?;
        let mut array = Vec::new();
        avro::write_array(count, &items, &mut array);
        Ok(Datum::Literal(array.into()))
    }

    pub fn is_text(&self) -> bool {
        self.schema.kind == "string"
    }

    /// The default that the column's schema shows. It must match Debezium's, because the schema can be part of a
    /// key's bytes, which determine the partition.
    fn default_value(&self, column: &ColumnType) -> Option<Datum<'static>> {
        if column.is_array {
            return None;
        }
        let text = default_text(column.default.as_deref()?, column, self.cast)?;
        let text = self.corrected_text(text.as_bytes());
        let value = self.read_scalar(&text, Notation::Json).ok();
        value.filter(|value| *value != Datum::Null).map(Datum::into_owned)
    }
}

/// The zero of the column's type, such as `0`, the empty string or the start of 1970.
fn zero_value(column: &ColumnType, cast: Cast, types: Types) -> Option<Datum<'static>> {
    if column.is_array {
        return Some(Datum::List(Vec::new()));
    }
    let (precise_cast, _) = map_decimal(column, Types { decimals: Decimals::Precise, ..types });
    match (cast, precise_cast) {
        // As text, a decimal zero has as many fractional digits as the column's scale.
        (Cast::DecimalText, Cast::Decimal { scale }) => {
            Some(Datum::text(format!("{:.*}", scale.max(0) as usize, 0.0)))
        }
        (Cast::ZonedTimestamp { .. }, _) => Some(Datum::text("1970-01-01T00:00:00Z")),
        _ => cast.read(cast.zero_text().as_bytes()),
    }
}

/// Returns the text of the default expression `sql` if it is a constant. For any other expression, such as
/// `now()`, it returns the zero of the column's type. Some types never show a default.
fn default_text<'a>(sql: &'a str, column: &ColumnType, cast: Cast) -> Option<Cow<'a, str>> {
    if matches!(cast, Cast::Binary(_) | Cast::VariableDecimal | Cast::Point | Cast::Hstore | Cast::HstoreMap)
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
