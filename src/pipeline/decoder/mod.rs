//! Turns the messages of the replication stream into batches of events.
//!
//! The decoder gives each change its position, skips the changes that the checkpoint covers, and marks where
//! transactions begin and end. Positions depend only on the WAL, so a change that Postgres sends again gets the
//! same position. When the decoder needs I/O, it leaves a [`Request`] for the reader. The one exception is the id of a
//! new schema, for which it waits briefly.
//!
//! This file handles an insert into an outbox, in the functions `handle`, `change`, `row`, `outbox_row` and
//! `outbox_insert`. The last of them calls [`DeadLetterFilter::admit`], which encodes the row with the table's
//! [`OutboxEncoder`].
//!
//! - `transaction` keeps the state of the open transaction, and assigns positions. `context` describes one change.
//! - `relations` keeps an encoder for each outbox that the stream has described.
//! - `moves` recognises an outbox row that has only moved to another partition.
//! - `table_versions` keeps the current version of each ordinary table, and `tables` handles their changes.
//! - `blocks` knows the tables whose changes wait in the WAL for a schema's id.
//! - `changes_start` says which of a table's first changes are skipped.
//! - `key_repairs` finds the changes that would leave a key wrong, and `duplicates` follows shared keys for it.
//! - `messages` handles the WAL messages that are events.
//! - `signals` handles the WAL messages that are signals to the run.
//! - `boundaries` writes the records that begin and end a transaction.
//! - `request` has what the decoder can ask of the reader.

mod blocks;
mod boundaries;
mod changes_start;
mod context;
mod duplicates;
mod key_repairs;
mod messages;
mod moves;
mod relations;
mod request;
mod signals;
mod table_versions;
mod tables;
mod transaction;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use blocks::{Blockage, Blocks};
use boundaries::Boundaries;
use context::{ChangeContext, Frame};
use messages::MessageEncoders;
use outfall_core::capture::{BadRow, OldRows, OutboxEncoder};
use outfall_core::checkpoint::{Checkpoint, Observation};
use outfall_core::delivery::Overlap;
use outfall_core::description::CatalogReading;
use outfall_core::event::{Batch, Lsn, Mark, Position, RowChange, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::pgoutput::{Change, Relation};
use outfall_core::text::quoted;
use relations::{Encoder, KnownTable, Relations};
pub use request::{ReceivedSignal, Request};
use table_versions::TableVersions;
pub use tables::ActiveSnapshot;
use transaction::OpenTransaction;

use super::catalog::{Catalog, patterns, validate_tables};
use super::encoders::{no_encoder_fault, row_too_large};
use super::signal::{CONTEXT_PREFIX, Signal};
use crate::backfill::snapshot::window::RereadWindow;
use crate::config::Connector;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::postgres::{Message, Visibility};
use crate::wal_messages::guard::MessageGuard;

/// If Postgres sends a commit within this many microseconds of its commit time, the decoder assumes that there is no
/// backlog.
const CAUGHT_UP_LAG_US: i64 = 50_000;

pub struct Decoder {
    connector: Arc<Connector>,
    /// The checkpoint that the run started from.
    checkpoint: Checkpoint,
    pub relations: Relations,
    pub tables: TableVersions,
    pub blocks: Blocks,
    /// The OIDs of the last two `Relation` messages since the last row. Postgres describes a partitioned table, and then
    /// the partition that the next row is in.
    described: [Option<u32>; 2],
    /// Every commit below this LSN has been handled.
    handled_below: Lsn,
    overlap: Overlap,
    /// The transaction whose `Begin` has arrived, but not its `Commit`.
    open: Option<OpenTransaction>,
    boundaries: Boundaries,
    message_encoders: MessageEncoders,
    pub filter: DeadLetterFilter,
    pub messages: MessageGuard,
    /// If this is `Some`, a row that cannot be read causes no fault. It is counted here, by the index of its
    /// source.
    pub unreadable: Option<BTreeMap<usize, u64>>,
    /// Whether signals lead to requests. A command that only inspects the slot turns this off.
    pub acts_on_signals: bool,
    /// Whether the changes to ordinary tables become events.
    pub publishes_tables: bool,
    /// Set if the stream was opened without the publication of the ordinary tables, and needs it from this LSN on. The
    /// decoder handles no commit at or after this LSN, and asks for the stream to be reopened.
    pub reopen_at: Option<Lsn>,
    /// The table whose snapshot is being read, if there is one.
    pub active_snapshot: Option<ActiveSnapshot>,
    /// One for each table of which single rows are being read afresh.
    pub reread_windows: Vec<RereadWindow>,
    /// The reader must take this request and carry it out before it passes in another message.
    pub request: Option<Request>,
    has_warned_of_non_transactional: bool,
}

impl Decoder {
    /// `stream_start` is the LSN from which Postgres sends, which can be below the checkpoint.
    pub fn new(
        connector: Arc<Connector>,
        catalog: &Catalog,
        checkpoint: &Checkpoint,
        stream_start: Lsn,
    ) -> Decoder {
        Decoder {
            relations: Relations::new(connector.clone(), catalog, checkpoint),
            tables: TableVersions::new(connector.clone(), catalog, checkpoint),
            blocks: Blocks::default(),
            described: [None; 2],
            handled_below: checkpoint.lsn,
            messages: MessageGuard::new(catalog.message_keys.clone()),
            unreadable: None,
            boundaries: Boundaries::new(&connector),
            message_encoders: MessageEncoders::default(),
            connector,
            checkpoint: checkpoint.clone(),
            overlap: Overlap::new(checkpoint, stream_start),
            open: None,
            filter: DeadLetterFilter::default(),
            acts_on_signals: true,
            publishes_tables: true,
            reopen_at: None,
            active_snapshot: None,
            reread_windows: Vec::new(),
            request: None,
            has_warned_of_non_transactional: false,
        }
    }

    /// Makes the decoder write the records of `[transactions]`.
    pub fn publish_boundaries(&mut self) {
        self.boundaries.publish(&self.connector);
    }

    pub fn is_inside_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Whether the caller must read the catalog, and call [`Decoder::observe`], before it hands in another message.
    pub fn needs_reading(&self) -> bool {
        !self.tables.to_read.is_empty() || self.relations.undescribed.is_some()
    }

    pub fn tables_to_read(&self) -> Vec<u32> {
        let outbox = self.relations.undescribed.as_ref().map(|(relation, _)| relation.oid);
        self.tables.to_read.iter().copied().chain(outbox).collect()
    }

    /// The `Relation` message that waits for the reading, with the id of its transaction.
    pub fn waiting_relation(&self) -> Option<(&Relation, u32)> {
        let (relation, xid) = self.tables.waiting.as_ref().or(self.relations.undescribed.as_ref())?;
        Some((relation, *xid))
    }

    /// Takes the reading of [`Decoder::tables_to_read`]. Every batch so far must have been queued.
    pub fn observe(&mut self, reading: &CatalogReading, visibility: Visibility) -> Result<(), Fault> {
        self.relations.type_names.money_scale = Some(reading.money_scale);
        if let Some((relation, _)) = &self.relations.undescribed {
            self.relations.describe(reading.tables.get(&relation.oid).and_then(Option::as_deref));
        }
        if self.tables.to_read.is_empty() {
            return Ok(());
        }
        self.tables.observe(reading, visibility, self.blocks.oldest_needed(self.handled_below))
    }

    /// Adds the descriptions that have changed to `batch`. The checkpoint takes them before it covers the batch's events.
    pub fn take_observations(&mut self, batch: &mut Batch) {
        let skipped = self.tables.newly_skipped.drain(..);
        batch.observations.extend(skipped.map(|table_oid| Observation::SkippedTable { table_oid }));
        let descriptions = &mut self.tables.descriptions;
        batch.observations.extend(descriptions.take_observations());
        for notice in descriptions.notices.drain(..) {
            tracing::warn!("{notice}");
        }
    }

    /// Adds the events and marks of one message to `batch`. After a fault, the batch still holds what came
    /// before, and can be published.
    pub fn handle(&mut self, message: Message<'_>, batch: &mut Batch) -> Result<(), Fault> {
        if let Some(reopen_at) = self.reopen_at
            && self.has_reached(reopen_at, &message)
        {
            self.request = Some(Request::ReopenStream);
            return self.mark_progress(Mark::Idle { lsn: reopen_at, urgent: true }, reopen_at, batch);
        }
        match message {
            Message::Change { lsn, sent_at_us, change, untruncated_bytes } => {
                self.change(Frame { lsn, sent_at_us, untruncated_bytes }, change, batch)
            }
            Message::Keepalive { lsn, wants_reply } if self.open.is_none() => {
                batch.caught_up = true;
                self.mark_progress(Mark::Idle { lsn, urgent: wants_reply }, lsn, batch)
            }
            Message::Keepalive { .. } | Message::WaitingForReplica { .. } | Message::Other => Ok(()),
        }
    }

    /// Whether `message` shows that the stream has delivered every commit below `target`.
    fn has_reached(&self, target: Lsn, message: &Message<'_>) -> bool {
        match message {
            Message::Change { change: Change::Begin(transaction), .. } => transaction.commit_lsn >= target,
            Message::Keepalive { lsn, .. } => self.open.is_none() && *lsn >= target,
            _ => false,
        }
    }

    /// Adds `mark`, which says that every commit below `lsn` is handled. It adds nothing while the stream is
    /// still repeating what the checkpoint covers.
    fn mark_progress(&mut self, mark: Mark, lsn: Lsn, batch: &mut Batch) -> Result<(), Fault> {
        if self.overlap.is_progress(lsn)? {
            if self.publishes_tables {
                self.tables.descriptions.check_awaited_truncates(&*self.connector, lsn)?;
            }
            if lsn >= self.checkpoint.first_uncovered_commit() {
                self.blocks.end_catch_up();
            }
            self.handled_below = self.handled_below.max(lsn);
            batch.push_mark(mark);
        } else if matches!(mark, Mark::Commit { .. }) && !self.checkpoint.blocked_tables.is_empty() {
            // A table that is catching up has had events in this transaction.
            batch.push_mark(mark);
        }
        Ok(())
    }

    fn change(&mut self, frame: Frame, change: Change<'_>, batch: &mut Batch) -> Result<(), Fault> {
        match change {
            Change::Begin(transaction) => {
                self.overlap.check_transaction(transaction)?;
                self.open = Some(OpenTransaction::new(transaction, frame.lsn));
                batch.caught_up = false;
            }
            Change::Commit { end_lsn, commit_time_us } => {
                let mut open = self.open.take().ok_or_else(outside_transaction)?;
                self.boundaries.end((&mut open, &self.checkpoint), frame.lsn, batch)?;
                self.mark_progress(open.closing_mark(end_lsn), end_lsn, batch)?;
                batch.caught_up = frame.sent_at_us.saturating_sub(commit_time_us) < CAUGHT_UP_LAG_US;
            }
            Change::Relation(relation) => self.relation(relation)?,
            Change::Type { oid, name } => {
                self.relations.type_names.by_oid.insert(oid, name);
            }
            Change::Row { table_oid, change } => {
                batch.observations.append(&mut self.relations.observations);
                if let [Some(table), Some(partition)] = std::mem::take(&mut self.described)
                    && table == table_oid
                    && partition != table_oid
                {
                    self.tables.add_partition(table_oid, partition);
                }
                if let Err(fault) = self.row(frame, table_oid, change, batch) {
                    self.count_or_fail(fault, |relations| relations.of_table(table_oid))?;
                }
            }
            Change::Truncate { table_oids } => {
                self.described = [None; 2];
                for table_oid in table_oids {
                    self.row(frame, table_oid, RowChange::Truncate, batch)?;
                }
            }
            Change::Message { prefix, content, is_transactional: true } => {
                if let Err(fault) = self.wal_message(frame, prefix, content, batch) {
                    self.count_or_fail(fault, |relations| relations.of_prefix(prefix))?;
                }
            }
            Change::Message { prefix, .. } => {
                if self.relations.of_prefix(prefix).is_some() && !self.has_warned_of_non_transactional {
                    self.has_warned_of_non_transactional = true;
                    let prefix = quoted(prefix);
                    tracing::warn!("skipping messages with the prefix {prefix} that are not transactional");
                }
            }
            Change::Ignored => {}
        }
        Ok(())
    }

    /// Passes a table's description on according to the kind of the table.
    fn relation(&mut self, relation: Relation) -> Result<(), Fault> {
        let open = self.open.as_mut().ok_or_else(outside_transaction)?;
        let transaction = open.transaction;
        let table_oid = relation.oid;
        open.duplicates.redescribe(table_oid);
        self.described = [self.described[1], Some(table_oid)];
        self.relations.name_builtin_types(&relation);
        if !self.tables.is_known(table_oid) && self.relations.is_outbox(&relation) {
            self.relations.update(relation, &transaction);
            return Ok(());
        }
        self.relations.remove(table_oid);
        if self.publishes_tables && !self.tables.update(relation, &transaction) {
            self.relations.observations.push(Observation::SkippedTable { table_oid });
        }
        Ok(())
    }

    /// Gives a change to a row its position, and passes it on according to the kind of its table.
    fn row(
        &mut self,
        frame: Frame,
        table_oid: u32,
        change: RowChange<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let open = self.open.as_mut().filter(|_| frame.lsn != Lsn::ZERO).ok_or_else(outside_transaction)?;
        // A change that is skipped takes its positions too, so that positions do not depend on the settings.
        let position = open.take_positions(self.checkpoint.generation, frame.lsn, change.max_events());
        let mut context = ChangeContext {
            connector: &self.connector,
            checkpoint: &self.checkpoint,
            overlap: &mut self.overlap,
            open,
            boundaries: &self.boundaries,
            frame,
            position,
        };
        let Some(table) = self.relations.of_table(table_oid) else {
            if let RowChange::Insert(row) = &change
                && self.acts_on_signals
                && let Some(request) =
                    signals::decode_row(&mut context, (&self.tables, table_oid), row, batch)?
            {
                self.request = Some(request);
            }
            let snapshot = self.active_snapshot.as_mut().filter(|snapshot| snapshot.oid == table_oid);
            let windows = (snapshot, self.reread_windows.iter_mut().find(|window| window.oid == table_oid));
            let table = (&mut self.tables, &mut self.blocks, table_oid);
            return tables::decode(
                context,
                table,
                &self.relations.type_names,
                change,
                windows,
                (&mut self.filter, batch),
            );
        };
        if position.commit_lsn < table.from {
            return Ok(());
        }
        match (&table.encoder, &change) {
            (Encoder::Outbox(_), RowChange::Update(..)) => {
                if self.checkpoint.covers(position) || self.unreadable.is_some() {
                    return Ok(());
                }
                check_outbox_update(&self.connector, table, position)
            }
            (Encoder::Outbox(encoder), _) => {
                outbox_row(context, table, encoder, &change, &mut self.filter, batch)
            }
            (Encoder::Untracked, RowChange::Insert(_)) if !self.checkpoint.covers(position) => {
                Err(patterns::unknown_table(&table.name).at_position(position))
            }
            _ => Ok(()),
        }
    }

    /// Gives a transactional WAL message its position, and passes it on according to its prefix.
    fn wal_message(
        &mut self,
        frame: Frame,
        prefix: &[u8],
        content: &[u8],
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        // The events that a signal asks for get the signal's LSN minus one. That must not be zero, because a change
        // LSN of zero means a backfilled row.
        let Some(open) = self.open.as_mut().filter(|_| frame.lsn > Lsn(1)) else { return Ok(()) };
        let position = open.take_positions(self.checkpoint.generation, frame.lsn, 1);
        let context = ChangeContext {
            connector: &self.connector,
            checkpoint: &self.checkpoint,
            overlap: &mut self.overlap,
            open,
            boundaries: &self.boundaries,
            frame,
            position,
        };
        let mut request = None;
        if prefix == CONTEXT_PREFIX.as_bytes() {
            context.open.baggage = content.into();
        } else if let Some(signal) = Signal::read(prefix, content, &self.connector.postgres.slot) {
            context.open.is_pinged |= signal == Signal::Ping;
            if self.acts_on_signals {
                let awaited_token = self.active_snapshot.as_ref().map(|snapshot| snapshot.token);
                request = signals::decode(context, signal, (awaited_token, &self.reread_windows), batch);
            }
        } else if let Some(table) = self.relations.of_prefix(prefix) {
            let helpers = (&mut self.messages, &mut self.message_encoders, &mut self.filter);
            request = messages::decode(context, table, (prefix, content), helpers, batch)?;
        }
        if request.is_some() {
            self.request = request;
        }
        Ok(())
    }

    /// Returns `fault`, unless it is about an unreadable row and [`Decoder::unreadable`] asks for those to be
    /// counted. `find_table` returns the row's table.
    fn count_or_fail(
        &mut self,
        fault: Fault,
        find_table: impl FnOnce(&Relations) -> Option<&KnownTable>,
    ) -> Result<(), Fault> {
        let (Code::BadEvent | Code::Table, Some(counts)) = (fault.code, &mut self.unreadable) else {
            return Err(fault);
        };
        if let Some(table) = find_table(&self.relations)
            && !matches!(table.encoder, Encoder::Untracked)
        {
            *counts.entry(table.source).or_default() += 1;
        }
        Ok(())
    }
}

/// Handles an insert, a delete or a truncate in an outbox. Only an insert can be an event.
fn outbox_row(
    context: ChangeContext<'_>,
    table: &KnownTable,
    encoder: &Result<OutboxEncoder, BadRow>,
    change: &RowChange<'_>,
    filter: &mut DeadLetterFilter,
    batch: &mut Batch,
) -> Result<(), Fault> {
    if table.is_partitioned
        && let Ok(encoder) = encoder
        && context.open.moves.is_moved_row(encoder, change)
    {
        return Ok(());
    }
    match change {
        RowChange::Insert(row) => outbox_insert(context, table, encoder, row, filter, batch),
        _ => Ok(()),
    }
}

/// Turns an inserted row into an event or a dead letter, unless an earlier run has handled it.
fn outbox_insert(
    context: ChangeContext<'_>,
    table: &KnownTable,
    encoder: &Result<OutboxEncoder, BadRow>,
    row: &[Value<'_>],
    filter: &mut DeadLetterFilter,
    batch: &mut Batch,
) -> Result<(), Fault> {
    let position = context.position;
    let is_new = context.overlap.is_new(position)?;
    let is_streamed = context.connector.outboxes[table.source].old_rows != OldRows::PublishOnly;
    let event_count = || (is_streamed && encoder.as_ref().is_ok_and(|it| it.admits(row) != Ok(false))).into();
    context.boundaries.count(
        (context.open, context.checkpoint),
        (table.source, &table.name),
        event_count,
        batch,
    )?;
    if !is_new {
        return Ok(());
    }
    if !is_streamed {
        context.open.mark_begin(batch);
        batch.push_mark(Mark::Skipped(position));
        return Ok(());
    }
    if let Some(missing) = table.missing_column
        && position.commit_lsn >= missing.required_from
    {
        return Err(validate_tables::vanished_column(&table.name, missing.setting).at_position(position));
    }
    context.open.mark_begin(batch);
    let encoder = encoder.as_ref().map_err(|bad_row| no_encoder_fault(bad_row, &table.name, position))?;
    if let Some(full_bytes) = context.frame.untruncated_bytes
        && encoder.admits(row) != Ok(false)
    {
        return Err(row_too_large(encoder, row, position, full_bytes));
    }
    filter.admit(encoder, row, position, context.open.commit_time_ms(), batch)
}

/// An update of an outbox row is never an event. This fails if the outbox is set to stop at one.
fn check_outbox_update(connector: &Connector, table: &KnownTable, position: Position) -> Result<(), Fault> {
    if !connector.outboxes[table.source].stops_at_update {
        return Ok(());
    }
    let cause = format!(
        "a row of {} was updated, at position {position}, and the connector is set to stop at an update",
        table.name
    );
    let fix = "An update creates no event. To skip it, run the connector with `on_update = \"ignore\"` until it \
               has passed that position.";
    Err(Fault::new(Code::BadEvent, cause, fix).at_position(position))
}

fn outside_transaction() -> Fault {
    Fault::new(
        Code::Protocol,
        "Postgres sent a change outside a transaction",
        "Check that no proxy alters the stream.",
    )
}
