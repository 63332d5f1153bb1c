//! Turns the stream's messages into a batch: gives each row its position, drops what the checkpoint
//! covers, and marks where transactions end. It does no I/O.

use std::collections::HashMap;
use std::sync::Arc;

use super::Connector;
use crate::capture::{BadRow, Binding};
use crate::delivery::Overlap;
use crate::event::text::{quoted, size};
use crate::event::{
    BackfillPart, Batch, Checkpoint, Code, Column, ColumnKind, Fault, Lsn, Mark, Position, TableName,
    TrackedTable, Transaction, Value,
};
use crate::postgres::Message;
use crate::postgres::pgoutput::{Change, Relation};

/// A commit that Postgres sends this soon after it happened has no backlog behind it.
const FRESH_US: i64 = 50_000;
const BUILTIN_KINDS: [(u32, ColumnKind); 3] =
    [(17, ColumnKind::Bytea), (114, ColumnKind::Json), (3802, ColumnKind::Json)];

pub struct Decoder {
    connector: Arc<Connector>,
    generation: u16,
    /// One for each outbox, in the file's order.
    tables: Vec<TrackedTable>,
    overlap: Overlap,
    kinds: HashMap<u32, ColumnKind>,
    /// By OID. A table that is not here is no outbox.
    bound: HashMap<u32, Bound>,
    open: Option<Open>,
}

struct Bound {
    from: Lsn,
    table: TableName,
    /// A version of the table that lacks a column is no fault until it has a row to publish.
    binding: Result<Binding, BadRow>,
}

struct Open {
    transaction: Transaction,
    has_events: bool,
    change_lsn: Lsn,
    index: u64,
}

impl Decoder {
    pub fn new(
        connector: Arc<Connector>,
        tables: Vec<TrackedTable>,
        checkpoint: &Checkpoint,
        slot_lsn: Lsn,
    ) -> Decoder {
        let (overlap, kinds) = (Overlap::new(checkpoint, slot_lsn), BUILTIN_KINDS.into());
        Decoder {
            connector,
            generation: checkpoint.generation,
            tables,
            overlap,
            kinds,
            bound: HashMap::new(),
            open: None,
        }
    }

    pub fn is_inside_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Which of the file's outboxes a part of the backfill belongs to.
    pub fn outbox_of(&self, part: &BackfillPart) -> Option<usize> {
        self.find(part.table_oid, &part.table)
    }

    fn find(&self, oid: u32, name: &TableName) -> Option<usize> {
        let by_oid = self.tables.iter().position(|table| table.oid == oid);
        by_oid.or_else(|| self.tables.iter().position(|table| table.name == *name))
    }

    pub fn handle(&mut self, message: Message<'_>, batch: &mut Batch) -> Result<(), Fault> {
        match message {
            Message::Change { lsn, sent_at_us, change, cut_from } => match change {
                Change::Begin(transaction) => {
                    self.overlap.begin(transaction)?;
                    self.open =
                        Some(Open { transaction, has_events: false, change_lsn: Lsn::ZERO, index: 0 });
                    batch.caught_up = false;
                }
                Change::Commit { end_lsn, commit_time_us } => {
                    let has_events = self.open.take().ok_or_else(out_of_turn)?.has_events;
                    if self.overlap.reach(end_lsn)? {
                        batch.mark(if has_events {
                            Mark::Commit { end_lsn }
                        } else {
                            Mark::Idle { lsn: end_lsn, urgent: false }
                        });
                    }
                    batch.caught_up = sent_at_us.saturating_sub(commit_time_us) < FRESH_US;
                }
                Change::Relation(relation) => self.bind(relation),
                Change::Type { oid, builtin_name } => {
                    self.kinds.insert(oid, ColumnKind::of_builtin(&builtin_name.unwrap_or_default()));
                }
                Change::Insert { table_oid, row } => self.insert(lsn, table_oid, &row, cut_from, batch)?,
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

    fn bind(&mut self, relation: Relation) {
        let Some(index) = self.find(relation.oid, &relation.name) else { return };
        let column =
            |(name, oid)| Column { name, kind: self.kinds.get(&oid).copied().unwrap_or(ColumnKind::Other) };
        let columns: Vec<_> = relation.columns.into_iter().map(column).collect();
        let binding = bind(&self.connector, index, &relation.name, &columns);
        self.bound
            .insert(relation.oid, Bound { from: self.tables[index].from, table: relation.name, binding });
    }

    fn insert(
        &mut self,
        lsn: Lsn,
        table_oid: u32,
        row: &[Value<'_>],
        cut_from: Option<usize>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let open = self.open.as_mut().filter(|_| lsn != Lsn::ZERO).ok_or_else(out_of_turn)?;
        let (index, transaction) = (open.count(lsn), open.transaction);
        let position = Position {
            generation: self.generation,
            commit_lsn: transaction.commit_lsn,
            change_lsn: lsn,
            index,
        };
        let Some(bound) = self.bound.get(&table_oid).filter(|bound| position.commit_lsn >= bound.from) else {
            return Ok(());
        };
        if !self.overlap.is_new(position)? {
            return Ok(());
        }
        if !std::mem::replace(&mut open.has_events, true) {
            batch.mark(Mark::Begin(transaction));
        }
        let binding = bound.binding.as_ref().map_err(|bad| unbound(bad, &bound.table, position))?;
        match cut_from {
            Some(bytes) => Err(too_large(binding, row, position, bytes)),
            None => binding.capture(row, position, transaction.commit_time_us / 1000, batch),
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

pub fn bind(
    connector: &Connector,
    outbox: usize,
    table: &TableName,
    columns: &[Column],
) -> Result<Binding, BadRow> {
    Binding::new(outbox, &connector.outboxes[outbox], &connector.routing, table, columns).map_err(|missing| {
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
    bad.fault(table, None, position, &fix)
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
