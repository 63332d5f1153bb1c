//! Turns the rows of a chunk, or the keys that a resync deletes, into batches. Each batch carries the progress that the
//! checkpoint gets with it.

use std::sync::Arc;

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, EncodedKey, TableConfig, Treatment};
use outfall_core::checkpoint::{SlotIdentity, TableSnapshot};
use outfall_core::description::{self, TableDefinition, TableDescription};
use outfall_core::event::{Batch, Position, SnapshotProgress};
use outfall_core::fault::Fault;

use super::chunk::Chunk;
use super::window::NewerChanges;
use crate::config::{Connector, Source};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline;
use crate::pipeline::decoder::ReceivedSignal;
use crate::pipeline::queue::{BATCH_BYTES, Sender};

/// Builds a table's encoders under one description. Each chunk gets a new encoder, because the table's columns can
/// change between chunks. This borrows nothing, so a background task can use it.
pub struct TableEncoders {
    pub connector: Arc<Connector>,
    pub source: usize,
    pub description: Arc<TableDescription>,
    pub database: Arc<SlotIdentity>,
}

impl TableEncoders {
    pub fn section(&self) -> Result<&TableConfig, Fault> {
        match self.connector.source(self.source) {
            Source::Table(section) => Ok(section),
            _ => Err(Fault::internal("the snapshot of a table")),
        }
    }

    pub fn topic(&self) -> &str {
        self.description.topic().unwrap_or_default()
    }

    pub fn build(&self, table: &TableDefinition) -> Result<ChangeEncoder, Fault> {
        pipeline::present_encoder(
            &self.connector,
            self.source,
            table,
            Some(&self.description),
            &self.database,
        )
    }

    /// Like [`TableEncoders::build`], for an encoder that is to write records.
    pub fn build_writer(&self, table: &TableDefinition) -> Result<ChangeEncoder, Fault> {
        let encoder = self.build(table)?;
        self.connector.give_schema_ids(&encoder)?;
        Ok(encoder)
    }

    /// Says for each streamed column whether a chunk must have it: for the records, or to tell the rows apart.
    pub fn record_columns(&self, table: &TableDefinition) -> Result<Vec<bool>, Fault> {
        let encoder = self.build(table)?;
        Ok(with_snapshot_key(table, |name| encoder.uses_column(name)))
    }

    /// Like [`TableEncoders::record_columns`], if only the records' keys are of interest.
    pub fn key_columns(&self, table: &TableDefinition) -> Result<Vec<bool>, Fault> {
        let encoder = self.build(table)?;
        let section = self.section()?;
        Ok(with_snapshot_key(table, |name| {
            section.filters_by(name) || encoder.key_columns().any(|key| key == name)
        }))
    }

    /// Whether a column of the key that the table is read by is withheld or masked.
    pub fn has_protected_key(&self, table: &TableDefinition) -> Result<bool, Fault> {
        let version =
            description::present_version(&*self.connector, self.section()?, table, Some(&self.description));
        let mut columns = table.streamed_attributes().zip(&version.treatments);
        Ok(columns.any(|(attribute, treatment)| {
            table.snapshot_key().contains(&attribute.number) && *treatment != Treatment::Publish
        }))
    }
}

fn with_snapshot_key(table: &TableDefinition, is_wanted: impl Fn(&str) -> bool) -> Vec<bool> {
    let attributes = table.streamed_attributes();
    attributes.map(|it| table.snapshot_key().contains(&it.number) || is_wanted(&it.column.name)).collect()
}

/// Fills the batches of one signal. It queues each full batch, and leaves the last one for the caller to complete.
pub struct SignalBatches<'a> {
    pub origin: ChangeOrigin<'static>,
    queue: &'a Sender,
    has_protected_key: bool,
    pub batch: Batch,
}

impl<'a> SignalBatches<'a> {
    pub fn new(signal: &ReceivedSignal, time_us: i64, has_protected_key: bool, queue: &'a Sender) -> Self {
        let origin = ChangeOrigin {
            position: Position { index: 0, ..signal.first },
            xid: signal.xid,
            commit_time_us: time_us,
            read_at_us: time_us,
            ..ChangeOrigin::default()
        };
        SignalBatches { origin, queue, has_protected_key, batch: Batch::default() }
    }

    /// Adds the rows of `chunk` that the stream has not superseded. Also after a fault, `snapshot` and the last batch
    /// have the progress up to the last good row.
    pub async fn add_rows(
        &mut self,
        (chunk, newer): (&Chunk, &NewerChanges<'_>),
        (encoder, filter): (&ChangeEncoder, &mut DeadLetterFilter),
        snapshot: &mut TableSnapshot,
    ) -> Result<(), Fault> {
        let mut row = Vec::new();
        let mut done = 0;
        let mut outcome = Ok(());
        while done < chunk.len() {
            row.clear();
            row.extend(chunk.row(done));
            if newer.bring_up_to_date(&mut row) {
                outcome = filter.admit_read_row(encoder, &row, &self.origin, &mut self.batch);
            }
            if outcome.is_err() {
                break;
            }
            done += 1;
            // The caller stores dead letters, so the rest of a chunk that has one goes into the last batch.
            if self.batch.used_bytes() > BATCH_BYTES && !filter.has_unstored() {
                self.queue_batch(&chunk.progress_after(done)).await;
            }
            self.origin.position.index += 1;
        }
        *snapshot = chunk.progress_after(done);
        self.set_progress(snapshot);
        outcome.and_then(|()| chunk.check_size().map_err(|fault| fault.at_position(self.origin.position)))
    }

    /// Adds a delete for each of `keys`, and counts it in `snapshot`.
    pub async fn add_deletes(
        &mut self,
        keys: &[EncodedKey],
        encoder: &ChangeEncoder,
        snapshot: &mut TableSnapshot,
    ) -> Result<(), Fault> {
        for key in keys {
            encoder.write_key_delete(key, &self.origin, &mut self.batch)?;
            if let Some(resync) = snapshot.resync.as_mut().filter(|_| !key.is_stray) {
                resync.deleted_keys += 1;
            }
            self.origin.position.index += EncodedKey::POSITIONS - 1;
            if self.batch.used_bytes() > BATCH_BYTES {
                self.queue_batch(snapshot).await;
            }
            self.origin.position.index += 1;
        }
        self.set_progress(snapshot);
        Ok(())
    }

    pub async fn queue_batch(&mut self, snapshot: &TableSnapshot) {
        self.set_progress(snapshot);
        let next = self.batch.empty_with_similar_capacity();
        self.queue.send(std::mem::replace(&mut self.batch, next)).await;
    }

    pub fn set_progress(&mut self, snapshot: &TableSnapshot) {
        let snapshot = if self.has_protected_key { snapshot.without_keys() } else { snapshot.clone() };
        self.batch.snapshot_progress =
            Some(SnapshotProgress { position: self.origin.position, snapshot }.into());
    }
}
