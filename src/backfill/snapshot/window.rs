//! Reconciles a chunk of a snapshot with the stream, so that an old row never overwrites a newer change.
//!
//! A chunk shows the table as one Postgres snapshot saw it, and is published where its signal stands in
//! the stream. That signal commits after the snapshot was taken, so every change that the snapshot saw
//! comes before it. Changes that come after it are newer, and rightly overwrite. What is left are the
//! changes that come before the signal and that the snapshot did not see. The window keeps just those.
//! It goes by the snapshot's own list of transactions and not by LSN, because a commit can be in the WAL
//! some time before queries see it.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use outfall_core::event::{RowChange, Value};

/// Past this the window keeps only the transactions' ids, and a chunk that did not see them is read again.
const MAX_BYTES: usize = 8 << 20;

/// Which transactions a Postgres snapshot sees, as `pg_current_snapshot()` prints it.
#[derive(Clone, Debug)]
pub struct Visibility {
    xmax: u32,
    running: Vec<u32>,
}

impl FromStr for Visibility {
    type Err = std::num::ParseIntError;

    /// The stream has ids without their epoch.
    fn from_str(text: &str) -> Result<Visibility, Self::Err> {
        let (mut parts, xid) =
            (text.split([':', ',']).skip(1), |text: &str| text.parse::<u64>().map(|xid| xid as u32));
        let xmax = xid(parts.next().unwrap_or_default())?;
        Ok(Visibility {
            xmax,
            running: parts.filter(|part| !part.is_empty()).map(xid).collect::<Result<_, _>>()?,
        })
    }
}

impl Visibility {
    fn sees(&self, committed: u32) -> bool {
        (committed.wrapping_sub(self.xmax) as i32) < 0 && !self.running.contains(&committed)
    }
}

/// One version of a table's columns.
#[derive(Debug, PartialEq, Eq)]
pub struct ColumnLayout {
    columns: Vec<String>,
    /// The places of the columns that tell its rows apart, rising.
    key: Vec<usize>,
}

impl ColumnLayout {
    pub fn new(columns: Vec<String>, key: &[String]) -> Arc<ColumnLayout> {
        Arc::new(ColumnLayout {
            key: (0..columns.len()).filter(|at| key.contains(&columns[*at])).collect(),
            columns,
        })
    }

    fn key_names(&self) -> impl Iterator<Item = &String> {
        self.key.iter().map(|at| &self.columns[*at])
    }

    /// No text holds a NUL. `None`: a part of it is not known.
    fn key(&self, row: &[Value<'_>]) -> Option<Vec<u8>> {
        let part = |at: &usize| if let Some(Value::Text(text)) = row.get(*at) { Some(*text) } else { None };
        self.key
            .iter()
            .map(part)
            .collect::<Option<Vec<_>>>()
            .filter(|parts| !parts.is_empty())
            .map(|parts| parts.join(&0))
    }
}

#[derive(Debug)]
struct RecentChange {
    xid: u32,
    outline: Arc<ColumnLayout>,
    key: Vec<u8>,
    /// The values that an update did send, by place, where it left others out. Empty: the consumer has all.
    partial: Vec<(usize, Option<Vec<u8>>)>,
}

impl RecentChange {
    fn bytes(&self) -> usize {
        let values =
            self.partial.iter().map(|entry| size_of_val(entry) + entry.1.as_ref().map_or(0, Vec::len));
        size_of::<RecentChange>() + self.key.len() + values.sum::<usize>()
    }
}

/// The published changes of one table that the latest snapshot did not see.
#[derive(Debug, Default)]
pub struct Window {
    visibility: Option<Visibility>,
    notes: Vec<RecentChange>,
    /// Transactions of which any row may have changed.
    sweeping: Vec<u32>,
    bytes: usize,
}

impl Window {
    /// A later snapshot sees all that an earlier one did, so what this one sees is done with.
    pub fn see(&mut self, visibility: Visibility) {
        self.notes.retain(|note| !visibility.sees(note.xid));
        self.sweeping.retain(|xid| !visibility.sees(*xid));
        (self.bytes, self.visibility) = (self.notes.iter().map(RecentChange::bytes).sum(), Some(visibility));
    }

    fn is_news(&self, xid: u32) -> bool {
        self.sweeping.last() != Some(&xid) && !self.visibility.as_ref().is_some_and(|it| it.sees(xid))
    }

    /// The change has been published.
    pub fn note(&mut self, xid: u32, outline: &Arc<ColumnLayout>, change: &RowChange<'_>) {
        match change {
            _ if !self.is_news(xid) => {}
            RowChange::Insert(row) | RowChange::Update(None, row) => self.touch(xid, outline, row),
            RowChange::Update(Some(old), new) => {
                if outline.key(&old.values) != outline.key(new) {
                    self.touch(xid, outline, &old.values);
                }
                self.touch(xid, outline, new);
            }
            RowChange::Delete(old) => self.touch(xid, outline, &old.values),
            RowChange::Truncate => self.touch_all(xid),
        }
    }

    fn touch(&mut self, xid: u32, outline: &Arc<ColumnLayout>, row: &[Value<'_>]) {
        if !self.is_news(xid) {
            return;
        }
        let Some(key) = outline.key(row).filter(|_| self.bytes < MAX_BYTES) else {
            return self.touch_all(xid);
        };
        let sent = |(at, value): (usize, &Value<'_>)| match value {
            Value::Text(text) => Some((at, Some(text.to_vec()))),
            Value::Null => Some((at, None)),
            Value::Unsent => None,
        };
        let partial = if row.contains(&Value::Unsent) {
            row.iter().enumerate().filter_map(sent).collect()
        } else {
            Vec::new()
        };
        let note = RecentChange { xid, outline: outline.clone(), key, partial };
        self.bytes += note.bytes();
        self.notes.push(note);
    }

    fn touch_all(&mut self, xid: u32) {
        if self.is_news(xid) {
            self.sweeping.push(xid);
        }
    }

    /// For the chunk of the latest snapshot, when its signal has come. `None`: it must be read again.
    pub fn settle<'a>(&'a self, outline: &'a ColumnLayout) -> Option<Newer<'a>> {
        let mut notes = HashMap::<_, Vec<_>>::new();
        for note in &self.notes {
            let fits = *note.outline == *outline
                || (note.partial.is_empty() && note.outline.key_names().eq(outline.key_names()));
            fits.then(|| notes.entry(&note.key[..]).or_default().push(note))?;
        }
        self.sweeping.is_empty().then_some(Newer { outline, notes })
    }
}

pub struct Newer<'a> {
    outline: &'a ColumnLayout,
    notes: HashMap<&'a [u8], Vec<&'a RecentChange>>,
}

impl<'a> Newer<'a> {
    /// Returns whether the row is still to be published. Where the stream has brought only parts of it since,
    /// it is, with those parts in place of its own.
    pub fn bring_up_to_date(&self, row: &mut [Value<'a>]) -> bool {
        if self.notes.is_empty() {
            return true;
        }
        let notes =
            self.outline.key(row).and_then(|key| self.notes.get(&key[..])).map_or(&[][..], |notes| notes);
        for (at, text) in notes.iter().flat_map(|note| &note.partial) {
            if let Some(value) = row.get_mut(*at) {
                *value = text.as_deref().map_or(Value::Null, Value::Text);
            }
        }
        notes.iter().all(|note| !note.partial.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn outline(columns: [&str; 3]) -> Arc<ColumnLayout> {
        ColumnLayout::new(columns.map(String::from).into(), &["id".into()])
    }

    #[test]
    fn visibility_holds_across_the_wrap_of_transaction_ids() {
        let visibility: Visibility = "4294967290:4294967299:4294967290,4294967297".parse().unwrap();
        let seen = [u32::MAX - 6, u32::MAX - 5, u32::MAX, 1, 2, 3, 4].map(|xid| visibility.sees(xid));
        assert_eq!(seen, [true, false, true, false, true, false, false]);
    }

    #[test]
    fn a_chunk_is_read_again_after_what_cannot_be_told_row_by_row() {
        let (now, large) = (outline(["id", "a", "b"]), vec![b'x'; MAX_BYTES]);
        let partial = [Value::Text(b"1"), Value::Text(&large), Value::Unsent];
        let cases: [&dyn Fn(&mut Window); 3] = [
            &|window| window.touch_all(7),
            &|window| window.touch(7, &outline(["id", "a", "c"]), &partial),
            &|window| (0..2).for_each(|_| window.touch(7, &now, &partial)),
        ];
        for case in cases {
            let mut window = Window::default();
            case(&mut window);
            window.see("7:7:".parse().unwrap());
            assert!(window.settle(&now).is_none());
            window.see("8:8:".parse().unwrap());
            assert!(window.settle(&now).is_some());
        }
    }

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        /// Each step is a transaction that deletes a row, writes one whole, or updates all but its large column.
        #[test]
        fn stream_and_chunk_fold_to_the_table(steps in prop::collection::vec((0..4u8, 0..3u8), 0..12), cut in 0..13usize, is_early: bool) {
            let (outline, mut window) = (outline(["id", "small", "large"]), Window::default());
            let mut table = BTreeMap::from_iter((0..3u8).map(|id| (id, [[id], [99], [99]])));
            let (mut folded, mut chunk) = (BTreeMap::<u8, [[u8; 1]; 3]>::new(), table.clone());
            let visibility = || format!("0:{}:", cut + 3).parse().unwrap();
            if is_early {
                window.see(visibility());
            }
            for (&(id, kind), at) in steps.iter().zip(0u8..) {
                let cells = [[id], [at], [at]];
                let mut row = cells.each_ref().map(|cell| Value::Text(cell));
                match (kind, table.get_mut(&id)) {
                    (0, _) => drop((table.remove(&id), folded.remove(&id))),
                    (1, Some(stored)) => {
                        (stored[1], row[2]) = ([at], Value::Unsent);
                        folded.entry(id).or_insert([[id], [at], [255]])[1] = [at];
                    }
                    _ => drop((table.insert(id, cells), folded.insert(id, cells))),
                }
                window.touch(u32::from(at) + 3, &outline, &row);
                if usize::from(at) < cut {
                    chunk = table.clone();
                }
            }
            window.see(visibility());
            let newer = window.settle(&outline).unwrap();
            for (id, cells) in &chunk {
                let mut row = cells.each_ref().map(|cell| Value::Text(cell));
                if newer.bring_up_to_date(&mut row) {
                    folded.insert(*id, row.map(|value| if let Value::Text(text) = value { [text[0]] } else { [254] }));
                }
            }
            prop_assert_eq!(folded, table);
        }
    }
}
