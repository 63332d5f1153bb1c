//! What the topics say about a connector whose own record cannot be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::capture::{check_topic_name, header};
use crate::event::text::{counted, quoted};
use crate::event::{Fault, Position};
use crate::kafka::{self, Consumer, Isolation, Range, admin};
use crate::ops::encodings::Encodings;
use crate::ops::{readable_topics, rows, user_condition};
use crate::postgres::backfill::{Selection, View};
use crate::postgres::digests::{self, Digests};
use crate::postgres::{letters, schema};
use crate::run::{self, Connector, Survey};

/// Another producer's open transaction holds a reader up until it times out, by default after a minute.
const PATIENCE: Duration = Duration::from_secs(75);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
const TAIL_OFFSETS: i64 = 64;

pub struct Missing<'a> {
    /// For each outbox, the rows that the topics lack. They hold only inside the view.
    pub selections: Vec<Selection<'a>>,
    pub warnings: Vec<String>,
}

pub async fn find<'a>(
    connector: &Connector,
    survey: &'a Survey,
    view: &View,
    condition: Option<&str>,
) -> Result<Missing<'a>, Fault> {
    let (chosen, has_letters) =
        (user_condition(condition), schema::DEAD_LETTERS.are_usable(&view.session).await?);
    let (mut missing, mut topics) =
        (Missing { selections: Vec::new(), warnings: Vec::new() }, BTreeSet::new());
    if connector.outboxes.is_empty() {
        return Ok(missing);
    }
    for (outbox, table) in connector.outboxes.iter().zip(&survey.tables) {
        table.require_reading(&view.session)?;
        // A row that is a dead letter, or that went out corrected, has been dealt with.
        let letter = letters::has_letter(
            &connector.postgres.slot,
            table,
            &outbox.id,
            "l.published_as IS NULL OR l.original IS NOT NULL",
        );
        let condition = if has_letters { format!("{chosen} AND NOT {letter}") } else { chosen.clone() };
        topics.extend(digests::topics(view, table, outbox, &condition, None).await?);
        let (selection, warning) =
            run::selection(outbox, table, format!("{condition} AND {}", digests::lacking(table, outbox)));
        missing.selections.push(selection);
        missing.warnings.extend(warning);
    }
    let (measurer, mut ranges) =
        (Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?, Vec::new());
    for topic in topics.iter().filter(|topic| check_topic_name(topic.as_bytes()).is_ok()) {
        let found = measurer.ranges(topic).await?;
        let policy =
            admin::topic_settings(&connector.kafka, topic).await.remove("cleanup.policy").unwrap_or_default();
        if found.iter().any(|range| range.start > 0) || policy.contains("compact") {
            missing.warnings.push(format!(
                "retention or compaction may have removed records from the topic {}. Their rows would count as missing, \
                 and be published again. Leave them out with --where.",
                quoted(topic)
            ));
        }
        ranges.extend(found);
    }
    let (mut scan, mut digests) = (
        Consumer::connect(&connector.kafka, Isolation::Committed).await?.scan(ranges).await?,
        Digests::new(view).await?,
    );
    scan.patience = PATIENCE;
    let (mut count, mut logged_at) = (0, Instant::now());
    let mut encodings = Encodings::new(connector)?;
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
    if !encodings.is_empty() || connector.outboxes.iter().any(|outbox| !outbox.is_verbatim()) {
        add_variants(connector, survey, &view.twin().await?, &chosen, &mut encodings, &mut digests).await?;
    }
    digests.finish().await?;
    Ok(missing)
}

/// Postgres cannot encode a row as its contract or its format would, so that is done here.
async fn add_variants(
    connector: &Connector,
    survey: &Survey,
    view: &View,
    condition: &str,
    encodings: &mut Encodings,
    digests: &mut Digests<'_>,
) -> Result<(), Fault> {
    for outbox in survey.tables.iter().enumerate() {
        let is_verbatim = connector.outboxes[outbox.0].is_verbatim();
        let each = async |row: rows::Visit<'_>| {
            let Some(event) = row.event else { return Ok(()) };
            let (stored, variants) = (row.binding.stored(row.cells), encodings.variants(event));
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

/// What the topics' newest records tell of a lost checkpoint: the generation, so that positions keep
/// rising, and each topic's pinned partition count, so that keys stay where they are.
pub async fn read_tails(connector: &Connector) -> Result<(u16, BTreeMap<String, i32>), Fault> {
    let (consumer, mut generation, mut pins) =
        (Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?, 1, BTreeMap::new());
    for (topic, partitions) in readable_topics(connector, &consumer, &[]).await? {
        let tail = |range: Range| Range { start: range.start.max(range.end - TAIL_OFFSETS), ..range };
        let tails = consumer.ranges(&topic).await?.into_iter().map(tail).collect();
        let (mut scan, mut newest) = (
            Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?.scan(tails).await?,
            BTreeMap::new(),
        );
        while let Some(record) = scan.next().await? {
            let Some(position) = record
                .header(header::POSITION)
                .and_then(|text| str::from_utf8(text).ok()?.parse::<Position>().ok())
            else {
                continue;
            };
            generation = generation.max(position.generation);
            newest.extend(record.key.map(|key| (position, (key, record.partition))));
            if newest.len() > TAIL_OFFSETS as usize {
                newest.pop_first();
            }
        }
        // The count that explains the longest run of the newest records, and of equals the largest.
        let explained = |count: &i32| {
            newest.values().rev().take_while(|(key, at)| kafka::partition(key, *count) == *at).count()
        };
        pins.extend(
            (1..=partitions).max_by_key(explained).filter(|_| !newest.is_empty()).map(|count| (topic, count)),
        );
    }
    Ok((generation, pins))
}
