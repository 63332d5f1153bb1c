//! Making topics and reading their settings. Each call has a client of its own, as calls are rare.

use std::collections::BTreeMap;
use std::time::Duration;

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::context::Context;
use super::error::{cannot_create, code_of};
use super::login::log_in;
use super::permissions::{Operation, Permission, Resource};
use super::settings::{NewTopics, Settings};
use super::threads::Shared;

const TIMEOUT: Duration = Duration::from_secs(15);

async fn connect(settings: &Settings) -> Result<(Shared<AdminClient<Context>>, AdminOptions), Fault> {
    let context = Context::new(settings);
    let client = settings.client_config().create_with_context(context).map_err(cannot_create)?;
    let options = AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT));
    Ok((log_in(settings, client).await?, options))
}

/// It is no error if somebody else was quicker. `wishes` are settings to do without where they are
/// refused, since hosted services allow few.
pub async fn create_topic(
    settings: &Settings,
    name: &str,
    shape: &NewTopics,
    wishes: &[(&str, &str)],
) -> Result<(), Fault> {
    if request_topic(settings, name, shape, wishes, false).await? {
        tracing::info!("created the topic {}", quoted(name));
    }
    Ok(())
}

/// Fails where making the topic would.
pub async fn rehearse_topic(
    settings: &Settings,
    name: &str,
    shape: &NewTopics,
    wishes: &[(&str, &str)],
) -> Result<(), Fault> {
    request_topic(settings, name, shape, wishes, true).await.map(drop)
}

/// Returns whether the topic was absent.
async fn request_topic(
    settings: &Settings,
    name: &str,
    shape: &NewTopics,
    wishes: &[(&str, &str)],
    is_rehearsal: bool,
) -> Result<bool, Fault> {
    let ((client, options), doing) = (connect(settings).await?, format!("create the topic {}", quoted(name)));
    let musts = shape.config.iter().map(|(name, value)| (&**name, &**value));
    let (options, mut config) =
        (options.validate_only(is_rehearsal), Vec::from_iter(musts.chain(wishes.iter().copied())));
    let code = loop {
        let topic = NewTopic {
            config: config.clone(),
            ..NewTopic::new(
                name,
                shape.partitions.unwrap_or(-1),
                TopicReplication::Fixed(shape.replication_factor.unwrap_or(-1)),
            )
        };
        match client.create_topics([&topic], &options).await.map(|mut all| all.pop()) {
            Ok(Some(Ok(_))) => return Ok(true),
            Ok(Some(Err((_, Kafka::TopicAlreadyExists))) | None) => return Ok(false),
            Ok(Some(Err((_, Kafka::PolicyViolation | Kafka::InvalidConfig | Kafka::InvalidRequest))))
                if config.len() > shape.config.len() =>
            {
                config.truncate(shape.config.len())
            }
            Ok(Some(Err((_, code)))) => break code,
            Err(error) => break code_of(&error),
        }
    };
    Err(match code {
        Kafka::TopicAuthorizationFailed | Kafka::ClusterAuthorizationFailed => {
            Permission::new(Operation::Create, Resource::topic(name)).denied(&doing)
        }
        _ => client.inner().context().fault(&doing, code, ""),
    })
}

/// Returns, for each, whether it is gone. One that still has a member is not.
pub async fn delete_groups(settings: &Settings, groups: &[&str]) -> Result<Vec<bool>, Fault> {
    let (client, options) = connect(settings).await?;
    let fault = |group: &str, code| {
        let doing = format!("delete the group {}", quoted(group));
        match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Delete, Resource::group(group)).denied(&doing)
            }
            _ => client.inner().context().fault(&doing, code, ""),
        }
    };
    let outcomes = client
        .delete_groups(groups, &options)
        .await
        .map_err(|error| fault(&groups.join(", "), code_of(&error)))?;
    let is_gone = |outcome| match outcome {
        Ok(_) | Err((_, Kafka::GroupIdNotFound)) => Ok(true),
        Err((_, Kafka::NonEmptyGroup)) => Ok(false),
        Err((group, code)) => Err(fault(String::as_str(&group), code)),
    };
    outcomes.into_iter().map(is_gone).collect()
}

/// Those that this login may see.
pub async fn groups(settings: &Settings) -> Result<Vec<String>, Fault> {
    let (client, _) = connect(settings).await?;
    let list = |client: &AdminClient<Context>| {
        let list = client.inner().fetch_group_list(None, TIMEOUT).map_err(|error| code_of(&error))?;
        Ok(list.groups().iter().map(|group| group.name().to_owned()).collect())
    };
    client
        .call(list)
        .await?
        .map_err(|code| client.inner().context().fault("list the consumer groups", code, ""))
}

/// Empty where they cannot be read, since no part of Outfall depends on that right.
pub async fn topic_settings(settings: &Settings, topic: &str) -> BTreeMap<String, String> {
    let Ok((client, options)) = connect(settings).await else { return BTreeMap::new() };
    let described =
        client.describe_configs([&ResourceSpecifier::Topic(topic)], &options).await.unwrap_or_default();
    let entries = described.into_iter().flatten().flat_map(|resource| resource.entries);
    entries.filter_map(|entry| Some((entry.name, entry.value?))).collect()
}
