//! Makes a new checkpoint continue what the connector has published before.
//!
//! Positions must keep rising, keys must stay on their partitions, and dead letters must be kept. These depend on
//! the checkpoint's generation and on its pinned partition counts. So a new checkpoint for an existing slot takes
//! them from whatever is left: the old checkpoint, the topics' newest records, and the dead-letter tables.

use std::collections::BTreeMap;

use outfall_core::capture::header;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::description::Descriptions;
use outfall_core::event::{Lsn, Position};
use outfall_core::fault::{Code, Fault};

use crate::config::Connector;
use crate::dead_letters;
use crate::kafka::{self, Consumer, Isolation, Range, Record};
use crate::pipeline::checkpoint_store;
use crate::pipeline::topics::readable_topics;
use crate::postgres::{Session, schema};

/// How many offsets are read from the end of each partition, and how many of a topic's records are compared.
const TAIL_OFFSETS: i64 = 64;

/// What the newest records of the connector's topics show about a checkpoint that is lost.
#[derive(Default)]
struct TopicEvidence {
    /// The highest generation in any record's position.
    generation: u16,
    /// The partition count that was most likely pinned, by topic.
    partition_counts: BTreeMap<String, i32>,
}

/// Gives `checkpoint` the next generation and the earlier pinned partition counts. The caller must hold the slot or
/// the repair lock.
///
/// `stored` is the checkpoint that it replaces. The stream will deliver the commits from `read_again_from` on a
/// second time, and none if that is `None`.
pub async fn continue_from(
    connector: &Connector,
    session: &Session,
    stored: Option<&Checkpoint>,
    read_again_from: Option<Lsn>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let mut generation = 0;
    if let Some(stored) = stored {
        generation = stored.generation;
        checkpoint.partitions = stored.partitions.clone();
        checkpoint.exclusions = stored.exclusions.clone();
        checkpoint.topic_ids = stored.topic_ids.clone();
        checkpoint.descriptions = Descriptions::carried_over(stored, checkpoint);
        for oid in stored.blocked_tables.keys() {
            if !checkpoint.blocked_tables.contains_key(oid) {
                checkpoint.record_lost_blocked_changes(*oid);
            }
        }
    } else {
        if let Some(erased) = checkpoint_store::peek_erased(connector, session).await?
            && erased.source.is_same_database(&checkpoint.source)
        {
            generation = erased.generation;
            checkpoint.partitions = erased.partitions;
            checkpoint.exclusions = erased.exclusions;
            checkpoint.descriptions = erased.descriptions;
        }
        // The connector may lack the permission to read its own topics, so a failure here is ignored.
        let evidence = read_topic_tails(connector).await.unwrap_or_default();
        if evidence.generation > generation {
            generation = evidence.generation;
            checkpoint.partitions.extend(evidence.partition_counts);
        }
    }
    checkpoint.exclusions.awaited.extend(connector.selection.exclusions.awaited.iter().cloned());
    let slot = &connector.postgres.slot;
    checkpoint.dead_letter_writes = None;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        dead_letters::store::close_generation(session, slot, stored, read_again_from).await?;
        generation = generation.max(dead_letters::store::newest_generation(session, slot).await?);
        let writes = dead_letters::store::write_count(session, slot).await?;
        if writes > 0 {
            checkpoint.dead_letter_writes = Some(writes);
        }
    }
    checkpoint.generation = next_generation(generation)?;
    Ok(())
}

/// Makes the checkpoint of a new slot continue after the dead letters that an earlier connector with the same slot
/// name has left. They stay until an operator retries or discards them.
pub async fn continue_dead_letters(
    connector: &Connector,
    session: &Session,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    if !schema::DEAD_LETTERS.are_usable(session).await? {
        return Ok(());
    }
    let slot = &connector.postgres.slot;
    let generation = dead_letters::store::newest_generation(session, slot).await?;
    if generation > 0 {
        checkpoint.generation = next_generation(generation)?;
        checkpoint.dead_letter_writes = Some(dead_letters::store::write_count(session, slot).await?);
    }
    Ok(())
}

fn next_generation(generation: u16) -> Result<u16, Fault> {
    generation.checked_add(1).ok_or_else(|| {
        Fault::new(
            Code::UnreadableCheckpoint,
            "the connector has been recovered 65,535 times",
            "Drop it, and start it under another name.",
        )
    })
}

async fn read_topic_tails(connector: &Connector) -> Result<TopicEvidence, Fault> {
    let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    let mut evidence = TopicEvidence::default();
    for (topic, partition_count) in readable_topics(connector, &consumer, &[]).await? {
        let tail = |range: Range| Range { start: range.start.max(range.end - TAIL_OFFSETS), ..range };
        let tails = consumer.ranges(&topic).await?.into_iter().map(tail).collect();
        let mut scan = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?.scan(tails).await?;
        // The key and the partition of the newest records that have a key, by position.
        let mut newest = BTreeMap::new();
        while let Some(record) = scan.next().await? {
            let Some(position) = position_of(&record) else { continue };
            evidence.generation = evidence.generation.max(position.generation);
            if let Some(key) = record.key {
                newest.insert(position, (key, record.partition));
            }
            if newest.len() > TAIL_OFFSETS as usize {
                newest.pop_first();
            }
        }
        // Counting back from the newest record, how many are on the partition that `count` gives for their key.
        let matching_records = |count: &i32| {
            let newest_first = newest.values().rev();
            newest_first.take_while(|(key, partition)| kafka::partition(key, *count) == *partition).count()
        };
        // If several counts match equally well, `max_by_key` returns the largest.
        if !newest.is_empty()
            && let Some(count) = (1..=partition_count).max_by_key(matching_records)
        {
            evidence.partition_counts.insert(topic, count);
        }
    }
    Ok(evidence)
}

fn position_of(record: &Record) -> Option<Position> {
    str::from_utf8(record.header(header::POSITION)?).ok()?.parse().ok()
}
