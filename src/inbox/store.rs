//! An operator's view of a consumer's tables. The kits write them, through the functions of `sql/008_inbox.sql`.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};
use tokio_postgres::types::{FromSqlOwned, ToSql};

use crate::postgres::error::Error;
use crate::postgres::{Conninfo, Session, schema};

type Values<'a> = [&'a (dyn ToSql + Sync)];

const DOING: &str = "use the consumer's tables";
/// Rows of a list, or whole records.
const PAGES: (i64, i64) = (1000, 10);
const CHOSEN: &str = "(e.service, e.sandbox) = ($1, $2) AND e.topic = coalesce($3, e.topic) \
    AND e.name = coalesce(outfall.shorten($4), e.name) AND p.id = coalesce(outfall.shorten($5), p.id)";

/// One version of one service.
pub struct InboxAdmin {
    session: Session,
    service: String,
    /// Empty for the baseline.
    sandbox: String,
}

/// What is left out matches all.
#[derive(Default)]
pub struct Choice {
    pub topic: Option<String>,
    pub key: Option<Vec<u8>>,
    pub id: Option<Vec<u8>>,
}

pub struct Parked {
    pub number: i64,
    /// `dead`, `aside`, `discarded` or `waiting`. The first that waits is `ready`, or `early` behind a gap.
    pub state: String,
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub key: Option<Vec<u8>>,
    pub id: Option<Vec<u8>>,
    pub cause: Option<String>,
    pub since: String,
    /// The first and the last number of the gap before it.
    pub gap: Option<(i64, i64)>,
    /// How many other events of its entity wait.
    pub waiting: i64,
    /// These two only where the whole record is asked for. Headers are names and values in turn.
    pub value: Option<Vec<u8>>,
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
            return Err(Fault::new(Code::NotFound, cause, "Give --database the consumer's own."));
        }
        session.query(DOING, "SET synchronous_commit = on").await?;
        Ok(InboxAdmin {
            session,
            service: service.to_owned(),
            sandbox: sandbox.unwrap_or_default().to_owned(),
        })
    }

    /// A mistyped name would otherwise look like a consumer with nothing wrong.
    pub async fn doubt(&self) -> Result<Option<String>, Fault> {
        let sql = "SELECT EXISTS (SELECT FROM outfall.entities WHERE (service, sandbox) = ($1, $2)) \
                     OR EXISTS (SELECT FROM outfall.inbox WHERE (service, sandbox) = ($1, $2))";
        if self.one(sql, &self.version()).await? {
            return Ok(None);
        }
        let sql = "SELECT ARRAY(SELECT DISTINCT CASE WHEN service = $1 THEN sandbox ELSE service END FROM \
                     ((SELECT service, sandbox FROM outfall.entities LIMIT 100000) UNION (SELECT service, sandbox FROM outfall.inbox LIMIT 100000)) known \
                   WHERE (service, sandbox) <> ($1, $2))";
        let (known, name): (Vec<String>, _) = (
            self.one(sql, &self.version()).await?,
            if self.sandbox.is_empty() { &self.service } else { &self.sandbox },
        );
        let hint = closest_match(name, known.iter().map(|name| &**name))
            .map(|near| format!(" Did you mean {}?", quoted(near)));
        Ok(Some(format!("this database holds nothing of {}.{}", quoted(name), hint.unwrap_or_default())))
    }

    /// The next few by arrival. Unless they are wanted whole, only those that others wait for or that wait for a person.
    pub async fn page(&self, choice: &Choice, after: i64, is_whole: bool) -> Result<Vec<Parked>, Fault> {
        let sql = format!(
            "SELECT p.number, shown.state, p.topic, p.partition, p.offset, p.key, outfall.header(p.headers, 'id'), p.cause, \
               to_char(p.parked_at, 'YYYY-MM-DD\"T\"HH24:MI:SS\"Z\"'), lower(e.gap), upper(e.gap) - 1, \
               (SELECT count(*) FROM outfall.parked o WHERE o.entity = e.entity AND o.state = 'waiting' AND o.number <> p.number \
                  AND shown.state IN ('dead', 'early', 'ready')), \
               CASE WHEN $7 THEN p.value END, CASE WHEN $7 THEN p.headers ELSE '{{}}' END \
             FROM outfall.parked p JOIN outfall.entities e USING (entity), LATERAL (SELECT CASE \
               WHEN p.number = e.next THEN 'ready' WHEN p.state = 'waiting' AND p.sequence = upper(e.gap) THEN 'early' ELSE p.state END) shown (state) \
             WHERE {CHOSEN} AND p.number > $6 AND ($7 OR shown.state NOT IN ('waiting', 'discarded')) ORDER BY p.number LIMIT $8"
        );
        let size = if is_whole { PAGES.1 } else { PAGES.0 };
        let rows = self
            .query(
                &sql,
                &[
                    &self.service,
                    &self.sandbox,
                    &choice.topic,
                    &choice.key,
                    &choice.id,
                    &after,
                    &is_whole,
                    &size,
                ],
            )
            .await?;
        let read = |row: &tokio_postgres::Row| {
            let (state, gap): (String, Option<i64>) = (row.try_get(1)?, row.try_get(9)?);
            Ok(Parked {
                number: row.try_get(0)?,
                gap: gap.zip(row.try_get(10)?).filter(|_| state == "early"),
                state,
                topic: row.try_get(2)?,
                partition: row.try_get(3)?,
                offset: row.try_get(4)?,
                key: row.try_get(5)?,
                id: row.try_get(6)?,
                cause: row.try_get(7)?,
                since: row.try_get(8)?,
                waiting: row.try_get(11)?,
                value: row.try_get(12)?,
                headers: row.try_get(13)?,
            })
        };
        rows.iter().map(read).collect::<Result<_, Error>>().map_err(|error| error.fault(DOING))
    }

    /// Has an event that is dead or aside run again, or gives it up. False: it no longer is either.
    pub async fn resolve(&self, number: i64, is_retried: bool) -> Result<bool, Fault> {
        self.one("SELECT outfall.resolve($1, $2)", &[&number, &is_retried]).await
    }

    /// From the first number to the last.
    pub async fn skip(&self, topic: &str, key: &[u8], (first, last): (i64, i64)) -> Result<(), Fault> {
        self.query(
            "SELECT outfall.skip($1, $2, $3, $4, int8range($5, $6, '[]'))",
            &[&self.service, &self.sandbox, &topic, &key, &first, &last],
        )
        .await
        .map(drop)
    }

    /// Of the baseline and its sandboxes. Returns how many ids it has forgotten.
    pub async fn prune(&self, keep: Duration) -> Result<u64, Fault> {
        let (sql, mut total) = ("SELECT outfall.prune_inbox($1, make_interval(secs => $2))", 0);
        loop {
            match self.one::<i64>(sql, &[&self.service, &keep.as_secs_f64()]).await? {
                count @ ..10_000 => return Ok(total + count as u64),
                count => total += count as u64,
            }
        }
    }

    /// Everything of this version's. Returns how many rows that was.
    pub async fn forget(&self) -> Result<u64, Fault> {
        let mut total = 0;
        for table in ["parked", "entities", "inbox"] {
            let sql = format!(
                "WITH gone AS (DELETE FROM outfall.{table} WHERE ctid = ANY (ARRAY( \
                   SELECT ctid FROM outfall.{table} WHERE (service, sandbox) = ($1, $2) LIMIT 10000)) RETURNING 1) SELECT count(*) FROM gone"
            );
            while let count @ 1.. = self.one::<i64>(&sql, &self.version()).await? {
                total += count as u64;
            }
        }
        Ok(total)
    }

    fn version(&self) -> [&(dyn ToSql + Sync); 2] {
        [&self.service, &self.sandbox]
    }

    async fn query(&self, sql: &str, values: &Values<'_>) -> Result<Vec<tokio_postgres::Row>, Fault> {
        self.session.bound_query(DOING, sql, values).await
    }

    async fn one<T: FromSqlOwned>(&self, sql: &str, values: &Values<'_>) -> Result<T, Fault> {
        let value = self.query(sql, values).await?.first().and_then(|row| row.try_get(0).ok());
        value.ok_or_else(|| Error::Protocol("an answer of the wrong shape").fault(DOING))
    }
}
