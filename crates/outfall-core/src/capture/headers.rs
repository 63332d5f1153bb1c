//! The names of the headers that Outfall writes, and the settings for the routing key.

/// How the routing key is written to a record.
#[derive(Clone, Debug)]
pub struct Routing {
    /// The plain header that carries the routing key.
    pub header: String,
    /// The baggage member that carries the routing key.
    pub baggage_member: String,
    /// The other baggage members that are passed on. `None` allows all of them.
    pub baggage_allow: Option<Vec<String>>,
}

impl Default for Routing {
    fn default() -> Routing {
        Routing { header: "routing-key".into(), baggage_member: "routing-key".into(), baggage_allow: None }
    }
}

/// The names of the headers that Outfall itself writes.
pub mod header {
    pub const ID: &str = "id";
    pub const TYPE: &str = "type";
    pub const SEQUENCE: &str = "sequence";
    pub const POSITION: &str = "position";
    /// Milliseconds since 1970. Every copy of an event has the same value.
    pub const COMMIT_TIME: &str = "commit-time";
    pub const BAGGAGE: &str = "baggage";
    /// Metadata can never set this header, so an ordinary row cannot be mistaken for a replay.
    pub const REPLAY_ID: &str = "replay-id";
    /// Identifies the connector and the table on an ordinary table's record. Metadata can never set this header.
    pub const WRITER: &str = "outfall-writer";
    /// Marks the tombstone that removes a key from its old partition after a repartition.
    pub const MOVED: &str = "outfall-moved";

    pub const ALL: [&str; 9] = [ID, TYPE, SEQUENCE, POSITION, COMMIT_TIME, BAGGAGE, REPLAY_ID, WRITER, MOVED];
}
