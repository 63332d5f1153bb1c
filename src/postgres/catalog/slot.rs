//! The replication slot as SQL shows it, and the advisory lock with which a repair asks every
//! instance to keep away from it.

use std::time::{Duration, Instant};

use outfall_core::delivery::Slot;
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::postgres::error::{OBJECT_IN_USE, UNDEFINED_OBJECT};
use crate::postgres::row::literal;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

/// "outf" in ASCII. The lock's second key is a hash of the slot's name.
const LOCK_CLASS: i32 = 1_869_968_486;
/// Longer than a holder that we may not signal takes to see the lock, or to be timed out.
const YIELD_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct State {
    pub slot: Slot,
    /// The Postgres process that holds it.
    pub holder: Option<i32>,
    /// The WAL that Postgres keeps for its sake.
    pub retained_bytes: u64,
    /// The WAL that it has not confirmed.
    pub unconfirmed_bytes: u64,
    /// How much more WAL may be written before it is invalidated. `None`: no limit.
    pub safe_wal_bytes: Option<i64>,
    pub failover: bool,
}

pub async fn read(session: &Session, settings: &Settings) -> Result<Option<State>, Fault> {
    let sql = format!(
        "SELECT coalesce(confirmed_flush_lsn, '0/0'), active_pid, \
           coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE WHEN wal_status = 'lost' THEN 'wal_removed' END), \
           greatest(pg_current_wal_lsn() - restart_lsn, 0), greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0), \
           safe_wal_size, (to_jsonb(s) ->> 'failover')::bool, database = current_database(), plugin = 'pgoutput' \
         FROM pg_replication_slots s WHERE slot_name = {}",
        literal(&settings.slot)
    );
    let Some(row) = session.query("read the replication slot", &sql).await?.pop() else { return Ok(None) };
    if !row.flag(7) || !row.flag(8) {
        let whose = if row.flag(7) { "uses another plugin than pgoutput" } else { "is not this database's" };
        let cause = format!("the replication slot {} exists, but {whose}", quoted(&settings.slot));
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
    Ok(Some(State {
        slot: Slot { confirmed_lsn: row.get(0)?, invalidated },
        holder: row.optional(1)?,
        retained_bytes: row.get(3)?,
        unconfirmed_bytes: row.get(4)?,
        safe_wal_bytes: row.optional(5)?,
        failover: row.flag(6),
    }))
}

/// Postgres sends a two-phase slot's transactions when they are prepared, whatever the client asks for.
/// A copy of the slot has the same position and lacks the option, so it sends each one whole when it commits.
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

/// The process that is making the slot, if one is.
pub async fn maker(session: &Session, settings: &Settings) -> Result<Option<i32>, Fault> {
    let sql = format!(
        "SELECT active_pid FROM pg_replication_slots WHERE slot_name = {}",
        literal(&settings.temporary_slot())
    );
    let Some(row) = session.query("read the replication slot", &sql).await?.pop() else { return Ok(None) };
    row.optional(0)?.map(Some).ok_or_else(|| {
        let cause = format!(
            "a replication slot has the name {}, which Outfall needs while it makes its own",
            quoted(settings.temporary_slot())
        );
        Fault::new(Code::PostgresSetup, cause, "Drop that slot, or set another `postgres.slot`.")
    })
}

fn lock_key(settings: &Settings) -> String {
    format!("(hashtext({}) & 2147483647)", literal(&settings.slot))
}

/// Whether `recover` or `drop` is at work on the connector.
pub async fn is_under_repair(session: &Session, settings: &Settings) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted \
         AND classid = {LOCK_CLASS} AND objid = {}::oid AND objsubid = 2)",
        lock_key(settings)
    );
    Ok(session.query_one("look for a repair under way", &sql).await?.flag(0))
}

/// Takes the lock for as long as `session` lasts, and waits until nobody holds the slot.
pub async fn lock_for_repair(session: &Session, settings: &Settings) -> Result<(), Fault> {
    let (doing, name) = ("take the connector over", quoted(&settings.slot));
    if !session
        .query_one(doing, &format!("SELECT pg_try_advisory_lock({LOCK_CLASS}, {})", lock_key(settings)))
        .await?
        .flag(0)
    {
        let cause = format!("another `outfall recover` or `outfall drop` is at work on the slot {name}");
        return Err(Fault::new(Code::PostgresUnavailable, cause, "Wait until it has ended."));
    }
    let deadline = Instant::now() + YIELD_TIMEOUT;
    loop {
        let holder = read(session, settings).await?.and_then(|state| state.holder);
        let Some(pid) = holder.or(maker(session, settings).await?) else { return Ok(()) };
        if Instant::now() >= deadline {
            let cause = format!("the Postgres process with PID {pid} does not let go of the slot {name}");
            return Err(Fault::new(
                Code::PostgresUnavailable,
                cause,
                "Stop the program that reads the slot, and try again.",
            ));
        }
        // Where this role may not signal it, an instance of Outfall still yields to the lock.
        let _ = session.try_query(&format!("SELECT pg_terminate_backend({pid})")).await;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Moves the slot on to `lsn`, unless it is there. The caller must hold the repair lock.
pub async fn advance(session: &Session, settings: &Settings, lsn: Lsn) -> Result<(), Fault> {
    let (doing, deadline) =
        (format!("move the replication slot {}", quoted(&settings.slot)), Instant::now() + YIELD_TIMEOUT);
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

/// An instance that is starting may hold the slot for a moment before it sees the lock.
pub async fn drop(session: &Session, settings: &Settings) -> Result<(), Fault> {
    let (sql, deadline) = (
        format!("SELECT pg_drop_replication_slot({})", literal(&settings.slot)),
        Instant::now() + YIELD_TIMEOUT,
    );
    loop {
        match session.try_query(&sql).await {
            Err(error) if error.is(OBJECT_IN_USE) && Instant::now() < deadline => {
                tokio::time::sleep(POLL_INTERVAL).await
            }
            Err(error) if !error.is(UNDEFINED_OBJECT) => {
                return Err(error.fault(&format!("drop the replication slot {}", quoted(&settings.slot))));
            }
            _ => return Ok(()),
        }
    }
}
