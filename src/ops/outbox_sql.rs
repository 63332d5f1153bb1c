//! Chooses an outbox's rows by their records' topic and key. SQL works these out, unless they come from a member of a
//! JSON column.

use std::collections::BTreeSet;
use std::slice;

use openssl::sha::sha256;
use outfall_core::capture::{ColumnPath, OutboxConfig};
use outfall_core::event::{ColumnKind, Identifier};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::with_commas;

use super::outbox_members::{self, Member};
use crate::backfill::work_table::{SnapshotSession, column_text_sql};
use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, literal};

const MAX_TOPICS: usize = 4096;
/// The most rows that can be chosen by a key that comes from a member. Each adds a digest to the SQL.
const MAX_ROWS_OF_MEMBER_KEY: usize = 100_000;

fn column_name<'a>(table: &'a Table, name: &'a Identifier) -> &'a str {
    table.column(name).map_or(&name.text, |column| &column.name)
}

/// Returns an expression for a column's value, as the stream would print it.
pub fn column_text(table: &Table, name: &Identifier) -> String {
    column_text_sql(column_name(table, name))
}

/// Narrows `condition` to the rows that the outbox's `where` admits.
pub fn admitted_rows(table: &Table, outbox: &OutboxConfig, condition: String) -> String {
    let Some(filter) = &outbox.filter else { return condition };
    format!("{condition} AND {}", filter.to_sql(|name| Identifier::quote(column_name(table, name)), literal))
}

/// Returns an expression for a row's topic, before any rewrite, and with a whole column in place of each member.
pub fn topic(table: &Table, outbox: &OutboxConfig) -> String {
    let mut paths = outbox.topic.paths().into_iter();
    let mut parts = Vec::new();
    for fixed in outbox.topic.literals() {
        parts.push(literal(fixed));
        parts.extend(paths.next().map(|path| column_text(table, &path.column)));
    }
    format!("({}::text)", parts.join(" || "))
}

/// Returns a condition that holds for the rows whose record has this key.
pub async fn has_key(
    session: &Session,
    table: &Table,
    outbox: &OutboxConfig,
    key: &str,
) -> Result<String, Fault> {
    let Some(path) = &outbox.key else { return Ok("false".to_owned()) };
    if !path.is_whole_column() {
        return has_member(session, table, path, key).await;
    }
    Ok(match table.column(&path.column) {
        Some(column) if column.kind == ColumnKind::Bytea => {
            format!("{} = decode('{}', 'hex')", Identifier::quote(&column.name), hex::encode(key))
        }
        _ => format!("{} = {}", column_text(table, &path.column), literal(key)),
    })
}

/// Reads the table, and returns a condition for the rows in which `path` finds `key`. It lists the digests of their JSON.
async fn has_member(session: &Session, table: &Table, path: &ColumnPath, key: &str) -> Result<String, Fault> {
    let mut digests = BTreeSet::new();
    let note_match = |members: &[Member<'_>]| {
        let matches = members.iter().filter(|member| member.value.as_deref() == Some(key.as_bytes()));
        digests.extend(matches.map(|member| hex::encode(sha256(member.column_text))));
        if digests.len() <= MAX_ROWS_OF_MEMBER_KEY {
            return Ok(());
        }
        let limit = with_commas(MAX_ROWS_OF_MEMBER_KEY as u64);
        let cause = format!("more than {limit} rows of {} have this key", table.name);
        Err(Fault::new(Code::Table, cause, "Choose them with --where instead."))
    };
    outbox_members::visit(session, table, slice::from_ref(path), "true", None, note_match).await?;
    Ok(format!(
        "encode(sha256(convert_to({}, pg_client_encoding())), 'hex') = ANY ('{{{}}}')",
        column_text(table, &path.column),
        Vec::from_iter(digests).join(",")
    ))
}

/// Returns the topics of the rows that meet `condition`. With `max_rows`, it looks at only that many rows.
pub async fn topics(
    snapshot: &SnapshotSession,
    table: &Table,
    outbox: &OutboxConfig,
    condition: &str,
    max_rows: Option<u64>,
) -> Result<Vec<String>, Fault> {
    let session = &snapshot.session;
    let condition = admitted_rows(table, outbox, condition.to_owned());
    let paths = outbox.topic.paths();
    let mut topics = BTreeSet::new();
    let mut add = |topic: Option<Vec<u8>>| {
        topics.extend(topic);
        if topics.len() <= MAX_TOPICS {
            return Ok(());
        }
        let cause = format!("the rows of {} belong in more than {MAX_TOPICS} topics", table.name);
        Err(Fault::new(Code::Topic, cause, "Narrow them down with --where."))
    };
    if paths.iter().all(ColumnPath::is_whole_column) {
        let limit = max_rows.map_or("ALL".to_owned(), |rows| rows.to_string());
        let sql = format!(
            "SELECT DISTINCT * FROM (SELECT {} FROM {} WHERE {condition} LIMIT {limit}) s(topic) \
             WHERE topic IS NOT NULL LIMIT {}",
            topic(table, outbox),
            table.name.sql(),
            MAX_TOPICS + 1
        );
        for row in session.long_query("compare the table with the topics", &sql).await? {
            add(Some(row.get::<String>(0)?.into_bytes()))?;
        }
    } else {
        let add_topic = |members: &[Member<'_>]| add(render_topic(outbox, members));
        outbox_members::visit(session, table, &paths, &condition, max_rows, add_topic).await?;
    }
    let rewrite = |topic: Vec<u8>| {
        let topic = String::from_utf8_lossy(&topic);
        outbox.transforms.topic_of(&topic).unwrap_or_else(|_| topic.into_owned())
    };
    Ok(topics.into_iter().map(rewrite).collect())
}

/// Returns `None` if one of the placeholders has no value.
fn render_topic(outbox: &OutboxConfig, members: &[Member<'_>]) -> Option<Vec<u8>> {
    let mut topic = Vec::new();
    let value = |index: usize| members.get(index).and_then(|member| member.value.as_deref()).ok_or(());
    outbox.topic.render(&mut topic, value).ok()?;
    Some(topic)
}
