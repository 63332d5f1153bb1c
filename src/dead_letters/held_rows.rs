//! The keys of ordinary tables that have a waiting dead letter.
//!
//! A key is known by its table's OID and by its values, so it stays held if the table or a column is renamed, or if the
//! records get another format. Only a hash is kept, apart from the keys that are being retried.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use outfall_core::description::Descriptions;
use outfall_core::event::{DeadLetter, Lsn, Position};

use super::store::PublishOutcome;

/// The checkpoint stores the keys that wait to be read, so a large retry asks for groups of about this size.
const GROUP_BYTES: usize = 64 << 10;
const KEY_OVERHEAD: usize = 64;
const MAX_READS: u8 = 3;
const UNREADABLE: &str = "the row could not be read by this key. Look for the cause in the worker's log. If the table's key has \
    changed, resync the table and discard this dead letter";

/// A collision would hold a row that has no dead letter, so the hash has 128 bits.
static HASHERS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);

/// Identifies one row of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId {
    table_oid: u32,
    hash: [u64; 2],
}

impl RowId {
    /// `key` has the key's values in the order of the table's columns.
    pub fn new<'a>(table_oid: u32, key: impl Iterator<Item = Option<&'a [u8]>>) -> RowId {
        let mut hashers = HASHERS.each_ref().map(RandomState::build_hasher);
        for value in key {
            hashers.iter_mut().for_each(|hasher| value.hash(hasher));
        }
        RowId { table_oid, hash: hashers.map(|hasher| hasher.finish()) }
    }

    pub fn of(letter: &DeadLetter) -> RowId {
        RowId::new(letter.shape.oid, letter.cells.iter().map(Option::as_deref))
    }
}

/// A table without any row has no entry.
type ByTable<T> = HashMap<u32, HashMap<RowId, T>>;

/// A request to retry a row, which the stream has passed.
struct Retry {
    key: Vec<Option<Vec<u8>>>,
    since: Lsn,
    /// How often the row has been asked for.
    reads: u8,
}

#[derive(Default)]
pub struct HeldRows {
    /// The positions of each held key's dead letters. A key has several only after a repair has read a change again.
    tables: ByTable<Vec<String>>,
    retries: ByTable<Retry>,
    /// The dead letters that the stream has yet to reach, and that an operator has already decided on. One that still
    /// waits has its row, which is held only from that position on.
    ahead: BTreeMap<Position, Option<RowId>>,
    count: u64,
    /// What has become of stored dead letters, by their positions. This must be stored before the batch is published.
    pub outcomes: BTreeMap<String, PublishOutcome>,
}

impl HeldRows {
    /// `decided` has the positions of the dead letters that the checkpoint does not cover.
    pub fn with_decided(decided: &[Position]) -> HeldRows {
        HeldRows { ahead: decided.iter().map(|position| (*position, None)).collect(), ..HeldRows::default() }
    }

    /// Returns how many dead letters are waiting.
    pub fn count(&self) -> u64 {
        self.count + self.ahead.values().flatten().count() as u64
    }

    /// Registers a waiting dead letter.
    pub fn add(&mut self, letter: &DeadLetter) {
        let row = RowId::of(letter);
        match letter.position.parse().ok().and_then(|position| self.ahead.get_mut(&position)) {
            Some(decided) => *decided = Some(row),
            None => self.hold(row, letter.position.clone()),
        }
    }

    fn hold(&mut self, row: RowId, letter_position: String) {
        self.count += 1;
        self.tables.entry(row.table_oid).or_default().entry(row).or_default().push(letter_position);
    }

    /// Starts the retry of a registered dead letter, which the commit at `since` has requested.
    pub fn retry(&mut self, letter: DeadLetter, since: Lsn) {
        let row = RowId::of(&letter);
        self.retries
            .entry(row.table_oid)
            .or_default()
            .insert(row, Retry { key: letter.cells, since, reads: 0 });
    }

    /// Asks for the next group of retried rows of each table that has no rows waiting to be read. A row whose read has
    /// neither released it nor found it bad is asked for again.
    pub fn request_reads(&mut self, descriptions: &mut Descriptions) {
        let mut failures = Vec::new();
        for (&oid, retries) in &mut self.retries {
            if descriptions.get(oid).is_some_and(|table| table.rereads.is_some()) {
                continue;
            }
            let mut group_bytes = 0;
            for (row, retry) in retries {
                if group_bytes >= GROUP_BYTES {
                    break;
                }
                let requested = match retry.reads {
                    MAX_READS.. => Err(UNREADABLE),
                    _ => descriptions.request_retry(oid, &retry.key, retry.since),
                };
                retry.reads += 1;
                match requested {
                    Ok(()) => {
                        group_bytes += KEY_OVERHEAD + retry.key.iter().flatten().map(Vec::len).sum::<usize>()
                    }
                    Err(cause) => failures.push((*row, cause)),
                }
            }
        }
        for (row, cause) in failures {
            self.fail_retry(row, cause);
        }
    }

    /// Forgets every dead letter before `position`, because a sweep there reads them all again.
    pub fn forget_before(&mut self, position: Position) {
        self.ahead = self.ahead.split_off(&position);
        self.tables.clear();
        self.retries.clear();
        self.count = 0;
    }

    /// Whether the table has a held key. This hashes nothing while no key is held.
    pub fn concerns(&self, table_oid: u32) -> bool {
        self.count > 0 && self.tables.contains_key(&table_oid)
    }

    /// Applies the decided dead letters that come before `position`.
    pub fn reach_up_to(&mut self, position: Position) {
        while let Some(first) = self.ahead.first_entry().filter(|first| *first.key() < position) {
            if let (position, Some(row)) = first.remove_entry() {
                self.hold(row, position.to_string());
            }
        }
    }

    /// Whether an operator has already decided on a dead letter at one of `positions`.
    pub fn is_decided_within(&self, positions: &RangeInclusive<Position>) -> bool {
        self.ahead.range(positions.start()..).next().is_some_and(|(first, _)| positions.contains(first))
    }

    fn letters_of(&self, row: RowId) -> Option<&Vec<String>> {
        self.tables.get(&row.table_oid)?.get(&row)
    }

    pub fn holds(&self, row: RowId) -> bool {
        self.letters_of(row).is_some()
    }

    pub fn is_retried(&self, row: RowId) -> bool {
        self.retries.get(&row.table_oid).is_some_and(|retries| retries.contains_key(&row))
    }

    /// Ends the hold, because the record at `position` makes the topic equal to the table for this row.
    pub fn release(&mut self, row: RowId, position: Position) {
        remove(&mut self.retries, row);
        for letter in remove(&mut self.tables, row).unwrap_or_default() {
            self.count -= 1;
            self.outcomes.insert(letter, PublishOutcome::Published(position));
        }
    }

    /// Ends the row's retry, if it has one, and gives its dead letter a new cause.
    pub fn fail_retry(&mut self, row: RowId, cause: &str) {
        if remove(&mut self.retries, row).is_some() {
            for letter in self.letters_of(row).cloned().unwrap_or_default() {
                self.outcomes.insert(letter, PublishOutcome::Bad(cause.to_owned()));
            }
        }
    }
}

fn remove<T>(tables: &mut ByTable<T>, row: RowId) -> Option<T> {
    let rows = tables.get_mut(&row.table_oid)?;
    let removed = rows.remove(&row);
    if rows.is_empty() {
        tables.remove(&row.table_oid);
    }
    removed
}
