//! Makes the outboxes' publication send more than their inserts, where that prevents a repeat or a loss.
//!
//! - An UPDATE that moves a row to another partition is a delete and an insert in the WAL. Only the delete
//!   tells that insert from a new event.
//! - A new table that a pattern matches sends rows from its first one only if its schema is published.
//!
//! The two exclude each other: Postgres refuses deletes on a keyless table once they are published. For the
//! same reason, the deletes are taken out again when an outbox loses its key.

use outfall_core::event::{Identifier, Operation};
use outfall_core::fault::Fault;

use super::publication::State;
use super::replica_identity;
use super::table::Table;
use crate::postgres::row::literal;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

const DOING: &str = "read the publication";

/// The statement to run next, if there is one that is safe and that this role may run.
pub async fn plan(
    session: &Session,
    settings: &Settings,
    state: &State,
    outboxes: &[Table],
    schemas: &[String],
) -> Result<Option<String>, Fault> {
    let is_partitioned = outboxes.iter().any(|table| table.is_partitioned);
    let wants_deletes = is_partitioned && !state.publishes(Operation::Delete);
    let is_insert_only = !state.publishes(Operation::Update) && !state.publishes(Operation::Delete);
    let wants_schemas = is_insert_only && !schemas.is_empty() && session.major_version >= 15;
    let is_widened = state.publishes(Operation::Delete)
        && !state.publishes(Operation::Update)
        && state.is_ours
        && settings.publication != settings.table_publication;
    if !(wants_deletes || wants_schemas || is_widened)
        || !settings.manages_publication.unwrap_or(state.is_ours)
    {
        return Ok(None);
    }
    let oid = state.publication.oid;
    let published_schemas = match session.major_version {
        15.. => format!(
            "SELECT nspname FROM pg_publication_namespace JOIN pg_namespace n ON n.oid = pnnspid WHERE pnpubid = {oid}"
        ),
        _ => "SELECT '' WHERE false".to_owned(),
    };
    let published: Vec<String> = session
        .query(DOING, &published_schemas)
        .await?
        .iter()
        .map(|row| row.get(0))
        .collect::<Result<_, _>>()?;
    let sql = format!(
        "SELECT pg_has_role(pubowner, 'USAGE') AND NOT puballtables, current_setting('is_superuser') = 'on', \
           EXISTS (SELECT FROM pg_publication_rel member WHERE prpubid = {oid} AND {}) FROM pg_publication WHERE oid = {oid}",
        replica_identity::is_lacking("member.prrelid")
    );
    let row = session.query_one(DOING, &sql).await?;
    let (may_alter, is_superuser, has_keyless_table) = (row.flag(0), row.flag(1), row.flag(2));
    let name = Identifier::quote(&state.publication.name);
    if may_alter && is_widened && has_keyless_table {
        return Ok(Some(format!("ALTER PUBLICATION {name} SET (publish = 'insert');")));
    }
    if may_alter && wants_deletes && published.is_empty() && !has_keyless_table {
        return Ok(Some(publish_deletes(state)));
    }
    let missing = schemas.iter().filter(|schema| !published.contains(schema));
    let missing = Vec::from_iter(missing.map(|schema| Identifier::quote(schema))).join(", ");
    let adds_schemas = may_alter && wants_schemas && is_superuser && !missing.is_empty();
    Ok(adds_schemas.then(|| format!("ALTER PUBLICATION {name} ADD TABLES IN SCHEMA {missing};")))
}

pub async fn apply(session: &Session, planned: &str) -> Result<(), Fault> {
    session.query("widen the publication", planned).await.map(drop)
}

pub fn publish_deletes(state: &State) -> String {
    let operations =
        Operation::NAMES.iter().filter(|(_, it)| *it == Operation::Delete || state.publishes(*it));
    let operations = Vec::from_iter(operations.map(|(name, _)| *name)).join(", ");
    format!(
        "ALTER PUBLICATION {} SET (publish = '{operations}');",
        Identifier::spell(&state.publication.name)
    )
}

/// A condition and a statement that publish deletes for `outfall policy`, which does not see the database.
/// A publication that a connector has already used is left alone, since it would notice the change.
pub fn deletes_step(publication: &str) -> (String, String) {
    let name = literal(publication);
    let members = "SELECT FROM pg_publication_rel member JOIN pg_class ON pg_class.oid = prrelid WHERE prpubid = own.oid";
    let condition = format!(
        "EXISTS (SELECT FROM pg_publication own WHERE pubname = {name} AND age(own.xmin) <= 0 AND NOT pubupdate \
         AND EXISTS ({members} AND relkind = 'p') AND NOT EXISTS ({members} AND {}))",
        replica_identity::is_lacking("member.prrelid")
    );
    (
        condition,
        format!("ALTER PUBLICATION {} SET (publish = 'insert, delete');", Identifier::spell(publication)),
    )
}
