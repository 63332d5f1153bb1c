//! Turns each change of an ordinary table into the records that Debezium would produce for it.
//!
//! A change produces up to three records. For example, an update of the key produces a delete, a tombstone and
//! an insert. Each record has its own position, at a fixed offset from the change's position. So a run that
//! starts between two of these records continues with the right one.

use super::{ChangeEncoder, NEW_KEY_HEADER, OLD_KEY_HEADER, Record};
use crate::capture::bad_row::BadRow;
use crate::capture::table::change::{ChangeOrigin, Op, RowImage};
use crate::capture::table::filter::BoundFilter;
use crate::capture::table::flat::FlatDeletes;
use crate::capture::table::row_fault;
use crate::event::{Batch, Position, RowChange, Value};
use crate::fault::Fault;

pub(super) const TOMBSTONE_OFFSET: u64 = 1;
pub(super) const NEW_KEY_INSERT_OFFSET: u64 = 2;

const BAD_VALUE_FIX: &str =
    "Change the [[table]] section or [types] to accept it, or leave the column out with `except_columns`.";
const BAD_METADATA_FIX: &str = "Set a `metadata_format` that accepts it. Or set `metadata = false`, so that no column is read as metadata.";
const NO_OLD_VALUE_FIX: &str = "Set REPLICA IDENTITY FULL on the table and on each of its partitions. That does not help \
    with the changes that are already in the WAL. To pass those, run with `operations = [\"insert\"]`, which leaves the \
    topic stale. Or, only if consumers may see every row, run without `where`. Then restore the section, and resync the table.";

/// Which of a change's two rows the row filter admits.
#[derive(Clone, Copy)]
pub(super) struct Admitted {
    pub is_old_admitted: bool,
    pub is_new_admitted: bool,
}

impl ChangeEncoder {
    /// Whether the records of `change` need a value that was too large to read. Call
    /// [`RowChange::fill_unsent_values`] first.
    pub fn needs_omitted_value(&self, change: &RowChange<'_>) -> bool {
        let (old, new): (&[_], &[_]) = match change {
            RowChange::Insert(new) | RowChange::Update(None, new) => (&[], new),
            RowChange::Update(Some(old), new) => (&old.values, new),
            RowChange::Delete(old) => (&old.values, &[]),
            RowChange::Truncate => return false,
        };
        let lacks = |row: &[Value<'_>], index: usize| row.get(index) == Some(&Value::Omitted);
        let Ok(Admitted { is_old_admitted, is_new_admitted }) = self.admitted_rows(change) else {
            let mut filter_columns = self.filter.iter().flat_map(BoundFilter::columns);
            return filter_columns.any(|(index, _)| lacks(old, index) || lacks(new, index));
        };
        let shows_old_row = matches!(self.flat_deletes, None | Some(FlatDeletes::Marked))
            || self.transforms.as_ref().is_some_and(|transforms| transforms.reads_envelope);
        let old = if is_old_admitted { old } else { &[] };
        let new = if is_new_admitted { new } else { &[] };
        let needed = self.row.iter().filter(|column| column.needs_value());
        self.key.cells().any(|cell| lacks(old, cell.index) || lacks(new, cell.index))
            || needed
                .map(|column| column.cell.index)
                .any(|i| (shows_old_row && lacks(old, i)) || lacks(new, i))
            || self.metadata.as_ref().is_some_and(|column| lacks(new, column.cell.index))
    }

    /// Whether the row filter admits a row that a snapshot has read. `position` is for the fault.
    pub fn admits(&self, row: &[Value<'_>], position: Position) -> Result<bool, Fault> {
        let is_admitted = self.filter.as_ref().map_or(Ok(true), |filter| filter.admits(row));
        is_admitted.map_err(|bad| {
            self.fault(row, &bad.0, position, "Change `where`, so that it does without the column.")
        })
    }

    /// Appends the record for a row that a snapshot has read, unless the row filter drops the row.
    pub fn write_snapshot_row(
        &self,
        row: &[Value<'_>],
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if !self.admits(row, origin.position)? {
            return Ok(());
        }
        self.write(Record::new(Op::Read, None, Some(row), origin), batch)
            .map_err(|bad| self.bad_row(&bad, row, origin))
    }

    /// Returns the key of that record. `row` needs only the columns of the key and of the row filter.
    pub fn snapshot_key(&self, row: &[Value<'_>], scratch: &mut Batch) -> Result<Option<Vec<u8>>, Fault> {
        let origin = ChangeOrigin::default();
        if !self.admits(row, origin.position)? {
            return Ok(None);
        }
        self.encode_key(row, scratch).map_err(|bad| self.bad_row(&bad, row, &origin))
    }

    /// Appends the delete of a key that has no row. `row` has that key, and NULL in every other column.
    pub fn write_missing_row(
        &self,
        row: &[Value<'_>],
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let has_null_in_key = self.key.cells().any(|cell| row.get(cell.index) == Some(&Value::Null));
        let old = RowImage { values: row, is_whole: has_null_in_key };
        self.write_delete(Record::new(Op::Delete, Some(old), None, origin), batch)
            .map_err(|bad| self.bad_row(&bad, row, origin))
    }

    /// Appends the records for a change from the stream.
    pub fn write_change(
        &self,
        change: &RowChange<'_>,
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let admitted = self
            .admitted_rows(change)
            .map_err(|bad| self.fault(change.row(), &bad.0, origin.position, NO_OLD_VALUE_FIX))?;
        let result = match change {
            RowChange::Insert(row) if admitted.is_new_admitted => {
                self.write(Record::new(Op::Create, None, Some(row), origin), batch)
            }
            RowChange::Update(old, new) => {
                self.write_update(old.as_ref().map(RowImage::old), new, admitted, origin, batch)
            }
            RowChange::Delete(old) if admitted.is_old_admitted => {
                self.write_delete(Record::new(Op::Delete, Some(RowImage::old(old)), None, origin), batch)
            }
            RowChange::Truncate => self.write(Record::new(Op::Truncate, None, None, origin), batch),
            RowChange::Insert(_) | RowChange::Delete(_) => Ok(()),
        };
        let published_row = match change {
            RowChange::Update(Some(old), _) if !admitted.is_new_admitted => &old.values,
            _ => change.row(),
        };
        result.map_err(|bad| self.bad_row(&bad, published_row, origin))
    }

    /// Returns how many events `change` adds to its transaction's count. As in Debezium, a tombstone does not count, and
    /// a record that a `Filter` drops does.
    pub fn event_count(&self, change: &RowChange<'_>) -> u64 {
        let effect = self.key_effect(change);
        let is_update = effect.staying.is_some() && !self.skips(change);
        let is_delete = effect.leaving.is_some() && self.has_delete_records();
        let is_insert = effect.arriving.is_some() && self.publishes_inserts;
        [is_update, is_delete, is_insert, *change == RowChange::Truncate].into_iter().map(u64::from).sum()
    }

    pub(super) fn admitted_rows(&self, change: &RowChange<'_>) -> Result<Admitted, BadRow> {
        let (is_old_admitted, is_new_admitted) = match (&self.filter, change) {
            (None, _) | (_, RowChange::Truncate) => (true, true),
            (Some(filter), RowChange::Insert(new)) => (false, filter.admits(new)?),
            (Some(filter), RowChange::Update(old, new)) => {
                (filter.admitted(old.as_ref(), new)?, filter.admits(new)?)
            }
            (Some(filter), RowChange::Delete(old)) => (filter.admitted(Some(old), &[])?, false),
        };
        Ok(Admitted { is_old_admitted, is_new_admitted })
    }

    fn bad_row(&self, bad: &BadRow, row: &[Value<'_>], origin: &ChangeOrigin<'_>) -> Fault {
        let is_from_metadata = self.metadata.as_ref().is_some_and(|column| {
            column.read(row, &mut Vec::new(), &self.metadata_rules).is_err_and(|error| error == *bad)
        });
        self.fault(
            row,
            &bad.0,
            origin.position,
            if is_from_metadata { BAD_METADATA_FIX } else { BAD_VALUE_FIX },
        )
    }

    /// The fault for a change of `row` that cannot be published. It names the row's key.
    pub fn fault(&self, row: &[Value<'_>], why: &str, position: Position, fix: &str) -> Fault {
        row_fault::fault(&self.table, row_fault::describe_key(&self.key, row), why, position, fix)
    }

    /// A row that leaves the filter is deleted, and one that enters it is inserted. Such a record has nothing of the row
    /// that is outside the filter.
    fn write_update(
        &self,
        old: Option<RowImage<'_>>,
        new: &[Value<'_>],
        admitted: Admitted,
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), BadRow> {
        match (admitted.is_old_admitted, admitted.is_new_admitted) {
            (true, true) => match old {
                Some(old) if self.has_key_changed(old, new) => self.write_key_change(old, new, origin, batch),
                old => self.write(Record::new(Op::Update, old, Some(new), origin), batch),
            },
            (true, false) => self.write_delete(Record::new(Op::Delete, old, None, origin), batch),
            (false, true) if self.publishes_inserts => {
                let insert = Record::new(Op::Create, None, Some(new), origin);
                self.write(Record { offset: NEW_KEY_INSERT_OFFSET, ..insert }, batch)
            }
            (false, _) => Ok(()),
        }
    }

    /// A key column whose old value is not in the WAL counts as unchanged.
    pub(super) fn has_key_changed(&self, old: RowImage<'_>, new: &[Value<'_>]) -> bool {
        self.key.cells().any(|cell| {
            let old_value = old.values.get(cell.index);
            let is_known = old.is_whole || old_value != Some(&Value::Null);
            is_known && old_value != new.get(cell.index)
        })
    }

    /// Writes an update of the key as a delete of the old key and an insert of the new one.
    fn write_key_change(
        &self,
        old: RowImage<'_>,
        new: &[Value<'_>],
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), BadRow> {
        let delete = Record {
            metadata_row: Some(new),
            other_key: Some((NEW_KEY_HEADER, RowImage::whole(new))),
            ..Record::new(Op::Delete, Some(old), None, origin)
        };
        self.write_delete(delete, batch)?;
        if self.publishes_inserts {
            let origin = &if self.has_delete_records() { origin.of_next_event() } else { *origin };
            let insert = Record {
                offset: NEW_KEY_INSERT_OFFSET,
                other_key: Some((OLD_KEY_HEADER, old)),
                ..Record::new(Op::Create, None, Some(new), origin)
            };
            self.write(insert, batch)?;
        }
        Ok(())
    }

    pub(super) fn has_delete_records(&self) -> bool {
        self.publishes_deletes && self.flat_deletes != Some(FlatDeletes::Dropped)
    }

    /// Writes a delete and its tombstone, each only if the settings ask for it.
    fn write_delete(&self, delete: Record<'_>, batch: &mut Batch) -> Result<(), BadRow> {
        if !self.publishes_deletes {
            return Ok(());
        }
        if self.has_delete_records() {
            self.write(delete, batch)?;
        }
        let has_key = self.key.cells().len() > 0;
        if self.has_tombstones && has_key {
            self.write(Record { offset: TOMBSTONE_OFFSET, is_tombstone: true, ..delete }, batch)?;
        }
        Ok(())
    }
}
