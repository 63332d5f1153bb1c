//! Creates topics, reads their settings, and lists and deletes consumer groups.
//!
//! These calls are rare, so each one connects a client of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::context::Context;
use super::error::code_of;
use super::login;
use super::permissions::{Operation, Permission, Resource};
use super::settings::{NewTopics, Settings};
use super::shared::Shared;

const TIMEOUT: Duration = Duration::from_secs(15);
/// As a partition count or a replication factor, this asks for the broker's default.
const BROKER_DEFAULT: i32 = -1;

enum Creation {
    Created,
    AlreadyExists,
}

async fn connect(settings: &Settings) -> Result<Shared<AdminClient<Context>>, Fault> {
    login::connect(settings, || settings.client_config()).await
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

/// Creates the topic, unless it exists already.
///
/// If the broker refuses the topic's config, the topic is created without `optional_config`, since hosted
/// services allow few settings.
pub async fn create_topic(
    settings: &Settings,
    name: &str,
    spec: &NewTopics,
    optional_config: &[(&str, &str)],
) -> Result<(), Fault> {
    if let Creation::Created = request_topic(settings, name, spec, optional_config, options()).await? {
        tracing::info!("created the topic {}", quoted(name));
    }
    Ok(())
}

/// Fails if [`create_topic`] would fail, but creates nothing.
pub async fn validate_topic_creation(
    settings: &Settings,
    name: &str,
    spec: &NewTopics,
    optional_config: &[(&str, &str)],
) -> Result<(), Fault> {
    request_topic(settings, name, spec, optional_config, options().validate_only(true)).await?;
    Ok(())
}

async fn request_topic(
    settings: &Settings,
    name: &str,
    spec: &NewTopics,
    optional_config: &[(&str, &str)],
    options: AdminOptions,
) -> Result<Creation, Fault> {
    let client = connect(settings).await?;
    let partitions = spec.partitions.unwrap_or(BROKER_DEFAULT);
    let replication_factor = spec.replication_factor.unwrap_or(BROKER_DEFAULT);
    let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(replication_factor));
    for (key, value) in &spec.config {
        topic.config.push((key, value));
    }
    topic.config.extend(optional_config);
    let code = loop {
        let outcomes = client.call_in_place(|admin| admin.create_topics([&topic], &options)).await;
        let code = match outcomes.map(|mut outcomes| outcomes.pop()) {
            Ok(Some(Ok(_))) => return Ok(Creation::Created),
            Ok(Some(Err((_, Kafka::TopicAlreadyExists))) | None) => return Ok(Creation::AlreadyExists),
            Ok(Some(Err((_, code)))) => code,
            Err(error) => break code_of(&error),
        };
        let is_config_refused =
            matches!(code, Kafka::PolicyViolation | Kafka::InvalidConfig | Kafka::InvalidRequest);
        let has_optional_config = topic.config.len() > spec.config.len();
        if !(is_config_refused && has_optional_config) {
            break code;
        }
        topic.config.truncate(spec.config.len());
    };
    let action = format!("create the topic {}", quoted(name));
    Err(match code {
        Kafka::TopicAuthorizationFailed | Kafka::ClusterAuthorizationFailed => {
            Permission::new(Operation::Create, Resource::topic(name)).denied(&action)
        }
        _ => client.context().fault(&action, code, ""),
    })
}

/// Returns, for each group, whether it is gone now. Kafka does not delete a group that still has a member.
pub async fn delete_groups(settings: &Settings, groups: &[&str]) -> Result<Vec<bool>, Fault> {
    let client = connect(settings).await?;
    let options = options();
    let fault = |group: &str, code| {
        let action = format!("delete the group {}", quoted(group));
        match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Delete, Resource::group(group)).denied(&action)
            }
            _ => client.context().fault(&action, code, ""),
        }
    };
    let outcomes = client.call_in_place(|admin| admin.delete_groups(groups, &options)).await;
    let outcomes = outcomes.map_err(|error| fault(&groups.join(", "), code_of(&error)))?;
    let is_gone = |outcome| match outcome {
        Ok(_) | Err((_, Kafka::GroupIdNotFound)) => Ok(true),
        Err((_, Kafka::NonEmptyGroup)) => Ok(false),
        Err((group, code)) => Err(fault(String::as_str(&group), code)),
    };
    outcomes.into_iter().map(is_gone).collect()
}

/// The names of the consumer groups that this client may see.
pub async fn groups(settings: &Settings) -> Result<Vec<String>, Fault> {
    let client = connect(settings).await?;
    let list = |admin: &AdminClient<Context>| {
        let list = admin.inner().fetch_group_list(None, TIMEOUT).map_err(|error| code_of(&error))?;
        Ok(list.groups().iter().map(|group| group.name().to_owned()).collect())
    };
    client.call(list).await?.map_err(|code| client.context().fault("list the consumer groups", code, ""))
}

/// The topic's config. It is empty if it cannot be read, because the permission to read it is optional.
pub async fn topic_settings(settings: &Settings, topic: &str) -> BTreeMap<String, String> {
    let Ok(client) = connect(settings).await else { return BTreeMap::new() };
    let options = options();
    let resource = ResourceSpecifier::Topic(topic);
    let described = client.call_in_place(|admin| admin.describe_configs([&resource], &options)).await;
    let entries = described.unwrap_or_default().into_iter().flatten().flat_map(|resource| resource.entries);
    entries.filter_map(|entry| Some((entry.name, entry.value?))).collect()
}
