//! Turns a WAL message into an outbox row. The message's content is a JSON object, whose members are the columns.

use outfall_core::capture::metadata::Bytes;
use outfall_core::capture::{self, BadRow, ColumnPath, OutboxConfig};
use outfall_core::checkpoint::TrackedTable;
use outfall_core::event::{Column, ColumnKind, ColumnType, Identifier, TableName, TableShape};
use outfall_core::json::{Json, check_limits};
use outfall_core::text::quoted;

/// The schema in the name of the imaginary table that holds a prefix's messages. The table's name is the prefix.
pub const SCHEMA: &str = "messages";

/// The value of each column, and the reason why the message is a bad event, if it is one.
pub type Cells<'a> = (Vec<Option<Bytes<'a>>>, Option<BadRow>);

/// Describes the imaginary table of a `[[messages]]` section. It has one column for each name that the section uses.
pub fn shape(section: &OutboxConfig) -> TableShape {
    let layout = &section.layout;
    let mut names = vec![&section.id];
    names.extend(section.key.iter().chain([&section.payload]).map(|path| &path.column));
    names.extend(section.topic.columns());
    let optional_columns = [&section.event_type, &section.sequence, &section.metadata];
    names.extend(optional_columns.into_iter().flatten().map(|column| &column.name));
    names.extend(section.headers.iter().chain(&layout.envelope).map(|(_, column)| &column.name));
    let layout_columns =
        [&layout.partition, &layout.timestamp, &layout.envelope_name, &layout.envelope_version];
    names.extend(layout_columns.into_iter().flatten());

    let mut columns = Vec::<Column>::new();
    for name in names {
        let name = ColumnPath::new(name).column;
        if columns.iter().all(|column| column.name != name.text) {
            columns.push(Column::new(&name.text, ColumnKind::Other));
        }
    }
    let table = TableName { schema: SCHEMA.into(), name: section.target.table.text.clone() };
    TableShape { oid: TrackedTable::MESSAGES_OID, table, columns }
}

/// Reads the value of each of `shape`'s columns from a message's content.
///
/// - A column takes the last member with exactly its name, or else the last whose name differs only in case.
/// - A missing member is NULL. A missing `payload` is a bad event, so that it is not mistaken for a tombstone.
/// - Content that cannot be parsed is a bad event too. It is kept whole in `payload`, for the dead letter.
pub fn cells<'a>(content: &'a [u8], shape: &TableShape, payload: &Identifier) -> Cells<'a> {
    let is_payload = |column: &Column| column.name == payload.text;
    let mut members = match capture::read_json(content.trim_ascii()) {
        Ok(members) => members,
        Err(why) => {
            let cells = shape.columns.iter().map(|column| is_payload(column).then_some(content.into()));
            return (cells.collect(), Some(BadRow(format!("its content {why}"))));
        }
    };
    let mut cells = Vec::with_capacity(shape.columns.len());
    let mut problem = None;
    for column in &shape.columns {
        let wanted = column.name.as_bytes();
        let exact = members.iter().rposition(|(name, _)| **name == *wanted);
        let found = exact.or_else(|| members.iter().rposition(|(name, _)| name.eq_ignore_ascii_case(wanted)));
        if found.is_none() && is_payload(column) {
            problem = Some(BadRow(format!("its content has no member {}", quoted(&column.name))));
        }
        cells.push(found.and_then(|index| members[index].1.take()));
    }
    (cells, problem)
}

/// Returns the Postgres type that suits the JSON of each of `shape`'s columns in `content`. Only an object is `json`.
pub fn member_types(content: &[u8], shape: &TableShape) -> Vec<&'static str> {
    let content = content.trim_ascii();
    let members = check_limits(content).and_then(|()| Json::parse(content)?.members()).ok();
    let type_of = |column: &Column| {
        let (_, member) = members.iter().flatten().rfind(|(name, _)| **name == *column.name)?;
        Some(match member.raw() {
            "true" | "false" => "bool",
            text if text.starts_with('{') => "json",
            text if text.parse::<i32>().is_ok() => "int4",
            text if text.parse::<i64>().is_ok() => "int8",
            text if member.is_number() && text.contains(['.', 'e', 'E']) => "float8",
            _ => "text",
        })
    };
    shape.columns.iter().map(|column| type_of(column).unwrap_or("text")).collect()
}

/// Returns `shape` with the result of [`member_types`] as the types of its columns.
pub fn typed_shape(shape: &TableShape, types: &[&str]) -> TableShape {
    let typed = |(column, base): (&Column, &&str)| {
        Column::with_type(
            column.name.clone(),
            ColumnType { base: (*base).to_owned(), ..ColumnType::default() },
        )
    };
    TableShape { columns: shape.columns.iter().zip(types).map(typed).collect(), ..shape.clone() }
}
