//! Publishes the single rows that a table's description wants read afresh.
//!
//! A *round* reads some of a table's keys as one chunk, with a connection, a window and a signal of its own. So it
//! neither waits for a snapshot nor disturbs one. The keys leave the description only after their records are queued. If
//! they cannot be read or published, the whole table becomes stale.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use outfall_core::checkpoint::SlotIdentity;
use outfall_core::description::TableDescription;
use outfall_core::event::Batch;
use outfall_core::fault::{Class, Fault};
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::chunk::{Chunk, ChunkEnd, ChunkReader};
use super::publish::TableEncoders;
use super::reread_read::KeyGroup;
use super::stale::source_of;
use super::table_session::{Hindrance, TableSession};
use super::window::RereadWindow;
use crate::config::Connector;
use crate::pipeline::decoder::ReceivedSignal;
use crate::pipeline::{self, Decoder};
use crate::postgres::SessionFactory;

/// How many tables can have a round at once.
const MAX_ROUNDS: usize = 4;
/// The most keys of one round.
const MAX_KEYS: usize = 1024;
/// How long a round waits for the table's writers. This doubles with each round that fails, up to the maximum.
const FIRST_WAIT_LIMIT: Duration = Duration::from_secs(10);
const MAX_WAIT_LIMIT: Duration = Duration::from_secs(600);
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Rereader {
    connector: Arc<Connector>,
    sessions: SessionFactory,
    database: Arc<SlotIdentity>,
    max_row_bytes: usize,
    /// The tables that have keys to read, by OID.
    tables: BTreeMap<u32, Turn>,
    /// A table of which Kafka has rejected a row in the previous run. Its next rereads are given up.
    rejected_table: Option<u32>,
}

struct Turn {
    not_before: Instant,
    wait_limit: Duration,
    /// This shrinks if the rows of so many keys do not fit in one chunk.
    key_limit: usize,
    round: Option<Round>,
}

struct Round {
    group: Arc<KeyGroup>,
    stage: Stage,
}

enum Stage {
    Reading(AbortOnDropHandle<Result<Chunk, Hindrance>>),
    AwaitingSignal(Box<Chunk>),
}

impl Rereader {
    pub fn new(
        connector: Arc<Connector>,
        sessions: SessionFactory,
        database: Arc<SlotIdentity>,
        max_row_bytes: usize,
        rejected_table: Option<u32>,
    ) -> Rereader {
        Rereader { connector, sessions, database, max_row_bytes, tables: BTreeMap::new(), rejected_table }
    }

    /// Finds the tables that have keys to read, and gives up the keys that no longer apply.
    pub fn reconcile(&mut self, decoder: &mut Decoder) {
        let descriptions = &mut decoder.tables.descriptions;
        let wanting = descriptions.iter().filter(|(_, table)| table.rereads.is_some());
        for oid in Vec::from_iter(wanting.map(|(oid, _)| oid)) {
            let is_rejected = self.rejected_table.take_if(|rejected| *rejected == oid).is_some();
            descriptions.edit(oid, |table| match source_of(&self.connector, table) {
                None => table.rereads = None,
                Some(_) if is_rejected => table.give_up_rereads(),
                Some(_) => table.review_rereads(),
            });
            self.tables.entry(oid).or_insert_with(|| Turn {
                not_before: Instant::now(),
                wait_limit: FIRST_WAIT_LIMIT,
                key_limit: MAX_KEYS,
                round: None,
            });
        }
        self.tables.retain(|oid, _| descriptions.get(*oid).is_some_and(|table| table.rereads.is_some()));
        decoder.reread_windows.retain(|window| self.tables.contains_key(&window.oid));
    }

    /// Takes the results of the reads that have ended. It never waits.
    pub fn receive_ended(&mut self, decoder: &mut Decoder) {
        let mut ended = Vec::new();
        for (oid, turn) in &mut self.tables {
            if let Some(Round { stage: Stage::Reading(task), .. }) = &mut turn.round {
                ended.extend(task.now_or_never().map(|outcome| (*oid, outcome)));
            }
        }
        for (oid, outcome) in ended {
            self.receive(oid, outcome, decoder);
        }
    }

    /// Begins the rounds that are due, first for the tables that have waited longest.
    pub fn begin_due(&mut self, decoder: &mut Decoder) {
        let idle = self.tables.iter().filter(|(_, turn)| turn.round.is_none());
        let mut due = Vec::from_iter(idle.map(|(oid, turn)| (turn.not_before, *oid)));
        due.retain(|(not_before, _)| *not_before <= Instant::now());
        due.sort();
        for (_, oid) in due {
            // A stream that must be reopened does not include the tables' publication yet.
            if decoder.reread_windows.len() < MAX_ROUNDS && decoder.reopen_at.is_none() {
                self.begin(oid, decoder);
            }
        }
    }

    fn encoders(&self, oid: u32, decoder: &Decoder) -> Option<TableEncoders> {
        let description = decoder.tables.descriptions.get(oid)?.clone();
        let (source, _) = source_of(&self.connector, &description)?;
        let database = self.database.clone();
        Some(TableEncoders { connector: self.connector.clone(), source, description, database })
    }

    fn begin(&mut self, oid: u32, decoder: &mut Decoder) {
        let Some(encoders) = self.encoders(oid, decoder).filter(|_| !decoder.blocks.is_behind(oid)) else {
            return;
        };
        let (Some(turn), Some(wanted)) = (self.tables.get_mut(&oid), &encoders.description.rereads) else {
            return;
        };
        let group =
            Arc::new(KeyGroup { columns: wanted.columns.clone(), keys: wanted.oldest(turn.key_limit) });
        let token = fastrand::u64(..);
        decoder.reread_windows.push(RereadWindow::new(oid, token));
        let slot = &self.connector.postgres.slot;
        let mut reader = ChunkReader::new(
            TableSession::new(self.sessions.clone(), slot),
            self.connector.clone(),
            self.max_row_bytes,
        );
        let wait_limit = turn.wait_limit;
        let read_group = group.clone();
        let read = async move { read_group.read(&mut reader, (oid, &encoders), token, wait_limit).await };
        let task = AbortOnDropHandle::new(tokio::spawn(read.in_current_span()));
        turn.round = Some(Round { group, stage: Stage::Reading(task) });
    }

    /// Waits for the read whose signal has arrived. The decoder may then need a reading of the catalog.
    pub async fn finish_read(&mut self, oid: u32, decoder: &mut Decoder) {
        let round = self.tables.get_mut(&oid).and_then(|turn| turn.round.as_mut());
        if let Some(Round { stage: Stage::Reading(task), .. }) = round {
            let outcome = task.await;
            self.receive(oid, outcome, decoder);
        }
    }

    fn receive(
        &mut self,
        oid: u32,
        outcome: Result<Result<Chunk, Hindrance>, JoinError>,
        decoder: &mut Decoder,
    ) {
        let Some(turn) = self.tables.get_mut(&oid) else { return };
        let Some(round) = &mut turn.round else { return };
        match outcome.unwrap_or_else(|_| Err(Fault::internal("the task that rereads rows").into())) {
            Ok(chunk) if chunk.end == ChunkEnd::NoRow => {
                let description = decoder.tables.descriptions.get(oid);
                if !description.is_some_and(|table| table.is_current(&chunk.table.definition)) {
                    decoder.tables.to_read.insert(oid);
                }
                for window in decoder.reread_windows.iter_mut().filter(|window| window.oid == oid) {
                    window.advance_to(&chunk.table.visibility);
                }
                turn.key_limit = MAX_KEYS.min(turn.key_limit + turn.key_limit / 8 + 1);
                round.stage = Stage::AwaitingSignal(Box::new(chunk));
            }
            Ok(_) if matches!(&round.group.keys[..], [key] if key.must_be_unique) => {
                decoder.tables.descriptions.edit(oid, |table| table.finish_rereads(&round.group.keys));
                self.end_round(oid, Duration::ZERO, decoder);
            }
            Ok(_) if round.group.keys.len() == 1 => {
                self.give_up(oid, "too many rows have the same key", decoder)
            }
            Ok(chunk) => {
                turn.key_limit = chunk.len().clamp(1, round.group.keys.len() / 2);
                self.end_round(oid, Duration::ZERO, decoder);
            }
            Err(Hindrance::Fault(fault)) if fault.class != Class::Retry => {
                self.give_up(oid, &fault.cause, decoder)
            }
            Err(hindrance) => {
                if matches!(hindrance, Hindrance::Dropped) {
                    decoder.tables.to_read.insert(oid);
                }
                turn.wait_limit = MAX_WAIT_LIMIT.min(turn.wait_limit * 2);
                self.end_round(oid, RETRY_DELAY, decoder);
            }
        }
    }

    fn end_round(&mut self, oid: u32, delay: Duration, decoder: &mut Decoder) {
        decoder.reread_windows.retain(|window| window.oid != oid);
        if let Some(turn) = self.tables.get_mut(&oid) {
            turn.round = None;
            turn.not_before = Instant::now() + delay;
        }
    }

    fn give_up(&mut self, oid: u32, cause: &str, decoder: &mut Decoder) {
        self.end_round(oid, RETRY_DELAY, decoder);
        let descriptions = &mut decoder.tables.descriptions;
        if let Some(table) = descriptions.get(oid).filter(|table| table.stale.is_none()) {
            tracing::warn!("some rows of {} could not be published afresh: {cause}", table.name);
        }
        descriptions.edit(oid, TableDescription::give_up_rereads);
    }

    /// Ends the round that `signal` belongs to, and returns its records. The caller must have called
    /// [`Rereader::finish_read`], and must queue the records before the descriptions' next observations.
    pub fn publish(&mut self, oid: u32, signal: &ReceivedSignal, decoder: &mut Decoder) -> Batch {
        let Some(round) = self.tables.get_mut(&oid).and_then(|turn| turn.round.take()) else {
            return Batch::default();
        };
        // The records before a fault are published too, because they may have released the keys of dead letters.
        let mut batch = Batch::default();
        batch.reread_table = Some(oid);
        match self.add_records(oid, &round, signal, decoder, &mut batch) {
            Ok(true) => {
                decoder.tables.descriptions.edit(oid, |table| table.finish_rereads(&round.group.keys));
                self.end_round(oid, Duration::ZERO, decoder);
            }
            Ok(false) => self.end_round(oid, Duration::ZERO, decoder),
            Err(fault) => self.give_up(oid, &fault.cause, decoder),
        }
        batch
    }

    /// Returns false if the rows must be read again, because the table has changed too much since.
    fn add_records(
        &self,
        oid: u32,
        Round { group, stage }: &Round,
        signal: &ReceivedSignal,
        decoder: &mut Decoder,
        batch: &mut Batch,
    ) -> Result<bool, Fault> {
        let encoders = self.encoders(oid, decoder);
        let window = decoder.reread_windows.iter().find(|window| window.oid == oid);
        let (Stage::AwaitingSignal(chunk), Some(window), Some(encoders)) = (stage, window, encoders) else {
            return Ok(false);
        };
        let table = &*chunk.table.definition;
        let wanted = encoders.description.rereads.as_ref();
        let lacks_column =
            encoders.record_columns(table)?.iter().zip(&chunk.is_read).any(|(wanted, read)| *wanted && !read);
        if lacks_column
            || !encoders.description.is_current(&chunk.table.definition)
            || wanted.is_none_or(|wanted| wanted.columns != group.columns)
        {
            return Ok(false);
        }
        if decoder.blocks.is_behind(oid)
            || !decoder.blocks.admit(&self.connector, &encoders.build(table)?, signal.first, batch)?
        {
            return Ok(false);
        }
        let columns = table.shape().columns;
        let row_layout = pipeline::column_layout(&columns, &table.names_of(table.snapshot_key()));
        let key_layout = pipeline::column_layout(&columns, &table.names_of(&group.columns));
        let Some((rows, keys)) = window.newer_changes(&row_layout, &key_layout) else { return Ok(false) };
        group.records(chunk, (&rows, &keys), &encoders, signal, (&mut decoder.filter, batch))?;
        Ok(true)
    }
}
