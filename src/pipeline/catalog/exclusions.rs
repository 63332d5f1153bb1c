//! Finds the tables that `except` keeps out, whatever they are called now.
//!
//! A table is excluded if `except` matches its name, a name that it had, or a table that it is or was a partition of.
//! Only a section that names the table overrides that.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::Pattern;
use outfall_core::checkpoint::{ExcludedTable, Exclusions};
use outfall_core::event::{Lsn, TableName};
use outfall_core::fault::Fault;

use crate::config::{Connector, TableMemory};
use crate::postgres::Session;
use crate::postgres::catalog::table_lookup::{self, Candidate, ColumnNames};

/// The most excluded tables that a checkpoint remembers.
const MAX_REMEMBERED: usize = 4000;

/// The inputs from which the exclusions are worked out.
pub struct Search<'a> {
    pub connector: &'a Connector,
    pub memory: &'a TableMemory,
    pub tables: &'a [Candidate],
    /// The OIDs of the tables that a section names.
    pub named: &'a BTreeSet<u32>,
    /// The end of the WAL just after `tables` were listed.
    pub now: Lsn,
}

impl Search<'_> {
    /// Returns the exclusions that hold now, and those that still hold for a backlog.
    pub async fn run(&self, session: &Session) -> Result<Exclusions, Fault> {
        let mut found = self.by_name();
        self.add_partitions(&mut found);
        let partitioned =
            self.tables.iter().filter(|table| table.is_partitioned && found.contains_key(&table.oid));
        let mut oids = Vec::from_iter(partitioned.map(|table| table.oid));
        if !oids.is_empty() || self.stored_parents().next().is_some() {
            let suspects =
                Vec::from_iter(self.tables.iter().filter(|table| self.is_new_match(table, &found)));
            let parent_count = oids.len();
            oids.extend(suspects.iter().map(|table| table.oid));
            let columns = table_lookup::column_names(session, &oids).await?;
            for oid in &oids[..parent_count] {
                if let (Some(parent), Some(columns)) = (found.get_mut(oid), columns.get(oid)) {
                    parent.columns = columns.names.clone();
                }
            }
            self.add_former_partitions(&suspects, &columns, &mut found);
            self.add_partitions(&mut found);
        }
        Ok(self.with_ended(found))
    }

    fn entry(&self, table: &Candidate, excluded_as: &TableName) -> ExcludedTable {
        let stored =
            self.memory.exclusions.tables.get(&table.oid).and_then(|stored| stored.published_as.as_ref());
        let published_as = self.memory.sources.get(&table.oid).or(stored).filter(|name| **name != table.name);
        ExcludedTable {
            name: table.name.clone(),
            excluded_as: Some(excluded_as.clone()).filter(|name| *name != table.name),
            published_as: published_as.cloned(),
            columns: Vec::new(),
            ended_at: None,
            is_dropped: false,
        }
    }

    /// The stored exclusions that the file has not lifted.
    fn stored(&self) -> impl Iterator<Item = (&u32, &ExcludedTable)> {
        let stored = self.memory.exclusions.tables.iter();
        stored.filter(|(_, table)| table.ended_at.is_none() && self.connector.excludes(table.matched_name()))
    }

    fn stored_parents(&self) -> impl Iterator<Item = &ExcludedTable> {
        self.stored().map(|(_, table)| table).filter(|table| !table.columns.is_empty())
    }

    /// Finds the tables that are excluded under their present name or a remembered one.
    fn by_name(&self) -> BTreeMap<u32, ExcludedTable> {
        let existing = BTreeSet::from_iter(self.tables.iter().map(|table| table.oid));
        let stored = BTreeMap::from_iter(self.stored());
        // A table that has taken the place of an excluded one, as after a restore from a dump, inherits its exclusion.
        let replaced = stored.iter().filter(|(oid, _)| !existing.contains(oid));
        let replaced = BTreeMap::from_iter(replaced.map(|(_, table)| (&table.name, table)));
        let mut found = BTreeMap::new();
        for table in self.tables.iter().filter(|table| !self.named.contains(&table.oid)) {
            let stored = stored.get(&table.oid).or_else(|| replaced.get(&table.name).copied());
            let excluded_as = match stored {
                Some(stored) if stored.published_as.as_ref() != Some(&table.name) => stored.matched_name(),
                _ if self.connector.excludes(&table.name) => &table.name,
                _ => continue,
            };
            found.insert(table.oid, self.entry(table, excluded_as));
        }
        found
    }

    fn add_partitions(&self, found: &mut BTreeMap<u32, ExcludedTable>) {
        for table in self.tables.iter().filter(|table| !self.named.contains(&table.oid)) {
            if !found.contains_key(&table.oid)
                && let Some(parent) = table.ancestors.iter().find_map(|oid| found.get(oid))
            {
                let mut entry = self.entry(table, parent.matched_name());
                // A partition leaves and comes back together with its parent.
                if parent.published_as.is_some() {
                    entry.published_as = Some(table.name.clone());
                }
                found.insert(table.oid, entry);
            }
        }
    }

    /// Whether the table would join the connector through a pattern.
    fn is_new_match(&self, table: &Candidate, found: &BTreeMap<u32, ExcludedTable>) -> bool {
        !found.contains_key(&table.oid)
            && !self.named.contains(&table.oid)
            && !self.memory.sources.contains_key(&table.oid)
            && self.connector.table_source(&table.name).is_some()
    }

    /// Adds those of `suspects` that may have been partitions of an excluded table while Outfall was not looking.
    fn add_former_partitions(
        &self,
        suspects: &[&Candidate],
        columns: &BTreeMap<u32, ColumnNames>,
        found: &mut BTreeMap<u32, ExcludedTable>,
    ) {
        let parents = found.values().filter(|table| !table.columns.is_empty()).chain(self.stored_parents());
        let parents = Vec::from_iter(parents.cloned());
        // A partition of another table belongs to that table, whatever it was before.
        for table in suspects.iter().filter(|table| table.ancestors.is_empty()) {
            let Some(own) = columns.get(&table.oid).filter(|own| own.may_be_detached) else { continue };
            // The table that has taken over a parent's name is its successor, as after a migration that swaps tables.
            let is_parent = |parent: &&ExcludedTable| {
                parent.resembles(&own.names) && parent.published_as.as_ref() != Some(&table.name)
            };
            if let Some(parent) = parents.iter().find(is_parent) {
                found.insert(table.oid, self.entry(table, parent.matched_name()));
            }
        }
    }

    /// Adds the exclusions that have ended to those that hold.
    fn with_ended(&self, mut tables: BTreeMap<u32, ExcludedTable>) -> Exclusions {
        let stored = &self.memory.exclusions;
        let existing = BTreeSet::from_iter(self.tables.iter().map(|table| table.oid));
        for (oid, table) in &stored.tables {
            let ended_at = table.ended_at.or(Some(self.now));
            let is_dropped = !existing.contains(oid);
            tables.entry(*oid).or_insert_with(|| ExcludedTable { ended_at, is_dropped, ..table.clone() });
        }

        let patterns =
            Vec::from_iter(self.connector.except_patterns().map(|pattern| pattern.text().to_owned()));
        let lifted = Vec::from_iter(stored.patterns.iter().filter(|text| !patterns.contains(text)));
        // The earlier file also excluded the tables that were created since its last run.
        for pattern in compile(lifted.iter().copied()) {
            let is_match = |table: &&Candidate| pattern.matches_table(&table.name);
            let matched = BTreeSet::from_iter(self.tables.iter().filter(is_match).map(|table| table.oid));
            for table in self.tables.iter().filter(|table| !self.memory.sources.contains_key(&table.oid)) {
                if table.ancestors.iter().chain([&table.oid]).any(|oid| matched.contains(oid)) {
                    let ended = ExcludedTable { ended_at: Some(self.now), ..self.entry(table, &table.name) };
                    tables.entry(table.oid).or_insert(ended);
                }
            }
        }
        let mut lifted_patterns = stored.lifted_patterns.clone();
        lifted_patterns.extend(lifted.into_iter().map(|text| (text.clone(), self.now)));
        Exclusions { patterns, lifted_patterns, tables, ..Exclusions::default() }
    }
}

/// Compiles patterns that a connector file once had in `except`.
pub fn compile<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<Pattern> {
    texts.filter_map(|text| Pattern::case_insensitive(text).ok()).collect()
}

/// Drops the tables beyond [`MAX_REMEMBERED`], and returns a warning if there were any. It keeps those first that
/// nothing else would keep out.
pub fn limit(exclusions: &mut Exclusions) -> Option<String> {
    if exclusions.tables.len() <= MAX_REMEMBERED {
        return None;
    }
    let mut tables = Vec::from_iter(std::mem::take(&mut exclusions.tables));
    tables.sort_by_key(|(_, table)| (table.columns.is_empty(), table.excluded_as.is_none()));
    exclusions.tables.extend(tables.into_iter().take(MAX_REMEMBERED));
    Some(format!(
        "`except` leaves out more than {MAX_REMEMBERED} tables. The newest of them are excluded only for as long as they keep \
         their names. Narrow `tables` instead."
    ))
}
