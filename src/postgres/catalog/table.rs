//! A table as the catalog describes it, and the kinds of table whose rows would never arrive.

use outfall_core::event::{Column, ColumnHistory, Identifier, TableName, TableShape};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{nearest, printable};

use super::columns::{self, Attribute};
use crate::postgres::row::{Row, literal, oid_array};
use crate::postgres::session::Session;

/// Counting stops here, so that a refusal is quick on a table of any size.
pub const MAX_COUNTED_ROWS: u64 = 1_000_000;
const MAX_NAMES: usize = 10_000;
const MAX_CANDIDATES: usize = 200_000;
const DOING: &str = "read the catalog";

#[derive(Clone, Debug)]
pub struct Table {
    pub name: TableName,
    pub oid: u32,
    /// The columns that the stream carries, which leaves out generated ones.
    pub columns: Vec<Column>,
    pub generated_columns: Vec<String>,
    pub lineage: ColumnHistory,
    pub primary_key: Vec<String>,
    /// See [`columns::row_key`].
    pub row_key: Vec<String>,
    pub row_key_types: String,
    declared_key: Vec<String>,
    /// SQL can compare such keys, and a checkpoint can hold one.
    pub has_plain_key: bool,
    pub has_uuid_key: bool,
    pub is_partitioned: bool,
    pub is_owned: bool,
    may_delete: bool,
    may_read: bool,
    hides_rows: bool,
}

impl Table {
    pub async fn find(session: &Session, schema: &Identifier, table: &Identifier) -> Result<Table, Fault> {
        let sql = format!(
            "SELECT n.nspname, c.relname, c.oid, c.relkind, pg_has_role(c.relowner, 'USAGE'), \
               has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'), row_security_active(c.oid), \
               has_table_privilege(c.oid, 'DELETE'), getdatabaseencoding() <> 'SQL_ASCII', \
               (SELECT coalesce(json_agg(CASE WHEN NOT attisdropped THEN attname END ORDER BY attnum), '[]') FROM pg_attribute \
                WHERE attrelid = c.oid AND attnum > 0 AND attgenerated = '') \
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND {} AND {}",
            resembles("n.nspname", schema),
            resembles("c.relname", table)
        );
        let rows = session.query(DOING, &sql).await?;
        let Some(row) = choose(choose(rows, 0, schema), 1, table).pop() else {
            return Err(no_such_table(session, &format!("{schema}.{table}")).await);
        };
        let (name, kind) = (TableName { schema: row.get(0)?, name: row.get(1)? }, row.get::<char>(3)?);
        if !matches!(kind, 'r' | 'p') {
            let cause = format!("{name} is a view or a foreign table, and Postgres replicates neither");
            return Err(Fault::new(Code::Table, cause, "Name the table that the rows are inserted into."));
        }
        let mut table = Table {
            name,
            oid: row.get(2)?,
            columns: Vec::new(),
            generated_columns: Vec::new(),
            lineage: serde_json::from_str(&row.get::<String>(9)?).map(ColumnHistory).unwrap_or_default(),
            primary_key: Vec::new(),
            row_key: Vec::new(),
            row_key_types: String::new(),
            declared_key: Vec::new(),
            has_plain_key: row.flag(8),
            has_uuid_key: false,
            is_partitioned: kind == 'p',
            is_owned: row.flag(4),
            may_delete: row.flag(7),
            may_read: row.flag(5),
            hides_rows: row.flag(6),
        };
        table.read_columns(session).await?;
        Ok(table)
    }

    /// The tables that are not the system's or partitions.
    pub async fn list(session: &Session) -> Result<Vec<TableName>, Fault> {
        let sql = format!(
            "SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname !~ '^(pg_|information_schema$)' \
             ORDER BY c.relname ~* 'outbox' DESC, 1, 2 LIMIT {MAX_NAMES}"
        );
        let rows = session.query(DOING, &sql).await?;
        rows.iter().map(|row| Ok(TableName { schema: row.get(0)?, name: row.get(1)? })).collect()
    }

    /// The tables that a pattern may choose among, each with the partitioned tables that it is part of.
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
            let above = row
                .optional::<String>(3)?
                .unwrap_or_default()
                .split(' ')
                .filter_map(|oid| oid.parse().ok())
                .collect();
            Ok((TableName { schema: row.get(0)?, name: row.get(1)? }, row.get(2)?, above))
        };
        rows.iter().map(read).collect()
    }

    /// Those of `oids` that exist, and are not partitions of one of `roots`.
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

    pub async fn newest_oid(session: &Session) -> Result<u32, Fault> {
        session.query_one(DOING, "SELECT max(oid) FROM pg_class").await?.get(0)
    }

    async fn read_columns(&mut self, session: &Session) -> Result<(), Fault> {
        let catalog = columns::read(session, self.oid).await?;
        (self.primary_key, self.row_key) =
            (columns::in_order(&catalog, |it| it.place_in_key), columns::row_key(&catalog));
        (self.declared_key, self.row_key_types) =
            (columns::declared_key(&catalog), columns::row_key_types(&catalog));
        self.has_plain_key &= !self.row_key.is_empty();
        for Attribute { column, is_generated, place_in_key, .. } in catalog {
            self.has_uuid_key |= place_in_key == Some(1) && column.details.base == "uuid";
            // An extension's operators are outside the session's search path.
            self.has_plain_key &= !self.row_key.contains(&column.name)
                || !(is_generated || matches!(&*column.details.base, "" | "hstore" | "ltree"));
            if is_generated { self.generated_columns.push(column.name) } else { self.columns.push(column) }
        }
        Ok(())
    }

    pub fn own_key(&self) -> &[String] {
        columns::own_key(&self.declared_key, &self.row_key)
    }

    pub fn all_columns(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| &column.name).chain(&self.generated_columns).map(|name| &**name)
    }

    /// For a FROM clause. It leaves out the tables that inherit from this one.
    pub fn own_rows(&self) -> String {
        format!("{}{}", if self.is_partitioned { "" } else { "ONLY " }, self.name.sql())
    }

    pub fn shape(&self) -> TableShape {
        TableShape { oid: self.oid, table: self.name.clone(), columns: self.columns.clone() }
    }

    pub fn is_keyed_by(&self, typed: &Identifier) -> bool {
        matches!((&self.primary_key[..], self.column(typed)), ([key], Some(column)) if *key == column.name)
    }

    /// The catalog's name for the column that `typed` means.
    pub fn column(&self, typed: &Identifier) -> Option<&Column> {
        typed.find(self.columns.iter().map(|column| &*column.name)).map(|at| &self.columns[at])
    }

    /// The table and those of its partitions whose rows Postgres would leave out, and for an outbox its children.
    pub async fn problems(&self, session: &Session, is_outbox: bool) -> Result<Vec<Fault>, Fault> {
        let sql = format!(
            "WITH RECURSIVE tree(oid) AS (SELECT {0}::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid AND {1}) \
             SELECT c.oid::regclass, relkind = 'f', relpersistence <> 'p' FROM tree JOIN pg_class c USING (oid) \
             WHERE relkind = 'f' OR relpersistence <> 'p' OR (c.oid <> {0} AND NOT relispartition) LIMIT 5",
            self.oid,
            is_outbox || self.is_partitioned
        );
        let explain = |row: &Row| {
            let (part, name) = (printable(row.get::<String>(0)?.as_bytes()), &self.name);
            let (why, fix) = match (row.flag(1), row.flag(2)) {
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

    /// Only counting old rows and copying them needs this. The stream does not.
    pub fn require_reading(&self, session: &Session) -> Result<(), Fault> {
        let otherwise = "Or set `backfill = false` to leave the rows that are already there.";
        self.require_rights(session, false, "its old rows cannot be counted or published", otherwise)
    }

    pub fn require_deleting(&self, session: &Session) -> Result<(), Fault> {
        self.require_rights(session, true, "published rows cannot be cleaned up", "Or remove `cleanup`.")
    }

    fn require_rights(
        &self,
        session: &Session,
        deletes: bool,
        effect: &str,
        otherwise: &str,
    ) -> Result<(), Fault> {
        let (name, role) = (&self.name, Identifier::spell(session.role()));
        let (cause, fix) = if !self.may_read {
            let schema = Identifier::spell(&name.schema);
            (
                format!("the role {role} may not read {name}"),
                format!("GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON {name} TO {role};"),
            )
        } else if deletes && !self.may_delete {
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
            format!("Run {fix} {otherwise}"),
        ))
    }

    /// At most one more than [`MAX_COUNTED_ROWS`].
    pub async fn count_rows(&self, session: &Session) -> Result<u64, Fault> {
        self.require_reading(session)?;
        let sql = format!(
            "SELECT count(*) FROM (SELECT FROM {} LIMIT {}) s",
            self.name.sql(),
            MAX_COUNTED_ROWS + 1
        );
        Row::only(session.long_query(&format!("count the rows of {}", self.name), &sql).await?)?.get(0)
    }
}

fn resembles(column: &str, typed: &Identifier) -> String {
    let (text, lower) = (literal(&typed.text), literal(&typed.text.to_lowercase()));
    format!("({column}::text = {lower} OR lower({column}) = lower({text} COLLATE \"C\"))")
}

/// The rows whose name at `at` is the one that `typed` means.
fn choose(mut rows: Vec<Row>, at: usize, typed: &Identifier) -> Vec<Row> {
    let mut names: Vec<String> = rows.iter().filter_map(|row| row.get(at).ok()).collect();
    names.sort();
    names.dedup();
    let chosen = typed.find(names.iter().map(|name| &**name)).map(|found| &names[found]);
    rows.retain(|row| chosen.is_some() && row.get(at).ok().as_ref() == chosen);
    rows
}

async fn no_such_table(session: &Session, typed: &str) -> Fault {
    let names: Vec<_> =
        Table::list(session).await.unwrap_or_default().iter().map(TableName::to_string).collect();
    let fix = match nearest(typed, names.iter().map(|name| &**name)) {
        Some(name) => {
            format!("Did you mean {}? Correct `table` in the connector file.", printable(name.as_bytes()))
        }
        None => "Correct `table` in the connector file, or make an outbox with `outfall sql`.".to_owned(),
    };
    let (typed, database) =
        (printable(typed.as_bytes()), Identifier::spell(&session.target.conninfo.database));
    Fault::new(Code::Table, format!("the table {typed} does not exist in the database {database}"), fix)
}
