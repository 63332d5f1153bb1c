//! Finds the rows of a table that a set of records lacks, inside Postgres, so that neither side has
//! to fit into memory.
//!
//! A row and a record match when topic, id, key and payload do. The id alone would not do: after a
//! restore, a serial column gives the same ids to other events. A UUID is never given twice, so with one the
//! payload may differ, as it does after a change from json to jsonb.

use bytes::{BufMut, BytesMut};
use openssl::sha::Sha256;
use outfall_core::capture::OutboxConfig;
use outfall_core::event::{ColumnKind, Identifier};
use outfall_core::fault::{Code, Fault};

use crate::backfill::work_table::{SnapshotSession, printed};
use crate::postgres::catalog::table::Table;
use crate::postgres::literal;

const DOING: &str = "compare the table with the topics";
const BUFFER_BYTES: usize = 1024 * 1024;
const MAX_TOPICS: usize = 4096;
const UUID_PATTERN: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";

/// A topic, an id, a key and a value.
pub type Fields<'a> = [Option<&'a [u8]>; 4];

pub struct Digests<'a> {
    view: &'a SnapshotSession,
    buffer: BytesMut,
}

impl<'a> Digests<'a> {
    /// They are kept inside the view's transaction, as its snapshot would not see them otherwise.
    pub async fn new(view: &'a SnapshotSession) -> Result<Digests<'a>, Fault> {
        view.session
            .query(DOING, "CREATE TEMPORARY TABLE pg_temp.outfall_published (digest bytea, outfall_row bytea) ON COMMIT DROP")
            .await?;
        Ok(Digests { view, buffer: BytesMut::new() })
    }

    pub async fn add(&mut self, record: Fields<'_>) -> Result<(), Fault> {
        self.put(&format!("{}\t\\N\n", digest(record))).await
    }

    /// The row counts as published if there is this record, which is an encoding of it.
    pub async fn add_variant(&mut self, row: Fields<'_>, record: Fields<'_>) -> Result<(), Fault> {
        self.put(&format!("{}\t{}\n", digest(record), digest(row))).await
    }

    async fn put(&mut self, line: &str) -> Result<(), Fault> {
        self.buffer.put_slice(line.as_bytes());
        if self.buffer.len() >= BUFFER_BYTES { self.send().await } else { Ok(()) }
    }

    pub async fn finish(mut self) -> Result<(), Fault> {
        self.send().await?;
        let sql = "ANALYZE pg_temp.outfall_published; INSERT INTO pg_temp.outfall_published \
                   SELECT v.outfall_row FROM pg_temp.outfall_published v WHERE v.outfall_row IS NOT NULL \
                   AND EXISTS (SELECT FROM pg_temp.outfall_published r WHERE r.digest = v.digest AND r.outfall_row IS NULL); \
                   DELETE FROM pg_temp.outfall_published WHERE outfall_row IS NOT NULL";
        self.view.session.long_query(DOING, sql).await.map(drop)
    }

    async fn send(&mut self) -> Result<(), Fault> {
        self.view.session.copy_in(DOING, "pg_temp.outfall_published", self.buffer.split().freeze()).await
    }
}

/// As `COPY` takes it.
pub fn digest([topic, id, key, payload]: Fields<'_>) -> String {
    let mut hash = Sha256::new();
    for field in [topic, id, key, payload.filter(|_| !id.is_some_and(is_uuid))] {
        hash.update(&field.map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
        hash.update(field.unwrap_or_default());
    }
    format!("\\\\x{}", hex::encode(hash.finish()))
}

/// The same test as `UUID_PATTERN`.
fn is_uuid(id: &[u8]) -> bool {
    id.len() == uuid::fmt::Hyphenated::LENGTH && uuid::Uuid::try_parse_ascii(id).is_ok()
}

/// A condition that holds for the rows that no digest stands for.
pub fn lacking(table: &Table, outbox: &OutboxConfig) -> String {
    let encoded = |text: String| format!("convert_to({text}, pg_client_encoding())");
    let bytes = |typed: &Identifier| match table.column(typed) {
        Some(column) if column.kind == ColumnKind::Bytea => Identifier::quote(&column.name),
        _ => encoded(text(table, typed)),
    };
    let fields = [
        encoded(topic(table, outbox)),
        encoded(text(table, &outbox.id)),
        bytes(&outbox.key),
        format!(
            "CASE WHEN {} COLLATE \"C\" ~ '{UUID_PATTERN}' THEN NULL ELSE {} END",
            text(table, &outbox.id),
            bytes(&outbox.payload)
        ),
    ];
    let fields =
        fields.map(|field| format!("coalesce(int4send(octet_length({field})) || {field}, int4send(-1))"));
    format!(
        "NOT EXISTS (SELECT FROM pg_temp.outfall_published p(outfall_digest) WHERE outfall_digest = sha256({}))",
        fields.join(" || ")
    )
}

/// A condition that holds for the rows whose record has this key.
pub fn has_key(table: &Table, outbox: &OutboxConfig, key: &str) -> String {
    match table.column(&outbox.key) {
        Some(column) if column.kind == ColumnKind::Bytea => {
            format!("{} = decode('{}', 'hex')", Identifier::quote(&column.name), hex::encode(key))
        }
        _ => format!("{} = {}", text(table, &outbox.key), literal(key)),
    }
}

/// The topics that the table's rows belong in, or the first `sample` of its rows.
pub async fn topics(
    view: &SnapshotSession,
    table: &Table,
    outbox: &OutboxConfig,
    condition: &str,
    sample: Option<u64>,
) -> Result<Vec<String>, Fault> {
    let sample = sample.map_or("ALL".to_owned(), |rows| rows.to_string());
    let sql = format!(
        "SELECT DISTINCT * FROM (SELECT {} FROM {} WHERE {condition} LIMIT {sample}) s LIMIT {}",
        topic(table, outbox),
        table.name.sql(),
        MAX_TOPICS + 1
    );
    let rows = view.session.long_query(DOING, &sql).await?;
    if rows.len() > MAX_TOPICS {
        let cause = format!("the rows of {} belong in more than {MAX_TOPICS} topics", table.name);
        return Err(Fault::new(Code::Topic, cause, "Narrow them down with --where."));
    }
    let rewrite = |topic: String| {
        let rewritten = outbox.rewrite.as_ref().and_then(|rewrite| rewrite.apply(topic.as_bytes()).ok()?);
        rewritten.map_or(topic, |bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    rows.iter().filter_map(|row| row.optional(0).transpose()).map(|topic| topic.map(rewrite)).collect()
}

fn text(table: &Table, typed: &Identifier) -> String {
    printed(table.column(typed).map_or(&typed.text, |column| &column.name))
}

fn topic(table: &Table, outbox: &OutboxConfig) -> String {
    let mut columns = outbox.topic.columns().iter();
    let part = |fixed: &String| match columns.next() {
        Some(column) => format!("{} || {}", literal(fixed), text(table, column)),
        None => literal(fixed),
    };
    format!("({}::text)", outbox.topic.literals().iter().map(part).collect::<Vec<_>>().join(" || "))
}
