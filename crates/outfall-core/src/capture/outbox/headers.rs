//! Writes the headers of an outbox record, except for those that come from the metadata column.

use super::config::OutboxConfig;
use crate::capture::bad_row::BadRow;
use crate::capture::cell::Cell;
use crate::capture::columns::ColumnResolver;
use crate::capture::headers::header;
use crate::event::{EventWriter, Header, Position, Replay, Value};

#[derive(Debug)]
pub struct HeaderEncoder {
    /// The headers that are the same on every record, already encoded.
    fixed: Vec<Header>,
    pub id: Cell,
    pub event_type: Option<Cell>,
    pub sequence: Option<Cell>,
    has_position: bool,
    has_commit_time: bool,
    /// The name and column of each header in the `headers` setting.
    from_columns: Vec<(String, Cell)>,
}

impl HeaderEncoder {
    pub fn new(outbox: &OutboxConfig, columns: &mut ColumnResolver<'_>) -> HeaderEncoder {
        let layout = &outbox.layout;
        let mut headers = HeaderEncoder {
            fixed: layout.headers.encode_fixed_headers(&layout.fixed_headers),
            id: columns.require("id", &outbox.id, layout.headers),
            event_type: columns.optional_path(header::TYPE, outbox.event_type.as_ref(), layout.headers),
            sequence: columns.optional(header::SEQUENCE, outbox.sequence.as_ref(), layout.headers),
            has_position: !layout.omits_position,
            has_commit_time: !layout.omits_position,
            from_columns: columns.named("headers", &outbox.headers, layout.headers),
        };
        // A configured header with this name takes the place of Outfall's own.
        if headers.configured_names().any(|name| name == header::COMMIT_TIME) {
            headers.has_commit_time = false;
        }
        headers
    }

    /// The names of the headers that come from columns or from the settings.
    pub fn configured_names(&self) -> impl Iterator<Item = &str> {
        let standard = [
            Some(header::ID),
            self.event_type.as_ref().map(|_| header::TYPE),
            self.sequence.as_ref().map(|_| header::SEQUENCE),
        ];
        let from_columns = self.from_columns.iter().map(|(name, _)| name.as_str());
        let fixed = self.fixed.iter().map(|header| header.name.as_str());
        standard.into_iter().flatten().chain(from_columns).chain(fixed)
    }

    pub fn write(
        &self,
        row: &[Value<'_>],
        position: Position,
        replay: Option<&Replay>,
        event: &mut EventWriter<'_>,
    ) -> Result<(), BadRow> {
        event.add_headers(&self.fixed);
        write_column(header::ID, &self.id, row, event)?;
        if let Some(cell) = &self.event_type {
            write_column(header::TYPE, cell, row, event)?;
        }
        if let Some(cell) = &self.sequence {
            write_column(header::SEQUENCE, cell, row, event)?;
        }
        if self.has_position {
            event.header(header::POSITION, &position.to_text());
        }
        if self.has_commit_time {
            event.commit_time_header(header::COMMIT_TIME);
        }
        for (name, cell) in &self.from_columns {
            write_column(name, cell, row, event)?;
        }
        if let Some(replay) = replay {
            event.header(header::REPLAY_ID, replay.id.as_bytes());
        }
        Ok(())
    }
}

/// Writes one column as a header. A NULL produces no header in the raw format, a header with a null value in
/// the string format, and JSON's `null` in the JSON formats.
fn write_column(
    name: &str,
    cell: &Cell,
    row: &[Value<'_>],
    event: &mut EventWriter<'_>,
) -> Result<(), BadRow> {
    let text = cell.text(row)?;
    if text.is_none() && cell.is_raw() {
        return Ok(());
    }
    let write_value = |out: &mut Vec<u8>| cell.write_header(text, out);
    event.header_with(name, cell.has_bytes(text).then_some(write_value))
}
