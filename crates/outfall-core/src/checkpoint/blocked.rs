//! The tables whose changes wait in the WAL, because their records' schema has no id in the registry.
//!
//! A checkpoint moves past a *blocked* table's changes, so that the other sources keep flowing. But it remembers where
//! those changes begin, and the slot stays there. Each run therefore receives them again, and tries again to publish them.
//! The table then *catches up*: its events have positions that the checkpoint already covers.

use super::stored::{BlockedFrom, Checkpoint, Cursor};
use crate::description::Staleness;
use crate::event::{Lsn, Position};

impl BlockedFrom {
    pub fn at(Position { commit_lsn, change_lsn, index, .. }: Position) -> BlockedFrom {
        BlockedFrom { commit_lsn, cursor: Cursor { change_lsn, index } }
    }

    pub fn after(position: Position) -> BlockedFrom {
        BlockedFrom::at(Position { index: position.index.saturating_add(1), ..position })
    }

    pub fn position(self, generation: u16) -> Position {
        let Cursor { change_lsn, index } = self.cursor;
        Position { generation, commit_lsn: self.commit_lsn, change_lsn, index }
    }
}

impl Checkpoint {
    /// The LSN that the slot must not pass. It is `lsn`, unless a table is blocked.
    pub fn oldest_needed_lsn(&self) -> Lsn {
        self.blocked_tables.values().map(|from| from.commit_lsn).fold(self.lsn, Lsn::min)
    }

    /// A position up to which nothing waits, not even a change of a blocked table.
    pub fn last_settled_position(&self) -> Position {
        let before = |from: &BlockedFrom| Position {
            generation: self.generation,
            commit_lsn: from.commit_lsn,
            ..Position::default()
        };
        self.blocked_tables.values().map(before).fold(self.last_covered_position(), Position::min)
    }

    /// Gives up the blocked changes that a slot at `slot_lsn` no longer delivers.
    pub fn lose_blocked_changes_before(&mut self, slot_lsn: Lsn) {
        let lost = self.blocked_tables.iter().filter(|(_, from)| from.commit_lsn < slot_lsn);
        for oid in Vec::from_iter(lost.map(|(oid, _)| *oid)) {
            let first_left = Position { commit_lsn: slot_lsn, ..Position::default() };
            self.blocked_tables.insert(oid, BlockedFrom::at(first_left));
            self.record_lost_blocked_changes(oid);
        }
    }

    /// Marks the table as stale.
    pub fn record_lost_blocked_changes(&mut self, oid: u32) {
        let staleness =
            Staleness::of_rows_and_keys(self.lsn, "the changes that it had while it was blocked are lost");
        if let Some(description) = self.descriptions.get_mut(&oid) {
            std::sync::Arc::make_mut(description).mark_stale(staleness);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn stored_blocks_read_and_write_back_whole() {
        let sample = include_str!("../../../../tests/formats/blocked-tables-v1.json");
        let blocked_tables: BTreeMap<u32, BlockedFrom> = serde_json::from_str(sample).unwrap();
        assert_eq!(
            serde_json::json!(blocked_tables),
            serde_json::from_str::<serde_json::Value>(sample).unwrap()
        );
        let checkpoint = Checkpoint { blocked_tables, ..crate::testing::checkpoint(0x200_0000) };
        assert_eq!(checkpoint.oldest_needed_lsn(), Lsn(0x16B_3748));
    }
}
