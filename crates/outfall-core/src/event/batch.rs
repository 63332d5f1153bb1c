//! Events on their way from the reader to the publisher.
//!
//! A batch keeps the bytes of all its events in one buffer. So an event needs no allocation of its own, and
//! the batch's size is known exactly.

use super::header::Header;
use super::lsn::Lsn;
use super::position::Position;
use super::record_kind::RecordKind;
use crate::checkpoint::{BlockedFrom, Observation, TableSnapshot, Transaction};

/// A sequence of events and marks, in stream order.
#[derive(Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    /// The name and value of each header of each event. `None` is a null value.
    headers: Vec<(Span, Option<Span>)>,
    entries: Vec<StoredEntry>,
    /// Postgres had nothing more to send when this batch ended.
    pub caught_up: bool,
    /// How many writes to the dead-letter tables this batch depends on.
    pub dead_letter_writes: Option<u64>,
    /// Facts that must be saved in the checkpoint that covers this batch.
    pub observations: Vec<Observation>,
    /// Set if the batch holds rows of a table snapshot, in which case it has no marks. The rows must be
    /// committed together with this progress, and with the batch's observations. Those apply after the progress.
    pub snapshot_progress: Option<Box<SnapshotProgress>>,
    /// The OID of a table, if the batch holds rows of it that were read afresh by their keys.
    pub reread_table: Option<u32>,
}

/// How far a table snapshot has got once a batch of its rows is published.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotProgress {
    /// A position at or above that of every row in the batch.
    pub position: Position,
    pub snapshot: TableSnapshot,
}

/// An entry of a batch that is not an event, but tells the publisher how far the stream has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// Comes before a transaction's first event. A transaction without events has no `Begin`.
    Begin(Transaction),
    /// Ends the transaction that `Begin` started.
    Commit { end_lsn: Lsn },
    /// The change at this position has been handled without an event, for example by storing a dead letter.
    /// The checkpoint must still advance past it.
    Skipped(Position),
    /// A change of an ordinary table or a WAL message in this transaction has produced no record.
    Silent(Transaction),
    /// The table's changes are passed over from this position on, and must stay in the WAL.
    Blocked { table_oid: u32, from: BlockedFrom },
    /// An operator has given up the changes of this blocked table.
    Unblocked { table_oid: u32 },
    /// Every event that commits below `lsn` has already been handed over.
    Idle {
        lsn: Lsn,
        /// Postgres is waiting for a reply, so this progress should be saved and confirmed at once.
        urgent: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum BatchEntry<'a> {
    Event(Event<'a>),
    Mark(Mark),
}

/// The part of a record by which a message names the record's row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RowLabel {
    #[default]
    IdHeader,
    Key,
    /// The key has a withheld or masked column, which no message may show.
    Nothing,
}

impl RowLabel {
    pub fn choose(self, id_header: Option<&[u8]>, key: Option<&[u8]>) -> Option<Vec<u8>> {
        match self {
            RowLabel::IdHeader => id_header.map(<[u8]>::to_vec),
            RowLabel::Key => key.map(<[u8]>::to_vec),
            RowLabel::Nothing => None,
        }
    }
}

/// A range of indexes. Unlike `Range`, it is `Copy`.
#[derive(Clone, Copy, Debug, Default)]
struct Span {
    start: usize,
    end: usize,
}

#[derive(Debug)]
enum StoredEntry {
    Event(EventFields),
    Mark(Mark),
}

/// One event. `headers` is a range of `Batch::headers`, and the other spans are ranges of `Batch::bytes`.
#[derive(Debug, Default)]
struct EventFields {
    position: Position,
    commit_time_ms: i64,
    timestamp_ms: Option<i64>,
    source_index: usize,
    partition: Option<i32>,
    row_label: RowLabel,
    kind: RecordKind,
    /// Everything that was written for this event.
    bytes: Span,
    topic: Span,
    key: Option<Span>,
    value: Option<Span>,
    headers: Span,
}

impl Batch {
    /// Returns an empty batch with a little more capacity than this one uses. While the connector works
    /// through a backlog, consecutive batches have similar sizes.
    pub fn empty_with_similar_capacity(&self) -> Batch {
        let capacity = |used: usize, limit: usize| (used + used / 8).min(limit);
        Batch {
            bytes: Vec::with_capacity(capacity(self.bytes.len(), 512 * 1024)),
            headers: Vec::with_capacity(capacity(self.headers.len(), 16 * 1024)),
            entries: Vec::with_capacity(capacity(self.entries.len(), 4 * 1024)),
            ..Batch::default()
        }
    }

    /// The size of the batch's contents, without its unused capacity.
    pub fn used_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.headers[..]) + size_of_val(&self.entries[..])
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The memory that the batch occupies, including its unused capacity.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Batch>()
            + self.bytes.capacity()
            + self.headers.capacity() * size_of::<(Span, Option<Span>)>()
            + self.entries.capacity() * size_of::<StoredEntry>()
    }

    /// Appends a mark. An `Idle` mark replaces an `Idle` mark directly before it, unless that one is urgent.
    pub fn push_mark(&mut self, mark: Mark) {
        match (self.entries.last_mut(), mark) {
            (Some(StoredEntry::Mark(last @ Mark::Idle { urgent: false, .. })), Mark::Idle { .. }) => {
                *last = mark
            }
            _ => self.entries.push(StoredEntry::Mark(mark)),
        }
    }

    /// Starts a new event. `source_index` says which of the connector's sources it comes from.
    pub fn start_event(
        &mut self,
        source_index: usize,
        position: Position,
        commit_time_ms: i64,
    ) -> EventWriter<'_> {
        let empty = |at| Span { start: at, end: at };
        let bytes = empty(self.bytes.len());
        let headers = empty(self.headers.len());
        EventWriter {
            fields: EventFields {
                position,
                commit_time_ms,
                source_index,
                bytes,
                headers,
                ..EventFields::default()
            },
            batch: self,
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = BatchEntry<'_>> {
        self.entries.iter().map(|stored| match stored {
            StoredEntry::Event(fields) => BatchEntry::Event(Event { batch: self, fields }),
            StoredEntry::Mark(mark) => BatchEntry::Mark(*mark),
        })
    }

    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        self.entries().filter_map(|entry| match entry {
            BatchEntry::Event(event) => Some(event),
            BatchEntry::Mark(_) => None,
        })
    }

    /// The number of events and marks.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The events after the first `count` entries.
    pub fn events_from(&self, count: usize) -> impl Iterator<Item = Event<'_>> {
        self.entries[count..].iter().filter_map(|stored| match stored {
            StoredEntry::Event(fields) => Some(Event { batch: self, fields }),
            StoredEntry::Mark(_) => None,
        })
    }

    /// Keeps only the first `count` entries. The bytes of the others stay in the buffer, unused.
    pub fn truncate(&mut self, count: usize) {
        self.entries.truncate(count);
    }

    /// The last entry, if it is an event.
    pub fn last_event(&self) -> Option<Event<'_>> {
        match self.entries.last()? {
            StoredEntry::Event(fields) => Some(Event { batch: self, fields }),
            StoredEntry::Mark(_) => None,
        }
    }

    /// Removes all events and marks. The public fields keep their values.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.headers.clear();
        self.entries.clear();
    }

    /// Removes the last entry. Its bytes stay in the buffer, unused.
    pub fn remove_last(&mut self) {
        self.entries.pop();
    }

    fn slice(&self, span: Span) -> &[u8] {
        &self.bytes[span.start..span.end]
    }
}

/// Builds one event. The event becomes part of the batch only when [`EventWriter::finish`] is called.
pub struct EventWriter<'a> {
    batch: &'a mut Batch,
    fields: EventFields,
}

impl EventWriter<'_> {
    /// Lets `write` append to the batch's buffer, and returns the range that it wrote.
    fn append<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<Span, E> {
        let start = self.batch.bytes.len();
        write(&mut self.batch.bytes)?;
        Ok(Span { start, end: self.batch.bytes.len() })
    }

    pub fn topic<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.fields.topic = self.append(write)?;
        Ok(())
    }

    pub fn key<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.fields.key = Some(self.append(write)?);
        Ok(())
    }

    pub fn written_topic(&self) -> &[u8] {
        self.batch.slice(self.fields.topic)
    }

    pub fn value<E>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.fields.value = Some(self.append(write)?);
        Ok(())
    }

    pub fn header(&mut self, name: &str, value: &[u8]) {
        let bytes = &mut self.batch.bytes;
        let name_span = Span { start: bytes.len(), end: bytes.len() + name.len() };
        let value_span = Span { start: name_span.end, end: name_span.end + value.len() };
        bytes.extend_from_slice(name.as_bytes());
        bytes.extend_from_slice(value);
        self.batch.headers.push((name_span, Some(value_span)));
    }

    /// Adds a header whose value `write` produces. If `write` is `None`, the value is null.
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

    pub fn add_headers(&mut self, headers: &[Header]) {
        for Header { name, value } in headers {
            match value {
                Some(value) => self.header(name, value),
                None => drop(self.header_with(name, None::<fn(&mut Vec<u8>) -> Result<(), ()>>)),
            }
        }
    }

    /// Returns the headers that `write` adds, and leaves the event without them.
    pub fn collect_headers<E>(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<Vec<Header>, E> {
        let (byte_count, header_count) = (self.batch.bytes.len(), self.batch.headers.len());
        write(self)?;
        let batch = &mut *self.batch;
        let copy = |(name, value): &(Span, Option<Span>)| Header {
            name: String::from_utf8_lossy(batch.slice(*name)).into_owned(),
            value: value.map(|span| batch.slice(span).to_vec()),
        };
        let headers = batch.headers[header_count..].iter().map(copy).collect();
        batch.headers.truncate(header_count);
        batch.bytes.truncate(byte_count);
        Ok(headers)
    }

    pub fn commit_time_header(&mut self, name: &str) {
        self.header(name, itoa::Buffer::new().format(self.fields.commit_time_ms).as_bytes());
    }

    /// Sets the record's timestamp. With `None`, the record gets the time at which it is published.
    pub fn timestamp(&mut self, timestamp_ms: Option<i64>) {
        self.fields.timestamp_ms = timestamp_ms;
    }

    /// Sends the record to this partition, instead of the one that its key hashes to.
    pub fn partition(&mut self, partition: i32) {
        self.fields.partition = Some(partition);
    }

    pub fn kind(&mut self, kind: RecordKind) {
        self.fields.kind = kind;
    }

    pub fn label_row_by(&mut self, label: RowLabel) {
        self.fields.row_label = label;
    }

    pub fn finish(mut self) {
        self.fields.bytes.end = self.batch.bytes.len();
        self.fields.headers.end = self.batch.headers.len();
        self.batch.entries.push(StoredEntry::Event(self.fields));
    }
}

/// One record for Kafka, borrowed from its batch.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    batch: &'a Batch,
    fields: &'a EventFields,
}

impl<'a> Event<'a> {
    pub fn position(&self) -> Position {
        self.fields.position
    }

    /// The record's timestamp. With `None`, the record gets the time at which it is published.
    pub fn timestamp_ms(&self) -> Option<i64> {
        self.fields.timestamp_ms
    }

    /// When the event's transaction committed. For a backfilled row, this is the time of the snapshot.
    pub fn commit_time_ms(&self) -> i64 {
        self.fields.commit_time_ms
    }

    /// The index of the event's source among the connector's sources.
    pub fn source_index(&self) -> usize {
        self.fields.source_index
    }

    /// The partition that the row chose. With `None`, the key determines the partition.
    pub fn partition(&self) -> Option<i32> {
        self.fields.partition
    }

    pub fn kind(&self) -> RecordKind {
        self.fields.kind
    }

    pub fn row_label(&self) -> RowLabel {
        self.fields.row_label
    }

    /// The topic's name. It is a legal name, and therefore ASCII.
    pub fn topic(&self) -> &'a [u8] {
        self.batch.slice(self.fields.topic)
    }

    pub fn key(&self) -> Option<&'a [u8]> {
        self.fields.key.map(|span| self.batch.slice(span))
    }

    pub fn value(&self) -> Option<&'a [u8]> {
        self.fields.value.map(|span| self.batch.slice(span))
    }

    pub fn headers(&self) -> impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let batch = self.batch;
        let spans = &batch.headers[self.fields.headers.start..self.fields.headers.end];
        spans.iter().map(|(name, value)| (batch.slice(*name), value.map(|span| batch.slice(span))))
    }

    /// The value of the first header with this name. `None` if there is no such header, or if its value is
    /// null.
    pub fn header(&self, wanted: &str) -> Option<&'a [u8]> {
        self.headers().find(|(name, _)| *name == wanted.as_bytes())?.1
    }

    /// An upper bound on the record's size in a Kafka batch, before compression.
    pub fn size_bytes(&self) -> usize {
        const RECORD_OVERHEAD: usize = 32;
        const HEADER_OVERHEAD: usize = 8;
        self.fields.bytes.end - self.fields.bytes.start
            + RECORD_OVERHEAD
            + HEADER_OVERHEAD * self.headers().len()
    }
}

impl std::fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Event({})", self.position())
    }
}
