//! Turns the changes of an ordinary table into records, in the forms that Debezium gives them.
//!
//! A change makes up to three records. Each has its own position, at a fixed distance from the change's,
//! so a run that starts between two of them goes on with the right one.

use super::config::Deletes;
use super::form::{Filling, Form, Image, Members};
use crate::capture::bad_row::BadRow;
use crate::capture::cell::Cell;
use crate::capture::headers::header;
use crate::capture::metadata::{Format as MetadataFormat, Rules};
use crate::event::{Batch, EventWriter, Position, RowChange, TableName, Value};
use crate::fault::{Code, Fault};

/// Where a row's key has changed, the delete names the new key, and the insert the old one.
pub const NEW_KEY: &str = "__debezium.newkey";
pub const OLD_KEY: &str = "__debezium.oldkey";

/// Where a change comes from.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChangeOrigin<'a> {
    pub position: Position,
    /// This many of its positions have been published.
    pub published: u64,
    pub xid: u32,
    pub commit_time_us: i64,
    pub read_at_us: i64,
    /// The transaction's baggage.
    pub context: &'a [u8],
}

#[derive(Debug)]
pub struct ChangeEncoder {
    /// The section's place among the connector's sources.
    pub(super) source: usize,
    pub(super) table: TableName,
    pub(super) topic: String,
    pub(super) key: Members,
    pub(super) row: Members,
    /// `None`: the key is one column, as Postgres prints it.
    pub(super) key_form: Option<Form>,
    pub(super) key_header_form: Form,
    pub(super) value_form: Form,
    pub(super) null_form: Option<Form>,
    pub(super) fixed_headers: Vec<(String, Vec<u8>)>,
    /// A null has no form.
    pub(super) added_headers: Vec<(String, Option<Form>)>,
    pub(super) has_position: bool,
    pub(super) default_timestamp: crate::capture::outbox::config::DefaultTimestamp,
    /// `None`: the value is an envelope.
    pub(super) deletes: Option<Deletes>,
    /// Without one of these, a change of key makes only its other half.
    pub(super) has_inserts: bool,
    pub(super) has_deletes: bool,
    pub(super) has_tombstones: bool,
    pub(super) metadata: Option<(Cell, MetadataFormat)>,
    pub(super) rules: Rules,
}

/// One of a change's records.
#[derive(Clone, Copy)]
struct Part<'a> {
    /// Its distance from the change's position.
    offset: u64,
    filling: Filling<'a>,
    is_tombstone: bool,
    /// The row whose metadata column counts. A deleted row's tells of an earlier request.
    tagged_by: Option<&'a [Value<'a>]>,
    other_key: Option<(&'static str, Image<'a>)>,
}

impl ChangeEncoder {
    pub fn topic(&self) -> &str {
        &self.topic
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &str> {
        self.key.cells().map(|cell| &*cell.name)
    }

    pub fn metadata_column(&self) -> Option<&str> {
        self.metadata.as_ref().map(|(cell, _)| &*cell.name)
    }

    /// Whether anything of the column reaches a record.
    pub fn uses(&self, column: &str) -> bool {
        self.key_columns()
            .chain(self.row.cells().map(|cell| &*cell.name))
            .chain(self.metadata_column())
            .any(|name| name == column)
    }

    /// Appends the record of a row that a snapshot has read.
    pub fn read(&self, row: &[Value<'_>], origin: &ChangeOrigin<'_>, batch: &mut Batch) -> Result<(), Fault> {
        self.write(Part::new(b'r', None, Some(row), origin), batch).map_err(|bad| self.bad_row(&bad, origin))
    }

    /// Appends the change's records.
    pub fn record(
        &self,
        change: &RowChange<'_>,
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        match change {
            RowChange::Insert(row) => self.write(Part::new(b'c', None, Some(row), origin), batch),
            RowChange::Update(Some(old), new)
                if self.key.cells().any(|cell| is_changed(cell.at, &old.values, old.is_whole, new)) =>
            {
                let old = (&old.values[..], old.is_whole);
                let delete = Part {
                    tagged_by: Some(new),
                    other_key: Some((NEW_KEY, (new, true))),
                    ..Part::new(b'd', Some(old), None, origin)
                };
                let insert = Part {
                    offset: 2,
                    other_key: Some((OLD_KEY, old)),
                    ..Part::new(b'c', None, Some(new), origin)
                };
                self.delete(delete, batch)
                    .and_then(|()| if self.has_inserts { self.write(insert, batch) } else { Ok(()) })
            }
            RowChange::Update(old, new) => {
                let old = old.as_ref().map(|old| (&old.values[..], old.is_whole));
                self.write(Part::new(b'u', old, Some(new), origin), batch)
            }
            RowChange::Delete(old) => {
                self.delete(Part::new(b'd', Some((&old.values, old.is_whole)), None, origin), batch)
            }
            RowChange::Truncate => self.write(Part::new(b't', None, None, origin), batch),
        }
        .map_err(|bad| self.bad_row(&bad, origin))
    }

    fn bad_row(&self, bad: &BadRow, origin: &ChangeOrigin<'_>) -> Fault {
        let fix = "Change the [[table]] section to fit it. `metadata = false` stops a column from being read as metadata.";
        ChangeEncoder::fault(&self.table, &bad.0, origin.position, fix)
    }

    /// A table's changes are never dead letters, since a consumer that folds them needs every one.
    pub fn fault(table: &dyn std::fmt::Display, why: &str, position: Position, fix: &str) -> Fault {
        Fault::new(
            Code::BadEvent,
            format!("a change of {table}, at position {position}, cannot be published: {why}"),
            fix,
        )
        .at(position)
    }

    fn delete(&self, part: Part<'_>, batch: &mut Batch) -> Result<(), BadRow> {
        if !self.has_deletes {
            return Ok(());
        }
        let has_key = self.key.cells().len() > 0;
        if self.deletes != Some(Deletes::Dropped) {
            self.write(part, batch)?;
        }
        if self.has_tombstones && has_key {
            self.write(Part { offset: 1, is_tombstone: true, ..part }, batch)
        } else {
            Ok(())
        }
    }

    fn write(&self, part: Part<'_>, batch: &mut Batch) -> Result<(), BadRow> {
        let (filling, origin) = (part.filling, part.filling.origin);
        if part.offset < origin.published {
            return Ok(());
        }
        let position = Position { index: origin.position.index + part.offset, ..origin.position };
        let commit_time_ms = origin.commit_time_us / 1000;
        let mut event = batch.event(self.source, position, commit_time_ms);
        event.timestamp(self.default_timestamp.of(commit_time_ms));
        event.topic(|out| {
            out.extend_from_slice(self.topic.as_bytes());
            Ok::<_, BadRow>(())
        })?;
        if let Some(row) = filling.after.or(filling.before) {
            self.write_key(row, filling, &mut event)?;
        }
        let form = match self.deletes {
            _ if part.is_tombstone => None,
            Some(Deletes::Tombstone | Deletes::Null) if filling.op == b'd' => self.null_form.as_ref(),
            _ => Some(&self.value_form),
        };
        if let Some(form) = form {
            event.value(|out| form.write(&self.row, filling, out))?;
        }
        self.write_headers(part, position, &mut event)?;
        event.finish();
        Ok(())
    }

    fn write_key(
        &self,
        (row, is_whole): Image<'_>,
        filling: Filling<'_>,
        event: &mut EventWriter<'_>,
    ) -> Result<(), BadRow> {
        for cell in self.key.cells() {
            if cell.text(row)?.is_none() && !is_whole {
                let name = crate::text::quoted(&cell.name);
                return Err(BadRow(format!(
                    "its key column {name} was not part of the table's replica identity"
                )));
            }
        }
        match (&self.key_form, self.key.cells().next()) {
            (_, None) => Ok(()),
            (Some(form), _) => event.key(|out| form.write(&self.key, filling, out)),
            (None, Some(cell)) => {
                cell.text(row)?.map_or(Ok(()), |text| event.key(|out| cell.write_stored(text, out)))
            }
        }
    }

    fn write_headers(
        &self,
        part: Part<'_>,
        position: Position,
        event: &mut EventWriter<'_>,
    ) -> Result<(), BadRow> {
        let filling = part.filling;
        if let Some((name, row)) = part.other_key {
            event.header_with(
                name,
                Some(|out: &mut _| {
                    self.key_header_form.write(&self.key, Filling { after: Some(row), ..filling }, out)
                }),
            )?;
        }
        self.fixed_headers.iter().for_each(|(name, value)| event.header(name, value));
        if self.has_position {
            let text = position.to_text();
            event.header(header::ID, &text);
            event.header(header::POSITION, &text);
            event.commit_time_header(header::COMMIT_TIME);
        }
        for (name, form) in &self.added_headers {
            event.header_with(
                name,
                form.as_ref().map(|form| |out: &mut _| form.write(&self.row, filling, out)),
            )?;
        }
        // A large value that an update did not send is one that it did not set.
        let column = self
            .metadata
            .as_ref()
            .filter(|(cell, _)| part.tagged_by.is_some_and(|row| row.get(cell.at) != Some(&Value::Unsent)));
        if column.is_some() || !filling.origin.context.is_empty() {
            let mut decoded = Vec::new();
            let mut metadata =
                Cell::read_metadata(column, part.tagged_by.unwrap_or_default(), &mut decoded, &self.rules)?;
            metadata.fall_back_on(filling.origin.context, &self.rules);
            metadata.write_headers(&self.rules, |name, value| event.header(name, value));
        }
        Ok(())
    }
}

impl<'a> Part<'a> {
    fn new(
        op: u8,
        before: Option<Image<'a>>,
        after: Option<&'a [Value<'a>]>,
        origin: &'a ChangeOrigin<'a>,
    ) -> Part<'a> {
        let filling = Filling { op, before, after: after.map(|row| (row, true)), origin };
        Part { offset: 0, filling, is_tombstone: false, tagged_by: after, other_key: None }
    }
}

fn is_changed(at: usize, old: &[Value<'_>], is_whole: bool, new: &[Value<'_>]) -> bool {
    old.get(at) != new.get(at) && (is_whole || old.get(at) != Some(&Value::Null))
}
