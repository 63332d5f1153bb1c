//! Creates Outfall's working tables, and grants access to them.

use outfall_core::capture::{OldRows, Trust};

use super::script::{Script, block_with, when};
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::Delivery;
use crate::postgres::literal;
use crate::postgres::schema::{self, WorkTables};

/// Working tables that a connector uses.
pub struct TableNeed {
    pub tables: WorkTables,
    purpose: &'static str,
    /// The connector can run without these tables.
    pub is_precaution: bool,
}

impl TableNeed {
    fn required(tables: WorkTables, purpose: &'static str) -> TableNeed {
        TableNeed { tables, purpose, is_precaution: false }
    }

    fn precaution(tables: WorkTables, purpose: &'static str) -> TableNeed {
        TableNeed { tables, purpose, is_precaution: true }
    }

    pub fn comment(&self) -> String {
        if self.is_precaution { format!("Precaution: {}", self.purpose) } else { self.purpose.to_owned() }
    }
}

pub fn connector_needs(connector: &Connector, is_operator: bool) -> Vec<TableNeed> {
    let has_dead_letters = is_operator || connector.keeps_bad_rows();
    let mut needs = Vec::new();
    if connector.checkpoints == CheckpointLocation::Postgres {
        needs.push(TableNeed::required(schema::CHECKPOINTS, "Store the checkpoint."));
    }
    if is_operator || connector.sources().any(|source| source.old_rows().resolve(true) == OldRows::Publish) {
        needs.push(backfill_need(connector, is_operator, has_dead_letters));
    }
    if connector.messages.iter().any(|section| section.trust != Some(Trust::EveryRole)) {
        needs.push(TableNeed::required(schema::MESSAGES, "Check the signatures of WAL messages."));
    }
    if has_dead_letters {
        needs.push(TableNeed::required(schema::DEAD_LETTERS, "Store dead letters and replays."));
    }
    if connector.has_signal_table() {
        needs.push(TableNeed::required(schema::SIGNALLED_RESYNCS, "Store the conditions of signals."));
    } else if is_operator && connector.has_tables() {
        needs.push(TableNeed::required(schema::RESYNCS, "Store the requests of `outfall resync`."));
    }
    if connector.outboxes.iter().any(|outbox| outbox.cleanup_after.is_some()) {
        needs.push(TableNeed::required(schema::CLEANUP, "Record which rows clean-up may delete."));
    }
    needs
}

fn backfill_need(connector: &Connector, is_operator: bool, has_dead_letters: bool) -> TableNeed {
    let backfills_an_outbox =
        connector.outboxes.iter().any(|outbox| outbox.old_rows.resolve(true) == OldRows::Publish);
    if connector.kafka.delivery == Delivery::AtLeastOnce && !has_dead_letters {
        TableNeed::precaution(
            schema::BACKFILL,
            "without this, an interrupted backfill starts again, and an outbox that you add later cannot be backfilled.",
        )
    } else if !is_operator && !backfills_an_outbox {
        TableNeed::precaution(schema::BACKFILL, "only a table that cannot be read in key order needs this.")
    } else {
        TableNeed::required(schema::BACKFILL, "Store the rows of a backfill until they are published.")
    }
}

pub fn create(script: &mut Script, migrations: &[&WorkTables]) {
    script.section("Stop if another role owns the working tables.", &ownership_check(migrations));
    let mut sql = format!("\n{}", schema::SCHEMA);
    for migration in migrations {
        sql += &format!("\n{}", migration.sql);
    }
    script.section("Outfall's working tables.", &sql);
}

/// These grants cannot fail, because [`create`] has checked that the administrator owns the tables.
pub fn grant(script: &mut Script, purpose: &str, migration: &WorkTables, repairs: bool) {
    let mut sql = String::new();
    for (table, to_run, to_repair) in migration.tables {
        let mut privileges = vec![*to_run];
        if repairs {
            privileges.push(to_repair);
        }
        privileges.retain(|list| !list.is_empty());
        if !privileges.is_empty() {
            sql += &format!("GRANT {} ON {table} TO {};\n", privileges.join(", "), script.role);
        }
    }
    script.section(purpose, &sql);
}

/// Only the owner of a migration's tables and functions can apply it again. They have another owner if, for
/// example, a superuser applied `outfall sql`. Postgres would report one object at a time, and no fix.
fn ownership_check(migrations: &[&WorkTables]) -> String {
    let mut tables = Vec::new();
    let mut functions = Vec::new();
    for migration in migrations {
        tables.extend(migration.tables.iter().map(|(table, ..)| *table));
        functions.extend(function_names(migration.sql));
    }
    let tables = literal(&format!("{{{}}}", tables.join(",")));
    let functions = literal(&format!("{{{}}}", functions.join(",")));
    let commands = format!(
        "commands text := (
    SELECT string_agg(format('ALTER %s OWNER TO %I;', name, current_user), ' ')
    FROM (
        SELECT 'SCHEMA outfall', nspowner FROM pg_namespace WHERE nspname = 'outfall'
            AND NOT (has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE'))
        UNION ALL
        SELECT 'TABLE outfall.' || relname, relowner FROM pg_class
        WHERE relnamespace = to_regnamespace('outfall') AND 'outfall.' || relname = ANY ({tables})
        UNION ALL
        SELECT format('FUNCTION outfall.%I(%s)', proname, pg_get_function_identity_arguments(oid)), proowner FROM pg_proc
        WHERE pronamespace = to_regnamespace('outfall') AND proname = ANY ({functions})
    ) object (name, owner)
    WHERE NOT pg_has_role(owner, 'USAGE'));"
    );
    let refusal =
        "RAISE insufficient_privilege USING MESSAGE = 'another role owns objects in the schema outfall',
    HINT = 'Nothing was applied. As a superuser, run: ' || commands || ' Then apply this script again.';";
    block_with(&commands, &[when("commands IS NOT NULL", refusal)])
}

/// The functions that a migration defines, without their schema.
fn function_names(sql: &str) -> impl Iterator<Item = &str> {
    let definitions = sql.lines().filter_map(|line| line.strip_prefix("CREATE OR REPLACE FUNCTION outfall."));
    definitions.filter_map(|definition| definition.split('(').next())
}
