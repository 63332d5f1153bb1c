//! Recognises an outbox row that an UPDATE has moved to another partition.
//!
//! The WAL shows such a move as a delete followed by an insert, and that insert is not a new event. It has the
//! same id as the deleted row, and differs in another column of the replica identity, which includes the
//! partition key.
//!
//! A new event can look the same if ids repeat, as with the primary key `(tenant, id)`. So if the deleted row's
//! payload is known, the payloads must be equal too.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use outfall_core::capture::OutboxEncoder;
use outfall_core::event::{OldRow, RowChange, Value};

/// The open transaction's latest insert into a partitioned outbox, and its latest delete from one.
#[derive(Default)]
pub struct Moves {
    inserted: Option<Fingerprint>,
    deleted: Option<DeletedRow>,
}

/// The hashes of a row's id and payload.
#[derive(Clone, Copy)]
struct Fingerprint {
    id: u64,
    payload: u64,
}

struct DeletedRow {
    table_oid: u32,
    /// A cell is `None` if the column is NULL, or is not part of the replica identity.
    cells: Vec<Option<Vec<u8>>>,
    /// `None` if the payload is unknown.
    payload_hash: Option<u64>,
}

impl Moves {
    /// Records a change to a partitioned outbox. Returns whether it is the insert that completes a move.
    pub fn is_moved_row(&mut self, encoder: &OutboxEncoder, change: &RowChange<'_>) -> bool {
        match change {
            RowChange::Insert(row) => self.record_insert(encoder, row),
            RowChange::Delete(row) => {
                self.record_delete(encoder, row);
                false
            }
            _ => false,
        }
    }

    fn record_delete(&mut self, encoder: &OutboxEncoder, row: &OldRow<'_>) {
        let deleted = Fingerprint::of(encoder, &row.values);
        // The payload is known if Postgres sent the whole row, or if the transaction has just inserted the row.
        let known =
            if row.is_whole { Some(deleted) } else { self.inserted.filter(|last| last.id == deleted.id) };
        self.deleted = Some(DeletedRow::new(encoder.shape().oid, row, known.map(|row| row.payload)));
    }

    /// Returns whether `row` is the row that was just deleted, in another partition.
    fn record_insert(&mut self, encoder: &OutboxEncoder, row: &[Value<'_>]) -> bool {
        let inserted = Fingerprint::of(encoder, row);
        self.inserted = Some(inserted);
        let Some(deleted) = self.deleted.take_if(|deleted| deleted.table_oid == encoder.shape().oid) else {
            return false;
        };
        deleted.has_moved_to(row, encoder.id_column())
            && deleted.payload_hash.is_none_or(|hash| hash == inserted.payload)
    }
}

impl Fingerprint {
    fn of(encoder: &OutboxEncoder, row: &[Value<'_>]) -> Fingerprint {
        let hash = |column: usize| FixedState::default().hash_one(row.get(column).and_then(text));
        Fingerprint { id: hash(encoder.id_column()), payload: hash(encoder.payload_column()) }
    }
}

impl DeletedRow {
    fn new(table_oid: u32, row: &OldRow<'_>, payload_hash: Option<u64>) -> DeletedRow {
        let cells = row.values.iter().map(|value| text(value).map(Vec::from)).collect();
        DeletedRow { table_oid, cells, payload_hash }
    }

    /// Whether `inserted` has this row's id, and differs in some column whose old value is known.
    fn has_moved_to(&self, inserted: &[Value<'_>], id_column: usize) -> bool {
        // This is `None` for a column whose old value is unknown.
        let is_same = |column: usize| {
            let old_value = self.cells.get(column)?.as_ref()?;
            Some(inserted.get(column) == Some(&Value::Text(old_value)))
        };
        is_same(id_column) == Some(true) && (0..self.cells.len()).any(|column| is_same(column) == Some(false))
    }
}

fn text<'a>(value: &Value<'a>) -> Option<&'a [u8]> {
    if let Value::Text(text) = value { Some(text) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses cells that are separated by spaces. `-` is NULL.
    fn row(cells: &str) -> Vec<Value<'_>> {
        cells
            .split(' ')
            .map(|cell| if cell == "-" { Value::Null } else { Value::Text(cell.as_bytes()) })
            .collect()
    }

    #[test]
    fn only_the_same_id_under_another_key_is_a_move() {
        // The columns are the id, the partition key and the payload.
        for (deleted, inserted, expected) in [
            ("7 new -", "7 sent x", true),
            ("7 new -", "8 sent x", false),
            ("7 new -", "7 new x", false),
            ("- new -", "- sent x", false),
            ("7 new x", "7", true),
        ] {
            let old = DeletedRow::new(1, &OldRow { values: row(deleted), is_whole: false }, None);
            assert_eq!(old.has_moved_to(&row(inserted), 0), expected, "{deleted} to {inserted}");
        }
    }
}
