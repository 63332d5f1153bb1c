//! What a record stands for. The metrics count records by this.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RecordKind {
    /// Any record that is not about an ordinary table, such as an outbox's event.
    #[default]
    Event,
    Insert,
    Update,
    Delete,
    Truncate,
    /// A row that a snapshot has read.
    Read,
    /// The second record of a delete.
    Tombstone,
}

impl RecordKind {
    /// The names, in the order of the variants.
    pub const NAMES: [&str; 7] = ["event", "insert", "update", "delete", "truncate", "read", "tombstone"];
}
