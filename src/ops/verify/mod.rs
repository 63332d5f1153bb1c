//! `outfall verify`: compares the outboxes with the topics, beside a running connector or without one.
//!
//! The order of its looks is what makes it exact under live traffic:
//!
//! 1. The topics' ends. A record before them was published before the snapshot, so its row should be in it.
//! 2. A snapshot of the tables.
//! 3. A copy of the slot. A row of the snapshot is either still in it, or has been dealt with.
//! 4. The rows that are still to be backfilled, and the dead letters.
//! 5. The topics, up to their ends as they are now. All that had been dealt with is in them.
//!
//! Nothing is written to either server. What is known about each id is spilt to temporary files.

pub mod command;
mod evidence;
mod spill;
mod tally;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use evidence::Evidence;
use outfall_core::capture::header;
use outfall_core::checkpoint::{Checkpoint, Publication};
use outfall_core::delivery::StartPlan;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::counted;
use serde::Serialize;
use tally::Verdict;

use super::encodings::Encodings;
use super::pending::{SlotBacklog, lenient};
use super::{rows, user_condition};
use crate::backfill::batches::Batches;
use crate::backfill::work_table::{self, SnapshotSession};
use crate::config::Connector;
use crate::dead_letters::store;
use crate::dead_letters::store::admin::{Choice, Detail, Stage};
use crate::kafka::{self, Consumer, Isolation, Range};
use crate::pipeline::Catalog;
use crate::pipeline::topics::readable_topics;
use crate::postgres::catalog::slot;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Replication, Session, schema};

/// Another producer's open transaction holds a reader up until it times out, by default after a minute.
const PATIENCE: Duration = Duration::from_secs(75);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize)]
pub struct Report {
    pub connector: String,
    pub passed: bool,
    pub counts: BTreeMap<Verdict, u64>,
    /// For each verdict that does not pass, as many as were asked for.
    pub ids: BTreeMap<Verdict, Vec<String>>,
    pub notes: Vec<String>,
}

struct Verification<'a> {
    connector: &'a Arc<Connector>,
    session: Session,
    survey: Catalog,
    checkpoint: Checkpoint,
    evidence: Evidence,
    encodings: Encodings,
    logged_at: Instant,
}

pub async fn verify(
    connector: &Arc<Connector>,
    condition: Option<&str>,
    max_ids: usize,
) -> Result<Report, Fault> {
    connector.require_outbox("verify")?;
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let (survey, (_, identity)) =
        (Catalog::validated(&session, connector).await?, Replication::connect(&session).await?);
    let slot = slot::read(&session, &connector.postgres).await?;
    let (facts, plan) = survey.forecast(&session, connector, &identity, slot.as_ref()).await?;
    let mut notes = Vec::from_iter(
        plan.as_ref().err().map(|fault| format!("The connector is stopped, because {}.", fault.cause)),
    );
    if connector.sources().count() > connector.outboxes.len() {
        notes.push("Only outbox tables are verified, and no [[table]] or [[messages]] section.".into());
    }
    if matches!(plan, Ok(StartPlan::Fresh { .. })) {
        return Err(Fault::new(
            Code::PostgresSetup,
            "the connector has never run, so there is nothing to verify",
            "Start it first.",
        ));
    }
    let blank = || {
        Checkpoint::first(
            facts.wal_end,
            facts.source.clone(),
            Publication { name: String::new(), oid: 0 },
            Vec::new(),
        )
    };
    let checkpoint = facts.checkpoint.clone().unwrap_or_else(blank);
    let mut work = Verification {
        connector,
        session,
        survey,
        checkpoint,
        evidence: Evidence::new(connector)?,
        encodings: Encodings::new(connector)?,
        logged_at: Instant::now(),
    };

    let earlier = work.ranges().await?;
    let view = SnapshotSession::open(work.session.connect_again().await?, None).await?;
    if slot.is_some_and(|state| state.slot.invalidated.is_none())
        && !plan.as_ref().is_err_and(|fault| fault.code == Code::PublicationLost)
    {
        work.excuse_pending(plan.is_ok()).await?;
    }
    work.excuse_backfill(&view).await?;
    work.excuse_letters().await?;
    let expired = work.read_topics(&earlier).await?;
    work.read_tables(&view, &user_condition(condition), &expired).await?;
    let (counts, ids) = tokio::task::block_in_place(|| work.evidence.judge(condition.is_some(), max_ids))?;

    if counts[&Verdict::Unverifiable] > 0 {
        notes.push("An id is unverifiable if its row has been deleted or its record may have expired. Use --where to look at rows that both sides still have.".into());
    }
    if counts[&Verdict::Missing] > 0
        && work.checkpoint.tables.iter().any(|table| table.unpublished_below.is_some())
    {
        notes.push("Rows that `backfill = false` or an accepted gap left out count as missing. Leave them out with --where.".into());
    }
    if counts[&Verdict::Missing] > 0 && counts[&Verdict::OnItsWay] > 0 {
        notes.push("A bad row that stops the connector is missing, and the rows behind it are on their way. `outfall status` tells.".into());
    }
    let passed = counts.iter().all(|(verdict, count)| verdict.passes() || *count == 0);
    Ok(Report { connector: connector.name.clone(), passed, counts, ids, notes })
}

impl Verification<'_> {
    /// Of the outboxes' topics.
    async fn ranges(&self) -> Result<Vec<Range>, Fault> {
        let (connector, mut ranges) = (self.connector, Vec::new());
        let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
        let tables = connector.tables.iter().zip(&self.survey.captured);
        let others =
            Vec::from_iter(tables.filter_map(|(captured, table)| captured.topic_of(&table.name).ok()));
        for (topic, _) in
            readable_topics(connector, &consumer, &Vec::from_iter(self.checkpoint.partitions.keys())).await?
        {
            let is_outboxs = connector.outboxes.iter().any(|outbox| outbox.topic_template().matches(&topic));
            if !others.contains(&topic)
                && (is_outboxs || !connector.sources().any(|feed| feed.topics().matches(&topic)))
            {
                ranges.extend(consumer.ranges(&topic).await?);
            }
        }
        Ok(ranges)
    }

    fn show_progress(&mut self, count: u64, noun: &str) {
        if self.logged_at.elapsed() >= PROGRESS_INTERVAL {
            tracing::info!("read {} so far", counted(count, noun));
            self.logged_at = Instant::now();
        }
    }

    async fn excuse_pending(&mut self, is_sound: bool) -> Result<(), Fault> {
        let pending = SlotBacklog::open(self.connector, &self.session).await?;
        // The checkpoint was read before the copy was made, so either may be the further.
        let mut start = self.checkpoint.clone();
        if start.lsn < pending.slot_lsn || !is_sound {
            (start.lsn, start.cursor, start.last_transaction) = (pending.slot_lsn, None, None);
        }
        let excuse = |outbox, id: Option<&[u8]>| self.evidence.excuse(outbox, id, Verdict::OnItsWay);
        pending.read(self.connector, &self.session, &start, excuse).await
    }

    async fn excuse_backfill(&mut self, view: &SnapshotSession) -> Result<(), Fault> {
        let (checkpoint, mut done) = (&self.checkpoint, self.checkpoint.backfill.done);
        for part in
            checkpoint.backfill.parts.iter().filter(|part| part.last_number > checkpoint.backfill.done)
        {
            let Some(outbox) = self.survey.tables.iter().position(|table| table.oid == part.table_oid) else {
                continue;
            };
            let rows = work_table::rows(
                &view.session,
                &self.connector.postgres.slot,
                part,
                done,
                Connector::MAX_DEAD_LETTER_ROW_BYTES,
            )
            .await?;
            let (mut batches, mut sieve) = (
                Batches::new(self.connector, Some(outbox), None, part, checkpoint, done, rows)?,
                lenient(self.connector),
            );
            while let Some(batch) = batches.next(&mut sieve).await? {
                batch.events().try_for_each(|event| {
                    self.evidence.excuse(outbox, event.header(header::ID), Verdict::OnItsWay)
                })?;
                sieve.letters.drain(..).try_for_each(|letter| {
                    self.evidence.excuse(outbox, letter.id.as_deref(), Verdict::OnItsWay)
                })?;
            }
            done = part.last_number;
        }
        Ok(())
    }

    async fn excuse_letters(&mut self) -> Result<(), Fault> {
        let mut after = String::new();
        while self.checkpoint.letter_writes.is_some()
            && schema::DEAD_LETTERS.are_usable(&self.session).await?
        {
            let page = store::admin::page(
                &self.session,
                &self.connector.postgres.slot,
                &Choice::All,
                &after,
                Detail::History,
            )
            .await?;
            let Some(last) = page.last() else { break };
            after = last.letter.position.clone();
            for store::admin::StoredLetter { letter, stage, is_corrected, .. } in &page {
                let verdicts: &[Verdict] = match (stage, is_corrected) {
                    (Stage::Waiting { .. }, _) => &[Verdict::Held],
                    (Stage::Discarded, _) => &[Verdict::Discarded],
                    (Stage::Leaving, true) => &[Verdict::OnItsWay, Verdict::Corrected],
                    (Stage::Leaving, false) => &[Verdict::OnItsWay],
                    (Stage::Published, true) => &[Verdict::Corrected],
                    (Stage::Published, false) => &[],
                };
                let is_its =
                    |table: &Table| table.oid == letter.shape.oid || table.name == letter.shape.table;
                let Some(outbox) = self.survey.tables.iter().position(is_its) else { continue };
                verdicts
                    .iter()
                    .try_for_each(|verdict| self.evidence.excuse(outbox, letter.id.as_deref(), *verdict))?;
            }
        }
        Ok(())
    }

    /// Returns, by topic, the partitions that may have lost records.
    async fn read_topics(&mut self, earlier: &[Range]) -> Result<HashMap<Vec<u8>, BTreeSet<i32>>, Fault> {
        let (now, mut expired, mut compacted) =
            (self.ranges().await?, HashMap::<_, BTreeSet<_>>::new(), false);
        for range in &now {
            if range.partition == 0 {
                compacted = kafka::admin::topic_settings(&self.connector.kafka, &range.topic)
                    .await
                    .get("cleanup.policy")
                    .is_some_and(|policy| policy.contains("compact"));
            }
            if compacted || range.start > 0 {
                expired.entry(range.topic.clone().into_bytes()).or_default().insert(range.partition);
            }
        }
        let ends: HashMap<_, _> =
            earlier.iter().map(|range| ((&*range.topic, range.partition), range.end)).collect();
        let (mut scan, mut count) =
            (Consumer::connect(&self.connector.kafka, Isolation::Committed).await?.scan(now).await?, 0);
        scan.stall_timeout = PATIENCE;
        while let Some(mut record) = scan.next().await? {
            if record.header(header::REPLAY_ID).is_none() {
                self.encodings.decode(&mut record)?;
                self.evidence.record(
                    &record,
                    ends.get(&(&*record.topic, record.partition)).is_none_or(|end| record.offset >= *end),
                )?;
            }
            count += 1;
            self.show_progress(count, "record");
        }
        Ok(expired)
    }

    async fn read_tables(
        &mut self,
        view: &SnapshotSession,
        condition: &str,
        expired: &HashMap<Vec<u8>, BTreeSet<i32>>,
    ) -> Result<(), Fault> {
        let (checkpoint, mut count) = (self.checkpoint.clone(), 0);
        let may_have_expired = |topic: &[u8], key: Option<&[u8]>| {
            expired.get(topic).is_some_and(|partitions| {
                let pinned = checkpoint.partitions.get(&*String::from_utf8_lossy(topic));
                key.zip(pinned)
                    .is_none_or(|(key, pinned)| partitions.contains(&kafka::partition(key, *pinned)))
            })
        };
        for (outbox, table) in self.survey.tables.clone().iter().enumerate() {
            let connector = self.connector;
            let each = async |row: rows::Visit<'_>| {
                count += 1;
                self.show_progress(count, "row");
                let Some(event) = row.event else {
                    return self.evidence.bad_row(outbox, row.binding.id(row.cells));
                };
                self.evidence.row(
                    event,
                    &self.encodings.variants(event),
                    may_have_expired(event.topic(), event.key()),
                )
            };
            rows::visit(connector, view, (outbox, table), condition.to_owned(), each).await?;
        }
        Ok(())
    }
}
