//! Describes tables, and checks that their rows can be streamed, read and deleted. Any number of tables takes the
//! same few queries.

use std::collections::BTreeMap;
use std::sync::Arc;

use outfall_core::description::TableDefinition;
use outfall_core::event::{Column, ColumnHistory, Identifier, TableName, TableShape};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use serde::Deserialize;

use super::replica_identity::{self, ReplicaIdentity};
use super::{definitions, table_lookup};
use crate::postgres::error::Error;
use crate::postgres::row::{Row, oid_array};
use crate::postgres::session::Session;

/// [`Table::count_rows`] stops counting after this, so that it is quick on a table of any size.
pub const MAX_COUNTED_ROWS: u64 = 1_000_000;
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
    pub identity: ReplicaIdentity,
    /// Up to five parts whose rows Postgres would not send as this table's.
    unsent_parts: Vec<UnsentPart>,
    may_delete: bool,
    may_read: bool,
    /// Whether row-level security applies to the role.
    hides_rows: bool,
}

/// The table itself, one of its partitions, or a table that inherits from it.
#[derive(Clone, Debug, Deserialize)]
struct UnsentPart {
    /// The name as SQL.
    name: String,
    is_foreign: bool,
    is_unlogged: bool,
    /// Whether the part inherits from the table, and is not a partition.
    is_heir: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    ReadAndDelete,
}

impl Table {
    /// Finds the table that a connector file names.
    pub async fn find(session: &Session, schema: &Identifier, table: &Identifier) -> Result<Table, Fault> {
        Table::find_all(session, &[(schema, table)]).await?.swap_remove(0)
    }

    /// Returns the table for each pair of a schema and a name, or the fault that says why there is none.
    pub async fn find_all(
        session: &Session,
        names: &[(&Identifier, &Identifier)],
    ) -> Result<Vec<Result<Table, Fault>>, Fault> {
        let located = table_lookup::locate(session, names).await?;
        let oids = Vec::from_iter(located.iter().flatten().map(|found| found.oid));
        let tables = Table::read(session, &oids).await?;
        let mut known_names = Vec::new();
        if tables.len() < names.len() {
            known_names.extend(table_lookup::list(session).await?.iter().map(TableName::to_string));
        }
        let mut outcomes = Vec::new();
        for ((schema, table), located) in names.iter().zip(located) {
            let missing = || table_lookup::no_such_table(session, &format!("{schema}.{table}"), &known_names);
            outcomes.push(match located {
                Some(found) if !found.is_table => Err(Fault::new(
                    Code::Table,
                    format!("{} is a view or a foreign table, and Postgres replicates neither", found.name),
                    "Name the table that the rows are inserted into.",
                )),
                located => located.and_then(|found| tables.get(&found.oid).cloned()).ok_or_else(missing),
            });
        }
        Ok(outcomes)
    }

    /// Returns those of the tables with these OIDs that exist.
    pub async fn read(session: &Session, oids: &[u32]) -> Result<BTreeMap<u32, Table>, Fault> {
        let mut tables = BTreeMap::new();
        if oids.is_empty() {
            return Ok(tables);
        }
        let sql = include_str!("table.sql")
            .replace("$lacks_identity", replica_identity::IS_MISSING)
            .replace("$oids", &oid_array(oids));
        let rows = session.query(DOING, &sql).await?;
        // The definitions come second, so a table that is dropped during the first query is left out.
        let (mut reading, _) = definitions::read(session, oids).await?;
        for row in rows {
            if let Some(definition) = reading.tables.remove(&row.get(0)?).flatten() {
                tables.insert(definition.oid, Table::new(definition, &row)?);
            }
        }
        Ok(tables)
    }

    /// `row` comes from `table.sql`.
    fn new(definition: Arc<TableDefinition>, row: &Row) -> Result<Table, Fault> {
        let unsent_parts = serde_json::from_str(&row.get::<String>(11)?)
            .map_err(|_| Error::Protocol("a table's partitions in another form").fault(DOING))?;
        let identity = ReplicaIdentity {
            is_full: row.flag(6),
            table_without_identity: row.optional::<String>(7)?.map(|name| printable(name.as_bytes())),
            has_large_values: row.flag(8),
            tracks_context: row.flag(9),
            has_deferrable_key: row.flag(10),
        };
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
        Ok(Table {
            name: definition.name.clone(),
            oid: definition.oid,
            columns: definition.shape().columns,
            generated_columns: generated.map(|attribute| attribute.column.name.clone()).collect(),
            column_history: ColumnHistory(column_history),
            primary_key: definition.names_of(&definition.primary_key),
            row_key: definition.names_of(definition.row_key()),
            has_comparable_key: row.flag(5) && !row_key.is_empty() && is_comparable,
            has_uuid_key: key_attributes(&definition.primary_key)
                .first()
                .is_some_and(|attribute| attribute.column.details.base == "uuid"),
            is_partitioned: definition.is_partitioned,
            is_owned: row.flag(1),
            identity,
            unsent_parts,
            may_delete: row.flag(4),
            may_read: row.flag(2),
            hides_rows: row.flag(3),
            definition: definition.clone(),
        })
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
    pub fn problems(&self, is_outbox: bool) -> Vec<Fault> {
        let explain = |unsent: &UnsentPart| {
            let part = printable(unsent.name.as_bytes());
            let name = &self.name;
            let (why, fix) = match (unsent.is_foreign, unsent.is_unlogged) {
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
            let cause = format!("{part} {why}, so its rows would be missing from the events of {name}");
            Fault::new(Code::Table, cause, fix)
        };
        self.unsent_parts.iter().filter(|part| is_outbox || !part.is_heir).map(explain).collect()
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
