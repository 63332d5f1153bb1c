//! Consumer groups: how far they have read, and where a new one starts.

use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer as _};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::{Offset, TopicPartitionList};

use super::consumer::{Consumer, Isolation, Range};
use super::context::Context;
use super::error::{cannot_create, code_of};
use super::login::{call_unless, log_in};
use super::permissions::{Names, Operation, Permission, Resource};
use super::settings::Settings;
use super::threads::Shared;
use super::topics::METADATA_TIMEOUT;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a commit waits for the group's coordinator.
const QUEUED_COMMIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A group that has committed an offset in the topic, or has a member that subscribes to it.
pub struct Group {
    pub name: String,
    client: Shared<BaseConsumer<Context>>,
}

/// The groups that read the topic which `ranges` are of.
pub async fn readers(settings: &Settings, ranges: &[Range]) -> Result<Vec<Group>, Fault> {
    let Some(Range { topic, .. }) = ranges.first() else { return Ok(Vec::new()) };
    // A subscription lists each topic's name behind its length.
    let subscription = [&(topic.len() as u16).to_be_bytes(), topic.as_bytes()].concat();
    let list = move |consumer: &BaseConsumer<Context>| {
        let list = consumer.fetch_group_list(None, 3 * METADATA_TIMEOUT).map_err(|error| code_of(&error))?;
        let subscribes = |member: &rdkafka::groups::GroupMemberInfo| {
            memchr::memmem::find(member.metadata().unwrap_or_default(), &subscription).is_some()
        };
        Ok(list
            .groups()
            .iter()
            .map(|group| (group.name().to_owned(), group.members().iter().any(subscribes)))
            .collect::<Vec<_>>())
    };
    // Kafka leaves out the groups that may not be described, without a word. A made-up one shows whether any could be.
    let stranger = Group::open(settings, format!("{:016x}.outfall-probe", fastrand::u64(..))).await?;
    let doing = "list the consumer groups";
    stranger.offsets(ranges).await.map_err(|fault| match fault.code {
        Code::KafkaDenied => {
            Permission::new(Operation::Describe, Resource::Group(Names::all())).denied(doing)
        }
        _ => fault,
    })?;
    let all =
        stranger.client.call(list).await?.map_err(|code| stranger.client.context().fault(doing, code, ""))?;
    let mut groups = Vec::new();
    for (name, subscribes) in all.into_iter().filter(|(name, _)| !name.is_empty()) {
        let group = Group::open(settings, name).await?;
        if subscribes || group.offsets(ranges).await?.iter().any(Option::is_some) {
            groups.push(group);
        }
    }
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(groups)
}

impl Group {
    pub async fn open(settings: &Settings, name: String) -> Result<Group, Fault> {
        let context = Context::new(settings);
        let mut config = settings.consumer_config(Isolation::Committed);
        config.set("group.id", &name).set("group.protocol", "classic");
        // This client never joins the group, so the setting only limits how long a commit is queued.
        config.set("session.timeout.ms", QUEUED_COMMIT_TIMEOUT.as_millis().to_string());
        let client = config.create_with_context(context).map_err(cannot_create)?;
        Ok(Group { client: log_in(settings, client).await?, name })
    }

    /// Has a group without members start at the ends of `ranges`.
    ///
    /// librdkafka queues a commit until it finds the group's coordinator, and the commit cannot be taken back.
    /// It would create the group after this call had failed, as soon as a missing right was granted. So a
    /// read finds the coordinator first, and a queued commit expires before this call gives up.
    pub async fn pin(&self, ranges: &[Range]) -> Result<(), Fault> {
        let Some(first) = ranges.first() else { return Ok(()) };
        let outcome = match self.fetch_offsets(ranges).await? {
            Ok(_) => self.commit_ends(ranges).await?,
            Err(code) => Err(code),
        };
        let doing = format!("make the group {}", quoted(&self.name));
        outcome.map_err(|code| match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Read, Resource::group(&self.name)).denied(&doing)
            }
            Kafka::TopicAuthorizationFailed => {
                Permission::new(Operation::Read, Resource::topic(&first.topic)).denied(&doing)
            }
            _ => self.client.context().fault(&doing, code, ""),
        })
    }

    async fn commit_ends(&self, ranges: &[Range]) -> Result<Result<(), Kafka>, Fault> {
        let ranges = ranges.to_vec();
        let last_attempt = Instant::now() + METADATA_TIMEOUT;
        let commit = move |consumer: &BaseConsumer<Context>| {
            let mut offsets = TopicPartitionList::new();
            ranges.iter().try_for_each(|range| {
                offsets.add_partition_offset(&range.topic, range.partition, Offset::Offset(range.end))
            })?;
            loop {
                match consumer.commit(&offsets, CommitMode::Sync) {
                    Err(error) if Instant::now() < last_attempt && !is_denial(code_of(&error)) => {
                        std::thread::sleep(RETRY_PAUSE)
                    }
                    outcome => return outcome,
                }
            }
        };
        match tokio::time::timeout(2 * METADATA_TIMEOUT, self.client.call(commit)).await {
            Ok(outcome) => Ok(outcome?.map_err(|error| code_of(&error))),
            Err(_) => Ok(Err(Kafka::OperationTimedOut)),
        }
    }

    /// What it has committed, for the partition of each range.
    pub async fn offsets(&self, ranges: &[Range]) -> Result<Vec<Option<i64>>, Fault> {
        let doing = format!("read the offsets of the group {}", quoted(&self.name));
        self.fetch_offsets(ranges).await?.map_err(|code| match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Describe, Resource::group(&self.name)).denied(&doing)
            }
            _ => self.client.context().fault(&doing, code, ""),
        })
    }

    async fn fetch_offsets(&self, ranges: &[Range]) -> Result<Result<Vec<Option<i64>>, Kafka>, Fault> {
        let ranges = ranges.to_vec();
        let read = move |consumer: &BaseConsumer<Context>| {
            let mut wanted = TopicPartitionList::new();
            for range in &ranges {
                wanted.add_partition(&range.topic, range.partition);
            }
            let found = consumer.committed_offsets(wanted, 3 * METADATA_TIMEOUT)?;
            let offset = |element: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| {
                element
                    .error()
                    .map(|()| if let Offset::Offset(offset) = element.offset() { Some(offset) } else { None })
            };
            found.elements().iter().map(offset).collect::<Result<Vec<_>, _>>()
        };
        Ok(match call_unless(&self.client, Context::is_group_denied, read).await? {
            Some(found) => found.map_err(|error| code_of(&error)),
            None => Err(Kafka::GroupAuthorizationFailed),
        })
    }

    /// Whether it has committed every record of `ranges`. Its offset may stay below a range's end for
    /// good, since transaction markers take offsets too, so the rest is looked at.
    pub async fn has_read(&self, settings: &Settings, ranges: &[Range]) -> Result<bool, Fault> {
        let rest = |(range, offset): (&Range, Option<i64>)| Range {
            start: range.start.max(offset.unwrap_or(0)),
            ..range.clone()
        };
        let unread = ranges.iter().zip(self.offsets(ranges).await?).map(rest).collect();
        Ok(Consumer::connect(settings, Isolation::Committed)
            .await?
            .scan(unread)
            .await?
            .next()
            .await?
            .is_none())
    }
}

fn is_denial(code: Kafka) -> bool {
    matches!(code, Kafka::GroupAuthorizationFailed | Kafka::TopicAuthorizationFailed)
}
