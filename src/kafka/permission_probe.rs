//! Finds out which rights a connector lacks, without writing anything.

use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::context::Context;
use super::ffi::{self, RawProducer};
use super::login::log_in;
use super::permissions::Operation;
use super::settings::{Delivery, Settings};
use super::topics::METADATA_TIMEOUT;

const PATIENCE: Duration = Duration::from_secs(15);
const SLICE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// It may not even be described, so nobody can tell whether it exists.
    Hidden,
    Absent,
    /// `None`: the broker does not say what is allowed.
    Present(Option<Vec<Operation>>),
}

impl Access {
    pub fn denies(&self, operation: Operation) -> bool {
        match self {
            Access::Hidden => true,
            Access::Present(Some(allowed)) => !allowed.contains(&operation),
            Access::Absent | Access::Present(None) => false,
        }
    }

    /// Blocks.
    pub(super) fn of(
        client: &rdkafka::client::Client<Context>,
        topics: &[String],
    ) -> Result<Vec<(String, Access)>, Kafka> {
        let access = |(topic, description)| match description {
            Ok(ffi::Description { allowed, .. }) => (topic, Access::Present(allowed)),
            Err(Kafka::TopicAuthorizationFailed) => (topic, Access::Hidden),
            Err(Kafka::UnknownTopicOrPartition | Kafka::UnknownTopic) => (topic, Access::Absent),
            Err(_) => (topic, Access::Present(None)),
        };
        Ok(ffi::describe_topics(client, topics, METADATA_TIMEOUT)?.into_iter().map(access).collect())
    }
}

/// Whether the connector may have a producer id, which every write needs. The client that asks is of
/// no further use: the answer leaves it in a state in which it opens no connection.
pub async fn producer_id(settings: &Settings) -> Result<(), Fault> {
    let (context, mut config) = (Context::new(settings), settings.producer_config(settings.batch_bytes()));
    // A broker checks the right to a transactional id first, the time-out next, and only then fences.
    if settings.delivery == Delivery::ExactlyOnce {
        config.set("transaction.timeout.ms", i32::MAX.to_string());
    }
    let native = log_in(settings, RawProducer::new(&config, context)?).await?;
    let (delivery, deadline) = (settings.delivery, Instant::now() + PATIENCE);
    let ask = move |native: &RawProducer| {
        while Instant::now() < deadline {
            match delivery {
                Delivery::ExactlyOnce => match native.init_transactions(SLICE) {
                    Err(error) if error.is_retriable => {}
                    Err(error) if error.code != Kafka::InvalidTransactionTimeout => {
                        return Err(error.code);
                    }
                    _ => return Ok(()),
                },
                Delivery::AtLeastOnce if native.has_asked_for_id() => {
                    // Answers are dealt with in order, so after this one the verdict is in.
                    ffi::greet(native.client(), METADATA_TIMEOUT);
                    return native.client().fatal_error().map_or(Ok(()), |(code, _)| Err(code));
                }
                Delivery::AtLeastOnce => std::thread::sleep(SLICE),
            }
        }
        Err(Kafka::OperationTimedOut)
    };
    native.call(ask).await?.map_err(|code| {
        native.drain();
        native.client().context().fault("get a producer id from Kafka", code, "")
    })
}
