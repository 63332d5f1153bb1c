//! Reads an ordinary table in the order of its key, a bounded chunk at a time.
//!
//! Each chunk is one short transaction, so no snapshot holds up vacuum. That transaction ends with a
//! signal, which gives the chunk its place in the stream.

use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use outfall_core::checkpoint::TableSnapshot;
use outfall_core::description::{TableDefinition, WantedKey};
use outfall_core::event::Value;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::format_bytes;

use super::key_order::{self, KeyOrder};
use super::requests;
use super::table_session::{Hindrance, LockedTable, TableSession};
use crate::backfill::conditions;
use crate::config::Connector;
use crate::postgres::Session;
use crate::postgres::catalog::publication;
use crate::postgres::error::Error;

/// A chunk ends with the row that takes it to this size.
const MAX_BYTES: usize = 2 << 20;
const MAX_ROWS: usize = 8192;
/// The row limit of the first chunk. It is low because the size of the rows is not known yet.
const FIRST_ROW_LIMIT: usize = 64;
/// The row limit grows by at most this factor from one chunk to the next.
const MAX_GROWTH: usize = 16;

/// Consecutive rows of a table, as one Postgres snapshot saw them.
pub struct Chunk {
    pub table: LockedTable,
    /// Whether each streamed column was read. The other columns are NULL.
    pub is_read: Vec<bool>,
    /// The snapshot's progress before the first row. If the table's key has changed, this is the start of the table.
    start: TableSnapshot,
    pub end: ChunkEnd,
    /// The text of all cells, in one buffer.
    text: Vec<u8>,
    /// Each cell's range in `text`, row after row. `None` is NULL.
    cells: Vec<Option<Range<u32>>>,
}

/// What follows a chunk's rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChunkEnd {
    MoreRows,
    /// The snapshot has read all of its rows.
    NoRow,
    /// A row of this many bytes, which is more than Outfall reads.
    OversizedRow(usize),
}

impl Chunk {
    fn new(table: LockedTable, is_read: Vec<bool>, start: TableSnapshot) -> Chunk {
        Chunk { table, is_read, start, end: ChunkEnd::NoRow, text: Vec::new(), cells: Vec::new() }
    }

    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.cells.len() / self.is_read.len()
    }

    pub fn row(&self, index: usize) -> impl Iterator<Item = Value<'_>> {
        let width = self.is_read.len();
        self.cells[index * width..][..width].iter().map(|cell| match cell {
            Some(range) => Value::Text(&self.text[range.start as usize..range.end as usize]),
            None => Value::Null,
        })
    }

    /// Returns the snapshot's progress once the first `count` rows have been published or dropped.
    pub fn progress_after(&self, count: usize) -> TableSnapshot {
        let mut snapshot = TableSnapshot { rows: self.start.rows + count as u64, ..self.start.clone() };
        if let Some(last_row) = count.checked_sub(1) {
            snapshot.after = snapshot.key.iter().map(|name| self.cell_text(last_row, name)).collect();
        }
        snapshot
    }

    /// Fails if the chunk ends before a row that is too large.
    pub fn check_size(&self) -> Result<(), Fault> {
        let ChunkEnd::OversizedRow(bytes) = self.end else { return Ok(()) };
        let size = format_bytes(bytes as u64);
        Err(Fault::new(
            Code::BadEvent,
            format!("a row of {} has {size}, which is more than Outfall reads", self.table.definition.name),
            "Exclude its large column, or raise \"message.max.bytes\" in [kafka.properties].",
        ))
    }

    fn cell_text(&self, row: usize, column_name: &str) -> String {
        let mut cells = self.row(row).zip(self.table.definition.streamed_attributes());
        match cells.find(|(_, attribute)| attribute.column.name == column_name) {
            Some((Value::Text(text), _)) => String::from_utf8_lossy(text).into_owned(),
            _ => String::new(),
        }
    }

    /// Takes the rows of the `COPY` in `sql`. Once a row does not fit, the remaining rows are received and dropped, and
    /// the next chunk reads them again.
    async fn fill(&mut self, session: &Session, sql: &str, max_row_bytes: usize) -> Result<(), Error> {
        let mut lines = std::pin::pin!(session.copy_out(sql).await?);
        while let Some(line) = lines.next().await.transpose()? {
            match self.end {
                ChunkEnd::NoRow if line.len() > max_row_bytes => {
                    self.end = ChunkEnd::OversizedRow(line.len())
                }
                ChunkEnd::NoRow if self.text.len() >= MAX_BYTES => self.end = ChunkEnd::MoreRows,
                ChunkEnd::NoRow => self.push_row(&line)?,
                ChunkEnd::MoreRows | ChunkEnd::OversizedRow(_) => {}
            }
        }
        Ok(())
    }

    /// Appends one row in the text format of `COPY`: tabs separate the cells, `\N` is NULL, and a backslash escapes the
    /// next byte.
    fn push_row(&mut self, line: &[u8]) -> Result<(), Error> {
        let cells_before = self.cells.len();
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let has_escapes = memchr::memchr(b'\\', line).is_some();
        let mut cell_start = 0;
        for cell_end in memchr::memchr_iter(b'\t', line).chain([line.len()]) {
            let mut cell = &line[cell_start..cell_end];
            cell_start = cell_end + 1;
            let start = self.text.len() as u32;
            let is_null = cell == b"\\N";
            while has_escapes
                && let Some(backslash) = memchr::memchr(b'\\', cell).filter(|index| index + 1 < cell.len())
            {
                self.text.extend_from_slice(&cell[..backslash]);
                self.text.push(unescape(cell[backslash + 1]));
                cell = &cell[backslash + 2..];
            }
            self.text.extend_from_slice(cell);
            self.cells.push(if is_null { None } else { Some(start..self.text.len() as u32) });
        }
        if self.cells.len() - cells_before != self.is_read.len() {
            return Err(Error::Protocol("a row of the wrong shape"));
        }
        Ok(())
    }
}

/// Returns the byte that `COPY` means by a backslash followed by `escaped`.
fn unescape(escaped: u8) -> u8 {
    match escaped {
        b'b' => 0x08,
        b't' => b'\t',
        b'n' => b'\n',
        b'v' => 0x0B,
        b'f' => 0x0C,
        b'r' => b'\r',
        other => other,
    }
}

/// Reads the chunks of one table.
pub struct ChunkReader {
    pub session: TableSession,
    connector: Arc<Connector>,
    max_row_bytes: usize,
    /// How many rows the next read asks for. It is adjusted so that a chunk has about [`MAX_BYTES`].
    row_limit: usize,
    /// The operators' conditions, once they have been read.
    conditions: Option<Vec<String>>,
}

impl ChunkReader {
    pub fn new(session: TableSession, connector: Arc<Connector>, max_row_bytes: usize) -> ChunkReader {
        ChunkReader { session, connector, max_row_bytes, row_limit: FIRST_ROW_LIMIT, conditions: None }
    }

    /// Does [`ChunkReader::read`] once the earlier writers have ended, and then sends a signal with `token`.
    pub async fn next(
        &mut self,
        snapshot: TableSnapshot,
        token: u64,
        wanted_columns: impl Fn(&TableDefinition) -> Result<Vec<bool>, Fault>,
    ) -> Result<Chunk, Hindrance> {
        self.session.pass_earlier_writers(&snapshot).await?;
        let chunk = self.read(snapshot, wanted_columns).await?;
        self.session.signal(&chunk.table, token).await?;
        Ok(chunk)
    }

    /// Reads the rows that follow the progress in `snapshot`, and leaves the transaction open.
    ///
    /// `wanted_columns` says for each streamed column of the table whether to read it.
    pub async fn read(
        &mut self,
        mut snapshot: TableSnapshot,
        wanted_columns: impl Fn(&TableDefinition) -> Result<Vec<bool>, Fault>,
    ) -> Result<Chunk, Hindrance> {
        let table = self.session.lock(&snapshot).await?;
        let definition = table.definition.clone();
        let session = self.session.get().await?;
        let order = KeyOrder::read(session, &definition).await?;
        // After a restore, the rows so far may come from a history that is gone.
        if !is_planned_for(&snapshot, &definition) || snapshot.began > table.wal_end {
            key_order::plan(session, &definition, table.wal_end, &mut snapshot).await?;
        }
        snapshot.table = definition.name.clone();

        let conditions = match &self.conditions {
            Some(conditions) => conditions,
            None => self
                .conditions
                .insert(requests::conditions(session, &self.connector.postgres.slot, &snapshot).await?),
        };
        let scope = key_order::scope_condition(session, &definition, snapshot.scope()).await?;
        let condition = [&[scope], &conditions[..]].concat().join(" OR ");
        let row_filter = publication::row_filter(session, &self.connector.postgres, definition.oid).await?;
        let source = self.connector.table_source(&definition.name).filter(|_| snapshot.has_backfill_where);
        let backfill_where = source.and_then(|source| self.connector.source(source).backfill_where());
        let condition = format!("({condition}) AND {row_filter} AND {}", conditions::or_true(backfill_where));
        let is_read = wanted_columns(&definition)?;
        let sql = order.copy_sql(&definition, &snapshot, (&is_read, &condition), self.row_limit);

        let doing = format!("read the rows of {}", definition.name);
        let is_signalled = snapshot.resync.as_ref().is_some_and(|resync| resync.is_signalled);
        let mut chunk = Chunk::new(table, is_read, snapshot);
        let filled = session.while_busy(&doing, chunk.fill(session, &sql, self.max_row_bytes)).await?;
        let requester = if is_signalled { "a signal" } else { "--where" };
        let origin = backfill_where.map(|_| "`backfill_where`").or(conditions.first().map(|_| requester));
        filled.map_err(|error| origin.into_iter().fold(error, without_message).fault(&doing))?;
        if chunk.end == ChunkEnd::NoRow && chunk.len() == self.row_limit {
            chunk.end = ChunkEnd::MoreRows;
        }
        let rows_that_fit = chunk.len() * MAX_BYTES / chunk.text.len().max(1);
        self.row_limit = rows_that_fit.clamp(1, MAX_ROWS.min(self.row_limit * MAX_GROWTH));
        Ok(chunk)
    }

    /// Like [`ChunkReader::read`], for the rows that have one of `keys` in `columns`. `snapshot` has no progress.
    pub async fn read_keys(
        &mut self,
        snapshot: TableSnapshot,
        (columns, keys): (&[u16], &[WantedKey]),
        wanted_columns: impl Fn(&TableDefinition) -> Result<Vec<bool>, Fault>,
    ) -> Result<Chunk, Hindrance> {
        let table = self.session.lock(&snapshot).await?;
        let definition = table.definition.clone();
        let session = self.session.get().await?;
        let doing = format!("read some rows of {}", definition.name);
        // Otherwise Postgres would walk the whole index for the order, instead of looking up each key.
        session.query(&doing, "SET LOCAL enable_sort = on; SET LOCAL jit = off").await?;
        let order = KeyOrder::of_columns(session, &definition, columns).await?;
        let is_read = wanted_columns(&definition)?;
        let row_filter = publication::row_filter(session, &self.connector.postgres, definition.oid).await?;
        let condition = format!("({}) AND {row_filter}", order.is_one_of(keys));
        let sql = order.copy_sql(&definition, &snapshot, (&is_read, &condition), MAX_ROWS);
        let mut chunk = Chunk::new(table, is_read, snapshot);
        let filled = session.while_busy(&doing, chunk.fill(session, &sql, self.max_row_bytes)).await?;
        filled.map_err(|error| error.fault(&doing))?;
        if chunk.end == ChunkEnd::NoRow && chunk.len() == MAX_ROWS {
            chunk.end = ChunkEnd::MoreRows;
        }
        Ok(chunk)
    }
}

/// Whether `snapshot` is in the order of the table's present key. Progress in the order of another key, or of another
/// type, says nothing about this one.
fn is_planned_for(snapshot: &TableSnapshot, table: &TableDefinition) -> bool {
    let has_same_key = snapshot.key == table.names_of(table.snapshot_key())
        && snapshot.key_types == table.snapshot_key_types();
    if snapshot.is_planned() && !has_same_key {
        tracing::warn!("the key of {} or its type has changed, so its snapshot starts over", table.name);
    }
    has_same_key
}

/// Replaces the message of an error that an operator's condition may have caused, because it can quote a row's value.
/// Unless the server itself is in trouble, the same error would come again.
fn without_message(error: Error, origin: &str) -> Error {
    const TRANSIENT_CLASSES: [&str; 5] = ["08", "40", "53", "55", "57"];
    match error {
        Error::Server { sqlstate, .. }
            if !TRANSIENT_CLASSES.iter().any(|class| sqlstate.starts_with(class)) =>
        {
            Error::Fault(conditions::fault(origin, &format!("failed with SQLSTATE {sqlstate}")))
        }
        other => other,
    }
}
