//! Says what a change does to the keys of the topic, so that the decoder can tell where its records are not enough.

use super::ChangeEncoder;
use super::changes::NEW_KEY_INSERT_OFFSET;
use crate::capture::table::change::{ChangeOrigin, RowImage};
use crate::capture::table::struct_columns::Labels;
use crate::capture::typed::Notation;
use crate::event::{OldRow, RowChange, Value};

/// What one change does to the keys. A row outside the row filter has no key.
#[derive(Clone, Copy, Default)]
pub struct KeyEffect<'a> {
    /// The row that gives up its key.
    pub leaving: Option<&'a OldRow<'a>>,
    /// The row that takes a key which it did not have.
    pub arriving: Option<&'a [Value<'a>]>,
    /// The new values of a row that keeps its key.
    pub staying: Option<&'a [Value<'a>]>,
}

impl ChangeEncoder {
    /// Returns no effect if the row filter cannot be evaluated, because [`ChangeEncoder::write_change`] then fails.
    pub fn key_effect<'a>(&self, change: &'a RowChange<'a>) -> KeyEffect<'a> {
        let Ok(admitted) = self.admitted_rows(change) else { return KeyEffect::default() };
        let (old, new) = match change {
            RowChange::Insert(new) => (None, Some(&new[..])),
            RowChange::Update(old, new) => {
                let has_key_changed =
                    old.as_ref().is_some_and(|old| self.has_key_changed(RowImage::old(old), new));
                if admitted.is_old_admitted && admitted.is_new_admitted && !has_key_changed {
                    return KeyEffect { staying: Some(new), ..KeyEffect::default() };
                }
                (old.as_ref(), Some(&new[..]))
            }
            RowChange::Delete(old) => (Some(old), None),
            RowChange::Truncate => (None, None),
        };
        KeyEffect {
            leaving: old.filter(|_| admitted.is_old_admitted),
            arriving: new.filter(|_| admitted.is_new_admitted),
            staying: None,
        }
    }

    /// Whether `change` is an update that the section skips, because consumers would see the same row as before. Only a
    /// whole old row can show that.
    pub fn skips(&self, change: &RowChange<'_>) -> bool {
        let RowChange::Update(Some(old), new) = change else { return false };
        if !self.skips_unchanged || !old.is_whole || self.key_effect(change).staying.is_none() {
            return false;
        }
        let published = |values: &[Value<'_>]| {
            let mut out = Vec::new();
            self.row.write(RowImage::whole(values), Notation::Json, &mut Labels::default(), &mut out).ok()?;
            Some(out)
        };
        published(new).is_some_and(|row| Some(row) == published(&old.values))
    }

    /// Whether the insert of `row` is published with a placeholder in place of a value.
    pub fn inserts_placeholder(&self, row: &[Value<'_>]) -> bool {
        let mut needed = self.row.iter().filter(|column| column.needs_value());
        self.publishes_inserts
            && row.contains(&Value::Unsent)
            && needed.any(|column| row.get(column.cell.index) == Some(&Value::Unsent))
    }

    /// Returns the values of the record key's columns in `row`.
    pub fn key_values<'a>(&self, row: &[Value<'a>]) -> impl Iterator<Item = Value<'a>> {
        self.key.cells().filter_map(|cell| row.get(cell.index).copied())
    }
}

impl ChangeOrigin<'_> {
    /// Leaves out the change's delete and its tombstone. The insert of a new key is still written.
    pub fn skip_delete(&mut self) {
        self.published_positions = self.published_positions.max(NEW_KEY_INSERT_OFFSET);
    }
}
