//! Saves and loads checkpoints, in a Kafka topic or in a Postgres table. `table.rs` has the SQL for the latter.
//!
//! The store owns the Kafka producer, because a checkpoint may only be saved together with the events that it
//! covers, or after them. Only the store can create a [`Durable`], which is the proof that this has happened.
//!
//! Both locations hold values under keys:
//!
//! | Key | Value |
//! |---|---|
//! | `checkpoint` | The head of the checkpoint, with exactly-once delivery. Fencing keeps an old run from overwriting it. |
//! | `checkpoint-<random>` | The head of one run's checkpoint, with at-least-once delivery. |
//! | `checkpoint.part-<chain>-<number>` | A part of what the checkpoint holds about tables and topics. |
//! | `audit-<time>` | The record of a repair. |
//! | `audit-erased`, `audit-erased.part-…` | The checkpoint that the connector had when its offsets were last deleted. |
//!
//! With at-least-once delivery nothing fences an old run. So each run has its own key, and the highest checkpoint
//! counts. [`outfall_core::checkpoint::storage`] explains heads and parts.

mod table;

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::checkpoint::storage::{
    CHECKPOINT_KEY, CheckpointWriter, ERASED_KEY, Entries, Save, Search, StoredCheckpoints,
};
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::crash::crash_point;
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::checkpoint_topic::{self, ReadMode};
use crate::kafka::{Delivery, Failure, Producer};
use crate::postgres::{LazySession, Session, schema};

const AUDIT_KEY: &str = "audit";
/// How often an unfenced reader reads a topic before it believes that a part is missing.
const READ_ATTEMPTS: usize = 3;

/// A key with its new value. `None` deletes the key.
type Write = (String, Option<Vec<u8>>);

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
    writer: CheckpointWriter,
    /// The records of repairs, which are written with the next checkpoint.
    audits: Vec<Write>,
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
        // Whoever publishes a record has a store, so no record can go out with the id of an unregistered schema.
        if let Some(schemas) = &connector.derived_schemas {
            schemas.begin_publishing();
        }
        Ok(CheckpointStore {
            producer,
            connector: connector.clone(),
            session: LazySession::new(session.factory()),
            writer: new_writer(connector, key),
            audits: Vec::new(),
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
    /// other runs. The caller must hold the slot or the repair lock, and must check that it still does before that
    /// save. Otherwise those keys could be a later run's. `slot_lsn` limits how far back the topic is read.
    pub async fn take_over(
        &mut self,
        session: &Session,
        slot_lsn: Option<Lsn>,
    ) -> Result<Option<Durable>, Failure> {
        crash_point("before-fencing");
        self.producer.fence().await?;
        crash_point("after-fencing");
        let entries = read_checkpoints(&self.connector, Some(session), slot_lsn, ReadMode::Complete).await?;
        let stored = StoredCheckpoints::current(&entries)?;
        let checkpoint = stored.highest()?;
        self.writer.take_over(&stored);
        Ok(checkpoint.map(|checkpoint| Durable(Arc::new(checkpoint))))
    }

    /// Adds the permanent record of a repair to the next save.
    pub fn audit(&mut self, record: &serde_json::Value) {
        let key = format!("{AUDIT_KEY}-{}", jiff::Timestamp::now());
        self.audits.push((key, Some(record.to_string().into_bytes())));
    }

    /// Commits every event that the producer has been given, together with `checkpoint`. After a failure it is
    /// unknown whether the commit happened, so the run must end. The next run's `take_over` finds out.
    pub async fn save(&mut self, mut checkpoint: Checkpoint) -> Result<Durable, Failure> {
        let save = self.writer.save(&mut checkpoint)?;
        self.write([save]).await?;
        Ok(Durable(Arc::new(checkpoint)))
    }

    /// Deletes the checkpoint. `keep` is stored for [`peek_erased`], so that a connector that later adopts the
    /// slot can continue its generation and its pinned partition counts.
    pub async fn erase(&mut self, keep: Option<&Checkpoint>) -> Result<(), Failure> {
        let entries = read_erased(&self.connector, self.session.get().await?).await?;
        let mut erased_writer = new_writer(&self.connector, ERASED_KEY.to_owned());
        erased_writer.take_over(&StoredCheckpoints::erased(&entries)?);
        let erased = match keep {
            Some(checkpoint) => erased_writer.save(&mut checkpoint.clone())?,
            None => erased_writer.delete(),
        };
        let current = self.writer.delete();
        self.write([erased, current]).await
    }

    /// Carries out `saves`, writes the records of repairs, and commits.
    async fn write(&mut self, saves: impl IntoIterator<Item = Save>) -> Result<(), Failure> {
        let mut parts = Vec::new();
        let mut steps = Vec::new();
        for save in saves {
            parts.extend(save.parts.into_iter().map(|(key, value)| (key, Some(value))));
            steps.push(vec![save.head]);
            for keys in [save.obsolete_heads, save.obsolete_parts] {
                steps.push(keys.into_iter().map(|key| (key, None)).collect());
            }
        }
        steps.push(std::mem::take(&mut self.audits));
        steps.retain(|step| !step.is_empty());
        match self.connector.checkpoints {
            CheckpointLocation::Kafka => self.write_to_topic(&parts, &steps).await?,
            CheckpointLocation::Postgres => {
                self.producer.flush().await?;
                crash_point("after-events");
                crash_point("before-commit");
                parts.extend(steps.into_iter().flatten());
                table::save(self.session.get().await?, &self.connector.postgres.slot, &parts).await?;
            }
        }
        crash_point("after-commit");
        Ok(())
    }

    /// Without a transaction, Kafka may store a record although an earlier one has failed. So it must have the events
    /// and the parts before the first step is sent, and each step before the next.
    async fn write_to_topic(&mut self, parts: &[Write], steps: &[Vec<Write>]) -> Result<(), Failure> {
        let settings = &self.connector.kafka;
        let has_transaction = settings.delivery == Delivery::ExactlyOnce;
        checkpoint_topic::send(&mut self.producer, settings, parts).await?;
        if !has_transaction {
            self.producer.flush().await?;
        }
        crash_point("after-events");
        for (index, step) in steps.iter().enumerate() {
            if index > 0 && !has_transaction {
                self.producer.flush().await?;
                crash_point("before-deleting-keys");
            }
            checkpoint_topic::send(&mut self.producer, settings, step).await?;
        }
        self.producer.flush().await?;
        crash_point("before-commit");
        self.producer.commit().await
    }
}

fn new_writer(connector: &Connector, head_key: String) -> CheckpointWriter {
    CheckpointWriter::new(head_key, connector.kafka.max_event_bytes(), fastrand::u64(..))
}

/// Reads the checkpoint without fencing anybody, so a running connector may already have saved a newer one.
///
/// `slot_lsn` is the slot's confirmed position, if it is known. It only limits how far back the topic is read.
///
/// Only a checkpoint in Postgres needs a session.
pub async fn peek_checkpoint(
    connector: &Connector,
    session: Option<&Session>,
    slot_lsn: Option<Lsn>,
    mut mode: ReadMode,
) -> Result<Option<Checkpoint>, Fault> {
    let mut attempt = 1;
    loop {
        let entries = read_checkpoints(connector, session, slot_lsn, mode).await?;
        let checkpoint = StoredCheckpoints::current(&entries)?.highest();
        if checkpoint.is_ok() || attempt == READ_ATTEMPTS {
            return checkpoint;
        }
        // Compaction may have removed parts that a running connector replaced during the read. It also removes the
        // parts of an aborted save before its head, which only `ReadMode::Latest` sees.
        if mode == ReadMode::Latest {
            mode = ReadMode::Settled;
        }
        attempt += 1;
    }
}

/// Reads the checkpoint that [`CheckpointStore::erase`] has kept, if there is one.
pub async fn peek_erased(connector: &Connector, session: &Session) -> Result<Option<Checkpoint>, Fault> {
    StoredCheckpoints::erased(&read_erased(connector, session).await?)?.highest()
}

async fn read_erased(connector: &Connector, session: &Session) -> Result<Entries, Fault> {
    let search = |entries: &Entries| {
        StoredCheckpoints::erased(entries).map_or(Search::Done, |stored| stored.search(None))
    };
    match connector.checkpoints {
        CheckpointLocation::Kafka => {
            checkpoint_topic::read(&connector.kafka, ReadMode::Settled, search).await
        }
        CheckpointLocation::Postgres => table::load(session, &connector.postgres.slot, ERASED_KEY).await,
    }
}

/// Reads the entries that should hold checkpoints. A topic is read backwards, and only as far as necessary.
async fn read_checkpoints(
    connector: &Connector,
    session: Option<&Session>,
    slot_lsn: Option<Lsn>,
    mode: ReadMode,
) -> Result<Entries, Fault> {
    // An entry that cannot be decoded ends the search, and the caller then reports it.
    let search = |entries: &Entries| {
        StoredCheckpoints::current(entries).map_or(Search::Done, |stored| stored.search(slot_lsn))
    };
    match connector.checkpoints {
        CheckpointLocation::Kafka => checkpoint_topic::read(&connector.kafka, mode, search).await,
        CheckpointLocation::Postgres => {
            let session = session.ok_or_else(|| Fault::internal("the reading of a checkpoint"))?;
            table::load(session, &connector.postgres.slot, CHECKPOINT_KEY).await
        }
    }
}
