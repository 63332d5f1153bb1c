//! `outfall init`: a connector file that fits the outbox that a database already has.

use std::fmt::Write;

use outfall_core::event::{Identifier, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, quoted};

use crate::config::default_slot;
use crate::postgres::catalog::table::{MAX_COUNTED_ROWS, Table};
use crate::postgres::{Conninfo, Session, schema};

/// Each setting with the column names that it often has, its default first, and whether it must have one.
const COLUMNS: [(&str, &str, bool); 6] = [
    ("id", "id event_id uuid message_id", true),
    ("key", "aggregateid aggregate_id key entity_id message_key partition_key", true),
    ("payload", "payload body data value event_data message content", true),
    ("type", "type event_type message_type", false),
    ("sequence", "sequence sequence_number aggregate_version version", false),
    ("metadata", "metadata meta headers tracingspancontext context baggage", false),
];

const CONSUMER_TRAPS: &str = "\
# Two traps for consumers:
# - A Java consumer reads uncommitted records unless it sets isolation.level=read_committed.
# - Spring Messaging reserves the header name `id`. Under [[outbox]], headers = { event-id = \"id\" } adds a copy.
";

pub struct Request {
    pub url: String,
    pub brokers: String,
    pub name: Option<String>,
    pub table: Option<String>,
}

pub enum Output {
    ConnectorFile(String),
    /// The database has no outbox.
    Sql(String),
}

pub async fn init(request: &Request) -> Result<Output, Fault> {
    let bad_url = |why| {
        Fault::new(
            Code::File,
            format!("the URL cannot be used: {why}"),
            "Write it as postgres://user:password@host:5432/database.",
        )
    };
    let conninfo = Conninfo::parse(request.url.trim(), |name| std::env::var(name).ok()).map_err(bad_url)?;
    let url = Conninfo::replace_passwords(&request.url.trim().replace("${", "$${")).map_err(bad_url)?;
    let session = Session::connect(&conninfo).await?;
    let tables = find_outboxes(&session, request.table.as_deref()).await?;
    if tables.is_empty() {
        return Ok(Output::Sql(schema::all()));
    }
    let name = request.name.as_deref().unwrap_or(&conninfo.database);
    let mut file = format!(
        "# The name gives the slot ({slot}) and the checkpoint theirs, so it must not change later.\nname = {name}\n\n\
         [postgres]\nurl = {url}\n\n[kafka]\nbrokers = {brokers}\n\
         # Without this, the topics must exist.\n# create_topics = {{ partitions = 6 }}\n",
        slot = default_slot(name),
        name = string(name),
        url = toml::Value::from(url),
        brokers = string(&request.brokers),
    );
    for table in &tables {
        file += &describe(table, table.count_rows(&session).await.ok());
    }
    Ok(Output::ConnectorFile(format!("{file}\n{CONSUMER_TRAPS}")))
}

async fn find_outboxes(session: &Session, typed: Option<&str>) -> Result<Vec<Table>, Fault> {
    if let Some(typed) = typed {
        return Ok(vec![match Identifier::path(typed).as_deref() {
            Some([table]) => Table::find(session, &Identifier::new("public"), table).await?,
            Some([schema, table]) => Table::find(session, schema, table).await?,
            _ => {
                return Err(Fault::new(
                    Code::File,
                    format!("{} is not a table's name", quoted(typed)),
                    "Write --table schema.table.",
                ));
            }
        }]);
    }
    let (exact, mut tables) = (|name: &str| Identifier::new(&Identifier::quote(name)), Vec::new());
    for TableName { schema, name } in
        Table::list(session).await?.iter().filter(|table| table.name.to_lowercase().contains("outbox"))
    {
        tables.push(Table::find(session, &exact(schema), &exact(name)).await?);
    }
    // Beside a real outbox, a table such as outbox_lock is none.
    if tables.iter().any(|table| guess(table, COLUMNS[2].1).is_some()) {
        tables.retain(|table| guess(table, COLUMNS[2].1).is_some());
    }
    Ok(tables)
}

fn describe(table: &Table, rows: Option<u64>) -> String {
    let mut text = format!("\n[[outbox]]\ntable = {}\n", string(&table.name.to_string()));
    let topic =
        match (guess(table, "aggregatetype aggregate_type entity_type"), guess(table, "topic destination")) {
            (_, Some(column)) => format!("{{{column}}}"),
            (Some(column), None) => format!("outbox.event.{{{column}}}"),
            (None, None) => "outbox.events".into(),
        };
    let _ = writeln!(text, "# {{column}} stands for that column's value.\ntopic = {}", string(&topic));
    for (setting, names, is_required) in COLUMNS {
        let _ = match guess(table, names) {
            Some(column) => writeln!(text, "{setting} = {}", string(column)),
            None if is_required => {
                let columns: Vec<_> =
                    table.columns.iter().map(|column| printable(column.name.as_bytes())).collect();
                writeln!(text, "# Choose one of: {}\n{setting} = \"?\"", columns.join(", "))
            }
            None => Ok(()),
        };
    }
    let held = match rows {
        Some(0) => return text,
        Some(rows @ ..=MAX_COUNTED_ROWS) => format!("already holds {}", counted(rows, "row")),
        Some(_) => format!("already holds more than {}", counted(MAX_COUNTED_ROWS, "row")),
        None => "may already hold rows".into(),
    };
    let order = guess(table, "created_at created timestamp occurred_at").filter(|_| table.has_uuid_key);
    let order = order.map_or(String::new(), |column| format!("backfill_order = {}\n", string(column)));
    format!(
        "{text}# The table {held}. Choose one: publish them first, or leave them.\n# backfill = true\n# backfill = false\n{order}"
    )
}

/// Letter case and underscores do not matter.
fn guess<'a>(table: &'a Table, names: &str) -> Option<&'a str> {
    let plain = |name: &str| name.replace('_', "").to_lowercase();
    names
        .split(' ')
        .find_map(|name| table.columns.iter().find(|column| plain(&column.name) == plain(name)))
        .map(|column| &*column.name)
}

fn string(text: &str) -> toml::Value {
    text.replace("${", "$${").into()
}
