//! The descriptions of one connector's ordinary tables, and every way in which they change.
//!
//! Each change is made to a copy, so a step that fails leaves nothing behind. The next run then meets the same fault.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::definition::TableDefinition;
use super::inheritance::Relationship;
use super::protection::{self, Rules, Sections};
use super::stored::{Reading, Staleness, TableDescription};
use super::streamed::{self, StreamedRelation, StreamedVersion, TypeNames};
use super::{inheritance, migration, partitions, settings};
use crate::capture::{RemovedPartitions, TableConfig};
use crate::checkpoint::{Checkpoint, Observation, Transaction};
use crate::event::{Lsn, Operation, TableName};
use crate::fault::{Code, Fault};

const REPLACED: &str = "it has replaced another table";

/// What one query found in the catalog.
#[derive(Clone, Debug, Default)]
pub struct CatalogReading {
    /// The end of the WAL just after the query.
    pub read_at: Lsn,
    /// See [`TypeNames::money_scale`].
    pub money_scale: i32,
    /// Each table that the query asked for, by OID. `None` if the table does not exist.
    pub tables: BTreeMap<u32, Option<Arc<TableDefinition>>>,
    /// Those of [`Descriptions::attached_partitions`] that have no rows.
    pub empty_partitions: BTreeSet<u32>,
}

pub struct Descriptions {
    tables: BTreeMap<u32, Arc<TableDescription>>,
    /// The tables that the checkpoint already published. One of them that has no description has an unknown past.
    published_oids: BTreeSet<u32>,
    /// The tables that `except` keeps out whatever their name, each with the name under which it may come back.
    excluded: BTreeMap<u32, Option<TableName>>,
    /// The topics that the connector is known to have written to.
    used_topics: BTreeSet<String>,
    /// The tables whose description has changed since the last [`Descriptions::take_observations`].
    changed: BTreeSet<u32>,
    /// The lowest [`PartitionHistory::awaits_truncate_until`](super::stored::PartitionHistory) of any table.
    next_truncate_check: Option<Lsn>,
    /// Things that an operator should know. The caller logs and removes them.
    pub notices: Vec<String>,
}

impl Descriptions {
    pub fn new(checkpoint: &Checkpoint) -> Descriptions {
        let awaited =
            checkpoint.descriptions.values().filter_map(|table| table.partitions.awaits_truncate_until);
        let excluded = checkpoint.exclusions.tables.iter().filter(|(_, table)| table.ended_at.is_none());
        Descriptions {
            tables: checkpoint.descriptions.clone(),
            published_oids: checkpoint.tables.iter().map(|table| table.oid).collect(),
            excluded: excluded.map(|(oid, table)| (*oid, table.published_as.clone())).collect(),
            used_topics: checkpoint.partitions.keys().cloned().collect(),
            next_truncate_check: awaited.min(),
            ..Descriptions::of_new_connector()
        }
    }

    /// The descriptions of a connector that has published nothing.
    pub fn of_new_connector() -> Descriptions {
        Descriptions {
            tables: BTreeMap::new(),
            published_oids: BTreeSet::new(),
            excluded: BTreeMap::new(),
            used_topics: BTreeSet::new(),
            changed: BTreeSet::new(),
            next_truncate_check: None,
            notices: Vec::new(),
        }
    }

    /// Returns the descriptions of `stored`, for a checkpoint that takes its place. In another database, OIDs and column
    /// numbers mean something else. There each description counts as that of a dropped table, so the table that has its
    /// name inherits its protections by name.
    pub fn carried_over(stored: &Checkpoint, next: &Checkpoint) -> BTreeMap<u32, Arc<TableDescription>> {
        if stored.source.is_same_database(&next.source) {
            return stored.descriptions.clone();
        }
        let as_dropped = |description: &Arc<TableDescription>| {
            Arc::new(TableDescription { dropped_at: Some(Lsn::ZERO), stale: None, ..(**description).clone() })
        };
        // No table of a user has so low an OID.
        (1..).zip(stored.descriptions.values().map(as_dropped)).collect()
    }

    pub fn get(&self, oid: u32) -> Option<&Arc<TableDescription>> {
        self.tables.get(&oid)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Arc<TableDescription>)> {
        self.tables.iter().map(|(oid, description)| (*oid, description))
    }

    /// Whether a table stays out although the patterns of `section` match its name, because it has had an excluded name.
    pub fn is_excluded(&self, oid: u32, name: &TableName, section: &TableConfig) -> bool {
        let is_other_name = |published_as: &Option<TableName>| published_as.as_ref() != Some(name);
        section.target.selector.is_some() && self.excluded.get(&oid).is_some_and(is_other_name)
    }

    /// The OIDs of the described tables that are not known to be dropped.
    pub fn existing_oids(&self) -> impl Iterator<Item = u32> {
        self.iter().filter(|(_, description)| description.dropped_at.is_none()).map(|(oid, _)| oid)
    }

    /// Returns what the checkpoint must store since the last call.
    pub fn take_observations(&mut self) -> Vec<Observation> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let observation =
            |table_oid| Observation::Description { table_oid, description: self.get(table_oid).cloned() };
        changed.map(observation).collect()
    }

    pub fn has_observations(&self) -> bool {
        !self.changed.is_empty()
    }

    fn store(&mut self, oid: u32, description: TableDescription) {
        if let Some(until) = description.partitions.awaits_truncate_until {
            self.next_truncate_check = Some(self.next_truncate_check.map_or(until, |next| next.min(until)));
        }
        if self.get(oid).is_none_or(|stored| **stored != description) {
            self.tables.insert(oid, Arc::new(description));
            self.changed.insert(oid);
        }
    }

    /// Changes the description of a table, if it has one.
    pub fn edit(&mut self, oid: u32, edit: impl FnOnce(&mut TableDescription)) {
        if let Some(mut description) = self.copy_of(oid) {
            edit(&mut description);
            self.store(oid, description);
        }
    }

    /// Returns a description to change in place, if it meets `condition`. It then counts as changed.
    pub(super) fn get_mut_if(
        &mut self,
        oid: u32,
        condition: impl FnOnce(&TableDescription) -> bool,
    ) -> Option<&mut TableDescription> {
        let description = self.tables.get_mut(&oid).filter(|description| condition(description))?;
        self.changed.insert(oid);
        Some(Arc::make_mut(description))
    }

    fn copy_of(&self, oid: u32) -> Option<TableDescription> {
        self.get(oid).map(|description| (**description).clone())
    }

    /// Returns the partitions in `reading` that were attached since their table's previous reading.
    pub fn attached_partitions(&self, reading: &CatalogReading) -> Vec<u32> {
        let mut attached = Vec::new();
        for after in reading.tables.values().flatten() {
            if let Some(before) = self.get(after.oid).and_then(|description| description.latest()) {
                attached.extend(partitions::attached_since(before, after));
            }
        }
        attached
    }

    /// Fails if a partitioned table is to be added, and its section does not say what a removed partition means.
    pub fn require_partition_choice(section: &TableConfig, table: &TableDefinition) -> Result<(), Fault> {
        let is_undecided = section.removed_partitions == RemovedPartitions::Undecided;
        if table.is_partitioned && is_undecided && section.publishes(Operation::Delete) {
            return Err(partitions::undecided_fault(&table.name, "is partitioned"));
        }
        Ok(())
    }

    /// Updates the descriptions from `reading` and from the connector file. A table without a description gets one if
    /// `is_source` says so. Every commit below `handled_below` must already be on its way to the checkpoint.
    pub fn observe(
        &mut self,
        file: &dyn Sections,
        reading: &CatalogReading,
        is_source: impl Fn(u32) -> bool,
        handled_below: Lsn,
    ) -> Result<(), Fault> {
        let now = reading.read_at;
        // The known tables come first, because a new table may inherit from one of them.
        for (&oid, definition) in &reading.tables {
            let Some(mut description) = self.copy_of(oid) else { continue };
            description.rewind_to(now);
            description.forget_before(handled_below);
            match definition {
                Some(definition) => self.add_reading(file, &mut description, definition, reading)?,
                None => {
                    description.dropped_at.get_or_insert(now);
                    description.stale = None;
                    description.partitions.awaits_truncate_until = None;
                }
            }
            self.store(oid, description);
        }
        for definition in reading.tables.values().flatten() {
            if self.get(definition.oid).is_none() && is_source(definition.oid) {
                let first = Reading { read_at: now, definition: definition.clone() };
                self.begin(file, definition.oid, &definition.name, Some(&first))?;
            }
        }
        self.forget_dropped(file, handled_below);
        Ok(())
    }

    /// Creates the description of a table. `first` is `None` if the table has already been dropped.
    fn begin(
        &mut self,
        file: &dyn Sections,
        oid: u32,
        name: &TableName,
        first: Option<&Reading>,
    ) -> Result<(), Fault> {
        let mut description = TableDescription::new(name.clone());
        description.has_unknown_past = self.published_oids.contains(&oid);
        let Some(first) = first else {
            // The table was probably a copy of another one with its name, so that one's columns stand in for its own.
            let mut namesakes =
                self.tables.values().filter(|other| other.name == *name && !other.protected.is_empty());
            if let Some(namesake) = namesakes.next_back() {
                description.readings.extend(
                    namesake.readings.last().map(|last| Reading { read_at: Lsn::ZERO, ..last.clone() }),
                );
                description.protected = namesake.protected.clone();
                description.other_names = namesake.other_names.clone();
                description.assumed_names = namesake.assumed_names.clone();
            }
            description.dropped_at = Some(Lsn::ZERO);
            description.settings =
                file.section_of(name).map(|section| settings::without_columns(section, name));
            self.store(oid, description);
            return Ok(());
        };
        let reading = CatalogReading { read_at: first.read_at, ..CatalogReading::default() };
        self.add_reading(file, &mut description, &first.definition, &reading)?;
        if !description.has_unknown_past && description.topic().is_some_and(|topic| self.has_orphans(topic)) {
            description.mark_stale(Staleness::of_rows_and_keys(first.read_at, REPLACED));
        }
        self.store(oid, description);
        Ok(())
    }

    /// Whether another table of this database has been published under the name that `table` has now.
    fn has_predecessor(&self, table: &TableDefinition) -> bool {
        self.iter().any(|(oid, other)| {
            let is_from_other_database = other.dropped_at == Some(Lsn::ZERO);
            oid != table.oid && !is_from_other_database && other.has_had_name(&table.name)
        })
    }

    /// Whether `topic` has records, and no table that exists is published to it.
    fn has_orphans(&self, topic: &str) -> bool {
        let mut users = self.tables.values().filter(|other| other.topic() == Some(topic));
        let is_used = self.used_topics.contains(topic) || users.clone().next().is_some();
        is_used && users.all(|other| other.dropped_at.is_some())
    }

    fn add_reading(
        &mut self,
        file: &dyn Sections,
        description: &mut TableDescription,
        definition: &Arc<TableDefinition>,
        reading: &CatalogReading,
    ) -> Result<(), Fault> {
        let now = reading.read_at;
        let before = description.readings.last().cloned();
        description.readings.push(Reading { read_at: now, definition: definition.clone() });
        if before.is_none() {
            description.last_original_column = definition.last_number();
        }
        let has_new_name = description.name != definition.name || before.is_none();
        if has_new_name {
            description.rename(&definition.name);
            // Inheriting again from the same table would cast doubt on the columns that have been renamed since.
            let is_already_replaced = |other: &TableDescription| {
                before.as_ref().is_some_and(|before| {
                    other.has_had_name(&before.definition.name)
                        && other.dropped_at.is_some_and(|at| at <= before.read_at)
                })
            };
            for (_, other) in
                self.iter().filter(|(oid, other)| *oid != definition.oid && !is_already_replaced(other))
            {
                inheritance::inherit(description, definition, other);
            }
        }
        if let Some(before) = &before {
            self.take_over_attached(description, &before.definition, definition, reading)?;
        }
        for parent in &definition.parents {
            description.add_name(&parent.name);
        }
        let section = file.section_of(&definition.name);
        let Some(section) =
            section.filter(|section| !self.is_excluded(definition.oid, &definition.name, section))
        else {
            // The table has left the connector. Another one may take over its topic.
            self.used_topics.extend(description.settings.take().map(|settings| settings.topic));
            description.stale = None;
            description.settle_latest_reading();
            return Ok(());
        };

        if has_new_name && self.has_predecessor(definition) {
            description.mark_stale(Staleness::of_rows_and_keys(now, REPLACED));
        }
        // Nothing shows which partitions were removed before the table had a description.
        if before.is_none() && description.has_unknown_past && definition.is_partitioned {
            description.partitions.has_kept_rows |= section.removed_partitions != RemovedPartitions::Delete;
        }

        let rules = Rules::new(file, section, description.names());
        let notices = protection::update(description, &rules, now);
        let settings = settings::of_table(&rules, definition);
        let earlier_settings = description.settings.replace(settings.clone());
        let after = description.settle_latest_reading();
        if let Some(before) = &before {
            let step = (&*before.definition, &*after.definition);
            settings::compare(description, &rules, (earlier_settings, &settings), step, now);
            migration::compare(description, section, step, &settings.key, now);
            partitions::compare(description, section, (before, &after), &reading.empty_partitions)?;
        }
        protection::check_named_columns(description, &rules)?;
        if before.is_none_or(|before| before.definition != after.definition) {
            self.notices.extend(notices);
        }
        Ok(())
    }

    /// Gives a partitioned table the protections of each table that has been attached to it since `before`. Fails if that
    /// is a table that `except` keeps out, because Postgres sends its rows under the name of the partitioned table.
    fn take_over_attached(
        &self,
        description: &mut TableDescription,
        before: &TableDefinition,
        after: &TableDefinition,
        reading: &CatalogReading,
    ) -> Result<(), Fault> {
        for oid in partitions::attached_since(before, after) {
            if let Some(attached) = self.get(oid) {
                inheritance::take_over(
                    description,
                    after,
                    attached,
                    &attached.readings,
                    Relationship::Certain,
                );
            }
            if self.excluded.contains_key(&oid) && !reading.empty_partitions.contains(&oid) {
                let cause = format!(
                    "a table that `except` keeps out (OID {oid}) has been attached to {}, whose topic would get its rows",
                    after.name
                );
                let fix = "Detach it again, or add the partitioned table to `except` too. To publish its rows, change \
                    `except` so that it no longer matches that table.";
                return Err(Fault::new(Code::Table, cause, fix));
            }
        }
        Ok(())
    }

    /// Forgets the dropped tables that the stream has passed, unless a later table of the same name needs them.
    fn forget_dropped(&mut self, file: &dyn Sections, handled_below: Lsn) {
        let is_passed =
            |description: &TableDescription| description.dropped_at.is_some_and(|at| at <= handled_below);
        let passed = Vec::from_iter(self.iter().filter(|(_, table)| is_passed(table)).map(|(oid, _)| oid));
        for oid in passed {
            let dropped = &self.tables[&oid];
            let has_successor = self.iter().any(|(other_oid, other)| {
                other.name == dropped.name
                    && (other.dropped_at, other_oid) != (dropped.dropped_at, oid)
                    && other.dropped_at.is_none_or(|at| Some(at) >= dropped.dropped_at)
            });
            let is_needed = file.section_of(&dropped.name).is_some_and(|section| {
                section.target.selector.is_none()
                    || has_renamed_protection(dropped)
                    || dropped.partitions.has_kept_rows
            });
            if has_successor || !is_needed {
                self.used_topics.extend(dropped.topic().map(str::to_owned));
                self.tables.remove(&oid);
                self.changed.insert(oid);
            }
        }
    }

    /// Describes the rows that `transaction` has written to a table that is published under `section`. `partitions` has
    /// the partitions that the stream has named for those rows since the last call.
    pub fn describe(
        &mut self,
        file: &dyn Sections,
        section: &TableConfig,
        (streamed, partitions): (&StreamedRelation, &[u32]),
        transaction: &Transaction,
        type_names: &TypeNames,
    ) -> Result<StreamedVersion, Fault> {
        let relation = &streamed.relation;
        if self.get(relation.oid).is_none() {
            let later = streamed.later_reading.as_ref();
            let name = later.map_or(&relation.name, |reading| &reading.definition.name);
            self.begin(file, relation.oid, name, later)?;
        }
        let mut description = (*self.tables[&relation.oid]).clone();
        description.add_name(&relation.name);
        let rules = Rules::new(file, section, description.names());
        let version = streamed::describe(&mut description, &rules, streamed, transaction, type_names);
        if let Some(later) = streamed.later_reading.as_ref().filter(|later| later.definition.is_partitioned) {
            for partition_oid in partitions {
                streamed::record_partition(&mut description, &rules, *partition_oid, later)?;
            }
        }
        description.remove_protected_defaults();
        if description.dropped_at.is_some() || description.settings.is_none() {
            description.stale = None;
        }
        self.store(relation.oid, description);
        Ok(version)
    }

    /// Records that the stream has skipped a change of a published table, because the file does not select the name that
    /// the table had at `commit_lsn`.
    pub fn record_skipped_change(&mut self, oid: u32, commit_lsn: Lsn) {
        self.edit(oid, |description| {
            let was_published = description.reading_before(commit_lsn).is_some();
            if was_published && description.settings.is_some() && description.dropped_at.is_none() {
                description.mark_stale(Staleness::of_rows_and_keys(commit_lsn, "it was renamed"));
            }
        });
    }

    /// Records that the stream has delivered a `TRUNCATE` of the whole table.
    pub fn record_truncate(&mut self, section: &TableConfig, oid: u32, xid: u32, commit_lsn: Lsn) {
        self.edit(oid, |description| {
            if description.latest().is_some_and(|latest| latest.is_partitioned) {
                let history = &mut description.partitions;
                history.streamed_truncate_xid = Some(xid);
                if history.awaited_truncate_xid.take_if(|awaited| *awaited == xid).is_some() {
                    history.awaits_truncate_until = None;
                }
            }
            // The flat format has no record for a truncate, so the rows need deletes.
            let is_wanted = section.operations.contains(&Operation::Truncate);
            if is_wanted && !section.publishes(Operation::Truncate) && description.dropped_at.is_none() {
                description.mark_stale(Staleness::of_keys(commit_lsn, "it was truncated"));
            }
        });
    }

    /// Call this when the stream has delivered every commit below `lsn`. A `TRUNCATE` of a whole table that is still
    /// awaited by then was one of its partitions.
    pub fn check_awaited_truncates(&mut self, file: &dyn Sections, lsn: Lsn) -> Result<(), Fault> {
        if self.next_truncate_check.is_none_or(|next| lsn < next) {
            return Ok(());
        }
        self.next_truncate_check = None;
        let awaited = |(oid, table): (u32, &Arc<TableDescription>)| {
            Some((oid, table.partitions.awaits_truncate_until?))
        };
        for (oid, until) in Vec::from_iter(self.iter().filter_map(awaited)) {
            let mut description = (*self.tables[&oid]).clone();
            if until <= lsn {
                description.partitions.awaits_truncate_until = None;
                if let Some(section) = file.section_of(&description.name) {
                    partitions::record_removal(&mut description, section, until)?;
                }
            }
            self.store(oid, description);
        }
        Ok(())
    }
}

/// Whether a column is protected only because of a name that it no longer has.
fn has_renamed_protection(description: &TableDescription) -> bool {
    let attributes = description.latest().into_iter().flat_map(|latest| &latest.attributes);
    attributes.into_iter().any(|attribute| {
        description
            .protected
            .get(&attribute.number)
            .is_some_and(|p| !p.names.contains(&attribute.column.name))
    })
}
