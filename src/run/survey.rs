//! Compares a connector file with the database. A start, the watch, `check` and `recover` all go by
//! this, so they cannot disagree about what is wrong.

use std::ops::Range;

use super::{Connector, Feed, fit, peek};
use crate::capture::message;
use crate::delivery::{self, Facts, Plan};
use crate::event::{
    Checkpoint, Code, Fault, Lsn, Opening, Operation, Publication, Source, Stage, TrackedTable,
};
use crate::kafka::checkpoints::Reading;
use crate::postgres::publication::Wish;
use crate::postgres::table::Table;
use crate::postgres::{Identity, Server, Session, Settings, cleanup, letters, publication, slot};

pub struct Survey {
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
    pub publication: Option<publication::State>,
    pub table_publication: Option<publication::State>,
    pub problems: Vec<Fault>,
}

impl Survey {
    pub async fn take(session: &Session, connector: &Connector) -> Result<Survey, Fault> {
        let (settings, server) = (&connector.postgres, Server::read(session).await?);
        let is_captured =
            |operation: &Operation| connector.captured.iter().any(|it| it.operations.contains(operation));
        let track = |section| TrackedTable::new(message::shape(section).table, TrackedTable::MESSAGES, 0);
        let mut survey = Survey {
            problems: server.problems(settings),
            server,
            tables: Vec::new(),
            captured: Vec::new(),
            sources: Vec::new(),
            messages: connector.messages.iter().map(track).collect(),
            operations: Operation::NAMES
                .into_iter()
                .map(|(_, operation)| operation)
                .filter(is_captured)
                .collect(),
            is_shared: settings.publication == settings.table_publication,
            publication: None,
            table_publication: None,
        };
        for (source, feed) in
            connector.feeds().enumerate().filter(|(_, feed)| !matches!(feed, Feed::Messages(_)))
        {
            match Table::find(session, &feed.target().schema, &feed.target().table).await {
                Err(fault) if fault.code == Code::Table => survey.problems.push(fault),
                Err(fault) => return Err(fault),
                Ok(table) => {
                    if survey.all_tables().any(|known| known.oid == table.oid) {
                        let cause = format!("two sections name {}", table.name);
                        survey.problems.push(Fault::new(Code::Table, cause, "Remove one of them."));
                    }
                    survey.problems.extend(fit::problems(session, connector, source, &table).await?);
                    survey.sources.push(source);
                    if feed.outbox().is_some() { &mut survey.tables } else { &mut survey.captured }
                        .push(table);
                }
            }
        }
        if connector.feeds().next().is_none() {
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
        Ok(survey)
    }

    pub fn all_tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().chain(&self.captured)
    }

    /// In a survey that is sound. WAL messages have none.
    pub fn table(&self, source: usize) -> Option<&Table> {
        self.tables.get(source).or_else(|| self.captured.get(source - self.tables.len()))
    }

    /// What is needed of the connector's publication, and of its tables' own if that is another.
    fn wishes<'a>(&'a self, settings: &'a Settings) -> Vec<Wish<'a>> {
        let (name, operations) = (&*settings.publication, self.operations.clone());
        if self.is_shared {
            let inserts = (!operations.is_empty() && !self.tables.is_empty()).then_some(Operation::Insert);
            return vec![Wish {
                name,
                tables: self.all_tables().collect(),
                operations: operations.into_iter().chain(inserts).collect(),
            }];
        }
        vec![
            Wish { name, tables: self.tables.iter().collect(), operations: Vec::new() },
            Wish { name: &settings.table_publication, tables: self.captured.iter().collect(), operations },
        ]
    }

    fn set_publications(&mut self, states: Vec<Option<publication::State>>) {
        let mut states = states.into_iter();
        (self.publication, self.table_publication) = (states.next().flatten(), states.next().flatten());
    }

    /// The SQL that [`Survey::ensure_publications`] would run, or why it would fail.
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
    pub fn first_checkpoint(&self, lsn: Lsn, source: Source, publication: Publication) -> Checkpoint {
        let table_publication = self.table_publication_oid().map(|oid| Opening { oid, from: Lsn::ZERO });
        Checkpoint { table_publication, ..Checkpoint::first(lsn, source, publication, self.tracked()) }
    }

    /// The same for a slot that is there already. It makes what is missing of the publications.
    pub async fn checkpoint_in_old_slot(
        &mut self,
        session: &Session,
        settings: &Settings,
        lsn: Lsn,
        source: Source,
    ) -> Result<Checkpoint, Fault> {
        let had_table_publication = self.table_publication.is_some();
        let publication = self.ensure_publications(session, settings).await?;
        let checkpoint = self.first_checkpoint(lsn, source, publication);
        let table_publication = checkpoint.table_publication.filter(|_| had_table_publication);
        Ok(Checkpoint { stage: Stage::Final, table_publication, ..checkpoint })
    }

    /// The survey, if it found nothing wrong.
    pub async fn sound(session: &Session, connector: &Connector) -> Result<Survey, Fault> {
        let survey = Survey::take(session, connector).await?;
        survey.problems.first().cloned().map_or(Ok(survey), Err)
    }

    pub fn tracked(&self) -> Vec<TrackedTable> {
        let apart = self.apart();
        let track = |(at, table): (usize, &Table)| {
            let membership = match apart.contains(&at) {
                true => publication::membership(self.table_publication.as_ref(), at - apart.start),
                false => publication::membership(self.publication.as_ref(), at),
            };
            TrackedTable::new(table.name.clone(), table.oid, membership)
        };
        self.all_tables().enumerate().map(track).chain(self.messages.clone()).collect()
    }

    /// The checkpoint of a connector that carries on at `lsn` in another program's slot.
    pub async fn adopted(
        &mut self,
        session: &Session,
        connector: &Connector,
        source: Source,
        lsn: Lsn,
    ) -> Result<Checkpoint, Fault> {
        let mut checkpoint = self.checkpoint_in_old_slot(session, &connector.postgres, lsn, source).await?;
        let floor = cleanup::next_transaction(session).await?;
        checkpoint.tables.iter_mut().for_each(|table| table.unpublished_below = Some(floor));
        Ok(checkpoint)
    }

    /// The slot must have been read before the checkpoint, since a running instance moves both.
    pub async fn facts(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &Identity,
        slot: Option<&slot::State>,
        checkpoint: Option<Checkpoint>,
    ) -> Result<Facts, Fault> {
        Ok(Facts {
            source: self.server.source(&connector.postgres, identity),
            history: identity.history.clone(),
            wal_end: Server::wal_end(session).await?,
            adopts_slot: connector.postgres.adopts_slot,
            slot: slot.map(|state| state.slot.clone()),
            publication: self.publication.as_ref().map(|state| state.publication.clone()),
            table_publication: self.table_publication_oid(),
            tables: self.tracked(),
            apart: self.apart(),
            letter_writes: match checkpoint.as_ref().and_then(|checkpoint| checkpoint.letter_writes) {
                Some(_) => letters::writes(session, &connector.postgres.slot).await?,
                None => 0,
            },
            checkpoint,
        })
    }

    /// What a start would make of things, found out without changing any.
    pub async fn forecast(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &Identity,
        slot: Option<&slot::State>,
    ) -> Result<(Facts, Result<Plan, Fault>), Fault> {
        let checkpoint =
            peek(connector, session, slot.map(|state| state.slot.confirmed_lsn), Reading::Settled).await?;
        let facts = self.facts(session, connector, identity, slot, checkpoint).await?;
        let plan = delivery::resume(&facts);
        Ok((facts, plan))
    }

    /// Stops before fencing where the checkpoint is plainly not this database's to take.
    pub async fn check_before_fencing(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &Identity,
        slot: Option<&slot::State>,
    ) -> Result<(), Fault> {
        let mut outcome = Ok(());
        // The quick reading may have found the checkpoint of a transaction that was aborted.
        for reading in [Reading::Latest, Reading::Settled] {
            let checkpoint =
                peek(connector, session, slot.map(|state| state.slot.confirmed_lsn), reading).await?;
            outcome = delivery::check_before_fencing(
                &self.facts(session, connector, identity, slot, checkpoint).await?,
            );
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}
