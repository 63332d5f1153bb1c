//! Creates the connector's publications, and adds tables and schemas to them.
//!
//! Statements that add a table check their permissions beforehand instead of catching an error. Catching needs a
//! subtransaction, and `WAIT_FOR_WRITERS` can overlook a table that was added under a later transaction id.

use outfall_core::capture::SourceTarget;
use outfall_core::event::{Identifier, Operation};

use super::script::{Script, attempt, block, stop, table_name, warn, when};
use crate::config::{self, Connector};
use crate::postgres::catalog::{publication, published_operations, replica_identity};
use crate::postgres::literal;

const OWNER_OF_BOTH: &str = "a superuser, or the owner of both the publication and the table";

struct Publication<'a> {
    name: &'a str,
    /// Qualified and quoted.
    tables: Vec<String>,
    /// The operations that its ordinary tables publish. This is empty if it has only outboxes.
    operations: Vec<Operation>,
    /// Other programs may use a publication that the connector file names, so the script never alters one.
    has_default_name: bool,
}

pub fn create(script: &mut Script, connector: &Connector) {
    let settings = &connector.postgres;
    let default_names =
        [config::default_slot(&connector.name), config::default_table_publication(&connector.name)];
    let empty = |name| Publication {
        name,
        tables: Vec::new(),
        operations: Vec::new(),
        has_default_name: default_names.iter().any(|default| default == name),
    };

    let mut for_outboxes = empty(&settings.publication);
    for_outboxes.tables.extend(connector.outboxes.iter().map(|outbox| table_name(&outbox.target)));
    let mut for_tables = empty(&settings.table_publication);
    let is_combined = settings.publication == settings.table_publication;
    for table_config in &connector.tables {
        let publication = if is_combined { &mut for_outboxes } else { &mut for_tables };
        publication.tables.push(table_name(&table_config.target));
        publication.operations.extend(table_config.operations.iter().copied());
    }

    let mut sql = for_outboxes.create_or_extend(script);
    if !for_tables.tables.is_empty() {
        sql += &for_tables.create_or_extend(script);
    }
    script.section(
        "The publication. If a table is not found, check the letter case of its name in the connector file.",
        &sql,
    );
    if for_outboxes.has_default_name && !is_combined {
        for schema in open_schemas(connector) {
            for_outboxes.add_schema(script, schema);
        }
    }
}

/// The schemas in which an outbox pattern can match tables that do not exist yet.
fn open_schemas(connector: &Connector) -> Vec<&str> {
    let mut schemas = Vec::new();
    for outbox in &connector.outboxes {
        let SourceTarget { schema, selector, .. } = &outbox.target;
        let is_open = selector.as_ref().is_some_and(|selector| selector.may_match_several_tables());
        if is_open && !schemas.contains(&&*schema.text) {
            schemas.push(&*schema.text);
        }
    }
    schemas
}

impl Publication<'_> {
    /// Returns a block that creates the publication, or adds the missing tables to it.
    fn create_or_extend(&self, script: &mut Script) -> String {
        let mut statements = Vec::new();
        if publication::needs_identity(&self.operations) {
            statements.extend(self.tables.iter().map(|table| self.require_replica_identity(table)));
        }
        statements.push(self.create_if_absent());
        for table in &self.tables {
            if self.has_default_name {
                statements.push(self.add_table(table));
            } else {
                script.check(self.warn_if_lacking(table));
            }
        }
        if self.has_default_name && self.operations.is_empty() && !self.tables.is_empty() {
            let (needs_deletes, publish_deletes) = published_operations::publish_deletes_step(self.name);
            statements.push(when(&needs_deletes, &publish_deletes));
        }
        block(&statements)
    }

    fn require_replica_identity(&self, table: &str) -> String {
        let lacks_identity = replica_identity::is_unpublishable_sql(&regclass(table), &literal(self.name));
        let message = literal(&replica_identity::missing_fault(table).to_string());
        when(&lacks_identity, &format!("RAISE '%', {message};"))
    }

    fn create_if_absent(&self) -> String {
        let name = Identifier::quote_if_needed(self.name);
        let list = Vec::from_iter(self.tables.iter().map(|table| format!("ONLY {table}"))).join(", ");
        let command = publication::create_sql(&name, &list, &self.operations);
        let may_not_create = format!(
            "NOT has_database_privilege(current_database(), 'CREATE')\n    OR {}",
            any_has_other_owner(&self.tables)
        );
        let refusal = stop(
            &format!("you may not create the publication {name}"),
            "a superuser, or the owner of both the database and the tables",
            &command,
        );
        let is_absent =
            format!("NOT EXISTS (SELECT FROM pg_publication WHERE pubname = {})", literal(self.name));
        when(&is_absent, &format!("{}\n{command}", when(&may_not_create, &refusal)))
    }

    fn add_table(&self, table: &str) -> String {
        let may_not_add = format!(
            "NOT (SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = {})\n    OR {}",
            literal(self.name),
            any_has_other_owner(&[table.to_owned()])
        );
        let cause =
            format!("you may not add {table} to the publication {}", Identifier::quote_if_needed(self.name));
        let refusal = stop(&cause, OWNER_OF_BOTH, &self.manual_add_command(table));
        when(&self.lacks(table), &format!("{}\n{}", when(&may_not_add, &refusal), self.add_command(table)))
    }

    fn warn_if_lacking(&self, table: &str) -> String {
        let cause = format!(
            "the connector cannot publish {table} yet. The publication {} lacks that table, \
             and was not changed because other programs may use it",
            Identifier::quote_if_needed(self.name)
        );
        when(&self.lacks(table), &warn(&cause, OWNER_OF_BOTH, &self.manual_add_command(table)))
    }

    /// Publishes a whole schema, so that a new outbox in it is published from its first row. The connector runs
    /// without this, so a lack of permission is only a warning.
    fn add_schema(&self, script: &mut Script, schema: &str) {
        let schema_name = Identifier::quote_if_needed(schema);
        let command = format!(
            "ALTER PUBLICATION {} ADD TABLES IN SCHEMA {schema_name};",
            Identifier::quote_if_needed(self.name)
        );
        // Publishing updates or deletes would make them fail on every table of the schema that has no key.
        let is_missing = format!(
            "EXISTS (SELECT FROM pg_publication p WHERE pubname = {} AND NOT (pubupdate OR pubdelete OR puballtables)\n    \
             AND NOT EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = {}::regnamespace))",
            literal(self.name),
            literal(&schema_name)
        );
        // Postgres 14 has neither this catalog nor this syntax, hence the nested IF and the EXECUTE.
        let if_missing = |statement: &str| {
            when("current_setting('server_version_num')::int >= 150000", &when(&is_missing, statement))
        };
        script.section(
            "Publish new outboxes in this schema from their first row.",
            &block(&[if_missing(&attempt(&format!("EXECUTE {};", literal(&command))))]),
        );
        let cause = format!(
            "the publication does not cover the whole schema {schema_name}, \
             so you must add each new outbox there to the publication before it is written to"
        );
        script.check(if_missing(&warn(&cause, "a superuser", &command)));
    }

    fn lacks(&self, table: &str) -> String {
        format!(
            "{} NOT IN (SELECT relid FROM pg_get_publication_tables({}))",
            regclass(table),
            literal(self.name)
        )
    }

    fn add_command(&self, table: &str) -> String {
        format!("ALTER PUBLICATION {} ADD TABLE ONLY {table};", Identifier::quote_if_needed(self.name))
    }

    /// The command for a person to run. Its lock does the job that `WAIT_FOR_WRITERS` does in the script.
    fn manual_add_command(&self, table: &str) -> String {
        let add = self.add_command(table);
        format!("BEGIN; SET LOCAL lock_timeout = '1s'; LOCK {table} IN SHARE MODE; {add} COMMIT;")
    }
}

fn regclass(table: &str) -> String {
    format!("{}::regclass", literal(table))
}

/// A condition that holds if the administrator does not own one of `tables`.
fn any_has_other_owner(tables: &[String]) -> String {
    let list = Vec::from_iter(tables.iter().map(|table| literal(table))).join(", ");
    format!(
        "EXISTS (SELECT FROM pg_class WHERE oid = ANY (ARRAY[{list}]::regclass[]) AND NOT pg_has_role(relowner, 'USAGE'))"
    )
}
