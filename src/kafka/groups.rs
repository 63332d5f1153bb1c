//! How far a topic's consumer groups have read.

use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{Offset, TopicPartitionList};

use super::error::{Context, cannot_create, code_of, fault};
use super::threads::Shared;
use super::topics::METADATA_TIMEOUT;
use super::{Consumer, Isolation, Range, Settings};
use crate::event::Fault;
use crate::event::text::quoted;

/// A group that has committed an offset in the topic, or has a member that subscribes to it.
pub struct Group {
    pub name: String,
    client: Shared<BaseConsumer<Context>>,
}

fn client(settings: &Settings, group: &str) -> Result<Shared<BaseConsumer<Context>>, Fault> {
    let mut config = settings.consumer_config(Isolation::Committed);
    config
        .set("group.id", group)
        .create_with_context(Context::default())
        .map(Shared::new)
        .map_err(cannot_create)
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
    let all = client(settings, &settings.transactional_id)?
        .call(list)
        .await?
        .map_err(|code| fault("list the consumer groups", code, ""))?;
    let mut groups = Vec::new();
    for (name, subscribes) in all.into_iter().filter(|(name, _)| !name.is_empty()) {
        let group = Group { client: client(settings, &name)?, name };
        if subscribes || group.offsets(ranges).await?.iter().any(Option::is_some) {
            groups.push(group);
        }
    }
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(groups)
}

impl Group {
    async fn offsets(&self, ranges: &[Range]) -> Result<Vec<Option<i64>>, Fault> {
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
        self.client.call(read).await?.map_err(|error| {
            fault(&format!("read the offsets of the group {}", quoted(&self.name)), code_of(&error), "")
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
        Ok(Consumer::new(settings, Isolation::Committed)?.scan(unread).await?.next().await?.is_none())
    }
}
