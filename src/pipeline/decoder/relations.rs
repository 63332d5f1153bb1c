//! Keeps an encoder for each table that the stream has described.
//!
//! Postgres sends a `Relation` message before a table's first row, and again after the table has changed. The
//! message lists the columns that the table had at that point in the WAL, which may differ from those that it has
//! now. So each such message gets a new encoder.

use std::sync::Arc;

use foldhash::HashMap;
use outfall_core::capture::{BadRow, ChangeEncoder, OutboxEncoder, TableConfig};
use outfall_core::checkpoint::{Checkpoint, Observation, Signing, TrackedTable};
use outfall_core::event::{ColumnHistory, Lsn, TableName, TableShape};
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::Relation;

use crate::backfill::snapshot::window::ColumnLayout;
use crate::config::{Connector, Source};
use crate::pipeline::catalog::{Catalog, validate_tables};
use crate::pipeline::encoders::{change_encoder, column_layout, outbox_encoder};
use crate::postgres::catalog::columns::{self, Attribute};
use crate::wal_messages::content;

pub struct Relations {
    connector: Arc<Connector>,
    database: String,
    /// The LSN of the checkpoint that the run started from.
    start_lsn: Lsn,
    /// One entry for each of the connector's sources, in their order.
    sources: Vec<TrackedTable>,
    /// What the catalog said about each outbox when the run started, by OID.
    outboxes: HashMap<u32, CatalogOutbox>,
    /// The end of the WAL when that catalog was read.
    catalog_lsn: Lsn,
    /// The commit LSN of the transaction that held the latest `Relation` message.
    relation_lsn: Lsn,
    /// Facts for the checkpoint. The decoder moves them to the next batch that has a row.
    pub observations: Vec<Observation>,
    /// For the OID of each type that is not built in, such as a domain, the name of the built-in type below it.
    pub base_types: HashMap<u32, String>,
    /// A table whose encoder needs details from the catalog. See [`Relations::table_to_describe`].
    undescribed: Option<Relation>,
    /// The latest version of each table, by OID.
    tables: HashMap<u32, KnownTable>,
    /// The imaginary outbox of each `[[messages]]` section.
    prefixes: Vec<KnownTable>,
}

struct CatalogOutbox {
    column_history: ColumnHistory,
    is_partitioned: bool,
}

/// One version of a table, or the imaginary outbox of a WAL message prefix.
pub struct KnownTable {
    /// The index of the table's source in the connector.
    pub source: usize,
    /// Rows that were committed below this LSN are not events.
    pub from: Lsn,
    pub name: TableName,
    pub encoder: Encoder,
    pub is_partitioned: bool,
    pub missing_column: Option<MissingColumn>,
    /// How the signatures of WAL messages are checked. `None` if none are needed.
    pub signing: Option<Signing>,
}

impl KnownTable {
    fn new(source: usize, from: Lsn, name: TableName, encoder: Encoder) -> KnownTable {
        KnownTable { source, from, name, encoder, is_partitioned: false, missing_column: None, signing: None }
    }
}

/// An optional column that the outbox is known to have had, and that this version of it lacks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct MissingColumn {
    /// Rows must have the column from this commit on. Earlier rows may be older than the column.
    pub required_from: Lsn,
    /// The setting that names the column, such as `metadata`.
    pub setting: &'static str,
}

/// How a table's rows become events. If a version of the table does not match the connector's settings, the error
/// is kept in place of the encoder. It becomes a fault only if that version has a row to publish.
pub enum Encoder {
    Outbox(Box<Result<OutboxEncoder, BadRow>>),
    Table(Box<TableEncoder>),
    /// The table matches an outbox pattern, but is not yet a source. Its first insert ends the run, so that the
    /// next start can add it.
    Untracked,
}

/// The encoder of an ordinary table, and the layout that a snapshot needs in order to read the table's changes.
pub struct TableEncoder {
    pub encoder: Result<ChangeEncoder, Fault>,
    pub layout: Arc<ColumnLayout>,
}

impl Relations {
    pub fn new(connector: Arc<Connector>, catalog: &Catalog, checkpoint: &Checkpoint) -> Relations {
        let mut sources = catalog.tracked_sources();
        for tracked in &mut sources {
            if let Some(index) = tracked.find_in(&checkpoint.tables) {
                *tracked = checkpoint.tables[index].clone();
            }
        }
        let mut prefixes = Vec::new();
        for (index, (source, tracked)) in connector.sources().zip(&sources).enumerate() {
            let Source::Messages(section) = source else { continue };
            let encoder = outbox_encoder(&connector, index, &content::shape(section), None);
            let table =
                KnownTable::new(index, tracked.from, tracked.name.clone(), Encoder::Outbox(encoder.into()));
            prefixes.push(KnownTable { signing: tracked.signing.clone(), ..table });
        }
        let mut outboxes = HashMap::default();
        for table in &catalog.outbox_tables {
            let column_history = table.column_history.clone();
            outboxes
                .insert(table.oid, CatalogOutbox { column_history, is_partitioned: table.is_partitioned });
        }
        Relations {
            connector,
            database: checkpoint.source.database.clone(),
            start_lsn: checkpoint.lsn,
            sources,
            outboxes,
            catalog_lsn: catalog.read_at_lsn,
            relation_lsn: Lsn::ZERO,
            observations: Vec::new(),
            base_types: HashMap::default(),
            undescribed: None,
            tables: HashMap::default(),
            prefixes,
        }
    }

    /// Returns the index of the table's source in the connector.
    pub fn source_index(&self, oid: u32, name: &TableName) -> Option<usize> {
        TrackedTable::find(&self.sources, oid, name)
    }

    /// Returns `None` for a table whose rows the connector skips.
    pub fn of_table(&self, oid: u32) -> Option<&KnownTable> {
        self.tables.get(&oid)
    }

    pub fn of_prefix(&self, prefix: &[u8]) -> Option<&KnownTable> {
        self.prefixes.iter().find(|table| table.name.name.as_bytes() == prefix)
    }

    /// Builds the encoder for rows that were stored together with their table's shape, as dead letters are.
    pub fn encoder_for_shape(&self, shape: &TableShape) -> Result<OutboxEncoder, BadRow> {
        // No source has the index `usize::MAX`, so an unknown table gets the error for a removed outbox.
        let source = self.source_index(shape.oid, &shape.table).unwrap_or(usize::MAX);
        outbox_encoder(&self.connector, source, shape, self.column_history(shape.oid))
    }

    /// Returns `None` if the table is not an outbox.
    pub fn column_history(&self, oid: u32) -> Option<&ColumnHistory> {
        self.outboxes.get(&oid).map(|outbox| &outbox.column_history)
    }

    /// Handles a `Relation` message from the transaction that commits at `commit_lsn`.
    pub fn update(&mut self, relation: Relation, commit_lsn: Lsn) {
        self.relation_lsn = commit_lsn;
        if let Some(source) = self.source_of(&relation) {
            let outbox = self.connector.source(source).outbox();
            let needs_catalog = outbox.is_none_or(|outbox| outbox.layout.is_typed());
            if needs_catalog {
                self.undescribed = Some(relation);
            } else {
                self.add_version(relation, &[]);
            }
        } else if self.matches_outbox_pattern(&relation.name) {
            let table = KnownTable::new(0, Lsn::ZERO, relation.name, Encoder::Untracked);
            self.tables.insert(relation.oid, table);
        } else {
            self.tables.remove(&relation.oid);
            self.observations.push(Observation::SkippedTable { table_oid: relation.oid });
        }
    }

    /// The OID of a table whose columns the decoder needs from the catalog. The caller must read them, and
    /// pass them to [`Relations::describe`], before it hands the decoder another message.
    pub fn table_to_describe(&self) -> Option<u32> {
        self.undescribed.as_ref().map(|relation| relation.oid)
    }

    /// Supplies the catalog's columns for [`Relations::table_to_describe`].
    pub fn describe(&mut self, attributes: &[Attribute]) {
        if let Some(relation) = self.undescribed.take() {
            self.add_version(relation, attributes);
        }
    }

    /// Returns the index of the table's source, or of the `[[table]]` pattern that matches it.
    fn source_of(&self, relation: &Relation) -> Option<usize> {
        if let Some(source) = self.source_index(relation.oid, &relation.name) {
            return Some(source);
        }
        if self.matches_outbox_pattern(&relation.name) {
            return None;
        }
        // A new ordinary table needs no stored state, so its changes are published without waiting for a start.
        // The patterns are numbered after the sources.
        let patterns = &self.connector.table_patterns;
        let pattern = patterns.iter().position(|pattern| pattern.target.selects(&relation.name))?;
        Some(self.connector.sources().count() + pattern)
    }

    fn matches_outbox_pattern(&self, name: &TableName) -> bool {
        self.connector.outbox_patterns.iter().any(|outbox| outbox.target.selects(name))
    }

    /// Builds the encoder for this version of a table, and replaces the previous version.
    fn add_version(&mut self, relation: Relation, attributes: &[Attribute]) {
        let Some(source) = self.source_of(&relation) else { return };
        let shape = self.shape_of(&relation, attributes);
        let encoder = match self.connector.source(source) {
            Source::Table(table_config) => {
                Encoder::Table(self.table_encoder(source, table_config, &relation, &shape, attributes).into())
            }
            _ => {
                // The column history only describes the versions from before the catalog was read.
                let history = self.column_history(shape.oid).filter(|_| self.relation_lsn < self.catalog_lsn);
                Encoder::Outbox(outbox_encoder(&self.connector, source, &shape, history).into())
            }
        };
        let from = self.sources.get(source).map_or(self.start_lsn, |tracked| tracked.from);
        let is_partitioned = self.outboxes.get(&shape.oid).is_some_and(|outbox| outbox.is_partitioned);
        let missing_column = self.track_optional_columns(source, &encoder);
        let table = KnownTable::new(source, from, shape.table, encoder);
        self.tables.insert(shape.oid, KnownTable { is_partitioned, missing_column, ..table });
    }

    fn shape_of(&self, relation: &Relation, attributes: &[Attribute]) -> TableShape {
        let mut columns = Vec::with_capacity(relation.columns.len());
        for streamed in &relation.columns {
            let base_type = self.base_types.get(&streamed.type_oid).map(String::as_str);
            let mut column = columns::describe(streamed, base_type, attributes);
            // The columns of a replica identity are NOT NULL, unless the identity is the whole row.
            column.details.is_required |= streamed.is_in_identity && !relation.has_full_identity;
            columns.push(column);
        }
        TableShape { oid: relation.oid, table: relation.name.clone(), columns }
    }

    /// Records the optional columns that an outbox has for the first time. If this version lacks columns that
    /// were recorded earlier, it returns the one that is required first.
    fn track_optional_columns(&mut self, source: usize, encoder: &Encoder) -> Option<MissingColumn> {
        let Encoder::Outbox(encoder) = encoder else { return None };
        let Ok(encoder) = &**encoder else { return None };
        let optional_columns = encoder.optional_columns(self.connector.outboxes.get(source)?);
        let tracked = self.sources.get_mut(source)?;
        let mut missing = Vec::new();
        for (setting, exists) in optional_columns {
            match (tracked.columns.get(setting), exists) {
                (Some(since), false) => missing.push(MissingColumn { required_from: *since, setting }),
                (None, true) => {
                    // The same transaction may have written rows before it added the column.
                    let since = Lsn(self.relation_lsn.0 + 1);
                    tracked.columns.insert(setting.into(), since);
                    self.observations.push(Observation::Column { table_oid: tracked.oid, setting, since });
                }
                _ => {}
            }
        }
        missing.into_iter().min()
    }

    fn table_encoder(
        &self,
        source: usize,
        table_config: &TableConfig,
        relation: &Relation,
        shape: &TableShape,
        attributes: &[Attribute],
    ) -> TableEncoder {
        let row_key = columns::streamed_row_key(relation, attributes);
        let build_encoder = || {
            if row_key.is_none() && table_config.key_of(&shape.table).is_none() {
                return Err(Fault::new(
                    Code::Table,
                    format!("{} did not yet have the columns of its present key", shape.table),
                    "Set `key` in its [[table]] section to the key that it had.",
                ));
            }
            // A table that has since been dropped has no attributes to check the settings against.
            if !attributes.is_empty() {
                let current_columns = attributes.iter().map(|attribute| &*attribute.column.name);
                validate_tables::require_named_columns(table_config, &shape.table, current_columns)?;
            }
            let declared_key = columns::declared_key(attributes);
            let key = columns::default_record_key(&declared_key, row_key.as_deref().unwrap_or_default());
            change_encoder(&self.connector, source, shape, key, &self.database)
        };
        let encoder = build_encoder();
        TableEncoder { encoder, layout: column_layout(&shape.columns, &row_key.unwrap_or_default()) }
    }
}
