//! Keeps an encoder for each outbox that the stream has described.
//!
//! Postgres sends a `Relation` message before a table's first row, and again after the table has changed. The
//! message lists the columns that the table had at that point in the WAL, which may differ from those that it has
//! now. So each such message gets a new encoder.

use std::sync::Arc;

use foldhash::HashMap;
use outfall_core::capture::{BadRow, OutboxEncoder};
use outfall_core::checkpoint::{Checkpoint, Observation, Signing, TrackedTable, Transaction};
use outfall_core::description::{TableDefinition, TypeNames, streamed_column};
use outfall_core::event::{ColumnHistory, Lsn, TableName, TableShape};
use outfall_core::pgoutput::Relation;
use tokio_postgres::types::Type;

use crate::config::{Connector, Source};
use crate::pipeline::catalog::Catalog;
use crate::pipeline::encoders::outbox_encoder;
use crate::pipeline::schema_changes;
use crate::wal_messages::content;

pub struct Relations {
    connector: Arc<Connector>,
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
    /// The names of the types that the stream's tables have used.
    pub type_names: TypeNames,
    /// An outbox whose encoder needs details from the catalog, with the id of the transaction that described it. The
    /// caller must pass them to [`Relations::describe`] before it hands the decoder another message.
    pub undescribed: Option<(Relation, u32)>,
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
    /// The table matches an outbox pattern, but is not yet a source. Its first insert ends the run, so that the
    /// next start can add it.
    Untracked,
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
            sources,
            outboxes,
            catalog_lsn: catalog.read_at_lsn,
            relation_lsn: Lsn::ZERO,
            observations: Vec::new(),
            type_names: TypeNames::default(),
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
        let takes_prefix = |table: &&KnownTable| {
            self.connector.source(table.source).outbox().is_some_and(|it| it.takes_prefix(prefix))
        };
        self.prefixes.iter().find(takes_prefix)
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

    /// Records the names of the built-in types in `relation`. The stream itself names only the other types.
    pub fn name_builtin_types(&mut self, relation: &Relation) {
        for builtin in relation.columns.iter().filter_map(|column| Type::from_oid(column.type_oid)) {
            self.type_names.by_oid.entry(builtin.oid()).or_insert_with(|| builtin.name().to_owned());
        }
    }

    /// Whether the table is an outbox, or matches a pattern for outboxes.
    pub fn is_outbox(&self, relation: &Relation) -> bool {
        self.outbox_source(relation).is_some()
            || self.connector.outbox_patterns.iter().any(|outbox| outbox.target.selects(&relation.name))
    }

    fn outbox_source(&self, relation: &Relation) -> Option<usize> {
        self.source_index(relation.oid, &relation.name)
            .filter(|source| *source < self.connector.outboxes.len())
    }

    /// Handles a `Relation` message of `transaction`, for which [`Relations::is_outbox`] is true.
    pub fn update(&mut self, relation: Relation, transaction: &Transaction) {
        self.relation_lsn = transaction.commit_lsn;
        match self.outbox_source(&relation) {
            Some(source) if self.connector.outboxes[source].layout.is_typed() => {
                self.undescribed = Some((relation, transaction.xid));
            }
            Some(_) => self.add_version(relation, None),
            None => {
                let table = KnownTable::new(0, Lsn::ZERO, relation.name, Encoder::Untracked);
                self.tables.insert(relation.oid, table);
            }
        }
    }

    /// Forgets a table that is not an outbox under its latest name.
    pub fn remove(&mut self, oid: u32) {
        self.tables.remove(&oid);
    }

    /// Supplies the definition for [`Relations::undescribed`]. It is `None` if the table has been dropped.
    pub fn describe(&mut self, definition: Option<&TableDefinition>) {
        if let Some((relation, _)) = self.undescribed.take() {
            self.add_version(relation, definition);
        }
    }

    /// Builds the encoder for this version of an outbox, and replaces the previous version.
    fn add_version(&mut self, relation: Relation, definition: Option<&TableDefinition>) {
        let Some(source) = self.outbox_source(&relation) else { return };
        let shape = self.shape_of(&relation, definition);
        if let Some(KnownTable { encoder: Encoder::Outbox(earlier), .. }) = self.tables.get(&shape.oid)
            && let Ok(earlier) = &**earlier
        {
            schema_changes::log(&shape.table, &earlier.shape().columns, &shape.columns);
        }
        // The column history only describes the versions from before the catalog was read.
        let history = self.column_history(shape.oid).filter(|_| self.relation_lsn < self.catalog_lsn);
        let encoder = Encoder::Outbox(outbox_encoder(&self.connector, source, &shape, history).into());
        let from = self.sources[source].from;
        let is_partitioned = self.outboxes.get(&shape.oid).is_some_and(|outbox| outbox.is_partitioned);
        let missing_column = self.track_optional_columns(source, &encoder);
        let table = KnownTable::new(source, from, shape.table, encoder);
        self.tables.insert(shape.oid, KnownTable { is_partitioned, missing_column, ..table });
    }

    fn shape_of(&self, relation: &Relation, definition: Option<&TableDefinition>) -> TableShape {
        let mut columns = Vec::with_capacity(relation.columns.len());
        for streamed in &relation.columns {
            let mut column = streamed_column(streamed, &self.type_names, definition);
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
}
