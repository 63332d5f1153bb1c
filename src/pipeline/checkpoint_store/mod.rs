//! Where checkpoints are kept. It owns the producer, because a checkpoint may be saved only with, or
//! after, the events that it covers. Nothing else can make a [`Durable`].
//!
//! With transactions there is one key, and fencing keeps old instances from writing it. Without them
//! nothing does, so each run writes under a key of its own, and the highest checkpoint counts.

mod table;

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::crash::step;
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::checkpoint_topic::{Entries, ReadMode};
use crate::kafka::{self, Delivery, Failure, Producer};
use crate::postgres::{self, LazySession, Session};

const KEY: &str = "checkpoint";
const AUDIT_KEY: &str = "audit";
/// Has the checkpoint whose offsets were last deleted.
const ERASED_KEY: &str = "audit-erased";

/// A checkpoint that is known to be saved, with every event that it covers.
#[derive(Clone, Debug)]
pub struct Durable(Arc<Checkpoint>);

impl AsRef<Checkpoint> for Durable {
    fn as_ref(&self) -> &Checkpoint {
        &self.0
    }
}

pub struct CheckpointStore {
    pub producer: Producer,
    connector: Arc<Connector>,
    pub session: LazySession,
    key: String,
    /// Goes out with the next checkpoint: other runs' keys to delete, and records of repairs.
    pending: Vec<(String, Option<Vec<u8>>)>,
}

/// Looks at the checkpoint without fencing anybody. `slot_lsn` only saves reading further back.
pub async fn peek(
    connector: &Connector,
    session: &Session,
    slot_lsn: Option<Lsn>,
    reading: ReadMode,
) -> Result<Option<Checkpoint>, Fault> {
    highest(&read(connector, session, slot_lsn, reading).await?)
}

pub async fn peek_erased(connector: &Connector, session: &Session) -> Result<Option<Checkpoint>, Fault> {
    let is_erased = |(key, _): &(String, Vec<u8>)| key == ERASED_KEY;
    let entries = match connector.checkpoints {
        CheckpointLocation::Kafka => {
            kafka::checkpoint_topic::read(&connector.kafka, ReadMode::Settled, |entries: &Entries| {
                entries.iter().any(is_erased)
            })
            .await?
        }
        CheckpointLocation::Postgres => table::load(session, &connector.postgres.slot, ERASED_KEY).await?,
    };
    entries.into_iter().find(is_erased).map(|(_, value)| Checkpoint::decode(&value)).transpose()
}

async fn read(
    connector: &Connector,
    session: &Session,
    slot_lsn: Option<Lsn>,
    reading: ReadMode,
) -> Result<Entries, Fault> {
    // A frozen run's late write may be the last in the topic. One at or above the slot will do.
    let is_enough = |entries: &Entries| {
        let is_current = |value| Checkpoint::decode(value).is_ok_and(|found| Some(found.lsn) >= slot_lsn);
        entries.iter().any(|(key, value)| key == KEY || (key.starts_with(KEY) && is_current(value)))
    };
    let mut entries = match connector.checkpoints {
        CheckpointLocation::Kafka => {
            kafka::checkpoint_topic::read(&connector.kafka, reading, is_enough).await?
        }
        CheckpointLocation::Postgres => table::load(session, &connector.postgres.slot, KEY).await?,
    };
    // A foreign record stays in, and fails to decode.
    entries.retain(|(key, _)| !key.starts_with(AUDIT_KEY));
    Ok(entries)
}

fn highest(entries: &Entries) -> Result<Option<Checkpoint>, Fault> {
    let checkpoints: Result<Vec<_>, _> = entries.iter().map(|(_, value)| Checkpoint::decode(value)).collect();
    Ok(checkpoints?.into_iter().max_by_key(Checkpoint::rank))
}

impl CheckpointStore {
    /// Changes nothing anywhere.
    pub async fn connect(
        connector: &Arc<Connector>,
        session: &Session,
        batch_bytes: usize,
    ) -> Result<CheckpointStore, Fault> {
        let key = match connector.kafka.delivery {
            Delivery::ExactlyOnce => KEY.to_owned(),
            Delivery::AtLeastOnce => format!("{KEY}-{:016x}", fastrand::u64(..)),
        };
        let producer = Producer::connect(&connector.kafka, batch_bytes).await?;
        Ok(CheckpointStore {
            producer,
            connector: connector.clone(),
            session: LazySession::new(session.factory()),
            key,
            pending: Vec::new(),
        })
    }

    /// Makes the topic or the table if it is absent.
    pub async fn create(&self, session: &Session) -> Result<(), Fault> {
        match self.connector.checkpoints {
            CheckpointLocation::Kafka => {
                kafka::checkpoint_topic::create(&self.producer, &self.connector.kafka).await
            }
            CheckpointLocation::Postgres => postgres::schema::CHECKPOINTS.ensure(session).await,
        }
    }

    /// Fences the predecessor, and reads what it has left. The caller must hold the slot or the repair lock.
    pub async fn take_over(
        &mut self,
        session: &Session,
        slot_lsn: Option<Lsn>,
    ) -> Result<Option<Durable>, Failure> {
        step("before-fencing");
        self.producer.fence().await?;
        step("after-fencing");
        let entries = read(&self.connector, session, slot_lsn, ReadMode::Complete).await?;
        let checkpoint = highest(&entries)?;
        self.pending =
            entries.into_iter().filter(|(key, _)| *key != self.key).map(|(key, _)| (key, None)).collect();
        Ok(checkpoint.map(|checkpoint| Durable(Arc::new(checkpoint))))
    }

    /// Has the next save leave a lasting record of a repair.
    pub fn audit(&mut self, record: &serde_json::Value) {
        self.pending
            .push((format!("{AUDIT_KEY}-{}", jiff::Timestamp::now()), Some(record.to_string().into_bytes())));
    }

    /// Commits all that the producer has been given, with `checkpoint`.
    pub async fn save(&mut self, checkpoint: Checkpoint) -> Result<Durable, Failure> {
        self.write(Some(checkpoint.encode())).await?;
        Ok(Durable(Arc::new(checkpoint)))
    }

    /// `keep` is set aside for a connector that takes the slot over again.
    pub async fn erase(&mut self, keep: Option<&Checkpoint>) -> Result<(), Failure> {
        self.pending.insert(0, (ERASED_KEY.to_owned(), keep.map(Checkpoint::encode)));
        self.write(None).await
    }

    async fn write(&mut self, value: Option<Vec<u8>>) -> Result<(), Failure> {
        // Ours goes first, so that there is no moment without any.
        let entries: Vec<_> = [(self.key.clone(), value)].into_iter().chain(self.pending.drain(..)).collect();
        if self.connector.kafka.delivery == Delivery::AtLeastOnce {
            self.producer.flush().await?;
        }
        step("after-events");
        match self.connector.checkpoints {
            CheckpointLocation::Kafka => {
                kafka::checkpoint_topic::send(&mut self.producer, &self.connector.kafka, &entries).await?;
                self.producer.flush().await?;
                step("before-commit");
                self.producer.commit().await?;
            }
            CheckpointLocation::Postgres => {
                step("before-commit");
                table::save(self.session.get().await?, &self.connector.postgres.slot, &entries).await?;
            }
        }
        step("after-commit");
        Ok(())
    }
}
