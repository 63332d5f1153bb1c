//! Turns the stream's messages into a batch: gives each change its position, drops what the checkpoint
//! covers, and marks where transactions end. It does no I/O.

mod moves;
mod relations;

use std::collections::BTreeMap;
use std::sync::Arc;

use moves::Moves;
use outfall_core::capture::{ChangeOrigin, OutboxEncoder};
use outfall_core::checkpoint::{Checkpoint, Transaction};
use outfall_core::delivery::Overlap;
use outfall_core::event::{Batch, Lsn, Mark, Position, RowChange, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::Change;
use outfall_core::text::quoted;
use relations::{Encoder, KnownTable, Relations};

use super::catalog::patterns::{self};
use super::catalog::{Catalog, validate_tables};
use super::encoders::{too_large, too_large_a_change, unbound};
use super::signal::{CONTEXT_PREFIX, Signal};
use crate::backfill::snapshot::window::Window;
use crate::config::{Connector, Source};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::postgres::Message;
use crate::wal_messages::content;
use crate::wal_messages::guard::MessageGuard;

/// A commit that Postgres sends this soon after it happened has no backlog behind it.
const FRESH_US: i64 = 50_000;

pub struct Decoder {
    connector: Arc<Connector>,
    checkpoint: Checkpoint,
    pub relations: Relations,
    overlap: Overlap,
    open: Option<Open>,
    pub filter: DeadLetterFilter,
    pub messages: MessageGuard,
    /// If this is set, a row that cannot be read is no fault, and is counted here by its source.
    pub unreadable: Option<BTreeMap<usize, u64>>,
    pub heeds_signals: bool,
    pub heeds_tables: bool,
    /// No commit from here on is taken, since the stream lacks a publication that counts from there.
    pub until: Option<Lsn>,
    pub watched: Option<SnapshotWatch>,
    /// The reader must act on it before any later message.
    pub request: Option<Request>,
    has_warned: bool,
}

/// The table whose snapshot is under way.
pub struct SnapshotWatch {
    pub oid: u32,
    /// Of the chunk that is awaited.
    pub token: u64,
    pub window: Window,
}

pub enum Request {
    Sweep(Signalled),
    Chunk(Signalled),
    /// A message was passed over. That is right only if the database still signs as it did.
    UnsignedMessage,
    /// The stream has come to `until`.
    End,
}

pub struct Signalled {
    /// Where the events start that the signal asks for.
    pub first: Position,
    /// The transaction that sent it.
    pub xid: u32,
}

struct Open {
    transaction: Transaction,
    has_events: bool,
    is_pinged: bool,
    change_lsn: Lsn,
    /// The first that is free among the changes that share that LSN.
    index: u64,
    /// The baggage that it has last given.
    context: Vec<u8>,
    moves: Moves,
}

/// What comes with each message.
#[derive(Clone, Copy)]
struct Frame {
    lsn: Lsn,
    sent_at_us: i64,
    cut_from: Option<usize>,
}

impl Decoder {
    pub fn new(
        connector: Arc<Connector>,
        survey: &Catalog,
        checkpoint: &Checkpoint,
        slot_lsn: Lsn,
    ) -> Decoder {
        Decoder {
            relations: Relations::new(connector.clone(), survey, checkpoint),
            messages: MessageGuard::new(survey.message_keys.clone()),
            unreadable: None,
            connector,
            checkpoint: checkpoint.clone(),
            overlap: Overlap::new(checkpoint, slot_lsn),
            open: None,
            filter: DeadLetterFilter::default(),
            heeds_signals: true,
            heeds_tables: true,
            until: None,
            watched: None,
            request: None,
            has_warned: false,
        }
    }

    pub fn is_inside_transaction(&self) -> bool {
        self.open.is_some()
    }

    pub fn handle(&mut self, message: Message<'_>, batch: &mut Batch) -> Result<(), Fault> {
        let reached = match &message {
            Message::Change { change: Change::Begin(transaction), .. } => Some(transaction.commit_lsn),
            Message::Keepalive { lsn, .. } if self.open.is_none() => Some(*lsn),
            _ => None,
        };
        if let Some(until) = self.until.filter(|until| reached >= Some(*until)) {
            self.request = Some(Request::End);
            return self.reach(Mark::Idle { lsn: until, urgent: true }, until, batch);
        }
        match message {
            Message::Change { lsn, sent_at_us, change, cut_from } => {
                self.change(Frame { lsn, sent_at_us, cut_from }, change, batch)
            }
            Message::Keepalive { lsn, wants_reply } if self.open.is_none() => {
                batch.caught_up = true;
                self.reach(Mark::Idle { lsn, urgent: wants_reply }, lsn, batch)
            }
            Message::Keepalive { .. } | Message::WaitingForReplica { .. } | Message::Other => Ok(()),
        }
    }

    fn reach(&self, mark: Mark, lsn: Lsn, batch: &mut Batch) -> Result<(), Fault> {
        if self.overlap.is_progress(lsn)? {
            batch.push_mark(mark);
        }
        Ok(())
    }

    fn change(&mut self, frame: Frame, change: Change<'_>, batch: &mut Batch) -> Result<(), Fault> {
        match change {
            Change::Begin(transaction) => {
                self.overlap.check_transaction(transaction)?;
                let (change_lsn, context) = (Lsn::ZERO, Vec::new());
                self.open = Some(Open {
                    transaction,
                    has_events: false,
                    is_pinged: false,
                    change_lsn,
                    index: 0,
                    context,
                    moves: Moves::default(),
                });
                batch.caught_up = false;
            }
            Change::Commit { end_lsn, commit_time_us } => {
                let Open { has_events, is_pinged, .. } = self.open.take().ok_or_else(out_of_turn)?;
                let mark = if has_events {
                    Mark::Commit { end_lsn }
                } else {
                    Mark::Idle { lsn: end_lsn, urgent: is_pinged }
                };
                self.reach(mark, end_lsn, batch)?;
                batch.caught_up = frame.sent_at_us.saturating_sub(commit_time_us) < FRESH_US;
            }
            Change::Relation(relation) => {
                let commit_lsn = self.open.as_ref().map_or(Lsn::ZERO, |open| open.transaction.commit_lsn);
                self.relations.meet(relation, commit_lsn)
            }
            Change::Type { oid, builtin_name } => {
                drop(self.relations.domains.insert(oid, builtin_name.unwrap_or_default()))
            }
            Change::Row { table_oid, change } => {
                batch.observations.append(&mut self.relations.notes);
                let outcome = self.row(frame, table_oid, change, batch);
                self.tolerate(outcome, |relations| relations.of_table(table_oid))?
            }
            Change::Truncate { table_oids } => {
                table_oids.into_iter().try_for_each(|oid| self.row(frame, oid, RowChange::Truncate, batch))?
            }
            Change::Message { prefix, content, is_transactional: true } => {
                let outcome = self.message(frame, prefix, content, batch);
                self.tolerate(outcome, |relations| relations.of_prefix(prefix))?
            }
            Change::Message { prefix, .. } => {
                if self.relations.of_prefix(prefix).is_some()
                    && !std::mem::replace(&mut self.has_warned, true)
                {
                    tracing::warn!(
                        "passing over messages with the prefix {} that are not transactional",
                        quoted(prefix)
                    );
                }
            }
            Change::Ignored => {}
        }
        Ok(())
    }

    /// Counts an unreadable row in place of its fault, where that is wanted.
    fn tolerate(
        &mut self,
        outcome: Result<(), Fault>,
        find: impl FnOnce(&Relations) -> Option<&KnownTable>,
    ) -> Result<(), Fault> {
        match (&outcome, &mut self.unreadable) {
            (Err(Fault { code: Code::BadEvent | Code::Table, .. }), Some(counts)) => {
                if let Some(bound) =
                    find(&self.relations).filter(|it| !matches!(it.maker, Encoder::Untracked))
                {
                    *counts.entry(bound.source).or_default() += 1;
                }
                Ok(())
            }
            _ => outcome,
        }
    }

    fn row(
        &mut self,
        frame: Frame,
        table_oid: u32,
        mut change: RowChange<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let open = self.open.as_mut().filter(|_| frame.lsn != Lsn::ZERO).ok_or_else(out_of_turn)?;
        let position = open.place(self.checkpoint.generation, frame.lsn, change.max_events());
        let Some(bound) =
            self.relations.of_table(table_oid).filter(|bound| position.commit_lsn >= bound.from)
        else {
            return Ok(());
        };
        if let Encoder::Outbox(binding) = &bound.maker
            && let Ok(binding) = &**binding
            && bound.is_partitioned
        {
            match &change {
                RowChange::Delete(row) => open.moves.note_delete(binding, row),
                RowChange::Insert(row) if open.moves.note_insert(binding, row) => return Ok(()),
                _ => {}
            }
        }
        match (&bound.maker, &change) {
            (Encoder::Outbox(binding), RowChange::Insert(row)) if self.overlap.is_new(position)? => {
                if let Some((_, setting)) = bound.vanished.filter(|(since, _)| position.commit_lsn >= *since)
                {
                    return Err(validate_tables::vanished_column(&bound.table, setting).at_position(position));
                }
                let binding = (**binding).as_ref().map_err(|bad| unbound(bad, &bound.table, position));
                let time_ms = open.announce(batch).commit_time_us / 1000;
                match frame.cut_from {
                    Some(bytes) => Err(too_large(binding?, row, position, bytes)),
                    None => self.filter.admit(binding?, row, position, time_ms, batch),
                }
            }
            (Encoder::Outbox(_), RowChange::Update(..))
                if !self.checkpoint.covers(position) && self.unreadable.is_none() =>
            {
                check_update(&self.connector, bound, position)
            }
            (Encoder::Untracked, RowChange::Insert(_)) if !self.checkpoint.covers(position) => {
                Err(patterns::unknown_table(&bound.table).at_position(position))
            }
            (Encoder::Table(recorder, outline), _) if self.heeds_tables => {
                let Source::Table(captured) = self.connector.source(bound.source) else { return Ok(()) };
                let (transaction, operation) = (open.transaction, change.operation());
                let is_covered = |offset: &u64| {
                    self.checkpoint.covers(Position { index: position.index + offset, ..position })
                };
                let published = (0..change.max_events()).take_while(is_covered).count() as u64;
                if !captured.publishes(operation) {
                    if captured.operations.contains(&operation)
                        && change == RowChange::Truncate
                        && published == 0
                    {
                        tracing::warn!("{} was truncated, which flat rows have no record for", bound.table);
                    }
                    return Ok(());
                }
                if !self.overlap.is_new(position)? && published == change.max_events() {
                    return Ok(());
                }
                open.announce(batch);
                let recorder = (**recorder).as_ref().map_err(|fault| fault.clone().at_position(position))?;
                frame
                    .cut_from
                    .map_or(Ok(()), |bytes| Err(too_large_a_change(&bound.table, position, bytes)))?;
                change.fill_unsent_values();
                if let Some(watched) = self.watched.as_mut().filter(|watched| watched.oid == table_oid) {
                    watched.window.note(transaction.xid, outline, &change);
                }
                let Transaction { xid, commit_time_us, .. } = transaction;
                let origin = ChangeOrigin {
                    position,
                    published_positions: published,
                    xid,
                    commit_time_us,
                    read_at_us: frame.sent_at_us,
                    baggage: &open.context,
                };
                recorder.write_change(&change, &origin, batch)
            }
            _ => Ok(()),
        }
    }

    fn message(
        &mut self,
        frame: Frame,
        prefix: &[u8],
        content: &[u8],
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let Some(open) = self.open.as_mut().filter(|_| frame.lsn > Lsn(1)) else { return Ok(()) };
        let position = open.place(self.checkpoint.generation, frame.lsn, 1);
        if prefix == CONTEXT_PREFIX.as_bytes() {
            open.context = content.into();
        } else if let Some(signal) = Signal::read(prefix, content, &self.connector.postgres.slot) {
            self.signal(position, signal, batch);
        } else if let Some(KnownTable { source, from, signing, maker: Encoder::Outbox(binding), .. }) =
            self.relations.of_prefix(prefix)
            && let (Ok(binding), Some(section)) = (&**binding, self.connector.source(*source).outbox())
            && position.commit_lsn >= *from
        {
            let is_cut = frame.cut_from.is_some();
            let is_genuine =
                self.messages.is_genuine(signing.as_ref(), &open.transaction, prefix, content, is_cut);
            if !is_genuine && !self.checkpoint.covers(position) {
                self.messages.count_unsigned(prefix, open.transaction.xid);
                self.request =
                    (position.commit_lsn >= self.messages.checked_below).then_some(Request::UnsignedMessage);
            }
            if !is_genuine || !self.overlap.is_new(position)? {
                return Ok(());
            }
            let time_ms = open.announce(batch).commit_time_us / 1000;
            frame.cut_from.map_or(Ok(()), |bytes| Err(too_large(binding, &[], position, bytes)))?;
            admit_message(
                &mut self.filter,
                binding,
                content::cells(content, binding.shape(), &section.payload),
                position,
                time_ms,
                batch,
            )?;
        }
        Ok(())
    }

    fn signal(&mut self, position: Position, signal: Signal, batch: &mut Batch) {
        let Some(open) = &mut self.open else { return };
        open.is_pinged |= signal == Signal::Ping;
        // A message's LSN is that of its end, which the next row may share. One byte less is its alone.
        let at = |index| Position { change_lsn: Lsn(position.change_lsn.0 - 1), index, ..position };
        let cue = match signal {
            _ if !self.heeds_signals || self.checkpoint.covers(at(u64::MAX)) => return,
            Signal::Sweep => Request::Sweep,
            Signal::Chunk(token) if self.watched.as_ref().is_some_and(|watched| watched.token == token) => {
                Request::Chunk
            }
            _ => return,
        };
        let done = self.checkpoint.cursor.filter(|_| self.checkpoint.covers(at(0)));
        let first = at(done.map_or(0, |cursor| cursor.index + 1));
        self.request = Some(cue(Signalled { first, xid: open.announce(batch).xid }));
    }
}

impl Open {
    /// Takes `count` positions, and returns the first.
    fn place(&mut self, generation: u16, change_lsn: Lsn, count: u64) -> Position {
        let index = if change_lsn == self.change_lsn { self.index } else { 0 };
        (self.change_lsn, self.index) = (change_lsn, index + count);
        Position { generation, commit_lsn: self.transaction.commit_lsn, change_lsn, index }
    }

    /// It must come before each event.
    fn announce(&mut self, batch: &mut Batch) -> Transaction {
        if !std::mem::replace(&mut self.has_events, true) {
            batch.push_mark(Mark::Begin(self.transaction));
        }
        self.transaction
    }
}

fn admit_message(
    sieve: &mut DeadLetterFilter,
    binding: &OutboxEncoder,
    (cells, bad): content::Cells<'_>,
    position: Position,
    time_ms: i64,
    batch: &mut Batch,
) -> Result<(), Fault> {
    let row = Vec::from_iter(cells.iter().map(|cell| cell.as_deref().map_or(Value::Null, Value::Text)));
    match bad {
        Some(bad) => sieve.reject(binding, &row, bad, position, time_ms, batch),
        None => sieve.admit(binding, &row, position, time_ms, batch),
    }
}

fn check_update(connector: &Connector, bound: &KnownTable, position: Position) -> Result<(), Fault> {
    if !connector.outboxes[bound.source].stops_at_update {
        return Ok(());
    }
    let cause = format!(
        "a row of {} was updated, at position {position}, and the connector is set to stop at that",
        bound.table
    );
    let fix =
        "An update makes no event. To pass it, run the connector for a while with `on_update = \"ignore\"`.";
    Err(Fault::new(Code::BadEvent, cause, fix).at_position(position))
}

fn out_of_turn() -> Fault {
    Fault::new(
        Code::Protocol,
        "Postgres sent a change outside a transaction",
        "Check that no proxy alters the stream.",
    )
}
