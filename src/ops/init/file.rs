//! Writes the connector file that `outfall init` prints, with comments on the choices that the user must make.

use outfall_core::text::{counted, printable};
use toml_edit::{ArrayOfTables, DocumentMut};

use super::columns::{Guess, OutboxTable, guess_backfill_order, guess_columns, guess_topic};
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
    let mut comments = PendingComments::default();
    let mut document = DocumentMut::new();
    let slot = default_slot(name);
    comments.add(&format!(
        "The slot ({slot}) and the checkpoint are named after this, so do not change it later."
    ));
    comments.set_literal(&mut document, "name", name);

    let mut postgres = comments.start_section();
    postgres.insert("url", toml_edit::value(url));
    document.insert("postgres", postgres.into());

    let mut kafka = comments.start_section();
    comments.set_literal(&mut kafka, "brokers", brokers);
    comments.add("Without this, the topics must exist.");
    comments.add("create_topics = { partitions = 6 }");
    document.insert("kafka", kafka.into());

    let sections: ArrayOfTables =
        outboxes.iter().map(|outbox| outbox_section(outbox, &mut comments)).collect();
    document.insert("outbox", sections.into());
    document.set_trailing(format!("{}\n{CONSUMER_TRAPS}", comments.take()));
    document.to_string()
}

fn outbox_section(outbox: &Outbox, comments: &mut PendingComments) -> toml_edit::Table {
    let table = &outbox.table;
    let mut section = comments.start_section();
    comments.set_literal(&mut section, "table", &table.name);
    comments.add("{column} stands for that column's value.");
    comments.set_literal(&mut section, "topic", &guess_topic(table));
    for Guess { key, column, is_required } in guess_columns(table) {
        if let Some(column) = column {
            comments.set_literal(&mut section, key, column);
        } else if is_required {
            let names: Vec<_> = table.columns.iter().map(|column| printable(column.as_bytes())).collect();
            comments.add(&format!("Choose one of: {}", names.join(", ")));
            comments.set_literal(&mut section, key, "?");
        }
    }

    let existing_rows = match outbox.row_count {
        Some(0) => return section,
        Some(rows @ ..=MAX_COUNTED_ROWS) => format!("already holds {}", counted(rows, "row")),
        Some(_) => format!("already holds more than {}", counted(MAX_COUNTED_ROWS, "row")),
        None => "may already hold rows".into(),
    };
    comments.add(&format!(
        "The table {existing_rows}. Uncomment true to publish existing rows, or false to skip them."
    ));
    comments.add("backfill = true");
    comments.add("backfill = false");
    if let Some(column) = guess_backfill_order(table) {
        comments.set_literal(&mut section, "backfill_order", column);
    }
    section
}

/// The comment lines that wait for the next key or section.
///
/// `toml_edit` attaches a comment to whatever follows it. So a comment at the end of one section has to wait
/// for the next section, or for the end of the file.
#[derive(Default)]
struct PendingComments(String);

impl PendingComments {
    fn add(&mut self, line: &str) {
        self.0 += &format!("# {line}\n");
    }

    fn take(&mut self) -> String {
        std::mem::take(&mut self.0)
    }

    /// Returns an empty section that follows the pending comments and a blank line.
    fn start_section(&mut self) -> toml_edit::Table {
        let mut section = toml_edit::Table::new();
        section.decor_mut().set_prefix(self.take() + "\n");
        section
    }

    /// Sets a key, below the pending comments, to a string in which nothing counts as a reference.
    fn set_literal(&mut self, section: &mut toml_edit::Table, key: &str, text: &str) {
        let mut key = toml_edit::Key::new(key);
        key.leaf_decor_mut().set_prefix(self.take());
        section.insert_formatted(&key, toml_edit::value(escape_references(text)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outbox(name: &str, columns: &[&str], row_count: Option<u64>) -> Outbox {
        let columns = columns.iter().map(|column| column.to_string()).collect();
        Outbox { table: OutboxTable { name: name.into(), columns, has_uuid_key: true }, row_count }
    }

    #[test]
    fn each_comment_stays_beside_the_key_that_it_explains() {
        let outboxes = [
            outbox("public.outbox", &["EventId", "aggregate_type", "aggregate_id", "body"], None),
            outbox("public.old_outbox", &["id", "topic", "data", "created_at"], Some(1)),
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
