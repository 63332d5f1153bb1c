//! Compares a connector file with the database. A start, the watch, `check` and `recover` all go by
//! this, so they cannot disagree about what is wrong.

use super::backfill::PHYSICAL;
use super::{Connector, peek};
use crate::capture::{Binding, MissingColumn};
use crate::delivery::{self, Facts, Plan};
use crate::event::text::{nearest, quoted};
use crate::event::{Checkpoint, Code, Fault, Lsn, Source, Stage, TrackedTable};
use crate::kafka::checkpoints::Reading;
use crate::postgres::table::Table;
use crate::postgres::{Identity, Server, Session, cleanup, letters, publication, slot};

pub struct Survey {
    pub server: Server,
    /// One for each outbox, unless `problems` says that some are missing.
    pub tables: Vec<Table>,
    /// Each table's outbox, by its place in the file.
    pub outboxes: Vec<usize>,
    pub publication: Option<publication::State>,
    pub problems: Vec<Fault>,
}

impl Survey {
    pub async fn take(session: &Session, connector: &Connector) -> Result<Survey, Fault> {
        let server = Server::read(session).await?;
        let (mut problems, mut tables, mut outboxes) =
            (server.problems(&connector.postgres), Vec::<Table>::new(), Vec::new());
        for (index, outbox) in connector.outboxes.iter().enumerate() {
            match Table::find(session, &outbox.schema, &outbox.table).await {
                Err(fault) if fault.code == Code::Table => problems.push(fault),
                Err(fault) => return Err(fault),
                Ok(table) => {
                    if tables.iter().any(|known| known.oid == table.oid) {
                        problems.push(Fault::new(
                            Code::Table,
                            format!("two [[outbox]] sections name {}", table.name),
                            "Remove one of them.",
                        ));
                    }
                    problems.extend(table.problems(session).await?);
                    problems.extend(
                        missing_columns(connector, index, &table)
                            .iter()
                            .map(|missing| no_such_column(&table, missing)),
                    );
                    tables.push(table);
                    outboxes.push(index);
                }
            }
        }
        if connector.outboxes.is_empty() {
            problems.push(Fault::new(
                Code::Table,
                "no table matches the connector's patterns",
                "A pattern must match the whole of schema.table.",
            ));
        }
        let publication = publication::read(session, &connector.postgres, &tables).await?;
        problems.extend(publication.iter().flat_map(|state| state.problems(&tables)));
        Ok(Survey { server, tables, outboxes, publication, problems })
    }

    /// The survey, if it found nothing wrong.
    pub async fn sound(session: &Session, connector: &Connector) -> Result<Survey, Fault> {
        let survey = Survey::take(session, connector).await?;
        survey.problems.first().cloned().map_or(Ok(survey), Err)
    }

    pub fn tracked(&self) -> Vec<TrackedTable> {
        publication::track(self.publication.as_ref(), &self.tables)
    }

    /// The checkpoint of a connector that carries on at `lsn` in another program's slot.
    pub async fn adopted(
        &mut self,
        session: &Session,
        connector: &Connector,
        source: Source,
        lsn: Lsn,
    ) -> Result<Checkpoint, Fault> {
        let state = publication::ensure(session, &connector.postgres, &self.tables).await?;
        let mut checkpoint = Checkpoint::first(
            lsn,
            source,
            self.publication.insert(state).publication.clone(),
            self.tracked(),
        );
        let floor = cleanup::next_transaction(session).await?;
        checkpoint.tables.iter_mut().for_each(|table| table.unpublished_below = Some(floor));
        Ok(Checkpoint { stage: Stage::Final, ..checkpoint })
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
            tables: self.tracked(),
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

fn missing_columns(connector: &Connector, index: usize, table: &Table) -> Vec<MissingColumn> {
    let outbox = &connector.outboxes[index];
    let mut missing =
        Binding::new(index, outbox, &connector.routing, &table.shape()).err().unwrap_or_default();
    let is_generated = |column: &crate::event::Identifier| {
        column.find(table.generated_columns.iter().map(|name| &**name)).is_some()
    };
    // Left alone, a generated metadata column would lose every routing key without a word.
    if let Some(column) =
        outbox.metadata.as_ref().filter(|column| !column.required && is_generated(&column.name))
    {
        missing.push(MissingColumn { setting: "metadata".into(), column: column.name.clone() });
    }
    if let Some(column) = outbox
        .backfill_order
        .as_ref()
        .filter(|column| table.column(column).is_none() && column.text != PHYSICAL)
    {
        missing.push(MissingColumn { setting: "backfill_order".into(), column: column.clone() });
    }
    missing
}

fn no_such_column(table: &Table, MissingColumn { setting, column }: &MissingColumn) -> Fault {
    let (name, shown) = (&table.name, quoted(&column.text));
    if column.find(table.generated_columns.iter().map(|name| &**name)).is_some() {
        let cause = format!(
            "the column {shown} of {name}, which `{setting}` names, is generated, and Postgres does not stream such columns"
        );
        return Fault::new(
            Code::Table,
            cause,
            format!("Set `{setting}` to an ordinary column, or fill this one with a trigger instead."),
        );
    }
    let names = || table.columns.iter().map(|column| &*column.name);
    let hint = match nearest(&column.text, names()) {
        Some(near) => format!("Did you mean {}?", quoted(near)),
        None => format!("Its columns are {}.", names().take(30).map(quoted).collect::<Vec<_>>().join(", ")),
    };
    Fault::new(
        Code::Table,
        format!("{name} has no column {shown}, which `{setting}` names"),
        format!("{hint} Set `{setting}` in its [[outbox]] section."),
    )
}
