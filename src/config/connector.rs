//! The settings of one connector, as the rest of Outfall uses them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outfall_contract::Contracts;
use outfall_core::capture::derived::SchemaIds;
use outfall_core::capture::side_topic::SideTopic;
use outfall_core::capture::{
    BadRow, ChangeEncoder, ConnectorId, DefaultTimestamp, OldRows, OutboxConfig, Pattern, Routing,
    SourceTarget, TableConfig, Template, refused_record_fault, row_fault,
};
use outfall_core::checkpoint::{Checkpoint, SlotIdentity};
use outfall_core::description::Sections;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};

use super::edition::Edition;
use super::table_selection::TableSelection;
use crate::contracts::live::LiveContracts;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::kafka::{self, Failure};
use crate::{postgres, registry};

const NEEDS_FILE: &str = " Keys in backticks and sections belong to a connector file, which `outfall migrate plan` writes from this config.";

/// A connector file that has been read and checked.
///
/// A section with patterns stands for tables that only the database can list. [`crate::pipeline::resolve`]
/// returns a *resolved* connector, in which those tables have been added to `outboxes` and `tables`.
#[derive(Clone, Debug)]
pub struct Connector {
    pub name: String,
    /// What messages call the connector's file or config.
    pub file: String,
    /// What a suggested command needs besides the file. See [`super::WorkerDefaults::command_flags`].
    pub command_flags: String,
    pub edition: Edition,
    pub origin: ConnectorOrigin,
    pub postgres: postgres::Settings,
    pub kafka: kafka::Settings,
    pub checkpoints: CheckpointLocation,
    /// The outboxes that the file names. A resolved connector also has those that match a pattern.
    pub outboxes: Vec<OutboxConfig>,
    /// The `[[outbox]]` sections that have patterns.
    pub outbox_patterns: Vec<OutboxConfig>,
    /// The ordinary tables that the file names. A resolved connector also has those that match a pattern.
    pub tables: Vec<TableConfig>,
    /// The `[[table]]` sections that have patterns.
    pub table_patterns: Vec<TableConfig>,
    /// The sections that name a table which is not a source at present, because it has been dropped or cannot join yet.
    /// Only a resolved connector has any, and they are not in its `tables`.
    pub absent_tables: Vec<TableConfig>,
    /// Empty unless the connector is resolved.
    pub selection: Arc<TableSelection>,
    /// The `[[messages]]` sections. The table name in each target is the prefix of its WAL messages.
    pub messages: Vec<OutboxConfig>,
    pub heartbeat: Option<Heartbeat>,
    /// The topic that marks where each transaction begins and ends.
    pub transactions: Option<SideTopic>,
    pub routing: Routing,
    pub registry: Option<registry::Settings>,
    /// The contracts as they were when the file was loaded.
    pub contracts: Contracts,
    /// `None` unless a source has a format whose schemas the registry keeps.
    pub derived_schemas: Option<registry::DerivedSchemas>,
    /// The contracts with which events are encoded. A run keeps them up to date with their files.
    pub live_contracts: Arc<LiveContracts>,
    /// The maximum number of events that may wait as dead letters.
    pub dead_letter_limit: u64,
    /// The warnings from translating a Debezium config. They are shown at each start and by `outfall check`.
    pub translation_warnings: Vec<String>,
    /// For a Debezium config, the option that each key of a connector file stands for. Empty for a TOML file.
    pub option_names: BTreeMap<String, String>,
    /// The options of a Debezium config with their secrets masked, for the API. Empty for a TOML file.
    pub masked_options: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Heartbeat {
    pub interval: Duration,
    pub topic: SideTopic,
}

/// Where a connector's identity comes from. This decides which edits can change the identity by accident.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectorOrigin {
    /// The file sets neither `name` nor a slot of its own, so renaming the file changes the connector's slot.
    pub is_named_by_file: bool,
    /// Neither the slot nor the checkpoint's location is derived from the name, so a renamed connector finds both.
    pub survives_rename: bool,
    /// The connector was created through the Kafka Connect API, and has no file.
    pub is_from_api: bool,
}

/// Where a connector stores its checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointLocation {
    Kafka,
    Postgres,
}

/// One source of events: an outbox, an ordinary table or a prefix of WAL messages.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Outbox(&'a OutboxConfig),
    Table(&'a TableConfig),
    Messages(&'a OutboxConfig),
}

impl<'a> Source<'a> {
    pub fn target(self) -> &'a SourceTarget {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => &outbox.target,
            Source::Table(table_config) => &table_config.target,
        }
    }

    pub fn topics(self) -> &'a Template {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => outbox.topic_template(),
            Source::Table(table_config) => table_config.topic_template(),
        }
    }

    /// Whether the section has `on_error = "dead-letter"`.
    pub fn keeps_bad_rows(self) -> bool {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => outbox.keeps_bad_rows,
            Source::Table(table_config) => table_config.keeps_bad_rows,
        }
    }

    pub fn old_rows(self) -> OldRows {
        match self {
            Source::Outbox(outbox) => outbox.old_rows,
            Source::Table(table_config) => table_config.old_rows,
            Source::Messages(_) => OldRows::Leave,
        }
    }

    /// Returns the SQL condition of `backfill_where`.
    pub fn backfill_where(self) -> Option<&'a str> {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => outbox.backfill_where.as_deref(),
            Source::Table(table_config) => table_config.backfill_where.as_deref(),
        }
    }

    /// Returns the settings of an outbox or of WAL messages, or `None` for an ordinary table.
    pub fn outbox(self) -> Option<&'a OutboxConfig> {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => Some(outbox),
            Source::Table(_) => None,
        }
    }

    /// Returns the settings of an ordinary table.
    pub fn table(self) -> Option<&'a TableConfig> {
        match self {
            Source::Table(section) => Some(section),
            Source::Outbox(_) | Source::Messages(_) => None,
        }
    }
}

impl Sections for Connector {
    fn section_of(&self, table: &TableName) -> Option<&TableConfig> {
        self.source(self.table_source(table)?).table()
    }
}

impl Connector {
    pub fn has_signal_table(&self) -> bool {
        self.tables
            .iter()
            .chain(&self.table_patterns)
            .chain(&self.absent_tables)
            .any(|section| section.has_signals)
    }

    /// Gives `encoder` the ids of its schemas, without which it cannot write a record. This may wait for the registry.
    pub fn give_schema_ids(&self, encoder: &ChangeEncoder) -> Result<(), Fault> {
        self.derived_schemas.as_ref().map_or(Ok(()), |schemas| encoder.get_schema_ids(schemas))
    }

    /// Lets an encoder ask the registry for the id of each schema that it meets.
    pub fn schema_ids(&self) -> Option<Arc<dyn SchemaIds>> {
        Some(Arc::new(self.derived_schemas.clone()?))
    }

    /// Returns the topics of `[heartbeat]` and `[transactions]`.
    pub fn side_topics(&self) -> impl Iterator<Item = Template> {
        let heartbeat = self.heartbeat.iter().map(|heartbeat| &heartbeat.topic);
        heartbeat.chain(&self.transactions).flat_map(SideTopic::final_topic)
    }

    /// Completes the commands in the fault's fix, so that they can be pasted into a shell.
    pub fn complete_fix(&self, fault: Fault) -> Fault {
        let has_only_messages =
            self.outboxes.is_empty() && self.outbox_patterns.is_empty() && !self.has_tables();
        let fault = if has_only_messages { fault.without_tables() } else { fault };
        fault.for_command_line(&self.file, &self.command_flags)
    }

    /// Words `fault` for the user, who knows the connector's file, or else only the options of a Debezium config.
    pub fn explain(&self, fault: Fault) -> Fault {
        let mut fault = self.complete_fix(fault);
        for (key, option) in &self.option_names {
            for text in [&mut fault.cause, &mut fault.fix] {
                *text = text.replace(&format!("`{key}`"), &format!("\"{option}\""));
            }
        }
        let is_key =
            |text: &str| text.contains(" = ") || text.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        let names_key = fault.fix.contains("[[") || fault.fix.split('`').skip(1).step_by(2).any(is_key);
        if names_key && !self.option_names.is_empty() && !fault.fix.contains(NEEDS_FILE) {
            fault.fix += NEEDS_FILE;
        }
        fault
    }

    /// The limit on a row's size for a connector that stores dead letters, which hold the whole row.
    pub const MAX_DEAD_LETTER_ROW_BYTES: usize = 256 << 20;
    /// The limit on a row's size for any other connector.
    const MAX_ROW_BYTES: usize = 32 << 20;

    /// Returns the size of the largest row that is read into memory.
    ///
    /// The limit always leaves room for the largest event that Kafka may be sent. That row can be twice as
    /// large as its event, because Postgres sends bytea as hex, and it has other columns too.
    pub fn max_row_bytes(&self, checkpoint: &Checkpoint) -> usize {
        let largest_publishable_row = 2 * self.kafka.max_event_bytes() + (1 << 20);
        let stores_dead_letters = checkpoint.dead_letter_writes.is_some();
        let limit = if stores_dead_letters { Self::MAX_DEAD_LETTER_ROW_BYTES } else { Self::MAX_ROW_BYTES };
        limit.max(largest_publishable_row)
    }

    /// Identifies the connector by the place of its checkpoint, which no other connector can share. `database` is the
    /// checkpoint's source.
    pub fn id(&self, database: &SlotIdentity) -> ConnectorId {
        match self.checkpoints {
            CheckpointLocation::Kafka => ConnectorId::new(&[&self.kafka.checkpoint_topic]),
            CheckpointLocation::Postgres => ConnectorId::new(&[&database.system_id, &self.postgres.slot]),
        }
    }

    /// Returns the warnings about the connector's settings, such as a login that is not encrypted.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let mut warnings = Vec::new();
        warnings.extend(self.postgres.conninfo.warning());
        warnings.extend(kafka::security::warnings(&self.kafka));
        warnings.extend(self.registry.as_ref().and_then(registry::Settings::warning));
        warnings.extend(self.translation_warnings.iter().cloned());
        warnings.into_iter()
    }

    /// Returns the connector as its file has it, without the tables that a database has added or taken away.
    pub fn unresolved(&self) -> Connector {
        let mut connector = self.clone();
        connector.outboxes.retain(|outbox| outbox.target.selector.is_none());
        connector.tables.retain(|section| section.target.selector.is_none());
        connector.tables.append(&mut connector.absent_tables);
        connector.selection = Arc::default();
        connector
    }

    /// Returns a warning for each selected table that is not published. Only a resolved connector has any.
    pub fn table_warnings(&self) -> impl Iterator<Item = String> {
        let waiting = self.selection.waiting.iter().filter_map(|(table, _)| {
            let name = self.selection.tables.get(&table.oid)?;
            Some(format!(
                "the table {name} is not captured yet, and the other sources go on: {}",
                table.cause
            ))
        });
        self.selection
            .warnings
            .iter()
            .cloned()
            .chain(waiting)
            .map(|text| text.replace(Fault::FILE, &self.file))
    }

    /// Returns the `[[table]]` sections as the file has them, so each pattern comes once.
    pub fn table_sections(&self) -> impl Iterator<Item = &TableConfig> {
        let named = self.tables.iter().filter(|section| section.target.selector.is_none());
        named.chain(&self.absent_tables).chain(&self.table_patterns)
    }

    /// Returns the patterns in `except` of every `[[table]]` section.
    pub fn except_patterns(&self) -> impl Iterator<Item = &Pattern> {
        let selectors = self.table_patterns.iter().filter_map(|section| section.target.selector.as_ref());
        selectors.flat_map(|selector| &selector.none_of)
    }

    /// Whether `except` leaves out an ordinary table of this name, and no other section selects it.
    pub fn excludes(&self, table: &TableName) -> bool {
        self.except_patterns().any(|pattern| pattern.matches_table(table))
            && self.table_source(table).is_none()
    }

    /// Returns whether any section has `on_error = "dead-letter"`.
    pub fn keeps_bad_rows(&self) -> bool {
        let mut tables = self.tables.iter().chain(&self.table_patterns);
        self.outbox_sections().any(|outbox| outbox.keeps_bad_rows) || tables.any(|table| table.keeps_bad_rows)
    }

    /// Returns the `[[outbox]]` and `[[messages]]` sections as the file has them, so each pattern comes once.
    pub fn outbox_sections(&self) -> impl Iterator<Item = &OutboxConfig> {
        let named_outboxes = self.outboxes.iter().filter(|outbox| outbox.target.selector.is_none());
        named_outboxes.chain(&self.outbox_patterns).chain(&self.messages)
    }

    /// Returns whether any record takes its timestamp from a column or a commit, and not from the clock.
    pub fn has_own_timestamps(&self) -> bool {
        let outbox_has_own = self.outbox_sections().any(|outbox| {
            outbox.layout.timestamp.is_some() || outbox.layout.default_timestamp == DefaultTimestamp::Commit
        });
        let mut tables = self.table_sections();
        outbox_has_own || tables.any(|table| table.default_timestamp == DefaultTimestamp::Commit)
    }

    pub fn has_patterns(&self) -> bool {
        !self.outbox_patterns.is_empty() || !self.table_patterns.is_empty()
    }

    pub fn has_tables(&self) -> bool {
        !self.tables.is_empty() || !self.table_patterns.is_empty() || !self.absent_tables.is_empty()
    }

    /// Returns the sources that a checkpoint tracks. A source's number is its index in this sequence.
    pub fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        let outboxes = self.outboxes.iter().map(Source::Outbox);
        let tables = self.tables.iter().map(Source::Table);
        let messages = self.messages.iter().map(Source::Messages);
        outboxes.chain(tables).chain(messages)
    }

    /// Returns the source with this number. The numbers after the last source stand for `table_patterns`, and then
    /// for `absent_tables`.
    pub fn source(&self, number: usize) -> Source<'_> {
        let first_message = self.outboxes.len() + self.tables.len();
        let first_pattern = self.first_table_pattern();
        let first_absent = first_pattern + self.table_patterns.len();
        if number < self.outboxes.len() {
            Source::Outbox(&self.outboxes[number])
        } else if number < first_message {
            Source::Table(&self.tables[number - self.outboxes.len()])
        } else if number < first_pattern {
            Source::Messages(&self.messages[number - first_message])
        } else if number < first_absent {
            Source::Table(&self.table_patterns[number - first_pattern])
        } else {
            Source::Table(&self.absent_tables[number - first_absent])
        }
    }

    /// Returns the number that [`Connector::source`] gives to the first of `table_patterns`.
    pub fn first_table_pattern(&self) -> usize {
        self.outboxes.len() + self.tables.len() + self.messages.len()
    }

    /// Returns the number of the `[[table]]` section that names `table`, or else of the first pattern that matches it.
    pub fn table_source(&self, table: &TableName) -> Option<usize> {
        let mut named = self.tables.iter().take_while(|section| section.target.selector.is_none());
        if let Some(index) = named.position(|section| section.target.is_named(table)) {
            return Some(self.outboxes.len() + index);
        }
        if let Some(index) = self.absent_tables.iter().position(|section| section.target.is_named(table)) {
            return Some(self.first_table_pattern() + self.table_patterns.len() + index);
        }
        let pattern = self.table_patterns.iter().position(|section| section.target.selects(table))?;
        Some(self.first_table_pattern() + pattern)
    }

    /// Fails if the connector has no outbox table. `command` is the name of the command that needs one.
    pub fn require_outbox(&self, command: &str) -> Result<(), Fault> {
        if !self.outboxes.is_empty() {
            return Ok(());
        }
        let fix = if self.has_tables() {
            format!(
                "To publish the rows of a [[table]] again, run `outfall resync {} --table T`.",
                Fault::FILE
            )
        } else {
            "WAL messages leave no row behind. If you need this command, write events to an [[outbox]]."
                .into()
        };
        let cause = format!("`outfall {command}` needs an outbox table, and this connector has none");
        Err(Fault::new(Code::File, cause, fix))
    }

    pub fn dead_letter_filter(&self) -> DeadLetterFilter {
        DeadLetterFilter {
            keeps_bad_rows: self.sources().map(Source::keeps_bad_rows).collect(),
            max_event_bytes: self.kafka.max_event_bytes(),
            limit: self.dead_letter_limit,
            ..DeadLetterFilter::default()
        }
    }

    /// Returns the fault to report for a failure to publish, when the caller will not try to recover from it.
    pub fn fault_for(&self, failure: Failure) -> Fault {
        match failure {
            Failure::Fault(fault) => fault,
            Failure::Event { position, why, fix, .. } if position.is_boundary() => Fault::new(
                Code::BadEvent,
                format!("a record of [transactions] cannot be published: {why}"),
                fix,
            ),
            Failure::Event { outbox, id, position, why, fix, .. } => match self.source(outbox) {
                Source::Table(table_config) => {
                    let fault =
                        refused_record_fault(&table_config.target, id.as_deref(), &why, position, fix);
                    let may_keep =
                        id.is_some() && table_config.keys.is_empty() && !table_config.keeps_bad_rows;
                    if may_keep { row_fault::offering_dead_letter(fault) } else { fault }
                }
                source => BadRow(why).fault(source.target(), id.as_deref(), position, fix),
            },
            Failure::Batch { .. } => Fault::new(
                Code::KafkaUnavailable,
                "Kafka refused a batch as too large",
                "Lower \"batch.size\" in [kafka.properties].",
            ),
        }
    }
}
