//! Stores the requests of `outfall resync` in the working table `outfall.resyncs`.
//!
//! A request is inserted by the transaction that sends its signal, and has that transaction's id. The run looks a
//! request up by the id of the signal's transaction. So it takes each request once, and a forged signal finds none.

use outfall_core::checkpoint::TableSnapshot;
use outfall_core::fault::{Code, Fault};
use serde::{Deserialize, Serialize};

use crate::backfill::conditions;
use crate::pipeline::signal::{self, Signal};
use crate::postgres::row::Row;
use crate::postgres::{Session, literal, schema};

const READING: &str = "read the request for a resync";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Resync,
    /// A resync that also deletes the rows of the removed partitions that the topic has kept.
    DeleteKeptRows,
    /// Gives up the changes of a blocked table, and then resyncs it.
    SkipBlocked,
    /// Ends the table's resync, and forgets that the table is stale.
    Dismiss,
}

pub struct Request {
    pub id: u64,
    pub table_oid: u32,
    pub action: Action,
    pub has_condition: bool,
}

/// How a resync has ended. It is stored, and `outfall resync --json` prints it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub rows: u64,
    pub deleted_keys: u64,
    /// What the resync has left undone on purpose, in whole sentences.
    pub notes: Vec<String>,
    /// Why the resync could not be finished.
    pub fault: Option<Fault>,
}

/// Stores a request and sends its signal. Returns the request's id.
pub async fn submit(
    session: &Session,
    slot: &str,
    table_oid: u32,
    action: Action,
    condition: Option<&str>,
    audit_record: &str,
) -> Result<u64, Fault> {
    store(session, slot, (table_oid, action, condition), Some(audit_record), &Signal::Resync.sql(slot)).await
}

/// Stores a request, in one transaction with `query`, which selects one column. It also deletes the requests that have ended,
/// and that are more than a week old.
pub(super) async fn store(
    session: &Session,
    slot: &str,
    (table_oid, action, condition): (u32, Action, Option<&str>),
    audit_record: Option<&str>,
    query: &str,
) -> Result<u64, Fault> {
    let sql = format!(
        "BEGIN; \
         DELETE FROM outfall.resyncs \
         WHERE slot = {slot} AND outcome IS NOT NULL AND requested_at < now() - interval '7 days'; \
         INSERT INTO outfall.resyncs (slot, table_oid, action, condition, audit) \
         VALUES ({slot}, {table_oid}, '{action}', {condition}, {audit}); \
         {query}, pg_current_xact_id(); \
         COMMIT",
        slot = literal(slot),
        action = serde_json::json!(action).as_str().unwrap_or_default(),
        condition = condition.map_or("NULL".to_owned(), literal),
        audit = audit_record.map_or("NULL".to_owned(), literal),
    );
    let row = Row::first_of(session.query("request a resync", &sql).await?)?;
    row.get(1)
}

/// Returns the request that the transaction `xid` has made, if it has made one.
pub async fn find(session: &Session, slot: &str, xid: u32) -> Result<Option<Request>, Fault> {
    if !schema::RESYNCS.are_usable(session).await? {
        return Ok(None);
    }
    if !signal::wait_until_visible(session, xid).await? {
        let cause = "a request for a resync is committed, but not yet visible";
        let fix = "Postgres may be waiting for a synchronous replica. Outfall tries again.";
        return Err(Fault::new(Code::PostgresUnavailable, cause, fix));
    }
    let sql = format!(
        "SELECT id, table_oid, action, condition IS NOT NULL FROM outfall.resyncs \
         WHERE slot = {} AND id::xid = '{xid}' ORDER BY id DESC LIMIT 1",
        literal(slot)
    );
    let Some(row) = session.query(READING, &sql).await?.pop() else { return Ok(None) };
    let Ok(action) = serde_json::from_value(row.get::<String>(2)?.into()) else { return Ok(None) };
    Ok(Some(Request { id: row.get(0)?, table_oid: row.get(1)?, action, has_condition: row.flag(3) }))
}

/// Returns the conditions of the snapshot's requests, each in parentheses.
pub async fn conditions(
    session: &Session,
    slot: &str,
    snapshot: &TableSnapshot,
) -> Result<Vec<String>, Fault> {
    let mut conditions = Vec::new();
    for id in snapshot.resync.iter().flat_map(|resync| &resync.conditions) {
        let sql = format!("SELECT condition FROM outfall.resyncs WHERE {}", has_id(slot, &[*id]));
        let exists = schema::RESYNCS.inspect(session).await?;
        let Some(row) = (if exists { session.query(READING, &sql).await?.pop() } else { None }) else {
            return Err(conditions::fault("--where", "has been deleted from outfall.resyncs"));
        };
        conditions.push(conditions::or_true(Some(&row.get::<String>(0)?)));
    }
    Ok(conditions)
}

/// Stores how the requests with these ids have ended.
pub async fn report(session: &Session, slot: &str, ids: &[u64], outcome: &Outcome) -> Result<(), Fault> {
    let json = literal(&serde_json::json!(outcome).to_string());
    let sql = format!("UPDATE outfall.resyncs SET outcome = {json} WHERE {}", has_id(slot, ids));
    session.query("store the outcome of a resync", &sql).await?;
    Ok(())
}

/// Deletes a request that the checkpoint no longer needs, and returns its outcome if one was stored.
pub async fn take_outcome(session: &Session, slot: &str, id: u64) -> Result<Option<Outcome>, Fault> {
    let sql = format!("DELETE FROM outfall.resyncs WHERE {} RETURNING outcome", has_id(slot, &[id]));
    let Some(row) = session.query(READING, &sql).await?.pop() else { return Ok(None) };
    Ok(row.optional::<String>(0)?.and_then(|json| serde_json::from_str(&json).ok()))
}

fn has_id(slot: &str, ids: &[u64]) -> String {
    let ids = Vec::from_iter(ids.iter().map(u64::to_string));
    format!("slot = {} AND id = ANY ('{{{}}}')", literal(slot), ids.join(","))
}
