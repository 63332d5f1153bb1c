//! The task that fills the queue: first with what is left of a backfill, then from the stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::decoder::Decoder;
use super::letters::Letters;
use super::queue::{BATCH_BYTES, Sender};
use super::{Connector, backfill};
use crate::event::{Batch, Checkpoint, Fault, Mark};
use crate::postgres::{self, Dialer, Stream};

/// How long a stop waits for the end of the transaction that is being read.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

pub struct Reader {
    pub connector: Arc<Connector>,
    pub checkpoint: Checkpoint,
    pub decoder: Decoder,
    pub letters: Letters,
    pub queue: Sender,
    pub stop: CancellationToken,
}

impl Reader {
    /// Ends when Postgres closes the stream, which shows that it has taken our last position.
    pub async fn run(mut self, mut stream: Stream, dialer: Dialer) {
        let outcome = async {
            if self.checkpoint.letter_writes.is_some() {
                self.letters.open(&mut self.decoder).await?;
            }
            self.backfill(&dialer).await?;
            self.stream(&mut stream).await
        };
        let outcome = outcome.await;
        self.queue.close(outcome);
        stream.discard_rest().await;
    }

    async fn backfill(&mut self, dialer: &Dialer) -> Result<(), Fault> {
        let (checkpoint, mut done) = (&self.checkpoint, self.checkpoint.backfill.done);
        for part in
            checkpoint.backfill.parts.iter().filter(|part| part.last_number > checkpoint.backfill.done)
        {
            let session = dialer.connect().await?;
            if !postgres::schema::BACKFILL.inspect(&session).await? {
                return Err(backfill::lost(part, done));
            }
            let rows = postgres::backfill::rows(
                &session,
                &self.connector.postgres.slot,
                part,
                done,
                self.connector.max_row_bytes(checkpoint),
            )
            .await?;
            let outbox = self.decoder.find(part.table_oid, &part.table);
            let mut batches = backfill::Batches::new(&self.connector, outbox, part, checkpoint, done, rows)?;
            while let Some(mut batch) = batches.next(&mut self.decoder.sieve).await? {
                self.letters.store(&mut self.decoder.sieve, &mut batch).await?;
                if !self.queue.send(batch).await || self.stop.is_cancelled() {
                    return Ok(());
                }
            }
            if batches.done != part.last_number {
                return Err(backfill::lost(part, batches.done));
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
            self.letters.store(&mut self.decoder.sieve, &mut batch).await?;
            next = batch.successor();
            // An empty batch goes too, as a sign of life.
            if !self.queue.send(batch).await {
                return Ok(());
            }
            if let Some(sweep) = self.decoder.sweep.take() {
                // The closing mark makes even a sweep without events count as progress.
                let (next, mut end) =
                    (self.letters.sweep(&mut self.decoder, sweep, &self.queue).await?, Batch::default());
                end.mark(Mark::Passed(next));
                self.queue.send(end).await;
            }
            if self.decoder.undescribed.is_some() {
                self.decoder.describe(self.letters.session.get().await?).await?;
            }
            if outcome? {
                continue;
            }
            stream.pause(is_behind).await;
            tokio::select! {
                outcome = stream.fill() => outcome?,
                () = self.stop.cancelled(), if stop_by.is_none() => {}
            }
        }
    }

    /// Returns whether it left messages in the buffer.
    fn decode(&mut self, stream: &mut Stream, batch: &mut Batch, is_stopping: bool) -> Result<bool, Fault> {
        while let Some(message) = stream.buffered()? {
            self.decoder.handle(message, batch)?;
            if batch.used_bytes() > BATCH_BYTES
                || self.decoder.sweep.is_some()
                || self.decoder.undescribed.is_some()
                || (is_stopping && !self.decoder.is_inside_transaction())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
