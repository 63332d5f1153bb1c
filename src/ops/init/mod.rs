//! `outfall init`, which writes a connector file for the outbox tables that a database already has.
//!
//! This file finds the tables. `frameworks/` has the settings for the tables that it recognises, `columns.rs` guesses them
//! for any other, and `file.rs` writes the TOML.

mod columns;
mod file;
mod frameworks;

use outfall_core::capture::ColumnPath;
use outfall_core::event::{Identifier, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use self::columns::OutboxTable;
use super::outbox_members;
use crate::config::defaults::DEFAULT_SCHEMA;
use crate::config::references::escape_references;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::table_lookup;
use crate::postgres::{Conninfo, Session, schema};

pub struct Request {
    pub url: String,
    pub brokers: String,
    /// The connector's name. The default is the database's name.
    pub name: Option<String>,
    /// The outbox table. The default is every table with "outbox" in its name, and those of the known frameworks.
    pub table: Option<String>,
}

pub enum Output {
    ConnectorFile(String),
    /// The database has no outbox, and this SQL creates one.
    Sql(String),
}

pub async fn init(request: &Request) -> Result<Output, Fault> {
    let bad_url = |why| {
        let fix = "Write it as postgres://user:password@host:5432/database.";
        Fault::new(Code::File, format!("the URL cannot be used: {why}"), fix)
    };
    let url = request.url.trim();
    let conninfo = Conninfo::parse(url, |name| std::env::var(name).ok()).map_err(bad_url)?;
    let url_without_passwords = Conninfo::replace_passwords(&escape_references(url)).map_err(bad_url)?;
    let session = Session::connect(&conninfo).await?;
    let tables = match &request.table {
        Some(name) => vec![find_named_table(&session, name).await?],
        None => find_outboxes(&session).await?,
    };
    if tables.is_empty() {
        return Ok(Output::Sql(schema::all()));
    }

    let mut outboxes = Vec::new();
    for table in tables {
        let row_count = table.count_rows(&session).await.ok();
        let has_forwarder_envelope = has_forwarder_envelope(&session, &table).await;
        let table = OutboxTable { has_forwarder_envelope, ..OutboxTable::from(&table) };
        outboxes.push(file::Outbox { table, row_count });
    }
    let name = request.name.as_deref().unwrap_or(&conninfo.database);
    Ok(Output::ConnectorFile(file::render(name, &url_without_passwords, &request.brokers, &outboxes)))
}

async fn find_named_table(session: &Session, name: &str) -> Result<Table, Fault> {
    match Identifier::parse_path(name).as_deref() {
        Some([table]) => Table::find(session, &Identifier::new(DEFAULT_SCHEMA), table).await,
        Some([schema, table]) => Table::find(session, schema, table).await,
        _ => {
            let cause = format!("{} is not a table's name", quoted(name));
            Err(Fault::new(Code::File, cause, "Write --table schema.table."))
        }
    }
}

async fn find_outboxes(session: &Session) -> Result<Vec<Table>, Fault> {
    let is_named_outbox = |name: &TableName| name.name.to_lowercase().contains("outbox");
    let mut names = table_lookup::list(session).await?;
    names.retain(is_named_outbox);
    let markers = Vec::from_iter(frameworks::marker_columns().map(columns::normalize));
    let with_markers = table_lookup::with_any_column(session, &markers).await?;
    names.extend(with_markers.into_iter().filter(|name| !is_named_outbox(name)));

    let names = Vec::from_iter(
        names.iter().map(|name| [Identifier::exact(&name.schema), Identifier::exact(&name.name)]),
    );
    let names = Vec::from_iter(names.iter().map(|[schema, table]| (schema, table)));
    let mut tables: Vec<Table> =
        Table::find_all(session, &names).await?.into_iter().collect::<Result<_, _>>()?;
    let has_framework = |table: &Table| frameworks::recognise(&table.into()).is_some();
    tables.retain(|table| is_named_outbox(&table.name) || has_framework(table));
    // If some of these have a payload, the others are helper tables such as `outbox_lock`.
    let has_payload = |table: &Table| has_framework(table) || columns::has_payload(&table.into());
    if tables.iter().any(has_payload) {
        tables.retain(has_payload);
    }
    Ok(tables)
}

/// Looks at one row of a Watermill table. Returns `None` for another table, or if no row can be read.
async fn has_forwarder_envelope(session: &Session, table: &Table) -> Option<bool> {
    let outbox = OutboxTable::from(table);
    let payload = outbox.find(&["payload"]).filter(|_| frameworks::has_watermill_columns(&outbox))?;
    let path = format!("{}->>{}", Identifier::quote(payload), frameworks::FORWARDER_MEMBER);
    let paths = [ColumnPath::new(&Identifier::new(&path))];
    let mut answer = None;
    let look = |members: &[outbox_members::Member<'_>]| {
        answer = members.first().map(|member| member.value.is_some());
        Ok(())
    };
    outbox_members::visit(session, table, &paths, "true", Some(1), look).await.ok()?;
    answer
}
