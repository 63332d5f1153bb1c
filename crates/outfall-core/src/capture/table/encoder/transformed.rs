//! Encodes the changes of a table that has transforms, or whose envelope has a `transaction`. Each record is first built as
//! a typed envelope, and then passed through the chain.

use super::super::change::{ChangeOrigin, Op, RowImage};
use super::super::columns::TableMismatch;
use super::super::flat::FlatDeletes;
use super::super::transforms::{Rows, TableTransforms};
use super::{ChangeEncoder, NEW_KEY_HEADER, OLD_KEY_HEADER, Record};
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::derived::Part;
use crate::capture::format::Format;
use crate::capture::transform;
use crate::capture::typed::{Datum, Notation, Schema};
use crate::event::{Batch, EventWriter, Header, Position, Value};

impl ChangeEncoder {
    /// Completes `event`, unless a transform drops the record.
    pub(super) fn write_transformed(
        &self,
        transforms: &TableTransforms,
        record: Record<'_>,
        position: Position,
        mut event: EventWriter<'_>,
    ) -> Result<(), BadRow> {
        let record = Record { other_key: record.other_key.filter(|_| !transforms.hides_key), ..record };
        let headers = event.collect_headers(|event| self.write_headers(record, position, event))?;
        let mut entering = transforms.record(
            &self.table,
            (record.change, record.is_tombstone),
            self.read_rows(transforms, record, false)?,
            headers,
        );
        entering.timestamp_ms =
            self.default_timestamp.timestamp_ms(record.change.origin.commit_time_us / 1000);
        let Some(transformed) = transforms.route.run(entering)? else { return Ok(()) };
        let schema_headers =
            transforms.output.write(&transformed, &mut event).map_err(|unwritten| match unwritten {
                Unwritten::Bad(bad) => bad,
                Unwritten::Waiting(fault) => BadRow(fault.cause),
            })?;
        self.write_metadata_headers(record, &mut event)?;
        schema_headers.write(&mut event);
        event.finish();
        Ok(())
    }

    /// Returns the key that `row` has after the transforms. This works for many bad rows too.
    pub(super) fn transformed_key(
        &self,
        transforms: &TableTransforms,
        row: &[Value<'_>],
    ) -> Result<Option<Vec<u8>>, BadRow> {
        let origin = ChangeOrigin::default();
        let record = Record::new(Op::Read, None, Some(row), &origin);
        let transformed =
            self.try_out(transforms, record, self.read_rows(transforms, record, true)?, None)?;
        Ok(transformed.and_then(|record| transforms.output.key_bytes(&record, &self.topic)))
    }

    fn read_rows(
        &self,
        transforms: &TableTransforms,
        record: Record<'_>,
        is_lenient: bool,
    ) -> Result<Rows<'_>, BadRow> {
        let change = record.change;
        let notation =
            |format: Format| if format == Format::Raw { Notation::Json } else { format.notation() };
        let mut key = None;
        if let (Some(row), Some(first_column)) = (change.row(), self.key.iter().next()) {
            self.check_key(row)?;
            key = Some(match transforms.is_key_a_struct {
                true => self.key.datum(row, notation(transforms.formats.key), is_lenient)?,
                false => first_column.cell.datum_alone(first_column.text(row.values, &mut [0; _])?)?,
            });
        }
        let read = |row: Option<RowImage<'_>>| match row.filter(|_| !record.is_tombstone) {
            Some(row) => self.row.datum(row, notation(transforms.formats.value), is_lenient),
            None => Ok(Datum::Null),
        };
        let is_marked_delete = change.op == Op::Delete && self.flat_deletes == Some(FlatDeletes::Marked);
        let before = change.before.filter(|_| transforms.reads_envelope || is_marked_delete);
        Ok(Rows { key, before: read(before)?, after: read(change.after)? })
    }

    /// Runs the chain for a record that is not going to be written. `key_header` is that of a changed key.
    fn try_out<'a>(
        &self,
        transforms: &'a TableTransforms,
        record: Record<'_>,
        rows: Rows<'a>,
        key_header: Option<&str>,
    ) -> Result<Option<transform::Record<'a>>, BadRow> {
        let position = Position::default();
        let mut scratch = Batch::default();
        let mut event = scratch.start_event(self.source_index, position, 0);
        let mut headers = event.collect_headers(|event| self.write_headers(record, position, event))?;
        headers.extend(key_header.map(|name| Header { name: name.to_owned(), value: None }));
        let mut entering =
            transforms.record(&self.table, (record.change, record.is_tombstone), rows, headers);
        entering.timestamp_ms = self.default_timestamp.timestamp_ms(0);
        entering.is_lenient = true;
        transforms.route.run(entering)
    }

    /// Passes an invented record of each kind through the chain, to learn which schemas the records can have. Fails if the
    /// chain cannot take an insert.
    pub(super) fn try_transforms(&mut self) -> Result<(), TableMismatch> {
        let Some(transforms) = &self.transforms else { return Ok(()) };
        let has_deletes = self.has_delete_records();
        let has_tombstones = self.publishes_deletes && self.has_tombstones;
        // Each kind is whether it occurs, its operation, whether it is a tombstone, and its header for a changed key.
        let kinds = [
            (true, Op::Create, false, None),
            (true, Op::Update, false, None),
            (true, Op::Create, false, Some(OLD_KEY_HEADER)),
            (has_deletes, Op::Delete, false, None),
            (has_deletes, Op::Delete, false, Some(NEW_KEY_HEADER)),
            (has_tombstones, Op::Delete, true, None),
            (has_tombstones, Op::Delete, true, Some(NEW_KEY_HEADER)),
            (transforms.publishes_truncates, Op::Truncate, false, None),
        ];
        let origin = ChangeOrigin::default();
        let row = invent(&self.row.schema(String::new()));
        let mut schemas = Vec::new();
        for (_, op, is_tombstone, key_header) in kinds.into_iter().filter(|(occurs, ..)| *occurs) {
            let row_for = |ops: [Op; 2]| if ops.contains(&op) { row.clone() } else { Datum::Null };
            let has_key = op != Op::Truncate && self.key.iter().next().is_some();
            let rows = Rows {
                key: has_key.then(|| invent(&transforms.key.schema)),
                before: row_for([Op::Update, Op::Delete]),
                after: row_for([Op::Update, Op::Create]),
            };
            let record = Record { is_tombstone, ..Record::new(op, None, None, &origin) };
            let transformed = match self.try_out(transforms, record, rows, key_header) {
                Ok(Some(transformed)) => transformed,
                Err(BadRow(why)) if op == Op::Create && key_header.is_none() => {
                    return Err(TableMismatch::Transform(why));
                }
                _ => continue,
            };
            for part in [Part::Key, Part::Value] {
                let content = transformed.part(part);
                let Some(writer) = transforms.output.registered(part, content) else { continue };
                let derived =
                    writer.derive(&content.shape.schema, &self.topic).map_err(TableMismatch::Schema)?;
                let entry = (content.shape.schema.clone(), derived);
                if !schemas.contains(&entry) {
                    schemas.push(entry);
                }
            }
        }
        if let Some(transforms) = &mut self.transforms {
            transforms.schemas = schemas;
        }
        Ok(())
    }
}

/// Returns a value that has the fields of `schema`, and no null.
fn invent(schema: &Schema) -> Datum<'static> {
    match schema.kind {
        "struct" => Datum::Struct(
            schema.fields.iter().map(|(name, field)| (name.clone().into(), invent(field))).collect(),
        ),
        "bytes" => Datum::Bytes(Vec::new()),
        _ => Datum::text(""),
    }
}
