//! What an operator can ask for, one file each. They return values and print nothing.

pub mod ask;
pub mod check;
pub mod contracts;
pub mod dead_letters;
pub mod drop;
mod encodings;
mod handover;
pub mod init;
pub mod migrate;
pub mod offsets;
mod pending;
pub mod policy;
pub mod recover;
pub mod repartition;
pub mod replay;
mod rows;
pub mod status;
pub mod tail;
pub mod verify;
pub mod views;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::capture::Template;
use crate::event::{Fault, Lsn};
use crate::kafka::Consumer;
use crate::kafka::probe::Access;
use crate::kafka::rights::{Names, Operation, Resource, Right};
use crate::postgres::{Session, slot};
use crate::run::Connector;

const SIGNAL_TIMEOUT: Duration = Duration::from_secs(120);
/// A run that starts again lets go of the slot for less than this.
const RESTART_PAUSE: Duration = Duration::from_secs(2);

/// What a command is about to do, for a person to agree to.
#[derive(Debug, Default, Serialize)]
pub struct Proposal {
    pub steps: Vec<String>,
    pub warnings: Vec<String>,
}

/// The lasting record of a repair.
fn audit_record(connector: &Connector, command: &str, details: serde_json::Value) -> serde_json::Value {
    serde_json::json!({
        "version": 1,
        "at": jiff::Timestamp::now().to_string(),
        "command": command,
        "connector": connector.name,
        "role": connector.postgres.conninfo.user,
        "details": details,
    })
}

/// The topics that exist and that some row of the connector could be sent to, with their partition counts.
async fn event_topics(
    connector: &Connector,
    consumer: &Consumer,
    known: &[&String],
) -> Result<Vec<(String, i32)>, Fault> {
    let (mut topics, is_rewritten) =
        (consumer.topics().await?, connector.sections().any(|outbox| outbox.rewrite.is_some()));
    topics.retain(|(topic, _)| {
        let is_internal = topic.starts_with("__")
            || topic.starts_with("outfall.checkpoints.")
            || *topic == connector.kafka.checkpoint_topic;
        !is_internal
            && (connector.kafka.event_topics.iter().any(|template| template.matches(topic))
                || (is_rewritten && known.contains(&topic)))
    });
    topics.sort();
    Ok(topics)
}

/// Fills a template, to ask about the topics of its form where none is known.
fn made_up_topic(template: &Template) -> String {
    template.literals().join("outfall-check")
}

/// As [`event_topics`], for a command that would take a topic that it may not see for an empty one.
/// `known` are topics that have been published to.
async fn readable_topics(
    connector: &Connector,
    consumer: &Consumer,
    known: &[&String],
) -> Result<Vec<(String, i32)>, Fault> {
    let visible = event_topics(connector, consumer, known).await?;
    let unseen = known.iter().filter(|topic| visible.iter().all(|(seen, _)| seen != **topic));
    let mut doubtful: BTreeMap<_, _> = unseen.map(|topic| (topic.to_string(), Names::one(topic))).collect();
    for template in &connector.kafka.event_topics {
        if !visible.iter().any(|(topic, _)| template.matches(topic)) {
            doubtful.insert(made_up_topic(template), Names::of(template));
        }
    }
    if !doubtful.is_empty() {
        let found = consumer.access(doubtful.keys().cloned().collect()).await?;
        if let Some(names) = found
            .iter()
            .find_map(|(topic, access)| doubtful.remove(topic).filter(|_| *access == Access::Hidden))
        {
            return Err(Right::new(Operation::Read, Resource::Topic(names)).denied("read from Kafka"));
        }
    }
    Ok(visible)
}

/// A user's `--where`. The line break ends any comment in it.
fn user_condition(condition: Option<&str>) -> String {
    condition.map_or("true".to_owned(), |condition| format!("({condition}\n)"))
}

/// Whether the connector has acted on the signal at `lsn`. It waits only while an instance is running.
async fn wait_for_signal(connector: &Connector, session: &Session, lsn: Lsn) -> Result<bool, Fault> {
    let (began, mut held_at) = (Instant::now(), None);
    while let Some(state) = slot::read(session, &connector.postgres).await? {
        held_at = state.holder.map(|_| Instant::now()).or(held_at);
        if state.slot.confirmed_lsn > lsn {
            return Ok(true);
        } else if began.elapsed() >= SIGNAL_TIMEOUT || held_at.is_none_or(|at| at.elapsed() >= RESTART_PAUSE)
        {
            break;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(false)
}
