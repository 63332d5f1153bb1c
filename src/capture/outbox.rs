//! The settings that say how an outbox's rows become records.

use super::{MetadataFormat, Template};
use crate::event::Identifier;

/// The names of the headers that Outfall itself writes.
pub mod header {
    pub const ID: &str = "id";
    pub const TYPE: &str = "type";
    pub const SEQUENCE: &str = "sequence";
    pub const POSITION: &str = "position";
    pub const BAGGAGE: &str = "baggage";
    /// Kept free of metadata, so that no row can pass for a replay.
    pub const REPLAY_ID: &str = "replay-id";

    pub const ALL: [&str; 6] = [ID, TYPE, SEQUENCE, POSITION, BAGGAGE, REPLAY_ID];
}

#[derive(Clone, Debug)]
pub struct Outbox {
    pub schema: Identifier,
    pub table: Identifier,
    pub topic: Template,
    pub key: Identifier,
    pub payload: Identifier,
    pub id: Identifier,
    pub event_type: OptionalColumn,
    pub sequence: OptionalColumn,
    pub metadata: OptionalColumn,
    pub metadata_format: MetadataFormat,
    /// `None` lets every member become a header.
    pub metadata_headers: Option<Vec<String>>,
    /// Header name and column.
    pub headers: Vec<(String, Identifier)>,
    /// `None`: the user has not chosen, so old rows stop the first start.
    pub backfill: Option<bool>,
    pub backfill_order: Option<Identifier>,
    /// A bad row becomes a dead letter, instead of stopping the connector.
    pub keeps_bad_rows: bool,
    /// How long a row stays after it was published. `None`: for ever.
    pub cleanup_after: Option<std::time::Duration>,
}

/// A column that is used where it exists, and must exist if the file names it.
#[derive(Clone, Debug)]
pub struct OptionalColumn {
    pub name: Identifier,
    pub required: bool,
}

impl Outbox {
    /// An outbox with Debezium's usual columns.
    pub fn with_defaults(schema: Identifier, table: Identifier) -> Outbox {
        let optional = |name| OptionalColumn { name: Identifier::new(name), required: false };
        Outbox {
            schema,
            table,
            topic: Template::parse("outbox.event.{aggregatetype}").expect("the default topic is legal"),
            key: Identifier::new("aggregateid"),
            payload: Identifier::new("payload"),
            id: Identifier::new("id"),
            event_type: optional("type"),
            sequence: optional("sequence"),
            metadata: optional("metadata"),
            metadata_format: MetadataFormat::Auto,
            metadata_headers: None,
            headers: Vec::new(),
            backfill: None,
            backfill_order: None,
            keeps_bad_rows: false,
            cleanup_after: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Routing {
    /// The plain header that carries the routing key.
    pub header: String,
    pub baggage_member: String,
    /// `None` lets every other baggage member pass.
    pub baggage_allow: Option<Vec<String>>,
}

impl Default for Routing {
    fn default() -> Routing {
        Routing { header: "routing-key".into(), baggage_member: "routing-key".into(), baggage_allow: None }
    }
}
