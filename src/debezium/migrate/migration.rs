//! Reads a live Debezium connector from Kafka Connect, and translates it into an Outfall connector.

use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::connect_client::ConnectClient;
use super::draft::Draft;
use super::schemas::{self, Review};
use super::worker_settings;
use crate::config::{Connector, WorkerDefaults};
use crate::debezium::config::waivers::Examination;
use crate::pipeline;

/// A live Debezium connector, and its translation.
pub struct Migration {
    pub connect: ConnectClient,
    pub draft: Draft,
    pub connector: Arc<Connector>,
}

/// Reads the connector's config, for the release of Debezium that is running.
async fn read(connect: &ConnectClient, mut defaults: WorkerDefaults) -> Result<Draft, Fault> {
    let config = connect.config().await?;
    defaults.debezium_release = connect.debezium_release().await?.or(defaults.debezium_release);
    Ok(Draft::of_live_connector(&connect.name, config, defaults))
}

/// Reads the connector's config without the `waived` options, and with the worker's settings that its records show.
pub async fn draft(
    connect: &ConnectClient,
    defaults: WorkerDefaults,
    waived: &[String],
) -> Result<Draft, Fault> {
    let mut draft = read(connect, defaults).await?;
    draft.waive(waived)?;
    // This first translation only finds the topics.
    let examination = draft.examine();
    if let Some(connector) = &examination.connector {
        match worker_settings::infer(connect, &draft.config, connector, &mut draft.defaults).await {
            Ok(findings) => draft.findings.extend(findings),
            Err(fault) if examination.refusals.is_empty() => return Err(fault),
            // A refused login may be the cause, so the refusals must be shown.
            Err(fault) => draft.findings.push(format!("The worker's settings are not known: {fault}")),
        }
    }
    Ok(draft)
}

impl Migration {
    /// Fails if any option is refused.
    pub fn new(connect: &ConnectClient, draft: Draft) -> Result<Migration, Vec<Fault>> {
        match draft.examine() {
            Examination { connector: Some(connector), refusals } if refusals.is_empty() => {
                Ok(Migration { connect: connect.clone(), draft, connector: Arc::new(connector) })
            }
            examination => Err(examination.faults()),
        }
    }

    /// A rollback publishes with the connector file, and needs only the live connector's slot. So it ignores refused options.
    pub async fn for_rollback(
        connect: &ConnectClient,
        defaults: WorkerDefaults,
    ) -> Result<Migration, Vec<Fault>> {
        let draft = read(connect, defaults).await.map_err(|fault| vec![fault])?;
        match draft.examine() {
            Examination { connector: Some(connector), .. } => {
                Ok(Migration { connect: connect.clone(), draft, connector: Arc::new(connector) })
            }
            examination => Err(examination.faults()),
        }
    }

    /// Returns the translated connector, with its patterns resolved to tables.
    pub async fn resolved(&self) -> Result<Arc<Connector>, Fault> {
        pipeline::resolve(&self.connector).await
    }

    /// Fails unless a connector file has the same slot, publication and database as the live connector.
    pub fn require_same_slot(&self, file: &Connector) -> Result<(), Fault> {
        let ours = &file.postgres;
        let theirs = &self.connector.postgres;
        if ours.slot == theirs.slot
            && ours.publication == theirs.publication
            && ours.conninfo.database == theirs.conninfo.database
        {
            return Ok(());
        }
        let cause = format!(
            "{} names another slot, publication or database than the connector {}",
            file.file,
            quoted(&self.connect.name)
        );
        Err(Fault::new(Code::File, cause, "Give --output this connector's file."))
    }
}

/// Compares the derived schemas with their subjects. A plan is still useful without the database or the registry, so
/// a fault becomes part of the result.
pub async fn review_schemas(connect: &ConnectClient, connector: Connector) -> Review {
    if connector.derived_schemas.is_none() {
        return Review::default();
    }
    let review = async { schemas::review(connect, &*pipeline::resolve(&Arc::new(connector)).await?).await };
    review.await.unwrap_or_else(|fault| {
        let cause = format!("the schemas could not be compared with their subjects: {}", fault.cause);
        Review { obstacles: vec![Fault { cause, ..fault }], ..Review::default() }
    })
}
