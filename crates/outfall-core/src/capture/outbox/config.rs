//! The settings that say how an outbox's rows become records.

use super::expand::Expand;
use crate::capture::column_path::ColumnPath;
use crate::capture::derived::SchemaSettings;
use crate::capture::format::Format;
use crate::capture::metadata::MetadataFormat;
use crate::capture::pattern::{Pattern, SourceTarget};
use crate::capture::settings::{DefaultTimestamp, OldRows, OptionalColumn};
use crate::capture::side_topic::{MessageForm, SideTopic};
use crate::capture::table::filter::RowFilter;
use crate::capture::template::Template;
use crate::capture::transform::{Chain, Formats};
use crate::capture::typed::Types;
use crate::event::Identifier;

/// The settings of one outbox, or of one WAL message prefix.
#[derive(Clone, Debug)]
pub struct OutboxConfig {
    pub target: SourceTarget,
    pub topic: Template,
    /// The steps of `topic_rewrite` and `transforms`.
    pub transforms: Chain,
    /// `None` gives records without a key.
    pub key: Option<ColumnPath>,
    pub payload: ColumnPath,
    pub id: Identifier,
    pub event_type: Option<OptionalColumn>,
    pub sequence: Option<OptionalColumn>,
    pub metadata: Option<OptionalColumn>,
    pub metadata_format: MetadataFormat,
    /// The metadata members that may become headers. `None` allows all of them.
    pub metadata_headers: Option<Vec<String>>,
    /// The name and the column of each additional header.
    pub headers: Vec<(String, OptionalColumn)>,
    pub layout: RecordLayout,
    /// Only the rows that this admits are events.
    pub filter: Option<RowFilter>,
    /// A row is a bad one if it has a value here.
    pub reject_if_set: Option<OptionalColumn>,
    pub old_rows: OldRows,
    /// The column by which old rows are ordered.
    pub backfill_order: Option<Identifier>,
    /// A bad row becomes a dead letter, instead of stopping the connector.
    pub keeps_bad_rows: bool,
    /// An update of a row stops the connector, instead of being ignored.
    pub stops_at_update: bool,
    /// Applies to WAL messages only. `None` if the connector file does not set it.
    pub trust: Option<Trust>,
    pub messages: MessageSettings,
    /// An SQL condition. Only the old rows that meet it are published.
    pub backfill_where: Option<String>,
    /// How long after publishing a row is deleted. `None` keeps rows for ever.
    pub cleanup_after: Option<std::time::Duration>,
}

/// The settings that only a section for WAL messages has.
#[derive(Clone, Debug, Default)]
pub struct MessageSettings {
    /// If there are any, a message's prefix must match one of them, and the target's name is only a name.
    pub prefixes: Vec<Pattern>,
    pub except_prefixes: Vec<Pattern>,
    /// If set, each member of a message has the type of its JSON, and a payload that is an object is expanded like this.
    pub typed_members: Option<Expand>,
    /// If set, each message is copied to one topic in Debezium's form, and is not read as an outbox's row.
    pub copy: Option<Box<(SideTopic, MessageForm)>>,
}

/// Which WAL messages are published. This matters because any role can write a WAL message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Only the messages that `outfall.emit_message` has signed.
    Signed,
    EveryRole,
}

/// How a row's columns are encoded and arranged in the record. By default, they are written unchanged.
#[derive(Clone, Debug, Default)]
pub struct RecordLayout {
    pub key: Format,
    pub payload: Format,
    pub headers: Format,
    pub schemas: SchemaSettings,
    pub types: Types,
    /// The start of the envelope's schema name.
    pub prefix: String,
    /// If set, a JSON payload is parsed into a typed value.
    pub expand: Option<Expand>,
    /// The name and the column of each field that is placed beside the payload. If this is empty, there is no
    /// envelope.
    pub envelope: Vec<(String, OptionalColumn)>,
    /// The column whose value becomes part of the envelope's schema name. It defaults to the first column in
    /// the topic template.
    pub envelope_name: Option<Identifier>,
    /// The column that holds the version of the envelope's schema.
    pub envelope_version: Option<Identifier>,
    /// A NULL or blank payload produces a tombstone.
    pub tombstone_on_empty: bool,
    pub partition: Option<Identifier>,
    pub timestamp: Option<Identifier>,
    pub default_timestamp: DefaultTimestamp,
    /// The name and the value of each header that is the same on every record.
    pub fixed_headers: Vec<(String, String)>,
    /// Leaves out the headers `position` and `commit-time`, which Debezium does not write.
    pub omits_position: bool,
}

impl RecordLayout {
    /// Whether any part of the record has a format other than raw.
    pub fn is_typed(&self) -> bool {
        [self.key, self.payload, self.headers] != [Format::Raw; 3]
    }

    pub(in crate::capture) fn formats(&self) -> Formats {
        Formats { key: self.key, value: self.payload, schemas: self.schemas, is_lossy: self.types.is_lossy }
    }

    /// Whether a registry keeps the schema of the keys or of the values.
    pub fn needs_registry(&self) -> bool {
        self.key.language().or(self.payload.language()).is_some()
    }
}

impl OutboxConfig {
    /// An outbox with Debezium's usual columns.
    pub fn with_defaults(target: SourceTarget) -> OutboxConfig {
        let optional = |name| Some(OptionalColumn { name: Identifier::new(name), required: false });
        OutboxConfig {
            target,
            transforms: Chain::default(),
            layout: RecordLayout::default(),
            stops_at_update: false,
            trust: None,
            messages: MessageSettings::default(),
            backfill_where: None,
            topic: Template::parse("outbox.event.{aggregatetype}").expect("the default topic is legal"),
            key: Some(ColumnPath::new(&Identifier::new("aggregateid"))),
            payload: ColumnPath::new(&Identifier::new("payload")),
            id: Identifier::new("id"),
            event_type: optional("type"),
            sequence: optional("sequence"),
            metadata: optional("metadata"),
            metadata_format: MetadataFormat::Auto,
            metadata_headers: None,
            headers: Vec::new(),
            filter: None,
            reject_if_set: None,
            old_rows: OldRows::Undecided,
            backfill_order: None,
            keeps_bad_rows: false,
            cleanup_after: None,
        }
    }

    /// The template that describes the outbox's topics. See [`Chain::topic_template`].
    pub fn topic_template(&self) -> &Template {
        self.transforms.topic_template(&self.topic)
    }

    /// Whether a section for WAL messages takes those with this prefix.
    pub fn takes_prefix(&self, prefix: &[u8]) -> bool {
        let MessageSettings { prefixes, except_prefixes, .. } = &self.messages;
        if prefixes.is_empty() {
            return self.target.table.text.as_bytes() == prefix;
        }
        let prefix = String::from_utf8_lossy(prefix);
        let matches_any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(&prefix));
        // Such a prefix belongs to Outfall's own messages, which include those of other connectors.
        !prefix.starts_with("outfall.") && matches_any(prefixes) && !matches_any(except_prefixes)
    }

    /// The values that identify an entity: those in the topic, and the key.
    pub fn entity_paths(&self) -> Vec<ColumnPath> {
        self.topic.paths().into_iter().chain(self.key.clone()).collect()
    }

    /// Whether a record's topic, id, key and value are exactly what the row's columns hold.
    pub fn is_verbatim(&self) -> bool {
        let has_whole_columns =
            self.entity_paths().iter().chain([&self.payload]).all(ColumnPath::is_whole_column);
        has_whole_columns
            && !self.transforms.renames_topics()
            && !self.transforms.changes_records()
            && !self.layout.is_typed()
            && !self.layout.tombstone_on_empty
    }
}
