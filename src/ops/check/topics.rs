//! The Kafka half of `check`: the login, the topics and the rights on them. It writes nothing.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::{Template, check_topic_name};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::Report;
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::permission_probe::{self, Access};
use crate::kafka::permissions::{Names, Operation, Permission, Resource};
use crate::kafka::{self, Consumer, Isolation};
use crate::pipeline::topics::{event_topics, made_up_topic};

/// Each rehearsal is a connection of its own.
const MAX_REHEARSALS: usize = 10;

pub struct Cluster<'a> {
    connector: &'a Connector,
    consumer: Consumer,
    /// The event topics that exist and that the connector may see.
    visible: Vec<String>,
    pub shows_checkpoint: bool,
}

impl<'a> Cluster<'a> {
    pub async fn open(connector: &'a Connector, report: &mut Report) -> Option<Cluster<'a>> {
        report.note(kafka::effective_settings::of_new_producer(&connector.kafka))?;
        let consumer = report.note(Consumer::connect(&connector.kafka, Isolation::Uncommitted).await)?;
        report.note(permission_probe::producer_id(&connector.kafka).await);
        let visible = report.note(event_topics(connector, &consumer, &[]).await)?;
        let visible = visible.into_iter().map(|(topic, _)| topic).collect();
        let mut cluster = Cluster { connector, consumer, visible, shows_checkpoint: false };
        if connector.checkpoints == CheckpointLocation::Kafka {
            let outcome = cluster.check_checkpoint_topic(report).await;
            cluster.shows_checkpoint = report.note(outcome)?;
        }
        Some(cluster)
    }

    /// Returns whether it may be read.
    async fn check_checkpoint_topic(&self, report: &mut Report) -> Result<bool, Fault> {
        let (settings, topic) = (&self.connector.kafka, &self.connector.kafka.checkpoint_topic);
        let access = self
            .consumer
            .access(vec![topic.clone()])
            .await?
            .pop()
            .map_or(Access::Absent, |(_, access)| access);
        for (operation, doing) in
            [(Operation::Write, "save a checkpoint"), (Operation::Read, "read the checkpoint")]
        {
            if access.denies(operation) {
                report.problems.push(Permission::new(operation, Resource::topic(topic)).denied(doing));
            }
        }
        match access {
            Access::Present(_) => report.note(kafka::checkpoint_topic::check_retention(settings).await),
            Access::Absent => {
                report.notes.extend(self.unprobed(topic));
                report.note(kafka::checkpoint_topic::validate_creation(settings).await)
            }
            Access::Hidden => None,
        };
        Ok(!access.denies(Operation::Read))
    }

    /// `wanted` has the topics that rows belong in, each with its outbox.
    pub async fn check_event_topics(
        &self,
        wanted: Vec<(usize, String)>,
        report: &mut Report,
    ) -> Result<(), Fault> {
        let (settings, mut topics) =
            (&self.connector.kafka, BTreeSet::from_iter(self.visible.iter().cloned()));
        let mut made_up = BTreeMap::new();
        for (index, feed) in self.connector.sources().enumerate() {
            let own = wanted.iter().filter(|(of, _)| *of == index).map(|(_, topic)| &**topic);
            for topic in own.chain(feed.topics().constant()) {
                match check_topic_name(topic.as_bytes()) {
                    Ok(()) => drop(topics.insert(topic.to_owned())),
                    Err(rule) => report.warnings.push(format!(
                        "{} holds a row whose topic would be {}, but {rule}. Such a row cannot be published.",
                        feed.target(),
                        quoted(topic)
                    )),
                }
            }
            if !topics.iter().any(|topic| feed.topics().matches(topic)) {
                made_up.insert(made_up_topic(feed.topics()), feed.topics());
            }
        }
        topics.extend(made_up.keys().cloned());
        let (is_made, mut rehearsals) = (settings.creates_missing_topics(), 0);
        for (topic, access) in self.consumer.access(topics.into_iter().collect()).await? {
            let template = made_up.get(&topic);
            let resource =
                template.map_or(Resource::topic(&topic), |template| Resource::Topic(Names::of(template)));
            if access.denies(Operation::Write) {
                report.problems.push(Permission::new(Operation::Write, resource).denied("publish"));
            } else if access == Access::Absent && !is_made {
                report.problems.push(
                    template.map_or_else(|| kafka::missing_topic(&topic), |template| none_of(template)),
                );
            } else if access == Access::Absent && rehearsals < MAX_REHEARSALS {
                rehearsals += 1;
                report.notes.extend(self.unprobed(&template.map_or(topic.clone(), ToString::to_string)));
                match kafka::admin::validate_topic_creation(
                    settings,
                    &topic,
                    settings.topic_spec(&topic).unwrap_or(&Default::default()),
                    &[],
                )
                .await
                {
                    Err(fault) if fault.code == Code::KafkaDenied => report
                        .problems
                        .push(Permission::new(Operation::Create, resource).denied("create an event topic")),
                    outcome => drop(report.note(outcome)),
                }
            }
        }
        Ok(())
    }

    /// Without a login there are hardly rights to worry about.
    fn unprobed(&self, topic: &str) -> Option<String> {
        let settings = &self.connector.kafka;
        (settings.signer.is_some() || settings.properties.contains_key("security.protocol"))
            .then(|| format!("the rights to use {} cannot be probed until it exists.", quoted(topic)))
    }
}

fn none_of(template: &Template) -> Fault {
    Fault::new(
        Code::Topic,
        format!("no topic of the form {template} exists"),
        "Create one for each value, or let Outfall do so with `create_topics = { partitions = 6 }` under [kafka].",
    )
}
