//! Finds the partitions to read, also those that appear while a tail runs.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use outfall_core::capture::header;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::config::Connector;
use crate::kafka::{Consumer, Range, Record};
use crate::ops::own_topics;
use crate::pipeline::topics::readable_topics;

/// While a matching topic is not the connector's, its checkpoint is read again this often.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);

pub struct TopicFinder<'a> {
    connector: &'a Connector,
    /// The topic that the user has named. It is read whoever writes to it.
    chosen: Option<&'a str>,
    checkpoint: Option<Checkpoint>,
    /// While the checkpoint cannot be read, every topic that matches the connector's patterns counts as its own.
    has_read_checkpoint: bool,
    checkpoint_read_at: Option<Instant>,
    /// How many partitions of each topic have been returned.
    pub partition_counts: HashMap<String, i32>,
    /// The partitions of the matching topics that were not the connector's at the first call. If the connector turns out to
    /// publish to one, it is read from the start of its range.
    pub left_out: Vec<Range>,
}

impl<'a> TopicFinder<'a> {
    pub fn new(connector: &'a Connector, chosen: Option<&'a str>) -> TopicFinder<'a> {
        let (partition_counts, left_out) = Default::default();
        TopicFinder {
            connector,
            chosen,
            checkpoint: None,
            has_read_checkpoint: false,
            checkpoint_read_at: None,
            partition_counts,
            left_out,
        }
    }

    /// Returns the partitions that no earlier call has returned.
    pub async fn find_new(&mut self, client: &Consumer) -> Result<Vec<Range>, Fault> {
        let topics = match self.chosen {
            Some(topic) => {
                vec![(topic.to_owned(), client.partition_count(topic).await?.ok_or_else(|| absent(topic))?)]
            }
            None => self.own_topics(client).await?,
        };
        let mut ranges = Vec::new();
        for (topic, count) in &topics {
            for partition in self.partition_counts.get(topic).copied().unwrap_or(0)..*count {
                let range = client.range(topic, partition).await?;
                let left_out =
                    self.left_out.iter().find(|it| it.topic == *topic && it.partition == partition);
                ranges.push(Range { start: range.start.max(left_out.map_or(0, |it| it.start)), ..range });
            }
        }
        self.partition_counts.extend(topics);
        Ok(ranges)
    }

    async fn own_topics(&mut self, client: &Consumer) -> Result<Vec<(String, i32)>, Fault> {
        let is_first_call = self.checkpoint_read_at.is_none();
        if is_first_call {
            self.read_checkpoint().await;
        }
        let published =
            Vec::from_iter(self.checkpoint.iter().flat_map(|checkpoint| checkpoint.partitions.keys()));
        let matching = readable_topics(self.connector, client, &published).await?;
        let is_due = self.checkpoint_read_at.is_some_and(|at| at.elapsed() >= CHECKPOINT_INTERVAL);
        if is_due && matching.iter().any(|(topic, _)| !self.is_own(topic)) {
            self.read_checkpoint().await;
        }
        let (own, others): (Vec<_>, Vec<_>) = matching.into_iter().partition(|(topic, _)| self.is_own(topic));
        for (topic, _) in others.into_iter().filter(|_| is_first_call) {
            for (partition, end) in (0..).zip(client.ends(&topic).await?) {
                self.left_out.push(Range { topic: topic.clone(), partition, start: 0, end });
            }
        }
        Ok(own)
    }

    async fn read_checkpoint(&mut self) {
        match own_topics::read_checkpoint(self.connector).await {
            Ok(checkpoint) => (self.checkpoint, self.has_read_checkpoint) = (checkpoint, true),
            Err(fault) if self.checkpoint_read_at.is_none() => {
                tracing::warn!("other connectors' topics may be included, because {}", fault.cause);
            }
            Err(_) => {}
        }
        self.checkpoint_read_at = Some(Instant::now());
    }

    fn is_own(&self, topic: &str) -> bool {
        !self.has_read_checkpoint || own_topics::is_own(self.connector, self.checkpoint.as_ref(), topic)
    }

    /// Whether the record's header shows that another connector wrote it. Only a table's records have that header.
    pub fn is_from_another_connector(&self, record: &Record) -> bool {
        record.header(header::WRITER).zip(self.checkpoint.as_ref()).is_some_and(|(writer, checkpoint)| {
            !writer.starts_with(self.connector.id(&checkpoint.source).header_prefix().as_bytes())
        })
    }
}

fn absent(topic: &str) -> Fault {
    let fix = format!("`outfall status {}` lists the connector's topics.", Fault::FILE);
    Fault::new(Code::NotFound, format!("the topic {} does not exist", quoted(topic)), fix)
}
