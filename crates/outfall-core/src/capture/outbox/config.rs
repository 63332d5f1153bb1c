//! The settings that say how an outbox's rows become records.

use super::expand::Expand;
use crate::capture::cell::Format;
use crate::capture::metadata::Format as MetadataFormat;
use crate::capture::pattern::{Rewrite, SourceTarget};
use crate::capture::template::Template;
use crate::capture::typed::Types;
use crate::event::Identifier;

#[derive(Clone, Debug)]
pub struct OutboxConfig {
    pub target: SourceTarget,
    pub topic: Template,
    pub rewrite: Option<Rewrite>,
    pub key: Identifier,
    pub payload: Identifier,
    pub id: Identifier,
    pub event_type: Option<OptionalColumn>,
    pub sequence: Option<OptionalColumn>,
    pub metadata: Option<OptionalColumn>,
    pub metadata_format: MetadataFormat,
    /// `None` lets every member become a header.
    pub metadata_headers: Option<Vec<String>>,
    /// Header name and column.
    pub headers: Vec<(String, OptionalColumn)>,
    pub layout: RecordLayout,
    pub old_rows: OldRows,
    pub backfill_order: Option<Identifier>,
    /// A bad row becomes a dead letter, instead of stopping the connector.
    pub keeps_bad_rows: bool,
    pub stops_at_update: bool,
    /// For WAL messages. `None`: the file has not chosen.
    pub trust: Option<Trust>,
    /// How long a row stays after it was published. `None`: for ever.
    pub cleanup_after: Option<std::time::Duration>,
}

/// Which WAL messages are events. Any role can write one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Those that `outfall.emit_message` has signed.
    Signed,
    EveryRole,
}

/// What becomes of the rows that a table holds when the connector first meets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldRows {
    /// They stop the start, until the user has chosen.
    Undecided,
    Publish,
    /// Unless the table joins a connector that has run before.
    PublishAtFirstStart,
    Leave,
}

impl OldRows {
    pub fn when(self, is_first_start: bool) -> OldRows {
        match self {
            OldRows::PublishAtFirstStart if is_first_start => OldRows::Publish,
            OldRows::PublishAtFirstStart => OldRows::Leave,
            other => other,
        }
    }
}

/// How a record departs from the columns as they are. By default it does not.
#[derive(Clone, Debug, Default)]
pub struct RecordLayout {
    pub key: Format,
    pub payload: Format,
    pub headers: Format,
    pub types: Types,
    /// Starts the names of schemas.
    pub prefix: String,
    pub expand: Option<Expand>,
    /// The columns that stand beside the payload, each with its name there.
    pub envelope: Vec<(String, OptionalColumn)>,
    /// Its value is part of the name of the envelope's schema. `None`: the topic's first column.
    pub envelope_name: Option<Identifier>,
    pub envelope_version: Option<Identifier>,
    pub tombstone_on_empty: bool,
    pub partition: Option<Identifier>,
    pub timestamp: Option<Identifier>,
    pub default_timestamp: DefaultTimestamp,
    /// Name and value.
    pub fixed_headers: Vec<(String, String)>,
    /// Leaves out the headers `position` and `commit-time`, which Debezium does not write.
    pub omits_position: bool,
}

/// A record's timestamp where no column gives it. Kafka's retention counts from that time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DefaultTimestamp {
    #[default]
    Publish,
    Commit,
}

impl DefaultTimestamp {
    pub const NAMES: [(&str, DefaultTimestamp); 2] = [("publish", Self::Publish), ("commit", Self::Commit)];

    /// `None` stands for the time of publishing.
    pub fn of(self, commit_time_ms: i64) -> Option<i64> {
        (self == Self::Commit).then_some(commit_time_ms.max(1))
    }
}

impl RecordLayout {
    pub fn is_typed(&self) -> bool {
        [self.key, self.payload, self.headers] != [Format::Raw; 3]
    }
}

/// A column that is used where it exists, and must exist if the file names it.
#[derive(Clone, Debug)]
pub struct OptionalColumn {
    pub name: Identifier,
    pub required: bool,
}

impl OutboxConfig {
    /// An outbox with Debezium's usual columns.
    pub fn with_defaults(target: SourceTarget) -> OutboxConfig {
        let optional = |name| Some(OptionalColumn { name: Identifier::new(name), required: false });
        OutboxConfig {
            target,
            rewrite: None,
            layout: RecordLayout::default(),
            stops_at_update: false,
            trust: None,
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
            old_rows: OldRows::Undecided,
            backfill_order: None,
            keeps_bad_rows: false,
            cleanup_after: None,
        }
    }

    /// The form of its topics. One that a rewrite does not match has another.
    pub fn topics(&self) -> &Template {
        self.rewrite.as_ref().map_or(&self.topic, |rewrite| &rewrite.to)
    }

    /// Whether a record's topic, id, key and value are just what the row holds.
    pub fn is_verbatim(&self) -> bool {
        self.rewrite.is_none() && !self.layout.is_typed() && !self.layout.tombstone_on_empty
    }
}
