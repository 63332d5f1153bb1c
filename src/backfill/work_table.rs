//! The work table of a backfill: filling it from a snapshot, reading it, and emptying it.
//!
//! A snapshot does not outlive its process, and a row may be deleted a moment after it. So whole
//! rows are copied and numbered, and a run resumes from a number. Cells hold the same text that the
//! stream would carry, so a row makes the same record either way.

use std::pin::Pin;

use fallible_iterator::FallibleIterator;
use futures_util::StreamExt;
use futures_util::stream::Fuse;
use outfall_core::checkpoint::{Backfill, BackfillPart};
use outfall_core::event::{Identifier, Lsn, TableShape, Value};
use outfall_core::fault::Fault;
use tokio_postgres::RowStream;
use tokio_postgres::types::{FromSql, Type};

use crate::postgres::catalog::table::Table;
use crate::postgres::error::{Error, within};
use crate::postgres::row::Row;
use crate::postgres::schema::BACKFILL;
use crate::postgres::session::QUERY_TIMEOUT;
use crate::postgres::{Session, Snapshot, literal};

const READING: &str = "read the rows to backfill";

/// Which of a table's rows to take, and in what order.
pub struct Selection<'a> {
    pub table: &'a Table,
    /// The column that numbers an entity's events, and the columns that make the entity.
    pub sequence: Option<(String, Vec<String>)>,
    /// The columns that order whatever the sequence does not.
    pub order: Vec<String>,
    /// SQL, in which the table goes by its own name.
    pub condition: String,
}

impl<'a> Selection<'a> {
    pub fn unordered(table: &'a Table, condition: String) -> Selection<'a> {
        Selection { table, sequence: None, order: Vec::new(), condition }
    }

    /// Yields `number, bytes, cells`.
    pub fn sql(&self, after_number: u64) -> String {
        let by = |terms: &[String]| {
            if terms.is_empty() { String::new() } else { format!("ORDER BY {}", terms.join(", ")) }
        };
        let cells: Vec<_> = self.table.columns.iter().map(|column| printed(&column.name)).collect();
        let mut order: Vec<_> =
            self.order.iter().map(|name| format!("{} NULLS FIRST", Identifier::quote(name))).collect();
        let mut rows = format!("{} WHERE {}", self.table.sql_from_item(), self.condition);
        if let Some((sequence, entity)) = &self.sequence {
            // A row without a number follows the last numbered row of its entity that came before it.
            let (sequence, entity) = (
                Identifier::quote(sequence),
                entity.iter().map(|name| printed(name)).collect::<Vec<_>>().join(", "),
            );
            rows = format!(
                "(SELECT *, coalesce({sequence}, max({sequence}) OVER (PARTITION BY {entity} {})) AS outfall_place FROM {rows}) placed",
                by(&order)
            );
            order.splice(..0, ["outfall_place NULLS FIRST".to_owned(), format!("{sequence} IS NULL")]);
        }
        format!(
            "SELECT number, (SELECT coalesce(sum(octet_length(cell)), 0) FROM unnest(cells) cell) AS bytes, cells FROM \
             (SELECT {after_number} + row_number() OVER ({}) AS number, ARRAY[{}] AS cells FROM {rows}) numbered",
            by(&order),
            cells.join(", ")
        )
    }
}

/// A column as its type's output function prints it. A cast to text differs for booleans, `char(n)`
/// and `inet`, and `IS NULL` is true of a composite whose fields are NULL.
pub fn printed(column: &str) -> String {
    format!("CASE WHEN num_nulls({0}) = 0 THEN format('%s', {0}) END", Identifier::quote(column))
}

/// A transaction that sees the database as a new slot's stream finds it.
pub struct SnapshotSession {
    pub session: Session,
    lsn: Lsn,
    time_ms: i64,
}

impl SnapshotSession {
    /// Without a snapshot it sees the present, which serves for a preview.
    pub async fn open(session: Session, snapshot: Option<&Snapshot>) -> Result<SnapshotSession, Fault> {
        let import = snapshot.map_or(String::new(), |snapshot| {
            format!("SET TRANSACTION SNAPSHOT {};", literal(&snapshot.name))
        });
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; {import} SELECT (extract(epoch FROM now()) * 1000)::bigint"
        );
        let time_ms = session.query_one("open the slot's snapshot", &sql).await?.get(0)?;
        Ok(SnapshotSession { session, lsn: snapshot.map_or(Lsn::ZERO, |snapshot| snapshot.lsn), time_ms })
    }

    /// Another session that sees the same rows.
    pub async fn twin(&self) -> Result<SnapshotSession, Fault> {
        let name =
            self.session.query_one("share the snapshot", "SELECT pg_export_snapshot()").await?.get(0)?;
        SnapshotSession::open(self.session.connect_again().await?, Some(&Snapshot { name, lsn: self.lsn }))
            .await
    }

    pub fn part(&self, table: &Table, last_number: u64) -> BackfillPart {
        BackfillPart { key: table.default_record_key().into(), last_number, ..self.part_of(&table.shape()) }
    }

    /// It has no rows yet.
    pub fn part_of(&self, shape: &TableShape) -> BackfillPart {
        BackfillPart {
            table_oid: shape.oid,
            table: shape.table.clone(),
            columns: shape.columns.clone(),
            key: Vec::new(),
            snapshot_lsn: self.lsn,
            snapshot_time_ms: self.time_ms,
            last_number: 0,
        }
    }

    pub async fn count(&self, table: &Table, condition: &str) -> Result<u64, Fault> {
        let sql = format!("SELECT count(*) FROM {} WHERE {condition}", table.name.sql());
        Row::first_of(self.session.long_query(&format!("count the rows of {}", table.name), &sql).await?)?
            .get(0)
    }

    /// Copies the rows into the work table, and adds them to `backfill`. They last once the view is committed.
    pub async fn copy(
        &self,
        slot: &str,
        selection: &Selection<'_>,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        let rows = selection.sql(backfill.last_number());
        self.copy_rows(slot, &rows, self.part(selection.table, 0), backfill).await
    }

    /// `rows` is a query that yields `number, bytes, cells`, numbered on from the end of `backfill`.
    pub async fn copy_rows(
        &self,
        slot: &str,
        rows: &str,
        part: BackfillPart,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        let (slot, lsn, after) = (literal(slot), self.lsn, backfill.last_number());
        let wanted: String =
            backfill.parts.iter().map(|part| format!(" AND snapshot <> '{}'", part.snapshot_lsn)).collect();
        // Starts that died before their checkpoint have left rows behind.
        let sql = format!(
            "DELETE FROM outfall.backfill WHERE slot = {slot} AND number > {done} AND snapshot <> '{lsn}' {wanted}; \
             INSERT INTO outfall.backfill SELECT {slot}, '{lsn}', * FROM ({rows}) rows; \
             SELECT greatest(max(number), {after}) FROM outfall.backfill WHERE slot = {slot} AND snapshot = '{lsn}'",
            done = backfill.done,
        );
        let doing = format!("copy the rows of {} for the backfill", part.table);
        let last_number = Row::first_of(self.session.long_query(&doing, &sql).await?)?.get(0)?;
        if last_number > after {
            backfill.parts.push(BackfillPart { last_number, ..part });
        }
        Ok(())
    }

    /// The rows straight from the table, for a role that cannot write.
    pub async fn rows(
        &self,
        selection: &Selection<'_>,
        after_number: u64,
        max_bytes: usize,
    ) -> Result<Rows<'_>, Fault> {
        Rows::open(&self.session, &format!("({}) rows", selection.sql(after_number)), max_bytes).await
    }

    pub async fn commit(self) -> Result<(), Fault> {
        self.session.long_query("save the rows to backfill", "COMMIT").await.map(drop)
    }
}

/// The copied rows of `part` after the number `done`.
pub async fn rows<'a>(
    session: &'a Session,
    slot: &str,
    part: &BackfillPart,
    done: u64,
    max_bytes: usize,
) -> Result<Rows<'a>, Fault> {
    session.disable_sorts(READING).await?;
    let source = format!(
        "outfall.backfill WHERE slot = {} AND snapshot = '{}' AND number > {done} AND number <= {} ORDER BY number",
        literal(slot),
        part.snapshot_lsn,
        part.last_number
    );
    Rows::open(session, &source, max_bytes).await
}

/// How many copies there are after the number `done`. A role that cannot use the table has made none.
pub async fn count(session: &Session, slot: &str, done: u64) -> Result<u64, Fault> {
    if !BACKFILL.are_usable(session).await? {
        return Ok(0);
    }
    let sql =
        format!("SELECT count(*) FROM outfall.backfill WHERE slot = {} AND number > {done}", literal(slot));
    Row::first_of(session.long_query(READING, &sql).await?)?.get(0)
}

/// The size of the copy with this number, if it is one of `part`.
pub async fn row_bytes(
    session: &Session,
    slot: &str,
    part: &BackfillPart,
    number: u64,
) -> Result<Option<usize>, Fault> {
    let sql = format!(
        "SELECT max(bytes) FROM outfall.backfill WHERE slot = {} AND snapshot = '{}' AND number = {number}",
        literal(slot),
        part.snapshot_lsn
    );
    session.query_one(READING, &sql).await?.optional(0)
}

/// Deletes the copies up to the number `done`.
pub async fn clear(session: &Session, slot: &str, done: u64) -> Result<(), Fault> {
    if BACKFILL.are_usable(session).await? {
        let sql = format!("DELETE FROM outfall.backfill WHERE slot = {} AND number <= {done}", literal(slot));
        session.long_query("empty outfall.backfill", &sql).await?;
    }
    Ok(())
}

/// Rows arrive as they are asked for, so memory does not grow with their number.
pub struct Rows<'a> {
    session: &'a Session,
    stream: Pin<Box<Fuse<RowStream>>>,
    has_begun: bool,
}

impl<'a> Rows<'a> {
    async fn open(session: &'a Session, source: &str, max_bytes: usize) -> Result<Rows<'a>, Fault> {
        let sql = format!(
            "SELECT number::int8, bytes::int8, CASE WHEN bytes <= {max_bytes} THEN cells \
             ELSE ARRAY(SELECT left(cell, 200) FROM unnest(cells) cell) END FROM {source}"
        );
        let opened = session.while_busy(READING, session.query_stream(&sql)).await?;
        let stream = Box::pin(opened.map_err(|error| Error::from(error).fault(READING))?.fuse());
        Ok(Rows { session, stream, has_begun: false })
    }

    pub async fn next(&mut self) -> Result<Option<CopiedRow>, Fault> {
        let row = async { self.stream.next().await.transpose() };
        let row = match std::mem::replace(&mut self.has_begun, true) {
            true => within(QUERY_TIMEOUT, row).await,
            false => self.session.while_busy(READING, row).await?.map_err(Error::from),
        };
        row.map(|row| row.map(CopiedRow)).map_err(|error| error.fault(READING))
    }
}

pub struct CopiedRow(tokio_postgres::Row);

pub struct Cells<'a> {
    pub number: u64,
    /// The row's size. Above the limit that was asked for, `values` holds only each one's start.
    pub bytes: usize,
    pub values: Vec<Value<'a>>,
}

impl CopiedRow {
    pub fn cells(&self) -> Result<Cells<'_>, Fault> {
        let read = || {
            let (number, bytes) = (self.0.try_get::<_, i64>(0).ok()?, self.0.try_get::<_, i64>(1).ok()?);
            let Values(values) = self.0.try_get(2).ok()?;
            Some(Cells { number: number.try_into().ok()?, bytes: bytes.try_into().ok()?, values })
        };
        read().ok_or_else(|| Error::Protocol("a row of the wrong shape").fault(READING))
    }
}

/// A `text[]` as bytes, since an `SQL_ASCII` database may hold text that is not UTF-8.
struct Values<'a>(Vec<Value<'a>>);

impl<'a> FromSql<'a> for Values<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        let (array, mut values) = (postgres_protocol::types::array_from_sql(raw)?, Vec::new());
        let mut cells = array.values();
        while let Some(cell) = cells.next()? {
            values.push(cell.map_or(Value::Null, Value::Text));
        }
        Ok(Values(values))
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::TEXT_ARRAY
    }
}
