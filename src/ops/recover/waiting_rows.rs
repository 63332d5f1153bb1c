//! Copies the rows that wait in a slot or in a backfill into a temporary table. SQL can then compare them with
//! their outbox, and merge the two into one backfill.
//!
//! The table's columns start with `w_`, so that they are unlikely to clash with an outbox's. `w_place` numbers
//! the rows in the order of their events.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use outfall_core::checkpoint::{Backfill, BackfillPart, TrackedTable};
use outfall_core::event::{Column, DeadLetter, Identifier, TableShape};
use outfall_core::fault::Fault;

use super::digests::{self, Fields};
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::ops::outbox_sql::column_text;
use crate::postgres::catalog::table::Table;
use crate::postgres::literal;
use crate::postgres::row::Row;

const DOING: &str = "compare the rows that wait in the slot with their table";
const TABLE: &str = "pg_temp.outfall_waiting";
const BUFFER_BYTES: usize = 1024 * 1024;
/// Selects a waiting row's size and values, as the columns `bytes` and `cells` that a backfill needs.
const CONTENT: &str = "(SELECT coalesce(sum(octet_length(cell)), 0) FROM unnest(w_cells) cell) AS bytes, \
                       ARRAY(SELECT convert_from(cell, pg_client_encoding()) FROM unnest(w_cells) cell) AS cells";

pub struct WaitingRows<'a> {
    snapshot: &'a SnapshotSession,
    buffer: BytesMut,
    count: u64,
    /// A row's `w_version` is an index into this list.
    versions: Vec<TableVersion>,
}

/// A source with one set of columns. Each migration of its table starts another version.
struct TableVersion {
    source: usize,
    shape: Arc<TableShape>,
}

/// The missing rows of one outbox, or of one prefix of WAL messages.
pub struct MissingRows<'a> {
    pub source: usize,
    /// The SQL condition that chooses which of the source's waiting rows are rescued.
    pub rescue_condition: String,
    /// `None` if the repair does not read the source's table.
    pub from_table: Option<TableRows<'a>>,
}

/// The rows of an outbox that the topics lack. Some of them may also be waiting rows.
pub struct TableRows<'a> {
    pub selection: Selection<'a>,
    pub id_column: &'a Identifier,
}

/// How a waiting row gets to Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The stream brings the row after the repair.
    Stream,
    /// The repair copies the row as it was committed.
    Rescue,
    /// The repair takes the row from its table, where someone may have corrected it. If it has been deleted
    /// there, it is rescued.
    TableOrRescue,
}

impl<'a> WaitingRows<'a> {
    pub async fn new(snapshot: &'a SnapshotSession) -> Result<WaitingRows<'a>, Fault> {
        let sql = format!(
            "CREATE TEMPORARY TABLE {TABLE} (w_place bigint, w_position text, w_source int, w_version int, w_route text, \
               w_id bytea, w_digest bytea, w_cells bytea[]) ON COMMIT DROP"
        );
        snapshot.session.query(DOING, &sql).await?;
        Ok(WaitingRows { snapshot, buffer: BytesMut::new(), count: 0, versions: Vec::new() })
    }

    /// Adds a row. Rows must come in the order of their events. `fields` is what [`digests`] compares with the
    /// topics.
    pub async fn add(
        &mut self,
        source: usize,
        route: Route,
        row: &DeadLetter,
        fields: Fields<'_>,
    ) -> Result<(), Fault> {
        let latest = self.versions.iter().rposition(|version| version.source == source);
        let version = match latest {
            Some(index) if self.versions[index].shape == row.shape => index,
            _ => {
                self.versions.push(TableVersion { source, shape: row.shape.clone() });
                self.versions.len() - 1
            }
        };
        // The backslash of a bytea is escaped twice: once for the array, and once for `COPY`.
        let array_element = |cell: &Option<Vec<u8>>| match cell {
            Some(bytes) => format!("\\\\\\\\x{}", hex::encode(bytes)),
            None => "NULL".to_owned(),
        };
        let cells = Vec::from_iter(row.cells.iter().map(array_element)).join(",");
        let id = hex::encode(row.id.as_deref().unwrap_or_default());
        self.count += 1;
        let line = format!(
            "{}\t{}\t{source}\t{version}\t{route:?}\t\\\\x{id}\t{}\t{{{cells}}}\n",
            self.count,
            row.position,
            digests::digest(fields)
        );
        self.buffer.put_slice(line.as_bytes());
        if self.buffer.len() >= BUFFER_BYTES {
            self.snapshot.session.copy_in(DOING, TABLE, self.buffer.split().freeze()).await?;
        }
        Ok(())
    }

    /// Sends the buffered rows. Call this before the table is queried.
    pub async fn finish(&mut self) -> Result<(), Fault> {
        self.snapshot.session.copy_in(DOING, TABLE, self.buffer.split().freeze()).await?;
        self.snapshot.session.long_query(DOING, &format!("ANALYZE {TABLE}")).await.map(drop)
    }

    /// Counts the source's waiting rows that meet `condition`.
    pub async fn count(&self, source: usize, condition: &str) -> Result<u64, Fault> {
        let sql = format!("SELECT count(*) FROM {TABLE} WHERE w_source = {source} AND {condition}");
        Row::first_of(self.snapshot.session.long_query(DOING, &sql).await?)?.get(0)
    }

    /// Adds a source's missing rows to `backfill`: the rescued rows in their order, and among them the rows
    /// that come from the table. `tracked` is the source with its current name and OID.
    pub async fn rescue(
        &self,
        slot: &str,
        tracked: &TrackedTable,
        missing: &MissingRows<'_>,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        let source = missing.source;
        let condition = &missing.rescue_condition;
        let versions =
            Vec::from_iter((0..self.versions.len()).filter(|at| self.versions[*at].source == source));
        // One part of a backfill has one set of columns. So rows from before a migration cannot be merged with
        // the table's rows. They go first, in parts of their own.
        let matches_table = |version: &usize| {
            let columns = &self.versions[*version].shape.columns;
            missing.from_table.as_ref().is_some_and(|rows| are_alike(columns, &rows.selection.table.columns))
        };
        let first_merged =
            versions.iter().rposition(|version| !matches_table(version)).map_or(0, |last| last + 1);
        let (separate, merged) = versions.split_at(first_merged);
        for &version in separate {
            let rows = format!(
                "SELECT {} + row_number() OVER (ORDER BY w_place), {CONTENT} FROM {TABLE} WHERE w_version = {version} AND {condition}",
                backfill.last_number()
            );
            let part = BackfillPart {
                table_oid: tracked.oid,
                table: tracked.name.clone(),
                ..self.snapshot.empty_part(&self.versions[version].shape)
            };
            self.snapshot.copy_rows(slot, &rows, part, backfill).await?;
        }
        let Some(TableRows { selection, id_column }) = &missing.from_table else { return Ok(()) };
        if versions.is_empty() {
            return self.snapshot.copy(slot, selection, backfill).await;
        }
        let merged = Vec::from_iter(merged.iter().map(usize::to_string)).join(",");
        let rows = format!(
            "SELECT {} + row_number() OVER (ORDER BY place, waits, number), bytes, cells FROM ({} UNION ALL \
               SELECT w_place, true, 0, {CONTENT} FROM {TABLE} WHERE w_version = ANY ('{{{merged}}}') AND {condition}) merged",
            backfill.last_number(),
            placed_rows(source, selection, id_column)
        );
        self.snapshot.copy_rows(slot, &rows, self.snapshot.part(selection.table, 0), backfill).await
    }
}

fn are_alike(old: &[Column], new: &[Column]) -> bool {
    let outline = |column: &Column| (column.name.clone(), column.kind, column.details.base.clone());
    old.iter().map(outline).eq(new.iter().map(outline))
}

/// Returns a query for the rows that must come from the table, as `place, waits, number, bytes, cells`.
///
/// A row that also waits keeps its place among the waiting rows. A row from the gap has no place, so it goes
/// just before the next row of the table that waits. If the rows are ordered by a sequence number, "next" means
/// the next of the same entity, because those numbers order nothing else.
fn placed_rows(source: usize, selection: &Selection<'_>, id: &Identifier) -> String {
    let names = || selection.table.columns.iter().map(|column| &*column.name);
    let cell = |at: Option<usize>| at.map_or("NULL::text".to_owned(), |at| format!("cells[{}]", at + 1));
    format!(
        "SELECT coalesce(own_place, next_place) AS place, own_place IS NOT NULL AS waits, number, bytes, cells FROM ( \
           SELECT *, min(own_place) OVER (PARTITION BY {} ORDER BY number DESC) AS next_place FROM ({}) chosen \
           LEFT JOIN (SELECT w_id, min(w_place) AS own_place, bool_and(w_route = '{:?}') AS yields FROM {TABLE} \
             WHERE w_source = {source} GROUP BY w_id) waiting ON w_id = {}) placed \
         WHERE yields IS NOT FALSE",
        selection.entity_sql(|index| cell(Some(index))),
        selection.sql(0),
        Route::TableOrRescue,
        as_bytes(&cell(id.find(names())))
    )
}

fn as_bytes(text: &str) -> String {
    format!("coalesce(convert_to({text}, pg_client_encoding()), '')")
}

fn id_bytes(table: &Table, id: &Identifier) -> String {
    as_bytes(&column_text(table, id))
}

/// Returns a condition that holds for a row of `table` if no waiting row is published in its place.
pub fn comes_from_table(source: usize, table: &Table, id: &Identifier) -> String {
    format!(
        "NOT EXISTS (SELECT FROM {TABLE} WHERE w_source = {source} AND w_route <> '{:?}' AND w_id = {})",
        Route::TableOrRescue,
        id_bytes(table, id)
    )
}

/// Returns a condition that holds for a waiting row if the stream will not bring it, and the topics lack it.
pub fn needs_rescue() -> String {
    format!(
        "w_route <> '{:?}' AND NOT EXISTS (SELECT FROM pg_temp.outfall_published WHERE digest = w_digest)",
        Route::Stream
    )
}

/// Returns a condition that holds for a waiting row unless a row of `table` is published in its place.
/// `chosen` is the user's condition on the table's rows.
pub fn is_not_replaced(table: &Table, id: &Identifier, chosen: &str) -> String {
    format!(
        "NOT EXISTS (SELECT FROM {} WHERE w_route = '{:?}' AND {chosen} AND {} = w_id)",
        table.sql_from_item(),
        Route::TableOrRescue,
        id_bytes(table, id)
    )
}

/// Returns a condition that holds for a waiting row unless it is already stored as a dead letter.
/// Positions are compared without their first four characters, which are the generation.
pub fn is_not_dead_letter(slot: &str, table_oid: u32) -> String {
    format!(
        "NOT EXISTS (SELECT FROM outfall.dead_letters l WHERE slot = {} AND table_oid = {table_oid} AND l.id = w_id \
           AND substr(l.position, 5) = substr(w_position, 5))",
        literal(slot)
    )
}
