//! Reads, advances and drops the replication slot through SQL.
//!
//! This file also has the repair lock. It is an advisory lock that a repair takes, and that tells every worker to
//! release the slot and leave it alone.

use std::time::{Duration, Instant};

use outfall_core::delivery::Slot;
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::postgres::row::literal;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;
use crate::postgres::sqlstate::{OBJECT_IN_USE, UNDEFINED_OBJECT};

/// The first key of the repair lock, which is "outf" in ASCII. The second key is a hash of the slot's name.
const LOCK_CLASS: i32 = 1_869_968_486;
/// How long to wait for the slot to be released. That is enough for a worker to notice the repair lock, or for
/// Postgres to time its connection out.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct SlotState {
    pub slot: Slot,
    /// The PID of the Postgres process that holds the slot.
    pub holder: Option<i32>,
    /// How much WAL Postgres keeps because of the slot.
    pub retained_bytes: u64,
    /// How much WAL lies after the slot's confirmed position.
    pub unconfirmed_bytes: u64,
    /// How much more WAL may be written before Postgres invalidates the slot. `None` if there is no limit.
    pub safe_wal_bytes: Option<i64>,
    /// Whether Postgres may synchronize the slot to replicas.
    pub failover: bool,
}

/// Returns `None` if the slot does not exist. Fails if it belongs to another database, or uses another plugin.
pub async fn read(session: &Session, settings: &Settings) -> Result<Option<SlotState>, Fault> {
    let sql = format!(
        "SELECT coalesce(confirmed_flush_lsn, '0/0'), active_pid, \
           coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE WHEN wal_status = 'lost' THEN 'wal_removed' END), \
           greatest(pg_current_wal_lsn() - restart_lsn, 0), greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0), \
           safe_wal_size, (to_jsonb(s) ->> 'failover')::bool, database = current_database(), plugin = 'pgoutput' \
         FROM pg_replication_slots s WHERE slot_name = {}",
        literal(&settings.slot)
    );
    let Some(row) = session.query("read the replication slot", &sql).await?.pop() else { return Ok(None) };
    let is_this_database = row.flag(7);
    let is_pgoutput = row.flag(8);
    if !is_this_database || !is_pgoutput {
        let problem =
            if is_this_database { "uses another plugin than pgoutput" } else { "is not this database's" };
        let cause = format!("the replication slot {} exists, but {problem}", quoted(&settings.slot));
        return Err(Fault::new(
            Code::PostgresSetup,
            cause,
            "Give the connector another `name`, or set `postgres.slot`.",
        ));
    }
    let invalidated = row.optional::<String>(2)?.map(|reason| match &*reason {
        "wal_removed" => "it fell further behind than max_slot_wal_keep_size".to_owned(),
        "idle_timeout" => "it was unused for longer than idle_replication_slot_timeout".to_owned(),
        _ => quoted(reason),
    });
    Ok(Some(SlotState {
        slot: Slot { confirmed_lsn: row.get(0)?, invalidated },
        holder: row.optional(1)?,
        retained_bytes: row.get(3)?,
        unconfirmed_bytes: row.get(4)?,
        safe_wal_bytes: row.optional(5)?,
        failover: row.flag(6),
    }))
}

/// Returns a fault if the slot has the `two_phase` option.
///
/// On such a slot, Postgres sends a transaction when it is prepared, whatever the client asks for. A copy of the
/// slot has the same position and lacks the option, so it sends each transaction when it commits.
pub async fn two_phase_problem(session: &Session, settings: &Settings) -> Result<Option<Fault>, Fault> {
    let slot = literal(&settings.slot);
    let copy = literal(&settings.temporary_slot());
    let sql = format!(
        "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {slot} AND two_phase \
         AND database = current_database() AND wal_status <> 'lost')"
    );
    let is_two_phase = session.query_one("read the replication slot", &sql).await?.flag(0);
    Ok(is_two_phase.then(|| {
        Fault::new(
            Code::PostgresSetup,
            format!(
                "the replication slot {} has the two_phase option, so Postgres would send prepared transactions that may still be rolled back",
                quoted(&settings.slot)
            ),
            format!(
                "Stop every program that reads the slot. Then replace it with a copy, which keeps its events and lacks the option: \
                 DO $$BEGIN PERFORM pg_copy_logical_replication_slot({slot}, {copy}); PERFORM pg_drop_replication_slot({slot}); \
                 PERFORM pg_copy_logical_replication_slot({copy}, {slot}); PERFORM pg_drop_replication_slot({copy}); END$$;"
            ),
        )
    }))
}

/// Returns the PID of the process that is creating the slot, if any. That process holds the temporary slot.
pub async fn creator_pid(session: &Session, settings: &Settings) -> Result<Option<i32>, Fault> {
    let sql = format!(
        "SELECT active_pid FROM pg_replication_slots WHERE slot_name = {}",
        literal(&settings.temporary_slot())
    );
    let Some(row) = session.query("read the replication slot", &sql).await?.pop() else { return Ok(None) };
    if let Some(pid) = row.optional(0)? {
        return Ok(Some(pid));
    }
    // A temporary slot always has a holder, so this is someone else's permanent slot.
    let cause = format!(
        "a replication slot has the name {}, which Outfall needs while it creates its own",
        quoted(settings.temporary_slot())
    );
    Err(Fault::new(Code::PostgresSetup, cause, "Drop that slot, or set another `postgres.slot`."))
}

/// The second key of the repair lock, as an SQL expression.
fn lock_key(settings: &Settings) -> String {
    format!("(hashtext({}) & 2147483647)", literal(&settings.slot))
}

/// Whether a command such as `outfall recover` or `outfall drop` holds the repair lock.
pub async fn is_under_repair(session: &Session, settings: &Settings) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted \
         AND classid = {LOCK_CLASS} AND objid = {}::oid AND objsubid = 2)",
        lock_key(settings)
    );
    Ok(session.query_one("look for a repair under way", &sql).await?.flag(0))
}

/// Takes the repair lock until `session` ends. Then terminates the slot's holder, and waits until the slot is free.
pub async fn lock_for_repair(session: &Session, settings: &Settings) -> Result<(), Fault> {
    let name = quoted(&settings.slot);
    let sql = format!("SELECT pg_try_advisory_lock({LOCK_CLASS}, {})", lock_key(settings));
    let is_locked = session.query_one("take the connector over", &sql).await?.flag(0);
    if !is_locked {
        let cause = format!("another `outfall recover` or `outfall drop` is at work on the slot {name}");
        return Err(Fault::new(Code::PostgresUnavailable, cause, "Wait until it has ended."));
    }
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let holder = read(session, settings).await?.and_then(|state| state.holder);
        let Some(pid) = holder.or(creator_pid(session, settings).await?) else { return Ok(()) };
        if Instant::now() >= deadline {
            let cause = format!("the Postgres process with PID {pid} does not let go of the slot {name}");
            return Err(Fault::new(
                Code::PostgresUnavailable,
                cause,
                "Stop the program that reads the slot, and try again.",
            ));
        }
        // This role may lack the permission. A worker still releases the slot when it notices the lock.
        let _ = session.try_query(&format!("SELECT pg_terminate_backend({pid})")).await;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Advances the slot to `lsn`, unless it is already there or beyond. The caller must hold the repair lock.
pub async fn advance(session: &Session, settings: &Settings, lsn: Lsn) -> Result<(), Fault> {
    let doing = format!("move the replication slot {}", quoted(&settings.slot));
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    let sql = format!(
        "SELECT pg_replication_slot_advance(slot_name, '{lsn}') FROM pg_replication_slots WHERE slot_name = {} AND confirmed_flush_lsn < '{lsn}'",
        literal(&settings.slot)
    );
    loop {
        match session.long_query(&doing, &sql).await {
            Err(fault) if fault.has_sqlstate(OBJECT_IN_USE) && Instant::now() < deadline => {
                tokio::time::sleep(POLL_INTERVAL).await
            }
            outcome => return outcome.map(|_| ()),
        }
    }
}

/// Drops the slot if it exists. This retries while the slot is in use, because a worker that is starting may hold
/// it for a moment before it notices the repair lock.
pub async fn drop(session: &Session, settings: &Settings) -> Result<(), Fault> {
    let sql = format!("SELECT pg_drop_replication_slot({})", literal(&settings.slot));
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        match session.try_query(&sql).await {
            Err(error) if error.has_sqlstate(OBJECT_IN_USE) && Instant::now() < deadline => {
                tokio::time::sleep(POLL_INTERVAL).await
            }
            Err(error) if !error.has_sqlstate(UNDEFINED_OBJECT) => {
                return Err(error.fault(&format!("drop the replication slot {}", quoted(&settings.slot))));
            }
            _ => return Ok(()),
        }
    }
}
