//! Finds the rows that a repair must publish: those of the outboxes that the topics lack, and those that wait
//! in the slot or in a backfill and that the stream will not bring.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::capture::{OutboxEncoder, check_topic_name, header};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, DeadLetter, Identifier, Lsn, Position};
use outfall_core::fault::Fault;
use outfall_core::text::{counted, quoted};

use super::diagnosis::Diagnosis;
use super::digests::{self, Digests};
use super::waiting_rows::{self, Route, WaitingRows};
use super::{Method, unfinished};
use crate::backfill::batches;
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::dead_letters;
use crate::kafka::{self, Consumer, Isolation};
use crate::ops::encodings::Encodings;
use crate::ops::pending::SlotBacklog;
use crate::ops::rows;
use crate::pipeline::Catalog;
use crate::postgres::{Session, schema};

/// Another producer's open transaction holds a reader up until it times out, by default after a minute.
const PATIENCE: Duration = Duration::from_secs(75);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Its conditions hold only inside the view.
pub struct Missing<'a> {
    pub waiting: WaitingRows<'a>,
    pub sources: Vec<MissingRows<'a>>,
    pub warnings: Vec<String>,
}

/// The missing rows of one outbox, or of one prefix of WAL messages.
pub struct MissingRows<'a> {
    pub source: usize,
    /// The condition that chooses among its waiting rows.
    pub rescue: String,
    /// The rows of its table that the topics lack, of which some may also wait, and its id column.
    pub from_table: Option<(Selection<'a>, &'a Identifier)>,
}

/// `view` must see the commits below `end`.
pub async fn find<'a>(
    connector: &'a Arc<Connector>,
    (session, survey): (&Session, &'a Catalog),
    (view, end): (&'a SnapshotSession, Lsn),
    (way, diagnosis): (&Method, &Diagnosis),
    stored: Option<&Checkpoint>,
) -> Result<Missing<'a>, Fault> {
    let slot = &connector.postgres.slot;
    let has_letters = schema::DEAD_LETTERS.are_usable(&view.session).await?;
    let waiting = WaitingRows::new(view).await?;
    let mut missing = Missing { waiting, sources: Vec::new(), warnings: Vec::new() };
    let mut comparison = Comparison {
        digests: Digests::new(view).await?,
        encodings: Encodings::new(connector)?,
        topics: BTreeSet::new(),
    };
    let mut keep = async |row: &DeadLetter, binding: &OutboxEncoder, route: Route| {
        if !diagnosis.sources.contains(&binding.source_index()) {
            return Ok(());
        }
        comparison.add_waiting(row, binding).await?;
        let stored = binding.raw_values(&row.values());
        missing.waiting.add(binding.source_index(), route, row, stored.each_ref().map(Option::as_deref)).await
    };
    if let (Some(stored), Method::FromTable(_)) = (stored, way) {
        let keep =
            async |row: &DeadLetter, binding: &OutboxEncoder| keep(row, binding, Route::TableOrRescue).await;
        unfinished::rows(connector, (session, survey), stored, keep).await?;
    }
    if let Some(start) = &diagnosis.waiting_after {
        let keep = async |row: &DeadLetter, binding: &OutboxEncoder| {
            let route = match (diagnosis.leave_stream.contains(&binding.source_index()), &row.cause) {
                (false, _) => Route::Stream,
                (true, None) => Route::Rescue,
                (true, Some(_)) => Route::TableOrRescue,
            };
            keep(row, binding, route).await
        };
        if let Some(lsn) =
            SlotBacklog::rows(connector, (session, survey), start, end, keep).await?.unread_from
        {
            missing.warnings.push(format!(
                "the slot cannot be read beyond {lsn}, so no later row can be rescued from it."
            ));
        }
    }
    missing.waiting.finish().await?;

    let chosen = way.chosen_rows();
    let tracked = survey.tracked();
    for &source in &diagnosis.sources {
        let Some(outbox) = connector.source(source).outbox() else { continue };
        let table = survey.tables.get(source).zip(chosen.as_ref());
        let conditions = [
            Some(waiting_rows::needs_rescue()),
            table.map(|(table, chosen)| waiting_rows::is_not_replaced(table, &outbox.id, chosen)),
            has_letters.then(|| waiting_rows::is_no_letter(slot, tracked[source].oid)),
        ];
        let rescue = Vec::from_iter(conditions.into_iter().flatten()).join(" AND ");
        let Some((table, chosen)) = table else {
            missing.sources.push(MissingRows { source, rescue, from_table: None });
            continue;
        };
        table.require_reading(&view.session)?;
        let mut condition = chosen.clone();
        if has_letters {
            // A row that is a dead letter, or that went out corrected, has been dealt with.
            let is_dealt_with = "l.published_as IS NULL OR l.original IS NOT NULL";
            condition += &format!(
                " AND NOT {}",
                dead_letters::store::has_letter(slot, table, &outbox.id, is_dealt_with)
            );
        }
        comparison.topics.extend(digests::topics(view, table, outbox, &condition, None).await?);
        let (selection, warning) =
            batches::selection(outbox, table, format!("{condition} AND {}", digests::lacking(table, outbox)));
        missing.sources.push(MissingRows { source, rescue, from_table: Some((selection, &outbox.id)) });
        missing.warnings.extend(warning);
    }

    if chosen.is_some() || !diagnosis.are_unpublished {
        missing.warnings.extend(comparison.read_topics(connector).await?);
    }
    let Comparison { mut digests, mut encodings, .. } = comparison;
    let is_encoded = !encodings.is_empty() || connector.outboxes.iter().any(|outbox| !outbox.is_verbatim());
    if let Some(chosen) = chosen.filter(|_| is_encoded) {
        add_variants(connector, survey, &view.twin().await?, &chosen, &mut encodings, &mut digests).await?;
    }
    digests.finish().await?;
    Ok(missing)
}

/// Gathers the digests of what the topics hold.
struct Comparison<'a> {
    digests: Digests<'a>,
    encodings: Encodings,
    topics: BTreeSet<String>,
}

impl Comparison<'_> {
    async fn add_waiting(&mut self, row: &DeadLetter, binding: &OutboxEncoder) -> Result<(), Fault> {
        let (cells, mut batch) = (row.values(), Batch::default());
        let written = binding.write(&cells, Position::default(), row.timestamp_ms, None, &mut batch);
        let Some(event) = written.ok().and_then(|()| batch.last_event()) else { return Ok(()) };
        self.topics.insert(String::from_utf8_lossy(event.topic()).into_owned());
        let (stored, variants) = (binding.raw_values(&cells), self.encodings.variants(event));
        for value in variants.iter().map(|it| Some(&it[..])).chain([event.value()]) {
            let record = [Some(event.topic()), event.header(header::ID), event.key(), value];
            self.digests.add_variant(stored.each_ref().map(Option::as_deref), record).await?;
        }
        Ok(())
    }

    /// Returns warnings.
    async fn read_topics(&mut self, connector: &Connector) -> Result<Vec<String>, Fault> {
        let Comparison { digests, encodings, topics } = self;
        let mut warnings = Vec::new();
        let (measurer, mut ranges) =
            (Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?, Vec::new());
        for topic in topics.iter().filter(|topic| check_topic_name(topic.as_bytes()).is_ok()) {
            let found = measurer.ranges(topic).await?;
            let policy = kafka::admin::topic_settings(&connector.kafka, topic)
                .await
                .remove("cleanup.policy")
                .unwrap_or_default();
            if found.iter().any(|range| range.start > 0) || policy.contains("compact") {
                warnings.push(format!(
                "retention or compaction may have removed records from the topic {}. Their rows would count as missing, \
                 and be published again. Leave them out with --where.",
                quoted(topic)
            ));
            }
            ranges.extend(found);
        }
        let mut scan = Consumer::connect(&connector.kafka, Isolation::Committed).await?.scan(ranges).await?;
        scan.stall_timeout = PATIENCE;
        let (mut count, mut logged_at) = (0, Instant::now());
        while let Some(mut record) = scan.next().await? {
            if record.header(header::REPLAY_ID).is_some() {
                continue;
            }
            encodings.decode(&mut record)?;
            digests
                .add([
                    Some(record.topic.as_bytes()),
                    record.header(header::ID),
                    record.key.as_deref(),
                    record.value.as_deref(),
                ])
                .await?;
            count += 1;
            if logged_at.elapsed() >= PROGRESS_INTERVAL {
                tracing::info!("read {} so far", counted(count, "record"));
                logged_at = Instant::now();
            }
        }
        Ok(warnings)
    }
}

/// Postgres cannot encode a row as its contract or its format would, so that is done here.
async fn add_variants(
    connector: &Connector,
    survey: &Catalog,
    view: &SnapshotSession,
    condition: &str,
    encodings: &mut Encodings,
    digests: &mut Digests<'_>,
) -> Result<(), Fault> {
    for outbox in survey.tables.iter().enumerate() {
        let is_verbatim = connector.outboxes[outbox.0].is_verbatim();
        let each = async |row: rows::Visit<'_>| {
            let Some(event) = row.event else { return Ok(()) };
            let (stored, variants) = (row.binding.raw_values(row.cells), encodings.variants(event));
            for value in
                variants.iter().map(|it| Some(&it[..])).chain((!is_verbatim).then_some(event.value()))
            {
                let record = [Some(event.topic()), event.header(header::ID), event.key(), value];
                digests.add_variant(stored.each_ref().map(Option::as_deref), record).await?;
            }
            Ok(())
        };
        rows::visit(connector, view, outbox, condition.to_owned(), each).await?;
    }
    Ok(())
}
