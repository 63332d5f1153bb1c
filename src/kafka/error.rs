//! The one table that turns Kafka's error codes into a [`Fault`].

use std::sync::Mutex;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Kafka};

use crate::event::text::printable;
use crate::event::{Code, Fault};

/// A client's last complaint. A refused connection or login shows only here; the call just times out.
#[derive(Default)]
pub struct Context {
    last: Mutex<Option<(Kafka, String)>>,
}

impl Context {
    pub fn note(&self, code: Kafka, reason: &str) {
        tracing::debug!("librdkafka: {}", printable(reason.as_bytes()));
        if code != Kafka::AllBrokersDown
            && let Ok(mut last) = self.last.lock()
        {
            *last = Some((code, printable(reason.as_bytes())));
        }
    }

    /// `doing` completes "could not ...".
    pub fn fault(&self, doing: &str, code: Kafka, detail: &str) -> Fault {
        let is_vague = advice(code).0 == Code::KafkaUnavailable;
        match self.last.lock().ok().and_then(|last| last.clone()).filter(|_| is_vague) {
            Some((last, reason))
                if advice(last).0 == Code::KafkaDenied && last != Kafka::GroupAuthorizationFailed =>
            {
                fault(doing, last, &reason)
            }
            Some((_, reason)) => fault(doing, code, &reason),
            None => fault(doing, code, detail),
        }
    }
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("librdkafka: {}", printable(message.as_bytes()));
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.note(code_of(&error), reason);
    }
}

impl ConsumerContext for Context {}

pub fn code_of(error: &KafkaError) -> Kafka {
    match error {
        KafkaError::AdminOp(code) => *code,
        error => error.rdkafka_error_code().unwrap_or(Kafka::Fail),
    }
}

pub fn fault(doing: &str, code: Kafka, detail: &str) -> Fault {
    let (kind, fix) = advice(code);
    let detail =
        if detail.is_empty() { String::new() } else { format!(": {}", printable(detail.as_bytes())) };
    Fault::new(kind, format!("could not {doing}: {code}{detail}"), fix)
}

/// librdkafka's text for a single bad setting quotes its value, so only the key is kept.
pub fn cannot_create(error: KafkaError) -> Fault {
    let reason = match error {
        KafkaError::ClientConfig(_, _, key, _) => format!("it does not accept the value of {key:?}"),
        KafkaError::ClientCreation(reason) => printable(reason.as_bytes()),
        _ => "a setting holds a NUL character".into(),
    };
    Fault::new(
        Code::KafkaSetup,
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
        Kafka::TopicAuthorizationFailed => (
            Code::KafkaDenied,
            "Grant Write on the event topics, and Read and Write on the checkpoint topic. Making a topic takes Create.",
        ),
        Kafka::TransactionalIdAuthorizationFailed => {
            (Code::KafkaDenied, "Grant Write on the transactional id.")
        }
        Kafka::ClusterAuthorizationFailed | Kafka::GroupAuthorizationFailed => {
            (Code::KafkaDenied, "Grant the right that the broker's log names.")
        }
        Kafka::Authentication | Kafka::SaslAuthenticationFailed | Kafka::SSL => {
            (Code::KafkaDenied, "Check the security settings in [kafka.properties].")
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
            "If this lasts, check that the brokers are up, and that `kafka.brokers` and their advertised addresses can be reached.",
        ),
    }
}
