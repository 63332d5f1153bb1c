//! The result of verifying one ordinary table. It shows keys and the names of columns, and no other value.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::event::TableName;
use outfall_core::text::printable;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyVerdict {
    Verified,
    /// The key has a change that the connector has yet to publish.
    OnItsWay,
    /// The key differs because the settings ask for that.
    LeftOut,
    /// The table lacks the key, and another connector or another table published it.
    OtherWriter,
    /// The topic has only the placeholder for one of the row's values.
    UnknownValue,
    Unpublishable,
    /// The key has a waiting dead letter.
    Held,
    Repeated,
    Extra,
    Stale,
    Missing,
}

impl KeyVerdict {
    const ALL: [KeyVerdict; 11] = [
        Self::Verified,
        Self::OnItsWay,
        Self::LeftOut,
        Self::OtherWriter,
        Self::UnknownValue,
        Self::Unpublishable,
        Self::Held,
        Self::Repeated,
        Self::Extra,
        Self::Stale,
        Self::Missing,
    ];

    pub fn passes(self) -> bool {
        self < KeyVerdict::Unpublishable
    }
}

#[derive(Debug, Serialize)]
pub struct TableReport {
    pub table: String,
    pub topic: String,
    pub passed: bool,
    /// Why nothing was compared, as a clause.
    pub not_verified: Option<String>,
    pub counts: BTreeMap<KeyVerdict, u64>,
    /// For each verdict that does not pass, up to `--max-ids` of its keys.
    pub keys: BTreeMap<KeyVerdict, Vec<String>>,
    /// The first column that differs in each stale row.
    pub stale_columns: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl TableReport {
    pub fn new(table: &TableName, topic: &str) -> TableReport {
        TableReport {
            table: table.to_string(),
            topic: topic.to_owned(),
            passed: true,
            not_verified: None,
            counts: BTreeMap::from(KeyVerdict::ALL.map(|verdict| (verdict, 0))),
            keys: BTreeMap::new(),
            stale_columns: BTreeSet::new(),
            notes: Vec::new(),
        }
    }

    pub fn not_verified(table: &TableName, topic: &str, reason: String) -> TableReport {
        TableReport { passed: false, not_verified: Some(reason), ..TableReport::new(table, topic) }
    }

    pub fn count(&self, verdict: KeyVerdict) -> u64 {
        self.counts[&verdict]
    }

    /// Counts rows that have no key to list.
    pub fn add_count(&mut self, verdict: KeyVerdict, count: u64) {
        *self.counts.entry(verdict).or_default() += count;
        self.passed &= verdict.passes() || count == 0;
    }

    pub fn add_key(&mut self, verdict: KeyVerdict, key: &[u8], max_keys: usize) {
        self.add_count(verdict, 1);
        if !verdict.passes() && self.count(verdict) <= max_keys as u64 {
            self.keys.entry(verdict).or_default().push(printable(key));
        }
    }

    /// Puts shorter keys first, so that numbers are in numeric order.
    pub fn sort_keys(&mut self) {
        for keys in self.keys.values_mut() {
            keys.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        }
    }
}
