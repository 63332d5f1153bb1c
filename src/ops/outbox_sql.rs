//! SQL that works out, inside Postgres, which topic and key the record of an outbox's row has.

use outfall_core::capture::OutboxConfig;
use outfall_core::event::{ColumnKind, Identifier};
use outfall_core::fault::{Code, Fault};

use crate::backfill::work_table::{SnapshotSession, column_text_sql};
use crate::postgres::catalog::table::Table;
use crate::postgres::literal;

const MAX_TOPICS: usize = 4096;

/// Returns an expression for a column's value, as the stream would print it.
pub fn column_text(table: &Table, name: &Identifier) -> String {
    column_text_sql(table.column(name).map_or(&name.text, |column| &column.name))
}

/// Returns an expression for a row's topic, before any rewrite.
pub fn topic(table: &Table, outbox: &OutboxConfig) -> String {
    let mut columns = outbox.topic.columns().iter();
    let mut parts = Vec::new();
    for fixed in outbox.topic.literals() {
        parts.push(literal(fixed));
        parts.extend(columns.next().map(|column| column_text(table, column)));
    }
    format!("({}::text)", parts.join(" || "))
}

/// Returns a condition that holds for the rows whose record has this key.
pub fn has_key(table: &Table, outbox: &OutboxConfig, key: &str) -> String {
    match table.column(&outbox.key) {
        Some(column) if column.kind == ColumnKind::Bytea => {
            format!("{} = decode('{}', 'hex')", Identifier::quote(&column.name), hex::encode(key))
        }
        _ => format!("{} = {}", column_text(table, &outbox.key), literal(key)),
    }
}

/// Returns the topics of the rows that meet `condition`. With `max_rows`, it looks at only that many rows.
pub async fn topics(
    snapshot: &SnapshotSession,
    table: &Table,
    outbox: &OutboxConfig,
    condition: &str,
    max_rows: Option<u64>,
) -> Result<Vec<String>, Fault> {
    let limit = max_rows.map_or("ALL".to_owned(), |rows| rows.to_string());
    let sql = format!(
        "SELECT DISTINCT * FROM (SELECT {} FROM {} WHERE {condition} LIMIT {limit}) s LIMIT {}",
        topic(table, outbox),
        table.name.sql(),
        MAX_TOPICS + 1
    );
    let rows = snapshot.session.long_query("compare the table with the topics", &sql).await?;
    if rows.len() > MAX_TOPICS {
        let cause = format!("the rows of {} belong in more than {MAX_TOPICS} topics", table.name);
        return Err(Fault::new(Code::Topic, cause, "Narrow them down with --where."));
    }
    let mut topics = Vec::new();
    for row in &rows {
        let Some(topic): Option<String> = row.optional(0)? else { continue };
        let rewritten = outbox.rewrite.as_ref().and_then(|rewrite| rewrite.apply(topic.as_bytes()).ok()?);
        topics.push(rewritten.map_or(topic, |bytes| String::from_utf8_lossy(&bytes).into_owned()));
    }
    Ok(topics)
}
