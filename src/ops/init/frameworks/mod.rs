//! Recognises the outbox tables of messaging frameworks, and has the settings for each.
//!
//! The settings are in the TOML files of this folder. There, `%name%` stands for the table's own spelling of a column,
//! and `%a|b%` for the first of these that it has. A line is left out if the table has no such column.

use super::columns::OutboxTable;
use crate::config::defaults::legal_in_topic;

pub const FORWARDER_MEMBER: &str = "destination_topic";

pub struct Framework {
    pub name: &'static str,
    /// The columns that every version of the table has. The first one is rare in other tables.
    columns: &'static [&'static str],
    /// Tells the outbox from other tables with those columns.
    accepts: fn(&OutboxTable) -> bool,
    settings: &'static str,
}

const WATERMILL_COLUMNS: &[&str] = &["offset", "uuid", "payload", "metadata"];

/// The first framework that fits a table is chosen.
static FRAMEWORKS: [Framework; 6] = [
    Framework {
        name: "Eventuate Tram",
        columns: &["destination", "id", "headers", "payload", "published"],
        // An application can spread its messages over `message0`, `message1` and so on.
        accepts: |table| lower_name(table).trim_end_matches(|c: char| c.is_ascii_digit()) == "message",
        settings: include_str!("eventuate.toml"),
    },
    Framework {
        name: "MassTransit",
        columns: &[
            "InboxConsumerId",
            "SequenceNumber",
            "MessageId",
            "CorrelationId",
            "DestinationAddress",
            "Body",
        ],
        accepts: |_| true,
        settings: include_str!("masstransit.toml"),
    },
    Framework {
        name: "CAP",
        columns: &["StatusName", "Id", "Name", "Content", "Retries", "Added"],
        // CAP's inbox has these columns too.
        accepts: |table| !lower_name(table).contains("received") && table.find(&["Group"]).is_none(),
        settings: include_str!("cap.toml"),
    },
    Framework {
        name: "Spring Modulith",
        columns: &["serialized_event", "id", "listener_id", "event_type", "publication_date"],
        // The archive gets a second copy of each row.
        accepts: |table| !lower_name(table).ends_with("archive"),
        settings: include_str!("modulith.toml"),
    },
    Framework {
        name: "Watermill's Forwarder",
        columns: WATERMILL_COLUMNS,
        accepts: |table| {
            table.has_forwarder_envelope.unwrap_or_else(|| lower_name(table).contains("forwarder"))
        },
        settings: include_str!("watermill_forwarder.toml"),
    },
    Framework {
        name: "Watermill",
        columns: WATERMILL_COLUMNS,
        accepts: |_| true,
        settings: include_str!("watermill.toml"),
    },
];

fn lower_name(table: &OutboxTable) -> String {
    table.name.name.to_lowercase()
}

/// Returns column names of which each framework's table has at least one.
pub fn marker_columns() -> impl Iterator<Item = &'static str> {
    FRAMEWORKS.iter().map(|framework| framework.columns[0])
}

pub fn has_watermill_columns(table: &OutboxTable) -> bool {
    table.has_all(WATERMILL_COLUMNS)
}

pub fn recognise(table: &OutboxTable) -> Option<&'static Framework> {
    FRAMEWORKS.iter().find(|framework| table.has_all(framework.columns) && (framework.accepts)(table))
}

impl Framework {
    /// Returns the lines of the `[[outbox]]` section that say how a row becomes a record.
    pub fn settings(&self, table: &OutboxTable) -> Vec<String> {
        let name = &table.name.name;
        let topic = legal_in_topic(name.strip_prefix("watermill_").unwrap_or(name));
        let lines = self.settings.lines().filter_map(|line| with_column_names(line, table));
        lines.map(|line| line.replace("<topic>", &topic)).collect()
    }
}

/// A column's name needs no escaping, because it differs from the placeholder only in letter case and underscores.
fn with_column_names(line: &str, table: &OutboxTable) -> Option<String> {
    let mut filled = String::new();
    for (index, piece) in line.split('%').enumerate() {
        let is_placeholder = index % 2 == 1;
        filled += if is_placeholder { table.find(&Vec::from_iter(piece.split('|')))? } else { piece };
    }
    Some(filled)
}
