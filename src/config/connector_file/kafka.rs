//! Reads the `[kafka]` and `[kafka.properties]` sections: the brokers, the delivery mode and the login.

use outfall_core::capture::check_topic_name;
use outfall_core::text::quoted;

use super::new_topics::{read_create_topics, read_topic_group};
use crate::config::connector::CheckpointLocation;
use crate::config::defaults::{default_checkpoint_topic, default_transactional_id};
use crate::config::environment::Environment;
use crate::config::section::{Field, Section};
use crate::kafka::properties::{self, Properties};
use crate::kafka::{Delivery, Settings, security};
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::aws::{self, Signer};

pub struct KafkaSection {
    pub settings: Settings,
    pub checkpoints: CheckpointLocation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Auth {
    Properties,
    MskIam,
}

struct Login {
    properties: Properties,
    signer: Option<Signer>,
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
    let Login { properties, signer } = read_login(&mut section, &brokers, inherited_login, aws);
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
        signer,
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

/// Reads `auth` and `properties`, and adds what the connector inherits from `worker_cluster`.
fn read_login(
    section: &mut Section<'_>,
    brokers: &[String],
    worker_cluster: Option<&Settings>,
    aws: &aws::Settings,
) -> Login {
    let auth_choices = [("msk-iam", Auth::MskIam), ("properties", Auth::Properties)];
    let auth = section.get("auth").and_then(|field| field.choice(&auth_choices));
    let properties_field = section.get("properties");
    let entries = properties_field.as_ref().map(Field::leaves).unwrap_or_default();
    let mut login = Login { properties: read_properties(&entries), signer: None };
    let are_all_properties_valid = login.properties.len() == entries.len();

    if auth == Some(Auth::MskIam) {
        login.signer = Some(Signer::new(aws, brokers.first().map_or("", |broker| broker)));
    }
    if let Some(worker_cluster) = worker_cluster {
        inherit_login(&mut login, auth, worker_cluster);
    }
    // A rejected property has been reported already, and its absence could cause a second message here.
    if let Err((cause, fix)) = security::check(&login.properties, brokers, login.signer.is_some())
        && let Some(field) = properties_field
        && are_all_properties_valid
    {
        field.report_without_key(&format!("in [kafka.properties], {cause}"), fix);
    }
    login
}

/// Adds the worker's properties that the file does not set.
///
/// A file with its own login inherits no `sasl.*` property, so that two logins are never mixed.
fn inherit_login(login: &mut Login, auth: Option<Auth>, worker_cluster: &Settings) {
    let is_sasl = |name: &String| name.starts_with("sasl.");
    let has_own_login = auth.is_some() || login.properties.keys().any(is_sasl);
    for (name, value) in &worker_cluster.properties {
        if !(has_own_login && is_sasl(name)) {
            login.properties.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }
    let may_use_workers_signer = !has_own_login || auth == Some(Auth::MskIam);
    if may_use_workers_signer && worker_cluster.signer.is_some() {
        login.signer = worker_cluster.signer.clone();
    }
}

/// Returns the valid entries of `[kafka.properties]` under their canonical names, and reports the others.
fn read_properties(entries: &[(String, Field<'_>)]) -> Properties {
    let mut properties = Properties::new();
    for (key, field) in entries {
        let Some(value) = field.reloading_scalar() else { continue };
        match properties::check(key, value.initial()) {
            Err((cause, fix)) => field.report_without_key(&format!("in [kafka.properties], {cause}"), fix),
            Ok(name) if properties.contains_key(&name) => {
                field.report(&format!("sets {} a second time", quoted(&name)), "Remove one.");
            }
            Ok(name) if security::may_rotate(&name) => {
                properties.insert(name, value);
            }
            Ok(name) => {
                properties.insert(name, ReloadingSecret::fixed(value.initial()));
            }
        }
    }
    properties
}
