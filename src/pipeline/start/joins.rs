//! Gets new ordinary tables ready to join a connector, without holding up its other sources.
//!
//! A table is ready when the stream will have every change that a query does not see yet. That takes three things:
//!
//! 1. The table is in the publication. Adding it needs a moment in which nobody writes to it.
//! 2. The transactions that were writing to it have ended, because their changes may be older than the first step.
//! 3. If the stream does not use the tables' publication yet, the transactions that are older than that publication have
//!    ended. Postgres cannot decode their changes with it.
//!
//! A start holds the slot, so it tries these steps only briefly, and then runs without the tables that are not ready. The
//! run keeps trying in the background, and ends when one of them is. The next start checks every step again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Class, Code, Fault};

use super::new_tables::{self, NewSource};
use super::old_rows::{self, NewTable};
use crate::config::{Connector, WaitingTable};
use crate::pipeline::catalog::Catalog;
use crate::pipeline::context::{OlderWriters, RunContext};
use crate::postgres::catalog::open_transactions::{self, LockHolder};
use crate::postgres::catalog::publication::{self, PublicationSpec};
use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, SessionFactory};

/// How long one step waits for other transactions to end.
const BRIEF_WAIT: Duration = Duration::from_millis(300);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the background waits for a table's lock. Postgres ends an autovacuum that is in the way after one second.
const BACKGROUND_LOCK_WAIT: Duration = Duration::from_secs(3);
/// The time between two attempts in the background.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The same, if every table waits for a person.
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// If tables cannot be added to the publication together, this many of them are tried one by one.
const MAX_SINGLE_ATTEMPTS: usize = 8;

/// Where an attempt is made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Start,
    Background,
}

/// One attempt to get tables ready.
pub struct Attempt<'a> {
    pub context: &'a RunContext,
    /// A connector that has the new tables among its sources.
    pub connector: &'a Connector,
    pub session: &'a Session,
    pub catalog: &'a Catalog,
    pub checkpoint: &'a Checkpoint,
    pub place: Place,
}

/// The tables of an attempt, divided into those that are still in it and those that must wait.
struct Contenders<'a> {
    ready: Vec<NewTable<'a>>,
    waiting: Vec<WaitingTable>,
}

impl Contenders<'_> {
    fn hold_back(&mut self, cause_of: impl Fn(&Table) -> Option<Fault>) {
        self.ready.retain(|new| {
            let cause = cause_of(new.table);
            let is_ready = cause.is_none();
            self.waiting.extend(cause.map(|cause| WaitingTable { oid: new.table.oid, cause }));
            is_ready
        });
    }
}

impl Attempt<'_> {
    /// Returns those of the new tables that are not ready. It fails if a person must act for a table that an edit of the
    /// connector file has added.
    pub async fn run(&self, new_sources: &[NewSource]) -> Result<Vec<WaitingTable>, Fault> {
        let choices = Vec::from_iter(new_sources.iter().map(|new| (new.index, new.old_rows)));
        let mut tables = Contenders { ready: NewTable::among(self.catalog, &choices), waiting: Vec::new() };
        let unlisted = self.unlisted_oids();

        let busy = self.busy_tables(&tables.ready, &unlisted).await?;
        // A query on a table that a migration has locked would wait, so such a table is checked when it is free.
        let unlocked =
            Vec::from_iter(tables.ready.iter().copied().filter(|new| !busy.contains_key(&new.table.oid)));
        let mut refusals = old_rows::refusals(self.session, &unlocked).await?;
        refusals.extend(self.publication_refusals(&tables.ready, &unlisted).await?);
        if self.place == Place::Start
            && let Some(new) = tables
                .ready
                .iter()
                .find(|new| refusals.contains_key(&new.table.oid) && self.is_asked_for(new))
        {
            return Err(refusals[&new.table.oid].clone());
        }
        tables.hold_back(|table| refusals.get(&table.oid).cloned());
        tables.hold_back(|table| Some(open_transaction_fault(table, "uses it", *busy.get(&table.oid)?)));

        let locked = self.add_to_publication(&tables.ready, &unlisted).await?;
        tables.hold_back(|table| locked.contains(&table.oid).then(|| locked_fault(table)));
        if self.needs_late_publication()
            && !tables.ready.is_empty()
            && let Some(pid) = self.older_writer().await?
        {
            tables
                .hold_back(|table| Some(open_transaction_fault(table, "is older than its publication", pid)));
        }
        Ok(tables.waiting)
    }

    /// Returns the tables that are not ready after all, once the LSN is fixed from which a late publication is used. The
    /// commits below that LSN must be visible before the tables are read.
    pub async fn wait_for_visibility(&self, tables: &[NewTable<'_>]) -> Result<Vec<WaitingTable>, Fault> {
        let mut tables = Contenders { ready: tables.to_vec(), waiting: Vec::new() };
        let busy = self.busy_tables(&tables.ready, &BTreeSet::new()).await?;
        tables.hold_back(|table| Some(open_transaction_fault(table, "uses it", *busy.get(&table.oid)?)));
        Ok(tables.waiting)
    }

    pub fn needs_late_publication(&self) -> bool {
        !self.catalog.table_publication_sources().is_empty()
            && self.catalog.table_publication_start(self.checkpoint).is_none()
    }

    fn is_asked_for(&self, new: &NewTable<'_>) -> bool {
        let target = self.connector.source(new.source).target();
        target.selector.is_none()
            && !self.checkpoint.exclusions.awaited.contains(&target.to_string())
            && !self.connector.selection.memory.names().any(|name| *name == new.table.name)
    }

    fn unlisted_oids(&self) -> BTreeSet<u32> {
        let sources = self.catalog.tracked_sources().into_iter();
        sources
            .filter(|source| source.membership == publication::NOT_LISTED)
            .map(|source| source.oid)
            .collect()
    }

    /// Waits briefly for the transactions that are writing to a table which must be read or added to the publication.
    /// Returns the tables where one is still open, with the PID of its process.
    async fn busy_tables(
        &self,
        tables: &[NewTable<'_>],
        unlisted: &BTreeSet<u32>,
    ) -> Result<BTreeMap<u32, Option<i32>>, Fault> {
        let must_wait = |new: &&NewTable| new.old_rows != OldRows::Leave || unlisted.contains(&new.table.oid);
        let oids = Vec::from_iter(tables.iter().filter(must_wait).map(|new| new.table.oid));
        let mut holders = open_transactions::lock_holders(self.session, &oids).await?;
        let deadline = Instant::now() + BRIEF_WAIT;
        while !holders.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
            holders = &holders & &open_transactions::lock_holders(self.session, &oids).await?;
        }
        Ok(holders.into_iter().map(|LockHolder { table_oid, pid, .. }| (table_oid, pid)).collect())
    }

    fn spec<'t>(&'t self, tables: Vec<&'t Table>) -> PublicationSpec<'t> {
        self.catalog.ordinary_spec(&self.connector.postgres, tables)
    }

    /// Returns the fault for each table that Outfall may not add to the publication, by OID.
    async fn publication_refusals(
        &self,
        tables: &[NewTable<'_>],
        unlisted: &BTreeSet<u32>,
    ) -> Result<BTreeMap<u32, Fault>, Fault> {
        let settings = &self.connector.postgres;
        let mut missing = Vec::from_iter(tables.iter().filter(|new| unlisted.contains(&new.table.oid)));
        missing.sort_by_cached_key(|new| !self.is_asked_for(new));
        // The tables of one group are refused for the same reason, if at all.
        let mut groups = BTreeMap::<_, Vec<&Table>>::new();
        for NewTable { table, .. } in missing {
            groups
                .entry((table.is_owned, table.identity.table_without_identity.is_some()))
                .or_default()
                .push(table);
        }
        let mut refusals = BTreeMap::new();
        for group in groups.into_values() {
            let spec = self.spec(group);
            let state = publication::read(self.session, settings, &spec).await?;
            match publication::plan(self.session, settings, state.as_ref(), &spec).await {
                Err(fault) if fault.class == Class::Retry => return Err(fault),
                Err(fault) => {
                    // The fault has the SQL for the whole group, so only the first table gets it.
                    let first = spec.tables[0];
                    let cause = format!("Outfall may not add it to the publication, like {}", first.name);
                    let reference = Fault::new(fault.code, cause, "See the message about that table.");
                    refusals.extend(spec.tables.iter().map(|table| (table.oid, reference.clone())));
                    refusals.insert(first.oid, fault);
                }
                Ok(_) => {}
            }
        }
        Ok(refusals)
    }

    /// Adds the unlisted ones among `tables` to the publication. Returns the OIDs of those that could not be locked.
    async fn add_to_publication(
        &self,
        tables: &[NewTable<'_>],
        unlisted: &BTreeSet<u32>,
    ) -> Result<BTreeSet<u32>, Fault> {
        let settings = &self.connector.postgres;
        let missing = tables.iter().map(|new| new.table).filter(|table| unlisted.contains(&table.oid));
        let spec = self.spec(missing.collect());
        if spec.tables.is_empty() {
            return Ok(BTreeSet::new());
        }
        let wait_limit = if self.place == Place::Start { BRIEF_WAIT } else { BACKGROUND_LOCK_WAIT };
        if publication::try_ensure(self.session, settings, &spec, wait_limit).await? {
            return Ok(BTreeSet::new());
        }
        let mut locked = BTreeSet::from_iter(spec.tables.iter().map(|table| table.oid));
        if self.place == Place::Background && spec.tables.len() > 1 {
            for table in fastrand::choose_multiple(spec.tables.iter().copied(), MAX_SINGLE_ATTEMPTS) {
                if publication::try_ensure(self.session, settings, &self.spec(vec![table]), wait_limit)
                    .await?
                {
                    locked.remove(&table.oid);
                }
            }
        }
        Ok(locked)
    }

    /// Waits briefly for the transactions that are older than the tables' publication. Returns the PID of one that is
    /// still open, which is `Some(None)` for a prepared transaction.
    async fn older_writer(&self) -> Result<Option<Option<i32>>, Fault> {
        let state = publication::read(self.session, &self.connector.postgres, &self.spec(Vec::new())).await?;
        let publication_oid = state.map(|state| state.publication.oid);
        let deadline = Instant::now() + BRIEF_WAIT;
        loop {
            let mut open = open_transactions::writers(self.session).await?;
            self.context.older_writers.send_modify(|older| {
                if older.publication_oid == publication_oid {
                    open.retain(|(xid, _)| older.xids.contains(xid));
                }
                *older = OlderWriters { publication_oid, xids: open.iter().map(|(xid, _)| *xid).collect() };
            });
            if open.is_empty() || Instant::now() >= deadline {
                return Ok(open.first().map(|(_, pid)| *pid));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Keeps trying to get the run's waiting tables ready, and returns when one of them is. If there are none, it never
/// returns. `checkpoint` is the one that the run started from.
pub async fn wait_for_any(context: &RunContext, sessions: &SessionFactory, checkpoint: &Checkpoint) {
    // Only an edit of the file says what to do with old rows, and that starts a new run.
    let waiting =
        context.connector.selection.waiting.iter().filter(|(table, _)| table.cause.code != Code::OldRows);
    let (mut tables, sections): (Vec<_>, Vec<_>) = waiting.cloned().unzip();
    if tables.is_empty() {
        return std::future::pending().await;
    }
    let connector = Arc::new(Connector { tables: sections, ..(*context.connector).clone() });
    loop {
        let is_refused = tables.iter().all(|table| table.cause.class == Class::NeedsPerson);
        tokio::time::sleep(if is_refused { REFUSED_RETRY_INTERVAL } else { RETRY_INTERVAL }).await;
        match attempt_in_background(context, &connector, sessions, checkpoint).await {
            Ok(still_waiting) => {
                let needs_start = |table: &WaitingTable| {
                    let now = still_waiting.iter().find(|now| now.oid == table.oid);
                    now.is_none_or(|now| {
                        now.cause.class == Class::NeedsPerson && now.cause.code != table.cause.code
                    })
                };
                if tables.iter().any(needs_start) {
                    return;
                }
                tables = still_waiting;
            }
            // A start reports the fault, or finds that the tables have changed.
            Err(fault) if fault.class == Class::NeedsPerson || fault.code == Code::Fenced => return,
            Err(fault) => tracing::debug!("{fault}"),
        }
    }
}

async fn attempt_in_background(
    context: &RunContext,
    connector: &Connector,
    sessions: &SessionFactory,
    checkpoint: &Checkpoint,
) -> Result<Vec<WaitingTable>, Fault> {
    let session = &sessions.connect().await?;
    let catalog = &Catalog::for_stream(session, connector).await?;
    let added = Vec::from_iter(catalog.ordinary_sources().map(|(source, _)| source));
    let new_sources = new_tables::plan(connector, session, catalog, checkpoint, &added).await?;
    Attempt { context, connector, session, catalog, checkpoint, place: Place::Background }
        .run(&new_sources)
        .await
}

/// `pid` is `None` for a prepared transaction.
fn open_transaction_fault(table: &Table, why: &str, pid: Option<i32>) -> Fault {
    let fix = match pid {
        Some(pid) => format!("Let it end, or run SELECT pg_terminate_backend({pid});"),
        None => "Find it in pg_prepared_xacts, and commit it or roll it back.".to_owned(),
    };
    Fault::new(
        Code::PostgresUnavailable,
        format!("{} waits for an open transaction that {why}", table.name),
        fix,
    )
}

fn locked_fault(table: &Table) -> Fault {
    let cause =
        format!("{} waits for a moment in which it can be locked and added to the publication", table.name);
    Fault::new(Code::PostgresUnavailable, cause, "If this lasts, look for its locks in pg_locks.")
}
