//! Recognises an outbox row that an UPDATE has moved to another partition.
//!
//! The WAL has a delete and then an insert, and that insert is no new event. It has the deleted row's id,
//! and differs in another column of the replica identity, which includes the partition key.

use crate::event::{OldRow, Value};

/// The row that the open transaction has last deleted from a partitioned outbox.
pub struct Deleted {
    pub table_oid: u32,
    /// `None`: the column is NULL, or is not part of the replica identity.
    cells: Vec<Option<Vec<u8>>>,
}

impl Deleted {
    pub fn new(table_oid: u32, row: &OldRow<'_>) -> Deleted {
        let cell = |value: &Value<'_>| if let Value::Text(text) = value { Some(text.to_vec()) } else { None };
        Deleted { table_oid, cells: row.values.iter().map(cell).collect() }
    }

    /// Whether `inserted` is this row in another partition. `id` is the number of the event's id column.
    pub fn has_moved_to(&self, inserted: &[Value<'_>], id: usize) -> bool {
        let is_same = |at: usize| Some(inserted.get(at) == Some(&Value::Text(self.cells.get(at)?.as_ref()?)));
        is_same(id) == Some(true) && (0..self.cells.len()).any(|at| is_same(at) == Some(false))
    }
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
            let old = Deleted::new(1, &OldRow { values: row(deleted), is_whole: false });
            assert_eq!(old.has_moved_to(&row(inserted), 0), expected, "{deleted} to {inserted}");
        }
    }
}
