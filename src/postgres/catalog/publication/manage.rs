//! Creates a publication, adds tables to it, marks it as used, and drops it.

use std::time::Duration;

use outfall_core::event::{Identifier, Operation};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::comment::{self, CONNECTOR_SEPARATOR};
use super::state::{NOT_LISTED, PublicationSpec, PublicationState, membership, needs_identity, read};
use crate::postgres::catalog::replica_identity;
use crate::postgres::catalog::table::Table;
use crate::postgres::row::literal;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;
use crate::postgres::sqlstate::{DEADLOCK_DETECTED, LOCK_NOT_AVAILABLE, UNDEFINED_TABLE};

/// The errors of a statement that has met a migration or a writer.
const LOST_RACES: [&str; 3] = [LOCK_NOT_AVAILABLE, DEADLOCK_DETECTED, UNDEFINED_TABLE];

/// The last step of a transaction that adds tables to a publication. It waits for their open writers.
///
/// Postgres releases before the minor releases of May 2025 have a bug. If a transaction that wrote to a table is
/// open while the table is added, Postgres continues to treat the table as unpublished. Taking a SHARE lock rules
/// that out. New writers queue behind a lock request that is waiting, so each attempt is short. The weaker lock that
/// comes first blocks no writer, and makes an autovacuum of the table stop.
pub const WAIT_FOR_WRITERS: &str = "DO $$
DECLARE
    added text := (
        SELECT string_agg(DISTINCT prrelid::regclass::text, ', ')
        FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
        WHERE age(r.xmin) BETWEEN -1000 AND 0 AND pg_has_role(pubowner, 'USAGE'));
BEGIN
    IF added IS NULL THEN
        RETURN;
    END IF;
    EXECUTE 'LOCK ' || added || ' IN SHARE UPDATE EXCLUSIVE MODE';
    SET LOCAL lock_timeout = '200ms';
    FOR attempt IN 1..60 LOOP
        BEGIN
            EXECUTE 'LOCK ' || added || ' IN SHARE MODE';
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.8);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = 'a transaction that wrote to ' || added || ' has been open for a minute';
END
$$;
";

/// Creates the publication or adds the missing tables to it, and returns its new state.
pub async fn ensure(
    session: &Session,
    settings: &Settings,
    spec: &PublicationSpec<'_>,
) -> Result<PublicationState, Fault> {
    let doing = format!("create the publication {}", quoted(spec.name));
    let before = read(session, settings, spec).await?;
    let sql = plan(session, settings, before.as_ref(), spec).await?;
    let failure = if sql.is_empty() { None } else { session.long_query(&doing, &sql).await.err() };
    // A failure does not matter if another worker made the same change at the same time.
    if let Some(after) = read(session, settings, spec).await?
        && after.lists_every_table()
    {
        return Ok(after);
    }
    Err(failure.unwrap_or_else(|| {
        let cause = format!("could not {doing}: it does not send every table under its own name");
        Fault::new(
            Code::Publication,
            cause,
            "Do not name both a partitioned table and one of its partitions.",
        )
    }))
}

/// Returns the statements that make the publication send all of the spec's tables, which may be none.
/// If Outfall may not run them, the fault says what a person must run instead.
pub async fn plan(
    session: &Session,
    settings: &Settings,
    state: Option<&PublicationState>,
    spec: &PublicationSpec<'_>,
) -> Result<String, Fault> {
    let missing = missing_tables(state, spec);
    match state {
        None => plan_creation(session, settings, spec).await,
        Some(_) if missing.is_empty() => Ok(String::new()),
        Some(state) => {
            let option = via_root_sql(state, &missing);
            Ok(format!(
                "{option}{} {WAIT_FOR_WRITERS}",
                plan_addition(session, settings, state, &missing).await?
            ))
        }
    }
}

/// Like [`ensure`], but gives up if the tables cannot be locked within `wait_limit`. Returns whether the publication now
/// sends them. [`WAIT_FOR_WRITERS`] explains the locks.
pub async fn try_ensure(
    session: &Session,
    settings: &Settings,
    spec: &PublicationSpec<'_>,
    wait_limit: Duration,
) -> Result<bool, Fault> {
    let state = read(session, settings, spec).await?;
    let missing = missing_tables(state.as_ref(), spec);
    let sql = match &state {
        None => plan_creation(session, settings, spec).await?,
        Some(_) if missing.is_empty() => return Ok(true),
        Some(state) => {
            let addition = plan_addition(session, settings, state, &missing).await?;
            format!(
                "{addition} SET LOCAL lock_timeout = '200ms'; LOCK {} IN SHARE MODE;",
                name_list(&missing)
            )
        }
    };
    let doing = format!("add tables to the publication {}", quoted(spec.name));
    match session.try_query(&format!("SET LOCAL lock_timeout = {}; {sql}", wait_limit.as_millis())).await {
        Ok(_) => Ok(read(session, settings, spec).await?.is_some_and(|after| after.lists_every_table())),
        Err(error) if LOST_RACES.iter().any(|sqlstate| error.has_sqlstate(sqlstate)) => Ok(false),
        Err(error) => Err(error.fault(&doing)),
    }
}

/// Sets `publish_via_partition_root` if [`try_ensure`] will need it, and if Outfall may add the tables. That changes
/// the publication's version, so the caller must hold the slot.
pub async fn prepare_for_partitioned(
    session: &Session,
    settings: &Settings,
    spec: &PublicationSpec<'_>,
) -> Result<(), Fault> {
    let Some(state) = read(session, settings, spec).await? else { return Ok(()) };
    let missing = missing_tables(Some(&state), spec);
    let sql = via_root_sql(&state, &missing);
    if !sql.is_empty() && plan_addition(session, settings, &state, &missing).await.is_ok() {
        session.query("alter the publication", &sql).await?;
    }
    Ok(())
}

fn missing_tables<'a>(state: Option<&PublicationState>, spec: &PublicationSpec<'a>) -> Vec<&'a Table> {
    let missing = spec.tables.iter().enumerate().filter(|(index, _)| membership(state, *index) == NOT_LISTED);
    missing.map(|(_, table)| *table).collect()
}

/// Returns the statement that must come before `missing` are added, or nothing.
fn via_root_sql(state: &PublicationState, missing: &[&Table]) -> String {
    if state.is_via_root || !missing.iter().any(|table| table.is_partitioned) {
        return String::new();
    }
    let name = Identifier::quote(&state.publication.name);
    format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true); ")
}

fn name_list(tables: &[&Table]) -> String {
    Vec::from_iter(tables.iter().map(|table| table.name.sql())).join(", ")
}

async fn plan_creation(
    session: &Session,
    settings: &Settings,
    spec: &PublicationSpec<'_>,
) -> Result<String, Fault> {
    if needs_identity(&spec.operations) {
        require_identities(&spec.tables)?;
    }
    let name = Identifier::quote(spec.name);
    let mut sql = create_sql(&name, &table_list(&spec.tables), &spec.operations);
    if settings.manages_publication == Some(false) {
        let cause = format!(
            "the publication {} does not exist, and the connector is set not to create it",
            quoted(spec.name)
        );
        return Err(Fault::new(Code::Publication, cause, format!("Run {sql}")));
    }
    if settings.wants_updates && spec.operations.is_empty() {
        // Postgres refuses to update a table without a key once its updates are published.
        if require_identities(&spec.tables).is_ok() {
            sql += &format!(" ALTER PUBLICATION {name} SET (publish = 'insert, update');");
        }
    }
    let may_create = "SELECT has_database_privilege(current_database(), 'CREATE')";
    require_permission(session, may_create, spec.name, &spec.tables, &sql).await?;
    Ok(format!("{sql} COMMENT ON PUBLICATION {name} IS {};", literal(&comment::created(&settings.slot))))
}

/// Returns the statement that adds `missing`, which must not be empty.
async fn plan_addition(
    session: &Session,
    settings: &Settings,
    state: &PublicationState,
    missing: &[&Table],
) -> Result<String, Fault> {
    if state.publishes(Operation::Update) || state.publishes(Operation::Delete) {
        require_identities(missing)?;
    }
    let name = Identifier::quote(&state.publication.name);
    let sql = format!("ALTER PUBLICATION {name} ADD TABLE {};", table_list(missing));
    // A person gets this simple lock in place of `WAIT_FOR_WRITERS`.
    let manual_sql = format!(
        "BEGIN; SET LOCAL lock_timeout = '1s'; LOCK {} IN SHARE MODE; {}{sql} COMMIT;",
        name_list(missing),
        via_root_sql(state, missing)
    );
    if !state.is_managed(settings) {
        let cause = format!(
            "the publication {} does not send the rows of {} under that table's name",
            quoted(&state.publication.name),
            missing[0].name
        );
        let fix =
            format!("Run what is missing of: {manual_sql} Or name another publication under [postgres].");
        return Err(Fault::new(Code::Publication, cause, fix));
    }
    let may_alter = format!(
        "SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE oid = {}",
        state.publication.oid
    );
    require_permission(session, &may_alter, &state.publication.name, missing, &manual_sql).await?;
    Ok(sql)
}

fn require_identities(tables: &[&Table]) -> Result<(), Fault> {
    match tables.iter().find_map(|table| table.identity.table_without_identity.as_ref()) {
        Some(name) => Err(replica_identity::missing_fault(name)),
        None => Ok(()),
    }
}

/// Fails unless `permission_query` returns true and the role owns all of `tables`.
/// The fault then tells a person to run `manual_sql`.
async fn require_permission(
    session: &Session,
    permission_query: &str,
    publication: &str,
    tables: &[&Table],
    manual_sql: &str,
) -> Result<(), Fault> {
    let is_permitted = session.query_one("read the role's permissions", permission_query).await?.flag(0);
    if is_permitted && tables.iter().all(|table| table.is_owned) {
        return Ok(());
    }
    let role = Identifier::quote_if_needed(session.role());
    let publication = quoted(publication);
    let cause = match tables.first() {
        None => format!("the role {role} may not create the publication {publication}"),
        Some(table) => format!(
            "the role {role} may not put {} into the publication {publication}, which takes the table's owner",
            table.name
        ),
    };
    Err(Fault::new(Code::PostgresDenied, cause, format!("As that owner or a superuser, run: {manual_sql}")))
}

/// Lists tables for a publication. `ONLY` leaves out the tables that inherit from them.
fn table_list(tables: &[&Table]) -> String {
    Vec::from_iter(tables.iter().map(|table| format!("ONLY {}", table.name.sql()))).join(", ")
}

/// Writes a CREATE PUBLICATION statement. `name` and `tables` are already quoted for SQL, and `operations` are those
/// of a [`PublicationSpec`].
pub fn create_sql(name: &str, tables: &str, operations: &[Operation]) -> String {
    let tables = if tables.is_empty() { String::new() } else { format!(" FOR TABLE {tables}") };
    let publish = match operations {
        [] => "insert",
        _ if needs_identity(operations) => "insert, update, delete, truncate",
        _ => "insert, truncate",
    };
    format!(
        "CREATE PUBLICATION {name}{tables} WITH (publish = '{publish}', publish_via_partition_root = true);"
    )
}

/// Records in the publication's comment that `connector` has streamed with it, if Outfall created the publication.
///
/// The comment outlasts the slot and the checkpoint, so losing both does not look like a first start. It also lets a
/// connector with another name find out whose slot this is.
pub async fn mark_used(session: &Session, settings: &Settings, state: &PublicationState, connector: &str) {
    let in_use = comment::in_use(&settings.slot, state.publication.oid);
    let comment = format!("{in_use}{CONNECTOR_SEPARATOR}{connector}");
    if state.is_ours && state.comment != comment {
        let name = Identifier::quote(&state.publication.name);
        // This fails if the publication was given to another role. The connector then runs without the record.
        let _ = session.try_query(&format!("COMMENT ON PUBLICATION {name} IS {}", literal(&comment))).await;
    }
}

pub async fn drop(session: &Session, name: &str) -> Result<(), Fault> {
    let sql = format!("DROP PUBLICATION IF EXISTS {}", Identifier::quote(name));
    session.query(&format!("drop the publication {}", quoted(name)), &sql).await.map(|_| ())
}
