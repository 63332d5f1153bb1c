//! Whether a section's settings fit its table as the catalog has it.

use super::backfill::PHYSICAL;
use super::{Connector, Feed, recorder};
use crate::capture::{Binding, Captured, MissingColumn};
use crate::event::text::{nearest, quoted};
use crate::event::{Code, Fault, Operation};
use crate::postgres::table::Table;
use crate::postgres::{Session, identity};

pub async fn problems(
    session: &Session,
    connector: &Connector,
    source: usize,
    table: &Table,
) -> Result<Vec<Fault>, Fault> {
    let feed = connector.feed(source);
    let mut problems = table.problems(session, feed.outbox().is_some()).await?;
    match feed {
        Feed::Table(captured) => {
            problems.extend(table_problem(session, connector, source, captured, table).await?)
        }
        _ => problems.extend(
            missing_columns(connector, source, table).iter().map(|missing| no_such_column(table, missing)),
        ),
    }
    Ok(problems)
}

async fn table_problem(
    session: &Session,
    connector: &Connector,
    source: usize,
    captured: &Captured,
    table: &Table,
) -> Result<Option<Fault>, Fault> {
    let (name, recorder) = match recorder(connector, source, &table.shape(), table.own_key(), "") {
        Ok(recorder) => (&table.name, recorder),
        Err(fault) => return Ok(Some(fault)),
    };
    // A misspelt name would let through the very column that it is to keep in.
    let is_name = |text: &str| text.chars().all(|c| c.is_alphanumeric() || c == '_');
    let columns = || {
        table
            .columns
            .iter()
            .map(|column| &*column.name)
            .chain(table.generated_columns.iter().map(|name| &**name))
    };
    let mut named = captured
        .columns
        .iter()
        .flatten()
        .chain(&captured.except_columns)
        .filter(|it| is_name(it.text()) && captured.target.selector.is_none());
    if let Some(pattern) = named.find(|pattern| !columns().any(|column| pattern.matches(column))) {
        let hint = nearest(pattern.text(), columns())
            .map_or(String::new(), |near| format!("Did you mean {}? ", quoted(near)));
        let cause = format!(
            "{name} has no column {}, which `columns` or `except_columns` names",
            quoted(pattern.text())
        );
        return Ok(Some(Fault::new(Code::Table, cause, format!("{hint}Correct its [[table]] section."))));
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
    Ok((!identity::read(session, table).await?.is_whole).then(|| Fault::new(Code::Table, cause, fix)))
}

fn missing_columns(connector: &Connector, index: usize, table: &Table) -> Vec<MissingColumn> {
    let outbox = &connector.outboxes[index];
    let mut missing =
        Binding::new(index, outbox, &connector.routing, &table.shape()).err().unwrap_or_default();
    let is_generated = |column: &crate::event::Identifier| {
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
    let hint = match nearest(&column.text, names()) {
        Some(near) => format!("Did you mean {}?", quoted(near)),
        None => format!("Its columns are {}.", names().take(30).map(quoted).collect::<Vec<_>>().join(", ")),
    };
    Fault::new(
        Code::Table,
        format!("{name} has no column {shown}, which `{setting}` names"),
        format!("{hint} Set `{setting}` in its [[outbox]] section."),
    )
}
