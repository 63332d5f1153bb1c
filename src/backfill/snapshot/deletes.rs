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
//! A key that includes its schema, or its schema's id, gets other bytes when that schema changes. The old bytes are then an
//! extra key, but they decode to the key of a present row. They are deleted only if the section asks for that.
//!
//! The comparison also finds the keys that a repartition has left in their old partitions. If the table lacks such a
//! key, it gets a tombstone there. The others are for `moves`.
//!
//! Nothing of this is stored but the number of deleted keys. After a crash the steps begin again, and no longer find
//! the keys whose deletes were committed.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::capture::EncodedKey;
use outfall_core::capture::derived::IdPlace;
use outfall_core::checkpoint::{Checkpoint, TableSnapshot};
use outfall_core::description::Staleness;
use outfall_core::event::{Batch, Lsn, Position};
use outfall_core::fault::Fault;
use outfall_core::text::counted;

use super::chunk::{ChunkEnd, ChunkReader};
use super::publish::TableEncoders;
use super::stale::{DELETE_REENCODED_KEYS, REENCODED_KEYS_HARM};
use super::strays::Strays;
use super::table_session::{Hindrance, LockedTable};
use super::touched::TouchedKeys;
use crate::kafka::partition;
use crate::pipeline::{SharedStatus, crash_point};
use crate::table_topic::{Authorship, Comparison, KeyOutcome, Outcomes, topic_ranges};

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
    left_keys: u64,
    /// The number of extra keys that stay because a row has the same key under another schema.
    left_reencoded_keys: u64,
    deletes_reencoded_keys: bool,
    /// The number of keys that the table has, and that cannot be removed from an old partition.
    left_strays: u64,
    may_send_tombstones: bool,
    /// Whether this run has made a pass of moves for this resync. That pass has completed any interrupted move.
    follows_moves: bool,
    /// The number of records in the topic. Each accounts for at most one entry of `strays`.
    records: u64,
    strays: Option<Arc<Strays>>,
}

impl ExtraKeys {
    pub fn new(status: SharedStatus, follows_moves: bool) -> ExtraKeys {
        ExtraKeys {
            status,
            stage: Stage::WaitingForCommit,
            partition_count: 0,
            group: Vec::new(),
            checked: 0,
            left_keys: 0,
            left_reencoded_keys: 0,
            deletes_reencoded_keys: false,
            left_strays: 0,
            may_send_tombstones: false,
            follows_moves,
            records: 0,
            strays: None,
        }
    }

    /// Returns the strays once every key is listed, if there are any.
    pub fn take_strays(&mut self) -> Option<Arc<Strays>> {
        if self.is_listed() { self.strays.take() } else { None }
    }

    /// Says in whole sentences which keys were left as they are.
    pub fn notes(&self) -> Vec<String> {
        let unproven = "nothing proves that this connector published them for this table";
        let mut notes = Vec::new();
        if self.left_keys > 0 {
            let keys = counted(self.left_keys, "key");
            notes.push(format!("It has left {keys} that the table lacks, because {unproven}."));
        }
        if self.left_reencoded_keys > 0 {
            let keys = counted(self.left_reencoded_keys, "key");
            notes.push(format!(
                "It has left {keys} that have an earlier schema, because {REENCODED_KEYS_HARM}. If no consumer does, set \
                 {DELETE_REENCODED_KEYS}, and resync again."
            ));
        }
        if self.left_strays > 0 {
            let keys = counted(self.left_strays, "key");
            let why = if self.may_send_tombstones { unproven } else { "the section publishes no tombstones" };
            notes.push(format!("It has left {keys} in their old partitions, because {why}."));
        }
        notes
    }

    /// Returns what remains stale if the topic still has keys that the table lacks. The comparison began at `began`.
    pub fn remaining_staleness(&self, began: Lsn) -> Option<Staleness> {
        if self.left_reencoded_keys > 0 {
            return Some(Staleness::of_reencoded_keys(began));
        }
        (self.left_keys > 0).then(|| Staleness::of_unproven_keys(began))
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
                let touched = anchor.touched.clone();
                let mut group = std::mem::take(&mut self.group);
                let remove = move || touched.remove_from(&mut group, 0).map(|checked| (group, checked));
                let removed = tokio::task::spawn_blocking(remove).await;
                (self.group, self.checked) =
                    removed.map_err(|_| Fault::internal("the check of a resync's keys"))??;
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
        let mut authorship = Authorship::new(&connector, section, checkpoint, snapshot.oid, &snapshot.table);
        if connector.registry.as_ref().is_some_and(|registry| registry.id_form.place == IdPlace::Header)
            && let Some(table) = encoders.description.latest()
        {
            authorship.key_id_in_header = encoders.build_writer(table)?.key_schema_id();
        }
        let mut comparison = Comparison::of_keys(&connector, (section, encoders.topic()), authorship)?;
        self.deletes_reencoded_keys = section.deletes_reencoded_keys;
        self.may_send_tombstones = section.may_send_tombstones();
        comparison.read_topic(&connector.kafka, ranges, || self.records += 1).await?;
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
        let encoder = encoders.build_writer(&chunk.table.definition)?;
        let mut batch = Batch::default();
        let mut row = Vec::new();
        for index in 0..chunk.len() {
            row.clear();
            row.extend(chunk.row(index));
            if let Some(key) = encoder.snapshot_key(&row, &mut batch)? {
                comparison.add_row(&key, None)?;
            }
        }
        **progress = chunk.progress_after(chunk.len());
        chunk.check_size()?;
        if chunk.end == ChunkEnd::NoRow
            && let Stage::ReadingTable(comparison, _) =
                std::mem::replace(&mut self.stage, Stage::WaitingForCommit)
        {
            self.stage = Stage::Listing(Box::new(comparison.finish()));
        }
        Ok(())
    }

    async fn fill_group(&mut self) -> Result<(), Fault> {
        let mut bytes: usize = self.group.iter().map(|key| key.bytes.len()).sum();
        while self.group.len() < MAX_KEYS
            && bytes < MAX_BYTES
            && let Stage::Listing(outcomes) = &mut self.stage
        {
            let Some(outcome) = outcomes.next().await? else {
                self.stage = Stage::Listed;
                break;
            };
            let earlier = self.group.len();
            self.sort_key(&outcome)?;
            bytes += (self.group.len() - earlier) * outcome.key.len();
        }
        Ok(())
    }

    /// Adds the key to the group, to the strays or to a count of left keys, as far as it needs any of that.
    fn sort_key(&mut self, outcome: &KeyOutcome) -> Result<(), Fault> {
        let KeyOutcome { key, places, is_in_table, .. } = outcome;
        if outcome.is_reencoded && !self.deletes_reencoded_keys {
            self.left_reencoded_keys += u64::from(!places.is_empty());
            return Ok(());
        }
        let home = partition(key, self.partition_count);
        let old_partitions = Vec::from_iter(places.iter().map(|it| it.partition).filter(|it| *it != home));
        let is_writable = outcome.is_ours() && places.iter().all(|it| it.partition < self.partition_count);
        let is_movable = is_writable && self.may_send_tombstones;
        let encoded = |partition, is_stray| EncodedKey { partition, bytes: key.clone(), is_stray };
        match (is_in_table, is_writable, is_movable) {
            (true, _, false) => self.left_strays += u64::from(!old_partitions.is_empty()),
            (true, _, true) => {
                // Without transactions, a crash can come between a move's tombstone and its row.
                let interrupted = outcome.deleted_in.filter(|it| *it != home && *it < self.partition_count);
                if let Some(partition) = interrupted.filter(|_| !self.follows_moves) {
                    self.add_stray(key, partition)?;
                }
            }
            (false, false, _) => self.left_keys += u64::from(!places.is_empty()),
            (false, true, false) => self.group.extend(places.iter().map(|it| encoded(it.partition, false))),
            (false, true, true) => {
                // The delete goes where the key's next insert would go, so that no consumer can swap the two.
                let is_at_home = old_partitions.len() < places.len();
                if is_at_home || (!places.is_empty() && outcome.deleted_in != Some(home)) {
                    self.group.push(encoded(home, false));
                }
                self.group.extend(old_partitions.iter().map(|partition| encoded(*partition, true)));
            }
        }
        // Even a key that the table lacks counts, because it may come back before its tombstone is published.
        for partition in old_partitions.into_iter().filter(|_| is_movable) {
            self.add_stray(key, partition)?;
        }
        Ok(())
    }

    fn add_stray(&mut self, key: &[u8], partition: i32) -> Result<(), Fault> {
        let strays = match self.strays.take() {
            Some(strays) => strays,
            None => Arc::new(Strays::new(self.records)?),
        };
        self.strays.insert(strays).insert(key, partition)
    }
}
