//! Reads an ordinary table in the order of its key, a bounded chunk at a time.
//!
//! Each chunk is one short transaction, so no snapshot holds up vacuum. That transaction ends with a
//! signal, which gives the chunk its place in the stream.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use outfall_core::checkpoint::TableSnapshot;
use outfall_core::event::{Identifier, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::format_bytes;

use super::window::Visibility;
use crate::pipeline::signal::Signal;
use crate::postgres::catalog::table::Table;
use crate::postgres::error::Error;
use crate::postgres::row::Row;
use crate::postgres::{LazySession, Session, SessionFactory, literal};

const MAX_BYTES: usize = 2 << 20;
const MAX_ROWS: usize = 8192;
const FIRST_ROWS: usize = 64;
const WRITERS_POLL: Duration = Duration::from_millis(50);
const WRITERS_PATIENCE: Duration = Duration::from_secs(5);

/// The snapshot of `table` as `session` sees it. `None`: it has no rows.
pub async fn plan(session: &Session, table: &Table) -> Result<Option<TableSnapshot>, Fault> {
    let doing = format!("find the last row of {}", table.name);
    let key = Vec::from_iter(table.row_key.iter().map(|name| Identifier::quote(name)));
    let sql = format!(
        "SELECT (SELECT sum(greatest(reltuples, pg_stat_get_live_tuples(oid), 0))::int8 FROM pg_class WHERE relkind = 'r' \
           AND (oid = {0} OR oid IN (SELECT relid FROM pg_partition_tree({0})))), {1} FROM {2} t ORDER BY t.{3} DESC LIMIT 1",
        table.oid,
        key.join(", "),
        table.sql_from_item(),
        key.join(" DESC, t.")
    );
    let Some(row) = session.long_query(&doing, &sql).await?.pop() else { return Ok(None) };
    Ok(Some(TableSnapshot {
        oid: table.oid,
        table: table.name.clone(),
        key: table.row_key.clone(),
        key_types: table.row_key_types.clone(),
        after: Vec::new(),
        until: (1..=key.len()).map(|at| row.get(at)).collect::<Result<_, _>>()?,
        rows: 0,
        expected_rows: row.get(0)?,
    }))
}

pub struct Chunk {
    /// As it was when the rows were read.
    pub table: Table,
    /// Where the rows start. If the table has another key by now, that is its start.
    pub snapshot: TableSnapshot,
    pub is_last: bool,
    pub time_us: i64,
    text: Vec<u8>,
    /// `None` is NULL.
    cells: Vec<Option<Range<u32>>>,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.cells.len() / self.table.columns.len()
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    pub fn row(&self, at: usize) -> impl Iterator<Item = Value<'_>> {
        let width = self.table.columns.len();
        self.cells[at * width..][..width].iter().map(|cell| {
            cell.as_ref()
                .map_or(Value::Null, |span| Value::Text(&self.text[span.start as usize..span.end as usize]))
        })
    }

    /// The snapshot once `count` of the rows have been dealt with.
    pub fn after(&self, count: usize) -> TableSnapshot {
        let mut snapshot = TableSnapshot { rows: self.snapshot.rows + count as u64, ..self.snapshot.clone() };
        if let Some(last) = count.checked_sub(1) {
            let text = |name: &String| match self
                .row(last)
                .zip(&self.table.columns)
                .find(|(_, it)| it.name == *name)
            {
                Some((Value::Text(text), _)) => String::from_utf8_lossy(text).into_owned(),
                _ => String::new(),
            };
            snapshot.after = snapshot.key.iter().map(text).collect();
        }
        snapshot
    }

    /// One row in the text format of `COPY`.
    fn push(&mut self, line: &[u8]) -> Result<(), Error> {
        let before = self.cells.len();
        for mut cell in line.strip_suffix(b"\n").unwrap_or(line).split(|byte| *byte == b'\t') {
            let (start, is_null) = (self.text.len() as u32, cell == b"\\N");
            while let Some(at) = memchr::memchr(b'\\', cell).filter(|at| at + 1 < cell.len()) {
                self.text.extend_from_slice(&cell[..at]);
                let control = b"btnvfr".iter().position(|letter| *letter == cell[at + 1]);
                self.text.push(control.map_or(cell[at + 1], |nth| 8 + nth as u8));
                cell = &cell[at + 2..];
            }
            self.text.extend_from_slice(cell);
            self.cells.push((!is_null).then_some(start..self.text.len() as u32));
        }
        if self.cells.len() - before == self.table.columns.len() {
            Ok(())
        } else {
            Err(Error::Protocol("a row of the wrong shape"))
        }
    }
}

/// The reader of one table's chunks.
pub struct Chunks {
    session: LazySession,
    slot: String,
    max_row_bytes: usize,
    rows: usize,
    /// The transactions that were writing to the table at the first look, and since when they have been waited for.
    writers: Option<(String, Option<Instant>)>,
}

impl Chunks {
    pub fn new(dialer: SessionFactory, slot: &str, max_row_bytes: usize) -> Chunks {
        Chunks {
            session: LazySession::new(dialer),
            slot: slot.into(),
            max_row_bytes,
            rows: FIRST_ROWS,
            writers: None,
        }
    }

    /// Columns that are not `wanted` come as NULL. There is no chunk, and no signal, while earlier writers are waited for.
    pub async fn next(
        &mut self,
        snapshot: TableSnapshot,
        token: u64,
        wanted: impl Fn(&Table) -> Result<Vec<bool>, Fault>,
    ) -> Result<(Visibility, Option<Chunk>), Fault> {
        let (name, doing) = (snapshot.table.clone(), format!("read the rows of {}", snapshot.table));
        if let Some(visibility) = self.wait_for_writers(&snapshot, &doing).await? {
            return Ok((visibility, None));
        }
        let session = self.session.get().await?;
        // The lock comes before the snapshot, to which a table that was rewritten in between would look empty.
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL enable_sort = off; LOCK {} IN ACCESS SHARE MODE; \
             SELECT pg_current_snapshot(), (extract(epoch FROM now()) * 1000000)::int8",
            name.sql()
        );
        let row = Row::first_of(session.long_query(&doing, &sql).await?)?;
        let table =
            Table::find(session, &Identifier::exact(&name.schema), &Identifier::exact(&name.name)).await?;
        let snapshot = follow_key(snapshot, &table)?;
        let sql = copy(&table, &snapshot, &wanted(&table)?, self.rows);
        let mut chunk = Chunk {
            table,
            snapshot,
            is_last: true,
            time_us: row.get(1)?,
            text: Vec::new(),
            cells: Vec::new(),
        };
        let read = async {
            let mut lines = std::pin::pin!(session.copy_out(&sql).await?);
            while let Some(line) = lines.next().await.transpose()? {
                if chunk.text.len() >= MAX_BYTES || line.len() > self.max_row_bytes || !chunk.is_last {
                    chunk.is_last = false;
                } else {
                    chunk.push(&line)?;
                }
            }
            Ok::<_, Error>(())
        };
        session.while_busy(&doing, read).await?.map_err(|error| error.fault(&doing))?;
        if chunk.is_empty() && !chunk.is_last {
            let cause = format!(
                "a row of {name} is larger than the {} that Outfall reads",
                format_bytes(self.max_row_bytes as u64)
            );
            return Err(Fault::new(
                Code::BadEvent,
                cause,
                "Exclude its large column, or raise \"message.max.bytes\" in [kafka.properties].",
            ));
        }
        chunk.is_last &= chunk.len() < self.rows;
        self.rows =
            (chunk.len() * MAX_BYTES / chunk.text.len().max(1)).clamp(1, MAX_ROWS.min(self.rows * 16));
        let end = format!("{}; COMMIT", Signal::Chunk(token).sql(&self.slot));
        session.query(&doing, &end).await?;
        Ok((row.get(0)?, Some(chunk)))
    }

    /// A commit that was published before the table was watched may still be unseen by queries, as while it waits
    /// for a synchronous standby. It has its lock until it shows. `None`: no such transaction is left.
    async fn wait_for_writers(
        &mut self,
        snapshot: &TableSnapshot,
        doing: &str,
    ) -> Result<Option<Visibility>, Fault> {
        let among = match &self.writers {
            Some((list, _)) if list.is_empty() => return Ok(None),
            Some((list, _)) => format!("virtualtransaction = ANY (string_to_array({}, ' '))", literal(list)),
            None => "true".into(),
        };
        let sql = format!(
            "SELECT pg_current_snapshot(), string_agg(DISTINCT virtualtransaction, ' '), min(pid) FROM pg_locks \
             WHERE mode = 'RowExclusiveLock' AND granted AND {among} AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
             AND (relation = {0} OR relation IN (SELECT relid FROM pg_partition_tree({0})))",
            snapshot.oid
        );
        let row = self.session.get().await?.query_one(doing, &sql).await?;
        let (list, since) = self.writers.get_or_insert_with(|| (String::new(), Some(Instant::now())));
        *list = row.optional(1)?.unwrap_or_default();
        if list.is_empty() {
            return Ok(None);
        }
        if since.take_if(|since| since.elapsed() >= WRITERS_PATIENCE).is_some() {
            let whose = row.optional::<i32>(2)?.map_or("a prepared one".into(), |pid| format!("PID {pid}"));
            tracing::warn!(
                "the snapshot of {} waits for a transaction that is writing to it ({whose}). The stream goes on.",
                snapshot.table
            );
        }
        tokio::time::sleep(WRITERS_POLL).await;
        row.get(0).map(Some)
    }
}

/// A place in one order says nothing of another, so a new key starts the snapshot over.
fn follow_key(snapshot: TableSnapshot, table: &Table) -> Result<TableSnapshot, Fault> {
    if !table.has_comparable_key {
        let cause = format!("{} has lost the key in whose order its snapshot is read", table.name);
        return Err(Fault::new(Code::Table, cause, "Give it a primary key again."));
    }
    if snapshot.key == table.row_key && snapshot.key_types == table.row_key_types {
        return Ok(snapshot);
    }
    tracing::warn!("{} has another key now, or one of another type, so its snapshot starts over", table.name);
    Ok(TableSnapshot {
        key: table.row_key.clone(),
        key_types: table.row_key_types.clone(),
        after: Vec::new(),
        until: Vec::new(),
        rows: 0,
        ..snapshot
    })
}

fn copy(table: &Table, snapshot: &TableSnapshot, wanted: &[bool], rows: usize) -> String {
    let cell = |(column, is_wanted): (&outfall_core::event::Column, &bool)| {
        if *is_wanted { Identifier::quote(&column.name) } else { "NULL".into() }
    };
    let key = Vec::from_iter(snapshot.key.iter().map(|name| Identifier::quote(name))).join(", ");
    let bound =
        |operator: &str, values: &[String]| match Vec::from_iter(values.iter().map(|value| literal(value)))
            .join(", ")
        {
            values if values.is_empty() => "true".to_owned(),
            values => format!("({key}) {operator} ({values})"),
        };
    format!(
        "COPY (SELECT {} FROM {} WHERE {} AND {} ORDER BY {key} LIMIT {rows}) TO STDOUT",
        Vec::from_iter(table.columns.iter().zip(wanted).map(cell)).join(", "),
        table.sql_from_item(),
        bound(">", &snapshot.after),
        bound("<=", &snapshot.until)
    )
}
