//! `outfall repartition`: moves a topic's keys to its new partition count without breaking their order.
//!
//! A key's next event may land on another partition, where a consumer could take it before the
//! earlier ones. So the count changes only at a moment when every group has handled all that was
//! written. Publishing pauses for that moment, and the long wait comes before the pause.

pub mod command;

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::Proposal;
use super::repair_session::{Purpose, RepairSession};
use crate::config::Connector;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::kafka::{self, Consumer, Isolation, groups};
use crate::pipeline;
use crate::postgres::Session;

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Request {
    pub topic: String,
    pub timeout: Duration,
    pub ignored_groups: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub topic: String,
    pub old_partitions: i32,
    pub new_partitions: i32,
}

pub async fn propose(connector: &Connector, request: &Request) -> Result<Proposal, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let Outcome { old_partitions, new_partitions, .. } = counts(
        connector,
        request,
        pipeline::peek(connector, &session, None, ReadMode::Settled).await?.as_ref(),
    )
    .await?;
    let topic = quoted(&request.topic);
    if new_partitions == old_partitions {
        return Ok(Proposal {
            steps: Vec::new(),
            warnings: vec![format!(
                "All {old_partitions} partitions of {topic} are in use. Add partitions first."
            )],
        });
    }
    let ranges =
        Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?.ranges(&request.topic).await?;
    let names: Vec<_> =
        readers(connector, request, &ranges).await?.iter().map(|group| quoted(&group.name)).collect();
    let names = if names.is_empty() { "there are none".to_owned() } else { names.join(", ") };
    Ok(Proposal {
        steps: vec![
            format!("Wait until the consumer groups of {topic} have nearly caught up: {names}."),
            format!("Pause the connector, for at most {} s, until they have committed every record.", LONGEST_PAUSE.as_secs()),
            format!("Spread the keys over {new_partitions} partitions instead of {old_partitions}."),
        ],
        warnings: vec!["A consumer that commits no offsets is not waited for. One with auto.offset.reset=latest must have found the new partitions first.".into()],
    })
}

pub async fn act(connector: &Arc<Connector>, request: &Request) -> Result<Outcome, Fault> {
    let deadline = Instant::now() + request.timeout;
    let ranges =
        Consumer::connect(&connector.kafka, Isolation::Committed).await?.ranges(&request.topic).await?;
    wait_for(connector, request, readers(connector, request, &ranges).await?, &ranges, deadline).await?;
    // Finding the groups can be slow, so it is done once more now and not during the pause.
    let groups = readers(connector, request, &ranges).await?;
    let mut repair = RepairSession::open(connector, Purpose::Edit)
        .await
        .map_err(|failure| connector.fault_for(failure))?;
    delivery::resume(&repair.facts)?;
    let mut checkpoint = repair.stored().cloned().ok_or_else(|| not_in_use(request))?;
    let outcome = counts(connector, request, Some(&checkpoint)).await?;
    let last_wait = async {
        let ranges =
            Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?.ranges(&request.topic).await?;
        wait_for(
            connector,
            request,
            groups,
            &ranges,
            Instant::now() + request.timeout.min(LONGEST_PAUSE * 3 / 4),
        )
        .await
    };
    tokio::time::timeout(LONGEST_PAUSE, last_wait).await.map_err(|_| {
        Fault::new(
            Code::KafkaUnavailable,
            "Kafka did not tell the groups' offsets in time",
            "Nothing was changed. Try again.",
        )
    })??;
    checkpoint.partitions.insert(request.topic.clone(), outcome.new_partitions);
    let saved = repair.save(checkpoint, "repartition", serde_json::json!(outcome)).await;
    saved.map_err(|failure| connector.fault_for(failure))?;
    Ok(outcome)
}

async fn counts(
    connector: &Connector,
    request: &Request,
    checkpoint: Option<&Checkpoint>,
) -> Result<Outcome, Fault> {
    let topic = request.topic.clone();
    let old_partitions = *checkpoint
        .and_then(|checkpoint| checkpoint.partitions.get(&topic))
        .ok_or_else(|| not_in_use(request))?;
    let found =
        Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?.partition_count(&topic).await?;
    Ok(Outcome { new_partitions: found.ok_or_else(|| kafka::missing_topic(&topic))?, old_partitions, topic })
}

fn not_in_use(request: &Request) -> Fault {
    Fault::new(
        Code::Topic,
        format!("the connector has never written to the topic {}", quoted(&request.topic)),
        "It will use all the partitions that the topic has then.",
    )
}

async fn readers(
    connector: &Connector,
    request: &Request,
    ranges: &[kafka::Range],
) -> Result<Vec<groups::Group>, Fault> {
    let mut groups = groups::readers(&connector.kafka, ranges).await?;
    groups.retain(|group| !request.ignored_groups.contains(&group.name));
    Ok(groups)
}

/// Waits until each of the groups has committed all of `ranges`.
async fn wait_for(
    connector: &Connector,
    request: &Request,
    mut behind: Vec<groups::Group>,
    ranges: &[kafka::Range],
    deadline: Instant,
) -> Result<(), Fault> {
    let mut told = String::new();
    loop {
        for group in std::mem::take(&mut behind) {
            if !group.has_read(&connector.kafka, ranges).await? {
                behind.push(group);
            }
        }
        let names = behind.iter().map(|group| quoted(&group.name)).collect::<Vec<_>>().join(", ");
        if behind.is_empty() {
            return Ok(());
        } else if Instant::now() >= deadline {
            let cause = format!(
                "these consumer groups have not read the topic {} to its end: {names}",
                quoted(&request.topic)
            );
            return Err(Fault::new(
                Code::ConsumersBehind,
                cause,
                "Nothing was changed. Let them catch up, or pass --ignore-group for one that is out of use.",
            ));
        } else if names != told {
            tracing::info!("waiting for the consumer groups {names}");
            told = names;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
