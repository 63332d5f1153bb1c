//! Reads what Postgres's catalog says about a connector's server, tables and publications.

use std::collections::BTreeSet;
use std::ops::Range;

use outfall_core::capture::Trust;
use outfall_core::checkpoint::{Signing, TrackedTable};
use outfall_core::event::{Lsn, Operation};
use outfall_core::fault::{Class, Code, Fault};

use super::validate_tables::{self, OptionalColumn};
use crate::config::Connector;
use crate::postgres::catalog::publication::{self, PublicationSpec, PublicationState};
use crate::postgres::catalog::slot;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Server, Session, Settings};
use crate::wal_messages::signature::Keys;
use crate::wal_messages::{self, content};

/// The database as one connector needs to know it, at one moment.
///
/// A connector numbers its sources in this order: outboxes, ordinary tables, WAL message prefixes.
pub struct Catalog {
    pub server: Server,
    /// The table of each outbox. A table that does not exist is left out, and is named in `problems`.
    pub outbox_tables: Vec<Table>,
    /// The table of each `[[table]]` section, with the same exception.
    pub ordinary_tables: Vec<Table>,
    /// The source index of each table in [`Catalog::all_tables`]. If no table is missing, this is 0, 1, 2...
    pub source_indexes: Vec<usize>,
    /// One entry for each `[[messages]]` section.
    messages: Vec<TrackedTable>,
    /// The operations that any `[[table]]` section publishes.
    operations: Vec<Operation>,
    /// Whether the outboxes and the ordinary tables use the same publication.
    has_one_publication: bool,
    /// The connector's main publication. `None` if it does not exist.
    pub publication: Option<PublicationState>,
    /// The separate publication for ordinary tables. `None` if it does not exist, or if they use the main one.
    pub table_publication: Option<PublicationState>,
    /// Everything that is wrong with the server, or that does not match the connector file.
    pub problems: Vec<Fault>,
    /// Those of `problems` that are about an outbox's column which may have been dropped. Rows that wait in the
    /// slot can still have that column.
    pub(super) dropped_column_problems: Vec<Fault>,
    /// For each of `tables`, its optional settings and whether it has their columns.
    pub(super) optional_columns: Vec<Vec<OptionalColumn>>,
    /// The schemas in which an outbox's pattern can match new tables.
    pub(super) pattern_schemas: Vec<String>,
    /// The keys that sign WAL messages. `None` if no section needs them, or if they could not be read.
    pub message_keys: Option<Keys>,
    pub(super) connector_name: String,
    /// The end of the WAL just after the tables and publications were read.
    pub read_at_lsn: Lsn,
}

impl Catalog {
    /// Reads the catalog. A mismatch with the connector file does not fail this, but goes into `problems`.
    pub async fn read(session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        let settings = &connector.postgres;
        let server = Server::read(session).await?;
        // A publication that is created while tables wait to join must suit those too.
        let waiting = connector.selection.waiting.iter().map(|(_, section)| section);
        let not_ready = connector.table_sections().filter(|section| section.waits_until_ready);
        let sections = Vec::from_iter(
            connector.tables.iter().chain(waiting.filter(|_| !connector.tables.is_empty())).chain(not_ready),
        );
        let is_published =
            |operation: &Operation| sections.iter().any(|table| table.operations.contains(operation));
        let operations = Operation::NAMES.into_iter().map(|(_, operation)| operation).filter(is_published);
        let mut catalog = Catalog {
            problems: server.problems(settings),
            server,
            outbox_tables: Vec::new(),
            ordinary_tables: Vec::new(),
            source_indexes: Vec::new(),
            messages: Vec::new(),
            operations: operations.collect(),
            has_one_publication: settings.publication == settings.table_publication,
            publication: None,
            table_publication: None,
            dropped_column_problems: Vec::new(),
            optional_columns: Vec::new(),
            pattern_schemas: Vec::new(),
            message_keys: None,
            connector_name: connector.name.clone(),
            read_at_lsn: Lsn::ZERO,
        };
        catalog.problems.extend(slot::two_phase_problem(session, settings).await?);
        catalog.read_tables(session, connector).await?;
        catalog.read_publications(session, settings).await?;
        catalog.problems.extend(catalog.publication_filter_problems(connector));
        catalog.read_at_lsn = Server::wal_end(session).await?;
        catalog.read_message_sources(session, connector).await?;
        Ok(catalog)
    }

    /// Reads the catalog, and fails with its first problem.
    pub async fn validated(session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        let catalog = Catalog::read(session, connector).await?;
        match catalog.problems.first() {
            Some(problem) => Err(problem.clone()),
            None => Ok(catalog),
        }
    }

    /// Like [`Catalog::validated`], but tolerates an outbox's dropped column. A run can then first publish the
    /// rows that still have that column.
    pub async fn for_stream(session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        let catalog = Catalog::read(session, connector).await?;
        match catalog.problems.iter().find(|problem| !catalog.dropped_column_problems.contains(problem)) {
            Some(problem) => Err(problem.clone()),
            None => Ok(catalog),
        }
    }

    async fn read_tables(&mut self, session: &Session, connector: &Connector) -> Result<(), Fault> {
        let selection = &connector.selection;
        self.problems.extend(selection.problems.iter().cloned());
        let sources =
            Vec::from_iter(connector.sources().take(connector.outboxes.len() + connector.tables.len()));
        let names =
            Vec::from_iter(sources.iter().map(|source| (&source.target().schema, &source.target().table)));
        let tables = Table::find_all(session, &names).await?;
        let is_root_chosen = validate_tables::is_root_chosen(session, connector).await?;
        let mut oids = BTreeSet::new();
        for (index, (source, table)) in sources.into_iter().zip(tables).enumerate() {
            let table = match table {
                Ok(table) => table,
                Err(fault) => {
                    self.problems.push(fault);
                    continue;
                }
            };
            // The selection has judged the table that had the name then. Its successor may be an excluded one.
            let was_judged = selection.tables.is_empty() || selection.tables.contains_key(&table.oid);
            if source.table().is_some() && !was_judged {
                let cause = format!("another table has just taken the name {}", table.name);
                self.problems.push(Fault::new(
                    Code::Fenced,
                    cause,
                    "Try again. A connector does so by itself.",
                ));
            }
            if !oids.insert(table.oid) {
                let cause = format!("two sections name {}", table.name);
                self.problems.push(Fault::new(Code::Table, cause, "Remove one of them."));
            }
            self.problems.extend(validate_tables::problems(connector, index, &table, is_root_chosen));
            self.source_indexes.push(index);
            if source.outbox().is_some() {
                self.add_outbox(connector, index, table);
            } else {
                self.ordinary_tables.push(table);
            }
        }
        // Once a connector has run, its ordinary tables may all be gone for a time.
        let may_wait =
            selection.memory.has_checkpoint || connector.table_sections().any(|it| it.waits_until_ready);
        if connector.sources().next().is_none() && !may_wait {
            self.problems.push(Fault::new(
                Code::Table,
                "no table matches the connector's patterns",
                "A pattern must match the whole of schema.table, and a [[table]] needs a replica identity.",
            ));
        }
        Ok(())
    }

    fn add_outbox(&mut self, connector: &Connector, source: usize, table: Table) {
        if table.column_history.has_dropped_columns() {
            self.dropped_column_problems.extend(validate_tables::column_problems(connector, source, &table));
        }
        self.optional_columns.push(validate_tables::optional_columns(connector, source, &table));
        let selector = connector.outboxes[source].target.selector.as_ref();
        if selector.is_some_and(|selector| selector.may_match_several_tables())
            && !self.pattern_schemas.contains(&table.name.schema)
        {
            self.pattern_schemas.push(table.name.schema.clone());
        }
        self.outbox_tables.push(table);
    }

    async fn read_publications(&mut self, session: &Session, settings: &Settings) -> Result<(), Fault> {
        let mut states = Vec::new();
        let mut problems = Vec::new();
        for spec in self.publication_specs(settings) {
            let state = publication::read(session, settings, &spec).await?;
            if !spec.tables.is_empty()
                && let Some(state) = &state
            {
                problems.extend(state.problems(&spec));
            }
            states.push(state);
        }
        self.problems.extend(problems);
        let mut states = states.into_iter();
        self.publication = states.next().flatten();
        self.table_publication = states.next().flatten();
        Ok(())
    }

    /// Reads the publications again, after Outfall has changed them. It fails if they no longer suit the tables.
    pub async fn read_publications_again(
        &mut self,
        session: &Session,
        settings: &Settings,
    ) -> Result<(), Fault> {
        let known_problems = self.problems.len();
        self.read_publications(session, settings).await?;
        self.problems.drain(known_problems..).next().map_or(Ok(()), Err)
    }

    async fn read_message_sources(&mut self, session: &Session, connector: &Connector) -> Result<(), Fault> {
        if connector.messages.iter().any(|section| section.trust != Some(Trust::EveryRole)) {
            match wal_messages::keys::read(session).await {
                Ok(keys) => self.message_keys = Some(keys),
                Err(fault) if fault.class == Class::NeedsPerson => self.problems.push(fault),
                Err(fault) => return Err(fault),
            }
        }
        for section in &connector.messages {
            let keys = self.message_keys.as_ref().filter(|_| section.trust != Some(Trust::EveryRole));
            self.messages.push(TrackedTable {
                signing: keys.map(|keys| Signing { from: self.read_at_lsn, key_id: keys.id() }),
                ..TrackedTable::new(content::shape(section).table, TrackedTable::MESSAGES_OID, 0)
            });
        }
        Ok(())
    }

    /// Returns the outboxes' tables, and then the ordinary tables.
    pub fn all_tables(&self) -> impl Iterator<Item = &Table> {
        self.outbox_tables.iter().chain(&self.ordinary_tables)
    }

    /// Returns each ordinary table with the index of its source.
    pub fn ordinary_sources(&self) -> impl Iterator<Item = (usize, &Table)> {
        self.source_indexes[self.outbox_tables.len()..].iter().copied().zip(&self.ordinary_tables)
    }

    /// Returns a source's table, or `None` for WAL messages. The answer is right only if no table is missing.
    pub fn table(&self, source: usize) -> Option<&Table> {
        self.outbox_tables.get(source).or_else(|| self.ordinary_tables.get(source - self.outbox_tables.len()))
    }

    /// Returns what the main publication must send, and then the same for the ordinary tables' publication if
    /// that is a separate one.
    pub(super) fn publication_specs<'a>(&'a self, settings: &'a Settings) -> Vec<PublicationSpec<'a>> {
        let name = &*settings.publication;
        let mut operations = self.operations.clone();
        if self.has_one_publication {
            // An empty list stands for what an outbox needs. Any other list must name the outboxes' inserts.
            if !operations.is_empty() && !self.outbox_tables.is_empty() {
                operations.push(Operation::Insert);
            }
            return vec![PublicationSpec { name, tables: self.all_tables().collect(), operations }];
        }
        let ordinary_tables = self.ordinary_tables.iter().collect();
        vec![
            PublicationSpec { name, tables: self.outbox_tables.iter().collect(), operations: Vec::new() },
            PublicationSpec { name: &settings.table_publication, tables: ordinary_tables, operations },
        ]
    }

    /// Returns what the publication of the ordinary tables must send, if it were to have just `tables`.
    pub fn ordinary_spec<'a>(&self, settings: &'a Settings, tables: Vec<&'a Table>) -> PublicationSpec<'a> {
        PublicationSpec { name: &settings.table_publication, tables, operations: self.operations.clone() }
    }

    /// Returns the indexes of the sources that only the separate publication for ordinary tables sends.
    pub fn table_publication_sources(&self) -> Range<usize> {
        let count = if self.has_one_publication { 0 } else { self.ordinary_tables.len() };
        self.outbox_tables.len()..self.outbox_tables.len() + count
    }

    /// Returns every source in the form in which a checkpoint tracks it.
    pub fn tracked_sources(&self) -> Vec<TrackedTable> {
        let separate = self.table_publication_sources();
        let mut tracked = Vec::new();
        for (index, table) in self.all_tables().enumerate() {
            let membership = if separate.contains(&index) {
                publication::membership(self.table_publication.as_ref(), index - separate.start)
            } else {
                publication::membership(self.publication.as_ref(), index)
            };
            let existing =
                self.optional_columns.get(index).into_iter().flatten().filter(|column| column.exists);
            tracked.push(TrackedTable {
                columns: existing.map(|column| (column.setting.to_owned(), self.read_at_lsn)).collect(),
                is_ordinary: index >= self.outbox_tables.len(),
                ..TrackedTable::new(table.name.clone(), table.oid, membership)
            });
        }
        tracked.extend(self.messages.iter().cloned());
        tracked
    }
}
