//! Finds an enum label that was renamed before any reading of the catalog saw it.
//!
//! After `ADD VALUE 'a'`, an insert and `RENAME VALUE 'a' TO 'b'`, the readings show only a new label. It is the inserted
//! row that reveals the rename, by a label that no later reading has.

use super::descriptions::Descriptions;
use super::migration::confirm_labels;
use super::stored::TableDescription;
use crate::capture::{TableVersion, Treatment, enum_labels};
use crate::event::{Lsn, Value};

/// The published enum columns of one version of a table.
pub struct EnumColumns(Vec<EnumColumn>);

struct EnumColumn {
    /// The column's place in a row.
    index: usize,
    number: u16,
    is_array: bool,
    /// The labels of the latest reading, and those that have been recorded since.
    known: Vec<String>,
}

impl EnumColumns {
    pub fn of(version: &TableVersion, description: Option<&TableDescription>) -> EnumColumns {
        let latest = description.and_then(TableDescription::latest);
        let column_at = |index: usize| {
            let present = latest?.attribute_named(version.present_names[index].as_ref()?)?;
            let details = &present.column.details;
            let is_watched = details.base == "enum"
                && version.shape.columns[index].details.base == "enum"
                && version.treatments[index] == Treatment::Publish;
            is_watched.then(|| EnumColumn {
                index,
                number: present.number,
                is_array: details.is_array,
                known: details.labels.clone(),
            })
        };
        EnumColumns((0..version.shape.columns.len()).filter_map(column_at).collect())
    }

    /// Records each label in `row` that the latest reading of the table `oid` lacks.
    pub fn watch(&mut self, row: &[Value<'_>], descriptions: &mut Descriptions, oid: u32, commit_lsn: Lsn) {
        for column in &mut self.0 {
            let Some(Value::Text(text)) = row.get(column.index) else { continue };
            for label in enum_labels(&String::from_utf8_lossy(text), column.is_array) {
                if !column.known.iter().any(|known| known == label) {
                    column.known.push(label.to_owned());
                    descriptions
                        .edit(oid, |description| record(description, (column.number, label), commit_lsn));
                }
            }
        }
    }
}

fn record(description: &mut TableDescription, (number, label): (u16, &str), commit_lsn: Lsn) {
    description.unconfirmed_labels.insert((number, label.to_owned()));
    // A reading from before the commit may simply be older than the label. The next one then decides.
    if let Some(later) = description.readings.last().filter(|reading| reading.read_at > commit_lsn).cloned() {
        confirm_labels(description, &later.definition, later.read_at);
    }
}
