//! Compares a connector file with the database. A start, the watch, `check` and `recover` all go by
//! this, so they cannot disagree about what is wrong.

pub mod patterns;
pub mod validate_tables;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outfall_core::capture::Trust;
use outfall_core::checkpoint::{
    Checkpoint, LatePublication, Publication, Signing, SlotIdentity, Stage, TrackedTable,
};
use outfall_core::delivery::ownership::{self, Claimant};
use outfall_core::delivery::source_checks::{self, SourceFacts};
use outfall_core::delivery::{self, StartFacts, StartPlan};
use outfall_core::event::{Lsn, Operation};
use outfall_core::fault::{Code, Fault};

use super::checkpoint_store::peek;
use crate::config::{Connector, Source};
use crate::kafka::checkpoint_topic::ReadMode;
use crate::kafka::{Producer, TopicIds};
use crate::postgres::catalog::publication::{self, PublicationSpec};
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::{published_operations, slot};
use crate::postgres::{Replication, Server, ServerIdentity, Session, Settings};
use crate::wal_messages::signature::Keys;
use crate::wal_messages::{self, content};
use crate::{cleanup, dead_letters};

pub struct Catalog {
    pub server: Server,
    /// One for each outbox, unless `problems` says that some are missing.
    pub tables: Vec<Table>,
    /// The same for the ordinary tables.
    pub captured: Vec<Table>,
    /// The number of the source of each of those two, one after the other.
    pub sources: Vec<usize>,
    messages: Vec<TrackedTable>,
    operations: Vec<Operation>,
    /// One publication serves both kinds of table.
    is_shared: bool,
    pub publication: Option<publication::PublicationState>,
    pub table_publication: Option<publication::PublicationState>,
    pub problems: Vec<Fault>,
    /// Those of the problems that are about a column which may have been dropped. Rows that wait can still have it.
    misfits: Vec<Fault>,
    /// For each outbox, see [`fit::optional_columns`].
    optional_columns: Vec<Vec<(&'static str, bool)>>,
    /// The schemas in which an outbox's pattern can match new tables.
    open_schemas: Vec<String>,
    pub message_keys: Option<Keys>,
    connector_name: String,
    /// Where the WAL ended once the catalog had been read.
    pub taken_at: Lsn,
}

impl Catalog {
    pub async fn take(session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        let (settings, server) = (&connector.postgres, Server::read(session).await?);
        let is_captured =
            |operation: &Operation| connector.tables.iter().any(|it| it.operations.contains(operation));
        let mut survey = Catalog {
            problems: server.problems(settings),
            server,
            tables: Vec::new(),
            captured: Vec::new(),
            sources: Vec::new(),
            messages: Vec::new(),
            operations: Operation::NAMES
                .into_iter()
                .map(|(_, operation)| operation)
                .filter(is_captured)
                .collect(),
            is_shared: settings.publication == settings.table_publication,
            publication: None,
            table_publication: None,
            misfits: Vec::new(),
            optional_columns: Vec::new(),
            open_schemas: Vec::new(),
            message_keys: None,
            connector_name: connector.name.clone(),
            taken_at: Lsn::ZERO,
        };
        survey.problems.extend(slot::two_phase_problem(session, settings).await?);
        for (source, feed) in
            connector.sources().enumerate().filter(|(_, feed)| !matches!(feed, Source::Messages(_)))
        {
            match Table::find(session, &feed.target().schema, &feed.target().table).await {
                Err(fault) if fault.code == Code::Table => survey.problems.push(fault),
                Err(fault) => return Err(fault),
                Ok(table) => {
                    if survey.all_tables().any(|known| known.oid == table.oid) {
                        let cause = format!("two sections name {}", table.name);
                        survey.problems.push(Fault::new(Code::Table, cause, "Remove one of them."));
                    }
                    survey
                        .problems
                        .extend(validate_tables::problems(session, connector, source, &table).await?);
                    survey.sources.push(source);
                    if feed.outbox().is_some() {
                        survey.note_outbox(connector, source, &table);
                    }
                    if feed.outbox().is_some() { &mut survey.tables } else { &mut survey.captured }
                        .push(table);
                }
            }
        }
        if connector.sources().next().is_none() {
            survey.problems.push(Fault::new(
                Code::Table,
                "no table matches the connector's patterns",
                "A pattern must match the whole of schema.table, and a [[table]] needs a replica identity.",
            ));
        }
        let (mut states, mut problems) = (Vec::new(), Vec::new());
        for wish in survey.wishes(settings) {
            let state = publication::read(session, settings, &wish).await?;
            problems.extend(
                state.iter().filter(|_| !wish.tables.is_empty()).flat_map(|state| state.problems(&wish)),
            );
            states.push(state);
        }
        survey.problems.extend(problems);
        survey.set_publications(states);
        survey.taken_at = Server::wal_end(session).await?;
        survey.note_messages(session, connector).await?;
        Ok(survey)
    }

    fn note_outbox(&mut self, connector: &Connector, source: usize, table: &Table) {
        if table.column_history.has_dropped_columns() {
            self.misfits.extend(validate_tables::column_problems(connector, source, table));
        }
        self.optional_columns.push(validate_tables::optional_columns(connector, source, table));
        let selector = connector.outboxes[source].target.selector.as_ref();
        if selector.is_some_and(|it| it.may_match_several_tables())
            && !self.open_schemas.contains(&table.name.schema)
        {
            self.open_schemas.push(table.name.schema.clone());
        }
    }

    async fn note_messages(&mut self, session: &Session, connector: &Connector) -> Result<(), Fault> {
        if connector.messages.iter().any(|section| section.trust != Some(Trust::EveryRole)) {
            match wal_messages::keys::read(session).await {
                Ok(keys) => self.message_keys = Some(keys),
                Err(fault) if fault.class == outfall_core::fault::Class::NeedsPerson => {
                    self.problems.push(fault)
                }
                Err(fault) => return Err(fault),
            }
        }
        for section in &connector.messages {
            let keys = self.message_keys.as_ref().filter(|_| section.trust != Some(Trust::EveryRole));
            self.messages.push(TrackedTable {
                signing: keys.map(|keys| Signing { from: self.taken_at, key_id: keys.id() }),
                ..TrackedTable::new(content::shape(section).table, TrackedTable::MESSAGES_OID, 0)
            });
        }
        Ok(())
    }

    /// Fails if an outbox lacks a column that its section names, or one that it had and that the section still uses.
    pub fn check_columns(&self, checkpoint: Option<&Checkpoint>) -> Result<(), Fault> {
        self.misfits.first().cloned().map_or(Ok(()), Err)?;
        let Some(checkpoint) = checkpoint else { return Ok(()) };
        for (table, columns) in self.tables.iter().zip(&self.optional_columns) {
            let Some(at) = TrackedTable::find(&checkpoint.tables, table.oid, &table.name) else { continue };
            let has_vanished = |(setting, exists): &&(&str, bool)| {
                !exists && checkpoint.tables[at].columns.contains_key(*setting)
            };
            if let Some((setting, _)) = columns.iter().find(has_vanished) {
                return Err(validate_tables::vanished_column(&table.name, setting));
            }
        }
        Ok(())
    }

    pub fn publication_versions(&self) -> BTreeMap<u32, u32> {
        let states = self.publication.iter().chain(&self.table_publication);
        states.map(|state| (state.publication.oid, state.version)).collect()
    }

    /// See [`widen`]. Returns whether the publication has changed.
    pub async fn widen_publication(&mut self, session: &Session, settings: &Settings) -> Result<bool, Fault> {
        let Some(sql) = self.plan_widening(session, settings).await? else { return Ok(false) };
        published_operations::apply(session, &sql).await?;
        self.publication = publication::read(session, settings, &self.wishes(settings)[0]).await?;
        Ok(true)
    }

    pub async fn plan_widening(
        &self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Option<String>, Fault> {
        let Some(state) = &self.publication else { return Ok(None) };
        published_operations::plan(session, settings, state, &self.tables, &self.open_schemas).await
    }

    /// For a partitioned outbox whose moved rows cannot be told from new ones, and will not be after a start.
    pub async fn moved_rows_warning(
        &self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Option<String>, Fault> {
        let state = self.publication.as_ref().filter(|state| !state.publishes(Operation::Delete));
        let Some((state, table)) = state.zip(self.tables.iter().find(|table| table.is_partitioned)) else {
            return Ok(None);
        };
        let fix = published_operations::publish_deletes_sql(state);
        Ok((self.plan_widening(session, settings).await?.as_ref() != Some(&fix)).then(|| format!(
            "an UPDATE that moves a row of {} to another partition would publish it again, since the publication sends no deletes. \
             If the application does that, give every table of the publication a primary key. If Outfall may not alter the publication, also run \
             {fix} and then `outfall recover --accept-gap`.",
            table.name
        )))
    }

    pub fn all_tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().chain(&self.captured)
    }

    /// In a survey that is sound. WAL messages have none.
    pub fn table(&self, source: usize) -> Option<&Table> {
        self.tables.get(source).or_else(|| self.captured.get(source - self.tables.len()))
    }

    /// What is needed of the connector's publication, and of its tables' own if that is another.
    fn wishes<'a>(&'a self, settings: &'a Settings) -> Vec<PublicationSpec<'a>> {
        let (name, operations) = (&*settings.publication, self.operations.clone());
        if self.is_shared {
            let inserts = (!operations.is_empty() && !self.tables.is_empty()).then_some(Operation::Insert);
            return vec![PublicationSpec {
                name,
                tables: self.all_tables().collect(),
                operations: operations.into_iter().chain(inserts).collect(),
            }];
        }
        vec![
            PublicationSpec { name, tables: self.tables.iter().collect(), operations: Vec::new() },
            PublicationSpec {
                name: &settings.table_publication,
                tables: self.captured.iter().collect(),
                operations,
            },
        ]
    }

    fn set_publications(&mut self, states: Vec<Option<publication::PublicationState>>) {
        let mut states = states.into_iter();
        (self.publication, self.table_publication) = (states.next().flatten(), states.next().flatten());
    }

    /// The SQL that [`Catalog::ensure_publications`] would run, or why it would fail.
    pub async fn plan_publications(&self, session: &Session, settings: &Settings) -> Result<String, Fault> {
        let (mut sql, count) = (String::new(), if self.captured.is_empty() { 1 } else { 2 });
        for (wish, state) in
            self.wishes(settings).iter().zip([&self.publication, &self.table_publication]).take(count)
        {
            sql += &publication::plan(session, settings, state.as_ref(), wish).await?;
        }
        Ok(sql)
    }

    /// Makes them send every table, and returns the connector's own. A refusal of either leaves both as they were.
    pub async fn ensure_publications(
        &mut self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Publication, Fault> {
        self.plan_publications(session, settings).await?;
        let wishes = self.wishes(settings);
        let own = publication::ensure(session, settings, &wishes[0]).await?;
        let tables = match wishes.get(1).filter(|wish| !wish.tables.is_empty()) {
            Some(wish) => Some(publication::ensure(session, settings, wish).await?),
            None => self.table_publication.clone(),
        };
        let publication = own.publication.clone();
        self.set_publications(vec![Some(own), tables]);
        self.widen_publication(session, settings).await?;
        Ok(publication)
    }

    /// The sources that only the tables' own publication sends.
    pub fn apart(&self) -> Range<usize> {
        self.tables.len()..self.tables.len() + if self.is_shared { 0 } else { self.captured.len() }
    }

    pub fn table_publication_oid(&self) -> Option<u32> {
        self.table_publication.as_ref().map(|state| state.publication.oid)
    }

    /// From where the stream must name the tables' own publication, if the checkpoint knows that one.
    pub fn tables_from(&self, checkpoint: &Checkpoint) -> Option<Lsn> {
        checkpoint
            .table_publication
            .filter(|opening| Some(opening.oid) == self.table_publication_oid())
            .map(|opening| opening.from)
    }

    /// The same, once the checkpoint has come that far.
    pub fn open_from(&self, checkpoint: &Checkpoint) -> Option<Lsn> {
        self.tables_from(checkpoint).filter(|from| *from <= checkpoint.lsn)
    }

    /// For a slot that is younger than the publications.
    pub fn first_checkpoint(&self, lsn: Lsn, source: SlotIdentity, publication: Publication) -> Checkpoint {
        let table_publication =
            self.table_publication_oid().map(|oid| LatePublication { oid, from: Lsn::ZERO });
        Checkpoint {
            table_publication,
            connector: Some(self.connector_name.clone()),
            publication_versions: self.publication_versions(),
            ..Checkpoint::first(lsn, source, publication, self.tracked())
        }
    }

    /// The same for a slot that is there already. It makes what is missing of the publications.
    pub async fn checkpoint_in_old_slot(
        &mut self,
        session: &Session,
        settings: &Settings,
        lsn: Lsn,
        source: SlotIdentity,
    ) -> Result<Checkpoint, Fault> {
        let had_table_publication = self.table_publication.is_some();
        let publication = self.ensure_publications(session, settings).await?;
        let mut checkpoint = self.first_checkpoint(lsn, source, publication);
        // The slot may hold messages of applications that do not sign them, so the file must choose.
        checkpoint.tables.iter_mut().for_each(|table| table.signing = None);
        let table_publication = checkpoint.table_publication.filter(|_| had_table_publication);
        Ok(Checkpoint { stage: Stage::Final, table_publication, ..checkpoint })
    }

    /// The survey, if it found nothing wrong.
    pub async fn validated(session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        let survey = Catalog::take(session, connector).await?;
        survey.problems.first().cloned().map_or(Ok(survey), Err)
    }

    /// As [`Catalog::validated`], but a run may first publish the rows that still have a dropped column.
    pub async fn for_stream(session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        let survey = Catalog::take(session, connector).await?;
        survey
            .problems
            .iter()
            .find(|problem| !survey.misfits.contains(problem))
            .cloned()
            .map_or(Ok(survey), Err)
    }

    pub fn tracked(&self) -> Vec<TrackedTable> {
        let apart = self.apart();
        let track = |(at, table): (usize, &Table)| {
            let membership = match apart.contains(&at) {
                true => publication::membership(self.table_publication.as_ref(), at - apart.start),
                false => publication::membership(self.publication.as_ref(), at),
            };
            let existing = self.optional_columns.get(at).into_iter().flatten().filter(|(_, exists)| *exists);
            TrackedTable {
                columns: existing.map(|(setting, _)| (setting.to_string(), self.taken_at)).collect(),
                ..TrackedTable::new(table.name.clone(), table.oid, membership)
            }
        };
        self.all_tables().enumerate().map(track).chain(self.messages.clone()).collect()
    }

    /// The checkpoint of a connector that carries on at `lsn` in another program's slot.
    pub async fn adopted(
        &mut self,
        session: &Session,
        connector: &Connector,
        source: SlotIdentity,
        lsn: Lsn,
    ) -> Result<Checkpoint, Fault> {
        let mut checkpoint = self.checkpoint_in_old_slot(session, &connector.postgres, lsn, source).await?;
        let floor = cleanup::sql::next_transaction(session).await?;
        checkpoint.tables.iter_mut().for_each(|table| table.unpublished_below = Some(floor));
        Ok(checkpoint)
    }

    /// The slot must have been read before the checkpoint, since a running instance moves both.
    pub async fn facts(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&slot::SlotState>,
        mut checkpoint: Option<Checkpoint>,
    ) -> Result<StartFacts, Fault> {
        let tables = self.tracked();
        checkpoint.iter_mut().for_each(|checkpoint| checkpoint.follow_rotations(&tables));
        // Somebody who deletes the offsets and drops the slot means to start anew.
        let has_run_before = slot.is_none()
            && checkpoint.is_none()
            && self.publication.as_ref().is_some_and(|state| state.is_used)
            && super::checkpoint_store::peek_erased(connector, session).await?.is_none();
        Ok(StartFacts {
            has_run_before,
            source: self.server.slot_identity(&connector.postgres, identity),
            past_timelines: identity.history.clone(),
            wal_end: Server::wal_end(session).await?,
            adopts_slot: connector.postgres.adopts_slot,
            slot: slot.map(|state| state.slot.clone()),
            publication: self.publication.as_ref().map(|state| state.publication.clone()),
            table_publication: self.table_publication_oid(),
            tables,
            table_publication_sources: self.apart(),
            dead_letter_writes: match checkpoint.as_ref().and_then(|checkpoint| checkpoint.letter_writes) {
                Some(_) => dead_letters::store::writes(session, &connector.postgres.slot).await?,
                None => 0,
            },
            claimant: Claimant {
                name: connector.name.clone(),
                may_be_renamed: connector.origin.survives_rename,
                last_slot_user: match checkpoint {
                    Some(_) => None,
                    None => publication::last_connector(session, &connector.postgres).await?,
                },
            },
            sources: self.source_facts(session, connector, checkpoint.as_ref()).await?,
            topic_ids: BTreeMap::new(),
            checkpoint,
        })
    }

    async fn source_facts(
        &self,
        session: &Session,
        connector: &Connector,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<SourceFacts, Fault> {
        let undecided = connector.messages.iter().filter(|section| section.trust.is_none());
        let mut sources = SourceFacts {
            may_be_removed: connector.origin.is_from_api,
            without_trust: undecided.map(|section| content::shape(section).table).collect(),
            publication_versions: self.publication_versions(),
            ..SourceFacts::default()
        };
        let Some(checkpoint) = checkpoint else { return Ok(sources) };
        sources.publication_name = publication::name_of(session, checkpoint.publication.oid).await?;
        let listed = Vec::from_iter(self.all_tables().map(|table| table.oid));
        let passed = checkpoint.passed_over.iter().flat_map(|passed| passed.oids.iter().copied());
        let known = Vec::from_iter(checkpoint.tables.iter().map(|table| table.oid).chain(passed));
        // The run warns of a table that a pattern matches and that Postgres cannot publish. No file left it out.
        let existing = Table::existing(session, &known, &listed).await?.into_iter();
        sources.existing_oids = BTreeSet::from_iter(
            existing.filter(|(_, name)| !connector.skipped_tables.contains(name)).map(|(oid, _)| oid),
        );
        if checkpoint.passed_over.is_none() {
            sources.newest_oid = Some(Table::newest_oid(session).await?);
        }
        Ok(sources)
    }

    /// Fails where this instance could not take over from the process that holds the slot.
    pub async fn check_standby(
        &self,
        session: &Session,
        connector: &Connector,
        slot: &slot::SlotState,
    ) -> Result<(), Fault> {
        let identity = &Replication::connect(session).await?.1;
        let check = |facts: &StartFacts| {
            ownership::check_slot_holder(facts)?;
            ownership::check_owner(facts)?;
            source_checks::check_connector_file(facts)
        };
        self.check_stored(session, connector, identity, Some(slot), check).await
    }

    /// What a start would make of things, found out without changing any.
    pub async fn forecast(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&slot::SlotState>,
    ) -> Result<(StartFacts, Result<StartPlan, Fault>), Fault> {
        let checkpoint =
            peek(connector, session, slot.map(|state| state.slot.confirmed_lsn), ReadMode::Settled).await?;
        let mut facts = self.facts(session, connector, identity, slot, checkpoint).await?;
        if facts.checkpoint.as_ref().is_some_and(|checkpoint| !checkpoint.topic_ids.is_empty()) {
            let producer = Producer::connect(&connector.kafka, connector.kafka.batch_bytes()).await?;
            read_topic_ids(&mut facts, &producer.topic_ids()).await?;
        }
        let plan = delivery::resume(&facts);
        Ok((facts, plan))
    }

    /// Stops before fencing where the checkpoint is plainly not this database's to take.
    pub async fn check_before_fencing(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&slot::SlotState>,
    ) -> Result<(), Fault> {
        self.check_stored(session, connector, identity, slot, delivery::check_before_fencing).await
    }

    async fn check_stored(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&slot::SlotState>,
        check: impl Fn(&StartFacts) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut outcome = Ok(());
        // The quick reading may have found the checkpoint of a transaction that was aborted.
        for reading in [ReadMode::Latest, ReadMode::Settled] {
            let checkpoint =
                peek(connector, session, slot.map(|state| state.slot.confirmed_lsn), reading).await?;
            outcome = check(&self.facts(session, connector, identity, slot, checkpoint).await?);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

pub async fn read_topic_ids(facts: &mut StartFacts, ids: &TopicIds) -> Result<(), Fault> {
    if let Some(checkpoint) = &facts.checkpoint {
        facts.topic_ids = ids.read(checkpoint.partitions.keys()).await?;
    }
    Ok(())
}
