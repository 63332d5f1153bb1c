//! Reads an ordinary table in the order of its key, a bounded chunk at a time.
//!
//! Each chunk is one short transaction, so no snapshot holds up vacuum. That transaction ends with a
//! signal, which gives the chunk its place in the stream.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use outfall_core::checkpoint::TableSnapshot;
use outfall_core::event::{Column, Identifier, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::format_bytes;

use crate::pipeline::signal::Signal;
use crate::postgres::catalog::table::Table;
use crate::postgres::error::Error;
use crate::postgres::row::Row;
use crate::postgres::{LazySession, Session, SessionFactory, Visibility, literal};

/// A chunk ends with the row that takes it to this size.
const MAX_BYTES: usize = 2 << 20;
const MAX_ROWS: usize = 8192;
/// The row limit of the first chunk. It is low because the size of the rows is not known yet.
const FIRST_ROW_LIMIT: usize = 64;
/// The row limit grows by at most this factor from one chunk to the next.
const MAX_GROWTH: usize = 16;
const WRITERS_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a snapshot waits for earlier writers before it logs a warning.
const WRITERS_WARNING_DELAY: Duration = Duration::from_secs(5);

/// Plans a snapshot that ends at the highest key that `session` sees in `table`. The stream delivers any row that is
/// written later. Returns `None` if the table has no rows.
pub async fn plan(session: &Session, table: &Table) -> Result<Option<TableSnapshot>, Fault> {
    let doing = format!("find the last row of {}", table.name);
    let key: Vec<_> = table.row_key.iter().map(|name| Identifier::quote(name)).collect();
    // The first column estimates the number of rows from the statistics of the table or its partitions. The other
    // columns are the highest key.
    let sql = format!(
        "SELECT (\
             SELECT sum(greatest(reltuples, pg_stat_get_live_tuples(oid), 0))::int8 FROM pg_class \
             WHERE relkind = 'r' AND (oid = {oid} OR oid IN (SELECT relid FROM pg_partition_tree({oid})))), \
           {key_columns} \
         FROM {from_item} t \
         ORDER BY t.{descending} DESC LIMIT 1",
        oid = table.oid,
        key_columns = key.join(", "),
        from_item = table.sql_from_item(),
        descending = key.join(" DESC, t.")
    );
    let Some(row) = session.long_query(&doing, &sql).await?.pop() else { return Ok(None) };
    Ok(Some(TableSnapshot {
        oid: table.oid,
        table: table.name.clone(),
        key: table.row_key.clone(),
        key_types: table.definition.row_key_types(),
        after: Vec::new(),
        until: (1..=key.len()).map(|index| row.get(index)).collect::<Result<_, _>>()?,
        rows: 0,
        expected_rows: row.get(0)?,
    }))
}

/// Consecutive rows of a table, as one Postgres snapshot saw them.
pub struct Chunk {
    /// The table's definition at the time of the read.
    pub table: Table,
    /// The snapshot's progress before the first row. If the table's key has changed, this is the start of the table.
    start: TableSnapshot,
    /// Whether the snapshot ends with this chunk.
    pub is_last: bool,
    /// When the rows were read.
    pub time_us: i64,
    /// The text of all cells, in one buffer.
    text: Vec<u8>,
    /// Each cell's range in `text`, row after row. `None` is NULL.
    cells: Vec<Option<Range<u32>>>,
}

impl Chunk {
    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.cells.len() / self.table.columns.len()
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    pub fn row(&self, index: usize) -> impl Iterator<Item = Value<'_>> {
        let width = self.table.columns.len();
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

    fn cell_text(&self, row: usize, column_name: &str) -> String {
        match self.row(row).zip(&self.table.columns).find(|(_, column)| column.name == column_name) {
            Some((Value::Text(text), _)) => String::from_utf8_lossy(text).into_owned(),
            _ => String::new(),
        }
    }

    /// Appends one row in the text format of `COPY`: tabs separate the cells, `\N` is NULL, and a backslash escapes the
    /// next byte.
    fn push_row(&mut self, line: &[u8]) -> Result<(), Error> {
        let cells_before = self.cells.len();
        for mut cell in line.strip_suffix(b"\n").unwrap_or(line).split(|byte| *byte == b'\t') {
            let start = self.text.len() as u32;
            let is_null = cell == b"\\N";
            while let Some(backslash) = memchr::memchr(b'\\', cell).filter(|index| index + 1 < cell.len()) {
                self.text.extend_from_slice(&cell[..backslash]);
                self.text.push(unescape(cell[backslash + 1]));
                cell = &cell[backslash + 2..];
            }
            self.text.extend_from_slice(cell);
            self.cells.push(if is_null { None } else { Some(start..self.text.len() as u32) });
        }
        if self.cells.len() - cells_before != self.table.columns.len() {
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

/// The result of one attempt to read a chunk.
pub struct ChunkRead {
    /// The transactions that the attempt could see.
    pub visibility: Visibility,
    /// `None` while the snapshot waits for earlier writers. No signal has been sent then, and the caller tries again.
    pub chunk: Option<Chunk>,
}

/// The transactions that were writing to the table when its snapshot started, and that have not ended yet.
struct EarlierWriters {
    /// Their virtual transaction ids, separated by spaces.
    ids: String,
    /// When the wait began. It becomes `None` once the warning has been logged.
    waiting_since: Option<Instant>,
}

/// Reads the chunks of one table.
pub struct ChunkReader {
    session: LazySession,
    slot: String,
    max_row_bytes: usize,
    /// How many rows the next read asks for. It is adjusted so that a chunk has about [`MAX_BYTES`].
    row_limit: usize,
    /// `None` before the first check.
    earlier_writers: Option<EarlierWriters>,
}

impl ChunkReader {
    pub fn new(sessions: SessionFactory, slot: &str, max_row_bytes: usize) -> ChunkReader {
        ChunkReader {
            session: LazySession::new(sessions),
            slot: slot.into(),
            max_row_bytes,
            row_limit: FIRST_ROW_LIMIT,
            earlier_writers: None,
        }
    }

    /// Reads the rows that follow the progress in `snapshot`, and then sends a signal with `token`.
    ///
    /// `wanted_columns` says for each column of the table whether to read it. The other columns are NULL in the chunk.
    pub async fn next(
        &mut self,
        snapshot: TableSnapshot,
        token: u64,
        wanted_columns: impl Fn(&Table) -> Result<Vec<bool>, Fault>,
    ) -> Result<ChunkRead, Fault> {
        let name = snapshot.table.clone();
        let doing = format!("read the rows of {name}");
        if let Some(visibility) = self.poll_earlier_writers(&snapshot, &doing).await? {
            return Ok(ChunkRead { visibility, chunk: None });
        }
        let session = self.session.get().await?;
        // The table is locked before the Postgres snapshot is taken. Otherwise the table could be rewritten after the
        // snapshot was taken, and would then look empty to it.
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; \
             SET LOCAL enable_sort = off; \
             LOCK {} IN ACCESS SHARE MODE; \
             SELECT pg_current_snapshot(), (extract(epoch FROM now()) * 1000000)::int8",
            name.sql()
        );
        let transaction = Row::first_of(session.long_query(&doing, &begin).await?)?;
        let table =
            Table::find(session, &Identifier::exact(&name.schema), &Identifier::exact(&name.name)).await?;
        let start = restart_if_key_changed(snapshot, &table)?;
        let sql = copy_sql(&table, &start, &wanted_columns(&table)?, self.row_limit);
        let time_us = transaction.get(1)?;
        let mut chunk = Chunk { table, start, is_last: false, time_us, text: Vec::new(), cells: Vec::new() };
        let mut is_truncated = false;
        let read = async {
            let mut lines = std::pin::pin!(session.copy_out(&sql).await?);
            // Once a row does not fit, the remaining rows are received and dropped. The next chunk reads them again.
            while let Some(line) = lines.next().await.transpose()? {
                is_truncated |= chunk.text.len() >= MAX_BYTES || line.len() > self.max_row_bytes;
                if !is_truncated {
                    chunk.push_row(&line)?;
                }
            }
            Ok::<_, Error>(())
        };
        session.while_busy(&doing, read).await?.map_err(|error| error.fault(&doing))?;
        if chunk.is_empty() && is_truncated {
            let limit = format_bytes(self.max_row_bytes as u64);
            return Err(Fault::new(
                Code::BadEvent,
                format!("a row of {name} is larger than the {limit} that Outfall reads"),
                "Exclude its large column, or raise \"message.max.bytes\" in [kafka.properties].",
            ));
        }
        chunk.is_last = !is_truncated && chunk.len() < self.row_limit;
        let rows_that_fit = chunk.len() * MAX_BYTES / chunk.text.len().max(1);
        self.row_limit = rows_that_fit.clamp(1, MAX_ROWS.min(self.row_limit * MAX_GROWTH));
        let signal_and_commit = format!("{}; COMMIT", Signal::Chunk(token).sql(&self.slot));
        session.query(&doing, &signal_and_commit).await?;
        Ok(ChunkRead { visibility: transaction.get(0)?, chunk: Some(chunk) })
    }

    /// Checks for transactions that were writing to the table when its snapshot started. Returns `None` once all of
    /// them have ended. Otherwise it sleeps briefly and returns what a query could see, so that the window can shrink
    /// during the wait.
    ///
    /// A commit can be in the WAL before queries see it, for example while it waits for a synchronous replica. If such
    /// a commit was published before the window began to record, the window does not have it, and a chunk would
    /// overwrite it with an older row. The transaction keeps its lock on the table until its commit is visible.
    async fn poll_earlier_writers(
        &mut self,
        snapshot: &TableSnapshot,
        doing: &str,
    ) -> Result<Option<Visibility>, Fault> {
        let is_earlier = match &self.earlier_writers {
            None => "true".to_owned(),
            Some(writers) if writers.ids.is_empty() => return Ok(None),
            Some(writers) => {
                format!("virtualtransaction = ANY (string_to_array({}, ' '))", literal(&writers.ids))
            }
        };
        // Every insert, update and delete holds a `RowExclusiveLock` on the table or on one of its partitions.
        let sql = format!(
            "SELECT pg_current_snapshot(), string_agg(DISTINCT virtualtransaction, ' '), min(pid) \
             FROM pg_locks \
             WHERE mode = 'RowExclusiveLock' AND granted AND {is_earlier} \
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
               AND (relation = {oid} OR relation IN (SELECT relid FROM pg_partition_tree({oid})))",
            oid = snapshot.oid
        );
        let row = self.session.get().await?.query_one(doing, &sql).await?;
        let writers = self.earlier_writers.get_or_insert_with(|| EarlierWriters {
            ids: String::new(),
            waiting_since: Some(Instant::now()),
        });
        writers.ids = row.optional(1)?.unwrap_or_default();
        if writers.ids.is_empty() {
            return Ok(None);
        }
        if writers.waiting_since.is_some_and(|since| since.elapsed() >= WRITERS_WARNING_DELAY) {
            writers.waiting_since = None;
            let writer = match row.optional::<i32>(2)? {
                Some(pid) => format!("PID {pid}"),
                None => "a prepared transaction".to_owned(),
            };
            tracing::warn!(
                "the snapshot of {} waits for a transaction that is writing to it ({writer}). \
                 Live changes are still being published.",
                snapshot.table
            );
        }
        tokio::time::sleep(WRITERS_POLL_INTERVAL).await;
        Ok(Some(row.get(0)?))
    }
}

/// Resets `snapshot` to the start of the table if the table's key, or the key's type, has changed. Progress in the
/// order of the old key says nothing about the order of the new one.
fn restart_if_key_changed(snapshot: TableSnapshot, table: &Table) -> Result<TableSnapshot, Fault> {
    if !table.has_comparable_key {
        let cause = format!("{} no longer has the key that its snapshot is ordered by", table.name);
        return Err(Fault::new(Code::Table, cause, "Give it a primary key again."));
    }
    if snapshot.key == table.row_key && snapshot.key_types == table.definition.row_key_types() {
        return Ok(snapshot);
    }
    tracing::warn!("the key of {} or its type has changed, so its snapshot starts over", table.name);
    Ok(TableSnapshot {
        key: table.row_key.clone(),
        key_types: table.definition.row_key_types(),
        after: Vec::new(),
        until: Vec::new(),
        rows: 0,
        ..snapshot
    })
}

/// Returns a `COPY` of the next `row_limit` rows in key order, above `snapshot.after` and up to `snapshot.until`. An
/// empty bound does not limit the rows.
fn copy_sql(table: &Table, snapshot: &TableSnapshot, wanted_columns: &[bool], row_limit: usize) -> String {
    let cell = |(column, is_wanted): (&Column, &bool)| {
        if *is_wanted { Identifier::quote(&column.name) } else { "NULL".into() }
    };
    let cells: Vec<_> = table.columns.iter().zip(wanted_columns).map(cell).collect();
    let key_columns: Vec<_> = snapshot.key.iter().map(|name| Identifier::quote(name)).collect();
    let key = key_columns.join(", ");
    let compare_key = |operator: &str, bound: &[String]| {
        if bound.is_empty() {
            return "true".to_owned();
        }
        let values: Vec<_> = bound.iter().map(|value| literal(value)).collect();
        format!("({key}) {operator} ({})", values.join(", "))
    };
    format!(
        "COPY (\
           SELECT {cells} FROM {from_item} \
           WHERE {lower_bound} AND {upper_bound} \
           ORDER BY {key} LIMIT {row_limit}) \
         TO STDOUT",
        cells = cells.join(", "),
        from_item = table.sql_from_item(),
        lower_bound = compare_key(">", &snapshot.after),
        upper_bound = compare_key("<=", &snapshot.until)
    )
}
