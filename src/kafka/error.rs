//! Turns Kafka's error codes into a [`Fault`].

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Kafka};

use super::error_text;
use super::permissions::{Names, Operation, Permission, Resource};
use super::settings::Settings;

pub fn code_of(error: &KafkaError) -> Kafka {
    match error {
        KafkaError::AdminOp(code) => *code,
        error => error.rdkafka_error_code().unwrap_or(Kafka::Fail),
    }
}

/// The fault for a failed call. `action` completes the sentence "could not ...".
///
/// The code does not say which topic or group was denied, so a caller that knows should report that itself.
pub fn fault(settings: &Settings, action: &str, code: Kafka, detail: &str) -> Fault {
    match code {
        Kafka::TransactionalIdAuthorizationFailed => {
            let resource = Resource::TransactionalId(Names::one(&settings.transactional_id));
            return Permission::new(Operation::Write, resource).denied(action);
        }
        Kafka::ClusterAuthorizationFailed => return producer_id_denied(settings, action),
        _ => {}
    }
    let (fault_code, fix) = advice(code);
    let detail =
        if detail.is_empty() { String::new() } else { format!(": {}", printable(detail.as_bytes())) };
    Fault::new(fault_code, format!("could not {action}: {code}{detail}"), fix)
}

/// The fault for a denied operation on the cluster. Outfall has only one: asking for a producer id.
fn producer_id_denied(settings: &Settings, action: &str) -> Fault {
    let mut fault = Permission::new(Operation::IdempotentWrite, Resource::Cluster).denied(action);
    if let Some(topic) = settings.event_topics.first() {
        let write = Permission::new(Operation::Write, Resource::Topic(Names::of(topic)));
        fault.cause += &format!(", which with ACLs on Kafka 2.8 or later means that it denies {write} too");
        fault.fix = format!("Grant {}. With IAM or an older Kafka: {}", write.grant(), fault.fix);
    }
    fault
}

/// The fault for a client that could not be created. librdkafka's text for a single bad setting quotes the
/// value, which may be a secret, so only the key is shown.
pub fn cannot_create(error: KafkaError) -> Fault {
    let reason = match error {
        KafkaError::ClientConfig(_, _, key, _) => format!("it does not accept the value of {key:?}"),
        KafkaError::ClientCreation(reason) => printable(reason.as_bytes()),
        _ => "a setting holds a NUL character".into(),
    };
    let code = if error_text::blames_tls_setting(&reason) { Code::Tls } else { Code::KafkaSetup };
    Fault::new(code, format!("librdkafka refuses its settings: {reason}"), "Correct [kafka.properties].")
}

/// The fault code and the fix for an error code.
fn advice(code: Kafka) -> (Code, &'static str) {
    match code {
        Kafka::Fenced | Kafka::ProducerFenced | Kafka::InvalidProducerEpoch => (
            Code::Fenced,
            "Another instance took over, or a transaction timed out. If this repeats, check that no other connector has this `kafka.transactional_id`.",
        ),
        Kafka::TopicAuthorizationFailed | Kafka::GroupAuthorizationFailed => {
            (Code::KafkaDenied, "`outfall check <file>` names the permission that is missing.")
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
            "If this continues, check that the brokers are up, that `kafka.brokers` and their advertised addresses can be reached, and that security.protocol is the protocol that their port expects.",
        ),
    }
}
