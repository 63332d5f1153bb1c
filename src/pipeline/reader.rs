//! The task that reads from Postgres and fills the queue.
//!
//! The reader first queues what is left of a backfill, and then follows the replication stream. The decoder does
//! no I/O, so the reader also does whatever the decoder asks for between two messages, such as publishing a
//! chunk of a table snapshot.
//!
//! A batch's dead letters are stored in Postgres before the batch is queued. So a checkpoint never covers a row
//! that is neither published nor stored.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, Mark};
use outfall_core::fault::Fault;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::crash::crash_point;
use super::decoder::{Decoder, ReceivedSignal, Request};
use super::queue::{BATCH_BYTES, Sender};
use super::status::SharedStatus;
use super::{blocked_tables, describe};
use crate::backfill::batches::{self, Batches};
use crate::backfill::snapshot::Snapshots;
use crate::backfill::work_table;
use crate::config::Connector;
use crate::dead_letters::publish::DeadLetterPublisher;
use crate::postgres::{LazySession, Server, SessionFactory, Stream, schema};
use crate::wal_messages::keys;

/// After a request to stop, how long the reader waits for the end of the transaction that it is reading.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Reader {
    pub connector: Arc<Connector>,
    pub status: SharedStatus,
    /// The checkpoint that the run started from.
    pub checkpoint: Checkpoint,
    pub decoder: Decoder,
    /// An SQL connection for the decoder's requests and for dead letters. It closes while it is idle.
    pub session: LazySession,
    pub dead_letters: DeadLetterPublisher,
    pub snapshots: Snapshots,
    /// The OIDs of the ordinary tables whose descriptions the watch has found out of date.
    pub outdated_tables: mpsc::Receiver<Vec<u32>>,
    pub queue: Sender,
    pub stop: CancellationToken,
}

/// The state of the stream's buffer when a batch ends.
#[derive(PartialEq, Eq)]
enum Buffer {
    /// Every message that has arrived is decoded.
    Drained,
    /// The batch ended early, so more messages may be waiting.
    NotDrained,
}

impl Reader {
    /// Reads until the run stops or fails, and reports the outcome through the queue. It then waits until Postgres
    /// closes the stream, which shows that Postgres has received the last confirmed position.
    pub async fn run(mut self, mut stream: Stream, sessions: SessionFactory) {
        let outcome = self.read(&mut stream, &sessions).await;
        self.queue.close(outcome);
        stream.discard_rest().await;
    }

    async fn read(&mut self, stream: &mut Stream, sessions: &SessionFactory) -> Result<(), Fault> {
        if self.checkpoint.dead_letter_writes.is_some() {
            self.dead_letters.open(self.session.get().await?, &mut self.decoder).await?;
        }
        self.dead_letters.repeat_lost_signal(self.session.get().await?).await?;
        self.read_backfill(sessions).await?;
        self.decoder.tables.read_all();
        self.describe_tables().await?;
        self.read_stream(stream).await
    }

    /// Queues the rows of the backfill's work table that are not yet published.
    async fn read_backfill(&mut self, sessions: &SessionFactory) -> Result<(), Fault> {
        let checkpoint = &self.checkpoint;
        let backfill = &checkpoint.backfill;
        // The number of the last row that has been published or queued.
        let mut done = backfill.done;
        for part in backfill.parts.iter().filter(|part| part.last_number > backfill.done) {
            let session = sessions.connect().await?;
            if !schema::BACKFILL.inspect(&session).await? {
                return Err(batches::missing_row_fault(part, done));
            }
            let max_row_bytes = self.connector.max_row_bytes(checkpoint);
            let slot = &self.connector.postgres.slot;
            let rows = work_table::rows(&session, slot, part, done, max_row_bytes).await?;
            let source = self.decoder.relations.source_index(part.table_oid, &part.table);
            // An ordinary table may have been dropped since it was copied.
            let source = source.or_else(|| self.connector.table_source(&part.table));
            let history = self.decoder.relations.column_history(part.table_oid);
            let mut batches = Batches::new(&self.connector, source, history, part, checkpoint, done, rows)?;
            while let Some(mut batch) = batches.next(&mut self.decoder.filter).await? {
                self.dead_letters.store(&mut self.session, &mut self.decoder.filter, &mut batch).await?;
                if !self.queue.send(batch).await || self.stop.is_cancelled() {
                    return Ok(());
                }
            }
            if batches.done != part.last_number {
                return Err(batches::missing_row_fault(part, batches.done));
            }
            done = part.last_number;
        }
        Ok(())
    }

    /// Decodes the stream into batches and queues them, until the run stops or the stream must be reopened.
    async fn read_stream(&mut self, stream: &mut Stream) -> Result<(), Fault> {
        let mut stop_deadline = None;
        let mut next_batch = Batch::default();
        loop {
            if self.stop.is_cancelled() {
                let deadline = *stop_deadline.get_or_insert_with(|| Instant::now() + STOP_TIMEOUT);
                if !self.decoder.is_inside_transaction() || Instant::now() >= deadline {
                    return Ok(());
                }
            }
            let is_stopping = stop_deadline.is_some();

            // A fault from decoding is returned only after the batch is queued, so that the events before
            // the fault can still be published.
            let mut batch = next_batch;
            let decoded = self.decode_buffered(stream, &mut batch, is_stopping);
            let is_behind = !batch.caught_up;
            self.snapshots.complete(&mut self.decoder, &mut batch, &mut self.session).await?;
            self.decoder.messages.report_unsigned(&self.status);
            for blockage in self.decoder.blocks.new.drain(..) {
                blocked_tables::report(&self.connector, &self.status, blockage);
            }
            self.dead_letters.store(&mut self.session, &mut self.decoder.filter, &mut batch).await?;
            next_batch = batch.empty_with_similar_capacity();
            // An empty batch is queued too, because it shows the publisher that the stream is alive.
            if !self.queue.send(batch).await {
                return Ok(());
            }
            if decoded.is_ok() && self.serve_decoder().await?.is_break() {
                return Ok(());
            }
            if decoded? == Buffer::NotDrained {
                continue;
            }

            stream.pause(is_behind).await;
            tokio::select! {
                filled = stream.fill() => filled?,
                received = self.snapshots.receive(&mut self.decoder), if self.snapshots.is_reading() => {
                    received?;
                    self.describe_tables().await?;
                }
                Some(oids) = self.outdated_tables.recv() => {
                    self.decoder.tables.to_read.extend(oids);
                    self.describe_tables().await?;
                }
                () = self.stop.cancelled(), if !is_stopping => {}
            }
        }
    }

    /// Decodes the messages that have already arrived. It returns early if the batch is full, if the decoder
    /// needs the reader to act, or if the run is stopping and no transaction is open.
    fn decode_buffered(
        &mut self,
        stream: &mut Stream,
        batch: &mut Batch,
        is_stopping: bool,
    ) -> Result<Buffer, Fault> {
        while let Some(message) = stream.next_buffered()? {
            self.decoder.handle(message, batch)?;
            if batch.used_bytes() > BATCH_BYTES
                || self.decoder.request.is_some()
                || self.decoder.needs_reading()
                || (is_stopping && !self.decoder.is_inside_transaction())
            {
                return Ok(Buffer::NotDrained);
            }
        }
        Ok(Buffer::Drained)
    }

    /// Does the I/O that the decoder needs before its next message. `Break` means that the stream must be
    /// reopened.
    async fn serve_decoder(&mut self) -> Result<ControlFlow<()>, Fault> {
        match self.decoder.request.take() {
            Some(Request::Sweep(signal)) => {
                let end_position = self
                    .dead_letters
                    .sweep(&mut self.session, &mut self.decoder, signal, &self.queue)
                    .await?;
                // This mark moves the checkpoint past the signal, even if the sweep published nothing.
                let mut closing_batch = Batch::default();
                closing_batch.push_mark(Mark::Skipped(end_position));
                self.snapshots.complete(&mut self.decoder, &mut closing_batch, &mut self.session).await?;
                self.dead_letters
                    .store(&mut self.session, &mut self.decoder.filter, &mut closing_batch)
                    .await?;
                self.queue.send(closing_batch).await;
            }
            Some(Request::PublishChunk(signal)) => self.publish_chunk(&signal).await?,
            Some(Request::PublishReread(oid, signal)) => self.publish_reread(oid, &signal).await?,
            Some(Request::Resync(signal)) => {
                let mut batch = Batch::default();
                self.snapshots
                    .take_request(&mut self.decoder, &signal, &mut self.session, &mut batch)
                    .await?;
                batch.push_mark(Mark::Skipped(signal.first));
                self.snapshots.complete(&mut self.decoder, &mut batch, &mut self.session).await?;
                self.queue.send(batch).await;
            }
            Some(Request::TableSignal(position, signal)) => {
                self.snapshots.take_signal(&mut self.decoder, &signal, &mut self.session).await?;
                let mut batch = Batch::default();
                batch.push_mark(Mark::Skipped(position));
                self.snapshots.complete(&mut self.decoder, &mut batch, &mut self.session).await?;
                self.queue.send(batch).await;
            }
            Some(Request::ConfirmMessageKeys) => {
                let session = self.session.get().await?;
                let wal_end = Server::wal_end(session).await?;
                self.decoder.messages.confirm_keys(keys::read(session).await?, wal_end)?;
            }
            Some(Request::ReopenStream) => return Ok(ControlFlow::Break(())),
            None => {}
        }
        self.describe_tables().await?;
        Ok(ControlFlow::Continue(()))
    }

    /// Queues the part of a snapshot that was waiting for `signal`.
    async fn publish_chunk(&mut self, signal: &ReceivedSignal) -> Result<(), Fault> {
        // The signal can arrive before the task that sent it has returned.
        self.snapshots.receive(&mut self.decoder).await?;
        self.describe_tables().await?;
        // A new description must be in the checkpoint no later than the first row that was encoded with it.
        let mut before = Batch::default();
        self.snapshots.complete(&mut self.decoder, &mut before, &mut self.session).await?;
        self.queue.send(before).await;

        let mut last = Batch::default();
        let outcome = self.snapshots.publish(&mut self.decoder, signal, (&self.queue, &mut last)).await;
        if outcome.is_ok() {
            self.snapshots.complete(&mut self.decoder, &mut last, &mut self.session).await?;
        }
        self.dead_letters.store(&mut self.session, &mut self.decoder.filter, &mut last).await?;
        let has_progress = last.snapshot_progress.is_some();
        self.queue.send(last).await;
        if has_progress {
            crash_point("after-chunk");
        }
        outcome
    }

    /// Queues the rows that were read afresh, and that were waiting for `signal`.
    async fn publish_reread(&mut self, oid: u32, signal: &ReceivedSignal) -> Result<(), Fault> {
        self.snapshots.rereader.finish_read(oid, &mut self.decoder).await;
        self.describe_tables().await?;
        let mut before = Batch::default();
        self.snapshots.complete(&mut self.decoder, &mut before, &mut self.session).await?;
        self.queue.send(before).await;

        let mut rows = self.snapshots.rereader.publish(oid, signal, &mut self.decoder);
        self.snapshots.complete(&mut self.decoder, &mut rows, &mut self.session).await?;
        self.dead_letters.store(&mut self.session, &mut self.decoder.filter, &mut rows).await?;
        // A batch's observations apply before its events, and the keys must stay wanted until their rows are covered.
        let mut after = Batch::default();
        after.observations = std::mem::take(&mut rows.observations);
        self.queue.send(rows).await;
        self.queue.send(after).await;
        Ok(())
    }

    /// Reads the catalog if the decoder needs that. The next batch takes any new descriptions to the checkpoint.
    async fn describe_tables(&mut self) -> Result<(), Fault> {
        if self.decoder.needs_reading() {
            describe::serve(&mut self.decoder, self.session.get().await?).await?;
        }
        Ok(())
    }
}
