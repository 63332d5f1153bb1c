//! The settings for values that are the row alone, without Debezium's envelope.

use super::envelope_field::EnvelopeField;

#[derive(Clone, Debug)]
pub struct FlatRows {
    pub deletes: FlatDeletes,
    /// The envelope fields that are added to each row, with their names there.
    pub added_fields: Vec<(String, EnvelopeField)>,
}

impl FlatRows {
    /// The field that [`FlatDeletes::Marked`] adds.
    pub const DELETED_FIELD: &str = "__deleted";
}

/// What a delete produces if values are flat rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlatDeletes {
    /// A record without a value.
    Tombstone,
    /// A null in the value's format. In JSON, this has bytes and so is not a tombstone.
    Null,
    /// The old row. Every row then has the field `__deleted`.
    Marked,
    /// No record, apart from the tombstone if the section has tombstones.
    Dropped,
}
