//! Drives the snapshots of a run: starts each step of the current one in the background, and publishes what the step
//! has found when its signal arrives. The reader never waits for a table here, so live changes keep flowing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::{Checkpoint, SlotIdentity};
use outfall_core::description::{Staleness, TableDefinition, TableDescription};
use outfall_core::event::{Batch, Mark};
use outfall_core::fault::{Class, Fault};
use outfall_core::text::counted;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::chunk::{Chunk, ChunkEnd, ChunkReader};
use super::deletes::{Anchor, ExtraKeys};
use super::publish::{SignalBatches, TableEncoders};
use super::requests::{self, Action};
use super::rereads::Rereader;
use super::schedule::Schedule;
use super::signal_table::{self, TableSignal};
use super::stale::source_of;
use super::table_session::{Hindrance, LockedTable, TableSession};
use super::touched::TouchedKeys;
use super::window::Window;
use crate::config::Connector;
use crate::pipeline::decoder::{ActiveSnapshot, ReceivedSignal};
use crate::pipeline::queue::Sender;
use crate::pipeline::{self, Decoder, SharedStatus, crash_point};
use crate::postgres::{LazySession, SessionFactory};

/// How often the schedule is reconciled while no description changes.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a snapshot rests after a fault that should clear by itself.
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// The pause before a step that a migration has interrupted is repeated.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// The background task of one step. It finds nothing if it has sent no signal, and it returns the worker for the next
/// step.
type StepTask = AbortOnDropHandle<(Worker, Result<Option<Found>, Hindrance>)>;

/// The unfinished snapshots of a run.
pub struct Snapshots {
    connector: Arc<Connector>,
    status: SharedStatus,
    sessions: SessionFactory,
    database: Arc<SlotIdentity>,
    max_row_bytes: usize,
    schedule: Schedule,
    reconciled_at: Option<Instant>,
    current: Option<Current>,
    pub rereader: Rereader,
}

/// The work on the snapshot whose turn it is.
struct Current {
    oid: u32,
    /// See [`Entry::edition`](super::schedule::Entry::edition).
    edition: u64,
    task: Option<StepTask>,
    /// What a step has found, while the stream has not reached its signal.
    pending: Option<(Worker, Found)>,
    /// When the last step that was not held up by another transaction ended.
    advanced_at: Instant,
    anchor: Option<Anchor>,
}

/// What each step hands on to the next.
struct Worker {
    reader: ChunkReader,
    extra_keys: ExtraKeys,
}

enum Found {
    Rows(Box<Chunk>),
    /// The signal is the anchor of the deletes, or is for a group of them.
    Keys(LockedTable),
}

impl Found {
    fn definition(&self) -> &Arc<TableDefinition> {
        match self {
            Found::Rows(chunk) => &chunk.table.definition,
            Found::Keys(table) => &table.definition,
        }
    }
}

impl Snapshots {
    /// `failed_resync` names a table whose resync has ended the previous run, with the fault.
    pub fn new(
        connector: Arc<Connector>,
        status: SharedStatus,
        sessions: SessionFactory,
        checkpoint: &Checkpoint,
        failed_resync: Option<(u32, Fault)>,
    ) -> Snapshots {
        let database = Arc::new(checkpoint.source.clone());
        let max_row_bytes = connector.max_row_bytes(checkpoint);
        let rejected_table = failed_resync.as_ref().map(|(oid, _)| *oid);
        Snapshots {
            rereader: Rereader::new(
                connector.clone(),
                sessions.clone(),
                database.clone(),
                max_row_bytes,
                rejected_table,
            ),
            database,
            max_row_bytes,
            schedule: Schedule::new(connector.clone(), &checkpoint.snapshots, failed_resync),
            reconciled_at: None,
            current: None,
            connector,
            status,
            sessions,
        }
    }

    /// Call this for each batch of the stream before it is queued. It adds what the checkpoint must store about the
    /// descriptions and the snapshots, so a table that becomes stale is committed together with its resync.
    pub async fn complete(
        &mut self,
        decoder: &mut Decoder,
        batch: &mut Batch,
        session: &mut LazySession,
    ) -> Result<(), Fault> {
        if let Some(Current { oid, anchor: Some(anchor), .. }) = &self.current
            && let Err(fault) = anchor.touched.record(batch)
        {
            self.give_up(*oid, fault, decoder)?;
        }
        self.rereader.receive_ended(decoder);
        decoder.filter.rows.request_reads(&mut decoder.tables.descriptions);
        let is_due = self.reconciled_at.is_none_or(|at| at.elapsed() >= RECONCILE_INTERVAL);
        if is_due || decoder.tables.descriptions.has_observations() {
            self.reconcile(decoder);
        }
        self.rereader.begin_due(decoder);
        decoder.take_observations(batch);
        batch.observations.extend(self.schedule.take_observations());
        for (ids, outcome) in std::mem::take(&mut self.schedule.ended) {
            let report = async {
                requests::report(session.get().await?, &self.connector.postgres.slot, &ids, &outcome).await
            };
            if let Err(fault) = report.await {
                tracing::warn!("{}", fault.cause);
            }
        }
        if self.current.is_none() {
            self.begin(decoder);
        }
        Ok(())
    }

    /// Reconciles the schedule, and drops the current work if its snapshot has ended or starts over.
    fn reconcile(&mut self, decoder: &mut Decoder) {
        self.reconciled_at = Some(Instant::now());
        self.rereader.reconcile(decoder);
        let descriptions = &mut decoder.tables.descriptions;
        self.schedule.reconcile(descriptions);
        let describe =
            |(oid, fault): (u32, &Fault)| Some((descriptions.get(oid)?.name.to_string(), fault.clone()));
        let failures = self.schedule.failures().filter_map(describe).collect();
        self.status.with(|status| status.resync_failures = failures);
        if let Some(current) = &self.current
            && (decoder.blocks.is_behind(current.oid)
                || self.schedule.get(current.oid).is_none_or(|entry| entry.edition != current.edition))
        {
            self.drop_current(decoder);
        }
    }

    fn drop_current(&mut self, decoder: &mut Decoder) {
        self.current = None;
        self.reconciled_at = None;
        decoder.active_snapshot = None;
    }

    fn give_up(&mut self, oid: u32, fault: Fault, decoder: &mut Decoder) -> Result<(), Fault> {
        self.drop_current(decoder);
        self.schedule.fail(oid, fault, &mut decoder.tables.descriptions)
    }

    /// Starts on the next table, if there is one. The decoder records that table's changes from before the first read.
    fn begin(&mut self, decoder: &mut Decoder) {
        // This stream does not include the tables' publication yet. The snapshot waits for a stream that does.
        if decoder.reopen_at.is_some() {
            return;
        }
        let Some(entry) = self.schedule.next(|oid| decoder.blocks.is_behind(oid)) else { return };
        let oid = entry.snapshot.oid;
        crash_point("before-snapshot");
        let window = match entry.moves.pass {
            Some(_) => Window::keeping_rows(),
            None if entry.snapshot.is_deleting() => Window::closed(),
            None => Window::default(),
        };
        let extra_keys = ExtraKeys::new(self.status.clone(), entry.moves.has_begun());
        decoder.active_snapshot = Some(ActiveSnapshot { oid, token: 0, window });
        let advanced_at = Instant::now();
        self.current = Some(Current {
            oid,
            edition: entry.edition,
            task: None,
            pending: None,
            advanced_at,
            anchor: None,
        });
        let slot = &self.connector.postgres.slot;
        let reader = ChunkReader::new(
            TableSession::new(self.sessions.clone(), slot),
            self.connector.clone(),
            self.max_row_bytes,
        );
        self.start_step(Worker { reader, extra_keys }, decoder);
    }

    /// Returns the current table's encoders, under the description that it has now.
    fn encoders(&self, decoder: &Decoder) -> Option<TableEncoders> {
        let description = decoder.tables.descriptions.get(self.current.as_ref()?.oid)?.clone();
        let (source, _) = source_of(&self.connector, &description)?;
        Some(TableEncoders {
            connector: self.connector.clone(),
            source,
            description,
            database: self.database.clone(),
        })
    }

    /// Spawns the next step. Its signal will carry a random token, which tells it apart from the signals of earlier
    /// steps and earlier runs.
    fn start_step(&mut self, mut worker: Worker, decoder: &mut Decoder) {
        let encoders = self.encoders(decoder);
        let Some(current) = &mut self.current else { return };
        let entry = self.schedule.get(current.oid);
        let (Some(encoders), Some(entry), Some(active)) = (encoders, entry, &mut decoder.active_snapshot)
        else {
            return self.drop_current(decoder);
        };
        let snapshot = entry.moves.pass.as_ref().map_or(&entry.snapshot, |pass| &pass.progress).clone();
        let anchor = current.anchor.clone();
        let token = fastrand::u64(..);
        active.token = token;
        let step = async move {
            let Worker { reader, extra_keys } = &mut worker;
            let outcome = if snapshot.is_deleting() {
                let table = extra_keys.step(reader, (&snapshot, &encoders), anchor.as_ref(), token).await;
                table.map(|table| table.map(Found::Keys))
            } else {
                let chunk = reader.next(snapshot, token, |table| encoders.record_columns(table)).await;
                chunk.map(|chunk| Some(Found::Rows(Box::new(chunk))))
            };
            if matches!(outcome, Err(Hindrance::Busy(None))) {
                reader.session.close();
                tokio::time::sleep(BUSY_PAUSE).await;
            }
            (worker, outcome)
        };
        let step = self.status.with(|status| status.blockers.clone()).collect(step);
        current.task = Some(AbortOnDropHandle::new(tokio::spawn(step.in_current_span())));
    }

    pub fn is_reading(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.task.is_some())
    }

    /// Waits for the step that is running, if there is one, and takes its result. The decoder may then need a reading
    /// of the catalog. This method is safe to cancel.
    pub async fn receive(&mut self, decoder: &mut Decoder) -> Result<(), Fault> {
        let Some(current) = &mut self.current else { return Ok(()) };
        let Some(task) = &mut current.task else { return Ok(()) };
        let (worker, outcome) = task.await.map_err(|_| Fault::internal("the task that reads a snapshot"))?;
        current.task = None;
        let oid = current.oid;
        match outcome {
            Ok(found) => {
                current.advanced_at = Instant::now();
                match found {
                    Some(found) => self.hold(worker, found, decoder),
                    None => self.start_step(worker, decoder),
                }
            }
            Err(Hindrance::Busy(visibility)) => {
                if let (Some(visibility), Some(active)) = (visibility, &mut decoder.active_snapshot) {
                    active.window.advance_to(visibility);
                }
                let waited = current.advanced_at.elapsed();
                if self.schedule.has_several()
                    && self.schedule.get(oid).is_some_and(|entry| waited >= entry.wait_limit)
                {
                    self.rest(oid, Duration::ZERO, decoder);
                } else {
                    self.start_step(worker, decoder);
                }
            }
            Err(Hindrance::Dropped) => {
                decoder.tables.to_read.insert(oid);
                self.rest(oid, RETRY_DELAY, decoder);
            }
            Err(Hindrance::Fault(fault)) if fault.class == Class::Retry => {
                tracing::warn!("a snapshot waits, and tries again: {}", fault.cause);
                self.rest(oid, RETRY_DELAY, decoder);
            }
            // The description may lag behind a migration, and the fault may be due to that.
            Err(Hindrance::Fault(fault)) => {
                decoder.tables.to_read.insert(oid);
                self.give_up(oid, fault, decoder)?;
            }
        }
        Ok(())
    }

    fn rest(&mut self, oid: u32, delay: Duration, decoder: &mut Decoder) {
        self.schedule.postpone(oid, delay);
        self.drop_current(decoder);
    }

    /// Keeps what a step has found until its signal arrives. If the step has seen a migration that the table's
    /// description lacks, the description is brought up to date first.
    fn hold(&mut self, worker: Worker, found: Found, decoder: &mut Decoder) {
        let definition = found.definition();
        let readings =
            decoder.tables.descriptions.get(definition.oid).map_or(&[][..], |table| &table.readings);
        if readings.iter().all(|reading| reading.definition != *definition) {
            decoder.tables.to_read.insert(definition.oid);
        }
        if let (Found::Rows(chunk), Some(active)) = (&found, &mut decoder.active_snapshot) {
            active.window.advance_to(chunk.table.visibility.clone());
        }
        if let Some(current) = &mut self.current {
            current.pending = Some((worker, found));
        }
    }

    /// Queues what was waiting for `signal`, apart from the last batch. The caller must have called
    /// [`Snapshots::receive`], and have served the decoder. It must then complete and queue that batch, even after a
    /// fault.
    pub async fn publish(
        &mut self,
        decoder: &mut Decoder,
        signal: &ReceivedSignal,
        (queue, last_batch): (&Sender, &mut Batch),
    ) -> Result<(), Fault> {
        self.reconcile(decoder);
        let Some(encoders) = self.encoders(decoder) else { return Ok(()) };
        let Some(current) = &mut self.current else { return Ok(()) };
        let Some((worker, found)) = current.pending.take() else { return Ok(()) };
        let oid = current.oid;
        // The topic depends on the name, so what was read under another one is read again.
        if found.definition().name != encoders.description.name {
            decoder.tables.to_read.insert(oid);
            self.start_step(worker, decoder);
            return Ok(());
        }
        // If the encoder cannot be built, publishing meets the same fault.
        if let Ok(encoder) = encoders.build(found.definition())
            && !decoder.blocks.admit(&self.connector, &encoder, signal.first, last_batch)?
        {
            self.drop_current(decoder);
            return Ok(());
        }
        let outcome = match found {
            Found::Rows(chunk) => {
                self.publish_rows(decoder, (worker, &chunk), &encoders, signal, (queue, last_batch)).await
            }
            Found::Keys(table) => {
                self.publish_keys(decoder, (worker, &table), &encoders, signal, (queue, last_batch)).await
            }
        };
        outcome.or_else(|fault| self.give_up(oid, fault, decoder))
    }

    /// If the window cannot bring the chunk up to date, or if the chunk lacks a column, it is read again instead.
    async fn publish_rows(
        &mut self,
        decoder: &mut Decoder,
        (worker, chunk): (Worker, &Chunk),
        encoders: &TableEncoders,
        signal: &ReceivedSignal,
        (queue, last_batch): (&Sender, &mut Batch),
    ) -> Result<(), Fault> {
        let table = &*chunk.table.definition;
        let encoder = encoders.build_writer(table)?;
        let lacks_column =
            encoders.record_columns(table)?.iter().zip(&chunk.is_read).any(|(wanted, read)| *wanted && !read);
        let mut batches =
            SignalBatches::new(signal, chunk.table.time_us, encoders.has_protected_key(table)?, queue);
        let layout = pipeline::column_layout(&table.shape().columns, &table.names_of(table.snapshot_key()));
        let (Some(active), Some(entry)) = (&decoder.active_snapshot, self.schedule.get(table.oid)) else {
            return Ok(());
        };
        if lacks_column || active.window.newer_changes(&layout).is_none() {
            self.start_step(worker, decoder);
            return Ok(());
        }
        if let (Some(pass), Some(newer)) = (&mut entry.moves.pass, active.window.newer_changes(&layout)) {
            pass.add_moves((chunk, &newer), &encoder, (&mut batches, &entry.snapshot)).await?;
            *last_batch = batches.batch;
            if chunk.end == ChunkEnd::MoreRows {
                self.start_step(worker, decoder);
            } else {
                tracing::info!("the {} has moved {}", entry.snapshot, counted(pass.moved_keys, "key"));
                entry.moves.pass = None;
                self.drop_current(decoder);
            }
            return Ok(());
        }
        // The next chunk is read while this one is queued. That read affects the window only in a later `receive`.
        entry.snapshot = chunk.progress_after(chunk.len());
        if chunk.end == ChunkEnd::MoreRows {
            self.start_step(worker, decoder);
        }
        let newer = decoder.active_snapshot.as_ref().and_then(|active| active.window.newer_changes(&layout));
        let (Some(newer), Some(entry)) = (newer, self.schedule.get(table.oid)) else { return Ok(()) };
        let outcome =
            batches.add_rows((chunk, &newer), (&encoder, &mut decoder.filter), &mut entry.snapshot).await;
        *last_batch = batches.batch;
        if outcome.is_ok() && chunk.end == ChunkEnd::NoRow {
            let snapshot = entry.snapshot.clone();
            self.schedule.finish_rows(snapshot, &mut decoder.tables.descriptions);
            self.drop_current(decoder);
        }
        outcome
    }

    async fn publish_keys(
        &mut self,
        decoder: &mut Decoder,
        (mut worker, table): (Worker, &LockedTable),
        encoders: &TableEncoders,
        signal: &ReceivedSignal,
        (queue, last_batch): (&Sender, &mut Batch),
    ) -> Result<(), Fault> {
        let Some(current) = &mut self.current else { return Ok(()) };
        let Some(entry) = self.schedule.get(current.oid) else { return Ok(()) };
        match &current.anchor {
            None => {
                current.anchor =
                    Some(Anchor { position: signal.first, touched: TouchedKeys::new(encoders.topic())? });
                last_batch.push_mark(Mark::Skipped(signal.first));
            }
            // It is not yet known whether partitions were removed whose rows the topic is to keep.
            Some(_) if encoders.description.partitions.awaits_truncate_until.is_some() => {}
            Some(anchor) => {
                let extra_keys = &mut worker.extra_keys;
                let mut keys = std::mem::take(&mut extra_keys.group);
                anchor.touched.remove_from(&mut keys, extra_keys.checked)?;
                let mut batches = SignalBatches::new(signal, table.time_us, false, queue);
                batches
                    .add_deletes(&keys, &encoders.build_writer(&table.definition)?, &mut entry.snapshot)
                    .await?;
                *last_batch = batches.batch;
                if let Some(strays) = extra_keys.take_strays() {
                    entry.moves.begin_pass(strays, &entry.snapshot)?;
                    self.drop_current(decoder);
                    return Ok(());
                }
                if extra_keys.is_listed() {
                    let snapshot = entry.snapshot.clone();
                    let descriptions = &mut decoder.tables.descriptions;
                    self.schedule.finish_deletes(
                        &snapshot,
                        anchor.position.commit_lsn,
                        (extra_keys.notes(), extra_keys.remaining_staleness(anchor.position.commit_lsn)),
                        descriptions,
                    );
                    self.drop_current(decoder);
                    return Ok(());
                }
            }
        }
        self.start_step(worker, decoder);
        Ok(())
    }

    /// Carries out a row of the signal table.
    pub async fn take_signal(
        &mut self,
        decoder: &mut Decoder,
        signal: &TableSignal,
        session: &mut LazySession,
    ) -> Result<(), Fault> {
        let is_named = |table: &TableDescription| {
            signal.is_about(&table.name)
                && source_of(&self.connector, table).is_some_and(|(_, section)| !section.has_signals)
        };
        let named = decoder.tables.descriptions.iter().filter(|(_, table)| is_named(table));
        let named = Vec::from_iter(named.map(|(oid, table)| (oid, table.clone())));
        if named.is_empty() {
            tracing::warn!(
                "a signal names no ordinary table of this connector. For an outbox, use `outfall replay`."
            );
        }
        for (oid, table) in named {
            if signal.is_stop {
                self.schedule.stop_signalled(oid);
                continue;
            }
            let mut request = None;
            if let Some(condition) = signal.condition_for(&table.name) {
                let slot = &self.connector.postgres.slot;
                match signal_table::store_condition(session.get().await?, slot, (oid, &table.name), condition)
                    .await
                {
                    Ok(id) => request = Some(id),
                    Err(fault) if fault.class == Class::Retry => return Err(fault),
                    Err(fault) => {
                        let fault = self.connector.complete_fix(fault);
                        tracing::warn!(
                            "a signal has no effect on {}: {fault} Then send it again.",
                            table.name
                        );
                        continue;
                    }
                }
            }
            if let Err(why) = self.schedule.start_signalled(oid, &table, request) {
                tracing::warn!("a signal has no effect on {}, because {why}", table.name);
            }
        }
        self.reconciled_at = None;
        Ok(())
    }

    /// Takes the request that the transaction of `signal` has stored, if it has stored one.
    pub async fn take_request(
        &mut self,
        decoder: &mut Decoder,
        signal: &ReceivedSignal,
        session: &mut LazySession,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let session = session.get().await?;
        let Some(request) = requests::find(session, &self.connector.postgres.slot, signal.xid).await? else {
            return Ok(());
        };
        // The operator may be reacting to a migration that the watch has not found yet.
        decoder.tables.to_read.insert(request.table_oid);
        pipeline::describe::serve(decoder, session).await?;
        let oid = request.table_oid;
        if request.action == Action::SkipBlocked && decoder.blocks.skip(oid, batch) {
            self.status.with(|status| status.blockages.remove(&oid));
            let reason = "an operator has given up the changes that it had while it was blocked";
            let staleness = Staleness::of_rows_and_keys(signal.first.commit_lsn, reason);
            decoder.tables.descriptions.edit(oid, |table| table.mark_stale(staleness));
        }
        self.schedule.take_request(&request, &mut decoder.tables.descriptions);
        self.reconciled_at = None;
        Ok(())
    }
}
