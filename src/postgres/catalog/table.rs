//! Finds and describes tables in the catalog, and checks that their rows can be streamed, read and deleted.

use std::sync::Arc;

use outfall_core::description::TableDefinition;
use outfall_core::event::{Column, ColumnHistory, Identifier, TableName, TableShape};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, printable};

use super::definitions;
use crate::postgres::row::{Row, literal, oid_array};
use crate::postgres::session::Session;

/// [`Table::count_rows`] stops counting after this, so that it is quick on a table of any size.
pub const MAX_COUNTED_ROWS: u64 = 1_000_000;
/// The most tables that [`Table::list`] returns.
const MAX_NAMES: usize = 10_000;
/// The most tables that patterns are matched against.
const MAX_CANDIDATES: usize = 200_000;
const DOING: &str = "read the catalog";

#[derive(Clone, Debug)]
pub struct Table {
    pub name: TableName,
    pub oid: u32,
    pub definition: Arc<TableDefinition>,
    /// The columns that the stream carries. Generated columns are not among them.
    pub columns: Vec<Column>,
    pub generated_columns: Vec<String>,
    /// The position of each column, including dropped ones. It is used to match up rows from before an ALTER TABLE.
    pub column_history: ColumnHistory,
    pub primary_key: Vec<String>,
    /// See [`TableDefinition::row_key`].
    pub row_key: Vec<String>,
    /// Whether the table has a `row_key` that SQL can compare and a checkpoint can store. Chunked snapshots need one.
    pub has_comparable_key: bool,
    /// Whether the first column of the primary key is a UUID.
    pub has_uuid_key: bool,
    pub is_partitioned: bool,
    /// Whether the role has the permissions of the table's owner.
    pub is_owned: bool,
    may_delete: bool,
    may_read: bool,
    /// Whether row-level security applies to the role.
    hides_rows: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    ReadAndDelete,
}

impl Table {
    /// Finds the table that a connector file names. [`Identifier::find`] decides between names that differ in case.
    pub async fn find(session: &Session, schema: &Identifier, table: &Identifier) -> Result<Table, Fault> {
        let sql = format!(
            "SELECT n.nspname, c.relname, c.oid, c.relkind, pg_has_role(c.relowner, 'USAGE'), \
               has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'), row_security_active(c.oid), \
               has_table_privilege(c.oid, 'DELETE'), getdatabaseencoding() <> 'SQL_ASCII' \
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND {} AND {}",
            resembles("n.nspname", schema),
            resembles("c.relname", table)
        );
        let rows = session.query(DOING, &sql).await?;
        let in_schema = rows_named(rows, 0, schema);
        let Some(row) = rows_named(in_schema, 1, table).pop() else {
            return Err(no_such_table(session, &format!("{schema}.{table}")).await);
        };
        let name = TableName { schema: row.get(0)?, name: row.get(1)? };
        let kind: char = row.get(3)?;
        if !matches!(kind, 'r' | 'p') {
            let cause = format!("{name} is a view or a foreign table, and Postgres replicates neither");
            return Err(Fault::new(Code::Table, cause, "Name the table that the rows are inserted into."));
        }
        match definitions::read_one(session, row.get(2)?).await? {
            Some(definition) => Ok(Table::new(definition, &row)),
            None => Err(no_such_table(session, &name.to_string()).await),
        }
    }

    /// `row` comes from the query in [`Table::find`].
    fn new(definition: Arc<TableDefinition>, row: &Row) -> Table {
        let key_attributes =
            |key: &[u16]| Vec::from_iter(key.iter().filter_map(|number| definition.attribute(*number)));
        let row_key = key_attributes(definition.row_key());
        // The session cannot compare values of an extension's type, whose operators are outside its search path.
        let is_comparable = row_key.iter().all(|attribute| {
            !attribute.is_generated && !matches!(&*attribute.column.details.base, "" | "hstore" | "ltree")
        });
        let generated = definition.attributes.iter().filter(|attribute| attribute.is_generated);
        let mut column_history = Vec::new();
        for number in 1..=definition.last_number() {
            match definition.attribute(number) {
                Some(attribute) if attribute.is_generated => {}
                attribute => column_history.push(attribute.map(|attribute| attribute.column.name.clone())),
            }
        }
        Table {
            name: definition.name.clone(),
            oid: definition.oid,
            columns: definition.shape().columns,
            generated_columns: generated.map(|attribute| attribute.column.name.clone()).collect(),
            column_history: ColumnHistory(column_history),
            primary_key: definition.names_of(&definition.primary_key),
            row_key: definition.names_of(definition.row_key()),
            has_comparable_key: row.flag(8) && !row_key.is_empty() && is_comparable,
            has_uuid_key: key_attributes(&definition.primary_key)
                .first()
                .is_some_and(|attribute| attribute.column.details.base == "uuid"),
            is_partitioned: definition.is_partitioned,
            is_owned: row.flag(4),
            may_delete: row.flag(7),
            may_read: row.flag(5),
            hides_rows: row.flag(6),
            definition: definition.clone(),
        }
    }

    /// Lists the tables, except for system tables and partitions. Those with "outbox" in their name come first.
    pub async fn list(session: &Session) -> Result<Vec<TableName>, Fault> {
        let sql = format!(
            "SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname !~ '^(pg_|information_schema$)' \
             ORDER BY c.relname ~* 'outbox' DESC, 1, 2 LIMIT {MAX_NAMES}"
        );
        let rows = session.query(DOING, &sql).await?;
        rows.iter().map(|row| Ok(TableName { schema: row.get(0)?, name: row.get(1)? })).collect()
    }

    /// Lists the tables that a pattern can match. Each comes with its OID, and with the OIDs of the partitioned
    /// tables that it is a partition of, at any level.
    pub async fn candidates(session: &Session) -> Result<Vec<(TableName, u32, Vec<u32>)>, Fault> {
        let sql = format!(
            "SELECT n.nspname, c.relname, c.oid, (SELECT string_agg(relid::oid::text, ' ') FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) \
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND n.nspname !~ '^(pg_|information_schema$)' ORDER BY c.oid LIMIT {}",
            MAX_CANDIDATES + 1
        );
        let rows = session.query(DOING, &sql).await?;
        if rows.len() > MAX_CANDIDATES {
            return Err(Fault::new(
                Code::Table,
                format!("the database has more than {MAX_CANDIDATES} tables to match patterns against"),
                "Name each table.",
            ));
        }
        let read = |row: &Row| {
            let ancestors = row.optional::<String>(3)?.unwrap_or_default();
            let ancestors = ancestors.split(' ').filter_map(|oid| oid.parse().ok()).collect();
            Ok((TableName { schema: row.get(0)?, name: row.get(1)? }, row.get(2)?, ancestors))
        };
        rows.iter().map(read).collect()
    }

    /// Returns the OID and name of each table in `oids` that exists, and is not a partition of a table in `roots`.
    pub async fn existing(
        session: &Session,
        oids: &[u32],
        roots: &[u32],
    ) -> Result<Vec<(u32, TableName)>, Fault> {
        let sql = format!(
            "SELECT c.oid, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = ANY ({}) \
               AND NOT EXISTS (SELECT FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid AND relid = ANY ({}))",
            oid_array(oids),
            oid_array(roots)
        );
        let rows = session.query(DOING, &sql).await?;
        rows.iter()
            .map(|row| Ok((row.get(0)?, TableName { schema: row.get(1)?, name: row.get(2)? })))
            .collect()
    }

    /// Returns the highest OID of any relation.
    pub async fn newest_oid(session: &Session) -> Result<u32, Fault> {
        session.query_one(DOING, "SELECT max(oid) FROM pg_class").await?.get(0)
    }

    /// See [`TableDefinition::default_record_key`].
    pub fn default_record_key(&self) -> Vec<String> {
        self.definition.names_of(self.definition.default_record_key())
    }

    /// The names of all columns, including generated ones.
    pub fn all_columns(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| &column.name).chain(&self.generated_columns).map(|name| &**name)
    }

    /// The table as an item of a FROM clause. It includes partitions, but not tables that inherit from this one.
    pub fn sql_from_item(&self) -> String {
        format!("{}{}", if self.is_partitioned { "" } else { "ONLY " }, self.name.sql())
    }

    pub fn shape(&self) -> TableShape {
        TableShape { oid: self.oid, table: self.name.clone(), columns: self.columns.clone() }
    }

    /// Whether the primary key consists of exactly this column.
    pub fn is_keyed_by(&self, name: &Identifier) -> bool {
        let [key] = &self.primary_key[..] else { return false };
        self.column(name).is_some_and(|column| column.name == *key)
    }

    /// Finds the column that a connector file calls `name`.
    pub fn column(&self, name: &Identifier) -> Option<&Column> {
        let index = name.find(self.columns.iter().map(|column| column.name.as_str()))?;
        Some(&self.columns[index])
    }

    /// Returns a fault for each of up to five parts of the table whose rows Postgres would not send: an unlogged
    /// table or partition, a foreign partition, or a table that inherits from an outbox.
    pub async fn problems(&self, session: &Session, is_outbox: bool) -> Result<Vec<Fault>, Fault> {
        let sql = format!(
            "WITH RECURSIVE tree(oid) AS (SELECT {0}::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid AND {1}) \
             SELECT c.oid::regclass, relkind = 'f', relpersistence <> 'p' FROM tree JOIN pg_class c USING (oid) \
             WHERE relkind = 'f' OR relpersistence <> 'p' OR (c.oid <> {0} AND NOT relispartition) LIMIT 5",
            self.oid,
            is_outbox || self.is_partitioned
        );
        let explain = |row: &Row| {
            let part = printable(row.get::<String>(0)?.as_bytes());
            let name = &self.name;
            let is_foreign = row.flag(1);
            let is_unlogged = row.flag(2);
            let (why, fix) = match (is_foreign, is_unlogged) {
                (true, _) => ("is a foreign table", "Detach it.".to_owned()),
                (_, true) => ("is unlogged", format!("Run ALTER TABLE {part} SET LOGGED;")),
                _ => (
                    "inherits from the outbox",
                    "Use declarative partitioning instead of inheritance.".to_owned(),
                ),
            };
            let fix = format!(
                "{fix} If it already holds rows, publish them with `outfall recover {} --from-table`.",
                Fault::FILE
            );
            Ok(Fault::new(
                Code::Table,
                format!("{part} {why}, so its rows would be missing from the events of {name}"),
                fix,
            ))
        };
        session.query(DOING, &sql).await?.iter().map(explain).collect()
    }

    /// Fails unless the role can read every row. Counting and copying existing rows need this, but streaming does not.
    pub fn require_reading(&self, session: &Session) -> Result<(), Fault> {
        self.require_access(session, Access::Read)
    }

    /// Fails unless the role can read and delete every row, as clean-up does.
    pub fn require_deleting(&self, session: &Session) -> Result<(), Fault> {
        self.require_access(session, Access::ReadAndDelete)
    }

    fn require_access(&self, session: &Session, access: Access) -> Result<(), Fault> {
        let (effect, alternative) = match access {
            Access::Read => (
                "its old rows cannot be counted or published",
                "Or set `backfill = false` to leave the rows that are already there.",
            ),
            Access::ReadAndDelete => ("published rows cannot be cleaned up", "Or remove `cleanup`."),
        };
        let name = &self.name;
        let role = Identifier::quote_if_needed(session.role());
        let (cause, fix) = if !self.may_read {
            let schema = Identifier::quote_if_needed(&name.schema);
            (
                format!("the role {role} may not read {name}"),
                format!("GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON {name} TO {role};"),
            )
        } else if access == Access::ReadAndDelete && !self.may_delete {
            (
                format!("the role {role} may not delete from {name}"),
                format!("GRANT DELETE ON {name} TO {role};"),
            )
        } else if self.hides_rows {
            (
                format!("row-level security may hide rows of {name} from the role {role}"),
                format!("ALTER ROLE {role} BYPASSRLS;"),
            )
        } else {
            return Ok(());
        };
        Err(Fault::new(
            Code::PostgresDenied,
            format!("{cause}, so {effect}"),
            format!("Run {fix} {alternative}"),
        ))
    }

    /// Counts the rows. For a table with more than [`MAX_COUNTED_ROWS`], the result is that limit plus one.
    pub async fn count_rows(&self, session: &Session) -> Result<u64, Fault> {
        self.require_reading(session)?;
        let sql = format!(
            "SELECT count(*) FROM (SELECT FROM {} LIMIT {}) s",
            self.name.sql(),
            MAX_COUNTED_ROWS + 1
        );
        Row::first_of(session.long_query(&format!("count the rows of {}", self.name), &sql).await?)?.get(0)
    }
}

/// An SQL condition that is true if `column` equals `wanted` apart from case. [`rows_named`] chooses among the results.
fn resembles(column: &str, wanted: &Identifier) -> String {
    let text = literal(&wanted.text);
    let lower = literal(&wanted.text.to_lowercase());
    format!("({column}::text = {lower} OR lower({column}) = lower({text} COLLATE \"C\"))")
}

/// Keeps the rows whose value in `column` is the name that `wanted` refers to.
fn rows_named(mut rows: Vec<Row>, column: usize, wanted: &Identifier) -> Vec<Row> {
    let mut names: Vec<String> = rows.iter().filter_map(|row| row.get(column).ok()).collect();
    names.sort();
    names.dedup();
    let Some(found) = wanted.find(names.iter().map(String::as_str)) else { return Vec::new() };
    rows.retain(|row| row.get::<String>(column).is_ok_and(|name| name == names[found]));
    rows
}

async fn no_such_table(session: &Session, wanted: &str) -> Fault {
    let names: Vec<_> =
        Table::list(session).await.unwrap_or_default().iter().map(TableName::to_string).collect();
    let fix = match closest_match(wanted, names.iter().map(|name| &**name)) {
        Some(name) => {
            format!("Did you mean {}? Correct `table` in the connector file.", printable(name.as_bytes()))
        }
        None => "Correct `table` in the connector file, or create an outbox with `outfall sql`.".to_owned(),
    };
    let wanted = printable(wanted.as_bytes());
    let database = Identifier::quote_if_needed(&session.endpoint.conninfo.database);
    Fault::new(Code::Table, format!("the table {wanted} does not exist in the database {database}"), fix)
}
