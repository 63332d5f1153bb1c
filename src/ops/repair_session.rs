//! The one way for a command to change a slot or a checkpoint.
//!
//! It follows the start protocol, with the repair lock in place of the slot: look, lock, fence, load, and
//! look again. The first look comes before the fence, because the checkpoint topic and the transactional id
//! may be those of another environment's connector.

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{StartFacts, ownership, source_checks};
use outfall_core::fault::{Code, Fault};

use super::audit_record;
use crate::config::Connector;
use crate::kafka::Failure;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline::{self, Catalog, CheckpointStore};
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, ServerIdentity, Session};

/// What the command is about, which decides what it puts up with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Edit,
    /// It may take over the checkpoint of a database that was upgraded or replaced.
    Recover,
    /// The file may lack sources.
    ChooseSources,
    /// The file need not fit the database, and another database's checkpoint is left alone.
    Retire,
}

/// It holds the repair lock, and has fenced every instance of the connector.
pub struct RepairSession {
    pub connector: Arc<Connector>,
    pub session: Session,
    pub survey: Catalog,
    pub store: CheckpointStore,
    pub link: Replication,
    pub identity: ServerIdentity,
    /// They have the stored checkpoint.
    pub facts: StartFacts,
}

impl Purpose {
    pub async fn survey(self, session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        match self {
            Purpose::Edit | Purpose::Recover => Catalog::validated(session, connector).await,
            Purpose::ChooseSources | Purpose::Retire => Catalog::take(session, connector).await,
        }
    }

    /// Fails if a command with this purpose may not touch what `facts` describe.
    pub fn check(self, facts: &StartFacts) -> Result<(), Fault> {
        match (ownership::check_owner(facts), self) {
            (Err(Fault { code: Code::OtherDatabase, .. }), Purpose::Recover | Purpose::Retire) => Ok(()),
            (Ok(()), Purpose::Edit | Purpose::Recover) => source_checks::check_connector_file(facts),
            (outcome, _) => outcome,
        }
    }
}

impl RepairSession {
    pub async fn open(connector: &Arc<Connector>, purpose: Purpose) -> Result<RepairSession, Failure> {
        let settings = &connector.postgres;
        let session = Session::connect(&settings.conninfo).await?;
        let survey = purpose.survey(&session, connector).await?;
        let mut store = CheckpointStore::connect(connector, &session, connector.kafka.batch_bytes()).await?;
        let (link, identity) = Replication::connect(&session).await?;
        let seen = pipeline::peek(connector, &session, None, ReadMode::Settled).await?;
        let mut facts = survey.facts(&session, connector, &identity, None, seen).await?;
        purpose.check(&facts)?;
        let is_ours = facts.checkpoint.is_some() && ownership::check_owner(&facts).is_ok();

        slot::lock_for_repair(&session, settings).await?;
        let mut stored = None;
        if is_ours || purpose != Purpose::Retire {
            store.create(&session).await?;
            stored = store.take_over(&session, None).await?.map(|stored| stored.as_ref().clone());
        }
        // The last holder may have changed the publication before it let go.
        let survey = purpose.survey(&session, connector).await?;
        let slot = slot::read(&session, settings).await?;
        facts = survey.facts(&session, connector, &identity, slot.as_ref(), stored).await?;
        pipeline::read_topic_ids(&mut facts, &store.producer.topic_ids()).await?;
        purpose.check(&facts)?;
        Ok(RepairSession { connector: connector.clone(), session, survey, store, link, identity, facts })
    }

    pub fn stored(&self) -> Option<&Checkpoint> {
        self.facts.checkpoint.as_ref()
    }

    /// Saves `checkpoint` together with a record of the command.
    pub async fn save(
        &mut self,
        mut checkpoint: Checkpoint,
        command: &str,
        details: serde_json::Value,
    ) -> Result<(), Failure> {
        self.prepare_write(command, details).await?;
        checkpoint.revision = checkpoint.revision.max(self.stored().map_or(0, |stored| stored.revision + 1));
        self.store.save(checkpoint).await.map(drop)
    }

    /// With `keeps_history`, a connector that takes the slot over again goes on from the erased generation.
    pub async fn erase(
        &mut self,
        keeps_history: bool,
        command: &str,
        details: serde_json::Value,
    ) -> Result<(), Failure> {
        if self.stored().is_none() {
            return Ok(());
        }
        self.prepare_write(command, details).await?;
        self.store.erase(self.facts.checkpoint.as_ref().filter(|_| keeps_history)).await
    }

    async fn prepare_write(&mut self, command: &str, details: serde_json::Value) -> Result<(), Fault> {
        // If the session has ended, the lock has gone with it, and an instance may have published since.
        slot::read(&self.session, &self.connector.postgres).await?;
        self.store.audit(&audit_record(&self.connector, command, details));
        Ok(())
    }
}
