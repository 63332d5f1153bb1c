//! Joins a new checkpoint to what the connector has published before.
//!
//! Positions must keep rising, keys must stay on their partitions, and dead letters must be kept. All
//! three depend on the generation and the pins, so no checkpoint in an old slot starts from nothing.

use std::collections::BTreeMap;

use outfall_core::capture::header;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Lsn, Position};
use outfall_core::fault::{Code, Fault};

use crate::config::Connector;
use crate::dead_letters;
use crate::kafka::{self, Consumer, Isolation, Range};
use crate::pipeline::checkpoint_store;
use crate::pipeline::topics::readable_topics;
use crate::postgres::{Session, schema};

const TAIL_OFFSETS: i64 = 64;

/// Gives `checkpoint` the next generation, and the earlier pins. `stored` is the checkpoint that it replaces.
/// The stream will bring the commits from `read_again_from` on once more. The caller must hold the slot or
/// the repair lock.
pub async fn continue_from(
    connector: &Connector,
    session: &Session,
    stored: Option<&Checkpoint>,
    read_again_from: Option<Lsn>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let mut generation = 0;
    if let Some(stored) = stored {
        (generation, checkpoint.partitions) = (stored.generation, stored.partitions.clone());
        checkpoint.topic_ids = stored.topic_ids.clone();
    } else {
        let erased = checkpoint_store::peek_erased(connector, session).await?;
        if let Some(erased) = erased.filter(|erased| erased.source.is_same_database(&checkpoint.source)) {
            (generation, checkpoint.partitions) = (erased.generation, erased.partitions);
        }
        // A role that may not read the events goes without what they tell.
        let (seen, pins) = read_tails(connector).await.unwrap_or_default();
        if seen > generation {
            generation = seen;
            checkpoint.partitions.extend(pins);
        }
    }
    let slot = &connector.postgres.slot;
    checkpoint.letter_writes = None;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        dead_letters::store::close_generation(session, slot, stored, read_again_from).await?;
        generation = generation.max(dead_letters::store::generation(session, slot).await?);
        checkpoint.letter_writes =
            Some(dead_letters::store::writes(session, slot).await?).filter(|writes| *writes > 0);
    }
    checkpoint.generation = next(generation)?;
    Ok(())
}

/// For a new slot. Dead letters that an earlier connector of this name has left stay until somebody decides on them.
pub async fn follow_dead_letters(
    connector: &Connector,
    session: &Session,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let slot = &connector.postgres.slot;
    if schema::DEAD_LETTERS.are_usable(session).await?
        && let generation @ 1.. = dead_letters::store::generation(session, slot).await?
    {
        checkpoint.generation = next(generation)?;
        checkpoint.letter_writes = Some(dead_letters::store::writes(session, slot).await?);
    }
    Ok(())
}

fn next(generation: u16) -> Result<u16, Fault> {
    generation.checked_add(1).ok_or_else(|| {
        Fault::new(
            Code::UnreadableCheckpoint,
            "the connector has been recovered 65,535 times",
            "Drop it, and start it under another name.",
        )
    })
}

/// What the topics' newest records tell of a lost checkpoint: the generation, so that positions keep
/// rising, and each topic's pinned partition count, so that keys stay where they are.
async fn read_tails(connector: &Connector) -> Result<(u16, BTreeMap<String, i32>), Fault> {
    let (consumer, mut generation, mut pins) =
        (Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?, 0, BTreeMap::new());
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
