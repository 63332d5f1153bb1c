//! Logs that a source's columns have changed.

use outfall_core::checkpoint::{Checkpoint, Observation};
use outfall_core::description::TableDescription;
use outfall_core::event::{Column, TableName};
use outfall_core::text::quoted;

/// Logs the change if `observation` gives an ordinary table other columns than `checkpoint` has.
pub fn log_observed(checkpoint: &Checkpoint, observation: &Observation) {
    let Observation::Description { table_oid, description: Some(after) } = observation else { return };
    let columns = |table: &TableDescription| {
        let attributes = &table.readings.last()?.definition.attributes;
        Some(Vec::from_iter(attributes.iter().map(|attribute| attribute.column.clone())))
    };
    if let Some(before) = checkpoint.descriptions.get(table_oid).and_then(|before| columns(before))
        && let Some(now) = columns(after)
    {
        log(&after.name, &before, &now);
    }
}

pub fn log(table: &TableName, before: &[Column], after: &[Column]) {
    let find =
        |columns: &'_ [Column], wanted: &Column| columns.iter().find(|it| it.name == wanted.name).cloned();
    let gone = before.iter().filter(|column| find(after, column).is_none());
    let mut changes = Vec::from_iter(gone.map(|column| format!("{} is gone", quoted(&column.name))));
    for column in after {
        match find(before, column) {
            None => changes.push(format!("{} is new", quoted(&column.name))),
            Some(earlier) if earlier != *column => {
                changes.push(format!("{} is altered", quoted(&column.name)))
            }
            Some(_) => {}
        }
    }
    if !changes.is_empty() {
        tracing::info!("the columns of {table} have changed: {}", changes.join(", "));
    }
}
