//! Decides whether the keys of an ordinary table can follow a repartition, and asks the connector to move them.
//!
//! The command only marks the table as stale, in the checkpoint that has the new partition count. The connector's next
//! run does the work, as [`crate::backfill::snapshot`] explains.

use std::sync::Arc;

use outfall_core::capture::{TableConfig, header};
use outfall_core::checkpoint::{Checkpoint, DeleteRefusal, automatic_obstacle, resync_obstacle};
use outfall_core::description::{Staleness, TableDescription};
use outfall_core::event::TableName;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::counted;

use crate::backfill::snapshot::source_of;
use crate::config::Connector;
use crate::kafka::partition;
use crate::ops::Proposal;
use crate::postgres::Session;
use crate::table_topic::{Authorship, Comparison, topic_ranges};

const LEFT_KEYS_HARM: &str = "A later delete would go to another partition than the row, so a compacted topic and a \
    consumer that keeps its state by partition would keep that row.";

/// An ordinary table that the connector publishes to the topic.
struct Subject<'a> {
    oid: u32,
    description: &'a TableDescription,
    section: &'a TableConfig,
}

/// What becomes of the keys of a topic's table.
pub struct KeyPlan {
    oid: u32,
    pub table: TableName,
    /// How many keys the connector would move at present. `None` if it can move no key.
    movable: Option<u64>,
    /// Why some or all keys stay behind, as a clause that can follow "because".
    obstacle: Option<String>,
}

impl KeyPlan {
    /// Returns `None` if no ordinary table has the topic. Otherwise it may read the whole topic.
    pub async fn find(
        connector: &Connector,
        session: &Session,
        checkpoint: &Checkpoint,
        (topic, partitions): (&str, i32),
    ) -> Result<Option<KeyPlan>, Fault> {
        let subject = checkpoint.descriptions.iter().find_map(|(oid, description)| {
            let (_, section) = source_of(connector, description)?;
            (description.topic() == Some(topic)).then_some(Subject { oid: *oid, description, section })
        });
        let Some(subject) = subject else { return Ok(None) };
        let table = subject.description.name.clone();
        let mut plan =
            KeyPlan { oid: subject.oid, table, movable: None, obstacle: subject.obstacle(checkpoint) };
        if plan.obstacle.is_some() {
            return Ok(Some(plan));
        }
        let counting = async {
            let sql = format!("SELECT FROM {} LIMIT 0", plan.table.sql());
            session.query(&format!("read the rows of {}", plan.table), &sql).await?;
            subject.count_strays(connector, checkpoint, (topic, partitions)).await
        };
        match counting.await {
            Ok((ours, others)) => {
                plan.movable = Some(ours);
                plan.obstacle = (others > 0).then(|| {
                    format!("nothing proves that this connector published {} there", counted(others, "key"))
                });
            }
            Err(fault) if matches!(fault.code, Code::PostgresDenied | Code::KafkaDenied) => {
                plan.obstacle = Some(format!("a permission is missing ({})", fault.cause));
            }
            Err(fault) => return Err(fault),
        }
        Ok(Some(plan))
    }

    pub fn moves_keys(&self) -> bool {
        self.movable.is_some()
    }

    /// Adds the moves to `proposal`. Fails if keys would stay behind, unless the user has accepted that.
    pub fn describe(&self, may_leave_keys: bool, proposal: &mut Proposal) -> Result<(), Fault> {
        let table = &self.table;
        if let Some(why) = &self.obstacle {
            let cause = format!("keys of {table} would stay in their old partitions, because {why}");
            if !may_leave_keys {
                let fix = format!(
                    "Nothing was changed. {LEFT_KEYS_HARM} Remove the cause, or pass --leave-keys to accept that."
                );
                return Err(Fault::new(Code::Table, cause, fix));
            }
            proposal.warnings.push(format!("With --leave-keys, {cause}. {LEFT_KEYS_HARM}"));
        }
        let Some(movable) = self.movable else { return Ok(()) };
        proposal.steps.push(format!(
            "Let the connector move {} of {table}. Each gets a tombstone in its old partition, and then its row in \
             the new one. As in a resync, a key that the table lacks gets a delete.",
            counted(movable, "key")
        ));
        proposal.warnings.push(format!(
            "A consumer that applies all partitions to one store, such as a JDBC sink, must skip the records that have \
             the header `{}`. Otherwise it can read a tombstone after the moved row, and delete that row. A consumer \
             that keeps its state by partition, such as a KTable, must apply them.",
            header::MOVED
        ));
        Ok(())
    }

    /// Makes the connector's next run move the keys.
    pub fn request_moves(&self, checkpoint: &mut Checkpoint) {
        let staleness = Staleness::of_keys(checkpoint.lsn, "its keys were spread over more partitions");
        if let Some(mut description) = checkpoint.descriptions.get(&self.oid).cloned() {
            Arc::make_mut(&mut description).mark_stale(Staleness {
                is_requested: true,
                is_from_database: false,
                ..staleness
            });
            checkpoint.descriptions.insert(self.oid, description);
        }
    }
}

impl Subject<'_> {
    /// Returns why no key can be moved, as far as the connector file and the checkpoint show that.
    fn obstacle(&self, checkpoint: &Checkpoint) -> Option<String> {
        let Subject { description, section, .. } = self;
        let tables = checkpoint.descriptions.values().map(|other| &**other);
        if let Some(why) = resync_obstacle(description) {
            Some(why.into())
        } else if let Some(refusal) = DeleteRefusal::find(section, description, tables) {
            Some(refusal.to_string())
        } else if !section.has_position {
            Some("its section has `position = false`, so nothing proves who published a key".into())
        } else if !section.may_send_tombstones() {
            Some("its section publishes no tombstones".into())
        } else {
            // The moves come after the rest of the repair, so they would wait for an operator too.
            let stale =
                description.stale.as_ref().filter(|_| automatic_obstacle(section, description).is_some())?;
            Some(format!("its topic is stale ({}), which `outfall resync` must repair first", stale.reason))
        }
    }

    /// Counts the keys that would be alive outside their partition: those that are provably ours, and the others.
    async fn count_strays(
        &self,
        connector: &Connector,
        checkpoint: &Checkpoint,
        (topic, partitions): (&str, i32),
    ) -> Result<(u64, u64), Fault> {
        tracing::info!("reading the topic of {}, to find the keys that move", self.description.name);
        let authorship =
            Authorship::new(connector, self.section, checkpoint, self.oid, &self.description.name);
        let mut comparison = Comparison::of_keys(connector, (self.section, topic), authorship)?;
        comparison.read_topic(&connector.kafka, topic_ranges(&connector.kafka, topic).await?, || {}).await?;
        let mut outcomes = comparison.finish();
        let (mut ours, mut others) = (0, 0);
        while let Some(outcome) = outcomes.next().await? {
            let home = partition(&outcome.key, partitions);
            if outcome.places.iter().any(|place| place.partition != home) {
                *(if outcome.is_ours() { &mut ours } else { &mut others }) += 1;
            }
        }
        Ok((ours, others))
    }
}
