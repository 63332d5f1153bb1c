//! What the topics say about a connector whose own record cannot be trusted.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::capture::{check_topic_name, header};
use crate::event::text::{counted, quoted};
use crate::event::{Fault, Position};
use crate::kafka::{Consumer, Isolation, Range, admin};
use crate::ops::event_topics;
use crate::postgres::backfill::{Selection, View};
use crate::postgres::digests::{self, Digests};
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
    // The line break ends any comment in the user's text.
    let condition = condition.map_or("true".to_owned(), |condition| format!("({condition}\n)"));
    let (mut missing, mut topics) =
        (Missing { selections: Vec::new(), warnings: Vec::new() }, BTreeSet::new());
    for (outbox, table) in connector.outboxes.iter().zip(&survey.tables) {
        table.require_reading(&view.session)?;
        topics.extend(digests::topics(view, table, outbox, &condition, None).await?);
        let (selection, warning) =
            run::selection(outbox, table, format!("{condition} AND {}", digests::lacking(table, outbox)));
        missing.selections.push(selection);
        missing.warnings.extend(warning);
    }
    let (measurer, mut ranges) = (Consumer::new(&connector.kafka, Isolation::Uncommitted)?, Vec::new());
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
        Consumer::new(&connector.kafka, Isolation::Committed)?.scan(ranges).await?,
        Digests::new(view).await?,
    );
    scan.patience = PATIENCE;
    let (mut count, mut logged_at) = (0, Instant::now());
    while let Some(record) = scan.next().await? {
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
    digests.finish().await?;
    Ok(missing)
}

/// The highest generation at the topics' ends, so that positions keep rising after a lost
/// checkpoint. A role that may not read them gets the first.
pub async fn last_generation(connector: &Connector) -> u16 {
    let read = async {
        let (consumer, mut ranges, mut generation) =
            (Consumer::new(&connector.kafka, Isolation::Uncommitted)?, Vec::new(), 1);
        for (topic, _) in event_topics(connector, &consumer).await? {
            let tail = |range: Range| Range { start: range.start.max(range.end - TAIL_OFFSETS), ..range };
            ranges.extend(consumer.ranges(&topic).await?.into_iter().map(tail));
        }
        let mut scan = consumer.scan(ranges).await?;
        while let Some(record) = scan.next().await? {
            let position = record
                .header(header::POSITION)
                .and_then(|text| str::from_utf8(text).ok()?.parse::<Position>().ok());
            generation = generation.max(position.map_or(0, |position| position.generation));
        }
        Ok::<_, Fault>(generation)
    };
    read.await.unwrap_or(1)
}
