//! The tables that the stream has described, each with its section's settings resolved against its columns.

use std::sync::Arc;

use foldhash::HashMap;
use outfall_core::capture::{BadRow, ChangeEncoder, OutboxEncoder, TableConfig};
use outfall_core::checkpoint::{Checkpoint, Observation, Signing, TrackedTable};
use outfall_core::event::{ColumnHistory, Lsn, TableName, TableShape};
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::{Relation, RelationColumn};

use crate::backfill::snapshot::window::ColumnLayout;
use crate::config::{Connector, Source};
use crate::pipeline::catalog::{Catalog, validate_tables};
use crate::pipeline::encoders::{change_encoder, column_layout, outbox_encoder};
use crate::postgres::catalog::columns::{self, Attribute};
use crate::wal_messages::content;

pub struct Relations {
    connector: Arc<Connector>,
    /// One for each of the connector's feeds.
    tables: Vec<TrackedTable>,
    /// By OID: each outbox's columns as of `surveyed_at`, and whether it is partitioned.
    outboxes: HashMap<u32, (ColumnHistory, bool)>,
    surveyed_at: Lsn,
    /// The commit of the transaction that has last described a table.
    described_at: Lsn,
    /// For the next batch with a row.
    pub notes: Vec<Observation>,
    database: String,
    /// Where the checkpoint stood when the run began.
    start_lsn: Lsn,
    /// The built-in type below each type that is not built in itself.
    pub domains: HashMap<u32, String>,
    /// A table whose types matter has changed. [`Relations::describe`] must come before any later message.
    undescribed: Option<Relation>,
    /// By OID.
    bound: HashMap<u32, KnownTable>,
    /// One for each `[[messages]]` section.
    prefixes: Vec<KnownTable>,
}

pub struct KnownTable {
    pub source: usize,
    pub from: Lsn,
    pub table: TableName,
    pub maker: Encoder,
    pub is_partitioned: bool,
    /// An optional setting whose column this version lacks, and the commit from which on rows must have it.
    pub vanished: Option<(Lsn, &'static str)>,
    pub signing: Option<Signing>,
}

impl KnownTable {
    fn new(source: usize, from: Lsn, table: TableName, maker: Encoder) -> KnownTable {
        KnownTable { source, from, table, maker, is_partitioned: false, vanished: None, signing: None }
    }
}

/// A version of a table that does not fit the settings is no fault until it has a row to publish.
pub enum Encoder {
    Outbox(Box<Result<OutboxEncoder, BadRow>>),
    Table(Box<Result<ChangeEncoder, Fault>>, Arc<ColumnLayout>),
    /// An outbox's pattern matches it, and no run has taken it up.
    Untracked,
}

impl Relations {
    pub fn new(connector: Arc<Connector>, survey: &Catalog, checkpoint: &Checkpoint) -> Relations {
        let known = |table: &TrackedTable| {
            table.find_in(&checkpoint.tables).map_or(table, |at| &checkpoint.tables[at]).clone()
        };
        let tables = Vec::from_iter(survey.tracked().iter().map(known));
        let prefix = |(source, (feed, table)): (usize, (Source<'_>, &TrackedTable))| {
            let Source::Messages(section) = feed else { return None };
            let maker =
                Encoder::Outbox(outbox_encoder(&connector, source, &content::shape(section), None).into());
            Some(KnownTable {
                signing: table.signing.clone(),
                ..KnownTable::new(source, table.from, table.name.clone(), maker)
            })
        };
        Relations {
            prefixes: connector.sources().zip(&tables).enumerate().filter_map(prefix).collect(),
            outboxes: survey
                .tables
                .iter()
                .map(|it| (it.oid, (it.column_history.clone(), it.is_partitioned)))
                .collect(),
            surveyed_at: survey.taken_at,
            described_at: Lsn::ZERO,
            notes: Vec::new(),
            database: checkpoint.source.database.clone(),
            start_lsn: checkpoint.lsn,
            domains: HashMap::default(),
            undescribed: None,
            bound: HashMap::default(),
            connector,
            tables,
        }
    }

    /// The number of the table's source.
    pub fn find(&self, oid: u32, name: &TableName) -> Option<usize> {
        TrackedTable::find(&self.tables, oid, name)
    }

    pub fn of_table(&self, oid: u32) -> Option<&KnownTable> {
        self.bound.get(&oid)
    }

    pub fn of_prefix(&self, prefix: &[u8]) -> Option<&KnownTable> {
        self.prefixes.iter().find(|bound| bound.table.name.as_bytes() == prefix)
    }

    /// For rows that were stored with the shape that their table had.
    pub fn bind_shape(&self, shape: &TableShape) -> Result<OutboxEncoder, BadRow> {
        let source = self.find(shape.oid, &shape.table);
        outbox_encoder(&self.connector, source.unwrap_or(usize::MAX), shape, self.lineage(shape.oid))
    }

    pub fn lineage(&self, oid: u32) -> Option<&ColumnHistory> {
        self.outboxes.get(&oid).map(|(lineage, _)| lineage)
    }

    /// An ordinary table has nothing stored but its position, so one that a pattern matches is taken as it comes.
    fn source_of(&self, relation: &Relation) -> Option<usize> {
        self.find(relation.oid, &relation.name).or_else(|| {
            let is_outbox =
                self.connector.outbox_patterns.iter().any(|outbox| outbox.target.selects(&relation.name));
            let at = self.connector.table_patterns.iter().position(|it| it.target.selects(&relation.name));
            at.filter(|_| !is_outbox).map(|at| self.connector.sources().count() + at)
        })
    }

    pub fn meet(&mut self, relation: Relation, commit_lsn: Lsn) {
        self.described_at = commit_lsn;
        match self.source_of(&relation).map(|source| self.connector.source(source).outbox()) {
            Some(Some(outbox)) if !outbox.layout.is_typed() => self.bind(relation, &[]),
            Some(_) => self.undescribed = Some(relation),
            None if self
                .connector
                .outbox_patterns
                .iter()
                .any(|outbox| outbox.target.selects(&relation.name)) =>
            {
                let bound = KnownTable::new(0, Lsn::ZERO, relation.name, Encoder::Untracked);
                self.bound.insert(relation.oid, bound);
            }
            None => {
                self.bound.remove(&relation.oid);
                self.notes.push(Observation::SkippedTable { table_oid: relation.oid });
            }
        }
    }

    /// The OID of a table whose columns the decoder needs from the catalog. The caller must read them, and
    /// pass them to [`Relations::describe`], before it hands the decoder another message.
    pub fn table_to_describe(&self) -> Option<u32> {
        self.undescribed.as_ref().map(|relation| relation.oid)
    }

    pub fn describe(&mut self, catalog: &[Attribute]) {
        if let Some(relation) = self.undescribed.take() {
            self.bind(relation, catalog);
        }
    }

    fn bind(&mut self, relation: Relation, catalog: &[Attribute]) {
        let Some(source) = self.source_of(&relation) else { return };
        let column = |declared: &RelationColumn| {
            let mut column = columns::describe(
                declared,
                self.domains.get(&declared.type_oid).map(|name| &**name),
                catalog,
            );
            column.details.is_required |= declared.is_in_identity && !relation.has_full_identity;
            column
        };
        let columns = Vec::from_iter(relation.columns.iter().map(column));
        let shape = TableShape { oid: relation.oid, table: relation.name.clone(), columns };
        let maker = match self.connector.source(source) {
            Source::Table(captured) => self.table_maker(source, captured, &relation, &shape, catalog),
            _ => {
                let lineage = self.lineage(shape.oid).filter(|_| self.described_at < self.surveyed_at);
                Encoder::Outbox(outbox_encoder(&self.connector, source, &shape, lineage).into())
            }
        };
        let from = self.tables.get(source).map_or(self.start_lsn, |table| table.from);
        let is_partitioned = self.outboxes.get(&shape.oid).is_some_and(|(_, is_partitioned)| *is_partitioned);
        let vanished = self.follow_optional_columns(source, &maker);
        self.bound.insert(
            shape.oid,
            KnownTable { is_partitioned, vanished, ..KnownTable::new(source, from, shape.table, maker) },
        );
    }

    /// Notes the optional columns that an outbox has gained, and returns one that it may have lost.
    fn follow_optional_columns(&mut self, source: usize, maker: &Encoder) -> Option<(Lsn, &'static str)> {
        let Encoder::Outbox(binding) = maker else { return None };
        let columns = (**binding).as_ref().ok()?.optional_columns(self.connector.outboxes.get(source)?);
        let table = self.tables.get_mut(source)?;
        let mut vanished = Vec::new();
        for (setting, exists) in columns {
            match (table.columns.get(setting), exists) {
                (Some(since), false) => vanished.push((*since, setting)),
                (None, true) => {
                    // The same transaction may have written rows before it added the column.
                    let since = Lsn(self.described_at.0 + 1);
                    table.columns.insert(setting.into(), since);
                    self.notes.push(Observation::Column { table_oid: table.oid, setting, since });
                }
                _ => {}
            }
        }
        vanished.into_iter().min()
    }

    fn table_maker(
        &self,
        source: usize,
        captured: &TableConfig,
        relation: &Relation,
        shape: &TableShape,
        catalog: &[Attribute],
    ) -> Encoder {
        let (row_key, declared_key) =
            (columns::streamed_row_key(relation, catalog), columns::declared_key(catalog));
        let recorder = match &row_key {
            None if captured.key_of(&shape.table).is_none() => Err(Fault::new(
                Code::Table,
                format!("{} did not yet have the columns of its present key", shape.table),
                "Set `key` in its [[table]] section to the key that it had.",
            )),
            key => {
                let key = columns::default_record_key(&declared_key, key.as_deref().unwrap_or_default());
                // A table that has been dropped since has no catalog to go by.
                let now = catalog.iter().map(|it| &*it.column.name);
                let known = if catalog.is_empty() {
                    Ok(())
                } else {
                    validate_tables::known_columns(captured, &shape.table, now)
                };
                known.and_then(|()| change_encoder(&self.connector, source, shape, key, &self.database))
            }
        };
        Encoder::Table(recorder.into(), column_layout(&shape.columns, &row_key.unwrap_or_default()))
    }
}
