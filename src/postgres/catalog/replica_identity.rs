//! Replica identity: what the WAL keeps of a row that is updated or deleted. Postgres refuses both on a
//! table that has none, as soon as any publication asks for them.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;

use super::table::Table;
use crate::postgres::row::oid_array;
use crate::postgres::session::Session;

const DOING: &str = "read the tables' replica identities";

/// The tables and partitions whose updates and deletes would fail once they were published. A partitioned
/// table without a key counts, since its next partition will be one of them.
const UNIDENTIFIED: &str = "SELECT oid FROM pg_class c WHERE relkind IN ('r', 'p') AND CASE \
    WHEN relkind = 'p' THEN NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) \
    WHEN relreplident = 'f' THEN current_setting('server_version_num')::int >= 180000 \
      AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped) \
    ELSE NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate \
      AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END \
      AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey) AND attgenerated <> '' \
        AND current_setting('server_version_num')::int >= 180000)) END";

#[derive(Clone, Debug)]
pub struct ReplicaIdentity {
    /// It and all its partitions have REPLICA IDENTITY FULL.
    pub is_whole: bool,
    /// The table or a partition that has none, as SQL.
    pub lacking: Option<String>,
    pub has_large_values: bool,
    /// The trigger of `sql/` keeps a column equal to the transaction's context.
    pub tracks_context: bool,
    pub has_deferrable_key: bool,
}

fn tree(oid: &str) -> String {
    format!("(SELECT {oid}::regclass UNION SELECT relid FROM pg_partition_tree({oid}))")
}

pub async fn read(session: &Session, table: &Table) -> Result<ReplicaIdentity, Fault> {
    let sql = format!(
        "SELECT bool_and(relreplident = 'f'), ({UNIDENTIFIED} AND c.oid IN {0} LIMIT 1)::regclass, bool_or(reltoastrelid <> 0), \
           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = {1} AND tgname = 'outfall_track_context' AND tgenabled <> 'D'), \
           EXISTS (SELECT FROM pg_index WHERE indrelid = {1} AND indisprimary AND NOT indimmediate) \
         FROM pg_class WHERE oid IN {0}",
        tree(&table.oid.to_string()),
        table.oid
    );
    let row = session.query_one(DOING, &sql).await?;
    let lacking = row.optional::<String>(1)?.map(|name| printable(name.as_bytes()));
    Ok(ReplicaIdentity {
        is_whole: row.flag(0),
        lacking,
        has_large_values: row.flag(2),
        tracks_context: row.flag(3),
        has_deferrable_key: row.flag(4),
    })
}

/// A condition: the table or one of its partitions has no replica identity. `oid` is SQL.
pub fn is_lacking(oid: &str) -> String {
    format!("EXISTS ({UNIDENTIFIED} AND c.oid IN {})", tree(oid))
}

/// A condition: the table cannot join the publication, and is not in it yet. Both are SQL.
pub fn is_unfit(oid: &str, publication: &str) -> String {
    format!(
        "{} AND {oid} NOT IN (SELECT relid FROM pg_publication, pg_get_publication_tables(pubname::text) WHERE pubname = {publication})",
        is_lacking(oid)
    )
}

/// Those of the tables of which that holds.
pub async fn unfit(session: &Session, oids: &[u32], publication: &str) -> Result<Vec<u32>, Fault> {
    let sql = format!(
        "SELECT t FROM unnest({}) t WHERE {}",
        oid_array(oids),
        is_unfit("t", &crate::postgres::row::literal(publication))
    );
    session.query(DOING, &sql).await?.iter().map(|row| row.get(0)).collect()
}

/// `part` is a table or a partition, as SQL.
pub fn lacking(part: &str) -> Fault {
    Fault::new(
        Code::Table,
        format!(
            "{part} has no replica identity that Postgres can publish, so the application's updates and deletes there would fail once they were published"
        ),
        format!(
            "Give it a primary key that is not deferrable, and run ALTER TABLE {part} REPLICA IDENTITY DEFAULT; \
             Or run ALTER TABLE {part} REPLICA IDENTITY FULL; A partitioned table needs the key, since a new partition does not inherit FULL. \
             From Postgres 18 on, the identity may hold no generated column."
        ),
    )
}
