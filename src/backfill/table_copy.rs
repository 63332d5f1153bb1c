//! Copies the rows of an ordinary table to the work table, and builds the encoder for the copies.
//!
//! The work table must not hold what the records would not show. So the rows of a table with a mask or a row filter pass
//! through Outfall, which stores only the admitted rows, with their masks applied. Postgres never sees a salt.
//!
//! Debezium's masks are the exception. The record's key may need the unmasked value, so they apply only when a copy is published.

use outfall_core::capture::{ChangeEncoder, Mask, Masker, TableConfig, TableVersion, Treatment};
use outfall_core::checkpoint::{AppliedMasking, Backfill, BackfillPart, Checkpoint};
use outfall_core::description::TableDescription;
use outfall_core::event::{Position, Value};
use outfall_core::fault::{Code, Fault};

use super::conditions;
use super::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::pipeline::{self, change_encoder, present_version};
use crate::postgres::catalog::publication;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, literal};

/// Masked rows are stored as soon as they take this much memory.
const MAX_PENDING_BYTES: usize = 4 << 20;

/// An ordinary table with only the columns that its encoder reads.
pub struct TableCopy {
    pub table: Table,
    version: TableVersion,
    pub encoder: ChangeEncoder,
}

impl TableCopy {
    pub fn new(
        connector: &Connector,
        (source, table): (usize, &Table),
        checkpoint: &Checkpoint,
    ) -> Result<TableCopy, Fault> {
        let description = checkpoint.descriptions.get(&table.oid).map(|description| &**description);
        let encoder_of = |version: &_| change_encoder(connector, source, version, &checkpoint.source);
        let mut version = present_version(connector, source, &table.definition, description)?;
        let whole_encoder = encoder_of(&version)?;
        version.retain_columns(|name| whole_encoder.uses_column(name));
        let mut table = table.clone();
        table.columns = version.shape.columns.clone();
        Ok(TableCopy { table, encoder: encoder_of(&version)?, version })
    }

    /// Selects the rows that the publication and `backfill_where` admit.
    pub async fn selection(
        &self,
        connector: &Connector,
        section: &TableConfig,
        snapshot: &SnapshotSession,
    ) -> Result<Selection<'_>, Fault> {
        let row_filter =
            publication::row_filter(&snapshot.session, &connector.postgres, self.table.oid).await?;
        let condition = conditions::or_true(section.backfill_where.as_deref());
        Ok(Selection::unordered(&self.table, format!("{row_filter} AND {condition}")))
    }

    /// Copies the rows into the work table, and adds a part for them to `backfill` if there are any.
    pub async fn store(
        &self,
        connector: &Connector,
        section: &TableConfig,
        snapshot: &SnapshotSession,
        checkpoint: &mut Checkpoint,
    ) -> Result<(), Fault> {
        let slot = &connector.postgres.slot;
        let selection = self.selection(connector, section, snapshot).await?;
        let has_mask =
            self.version.treatments.iter().any(|treatment| matches!(treatment, Treatment::Mask(_)));
        if !has_mask && section.filter.is_none() {
            return snapshot.copy(slot, &selection, &mut checkpoint.backfill).await;
        }

        let stored_columns = self.stored_columns();
        let part = self.empty_part(snapshot, section, &stored_columns, &checkpoint.backfill);
        snapshot.delete_abandoned_copies(slot, &checkpoint.backfill).await?;
        // The snapshot's session is busy with reading. A copy that no checkpoint comes to name is deleted by the next start.
        let session = snapshot.session.connect_again().await?;
        let mut writer = PartWriter { session, slot, part, cells: Vec::new(), bytes: 0 };
        let max_row_bytes = connector.max_row_bytes(checkpoint);
        let mut rows = snapshot.rows(&selection, checkpoint.backfill.last_number(), max_row_bytes).await?;
        while let Some(row) = rows.next().await? {
            let row = row.cells()?;
            let position = Position {
                generation: checkpoint.generation,
                commit_lsn: checkpoint.lsn,
                index: row.number,
                ..Position::default()
            };
            if row.bytes > max_row_bytes {
                return Err(pipeline::change_too_large(&self.encoder, &row.values, position, row.bytes));
            }
            if self.encoder.admits(&row.values, position)? {
                writer.add(&row.values, &stored_columns).await?;
            }
        }
        writer.flush().await?;
        if writer.part.last_number > checkpoint.backfill.last_number() {
            checkpoint.backfill.parts.push(writer.part);
        }
        Ok(())
    }

    /// A column that only the filter reads is not stored.
    fn stored_columns(&self) -> Vec<StoredColumn> {
        let mut stored = Vec::new();
        for (index, (column, treatment)) in
            self.table.columns.iter().zip(&self.version.treatments).enumerate()
        {
            if self.encoder.publishes_column(&column.name) {
                let masker = if let Treatment::Mask(mask) = treatment { Masker::new(mask) } else { None };
                stored.push(StoredColumn { index, masker });
            }
        }
        stored
    }

    fn empty_part(
        &self,
        snapshot: &SnapshotSession,
        section: &TableConfig,
        stored_columns: &[StoredColumn],
        backfill: &Backfill,
    ) -> BackfillPart {
        let column_of = |stored: &StoredColumn| self.table.columns[stored.index].clone();
        let masked = stored_columns.iter().filter(|stored| stored.masker.is_some());
        let masked_columns = masked.map(|stored| column_of(stored).name).collect();
        BackfillPart {
            columns: stored_columns.iter().map(column_of).collect(),
            masking: Some(AppliedMasking { masked_columns, content_digest: section.content_digest() }),
            ..snapshot.part(&self.table, backfill.last_number())
        }
    }
}

struct StoredColumn {
    /// The column's index in the rows that are read.
    index: usize,
    masker: Option<Masker>,
}

/// Appends rows to one part in the work table.
struct PartWriter<'a> {
    session: Session,
    slot: &'a str,
    /// Its `last_number` is that of the last row that has been stored.
    part: BackfillPart,
    /// The cells of the rows that have not been stored yet, row after row.
    cells: Vec<Option<Vec<u8>>>,
    bytes: usize,
}

impl PartWriter<'_> {
    /// A row without columns gets one NULL, so that it can be counted.
    fn cells_per_row(&self) -> usize {
        self.part.columns.len().max(1)
    }

    async fn add(&mut self, row: &[Value<'_>], columns: &[StoredColumn]) -> Result<(), Fault> {
        let end = self.cells.len() + self.cells_per_row();
        let mut buffer = [0; _];
        for StoredColumn { index, masker } in columns {
            let raw = row.get(*index).copied().unwrap_or(Value::Null);
            let value = masker.as_ref().map_or(raw, |masker| masker.apply(raw, &mut buffer));
            let cell = if let Value::Text(text) = value { Some(text.to_vec()) } else { None };
            self.bytes += cell.as_ref().map_or(0, Vec::len);
            self.cells.push(cell);
        }
        self.cells.resize(end, None);
        if self.bytes + size_of_val(&self.cells[..]) >= MAX_PENDING_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        let width = self.cells_per_row();
        let sql = format!(
            "INSERT INTO outfall.backfill \
             SELECT {slot}, '{lsn}', {last_number} + 1 + (place - 1) / {width}, coalesce(sum(octet_length(cell)), 0), \
               array_agg(convert_from(cell, pg_client_encoding()) ORDER BY place) \
             FROM unnest($1::bytea[]) WITH ORDINALITY cells(cell, place) GROUP BY (place - 1) / {width}",
            slot = literal(self.slot),
            lsn = self.part.snapshot_lsn,
            last_number = self.part.last_number,
        );
        let doing = format!("copy the rows of {} for the backfill", self.part.table);
        self.session.bound_query(&doing, &sql, &[&self.cells]).await?;
        self.part.last_number += (self.cells.len() / width) as u64;
        self.cells.clear();
        self.bytes = 0;
        Ok(())
    }
}

/// Builds the encoder for the rows of `part`. The connector file may have been edited since they were copied.
pub fn part_encoder(
    connector: &Connector,
    (source, section): (usize, &TableConfig),
    part: &BackfillPart,
    checkpoint: &Checkpoint,
) -> Result<ChangeEncoder, Fault> {
    if part.masking.as_ref().is_some_and(|masking| masking.content_digest != section.content_digest()) {
        return Err(Fault::new(
            Code::Table,
            format!(
                "`mask`, `where` or `transforms` has changed since the old rows of {} were copied with them",
                part.table
            ),
            "Put back the earlier `mask`, `where` and `transforms` until the backfill has ended. `except_columns` takes effect at once.",
        ));
    }
    let description = checkpoint.descriptions.get(&part.table_oid).map(|description| &**description);
    let readings = description.iter().flat_map(|description| &description.readings);
    let known_versions = readings
        .map(|reading| present_version(connector, source, &reading.definition, description))
        .collect::<Result<Vec<_>, _>>()?;
    let treatment = |column: &str| {
        // The description knows the columns that are protected because of an earlier name.
        let described =
            known_versions.iter().filter_map(|known| Some(known.treatments[known.index_of(column)?].clone()));
        let by_name = section.treatment(std::slice::from_ref(&part.table), column);
        let is_masked =
            part.masking.iter().any(|masking| masking.masked_columns.iter().any(|name| name == column));
        let applied = is_masked.then_some(Treatment::Mask(Mask::AlreadyApplied));
        Treatment::strictest(applied.into_iter().chain([by_name]).chain(described))
    };
    let version = TableVersion {
        context_column: description
            .and_then(TableDescription::latest)
            .and_then(|now| now.context_column.clone()),
        table_names: description.into_iter().flat_map(TableDescription::names).cloned().collect(),
        is_already_filtered: part.masking.is_some(),
        ..TableVersion::of_shape(part.shape(), &part.key, treatment)
    };
    change_encoder(connector, source, &version, &checkpoint.source)
}

/// Whether each column of the table's own key is published as it is, so that a checkpoint may hold its value.
pub fn reveals_row_key(encoder: &ChangeEncoder, table: &Table) -> bool {
    table.row_key.iter().all(|name| encoder.reveals_column(name))
}
