//! Saves and loads checkpoints, in a Kafka topic or in a Postgres table. `table.rs` has the SQL for the latter.
//!
//! The store owns the Kafka producer, because a checkpoint may only be saved together with the events that it
//! covers, or after them. Only the store can create a [`Durable`], which is the proof that this has happened.
//!
//! Both locations hold values under keys:
//!
//! | Key | Value |
//! |---|---|
//! | `checkpoint` | The checkpoint, with exactly-once delivery. Fencing keeps an old run from overwriting it. |
//! | `checkpoint-<random>` | One run's checkpoint, with at-least-once delivery. |
//! | `audit-<time>` | The record of a repair. |
//! | `audit-erased` | The checkpoint that the connector had when its offsets were last deleted. |
//!
//! With at-least-once delivery nothing fences an old run. So each run has its own key, and the highest checkpoint
//! counts.

mod table;

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::crash::crash_point;
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::checkpoint_topic::{self, Entries, ReadMode};
use crate::kafka::{Delivery, Failure, Producer};
use crate::postgres::{LazySession, Session, schema};

const CHECKPOINT_KEY: &str = "checkpoint";
const AUDIT_KEY: &str = "audit";
const ERASED_KEY: &str = "audit-erased";

/// A checkpoint that is known to be saved, together with every event that it covers.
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
    /// The connection for saving checkpoints in Postgres.
    pub session: LazySession,
    /// The key under which this run saves its checkpoints.
    key: String,
    /// Entries to write with the next checkpoint, such as the record of a repair. `None` deletes the key.
    pending: Vec<(String, Option<Vec<u8>>)>,
}

impl CheckpointStore {
    /// Connects to Kafka. It writes nothing and fences nobody, so a standby worker may call it.
    pub async fn connect(
        connector: &Arc<Connector>,
        session: &Session,
        batch_bytes: usize,
    ) -> Result<CheckpointStore, Fault> {
        let key = match connector.kafka.delivery {
            Delivery::ExactlyOnce => CHECKPOINT_KEY.to_owned(),
            Delivery::AtLeastOnce => format!("{CHECKPOINT_KEY}-{:016x}", fastrand::u64(..)),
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

    /// Creates the checkpoint topic or table, unless it exists.
    pub async fn create(&self, session: &Session) -> Result<(), Fault> {
        match self.connector.checkpoints {
            CheckpointLocation::Kafka => {
                checkpoint_topic::create(&self.producer, &self.connector.kafka).await
            }
            CheckpointLocation::Postgres => schema::CHECKPOINTS.ensure(session).await,
        }
    }

    /// Fences the previous run's producer, and then loads the checkpoint. The next save deletes the keys of
    /// other runs. The caller must hold the slot or the repair lock. `slot_lsn` limits how far back the
    /// topic is read.
    pub async fn take_over(
        &mut self,
        session: &Session,
        slot_lsn: Option<Lsn>,
    ) -> Result<Option<Durable>, Failure> {
        crash_point("before-fencing");
        self.producer.fence().await?;
        crash_point("after-fencing");
        let entries = read_checkpoints(&self.connector, session, slot_lsn, ReadMode::Complete).await?;
        let checkpoint = highest_checkpoint(&entries)?;
        let other_keys = entries.into_iter().map(|(key, _)| key).filter(|key| *key != self.key);
        self.pending = other_keys.map(|key| (key, None)).collect();
        Ok(checkpoint.map(|checkpoint| Durable(Arc::new(checkpoint))))
    }

    /// Adds the permanent record of a repair to the next save.
    pub fn audit(&mut self, record: &serde_json::Value) {
        let key = format!("{AUDIT_KEY}-{}", jiff::Timestamp::now());
        self.pending.push((key, Some(record.to_string().into_bytes())));
    }

    /// Commits every event that the producer has been given, together with `checkpoint`. After a failure it is
    /// unknown whether the commit happened, so the run must end. The next run's `take_over` finds out.
    pub async fn save(&mut self, checkpoint: Checkpoint) -> Result<Durable, Failure> {
        self.write(Some(checkpoint.encode())).await?;
        Ok(Durable(Arc::new(checkpoint)))
    }

    /// Deletes the checkpoint. `keep` is stored for [`peek_erased`], so that a connector that later adopts the
    /// slot can continue its generation and its pinned partition counts.
    pub async fn erase(&mut self, keep: Option<&Checkpoint>) -> Result<(), Failure> {
        self.pending.insert(0, (ERASED_KEY.to_owned(), keep.map(Checkpoint::encode)));
        self.write(None).await
    }

    /// Writes this run's key and the pending entries, and commits. `None` deletes this run's key.
    async fn write(&mut self, checkpoint: Option<Vec<u8>>) -> Result<(), Failure> {
        // This run's key is written before other runs' keys are deleted, so that there is always a checkpoint.
        let own_entry = (self.key.clone(), checkpoint);
        let entries: Vec<_> = std::iter::once(own_entry).chain(self.pending.drain(..)).collect();
        // Without a transaction, Kafka must have the events before the checkpoint may be written.
        if self.connector.kafka.delivery == Delivery::AtLeastOnce {
            self.producer.flush().await?;
        }
        crash_point("after-events");
        match self.connector.checkpoints {
            CheckpointLocation::Kafka => {
                checkpoint_topic::send(&mut self.producer, &self.connector.kafka, &entries).await?;
                self.producer.flush().await?;
                crash_point("before-commit");
                self.producer.commit().await?;
            }
            CheckpointLocation::Postgres => {
                crash_point("before-commit");
                table::save(self.session.get().await?, &self.connector.postgres.slot, &entries).await?;
            }
        }
        crash_point("after-commit");
        Ok(())
    }
}

/// Reads the checkpoint without fencing anybody, so a running connector may already have saved a newer one.
///
/// `slot_lsn` is the slot's confirmed position, if it is known. It only limits how far back the topic is read.
pub async fn peek_checkpoint(
    connector: &Connector,
    session: &Session,
    slot_lsn: Option<Lsn>,
    mode: ReadMode,
) -> Result<Option<Checkpoint>, Fault> {
    highest_checkpoint(&read_checkpoints(connector, session, slot_lsn, mode).await?)
}

/// Reads the checkpoint that [`CheckpointStore::erase`] has kept, if there is one.
pub async fn peek_erased(connector: &Connector, session: &Session) -> Result<Option<Checkpoint>, Fault> {
    let is_erased = |(key, _): &(String, Vec<u8>)| key == ERASED_KEY;
    let entries = match connector.checkpoints {
        CheckpointLocation::Kafka => {
            let is_enough = |entries: &Entries| entries.iter().any(is_erased);
            checkpoint_topic::read(&connector.kafka, ReadMode::Settled, is_enough).await?
        }
        CheckpointLocation::Postgres => table::load(session, &connector.postgres.slot, ERASED_KEY).await?,
    };
    entries.into_iter().find(is_erased).map(|(_, value)| Checkpoint::decode(&value)).transpose()
}

/// Reads the entries that should hold checkpoints. A topic is read backwards, and only as far as necessary.
async fn read_checkpoints(
    connector: &Connector,
    session: &Session,
    slot_lsn: Option<Lsn>,
    mode: ReadMode,
) -> Result<Entries, Fault> {
    // Without fencing, the topic's last record may be a late write from a run that was frozen. So the search
    // continues until it finds a checkpoint that is at or above the slot.
    let is_enough = |entries: &Entries| {
        let is_current = |value| Checkpoint::decode(value).is_ok_and(|found| Some(found.lsn) >= slot_lsn);
        entries.iter().any(|(key, value)| {
            key == CHECKPOINT_KEY || (key.starts_with(CHECKPOINT_KEY) && is_current(value))
        })
    };
    let mut entries = match connector.checkpoints {
        CheckpointLocation::Kafka => checkpoint_topic::read(&connector.kafka, mode, is_enough).await?,
        CheckpointLocation::Postgres => {
            table::load(session, &connector.postgres.slot, CHECKPOINT_KEY).await?
        }
    };
    // A record that another program wrote is kept on purpose. It fails to decode, which stops the connector.
    entries.retain(|(key, _)| !key.starts_with(AUDIT_KEY));
    Ok(entries)
}

/// Fails if any entry is not a readable checkpoint.
fn highest_checkpoint(entries: &Entries) -> Result<Option<Checkpoint>, Fault> {
    let checkpoints: Result<Vec<_>, _> = entries.iter().map(|(_, value)| Checkpoint::decode(value)).collect();
    Ok(checkpoints?.into_iter().max_by_key(Checkpoint::rank))
}
