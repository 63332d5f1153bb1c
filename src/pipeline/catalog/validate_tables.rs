//! Checks a section's settings against its table, as the catalog has it.

use outfall_core::capture::{MissingColumn, OutboxEncoder, TableConfig, TableMismatch};
use outfall_core::event::{Identifier, Operation, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};

use super::validate_filter;
use crate::backfill::batches::PHYSICAL_ORDER;
use crate::config::{Connector, Source};
use crate::pipeline::encoders::{mismatch_fault, present_encoder};
use crate::postgres::Session;
use crate::postgres::catalog::publication;
use crate::postgres::catalog::table::Table;

/// An optional setting of an outbox, such as `sequence`, and whether the table has the column for it.
pub struct OptionalColumn {
    pub setting: &'static str,
    pub exists: bool,
}

/// Returns everything that keeps the source with this index from publishing `table`. `is_root_chosen` is the result of
/// [`is_root_chosen`].
pub fn problems(connector: &Connector, source: usize, table: &Table, is_root_chosen: bool) -> Vec<Fault> {
    let section = connector.source(source);
    let mut problems = table.problems(section.outbox().is_some());
    match section {
        Source::Table(table_config) => {
            problems.extend(ordinary_table_problem(connector, source, table_config, table, is_root_chosen))
        }
        _ => problems.extend(column_problems(connector, source, table)),
    }
    problems
}

/// Whether the user's own publication already sends partitioned tables under their own names. It is looked up only if
/// a section has `partitioned = "refuse"`.
pub async fn is_root_chosen(session: &Session, connector: &Connector) -> Result<bool, Fault> {
    if !connector.table_sections().any(|section| section.refuses_partitioned) {
        return Ok(false);
    }
    publication::is_external_and_via_root(session, &connector.postgres.table_publication).await
}

/// Returns a fault for each column that an outbox's section names, and that cannot be read from its table.
pub fn column_problems(connector: &Connector, source: usize, table: &Table) -> Vec<Fault> {
    let missing = missing_columns(connector, source, table);
    let faults = missing.iter().map(|missing| no_such_column(table, missing));
    faults.chain(outbox_filter_problem(connector, source, table)).collect()
}

fn outbox_filter_problem(connector: &Connector, source: usize, table: &Table) -> Option<Fault> {
    let outbox = &connector.outboxes[source];
    let filter = outbox.filter.as_ref()?;
    let encoder = OutboxEncoder::new(source, outbox, &connector.routing, &table.shape()).ok()?;
    match encoder.into_filter_mismatch() {
        Some(mismatch) => Some(mismatch_fault(&table.name, TableMismatch::Filter(mismatch))),
        None => validate_filter::column_problem(Some(filter), &table.definition),
    }
}

pub fn optional_columns(connector: &Connector, source: usize, table: &Table) -> Vec<OptionalColumn> {
    let outbox = &connector.outboxes[source];
    let Ok(encoder) = OutboxEncoder::new(source, outbox, &connector.routing, &table.shape()) else {
        return Vec::new();
    };
    encoder.optional_columns(outbox).map(|(setting, exists)| OptionalColumn { setting, exists }).collect()
}

/// Returns the fault for an optional column that the table has lost, and that the connector file does not name.
pub fn vanished_column(table: &TableName, setting: &str) -> Fault {
    let loss = if setting == "metadata" { "routing keys".to_owned() } else { format!("`{setting}` headers") };
    Fault::new(
        Code::Table,
        format!("{table} no longer has its column for `{setting}`, so its events would lose their {loss}"),
        format!(
            "In its [[outbox]] section, set `{setting}` to the column's new name. If it is gone for good, set `{setting} = false`. \
             If another column has taken its place, run with the earlier file until the rows from before that are published."
        ),
    )
}

/// Returns the first problem of an ordinary table.
fn ordinary_table_problem(
    connector: &Connector,
    source: usize,
    table_config: &TableConfig,
    table: &Table,
    is_root_chosen: bool,
) -> Option<Fault> {
    let name = &table.name;
    let encoder = match present_encoder(connector, source, &table.definition, None, &Default::default()) {
        Ok(encoder) => encoder,
        Err(fault) => return Some(fault),
    };
    // A pattern may match any table, so such a table stops the connector only at a bad row.
    if let Some(obstacle) = encoder.dead_letter_obstacle()
        && table_config.keeps_bad_rows
        && table_config.target.selector.is_none()
    {
        let cause = format!("{name} cannot have `on_error = \"dead-letter\"`, because {obstacle}");
        return Some(Fault::new(Code::Table, cause, "Remove `on_error` from its [[table]] section."));
    }
    if let Some(fault) = validate_filter::column_problem(table_config.filter.as_ref(), &table.definition) {
        return Some(fault);
    }
    if let Some(fault) =
        validate_filter::problem_without_full_identity(table_config, &table.definition, &encoder)
        && !table.identity.is_full
    {
        return Some(fault);
    }
    if table_config.refuses_partitioned && table.is_partitioned && !is_root_chosen {
        let cause = format!(
            "{name} is partitioned, and would go to one topic where Debezium gives each partition its own"
        );
        let fix = "For one topic, set publish.via.partition.root=true, or remove `partitioned`. Or capture its partitions alone.";
        return Some(Fault::new(Code::Table, cause, fix));
    }
    // An update or a delete needs the old value of each key column. The WAL has only those of the replica identity.
    let needs_old_key = [Operation::Update, Operation::Delete]
        .iter()
        .any(|operation| table_config.operations.contains(operation));
    let is_in_identity = |column: &str| table.row_key.iter().any(|identity_column| identity_column == column);
    let column = encoder.key_columns().find(|column| !is_in_identity(column))?;
    if !needs_old_key || table.identity.is_full {
        return None;
    }
    let cause = format!(
        "the key of {name} has the column {}, and the WAL does not keep its old value when a row is updated or deleted",
        quoted(column)
    );
    let fix = format!(
        "Run ALTER TABLE {name} REPLICA IDENTITY FULL; for the table and any partitions. Or remove `key`."
    );
    Some(Fault::new(Code::Table, cause, fix))
}

fn missing_columns(connector: &Connector, index: usize, table: &Table) -> Vec<MissingColumn> {
    let outbox = &connector.outboxes[index];
    let mut missing =
        OutboxEncoder::new(index, outbox, &connector.routing, &table.shape()).err().unwrap_or_default();
    // The stream has no generated columns, so a generated metadata column would silently lose every routing key.
    if let Some(column) =
        outbox.metadata.as_ref().filter(|column| !column.required && is_generated(table, &column.name))
    {
        missing.push(MissingColumn { setting: "metadata".into(), column: column.name.clone() });
    }
    if let Some(column) = outbox
        .backfill_order
        .as_ref()
        .filter(|column| table.column(column).is_none() && column.text != PHYSICAL_ORDER)
    {
        missing.push(MissingColumn { setting: "backfill_order".into(), column: column.clone() });
    }
    missing
}

fn is_generated(table: &Table, column: &Identifier) -> bool {
    column.find(table.generated_columns.iter().map(|name| &**name)).is_some()
}

fn no_such_column(table: &Table, MissingColumn { setting, column }: &MissingColumn) -> Fault {
    let name = &table.name;
    let shown = quoted(&column.text);
    if is_generated(table, column) {
        let cause = format!(
            "the column {shown} of {name}, which `{setting}` names, is generated, and Postgres does not stream such columns"
        );
        return Fault::new(
            Code::Table,
            cause,
            format!("Set `{setting}` to an ordinary column, or fill this one with a trigger instead."),
        );
    }
    let names = || table.columns.iter().map(|column| &*column.name);
    let hint = match closest_match(&column.text, names()) {
        Some(near) => format!("Did you mean {}?", quoted(near)),
        None => format!("Its columns are {}.", names().take(30).map(quoted).collect::<Vec<_>>().join(", ")),
    };
    Fault::new(
        Code::Table,
        format!("{name} has no column {shown}, which `{setting}` names"),
        format!("{hint} Set `{setting}` in its [[outbox]] section."),
    )
}
