//! Reads, writes and creates the checkpoint topic: one compacted partition of keys and values.
//!
//! The topic is read backwards from its end, in growing windows. So a start takes no longer after a million
//! checkpoints than after one.

use outfall_core::checkpoint::storage::{Entries, MAX_STORED_BYTES, Search, is_part_key};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::admin;
use super::client_config::Isolation;
use super::consumer::{Consumer, Range};
use super::producer::{Failure, Producer};
use super::settings::{NewTopics, Settings};
use super::topics::missing_topic;

/// The number of offsets that are read first.
const FIRST_WINDOW: i64 = 64;
const WINDOW_GROWTH: i64 = 16;
/// The limit for the keys of heads and of repairs. The parts of checkpoints are limited by their size instead.
const MAX_KEYS: usize = 4096;
/// Small segments let compaction start early.
const OPTIONAL_TOPIC_CONFIG: [(&str, &str); 3] =
    [("segment.bytes", "16777216"), ("segment.ms", "3600000"), ("delete.retention.ms", "3600000")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// Includes the records of open and aborted transactions, and so never waits for a transaction.
    Latest,
    /// Reads the committed records, and stops at the oldest open transaction.
    Settled,
    /// Reads the committed records up to the very end, and waits for open transactions to finish.
    /// After fencing, this gives the checkpoint to resume from.
    Complete,
}

/// Reads ever larger windows at the end of the topic, until `search` accepts the entries or the whole
/// topic has been read. Returns no entries if the topic does not exist.
pub async fn read(
    settings: &Settings,
    mode: ReadMode,
    search: impl Fn(&Entries) -> Search,
) -> Result<Entries, Fault> {
    let topic = &settings.checkpoint_topic;
    let isolation = if mode == ReadMode::Latest { Isolation::Uncommitted } else { Isolation::Committed };
    let mut consumer = Consumer::connect(settings, isolation).await?;
    // An open transaction hides the real end from a consumer of committed records.
    let uncommitted_consumer = match mode {
        ReadMode::Complete => Some(Consumer::connect(settings, Isolation::Uncommitted).await?),
        ReadMode::Latest | ReadMode::Settled => None,
    };
    let metadata_client = uncommitted_consumer.as_ref().unwrap_or(&consumer);
    let Some(count) = metadata_client.partition_count(topic).await? else { return Ok(Entries::new()) };
    require_one_partition(topic, count)?;
    let whole = metadata_client.range(topic, 0).await?;
    let mut window = FIRST_WINDOW;
    loop {
        let start = whole.start.max(whole.end.saturating_sub(window));
        let entries = read_range(consumer, Range { start, ..whole.clone() }).await?;
        if start == whole.start {
            return Ok(entries);
        }
        let Search::Continue { records } = search(&entries) else { return Ok(entries) };
        consumer = Consumer::connect(settings, isolation).await?;
        // Each record may be followed by the marker that ends its transaction.
        let likely_window = i64::try_from(records).unwrap_or(i64::MAX).saturating_mul(2);
        window = if likely_window > window {
            likely_window.saturating_add(FIRST_WINDOW)
        } else {
            window.saturating_mul(WINDOW_GROWTH)
        };
    }
}

async fn read_range(consumer: Consumer, range: Range) -> Result<Entries, Fault> {
    let topic = quoted(&range.topic);
    let mut scan = consumer.scan(vec![range]).await?;
    let mut latest = Entries::new();
    let mut keys = 0;
    let mut bytes = 0;
    while let Some(record) = scan.next().await? {
        let key = String::from_utf8_lossy(&record.key.unwrap_or_default()).into_owned();
        let counted_keys = usize::from(!is_part_key(&key));
        if let Some(old_value) = latest.remove(&key) {
            keys -= counted_keys;
            bytes -= key.len() + old_value.len();
        }
        if let Some(value) = record.value {
            keys += counted_keys;
            bytes += key.len() + value.len();
            latest.insert(key, value);
        }
        if keys > MAX_KEYS || bytes > MAX_STORED_BYTES {
            let cause = format!(
                "the checkpoint topic {topic} holds more than {MAX_KEYS} keys or {} MiB, so something else writes to it",
                MAX_STORED_BYTES >> 20
            );
            let fix = "Give the connector a `kafka.checkpoint_topic` of its own.";
            return Err(Fault::new(Code::UnreadableCheckpoint, cause, fix));
        }
    }
    Ok(latest)
}

/// Fails if creating the topic would fail, but creates nothing.
pub async fn validate_creation(settings: &Settings) -> Result<(), Fault> {
    let spec = topic_spec(settings);
    admin::validate_topic_creation(settings, &settings.checkpoint_topic, &spec, &OPTIONAL_TOPIC_CONFIG).await
}

fn topic_spec(settings: &Settings) -> NewTopics {
    NewTopics {
        partitions: Some(1),
        replication_factor: settings.create_topics.as_ref().and_then(|spec| spec.replication_factor),
        config: vec![("cleanup.policy".into(), "compact".into())],
    }
}

/// Creates the topic, unless it exists already.
pub async fn create(producer: &Producer, settings: &Settings) -> Result<(), Fault> {
    let topic = &settings.checkpoint_topic;
    let spec = topic_spec(settings);
    match producer.find_or_create_topic(topic, Some(&spec), &OPTIONAL_TOPIC_CONFIG).await {
        Ok(Some(count)) => require_one_partition(topic, count),
        Ok(None) => Err(missing_topic(topic)),
        Err(mut fault) => {
            if matches!(fault.code, Code::KafkaDenied | Code::Topic) {
                fault.fix += " The checkpoint topic needs one partition and cleanup.policy=compact.";
            }
            Err(fault)
        }
    }
}

/// Sends `entries` after the records that the producer already has, and in the same transaction.
/// A value of `None` deletes its key. The caller must commit.
pub async fn send(
    producer: &mut Producer,
    settings: &Settings,
    entries: &[(String, Option<Vec<u8>>)],
) -> Result<(), Failure> {
    let topic = &settings.checkpoint_topic;
    if !producer.has_topic(topic.as_bytes()) {
        // Without a look-up, librdkafka would find the topic only at its next periodic check.
        if producer.find_or_create_topic(topic, None, &[]).await?.is_none() {
            let cause = format!("the checkpoint topic {} is gone", quoted(topic));
            let fix = "Outfall starts again, and then reports whether the checkpoint is lost.";
            return Err(Fault::new(Code::KafkaUnavailable, cause, fix).into());
        }
        producer.register_topic(topic, 1)?;
    }
    for (key, value) in entries {
        producer.send_entry(topic, key, value.as_deref()).await?;
    }
    Ok(())
}

/// The topic's `cleanup.policy`, if that is known to let records expire.
pub async fn expiring_policy(settings: &Settings) -> Option<String> {
    let mut config = admin::topic_settings(settings, &settings.checkpoint_topic).await;
    config.remove("cleanup.policy").filter(|policy| policy != "compact")
}

/// Fails if the topic lets records expire, since a connector that stays stopped would lose its checkpoint.
pub async fn check_retention(settings: &Settings) -> Result<(), Fault> {
    let Some(policy) = expiring_policy(settings).await else { return Ok(()) };
    let cause = format!(
        "the checkpoint topic {} has cleanup.policy {}, so the checkpoint can expire",
        quoted(&settings.checkpoint_topic),
        quoted(&policy)
    );
    Err(Fault::new(Code::KafkaSetup, cause, "Set its cleanup.policy to compact."))
}

fn require_one_partition(topic: &str, count: i32) -> Result<(), Fault> {
    if count == 1 {
        return Ok(());
    }
    let cause = format!("the checkpoint topic {} has {count} partitions, and must have one", quoted(topic));
    let fix = "Set `kafka.checkpoint_topic` to a topic of this connector's own, with one partition.";
    Err(Fault::new(Code::KafkaSetup, cause, fix))
}
