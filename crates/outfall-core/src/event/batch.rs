//! Events on their way from the reader to the publisher. A batch keeps all their bytes in one
//! buffer, so an event costs no allocation of its own and the batch's size is known exactly.

use super::lsn::Lsn;
use super::position::Position;
use crate::checkpoint::{Observation, TableSnapshot, Transaction};

#[derive(Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    headers: Vec<(Span, Option<Span>)>,
    entries: Vec<Stored>,
    /// Postgres had nothing more to send when this batch ended.
    pub caught_up: bool,
    /// How many writes of dead letters the batch rests on.
    pub letter_writes: Option<u64>,
    /// The checkpoint that covers the batch must have these.
    pub notes: Vec<Observation>,
    /// It holds rows of a snapshot, and no marks. They must be committed together with this.
    pub progress: Option<Box<BackfillProgress>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackfillProgress {
    /// At or above that of each of the rows.
    pub position: Position,
    pub snapshot: TableSnapshot,
    pub is_finished: bool,
}

/// What stands between events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// Comes before a transaction's first event. Transactions without events have none.
    Begin(Transaction),
    Commit {
        end_lsn: Lsn,
    },
    /// The change at this position has been dealt with, and is no event.
    Passed(Position),
    /// No event commits below `lsn` but those already handed over. With `urgent`, the server is
    /// waiting to hear so.
    Idle {
        lsn: Lsn,
        urgent: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum BatchEntry<'a> {
    Event(Event<'a>),
    Mark(Mark),
}

#[derive(Clone, Copy, Debug, Default)]
struct Span {
    start: usize,
    end: usize,
}

#[derive(Debug)]
enum Stored {
    Event(Slots),
    Mark(Mark),
}

#[derive(Debug, Default)]
struct Slots {
    position: Position,
    commit_time_ms: i64,
    timestamp_ms: Option<i64>,
    outbox: usize,
    partition: Option<i32>,
    bytes: Span,
    topic: Span,
    key: Option<Span>,
    value: Option<Span>,
    headers: Span,
}

impl Batch {
    /// Empty, and with room for as much as this one holds. A backlog's batches are much alike.
    pub fn successor(&self) -> Batch {
        let room = |used: usize, most: usize| (used + used / 8).min(most);
        Batch {
            bytes: Vec::with_capacity(room(self.bytes.len(), 512 * 1024)),
            headers: Vec::with_capacity(room(self.headers.len(), 16 * 1024)),
            entries: Vec::with_capacity(room(self.entries.len(), 4 * 1024)),
            ..Batch::default()
        }
    }

    /// What it has been filled with.
    pub fn used_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.headers[..]) + size_of_val(&self.entries[..])
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The memory that the batch holds on to.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Batch>()
            + self.bytes.capacity()
            + self.headers.capacity() * size_of::<(Span, Option<Span>)>()
            + self.entries.capacity() * size_of::<Stored>()
    }

    pub fn mark(&mut self, mark: Mark) {
        match (self.entries.last_mut(), mark) {
            (Some(Stored::Mark(last @ Mark::Idle { urgent: false, .. })), Mark::Idle { .. }) => *last = mark,
            _ => self.entries.push(Stored::Mark(mark)),
        }
    }

    /// Starts an event of the connector's source number `outbox`.
    pub fn event(&mut self, outbox: usize, position: Position, commit_time_ms: i64) -> EventWriter<'_> {
        let empty = |at| Span { start: at, end: at };
        let (bytes, headers) = (empty(self.bytes.len()), empty(self.headers.len()));
        EventWriter {
            slots: Slots { position, commit_time_ms, outbox, bytes, headers, ..Slots::default() },
            batch: self,
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = BatchEntry<'_>> {
        self.entries.iter().map(|stored| match stored {
            Stored::Event(slots) => BatchEntry::Event(Event { batch: self, slots }),
            Stored::Mark(mark) => BatchEntry::Mark(*mark),
        })
    }

    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        self.entries().filter_map(|entry| match entry {
            BatchEntry::Event(event) => Some(event),
            BatchEntry::Mark(_) => None,
        })
    }

    /// The last entry, if it is an event.
    pub fn last_event(&self) -> Option<Event<'_>> {
        match self.entries.last()? {
            Stored::Event(slots) => Some(Event { batch: self, slots }),
            Stored::Mark(_) => None,
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.headers.clear();
        self.entries.clear();
    }

    /// Takes the last entry back.
    pub fn retract(&mut self) {
        self.entries.pop();
    }

    fn slice(&self, span: Span) -> &[u8] {
        &self.bytes[span.start..span.end]
    }
}

/// Builds one event. Without [`EventWriter::finish`] the batch never shows it.
pub struct EventWriter<'a> {
    batch: &'a mut Batch,
    slots: Slots,
}

impl EventWriter<'_> {
    fn append<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<Span, E> {
        let start = self.batch.bytes.len();
        write(&mut self.batch.bytes)?;
        Ok(Span { start, end: self.batch.bytes.len() })
    }

    pub fn topic<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.slots.topic = self.append(write)?;
        Ok(())
    }

    pub fn key<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.slots.key = Some(self.append(write)?);
        Ok(())
    }

    pub fn written_topic(&self) -> &[u8] {
        self.batch.slice(self.slots.topic)
    }

    pub fn value<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.slots.value = Some(self.append(write)?);
        Ok(())
    }

    pub fn header(&mut self, name: &str, value: &[u8]) {
        let bytes = &mut self.batch.bytes;
        let (start, middle) = (bytes.len(), bytes.len() + name.len());
        bytes.extend_from_slice(name.as_bytes());
        bytes.extend_from_slice(value);
        self.batch
            .headers
            .push((Span { start, end: middle }, Some(Span { start: middle, end: bytes.len() })));
    }

    /// Without `write` its value is null.
    pub fn header_with<E>(
        &mut self,
        name: &str,
        write: Option<impl FnOnce(&mut Vec<u8>) -> Result<(), E>>,
    ) -> Result<(), E> {
        let start = self.batch.bytes.len();
        self.batch.bytes.extend_from_slice(name.as_bytes());
        let value = write.map(|write| self.append(write)).transpose()?;
        self.batch.headers.push((Span { start, end: start + name.len() }, value));
        Ok(())
    }

    pub fn commit_time_header(&mut self, name: &str) {
        self.header(name, itoa::Buffer::new().format(self.slots.commit_time_ms).as_bytes());
    }

    /// In place of the time of publishing.
    pub fn timestamp(&mut self, timestamp_ms: Option<i64>) {
        self.slots.timestamp_ms = timestamp_ms;
    }

    /// In place of the one that its key would give it.
    pub fn partition(&mut self, partition: i32) {
        self.slots.partition = Some(partition);
    }

    pub fn finish(mut self) {
        self.slots.bytes.end = self.batch.bytes.len();
        self.slots.headers.end = self.batch.headers.len();
        self.batch.entries.push(Stored::Event(self.slots));
    }
}

/// One record for Kafka, borrowed from its batch.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    batch: &'a Batch,
    slots: &'a Slots,
}

impl<'a> Event<'a> {
    pub fn position(&self) -> Position {
        self.slots.position
    }

    /// `None`: the record gets the time at which it is published.
    pub fn timestamp_ms(&self) -> Option<i64> {
        self.slots.timestamp_ms
    }

    /// For a backfilled row, this is the time of the snapshot.
    pub fn commit_time_ms(&self) -> i64 {
        self.slots.commit_time_ms
    }

    pub fn outbox(&self) -> usize {
        self.slots.outbox
    }

    pub fn partition(&self) -> Option<i32> {
        self.slots.partition
    }

    /// A legal topic name, so ASCII.
    pub fn topic(&self) -> &'a [u8] {
        self.batch.slice(self.slots.topic)
    }

    pub fn key(&self) -> Option<&'a [u8]> {
        self.slots.key.map(|span| self.batch.slice(span))
    }

    pub fn value(&self) -> Option<&'a [u8]> {
        self.slots.value.map(|span| self.batch.slice(span))
    }

    pub fn headers(&self) -> impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let batch = self.batch;
        let spans = &batch.headers[self.slots.headers.start..self.slots.headers.end];
        spans.iter().map(|(name, value)| (batch.slice(*name), value.map(|span| batch.slice(span))))
    }

    pub fn header(&self, wanted: &str) -> Option<&'a [u8]> {
        self.headers().find(|(name, _)| *name == wanted.as_bytes())?.1
    }

    /// No less than the record takes in a Kafka batch, before compression.
    pub fn size_bytes(&self) -> usize {
        const RECORD_OVERHEAD: usize = 32;
        const HEADER_OVERHEAD: usize = 8;
        self.slots.bytes.end - self.slots.bytes.start
            + RECORD_OVERHEAD
            + HEADER_OVERHEAD * self.headers().len()
    }
}

impl std::fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Event({})", self.position())
    }
}
