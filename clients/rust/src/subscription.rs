//! The Kafka consumer setup that `GatedConsumer` and `Processor` share.

use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, TopicPartitionList};

use crate::gate::{Gate, Settings, SetupError};

pub const SEEK_TIMEOUT: Duration = Duration::from_secs(10);
/// librdkafka's default for `client.id`.
const DEFAULT_CLIENT_ID: &str = "rdkafka";

/// Opens the gate, and derives this version's consumer config from the baseline's.
///
/// With the returned config, librdkafka commits only the offsets that the caller stores.
pub async fn open_gate(
    config: &ClientConfig,
    settings: Settings,
) -> Result<(Gate, ClientConfig), SetupError> {
    let setup_error = |message: &str| SetupError(message.into());
    if config.get("isolation.level").is_some_and(|level| !level.trim().eq_ignore_ascii_case("read_committed"))
    {
        return Err(setup_error(
            "isolation.level must be read_committed, or aborted events are handled. Remove it.",
        ));
    }
    let group = config.get("group.id").map(str::to_owned).or_else(|| settings.service.clone());
    let group = group.ok_or_else(|| setup_error("neither group.id nor OUTFALL_SERVICE is set. Set one."))?;

    // `Gate::open` can block for a minute. A plain thread, unlike `spawn_blocking`, does not delay the runtime's shutdown.
    let (sender, opened) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(Gate::open(&settings, &group)).is_ok());
    let gate = opened.await.map_err(|_| setup_error("the gate could not be opened"))??;
    let client_id = gate.client_id(config.get("client.id").unwrap_or(DEFAULT_CLIENT_ID));
    let mut config = config.clone();
    config.set("client.id", client_id);
    config.set("group.id", gate.group()).set("isolation.level", "read_committed");
    config.set("enable.auto.commit", "true").set("enable.auto.offset.store", "false");
    if gate.sandbox().is_some() {
        // The route map has set the group's offsets, so the reset applies only to new partitions. Commits are
        // frequent because a release waits for them.
        config.set("auto.offset.reset", "earliest").set("auto.commit.interval.ms", "200");
    }
    Ok((gate, config))
}

/// Requests a snapshot of each topic. A name that starts with `^` is a pattern, and is skipped.
pub fn watch_topics(gate: &Gate, topics: &[&str]) {
    for topic in topics {
        if !topic.starts_with('^') {
            gate.watch(topic);
        }
    }
}

pub fn single_partition(topic: &str, partition: i32) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition(topic, partition);
    list
}

/// Whether the consumer must stop. librdkafka recovers from all other errors by itself.
pub fn is_fatal(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AutoOffsetReset, GroupAuthorizationFailed, TopicAuthorizationFailed};
    matches!(error, KafkaError::MessageConsumptionFatal(_))
        || matches!(
            error.rdkafka_error_code(),
            Some(AutoOffsetReset | GroupAuthorizationFailed | TopicAuthorizationFailed)
        )
}
