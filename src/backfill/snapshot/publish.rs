//! Drives the snapshots of a run: starts the read of each chunk, and publishes the chunk when its signal arrives.

use std::collections::VecDeque;
use std::sync::Arc;

use outfall_core::capture::{ChangeEncoder, ChangeOrigin};
use outfall_core::checkpoint::{Checkpoint, SlotIdentity, TableSnapshot};
use outfall_core::description::TableDescription;
use outfall_core::event::{Batch, Position, SnapshotProgress};
use outfall_core::fault::Fault;
use outfall_core::text::counted;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::chunk::{Chunk, ChunkRead, ChunkReader};
use super::window::{NewerChanges, Window};
use crate::backfill::table_copy;
use crate::config::Connector;
use crate::pipeline::decoder::{ActiveSnapshot, ReceivedSignal};
use crate::pipeline::queue::{BATCH_BYTES, Sender};
use crate::pipeline::{self, Decoder, crash_point};
use crate::postgres::SessionFactory;
use crate::postgres::catalog::table::Table;

/// The background task that reads one chunk. It returns the chunk reader too, for the next read.
type ReadTask = AbortOnDropHandle<(ChunkReader, Result<ChunkRead, Fault>)>;

/// The unfinished snapshots of a run.
pub struct Snapshots {
    connector: Arc<Connector>,
    sessions: SessionFactory,
    database: Arc<SlotIdentity>,
    max_row_bytes: usize,
    /// The first of these is the current snapshot.
    unfinished: VecDeque<TableSnapshot>,
    /// The index of the current table among the connector's sources.
    source: usize,
    /// The description of the current table, as it was when its latest chunk was published.
    description: Option<Arc<TableDescription>>,
    read_task: Option<ReadTask>,
    /// A chunk that has been read, and whose signal the stream has not reached yet.
    pending: Option<(ChunkReader, Chunk)>,
}

impl Snapshots {
    pub fn new(connector: Arc<Connector>, sessions: SessionFactory, checkpoint: &Checkpoint) -> Snapshots {
        Snapshots {
            database: checkpoint.source.clone().into(),
            max_row_bytes: connector.max_row_bytes(checkpoint),
            unfinished: checkpoint.snapshots.iter().cloned().collect(),
            source: 0,
            description: None,
            read_task: None,
            pending: None,
            connector,
            sessions,
        }
    }

    /// Starts on the next table, if there is one. The decoder records that table's changes from before the first read.
    pub fn begin(&mut self, decoder: &mut Decoder) {
        decoder.active_snapshot = None;
        // This stream does not include the tables' publication yet. The snapshot waits for a stream that does.
        if decoder.reopen_at.is_some() {
            return;
        }
        let Some(next) = self.unfinished.front() else { return };
        let Some(source) = decoder.relations.source_index(next.oid, &next.table) else { return };
        self.source = source;
        self.description = decoder.tables.descriptions.get(next.oid).cloned();
        let watch = decoder.active_snapshot.insert(ActiveSnapshot {
            oid: next.oid,
            token: 0,
            window: Window::default(),
        });
        let reader =
            ChunkReader::new(self.sessions.clone(), &self.connector.postgres.slot, self.max_row_bytes);
        self.start_reading(reader, &mut watch.token);
    }

    /// Returns a function that builds the current table's encoder. Each chunk gets a new encoder, because the table's
    /// columns can change between chunks. The function borrows nothing, so the read task can use it.
    fn encoder_factory(&self) -> impl Fn(&Table) -> Result<ChangeEncoder, Fault> + use<> {
        let connector = self.connector.clone();
        let source = self.source;
        let database = self.database.clone();
        let description = self.description.clone();
        move |table| {
            pipeline::present_encoder(
                &connector,
                source,
                &table.definition,
                description.as_deref(),
                &database,
            )
        }
    }

    /// Spawns the read of the next chunk, and sets `awaited_token` to the random token that its signal will carry. The
    /// token tells this signal apart from those of earlier reads and earlier runs.
    fn start_reading(&mut self, mut reader: ChunkReader, awaited_token: &mut u64) {
        let snapshot = self.unfinished[0].clone();
        let token = fastrand::u64(..);
        let build_encoder = self.encoder_factory();
        let wanted_columns = move |table: &Table| {
            let encoder = build_encoder(table)?;
            table_copy::require_storable_key(&encoder, table)?;
            let is_wanted = |name: &String| encoder.uses_column(name) || table.row_key.contains(name);
            Ok(table.columns.iter().map(|column| is_wanted(&column.name)).collect())
        };
        let read = async move {
            let outcome = reader.next(snapshot, token, wanted_columns).await;
            (reader, outcome)
        };
        *awaited_token = token;
        self.read_task = Some(AbortOnDropHandle::new(tokio::spawn(read.in_current_span())));
    }

    pub fn is_reading(&self) -> bool {
        self.read_task.is_some()
    }

    /// Waits for the read task, if there is one, and takes its result. This method is safe to cancel.
    pub async fn receive(&mut self, decoder: &mut Decoder) -> Result<(), Fault> {
        let Some(task) = &mut self.read_task else { return Ok(()) };
        let Some(watch) = &mut decoder.active_snapshot else { return Ok(()) };
        let (reader, outcome) = task.await.map_err(|_| Fault::internal("the task that reads a snapshot"))?;
        self.read_task = None;
        let ChunkRead { visibility, chunk } = outcome?;
        watch.window.advance_to(visibility);
        match chunk {
            Some(chunk) => self.pending = Some((reader, chunk)),
            None => self.start_reading(reader, &mut watch.token),
        }
        Ok(())
    }

    /// Queues the chunk whose signal the stream has reached. If the window cannot bring the chunk up to date, the chunk
    /// is read again instead.
    pub async fn publish(
        &mut self,
        decoder: &mut Decoder,
        signal: ReceivedSignal,
        queue: &Sender,
    ) -> Result<(), Fault> {
        // The signal can arrive before the read task has returned.
        self.receive(decoder).await?;
        let Some((reader, chunk)) = self.pending.take() else { return Ok(()) };
        self.description = decoder.tables.descriptions.get(chunk.table.oid).cloned();
        let Some(ActiveSnapshot { token, window, .. }) = &mut decoder.active_snapshot else { return Ok(()) };
        let layout = pipeline::column_layout(&chunk.table.columns, &chunk.table.row_key);
        let Some(newer) = window.newer_changes(&layout) else {
            self.start_reading(reader, token);
            return Ok(());
        };
        // The next chunk is read while this one is queued. That read affects the window only in a later `receive`.
        self.unfinished[0] = chunk.progress_after(chunk.len());
        if !chunk.is_last {
            self.start_reading(reader, token);
        }
        let encoder = self.encoder_factory()(&chunk.table)?;
        let mut last_batch = encode_chunk(&chunk, &encoder, &newer, &signal, queue).await?;
        let snapshot = self.unfinished[0].clone();
        if chunk.is_last {
            let rows = counted(snapshot.rows, "row");
            tracing::info!("the snapshot of {} has been read: {rows}", snapshot.table);
        }
        let position = row_position(&signal, chunk.len());
        let progress = SnapshotProgress { position, snapshot, is_finished: chunk.is_last };
        last_batch.snapshot_progress = Some(progress.into());
        queue.send(last_batch).await;
        crash_point("after-chunk");
        if chunk.is_last {
            self.unfinished.pop_front();
            self.begin(decoder);
        }
        Ok(())
    }
}

/// Encodes the rows of `chunk` that the stream has not superseded, and queues each batch that fills up. Returns the
/// last batch, which may be empty, for the caller to complete and queue.
async fn encode_chunk(
    chunk: &Chunk,
    encoder: &ChangeEncoder,
    newer: &NewerChanges<'_>,
    signal: &ReceivedSignal,
    queue: &Sender,
) -> Result<Batch, Fault> {
    let origin = ChangeOrigin {
        xid: signal.xid,
        commit_time_us: chunk.time_us,
        read_at_us: chunk.time_us,
        ..ChangeOrigin::default()
    };
    let mut batch = Batch::default();
    let mut row = Vec::new();
    for index in 0..chunk.len() {
        let position = row_position(signal, index);
        row.clear();
        row.extend(chunk.row(index));
        if newer.bring_up_to_date(&mut row) {
            encoder.write_snapshot_row(&row, &ChangeOrigin { position, ..origin }, &mut batch)?;
        }
        if batch.used_bytes() > BATCH_BYTES {
            let snapshot = chunk.progress_after(index + 1);
            batch.snapshot_progress =
                Some(SnapshotProgress { position, snapshot, is_finished: false }.into());
            let next = batch.empty_with_similar_capacity();
            queue.send(std::mem::replace(&mut batch, next)).await;
        }
    }
    Ok(batch)
}

fn row_position(signal: &ReceivedSignal, index: usize) -> Position {
    Position { index: index as u64, ..signal.first }
}
