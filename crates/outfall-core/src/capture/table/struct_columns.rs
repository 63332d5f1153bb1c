//! The columns of a key or of a row, and how they are written as the fields of a struct.

use super::change::RowImage;
use super::config::TableConfig;
use super::debezium_mask::BoundDebeziumMask;
use super::mask::{HashText, Masker};
use crate::capture::bad_row::BadRow;
use crate::capture::cell::{Cell, text_of};
use crate::capture::derived::legal_avro_name;
use crate::capture::typed::{Datum, Notation, Schema, avro, write_json_text};
use crate::event::Value;
use crate::text::quoted;

#[derive(Debug)]
pub struct StructColumns(Vec<StructColumn>);

#[derive(Debug)]
pub struct StructColumn {
    pub cell: Cell,
    pub masker: Option<Masker>,
    debezium_mask: Option<BoundDebeziumMask>,
    /// Whether the column is withheld or masked. No message may show its value, even if a key does.
    pub is_protected: bool,
    /// The column's name in records.
    pub field_name: String,
    json_label: Vec<u8>,
    /// What is written for a value that Postgres did not send. `None` if the column's schema allows no placeholder.
    unavailable: Option<Datum<'static>>,
}

impl StructColumn {
    pub fn new(
        cell: Cell,
        masker: Option<Masker>,
        is_protected: bool,
        config: &TableConfig,
        notation: Notation,
    ) -> StructColumn {
        let mut field_name = config.schemas.field_names.field_name(&cell.name);
        if notation == Notation::Avro {
            field_name = legal_avro_name(&field_name);
        }
        let unavailable = cell.field.unavailable(&config.placeholder, notation);
        StructColumn {
            json_label: json_label(&field_name),
            field_name,
            unavailable,
            cell,
            masker,
            debezium_mask: None,
            is_protected,
        }
    }

    pub fn with_debezium_mask(self, debezium_mask: Option<BoundDebeziumMask>) -> StructColumn {
        StructColumn { debezium_mask, ..self }
    }

    pub fn is_masked(&self) -> bool {
        self.masker.is_some() || self.debezium_mask.is_some()
    }

    /// Whether the column can hold the placeholder for a value that Postgres did not send.
    pub fn has_placeholder(&self) -> bool {
        self.unavailable.is_some() && !self.has_constant_mask()
    }

    fn has_constant_mask(&self) -> bool {
        self.debezium_mask.as_ref().is_some_and(BoundDebeziumMask::is_constant)
    }

    /// Whether what is published depends on the value, apart from whether it is NULL.
    pub fn needs_value(&self) -> bool {
        self.masker.as_ref().is_none_or(Masker::needs_value) && !self.has_constant_mask()
    }

    /// Like [`Cell::text`], but with the column's mask applied.
    pub fn text<'a>(
        &'a self,
        row: &[Value<'a>],
        buffer: &'a mut HashText,
    ) -> Result<Option<&'a [u8]>, BadRow> {
        match (&self.masker, row.get(self.cell.index)) {
            (Some(masker), Some(value)) => text_of(masker.apply(*value, buffer), &self.cell.name),
            _ => self.cell.text(row),
        }
    }

    /// Calls `take` with the column's value as records show it. `read` converts the column's text.
    #[inline]
    fn with_datum<'a, T>(
        &'a self,
        row: RowImage<'a>,
        buffer: &'a mut HashText,
        read: impl FnOnce(Option<&'a [u8]>) -> Result<Datum<'a>, BadRow>,
        take: impl FnOnce(&Datum<'_>) -> Result<T, BadRow>,
    ) -> Result<T, BadRow> {
        let parsed;
        let value = row.values.get(self.cell.index);
        let datum = match value {
            _ if self.has_constant_mask() => &Datum::Null,
            Some(Value::Unsent) => self.unavailable.as_ref().ok_or_else(|| no_placeholder(&self.cell))?,
            Some(Value::Null) if !row.is_whole => &self.cell.field.unlogged_value,
            _ => {
                parsed = read(self.text(row.values, buffer)?)?;
                &parsed
            }
        };
        // A consumer must be able to recognise the placeholder.
        let mask = self.debezium_mask.as_ref().filter(|it| it.is_constant() || value != Some(&Value::Unsent));
        take(mask.and_then(|mask| mask.apply(datum)).as_ref().unwrap_or(datum))
    }
}

impl FromIterator<StructColumn> for StructColumns {
    fn from_iter<I: IntoIterator<Item = StructColumn>>(columns: I) -> StructColumns {
        StructColumns(columns.into_iter().collect())
    }
}

impl StructColumns {
    pub fn iter(&self) -> impl Iterator<Item = &StructColumn> {
        self.0.iter()
    }

    pub fn cells(&self) -> impl ExactSizeIterator<Item = &Cell> {
        self.0.iter().map(|column| &column.cell)
    }

    pub fn schema(&self, name: String) -> Schema {
        let fields = self.iter().map(|column| (column.field_name.clone(), column.cell.field.schema.clone()));
        Schema::record(Some(name), fields.collect())
    }

    /// Writes the fields, without the braces around them.
    pub fn write(
        &self,
        row: RowImage<'_>,
        notation: Notation,
        labels: &mut Labels,
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        let mut buffer = [0; _];
        for column in &self.0 {
            let cell = &column.cell;
            column.with_datum(
                row,
                &mut buffer,
                |text| cell.datum(text, notation),
                |datum| {
                    if notation == Notation::Avro {
                        avro::write(&cell.field.schema, datum, out).map_err(|unfit| cell.bad_row(unfit))?;
                    } else if notation == Notation::Json {
                        labels.write(&column.json_label, out);
                        datum.write_json(out);
                    } else if *datum != Datum::Null {
                        labels.write(&string_label(&column.field_name), out);
                        datum.write_string(out);
                    }
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// Returns the fields as a struct that transforms can work on. With `is_lenient`, a bad value becomes a null.
    pub fn datum(
        &self,
        row: RowImage<'_>,
        notation: Notation,
        is_lenient: bool,
    ) -> Result<Datum<'_>, BadRow> {
        let mut buffer = [0; _];
        let mut fields = Vec::with_capacity(self.0.len());
        for column in &self.0 {
            let read = |text| column.cell.movable_datum(text, notation);
            let datum =
                match column.with_datum(row, &mut buffer, read, |datum| Ok(datum.clone().into_owned())) {
                    Err(_) if is_lenient => Datum::Null,
                    datum => datum?,
                };
            fields.push((column.field_name.as_str().into(), datum));
        }
        Ok(Datum::Struct(fields))
    }
}

fn no_placeholder(cell: &Cell) -> BadRow {
    BadRow(format!(
        "Postgres did not send its unchanged column {}, and the column's schema cannot express the placeholder. \
         The format \"json\" has no schema, and can",
        quoted(&cell.name)
    ))
}

/// The text before a field's value in JSON, such as `,"id":`.
pub fn json_label(name: &str) -> Vec<u8> {
    let mut label = vec![b','];
    write_json_text(name.as_bytes(), &mut label);
    label.push(b':');
    label
}

/// The text before a field's value in Java's text for a struct, such as `,id=`.
pub fn string_label(name: &str) -> Vec<u8> {
    [b",", name.as_bytes(), b"="].concat()
}

/// Writes the labels of fields. The first label of a struct has no comma. Which label is the first can depend on
/// the row, because Java's text omits null fields.
#[derive(Default)]
pub struct Labels {
    pub is_at_first_field: bool,
}

impl Labels {
    pub fn open_struct(&mut self, is_json: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(if is_json { b"{" } else { b"Struct{" });
        self.is_at_first_field = true;
    }

    pub fn write(&mut self, label: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(if self.is_at_first_field { &label[1..] } else { label });
        self.is_at_first_field = false;
    }
}
