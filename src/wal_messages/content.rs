//! A WAL message as an outbox's row. Its content is a JSON object, whose members are the columns.

use outfall_core::capture::metadata::Bytes;
use outfall_core::capture::{self, BadRow, OutboxConfig};
use outfall_core::checkpoint::TrackedTable;
use outfall_core::event::{Column, ColumnKind, Identifier, TableName, TableShape};
use outfall_core::text::quoted;

/// Where a table has its schema. The prefix is the table's name.
pub const SCHEMA: &str = "messages";

/// One for each column, and why they make no event, if they do not.
pub type Cells<'a> = (Vec<Option<Bytes<'a>>>, Option<BadRow>);

/// Every column that the section names.
pub fn shape(section: &OutboxConfig) -> TableShape {
    let layout = &section.layout;
    let optional = [&section.event_type, &section.sequence, &section.metadata].into_iter().flatten();
    let optional = optional.chain(section.headers.iter().chain(&layout.envelope).map(|(_, column)| column));
    let names = [&section.id, &section.key, &section.payload]
        .into_iter()
        .chain(section.topic.columns())
        .chain(optional.map(|column| &column.name))
        .chain(
            [&layout.partition, &layout.timestamp, &layout.envelope_name, &layout.envelope_version]
                .into_iter()
                .flatten(),
        );
    let mut columns = Vec::<Column>::new();
    for name in names {
        if columns.iter().all(|column| column.name != name.text) {
            columns.push(Column::new(&name.text, ColumnKind::Other));
        }
    }
    let table = TableName { schema: SCHEMA.into(), name: section.target.table.text.clone() };
    TableShape { oid: TrackedTable::MESSAGES, table, columns }
}

/// A member that is absent is NULL, but an absent payload is never taken for a tombstone. Content that
/// cannot be read is kept as the payload.
pub fn cells<'a>(content: &'a [u8], shape: &TableShape, payload: &Identifier) -> Cells<'a> {
    let is_payload = |column: &Column| column.name == payload.text;
    let mut members = match capture::read_json(content.trim_ascii()) {
        Ok(members) => members,
        Err(why) => {
            let cells = shape.columns.iter().map(|column| is_payload(column).then_some(content.into()));
            return (cells.collect(), Some(BadRow(format!("its content {why}"))));
        }
    };
    let mut bad = None;
    let cell = |column: &Column| {
        let exact = members.iter().rposition(|(name, _)| **name == *column.name.as_bytes());
        let at = exact.or_else(|| {
            members.iter().rposition(|(name, _)| name.eq_ignore_ascii_case(column.name.as_bytes()))
        });
        if at.is_none() && is_payload(column) {
            bad = Some(BadRow(format!("its content has no member {}", quoted(&column.name))));
        }
        members[at?].1.take()
    };
    (shape.columns.iter().map(cell).collect(), bad)
}
