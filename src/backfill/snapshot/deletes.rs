//! Finds the keys that a resync deletes: those that the table's topic has, and that the table lacks.
//!
//! The table and the topic both change meanwhile, so the steps have a fixed order:
//!
//! 1. A signal, the *anchor*, is sent. From its place in the stream on, the reader records every key that it writes to
//!    the topic.
//! 2. The transactions that are writing to the table end, and the checkpoint that covers the anchor is committed. Now
//!    every change before the anchor is both in the topic and visible to queries.
//! 3. The topic is folded, and the table's keys are read in chunks.
//! 4. The keys that only the topic has are published a group at a time, each group at a signal of its own. A key that
//!    the reader has recorded by then is left out.
//!
//! Suppose that the table has a key at the signal that would delete it. If the key's row has changed since the anchor,
//! the stream has written the key, and it is left out. If not, the row was there for the whole of step 3, and the key
//! is not among those to delete. A change that commits after the signal is published after the delete, and restores the
//! key.
//!
//! A migration can bring rows back without any change in the stream. So each signal comes with the table's definition,
//! and the schedule starts the resync over if that shows stale rows. It also ends the resync if deletes are no longer
//! allowed. A key is deleted only if this connector provably published it for this table.
//!
//! Nothing of this is stored but the number of deleted keys. After a crash the steps begin again, and no longer find
//! the keys whose deletes were committed.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::capture::{ChangeOrigin, EncodedKey};
use outfall_core::checkpoint::{Checkpoint, TableSnapshot};
use outfall_core::event::{Batch, Position};
use outfall_core::fault::Fault;

use super::chunk::{ChunkEnd, ChunkReader};
use super::publish::TableEncoders;
use super::table_session::{Hindrance, LockedTable};
use super::touched::TouchedKeys;
use crate::pipeline::{SharedStatus, crash_point};
use crate::table_topic::{Authorship, Comparison, ExtraKey, Outcomes, topic_ranges};

/// A group ends with the key that takes it to one of these limits.
const MAX_KEYS: usize = 32 * 1024;
const MAX_BYTES: usize = 2 << 20;
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Where the reader met the anchor, and what it has written to the topic since.
#[derive(Clone)]
pub struct Anchor {
    pub position: Position,
    pub touched: TouchedKeys,
}

enum Stage {
    WaitingForCommit,
    /// The topic is folded. The snapshot is the progress through the table's keys.
    ReadingTable(Box<Comparison>, Box<TableSnapshot>),
    Listing(Box<Outcomes>),
    Listed,
}

pub struct ExtraKeys {
    status: SharedStatus,
    stage: Stage,
    /// The number of partitions that the connector writes to.
    partition_count: i32,
    /// The keys that wait for their signal. The reader removes them when it publishes them.
    pub group: Vec<EncodedKey>,
    /// How much of the record of touched keys has been checked against `group`.
    pub checked: u64,
    /// The number of extra keys that are not provably ours.
    pub left_keys: u64,
}

impl ExtraKeys {
    pub fn new(status: SharedStatus) -> ExtraKeys {
        let stage = Stage::WaitingForCommit;
        ExtraKeys { status, stage, partition_count: 0, group: Vec::new(), checked: 0, left_keys: 0 }
    }

    /// Whether no key follows those in `group`.
    pub fn is_listed(&self) -> bool {
        matches!(self.stage, Stage::Listed)
    }

    /// Does the next part of the work. Returns the table if it has sent a signal with `token`. That signal is the
    /// anchor if there is none yet, and is otherwise for `group`.
    pub async fn step(
        &mut self,
        reader: &mut ChunkReader,
        (snapshot, encoders): (&TableSnapshot, &TableEncoders),
        anchor: Option<&Anchor>,
        token: u64,
    ) -> Result<Option<LockedTable>, Hindrance> {
        match (&self.stage, anchor) {
            (_, None) => {}
            (Stage::WaitingForCommit, Some(anchor)) => {
                reader.session.pass_earlier_writers(snapshot).await?;
                match self.status.with(|status| status.durable.clone()) {
                    Some(durable) if durable.as_ref().covers(anchor.position) => {
                        reader.session.close();
                        self.read_topic(snapshot, encoders, durable.as_ref()).await?;
                    }
                    _ => tokio::time::sleep(COMMIT_POLL_INTERVAL).await,
                }
                return Ok(None);
            }
            (Stage::ReadingTable(..), _) => return self.read_keys(reader, encoders).await.map(|()| None),
            (Stage::Listing(_) | Stage::Listed, Some(anchor)) => {
                self.fill_group().await?;
                self.checked =
                    tokio::task::block_in_place(|| anchor.touched.remove_from(&mut self.group, 0))?;
                crash_point("after-comparison");
            }
        }
        let table = reader.session.lock(snapshot).await?;
        reader.session.signal(&table, token).await?;
        Ok(Some(table))
    }

    async fn read_topic(
        &mut self,
        snapshot: &TableSnapshot,
        encoders: &TableEncoders,
        checkpoint: &Checkpoint,
    ) -> Result<(), Fault> {
        let connector = Arc::clone(&encoders.connector);
        let section = encoders.section()?;
        let ranges = topic_ranges(&connector.kafka, encoders.topic()).await?;
        // The connector has written nothing to a topic that has no pinned partition count.
        self.partition_count = checkpoint.partitions.get(encoders.topic()).copied().unwrap_or(0);
        let authorship = Authorship::new(&connector, section, checkpoint, snapshot.oid, &snapshot.table);
        let mut comparison = Comparison::of_keys(section, authorship)?;
        comparison.read_topic(&connector.kafka, ranges, || {}).await?;
        let from_start = TableSnapshot::new(snapshot.oid, snapshot.table.clone(), None);
        self.stage = Stage::ReadingTable(Box::new(comparison), Box::new(from_start));
        Ok(())
    }

    /// Adds the keys of the table's next chunk to the comparison. A row outside the section's filter has no key there.
    async fn read_keys(
        &mut self,
        reader: &mut ChunkReader,
        encoders: &TableEncoders,
    ) -> Result<(), Hindrance> {
        let Stage::ReadingTable(comparison, progress) = &mut self.stage else { return Ok(()) };
        let chunk = reader.read((**progress).clone(), |table| encoders.key_columns(table)).await?;
        reader.session.commit(&chunk.table).await?;
        let encoder = encoders.build(&chunk.table.definition)?;
        let mut batch = Batch::default();
        let mut row = Vec::new();
        for index in 0..chunk.len() {
            row.clear();
            row.extend(chunk.row(index));
            batch.clear();
            encoder.write_snapshot_row(&row, &ChangeOrigin::default(), &mut batch)?;
            if let Some(key) = batch.last_event().and_then(|event| event.key()) {
                comparison.add_row(key, None)?;
            }
        }
        **progress = chunk.progress_after(chunk.len());
        chunk.check_size()?;
        if chunk.end == ChunkEnd::NoRow
            && let Stage::ReadingTable(comparison, _) =
                std::mem::replace(&mut self.stage, Stage::WaitingForCommit)
        {
            self.stage = Stage::Listing(Box::new(comparison.finish()?));
        }
        Ok(())
    }

    async fn fill_group(&mut self) -> Result<(), Fault> {
        let mut bytes: usize = self.group.iter().map(|key| key.bytes.len()).sum();
        while self.group.len() < MAX_KEYS
            && bytes < MAX_BYTES
            && let Stage::Listing(outcomes) = &mut self.stage
        {
            let Some(ExtraKey { key, places, is_ours }) = outcomes.next_extra_key().await? else {
                self.stage = Stage::Listed;
                break;
            };
            if !is_ours || places.iter().any(|place| place.partition >= self.partition_count) {
                self.left_keys += 1;
                continue;
            }
            for place in places {
                bytes += key.len();
                self.group.push(EncodedKey { partition: place.partition, bytes: key.clone() });
            }
        }
        Ok(())
    }
}
