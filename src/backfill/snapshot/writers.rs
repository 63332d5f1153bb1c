//! Waits for the transactions that were writing to a table when the reader began to record its changes.
//!
//! A commit can be in the WAL before queries see it, for example while it waits for a synchronous replica. If such a
//! commit was published before the recording began, neither the recording nor a query has it. The transaction keeps its
//! lock on the table until its commit is visible.

use std::time::{Duration, Instant};

use outfall_core::checkpoint::TableSnapshot;
use outfall_core::fault::Fault;

use crate::postgres::blockers::Wait;
use crate::postgres::{Session, Visibility, literal};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a snapshot waits before it logs a warning.
const WARNING_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct EarlierWriters {
    /// The virtual transaction ids of those that have not ended, separated by spaces. `None` before the first check.
    ids: Option<String>,
    /// When the wait began. It becomes `None` once the warning has been logged.
    waiting_since: Option<Instant>,
    wait: Option<Wait>,
}

impl EarlierWriters {
    /// Returns `None` once all of the transactions have ended. Otherwise it sleeps briefly and returns what a query
    /// could see, so that the window can shrink during the wait.
    pub async fn poll(
        &mut self,
        session: &Session,
        snapshot: &TableSnapshot,
    ) -> Result<Option<Visibility>, Fault> {
        let is_earlier = match &self.ids {
            None => "true".to_owned(),
            Some(ids) if ids.is_empty() => return Ok(None),
            Some(ids) => format!("virtualtransaction = ANY (string_to_array({}, ' '))", literal(ids)),
        };
        // Every insert, update and delete holds a `RowExclusiveLock` on the table or on one of its partitions.
        let sql = format!(
            "SELECT pg_current_snapshot(), string_agg(DISTINCT virtualtransaction, ' '), min(pid) \
             FROM pg_locks \
             WHERE mode = 'RowExclusiveLock' AND granted AND {is_earlier} \
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
               AND (relation = {oid} OR relation IN (SELECT relid FROM pg_partition_tree({oid})))",
            oid = snapshot.oid
        );
        let row = session.query_one(&format!("look for writers of {}", snapshot.table), &sql).await?;
        if self.ids.is_none() {
            self.waiting_since = Some(Instant::now());
        }
        if self.ids.insert(row.optional(1)?.unwrap_or_default()).is_empty() {
            self.wait = None;
            return Ok(None);
        }
        if self.waiting_since.take_if(|since| since.elapsed() >= WARNING_DELAY).is_some() {
            let writer = match row.optional::<i32>(2)? {
                Some(pid) => format!("PID {pid}"),
                None => "a prepared transaction".to_owned(),
            };
            self.wait = Some(Wait::announce(format!(
                "the {snapshot} waits for a transaction that is writing to it ({writer}). \
                 Live changes are still being published."
            )));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        Ok(Some(row.get(0)?))
    }
}
