//! `outfall repartition`: spreads a topic's keys over its new partition count, without breaking their order.
//! `command` has the arguments and the output.
//!
//! After the change, a key's next event may go to another partition, where a consumer could read it before the
//! earlier ones. So the count changes only when every consumer group has committed all that was written.
//! Publishing must pause for that. To keep the pause short, the groups first catch up while the connector runs.
//!
//! An ordinary table's keys must also leave their old partitions. `tables` arranges that.

pub mod command;
mod tables;

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use self::tables::KeyPlan;
use super::Proposal;
use super::inspection::{Inspection, Purpose};
use super::repair_session::RepairSession;
use crate::config::Connector;
use crate::kafka::groups::{self, Group};
use crate::kafka::{self, Consumer, Isolation, Range};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Request {
    pub topic: String,
    /// How long to wait for the consumer groups.
    pub timeout: Duration,
    pub ignored_groups: Vec<String>,
    /// The user accepts that keys of an ordinary table stay in their old partitions, where they cannot be moved.
    pub may_leave_keys: bool,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub topic: String,
    pub old_partitions: i32,
    pub new_partitions: i32,
    /// The ordinary table whose keys the connector moves next.
    pub moving_table: Option<String>,
}

pub async fn propose(connector: &Connector, request: &Request) -> Result<(Proposal, Option<KeyPlan>), Fault> {
    let inspection = Inspection::open(connector).await?;
    let checkpoint = inspection.checkpoint().await?.ok_or_else(|| never_written(request))?;
    let Outcome { old_partitions, new_partitions, .. } =
        partition_counts(connector, request, &checkpoint).await?;
    let topic = quoted(&request.topic);
    if new_partitions == old_partitions {
        let reason = format!("All {old_partitions} partitions of {topic} are in use. Add partitions first.");
        return Ok((Proposal::nothing_to_do(reason), None));
    }
    let ranges = offset_ranges(connector, request, Isolation::Uncommitted).await?;
    let groups = consumer_groups(connector, request, &ranges).await?;
    let wait_step = if groups.is_empty() {
        format!("Wait for the consumer groups of {topic}. It has none at the moment.")
    } else {
        format!("Wait until the consumer groups of {topic} have nearly caught up: {}.", list_names(&groups))
    };
    let seconds = LONGEST_PAUSE.as_secs();
    let warning = "A consumer that commits no offsets is not waited for. \
                   One with auto.offset.reset=latest must have found the new partitions first.";
    let mut proposal = Proposal {
        steps: vec![
            wait_step,
            format!("Pause the connector, for at most {seconds} s, until they have committed every record."),
            format!("Spread the keys over {new_partitions} partitions instead of {old_partitions}."),
        ],
        warnings: vec![warning.into()],
    };
    let keys =
        KeyPlan::find(connector, &inspection.session, &checkpoint, (&request.topic, new_partitions)).await?;
    if let Some(keys) = &keys {
        keys.describe(request.may_leave_keys, &mut proposal)?;
    }
    Ok((proposal, keys))
}

pub async fn act(
    connector: &Arc<Connector>,
    request: &Request,
    keys: Option<KeyPlan>,
) -> Result<Outcome, Fault> {
    let deadline = Instant::now() + request.timeout;
    let ranges = offset_ranges(connector, request, Isolation::Committed).await?;
    let groups = consumer_groups(connector, request, &ranges).await?;
    wait_for_groups(connector, request, groups, &ranges, deadline).await?;
    // A group may have appeared meanwhile. Finding the groups can be slow, so this comes before the pause.
    let groups = consumer_groups(connector, request, &ranges).await?;

    let opened = RepairSession::open(connector, Purpose::Edit).await;
    let mut repair = opened.map_err(|failure| connector.fault_for(failure))?;
    delivery::resume(&repair.facts)?;
    let mut checkpoint = repair.stored().cloned().ok_or_else(|| never_written(request))?;
    let mut outcome = partition_counts(connector, request, &checkpoint).await?;
    let last_wait = async {
        let ranges = offset_ranges(connector, request, Isolation::Uncommitted).await?;
        // This deadline comes before the end of the pause, so that its fault can name the slow groups.
        let deadline = Instant::now() + request.timeout.min(LONGEST_PAUSE * 3 / 4);
        wait_for_groups(connector, request, groups, &ranges, deadline).await
    };
    let Ok(waited) = tokio::time::timeout(LONGEST_PAUSE, last_wait).await else {
        let cause = "Kafka did not report the consumer groups' offsets in time";
        return Err(Fault::new(Code::KafkaUnavailable, cause, "Nothing was changed. Try again."));
    };
    waited?;
    checkpoint.partitions.insert(request.topic.clone(), outcome.new_partitions);
    if let Some(keys) = keys.filter(KeyPlan::moves_keys) {
        keys.request_moves(&mut checkpoint);
        outcome.moving_table = Some(keys.table.to_string());
    }
    let saved = repair.save(checkpoint, "repartition", serde_json::json!(outcome)).await;
    saved.map_err(|failure| connector.fault_for(failure))?;
    Ok(outcome)
}

/// Returns the topic's pinned partition count, and the count that it has in Kafka.
async fn partition_counts(
    connector: &Connector,
    request: &Request,
    checkpoint: &Checkpoint,
) -> Result<Outcome, Fault> {
    let topic = request.topic.clone();
    let old_partitions = *checkpoint.partitions.get(&topic).ok_or_else(|| never_written(request))?;
    let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    let new_partitions =
        consumer.partition_count(&topic).await?.ok_or_else(|| kafka::missing_topic(&topic))?;
    Ok(Outcome { topic, old_partitions, new_partitions, moving_table: None })
}

fn never_written(request: &Request) -> Fault {
    Fault::new(
        Code::Topic,
        format!("the connector has never written to the topic {}", quoted(&request.topic)),
        "Nothing needs to change. Its first event will use all the partitions that the topic has then.",
    )
}

async fn offset_ranges(
    connector: &Connector,
    request: &Request,
    isolation: Isolation,
) -> Result<Vec<Range>, Fault> {
    Consumer::connect(&connector.kafka, isolation).await?.ranges(&request.topic).await
}

/// Returns the groups that read the topic, except those that the user has chosen to ignore.
async fn consumer_groups(
    connector: &Connector,
    request: &Request,
    ranges: &[Range],
) -> Result<Vec<Group>, Fault> {
    let mut groups = groups::readers(&connector.kafka, ranges).await?;
    groups.retain(|group| !request.ignored_groups.contains(&group.name));
    Ok(groups)
}

fn list_names(groups: &[Group]) -> String {
    Vec::from_iter(groups.iter().map(|group| quoted(&group.name))).join(", ")
}

/// Waits until each of the groups has committed all of `ranges`.
async fn wait_for_groups(
    connector: &Connector,
    request: &Request,
    mut behind: Vec<Group>,
    ranges: &[Range],
    deadline: Instant,
) -> Result<(), Fault> {
    let mut logged_names = String::new();
    loop {
        for group in std::mem::take(&mut behind) {
            if !group.has_read(&connector.kafka, ranges).await? {
                behind.push(group);
            }
        }
        if behind.is_empty() {
            return Ok(());
        }
        let names = list_names(&behind);
        if Instant::now() >= deadline {
            let topic = quoted(&request.topic);
            return Err(Fault::new(
                Code::ConsumersBehind,
                format!("these consumer groups have not read the topic {topic} to its end: {names}"),
                "Nothing was changed. Let them catch up, or pass --ignore-group for one that is out of use.",
            ));
        }
        if names != logged_names {
            tracing::info!("waiting for the consumer groups {names}");
            logged_names = names;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
