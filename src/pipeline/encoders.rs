//! Builds the encoder for one version of a table, from the connector's settings.

use std::sync::Arc;

use outfall_core::capture::{BadRow, ChangeEncoder, OutboxEncoder, TableMismatch};
use outfall_core::event::{Column, ColumnHistory, Position, TableName, TableShape, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{format_bytes, quoted};

use crate::backfill::snapshot::window::ColumnLayout;
use crate::config::{Connector, Source};

pub fn column_layout(columns: &[Column], row_key: &[String]) -> Arc<ColumnLayout> {
    ColumnLayout::new(columns.iter().map(|column| column.name.clone()).collect(), row_key)
}

/// `key` is the table's own.
pub fn change_encoder(
    connector: &Connector,
    source: usize,
    shape: &TableShape,
    key: &[String],
    database: &str,
) -> Result<ChangeEncoder, Fault> {
    let (Source::Table(captured), table) = (connector.source(source), &shape.table) else {
        return Err(Fault::new(
            Code::Table,
            format!("{} is no longer a [[table]]", shape.table),
            "Put its section back.",
        ));
    };
    ChangeEncoder::new(source, captured, &connector.routing, shape, key, database).map_err(|misfit| match misfit {
        TableMismatch::Missing(missing) => Fault::new(
            Code::Table,
            format!("Postgres streams no column {} of {table}, which `{}` names", quoted(&missing.column.text), missing.setting),
            "Name a column that the table has, that it had when the change was made, and that is not generated.",
        ),
        TableMismatch::ExcludedKey(column) => Fault::new(
            Code::Table,
            format!("the column {} of {table} is left out, and is part of the records' key", quoted(column)),
            "Set another `key`, or allow it there with `excluded_key = \"keep\"`.",
        ),
        TableMismatch::Topic(rule) => Fault::new(Code::Topic, format!("{table} has no legal topic: {rule}"), "Set `topic` in its [[table]] section."),
    })
}

pub fn outbox_encoder(
    connector: &Connector,
    source: usize,
    shape: &TableShape,
    lineage: Option<&ColumnHistory>,
) -> Result<OutboxEncoder, BadRow> {
    let outbox = connector.sources().nth(source).and_then(Source::outbox);
    let outbox =
        outbox.ok_or_else(|| BadRow("its table is no longer an outbox of the connector file".into()))?;
    OutboxEncoder::with_history(source, outbox, &connector.routing, shape, lineage)
        .map(|binding| binding.with_contracts(connector.contracts.for_encoder()))
        .map_err(|missing| {
            BadRow(format!(
                "at that time the table had no column {}, which `{}` names",
                quoted(&missing[0].column.text),
                missing[0].setting
            ))
        })
}

pub fn unbound(bad: &BadRow, table: &TableName, position: Position) -> Fault {
    let fix = format!(
        "Run the connector with settings that fit the table as it was, until it has passed these rows. \
         Or publish them as the table has them now, with `outfall recover {} --from-table`.",
        Fault::FILE
    );
    // Without its columns it has no entity, so it cannot be set aside.
    Fault { fix: fix.clone(), ..bad.fault(table, None, position, &fix) }
}

pub fn too_large(binding: &OutboxEncoder, row: &[Value<'_>], position: Position, bytes: usize) -> Fault {
    binding.fault_with_fix(&BadRow(oversize(bytes)), row, position, RAISE_LIMIT)
}

pub fn too_large_a_change(table: &TableName, position: Position, bytes: usize) -> Fault {
    ChangeEncoder::fault(table, &oversize(bytes), position, RAISE_LIMIT)
}

const RAISE_LIMIT: &str =
    "Raise \"message.max.bytes\" in [kafka.properties], and the topic's max.message.bytes.";

fn oversize(bytes: usize) -> String {
    format!("at {} it is larger than Outfall reads", format_bytes(bytes as u64))
}
