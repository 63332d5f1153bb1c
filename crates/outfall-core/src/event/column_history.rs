//! Finds one of a table's current columns in a row that was written before the table was altered.
//!
//! The stream gives each column the name that it had when the row was written, and gives no column numbers.
//! But Postgres never reorders columns, adds new ones only at the end, and keeps the number of a dropped one.
//! So an old row's columns can be aligned with the current ones. For example, if a row has `id, payload` and
//! the table now has `id, body`, then `payload` was renamed to `body`.

use std::collections::BTreeSet;

use super::names::Identifier;

/// A table's current column names, in the order of their column numbers. `None` is a dropped column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ColumnHistory(pub Vec<Option<String>>);

/// What one of the table's current columns was in an older row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EarlierColumn {
    /// The row's column at this index.
    Column(usize),
    /// The column was added after the row was written.
    NotYetAdded,
    /// The table has no such column, or the row can be aligned in several ways that give different answers.
    Unknown,
}

impl ColumnHistory {
    pub fn has_dropped_columns(&self) -> bool {
        self.0.contains(&None)
    }

    /// Finds `column` among the column names of a row, under either its current name or the name in that row.
    pub fn locate(&self, column: &Identifier, names: &[&str]) -> EarlierColumn {
        match column.find(names.iter().copied()) {
            Some(index) => EarlierColumn::Column(index),
            None => self.find_in_old_row(column, names),
        }
    }

    /// Finds `column` among `old_names`, which are the column names of an older row.
    fn find_in_old_row(&self, column: &Identifier, old_names: &[&str]) -> EarlierColumn {
        let current_names = self.0.iter().map(|name| name.as_deref().unwrap_or_default());
        let Some(target) = column.find(current_names) else { return EarlierColumn::Unknown };
        // An old name that the table still has is assumed to mean the same column.
        let is_in_use = |old_name: &&str| self.0.iter().any(|name| name.as_deref() == Some(*old_name));
        let keeps_name = Vec::from_iter(old_names.iter().map(is_in_use));
        // Each possible alignment so far: how many of the old columns it has matched, and its answer.
        let mut alignments = BTreeSet::from([(0, EarlierColumn::NotYetAdded)]);
        for (number, name) in self.0.iter().enumerate() {
            let mut next = BTreeSet::new();
            for (matched, answer) in alignments {
                let is_complete = matched == old_names.len();
                // The row may lack this column, because it was dropped earlier or added later.
                if name.is_none() || is_complete {
                    next.insert((matched, answer));
                }
                // Or this column is the row's next one, under the same name or after a rename or a drop.
                if !is_complete && (!keeps_name[matched] || name.as_deref() == Some(old_names[matched])) {
                    let answer = if number == target { EarlierColumn::Column(matched) } else { answer };
                    next.insert((matched + 1, answer));
                }
            }
            alignments = next;
        }
        let mut complete = alignments.into_iter().filter(|(matched, _)| *matched == old_names.len());
        match (complete.next(), complete.next()) {
            (Some((_, answer)), None) => answer,
            _ => EarlierColumn::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_found_only_if_the_answer_is_unambiguous() {
        // A dash is a dropped column.
        for (current, old, column, expected) in [
            ("id body meta", "id payload meta", "body", EarlierColumn::Column(1)),
            ("id body tags", "id payload meta", "tags", EarlierColumn::Column(2)),
            ("id payload tenant", "id payload", "tenant", EarlierColumn::NotYetAdded),
            ("id - payload - tenant", "id payload", "tenant", EarlierColumn::NotYetAdded),
            ("id - meta body", "id payload meta", "body", EarlierColumn::NotYetAdded),
            ("id - body meta", "id payload meta", "body", EarlierColumn::Column(1)),
            ("id - body meta", "id old payload meta", "body", EarlierColumn::Column(2)),
            ("id - body", "id payload", "body", EarlierColumn::Unknown),
            ("id old payload", "id payload", "old", EarlierColumn::Unknown),
            ("id payload", "id payload", "typo", EarlierColumn::Unknown),
        ] {
            let history =
                ColumnHistory(current.split(' ').map(|name| (name != "-").then(|| name.into())).collect());
            let old = Vec::from_iter(old.split(' '));
            assert_eq!(
                history.find_in_old_row(&Identifier::new(column), &old),
                expected,
                "{current} {old:?}"
            );
        }
    }
}
