//! Writes the connector file that `outfall init` prints, with comments on the choices that the user must make.

use outfall_core::text::{counted, printable};

use super::columns::{
    Guess, OutboxTable, SequenceGuess, guess_backfill_order, guess_columns, guess_sequence, guess_topic,
};
use super::frameworks;
use crate::config::default_slot;
use crate::config::references::escape_references;
use crate::postgres::catalog::table::MAX_COUNTED_ROWS;

const CONSUMER_TRAPS: &str = "\
# Two traps for consumers:
# - A Java consumer reads uncommitted records unless it sets isolation.level=read_committed.
# - Spring Messaging reserves the header name `id`. Under [[outbox]], headers = { event-id = \"id\" } adds a copy.
";

pub struct Outbox {
    pub table: OutboxTable,
    /// `None` if the rows could not be counted. Counting stops at one more than [`MAX_COUNTED_ROWS`].
    pub row_count: Option<u64>,
}

/// Returns the text of the file. `url` is already in the file's syntax, and may refer to variables.
pub fn render(name: &str, url: &str, brokers: &str, outboxes: &[Outbox]) -> String {
    let slot = default_slot(name);
    let mut lines = vec![
        format!("# The slot ({slot}) and the checkpoint are named after this, so do not change it later."),
        setting("name", name),
        "\n[postgres]".into(),
        format!("url = {}", toml_edit::Value::from(url)),
        "\n[kafka]".into(),
        setting("brokers", brokers),
        "# Without this, the topics must exist.".into(),
        "# create_topics = { partitions = 6 }".into(),
    ];
    for outbox in outboxes {
        lines.extend(outbox_section(outbox));
    }
    format!("{}\n\n{CONSUMER_TRAPS}", lines.join("\n"))
}

/// Returns a line that sets a key to a string in which nothing counts as a reference.
fn setting(key: &str, text: &str) -> String {
    format!("{key} = {}", toml_edit::Value::from(escape_references(text)))
}

fn outbox_section(outbox: &Outbox) -> Vec<String> {
    let table = &outbox.table;
    let framework = frameworks::recognise(table);
    let mut lines = vec!["\n[[outbox]]".to_owned()];
    lines.extend(framework.map(|framework| format!("# This is the outbox of {}.", framework.name)));
    lines.push(setting("table", &table.name.to_string()));
    lines.extend(framework.map_or_else(|| guessed_settings(table), |framework| framework.settings(table)));

    let existing_rows = match outbox.row_count {
        Some(0) => return lines,
        Some(rows @ ..=MAX_COUNTED_ROWS) => format!("already holds {}", counted(rows, "row")),
        Some(_) => format!("already holds more than {}", counted(MAX_COUNTED_ROWS, "row")),
        None => "may already hold rows".into(),
    };
    lines.push(format!(
        "# The table {existing_rows}. Uncomment true to publish existing rows, or false to skip them."
    ));
    if framework.is_some() {
        lines.push("# With true, this includes the rows that the framework has already sent.".into());
    }
    lines.push("# backfill = true".into());
    lines.push("# backfill = false".into());
    if framework.is_none() {
        lines.extend(guess_backfill_order(table).map(|column| setting("backfill_order", column)));
    }
    lines
}

fn guessed_settings(table: &OutboxTable) -> Vec<String> {
    let mut lines =
        vec!["# {column} stands for that column's value.".to_owned(), setting("topic", &guess_topic(table))];
    for Guess { key, column, is_required } in guess_columns(table) {
        if let Some(column) = column {
            lines.push(setting(key, column));
        } else if is_required {
            let names: Vec<_> =
                table.columns.iter().map(|column| printable(column.name.as_bytes())).collect();
            lines.push(format!("# Choose one of: {}", names.join(", ")));
            if key == "key" {
                lines.push("# Or a member of a JSON column, as in \"column->>member\". Or false, for no key and no order.".into());
            }
            lines.push(setting(key, "?"));
        }
    }
    match guess_sequence(table) {
        SequenceGuess::Column(column) => lines.push(setting("sequence", column)),
        SequenceGuess::Off => {
            lines
                .push("# The column of this name is not an integer that counts each entity's events.".into());
            lines.push("sequence = false".into());
        }
        SequenceGuess::Unset => {}
    }
    lines
}

#[cfg(test)]
mod tests {
    use outfall_core::event::{Column, ColumnType, TableName};

    use super::*;

    /// Each column is written as `name`, `name type` or `name type default`. The first one is the primary key.
    fn outbox(name: &str, columns: &[&str], row_count: Option<u64>) -> Outbox {
        let column = |text: &&str| {
            let mut words = text.split(' ').map(str::to_owned);
            let name = words.next().unwrap();
            let base = words.next().unwrap_or_default();
            Column::with_type(name, ColumnType { base, default: words.next(), ..ColumnType::default() })
        };
        let columns = Vec::from_iter(columns.iter().map(column));
        let table = OutboxTable {
            name: TableName { schema: "public".into(), name: name.into() },
            primary_key: vec![columns[0].name.clone()],
            columns,
            has_uuid_key: true,
            has_forwarder_envelope: None,
        };
        Outbox { table, row_count }
    }

    #[test]
    fn only_an_integer_that_can_count_an_entitys_events_becomes_the_sequence() {
        let cases: [(&[&str], Option<&str>); 7] = [
            (&["id", "Version int4"], Some(r#"sequence = "Version""#)),
            (&["id", "Version varchar"], None),
            (&["id", "sequence text", "version int8"], Some(r#"sequence = "version""#)),
            (&["id", "sequence text"], Some("sequence = false")),
            (&["id", "sequence int8 nextval('s')"], Some("sequence = false")),
            (&["sequence_number int8"], None),
            (&["id", "sequence int2"], Some(r#"sequence = "sequence""#)),
        ];
        for (columns, expected) in cases {
            let lines = outbox_section(&outbox("outbox", columns, Some(0)));
            let line = lines.iter().find(|line| line.starts_with("sequence"));
            assert_eq!(line.map(String::as_str), expected, "{columns:?}");
        }
    }

    #[test]
    fn each_comment_stays_beside_the_key_that_it_explains() {
        let outboxes = [
            outbox("outbox", &["EventId", "aggregate_type", "aggregate_id", "body"], None),
            outbox("old_outbox", &["id", "topic", "data", "created_at"], Some(1)),
        ];
        let expected = r#"# The slot (outfall_shop) and the checkpoint are named after this, so do not change it later.
name = "shop"

[postgres]
url = "postgres://outfall:${env:DB_PASSWORD}@db/shop"

[kafka]
brokers = "kafka:9092"
# Without this, the topics must exist.
# create_topics = { partitions = 6 }

[[outbox]]
table = "public.outbox"
# {column} stands for that column's value.
topic = "outbox.event.{aggregate_type}"
id = "EventId"
key = "aggregate_id"
payload = "body"
# The table may already hold rows. Uncomment true to publish existing rows, or false to skip them.
# backfill = true
# backfill = false

[[outbox]]
table = "public.old_outbox"
# {column} stands for that column's value.
topic = "{topic}"
id = "id"
# Choose one of: id, topic, data, created_at
# Or a member of a JSON column, as in "column->>member". Or false, for no key and no order.
key = "?"
payload = "data"
# The table already holds 1 row. Uncomment true to publish existing rows, or false to skip them.
# backfill = true
# backfill = false
backfill_order = "created_at"
"#;
        let file = render("shop", "postgres://outfall:${env:DB_PASSWORD}@db/shop", "kafka:9092", &outboxes);
        assert_eq!(file, format!("{expected}\n{CONSUMER_TRAPS}"));
    }
}
