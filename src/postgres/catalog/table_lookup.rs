//! Finds tables by their names, and lists those that patterns can match. No query here locks a table.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::event::{Identifier, Lsn, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, printable};

use crate::postgres::row::{Row, literal, oid_array};
use crate::postgres::session::Session;

/// The most tables that [`list`] returns.
const MAX_NAMES: usize = 10_000;
/// The most tables that patterns are matched against.
const MAX_CANDIDATES: usize = 200_000;
const DOING: &str = "read the catalog";

/// A table, a view or a foreign table that a connector file names.
#[derive(Clone, Debug)]
pub struct Located {
    pub oid: u32,
    pub name: TableName,
    pub is_table: bool,
}

/// A table that a pattern could match.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: TableName,
    pub oid: u32,
    /// The OIDs of the partitioned tables that this one is a partition of, at any level.
    pub ancestors: Vec<u32>,
    pub is_partitioned: bool,
    pub is_logged: bool,
    /// Whether the table, or its schema, belongs to an extension.
    pub is_from_extension: bool,
}

/// The tables and schemas of a database, apart from those of the system.
#[derive(Default)]
pub struct Listing {
    /// In the order of their OIDs.
    pub tables: Vec<Candidate>,
    /// The schemas that belong to no extension.
    pub ordinary_schemas: BTreeSet<String>,
    /// The end of the WAL just after the tables were listed.
    pub read_at: Lsn,
}

pub struct ColumnNames {
    pub names: Vec<String>,
    /// `DETACH PARTITION` rewrites the catalog row of every column. So this is false if any column is still as
    /// `CREATE TABLE` wrote it.
    pub may_be_detached: bool,
}

/// Finds what each pair of a schema and a table refers to. [`Identifier::find`] decides between names that differ in case.
pub async fn locate(
    session: &Session,
    names: &[(&Identifier, &Identifier)],
) -> Result<Vec<Option<Located>>, Fault> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let spellings = |name: &Identifier| [name.text.to_lowercase(), name.text.to_ascii_lowercase()];
    let mut wanted = BTreeSet::new();
    for (index, (schema, table)) in names.iter().enumerate() {
        for schema in spellings(schema) {
            wanted.extend(
                spellings(table).map(|table| format!("({index}, {}, {})", literal(&schema), literal(&table))),
            );
        }
    }
    // A name has the collation "C", so `lower` changes only its ASCII letters.
    let sql = format!(
        "SELECT DISTINCT n.nspname, c.relname, c.oid, c.relkind IN ('r', 'p'), number \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
           JOIN (VALUES {}) wanted(number, schema, name) ON lower(n.nspname) = schema AND lower(c.relname) = name \
         WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f')",
        Vec::from_iter(wanted).join(", ")
    );
    let mut similar = BTreeMap::<usize, Vec<Located>>::new();
    for row in session.query(DOING, &sql).await? {
        let located = Located { oid: row.get(2)?, name: name_in(&row)?, is_table: row.flag(3) };
        similar.entry(row.get(4)?).or_default().push(located);
    }
    let choose = |(index, (schema, table)): (usize, &(&Identifier, &Identifier))| {
        let mut similar = similar.remove(&index)?;
        let schemas =
            Vec::from_iter(BTreeSet::from_iter(similar.iter().map(|found| found.name.schema.clone())));
        let schema = &schemas[schema.find(schemas.iter().map(String::as_str))?];
        similar.retain(|found| found.name.schema == *schema);
        let chosen = table.find(similar.iter().map(|found| &*found.name.name))?;
        Some(similar.swap_remove(chosen))
    };
    Ok(names.iter().enumerate().map(choose).collect())
}

/// Reads a name from the first two columns of `row`.
fn name_in(row: &Row) -> Result<TableName, Fault> {
    Ok(TableName { schema: row.get(0)?, name: row.get(1)? })
}

/// Lists the tables, except for system tables and partitions. Those with "outbox" in their name come first.
pub async fn list(session: &Session) -> Result<Vec<TableName>, Fault> {
    let sql = format!(
        "SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
         WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname !~ '^(pg_|information_schema$)' \
         ORDER BY c.relname ~* 'outbox' DESC, 1, 2 LIMIT {MAX_NAMES}"
    );
    session.query(DOING, &sql).await?.iter().map(name_in).collect()
}

/// Like [`list`], for the tables that have one of these columns. The names must be in lower case, without underscores.
pub async fn with_any_column(session: &Session, columns: &[String]) -> Result<Vec<TableName>, Fault> {
    let sql = format!(
        "SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
         WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname !~ '^(pg_|information_schema$)' \
           AND c.oid IN (SELECT attrelid FROM pg_attribute WHERE lower(replace(attname, '_', '')) IN ({})) \
         ORDER BY 1, 2 LIMIT {MAX_NAMES}",
        Vec::from_iter(columns.iter().map(|column| literal(column))).join(", ")
    );
    session.query(DOING, &sql).await?.iter().map(name_in).collect()
}

/// Lists what patterns can match.
pub async fn candidates(session: &Session) -> Result<Listing, Fault> {
    let of_extensions = |catalog: &str| {
        format!("(SELECT objid FROM pg_depend WHERE classid = '{catalog}'::regclass AND deptype = 'e')")
    };
    let sql = format!(
        "SELECT n.nspname, c.relname, c.oid, relkind = 'p', relpersistence = 'p', c.oid IN {} OR n.oid IN {}, \
           CASE WHEN relispartition THEN \
             (SELECT string_agg(relid::oid::text, ' ') FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) END \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
         WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^(pg_|information_schema$)' ORDER BY c.oid LIMIT {}",
        of_extensions("pg_class"),
        of_extensions("pg_namespace"),
        MAX_CANDIDATES + 1
    );
    let rows = session.query(DOING, &sql).await?;
    if rows.len() > MAX_CANDIDATES {
        let cause = format!("the database has more than {MAX_CANDIDATES} tables to match patterns against");
        return Err(Fault::new(Code::Table, cause, "Name each table."));
    }
    let mut listing = Listing::default();
    for row in rows {
        let ancestors = row.optional::<String>(6)?.unwrap_or_default();
        listing.tables.push(Candidate {
            name: name_in(&row)?,
            oid: row.get(2)?,
            ancestors: ancestors.split(' ').filter_map(|oid| oid.parse().ok()).collect(),
            is_partitioned: row.flag(3),
            is_logged: row.flag(4),
            is_from_extension: row.flag(5),
        });
    }
    let sql = format!(
        "SELECT nspname, pg_current_wal_insert_lsn() FROM pg_namespace WHERE oid NOT IN {}",
        of_extensions("pg_namespace")
    );
    for row in session.query(DOING, &sql).await? {
        listing.ordinary_schemas.insert(row.get(0)?);
        listing.read_at = row.get(1)?;
    }
    Ok(listing)
}

/// Returns the columns of each of these tables that exists.
pub async fn column_names(session: &Session, oids: &[u32]) -> Result<BTreeMap<u32, ColumnNames>, Fault> {
    let sql = format!(
        "SELECT own.attrelid, own.attname, own.xmin = system.xmin AND own.cmin = system.cmin \
         FROM pg_attribute own JOIN pg_attribute system ON system.attrelid = own.attrelid AND system.attnum = -1 \
         WHERE own.attrelid = ANY ({}) AND own.attnum > 0 AND NOT own.attisdropped ORDER BY own.attnum",
        oid_array(oids)
    );
    let mut tables = BTreeMap::new();
    for row in session.query(DOING, &sql).await? {
        let columns =
            tables.entry(row.get(0)?).or_insert(ColumnNames { names: Vec::new(), may_be_detached: true });
        columns.names.push(row.get(1)?);
        columns.may_be_detached &= !row.flag(2);
    }
    Ok(tables)
}

/// Returns the name of each table in `oids` that exists, and is not a partition of a table in `roots`.
pub async fn existing(
    session: &Session,
    oids: &[u32],
    roots: &[u32],
) -> Result<BTreeMap<u32, TableName>, Fault> {
    let sql = format!(
        "SELECT n.nspname, c.relname, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
         WHERE c.oid = ANY ({}) AND NOT (relispartition \
           AND EXISTS (SELECT FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid AND relid = ANY ({})))",
        oid_array(oids),
        oid_array(roots)
    );
    session.query(DOING, &sql).await?.iter().map(|row| Ok((row.get(2)?, name_in(row)?))).collect()
}

/// Returns the highest OID of any relation.
pub async fn newest_oid(session: &Session) -> Result<u32, Fault> {
    session.query_one(DOING, "SELECT max(oid) FROM pg_class").await?.get(0)
}

/// The fault for a name that refers to nothing. It suggests one of the `known` tables.
pub(super) fn no_such_table(session: &Session, wanted: &str, known: &[String]) -> Fault {
    let fix = match closest_match(wanted, known.iter().map(|name| &**name)) {
        Some(name) => {
            format!("Did you mean {}? Correct `table` in the connector file.", printable(name.as_bytes()))
        }
        None => "Correct `table` in the connector file, or create an outbox with `outfall sql`.".to_owned(),
    };
    let wanted = printable(wanted.as_bytes());
    let database = Identifier::quote_if_needed(&session.endpoint.conninfo.database);
    Fault::new(Code::Table, format!("the table {wanted} does not exist in the database {database}"), fix)
}
