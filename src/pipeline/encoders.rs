//! Builds the encoder for one version of a table from the connector's settings, and the faults for rows that
//! cannot be encoded at all.

use std::sync::Arc;

use outfall_core::capture::{
    BadRow, ChangeEncoder, FilterMismatch, OutboxEncoder, TableConfig, TableMismatch, TableVersion,
};
use outfall_core::checkpoint::SlotIdentity;
use outfall_core::description::{self, TableDefinition, TableDescription};
use outfall_core::event::{Column, ColumnHistory, Position, TableName, TableShape, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{format_bytes, quoted};

use crate::backfill::snapshot::window::ColumnLayout;
use crate::config::{Connector, Source};

const RAISE_LIMIT: &str =
    "Raise \"message.max.bytes\" in [kafka.properties], and the topic's max.message.bytes.";

/// Describes a table's columns and its key, for comparing a snapshot's rows with streamed changes.
pub fn column_layout(columns: &[Column], row_key: &[String]) -> Arc<ColumnLayout> {
    ColumnLayout::new(columns.iter().map(|column| column.name.clone()).collect(), row_key)
}

/// Builds the encoder for one version of an ordinary table. `source` is the source's index in the connector.
pub fn change_encoder(
    connector: &Connector,
    source: usize,
    version: &TableVersion,
    database: &SlotIdentity,
) -> Result<ChangeEncoder, Fault> {
    let table = &version.shape.table;
    let section = section(connector, source, table)?;
    ChangeEncoder::new(source, section, &connector.routing, version, &database.database)
        .map(|encoder| encoder.written_by(connector.id(database)))
        .map_err(|mismatch| mismatch_fault(table, mismatch))
}

/// Describes the rows of an ordinary table as a query sees them now.
///
/// Without the table's `description`, a protected column that has been renamed counts as published. So pass `None` only
/// if no row will be read.
pub fn present_version(
    connector: &Connector,
    source: usize,
    definition: &TableDefinition,
    description: Option<&TableDescription>,
) -> Result<TableVersion, Fault> {
    let section = section(connector, source, &definition.name)?;
    Ok(description::present_version(connector, section, definition, description))
}

/// Builds the encoder for [`present_version`].
pub fn present_encoder(
    connector: &Connector,
    source: usize,
    definition: &TableDefinition,
    description: Option<&TableDescription>,
    database: &SlotIdentity,
) -> Result<ChangeEncoder, Fault> {
    change_encoder(connector, source, &present_version(connector, source, definition, description)?, database)
}

fn section<'a>(connector: &'a Connector, source: usize, table: &TableName) -> Result<&'a TableConfig, Fault> {
    match connector.source(source) {
        Source::Table(section) => Ok(section),
        _ => {
            Err(Fault::new(Code::Table, format!("{table} is no longer a [[table]]"), "Put its section back."))
        }
    }
}

pub(super) fn mismatch_fault(table: &TableName, mismatch: TableMismatch) -> Fault {
    match mismatch {
        TableMismatch::Missing(missing) => {
            let column = quoted(&missing.column.text);
            Fault::new(
                Code::Table,
                format!("Postgres streams no column {column} of {table}, which `{}` names", missing.setting),
                "Name a column that the table has, that it had when the change was made, and that is not generated.",
            )
        }
        TableMismatch::ExcludedKey(column) => Fault::new(
            Code::Table,
            format!("the column {} of {table} is left out, and is part of the records' key", quoted(column)),
            "Set another `key`, or allow the column in the key with `excluded_key = \"keep\"`.",
        ),
        TableMismatch::ExcludedKeyBesideMasks(column) => Fault::new(
            Code::Table,
            format!(
                "the column {} of {table} is left out, and is part of the records' key, in a section that has masks",
                quoted(column)
            ),
            "Set another `key`. Or mask the column with `hash` in place of leaving it out, and set `excluded_key = \"keep\"`. \
             If you have just done that, run with the earlier connector file until it has caught up.",
        ),
        TableMismatch::HashedKey(column) => Fault::new(
            Code::Table,
            format!("the column {} of {table} is masked, and is part of the records' key", quoted(column)),
            "Set another `key`, or put the column's hash in the key with `excluded_key = \"keep\"`.",
        ),
        TableMismatch::CollidingKey(column) => Fault::new(
            Code::Table,
            format!(
                "the column {} of {table} is part of the records' key, and its mask would give different rows the same key",
                quoted(column)
            ),
            "Set another `key`. Or mask the column with `hash`, and set `excluded_key = \"keep\"`.",
        ),
        TableMismatch::MaskedMetadata(column) => Fault::new(
            Code::Table,
            format!(
                "the column {} of {table} is masked, and `metadata` would put it in the headers",
                quoted(column)
            ),
            "Set `metadata = false`, or name another column.",
        ),
        TableMismatch::Filter(FilterMismatch::Missing(column)) => Fault::new(
            Code::Table,
            format!("Postgres streams no column {} of {table}, which `where` names", quoted(&column.text)),
            "Name a column that the table has, and that is not generated. If the column was added with a default, \
             run with the earlier connector file until the changes from before that are published.",
        ),
        TableMismatch::Filter(FilterMismatch::Unsupported { column, why }) => Fault::new(
            Code::Table,
            format!("`where` cannot be evaluated on {table}: the column {} {why}", quoted(column)),
            "Correct `where`. If the column's type has changed, run with a filter that fits the earlier type until the \
             changes from before that are published.",
        ),
        TableMismatch::Schema(why) => Fault::new(
            Code::Table,
            format!("{table} has no usable schema, because {why}"),
            "Leave one of them out with `except_columns`, or set `field_names = \"avro-unicode\"`, which keeps names apart.",
        ),
        TableMismatch::Transform(why) => Fault::new(
            Code::Table,
            format!("no row of {table} can be published: {why}"),
            "Correct that step in `transforms`. If a field that it hides was renamed or added, list both of its names there, and \
             set `missing_fields = \"ignore\"` until the connector has caught up.",
        ),
        TableMismatch::SkippedStep { step, other_name } => Fault::new(
            Code::Table,
            format!(
                "the transform {step} keeps data of {other_name} out of Kafka, and its condition does not hold for {table}, \
                 which may have the same data after a rename or a change of partitions"
            ),
            "To keep that data out, make the condition hold for both topics, in each step that has it. To publish the data, \
             give the table a section without that step, or make the condition hold for neither topic.",
        ),
        TableMismatch::Topic(rule) => Fault::new(
            Code::Topic,
            format!("{table} has no legal topic: {rule}"),
            "Set `topic` in its [[table]] section.",
        ),
    }
}

/// Builds the encoder of an outbox. With `history`, the settings may name columns that were renamed or added after
/// the table had this `shape`.
pub fn outbox_encoder(
    connector: &Connector,
    source: usize,
    shape: &TableShape,
    history: Option<&ColumnHistory>,
) -> Result<OutboxEncoder, BadRow> {
    let outbox = connector.sources().nth(source).and_then(Source::outbox);
    let outbox =
        outbox.ok_or_else(|| BadRow("its table is no longer an outbox of the connector file".into()))?;
    OutboxEncoder::with_history(source, outbox, &connector.routing, shape, history)
        .map(|encoder| encoder.with_contracts(connector.live_contracts.for_encoder()))
        .map(|encoder| match connector.schema_ids() {
            Some(ids) => encoder.with_schema_ids(ids),
            None => encoder,
        })
        .map_err(|missing| {
            BadRow(format!(
                "at that time the table had no column {}, which `{}` names",
                quoted(&missing[0].column.text),
                missing[0].setting
            ))
        })
}

/// The fault for a row whose version of the outbox has no encoder. `bad_row` is the error from [`outbox_encoder`].
pub fn no_encoder_fault(bad_row: &BadRow, table: &TableName, position: Position) -> Fault {
    let fix = format!(
        "Run the connector with settings that fit the table as it was, until it has passed these rows. \
         Or publish them as the table has them now, with `outfall recover {} --from-table`.",
        Fault::FILE
    );
    // The row's topic and key are unknown, so it cannot become a dead letter, and the fix must not suggest that.
    Fault { fix: fix.clone(), ..bad_row.fault(table, None, position, &fix) }
}

/// The fault for an outbox row of `bytes` bytes, of which only a part was read.
pub fn row_too_large(encoder: &OutboxEncoder, row: &[Value<'_>], position: Position, bytes: usize) -> Fault {
    encoder.fault_with_fix(&BadRow(oversize(bytes)), row, position, RAISE_LIMIT)
}

/// The fault for a change to an ordinary table of `bytes` bytes, of which only a part was read.
pub fn change_too_large(
    encoder: &ChangeEncoder,
    row: &[Value<'_>],
    position: Position,
    bytes: usize,
) -> Fault {
    encoder.fault(row, &oversize(bytes), position, RAISE_LIMIT)
}

fn oversize(bytes: usize) -> String {
    format!("at {} it is larger than Outfall reads", format_bytes(bytes as u64))
}
