//! Reads and sets the committed offsets of consumer groups, without joining them.

use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer as _};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Kafka};
use rdkafka::{Offset, TopicPartitionList};

use super::client_config::Isolation;
use super::consumer::{Consumer, Range};
use super::context::Context;
use super::error::code_of;
use super::login::{self, call_unless};
use super::permissions::{Names, Operation, Permission, Resource};
use super::settings::Settings;
use super::shared::Shared;
use super::topics::METADATA_TIMEOUT;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long librdkafka keeps a commit queued while it looks for the group's coordinator.
const QUEUED_COMMIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A client for one consumer group. The group need not exist.
pub struct Group {
    pub name: String,
    client: Shared<BaseConsumer<Context>>,
}

/// The groups that read the topic of `ranges`, sorted by name. A group reads a topic if it has committed an
/// offset there, or has a member that subscribes to it.
pub async fn readers(settings: &Settings, ranges: &[Range]) -> Result<Vec<Group>, Fault> {
    const ACTION: &str = "list the consumer groups";
    let Some(first) = ranges.first() else { return Ok(Vec::new()) };
    // Kafka silently leaves out the groups that a client may not describe. Asking about a random name shows
    // whether this client may describe every group.
    let probe = Group::open(settings, format!("{:016x}.outfall-probe", fastrand::u64(..))).await?;
    probe.offsets(ranges).await.map_err(|fault| match fault.code {
        Code::KafkaDenied => {
            Permission::new(Operation::Describe, Resource::Group(Names::all())).denied(ACTION)
        }
        _ => fault,
    })?;
    let topic = first.topic.clone();
    let listed = probe.client.call(move |consumer| list_groups(consumer, &topic)).await?;
    let listed = listed.map_err(|error| probe.client.context().fault(ACTION, code_of(&error), ""))?;
    let mut groups = Vec::new();
    for (name, subscribes) in listed.into_iter().filter(|(name, _)| !name.is_empty()) {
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
        let configure = || {
            let mut config = settings.consumer_config(Isolation::Committed);
            config.set("group.id", &name).set("group.protocol", "classic");
            // This client never joins the group, so the setting only limits how long a commit is queued.
            config.set("session.timeout.ms", QUEUED_COMMIT_TIMEOUT.as_millis().to_string());
            config
        };
        let client = login::connect(settings, configure).await?;
        Ok(Group { name, client })
    }

    /// Commits the ends of `ranges`, so that the group starts reading there. The group must have no members.
    ///
    /// librdkafka queues a commit until it finds the group's coordinator, and a queued commit cannot be
    /// cancelled. It could create the group after this call has failed, as soon as a missing permission is
    /// granted. So this call first finds the coordinator with a read, and waits for longer than a commit
    /// can stay queued.
    pub async fn start_at_ends(&self, ranges: &[Range]) -> Result<(), Fault> {
        let Some(first) = ranges.first() else { return Ok(()) };
        let outcome = match self.fetch_offsets(ranges).await? {
            Ok(_) => self.commit_ends(ranges).await?,
            Err(code) => Err(code),
        };
        let action = format!("create the group {}", quoted(&self.name));
        outcome.map_err(|code| match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Read, Resource::group(&self.name)).denied(&action)
            }
            Kafka::TopicAuthorizationFailed => {
                Permission::new(Operation::Read, Resource::topic(&first.topic)).denied(&action)
            }
            _ => self.client.context().fault(&action, code, ""),
        })
    }

    /// The inner result is Kafka's answer.
    async fn commit_ends(&self, ranges: &[Range]) -> Result<Result<(), Kafka>, Fault> {
        let ranges = ranges.to_vec();
        let retry_until = Instant::now() + METADATA_TIMEOUT;
        let commit = self.client.call(move |consumer| commit_with_retries(consumer, &ranges, retry_until));
        match tokio::time::timeout(2 * METADATA_TIMEOUT, commit).await {
            Ok(outcome) => Ok(outcome?.map_err(|error| code_of(&error))),
            Err(_) => Ok(Err(Kafka::OperationTimedOut)),
        }
    }

    /// The group's committed offset in the partition of each range, or `None` where it has committed none.
    pub async fn offsets(&self, ranges: &[Range]) -> Result<Vec<Option<i64>>, Fault> {
        let action = format!("read the offsets of the group {}", quoted(&self.name));
        self.fetch_offsets(ranges).await?.map_err(|code| match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Describe, Resource::group(&self.name)).denied(&action)
            }
            _ => self.client.context().fault(&action, code, ""),
        })
    }

    /// The inner result is Kafka's answer.
    async fn fetch_offsets(&self, ranges: &[Range]) -> Result<Result<Vec<Option<i64>>, Kafka>, Fault> {
        let ranges = ranges.to_vec();
        let read = move |consumer: &BaseConsumer<Context>| committed_offsets(consumer, &ranges);
        Ok(match call_unless(&self.client, Context::is_group_denied, read).await? {
            Some(offsets) => offsets.map_err(|error| code_of(&error)),
            None => Err(Kafka::GroupAuthorizationFailed),
        })
    }

    /// Whether the group has committed every record in `ranges`.
    ///
    /// Transaction markers have offsets too, so a group's offset can stay below the end of a range forever.
    /// This therefore looks for a record between the two.
    pub async fn has_read(&self, settings: &Settings, ranges: &[Range]) -> Result<bool, Fault> {
        let committed = self.offsets(ranges).await?;
        let mut unread = ranges.to_vec();
        for (range, offset) in unread.iter_mut().zip(committed) {
            range.start = range.start.max(offset.unwrap_or(0));
        }
        let consumer = Consumer::connect(settings, Isolation::Committed).await?;
        let mut scan = consumer.scan(unread).await?;
        Ok(scan.next().await?.is_none())
    }
}

/// Blocks. Returns each group's name, and whether one of its members subscribes to `topic`.
fn list_groups(consumer: &BaseConsumer<Context>, topic: &str) -> KafkaResult<Vec<(String, bool)>> {
    // A member's metadata has the name of each subscribed topic, preceded by its length.
    let subscription = [&(topic.len() as u16).to_be_bytes(), topic.as_bytes()].concat();
    let list = consumer.fetch_group_list(None, 3 * METADATA_TIMEOUT)?;
    let mut groups = Vec::new();
    for group in list.groups() {
        let mut all_metadata = group.members().iter().map(|member| member.metadata().unwrap_or_default());
        let subscribes = all_metadata.any(|metadata| memchr::memmem::find(metadata, &subscription).is_some());
        groups.push((group.name().to_owned(), subscribes));
    }
    Ok(groups)
}

/// Blocks.
fn committed_offsets(consumer: &BaseConsumer<Context>, ranges: &[Range]) -> KafkaResult<Vec<Option<i64>>> {
    let mut request = TopicPartitionList::new();
    for range in ranges {
        request.add_partition(&range.topic, range.partition);
    }
    let response = consumer.committed_offsets(request, 3 * METADATA_TIMEOUT)?;
    let mut offsets = Vec::new();
    for entry in response.elements() {
        entry.error()?;
        offsets.push(if let Offset::Offset(offset) = entry.offset() { Some(offset) } else { None });
    }
    Ok(offsets)
}

/// Blocks. Commits the ends of `ranges`, and retries every error except a denied permission.
fn commit_with_retries(
    consumer: &BaseConsumer<Context>,
    ranges: &[Range],
    retry_until: Instant,
) -> KafkaResult<()> {
    let mut offsets = TopicPartitionList::new();
    for range in ranges {
        offsets.add_partition_offset(&range.topic, range.partition, Offset::Offset(range.end))?;
    }
    loop {
        let Err(error) = consumer.commit(&offsets, CommitMode::Sync) else { return Ok(()) };
        let is_denied =
            matches!(code_of(&error), Kafka::GroupAuthorizationFailed | Kafka::TopicAuthorizationFailed);
        if is_denied || Instant::now() >= retry_until {
            return Err(error);
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}
