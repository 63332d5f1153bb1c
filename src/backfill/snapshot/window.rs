//! Reconciles a chunk of a snapshot with the stream, so that an old row never overwrites a newer change.
//!
//! A chunk shows the table as one Postgres snapshot saw it, and is published where its signal stands in the stream.
//! That signal commits after the snapshot was taken, so every change that the snapshot saw comes before it. Changes
//! that come after it are newer, and rightly overwrite. What is left are the changes that come before the signal and
//! that the snapshot did not see. The window keeps just those. It uses the snapshot's own list of transactions and not
//! LSNs, because a commit can be in the WAL some time before queries see it.

use std::collections::HashMap;
use std::sync::Arc;

use outfall_core::event::{RowChange, Value};

use crate::postgres::Visibility;

/// Above this size, the window records only the ids of further transactions, and not their rows. A chunk that did not
/// see one of those transactions is read again.
const MAX_BYTES: usize = 8 << 20;

/// One version of a table's columns.
#[derive(Debug, PartialEq, Eq)]
pub struct ColumnLayout {
    columns: Vec<String>,
    /// The indexes of the columns that identify a row, in ascending order.
    key_indexes: Vec<usize>,
}

impl ColumnLayout {
    pub fn new(columns: Vec<String>, key: &[String]) -> Arc<ColumnLayout> {
        let key_indexes = (0..columns.len()).filter(|index| key.contains(&columns[*index])).collect();
        Arc::new(ColumnLayout { columns, key_indexes })
    }

    fn key_names(&self) -> impl Iterator<Item = &String> {
        self.key_indexes.iter().map(|index| &self.columns[*index])
    }

    /// Returns the row's key values, joined with NUL bytes, which Postgres text never contains. Returns `None` if the
    /// table has no key, or if the row lacks a value of the key.
    fn key_of(&self, row: &[Value<'_>]) -> Option<Vec<u8>> {
        let mut parts = Vec::new();
        for index in &self.key_indexes {
            let Some(Value::Text(text)) = row.get(*index) else { return None };
            parts.push(*text);
        }
        if parts.is_empty() { None } else { Some(parts.join(&0)) }
    }
}

/// A published change of one row.
#[derive(Debug)]
struct RecentChange {
    xid: u32,
    layout: Arc<ColumnLayout>,
    key: Vec<u8>,
    /// Postgres does not send a large (TOASTed) value that an update left unchanged. For such a partial update, this
    /// has the values that were sent, each with its column's index. For any other change it is empty, because the
    /// consumer needs nothing from the chunk.
    partial_values: Vec<(usize, Option<Vec<u8>>)>,
}

impl RecentChange {
    fn is_partial(&self) -> bool {
        !self.partial_values.is_empty()
    }

    /// Returns whether this change can be applied to a chunk that has `layout`. A partial update needs the same
    /// columns. Any other change only drops a row from the chunk, so the same key is enough.
    fn applies_to(&self, layout: &ColumnLayout) -> bool {
        *self.layout == *layout || (!self.is_partial() && self.layout.key_names().eq(layout.key_names()))
    }

    fn size_bytes(&self) -> usize {
        let mut bytes = size_of::<RecentChange>() + self.key.len();
        for entry @ (_, text) in &self.partial_values {
            bytes += size_of_val(entry) + text.as_ref().map_or(0, Vec::len);
        }
        bytes
    }
}

/// The published changes of one table that the latest Postgres snapshot did not see.
#[derive(Debug, Default)]
pub struct Window {
    /// What the latest snapshot saw. Before the first one, the window keeps every change.
    visibility: Option<Visibility>,
    changes: Vec<RecentChange>,
    /// The transactions that may have changed any row. Such a transaction truncated the table, changed a row whose key
    /// is unknown, or came when the window was full.
    whole_table_xids: Vec<u32>,
    /// The size of `changes`.
    bytes: usize,
    is_closed: bool,
    keeps_rows: bool,
}

impl Window {
    /// A window that records nothing, for a resync that has no rows left to publish.
    pub fn closed() -> Window {
        Window { is_closed: true, ..Window::default() }
    }

    /// A window that treats every insert and update as a partial update, so that only a delete drops a chunk's row.
    pub fn keeping_rows() -> Window {
        Window { keeps_rows: true, ..Window::default() }
    }

    /// Moves on to a later snapshot, and forgets the changes that it sees. Every snapshot after it sees them too.
    pub fn advance_to(&mut self, visibility: Visibility) {
        self.changes.retain(|change| !visibility.sees(change.xid));
        self.whole_table_xids.retain(|xid| !visibility.sees(*xid));
        self.bytes = self.changes.iter().map(RecentChange::size_bytes).sum();
        self.visibility = Some(visibility);
    }

    /// Returns false if the transaction is already recorded for the whole table, or if the latest snapshot sees it.
    /// The stream delivers one transaction at a time, so only the last recorded id can match.
    fn must_record(&self, xid: u32) -> bool {
        !self.is_closed
            && self.whole_table_xids.last() != Some(&xid)
            && !self.visibility.as_ref().is_some_and(|visibility| visibility.sees(xid))
    }

    /// Records a change that the stream has published.
    pub fn record(&mut self, xid: u32, layout: &Arc<ColumnLayout>, change: &RowChange<'_>) {
        if !self.must_record(xid) {
            return;
        }
        match change {
            RowChange::Insert(row) | RowChange::Update(None, row) => {
                self.record_values(xid, layout, row, self.keeps_rows)
            }
            RowChange::Update(Some(old), new) => {
                if layout.key_of(&old.values) != layout.key_of(new) {
                    self.record_row(xid, layout, &old.values);
                }
                self.record_values(xid, layout, new, self.keeps_rows);
            }
            RowChange::Delete(old) => self.record_row(xid, layout, &old.values),
            RowChange::Truncate => self.record_whole_table(xid),
        }
    }

    fn record_row(&mut self, xid: u32, layout: &Arc<ColumnLayout>, row: &[Value<'_>]) {
        self.record_values(xid, layout, row, false);
    }

    fn record_values(&mut self, xid: u32, layout: &Arc<ColumnLayout>, row: &[Value<'_>], is_kept: bool) {
        if !self.must_record(xid) {
            return;
        }
        let key = match layout.key_of(row) {
            Some(key) if self.bytes < MAX_BYTES => key,
            _ => return self.record_whole_table(xid),
        };
        let mut partial_values = Vec::new();
        if is_kept || row.contains(&Value::Unsent) {
            for (index, value) in row.iter().enumerate() {
                match value {
                    Value::Text(text) => partial_values.push((index, Some(text.to_vec()))),
                    Value::Null => partial_values.push((index, None)),
                    Value::Unsent | Value::Omitted => {}
                }
            }
        }
        let change = RecentChange { xid, layout: layout.clone(), key, partial_values };
        self.bytes += change.size_bytes();
        self.changes.push(change);
    }

    fn record_whole_table(&mut self, xid: u32) {
        if self.must_record(xid) {
            self.whole_table_xids.push(xid);
        }
    }

    /// Returns the changes that are newer than the latest snapshot's chunk, which has `layout`. Call it when the stream
    /// reaches that chunk's signal. `None` means that the changes cannot be applied row by row, so the chunk must be
    /// read again.
    pub fn newer_changes<'a>(&'a self, layout: &'a ColumnLayout) -> Option<NewerChanges<'a>> {
        if !self.whole_table_xids.is_empty() {
            return None;
        }
        let mut by_key = HashMap::<_, Vec<_>>::new();
        for change in &self.changes {
            if !change.applies_to(layout) {
                return None;
            }
            by_key.entry(&change.key[..]).or_default().push(change);
        }
        Some(NewerChanges { layout, by_key })
    }
}

/// The windows of one round of rereads. One has the changes by the key that identifies a row, and decides which rows
/// are published. The other has them by the record key, and decides which keys are deleted.
pub struct RereadWindow {
    pub oid: u32,
    /// Identifies the round's signal.
    pub token: u64,
    rows: Window,
    keys: Window,
}

impl RereadWindow {
    pub fn new(oid: u32, token: u64) -> RereadWindow {
        RereadWindow { oid, token, rows: Window::default(), keys: Window::default() }
    }

    pub fn advance_to(&mut self, visibility: &Visibility) {
        self.rows.advance_to(visibility.clone());
        self.keys.advance_to(visibility.clone());
    }

    pub fn record(
        &mut self,
        xid: u32,
        (row_layout, key_layout): (&Arc<ColumnLayout>, &Arc<ColumnLayout>),
        change: &RowChange<'_>,
    ) {
        self.rows.record(
            xid,
            if row_layout.key_indexes.is_empty() { key_layout } else { row_layout },
            change,
        );
        self.keys.record(xid, key_layout, change);
    }

    /// Does [`Window::newer_changes`] for both windows.
    pub fn newer_changes<'a>(
        &'a self,
        row_layout: &'a ColumnLayout,
        key_layout: &'a ColumnLayout,
    ) -> Option<(NewerChanges<'a>, NewerChanges<'a>)> {
        let row_layout = if row_layout.key_indexes.is_empty() { key_layout } else { row_layout };
        self.rows.newer_changes(row_layout).zip(self.keys.newer_changes(key_layout))
    }
}

/// The published changes that a chunk did not see.
pub struct NewerChanges<'a> {
    layout: &'a ColumnLayout,
    /// The changes of each row, in stream order.
    by_key: HashMap<&'a [u8], Vec<&'a RecentChange>>,
}

impl<'a> NewerChanges<'a> {
    /// Whether the stream has published a newer change for the key of `row`.
    pub fn has_changed(&self, row: &[Value<'_>]) -> bool {
        self.layout.key_of(row).is_some_and(|key| self.by_key.contains_key(&key[..]))
    }

    /// Applies the newer changes to a row of the chunk, and returns whether the row must still be published.
    ///
    /// The row is dropped if the stream has published a whole newer version of it, or its deletion. If the stream has
    /// published only partial updates, the consumer still lacks the large values. The row is then published, with the
    /// values of those updates in place of its own.
    pub fn bring_up_to_date(&self, row: &mut [Value<'a>]) -> bool {
        if self.by_key.is_empty() {
            return true;
        }
        let Some(key) = self.layout.key_of(row) else { return true };
        let Some(changes) = self.by_key.get(&key[..]) else { return true };
        for (index, text) in changes.iter().flat_map(|change| &change.partial_values) {
            if let Some(value) = row.get_mut(*index) {
                *value = text.as_deref().map_or(Value::Null, Value::Text);
            }
        }
        changes.iter().all(|change| change.is_partial())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn layout(columns: [&str; 3]) -> Arc<ColumnLayout> {
        ColumnLayout::new(columns.map(String::from).into(), &["id".into()])
    }

    #[test]
    fn visibility_holds_across_the_wrap_of_transaction_ids() {
        let visibility: Visibility = "4294967290:4294967299:4294967290,4294967297".parse().unwrap();
        let seen = [u32::MAX - 6, u32::MAX - 5, u32::MAX, 1, 2, 3, 4].map(|xid| visibility.sees(xid));
        assert_eq!(seen, [true, false, true, false, true, false, false]);
    }

    #[test]
    fn a_chunk_is_read_again_if_it_missed_a_change_that_cannot_be_applied_row_by_row() {
        let chunk_layout = layout(["id", "a", "b"]);
        let large = vec![b'x'; MAX_BYTES];
        let partial_update = [Value::Text(b"1"), Value::Text(&large), Value::Unsent];
        let truncate = |window: &mut Window| window.record_whole_table(7);
        let update_other_columns =
            |window: &mut Window| window.record_row(7, &layout(["id", "a", "c"]), &partial_update);
        let overfill = |window: &mut Window| {
            window.record_row(7, &chunk_layout, &partial_update);
            window.record_row(7, &chunk_layout, &partial_update);
        };
        let cases: [&dyn Fn(&mut Window); 3] = [&truncate, &update_other_columns, &overfill];
        for case in cases {
            let mut window = Window::default();
            case(&mut window);
            // The first snapshot does not see transaction 7, and the second does.
            window.advance_to("7:7:".parse().unwrap());
            assert!(window.newer_changes(&chunk_layout).is_none());
            window.advance_to("8:8:".parse().unwrap());
            assert!(window.newer_changes(&chunk_layout).is_some());
        }
    }

    const DELETE: u8 = 0;
    const PARTIAL_UPDATE: u8 = 1;
    const FIRST_XID: u32 = 3;

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        /// Each step is a transaction that deletes a row, updates all but its large column, or writes the whole row.
        /// The chunk sees the first `seen_steps` of them, and is published after the last. Each cell is one byte.
        #[test]
        fn a_consumer_of_the_stream_and_the_chunk_rebuilds_the_table(
            steps in prop::collection::vec((0..4u8, 0..3u8), 0..12),
            seen_steps in 0..13u32,
            is_chunk_read_early: bool,
        ) {
            let layout = layout(["id", "small", "large"]);
            let mut window = Window::default();
            let mut table = BTreeMap::from_iter((0..3u8).map(|id| (id, [[id], [99], [99]])));
            let mut consumer = BTreeMap::<u8, [[u8; 1]; 3]>::new();
            let mut chunk = table.clone();
            let visibility = || format!("0:{}:", FIRST_XID + seen_steps).parse().unwrap();
            if is_chunk_read_early {
                window.advance_to(visibility());
            }
            for (&(id, kind), step) in steps.iter().zip(0u8..) {
                let cells = [[id], [step], [step]];
                let mut row = cells.each_ref().map(|cell| Value::Text(cell));
                match (kind, table.get_mut(&id)) {
                    (DELETE, _) => {
                        table.remove(&id);
                        consumer.remove(&id);
                    }
                    (PARTIAL_UPDATE, Some(stored)) => {
                        stored[1] = [step];
                        row[2] = Value::Unsent;
                        // 255 stands for the large value that the consumer has never received.
                        consumer.entry(id).or_insert([[id], [step], [255]])[1] = [step];
                    }
                    _ => {
                        table.insert(id, cells);
                        consumer.insert(id, cells);
                    }
                }
                window.record_row(FIRST_XID + u32::from(step), &layout, &row);
                if u32::from(step) < seen_steps {
                    chunk = table.clone();
                }
            }
            window.advance_to(visibility());
            let newer = window.newer_changes(&layout).unwrap();
            for (id, cells) in &chunk {
                let mut row = cells.each_ref().map(|cell| Value::Text(cell));
                if newer.bring_up_to_date(&mut row) {
                    let published = row.map(|value| match value {
                        Value::Text(text) => [text[0]],
                        Value::Null | Value::Unsent | Value::Omitted => [254],
                    });
                    consumer.insert(*id, published);
                }
            }
            prop_assert_eq!(consumer, table);
        }
    }
}
