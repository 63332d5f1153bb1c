//! Reads the server's settings and the role's permissions, and checks that a connector can run with them.

use outfall_core::checkpoint::SlotIdentity;
use outfall_core::event::{Identifier, Lsn};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::synchronous;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;
use crate::postgres::wire::replication::ServerIdentity;

#[derive(Clone, Debug)]
pub struct Server {
    pub database: String,
    pub database_oid: u32,
    pub major_version: u32,
    role: String,
    wal_level: String,
    may_replicate: bool,
    free_slots: i64,
    synchronous_standby_names: String,
    /// Whether `max_slot_wal_keep_size` is set.
    limits_slot_wal: bool,
    /// Whether `synchronized_standby_slots` is set. Logical slots then never get ahead of the replicas that it names.
    waits_for_replicas: bool,
}

impl Server {
    pub async fn read(session: &Session) -> Result<Server, Fault> {
        let sql = "SELECT current_database(), (SELECT oid FROM pg_database WHERE datname = current_database()), \
            session_user, current_setting('wal_level'), \
            (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = session_user) \
              OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')), \
            current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots), \
            current_setting('synchronous_standby_names'), current_setting('max_slot_wal_keep_size') <> '-1', \
            current_setting('synchronized_standby_slots', true) <> ''";
        let row = session.query_one("read the server's settings", sql).await?;
        Ok(Server {
            database: row.get(0)?,
            database_oid: row.get(1)?,
            major_version: session.major_version,
            role: row.get(2)?,
            wal_level: row.get(3)?,
            may_replicate: row.flag(4),
            free_slots: row.get(5)?,
            synchronous_standby_names: row.get(6)?,
            limits_slot_wal: row.flag(7),
            waits_for_replicas: row.flag(8),
        })
    }

    /// Identifies the connector's slot on this server, in the form that a checkpoint stores.
    pub fn slot_identity(&self, settings: &Settings, identity: &ServerIdentity) -> SlotIdentity {
        SlotIdentity {
            system_id: identity.system_id.clone(),
            timeline: identity.timeline,
            database_oid: self.database_oid,
            database: self.database.clone(),
            slot: settings.slot.clone(),
        }
    }

    pub fn has_failover_slots(&self) -> bool {
        self.major_version >= 17
    }

    /// Whether the server and the role allow logical replication at all.
    pub fn can_stream(&self) -> bool {
        self.wal_level == "logical" && self.may_replicate
    }

    /// Returns a fault for each setting or permission that keeps the connector from running.
    pub fn problems(&self, settings: &Settings) -> Vec<Fault> {
        let mut problems = Vec::new();
        if self.wal_level != "logical" {
            problems.push(Fault::new(
                Code::PostgresSetup,
                format!("wal_level is {}, and logical replication needs \"logical\"", quoted(&self.wal_level)),
                "Run ALTER SYSTEM SET wal_level = logical; and restart Postgres. On Amazon RDS, set rds.logical_replication = 1.",
            ));
        }
        if !self.may_replicate {
            let role = Identifier::quote_if_needed(&self.role);
            problems.push(Fault::new(
                Code::PostgresDenied,
                format!("the role {role} has no permission to replicate"),
                format!(
                    "Run ALTER ROLE {role} REPLICATION; or on Amazon RDS, GRANT rds_replication TO {role};"
                ),
            ));
        }
        problems.extend(synchronous::problem(
            &self.synchronous_standby_names,
            &settings.conninfo.application_name,
        ));
        if settings.failover_slot == Some(true) && !self.has_failover_slots() {
            problems.push(Fault::new(
                Code::PostgresSetup,
                format!(
                    "`postgres.failover_slot` needs Postgres 17 or later, and this is Postgres {}",
                    self.major_version
                ),
                "Remove that key, or upgrade Postgres.",
            ));
        }
        problems
    }

    /// Fails unless `wanted` more replication slots can be created. A new permanent slot needs two for a moment,
    /// because it is copied from a temporary one.
    pub fn require_free_slots(&self, wanted: i64) -> Result<(), Fault> {
        if self.free_slots >= wanted {
            return Ok(());
        }
        Err(Fault::new(
            Code::PostgresSetup,
            format!(
                "this step needs {wanted} free replication slots, and max_replication_slots leaves {}",
                self.free_slots
            ),
            "Drop an unused replication slot, or raise max_replication_slots and restart Postgres.",
        ))
    }

    /// Fails unless the role could have `wanted` connections open, counting `session`.
    pub async fn require_free_connections(session: &Session, wanted: i64) -> Result<(), Fault> {
        let sql = "WITH used AS (SELECT * FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL \
              AND datid IS NOT NULL AND pid NOT IN (SELECT pid FROM pg_stat_replication)) \
            SELECT l.* FROM pg_roles r, pg_database d, LATERAL (VALUES \
              ('max_connections', current_setting('max_connections')::int - (SELECT count(*) FROM used) \
                - CASE WHEN rolsuper THEN 0 ELSE current_setting('superuser_reserved_connections')::int END), \
              ('the role''s CONNECTION LIMIT', CASE WHEN NOT rolsuper THEN nullif(rolconnlimit, -1) END \
                - (SELECT count(*) FROM used WHERE usesysid = r.oid)), \
              ('the database''s CONNECTION LIMIT', CASE WHEN NOT rolsuper THEN nullif(datconnlimit, -1) END \
                - (SELECT count(*) FROM used WHERE datid = d.oid))) l(name, free) \
            WHERE rolname = session_user AND datname = current_database() ORDER BY free LIMIT 1";
        let row = session.query_one("count the free connections", sql).await?;
        let limit: String = row.get(0)?;
        let free: i64 = row.get(1)?;
        if free >= wanted {
            return Ok(());
        }
        Err(Fault::new(
            Code::PostgresSetup,
            format!(
                "the connector needs up to {wanted} connections besides its stream, and {limit} leaves {free}"
            ),
            format!("Raise {limit}, or close other connections."),
        ))
    }

    pub fn unlimited_wal_warning(&self) -> Option<&'static str> {
        (!self.limits_slot_wal).then_some(
            "nothing limits the WAL that the slot may hold, so a connector that stays stopped can fill the disk. \
             Set max_slot_wal_keep_size to what the disk can spare, and alert on outfall_slot_safe_wal_bytes.",
        )
    }

    /// Says whether the slot would survive a failover, as far as the primary can tell. `Ok` is a note that it
    /// would, and `Err` is a warning that it may not.
    pub fn failover_outlook(&self, settings: &Settings) -> Result<&'static str, &'static str> {
        if !self.has_failover_slots() {
            Err("a failover would lose the slot, since failover slots need Postgres 17. \
                 The connector would stop, and `outfall recover FILE --from-table` would publish what is missing.")
        } else if settings.failover_slot == Some(false) {
            Err("a failover would lose the slot, since `postgres.failover_slot` is false.")
        } else if !self.waits_for_replicas {
            Err(
                "a failover may lose the slot or leave Kafka ahead of the new primary, since synchronized_standby_slots is empty. \
                 Name the standby's physical slot there, and set sync_replication_slots and hot_standby_feedback on the standby.",
            )
        } else {
            Ok(
                "a failover would keep the slot, on a standby that has sync_replication_slots and hot_standby_feedback on.",
            )
        }
    }

    /// Returns the end of the WAL that has been flushed to disk. No stream is ever beyond it.
    pub async fn wal_end(session: &Session) -> Result<Lsn, Fault> {
        session.query_one("read the WAL position", "SELECT pg_current_wal_flush_lsn()").await?.get(0)
    }

    /// Returns a position after every commit so far, including asynchronous ones.
    ///
    /// The query takes a transaction id, so its own commit follows that position. The stream will therefore reach
    /// the position even if the database is otherwise idle.
    pub async fn mark_wal_position(session: &Session) -> Result<Lsn, Fault> {
        session
            .query_one("read the WAL position", "SELECT pg_current_wal_insert_lsn(), pg_current_xact_id()")
            .await?
            .get(0)
    }
}
