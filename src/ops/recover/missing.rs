//! Finds the rows that a repair must publish. There are two kinds: the outboxes' rows that the topics lack, and
//! the rows that wait in the slot or in a backfill and that the stream will not bring.

use std::collections::BTreeSet;

use outfall_core::capture::{OutboxEncoder, check_topic_name, header};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, DeadLetter, Event, Lsn, Position};
use outfall_core::fault::Fault;
use outfall_core::text::quoted;

use super::diagnosis::Diagnosis;
use super::digests::{self, Digests, Fields};
use super::method::Method;
use super::unfinished_backfill;
use super::waiting_rows::{self, MissingRows, Route, TableRows, WaitingRows};
use crate::backfill::batches;
use crate::backfill::work_table::SnapshotSession;
use crate::config::Connector;
use crate::dead_letters;
use crate::kafka::{self, Consumer, Isolation};
use crate::ops::inspection::Database;
use crate::ops::schema_variants::SchemaVariants;
use crate::ops::slot_backlog::{SlotBacklog, Stretch};
use crate::ops::{SCAN_STALL_TIMEOUT, outbox_rows, outbox_sql};
use crate::postgres::schema;
use crate::support::progress::Progress;

/// Where to look for missing rows, and for which repair.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub database: Database<'a>,
    /// It must see every commit below `end`.
    pub snapshot: &'a SnapshotSession,
    /// How far the slot is read.
    pub end: Lsn,
    pub method: &'a Method,
    pub diagnosis: &'a Diagnosis,
    pub stored: Option<&'a Checkpoint>,
}

/// The result of a search. Its SQL conditions use temporary tables, so they work only in the search's snapshot.
pub struct Missing<'a> {
    pub waiting: WaitingRows<'a>,
    pub sources: Vec<MissingRows<'a>>,
    pub warnings: Vec<String>,
}

pub async fn find(search: Search<'_>) -> Result<Missing<'_>, Fault> {
    let Search { database, snapshot, method, diagnosis, .. } = search;
    let connector = database.connector;
    let mut finder = Finder {
        search,
        has_dead_letters: schema::DEAD_LETTERS.are_usable(&snapshot.session).await?,
        waiting: WaitingRows::new(snapshot).await?,
        digests: Digests::new(snapshot).await?,
        variants: SchemaVariants::new(connector)?,
        topics: BTreeSet::new(),
        warnings: Vec::new(),
    };
    finder.read_waiting_rows().await?;
    let mut sources = Vec::new();
    for &source in &diagnosis.sources {
        sources.extend(finder.select_rows(source).await?);
    }
    if method.reads_tables() || !diagnosis.waiting_rows_are_unpublished {
        finder.read_topics(connector).await?;
    }
    let is_encoded =
        finder.variants.has_schemas() || connector.outboxes.iter().any(|outbox| !outbox.is_verbatim());
    if is_encoded && let Some(condition) = method.row_condition() {
        finder.add_encoded_rows(&condition).await?;
    }
    finder.digests.finish().await?;
    Ok(Missing { waiting: finder.waiting, sources, warnings: finder.warnings })
}

/// A search in progress.
struct Finder<'a> {
    search: Search<'a>,
    has_dead_letters: bool,
    waiting: WaitingRows<'a>,
    digests: Digests<'a>,
    variants: SchemaVariants,
    /// The topics in which the rows so far belong. Only these are read.
    topics: BTreeSet<String>,
    warnings: Vec<String>,
}

impl<'a> Finder<'a> {
    /// Copies the rows of an unfinished backfill, and then those in the slot, which is the order of their events.
    async fn read_waiting_rows(&mut self) -> Result<(), Fault> {
        let Search { database, end, method, diagnosis, stored, .. } = self.search;
        if method.reads_tables()
            && let Some(stored) = stored
        {
            let add = async |row: &DeadLetter, encoder: &OutboxEncoder| {
                self.add_waiting_row(row, encoder, Route::TableOrRescue).await
            };
            unfinished_backfill::rows(database, stored, add).await?;
        }
        if let Some(after) = &diagnosis.waiting_after {
            let add = async |row: &DeadLetter, encoder: &OutboxEncoder| {
                let route = if !diagnosis.skipped_in_stream.contains(&encoder.source_index()) {
                    Route::Stream
                } else if row.cause.is_none() {
                    Route::Rescue
                } else {
                    Route::TableOrRescue
                };
                self.add_waiting_row(row, encoder, route).await
            };
            let unread = SlotBacklog::rows(database, Stretch { after, end }, add).await?;
            if let Some(lsn) = unread.from_lsn {
                self.warnings.push(format!(
                    "the slot cannot be read beyond {lsn}, so no later row can be rescued from it."
                ));
            }
        }
        self.waiting.finish().await
    }

    async fn add_waiting_row(
        &mut self,
        row: &DeadLetter,
        encoder: &OutboxEncoder,
        route: Route,
    ) -> Result<(), Fault> {
        let source = encoder.source_index();
        if !self.search.diagnosis.sources.contains(&source) {
            return Ok(());
        }
        let cells = row.values();
        let raw_values = encoder.raw_values(&cells);
        let row_fields = raw_values.each_ref().map(Option::as_deref);
        let mut batch = Batch::default();
        if let Ok(Ok(())) = encoder.write(&cells, Position::default(), row.timestamp_ms, None, &mut batch)
            && let Some(event) = batch.last_event()
        {
            self.topics.insert(String::from_utf8_lossy(event.topic()).into_owned());
            self.add_schema_variants(row_fields, event).await?;
            self.digests.add_variant(row_fields, record_fields(event, event.value())).await?;
        }
        self.waiting.add(source, route, row, row_fields).await
    }

    async fn add_schema_variants(&mut self, row_fields: Fields<'_>, event: Event<'_>) -> Result<(), Fault> {
        for value in self.variants.of_row(event) {
            self.digests.add_variant(row_fields, record_fields(event, Some(&value))).await?;
        }
        Ok(())
    }

    /// Builds the SQL that selects a source's missing rows. Returns `None` for an ordinary table.
    async fn select_rows(&mut self, source: usize) -> Result<Option<MissingRows<'a>>, Fault> {
        let Search { database: Database { connector, catalog, .. }, snapshot, method, .. } = self.search;
        let slot = &connector.postgres.slot;
        let Some(outbox) = connector.source(source).outbox() else { return Ok(None) };
        // This is `None` for WAL messages, and for a method that reads no tables.
        let table_and_condition = catalog.outbox_tables.get(source).zip(method.row_condition());
        let table_and_condition = table_and_condition
            .map(|(table, condition)| (table, outbox_sql::admitted_rows(table, outbox, condition)));

        let mut rescue_conditions = vec![waiting_rows::needs_rescue()];
        if let Some((table, condition)) = &table_and_condition {
            rescue_conditions.push(waiting_rows::is_not_replaced(table, &outbox.id, condition));
        }
        if self.has_dead_letters {
            rescue_conditions
                .push(waiting_rows::is_not_dead_letter(slot, catalog.tracked_sources()[source].oid));
        }
        let rescue_condition = rescue_conditions.join(" AND ");
        let Some((table, mut condition)) = table_and_condition else {
            return Ok(Some(MissingRows { source, rescue_condition, from_table: None }));
        };

        table.require_reading(&snapshot.session)?;
        if self.has_dead_letters {
            // A row is not missing if it is a dead letter, or if it was published with a correction.
            let is_handled = "l.published_as IS NULL OR l.original IS NOT NULL";
            let has_dead_letter =
                dead_letters::store::has_dead_letter_sql(slot, table, &outbox.id, is_handled);
            condition += &format!(" AND NOT {has_dead_letter}");
        }
        self.topics.extend(outbox_sql::topics(snapshot, table, outbox, &condition, None).await?);
        let is_missing = format!("{condition} AND {}", digests::is_unpublished(table, outbox));
        let (selection, warning) = batches::selection(outbox, table, is_missing);
        self.warnings.extend(warning);
        let from_table = Some(TableRows { selection, id_column: &outbox.id });
        Ok(Some(MissingRows { source, rescue_condition, from_table }))
    }

    /// Stores a digest of every committed record in the topics, except replays.
    async fn read_topics(&mut self, connector: &Connector) -> Result<(), Fault> {
        let metadata_client = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
        let mut all_ranges = Vec::new();
        for topic in self.topics.iter().filter(|topic| check_topic_name(topic.as_bytes()).is_ok()) {
            let ranges = metadata_client.ranges(topic).await?;
            let topic_settings = kafka::admin::topic_settings(&connector.kafka, topic).await;
            let is_compacted =
                topic_settings.get("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
            if is_compacted || ranges.iter().any(|range| range.start > 0) {
                self.warnings.push(format!(
                    "retention or compaction may have removed records from the topic {}. Their rows would count as \
                     missing, and be published again. Leave them out with --where.",
                    quoted(topic)
                ));
            }
            all_ranges.extend(ranges);
        }
        let mut progress =
            Progress::new("read", "record").up_to(crate::kafka::Range::total_size(&all_ranges));
        let mut scan =
            Consumer::connect(&connector.kafka, Isolation::Committed).await?.scan(all_ranges).await?;
        scan.stall_timeout = SCAN_STALL_TIMEOUT;
        while let Some(mut record) = scan.next().await? {
            if record.header(header::REPLAY_ID).is_some() {
                continue;
            }
            self.variants.decode(&mut record)?;
            let topic = Some(record.topic.as_bytes());
            let fields = [topic, record.header(header::ID), record.key.as_deref(), record.value.as_deref()];
            self.digests.add(fields).await?;
            progress.increment();
        }
        Ok(())
    }

    /// Stores the digests of the records that the outboxes' rows become. Postgres cannot work these out,
    /// because it cannot encode a row as a contract or a record format does, and it fails on text that is not JSON.
    async fn add_encoded_rows(&mut self, condition: &str) -> Result<(), Fault> {
        let Database { connector, catalog, .. } = self.search.database;
        // The rows arrive over a second connection, because the digests are written over the first.
        let row_reader = self.search.snapshot.open_another().await?;
        for (outbox, table) in catalog.outbox_tables.iter().enumerate() {
            let is_verbatim = connector.outboxes[outbox].is_verbatim();
            let add = async |row: outbox_rows::OutboxRow<'_>| {
                let Some(event) = row.event else { return Ok(()) };
                let raw_values = row.encoder.raw_values(row.cells);
                let row_fields = raw_values.each_ref().map(Option::as_deref);
                self.add_schema_variants(row_fields, event).await?;
                if !is_verbatim {
                    self.digests.add_variant(row_fields, record_fields(event, event.value())).await?;
                }
                Ok(())
            };
            outbox_rows::visit(connector, &row_reader, (outbox, table), condition.to_owned(), add).await?;
        }
        Ok(())
    }
}

fn record_fields<'a>(event: Event<'a>, value: Option<&'a [u8]>) -> Fields<'a> {
    [Some(event.topic()), event.header(header::ID), event.key(), value]
}
