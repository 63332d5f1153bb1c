//! A connector's settings.

use std::collections::BTreeMap;

use outfall_contract::Contracts;
use outfall_core::capture::{
    BadRow, ChangeEncoder, DefaultTimestamp, OldRows, OutboxConfig, Routing, SourceTarget, TableConfig,
    Template,
};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};

use crate::dead_letters::filter::DeadLetterFilter;
use crate::kafka::{self, Failure};
use crate::postgres::{self, catalog};
use crate::registry;

/// A connector file, read and checked.
#[derive(Clone, Debug)]
pub struct Connector {
    pub name: String,
    /// Where it came from, for messages.
    pub file: String,
    pub origin: ConnectorOrigin,
    pub postgres: postgres::Settings,
    pub kafka: kafka::Settings,
    pub checkpoints: CheckpointPlace,
    /// Until [`super::resolve`] has been at it, only those that are named.
    pub outboxes: Vec<OutboxConfig>,
    /// The sections that stand for every table that matches.
    pub outbox_patterns: Vec<OutboxConfig>,
    /// The same two, for ordinary tables.
    pub tables: Vec<TableConfig>,
    pub table_patterns: Vec<TableConfig>,
    /// The tables that those patterns match, and that Postgres cannot publish safely.
    pub passed_over: Vec<TableName>,
    /// The table of each is the prefix of its WAL messages.
    pub messages: Vec<OutboxConfig>,
    pub routing: Routing,
    pub registry: Option<registry::Settings>,
    pub contracts: Contracts,
    /// The most events that may wait as dead letters.
    pub dead_letter_limit: u64,
    /// About its file, for whoever starts or checks it.
    pub remarks: Vec<String>,
    /// Its file's options as the API may show them, if it has that form.
    pub shown: BTreeMap<String, String>,
}

/// Where a connector's identity comes from, which says what an edit can do to it by accident.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectorOrigin {
    /// It has no `name` and no `postgres.slot`, so renaming its file gives it another slot.
    pub is_named_by_file: bool,
    /// Neither its slot nor its checkpoint's place follows from its name.
    pub names_its_places: bool,
    pub is_from_api: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointPlace {
    Kafka,
    Postgres,
}

/// One source of events.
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
            Source::Table(captured) => &captured.target,
        }
    }

    pub fn topics(self) -> &'a Template {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => outbox.topics(),
            Source::Table(captured) => captured.topics(),
        }
    }

    pub fn old_rows(self) -> OldRows {
        match self {
            Source::Outbox(outbox) => outbox.old_rows,
            Source::Table(captured) => captured.old_rows,
            Source::Messages(_) => OldRows::Leave,
        }
    }

    /// Where its events are an outbox's, with a table or without.
    pub fn outbox(self) -> Option<&'a OutboxConfig> {
        match self {
            Source::Outbox(outbox) | Source::Messages(outbox) => Some(outbox),
            Source::Table(_) => None,
        }
    }
}

impl Connector {
    pub const MAX_KEPT_ROW_BYTES: usize = 256 << 20;

    /// A larger row is not read into memory. As text, bytea takes twice its size. A dead letter is
    /// kept whole, so a connector that keeps any reads more.
    pub fn max_row_bytes(&self, checkpoint: &Checkpoint) -> usize {
        (2 * self.kafka.max_event_bytes() + (1 << 20)).max(if checkpoint.letter_writes.is_some() {
            Self::MAX_KEPT_ROW_BYTES
        } else {
            32 << 20
        })
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let registry = self.registry.as_ref().and_then(registry::Settings::warning);
        self.postgres
            .conninfo
            .warning()
            .into_iter()
            .chain(kafka::security::warnings(&self.kafka))
            .chain(registry)
            .chain(self.remarks.clone())
    }

    /// Known only once it is resolved.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let explain = |table: &TableName| {
            let fault = catalog::replica_identity::lacking(&table.to_string());
            format!("a table that matches is not captured, since {fault} Or add it to `except`.")
        };
        self.passed_over.iter().map(explain)
    }

    pub fn keeps_bad_rows(&self) -> bool {
        self.sections().any(|outbox| outbox.keeps_bad_rows)
    }

    /// The `[[outbox]]` and `[[messages]]` sections of its file.
    pub fn sections(&self) -> impl Iterator<Item = &OutboxConfig> {
        self.outboxes
            .iter()
            .filter(|outbox| outbox.target.selector.is_none())
            .chain(&self.outbox_patterns)
            .chain(&self.messages)
    }

    /// Whether any record has another timestamp than the time of its publishing.
    pub fn has_own_timestamps(&self) -> bool {
        let mut tables = self.tables.iter().chain(&self.table_patterns);
        self.sections().any(|it| {
            it.layout.timestamp.is_some() || it.layout.default_timestamp == DefaultTimestamp::Commit
        }) || tables.any(|it| it.default_timestamp == DefaultTimestamp::Commit)
    }

    pub fn has_patterns(&self) -> bool {
        !self.outbox_patterns.is_empty() || !self.table_patterns.is_empty()
    }

    pub fn has_tables(&self) -> bool {
        !self.tables.is_empty() || !self.table_patterns.is_empty()
    }

    /// Those that a checkpoint tracks. A source's number is its place here, and the tables' patterns count on from the last.
    pub fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        let tables = self.outboxes.iter().map(Source::Outbox).chain(self.tables.iter().map(Source::Table));
        tables.chain(self.messages.iter().map(Source::Messages))
    }

    pub fn source(&self, source: usize) -> Source<'_> {
        let mut all = self.sources().chain(self.table_patterns.iter().map(Source::Table));
        all.nth(source).expect("a source's number comes from its connector")
    }

    /// For a command that works on the rows of an outbox.
    pub fn require_outbox(&self, command: &str) -> Result<(), Fault> {
        if !self.outboxes.is_empty() {
            return Ok(());
        }
        let fix = match self.has_tables() {
            true => format!(
                "To publish the rows of a [[table]] again, run `outfall recover {} --from-table`.",
                Fault::FILE
            ),
            false => {
                "WAL messages leave no row behind. Where that matters, write events to an [[outbox]].".into()
            }
        };
        Err(Fault::new(
            Code::File,
            format!("`outfall {command}` needs an outbox table, and this connector has none"),
            fix,
        ))
    }

    pub fn dead_letter_filter(&self) -> DeadLetterFilter {
        DeadLetterFilter {
            keeps_bad_rows: self
                .sources()
                .map(|feed| feed.outbox().is_some_and(|it| it.keeps_bad_rows))
                .collect(),
            max_event_bytes: self.kafka.max_event_bytes(),
            limit: self.dead_letter_limit,
            ..DeadLetterFilter::default()
        }
    }

    /// The fault that `failure` amounts to, if it is taken as final.
    pub fn explain(&self, failure: Failure) -> Fault {
        match failure {
            Failure::Fault(fault) => fault,
            Failure::Event { outbox, id, position, why, fix, .. } => match self.source(outbox) {
                Source::Table(captured) => ChangeEncoder::fault(&captured.target, &why, position, fix),
                feed => BadRow(why).fault(feed.target(), id.as_deref(), position, fix),
            },
            Failure::Batch { .. } => Fault::new(
                Code::KafkaUnavailable,
                "Kafka refused a batch as too large",
                "Lower \"batch.size\" in [kafka.properties].",
            ),
        }
    }
}
