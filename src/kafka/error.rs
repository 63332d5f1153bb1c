//! The one table that turns Kafka's error codes into a [`Fault`].

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Kafka};

use super::permissions::{Names, Operation, Permission, Resource};
use super::settings::Settings;

pub fn code_of(error: &KafkaError) -> Kafka {
    match error {
        KafkaError::AdminOp(code) => *code,
        error => error.rdkafka_error_code().unwrap_or(Kafka::Fail),
    }
}

/// `doing` completes "could not ...". A denied topic or group is for the caller to name.
pub fn fault(settings: &Settings, doing: &str, code: Kafka, detail: &str) -> Fault {
    match code {
        Kafka::TransactionalIdAuthorizationFailed => {
            return Permission::new(
                Operation::Write,
                Resource::TransactionalId(Names::one(&settings.transactional_id)),
            )
            .denied(doing);
        }
        Kafka::ClusterAuthorizationFailed => return no_producer_id(settings, doing),
        _ => {}
    }
    let (kind, fix) = advice(code);
    let detail =
        if detail.is_empty() { String::new() } else { format!(": {}", printable(detail.as_bytes())) };
    Fault::new(kind, format!("could not {doing}: {code}{detail}"), fix)
}

/// Asking for a producer id is the only thing that Outfall does to the cluster itself.
fn no_producer_id(settings: &Settings, doing: &str) -> Fault {
    let mut fault = Permission::new(Operation::IdempotentWrite, Resource::Cluster).denied(doing);
    if let Some(topic) = settings.event_topics.first() {
        let write = Permission::new(Operation::Write, Resource::Topic(Names::of(topic)));
        fault.cause += &format!(", which with ACLs on Kafka 2.8 or later means that it denies {write} too");
        fault.fix = format!("Grant {}. With IAM or an older Kafka: {}", write.grant(), fault.fix);
    }
    fault
}

/// librdkafka's text for a single bad setting quotes its value, so only the key is kept.
pub fn cannot_create(error: KafkaError) -> Fault {
    let reason = match error {
        KafkaError::ClientConfig(_, _, key, _) => format!("it does not accept the value of {key:?}"),
        KafkaError::ClientCreation(reason) => printable(reason.as_bytes()),
        _ => "a setting holds a NUL character".into(),
    };
    Fault::new(
        if reason.starts_with("ssl.") { Code::Tls } else { Code::KafkaSetup },
        format!("librdkafka refuses its settings: {reason}"),
        "Correct [kafka.properties].",
    )
}

fn advice(code: Kafka) -> (Code, &'static str) {
    match code {
        Kafka::Fenced | Kafka::ProducerFenced | Kafka::InvalidProducerEpoch => (
            Code::Fenced,
            "Another instance took over, or a transaction timed out. If this repeats, check that no other connector has this `kafka.transactional_id`.",
        ),
        Kafka::TopicAuthorizationFailed | Kafka::GroupAuthorizationFailed => {
            (Code::KafkaDenied, "`outfall check <file>` names the right that is missing.")
        }
        Kafka::InvalidTransactionTimeout => (
            Code::KafkaSetup,
            "Set \"transaction.timeout.ms\" in [kafka.properties] to at most the broker's transaction.max.timeout.ms.",
        ),
        Kafka::UnsupportedFeature
        | Kafka::UnsupportedVersion
        | Kafka::UnsupportedForMessageFormat
        | Kafka::UnsupportedCompressionType => (
            Code::KafkaSetup,
            "Use a broker that has transactions and idempotent producers, and the chosen compression.",
        ),
        Kafka::InvalidReplicationFactor
        | Kafka::InvalidPartitions
        | Kafka::PolicyViolation
        | Kafka::InvalidConfig
        | Kafka::InvalidTopic => {
            (Code::Topic, "Correct `kafka.create_topics`, or create the topic yourself.")
        }
        _ => (
            Code::KafkaUnavailable,
            "If this lasts, check that the brokers are up, that `kafka.brokers` and their advertised addresses can be reached, and that security.protocol is the port's.",
        ),
    }
}
