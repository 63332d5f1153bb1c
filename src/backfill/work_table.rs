//! Fills the work table `outfall.backfill` from a snapshot, reads it, and empties it.
//!
//! A Postgres snapshot ends with its session, and the application may delete a row a moment after the snapshot was
//! taken. So a backfill cannot go back to the table after a crash. Instead, whole rows are copied and numbered, and a
//! run resumes from a number. Each cell holds the same text that the stream would carry, so a row gives the same record
//! whether it is backfilled or streamed.

use std::pin::Pin;

use fallible_iterator::FallibleIterator;
use futures_util::StreamExt;
use futures_util::stream::Fuse;
use outfall_core::capture::ColumnPath;
use outfall_core::checkpoint::{Backfill, BackfillPart, CopiedCommits};
use outfall_core::event::{ColumnKind, Identifier, Lsn, TableShape, Value};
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

/// Which of a table's rows to read, and in what order.
pub struct Selection<'a> {
    pub table: &'a Table,
    /// Sorts each entity's events by their sequence number. The pair is the column that holds the number, and the
    /// values that identify an entity: those in the topic name, and the key.
    pub sequence: Option<(String, Vec<ColumnPath>)>,
    /// The columns to sort by. With a `sequence`, they order the rows that the sequence number does not.
    pub order: Vec<String>,
    /// An SQL condition. It refers to the table by the table's own name, and not by an alias.
    pub condition: String,
}

impl<'a> Selection<'a> {
    pub fn unordered(table: &'a Table, condition: String) -> Selection<'a> {
        Selection { table, sequence: None, order: Vec::new(), condition }
    }

    /// Returns a query for the selected rows, with the columns `number, bytes, cells`. The numbers follow the
    /// selection's order, and start at `after_number + 1`. `cells` has the text of each column, and `bytes` is their
    /// total size.
    pub fn sql(&self, after_number: u64) -> String {
        let cells: Vec<_> = self.table.columns.iter().map(|column| column_text_sql(&column.name)).collect();
        let mut order: Vec<_> =
            self.order.iter().map(|name| format!("{} NULLS FIRST", Identifier::quote(name))).collect();
        let mut rows = format!("{} WHERE {}", self.table.sql_from_item(), self.condition);
        if let Some((column, _)) = &self.sequence {
            let sequence = Identifier::quote(column);
            // A row without a sequence number borrows the highest number among the earlier rows of its entity, and
            // sorts right after the row that has that number. So the rows 1, NULL, 2 stay in that order.
            rows = format!(
                "(SELECT *, \
                   coalesce({sequence}, max({sequence}) OVER (PARTITION BY {entity} {order_by})) AS outfall_place \
                 FROM {rows}) placed",
                entity = self.entity_sql(|index| cells[index].clone()),
                order_by = order_by(&order)
            );
            order.splice(..0, ["outfall_place NULLS FIRST".to_owned(), format!("{sequence} IS NULL")]);
        }
        format!(
            "SELECT number, (SELECT coalesce(sum(octet_length(cell)), 0) FROM unnest(cells) cell) AS bytes, cells \
             FROM (\
               SELECT {after_number} + row_number() OVER ({order_by}) AS number, ARRAY[{cells}] AS cells \
               FROM {rows}) numbered",
            order_by = order_by(&order),
            cells = cells.join(", ")
        )
    }

    /// Returns the terms of a `PARTITION BY` that groups the rows by entity, if they have a sequence number. `text_sql`
    /// returns the text of the column with an index.
    pub fn entity_sql(&self, text_sql: impl Fn(usize) -> String) -> String {
        let columns = &self.table.columns;
        let mut terms = vec!["NULL::text".to_owned()];
        for path in self.sequence.iter().flat_map(|(_, paths)| paths) {
            if let Some(index) = path.column.find(columns.iter().map(|column| &*column.name)) {
                terms.push(member_group_sql(text_sql(index), columns[index].kind, &path.members));
            }
        }
        terms.join(", ")
    }
}

/// Returns an expression that groups rows by a member of the JSON in `text`. Its value is not the member's own.
///
/// One bad row must not fail the query. Postgres's JSON operators fail on some `\u` escapes, so those are defused. A
/// cast fails on text that is not JSON, so a column of another type is searched for the first member with that name.
fn member_group_sql(text: String, kind: ColumnKind, members: &[String]) -> String {
    let Some(innermost) = members.last() else { return text };
    if kind == ColumnKind::Json {
        let names = Vec::from_iter(members.iter().map(|name| literal(name))).join(", ");
        return format!(r"replace(replace({text}, E'\\\\', '/'), E'\\u', 'u')::json #>> ARRAY[{names}]");
    }
    let escape = |c: char| if c.is_ascii_punctuation() { format!(r"\{c}") } else { c.to_string() };
    let name = String::from_iter(innermost.chars().map(escape));
    let pattern = format!(r#""{name}"\s*:\s*("(?:[^"\\]|\\.)*"|[^\s,}}]*)"#);
    format!("substring({text} COLLATE \"C\", {})", literal(&pattern))
}

/// Returns an `ORDER BY` clause, or nothing if there are no terms.
fn order_by(terms: &[String]) -> String {
    if terms.is_empty() { String::new() } else { format!("ORDER BY {}", terms.join(", ")) }
}

/// Returns an SQL expression for a column's text as the stream carries it, which is what its type's output function
/// prints.
///
/// It uses `format`, because a cast to text gives other results for booleans, `char(n)` and `inet`. It uses
/// `num_nulls`, because `IS NULL` is also true for a composite value whose fields are all NULL.
pub fn column_text_sql(column: &str) -> String {
    format!("CASE WHEN num_nulls({0}) = 0 THEN format('%s', {0}) END", Identifier::quote(column))
}

/// A session with an open transaction that sees the database as it was where a new slot's stream begins.
pub struct SnapshotSession {
    pub session: Session,
    /// The LSN of the slot's snapshot, or zero without one. It identifies this session's copies in the work table.
    pub lsn: Lsn,
    /// When the transaction began. Backfilled events get this as their time.
    time_ms: i64,
}

impl SnapshotSession {
    /// Begins the transaction. Without a `snapshot` it sees the database as it is now, which is enough for a preview.
    pub async fn open(session: Session, snapshot: Option<&Snapshot>) -> Result<SnapshotSession, Fault> {
        let import = match snapshot {
            Some(snapshot) => format!("SET TRANSACTION SNAPSHOT {};", literal(&snapshot.name)),
            None => String::new(),
        };
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; {import} SELECT (extract(epoch FROM now()) * 1000)::bigint"
        );
        let time_ms = session.query_one("open the slot's snapshot", &sql).await?.get(0)?;
        Ok(SnapshotSession { session, lsn: snapshot.map_or(Lsn::ZERO, |snapshot| snapshot.lsn), time_ms })
    }

    /// Begins a transaction that sees the database as it is now, and returns the commits that it sees. `tables` are locked
    /// first, because a table that is rewritten after the snapshot was taken would look empty to it.
    pub async fn open_without_slot(
        session: Session,
        tables: &[&Table],
    ) -> Result<(SnapshotSession, CopiedCommits), Fault> {
        let lock = |table: &&Table| format!("LOCK {} IN ACCESS SHARE MODE;", table.name.sql());
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '1s'; {} \
             SELECT (extract(epoch FROM now()) * 1000)::bigint, pg_current_snapshot(), pg_current_wal_insert_lsn()",
            String::from_iter(tables.iter().map(lock))
        );
        let row = session.query_one("open a snapshot", &sql).await?;
        let commits = CopiedCommits { snapshot: row.get(1)?, until: row.get(2)? };
        Ok((SnapshotSession { session, lsn: commits.until, time_ms: row.get(0)? }, commits))
    }

    /// Opens another session that sees the same snapshot.
    pub async fn open_another(&self) -> Result<SnapshotSession, Fault> {
        let name =
            self.session.query_one("share the snapshot", "SELECT pg_export_snapshot()").await?.get(0)?;
        let snapshot = Snapshot { name, lsn: self.lsn };
        SnapshotSession::open(self.session.connect_again().await?, Some(&snapshot)).await
    }

    /// Describes the part of a backfill that has this snapshot's rows of `table`, and ends at `last_number`.
    pub fn part(&self, table: &Table, last_number: u64) -> BackfillPart {
        BackfillPart { key: table.default_record_key(), last_number, ..self.empty_part(&table.shape()) }
    }

    /// Describes a part of a backfill that has no record key, and no rows yet.
    pub fn empty_part(&self, shape: &TableShape) -> BackfillPart {
        BackfillPart {
            table_oid: shape.oid,
            table: shape.table.clone(),
            columns: shape.columns.clone(),
            key: Vec::new(),
            masking: None,
            snapshot_lsn: self.lsn,
            snapshot_time_ms: self.time_ms,
            last_number: 0,
        }
    }

    /// Counts the rows of `table` that meet the SQL `condition`.
    pub async fn count(&self, table: &Table, condition: &str) -> Result<u64, Fault> {
        let sql = format!("SELECT count(*) FROM {} WHERE {condition}", table.name.sql());
        let doing = format!("count the rows of {}", table.name);
        Row::first_of(self.session.long_query(&doing, &sql).await?)?.get(0)
    }

    /// Copies the selected rows into the work table, and adds a part for them to `backfill` if there are any. The
    /// copies are durable only after [`SnapshotSession::commit`].
    pub async fn copy(
        &self,
        slot: &str,
        selection: &Selection<'_>,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        let rows = selection.sql(backfill.last_number());
        self.copy_rows(slot, &rows, self.part(selection.table, 0), backfill).await
    }

    /// Like [`SnapshotSession::copy`], for any query `rows` with the columns `number, bytes, cells`. Its numbers must
    /// continue from the last number of `backfill`.
    pub async fn copy_rows(
        &self,
        slot: &str,
        rows: &str,
        part: BackfillPart,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        self.delete_abandoned_copies(slot, backfill).await?;
        let slot = literal(slot);
        let lsn = self.lsn;
        let after = backfill.last_number();
        let sql = format!(
            "INSERT INTO outfall.backfill SELECT {slot}, '{lsn}', * FROM ({rows}) rows; \
             SELECT greatest(max(number), {after}) FROM outfall.backfill \
             WHERE slot = {slot} AND snapshot = '{lsn}'"
        );
        let doing = format!("copy the rows of {} for the backfill", part.table);
        let last_number = Row::first_of(self.session.long_query(&doing, &sql).await?)?.get(0)?;
        if last_number > after {
            backfill.parts.push(BackfillPart { last_number, ..part });
        }
        Ok(())
    }

    /// A start that died before it saved its checkpoint may have left copies behind. This deletes the unpublished copies
    /// that belong neither to this snapshot nor to a part of `backfill`.
    pub async fn delete_abandoned_copies(&self, slot: &str, backfill: &Backfill) -> Result<(), Fault> {
        let is_in_no_part: String =
            backfill.parts.iter().map(|part| format!(" AND snapshot <> '{}'", part.snapshot_lsn)).collect();
        let sql = format!(
            "DELETE FROM outfall.backfill WHERE slot = {} AND number > {} AND snapshot <> '{}' {is_in_no_part}",
            literal(slot),
            backfill.done,
            self.lsn
        );
        self.session.long_query("empty outfall.backfill", &sql).await?;
        Ok(())
    }

    /// Reads the selected rows straight from the table, without writing to the work table.
    pub async fn rows(
        &self,
        selection: &Selection<'_>,
        after_number: u64,
        max_bytes: usize,
    ) -> Result<Rows<'_>, Fault> {
        Rows::open(&self.session, &format!("({}) rows", selection.sql(after_number)), max_bytes).await
    }

    pub async fn commit(self) -> Result<(), Fault> {
        self.session.long_query("save the rows to backfill", "COMMIT").await?;
        Ok(())
    }
}

/// Reads the copies of `part` that come after the number `done`, in order.
pub async fn rows<'a>(
    session: &'a Session,
    slot: &str,
    part: &BackfillPart,
    done: u64,
    max_bytes: usize,
) -> Result<Rows<'a>, Fault> {
    session.disable_sorts(READING).await?;
    let source = format!(
        "outfall.backfill \
         WHERE slot = {} AND snapshot = '{}' AND number > {done} AND number <= {} \
         ORDER BY number",
        literal(slot),
        part.snapshot_lsn,
        part.last_number
    );
    Rows::open(session, &source, max_bytes).await
}

/// Reads the selected rows straight from the table, in one statement.
pub async fn selected_rows<'a>(
    session: &'a Session,
    selection: &Selection<'_>,
    max_bytes: usize,
) -> Result<Rows<'a>, Fault> {
    Rows::open(session, &format!("({}) rows", selection.sql(0)), max_bytes).await
}

/// Counts the copies after the number `done`. The count is 0 if the role cannot use the work table, because such a
/// role has made no copies.
pub async fn count(session: &Session, slot: &str, done: u64) -> Result<u64, Fault> {
    if !BACKFILL.are_usable(session).await? {
        return Ok(0);
    }
    let sql =
        format!("SELECT count(*) FROM outfall.backfill WHERE slot = {} AND number > {done}", literal(slot));
    Row::first_of(session.long_query(READING, &sql).await?)?.get(0)
}

/// Returns the size of the copy with this number, or `None` if the snapshot of `part` has no such copy.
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

/// Deletes the copies up to and including the number `done`.
pub async fn clear(session: &Session, slot: &str, done: u64) -> Result<(), Fault> {
    if BACKFILL.are_usable(session).await? {
        let sql = format!("DELETE FROM outfall.backfill WHERE slot = {} AND number <= {done}", literal(slot));
        session.long_query("empty outfall.backfill", &sql).await?;
    }
    Ok(())
}

/// A stream of numbered rows. They are received on demand, so memory does not grow with their number.
pub struct Rows<'a> {
    session: &'a Session,
    stream: Pin<Box<Fuse<RowStream>>>,
    /// Whether the first row has been requested.
    has_begun: bool,
}

impl<'a> Rows<'a> {
    /// `source` is the query's text after `FROM`. Of a row that is larger than `max_bytes`, only the start of each cell
    /// is read, which is enough to name the row in a fault.
    async fn open(session: &'a Session, source: &str, max_bytes: usize) -> Result<Rows<'a>, Fault> {
        let sql = format!(
            "SELECT number::int8, bytes::int8, \
               CASE WHEN bytes <= {max_bytes} THEN cells \
                 ELSE ARRAY(SELECT left(cell, 200) FROM unnest(cells) cell) END \
             FROM {source}"
        );
        let opened = session.while_busy(READING, session.query_stream(&sql)).await?;
        let stream = Box::pin(opened.map_err(|error| Error::from(error).fault(READING))?.fuse());
        Ok(Rows { session, stream, has_begun: false })
    }

    pub async fn next(&mut self) -> Result<Option<CopiedRow>, Fault> {
        let next_row = async { self.stream.next().await.transpose() };
        let row = if self.has_begun {
            within(QUERY_TIMEOUT, next_row).await
        } else {
            // Postgres may have to sort the whole table before it sends the first row, so that wait has no fixed limit.
            self.has_begun = true;
            self.session.while_busy(READING, next_row).await?.map_err(Error::from)
        };
        let row = row.map_err(|error| error.fault(READING))?;
        Ok(row.map(CopiedRow))
    }
}

pub struct CopiedRow(tokio_postgres::Row);

pub struct Cells<'a> {
    pub number: u64,
    /// The size of the whole row. If it is above the reader's `max_bytes`, `values` has only the start of each cell.
    pub bytes: usize,
    pub values: Vec<Value<'a>>,
}

impl CopiedRow {
    pub fn cells(&self) -> Result<Cells<'_>, Fault> {
        let read = || {
            let number: i64 = self.0.try_get(0).ok()?;
            let bytes: i64 = self.0.try_get(1).ok()?;
            let Values(values) = self.0.try_get(2).ok()?;
            Some(Cells { number: number.try_into().ok()?, bytes: bytes.try_into().ok()?, values })
        };
        read().ok_or_else(|| Error::Protocol("a row of the wrong shape").fault(READING))
    }
}

/// A `text[]` that is read as bytes, because an `SQL_ASCII` database may hold text that is not UTF-8.
struct Values<'a>(Vec<Value<'a>>);

impl<'a> FromSql<'a> for Values<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        let array = postgres_protocol::types::array_from_sql(raw)?;
        let mut values = Vec::new();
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
