//! The settings that outboxes and ordinary tables have in common.

use super::column_path::ColumnPath;
use crate::event::Identifier;

/// What to do with the rows that a table already has when it is added to a connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldRows {
    /// The user has not chosen. If there are such rows, the connector does not start.
    Undecided,
    Publish,
    /// Publish them, unless the table is added to a connector that has run before.
    PublishAtFirstStart,
    /// Publish them, and again whenever a worker starts the connector.
    PublishAtEveryStart,
    /// Like `PublishAtFirstStart`, and no later change is published.
    PublishOnly,
    Leave,
}

impl OldRows {
    /// Returns `Undecided`, `Publish` or `Leave`.
    pub fn resolve(self, is_first_start: bool) -> OldRows {
        match self {
            OldRows::PublishAtFirstStart | OldRows::PublishOnly if !is_first_start => OldRows::Leave,
            OldRows::PublishAtFirstStart | OldRows::PublishOnly | OldRows::PublishAtEveryStart => {
                OldRows::Publish
            }
            other => other,
        }
    }
}

/// Which time becomes a record's timestamp if no column provides one. Kafka's retention counts from that
/// time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DefaultTimestamp {
    #[default]
    Publish,
    Commit,
}

impl DefaultTimestamp {
    pub const NAMES: [(&str, DefaultTimestamp); 2] = [("publish", Self::Publish), ("commit", Self::Commit)];

    /// Returns the record's timestamp. `None` stands for the time of publishing.
    pub fn timestamp_ms(self, commit_time_ms: i64) -> Option<i64> {
        (self == Self::Commit).then_some(commit_time_ms.max(1))
    }
}

/// The column of an optional setting, which is used if the table has it.
#[derive(Clone, Debug)]
pub struct OptionalColumn {
    pub name: Identifier,
    /// The connector file names the column explicitly, so the table must have it.
    pub required: bool,
}

impl OptionalColumn {
    /// Reads the name as a path, for a setting of an outbox that may name a member.
    pub fn path(&self) -> ColumnPath {
        ColumnPath::new(&self.name)
    }
}
