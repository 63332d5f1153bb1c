//! The task that fills the queue: first with what is left of a backfill, then from the stream,
//! with the chunks of any snapshots in between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, Mark};
use outfall_core::fault::Fault;
use tokio_util::sync::CancellationToken;

use super::decoder::{Decoder, Request};
use super::queue::{BATCH_BYTES, Sender};
use crate::backfill::snapshot::Snapshots;
use crate::backfill::{self, batches};
use crate::config::Connector;
use crate::dead_letters::publish::DeadLetterPublisher;
use crate::postgres::catalog::columns;
use crate::postgres::{self, LazySession, Server, SessionFactory, Stream};
use crate::wal_messages::keys;

/// How long a stop waits for the end of the transaction that is being read.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

pub struct Reader {
    pub connector: Arc<Connector>,
    pub status: super::status::SharedStatus,
    pub checkpoint: Checkpoint,
    pub decoder: Decoder,
    /// An SQL connection for the decoder's requests and for dead letters. It closes while it is idle.
    pub session: LazySession,
    pub letters: DeadLetterPublisher,
    pub snapshots: Snapshots,
    pub queue: Sender,
    pub stop: CancellationToken,
}

impl Reader {
    /// Ends when Postgres closes the stream, which shows that it has taken our last position.
    pub async fn run(mut self, mut stream: Stream, dialer: SessionFactory) {
        let outcome = async {
            if self.checkpoint.letter_writes.is_some() {
                self.letters.open(self.session.get().await?, &mut self.decoder).await?;
            }
            self.letters.repeat_lost_signal(self.session.get().await?).await?;
            self.backfill(&dialer).await?;
            self.snapshots.begin(&mut self.decoder);
            self.stream(&mut stream).await
        };
        let outcome = outcome.await;
        self.queue.close(outcome);
        stream.discard_rest().await;
    }

    async fn backfill(&mut self, dialer: &SessionFactory) -> Result<(), Fault> {
        let (checkpoint, mut done) = (&self.checkpoint, self.checkpoint.backfill.done);
        for part in
            checkpoint.backfill.parts.iter().filter(|part| part.last_number > checkpoint.backfill.done)
        {
            let session = dialer.connect().await?;
            if !postgres::schema::BACKFILL.inspect(&session).await? {
                return Err(batches::lost(part, done));
            }
            let rows = backfill::work_table::rows(
                &session,
                &self.connector.postgres.slot,
                part,
                done,
                self.connector.max_row_bytes(checkpoint),
            )
            .await?;
            let outbox = self.decoder.relations.find(part.table_oid, &part.table);
            let lineage = self.decoder.relations.lineage(part.table_oid);
            let mut batches =
                batches::Batches::new(&self.connector, outbox, lineage, part, checkpoint, done, rows)?;
            while let Some(mut batch) = batches.next(&mut self.decoder.filter).await? {
                self.letters.store(&mut self.session, &mut self.decoder.filter, &mut batch).await?;
                if !self.queue.send(batch).await || self.stop.is_cancelled() {
                    return Ok(());
                }
            }
            if batches.done != part.last_number {
                return Err(batches::lost(part, batches.done));
            }
            done = part.last_number;
        }
        Ok(())
    }

    async fn stream(&mut self, stream: &mut Stream) -> Result<(), Fault> {
        let (mut stop_by, mut next) = (None, Batch::default());
        loop {
            if self.stop.is_cancelled() {
                let stop_by = *stop_by.get_or_insert_with(|| Instant::now() + STOP_PATIENCE);
                if !self.decoder.is_inside_transaction() || Instant::now() >= stop_by {
                    return Ok(());
                }
            }
            let mut batch = next;
            let outcome = self.decode(stream, &mut batch, stop_by.is_some());
            let is_behind = !batch.caught_up;
            self.decoder.messages.report_unsigned(&self.status);
            self.letters.store(&mut self.session, &mut self.decoder.filter, &mut batch).await?;
            next = batch.empty_with_similar_capacity();
            // An empty batch goes too, as a sign of life.
            if !self.queue.send(batch).await {
                return Ok(());
            }
            if !self.attend().await? {
                return outcome.map(drop);
            }
            if outcome? {
                continue;
            }
            stream.pause(is_behind).await;
            tokio::select! {
                outcome = stream.fill() => outcome?,
                outcome = self.snapshots.receive(&mut self.decoder), if self.snapshots.is_reading() => outcome?,
                () = self.stop.cancelled(), if stop_by.is_none() => {}
            }
        }
    }

    /// Does what must come before the next message. Returns whether the stream goes on.
    async fn attend(&mut self) -> Result<bool, Fault> {
        match self.decoder.request.take() {
            Some(Request::Sweep(signal)) => {
                // The closing mark makes even a sweep without events count as progress.
                let (next, mut end) = (
                    self.letters.sweep(&mut self.session, &mut self.decoder, signal, &self.queue).await?,
                    Batch::default(),
                );
                end.push_mark(Mark::Skipped(next));
                self.queue.send(end).await;
            }
            Some(Request::Chunk(signal)) => {
                self.snapshots.publish(&mut self.decoder, signal, &self.queue).await?
            }
            Some(Request::UnsignedMessage) => {
                let session = self.session.get().await?;
                let wal_end = Server::wal_end(session).await?;
                self.decoder.messages.confirm_keys(keys::read(session).await?, wal_end)?
            }
            Some(Request::End) => return Ok(false),
            None => {}
        }
        if let Some(table_oid) = self.decoder.relations.table_to_describe() {
            let catalog = columns::read(self.session.get().await?, table_oid).await?;
            self.decoder.relations.describe(&catalog);
        }
        Ok(true)
    }

    /// Returns whether it left messages in the buffer.
    fn decode(&mut self, stream: &mut Stream, batch: &mut Batch, is_stopping: bool) -> Result<bool, Fault> {
        while let Some(message) = stream.next_buffered()? {
            self.decoder.handle(message, batch)?;
            if batch.used_bytes() > BATCH_BYTES
                || self.decoder.request.is_some()
                || self.decoder.relations.table_to_describe().is_some()
                || (is_stopping && !self.decoder.is_inside_transaction())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
