//! The SQL of `sql/`, and making Outfall's working tables on first need.

use super::Session;
use super::row::literal;
use crate::event::{Code, Fault, Identifier};

const SCHEMA: &str = include_str!("../../sql/001_schema.sql");
const OUTBOX: &str = include_str!("../../sql/002_outbox.sql");
pub const CHECKPOINTS: WorkTable =
    WorkTable { name: "outfall.checkpoints", sql: include_str!("../../sql/003_checkpoints.sql") };
pub const BACKFILL: WorkTable =
    WorkTable { name: "outfall.backfill", sql: include_str!("../../sql/004_backfill.sql") };

const FORMAT: u32 = 1;
/// Two connectors may need the schema at the same moment.
const LOCK: &str = "SELECT pg_advisory_xact_lock(1869968486, -1)";

/// Every migration, in order.
pub fn all() -> String {
    [SCHEMA, OUTBOX, CHECKPOINTS.sql, BACKFILL.sql].join("\n")
}

pub struct WorkTable {
    name: &'static str,
    sql: &'static str,
}

impl WorkTable {
    /// Whether the table is there. It is a fault if this role cannot use it or make it.
    pub async fn inspect(&self, session: &Session) -> Result<bool, Fault> {
        let sql = format!(
            "SELECT c.oid IS NOT NULL, obj_description(c.oid, 'pg_class'), CASE \
               WHEN n.oid IS NULL THEN has_database_privilege(current_database(), 'CREATE') \
               WHEN NOT has_schema_privilege(n.oid, 'USAGE') THEN false \
               WHEN c.oid IS NULL THEN has_schema_privilege(n.oid, 'CREATE') \
               ELSE (SELECT bool_and(has_table_privilege(c.oid, p)) FROM unnest('{{SELECT,INSERT,UPDATE,DELETE}}'::text[]) p) END \
             FROM (SELECT) one LEFT JOIN pg_namespace n ON n.nspname = 'outfall' \
             LEFT JOIN pg_class c ON c.relnamespace = n.oid AND 'outfall.' || c.relname = {}",
            literal(self.name)
        );
        let row = session.query_one(&format!("look for {}", self.name), &sql).await?;
        let comment = row.optional::<String>(1)?.unwrap_or_default();
        let format = comment.strip_prefix("Outfall format ").and_then(|number| number.parse::<u32>().ok());
        if let Some(format) = format.filter(|format| *format > FORMAT) {
            let cause = format!("{} has format {format}, and this release reads format {FORMAT}", self.name);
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
            session.query(&format!("make {}", self.name), &format!("{LOCK}; {SCHEMA} {}", self.sql)).await?;
        }
        Ok(())
    }

    fn denied(&self, session: &Session, exists: bool) -> Fault {
        let (name, role) = (self.name, Identifier::spell(&session.conninfo.user));
        let (verb, first) =
            if exists { ("use", "Run") } else { ("make", "Apply the output of `outfall sql`, and run") };
        Fault::new(
            Code::PostgresDenied,
            format!("the role {role} may not {verb} the working table {name}"),
            format!(
                "{first}: GRANT USAGE ON SCHEMA outfall TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO {role};"
            ),
        )
    }
}
