//! Recognises an outbox row that an UPDATE has moved to another partition.
//!
//! The WAL has a delete and then an insert, and that insert is no new event. It has the deleted row's id,
//! and differs in another column of the replica identity, which includes the partition key.
//!
//! A new event can look the same where ids repeat, as with the key `(tenant, id)`. So where the deleted row's
//! payload is known, it must be the same too.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use outfall_core::capture::OutboxEncoder;
use outfall_core::event::{OldRow, Value};

/// What the open transaction has last done to partitioned outboxes.
#[derive(Default)]
pub struct Moves {
    inserted: Option<Fingerprint>,
    deleted: Option<Deleted>,
}

/// Hashes of a row's id and payload.
#[derive(Clone, Copy)]
struct Fingerprint {
    id: u64,
    payload: u64,
}

struct Deleted {
    table_oid: u32,
    /// `None`: the column is NULL, or is not part of the replica identity.
    cells: Vec<Option<Vec<u8>>>,
    payload: Option<u64>,
}

impl Moves {
    pub fn note_delete(&mut self, binding: &OutboxEncoder, row: &OldRow<'_>) {
        let old = Fingerprint::of(binding, &row.values);
        let known = if row.is_whole { Some(old) } else { self.inserted.filter(|last| last.id == old.id) };
        self.deleted = Some(Deleted::new(binding.shape().oid, row, known.map(|row| row.payload)));
    }

    /// Returns whether `row` is the row that was just deleted, in another partition.
    pub fn note_insert(&mut self, binding: &OutboxEncoder, row: &[Value<'_>]) -> bool {
        let new = *self.inserted.insert(Fingerprint::of(binding, row));
        self.deleted.take_if(|old| old.table_oid == binding.shape().oid).is_some_and(|old| {
            old.has_moved_to(row, binding.id_column())
                && old.payload.is_none_or(|payload| payload == new.payload)
        })
    }
}

impl Fingerprint {
    fn of(binding: &OutboxEncoder, row: &[Value<'_>]) -> Fingerprint {
        let hash = |at: usize| FixedState::default().hash_one(row.get(at).and_then(text));
        Fingerprint { id: hash(binding.id_column()), payload: hash(binding.payload_column()) }
    }
}

impl Deleted {
    fn new(table_oid: u32, row: &OldRow<'_>, payload: Option<u64>) -> Deleted {
        Deleted {
            table_oid,
            cells: row.values.iter().map(|value| text(value).map(Vec::from)).collect(),
            payload,
        }
    }

    /// `id` is the number of the event's id column.
    fn has_moved_to(&self, inserted: &[Value<'_>], id: usize) -> bool {
        let is_same = |at: usize| Some(inserted.get(at) == Some(&Value::Text(self.cells.get(at)?.as_ref()?)));
        is_same(id) == Some(true) && (0..self.cells.len()).any(|at| is_same(at) == Some(false))
    }
}

fn text<'a>(value: &Value<'a>) -> Option<&'a [u8]> {
    if let Value::Text(text) = value { Some(text) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_id_under_another_key_is_a_move() {
        let row = |text: &'static str| {
            Vec::from_iter(
                text.split(' ')
                    .map(|cell| if cell == "-" { Value::Null } else { Value::Text(cell.as_bytes()) }),
            )
        };
        for (deleted, inserted, expected) in [
            ("7 new -", "7 sent x", true),
            ("7 new -", "8 sent x", false),
            ("7 new -", "7 new x", false),
            ("- new -", "- sent x", false),
            ("7 new x", "7", true),
        ] {
            let old = Deleted::new(1, &OldRow { values: row(deleted), is_whole: false }, None);
            assert_eq!(old.has_moved_to(&row(inserted), 0), expected, "{deleted} to {inserted}");
        }
    }
}
