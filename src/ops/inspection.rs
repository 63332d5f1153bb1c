//! The one way for a command to read a connector's state. It changes nothing and fences nobody, so a worker
//! may be running meanwhile.
//!
//! Only the SQL connection is opened at once. The replication connection and Kafka are used when a command
//! first asks for something that needs them. So a command needs no permission for what it does not read, and
//! `status` and `check` can report what they learned before a later step failed.
//!
//! A checkpoint topic can belong to another connector or another database. So every method that returns the
//! checkpoint also checks its owner.

use std::sync::Arc;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{StartFacts, StartPlan, ownership, source_checks};
use outfall_core::fault::{Code, Fault};
use tokio::sync::OnceCell;

use crate::config::Connector;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline::{self, Catalog};
use crate::postgres::catalog::slot::{self, SlotState};
use crate::postgres::{Replication, ServerIdentity, Session};

pub struct Inspection<'a> {
    connector: &'a Connector,
    pub session: Session,
    slot: OnceCell<Option<SlotState>>,
    identity: OnceCell<ServerIdentity>,
}

/// What a worker would find and do if it started now.
pub struct Forecast {
    pub facts: StartFacts,
    /// How the run would start, or the fault that would stop it.
    pub plan: Result<StartPlan, Fault>,
}

/// A connector, an open session on its database, and that database's catalog.
#[derive(Clone, Copy)]
pub struct Database<'a> {
    pub connector: &'a Arc<Connector>,
    pub session: &'a Session,
    pub catalog: &'a Catalog,
}

/// The kind of change that a command makes. It decides which problems the command tolerates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Changes the checkpoint of a healthy connector, and tolerates nothing.
    Edit,
    /// May take over the checkpoint of a database that was upgraded or replaced.
    Recover,
    /// Tolerates a connector file that lacks sources, or that does not match the database.
    ChooseSources,
    /// Tolerates the same, and also another database's checkpoint, which it leaves alone.
    Retire,
}

impl Purpose {
    /// Reads the catalog. If this purpose needs a file that matches the database, the first mismatch is a fault.
    pub async fn read_catalog(self, session: &Session, connector: &Connector) -> Result<Catalog, Fault> {
        match self {
            Purpose::Edit | Purpose::Recover => Catalog::validated(session, connector).await,
            Purpose::ChooseSources | Purpose::Retire => Catalog::read(session, connector).await,
        }
    }

    /// Fails if a command with this purpose may not change the slot and the checkpoint in `facts`.
    pub fn check(self, facts: &StartFacts) -> Result<(), Fault> {
        match (ownership::check_owner(facts), self) {
            (Err(Fault { code: Code::OtherDatabase, .. }), Purpose::Recover | Purpose::Retire) => Ok(()),
            (Ok(()), Purpose::Edit | Purpose::Recover) => source_checks::check_connector_file(facts),
            (outcome, _) => outcome,
        }
    }
}

impl<'a> Inspection<'a> {
    pub async fn open(connector: &'a Connector) -> Result<Inspection<'a>, Fault> {
        let session = Session::connect(&connector.postgres.conninfo).await?;
        Ok(Inspection { connector, session, slot: OnceCell::new(), identity: OnceCell::new() })
    }

    /// Inspects over a session that is already open, on the server that has this `identity`.
    pub fn with_session(
        connector: &'a Connector,
        session: Session,
        identity: ServerIdentity,
    ) -> Inspection<'a> {
        Inspection { connector, session, slot: OnceCell::new(), identity: OnceCell::from(identity) }
    }

    /// Reads the catalog. Any mismatches with the connector file are in its `problems`.
    pub async fn catalog(&self) -> Result<Catalog, Fault> {
        Catalog::read(&self.session, self.connector).await
    }

    /// Reads the catalog, and fails at the first mismatch with the connector file.
    pub async fn validated_catalog(&self) -> Result<Catalog, Fault> {
        Catalog::validated(&self.session, self.connector).await
    }

    /// Returns the slot as it was at the first call, or `None` if it did not exist.
    pub async fn slot(&self) -> Result<Option<&SlotState>, Fault> {
        let slot = self.slot.get_or_try_init(|| slot::read(&self.session, &self.connector.postgres)).await?;
        Ok(slot.as_ref())
    }

    /// Returns the server's system id and timeline. The first call briefly opens a replication connection.
    pub async fn identity(&self) -> Result<&ServerIdentity, Fault> {
        let read = || async {
            let (_, identity) = Replication::connect(&self.session).await?;
            Ok(identity)
        };
        self.identity.get_or_try_init(read).await
    }

    /// Forecasts a start, for a command that only reports. If the checkpoint or the slot has another owner,
    /// that is the fault in the forecast's `plan`.
    pub async fn forecast_for_report(&self, catalog: &Catalog) -> Result<Forecast, Fault> {
        let identity = self.identity().await?;
        // A running worker advances the checkpoint and then the slot. A slot that was read after the
        // checkpoint could be ahead of it, which would look like a gap.
        let slot = self.slot().await?;
        let (facts, plan) = catalog.forecast(&self.session, self.connector, identity, slot).await?;
        Ok(Forecast { facts, plan })
    }

    /// Forecasts a start, for a command that proposes a change. It fails where a `RepairSession` with this
    /// purpose would refuse the owner or the connector file.
    pub async fn forecast(&self, catalog: &Catalog, purpose: Purpose) -> Result<Forecast, Fault> {
        let forecast = self.forecast_for_report(catalog).await?;
        purpose.check(&forecast.facts)?;
        Ok(forecast)
    }

    /// Reads only the checkpoint, and fails if another connector wrote it.
    ///
    /// This opens no replication connection, so it cannot tell whether the checkpoint is another database's.
    /// To learn that, or to compare the checkpoint with the slot, use [`Inspection::forecast`].
    pub async fn checkpoint(&self) -> Result<Option<Checkpoint>, Fault> {
        let checkpoint =
            pipeline::peek_checkpoint(self.connector, Some(&self.session), None, ReadMode::Settled).await?;
        if let Some(checkpoint) = &checkpoint {
            let owner = checkpoint.connector.as_deref();
            ownership::check_name(owner, &self.connector.name, self.connector.origin.survives_rename)?;
        }
        Ok(checkpoint)
    }
}
