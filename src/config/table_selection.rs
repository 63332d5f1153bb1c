//! Which ordinary tables of a database a connector file selects, and which it leaves out. [`crate::pipeline::resolve`]
//! finds that out.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::{Pattern, TableConfig};
use outfall_core::checkpoint::{Checkpoint, Exclusions};
use outfall_core::event::TableName;
use outfall_core::fault::Fault;

#[derive(Clone, Debug, Default)]
pub struct TableSelection {
    /// What the selection was made from.
    pub memory: TableMemory,
    /// The name of each selected table by its OID, including the tables in `waiting`.
    pub tables: BTreeMap<u32, TableName>,
    /// The OIDs of the tables whose names the file selects, and that are left out all the same.
    pub passed_over: BTreeSet<u32>,
    /// The selected tables that cannot join yet, in the order of their sections. They are not sources of this run.
    pub waiting: Vec<(WaitingTable, TableConfig)>,
    /// What the next checkpoint must remember.
    pub exclusions: Exclusions,
    /// The patterns of [`Exclusions::lifted_patterns`].
    pub lifted_patterns: Vec<Pattern>,
    /// The schemas that belong to no extension. They are listed only for a file with patterns.
    pub ordinary_schemas: BTreeSet<String>,
    /// The topics of the selected tables whose names have characters that a topic may not have.
    pub inexact_topics: BTreeSet<String>,
    pub warnings: Vec<String>,
    /// What keeps the connector from starting.
    pub problems: Vec<Fault>,
}

/// The part of a checkpoint that a selection depends on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableMemory {
    pub has_checkpoint: bool,
    /// The latest name of each source, by OID.
    pub sources: BTreeMap<u32, TableName>,
    /// The names of the other tables that the connector has published, and still has a description of.
    pub described: Vec<TableName>,
    pub exclusions: Exclusions,
}

/// A table that must join the connector, and cannot yet.
#[derive(Clone, Debug)]
pub struct WaitingTable {
    pub oid: u32,
    /// The fault's class says whether the wait ends by itself, or needs a person.
    pub cause: Fault,
}

impl TableMemory {
    pub fn of(checkpoint: Option<&Checkpoint>) -> TableMemory {
        let Some(checkpoint) = checkpoint else { return TableMemory::default() };
        let sources =
            BTreeMap::from_iter(checkpoint.tables.iter().map(|table| (table.oid, table.name.clone())));
        let others = checkpoint.descriptions.iter().filter(|(oid, _)| !sources.contains_key(oid));
        let described = others.map(|(_, description)| description.name.clone()).collect();
        TableMemory { has_checkpoint: true, sources, described, exclusions: checkpoint.exclusions.clone() }
    }

    /// The names under which the connector publishes a table, or has published one.
    pub fn names(&self) -> impl Iterator<Item = &TableName> {
        self.sources.values().chain(&self.described)
    }
}

impl TableSelection {
    pub fn is_waiting(&self, oid: u32) -> bool {
        self.waiting.iter().any(|(table, _)| table.oid == oid)
    }

    /// Whether a run that began with `earlier` must start again. It must also do so to store a new exclusion.
    pub fn outdates(&self, earlier: &TableSelection) -> bool {
        let has_new_exclusion = self.exclusions.tables.iter().any(|(oid, table)| {
            let stored = earlier.exclusions.tables.get(oid);
            table.ended_at.is_none() && stored.is_none_or(|stored| stored.ended_at.is_some())
        });
        self.tables != earlier.tables || has_new_exclusion
    }
}
