//! Collects a table's rows and its topic's records, and then returns the outcome for each key.
//!
//! Adding a row or a record may block in place on the temporary file, so it needs the multi-threaded runtime.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use outfall_core::capture::{ChangeEncoder, OLD_KEY_HEADER, TableConfig, header};
use outfall_core::event::Position;
use outfall_core::fault::Fault;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::authorship::{Authorship, Claim, Owner};
use super::decoding::Decoding;
use super::entry::{self, Entry, NUMBERS, Stamp};
use super::fold::{Difference, KeyFold, Truncates};
use super::value::{Digest, Effect, ValueReader};
use crate::config::Connector;
use crate::kafka::{self, Consumer, Isolation, Range, Record, SCAN_STALL_TIMEOUT};
use crate::support::spill::{Groups, Spill};

/// How many keys are folded and handed over together.
const KEYS_PER_TURN: usize = 1024;

/// The kinds of item in the temporary file.
const ROW: u8 = 0;
const RECORD: u8 = 1;
const SUSPECT: u8 = 2;
const PENDING: u8 = 3;

/// A note on a key, which comes back in its [`KeyOutcome`].
#[derive(Clone, Copy)]
pub enum Mark {
    /// An earlier comparison found a difference for the key.
    Suspect,
    /// The key has a change that is not published yet.
    Pending,
}

/// Returns the offsets that the topic has now. The list is empty if the topic does not exist.
pub async fn topic_ranges(settings: &kafka::Settings, topic: &str) -> Result<Vec<Range>, Fault> {
    Consumer::connect(settings, Isolation::Uncommitted).await?.ranges(topic).await
}

pub struct Comparison {
    decoding: Decoding,
    values: ValueReader,
    authorship: Authorship,
    /// The offset of each partition's first recent record. `None` if no record counts as recent.
    recent_from: Option<HashMap<i32, i64>>,
    truncates: Truncates,
    spill: Spill<NUMBERS>,
    hasher: RandomState,
    buffer: Vec<u8>,
}

impl Comparison {
    /// Starts a comparison of keys alone. Keys and records may be added in any order.
    pub fn of_keys(
        connector: &Connector,
        (section, topic): (&TableConfig, &str),
        authorship: Authorship,
    ) -> Result<Comparison, Fault> {
        Ok(Comparison {
            decoding: Decoding::new(connector, topic)?,
            values: ValueReader::new(section),
            authorship,
            recent_from: None,
            truncates: Truncates::default(),
            spill: Spill::new()?,
            hasher: RandomState::new(),
            buffer: Vec::new(),
        })
    }

    /// Starts a comparison of the rows that `encoder` writes. `before_read` is what the topic had before the first row
    /// was read. Every row must be added before the first record.
    pub fn of_rows(
        connector: &Connector,
        section: &TableConfig,
        authorship: Authorship,
        encoder: &ChangeEncoder,
        before_read: &[Range],
    ) -> Result<Comparison, Fault> {
        let mut comparison = Comparison::of_keys(connector, (section, encoder.topic()), authorship)?;
        comparison.decoding.expect_rows_of(encoder)?;
        let placeholders = encoder.value_of_placeholders();
        let placeholders = placeholders.as_deref().map(|value| comparison.decoding.of_row(value));
        comparison.values.compare_fields_of(encoder, placeholders.as_deref());
        comparison.recent_from = Some(before_read.iter().map(|range| (range.partition, range.end)).collect());
        Ok(comparison)
    }

    /// Adds a row of the table, as the key and the value of its snapshot record. A comparison of keys needs no value.
    pub fn add_row(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Fault> {
        let value = value.map(|value| self.decoding.of_row(value));
        let digests = self.values.read(value.as_deref()).digests;
        self.push(ROW, [0; NUMBERS], &digests, key)
    }

    pub fn mark(&mut self, key: &[u8], mark: Mark) -> Result<(), Fault> {
        let kind = match mark {
            Mark::Suspect => SUSPECT,
            Mark::Pending => PENDING,
        };
        self.push(kind, [0; NUMBERS], &[], key)
    }

    /// Adds the committed records in `ranges`, and calls `on_record` after each.
    pub async fn read_topic(
        &mut self,
        settings: &kafka::Settings,
        ranges: Vec<Range>,
        mut on_record: impl FnMut(),
    ) -> Result<(), Fault> {
        let mut scan = Consumer::connect(settings, Isolation::Committed).await?.scan(ranges).await?;
        scan.stall_timeout = SCAN_STALL_TIMEOUT;
        while let Some(record) = scan.next().await? {
            self.add_record(&record)?;
            on_record();
        }
        Ok(())
    }

    pub(super) fn add_record(&mut self, record: &Record) -> Result<(), Fault> {
        let value = self.decoding.of_record(record)?;
        let content = self.values.read(value.as_deref());
        let position =
            record.header(header::POSITION).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        let is_key_change = content.effect == Effect::Update && record.header(OLD_KEY_HEADER).is_some();
        let first_recent = |starts: &HashMap<i32, i64>| starts.get(&record.partition).copied().unwrap_or(0);
        let entry = Entry {
            stamp: Stamp {
                partition: record.partition,
                offset: record.offset,
                position,
                lsn: content.source.as_ref().and_then(|source| source.lsn),
                timestamp_ms: record.timestamp_ms.unwrap_or_default(),
            },
            effect: if is_key_change { Effect::Insert } else { content.effect },
            claim: self.authorship.claim(record, position, content.source.as_ref()),
            is_recent: self.recent_from.as_ref().is_some_and(|starts| record.offset >= first_recent(starts)),
            digests: content.digests,
        };
        match (&record.key, entry.effect) {
            (_, Effect::Truncate) if entry.claim != Claim::Known(Owner::Foreign) => {
                self.truncates.add(&entry)
            }
            (None, _) | (_, Effect::Truncate) => {}
            (Some(key), _) => self.push(RECORD, entry.numbers(), &entry.digests, key)?,
        }
        Ok(())
    }

    fn push(
        &mut self,
        kind: u8,
        numbers: [u64; NUMBERS],
        digests: &[Digest],
        key: &[u8],
    ) -> Result<(), Fault> {
        entry::pack(digests, key, &mut self.buffer);
        // Keys that differ only in their schema get the same hash, so that they meet. The first byte tells the formats apart.
        let hash = match self.decoding.of_key(key)? {
            Some(decoded) => self.hasher.hash_one((key.first(), decoded)),
            None => self.hasher.hash_one(key),
        };
        self.spill.push(hash, kind, numbers, &self.buffer)
    }

    /// Begins to fold the keys, on a thread of its own. Blocking in place for each group of keys would keep moving the
    /// runtime's tasks to new threads, and the allocator keeps several megabytes for each thread.
    pub fn finish(self) -> Outcomes {
        let Comparison { spill, authorship, truncates, .. } = self;
        let (sender, groups) = mpsc::channel(1);
        let fold = move || {
            let mut folder = Folder { groups: spill.into_groups()?, authorship, truncates };
            loop {
                let outcomes = folder.fold_some()?;
                if outcomes.is_empty() || sender.blocking_send(outcomes).is_err() {
                    return Ok(());
                }
            }
        };
        Outcomes { groups, ready: VecDeque::new(), task: Some(tokio::task::spawn_blocking(fold)) }
    }
}

/// The result for a key that the table or any record has.
#[derive(Debug)]
pub struct KeyOutcome {
    pub key: Vec<u8>,
    pub is_in_table: bool,
    /// The table lacks these bytes, but one of its rows has the same key under another schema.
    pub is_reencoded: bool,
    pub is_suspect: bool,
    pub is_pending: bool,
    pub difference: Option<Difference>,
    /// Who published the key's last record. `None` if the key has no record.
    pub owner: Option<Owner>,
    /// The partition of the key's last record, if that is a delete. `places` then has the partitions that it did not reach.
    pub deleted_in: Option<i32>,
    /// The partitions whose own last record leaves the key alive. There are several only after a repartition.
    pub places: Vec<Place>,
}

impl KeyOutcome {
    /// Whether this connector provably published the key's last record, and the record in each of `places`.
    pub fn is_ours(&self) -> bool {
        self.owner == Some(Owner::Ours) && self.places.iter().all(|place| place.owner == Owner::Ours)
    }
}

/// A record that leaves its key alive within its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub partition: i32,
    pub position: Option<Position>,
    pub owner: Owner,
}

/// What the temporary file has about one key.
#[derive(Default)]
struct KeyItems {
    key: Vec<u8>,
    fold: KeyFold,
    is_suspect: bool,
    is_pending: bool,
}

/// The outcomes of a comparison, in no particular order.
pub struct Outcomes {
    groups: mpsc::Receiver<VecDeque<KeyOutcome>>,
    ready: VecDeque<KeyOutcome>,
    /// `None` once it has ended.
    task: Option<JoinHandle<Result<(), Fault>>>,
}

impl Outcomes {
    /// Returns the next key's outcome. This method is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<KeyOutcome>, Fault> {
        if self.ready.is_empty() {
            self.ready = self.groups.recv().await.unwrap_or_default();
        }
        if let Some(task) = self.task.as_mut().filter(|_| self.ready.is_empty()) {
            let outcome = task.await;
            self.task = None;
            outcome.map_err(|_| Fault::internal("the task that folds a topic"))??;
        }
        Ok(self.ready.pop_front())
    }
}

struct Folder {
    groups: Groups<NUMBERS>,
    authorship: Authorship,
    truncates: Truncates,
}

impl Folder {
    /// Returns no outcome only at the end.
    fn fold_some(&mut self) -> Result<VecDeque<KeyOutcome>, Fault> {
        let mut ready = VecDeque::with_capacity(KEYS_PER_TURN);
        // These keys share a hash, so there is nearly always just one.
        let mut keys = Vec::<KeyItems>::new();
        while ready.len() < KEYS_PER_TURN {
            let Some(group) = self.groups.next_group() else { break };
            for item in group {
                let item = item?;
                let (digests, key) =
                    entry::unpack(&item.bytes).ok_or_else(|| Fault::internal("a temporary file"))?;
                let index = keys.iter().position(|known| known.key == key).unwrap_or_else(|| {
                    keys.push(KeyItems { key: key.to_vec(), ..KeyItems::default() });
                    keys.len() - 1
                });
                let items = &mut keys[index];
                match item.kind {
                    ROW => items.fold.add_row(digests),
                    RECORD => items.fold.add_record(Entry::from_numbers(item.numbers, digests)),
                    SUSPECT => items.is_suspect = true,
                    _ => items.is_pending = true,
                }
            }
            let is_any_in_table = keys.iter().any(|items| items.fold.is_in_table());
            for KeyItems { key, fold, is_suspect, is_pending } in keys.drain(..) {
                let place = |entry: &Entry| Place {
                    partition: entry.stamp.partition,
                    position: entry.stamp.position,
                    owner: self.authorship.owner(entry.claim),
                };
                let last_delete = fold.last_record().filter(|last| last.effect == Effect::Delete);
                ready.push_back(KeyOutcome {
                    key,
                    is_in_table: fold.is_in_table(),
                    is_reencoded: is_any_in_table && !fold.is_in_table(),
                    is_suspect,
                    is_pending,
                    difference: fold.difference(&self.truncates),
                    owner: fold.last_record().map(|last| self.authorship.owner(last.claim)),
                    deleted_in: last_delete.map(|last| last.stamp.partition),
                    places: fold.live_records(&self.truncates).map(place).collect(),
                });
            }
        }
        Ok(ready)
    }
}
