//! The publication, which decides what Postgres sends. Outfall makes one where there is none, and
//! as a rule changes only one that it made.

use super::row::literal;
use super::table::Table;
use super::{Session, Settings};
use crate::event::text::quoted;
use crate::event::{Code, Fault, Identifier, Lsn, Publication, TrackedTable};

/// The membership of a table that the publication does not send.
pub const NOT_LISTED: u32 = u32::MAX;

#[derive(Clone, Debug)]
pub struct State {
    pub publication: Publication,
    /// Outfall made it for this connector.
    pub is_ours: bool,
    publishes_inserts: bool,
    /// One for each table that was asked about.
    members: Vec<Member>,
}

#[derive(Clone, Debug)]
struct Member {
    membership: u32,
    is_filtered: bool,
}

fn marker(settings: &Settings) -> String {
    format!("Made by Outfall for the slot {}", settings.slot)
}

pub async fn read(session: &Session, settings: &Settings, tables: &[Table]) -> Result<Option<State>, Fault> {
    let (doing, name) = ("read the publication", literal(&settings.publication));
    let sql = format!(
        "SELECT oid, pubinsert, obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = {name}"
    );
    let Some(row) = session.query(doing, &sql).await?.pop() else { return Ok(None) };
    let (oid, mut members) = (row.get(0)?, Vec::new());
    for table in tables {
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
        publication: Publication { name: settings.publication.clone(), oid },
        is_ours: row.optional(2)? == Some(marker(settings)),
        publishes_inserts: row.flag(1),
        members,
    }))
}

/// Whether a partition's rows come under the name of its partitioned table, as in one that Outfall makes.
pub async fn names_roots(session: &Session, settings: &Settings) -> Result<bool, Fault> {
    let sql =
        format!("SELECT pubviaroot FROM pg_publication WHERE pubname = {}", literal(&settings.publication));
    Ok(session.query("read the publication", &sql).await?.first().is_none_or(|row| row.flag(0)))
}

/// The tables as a checkpoint remembers them.
pub fn track(state: Option<&State>, tables: &[Table]) -> Vec<TrackedTable> {
    let track = |(at, table): (usize, &Table)| TrackedTable {
        name: table.name.clone(),
        oid: table.oid,
        membership: state.map_or(NOT_LISTED, |state| state.members[at].membership),
        from: Lsn::ZERO,
        left: false,
        unpublished_below: None,
    };
    tables.iter().enumerate().map(track).collect()
}

impl State {
    /// The ways in which it would hold rows back.
    pub fn problems(&self, tables: &[Table]) -> Vec<Fault> {
        let (name, mut problems) = (Identifier::spell(&self.publication.name), Vec::new());
        let afterwards = format!(
            "If the connector has run like this, then run `outfall recover {} --from-table`.",
            Fault::FILE
        );
        if !self.publishes_inserts {
            let fix = format!("Run ALTER PUBLICATION {name} SET (publish = 'insert'); {afterwards}");
            problems.push(Fault::new(
                Code::Publication,
                format!("the publication {name} does not publish inserts"),
                fix,
            ));
        }
        for (table, _) in tables.iter().zip(&self.members).filter(|(_, member)| member.is_filtered) {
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

/// Both are SQL.
pub fn creation(name: &str, tables: &str) -> String {
    format!(
        "CREATE PUBLICATION {name} FOR TABLE {tables} WITH (publish = 'insert', publish_via_partition_root = true);"
    )
}

/// The statements that make the publication send all of `tables`, or what a person must do instead.
pub async fn plan(
    session: &Session,
    settings: &Settings,
    state: Option<&State>,
    tables: &[Table],
) -> Result<String, Fault> {
    let is_missing = |at: &usize| state.is_none_or(|state| state.members[*at].membership == NOT_LISTED);
    let missing: Vec<_> = (0..tables.len()).filter(is_missing).map(|at| &tables[at]).collect();
    let Some(first) = missing.first() else { return Ok(String::new()) };
    let list =
        missing.iter().map(|table| format!("ONLY {}", table.name.sql())).collect::<Vec<_>>().join(", ");
    let (name, shown) = (Identifier::quote(&settings.publication), quoted(&settings.publication));
    let (sql, right) = match state {
        None if settings.manages_publication == Some(false) => {
            let cause =
                format!("the publication {shown} does not exist, and the connector is set not to make it");
            return Err(Fault::new(Code::Publication, cause, format!("Run {}", creation(&name, &list))));
        }
        None => {
            let mut sql = creation(&name, &list);
            // Postgres refuses to update a table without a key once its updates are published.
            if settings.wants_updates && tables.iter().all(|table| !table.primary_key.is_empty()) {
                sql += &format!(" ALTER PUBLICATION {name} SET (publish = 'insert, update');");
            }
            (sql, "SELECT has_database_privilege(current_database(), 'CREATE')".to_owned())
        }
        Some(state) => {
            let mut sql = format!("ALTER PUBLICATION {name} ADD TABLE {list};");
            if missing.iter().any(|table| table.is_partitioned) {
                sql = format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true); {sql}");
            }
            if !settings.manages_publication.unwrap_or(state.is_ours) {
                let cause = format!(
                    "the publication {shown} does not send the rows of {} under that table's name",
                    first.name
                );
                return Err(Fault::new(
                    Code::Publication,
                    cause,
                    format!("Run what is missing of: {sql} Or set another `postgres.publication`."),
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
        let cause = format!(
            "the role {role} may not put {} into the publication {shown}, which takes the table's owner",
            first.name
        );
        return Err(Fault::new(
            Code::PostgresDenied,
            cause,
            format!("As that owner or a superuser, run: {sql}"),
        ));
    }
    if state.is_some() {
        return Ok(sql);
    }
    Ok(format!("{sql} COMMENT ON PUBLICATION {name} IS {};", literal(&marker(settings))))
}

/// Makes the publication or adds the missing tables to it, and returns it as it then is.
pub async fn ensure(session: &Session, settings: &Settings, tables: &[Table]) -> Result<State, Fault> {
    let doing = format!("make the publication {}", quoted(&settings.publication));
    let before = read(session, settings, tables).await?;
    let sql = plan(session, settings, before.as_ref(), tables).await?;
    let outcome = if sql.is_empty() { Ok(Vec::new()) } else { session.long_query(&doing, &sql).await };
    // Another instance may have done the same at the same moment, which is as good.
    match read(session, settings, tables).await? {
        Some(state) if state.members.iter().all(|member| member.membership != NOT_LISTED) => Ok(state),
        _ => Err(outcome.err().unwrap_or_else(|| {
            let cause =
                format!("could not {doing}: it does not send every outbox under the outbox's own name");
            Fault::new(
                Code::Publication,
                cause,
                "Do not name both a partitioned table and one of its partitions.",
            )
        })),
    }
}

pub async fn drop(session: &Session, settings: &Settings) -> Result<(), Fault> {
    let sql = format!("DROP PUBLICATION IF EXISTS {}", Identifier::quote(&settings.publication));
    session.query(&format!("drop the publication {}", quoted(&settings.publication)), &sql).await.map(|_| ())
}
