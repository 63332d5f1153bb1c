//! The Kafka half of `check`: the credentials, the topics and the permissions on them. It writes nothing.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::{Template, check_topic_name};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::report::{NeededTopic, Report};
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::permission_probe::{self, Access};
use crate::kafka::permissions::{Names, Operation, Permission, Resource};
use crate::kafka::{self, Consumer, Isolation};
use crate::pipeline::topics::{event_topics, example_topic};

/// The most topics whose creation is tried as a dry run. Each dry run opens a connection.
const MAX_DRY_RUNS: usize = 10;

pub struct Cluster<'a> {
    connector: &'a Connector,
    consumer: Consumer,
    /// The event topics that exist and that the connector may see.
    visible_topics: Vec<String>,
    pub can_read_checkpoint_topic: bool,
}

impl<'a> Cluster<'a> {
    /// Connects, and checks the checkpoint topic. Returns `None` if a problem rules out further checks.
    pub async fn open(connector: &'a Connector, report: &mut Report) -> Option<Cluster<'a>> {
        report.ok(kafka::effective_settings::of_new_producer(&connector.kafka))?;
        let consumer = report.ok(Consumer::connect(&connector.kafka, Isolation::Uncommitted).await)?;
        report.ok(permission_probe::producer_id(&connector.kafka).await);
        let topics = report.ok(event_topics(connector, &consumer, &[]).await)?;
        let visible_topics = topics.into_iter().map(|(topic, _)| topic).collect();
        let mut cluster = Cluster { connector, consumer, visible_topics, can_read_checkpoint_topic: false };
        if connector.checkpoints == CheckpointLocation::Kafka {
            let outcome = cluster.check_checkpoint_topic(report).await;
            cluster.can_read_checkpoint_topic = report.ok(outcome)?;
        }
        Some(cluster)
    }

    /// Returns whether the connector may read the topic.
    async fn check_checkpoint_topic(&self, report: &mut Report) -> Result<bool, Fault> {
        let settings = &self.connector.kafka;
        let topic = &settings.checkpoint_topic;
        let mut accesses = self.consumer.access(vec![topic.clone()]).await?;
        let access = accesses.pop().map_or(Access::Absent, |(_, access)| access);
        for (operation, doing) in
            [(Operation::Write, "save a checkpoint"), (Operation::Read, "read the checkpoint")]
        {
            if access.denies(operation) {
                report.problems.push(Permission::new(operation, Resource::topic(topic)).denied(doing));
            }
        }
        match access {
            Access::Present(_) => {
                report.ok(kafka::checkpoint_topic::check_retention(settings).await);
            }
            Access::Absent => {
                self.note_unprobed(topic, report);
                report.ok(kafka::checkpoint_topic::validate_creation(settings).await);
            }
            Access::Hidden => {}
        }
        Ok(!access.denies(Operation::Read))
    }

    /// Checks that each event topic exists or can be created, and that the connector may write to it.
    pub async fn check_event_topics(&self, needed: &[NeededTopic], report: &mut Report) -> Result<(), Fault> {
        let settings = &self.connector.kafka;
        let mut topics = BTreeSet::from_iter(self.visible_topics.iter().cloned());
        // A source with no known topic is checked with a made-up name that fits its template.
        let mut templates = BTreeMap::new();
        for (index, source) in self.connector.sources().enumerate() {
            let own_topics =
                needed.iter().filter(|needed| needed.source == index).map(|needed| &*needed.topic);
            for topic in own_topics.chain(source.topics().constant()) {
                if let Err(rule) = check_topic_name(topic.as_bytes()) {
                    report.warnings.push(format!(
                        "{} holds a row whose topic would be {}, but {rule}. Such a row cannot be published.",
                        source.target(),
                        quoted(topic)
                    ));
                } else {
                    topics.insert(topic.to_owned());
                }
            }
            if !topics.iter().any(|topic| source.topics().matches(topic)) {
                templates.insert(example_topic(source.topics()), source.topics());
            }
        }
        topics.extend(templates.keys().cloned());

        let mut dry_runs = 0;
        for (topic, access) in self.consumer.access(topics.into_iter().collect()).await? {
            let template = templates.get(&topic);
            let resource = match template {
                Some(template) => Resource::Topic(Names::of(template)),
                None => Resource::topic(&topic),
            };
            if access.denies(Operation::Write) {
                report.problems.push(Permission::new(Operation::Write, resource).denied("publish"));
            } else if access == Access::Absent && !settings.creates_missing_topics() {
                report.problems.push(match template {
                    Some(template) => no_topic_matches(template),
                    None => kafka::missing_topic(&topic),
                });
            } else if access == Access::Absent && dry_runs < MAX_DRY_RUNS {
                dry_runs += 1;
                self.note_unprobed(&template.map_or(topic.clone(), ToString::to_string), report);
                report.ok(self.dry_run_creation(&topic, resource).await);
            }
        }
        Ok(())
    }

    async fn dry_run_creation(&self, topic: &str, resource: Resource) -> Result<(), Fault> {
        let settings = &self.connector.kafka;
        let default_spec = Default::default();
        let spec = settings.topic_spec(topic).unwrap_or(&default_spec);
        match kafka::admin::validate_topic_creation(settings, topic, spec, &[]).await {
            Err(fault) if fault.code == Code::KafkaDenied => {
                Err(Permission::new(Operation::Create, resource).denied("create an event topic"))
            }
            outcome => outcome,
        }
    }

    /// Notes that the permissions on a missing topic are unknown. A cluster without authentication is unlikely
    /// to have any, so it gets no note.
    fn note_unprobed(&self, topic: &str, report: &mut Report) {
        let settings = &self.connector.kafka;
        if settings.tokens.is_some() || settings.properties.contains_key("security.protocol") {
            report
                .notes
                .push(format!("the permissions on {} cannot be probed until it exists.", quoted(topic)));
        }
    }
}

fn no_topic_matches(template: &Template) -> Fault {
    Fault::new(
        Code::Topic,
        format!("no topic of the form {template} exists"),
        "Create one for each value, or let Outfall do so with `create_topics = { partitions = 6 }` under [kafka].",
    )
}
