//! Widens the outboxes' publication beyond the inserts of its tables, where that prevents a duplicate or a loss.
//!
//! - **Deletes**, for a partitioned outbox. An UPDATE that moves a row to another partition appears in the WAL as a
//!   delete and an insert. Without the delete, that insert looks like a new event.
//! - **Whole schemas**, for a pattern. Postgres sends the first rows of a new table only if its schema is published.
//!
//! A publication never gets both. A schema may have tables without a key, and Postgres refuses to delete from such
//! a table once its deletes are published. For the same reason, deletes are removed from the publication when an
//! outbox loses its key.

use outfall_core::event::{Identifier, Operation};
use outfall_core::fault::Fault;

use super::publication::{self, PublicationState};
use super::replica_identity;
use super::table::Table;
use crate::postgres::row::literal;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

const DOING: &str = "read the publication";

/// Returns the next statement that changes the publication, if one is needed, is safe, and is allowed for this role.
/// `schemas` are those in which a pattern could match a new outbox.
pub async fn plan(
    session: &Session,
    settings: &Settings,
    state: &PublicationState,
    outboxes: &[Table],
    schemas: &[String],
) -> Result<Option<String>, Fault> {
    let is_partitioned = outboxes.iter().any(|table| table.is_partitioned);
    let wants_deletes = is_partitioned && !state.publishes(Operation::Delete);
    let is_insert_only = !state.publishes(Operation::Update) && !state.publishes(Operation::Delete);
    let wants_schemas = is_insert_only && !schemas.is_empty() && session.major_version >= 15;
    let has_added_deletes = state.publishes(Operation::Delete)
        && !state.publishes(Operation::Update)
        && state.is_ours
        && settings.publication != settings.table_publication;
    if !(wants_deletes || wants_schemas || has_added_deletes) || !state.is_managed(settings) {
        return Ok(None);
    }
    let oid = state.publication.oid;
    let published_schemas = published_schemas(session, oid).await?;
    let sql = format!(
        "SELECT pg_has_role(pubowner, 'USAGE') AND NOT puballtables, current_setting('is_superuser') = 'on', \
           EXISTS (SELECT FROM pg_publication_rel member WHERE prpubid = {oid} AND {}) FROM pg_publication WHERE oid = {oid}",
        replica_identity::is_missing_sql("member.prrelid")
    );
    let row = session.query_one(DOING, &sql).await?;
    let may_alter = row.flag(0);
    let is_superuser = row.flag(1);
    let has_keyless_table = row.flag(2);
    let name = Identifier::quote(&state.publication.name);
    if may_alter && has_added_deletes && has_keyless_table {
        return Ok(Some(format!("ALTER PUBLICATION {name} SET (publish = 'insert');")));
    }
    if may_alter && wants_deletes && published_schemas.is_empty() && !has_keyless_table {
        return Ok(Some(publish_deletes_sql(state)));
    }
    let missing = schemas.iter().filter(|schema| !published_schemas.contains(schema));
    let missing = Vec::from_iter(missing.map(|schema| Identifier::quote(schema))).join(", ");
    let adds_schemas = may_alter && wants_schemas && is_superuser && !missing.is_empty();
    Ok(adds_schemas.then(|| format!("ALTER PUBLICATION {name} ADD TABLES IN SCHEMA {missing};")))
}

async fn published_schemas(session: &Session, publication_oid: u32) -> Result<Vec<String>, Fault> {
    if session.major_version < 15 {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT nspname FROM pg_publication_namespace JOIN pg_namespace n ON n.oid = pnnspid WHERE pnpubid = {publication_oid}"
    );
    session.query(DOING, &sql).await?.iter().map(|row| row.get(0)).collect()
}

/// Runs a statement that [`plan`] returned.
pub async fn apply(session: &Session, planned: &str) -> Result<(), Fault> {
    session.query("widen the publication", planned).await.map(drop)
}

/// Returns the statement that adds deletes to the operations that the publication already has.
pub fn publish_deletes_sql(state: &PublicationState) -> String {
    let operations =
        publication::operation_list(|operation| operation == Operation::Delete || state.publishes(operation));
    format!(
        "ALTER PUBLICATION {} SET (publish = '{operations}');",
        Identifier::quote_if_needed(&state.publication.name)
    )
}

/// Returns an SQL condition, and the statement that publishes deletes if the condition is true. This is for the
/// script of `outfall policy`, which is written without access to the database.
///
/// The condition holds only if the script's own transaction created or altered the publication. Any other
/// publication is left alone, because a connector that has used it would notice the change.
pub fn publish_deletes_step(publication: &str) -> (String, String) {
    let name = literal(publication);
    let members = "SELECT FROM pg_publication_rel member JOIN pg_class ON pg_class.oid = prrelid WHERE prpubid = own.oid";
    let condition = format!(
        "EXISTS (SELECT FROM pg_publication own WHERE pubname = {name} AND age(own.xmin) <= 0 AND NOT pubupdate \
         AND EXISTS ({members} AND relkind = 'p') AND NOT EXISTS ({members} AND {}))",
        replica_identity::is_missing_sql("member.prrelid")
    );
    (
        condition,
        format!(
            "ALTER PUBLICATION {} SET (publish = 'insert, delete');",
            Identifier::quote_if_needed(publication)
        ),
    )
}
