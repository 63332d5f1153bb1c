//! Tells a connector's topics from those of other connectors. Several can have one pattern, such as the default
//! `outbox.event.{aggregatetype}`, so a topic's name is not enough.

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::Fault;

use crate::config::{CheckpointLocation, Connector};
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline;
use crate::postgres::Session;

/// Whether the connector has published to the topic, or its file gives the topic's whole name.
pub fn is_own(connector: &Connector, checkpoint: Option<&Checkpoint>, topic: &str) -> bool {
    checkpoint.is_some_and(|checkpoint| checkpoint.partitions.contains_key(topic))
        || connector.kafka.event_topics.iter().any(|template| template.literals() == [topic])
        || connector.side_topics().any(|template| template.matches(topic))
}

/// Reads the checkpoint. It connects to Postgres only if the checkpoint is there.
pub async fn read_checkpoint(connector: &Connector) -> Result<Option<Checkpoint>, Fault> {
    let session = match connector.checkpoints {
        CheckpointLocation::Kafka => None,
        CheckpointLocation::Postgres => Some(Session::connect(&connector.postgres.conninfo).await?),
    };
    pipeline::peek_checkpoint(connector, session.as_ref(), None, ReadMode::Settled).await
}
