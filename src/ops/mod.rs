//! What an operator can ask for, one file each. They return values and print nothing.

pub mod check;
pub mod drop;
pub mod init;
pub mod recover;
pub mod status;
pub mod tail;

use serde::Serialize;

use crate::event::Fault;
use crate::kafka::Consumer;
use crate::run::Connector;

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
async fn event_topics(connector: &Connector, consumer: &Consumer) -> Result<Vec<(String, i32)>, Fault> {
    let mut topics = consumer.topics().await?;
    topics.retain(|(topic, _)| {
        let is_internal = topic.starts_with("__")
            || topic.starts_with("outfall.checkpoints.")
            || *topic == connector.kafka.checkpoint_topic;
        !is_internal && connector.outboxes.iter().any(|outbox| outbox.topic.matches(topic))
    });
    topics.sort();
    Ok(topics)
}
