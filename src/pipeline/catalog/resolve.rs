//! Decides which tables are a connector's sources, from its file, the catalog and its checkpoint.
//!
//! A start does this, and the watch repeats it and ends the run if the result has changed. An ordinary table is known by
//! its OID, so a table that takes another one's name is a new table.
//!
//! A mistake in the file stops the connector, but a migration must not. So a table that a migration has dropped is waited
//! for, and one that it has created and that cannot be published is passed over with a warning.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use outfall_core::capture::TableConfig;
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::patterns::{Match, find_matches};
use super::{exclusions, validate_tables};
use crate::config::{Connector, TableMemory, TableSelection, WaitingTable};
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline::checkpoint_store::peek_checkpoint;
use crate::postgres::Session;
use crate::postgres::catalog::publication::{self, PublicationSpec};
use crate::postgres::catalog::replica_identity;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::table_lookup::{self, Listing, Located};

/// Returns the connector with one section for each table that it would publish, for a command.
///
/// A command reports for itself what it cannot reach. So this does without the checkpoint if that cannot be read, and
/// without Postgres if there are no patterns.
pub async fn resolve(connector: &Arc<Connector>) -> Result<Arc<Connector>, Fault> {
    if !connector.has_patterns() && !connector.has_tables() {
        return Ok(connector.clone());
    }
    let session = match Session::connect(&connector.postgres.conninfo).await {
        Err(_) if !connector.has_patterns() => return Ok(connector.clone()),
        outcome => outcome?,
    };
    let mut checkpoint = None;
    if connector.has_tables() {
        checkpoint =
            peek_checkpoint(connector, Some(&session), None, ReadMode::Settled).await.unwrap_or_default();
    }
    resolve_in(connector, &session, TableMemory::of(checkpoint.as_ref()), &[]).await.map(Arc::new)
}

/// Resolves a connector that a run has already resolved. Returns `None` if that run can go on as it is.
pub async fn resolve_again(connector: &Connector, session: &Session) -> Result<Option<Connector>, Fault> {
    let selection = &connector.selection;
    let memory = TableMemory { exclusions: selection.exclusions.clone(), ..selection.memory.clone() };
    let waiting = Vec::from_iter(selection.waiting.iter().map(|(table, _)| table.clone()));
    let current = resolve_in(connector, session, memory, &waiting).await?;
    let outbox_names = |connector: &Connector| {
        Vec::from_iter(connector.outboxes.iter().map(|outbox| outbox.target.to_string()))
    };
    let is_outdated = current.selection.outdates(selection)
        || outbox_names(&current) != outbox_names(connector)
        || current.selection.warnings.iter().any(|warning| !selection.warnings.contains(warning));
    Ok(is_outdated.then_some(current))
}

/// Resolves the connector over an open session. The tables that a section names come before those that match a pattern.
/// An outbox never also becomes an ordinary table, and the `waiting` tables do not become sources.
pub async fn resolve_in(
    connector: &Connector,
    session: &Session,
    memory: TableMemory,
    waiting: &[WaitingTable],
) -> Result<Connector, Fault> {
    let mut resolved = connector.unresolved();
    if !connector.has_patterns() && !connector.has_tables() {
        return Ok(resolved);
    }
    let targets = resolved.outboxes.iter().map(|outbox| &outbox.target);
    let targets = targets.chain(resolved.tables.iter().map(|section| &section.target));
    let names = Vec::from_iter(targets.map(|target| (&target.schema, &target.table)));
    let mut named_outboxes = table_lookup::locate(session, &names).await?;
    let named = BTreeSet::from_iter(named_outboxes.iter().flatten().map(|table| table.oid));
    let named_tables = named_outboxes.split_off(resolved.outboxes.len());

    let mut listing = Listing::default();
    if connector.has_patterns() {
        listing = table_lookup::candidates(session).await?;
        let outboxes = named_outboxes.iter().flatten().map(|table| table.oid).collect();
        take_outboxes(&mut resolved, session, &mut listing, &named, outboxes).await?;
    }
    let selection = TableSelection { memory, ..TableSelection::default() };
    let mut selector =
        TableSelector { file: &resolved, session, selection, chosen: Vec::new(), absent: Vec::new() };
    selector.choose_named(named_tables).await?;
    selector.choose_matches(listing, &named).await?;
    selector.pass_over_unpublishable().await?;
    selector.separate_topics();
    selector.remember_awaited();

    let TableSelector { mut selection, chosen, mut absent, .. } = selector;
    resolved.tables.clear();
    for Chosen { section, table, .. } in chosen {
        let oid = table.as_ref().map(|table| table.oid);
        selection.tables.extend(table.map(|table| (table.oid, table.name)));
        match waiting.iter().find(|table| Some(table.oid) == oid) {
            Some(table) => {
                absent.extend(section.target.selector.is_none().then(|| section.clone()));
                selection.waiting.push((table.clone(), section));
            }
            None => resolved.tables.push(section),
        }
    }
    resolved.absent_tables = absent;
    resolved.selection = Arc::new(selection);
    Ok(resolved)
}

/// Adds the outboxes that match a pattern to `resolved`, and removes all outboxes and their partitions from `listing`.
async fn take_outboxes(
    resolved: &mut Connector,
    session: &Session,
    listing: &mut Listing,
    named: &BTreeSet<u32>,
    mut outboxes: BTreeSet<u32>,
) -> Result<(), Fault> {
    let patterns = Vec::from_iter(resolved.outbox_patterns.iter().map(|outbox| &outbox.target));
    if !patterns.is_empty() {
        let is_via_root = publication::is_via_root(session, &resolved.postgres.publication).await?;
        for found in find_matches(listing.tables.iter(), &patterns, named, is_via_root)? {
            let mut outbox = resolved.outbox_patterns[found.pattern].clone();
            outbox.target.narrow_to(&found.table.name);
            resolved.outboxes.push(outbox);
        }
        let matching =
            listing.tables.iter().filter(|table| patterns.iter().any(|target| target.selects(&table.name)));
        outboxes.extend(matching.map(|table| table.oid));
    }
    listing
        .tables
        .retain(|table| !table.ancestors.iter().chain([&table.oid]).any(|oid| outboxes.contains(oid)));
    Ok(())
}

/// A section that is to become a source.
struct Chosen {
    section: TableConfig,
    /// The number of the section in the connector that has no matches yet.
    number: usize,
    /// `None` if the table does not exist, which the catalog will report.
    table: Option<Located>,
}

/// Builds a [`TableSelection`], one rule at a time.
struct TableSelector<'a> {
    /// The connector, with only its named ordinary tables.
    file: &'a Connector,
    session: &'a Session,
    selection: TableSelection,
    chosen: Vec<Chosen>,
    /// See [`Connector::absent_tables`].
    absent: Vec<TableConfig>,
}

impl TableSelector<'_> {
    /// Chooses the sections that name a table, unless that table is missing and is to be waited for.
    async fn choose_named(&mut self, tables: Vec<Option<Located>>) -> Result<(), Fault> {
        let memory = &self.selection.memory;
        let mut present_names = BTreeMap::new();
        if tables.iter().any(Option::is_none) {
            let oids = Vec::from_iter(memory.sources.keys().copied());
            present_names = table_lookup::existing(self.session, &oids, &[]).await?;
        }
        for (index, (section, table)) in self.file.tables.iter().cloned().zip(tables).enumerate() {
            let target = &section.target;
            let was_published = memory.names().any(|name| target.is_named(name));
            if table.is_some() || !(was_published || section.waits_until_ready) {
                self.chosen.push(Chosen { section, number: self.file.outboxes.len() + index, table });
                continue;
            }
            let mut published = memory.sources.iter().filter(|(_, name)| target.is_named(name));
            match published.find_map(|(oid, name)| Some((name, present_names.get(oid)?))) {
                Some((name, present_name)) => self.selection.problems.push(renamed_fault(name, present_name)),
                None if !was_published => self.selection.warnings.push(format!(
                    "the table {target} does not exist. The connector publishes it once it is created."
                )),
                None => self.selection.warnings.push(format!(
                    "the table {target} has been dropped. The connector publishes it again when a table of that name is \
                     created. If it is gone for good, remove its section."
                )),
            }
            self.absent.push(section);
        }
        Ok(())
    }

    /// Chooses the tables that match a pattern, apart from the excluded ones and those of extensions.
    async fn choose_matches(&mut self, listing: Listing, named: &BTreeSet<u32>) -> Result<(), Fault> {
        let TableSelector { file, session, selection, chosen, .. } = self;
        if file.table_patterns.is_empty() {
            selection.exclusions = selection.memory.exclusions.clone();
            return Ok(());
        }
        let search = exclusions::Search {
            connector: file,
            memory: &selection.memory,
            tables: &listing.tables,
            named,
            now: listing.read_at,
        };
        selection.exclusions = search.run(session).await?;
        selection.lifted_patterns = exclusions::compile(selection.exclusions.lifted_patterns.keys());
        let patterns = Vec::from_iter(file.table_patterns.iter().map(|section| &section.target));

        let mut eligible = Vec::new();
        for table in &listing.tables {
            let is_source = selection.memory.sources.contains_key(&table.oid);
            let excluded =
                selection.exclusions.tables.get(&table.oid).filter(|table| table.ended_at.is_none());
            if excluded.is_none() && (!table.is_from_extension || is_source || named.contains(&table.oid)) {
                eligible.push(table);
            } else if patterns.iter().any(|target| target.selects(&table.name)) {
                selection.passed_over.insert(table.oid);
                // Nobody expects to see a partition of an excluded table, unless it has been published.
                if let Some(excluded) = excluded.filter(|_| is_source || table.ancestors.is_empty()) {
                    selection.warnings.push(excluded_warning(&table.name, excluded.matched_name()));
                }
            }
        }
        // A section that refuses a partitioned table takes its partitions instead, unless the user's publication hides them.
        // The connector's own publication hides them too, once it has a partitioned table.
        let is_published = |oid| named.contains(oid) || selection.memory.sources.contains_key(oid);
        let has_parent = listing.tables.iter().any(|table| table.is_partitioned && is_published(&table.oid));
        let is_via_root =
            if !has_parent && file.table_patterns.iter().all(|section| section.refuses_partitioned) {
                validate_tables::is_root_chosen(session, file).await?
            } else {
                publication::is_via_root(session, &file.postgres.table_publication).await?
            };
        for Match { pattern, table } in find_matches(eligible.into_iter(), &patterns, named, is_via_root)? {
            let mut section = file.table_patterns[pattern].clone();
            section.target.narrow_to(&table.name);
            let table = Some(Located { oid: table.oid, name: table.name.clone(), is_table: true });
            chosen.push(Chosen { section, number: file.first_table_pattern() + pattern, table });
        }
        if chosen.is_empty() && file.table_patterns.iter().any(|section| section.waits_until_ready) {
            selection.warnings.push("no table matches the patterns for ordinary tables yet.".into());
        }
        selection.warnings.extend(exclusions::limit(&mut selection.exclusions));
        selection.ordinary_schemas = listing.ordinary_schemas;
        Ok(())
    }

    /// Returns the OID of the section's table, if that is new to the connector and the connector may run without it.
    fn optional_table(&self, chosen: &Chosen) -> Option<u32> {
        let sources = &self.selection.memory.sources;
        let table =
            chosen.table.as_ref().filter(|table| table.is_table && !sources.contains_key(&table.oid))?;
        (chosen.section.waits_until_ready || !self.is_asked_for(chosen)).then_some(table.oid)
    }

    /// Whether the file names the section's table, and the connector has never published a table of that name.
    fn is_asked_for(&self, chosen: &Chosen) -> bool {
        let target = &chosen.section.target;
        target.selector.is_none() && !self.selection.memory.names().any(|name| target.is_named(name))
    }

    /// Passes over the new tables that cannot be published.
    async fn pass_over_unpublishable(&mut self) -> Result<(), Fault> {
        let TableSelector { file, session, .. } = *self;
        let oids = Vec::from_iter(self.chosen.iter().filter_map(|chosen| self.optional_table(chosen)));
        if oids.is_empty() {
            return Ok(());
        }
        let tables = Table::read(session, &oids).await?;
        let name = &file.postgres.table_publication;
        let spec = PublicationSpec { name, tables: tables.values().collect(), operations: Vec::new() };
        let state = publication::read(session, &file.postgres, &spec).await?;
        let indexes = BTreeMap::from_iter(tables.keys().zip(0..));
        let is_root_chosen = validate_tables::is_root_chosen(session, file).await?;

        let mut causes = BTreeMap::new();
        for chosen in &self.chosen {
            let Some(table) = chosen.table.as_ref().and_then(|table| tables.get(&table.oid)) else {
                continue;
            };
            let is_listed =
                publication::membership(state.as_ref(), indexes[&table.oid]) != publication::NOT_LISTED;
            let is_match = chosen.section.target.selector.is_some();
            let needs_identity =
                !is_listed && (is_match || publication::needs_identity(&chosen.section.operations));
            let without_identity = table.identity.table_without_identity.as_ref().filter(|_| needs_identity);
            // At a first start, a partitioned table that the file refuses is an error, as the user can still choose.
            let allows_partitioned =
                is_root_chosen || !(self.selection.memory.has_checkpoint || chosen.section.waits_until_ready);
            // Settings that do not fit a named table are a mistake in the file, which waiting would not correct.
            let is_refused_parent =
                table.is_partitioned && chosen.section.refuses_partitioned && !allows_partitioned;
            if self.is_asked_for(chosen) && without_identity.is_none() && !is_refused_parent {
                continue;
            }
            let cause = without_identity.map(|name| replica_identity::missing_fault(name)).or_else(|| {
                validate_tables::problems(file, chosen.number, table, allows_partitioned).into_iter().next()
            });
            causes.extend(cause.map(|cause| (table.oid, cause)));
        }
        self.pass_over(&causes);
        Ok(())
    }

    /// Keeps two tables off one topic, if they share it only because characters in their names became underscores.
    fn separate_topics(&mut self) {
        let sources = &self.selection.memory.sources;
        let located = self.chosen.iter().filter_map(|chosen| Some((chosen, chosen.table.as_ref()?)));
        let mut by_priority = Vec::from_iter(located);
        by_priority.sort_by_key(|(_, table)| !sources.contains_key(&table.oid));
        let mut owners = BTreeMap::new();
        let mut causes = BTreeMap::new();
        for (chosen, table) in by_priority {
            let Ok(topic) = chosen.section.topic_of(&table.name) else { continue };
            let exact_topic = chosen.section.exact_topic_of(&table.name);
            if exact_topic != topic {
                self.selection.inexact_topics.insert(topic.clone());
            }
            let (owner, owners_topic) =
                owners.entry(topic.clone()).or_insert((&table.name, exact_topic.clone()));
            if *owners_topic == exact_topic {
                continue;
            }
            let fault = shared_topic_fault(&table.name, owner, &topic);
            if sources.contains_key(&table.oid) {
                self.selection.warnings.push(fault.to_string());
            } else if self.optional_table(chosen).is_some() && !self.is_asked_for(chosen) {
                causes.insert(table.oid, fault);
            } else {
                self.selection.problems.push(fault);
            }
        }
        self.pass_over(&causes);
    }

    /// Remembers each named table that the connector runs without, until that table has become a source.
    fn remember_awaited(&mut self) {
        let memory = &self.selection.memory;
        let was_awaited =
            |section: &&TableConfig| memory.exclusions.awaited.contains(&section.target.to_string());
        let is_no_source =
            |section: &&TableConfig| !memory.sources.values().any(|name| section.target.is_named(name));
        let is_new = |section: &&TableConfig| !memory.names().any(|name| section.target.is_named(name));
        let joining = self.file.tables.iter().filter(was_awaited).filter(is_no_source);
        let sections = joining.chain(self.absent.iter().filter(is_new));
        self.selection.exclusions.awaited = sections.map(|section| section.target.to_string()).collect();
    }

    /// Leaves out the tables that have one of `causes`, which are by OID.
    fn pass_over(&mut self, causes: &BTreeMap<u32, Fault>) {
        for chosen in std::mem::take(&mut self.chosen) {
            let Some((table, cause)) =
                chosen.table.as_ref().and_then(|table| Some((table, causes.get(&table.oid)?)))
            else {
                self.chosen.push(chosen);
                continue;
            };
            let alternative =
                if chosen.section.target.selector.is_some() { " Or add it to `except`." } else { "" };
            self.selection.passed_over.insert(table.oid);
            self.selection
                .warnings
                .push(format!("the table {} is not captured, since {cause}{alternative}", table.name));
            if chosen.section.target.selector.is_none() {
                self.absent.push(chosen.section);
            }
        }
    }
}

fn excluded_warning(table: &TableName, excluded_as: &TableName) -> String {
    format!(
        "the table {table} is not captured, since `except` leaves out {excluded_as}, and it has had that name or may have \
         been a partition of that table. To publish it, name it in a [[table]] section. Or add it to `except`."
    )
}

fn renamed_fault(name: &TableName, present_name: &TableName) -> Fault {
    Fault::new(
        Code::Table,
        format!("the table {name} has been renamed to {present_name}"),
        "Set `table` to the new name in the connector file. Or create a table with the old name, which then takes its place.",
    )
}

fn shared_topic_fault(table: &TableName, owner: &TableName, topic: &str) -> Fault {
    let cause = format!(
        "{table} has the same topic as {owner}, {}, where their keys collide. Each character that Kafka does not allow \
         becomes an underscore",
        quoted(topic)
    );
    Fault::new(Code::Topic, cause, "Give it a [[table]] section with a `topic` of its own.")
}
