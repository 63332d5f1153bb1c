//! Checks a table's row filter for the problems that its encoder cannot see.

use outfall_core::capture::{ChangeEncoder, FilterMismatch, RowFilter, TableConfig, TableMismatch};
use outfall_core::description::TableDefinition;
use outfall_core::event::Operation;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::pipeline::encoders::mismatch_fault;

/// Returns a fault if the filter reads a column whose collation or type gives it another meaning in Postgres.
pub fn column_problem(filter: Option<&RowFilter>, table: &TableDefinition) -> Option<Fault> {
    let filter = filter?;
    let names = table.streamed_attributes().map(|attribute| &*attribute.column.name);
    table.streamed_attributes().enumerate().find_map(|(index, attribute)| {
        let is_composite = !attribute.type_fields.is_empty() && !attribute.column.details.is_array;
        let why = filter.check_column((names.clone(), index), attribute.collation, is_composite).err()?;
        let mismatch = FilterMismatch::Unsupported { column: attribute.column.name.clone(), why };
        Some(mismatch_fault(&table.name, TableMismatch::Filter(mismatch)))
    })
}

/// Returns the fault that the table has unless it and all its partitions have REPLICA IDENTITY FULL.
pub fn problem_without_full_identity(
    section: &TableConfig,
    table: &TableDefinition,
    encoder: &ChangeEncoder,
) -> Option<Fault> {
    let needs_old_row = section.publishes(Operation::Update) || section.publishes(Operation::Delete);
    let column = encoder.filter_column_outside_identity().filter(|_| needs_old_row)?;
    let name = &table.name;
    let cause = format!(
        "`where` reads the column {} of {name}, and the WAL does not keep its old value when a row is updated or deleted",
        quoted(column)
    );
    let fix = format!(
        "Run ALTER TABLE {name} REPLICA IDENTITY FULL; for the table and any partitions. Or filter by its key alone."
    );
    Some(Fault::new(Code::Table, cause, fix))
}
