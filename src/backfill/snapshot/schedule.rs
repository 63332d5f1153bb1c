//! Keeps a run's unfinished snapshots in line with the tables' descriptions, and with the operators' requests.
//!
//! Nothing here waits for an event. [`Schedule::reconcile`] compares what is stale with what is under way, so a crash
//! loses no resync. A table has at most one snapshot. If a migration overtakes it, it starts over once. After that it
//! runs to its end, and the next one follows, so a burst of migrations cannot keep it from reaching the last row.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::capture::{RemovedPartitions, TableConfig};
use outfall_core::checkpoint::{
    DeleteRefusal, Deletes, Observation, Resync, TableSnapshot, automatic_obstacle, dismiss_staleness,
    repair_keys, repair_rows, resync_for, resync_obstacle,
};
use outfall_core::description::{Descriptions, StaleRows, Staleness, TableDescription};
use outfall_core::event::{Lsn, Operation};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::counted;

use super::moves::Moves;
use super::requests::{Action, Outcome, Request};
use super::stale::{StaleTable, automatic_resync, source_of};
use crate::config::Connector;

/// How long a resync that lacks a permission waits before it tries again.
const RETRY_DELAY: Duration = Duration::from_secs(15);
/// How long a snapshot is held up by other transactions before it first lets the next table have a turn.
const FIRST_WAIT_LIMIT: Duration = Duration::from_secs(2);

pub struct Entry {
    /// The progress so far. It may have the values of a protected key, which the checkpoint must not get.
    pub snapshot: TableSnapshot,
    /// Changes whenever the work on this snapshot must begin anew.
    pub edition: u64,
    /// This doubles with each turn that is given up, so that long transactions cannot starve the table.
    pub wait_limit: Duration,
    pub moves: Moves,
    not_before: Instant,
    was_restarted: bool,
}

/// Why a stale table's last resync has failed.
struct Failure {
    fault: Fault,
    /// The [`Staleness::since`] that the table had. A later migration may have removed the cause.
    since: Lsn,
    /// `None` if another attempt would publish the same rows again, and then fail in the same way.
    retry_at: Option<Instant>,
}

pub struct Schedule {
    connector: Arc<Connector>,
    entries: VecDeque<Entry>,
    editions: u64,
    /// The tables whose snapshot the checkpoint must gain, replace or lose.
    changed: BTreeSet<u32>,
    failures: BTreeMap<u32, Failure>,
    /// For each table, the [`Staleness::reason`] that the log has reported.
    reported: BTreeMap<u32, String>,
    /// A resync whose record Kafka has rejected in the previous run. The first reconciliation gives it up.
    failed_resync: Option<(u32, Fault)>,
    /// The ids of requests that have ended, with their outcome. The caller stores and removes them.
    pub ended: Vec<(Vec<u64>, Outcome)>,
}

impl Schedule {
    pub fn new(
        connector: Arc<Connector>,
        unfinished: &[TableSnapshot],
        failed_resync: Option<(u32, Fault)>,
    ) -> Schedule {
        let mut schedule = Schedule {
            connector,
            entries: VecDeque::new(),
            editions: 0,
            changed: BTreeSet::new(),
            failures: BTreeMap::new(),
            reported: BTreeMap::new(),
            failed_resync,
            ended: Vec::new(),
        };
        for snapshot in unfinished {
            schedule.put(snapshot.clone());
        }
        schedule.changed.clear();
        schedule
    }

    pub fn get(&mut self, oid: u32) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.snapshot.oid == oid)
    }

    /// Returns the snapshot whose turn it is. `must_wait` is asked about each table's OID.
    pub fn next(&self, must_wait: impl Fn(u32) -> bool) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.not_before <= Instant::now() && !must_wait(entry.snapshot.oid))
    }

    pub fn has_several(&self) -> bool {
        self.entries.len() > 1
    }

    /// Moves a snapshot behind all others, and lets it wait for at least `delay`.
    pub fn postpone(&mut self, oid: u32, delay: Duration) {
        let Some(index) = self.entries.iter().position(|entry| entry.snapshot.oid == oid) else { return };
        if let Some(entry) = self.entries.remove(index) {
            let wait_limit = entry.wait_limit.saturating_mul(2);
            self.entries.push_back(Entry { not_before: Instant::now() + delay, wait_limit, ..entry });
        }
    }

    /// Adds a snapshot, or replaces that of its table. The checkpoint stores it as it is.
    fn put(&mut self, snapshot: TableSnapshot) {
        self.editions += 1;
        let edition = self.editions;
        self.changed.insert(snapshot.oid);
        if let Some(entry) = self.get(snapshot.oid) {
            entry.snapshot = snapshot;
            entry.edition = edition;
            entry.moves = Moves::default();
            return;
        }
        let not_before = Instant::now();
        self.entries.push_back(Entry {
            snapshot,
            edition,
            wait_limit: FIRST_WAIT_LIMIT,
            moves: Moves::default(),
            not_before,
            was_restarted: false,
        });
    }

    /// Removes a snapshot, and tells its requests how it has ended.
    fn end(&mut self, oid: u32, notes: Vec<String>, fault: Option<Fault>) {
        let Some(index) = self.entries.iter().position(|entry| entry.snapshot.oid == oid) else { return };
        let Some(Entry { snapshot, .. }) = self.entries.remove(index) else { return };
        self.changed.insert(oid);
        for note in &notes {
            tracing::warn!("the {snapshot} has ended. {note}");
        }
        if let Some(resync) = snapshot.resync.filter(|resync| !resync.requests.is_empty()) {
            let outcome = Outcome { rows: snapshot.rows, deleted_keys: resync.deleted_keys, notes, fault };
            self.ended.push((resync.requests, outcome));
        }
    }

    /// Returns what the checkpoint must store since the last call. A snapshot gets its keys only as it makes progress.
    pub fn take_observations(&mut self) -> Vec<Observation> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let observation = |table_oid| {
            let snapshot = self.get(table_oid).map(|entry| Box::new(entry.snapshot.without_keys()));
            Observation::Snapshot { table_oid, snapshot }
        };
        changed.map(observation).collect()
    }

    /// The cause and the fix of each stale table's last failure, by the table's OID.
    pub fn failures(&self) -> impl Iterator<Item = (u32, &Fault)> {
        self.failures.iter().map(|(oid, failure)| (*oid, &failure.fault))
    }

    /// Ends the snapshots that no longer apply, restarts those that a migration has overtaken, and starts the resyncs
    /// that are due.
    pub fn reconcile(&mut self, descriptions: &mut Descriptions) {
        let connector = self.connector.clone();
        for oid in Vec::from_iter(self.entries.iter().map(|entry| entry.snapshot.oid)) {
            let table = descriptions.get(oid).cloned();
            match table.as_deref().and_then(|table| Some((table, source_of(&connector, table)?))) {
                Some((table, (_, section))) => self.review(oid, section, table, descriptions),
                None => {
                    let cause = "the table has been dropped, or has left the connector";
                    self.cancel(oid, Fault::new(Code::Table, cause, "Nothing is left to do for it."));
                }
            }
        }
        let stale = descriptions.iter().filter(|(_, table)| table.stale.is_some());
        let stale = BTreeMap::from_iter(stale.map(|(oid, table)| (oid, table.clone())));
        self.failures.retain(|oid, _| stale.contains_key(oid));
        self.reported.retain(|oid, _| stale.contains_key(oid));
        for (oid, table) in stale {
            if let (None, Some((_, section))) = (self.get(oid), source_of(&connector, &table)) {
                self.start_if_due(oid, section, &table, descriptions);
            }
        }
        if let Some((oid, fault)) = self.failed_resync.take()
            && self.get(oid).is_some_and(|entry| entry.snapshot.resync.is_some())
        {
            self.abandon(oid, fault, None, descriptions);
        }
    }

    fn cancel(&mut self, oid: u32, fault: Fault) {
        if let Some(entry) = self.get(oid) {
            tracing::info!("the {} ends early, because {}", entry.snapshot, fault.cause);
        }
        self.end(oid, Vec::new(), Some(fault));
    }

    /// Checks an unfinished snapshot against its table's present description.
    fn review(&mut self, oid: u32, section: &TableConfig, table: &TableDescription, all: &Descriptions) {
        let Some(entry) = self.get(oid) else { return };
        entry.snapshot.table = table.name.clone();
        let snapshot = entry.snapshot.clone();
        let obstacle = automatic_obstacle(section, table);
        if let (Some(resync), Some(why)) = (&snapshot.resync, obstacle)
            && resync.requests.is_empty()
            && !resync.is_signalled
        {
            return self.cancel(oid, Fault::new(Code::Table, why, ""));
        }
        let stale = table.stale.as_ref().filter(|stale| stale.rows != StaleRows::None);
        let restart_for = |stale: &Staleness| {
            let extend = |resync: Resync| resync.including(resync_for(table, stale, stale.has_extra_keys));
            TableSnapshot { resync: snapshot.resync.clone().map(extend), ..snapshot.unplanned() }
        };
        if snapshot.is_deleting() {
            // The rows come first. Otherwise a new key would empty the topic before it is filled again.
            if let Some(stale) = stale {
                self.put(restart_for(stale));
            } else if let Some(refusal) =
                DeleteRefusal::find(section, table, all.iter().map(|(_, other)| &**other))
            {
                self.end(oid, vec![format!("It has sent no deletes, because {refusal}.")], None);
            }
        } else if let Some(stale) = stale.filter(|stale| stale.rows == StaleRows::All && obstacle.is_none()) {
            let is_recent = !snapshot.is_planned() || snapshot.began >= stale.since;
            let is_enough = is_recent && *snapshot.scope() == StaleRows::All;
            if !is_enough && !std::mem::replace(&mut entry.was_restarted, true) {
                tracing::info!("the {snapshot} starts over, because {}", stale.reason);
                self.put(restart_for(stale));
            }
        }
    }

    fn start_if_due(
        &mut self,
        oid: u32,
        section: &TableConfig,
        table: &TableDescription,
        all: &mut Descriptions,
    ) {
        let Some(stale) = &table.stale else { return };
        // A topic that gets no deletes is meant to keep its keys.
        if stale.has_extra_keys && !section.publishes(Operation::Delete) {
            all.edit(oid, |table| repair_keys(table, stale.since));
            if stale.rows == StaleRows::None {
                return;
            }
        }
        let resync = match automatic_resync(section, (table, stale), all.iter().map(|(_, other)| &**other)) {
            Ok(resync) => resync,
            Err(obstacle) => {
                if self.reported.insert(oid, stale.reason.clone()).as_ref() != Some(&stale.reason) {
                    tracing::warn!("{}", StaleTable::new(&self.connector, table, Some(obstacle)).explain());
                }
                return;
            }
        };
        let snapshot = TableSnapshot::new(oid, table.name.clone(), Some(resync));
        match self.failures.get(&oid).filter(|failure| failure.since == stale.since) {
            None => {
                tracing::info!("the {snapshot} starts, because {}", stale.reason);
                self.put(snapshot);
            }
            // Another attempt is stored only with its first progress, so that the table still shows as stale.
            Some(failure) if failure.retry_at.is_some_and(|at| at <= Instant::now()) => {
                let was_changed = self.changed.contains(&oid);
                self.put(snapshot);
                if !was_changed {
                    self.changed.remove(&oid);
                }
            }
            Some(_) => {}
        }
    }

    /// Carries out an operator's request, or refuses it.
    pub fn take_request(&mut self, request: &Request, descriptions: &mut Descriptions) {
        if let Err(why) = self.accept(request, descriptions) {
            let fault = Fault::new(
                Code::Table,
                format!("the table cannot be resynced, because {why}"),
                "See `outfall status`.",
            );
            tracing::warn!("a request for a resync is refused: {}", fault.cause);
            self.ended.push((vec![request.id], Outcome { fault: Some(fault), ..Outcome::default() }));
        }
    }

    fn accept(&mut self, request: &Request, descriptions: &mut Descriptions) -> Result<(), &'static str> {
        let oid = request.table_oid;
        let connector = self.connector.clone();
        let table = descriptions.get(oid).cloned().ok_or("the connector does not publish it")?;
        let is_first_snapshot = self.get(oid).is_some_and(|entry| entry.snapshot.resync.is_none());
        let can_resync = !is_first_snapshot
            && source_of(&connector, &table).is_some()
            && resync_obstacle(&table).is_none();
        if request.action == Action::SkipBlocked && !can_resync {
            let notes = vec!["The waiting changes are given up. No resync has started.".into()];
            self.ended.push((vec![request.id], Outcome { notes, ..Outcome::default() }));
            return Ok(());
        }
        let (_, section) = source_of(&connector, &table).ok_or("the connector no longer publishes it")?;
        if section.has_signals {
            return Err("its rows are signals");
        }
        let earlier = match self.get(oid) {
            Some(entry) => Some(entry.snapshot.resync.clone().ok_or("its first snapshot is unfinished")?),
            None => None,
        };
        match (request.action, resync_obstacle(&table)) {
            (Action::Dismiss, _) => {
                self.cancel(
                    oid,
                    Fault::new(Code::Table, "an operator has dismissed it", "Nothing is left to do."),
                );
                descriptions.edit(oid, dismiss_staleness);
                self.ended.push((vec![request.id], Outcome::default()));
                return Ok(());
            }
            (_, Some(why)) => return Err(why),
            (Action::DeleteKeptRows, None) if section.removed_partitions != RemovedPartitions::Delete => {
                return Err("the running connector does not have `removed_partitions = \"delete\"`");
            }
            (Action::DeleteKeptRows, None) => {
                descriptions.edit(oid, |table| table.partitions.has_kept_rows = false)
            }
            (Action::Resync | Action::SkipBlocked, None) => {}
        }
        let resync = if request.has_condition {
            Resync { conditions: vec![request.id], ..Resync::new(StaleRows::None, false) }
        } else {
            Resync::new(StaleRows::All, true)
        };
        let resync =
            earlier.into_iter().fold(Resync { requests: vec![request.id], ..resync }, Resync::including);
        let snapshot = TableSnapshot::new(oid, table.name.clone(), Some(resync));
        tracing::info!("the {snapshot} starts, because an operator has asked for it");
        self.put(snapshot);
        Ok(())
    }

    /// Publishes the table's rows again, for a row of the signal table. `request` is the id of its stored condition, if it has
    /// one. As in Debezium, no key is deleted.
    pub fn start_signalled(
        &mut self,
        oid: u32,
        table: &TableDescription,
        request: Option<u64>,
    ) -> Result<(), &'static str> {
        resync_obstacle(table).map_or(Ok(()), Err)?;
        let earlier = match self.get(oid) {
            Some(entry) => Some(entry.snapshot.resync.clone().ok_or("its first snapshot is unfinished")?),
            None => None,
        };
        let rows = if request.is_some() { StaleRows::None } else { StaleRows::All };
        let ids = Vec::from_iter(request);
        let own =
            Resync { is_signalled: true, requests: ids.clone(), conditions: ids, ..Resync::new(rows, false) };
        let resync = earlier.into_iter().fold(own, Resync::including);
        let snapshot = TableSnapshot::new(oid, table.name.clone(), Some(resync));
        tracing::info!("the {snapshot} starts, because a signal has asked for it");
        self.put(snapshot);
        Ok(())
    }

    /// Ends the table's resync if a signal has started it.
    pub fn stop_signalled(&mut self, oid: u32) {
        let resync = self.get(oid).and_then(|entry| entry.snapshot.resync.as_ref());
        if resync.is_some_and(|resync| resync.deletes == Deletes::Unwanted && resync.is_signalled) {
            self.cancel(oid, Fault::new(Code::Table, "a signal has stopped it", "Nothing is left to do."));
        }
    }

    /// Records that the last row of `snapshot` is in the batch that takes the next observations.
    pub fn finish_rows(&mut self, mut snapshot: TableSnapshot, descriptions: &mut Descriptions) {
        let oid = snapshot.oid;
        tracing::info!("the {snapshot} has been read: {}", counted(snapshot.rows, "row"));
        descriptions.edit(oid, |table| repair_rows(table, snapshot.scope(), snapshot.began));
        self.failures.remove(&oid);
        match snapshot.resync.as_mut().filter(|resync| resync.deletes == Deletes::AfterRows) {
            Some(resync) => {
                resync.deletes = Deletes::Now;
                self.put(TableSnapshot { expected_rows: 0, ..snapshot.without_keys() });
            }
            None => self.end(oid, Vec::new(), None),
        }
    }

    /// Like [`Schedule::finish_rows`], for the last delete. The comparison began at `began`, and `notes` say
    /// which keys it has left.
    pub fn finish_deletes(
        &mut self,
        snapshot: &TableSnapshot,
        began: Lsn,
        (notes, remaining): (Vec<String>, Option<Staleness>),
        all: &mut Descriptions,
    ) {
        tracing::info!("the {snapshot} has deleted {}", counted(snapshot.deleted_keys(), "key"));
        all.edit(snapshot.oid, |table| {
            let was_stale = table.stale.is_some();
            repair_keys(table, began);
            if was_stale && table.stale.is_none() {
                table.stale = remaining;
            }
        });
        self.failures.remove(&snapshot.oid);
        self.end(snapshot.oid, notes, None);
    }

    /// Gives up a snapshot that needs a person. A first snapshot that cannot be published stops the connector, and this
    /// returns its fault. If a migration has only made the table unreadable, the table becomes stale instead.
    pub fn fail(&mut self, oid: u32, fault: Fault, descriptions: &mut Descriptions) -> Result<(), Fault> {
        let Some(snapshot) = self.get(oid).map(|entry| entry.snapshot.clone()) else { return Ok(()) };
        if snapshot.resync.is_none() {
            if fault.code != Code::Table {
                return Err(fault);
            }
            let staleness = Staleness::of_rows(snapshot.began, "its first snapshot could not be finished");
            descriptions.edit(oid, |table| table.mark_stale(staleness));
        }
        let is_harmless = snapshot.rows == 0 || snapshot.is_deleting() || fault.code == Code::PostgresDenied;
        self.abandon(oid, fault, is_harmless.then(|| Instant::now() + RETRY_DELAY), descriptions);
        Ok(())
    }

    /// Ends a snapshot that has failed. If the table is stale, its next resync waits for `retry_at` or for a migration.
    fn abandon(&mut self, oid: u32, fault: Fault, retry_at: Option<Instant>, descriptions: &Descriptions) {
        let fault = self.connector.complete_fix(fault.without_position());
        if let Some(table) = descriptions.get(oid) {
            if self.failures.get(&oid).is_none_or(|earlier| earlier.fault != fault) {
                tracing::warn!(
                    "the resync of {} has failed, and live changes are still being published: {fault} `{}` starts it again.",
                    table.name,
                    StaleTable::new(&self.connector, table, None).command
                );
            }
            if let Some(stale) = &table.stale {
                self.failures.insert(oid, Failure { fault: fault.clone(), since: stale.since, retry_at });
            }
        }
        self.end(oid, Vec::new(), Some(fault));
    }
}
