//! Applies an operator's new values to a dead letter, and refuses those that would mislead consumers.
//!
//! A corrected row never passes through the outbox table or `outfall.emit`. So this module makes the
//! checks that they would have made.

use outfall_core::capture::{ColumnPath, Format, Found, OptionalColumn, OutboxConfig, OutboxEncoder};
use outfall_core::event::{
    Column, ColumnHistory, ColumnKind, DeadLetter, EarlierColumn, Identifier, TableShape,
};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::store::cast::{self, Cast};
use crate::config::Connector;
use crate::pipeline::Catalog;
use crate::postgres::Session;
use crate::wal_messages::content;

type Cell = Option<Vec<u8>>;

/// New values for one dead letter.
#[derive(Default)]
pub struct Correction {
    /// The payload's own bytes, whatever the type of its column.
    pub payload: Option<Vec<u8>>,
    /// Column names, each with a value as text that Postgres can read.
    pub columns: Vec<(String, String)>,
}

impl Correction {
    pub fn is_empty(&self) -> bool {
        self.payload.is_none() && self.columns.is_empty()
    }
}

/// Returns the dead letter with the new values. `original` is its row before any correction.
pub async fn apply(
    connector: &Connector,
    session: &Session,
    correction: &Correction,
    mut dead_letter: DeadLetter,
    original: Vec<Cell>,
) -> Result<DeadLetter, Fault> {
    let shape = dead_letter.shape.clone();
    let (outbox, history) = find_outbox(connector, session, &shape).await?;
    let identity_columns = IdentityColumns::new(outbox, &shape, &history);
    for (index, value) in new_values(correction, outbox, &dead_letter, &history)? {
        let column = &shape.columns[index];
        dead_letter.cells[index] = if identity_columns.sequence == Some(index) && value.is_empty() {
            None
        } else {
            identity_columns.check_value(index, column, &value)?;
            Some(as_stored(session, &shape, column, value).await?)
        };
    }
    check_members(outbox, &history, &original, &dead_letter)?;
    let original = DeadLetter { cells: original, ..dead_letter.clone() };
    // Equal values give equal keys in any format, so the comparison can do without the registry.
    let mut outbox = outbox.clone();
    if outbox.layout.key.language().is_some() {
        outbox.layout.key = Format::Raw;
    }
    let encoder = OutboxEncoder::with_history(0, &outbox, &connector.routing, &shape, Some(&history));
    let encoder = encoder.map_err(|missing| {
        let name = quoted(&missing[0].column.text);
        refusal(
            format!("the dead letter has no column {name}, which `{}` names", missing[0].setting),
            "Use a connector file that fits the columns which `outfall dead-letters show` lists.",
        )
    })?;
    let is_same_entity = encoder.entity(&original.values()) == encoder.entity(&dead_letter.values());
    identity_columns.check_identity(&shape, &original.cells, &dead_letter.cells, is_same_entity)?;
    Ok(dead_letter)
}

fn refusal(cause: String, fix: impl Into<String>) -> Fault {
    Fault::new(Code::File, cause, fix.into())
}

/// Returns the settings of the source that a dead letter came from, and the history of its table's columns.
async fn find_outbox<'a>(
    connector: &'a Connector,
    session: &Session,
    shape: &TableShape,
) -> Result<(&'a OutboxConfig, ColumnHistory), Fault> {
    let catalog = Catalog::read(session, connector).await?;
    for (table, &source) in catalog.outbox_tables.iter().zip(&catalog.source_indexes) {
        if table.oid == shape.oid || table.name == shape.table {
            return Ok((&connector.outboxes[source], table.column_history.clone()));
        }
    }
    if let Some(section) =
        connector.messages.iter().find(|section| content::shape(section).table == shape.table)
    {
        return Ok((section, ColumnHistory::default()));
    }
    let cause = format!("{} is not in the connector file", shape.table);
    Err(Fault::new(Code::Table, cause, "Put it back, or discard the dead letter."))
}

/// Returns the index of a dead letter's column. A column that has been renamed since is found by either name.
fn find_column(shape: &TableShape, history: &ColumnHistory, name: &Identifier) -> Option<usize> {
    let names = Vec::from_iter(shape.columns.iter().map(|column| &*column.name));
    match history.locate(name, &names) {
        EarlierColumn::Column(index) => Some(index),
        EarlierColumn::NotYetAdded | EarlierColumn::Unknown => None,
    }
}

/// Returns the index of each corrected column with its new value. Fails if a column is given two values.
fn new_values(
    correction: &Correction,
    outbox: &OutboxConfig,
    dead_letter: &DeadLetter,
    history: &ColumnHistory,
) -> Result<Vec<(usize, Vec<u8>)>, Fault> {
    let columns = &dead_letter.shape.columns;
    let find = |name: &Identifier| {
        find_column(&dead_letter.shape, history, name)
            .filter(|index| *index < dead_letter.cells.len())
            .ok_or_else(|| {
                refusal(
                    format!("the dead letter has no column {}", quoted(&name.text)),
                    "`outfall dead-letters show` lists its columns.",
                )
            })
    };
    let mut values = Vec::new();
    for (name, value) in &correction.columns {
        values.push((find(&Identifier::new(name))?, value.clone().into_bytes()));
    }
    if let Some(payload) = &correction.payload {
        if !outbox.payload.is_whole_column() {
            return Err(refusal(
                format!(
                    "the payload is {}, and a correction replaces whole columns",
                    quoted(outbox.payload.to_string())
                ),
                format!("Give the column's new value, with `--set {}=VALUE`.", outbox.payload.column),
            ));
        }
        let index = find(&outbox.payload.column)?;
        values.push(match columns[index].kind {
            ColumnKind::Bytea => (index, format!("\\x{}", hex::encode(payload)).into_bytes()),
            _ => (index, payload.clone()),
        });
    }
    values.sort_by_key(|(index, _)| *index);
    match values.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(refusal(
            format!("the column {} is given two new values", quoted(&columns[pair[0].0].name)),
            "Give it one.",
        )),
        None => Ok(values),
    }
}

/// Returns the value as the stream would have sent it if it had been stored in `column`. JSON is only validated,
/// and keeps its bytes.
async fn as_stored(
    session: &Session,
    shape: &TableShape,
    column: &Column,
    value: Vec<u8>,
) -> Result<Vec<u8>, Fault> {
    let invalid = |wanted: &str| {
        refusal(format!("the new value of {} is not {wanted}", quoted(&column.name)), "Correct it.")
    };
    if column.kind == ColumnKind::Json {
        let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(&value).is_ok();
        return if is_json && str::from_utf8(&value).is_ok() { Ok(value) } else { Err(invalid("JSON")) };
    }
    match cast::to_column(session, shape.oid, column, &value).await? {
        Cast::Printed(printed) => Ok(printed),
        Cast::Invalid { type_name } => Err(invalid(&format!("a valid {type_name}"))),
        Cast::NoColumn => Ok(value),
    }
}

/// Returns the key, the type and the values in the topic.
fn name_paths(outbox: &OutboxConfig) -> Vec<ColumnPath> {
    outbox.entity_paths().into_iter().chain(outbox.event_type.as_ref().map(OptionalColumn::path)).collect()
}

/// Checks the members among [`name_paths`] that a correction changes, as [`IdentityColumns`] checks whole columns.
fn check_members(
    outbox: &OutboxConfig,
    history: &ColumnHistory,
    original: &[Cell],
    corrected: &DeadLetter,
) -> Result<(), Fault> {
    for path in name_paths(outbox).iter().filter(|path| !path.is_whole_column()) {
        let Some(index) = find_column(&corrected.shape, history, &path.column) else { continue };
        let column = &corrected.shape.columns[index];
        let read = |cells: &[Cell]| match cells.get(index) {
            Some(Some(text)) => path.read(text, column.kind).map(Found::into_value),
            _ => Ok(None),
        };
        let old = read(original);
        let new = read(&corrected.cells);
        let flaw = match &new {
            _ if new == old => None,
            Err(why) => Some(format!("cannot be read, because the column {why}")),
            Ok(None) if old.is_ok() => Some("is missing".to_owned()),
            Ok(value) => value.as_deref().and_then(name_flaw).map(str::to_owned),
        };
        if let Some(flaw) = flaw {
            return Err(refusal(
                format!("the new value of {} {flaw}", quoted(path.to_string())),
                "Correct it. Consumers compare this value byte for byte.",
            ));
        }
    }
    Ok(())
}

/// The indexes of the columns by which consumers identify and order an event.
struct IdentityColumns {
    id: Option<usize>,
    sequence: Option<usize>,
    /// The id, the key, the type and the columns of the topic. Consumers compare these byte for byte.
    names: Vec<usize>,
}

impl IdentityColumns {
    fn new(outbox: &OutboxConfig, shape: &TableShape, history: &ColumnHistory) -> IdentityColumns {
        let paths = name_paths(outbox);
        let names =
            paths.iter().filter(|path| path.is_whole_column()).map(|path| &path.column).chain([&outbox.id]);
        IdentityColumns {
            id: find_column(shape, history, &outbox.id),
            sequence: outbox.sequence.as_ref().and_then(|column| find_column(shape, history, &column.name)),
            names: names.filter_map(|name| find_column(shape, history, name)).collect(),
        }
    }

    fn check_value(&self, index: usize, column: &Column, value: &[u8]) -> Result<(), Fault> {
        let name = quoted(&column.name);
        if self.sequence == Some(index) && !is_sequence_number(value) {
            return Err(refusal(
                format!("the new value of {name} is not a sequence number"),
                "Give a whole number, or an empty value to publish the event without one.",
            ));
        }
        match name_flaw(value) {
            Some(flaw) if self.names.contains(&index) => Err(refusal(
                format!("the new value of {name} {flaw}"),
                "Correct it. Consumers compare this value byte for byte.",
            )),
            _ => Ok(()),
        }
    }

    /// Checks two rules. An event must keep its id. It may keep its sequence number only if it also keeps its
    /// entity, and it can never get another number.
    fn check_identity(
        &self,
        shape: &TableShape,
        original: &[Cell],
        corrected: &[Cell],
        is_same_entity: bool,
    ) -> Result<(), Fault> {
        let cell = |row: &[Cell], index: Option<usize>| row.get(index?)?.clone();
        let old_id = cell(original, self.id).filter(|id| !id.is_empty());
        if old_id.is_some() && old_id != cell(corrected, self.id) {
            return Err(refusal(
                "a correction cannot change an event's id, since consumers recognise repeats by it".into(),
                "Leave the id as it was. Or discard the dead letter, and write a new event.",
            ));
        }
        let (Some(index), Some(number)) = (self.sequence, cell(corrected, self.sequence)) else {
            return Ok(());
        };
        let cause = match cell(original, self.sequence) {
            // Two kinds of event never had a number, and may get one: a WAL message that could not be read,
            // and a row with other text in that column.
            None if old_id.is_none() => return Ok(()),
            Some(old) if !is_sequence_number(&old) => return Ok(()),
            Some(old) if old == number && is_same_entity => return Ok(()),
            Some(old) if old == number => {
                "the correction changes the event's topic or key, and its sequence number belongs to the old one"
            }
            _ => {
                "a correction cannot give an event a new sequence number, since another event may get the same"
            }
        };
        let fix = format!(
            "Empty the number, with `--set {}=`, to publish the event without one. Or discard the dead letter, \
             and write a new event. Either way, run `outfall inbox skip` where a consumer waits for the old number.",
            Identifier::quote_if_needed(&shape.columns[index].name)
        );
        Err(refusal(cause.into(), fix))
    }
}

fn is_sequence_number(value: &[u8]) -> bool {
    let number = str::from_utf8(value).ok().and_then(|text| text.parse::<i64>().ok());
    number.is_some_and(|number| number >= 0 && number.to_string().as_bytes() == value)
}

/// Returns what makes `value` look like a typing mistake, for a column that holds a name or an id.
fn name_flaw(value: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(value);
    if text.is_empty() {
        Some("is empty")
    } else if text.contains(char::is_control) {
        Some("has a line break or another control character")
    } else if text.trim() != text {
        Some("starts or ends with a space")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_keeps_its_id_and_a_number_stays_with_its_entity() {
        let columns = ["id", "sequence"].map(|name| Column::new(name, ColumnKind::Other));
        let shape = TableShape {
            oid: 1,
            table: outfall_core::testing::table("outbox", 1).name,
            columns: columns.into(),
        };
        let identity_columns = IdentityColumns { id: Some(0), sequence: Some(1), names: Vec::new() };
        let row = |cells: [&str; 2]| cells.map(|cell| (cell != "NULL").then(|| cell.as_bytes().to_vec()));
        for (original, corrected, is_same_entity, is_accepted) in [
            (["7", "2"], ["7", "2"], true, true),
            (["7", "2"], ["7", "2"], false, false),
            (["7", "2"], ["7", "NULL"], false, true),
            (["7", "2"], ["7", "3"], true, false),
            (["7", "2"], ["8", "2"], true, false),
            (["7", "NULL"], ["7", "1"], true, false),
            (["7", "two"], ["7", "2"], true, true),
            (["NULL", "NULL"], ["7", "1"], false, true),
            (["NULL", "2"], ["7", "2"], false, false),
        ] {
            let outcome =
                identity_columns.check_identity(&shape, &row(original), &row(corrected), is_same_entity);
            assert_eq!(outcome.is_ok(), is_accepted, "{original:?} to {corrected:?}");
        }
    }
}
