//! Embeds the files of `sql/`, and creates Outfall's working tables when they are first needed.

use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault, Reason};

use super::row::literal;
use super::session::Session;

pub const SCHEMA: &str = include_str!("../../sql/001_schema.sql");
const OUTBOX_SQL: &str = include_str!("../../sql/002_outbox.sql");
const CHANGES: &str = include_str!("../../sql/009_changes.sql");
const MESSAGES_SQL: &str = include_str!("../../sql/010_messages.sql");
const CONTEXT: &str = include_str!("../../sql/002_context.sql");

const ALL: &str = "SELECT, INSERT, UPDATE, DELETE";
const NO_UPDATE: &str = "SELECT, INSERT, DELETE";

pub const CHECKPOINTS: WorkTables = WorkTables {
    tables: &[("outfall.checkpoints", ALL, "")],
    sql: include_str!("../../sql/003_checkpoints.sql"),
};
pub const BACKFILL: WorkTables = WorkTables {
    tables: &[("outfall.backfill", NO_UPDATE, "")],
    sql: include_str!("../../sql/004_backfill.sql"),
};
pub const DEAD_LETTERS: WorkTables = WorkTables {
    tables: &[
        ("outfall.dead_letters", ALL, ""),
        ("outfall.replays", "SELECT, UPDATE, DELETE", "INSERT"),
        ("outfall.refusals", NO_UPDATE, ""),
        ("outfall.runs", "SELECT, INSERT, UPDATE", "DELETE"),
        ("outfall.audit", "", "INSERT"),
    ],
    sql: include_str!("../../sql/005_dead_letters.sql"),
};
pub const CLEANUP: WorkTables = WorkTables {
    tables: &[("outfall.horizons", NO_UPDATE, ""), ("outfall.spared", NO_UPDATE, "")],
    sql: include_str!("../../sql/006_cleanup.sql"),
};
pub const MESSAGES: WorkTables = WorkTables {
    tables: &[("outfall.message_key", "SELECT", "")],
    // `outfall.emit_message` calls the functions of the context.
    sql: concat!(include_str!("../../sql/002_context.sql"), "\n", include_str!("../../sql/010_messages.sql")),
};
pub const RESYNCS: WorkTables = WorkTables {
    tables: &[("outfall.resyncs", "SELECT, UPDATE", "INSERT, DELETE")],
    sql: include_str!("../../sql/011_resyncs.sql"),
};
/// The same, for a connector with a signal table, which stores requests itself.
pub const SIGNALLED_RESYNCS: WorkTables =
    WorkTables { tables: &[("outfall.resyncs", ALL, "")], sql: RESYNCS.sql };
pub const ROUTES: WorkTables = WorkTables {
    tables: &[("outfall.services", "SELECT, INSERT, UPDATE", ""), ("outfall.abandoned", ALL, "")],
    sql: include_str!("../../sql/007_routes.sql"),
};

/// The outbox of an application. Here the permissions for a run are those that `outfall.emit` needs.
pub const OUTBOX: WorkTables = WorkTables {
    tables: &[("outfall.outbox", "INSERT", ""), ("outfall.sequences", "SELECT, INSERT, UPDATE", "")],
    // The outbox's trigger and the kits call the functions of the context.
    sql: concat!(include_str!("../../sql/002_context.sql"), "\n", include_str!("../../sql/002_outbox.sql")),
};

/// The tables in a consumer's database. Here the permissions for a run are those that the kit needs.
pub const INBOX: WorkTables = WorkTables {
    tables: &[
        ("outfall.inbox", "INSERT", "SELECT, DELETE"),
        ("outfall.entities", ALL, ""),
        ("outfall.parked", ALL, ""),
    ],
    sql: include_str!("../../sql/008_inbox.sql"),
};
/// The same tables without permissions. It checks only that they exist in a known format, and leaves it to
/// Postgres to report a missing permission.
pub const INBOX_WITHOUT_PERMISSIONS: WorkTables = WorkTables {
    tables: &[("outfall.inbox", "", ""), ("outfall.entities", "", ""), ("outfall.parked", "", "")],
    ..INBOX
};

/// The newest table format that this release can read. Each table's comment gives its format.
const FORMAT: u32 = 1;
/// Keeps two connectors from creating the schema at the same time.
const CREATION_LOCK: &str = "SELECT pg_advisory_xact_lock(1869968486, -1)";

/// Returns all the files of `sql/`, in order.
pub fn all() -> String {
    [
        SCHEMA,
        CONTEXT,
        OUTBOX_SQL,
        CHECKPOINTS.sql,
        BACKFILL.sql,
        DEAD_LETTERS.sql,
        CLEANUP.sql,
        ROUTES.sql,
        INBOX.sql,
        CHANGES,
        MESSAGES_SQL,
        RESYNCS.sql,
    ]
    .join("\n")
}

/// The working tables that one file of `sql/` creates.
pub struct WorkTables {
    /// For each table: its name, the permissions that a run needs, and the further permissions that a repair needs.
    pub tables: &'static [(&'static str, &'static str, &'static str)],
    pub sql: &'static str,
}

impl WorkTables {
    /// Returns whether the tables exist. Fails if the role may not use them, or may not create missing ones.
    pub async fn inspect(&self, session: &Session) -> Result<bool, Fault> {
        self.inspect_for(session, false).await
    }

    /// Like [`WorkTables::inspect`]. With `is_repair`, the role also needs the permissions for a repair.
    pub async fn inspect_for(&self, session: &Session, is_repair: bool) -> Result<bool, Fault> {
        for (name, for_run, for_repair) in self.tables {
            let permissions = [*for_run, if is_repair { for_repair } else { "" }].join(",");
            if !inspect_table(session, name, &permissions).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether the tables exist and the role may use them. A missing permission is not a fault here.
    pub async fn are_usable(&self, session: &Session) -> Result<bool, Fault> {
        match self.inspect(session).await {
            Err(fault) if fault.code == Code::PostgresDenied => Ok(false),
            outcome => outcome,
        }
    }

    /// Creates the tables if any is missing.
    pub async fn ensure(&self, session: &Session) -> Result<(), Fault> {
        if !self.inspect(session).await? {
            let (first_table, ..) = self.tables[0];
            let sql = format!("{CREATION_LOCK}; {SCHEMA} {}", self.sql);
            session.query(&format!("create {first_table}"), &sql).await?;
        }
        Ok(())
    }
}

/// Returns whether the table exists. Fails if its format is too new, or if the role lacks one of `permissions`,
/// which is a list with commas.
async fn inspect_table(session: &Session, name: &str, permissions: &str) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT c.oid IS NOT NULL, obj_description(c.oid, 'pg_class'), NOT has_schema_privilege(n.oid, 'USAGE'), \
           coalesce(has_schema_privilege(n.oid, 'CREATE'), has_database_privilege(current_database(), 'CREATE')), \
           (SELECT string_agg(p, ', ') FROM regexp_split_to_table({}, ', ?') p WHERE NOT has_table_privilege(c.oid, nullif(p, ''))) \
         FROM (SELECT) one LEFT JOIN pg_namespace n ON n.nspname = 'outfall' \
         LEFT JOIN pg_class c ON c.relnamespace = n.oid AND 'outfall.' || c.relname = {}",
        literal(permissions),
        literal(name)
    );
    let row = session.query_one(&format!("look for {name}"), &sql).await?;
    let comment = row.optional::<String>(1)?.unwrap_or_default();
    let format = comment.strip_prefix("Outfall format ").and_then(|number| number.parse::<u32>().ok());
    if let Some(format) = format.filter(|format| *format > FORMAT) {
        let cause = format!("{name} has format {format}, and this release reads format {FORMAT}");
        return Err(Fault::new(
            Code::PostgresSetup,
            cause,
            "Run the release of Outfall that created it, or a later one.",
        ));
    }
    let exists = row.flag(0);
    let lacks_usage = row.flag(2);
    let may_create = row.flag(3);
    let role = Identifier::quote_if_needed(session.role());
    let cause = |verb: &str| format!("the role {role} may not {verb} the working table {name}");
    if !exists && (lacks_usage || !may_create) {
        let apply = "As the database's owner, apply the output of";
        let fix = format!(
            "{apply} `outfall policy {} --format postgres`, with --operator for repairs.",
            Fault::FILE
        );
        let grant = format!("{apply} `outfall sql`.").into();
        return Err(Fault::new(Code::PostgresDenied, cause("create"), fix)
            .with_reason(Reason::MissingPermission { grant }));
    }
    let grant = match row.optional::<String>(4)? {
        _ if lacks_usage => format!("Run GRANT USAGE ON SCHEMA outfall TO {role};"),
        Some(missing) => format!("Run GRANT {missing} ON {name} TO {role};"),
        None => return Ok(exists),
    };
    Err(Fault::missing_permission(Code::PostgresDenied, cause("use"), &grant, "--format postgres"))
}
