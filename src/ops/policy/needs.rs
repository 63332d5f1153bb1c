//! Which rights in Kafka each role needs, and why.

use super::{Request, Role};
use crate::config::{CheckpointPlace, Connector};
use crate::kafka::Delivery;
use crate::kafka::permissions::Operation::{self, *};
use crate::kafka::permissions::{Names, Permission, Resource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    Needed,
    /// The connector runs without it.
    Precaution,
    Unneeded,
}

pub struct Need {
    /// An IAM statement's id.
    pub name: &'static str,
    pub purpose: &'static str,
    pub rights: Vec<Permission>,
    pub in_acl: Weight,
    pub in_iam: Weight,
}

impl Need {
    fn new(name: &'static str, operation: Operation, resources: &[Resource], purpose: &'static str) -> Need {
        let rights = resources.iter().map(|resource| Permission::new(operation, resource.clone())).collect();
        Need { name, purpose, rights, in_acl: Weight::Needed, in_iam: Weight::Needed }
    }

    fn weigh(self, in_acl: Weight, in_iam: Weight) -> Need {
        Need { in_acl, in_iam, ..self }
    }
}

pub fn of(connector: &Connector, request: &Request) -> Vec<Need> {
    use Weight::*;
    let (settings, mut events) = (&connector.kafka, Vec::new());
    let named = request.topics.iter().map(|topic| Names::one(topic));
    for names in
        named.chain(settings.event_topics.iter().filter(|_| request.topics.is_empty()).map(Names::of))
    {
        let resource = Resource::Topic(names);
        if !events.contains(&resource) {
            events.push(resource);
        }
    }
    if let Role::Consumer { group, dead_letter_topic, .. } = &request.role {
        let mut needs = vec![
            Need::new("ReadEvents", Read, &events, "Read the events."),
            Need::new(
                "JoinOwnGroup",
                Read,
                &[Resource::group(group)],
                "Join the group and commit its offsets.",
            ),
        ];
        needs.extend(dead_letter_topic.iter().map(|topic| {
            Need::new("WriteDeadLetters", Write, &[Resource::topic(topic)], "Write its dead letters.")
        }));
        return needs;
    }
    let (id, is_operator) = (Names::one(&settings.transactional_id), request.role == Role::Operator);
    let (has_transactions, has_topic) =
        (settings.delivery == Delivery::ExactlyOnce, connector.checkpoints == CheckpointPlace::Kafka);
    let (checkpoints, own_group) =
        ([Resource::topic(&settings.checkpoint_topic)], [Resource::Group(id.clone())]);
    let (creates, reads) = (settings.has_topics_made(), has_topic || is_operator);
    let all = [
        (
            true,
            Need::new("WriteIdempotently", IdempotentWrite, &[Resource::Cluster], "")
                .weigh(Unneeded, if has_transactions { Precaution } else { Needed }),
        ),
        (true, Need::new("PublishEvents", Write, &events, "Publish the events.")),
        (creates, Need::new("CreateEventTopics", Create, &events, "Create an event topic that is absent.")),
        (
            has_transactions,
            Need::new(
                "UseTransactions",
                Write,
                &[Resource::TransactionalId(id)],
                "Commit events and checkpoint as one.",
            ),
        ),
        (has_topic, Need::new("SaveCheckpoints", Write, &checkpoints, "Save the checkpoint.")),
        (has_topic, Need::new("ReadCheckpoints", Read, &checkpoints, "Read the checkpoint at each start.")),
        (
            has_topic,
            Need::new(
                "CreateCheckpointTopic",
                Create,
                &checkpoints,
                "Create the checkpoint topic. Only the first start needs this.",
            ),
        ),
        (
            has_topic,
            Need::new(
                "SeeCheckpointSettings",
                DescribeConfigs,
                &checkpoints,
                "lets `check` see that the checkpoint cannot expire.",
            )
            .weigh(Precaution, Precaution),
        ),
        (
            reads,
            Need::new(
                "",
                Describe,
                &own_group,
                "Outfall joins no group, but its client looks this one up, and brokers log a denial.",
            )
            .weigh(Precaution, Unneeded),
        ),
        // AWS lists these as required by ReadData.
        (reads, Need::new("UnusedGroup", Read, &own_group, "").weigh(Unneeded, Precaution)),
        (
            is_operator,
            Need::new("ReadEvents", Read, &events, "Read the events, for `tail`, `verify` and `recover`."),
        ),
        (
            is_operator,
            Need::new(
                "SeeConsumerOffsets",
                Describe,
                &[Resource::Group(Names::all())],
                "See how far consumers are, for `repartition`.",
            ),
        ),
        (
            connector.has_own_timestamps(),
            Need::new(
                "SeeRetention",
                DescribeConfigs,
                &events,
                "See that a topic keeps a record with an old timestamp.",
            ),
        ),
        (
            is_operator && !connector.has_own_timestamps(),
            Need::new(
                "SeeEventSettings",
                DescribeConfigs,
                &events,
                "lets `verify` tell a compacted event from a missing one.",
            )
            .weigh(Precaution, Precaution),
        ),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, need)| need).collect()
}
