//! Parses a connector file, reads its top-level keys, and assembles its sections into a connector.

use std::path::Path;

use outfall_core::capture::derived::{IdForm, IdKind, SchemaSettings};
use outfall_core::capture::side_topic::SideTopic;
use outfall_core::capture::{OutboxConfig, TableConfig};
use outfall_core::fault::Fault;
use outfall_core::text::printable;
use toml::de::DeTable;

use super::aws::read_aws;
use super::kafka::{KafkaSection, read_kafka};
use super::messages::read_messages;
use super::outbox::read_outbox;
use super::postgres::read_postgres;
use super::record_format::read_types;
use super::routing::read_routing;
use super::side_topics::{Surroundings, read_heartbeat, read_transactions};
use super::table::read_table;
use crate::config::connector::{CheckpointLocation, Connector, ConnectorOrigin, Heartbeat};
use crate::config::defaults::{
    DEFAULT_CONNECTOR_NAME, DEFAULT_DEAD_LETTER_LIMIT, default_checkpoint_topic, default_slot,
    default_table_prefix,
};
use crate::config::environment::Environment;
use crate::config::section::{Document, Field, Section};
use crate::contracts;
use crate::contracts::live::LiveContracts;
use crate::contracts::reread::ContractSource;
use crate::registry::DerivedSchemas;
use crate::support::credentials::aws;

const MAX_DEAD_LETTER_LIMIT: i32 = 10_000_000;
const MAX_NAME_BYTES: usize = 200;

/// The result of loading one connector file or Debezium config.
pub struct Loaded {
    /// What messages call the file.
    pub file: String,
    /// As much of the connector as could be read. It may be run only if there are no problems.
    pub connector: Option<Connector>,
    pub problems: Vec<Fault>,
    /// For a Debezium config, the option that each of `problems` is about, in the same order.
    pub problem_options: Vec<String>,
}

/// Parses the text of the file at `path`. Without a `name` key, the connector is named after the file.
pub fn parse(text: &str, path: &Path, environment: &Environment<'_>) -> Loaded {
    let file = printable(path.as_os_str().as_encoded_bytes());
    let file_stem = path.file_stem().map(|stem| stem.to_string_lossy().into_owned());
    let document = Document { file: &file, text, origins: &[], environment, problems: Default::default() };
    parse_document(&document, path, file_stem)
}

/// Parses a text that was translated from a Debezium config. See [`Document::origins`].
pub fn parse_translated(
    text: &str,
    file: &str,
    origins: &[(usize, String)],
    environment: &Environment<'_>,
) -> Loaded {
    parse_document(
        &Document { file, text, origins, environment, problems: Default::default() },
        Path::new(""),
        None,
    )
}

/// `path` is empty for a text that has no file of its own.
fn parse_document(document: &Document<'_>, path: &Path, file_stem: Option<String>) -> Loaded {
    let mut connector = match DeTable::parse(document.text) {
        Ok(table) => {
            let root = Section::new(document, String::new(), 0, table.get_ref());
            read_connector(document, root, file_stem)
        }
        Err(error) => {
            report_syntax_error(document, &error);
            None
        }
    };
    if let Some(connector) = &mut connector {
        let source = ContractSource {
            file: path.to_owned(),
            command_flags: connector.command_flags.clone(),
            outboxes: connector.outbox_sections().cloned().collect(),
            registry: connector.registry.clone(),
        };
        connector.live_contracts = LiveContracts::new(connector.contracts.clone(), source).into();
    }
    let mut found = document.problems.take();
    found.sort_by_key(|(offset, _)| *offset);
    let mut problems = Vec::new();
    let mut options = Vec::new();
    for (offset, fault) in found {
        problems.push(fault);
        options.push(document.origin(offset).unwrap_or_default().to_owned());
    }
    Loaded { file: document.file.to_owned(), connector, problems, problem_options: options }
}

fn report_syntax_error(document: &Document<'_>, error: &toml::de::Error) {
    let offset = error.span().map(|span| span.start);
    let mut cause = format!("this is not TOML: {}", printable(error.message().as_bytes()));
    // Text that was pasted from a web page can have spaces that look plain, but that TOML rejects.
    let line = offset.and_then(|offset| line_at(document.text, offset)).unwrap_or_default();
    if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        cause += " (the line contains a no-break space, or another space that is not ASCII)";
    }
    let fix = "Write each setting as key = \"value\", with straight quotes.";
    document.report(offset.unwrap_or(0), &cause, fix);
}

fn line_at(text: &str, offset: usize) -> Option<&str> {
    let lines_before = text.get(..offset)?.matches('\n').count();
    text.lines().nth(lines_before)
}

/// Reads every section before it gives up on any, so that all problems are reported together.
fn read_connector<'a>(
    document: &'a Document<'a>,
    mut root: Section<'a>,
    file_stem: Option<String>,
) -> Option<Connector> {
    let environment = document.environment;
    let name_field = root.get("name");
    let is_translated = !document.origins.is_empty();
    let has_explicit_name = name_field.is_some() || is_translated || environment.is_from_api;
    let name = read_name(document, name_field, file_stem);

    if let Some(field) = root.get("refused") {
        field.report(
            "lists options of the Debezium config that this file has no equivalent for",
            "Delete this file, and plan again as the comments above the key say. Remove the key only if you have added the equivalents.",
        );
    }

    let aws = root.subsection("aws").map(read_aws).unwrap_or_default();
    let postgres = root
        .require("postgres", "[postgres] url = \"postgres://user@host/database\"")
        .and_then(|field| read_postgres(field.section()?, &name, environment, &aws));
    let kafka = read_or_inherit_kafka(document, &mut root, &name, &aws);
    let types = root.subsection("types").map(read_types).unwrap_or_default();
    let routing = root.subsection("routing").map(read_routing).unwrap_or_default();
    let mut sources = read_sources(
        &mut root,
        &name,
        Surroundings { prefix: &default_table_prefix(&name), routing: &routing, types },
    );
    let registry = root.subsection("registry").map(|section| contracts::config::registry(section, document));
    let contracts = root.get("contract").map(|field| {
        contracts::config::contracts(&field, document, &mut sources.outboxes_and_messages, registry.is_some())
            .contracts
    });
    let dead_letter_limit = root.subsection("dead_letters").and_then(read_dead_letter_limit);
    root.finish();
    let needs_registry = sources.tables.iter().any(TableConfig::needs_registry)
        || sources.outboxes_and_messages.iter().any(|outbox| outbox.layout.needs_registry())
        || sources.side_topics().any(SideTopic::needs_registry);
    if registry.as_ref().is_some_and(|registry| registry.id_form.kind != IdKind::Confluent) {
        sources.schema_settings().for_each(|settings| settings.requires_records = true);
    }
    if needs_registry && registry.is_none() {
        let cause = "a `key_format` or a `payload_format` needs a schema registry, and the file names none";
        document.report(0, cause, "Add a [registry] section with its `url`.");
    }
    if contracts.is_some() && registry.as_ref().is_some_and(|registry| registry.id_form != IdForm::default())
    {
        let cause =
            "a [[contract]] is always in Confluent's wire format, so `registry.ids` must be \"confluent\"";
        document.report(
            0,
            cause,
            "Remove `ids` and `id_place`, or give the contracts a connector of their own.",
        );
    }
    let derived_schemas = registry.as_ref().filter(|_| needs_registry).map(DerivedSchemas::new);

    let KafkaSection { settings: mut kafka, checkpoints } = kafka?;
    let mut postgres = postgres?;
    let outbox_topics = sources.outboxes_and_messages.iter().map(OutboxConfig::topic_template);
    kafka.event_topics = outbox_topics
        .chain(sources.tables.iter().filter(|table| !table.has_signals).map(TableConfig::topic_template))
        .cloned()
        .collect();
    kafka.event_topics.extend(sources.transactions.iter().flat_map(SideTopic::final_topic));
    let mut outboxes = sources.outboxes_and_messages;
    let messages = outboxes.split_off(sources.outbox_count);
    postgres.wants_updates = outboxes.iter().any(|outbox| outbox.stops_at_update);
    let (outbox_patterns, outboxes) =
        outboxes.into_iter().partition(|outbox| outbox.target.selector.is_some());
    let (table_patterns, tables) =
        sources.tables.into_iter().partition(|table| table.target.selector.is_some());

    let has_default_slot = postgres.slot == default_slot(&name);
    let has_default_checkpoint_topic =
        checkpoints == CheckpointLocation::Kafka && kafka.checkpoint_topic == default_checkpoint_topic(&name);
    let origin = ConnectorOrigin {
        is_named_by_file: !has_explicit_name && has_default_slot,
        survives_rename: !has_default_slot && !has_default_checkpoint_topic,
        is_from_api: environment.is_from_api,
    };
    Some(Connector {
        name,
        file: document.file.to_owned(),
        command_flags: environment.defaults.command_flags.clone(),
        edition: Default::default(),
        origin,
        postgres,
        kafka,
        checkpoints,
        outboxes,
        outbox_patterns,
        tables,
        table_patterns,
        absent_tables: Vec::new(),
        selection: Default::default(),
        messages,
        heartbeat: sources.heartbeat,
        transactions: sources.transactions,
        routing,
        registry,
        derived_schemas,
        contracts: contracts.unwrap_or_default(),
        live_contracts: Default::default(),
        dead_letter_limit: dead_letter_limit.unwrap_or(DEFAULT_DEAD_LETTER_LIMIT) as u64,
        translation_warnings: Vec::new(),
        option_names: Default::default(),
        masked_options: Default::default(),
    })
}

fn read_name(document: &Document<'_>, field: Option<Field<'_>>, file_stem: Option<String>) -> String {
    let name = match field {
        Some(field) => field.text(),
        None => file_stem,
    };
    let name = name.unwrap_or_else(|| DEFAULT_CONNECTOR_NAME.into());
    if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        let cause =
            format!("the connector's name is longer than {MAX_NAME_BYTES} bytes, or has a control character");
        document.report(0, &cause, "Set `name` to a short, printable name.");
    }
    name
}

/// Reads `[kafka]`. The section may be left out if the worker has brokers.
fn read_or_inherit_kafka(
    document: &Document<'_>,
    root: &mut Section<'_>,
    name: &str,
    aws: &aws::Settings,
) -> Option<KafkaSection> {
    let environment = document.environment;
    if environment.defaults.cluster.is_none() {
        let field = root.require("kafka", "[kafka] brokers = \"host:9092\"")?;
        return read_kafka(field.section()?, name, environment, aws);
    }
    match root.get("kafka") {
        Some(field) => read_kafka(field.section()?, name, environment, aws),
        None => {
            read_kafka(Section::new(document, "kafka.".into(), 0, &DeTable::new()), name, environment, aws)
        }
    }
}

/// The sections of a file that produce records.
struct SourceSections {
    /// The outboxes and then the messages. They are in one list because a contract can apply to either.
    outboxes_and_messages: Vec<OutboxConfig>,
    outbox_count: usize,
    tables: Vec<TableConfig>,
    heartbeat: Option<Heartbeat>,
    transactions: Option<SideTopic>,
}

impl SourceSections {
    fn side_topics(&self) -> impl Iterator<Item = &SideTopic> {
        self.heartbeat.iter().map(|heartbeat| &heartbeat.topic).chain(&self.transactions)
    }

    /// The settings of the sections whose key or value can be an optional struct.
    fn schema_settings(&mut self) -> impl Iterator<Item = &mut SchemaSettings> {
        let outboxes = self.outboxes_and_messages.iter_mut().map(|outbox| match &mut outbox.messages.copy {
            Some(copy) => &mut copy.0.schemas,
            None => &mut outbox.layout.schemas,
        });
        outboxes.chain(self.tables.iter_mut().map(|table| &mut table.schemas))
    }
}

fn read_sources(root: &mut Section<'_>, name: &str, surroundings: Surroundings<'_>) -> SourceSections {
    let Surroundings { routing, types, .. } = surroundings;
    let mut items_of = |key| root.get(key).iter().flat_map(Field::items).collect::<Vec<_>>();
    let outbox_fields = items_of("outbox");
    let table_fields = items_of("table");
    let message_fields = items_of("messages");
    if outbox_fields.is_empty() && table_fields.is_empty() && message_fields.is_empty() {
        // The key has been taken, so this reports it as missing even if it was an empty array.
        root.require("outbox", "[[outbox]] table = \"public.outbox\"");
    }

    let mut outboxes = Vec::new();
    for section in outbox_fields.iter().filter_map(Field::section) {
        outboxes.extend(read_outbox(section, routing, types));
    }
    let mut tables = Vec::new();
    for section in table_fields.iter().filter_map(Field::section) {
        tables.extend(read_table(section, name, routing, types));
    }
    let mut messages = Vec::new();
    for section in message_fields.iter().filter_map(Field::section) {
        messages.extend(read_messages(section, surroundings, &messages));
    }
    let outbox_count = outboxes.len();
    outboxes.append(&mut messages);
    let heartbeat = root.subsection("heartbeat").map(|section| read_heartbeat(section, surroundings));
    let transactions =
        root.subsection("transactions").map(|section| read_transactions(section, surroundings));
    for table in &mut tables {
        table.has_transaction_block = transactions.is_some();
    }
    SourceSections { outboxes_and_messages: outboxes, outbox_count, tables, heartbeat, transactions }
}

fn read_dead_letter_limit(mut section: Section<'_>) -> Option<i32> {
    let limit = section.get("limit").and_then(|field| field.count(MAX_DEAD_LETTER_LIMIT));
    section.finish();
    limit
}
