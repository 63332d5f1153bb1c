//! Reads everything that `outfall verify` compares for the outboxes. It publishes and stores nothing.
//!
//! The order of the reads makes the result exact under live traffic:
//!
//! 1. The end offsets of the topics. A record before them was published before the snapshot of step 2, so its
//!    row should be in that snapshot.
//! 2. A snapshot of the tables.
//! 3. A copy of the slot. Each row of the snapshot is either still in the slot, or has been handled.
//! 4. The rows that a backfill has yet to publish, and the dead letters.
//! 5. The topics, up to their current ends. They hold every other row that had been handled.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use outfall_core::capture::OldRows;
use outfall_core::capture::header;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Code, Fault};

use super::fact_collector::{FactCollector, Findings};
use super::scope::Scope;
use super::verdict::Verdict;
use crate::backfill::batches::Batches;
use crate::backfill::work_table::{self, SnapshotSession};
use crate::config::Connector;
use crate::dead_letters::store;
use crate::dead_letters::store::admin::{Choice, Detail, Stage, StoredDeadLetter};
use crate::kafka::{self, Consumer, Isolation, Range};
use crate::ops::inspection::Database;
use crate::ops::schema_variants::SchemaVariants;
use crate::ops::slot_backlog::lenient_filter;
use crate::ops::{SCAN_STALL_TIMEOUT, outbox_rows, outbox_sql, own_topics, user_condition};
use crate::pipeline::topics::readable_topics;
use crate::postgres::catalog::table::Table;
use crate::postgres::schema;
use crate::support::progress::Progress;

/// For each topic, the partitions from which retention or compaction may have removed records.
type ExpiredPartitions = HashMap<Vec<u8>, BTreeSet<i32>>;

struct Verification<'a> {
    database: Database<'a>,
    checkpoint: &'a Checkpoint,
    outboxes: &'a [usize],
    facts: FactCollector,
    variants: SchemaVariants,
}

/// Verifies the outboxes that have these indexes, which are one or all.
pub async fn verify(scope: &Scope<'_>, outboxes: &[usize]) -> Result<Findings, Fault> {
    let Scope { database, checkpoint, condition, max_ids, .. } = *scope;
    let mut verification = Verification {
        database,
        checkpoint,
        outboxes,
        facts: FactCollector::new(database.connector)?,
        variants: SchemaVariants::new(database.connector)?,
    };
    let ranges_before_snapshot = verification.outbox_ranges().await?;
    let snapshot = SnapshotSession::open(database.session.connect_again().await?, None).await?;
    verification.read_slot(scope).await?;
    verification.read_backfill(&snapshot).await?;
    verification.read_dead_letters().await?;
    let expired = verification.read_topics(&snapshot, &ranges_before_snapshot).await?;
    verification.read_tables(&snapshot, &user_condition(condition), &expired).await?;
    let only_outbox =
        outboxes.first().copied().filter(|_| outboxes.len() < database.connector.outboxes.len());
    tokio::task::block_in_place(|| verification.facts.judge(only_outbox, condition.is_some(), max_ids))
}

/// Returns notes that help to interpret the counts.
pub fn explain(
    connector: &Connector,
    checkpoint: &Checkpoint,
    counts: &BTreeMap<Verdict, u64>,
) -> Vec<&'static str> {
    let has = |verdict| counts[&verdict] > 0;
    let mut notes = Vec::new();
    if has(Verdict::Unverifiable) {
        notes.push(
            "An id is unverifiable if its row has been deleted or its record may have expired. \
             Use --where to look at rows that both sides still have.",
        );
    }
    let has_left_out_rows = checkpoint.tables.iter().any(|table| table.unpublished_below.is_some())
        || connector
            .outboxes
            .iter()
            .any(|it| it.backfill_where.is_some() || it.old_rows == OldRows::PublishOnly);
    if has(Verdict::Repeated)
        && connector.outboxes.iter().any(|it| it.old_rows == OldRows::PublishAtEveryStart)
    {
        notes.push("`backfill = \"every-start\"` repeats an outbox's rows at each start.");
    }
    if has(Verdict::Missing) && has_left_out_rows {
        notes.push(
            "Rows that `backfill`, `backfill_where` or an accepted gap left out count as missing. Leave them out with --where.",
        );
    }
    if has(Verdict::Missing) && has(Verdict::OnItsWay) {
        notes.push(
            "A bad row that stops the connector is missing, and the rows behind it are on their way. \
             `outfall status` shows whether the connector has stopped.",
        );
    }
    notes
}

impl Verification<'_> {
    /// Returns the current offset range of each partition of the outboxes' topics.
    async fn outbox_ranges(&self) -> Result<Vec<Range>, Fault> {
        let Database { connector, catalog, .. } = self.database;
        let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
        let tables = connector.tables.iter().zip(&catalog.ordinary_tables);
        let table_topics = Vec::from_iter(
            tables.filter_map(|(table_config, table)| table_config.topic_of(&table.name).ok()),
        );
        let pinned_topics = Vec::from_iter(self.checkpoint.partitions.keys());
        let mut ranges = Vec::new();
        for (topic, _) in readable_topics(connector, &consumer, &pinned_topics).await? {
            let matches_outbox =
                connector.outboxes.iter().any(|outbox| outbox.topic_template().matches(&topic));
            // A topic that matches no source was written under an earlier file, and may hold an outbox's events.
            let matches_any_source = connector.sources().any(|source| source.topics().matches(&topic));
            let is_side_topic = connector.side_topics().any(|side_topic| side_topic.matches(&topic));
            if !table_topics.contains(&topic) && !is_side_topic && (matches_outbox || !matches_any_source) {
                ranges.extend(consumer.ranges(&topic).await?);
            }
        }
        Ok(ranges)
    }

    /// Notes the rows that are still in the slot.
    async fn read_slot(&mut self, scope: &Scope<'_>) -> Result<(), Fault> {
        let Database { connector, session, .. } = self.database;
        let Some((backlog, start)) = scope.copy_slot().await? else { return Ok(()) };
        let excuse = |outbox, id: Option<&[u8]>| self.facts.add_excuse(outbox, id, Verdict::OnItsWay);
        backlog.event_ids(connector, session, &start, excuse).await
    }

    /// Notes the rows that a backfill has copied and not yet published.
    async fn read_backfill(&mut self, snapshot: &SnapshotSession) -> Result<(), Fault> {
        let Database { connector, catalog, .. } = self.database;
        let backfill = &self.checkpoint.backfill;
        let max_bytes = Connector::MAX_DEAD_LETTER_ROW_BYTES;
        let mut done = backfill.done;
        for part in backfill.parts.iter().filter(|part| part.last_number > backfill.done) {
            let Some(outbox) = catalog.outbox_tables.iter().position(|table| table.oid == part.table_oid)
            else {
                continue;
            };
            let rows =
                work_table::rows(&snapshot.session, &connector.postgres.slot, part, done, max_bytes).await?;
            let mut batches = Batches::new(connector, Some(outbox), None, part, self.checkpoint, done, rows)?;
            let mut filter = lenient_filter(connector);
            while let Some(batch) = batches.next(&mut filter).await? {
                for event in batch.events() {
                    self.facts.add_excuse(outbox, event.header(header::ID), Verdict::OnItsWay)?;
                }
                for bad_row in filter.new_dead_letters.drain(..) {
                    self.facts.add_excuse(outbox, bad_row.id.as_deref(), Verdict::OnItsWay)?;
                }
            }
            done = part.last_number;
        }
        Ok(())
    }

    async fn read_dead_letters(&mut self) -> Result<(), Fault> {
        let Database { connector, session, catalog } = self.database;
        let slot = &connector.postgres.slot;
        let mut after = String::new();
        while self.checkpoint.dead_letter_writes.is_some() && schema::DEAD_LETTERS.are_usable(session).await?
        {
            let page = store::admin::page(session, slot, &Choice::All, &after, Detail::History).await?;
            let Some(last) = page.last() else { break };
            after = last.letter.position.clone();
            for stored in &page {
                let shape = &stored.letter.shape;
                let is_its_table = |table: &Table| table.oid == shape.oid || table.name == shape.table;
                let Some(outbox) = catalog.outbox_tables.iter().position(is_its_table) else { continue };
                for verdict in excuses_of(stored) {
                    self.facts.add_excuse(outbox, stored.letter.id.as_deref(), *verdict)?;
                }
            }
        }
        Ok(())
    }

    /// Removes the topics that match an outbox's pattern, but that only other connectors write to. A topic is this
    /// connector's if it has published to it, or if one of its rows belongs there.
    async fn drop_others_topics(
        &self,
        snapshot: &SnapshotSession,
        ranges: &mut Vec<Range>,
    ) -> Result<(), Fault> {
        let Database { connector, catalog, .. } = self.database;
        let mut others = BTreeSet::from_iter(ranges.iter().map(|range| range.topic.clone()));
        others.retain(|topic| !own_topics::is_own(connector, Some(self.checkpoint), topic));
        for (table, outbox) in catalog.outbox_tables.iter().zip(&connector.outboxes) {
            if others.is_empty() {
                break;
            }
            table.require_reading(&snapshot.session)?;
            match outbox_sql::topics(snapshot, table, outbox, "true", None).await {
                Ok(topics) => others.retain(|topic| !topics.contains(topic)),
                // There are too many topics to list.
                Err(fault) if fault.code == Code::Topic => others.clear(),
                Err(fault) => return Err(fault),
            }
        }
        ranges.retain(|range| !others.contains(&range.topic));
        Ok(())
    }

    async fn read_topics(
        &mut self,
        snapshot: &SnapshotSession,
        ranges_before_snapshot: &[Range],
    ) -> Result<ExpiredPartitions, Fault> {
        let settings = &self.database.connector.kafka;
        let mut ranges = self.outbox_ranges().await?;
        self.drop_others_topics(snapshot, &mut ranges).await?;
        let mut expired = ExpiredPartitions::new();
        let mut is_compacted = false;
        for range in &ranges {
            // Each topic's partitions come together, starting with partition 0.
            if range.partition == 0 {
                let topic_settings = kafka::admin::topic_settings(settings, &range.topic).await;
                is_compacted =
                    topic_settings.get("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
            }
            if is_compacted || range.start > 0 {
                expired.entry(range.topic.clone().into_bytes()).or_default().insert(range.partition);
            }
        }
        let earlier_ends: HashMap<_, _> = ranges_before_snapshot
            .iter()
            .map(|range| ((&*range.topic, range.partition), range.end))
            .collect();
        let mut progress = Progress::new("read", "record").up_to(Range::total_size(&ranges));
        let mut scan = Consumer::connect(settings, Isolation::Committed).await?.scan(ranges).await?;
        scan.stall_timeout = SCAN_STALL_TIMEOUT;
        while let Some(mut record) = scan.next().await? {
            if record.header(header::REPLAY_ID).is_none() {
                self.variants.decode(&mut record)?;
                let earlier_end = earlier_ends.get(&(&*record.topic, record.partition));
                let is_new = earlier_end.is_none_or(|end| record.offset >= *end);
                self.facts.add_record(&record, is_new)?;
            }
            progress.increment();
        }
        Ok(expired)
    }

    async fn read_tables(
        &mut self,
        snapshot: &SnapshotSession,
        condition: &str,
        expired: &ExpiredPartitions,
    ) -> Result<(), Fault> {
        let Database { connector, catalog, .. } = self.database;
        let pinned_counts = &self.checkpoint.partitions;
        let may_have_expired = |topic: &[u8], key: Option<&[u8]>| {
            let Some(partitions) = expired.get(topic) else { return false };
            match (key, pinned_counts.get(&*String::from_utf8_lossy(topic))) {
                (Some(key), Some(count)) => partitions.contains(&kafka::partition(key, *count)),
                // The record could have been in any partition.
                _ => true,
            }
        };
        let mut progress = Progress::new("read", "row");
        // An outbox that was not chosen is read too, because its records can have the same ids.
        for (outbox, table) in catalog.outbox_tables.iter().enumerate() {
            let condition = if self.outboxes.contains(&outbox) { condition } else { "true" };
            let add = async |row: outbox_rows::OutboxRow<'_>| {
                progress.increment();
                let Some(event) = row.event else {
                    return self.facts.add_bad_row(outbox, row.encoder.id(row.cells));
                };
                let variants = self.variants.of_row(event);
                self.facts.add_row(event, &variants, may_have_expired(event.topic(), event.key()))
            };
            outbox_rows::visit(connector, snapshot, (outbox, table), condition.to_owned(), add).await?;
        }
        Ok(())
    }
}

/// Returns the reasons why a dead letter's row may have no equal record.
fn excuses_of(stored: &StoredDeadLetter) -> &'static [Verdict] {
    match (&stored.stage, stored.is_corrected) {
        (Stage::Waiting { .. }, _) => &[Verdict::Held],
        (Stage::Discarded, _) => &[Verdict::Discarded],
        (Stage::Publishing, true) => &[Verdict::OnItsWay, Verdict::Corrected],
        (Stage::Publishing, false) => &[Verdict::OnItsWay],
        (Stage::Published, true) => &[Verdict::Corrected],
        (Stage::Published, false) => &[],
    }
}
