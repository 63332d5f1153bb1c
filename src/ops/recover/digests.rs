//! Finds the rows of an outbox that the topics lack. A digest of each record goes into a temporary table, and
//! Postgres compares the rows with those digests, so neither side has to fit in memory.
//!
//! A row matches a record if the topic, the id, the key and the payload are equal. The id alone is not enough,
//! because after a restore a serial column gives the same ids to other events. A UUID is never given twice, so
//! with a UUID the payload may differ, as it does after the column changes from json to jsonb.

use bytes::{BufMut, BytesMut};
use openssl::sha::Sha256;
use outfall_core::capture::OutboxConfig;
use outfall_core::event::{ColumnKind, Identifier};
use outfall_core::fault::Fault;

use crate::backfill::work_table::SnapshotSession;
use crate::ops::outbox_sql::{column_text, topic};
use crate::postgres::catalog::table::Table;

const DOING: &str = "compare the table with the topics";
const BUFFER_BYTES: usize = 1024 * 1024;
const UUID_PATTERN: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";

/// The topic, the id, the key and the value of a record or a row.
pub type Fields<'a> = [Option<&'a [u8]>; 4];

/// Fills the temporary table of digests.
pub struct Digests<'a> {
    snapshot: &'a SnapshotSession,
    buffer: BytesMut,
}

impl<'a> Digests<'a> {
    /// Creates the table inside the snapshot's own transaction, because the snapshot would not see its rows
    /// otherwise.
    pub async fn new(snapshot: &'a SnapshotSession) -> Result<Digests<'a>, Fault> {
        snapshot.session
            .query(DOING, "CREATE TEMPORARY TABLE pg_temp.outfall_published (digest bytea, outfall_row bytea) ON COMMIT DROP")
            .await?;
        Ok(Digests { snapshot, buffer: BytesMut::new() })
    }

    /// Adds a record that is in a topic.
    pub async fn add(&mut self, record: Fields<'_>) -> Result<(), Fault> {
        self.push_line(&format!("{}\t\\N\n", digest(record))).await
    }

    /// Notes that `record` is an encoding of `row`. If the topics have that record, the row counts as published.
    pub async fn add_variant(&mut self, row: Fields<'_>, record: Fields<'_>) -> Result<(), Fault> {
        self.push_line(&format!("{}\t{}\n", digest(record), digest(row))).await
    }

    async fn push_line(&mut self, line: &str) -> Result<(), Fault> {
        self.buffer.put_slice(line.as_bytes());
        if self.buffer.len() >= BUFFER_BYTES { self.flush().await } else { Ok(()) }
    }

    /// Adds the digest of each row that has a published variant, and deletes the variants.
    /// Call this before [`is_unpublished`] is used.
    pub async fn finish(mut self) -> Result<(), Fault> {
        self.flush().await?;
        let sql = "ANALYZE pg_temp.outfall_published; INSERT INTO pg_temp.outfall_published \
                   SELECT v.outfall_row FROM pg_temp.outfall_published v WHERE v.outfall_row IS NOT NULL \
                   AND EXISTS (SELECT FROM pg_temp.outfall_published r WHERE r.digest = v.digest AND r.outfall_row IS NULL); \
                   DELETE FROM pg_temp.outfall_published WHERE outfall_row IS NOT NULL";
        self.snapshot.session.long_query(DOING, sql).await.map(drop)
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        self.snapshot.session.copy_in(DOING, "pg_temp.outfall_published", self.buffer.split().freeze()).await
    }
}

/// Returns the digest as a bytea in the text format of `COPY`. [`is_unpublished`] computes the same in SQL.
pub fn digest([topic, id, key, payload]: Fields<'_>) -> String {
    let mut hash = Sha256::new();
    let payload = if id.is_some_and(is_uuid) { None } else { payload };
    for field in [topic, id, key, payload] {
        hash.update(&field.map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
        hash.update(field.unwrap_or_default());
    }
    format!("\\\\x{}", hex::encode(hash.finish()))
}

/// This must agree with `UUID_PATTERN`.
fn is_uuid(id: &[u8]) -> bool {
    id.len() == uuid::fmt::Hyphenated::LENGTH && uuid::Uuid::try_parse_ascii(id).is_ok()
}

/// Returns an SQL condition that holds for the rows whose digest is not in the table.
pub fn is_unpublished(table: &Table, outbox: &OutboxConfig) -> String {
    let encoded = |text: String| format!("convert_to({text}, pg_client_encoding())");
    let bytes = |name: &Identifier| match table.column(name) {
        Some(column) if column.kind == ColumnKind::Bytea => Identifier::quote(&column.name),
        _ => encoded(column_text(table, name)),
    };
    let fields = [
        encoded(topic(table, outbox)),
        encoded(column_text(table, &outbox.id)),
        outbox.key.as_ref().map_or("NULL::bytea".to_owned(), |key| bytes(&key.column)),
        format!(
            "CASE WHEN {} COLLATE \"C\" ~ '{UUID_PATTERN}' THEN NULL ELSE {} END",
            column_text(table, &outbox.id),
            bytes(&outbox.payload.column)
        ),
    ];
    let fields =
        fields.map(|field| format!("coalesce(int4send(octet_length({field})) || {field}, int4send(-1))"));
    format!(
        "NOT EXISTS (SELECT FROM pg_temp.outfall_published p(outfall_digest) WHERE outfall_digest = sha256({}))",
        fields.join(" || ")
    )
}
