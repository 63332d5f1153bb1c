//! The checkpoint topic: one compacted partition of values under keys.
//!
//! It is read backwards, in growing windows, so a start takes no longer after a million checkpoints
//! than after one.

use std::collections::BTreeMap;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::admin;
use super::consumer::{Consumer, Isolation, Range};
use super::producer::Producer;
use super::producer::failure::Failure;
use super::settings::{NewTopics, Settings};

const FIRST_WINDOW: i64 = 64;
const WINDOW_GROWTH: i64 = 16;
const MAX_KEYS: usize = 4096;
/// Small segments let compaction start early.
const TOPIC_SETTINGS: [(&str, &str); 3] =
    [("segment.bytes", "16777216"), ("segment.ms", "3600000"), ("delete.retention.ms", "3600000")];

pub type Entries = Vec<(String, Vec<u8>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// Takes open and aborted transactions too, so it never waits.
    Latest,
    /// What is committed, up to the oldest open transaction.
    Settled,
    /// What is committed, up to the very end. After fencing, this is the truth.
    Complete,
}

/// The latest value under each key, from the end of the topic back to where `is_enough` is content.
pub async fn read(
    settings: &Settings,
    reading: ReadMode,
    is_enough: impl Fn(&Entries) -> bool,
) -> Result<Entries, Fault> {
    let topic = &settings.checkpoint_topic;
    let isolation = if reading == ReadMode::Latest { Isolation::Uncommitted } else { Isolation::Committed };
    let mut consumer = Consumer::connect(settings, isolation).await?;
    // An open transaction hides the real end from a consumer of committed records.
    let measurer = match reading {
        ReadMode::Complete => Some(Consumer::connect(settings, Isolation::Uncommitted).await?),
        _ => None,
    };
    let measurer = measurer.as_ref().unwrap_or(&consumer);
    match measurer.partition_count(topic).await? {
        None => return Ok(Entries::new()),
        Some(count) => require_one_partition(topic, count)?,
    }
    let (whole, mut window) = (measurer.range(topic, 0).await?, FIRST_WINDOW);
    loop {
        let start = whole.start.max(whole.end.saturating_sub(window));
        let entries = read_range(consumer, Range { start, ..whole.clone() }).await?;
        if start == whole.start || is_enough(&entries) {
            return Ok(entries);
        }
        (consumer, window) =
            (Consumer::connect(settings, isolation).await?, window.saturating_mul(WINDOW_GROWTH));
    }
}

async fn read_range(consumer: Consumer, range: Range) -> Result<Entries, Fault> {
    let topic = quoted(&range.topic);
    let (mut scan, mut latest) = (consumer.scan(vec![range]).await?, BTreeMap::new());
    while let Some(record) = scan.next().await? {
        let key = String::from_utf8_lossy(&record.key.unwrap_or_default()).into_owned();
        match record.value {
            Some(value) => latest.insert(key, value),
            None => latest.remove(&key),
        };
        if latest.len() > MAX_KEYS {
            let cause = format!(
                "the checkpoint topic {topic} holds more than {MAX_KEYS} keys, so something else writes to it"
            );
            return Err(Fault::new(
                Code::UnreadableCheckpoint,
                cause,
                "Give the connector a `kafka.checkpoint_topic` of its own.",
            ));
        }
    }
    Ok(latest.into_iter().collect())
}

/// Fails where making the topic would.
pub async fn rehearse(settings: &Settings) -> Result<(), Fault> {
    admin::rehearse_topic(settings, &settings.checkpoint_topic, &shape(settings), &TOPIC_SETTINGS).await
}

fn shape(settings: &Settings) -> NewTopics {
    let replication_factor = settings.create_topics.as_ref().and_then(|shape| shape.replication_factor);
    NewTopics {
        partitions: Some(1),
        replication_factor,
        config: vec![("cleanup.policy".into(), "compact".into())],
    }
}

/// Makes the topic if it is absent.
pub async fn create(producer: &Producer, settings: &Settings) -> Result<(), Fault> {
    let topic = &settings.checkpoint_topic;
    let count = producer.find_or_create(topic, Some(&shape(settings)), &TOPIC_SETTINGS).await.map_err(
        |mut fault| {
            if matches!(fault.code, Code::KafkaDenied | Code::Topic) {
                fault.fix += " The checkpoint topic needs one partition and cleanup.policy=compact.";
            }
            fault
        },
    )?;
    require_one_partition(topic, count.ok_or_else(|| super::topics::missing_topic(topic))?)
}

/// Sends `entries` behind whatever the producer has been given. `None` deletes a key.
pub async fn send(
    producer: &mut Producer,
    settings: &Settings,
    entries: &[(String, Option<Vec<u8>>)],
) -> Result<(), Failure> {
    let topic = &settings.checkpoint_topic;
    if !producer.has_topic(topic.as_bytes()) {
        // Without the look-up, the producer would learn of the topic only at its next scan.
        producer.find_or_create(topic, None, &[]).await?.ok_or_else(|| {
            Fault::new(
                Code::KafkaUnavailable,
                format!("the checkpoint topic {} is gone", quoted(topic)),
                "The next start will tell what that means.",
            )
        })?;
        producer.register(topic, 1)?;
    }
    for (key, value) in entries {
        producer.send_entry(topic, key, value.as_deref()).await?;
    }
    Ok(())
}

/// A topic that expires its records would lose the checkpoint of a connector that stays stopped.
pub async fn check_retention(settings: &Settings) -> Result<(), Fault> {
    let topic = &settings.checkpoint_topic;
    match admin::topic_settings(settings, topic).await.get("cleanup.policy") {
        Some(policy) if policy != "compact" => Err(Fault::new(
            Code::KafkaSetup,
            format!(
                "the checkpoint topic {} has cleanup.policy {}, so the checkpoint can expire",
                quoted(topic),
                quoted(policy)
            ),
            "Set its cleanup.policy to compact.",
        )),
        _ => Ok(()),
    }
}

fn require_one_partition(topic: &str, count: i32) -> Result<(), Fault> {
    if count == 1 {
        return Ok(());
    }
    let cause = format!("the checkpoint topic {} has {count} partitions, and must have one", quoted(topic));
    Err(Fault::new(
        Code::KafkaSetup,
        cause,
        "Set `kafka.checkpoint_topic` to a topic of this connector's own, with one partition.",
    ))
}
