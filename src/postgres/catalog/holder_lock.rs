//! The advisory lock on which a standby worker waits for the slot's holder to go.
//!
//! The lock only wakes the standby. It protects nothing, so every step here may fail without harm. The holder takes it on
//! its replication connection, and so loses it together with the slot.

use std::time::Duration;

use crate::postgres::row::literal;
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

/// The lock's first key, which is "outg" in ASCII. The second key is a hash of the slot's name.
const LOCK_CLASS: i32 = 1_869_968_487;
/// A waiting statement has a snapshot, which holds back vacuum and `CREATE INDEX CONCURRENTLY`.
const MAX_WAIT_MS: u32 = 2000;
/// A standby has the lock for a moment when it wakes.
const MAX_TAKE_MS: u32 = 200;
/// A wait that has lasted this long shows that someone had the lock.
pub const MIN_WAIT: Duration = Duration::from_millis(100);

/// A statement that calls a locking `function`, and gives up after `timeout_ms`. It catches that error, because Postgres
/// would log it.
fn statement(function: &str, settings: &Settings, timeout_ms: &str) -> String {
    let body = format!(
        "BEGIN PERFORM set_config('lock_timeout', ({timeout_ms})::text, true); \
         PERFORM {function}({LOCK_CLASS}, hashtext({}) & 2147483647); \
         EXCEPTION WHEN lock_not_available OR insufficient_privilege THEN END",
        literal(&settings.slot)
    );
    format!("DO {}", literal(&body))
}

/// The statement that takes the lock for the rest of its connection.
pub fn taking(settings: &Settings) -> String {
    statement("pg_advisory_lock", settings, &MAX_TAKE_MS.to_string())
}

/// Returns when nobody has the lock, or after at most two seconds.
pub async fn wait(session: &Session, settings: &Settings) {
    // With `log_lock_waits`, Postgres logs each wait that outlasts `deadlock_timeout`.
    let timeout_ms = format!(
        "CASE WHEN current_setting('log_lock_waits')::bool \
         THEN least({MAX_WAIT_MS}, greatest({}, extract(epoch FROM current_setting('deadlock_timeout')::interval) * 900))::int \
         ELSE {MAX_WAIT_MS} END",
        MIN_WAIT.as_millis()
    );
    let _ = session.try_query(&statement("pg_advisory_xact_lock_shared", settings, &timeout_ms)).await;
}
