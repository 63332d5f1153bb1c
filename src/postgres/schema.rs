//! The SQL of `sql/`, and making Outfall's working tables on first need.

use super::Session;
use super::row::literal;
use crate::event::{Code, Fault, Identifier};

const SCHEMA: &str = include_str!("../../sql/001_schema.sql");
const OUTBOX: &str = include_str!("../../sql/002_outbox.sql");
pub const CHECKPOINTS: WorkTables =
    WorkTables { names: &["outfall.checkpoints"], sql: include_str!("../../sql/003_checkpoints.sql") };
pub const BACKFILL: WorkTables =
    WorkTables { names: &["outfall.backfill"], sql: include_str!("../../sql/004_backfill.sql") };
pub const DEAD_LETTERS: WorkTables = WorkTables {
    names: &["outfall.dead_letters", "outfall.replays", "outfall.refusals", "outfall.runs", "outfall.audit"],
    sql: include_str!("../../sql/005_dead_letters.sql"),
};
pub const CLEANUP: WorkTables = WorkTables {
    names: &["outfall.horizons", "outfall.spared"],
    sql: include_str!("../../sql/006_cleanup.sql"),
};

const FORMAT: u32 = 1;
/// Two connectors may need the schema at the same moment.
const LOCK: &str = "SELECT pg_advisory_xact_lock(1869968486, -1)";

/// Every migration, in order.
pub fn all() -> String {
    [SCHEMA, OUTBOX, CHECKPOINTS.sql, BACKFILL.sql, DEAD_LETTERS.sql, CLEANUP.sql].join("\n")
}

/// The tables of one migration.
pub struct WorkTables {
    names: &'static [&'static str],
    sql: &'static str,
}

impl WorkTables {
    /// Whether they are there. It is a fault if this role can neither use them nor make them.
    pub async fn inspect(&self, session: &Session) -> Result<bool, Fault> {
        for name in self.names {
            if !self.inspect_one(session, name).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether they are there for this role to use.
    pub async fn are_usable(&self, session: &Session) -> Result<bool, Fault> {
        match self.inspect(session).await {
            Err(fault) if fault.code == Code::PostgresDenied => Ok(false),
            outcome => outcome,
        }
    }

    async fn inspect_one(&self, session: &Session, name: &str) -> Result<bool, Fault> {
        let sql = format!(
            "SELECT c.oid IS NOT NULL, obj_description(c.oid, 'pg_class'), CASE \
               WHEN n.oid IS NULL THEN has_database_privilege(current_database(), 'CREATE') \
               WHEN NOT has_schema_privilege(n.oid, 'USAGE') THEN false \
               WHEN c.oid IS NULL THEN has_schema_privilege(n.oid, 'CREATE') \
               ELSE (SELECT bool_and(has_table_privilege(c.oid, p)) FROM unnest('{{SELECT,INSERT,UPDATE,DELETE}}'::text[]) p) END \
             FROM (SELECT) one LEFT JOIN pg_namespace n ON n.nspname = 'outfall' \
             LEFT JOIN pg_class c ON c.relnamespace = n.oid AND 'outfall.' || c.relname = {}",
            literal(name)
        );
        let row = session.query_one(&format!("look for {}", name), &sql).await?;
        let comment = row.optional::<String>(1)?.unwrap_or_default();
        let format = comment.strip_prefix("Outfall format ").and_then(|number| number.parse::<u32>().ok());
        if let Some(format) = format.filter(|format| *format > FORMAT) {
            let cause = format!("{} has format {format}, and this release reads format {FORMAT}", name);
            return Err(Fault::new(
                Code::PostgresSetup,
                cause,
                "Run the release of Outfall that made it, or a later one.",
            ));
        }
        if row.flag(2) { Ok(row.flag(0)) } else { Err(self.denied(session, row.flag(0))) }
    }

    pub async fn ensure(&self, session: &Session) -> Result<(), Fault> {
        if !self.inspect(session).await? {
            session
                .query(&format!("make {}", self.names[0]), &format!("{LOCK}; {SCHEMA} {}", self.sql))
                .await?;
        }
        Ok(())
    }

    fn denied(&self, session: &Session, exists: bool) -> Fault {
        let (name, role) = (self.names.join(", "), Identifier::spell(&session.conninfo.user));
        let (verb, first) =
            if exists { ("use", "Run") } else { ("make", "Apply the output of `outfall sql`, and run") };
        Fault::new(
            Code::PostgresDenied,
            format!(
                "the role {role} may not {verb} the working table{} {name}",
                if self.names.len() > 1 { "s" } else { "" }
            ),
            format!(
                "{first}: GRANT USAGE ON SCHEMA outfall TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO {role};"
            ),
        )
    }
}
