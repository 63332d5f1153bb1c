//! The queries of `outfall inbox`. The kits write these tables through the functions in `sql/008_inbox.sql`.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};
use tokio_postgres::types::{FromSqlOwned, ToSql};

use crate::postgres::error::Error;
use crate::postgres::{Conninfo, Session, schema};

type Values<'a> = [&'a (dyn ToSql + Sync)];

const ACTION: &str = "use the consumer's tables";
const SUMMARIES_PER_PAGE: i64 = 1000;
/// A full event includes its payload, which can be large.
const FULL_EVENTS_PER_PAGE: i64 = 10;
/// The most ids that one call of `outfall.prune_inbox` deletes. This is the default of its third argument.
const PRUNE_BATCH: i64 = 10_000;
/// Selects a service (`$1`), a sandbox (`$2`), and an [`EventFilter`]'s topic, key and id (`$3` to `$5`).
const MATCHES_FILTER: &str = "(e.service, e.sandbox) = ($1, $2) AND e.topic = coalesce($3, e.topic) \
    AND e.name = coalesce(outfall.shorten($4), e.name) \
    AND ($5::bytea IS NULL OR p.id = outfall.shorten($5) OR outfall.header(p.headers, 'id') = $5)";

/// Access to the rows of one version of a service: its baseline, or one sandbox.
pub struct InboxAdmin {
    session: Session,
    service: String,
    /// Empty for the baseline.
    sandbox: String,
}

/// Selects parked events. A field that is `None` matches every event.
pub struct EventFilter {
    pub topic: Option<String>,
    pub key: Option<Vec<u8>>,
    pub id: Option<Vec<u8>>,
}

/// Which parked events a query returns, and how much of each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Leaves out values and headers, discarded events, and events that only wait behind another parked event.
    Summary,
    Full,
}

/// What to do with an event that is dead or set aside.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Retry,
    Discard,
}

/// A range of missing sequence numbers, including both ends.
#[derive(Clone, Copy)]
pub struct Gap {
    pub first: i64,
    pub last: i64,
}

pub struct ParkedEvent {
    /// The row's key in `outfall.parked`, which increases in the order of parking. It is not the sequence number.
    pub number: i64,
    /// `dead`, `aside`, `discarded` or `waiting`. The first waiting event of an entity is shown as `ready` if it
    /// can run, or as `early` if it is behind a gap.
    pub state: String,
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub key: Option<Vec<u8>>,
    pub id: Option<Vec<u8>>,
    pub cause: Option<String>,
    /// When the event was parked.
    pub since: String,
    /// The gap that an `early` event waits behind.
    pub gap: Option<Gap>,
    /// How many other events of the same entity wait behind this one.
    pub waiting: i64,
    /// Read only with [`Detail::Full`].
    pub value: Option<Vec<u8>>,
    /// Names and values, alternating. Read only with [`Detail::Full`].
    pub headers: Vec<Option<Vec<u8>>>,
}

impl InboxAdmin {
    pub async fn open(
        conninfo: &Conninfo,
        service: &str,
        sandbox: Option<&str>,
    ) -> Result<InboxAdmin, Fault> {
        let session = Session::connect(conninfo).await?;
        if !schema::INBOX_WITHOUT_PERMISSIONS.inspect(&session).await? {
            let cause = format!("the database {} has no inbox", quoted(&conninfo.database));
            return Err(Fault::new(Code::NotFound, cause, "Set --database to the consumer's own database."));
        }
        session.query(ACTION, "SET synchronous_commit = on").await?;
        let mut inbox = InboxAdmin { session, service: service.to_owned(), sandbox: String::new() };
        if let Some(id_or_name) = sandbox {
            inbox.sandbox = inbox.find_sandbox(id_or_name).await?;
        }
        Ok(inbox)
    }

    /// Empty for the baseline.
    pub fn sandbox_id(&self) -> &str {
        &self.sandbox
    }

    /// Returns `id_or_name` if it is an id or is unknown. For a name, returns the id of the sandbox with that name
    /// that was active last. An id is a name, a dash and twelve hex digits.
    async fn find_sandbox(&self, id_or_name: &str) -> Result<String, Fault> {
        let sql = "SELECT coalesce((SELECT sandbox FROM ( \
                       SELECT service, sandbox, parked_at FROM outfall.parked \
                       UNION ALL SELECT service, sandbox, accepted_at FROM outfall.inbox \
                       UNION ALL SELECT service, sandbox, NULL FROM outfall.entities) activity (service, sandbox, at) \
                     WHERE service = $1 AND sandbox > '' AND $2 IN (sandbox, substring(sandbox, '^(.*)-[0-9a-f]{12}$')) \
                     ORDER BY sandbox = $2 DESC, at DESC NULLS LAST LIMIT 1), $2)";
        self.query_value(sql, &[&self.service, &id_or_name]).await
    }

    /// Returns a warning if the database has no rows for this version. A mistyped name would otherwise look like
    /// a consumer without problems.
    pub async fn unknown_name_warning(&self) -> Result<Option<String>, Fault> {
        let sql = "SELECT EXISTS (SELECT FROM outfall.entities WHERE (service, sandbox) = ($1, $2)) \
                     OR EXISTS (SELECT FROM outfall.inbox WHERE (service, sandbox) = ($1, $2))";
        if self.query_value(sql, &self.version()).await? {
            return Ok(None);
        }
        // A sandbox gets no suggestion. `pr-12` and `pr-13` have similar names, and nothing else in common.
        if !self.sandbox.is_empty() {
            let service = quoted(&self.service);
            return Ok(Some(format!(
                "this database has no rows for the sandbox {} of {service}.",
                quoted(&self.sandbox)
            )));
        }
        let sql = "SELECT ARRAY((SELECT service FROM outfall.entities WHERE service <> $1 LIMIT 100000) \
                     UNION (SELECT service FROM outfall.inbox WHERE service <> $1 LIMIT 100000))";
        let services: Vec<String> = self.query_value(sql, &[&self.service]).await?;
        let hint = closest_match(&self.service, services.iter().map(String::as_str))
            .map(|near| format!(" Did you mean {}?", quoted(near)));
        Ok(Some(format!(
            "this database has no rows for {}.{}",
            quoted(&self.service),
            hint.unwrap_or_default()
        )))
    }

    /// The next page of events whose [`ParkedEvent::number`] is above `after`. It is empty at the end.
    pub async fn page(
        &self,
        filter: &EventFilter,
        after: i64,
        detail: Detail,
    ) -> Result<Vec<ParkedEvent>, Fault> {
        let sql = format!(
            "SELECT p.number, shown.state, p.topic, p.partition, p.offset, p.key, outfall.header(p.headers, 'id'), p.cause, \
               to_char(p.parked_at, 'YYYY-MM-DD\"T\"HH24:MI:SS\"Z\"'), lower(e.gap), upper(e.gap) - 1, \
               (SELECT count(*) FROM outfall.parked o WHERE o.entity = e.entity AND o.state = 'waiting' AND o.number <> p.number \
                  AND shown.state IN ('dead', 'early', 'ready')), \
               CASE WHEN $7 THEN p.value END, CASE WHEN $7 THEN p.headers ELSE '{{}}' END \
             FROM outfall.parked p JOIN outfall.entities e USING (entity), LATERAL (SELECT CASE \
               WHEN p.number = e.next THEN 'ready' WHEN p.state = 'waiting' AND p.sequence = upper(e.gap) THEN 'early' ELSE p.state END) shown (state) \
             WHERE {MATCHES_FILTER} AND p.number > $6 AND ($7 OR shown.state NOT IN ('waiting', 'discarded')) ORDER BY p.number LIMIT $8"
        );
        let is_full = detail == Detail::Full;
        let limit = if is_full { FULL_EVENTS_PER_PAGE } else { SUMMARIES_PER_PAGE };
        let EventFilter { topic, key, id } = filter;
        let rows = self
            .query(&sql, &[&self.service, &self.sandbox, topic, key, id, &after, &is_full, &limit])
            .await?;
        rows.iter().map(|row| read_parked_event(row).map_err(|error| error.fault(ACTION))).collect()
    }

    /// Retries or discards an event. Returns `false` if the event is no longer dead or set aside.
    pub async fn resolve(&self, number: i64, resolution: Resolution) -> Result<bool, Fault> {
        let is_retry = resolution == Resolution::Retry;
        self.query_value("SELECT outfall.resolve($1, $2)", &[&number, &is_retry]).await
    }

    /// Makes the entity with this topic and key stop waiting for the numbers in `gap`.
    pub async fn skip(&self, topic: &str, key: &[u8], gap: Gap) -> Result<(), Fault> {
        let sql = "SELECT outfall.skip($1, $2, $3, $4, int8range($5, $6, '[]'))";
        self.query(sql, &[&self.service, &self.sandbox, &topic, &key, &gap.first, &gap.last]).await?;
        Ok(())
    }

    /// Deletes the ids that are older than `keep`, for the baseline and all its sandboxes. Returns how many.
    pub async fn prune(&self, keep: Duration) -> Result<u64, Fault> {
        let sql = "SELECT outfall.prune_inbox($1, make_interval(secs => $2))";
        let mut total = 0;
        loop {
            let deleted: i64 = self.query_value(sql, &[&self.service, &keep.as_secs_f64()]).await?;
            total += deleted as u64;
            if deleted < PRUNE_BATCH {
                return Ok(total);
            }
        }
    }

    /// Deletes all of this version's rows, in batches. Returns how many.
    pub async fn forget(&self) -> Result<u64, Fault> {
        let mut total = 0;
        for table in ["parked", "entities", "inbox"] {
            let sql = format!(
                "WITH gone AS (DELETE FROM outfall.{table} WHERE ctid = ANY (ARRAY( \
                   SELECT ctid FROM outfall.{table} WHERE (service, sandbox) = ($1, $2) LIMIT 10000)) RETURNING 1) SELECT count(*) FROM gone"
            );
            while let count @ 1.. = self.query_value::<i64>(&sql, &self.version()).await? {
                total += count as u64;
            }
        }
        Ok(total)
    }

    /// The values for `(service, sandbox) = ($1, $2)`.
    fn version(&self) -> [&(dyn ToSql + Sync); 2] {
        [&self.service, &self.sandbox]
    }

    async fn query(&self, sql: &str, values: &Values<'_>) -> Result<Vec<tokio_postgres::Row>, Fault> {
        self.session.bound_query(ACTION, sql, values).await
    }

    /// Runs a query that returns a single value.
    async fn query_value<T: FromSqlOwned>(&self, sql: &str, values: &Values<'_>) -> Result<T, Fault> {
        let value = self.query(sql, values).await?.first().and_then(|row| row.try_get(0).ok());
        value.ok_or_else(|| Error::Protocol("an answer of the wrong shape").fault(ACTION))
    }
}

/// Reads a row of the query in [`InboxAdmin::page`].
fn read_parked_event(row: &tokio_postgres::Row) -> Result<ParkedEvent, Error> {
    let state: String = row.try_get(1)?;
    let gap = match (row.try_get(9)?, row.try_get(10)?) {
        (Some(first), Some(last)) if state == "early" => Some(Gap { first, last }),
        _ => None,
    };
    Ok(ParkedEvent {
        number: row.try_get(0)?,
        state,
        topic: row.try_get(2)?,
        partition: row.try_get(3)?,
        offset: row.try_get(4)?,
        key: row.try_get(5)?,
        id: row.try_get(6)?,
        cause: row.try_get(7)?,
        since: row.try_get(8)?,
        gap,
        waiting: row.try_get(11)?,
        value: row.try_get(12)?,
        headers: row.try_get(13)?,
    })
}
