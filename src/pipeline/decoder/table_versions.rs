//! Keeps the current version of each ordinary table in the stream, and the descriptions that those versions come from.
//!
//! A `Relation` message first needs a reading of the catalog that is at least as new as the message. The decoder cannot
//! read, so it lists the table in [`TableVersions::to_read`], and the reader answers through
//! [`TableVersions::observe`]. The version and its encoder are built only when a row arrives.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use outfall_core::capture::{ChangeEncoder, TableConfig, TableVersion};
use outfall_core::checkpoint::{Checkpoint, SlotIdentity, Transaction};
use outfall_core::description::{
    CatalogReading, Descriptions, EnumColumns, Reading, StreamedRelation, StreamedVersion, TypeNames,
};
use outfall_core::event::{Lsn, TableName, Value};
use outfall_core::fault::Fault;
use outfall_core::pgoutput::Relation;

use super::changes_start::ChangesStart;
use super::key_repairs::Uniqueness;
use crate::backfill::snapshot::window::ColumnLayout;
use crate::config::{Connector, Source};
use crate::pipeline::catalog::{Catalog, patterns};
use crate::pipeline::encoders::{change_encoder, column_layout};
use crate::postgres::Visibility;

pub struct TableVersions {
    connector: Arc<Connector>,
    database: SlotIdentity,
    pub descriptions: Descriptions,
    /// The tables that were sources when the run started, by OID.
    sources: HashMap<u32, SourceTable>,
    /// Where the published changes of each table in the checkpoint begin, by OID.
    starts: HashMap<u32, ChangesStart>,
    /// The tables of which the stream has passed over changes, although they might be sources.
    skipped: BTreeSet<u32>,
    /// Those of `skipped` that the checkpoint has not been told of.
    pub newly_skipped: Vec<u32>,
    /// The LSN of the checkpoint that the run started from.
    start_lsn: Lsn,
    /// The latest reading of each table in this run, with the transactions that it includes.
    readings: HashMap<u32, (Option<Reading>, Arc<Visibility>)>,
    streamed: HashMap<u32, StreamedTable>,
    /// The tables that must be read from the catalog before the decoder gets another message.
    pub to_read: BTreeSet<u32>,
    /// A `Relation` message that waits for that reading, with the id of its transaction.
    pub waiting: Option<(Relation, u32)>,
    /// The commit LSN of the transaction that held the latest `Relation` message.
    relation_lsn: Lsn,
}

struct SourceTable {
    index: usize,
    name: TableName,
}

/// A table that the stream has described, and whose changes are published.
pub struct StreamedTable {
    /// The number of the table's source or pattern in the connector.
    pub source: usize,
    pub start: ChangesStart,
    streamed: StreamedRelation,
    /// The partitions that the stream has named for this table since its version was built.
    new_partitions: Vec<u32>,
    /// `None` until the table's first row.
    current: Option<Current>,
}

/// The version that a table's rows have at the decoder's place in the stream.
pub struct Current {
    pub version: TableVersion,
    /// The commits from this LSN on need a new version.
    valid_until: Lsn,
    /// If the version does not match the settings, this is the fault for a row that is to be published. It is `None`
    /// if the rows are skipped, because it is unclear whether their key is a protected column.
    pub encoder: Option<Result<ChangeEncoder, Fault>>,
    /// What a snapshot needs in order to read the table's changes.
    pub layout: Arc<ColumnLayout>,
    /// The same, with the record key in place of the key that identifies a row.
    pub key_layout: Arc<ColumnLayout>,
    pub uniqueness: Uniqueness,
    enum_columns: EnumColumns,
}

impl TableVersions {
    pub fn new(connector: Arc<Connector>, catalog: &Catalog, checkpoint: &Checkpoint) -> TableVersions {
        let mut sources = HashMap::default();
        for (index, table) in catalog.ordinary_sources() {
            sources.insert(table.oid, SourceTable { index, name: table.name.clone() });
        }
        let mut starts =
            HashMap::from_iter(checkpoint.tables.iter().map(|table| (table.oid, ChangesStart::of(table))));
        // A new table can become blocked before it has joined, and so before its entry says where its changes begin.
        for (oid, blocked) in &checkpoint.blocked_tables {
            starts.entry(*oid).or_insert(ChangesStart::at(checkpoint.lsn)).lower_to(blocked.commit_lsn);
        }
        TableVersions {
            connector,
            database: checkpoint.source.clone(),
            descriptions: Descriptions::new(checkpoint),
            sources,
            starts,
            skipped: checkpoint.skipped_tables.iter().flat_map(|skipped| &skipped.oids).copied().collect(),
            newly_skipped: Vec::new(),
            start_lsn: checkpoint.lsn,
            readings: HashMap::default(),
            streamed: HashMap::default(),
            to_read: BTreeSet::new(),
            waiting: None,
            relation_lsn: Lsn::ZERO,
        }
    }

    /// Asks for a reading of every table, as at the start of a run.
    pub fn read_all(&mut self) {
        self.to_read.extend(self.sources.keys().copied().chain(self.descriptions.existing_oids()));
    }

    /// Whether the table was one of the connector's ordinary tables when the run started, or has been one.
    pub fn is_known(&self, oid: u32) -> bool {
        self.sources.contains_key(&oid) || self.descriptions.get(oid).is_some()
    }

    /// Returns the number of the source or the pattern under which a table of this name is published.
    fn source_of(&self, relation: &Relation) -> Option<usize> {
        let source = self.sources.get(&relation.oid);
        if let Some(source) = source.filter(|source| source.name == relation.name) {
            return Some(source.index);
        }
        // After a rename, the file may have only the new name. The table's changes under the old one still count, if it
        // was being published when they were written.
        let had_name = self.descriptions.get(relation.oid).is_some_and(|description| {
            let was_read =
                description.readings.iter().any(|reading| reading.definition.name == relation.name);
            description.settings.is_some() && (was_read || description.has_unknown_past)
        });
        // A table that a section names is followed to any later name. One that leaves the patterns is not.
        let was_described = self.descriptions.get(relation.oid).is_some_and(|description| {
            description.readings.first().is_some_and(|first| first.read_at <= self.relation_lsn)
        });
        let is_followed = |source: &&SourceTable| {
            had_name || (was_described && self.connector.source(source.index).target().selector.is_none())
        };
        let renamed_source = source.filter(is_followed).map(|source| source.index);
        let is_admitted = |source: &usize| {
            let section = self.connector.source(*source).table();
            section
                .is_some_and(|section| !self.descriptions.is_excluded(relation.oid, &relation.name, section))
        };
        self.connector.table_source(&relation.name).filter(is_admitted).or(renamed_source)
    }

    /// Handles a `Relation` message of `transaction`. Returns whether the connector file selects the table.
    pub fn update(&mut self, relation: Relation, transaction: &Transaction) -> bool {
        let xid = transaction.xid;
        self.relation_lsn = transaction.commit_lsn;
        self.streamed.remove(&relation.oid);
        if self.source_of(&relation).is_none()
            || patterns::withholds_streamed_table(&self.connector, &relation)
        {
            self.skipped.insert(relation.oid);
            self.descriptions.record_skipped_change(relation.oid, transaction.commit_lsn);
            return false;
        }
        if self.readings.get(&relation.oid).is_some_and(|(_, visibility)| visibility.sees(xid)) {
            self.add_streamed(relation, xid);
        } else {
            self.to_read.insert(relation.oid);
            self.waiting = Some((relation, xid));
        }
        true
    }

    /// Records that the stream sends the next row of `partition_oid` under the name of `table_oid`.
    pub fn add_partition(&mut self, table_oid: u32, partition_oid: u32) {
        if let Some(table) = self.streamed.get_mut(&table_oid) {
            table.new_partitions.push(partition_oid);
            table.current = None;
        }
    }

    /// Takes the reading for [`TableVersions::to_read`]. Every commit below `handled_below` must have been queued.
    pub fn observe(
        &mut self,
        reading: &CatalogReading,
        visibility: Visibility,
        handled_below: Lsn,
    ) -> Result<(), Fault> {
        self.to_read.clear();
        let is_source = |oid| self.sources.contains_key(&oid);
        self.descriptions.observe(&*self.connector, reading, is_source, handled_below)?;
        let visibility = Arc::new(visibility);
        for (&oid, definition) in &reading.tables {
            // A stored reading that has the same definition is older, and so is exact for more of the stream.
            let stored = self.descriptions.get(oid).and_then(|description| description.readings.last());
            let later = definition.clone().map(|definition| match stored {
                Some(stored) => stored.clone(),
                None => Reading { read_at: reading.read_at, definition },
            });
            self.readings.insert(oid, (later, visibility.clone()));
            if let Some(table) = self.streamed.get_mut(&oid) {
                table.current = None;
            }
        }
        if let Some((relation, xid)) = self.waiting.take() {
            self.add_streamed(relation, xid);
        }
        Ok(())
    }

    fn add_streamed(&mut self, relation: Relation, xid: u32) {
        let Some(source) = self.source_of(&relation) else { return };
        let oid = relation.oid;
        let later_reading = self.readings.get(&oid).and_then(|(reading, _)| reading.clone());
        if !self.is_known(oid) {
            self.readings.remove(&oid);
            let definition = later_reading.as_ref().map(|reading| &*reading.definition);
            if !patterns::admits_streamed_table(
                &self.connector,
                &relation,
                definition,
                self.skipped.contains(&oid),
            ) {
                self.newly_skipped.extend(self.skipped.insert(oid).then_some(oid));
                return;
            }
        }
        let start = self.starts.get(&oid).cloned().unwrap_or(ChangesStart::at(self.start_lsn));
        let streamed = StreamedRelation { relation, xid, later_reading };
        self.streamed.insert(
            oid,
            StreamedTable { source, start, streamed, new_partitions: Vec::new(), current: None },
        );
    }

    /// Returns `None` for a table whose changes are skipped.
    pub fn get(&self, oid: u32) -> Option<&StreamedTable> {
        self.streamed.get(&oid)
    }

    /// Returns the table's version for `rows`, which are the old and the new row of a change in `transaction`. The table must be one that
    /// [`TableVersions::get`] finds.
    pub fn current(
        &mut self,
        oid: u32,
        transaction: &Transaction,
        rows: [Option<&[Value<'_>]>; 2],
        type_names: &TypeNames,
    ) -> Result<&Current, Fault> {
        let table = self.streamed.get_mut(&oid).ok_or_else(|| Fault::internal("the decoding of a table"))?;
        let connector = &*self.connector;
        let section = table_section(connector, table.source)?;
        let build = |version: &TableVersion| change_encoder(connector, table.source, version, &self.database);

        table.current.take_if(|current| transaction.commit_lsn >= current.valid_until);
        let current = match &mut table.current {
            Some(current) => current,
            empty => {
                let partitions = std::mem::take(&mut table.new_partitions);
                let streamed = (&table.streamed, &partitions[..]);
                let StreamedVersion { version, valid_until, doubtful } =
                    self.descriptions.describe(connector, section, streamed, transaction, type_names)?;
                let is_key_doubtful = section
                    .key_indexes(&version)
                    .is_ok_and(|key| key.iter().any(|index| doubtful.contains(index)));
                if is_key_doubtful
                    && self.descriptions.get(oid).is_some_and(|table| table.dropped_at.is_some())
                {
                    self.descriptions.notices.push(format!(
                        "some changes of {} are not published. It was altered and then dropped before Outfall could read its \
                         columns, so it is unclear whether its key is a protected column.",
                        version.shape.table
                    ));
                }
                let encoder = (!is_key_doubtful).then(|| build(&version));
                let key = if version.row_key.is_empty() { &version.default_key } else { &version.row_key };
                let layout = column_layout(&version.shape.columns, key);
                let record_key = section.key_indexes(&version).unwrap_or_default().into_iter();
                let record_key = Vec::from_iter(record_key.map(|it| version.shape.columns[it].name.clone()));
                let key_layout = column_layout(&version.shape.columns, &record_key);
                let description = self.descriptions.get(oid).map(|it| &**it);
                let uniqueness = Uniqueness::of(section, &version, description);
                let enum_columns = EnumColumns::of(&version, description);
                empty.insert(Current {
                    version,
                    valid_until,
                    encoder,
                    layout,
                    key_layout,
                    uniqueness,
                    enum_columns,
                })
            }
        };
        if let [_, Some(new_row)] = rows {
            current.enum_columns.watch(new_row, &mut self.descriptions, oid, transaction.commit_lsn);
        }
        if (section.value_format.has_schema() || section.needs_registry()) && current.encoder.is_some() {
            for row in rows.into_iter().flatten() {
                if current.version.widen_for(row) {
                    current.encoder = Some(build(&current.version));
                }
            }
        }
        Ok(current)
    }
}

pub fn table_section(connector: &Connector, source: usize) -> Result<&TableConfig, Fault> {
    match connector.source(source) {
        Source::Table(section) => Ok(section),
        _ => Err(Fault::internal("the decoding of a table")),
    }
}
