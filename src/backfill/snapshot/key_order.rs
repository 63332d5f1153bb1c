//! The SQL that reads a table in the order of its key: where a snapshot ends, and which rows a chunk has.

use std::collections::BTreeMap;

use outfall_core::checkpoint::TableSnapshot;
use outfall_core::description::{StaleRows, TableDefinition, WantedKey};
use outfall_core::event::{Identifier, Lsn};
use outfall_core::fault::{Code, Fault};

use crate::postgres::row::{Row, oid_array};
use crate::postgres::{Session, literal};

/// The schema of Postgres's own operators, which is the only one in a session's search path.
const BUILT_IN: &str = "pg_catalog";

/// Sets `snapshot` to the start of the table, and to end at the highest key that `session` sees. The stream delivers
/// any row that is written later. `session` must see the table as it was at `began` or later. Returns false if the
/// table has no rows.
pub async fn plan(
    session: &Session,
    table: &TableDefinition,
    began: Lsn,
    snapshot: &mut TableSnapshot,
) -> Result<bool, Fault> {
    let doing = format!("find the last row of {}", table.name);
    let last_row = session.long_query(&doing, &last_row_sql(table, snapshot)).await?.pop();
    set_bounds(table, began, last_row.as_ref(), snapshot)?;
    Ok(last_row.is_some())
}

/// Plans a snapshot of all rows for each table that has any, as [`plan`] does, in one query.
pub async fn plan_all(
    session: &Session,
    tables: &[&TableDefinition],
    began: Lsn,
) -> Result<Vec<TableSnapshot>, Fault> {
    let unplanned = |table: &TableDefinition| TableSnapshot::new(table.oid, table.name.clone(), None);
    let sql = String::from_iter(tables.iter().map(|table| last_row_sql(table, &unplanned(table))));
    let by_oid = BTreeMap::from_iter(tables.iter().map(|table| (table.oid, *table)));
    let mut snapshots = Vec::new();
    for row in session.long_query("find the tables' last rows", &sql).await? {
        let Some(table) = by_oid.get(&row.get(0)?) else { continue };
        let mut snapshot = unplanned(table);
        set_bounds(table, began, Some(&row), &mut snapshot)?;
        snapshots.push(snapshot);
    }
    Ok(snapshots)
}

/// Returns a statement whose one row has the table's OID, an estimate of the snapshot's rows from the statistics, and the
/// highest key. It returns no row for an empty table.
fn last_row_sql(table: &TableDefinition, snapshot: &TableSnapshot) -> String {
    let key = table.names_of(table.snapshot_key());
    let columns = Vec::from_iter(key.iter().map(|name| format!("t.{}", Identifier::quote(name))));
    let storage_oids = match snapshot.scope() {
        StaleRows::Partitions(oids) => Vec::from_iter(oids.iter().copied()),
        _ => table.storage.iter().map(|storage| storage.oid).collect(),
    };
    format!(
        "SELECT {oid}, (\
             SELECT sum(greatest(reltuples, pg_stat_get_live_tuples(oid), 0))::int8 FROM pg_class \
             WHERE oid = ANY ({oids})), \
           {key_columns} \
         FROM {from_item} t \
         ORDER BY {descending} DESC LIMIT 1;",
        oid = table.oid,
        oids = oid_array(&storage_oids),
        key_columns = columns.join(", "),
        from_item = from_item(table),
        descending = columns.join(" DESC, ")
    )
}

/// `last_row` is the result of [`last_row_sql`].
fn set_bounds(
    table: &TableDefinition,
    began: Lsn,
    last_row: Option<&Row>,
    snapshot: &mut TableSnapshot,
) -> Result<(), Fault> {
    let key = table.names_of(table.snapshot_key());
    *snapshot = TableSnapshot { key, key_types: table.snapshot_key_types(), began, ..snapshot.unplanned() };
    if let Some(row) = last_row {
        snapshot.expected_rows = row.optional(1)?.unwrap_or_default();
        snapshot.until = (0..snapshot.key.len()).map(|index| row.get(2 + index)).collect::<Result<_, _>>()?;
    }
    Ok(())
}

/// The table as an item of a FROM clause. It includes partitions, but not tables that inherit from this one.
fn from_item(table: &TableDefinition) -> String {
    format!("{}{}", if table.is_partitioned { "" } else { "ONLY " }, table.name.sql())
}

/// The columns of a table's snapshot key, each with the schema of the operators that its index sorts by.
pub struct KeyOrder(Vec<(String, String)>);

impl KeyOrder {
    /// Fails if the table cannot be read in the order of a key.
    pub async fn read(session: &Session, table: &TableDefinition) -> Result<KeyOrder, Fault> {
        KeyOrder::of_columns(session, table, table.snapshot_key()).await
    }

    /// Like [`KeyOrder::read`], for the columns with these numbers.
    pub async fn of_columns(
        session: &Session,
        table: &TableDefinition,
        numbers: &[u16],
    ) -> Result<KeyOrder, Fault> {
        let name = &table.name;
        let key = Vec::from_iter(numbers.iter().filter_map(|number| table.attribute(*number)));
        if key.is_empty() {
            let cause = format!("{name} has no key by which its rows could be read");
            return Err(Fault::new(Code::Table, cause, "Give it a primary key without a generated column."));
        }
        let sql = format!(
            "SELECT k.number, c.opcnamespace::regnamespace, getdatabaseencoding() = 'SQL_ASCII' \
             FROM pg_index i, unnest(i.indkey::int2[], i.indclass::oid[]) k (number, class), pg_opclass c \
             WHERE i.indrelid = {} AND i.indisunique AND c.oid = k.class ORDER BY c.opcdefault DESC",
            table.oid
        );
        let rows = session.query(&format!("read the key of {name}"), &sql).await?;
        let mut columns = Vec::new();
        for attribute in key {
            let row = rows.iter().find(|row| row.get(0) == Ok(attribute.number));
            if attribute.collation != 0 && row.is_some_and(|row| row.flag(2)) {
                let cause =
                    format!("the key of {name} is text in a SQL_ASCII database, and may not be valid UTF-8");
                let fix = "Only the table's first snapshot can publish its rows. Move it to a UTF8 database.";
                return Err(Fault::new(Code::Table, cause, fix));
            }
            let schema = row.map_or(Ok(BUILT_IN.to_owned()), |row| row.get(1))?;
            columns.push((Identifier::quote(&attribute.column.name), schema));
        }
        Ok(KeyOrder(columns))
    }

    /// Returns a `COPY` of the next `row_limit` rows that meet `condition`, above `snapshot.after` and up to
    /// `snapshot.until`. A column that `is_read` rejects is NULL.
    pub fn copy_sql(
        &self,
        table: &TableDefinition,
        snapshot: &TableSnapshot,
        (is_read, condition): (&[bool], &str),
        row_limit: usize,
    ) -> String {
        let names = table.streamed_attributes().map(|attribute| &attribute.column.name);
        let cell = |(name, is_read): (&String, &bool)| {
            if *is_read { Identifier::quote(name) } else { "NULL".into() }
        };
        format!(
            "COPY (\
               SELECT {cells} FROM {from_item} \
               WHERE {lower_bound} AND {upper_bound} AND ({condition}) \
               ORDER BY {key} LIMIT {row_limit}) \
             TO STDOUT",
            cells = Vec::from_iter(names.zip(is_read).map(cell)).join(", "),
            from_item = from_item(table),
            lower_bound = self.compare(">", &snapshot.after),
            upper_bound = self.compare("<=", &snapshot.until),
            key = self.columns(),
        )
    }

    /// Returns a condition for the rows that have one of `keys`.
    pub fn is_one_of(&self, keys: &[WantedKey]) -> String {
        let equals = |((column, schema), value): (&(String, String), &Option<String>)| match value {
            Some(value) => format!("{column} OPERATOR({schema}.=) {}", literal(value)),
            None => format!("{column} IS NULL"),
        };
        let has_key =
            |key: &WantedKey| Vec::from_iter(self.0.iter().zip(&key.values).map(equals)).join(" AND ");
        Vec::from_iter(keys.iter().map(has_key)).join(" OR ")
    }

    fn columns(&self) -> String {
        Vec::from_iter(self.0.iter().map(|(column, _)| &**column)).join(", ")
    }

    /// Returns a condition that compares the key with `bound`. An empty bound does not limit the rows.
    fn compare(&self, operator: &str, bound: &[String]) -> String {
        let values = Vec::from_iter(bound.iter().map(|value| literal(value)));
        let mut pairs = self.0.iter().zip(&values).rev();
        let Some(((last_column, last_schema), last_value)) = pairs.next() else { return "true".to_owned() };
        if self.0.iter().all(|(_, schema)| schema == last_schema) {
            return format!(
                "({}) OPERATOR({last_schema}.{operator}) ({})",
                self.columns(),
                values.join(", ")
            );
        }
        // A row comparison takes all of its operators from one schema, so this one is spelled out.
        let strict = operator.trim_end_matches('=');
        let mut sql = format!("{last_column} OPERATOR({last_schema}.{operator}) {last_value}");
        for ((column, schema), value) in pairs {
            sql = format!(
                "{column} OPERATOR({schema}.{strict}=) {value} \
                 AND ({column} OPERATOR({schema}.{strict}) {value} OR {sql})"
            );
        }
        sql
    }
}

/// Returns a condition for the rows in `scope`. A partition's own constraint lets Postgres skip the other partitions,
/// and the query needs no permission on the partition itself.
pub async fn scope_condition(
    session: &Session,
    table: &TableDefinition,
    scope: &StaleRows,
) -> Result<String, Fault> {
    let oids = match scope {
        StaleRows::All => return Ok("true".into()),
        StaleRows::None => return Ok("false".into()),
        StaleRows::Partitions(oids) => oids,
    };
    let attached =
        Vec::from_iter(table.storage.iter().map(|storage| storage.oid).filter(|oid| oids.contains(oid)));
    let sql = format!(
        "SELECT coalesce(string_agg(coalesce(pg_get_partition_constraintdef(p), 'true'), ' OR '), 'false') \
         FROM unnest({}) p",
        oid_array(&attached)
    );
    session.query_one(&format!("read the partitions of {}", table.name), &sql).await?.get(0)
}
