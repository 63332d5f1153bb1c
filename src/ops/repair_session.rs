//! The one way for a command to change a slot or a checkpoint.
//!
//! It follows the same steps as the start of a run, but takes the repair lock instead of the slot:
//!
//! 1. Check who owns the checkpoint. This comes before fencing, because the checkpoint topic and the
//!    transactional id may be those of another environment's connector.
//! 2. Take the repair lock.
//! 3. Fence the connector's workers, and load the checkpoint.
//! 4. Read the catalog and the slot, and check the owner again.

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{StartFacts, ownership};
use outfall_core::fault::Fault;

use super::audit_record;
use super::inspection::{Database, Purpose};
use crate::config::Connector;
use crate::kafka::Failure;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline::{self, Catalog, CheckpointStore};
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, ServerIdentity, Session};

/// A session that holds the repair lock, and has fenced every worker of the connector.
pub struct RepairSession {
    pub connector: Arc<Connector>,
    pub session: Session,
    pub catalog: Catalog,
    pub store: CheckpointStore,
    pub replication: Replication,
    pub identity: ServerIdentity,
    /// The slot, the checkpoint and the sources as they were just after fencing.
    pub facts: StartFacts,
}

/// What happens to a checkpoint's generation when the checkpoint is erased.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum History {
    /// A connector that takes over the slot again continues from the erased generation.
    Keep,
    Forget,
}

impl RepairSession {
    pub async fn open(connector: &Arc<Connector>, purpose: Purpose) -> Result<RepairSession, Failure> {
        let settings = &connector.postgres;
        let session = Session::connect(&settings.conninfo).await?;
        let catalog = purpose.read_catalog(&session, connector).await?;
        let mut store = CheckpointStore::connect(connector, &session, connector.kafka.batch_bytes()).await?;
        let (replication, identity) = Replication::connect(&session).await?;
        let unfenced = pipeline::peek_checkpoint(connector, Some(&session), None, ReadMode::Settled).await?;
        let facts = catalog.start_facts(&session, connector, &identity, None, unfenced).await?;
        purpose.check(&facts)?;
        let owns_checkpoint = facts.checkpoint.is_some() && ownership::check_owner(&facts).is_ok();

        slot::lock_for_repair(&session, settings).await?;
        let mut stored = None;
        if owns_checkpoint || purpose != Purpose::Retire {
            store.create(&session).await?;
            stored = store.take_over(&session, None).await?.map(|stored| stored.as_ref().clone());
        }
        // The slot's last holder may have changed the publication before it released the slot.
        let catalog = purpose.read_catalog(&session, connector).await?;
        let slot = slot::read(&session, settings).await?;
        let mut facts = catalog.start_facts(&session, connector, &identity, slot.as_ref(), stored).await?;
        pipeline::read_topic_ids(&mut facts, &store.producer.topic_ids()).await?;
        purpose.check(&facts)?;
        let connector = connector.clone();
        Ok(RepairSession { connector, session, catalog, store, replication, identity, facts })
    }

    pub fn database(&self) -> Database<'_> {
        Database { connector: &self.connector, session: &self.session, catalog: &self.catalog }
    }

    /// Returns the checkpoint that was stored when this session began.
    pub fn stored(&self) -> Option<&Checkpoint> {
        self.facts.checkpoint.as_ref()
    }

    /// Saves `checkpoint` together with an audit record of the command.
    pub async fn save(
        &mut self,
        mut checkpoint: Checkpoint,
        command: &str,
        details: serde_json::Value,
    ) -> Result<(), Failure> {
        self.prepare_write(command, details).await?;
        if let Some(stored) = self.stored() {
            checkpoint.revision = checkpoint.revision.max(stored.revision + 1);
        }
        self.store.save(checkpoint).await?;
        Ok(())
    }

    /// Erases the checkpoint, if there is one, and stores an audit record of the command.
    pub async fn erase(
        &mut self,
        history: History,
        command: &str,
        details: serde_json::Value,
    ) -> Result<(), Failure> {
        if self.stored().is_none() {
            return Ok(());
        }
        self.prepare_write(command, details).await?;
        let kept = self.facts.checkpoint.as_ref().filter(|_| history == History::Keep);
        self.store.erase(kept).await
    }

    async fn prepare_write(&mut self, command: &str, details: serde_json::Value) -> Result<(), Fault> {
        // This query proves that the session is alive. If it had ended, the lock would be gone, and a worker
        // might have published since.
        slot::read(&self.session, &self.connector.postgres).await?;
        self.store.audit(&audit_record(&self.connector, command, details));
        Ok(())
    }
}
