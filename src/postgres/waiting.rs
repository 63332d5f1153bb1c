//! The rows that wait in a slot, copied into a temporary table so that SQL can compare them with their outbox.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};

use super::backfill::{View, printed};
use super::digests::{self, Fields};
use super::row::{Row, literal};
use super::table::Table;
use crate::event::{Backfill, Fault, Identifier, Letter, Shape};

const DOING: &str = "compare the rows that wait in the slot with their table";
const TABLE: &str = "pg_temp.outfall_waiting";
const BUFFER_BYTES: usize = 1024 * 1024;

pub struct WaitingRows<'a> {
    view: &'a View,
    buffer: BytesMut,
    /// A row's `version` is its place here. Each is a source with one shape of its table.
    versions: Vec<(usize, Arc<Shape>)>,
}

impl<'a> WaitingRows<'a> {
    pub async fn new(view: &'a View) -> Result<WaitingRows<'a>, Fault> {
        let sql = format!(
            "CREATE TEMPORARY TABLE {TABLE} (w_position text COLLATE \"C\", w_source int, w_version int, w_id bytea, \
               w_digest bytea, w_cells bytea[]) ON COMMIT DROP"
        );
        view.session.query(DOING, &sql).await?;
        Ok(WaitingRows { view, buffer: BytesMut::new(), versions: Vec::new() })
    }

    /// `stored` is the row as [`digests`] compares it with the topics.
    pub async fn add(&mut self, source: usize, row: &Letter, stored: Fields<'_>) -> Result<(), Fault> {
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
        let line = format!(
            "{}\t{source}\t{version}\t\\\\x{id}\t{}\t{{{cells}}}\n",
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
        Row::only(self.view.session.long_query(DOING, &sql).await?)?.get(0)
    }

    /// Adds the source's rows that meet `condition` to `backfill`, in the order of their commits.
    pub async fn rescue(
        &self,
        slot: &str,
        source: usize,
        condition: &str,
        backfill: &mut Backfill,
    ) -> Result<(), Fault> {
        for (version, (_, shape)) in self.versions.iter().enumerate().filter(|(_, (of, _))| *of == source) {
            let rows = format!(
                "SELECT {} + row_number() OVER (ORDER BY w_position), (SELECT coalesce(sum(octet_length(cell)), 0) FROM unnest(w_cells) cell), \
                   ARRAY(SELECT convert_from(cell, pg_client_encoding()) FROM unnest(w_cells) cell) \
                 FROM {TABLE} WHERE w_version = {version} AND {condition}",
                backfill.last_number()
            );
            self.view.copy_rows(slot, &rows, self.view.part_of(shape), backfill).await?;
        }
        Ok(())
    }
}

fn id_bytes(table: &Table, id: &Identifier) -> String {
    let column = table.column(id).map_or(&id.text, |column| &column.name);
    format!("coalesce(convert_to({}, pg_client_encoding()), '')", printed(column))
}

/// A condition on the rows of `table`: the stream will not bring it.
pub fn is_not_waiting(source: usize, table: &Table, id: &Identifier) -> String {
    format!("NOT EXISTS (SELECT FROM {TABLE} WHERE w_source = {source} AND w_id = {})", id_bytes(table, id))
}

/// A condition on waiting rows: no row of `table` that meets `chosen` has its id.
pub fn is_not_in_table(table: &Table, id: &Identifier, chosen: &str) -> String {
    format!("NOT EXISTS (SELECT FROM {} WHERE {chosen} AND {} = w_id)", table.own_rows(), id_bytes(table, id))
}

/// A condition on waiting rows: the topics lack it.
pub const IS_UNPUBLISHED: &str = "NOT EXISTS (SELECT FROM pg_temp.outfall_published WHERE digest = w_digest)";

/// A condition on waiting rows: it is no dead letter that stays.
pub fn is_no_letter(slot: &str, table_oid: u32) -> String {
    format!(
        "NOT EXISTS (SELECT FROM outfall.dead_letters l WHERE slot = {} AND table_oid = {table_oid} AND l.id = w_id \
           AND substr(l.position, 5) = substr(w_position, 5))",
        literal(slot)
    )
}
