//! The publication, which decides what Postgres sends. Outfall makes one where there is none, and
//! as a rule changes only one that it made.

use outfall_core::checkpoint::Publication;
use outfall_core::event::{Identifier, Operation, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::replica_identity;
use super::table::Table;
use crate::postgres::row::{literal, oid_array};
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

/// The membership of a table that the publication does not send.
pub const NOT_LISTED: u32 = u32::MAX;
const MARK: &str = "Made by Outfall for the slot";
const USER_MARK: &str = " by the connector ";

/// The last step of a transaction that adds tables to a publication.
///
/// Before the minor releases of May 2025, Postgres goes on taking a table for unpublished if a transaction
/// that wrote to it is open while it is added. A SHARE lock rules that out. New writers queue behind a
/// waiting lock, so each attempt is short. The weaker lock blocks no writer, and ends an autovacuum.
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

/// What a connector needs of one publication.
pub struct PublicationSpec<'a> {
    pub name: &'a str,
    pub tables: Vec<&'a Table>,
    /// What its ordinary tables capture. Empty: it has none.
    pub operations: Vec<Operation>,
}

#[derive(Clone, Debug)]
pub struct State {
    pub publication: Publication,
    /// Outfall made it for this connector.
    pub is_ours: bool,
    /// The `xmin` of its catalog row.
    pub version: u32,
    /// Its comment says that a connector has streamed with it. See [`mark_used`].
    pub is_used: bool,
    comment: String,
    names_roots: bool,
    /// In the order of [`Operation::NAMES`].
    publishes: [bool; 4],
    /// One for each table that was asked about.
    members: Vec<Member>,
}

#[derive(Clone, Debug)]
struct Member {
    membership: u32,
    is_filtered: bool,
}

fn marker(settings: &Settings) -> String {
    format!("{MARK} {}", settings.slot)
}

/// The OID tells the publication from its copy in a database that was restored from a dump.
fn used_marker(settings: &Settings, oid: u32) -> String {
    format!("{}, and in use (OID {oid})", marker(settings))
}

/// Leaves a trace that outlasts the slot and the checkpoint, so that losing both does not look like a first start.
/// It also tells a connector with another name whose slot this is.
pub async fn mark_used(session: &Session, settings: &Settings, state: &State, connector: &str) {
    let comment = format!("{}{USER_MARK}{connector}", used_marker(settings, state.publication.oid));
    if state.is_ours && state.comment != comment {
        let name = Identifier::quote(&state.publication.name);
        // A role that no longer owns the publication goes without the trace.
        let _ = session.try_query(&format!("COMMENT ON PUBLICATION {name} IS {}", literal(&comment))).await;
    }
}

pub async fn read(
    session: &Session,
    settings: &Settings,
    wish: &PublicationSpec<'_>,
) -> Result<Option<State>, Fault> {
    let (doing, name) = ("read the publication", literal(wish.name));
    let sql = format!(
        "SELECT oid, obj_description(oid, 'pg_publication'), pubinsert, pubupdate, pubdelete, pubtruncate, xmin, pubviaroot FROM pg_publication WHERE pubname = {name}"
    );
    let Some(row) = session.query(doing, &sql).await?.pop() else { return Ok(None) };
    let comment = row.optional::<String>(1)?.unwrap_or_default();
    let (oid, mut members) = (row.get(0)?, Vec::new());
    for table in &wish.tables {
        let tree = format!("(SELECT {0}::regclass UNION SELECT pg_partition_ancestors({0}))", table.oid);
        let mut entries =
            format!("SELECT oid FROM pg_publication_rel WHERE prpubid = {oid} AND prrelid IN {tree}");
        if session.major_version >= 15 {
            entries += &format!(
                " UNION SELECT oid FROM pg_publication_namespace WHERE pnpubid = {oid} AND pnnspid IN (SELECT relnamespace FROM pg_class WHERE oid IN {tree})"
            );
        }
        // Row filters and column lists came with Postgres 15, hence the detour through JSON.
        let sql = format!(
            "SELECT EXISTS (SELECT FROM pg_get_publication_tables({name}) WHERE relid = {0}), (SELECT coalesce(min(oid), 0) FROM ({entries}) entries), \
               coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL \
             FROM (SELECT) one LEFT JOIN pg_publication_rel r ON prpubid = {oid} AND prrelid = {0}",
            table.oid
        );
        let row = session.query_one(doing, &sql).await?;
        members.push(Member {
            membership: if row.flag(0) { row.get(1)? } else { NOT_LISTED },
            is_filtered: row.flag(2),
        });
    }
    Ok(Some(State {
        publication: Publication { name: wish.name.to_owned(), oid },
        is_ours: comment.split(',').next() == Some(&marker(settings)),
        is_used: comment.starts_with(&used_marker(settings, oid)),
        comment,
        version: row.get(6)?,
        names_roots: row.flag(7),
        publishes: [2, 3, 4, 5].map(|at| row.flag(at)),
        members,
    }))
}

/// The connector that has last streamed from the slot, if the slot exists and Outfall has made its publication.
pub async fn slot_user(session: &Session, settings: &Settings) -> Result<Option<String>, Fault> {
    let sql = format!(
        "SELECT description FROM pg_publication p, obj_description(p.oid, 'pg_publication') description, pg_replication_slots \
         WHERE slot_name = {} AND starts_with(description, {}) ORDER BY p.oid DESC LIMIT 1",
        literal(&settings.slot),
        literal(&format!("{},", marker(settings)))
    );
    let Some(row) = session.query("read the publication", &sql).await?.pop() else { return Ok(None) };
    Ok(row.get::<String>(0)?.split_once(USER_MARK).map(|(_, connector)| connector.to_owned()))
}

pub async fn name_of(session: &Session, oid: u32) -> Result<Option<String>, Fault> {
    let sql = format!("SELECT pubname FROM pg_publication WHERE oid = {oid}");
    session.query("read the publication", &sql).await?.first().map(|row| row.get(0)).transpose()
}

/// The tables that were added to the publication by name, apart from `known`.
pub async fn other_tables(
    session: &Session,
    oid: u32,
    known: &[u32],
) -> Result<Vec<(u32, TableName)>, Fault> {
    let sql = format!("SELECT prrelid::oid FROM pg_publication_rel WHERE prpubid = {oid}");
    let rows = session.query("read the publication", &sql).await?;
    let mut oids = rows.iter().map(|row| row.get(0)).collect::<Result<Vec<u32>, _>>()?;
    oids.retain(|oid| !known.contains(oid));
    Table::existing(session, &oids, known).await
}

/// Whether a partition's rows come under the name of its partitioned table, as in one that Outfall makes.
pub async fn names_roots(session: &Session, name: &str) -> Result<bool, Fault> {
    let sql = format!("SELECT pubviaroot FROM pg_publication WHERE pubname = {}", literal(name));
    Ok(session.query("read the publication", &sql).await?.first().is_none_or(|row| row.flag(0)))
}

/// Whether it is there, does the same, and is not of Outfall's making.
pub async fn is_anothers_by_root(session: &Session, name: &str) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT FROM pg_publication WHERE pubname = {} AND pubviaroot AND NOT starts_with(coalesce(obj_description(oid, 'pg_publication'), ''), '{MARK}')",
        literal(name)
    );
    Ok(!session.query("read the publication", &sql).await?.is_empty())
}

/// That of the wish's table number `at`.
pub fn membership(state: Option<&State>, at: usize) -> u32 {
    state.map_or(NOT_LISTED, |state| state.members[at].membership)
}

impl State {
    pub fn publishes(&self, operation: Operation) -> bool {
        self.publishes[operation as usize]
    }

    /// The ways in which it would hold rows back.
    pub fn problems(&self, wish: &PublicationSpec<'_>) -> Vec<Fault> {
        let (name, mut problems) = (Identifier::spell(&self.publication.name), Vec::new());
        let afterwards = format!(
            "If the connector has run like this, then run `outfall recover {} --from-table`.",
            Fault::FILE
        );
        let is_needed = |operation| {
            wish.operations.contains(&operation)
                || (operation == Operation::Insert && wish.operations.is_empty())
                // `outfall.set_baggage` writes its context only where some publication has more than inserts.
                || (operation == Operation::Truncate && !wish.operations.is_empty() && self.publishes[1..] == [false; 3] && !needs_identity(&wish.operations))
        };
        let publishes = |operation: Operation| self.publishes[operation as usize];
        if let Some((lacked, _)) = Operation::NAMES.iter().find(|(_, it)| is_needed(*it) && !publishes(*it)) {
            let all = Vec::from_iter(
                Operation::NAMES
                    .iter()
                    .filter(|(_, it)| is_needed(*it) || publishes(*it))
                    .map(|(name, _)| *name),
            );
            let alter =
                format!("ALTER PUBLICATION {name} SET (publish = '{}'); {afterwards}", all.join(", "));
            let fix = match wish.operations.is_empty() {
                true => format!("Run {alter}"),
                false => format!(
                    "Name a new one in `postgres.table_publication`, or narrow `operations`. Or, if every table in it has a replica identity, run {alter}"
                ),
            };
            problems.push(Fault::new(
                Code::Publication,
                format!("the publication {name} does not publish {lacked}s"),
                fix,
            ));
        }
        for (table, _) in wish.tables.iter().zip(&self.members).filter(|(_, member)| member.is_filtered) {
            let table = &table.name;
            problems.push(Fault::new(
                Code::Publication,
                format!("the publication {name} has a row filter or a column list for {table}, so events could be missing or incomplete"),
                format!("Run ALTER PUBLICATION {name} DROP TABLE {table}; ALTER PUBLICATION {name} ADD TABLE {table}; {afterwards}"),
            ));
        }
        problems
    }
}

pub fn needs_identity(operations: &[Operation]) -> bool {
    operations.iter().any(|it| matches!(it, Operation::Update | Operation::Delete))
}

/// `name` and `tables` are SQL, and `operations` are those of a [`PublicationSpec`].
pub fn creation(name: &str, tables: &str, operations: &[Operation]) -> String {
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

/// The statements that make the publication send all of the wish's tables, or what a person must do instead.
pub async fn plan(
    session: &Session,
    settings: &Settings,
    state: Option<&State>,
    wish: &PublicationSpec<'_>,
) -> Result<String, Fault> {
    let (tables, has_changes) = (&wish.tables, !wish.operations.is_empty());
    let is_missing = |at: &usize| state.is_none_or(|state| state.members[*at].membership == NOT_LISTED);
    let missing: Vec<_> = (0..tables.len()).filter(is_missing).map(|at| tables[at]).collect();
    if missing.is_empty() && state.is_some() {
        return Ok(String::new());
    }
    if state.map_or(needs_identity(&wish.operations), |state| state.publishes[1] || state.publishes[2]) {
        for table in &missing {
            replica_identity::read(session, table)
                .await?
                .lacking
                .map_or(Ok(()), |part| Err(replica_identity::lacking(&part)))?;
        }
    }
    let first = missing.first().map_or(String::new(), |table| table.name.to_string());
    let list =
        missing.iter().map(|table| format!("ONLY {}", table.name.sql())).collect::<Vec<_>>().join(", ");
    let (name, shown) = (Identifier::quote(wish.name), quoted(wish.name));
    let mut by_hand = None;
    let (sql, right) = match state {
        None if settings.manages_publication == Some(false) => {
            let cause =
                format!("the publication {shown} does not exist, and the connector is set not to make it");
            return Err(Fault::new(
                Code::Publication,
                cause,
                format!("Run {}", creation(&name, &list, &wish.operations)),
            ));
        }
        None => {
            let mut sql = creation(&name, &list, &wish.operations);
            // Postgres refuses to update a table without a key once its updates are published.
            let oids = Vec::from_iter(tables.iter().map(|table| table.oid));
            if settings.wants_updates
                && !has_changes
                && replica_identity::unfit(session, &oids, wish.name).await?.is_empty()
            {
                sql += &format!(" ALTER PUBLICATION {name} SET (publish = 'insert, update');");
            }
            (sql, "SELECT has_database_privilege(current_database(), 'CREATE')".to_owned())
        }
        Some(state) => {
            let mut sql = format!("ALTER PUBLICATION {name} ADD TABLE {list};");
            if !state.names_roots && missing.iter().any(|table| table.is_partitioned) {
                sql = format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true); {sql}");
            }
            // See `WAIT_FOR_WRITERS`, which `ensure` runs in place of this lock.
            let tables = Vec::from_iter(missing.iter().map(|table| table.name.sql())).join(", ");
            by_hand = Some(format!(
                "BEGIN; SET LOCAL lock_timeout = '1s'; LOCK {tables} IN SHARE MODE; {sql} COMMIT;"
            ));
            if !settings.manages_publication.unwrap_or(state.is_ours) {
                let cause = format!(
                    "the publication {shown} does not send the rows of {first} under that table's name"
                );
                return Err(Fault::new(
                    Code::Publication,
                    cause,
                    format!(
                        "Run what is missing of: {} Or name another publication under [postgres].",
                        by_hand.unwrap_or(sql)
                    ),
                ));
            }
            (
                sql,
                format!(
                    "SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE oid = {}",
                    state.publication.oid
                ),
            )
        }
    };
    if !session.query_one("read the role's rights", &right).await?.flag(0)
        || !missing.iter().all(|table| table.is_owned)
    {
        let role = Identifier::spell(session.role());
        let cause = match missing.is_empty() {
            true => format!("the role {role} may not make the publication {shown}"),
            false => format!(
                "the role {role} may not put {first} into the publication {shown}, which takes the table's owner"
            ),
        };
        return Err(Fault::new(
            Code::PostgresDenied,
            cause,
            format!("As that owner or a superuser, run: {}", by_hand.unwrap_or(sql)),
        ));
    }
    if state.is_some() {
        return Ok(format!("{sql} {WAIT_FOR_WRITERS}"));
    }
    Ok(format!("{sql} COMMENT ON PUBLICATION {name} IS {};", literal(&marker(settings))))
}

/// Makes the publication or adds the missing tables to it, and returns it as it then is.
pub async fn ensure(
    session: &Session,
    settings: &Settings,
    wish: &PublicationSpec<'_>,
) -> Result<State, Fault> {
    let doing = format!("make the publication {}", quoted(wish.name));
    let before = read(session, settings, wish).await?;
    let sql = plan(session, settings, before.as_ref(), wish).await?;
    let outcome = if sql.is_empty() { Ok(Vec::new()) } else { session.long_query(&doing, &sql).await };
    // Another instance may have done the same at the same moment, which is as good.
    match read(session, settings, wish).await? {
        Some(state) if state.members.iter().all(|member| member.membership != NOT_LISTED) => Ok(state),
        _ => Err(outcome.err().unwrap_or_else(|| {
            let cause = format!("could not {doing}: it does not send every table under its own name");
            Fault::new(
                Code::Publication,
                cause,
                "Do not name both a partitioned table and one of its partitions.",
            )
        })),
    }
}

/// The slot of another Outfall connector in this database whose publication has one of `tables`, with that table.
pub async fn other_slots(
    session: &Session,
    settings: &Settings,
    tables: &[Table],
) -> Result<Vec<(String, String)>, Fault> {
    let oids = oid_array(&Vec::from_iter(tables.iter().map(|table| table.oid)));
    let sql = format!(
        "SELECT DISTINCT ON (slot_name) slot_name, t.relid::regclass FROM pg_replication_slots, pg_publication p, pg_get_publication_tables(pubname) t \
         WHERE database = current_database() AND NOT temporary AND slot_name <> {} AND starts_with(slot_name, 'outfall_') \
           AND (pubname IN (slot_name, {}) OR split_part(obj_description(p.oid, 'pg_publication'), ',', 1) = '{MARK} ' || slot_name) \
           AND t.relid = ANY ({oids}) LIMIT 20",
        literal(&settings.slot),
        literal(&settings.publication)
    );
    let rows = session.query("look for other connectors' slots", &sql).await?;
    rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
}

pub async fn drop(session: &Session, name: &str) -> Result<(), Fault> {
    let sql = format!("DROP PUBLICATION IF EXISTS {}", Identifier::quote(name));
    session.query(&format!("drop the publication {}", quoted(name)), &sql).await.map(|_| ())
}
