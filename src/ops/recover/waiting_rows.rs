//! The rows that wait in a slot or in a backfill, copied into a temporary table so that SQL can compare them
//! with their outbox, and merge the two.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use outfall_core::checkpoint::{Backfill, BackfillPart, TrackedTable};
use outfall_core::event::{Column, DeadLetter, Identifier, TableShape};
use outfall_core::fault::Fault;

use super::digests::{self, Fields};
use crate::backfill::work_table::{Selection, SnapshotSession, printed};
use crate::postgres::catalog::table::Table;
use crate::postgres::literal;
use crate::postgres::row::Row;

const DOING: &str = "compare the rows that wait in the slot with their table";
const TABLE: &str = "pg_temp.outfall_waiting";
const BUFFER_BYTES: usize = 1024 * 1024;
/// A waiting row as `bytes, cells`.
const CONTENT: &str = "(SELECT coalesce(sum(octet_length(cell)), 0) FROM unnest(w_cells) cell) AS bytes, \
                       ARRAY(SELECT convert_from(cell, pg_client_encoding()) FROM unnest(w_cells) cell) AS cells";

pub struct WaitingRows<'a> {
    view: &'a SnapshotSession,
    buffer: BytesMut,
    count: u64,
    /// A row's `version` is its place here. Each is a source with one shape of its table.
    versions: Vec<(usize, Arc<TableShape>)>,
}

/// How a waiting row gets to Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Stream,
    /// A repair copies it as it was committed.
    Rescue,
    /// A repair takes the table's version, since a person may have corrected it. A deleted row is rescued.
    TableOrRescue,
}

impl<'a> WaitingRows<'a> {
    pub async fn new(view: &'a SnapshotSession) -> Result<WaitingRows<'a>, Fault> {
        let sql = format!(
            "CREATE TEMPORARY TABLE {TABLE} (w_place bigint, w_position text, w_source int, w_version int, w_route text, \
               w_id bytea, w_digest bytea, w_cells bytea[]) ON COMMIT DROP"
        );
        view.session.query(DOING, &sql).await?;
        Ok(WaitingRows { view, buffer: BytesMut::new(), count: 0, versions: Vec::new() })
    }

    /// Rows must come in the order of their events. `stored` is the row as [`digests`] compares it with the topics.
    pub async fn add(
        &mut self,
        source: usize,
        route: Route,
        row: &DeadLetter,
        stored: Fields<'_>,
    ) -> Result<(), Fault> {
        let latest = self.versions.iter().rposition(|(known, _)| *known == source);
        let version = latest.filter(|at| self.versions[*at].1 == row.shape).unwrap_or_else(|| {
            self.versions.push((source, row.shape.clone()));
            self.versions.len() - 1
        });
        let cell = |cell: &Option<Vec<u8>>| {
            cell.as_ref().map_or("NULL".into(), |it| format!("\\\\\\\\x{}", hex::encode(it)))
        };
        let cells = Vec::from_iter(row.cells.iter().map(cell)).join(",");
        let id = hex::encode(row.id.as_deref().unwrap_or_default());
        self.count += 1;
        let line = format!(
            "{}\t{}\t{source}\t{version}\t{route:?}\t\\\\x{id}\t{}\t{{{cells}}}\n",
            self.count,
            row.position,
            digests::digest(stored)
        );
        self.buffer.put_slice(line.as_bytes());
        if self.buffer.len() >= BUFFER_BYTES {
            self.view.session.copy_in(DOING, TABLE, self.buffer.split().freeze()).await?;
        }
        Ok(())
    }

    pub async fn finish(&mut self) -> Result<(), Fault> {
        self.view.session.copy_in(DOING, TABLE, self.buffer.split().freeze()).await?;
        self.view.session.long_query(DOING, &format!("ANALYZE {TABLE}")).await.map(drop)
    }

    /// How many of the source's rows meet `condition`.
    pub async fn count(&self, source: usize, condition: &str) -> Result<u64, Fault> {
        let sql = format!("SELECT count(*) FROM {TABLE} WHERE w_source = {source} AND {condition}");
        Row::first_of(self.view.session.long_query(DOING, &sql).await?)?.get(0)
    }

    /// Adds to `backfill` the source's waiting rows that meet `condition`, in their order, and among them the rows
    /// of `from_table` that do not wait. `identity` is the source as it is now, and the identifier names its id column.
    pub async fn rescue(
        &self,
        slot: &str,
        (source, identity): (usize, &TrackedTable),
        condition: &str,
        from_table: Option<(&Selection<'_>, &Identifier)>,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        let mut versions =
            Vec::from_iter((0..self.versions.len()).filter(|at| self.versions[*at].0 == source));
        // One part has one set of columns, so rows from before a migration cannot be merged. They go first.
        let fits = |at: &usize| {
            from_table.is_some_and(|(rows, _)| are_alike(&self.versions[*at].1.columns, &rows.table.columns))
        };
        let merged = versions.split_off(versions.iter().rposition(|at| !fits(at)).map_or(0, |last| last + 1));
        for version in versions {
            let rows = format!(
                "SELECT {} + row_number() OVER (ORDER BY w_place), {CONTENT} FROM {TABLE} WHERE w_version = {version} AND {condition}",
                backfill.last_number()
            );
            let part = BackfillPart {
                table_oid: identity.oid,
                table: identity.name.clone(),
                ..self.view.part_of(&self.versions[version].1)
            };
            self.view.copy_rows(slot, &rows, part, backfill).await?;
        }
        let Some((selection, id)) = from_table else { return Ok(()) };
        if self.versions.iter().all(|(of, _)| *of != source) {
            return self.view.copy(slot, selection, backfill).await;
        }
        let merged = Vec::from_iter(merged.iter().map(usize::to_string)).join(",");
        let rows = format!(
            "SELECT {} + row_number() OVER (ORDER BY place, waits, number), bytes, cells FROM ({} UNION ALL \
               SELECT w_place, true, 0, {CONTENT} FROM {TABLE} WHERE w_version = ANY ('{{{merged}}}') AND {condition}) merged",
            backfill.last_number(),
            placed_rows(source, selection, id)
        );
        self.view.copy_rows(slot, &rows, self.view.part(selection.table, 0), backfill).await
    }
}

fn are_alike(old: &[Column], new: &[Column]) -> bool {
    let outline = |column: &Column| (column.name.clone(), column.kind, column.details.base.clone());
    old.iter().map(outline).eq(new.iter().map(outline))
}

/// Yields `place, waits, number, bytes, cells` for the rows that must come from the table. A row of the gap goes
/// just before the next row of the table that waits. Sequence numbers order only the rows of one entity.
fn placed_rows(source: usize, selection: &Selection<'_>, id: &Identifier) -> String {
    let names = || selection.table.columns.iter().map(|column| &*column.name);
    let cell = |at: Option<usize>| at.map_or("NULL::text".to_owned(), |at| format!("cells[{}]", at + 1));
    let entity = selection.sequence.iter().flat_map(|(_, entity)| entity);
    let entity = entity.map(|column| cell(names().position(|name| name == column)));
    format!(
        "SELECT coalesce(own_place, next_place) AS place, own_place IS NOT NULL AS waits, number, bytes, cells FROM ( \
           SELECT *, min(own_place) OVER (PARTITION BY {} ORDER BY number DESC) AS next_place FROM ({}) chosen \
           LEFT JOIN (SELECT w_id, min(w_place) AS own_place, bool_and(w_route = '{:?}') AS yields FROM {TABLE} \
             WHERE w_source = {source} GROUP BY w_id) waiting ON w_id = {}) placed \
         WHERE yields IS NOT FALSE",
        Vec::from_iter(entity.chain([cell(None)])).join(", "),
        selection.sql(0),
        Route::TableOrRescue,
        as_bytes(&cell(id.find(names())))
    )
}

fn as_bytes(text: &str) -> String {
    format!("coalesce(convert_to({text}, pg_client_encoding()), '')")
}

fn id_bytes(table: &Table, id: &Identifier) -> String {
    as_bytes(&printed(table.column(id).map_or(&id.text, |column| &column.name)))
}

/// A condition on the rows of `table`: no waiting row takes its place.
pub fn comes_from_table(source: usize, table: &Table, id: &Identifier) -> String {
    format!(
        "NOT EXISTS (SELECT FROM {TABLE} WHERE w_source = {source} AND w_route <> '{:?}' AND w_id = {})",
        Route::TableOrRescue,
        id_bytes(table, id)
    )
}

/// A condition on waiting rows: the stream will not bring it, and the topics lack it.
pub fn needs_rescue() -> String {
    format!(
        "w_route <> '{:?}' AND NOT EXISTS (SELECT FROM pg_temp.outfall_published WHERE digest = w_digest)",
        Route::Stream
    )
}

/// A condition on waiting rows: no row of `table` that meets `chosen` takes its place.
pub fn is_not_replaced(table: &Table, id: &Identifier, chosen: &str) -> String {
    format!(
        "NOT EXISTS (SELECT FROM {} WHERE w_route = '{:?}' AND {chosen} AND {} = w_id)",
        table.sql_from_item(),
        Route::TableOrRescue,
        id_bytes(table, id)
    )
}

/// A condition on waiting rows: it is no dead letter that stays.
pub fn is_no_letter(slot: &str, table_oid: u32) -> String {
    format!(
        "NOT EXISTS (SELECT FROM outfall.dead_letters l WHERE slot = {} AND table_oid = {table_oid} AND l.id = w_id \
           AND substr(l.position, 5) = substr(w_position, 5))",
        literal(slot)
    )
}
