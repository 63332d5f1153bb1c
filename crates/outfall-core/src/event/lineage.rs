//! Follows a table's columns back in time, to read rows that were written before a migration.
//!
//! The stream names columns as they were called then, and gives no column numbers. But Postgres never
//! reorders columns, adds new ones only at the end, and keeps the place of a dropped one. So the names of
//! an older row can be lined up with today's places.

use std::collections::BTreeSet;

use super::row::Identifier;

/// A table's places for columns, in order. `None` is the place of a dropped column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ColumnHistory(pub Vec<Option<String>>);

/// What one of today's columns was in an older row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EarlierColumn {
    /// The row's column with this number.
    Column(usize),
    NotYetAdded,
    /// The table has no such column today, or the row can be lined up in more than one way.
    Unknown,
}

impl ColumnHistory {
    pub fn has_dropped_columns(&self) -> bool {
        self.0.contains(&None)
    }

    /// `old_names` are the columns of a row that is older than this lineage.
    pub fn trace(&self, column: &Identifier, old_names: &[&str]) -> EarlierColumn {
        let Some(target) = column.find(self.0.iter().map(|name| name.as_deref().unwrap_or_default())) else {
            return EarlierColumn::Unknown;
        };
        // A name that is still in use is taken to mean the same column.
        let is_in_use = |name: &&str| self.0.iter().any(|place| place.as_deref() == Some(*name));
        let is_fixed = Vec::from_iter(old_names.iter().map(is_in_use));
        // Each way of lining up so far: how many of the row's columns are placed, and what the target was.
        let mut ways = BTreeSet::from([(0, EarlierColumn::NotYetAdded)]);
        for (place, name) in self.0.iter().enumerate() {
            let mut next = BTreeSet::new();
            for (placed, past) in ways {
                if name.is_none() || placed == old_names.len() {
                    next.insert((placed, past));
                }
                if placed < old_names.len()
                    && (!is_fixed[placed] || name.as_deref() == Some(old_names[placed]))
                {
                    next.insert((
                        placed + 1,
                        if place == target { EarlierColumn::Column(placed) } else { past },
                    ));
                }
            }
            ways = next;
        }
        let mut answers = ways.into_iter().filter(|(placed, _)| *placed == old_names.len());
        match (answers.next(), answers.next()) {
            (Some((_, past)), None) => past,
            _ => EarlierColumn::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_traced_only_where_one_answer_fits() {
        // A dash is a dropped column.
        for (today, old, column, expected) in [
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
            let lineage =
                ColumnHistory(today.split(' ').map(|name| (name != "-").then(|| name.into())).collect());
            let old = Vec::from_iter(old.split(' '));
            assert_eq!(lineage.trace(&Identifier::new(column), &old), expected, "{today} {old:?}");
        }
    }
}
