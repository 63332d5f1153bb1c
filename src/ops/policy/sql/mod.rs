//! Renders a policy as a Postgres script. Besides granting privileges, the script creates the role, the
//! publication and the working tables, so that the role does not have to own anything. It can be applied again
//! after any change to the connector file.
//!
//! The script is written for a database owner who has CREATEROLE and owns the tables, but is not a superuser.
//! Managed services offer nothing more. What such an administrator may do with roles depends on the version of
//! Postgres and on the service, so the script tries each of those statements instead of predicting the result.
//! After its COMMIT, the script checks the outcome, and fails with a list of the commands that someone else
//! must still run. It commits first because those commands need the role to exist.
//!
//! - `script`: assembles the transaction and the final check.
//! - `role`: creates the role, and lets it log in and replicate.
//! - `grants`: privileges on the database, schemas and tables.
//! - `publications`: creates the publications, and adds tables and schemas to them.
//! - `work_tables`: creates Outfall's own tables.

mod grants;
mod publications;
mod role;
mod script;
mod work_tables;

use outfall_core::capture::OldRows;
use outfall_core::text::quoted;

use self::grants::{Object, grant};
use self::script::{Script, table_name};
use super::request::{Consumer, Policy, Request, Role};
use crate::config::{Connector, Source};
use crate::postgres::catalog::publication::WAIT_FOR_WRITERS;
use crate::postgres::schema::{self, WorkTables};

pub fn render(connector: &Connector, request: &Request) -> Policy {
    let subject = request.role.describe(connector);
    let principal = request.principal.as_ref().map(|principal| principal.trim().trim_start_matches("User:"));
    let role_name = principal.or(request.role.own_user()).unwrap_or_default();
    match &request.role {
        Role::Consumer(consumer) => consumer_policy(&subject, role_name, consumer),
        Role::RouteMap(_) => route_map_policy(&subject, role_name),
        Role::Connector => connector_policy(&subject, connector, false),
        Role::Operator => connector_policy(&subject, connector, true),
    }
}

/// Starts the script of a role that has a database of its own, and creates `tables` in that database.
fn own_database_script(subject: &str, database: &str, role_name: &str, tables: &[&WorkTables]) -> Script {
    let mut script = Script::new(subject, database, role_name);
    role::create(&mut script, " LOGIN");
    grants::connect_to_current_database(&mut script);
    work_tables::create(&mut script, tables);
    grant(&mut script, "Use the working tables.", &["USAGE"], Object::Schema("outfall"));
    script
}

fn route_map_policy(subject: &str, role_name: &str) -> Policy {
    let mut script =
        own_database_script(subject, "the route map's own database", role_name, &[&schema::ROUTES]);
    let purpose = "Store the sandboxes, their claims and their abandoned records.";
    work_tables::grant(&mut script, purpose, &schema::ROUTES, false);
    let note = format!("the role is {}. To use another role, give --principal.", script.role);
    Policy { text: script.finish(), notes: vec![note] }
}

fn consumer_policy(subject: &str, role_name: &str, consumer: &Consumer) -> Policy {
    let tables: &[&WorkTables] =
        if consumer.emits { &[&schema::INBOX, &schema::OUTBOX] } else { &[&schema::INBOX] };
    let mut script = own_database_script(subject, "the consumer's own database", role_name, tables);
    let purpose = "Store the inbox, the sequence numbers and the parked events.";
    work_tables::grant(&mut script, purpose, &schema::INBOX, consumer.repairs);
    if consumer.emits {
        work_tables::grant(&mut script, "Emit events, and number them.", &schema::OUTBOX, false);
    }

    let note = format!(
        "the role is {}. Also grant it access to the consumer's own tables. To use another role, give --principal.",
        script.role
    );
    Policy { text: script.finish(), notes: vec![note] }
}

fn connector_policy(subject: &str, connector: &Connector, is_operator: bool) -> Policy {
    let conninfo = &connector.postgres.conninfo;
    let database = Object::Database(&conninfo.database);
    let mut script = Script::new(subject, "the connector's database", &conninfo.user);
    role::create(&mut script, "");
    role::allow_login(&mut script);
    if conninfo.signer.is_some() {
        role::allow_iam_login(&mut script);
    }
    role::allow_replication(&mut script);
    grant(&mut script, "Connect to the database.", &["CONNECT"], database);
    publications::create(&mut script, connector);
    if is_operator {
        let purpose = "Store the published ids in a temporary table, for `recover --from-table`.";
        grant(&mut script, purpose, &["TEMPORARY"], database);
    }
    let granted_schemas = grant_source_tables(&mut script, connector, is_operator);

    let needs = work_tables::connector_needs(connector, is_operator);
    if !needs.is_empty() {
        work_tables::create(&mut script, &Vec::from_iter(needs.iter().map(|need| &need.tables)));
        if !granted_schemas.contains(&"outfall") {
            let purpose = if needs.iter().all(|need| need.is_precaution) {
                "Precaution: only the next grant needs this."
            } else {
                "Use the working tables."
            };
            grant(&mut script, purpose, &["USAGE"], Object::Schema("outfall"));
        }
    }
    for need in &needs {
        work_tables::grant(&mut script, &need.comment(), &need.tables, is_operator);
    }
    script.section(
        "Wait for open transactions on the tables that were added, or Postgres may not send their later rows.",
        WAIT_FOR_WRITERS,
    );
    Policy { text: script.finish(), notes: Vec::new() }
}

/// Grants access to the outboxes and ordinary tables that the role has to query. Returns their schemas.
fn grant_source_tables<'a>(script: &mut Script, connector: &'a Connector, is_operator: bool) -> Vec<&'a str> {
    let mut schemas = Vec::new();
    let has_signal_table = connector.tables.iter().any(|section| section.has_signals);
    for source in connector.sources() {
        let Some(purpose) = reason_to_query(source, is_operator, has_signal_table) else { continue };
        let target = source.target();
        let schema = &*target.schema.text;
        if !schemas.contains(&schema) {
            let purpose = format!("Use the tables of the schema {}.", quoted(schema));
            grant(script, &purpose, &["USAGE"], Object::Schema(schema));
            schemas.push(schema);
        }
        let privileges: &[&str] = if has_cleanup(source) { &["SELECT", "DELETE"] } else { &["SELECT"] };
        grant(script, purpose, privileges, Object::Table(&table_name(target)));
    }
    schemas
}

/// `None` if the role reads the source only through the WAL.
fn reason_to_query(source: Source<'_>, is_operator: bool, has_signal_table: bool) -> Option<&'static str> {
    if matches!(source, Source::Messages(_)) {
        return None;
    }
    let is_outbox = source.outbox().is_some();
    let reason = match source.old_rows() {
        _ if has_cleanup(source) => "Find and delete the rows that have been published.",
        _ if matches!(source, Source::Table(section) if section.resyncs_by_itself()) => {
            "Read the table, for its snapshot and for a resync after a migration."
        }
        _ if has_signal_table && source.table().is_some_and(|section| !section.has_signals) => {
            "Read the table, for its snapshot and when a signal asks for it."
        }
        _ if !is_outbox && source.keeps_bad_rows() => {
            "Read the table, for its snapshot and to retry a dead letter."
        }
        _ if is_operator && !is_outbox => "Read the table, for `verify`, `resync` and `recover`.",
        OldRows::PublishAtEveryStart => "Publish the existing rows at every start.",
        OldRows::Publish | OldRows::PublishAtFirstStart | OldRows::PublishOnly if !is_outbox => {
            "Read the table, until its snapshot is finished."
        }
        _ if is_operator => "Read the outbox, for `verify`, `replay` and `recover`.",
        OldRows::Publish | OldRows::PublishAtFirstStart | OldRows::PublishOnly => {
            "Publish the existing rows. Only the first start needs this."
        }
        OldRows::Undecided => "Check that the table is empty. Only the first start needs this.",
        OldRows::Leave => return None,
    };
    Some(reason)
}

fn has_cleanup(source: Source<'_>) -> bool {
    source.outbox().is_some_and(|outbox| outbox.cleanup_after.is_some())
}
