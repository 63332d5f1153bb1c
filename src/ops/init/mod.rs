//! `outfall init`, which writes a connector file for the outbox tables that a database already has.
//!
//! This file finds the tables. `columns.rs` guesses which column is which, and `file.rs` writes the TOML.

mod columns;
mod file;

use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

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
    /// The outbox table. The default is every table with "outbox" in its name.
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
        outboxes.push(file::Outbox { table: (&table).into(), row_count });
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
    let exact = |name: &str| Identifier::new(&Identifier::quote(name));
    let mut tables = Vec::new();
    for table in table_lookup::list(session).await? {
        if table.name.to_lowercase().contains("outbox") {
            tables.push(Table::find(session, &exact(&table.schema), &exact(&table.name)).await?);
        }
    }
    // If some of these have a payload, the others are helper tables such as `outbox_lock`.
    if tables.iter().any(columns::has_payload) {
        tables.retain(columns::has_payload);
    }
    Ok(tables)
}
