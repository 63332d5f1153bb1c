//! Turns the stream's messages into a batch: gives each row its position, drops what the checkpoint
//! covers, and marks where transactions end. Only `describe` does I/O.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Connector, resolve};
use crate::capture::{BadRow, Binding, Sieve};
use crate::delivery::Overlap;
use crate::event::text::{quoted, size};
use crate::event::{
    Batch, Checkpoint, Code, Fault, Lsn, Mark, Position, Shape, TableName, TrackedTable, Transaction, Value,
};
use crate::postgres::columns::{self, Attribute};
use crate::postgres::pgoutput::{Change, Declared, Relation};
use crate::postgres::signal::Signal;
use crate::postgres::{Message, Session};

/// A commit that Postgres sends this soon after it happened has no backlog behind it.
const FRESH_US: i64 = 50_000;

pub struct Decoder {
    connector: Arc<Connector>,
    checkpoint: Checkpoint,
    /// One for each outbox, in the file's order.
    tables: Vec<TrackedTable>,
    overlap: Overlap,
    /// The built-in type below each type that is not built in itself.
    domains: HashMap<u32, String>,
    /// The tables that no section has, though a pattern matches them.
    strangers: HashMap<u32, TableName>,
    /// A table whose types matter has changed. [`Decoder::describe`] must come before any later message.
    pub undescribed: Option<Relation>,
    /// By OID. A table that is not here is no outbox.
    bound: HashMap<u32, Bound>,
    open: Option<Open>,
    pub sieve: Sieve,
    pub heeds_signals: bool,
    /// It comes before any later message.
    pub sweep: Option<Sweep>,
}

/// What a signal asks for.
pub struct Sweep {
    /// Where its events start.
    pub first: Position,
    /// The transaction that sent the signal.
    pub xid: u32,
}

struct Bound {
    outbox: usize,
    from: Lsn,
    table: TableName,
    /// A version of the table that lacks a column is no fault until it has a row to publish.
    binding: Result<Binding, BadRow>,
}

struct Open {
    transaction: Transaction,
    has_events: bool,
    is_pinged: bool,
    change_lsn: Lsn,
    index: u64,
}

impl Decoder {
    /// `tables` are the file's outboxes as the catalog has them.
    pub fn new(
        connector: Arc<Connector>,
        tables: &[TrackedTable],
        checkpoint: &Checkpoint,
        slot_lsn: Lsn,
    ) -> Decoder {
        let known = |table: &TrackedTable| {
            table.find_in(&checkpoint.tables).map_or(table, |at| &checkpoint.tables[at]).clone()
        };
        Decoder {
            connector,
            checkpoint: checkpoint.clone(),
            tables: tables.iter().map(known).collect(),
            overlap: Overlap::new(checkpoint, slot_lsn),
            domains: HashMap::default(),
            strangers: HashMap::default(),
            undescribed: None,
            bound: HashMap::default(),
            open: None,
            sieve: Sieve::default(),
            sweep: None,
            heeds_signals: true,
        }
    }

    pub fn is_inside_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// For rows that were stored with the shape that their table had.
    pub fn bind_shape(&self, shape: &Shape) -> Result<Binding, BadRow> {
        let outbox = self
            .find(shape.oid, &shape.table)
            .ok_or_else(|| BadRow("its table is no longer in the connector file".into()))?;
        bind(&self.connector, outbox, shape)
    }

    pub fn find(&self, oid: u32, name: &TableName) -> Option<usize> {
        let by_oid = self.tables.iter().position(|table| table.oid == oid);
        by_oid.or_else(|| self.tables.iter().position(|table| table.name == *name))
    }

    pub fn handle(&mut self, message: Message<'_>, batch: &mut Batch) -> Result<(), Fault> {
        match message {
            Message::Change { lsn, sent_at_us, change, cut_from } => match change {
                Change::Begin(transaction) => {
                    self.overlap.begin(transaction)?;
                    self.open = Some(Open {
                        transaction,
                        has_events: false,
                        is_pinged: false,
                        change_lsn: Lsn::ZERO,
                        index: 0,
                    });
                    batch.caught_up = false;
                }
                Change::Commit { end_lsn, commit_time_us } => {
                    let Open { has_events, is_pinged, .. } = self.open.take().ok_or_else(out_of_turn)?;
                    if self.overlap.reach(end_lsn)? {
                        batch.mark(if has_events {
                            Mark::Commit { end_lsn }
                        } else {
                            Mark::Idle { lsn: end_lsn, urgent: is_pinged }
                        });
                    }
                    batch.caught_up = sent_at_us.saturating_sub(commit_time_us) < FRESH_US;
                }
                Change::Relation(relation) => self.meet(relation),
                Change::Type { oid, builtin_name } => {
                    drop(self.domains.insert(oid, builtin_name.unwrap_or_default()))
                }
                Change::Update { table_oid } => self.update(lsn, table_oid)?,
                Change::Insert { table_oid, row } => self.insert(lsn, table_oid, &row, cut_from, batch)?,
                Change::Message { prefix, content } => {
                    self.signal(lsn, Signal::read(prefix, content, &self.connector.postgres.slot), batch)
                }
                Change::OtherChange => drop(self.open.as_mut().map(|open| open.count(lsn))),
                Change::Note => {}
            },
            Message::Keepalive { lsn, wants_reply } if self.open.is_none() => {
                if self.overlap.reach(lsn)? {
                    batch.mark(Mark::Idle { lsn, urgent: wants_reply });
                }
                batch.caught_up = true;
            }
            Message::Keepalive { .. } | Message::Other => {}
        }
        Ok(())
    }

    fn meet(&mut self, relation: Relation) {
        self.strangers.remove(&relation.oid);
        match self.find(relation.oid, &relation.name) {
            Some(index) if self.connector.outboxes[index].layout.is_typed() => {
                self.undescribed = Some(relation)
            }
            Some(_) => self.bind(relation, &[]),
            None if self.connector.has_pattern_for(&relation.name) => {
                drop(self.strangers.insert(relation.oid, relation.name))
            }
            None => {}
        }
    }

    /// Asks the catalog about the table that has changed, if one has.
    pub async fn describe(&mut self, session: &Session) -> Result<(), Fault> {
        if let Some(relation) = self.undescribed.take() {
            let catalog = columns::read(session, relation.oid).await?;
            self.bind(relation, &catalog);
        }
        Ok(())
    }

    fn bind(&mut self, relation: Relation, catalog: &[Attribute]) {
        let Some(index) = self.find(relation.oid, &relation.name) else { return };
        let column = |declared: &Declared| {
            columns::describe(declared, self.domains.get(&declared.type_oid).map(|name| &**name), catalog)
        };
        let shape = Shape {
            oid: relation.oid,
            columns: relation.columns.iter().map(column).collect(),
            table: relation.name,
        };
        let binding = bind(&self.connector, index, &shape);
        self.bound.insert(
            shape.oid,
            Bound { outbox: index, from: self.tables[index].from, table: shape.table, binding },
        );
    }

    /// The next change's position, and its transaction.
    fn place(&mut self, lsn: Lsn) -> Result<(Position, Transaction), Fault> {
        let open = self.open.as_mut().filter(|_| lsn != Lsn::ZERO).ok_or_else(out_of_turn)?;
        let (index, transaction) = (open.count(lsn), open.transaction);
        let generation = self.checkpoint.generation;
        Ok((Position { generation, commit_lsn: transaction.commit_lsn, change_lsn: lsn, index }, transaction))
    }

    fn update(&mut self, lsn: Lsn, table_oid: u32) -> Result<(), Fault> {
        let (position, _) = self.place(lsn)?;
        match self.bound.get(&table_oid).filter(|bound| self.connector.outboxes[bound.outbox].stops_at_update)
        {
            Some(bound) if position.commit_lsn >= bound.from && !self.checkpoint.covers(position) => {
                let cause = format!(
                    "a row of {} was updated, at position {position}, and the connector is set to stop at that",
                    bound.table
                );
                Err(Fault::new(Code::BadEvent, cause, "An update makes no event. To pass it, run the connector for a while with `on_update = \"ignore\"`.").at(position))
            }
            _ => Ok(()),
        }
    }

    fn signal(&mut self, lsn: Lsn, signal: Option<Signal>, batch: &mut Batch) {
        let Some(open) = &mut self.open else { return };
        open.count(lsn);
        open.is_pinged |= signal == Some(Signal::Ping);
        // A message's LSN is that of its end, which the next row may share. One byte less is its alone.
        let (commit_lsn, change_lsn) = (open.transaction.commit_lsn, Lsn(lsn.0.saturating_sub(1)));
        let at = |index| Position { generation: self.checkpoint.generation, commit_lsn, change_lsn, index };
        if signal != Some(Signal::Sweep)
            || !self.heeds_signals
            || change_lsn == Lsn::ZERO
            || self.checkpoint.covers(at(u64::MAX))
        {
            return;
        }
        let done = self.checkpoint.cursor.filter(|_| self.checkpoint.covers(at(0)));
        let first = at(done.map_or(0, |cursor| cursor.index + 1));
        self.sweep = Some(Sweep { first, xid: open.transaction.xid });
        if !std::mem::replace(&mut open.has_events, true) {
            batch.mark(Mark::Begin(open.transaction));
        }
    }

    fn insert(
        &mut self,
        lsn: Lsn,
        table_oid: u32,
        row: &[Value<'_>],
        cut_from: Option<usize>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let (position, transaction) = self.place(lsn)?;
        let Some(bound) = self.bound.get(&table_oid).filter(|bound| position.commit_lsn >= bound.from) else {
            let stranger = self.strangers.get(&table_oid).filter(|_| !self.checkpoint.covers(position));
            return stranger.map_or(Ok(()), |table| Err(resolve::unknown_table(table).at(position)));
        };
        if !self.overlap.is_new(position)? {
            return Ok(());
        }
        if self.open.as_mut().is_some_and(|open| !std::mem::replace(&mut open.has_events, true)) {
            batch.mark(Mark::Begin(transaction));
        }
        let binding = bound.binding.as_ref().map_err(|bad| unbound(bad, &bound.table, position))?;
        match cut_from {
            Some(bytes) => Err(too_large(binding, row, position, bytes)),
            None => self.sieve.admit(binding, row, position, transaction.commit_time_us / 1000, batch),
        }
    }
}

impl Open {
    /// The change's index among those that share its LSN.
    fn count(&mut self, lsn: Lsn) -> u64 {
        self.index = if lsn == self.change_lsn { self.index + 1 } else { 0 };
        self.change_lsn = lsn;
        self.index
    }
}

pub fn bind(connector: &Connector, outbox: usize, shape: &Shape) -> Result<Binding, BadRow> {
    Binding::new(outbox, &connector.outboxes[outbox], &connector.routing, shape)
        .map(|binding| binding.under(&connector.contracts))
        .map_err(|missing| {
            BadRow(format!(
                "at that time the table had no column {}, which `{}` names",
                quoted(&missing[0].column.text),
                missing[0].setting
            ))
        })
}

pub fn unbound(bad: &BadRow, table: &TableName, position: Position) -> Fault {
    let fix = format!(
        "Run the connector with settings that fit the table as it was, until it has passed these rows. \
         Or publish them as the table has them now, with `outfall recover {} --from-table`.",
        Fault::FILE
    );
    // Without its columns it has no entity, so it cannot be set aside.
    Fault { fix: fix.clone(), ..bad.fault(table, None, position, &fix) }
}

pub fn too_large(binding: &Binding, row: &[Value<'_>], position: Position, bytes: usize) -> Fault {
    let bad = BadRow(format!("at {} it is larger than Outfall reads", size(bytes as u64)));
    binding.fault(
        &bad,
        row,
        position,
        "Raise \"message.max.bytes\" in [kafka.properties], and the topic's max.message.bytes.",
    )
}

fn out_of_turn() -> Fault {
    Fault::new(
        Code::Protocol,
        "Postgres sent a change outside a transaction",
        "Check that no proxy alters the stream.",
    )
}
