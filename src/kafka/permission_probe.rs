//! Finds out which Kafka permissions a connector lacks, without writing anything.

use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::ffi::{KafkaClient, RawProducer};
use super::login;
use super::permissions::Operation;
use super::settings::{Delivery, Settings};
use super::shared::Shared;
use super::topics::METADATA_TIMEOUT;

const PRODUCER_ID_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What a client may do with a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// The client may not even describe the topic, so it cannot tell whether the topic exists.
    Hidden,
    Absent,
    /// The topic exists. The list has the allowed operations, or is `None` if the broker does not tell.
    Present(Option<Vec<Operation>>),
}

impl Access {
    /// Whether the operation is known to be denied.
    pub fn denies(&self, operation: Operation) -> bool {
        match self {
            Access::Hidden => true,
            Access::Present(Some(allowed)) => !allowed.contains(&operation),
            Access::Absent | Access::Present(None) => false,
        }
    }
}

/// Returns Kafka's answer: the access to each topic, or an error code. The names must differ from each other.
pub(super) async fn topic_access<T: KafkaClient>(
    client: &Shared<T>,
    topics: Vec<String>,
) -> Result<Result<Vec<(String, Access)>, Kafka>, Fault> {
    let describe = move |client: &T| {
        let mut found = Vec::new();
        for (topic, description) in client.client_ref().describe_topics(&topics, METADATA_TIMEOUT)? {
            let access = match description {
                Ok(description) => Access::Present(description.allowed),
                Err(Kafka::TopicAuthorizationFailed) => Access::Hidden,
                Err(Kafka::UnknownTopicOrPartition | Kafka::UnknownTopic) => Access::Absent,
                Err(_) => Access::Present(None),
            };
            found.push((topic, access));
        }
        Ok(found)
    };
    client.call(describe).await
}

/// Fails if the connector may not get a producer id, which every write needs.
///
/// The probe has a producer of its own, because a producer opens no more connections after such an answer.
pub async fn producer_id(settings: &Settings) -> Result<(), Fault> {
    let configure = || {
        let mut config = settings.producer_config(settings.batch_bytes());
        // A broker checks the permission for the transactional id first, then the timeout, and only then
        // fences. So with a timeout that no broker accepts, the probe cannot fence a running connector.
        if settings.delivery == Delivery::ExactlyOnce {
            config.set("transaction.timeout.ms", i32::MAX.to_string());
        }
        config
    };
    let producer: Shared<RawProducer> = login::connect(settings, configure).await?;
    let deadline = Instant::now() + PRODUCER_ID_TIMEOUT;
    let outcome = match settings.delivery {
        Delivery::ExactlyOnce => {
            producer.call(move |producer| probe_transactional(producer, deadline)).await?
        }
        Delivery::AtLeastOnce => producer.call(move |producer| probe_idempotent(producer, deadline)).await?,
    };
    outcome.map_err(|code| {
        producer.drain();
        producer.context().fault("get a producer id from Kafka", code, "")
    })
}

/// Blocks. A complaint about the timeout counts as success, since the permission is checked before that.
fn probe_transactional(producer: &RawProducer, deadline: Instant) -> Result<(), Kafka> {
    while Instant::now() < deadline {
        match producer.init_transactions(POLL_INTERVAL) {
            Err(error) if error.is_retriable => {}
            Err(error) if error.code != Kafka::InvalidTransactionTimeout => return Err(error.code),
            _ => return Ok(()),
        }
    }
    Err(Kafka::OperationTimedOut)
}

/// Blocks. An idempotent producer asks for its id by itself, and has a fatal error if it is denied.
fn probe_idempotent(producer: &RawProducer, deadline: Instant) -> Result<(), Kafka> {
    while Instant::now() < deadline {
        if producer.requests().has_producer_id_response() {
            // librdkafka handles responses in order, so after this ping it has handled the one with the id.
            producer.client_ref().ping(METADATA_TIMEOUT);
            return match producer.fatal_error() {
                Some((code, _)) => Err(code),
                None => Ok(()),
            };
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Err(Kafka::OperationTimedOut)
}
