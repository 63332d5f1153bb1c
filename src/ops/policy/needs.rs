//! The Kafka permissions that each role needs, and the reason for each.

use std::slice;

use Necessity::{Precaution, Required, Unneeded};

use outfall_core::event::Operation as Change;

use super::request::{Consumer, Request, Role, RouteMap};
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::Delivery;
use crate::kafka::permissions::Operation::{
    self, Create, Delete, Describe, DescribeConfigs, IdempotentWrite, Read, Write,
};
use crate::kafka::permissions::{Names, Permission, Resource};

/// The group id of the route map's own Kafka clients, which is their default transactional id.
const ROUTE_MAP_GROUP: &str = "outfall.routes";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Necessity {
    Required,
    /// The policy includes the permission, but the connector can run without it.
    Precaution,
    /// The policy leaves the permission out.
    Unneeded,
}

/// One operation on some resources. It becomes one group of ACLs, or one IAM statement.
pub struct Need {
    /// The id of the IAM statement. It is empty if IAM does not need the permissions.
    pub sid: &'static str,
    /// The comment above the ACLs. It is empty if ACLs do not need the permissions.
    pub purpose: &'static str,
    pub permissions: Vec<Permission>,
    pub in_acl: Necessity,
    pub in_iam: Necessity,
}

impl Need {
    fn new(sid: &'static str, operation: Operation, resources: &[Resource], purpose: &'static str) -> Need {
        let permissions =
            resources.iter().map(|resource| Permission::new(operation, resource.clone())).collect();
        Need { sid, purpose, permissions, in_acl: Required, in_iam: Required }
    }

    fn precaution(self) -> Need {
        Need { in_acl: Precaution, in_iam: Precaution, ..self }
    }

    fn only_in_acl(self) -> Need {
        Need { in_iam: Unneeded, ..self }
    }

    fn only_in_iam(self) -> Need {
        Need { in_acl: Unneeded, ..self }
    }
}

pub fn kafka_needs(connector: &Connector, request: &Request) -> Vec<Need> {
    let event_topics = event_topics(connector, request);
    match &request.role {
        Role::Consumer(consumer) => consumer_needs(consumer, &event_topics),
        Role::RouteMap(route_map) => route_map_needs(route_map, &event_topics),
        Role::Connector | Role::Operator => connector_needs(connector, request, &event_topics),
    }
}

fn event_topics(connector: &Connector, request: &Request) -> Vec<Resource> {
    let patterns: Vec<Names> = if request.topics.is_empty() {
        connector.kafka.event_topics.iter().map(Names::of).collect()
    } else {
        request.topics.iter().map(|topic| Names::one(topic)).collect()
    };
    let mut topics = Vec::new();
    for topic in patterns.into_iter().map(Resource::Topic) {
        if !topics.contains(&topic) {
            topics.push(topic);
        }
    }
    topics
}

fn consumer_needs(consumer: &Consumer, event_topics: &[Resource]) -> Vec<Need> {
    let join = match &consumer.sandboxes_of {
        Some(service) => {
            let groups = slice::from_ref(&service.sandbox_groups);
            Need::new("JoinSandboxGroups", Read, groups, "Join a sandbox's group and commit its offsets.")
        }
        None => {
            let group = [Resource::group(&consumer.group)];
            Need::new("JoinOwnGroup", Read, &group, "Join the group and commit its offsets.")
        }
    };
    let mut needs = vec![Need::new("ReadEvents", Read, event_topics, "Read the events."), join];
    if let Some(topic) = &consumer.dead_letter_topic {
        needs.push(Need::new("WriteDeadLetters", Write, &[Resource::topic(topic)], "Write dead letters."));
    }
    needs
}

fn route_map_needs(route_map: &RouteMap, event_topics: &[Resource]) -> Vec<Need> {
    let services = &route_map.services;
    let sandbox_groups: Vec<Resource> =
        services.iter().map(|service| service.sandbox_groups.clone()).collect();
    let baseline_names = services.iter().map(|service| &service.name).chain(&route_map.other_baseline_groups);
    let baseline_groups: Vec<Resource> = baseline_names.map(|name| Resource::group(name)).collect();
    let to_read = "Read the end offsets, and find the records that a sandbox has abandoned.";
    let to_create = "Create a sandbox's group, and see its members and offsets.";
    let to_delete = "Delete a released sandbox's group.";
    let to_describe = "Check that every member of a baseline's group has a gate.";
    let mut needs = vec![
        Need::new("ReadEvents", Read, event_topics, to_read),
        Need::new("CreateSandboxGroups", Read, &sandbox_groups, to_create),
        Need::new("DeleteSandboxGroups", Delete, &sandbox_groups, to_delete),
        Need::new("SeeBaselineMembers", Describe, &baseline_groups, to_describe),
    ];
    needs.extend(unused_group_needs(ROUTE_MAP_GROUP));
    needs
}

/// The precautions for a client that reads topics under a group id, but never joins that group.
fn unused_group_needs(group: &str) -> [Need; 2] {
    let group = [Resource::group(group)];
    let purpose = "Outfall does not join this group, but its client looks it up, and brokers log a denial.";
    [
        Need::new("", Describe, &group, purpose).precaution().only_in_acl(),
        // AWS documents the group actions as prerequisites of ReadData.
        Need::new("UnusedGroup", Read, &group, "").precaution().only_in_iam(),
    ]
}

fn connector_needs(connector: &Connector, request: &Request, event_topics: &[Resource]) -> Vec<Need> {
    let is_operator = request.role == Role::Operator;
    let has_checkpoint_topic = connector.checkpoints == CheckpointLocation::Kafka;
    let mut written_topics = event_topics.to_vec();
    for topic in connector.side_topics().map(|template| Resource::Topic(Names::of(&template))) {
        if !written_topics.contains(&topic) {
            written_topics.push(topic);
        }
    }
    let mut needs = publishing_needs(connector, &written_topics);
    if has_checkpoint_topic {
        needs.extend(checkpoint_needs(&connector.kafka.checkpoint_topic));
    }
    needs.extend(request.fleet.iter().flat_map(|name| fleet_needs(name)));
    let resynced_topics = resynced_topics(connector, request);
    if !is_operator && !resynced_topics.is_empty() {
        let purpose = "without this, a resync after a migration cannot find the keys to delete, and the table stays stale.";
        needs.push(Need::new("ReadTableTopics", Read, &resynced_topics, purpose).precaution());
    }
    if has_checkpoint_topic || is_operator || !resynced_topics.is_empty() {
        // Outfall's Kafka consumers use the transactional id as their group id.
        needs.extend(unused_group_needs(&connector.kafka.transactional_id));
    }
    if is_operator {
        let purpose = "Read the events, for `tail`, `verify`, `resync` and `recover`.";
        needs.push(Need::new("ReadEvents", Read, event_topics, purpose));
        let purpose = "Read the consumers' offsets, for `repartition`.";
        needs.push(Need::new("SeeConsumerOffsets", Describe, &[Resource::Group(Names::all())], purpose));
    }
    if connector.has_own_timestamps() {
        let purpose = "Check that retention will not delete a record with an old timestamp.";
        needs.push(Need::new("SeeRetention", DescribeConfigs, event_topics, purpose));
    } else if is_operator {
        let purpose = "lets `verify` tell a compacted event from a missing one.";
        needs.push(Need::new("SeeEventSettings", DescribeConfigs, event_topics, purpose).precaution());
    }
    needs
}

/// Returns the topics that a resync may have to read without an operator.
fn resynced_topics(connector: &Connector, request: &Request) -> Vec<Resource> {
    let sections = connector.tables.iter().chain(&connector.table_patterns);
    let sections =
        sections.filter(|section| section.resyncs_by_itself() && section.publishes(Change::Delete));
    let mut patterns = Vec::new();
    for template in sections.map(|section| section.topic_template()) {
        let named = request.topics.iter().filter(|topic| template.matches(topic));
        patterns.extend(named.map(|topic| Resource::topic(topic)));
        patterns.push(Resource::Topic(Names::of(template)));
    }
    event_topics(connector, request).into_iter().filter(|topic| patterns.contains(topic)).collect()
}

fn publishing_needs(connector: &Connector, event_topics: &[Resource]) -> Vec<Need> {
    let settings = &connector.kafka;
    let has_transactions = settings.delivery == Delivery::ExactlyOnce;
    let mut idempotence = Need::new("WriteIdempotently", IdempotentWrite, &[Resource::Cluster], "");
    if has_transactions {
        idempotence = idempotence.precaution();
    }
    let mut needs = vec![
        idempotence.only_in_iam(),
        Need::new("PublishEvents", Write, event_topics, "Publish the events."),
    ];
    if settings.creates_missing_topics() {
        needs.push(Need::new("CreateEventTopics", Create, event_topics, "Create missing event topics."));
    }
    if has_transactions {
        let id = [Resource::TransactionalId(Names::one(&settings.transactional_id))];
        let purpose = "Commit the events and the checkpoint in one transaction.";
        needs.push(Need::new("UseTransactions", Write, &id, purpose));
    }
    needs
}

/// What a worker with brokers of its own needs. Without these, it still runs its files.
fn fleet_needs(name: &str) -> [Need; 4] {
    let topic = [Resource::topic(name)];
    let to_join = "without this, connectors are not spread over the workers.";
    let to_read = "lets a worker see the shared connectors, their pauses and the other workers.";
    let to_write = "lets a worker change the shared connectors, and tell the other workers what it runs.";
    let to_create = "lets the first worker create the topic of the shared connectors.";
    [
        Need::new("JoinWorkersGroup", Read, &[Resource::group(name)], to_join),
        Need::new("ReadSharedConnectors", Read, &topic, to_read),
        Need::new("WriteSharedConnectors", Write, &topic, to_write),
        Need::new("CreateSharedConnectors", Create, &topic, to_create),
    ]
    .map(Need::precaution)
}

fn checkpoint_needs(checkpoint_topic: &str) -> [Need; 4] {
    let topic = [Resource::topic(checkpoint_topic)];
    let to_create = "Create the checkpoint topic. Only the first start needs this.";
    let to_describe = "lets `check` confirm that the checkpoint cannot expire.";
    [
        Need::new("SaveCheckpoints", Write, &topic, "Save the checkpoint."),
        Need::new("ReadCheckpoints", Read, &topic, "Read the checkpoint at each start."),
        Need::new("CreateCheckpointTopic", Create, &topic, to_create),
        Need::new("SeeCheckpointSettings", DescribeConfigs, &topic, to_describe).precaution(),
    ]
}
