//! Whether a section's settings fit its table as the catalog has it.

use outfall_core::capture::{MissingColumn, OutboxEncoder, TableConfig};
use outfall_core::event::{Operation, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};

use crate::backfill::batches::PHYSICAL;
use crate::config::{Connector, Source};
use crate::pipeline::encoders::change_encoder;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::{publication, replica_identity};

pub async fn problems(
    session: &Session,
    connector: &Connector,
    source: usize,
    table: &Table,
) -> Result<Vec<Fault>, Fault> {
    let feed = connector.source(source);
    let mut problems = table.problems(session, feed.outbox().is_some()).await?;
    match feed {
        Source::Table(captured) => {
            problems.extend(table_problem(session, connector, source, captured, table).await?)
        }
        _ => problems.extend(column_problems(connector, source, table)),
    }
    Ok(problems)
}

pub fn column_problems(connector: &Connector, source: usize, table: &Table) -> Vec<Fault> {
    missing_columns(connector, source, table).iter().map(|missing| no_such_column(table, missing)).collect()
}

/// The outbox's optional settings, each with whether the table has its column.
pub fn optional_columns(connector: &Connector, source: usize, table: &Table) -> Vec<(&'static str, bool)> {
    let outbox = &connector.outboxes[source];
    let binding = OutboxEncoder::new(source, outbox, &connector.routing, &table.shape());
    binding.map(|binding| binding.optional_columns(outbox).collect()).unwrap_or_default()
}

/// For a column that the file does not name, and that the table used to have.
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

async fn table_problem(
    session: &Session,
    connector: &Connector,
    source: usize,
    captured: &TableConfig,
    table: &Table,
) -> Result<Option<Fault>, Fault> {
    let (name, recorder) =
        match change_encoder(connector, source, &table.shape(), table.default_record_key(), "") {
            Ok(recorder) => (&table.name, recorder),
            Err(fault) => return Ok(Some(fault)),
        };
    if let Err(fault) = known_columns(captured, name, table.all_columns()) {
        return Ok(Some(fault));
    }
    let publication = &connector.postgres.table_publication;
    if captured.refuses_partitioned
        && table.is_partitioned
        && !publication::is_external_and_via_root(session, publication).await?
    {
        let cause = format!(
            "{name} is partitioned, and would go to one topic where Debezium gives each partition its own"
        );
        let fix = "For one topic, set publish.via.partition.root=true, or remove `partitioned`. Or capture its partitions alone.";
        return Ok(Some(Fault::new(Code::Table, cause, fix)));
    }
    let has_old_rows =
        [Operation::Update, Operation::Delete].iter().any(|it| captured.operations.contains(it));
    let Some(column) =
        recorder.key_columns().find(|column| has_old_rows && !table.row_key.iter().any(|it| it == column))
    else {
        return Ok(None);
    };
    let cause = format!(
        "the key of {name} has the column {}, and the WAL does not keep its old value when a row is updated or deleted",
        quoted(column)
    );
    let fix = format!(
        "Run ALTER TABLE {name} REPLICA IDENTITY FULL; for the table and any partitions. Or remove `key`."
    );
    Ok((!replica_identity::read(session, table).await?.is_full).then(|| Fault::new(Code::Table, cause, fix)))
}

/// `columns` are those that the catalog has now.
pub fn known_columns<'a>(
    captured: &TableConfig,
    table: &TableName,
    columns: impl Iterator<Item = &'a str> + Clone,
) -> Result<(), Fault> {
    let Some(entry) = captured.unknown_column(table, columns.clone()) else { return Ok(()) };
    let near = closest_match(entry.rsplit('.').next().unwrap_or(entry), columns);
    let hint = near.map_or(String::new(), |near| format!("Did you mean {}? ", quoted(near)));
    let cause = format!("{table} has no column {}, which `columns` or `except_columns` names", quoted(entry));
    Err(Fault::new(Code::Table, cause, format!("{hint}Correct its [[table]] section.")))
}

fn missing_columns(connector: &Connector, index: usize, table: &Table) -> Vec<MissingColumn> {
    let outbox = &connector.outboxes[index];
    let mut missing =
        OutboxEncoder::new(index, outbox, &connector.routing, &table.shape()).err().unwrap_or_default();
    let is_generated = |column: &outfall_core::event::Identifier| {
        column.find(table.generated_columns.iter().map(|name| &**name)).is_some()
    };
    // Left alone, a generated metadata column would lose every routing key without a word.
    if let Some(column) =
        outbox.metadata.as_ref().filter(|column| !column.required && is_generated(&column.name))
    {
        missing.push(MissingColumn { setting: "metadata".into(), column: column.name.clone() });
    }
    if let Some(column) = outbox
        .backfill_order
        .as_ref()
        .filter(|column| table.column(column).is_none() && column.text != PHYSICAL)
    {
        missing.push(MissingColumn { setting: "backfill_order".into(), column: column.clone() });
    }
    missing
}

fn no_such_column(table: &Table, MissingColumn { setting, column }: &MissingColumn) -> Fault {
    let (name, shown) = (&table.name, quoted(&column.text));
    if column.find(table.generated_columns.iter().map(|name| &**name)).is_some() {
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
