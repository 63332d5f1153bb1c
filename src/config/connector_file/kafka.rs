//! Reads the `[kafka]` section: the brokers, the delivery mode and the topics.

use outfall_core::capture::check_topic_name;

use super::kafka_login::{Login, read_login};
use super::new_topics::{read_create_topics, read_topic_group};
use crate::config::connector::CheckpointLocation;
use crate::config::defaults::{default_checkpoint_topic, default_transactional_id};
use crate::config::environment::Environment;
use crate::config::section::{Field, Section};
use crate::kafka::{Delivery, Settings};
use crate::support::credentials::aws;

pub struct KafkaSection {
    pub settings: Settings,
    pub checkpoints: CheckpointLocation,
}

pub fn read_kafka(
    mut section: Section<'_>,
    connector_name: &str,
    environment: &Environment<'_>,
    aws: &aws::Settings,
) -> Option<KafkaSection> {
    let worker_cluster = environment.defaults.cluster.as_ref();
    let brokers = read_brokers(&mut section, worker_cluster).unwrap_or_default();
    let delivery = section.choose(
        "delivery",
        &[("exactly-once", Delivery::ExactlyOnce), ("at-least-once", Delivery::AtLeastOnce)],
    );
    let checkpoints = section.get("checkpoints").and_then(|field| read_checkpoint_store(&field, delivery));
    let checkpoint_topic = section.legal_name(
        "checkpoint_topic",
        "A topic's name has at most 249 ASCII letters, digits, '.', '_' and '-'.",
        |topic| check_topic_name(topic.as_bytes()).is_ok(),
    );
    let transactional_id = section.text("transactional_id");
    let create_topics = section.get("create_topics").and_then(|field| read_create_topics(&field));
    let group_defaults = create_topics.clone().unwrap_or_default();
    let mut topic_groups = Vec::new();
    for item in section.get("topic_groups").iter().flat_map(Field::items) {
        topic_groups.extend(read_topic_group(&item, &group_defaults));
    }
    // The worker's credentials are sent only to the worker's own brokers.
    let broker_list = brokers.join(",");
    let inherited_login = worker_cluster.filter(|cluster| cluster.brokers == broker_list);
    let Login { properties, tokens } = read_login(&mut section, &brokers, inherited_login, aws);
    section.finish();

    if broker_list.is_empty() {
        return None;
    }
    let settings = Settings {
        brokers: broker_list,
        delivery,
        checkpoint_topic: checkpoint_topic.unwrap_or_else(|| default_checkpoint_topic(connector_name)),
        transactional_id: transactional_id.unwrap_or_else(|| default_transactional_id(connector_name)),
        connectors_topic: environment.defaults.connectors_topic.clone(),
        create_topics,
        topic_groups,
        // The caller sets this when it has read the sources.
        event_topics: Vec::new(),
        properties,
        tokens,
    };
    Some(KafkaSection { settings, checkpoints: checkpoints.unwrap_or(CheckpointLocation::Kafka) })
}

/// Reads `brokers`, which defaults to the worker's brokers and is required if the worker has none.
fn read_brokers(section: &mut Section<'_>, worker_cluster: Option<&Settings>) -> Option<Vec<String>> {
    let field = match worker_cluster {
        Some(_) => section.get("brokers"),
        None => section.require("brokers", "brokers = \"host:9092\""),
    };
    let Some(field) = field else {
        return Some(worker_cluster?.brokers.split(',').map(str::to_owned).collect());
    };
    let brokers = field.list()?;
    if brokers.is_empty() || brokers.iter().any(|broker| broker.contains('@')) {
        return field
            .refuse("is not a list of host:port", "Correct it. Credentials go in [kafka.properties].");
    }
    Some(brokers)
}

fn read_checkpoint_store(field: &Field<'_>, delivery: Delivery) -> Option<CheckpointLocation> {
    let store =
        field.choice(&[("kafka", CheckpointLocation::Kafka), ("postgres", CheckpointLocation::Postgres)])?;
    if store == CheckpointLocation::Postgres && delivery == Delivery::ExactlyOnce {
        field.report(
            "is \"postgres\", but exactly-once needs the checkpoint inside the Kafka transaction",
            "Remove it, or set `delivery = \"at-least-once\"`.",
        );
    }
    Some(store)
}
