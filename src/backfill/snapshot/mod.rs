//! Publishes the old rows of ordinary tables while the stream flows: one table at a time, chunk by chunk.
//!
//! A task reads a chunk and sends a signal. When the reader meets that signal, it publishes the rows that
//! the [`crate::delivery::Window`] lets through, at positions taken from it. Each batch carries the key that it
//! reaches, which goes into the same Kafka transaction, so the next run goes on from exactly there.

pub mod chunk;
pub mod window;

use std::collections::VecDeque;
use std::sync::Arc;

use chunk::{Chunk, Chunks};
use outfall_core::capture::{ChangeEncoder, ChangeOrigin};
use outfall_core::checkpoint::{Checkpoint, TableSnapshot};
use outfall_core::event::{Batch, Position, SnapshotProgress};
use outfall_core::fault::Fault;
use outfall_core::text::counted;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use window::Visibility;

use crate::config::{Connector, Source};
use crate::pipeline::catalog::validate_tables;
use crate::pipeline::decoder::{Signalled, SnapshotWatch};
use crate::pipeline::queue::{BATCH_BYTES, Sender};
use crate::pipeline::{self, Decoder, step};
use crate::postgres::SessionFactory;
use crate::postgres::catalog::table::Table;

type Read = (Chunks, Result<(Visibility, Option<Chunk>), Fault>);

pub struct Snapshots {
    connector: Arc<Connector>,
    dialer: SessionFactory,
    database: Arc<str>,
    max_row_bytes: usize,
    /// The first is under way.
    waiting: VecDeque<TableSnapshot>,
    source: usize,
    reading: Option<AbortOnDropHandle<Read>>,
    /// It waits for its signal.
    read: Option<(Chunks, Chunk)>,
}

impl Snapshots {
    pub fn new(connector: Arc<Connector>, dialer: SessionFactory, checkpoint: &Checkpoint) -> Snapshots {
        Snapshots {
            database: checkpoint.source.database.as_str().into(),
            max_row_bytes: connector.max_row_bytes(checkpoint),
            waiting: checkpoint.snapshots.iter().cloned().collect(),
            source: 0,
            reading: None,
            read: None,
            connector,
            dialer,
        }
    }

    /// Turns to the next table, if there is one. Its changes are watched from before the first read.
    pub fn begin(&mut self, decoder: &mut Decoder) {
        decoder.watched = None;
        if let Some(next) = self.waiting.front().filter(|_| decoder.until.is_none())
            && let Some(source) = decoder.relations.find(next.oid, &next.table)
        {
            self.source = source;
            let watched =
                decoder.watched.insert(SnapshotWatch { oid: next.oid, token: 0, window: Default::default() });
            self.start_reading(
                Chunks::new(self.dialer.clone(), &self.connector.postgres.slot, self.max_row_bytes),
                &mut watched.token,
            );
        }
    }

    fn recorder(&self) -> impl Fn(&Table) -> Result<ChangeEncoder, Fault> + use<> {
        let (connector, source, database) = (self.connector.clone(), self.source, self.database.clone());
        move |table| {
            if let Source::Table(captured) = connector.source(source) {
                validate_tables::known_columns(captured, &table.name, table.all_columns())?;
            }
            pipeline::change_encoder(
                &connector,
                source,
                &table.shape(),
                table.default_record_key(),
                &database,
            )
        }
    }

    fn start_reading(&mut self, mut chunks: Chunks, awaited: &mut u64) {
        let (snapshot, token, recorder) = (self.waiting[0].clone(), fastrand::u64(..), self.recorder());
        let wanted = move |table: &Table| {
            let recorder = recorder(table)?;
            Ok(table
                .columns
                .iter()
                .map(|it| recorder.uses_column(&it.name) || table.row_key.contains(&it.name))
                .collect())
        };
        let read = async move {
            let outcome = chunks.next(snapshot, token, wanted).await;
            (chunks, outcome)
        };
        (*awaited, self.reading) =
            (token, Some(AbortOnDropHandle::new(tokio::spawn(read.in_current_span()))));
    }

    pub fn is_reading(&self) -> bool {
        self.reading.is_some()
    }

    /// Waits for the read that is under way. It may be cancelled.
    pub async fn receive(&mut self, decoder: &mut Decoder) -> Result<(), Fault> {
        let (Some(reading), Some(watched)) = (&mut self.reading, &mut decoder.watched) else { return Ok(()) };
        let (chunks, outcome) =
            reading.await.map_err(|_| Fault::internal("the task that reads a snapshot"))?;
        self.reading = None;
        let (visibility, chunk) = outcome?;
        watched.window.see(visibility);
        match chunk {
            Some(chunk) => self.read = Some((chunks, chunk)),
            None => self.start_reading(chunks, &mut watched.token),
        }
        Ok(())
    }

    /// The chunk's signal has come.
    pub async fn publish(
        &mut self,
        decoder: &mut Decoder,
        signal: Signalled,
        queue: &Sender,
    ) -> Result<(), Fault> {
        self.receive(decoder).await?;
        let (Some((chunks, chunk)), Some(SnapshotWatch { token, window, .. })) =
            (self.read.take(), &mut decoder.watched)
        else {
            return Ok(());
        };
        let outline = pipeline::column_layout(&chunk.table.columns, &chunk.table.row_key);
        let Some(newer) = window.settle(&outline) else {
            self.start_reading(chunks, token);
            return Ok(());
        };
        // The next chunk is read while this one goes out. The window hears of that read only afterwards.
        self.waiting[0] = chunk.after(chunk.len());
        if !chunk.is_last {
            self.start_reading(chunks, token);
        }
        let (recorder, mut batch, mut row) = (self.recorder()(&chunk.table)?, Batch::default(), Vec::new());
        let at = |index: usize| Position { index: index as u64, ..signal.first };
        let origin = ChangeOrigin {
            xid: signal.xid,
            commit_time_us: chunk.time_us,
            read_at_us: chunk.time_us,
            ..ChangeOrigin::default()
        };
        for index in 0..chunk.len() {
            row.clear();
            row.extend(chunk.row(index));
            if newer.bring_up_to_date(&mut row) {
                recorder.write_snapshot_row(
                    &row,
                    &ChangeOrigin { position: at(index), ..origin },
                    &mut batch,
                )?;
            }
            if batch.used_bytes() > BATCH_BYTES {
                batch.snapshot_progress = Some(
                    SnapshotProgress {
                        position: at(index),
                        snapshot: chunk.after(index + 1),
                        is_finished: false,
                    }
                    .into(),
                );
                let next = batch.empty_with_similar_capacity();
                queue.send(std::mem::replace(&mut batch, next)).await;
            }
        }
        let snapshot = self.waiting[0].clone();
        if chunk.is_last {
            tracing::info!(
                "the snapshot of {} has been read: {}",
                snapshot.table,
                counted(snapshot.rows, "row")
            );
        }
        batch.snapshot_progress =
            Some(SnapshotProgress { position: at(chunk.len()), snapshot, is_finished: chunk.is_last }.into());
        queue.send(batch).await;
        step("after-chunk");
        if chunk.is_last {
            self.waiting.pop_front();
            self.begin(decoder);
        }
        Ok(())
    }
}
