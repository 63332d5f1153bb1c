//! `outfall migrate`: from a live Debezium connector to a connector file, and back.

pub mod arguments;
pub mod command;
mod connect_client;
mod cutover;
mod infer;
mod rollback;
mod shadow;

use std::sync::Arc;

use connect_client::ConnectClient;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::config::{self, ConnectConfig};
use crate::config::{Connector, Environment, WorkerDefaults};
use crate::pipeline;

const IGNORED_SINCE_3_2: [&str; 2] = [".delete.handling.mode", ".drop.tombstones"];

/// A live connector, and what Outfall makes of it.
pub struct Migration {
    pub connect: ConnectClient,
    pub config: ConnectConfig,
    pub connector: Arc<Connector>,
    defaults: WorkerDefaults,
    /// What was learnt from the topics.
    findings: Vec<String>,
}

#[derive(Serialize)]
pub struct Plan {
    pub file: String,
    pub differences: Vec<String>,
}

impl Migration {
    pub async fn open(connect: ConnectClient, defaults: WorkerDefaults) -> Result<Migration, Vec<Fault>> {
        let one = |fault| vec![fault];
        let (mut config, mut defaults) =
            (connect.config().await.map_err(one)?, WorkerDefaults { slot_is_handed_over: true, ..defaults });
        match connect.debezium_version().await.map_err(one)? {
            Some(version) if version < (3, 2) => {
                config.entry("extended.headers.enabled".into()).or_insert("false".into());
            }
            Some(_) => config.retain(|key, _| !IGNORED_SINCE_3_2.iter().any(|end| key.ends_with(end))),
            None => {}
        }
        let first = load(&connect, &config, &defaults)?;
        let findings = infer::from_topics(&connect, &config, &first, &mut defaults).await.map_err(one)?;
        let connector = Arc::new(load(&connect, &config, &defaults)?);
        Ok(Migration { connect, config, connector, defaults, findings })
    }

    /// With `hides_secrets`, variables stand in for the secrets that the config spells out.
    pub fn plan(&self, hides_secrets: bool) -> Plan {
        let translation = config::translate(&self.config, "", &environment(&self.defaults), hides_secrets);
        let mut differences = [self.findings.clone(), translation.warnings, translation.differences].concat();
        if config::drops_slot(&self.config) {
            differences.insert(0, format!("A cutover is refused: {}", cutover::slot_would_be_dropped()));
        }
        let mut seen = std::collections::BTreeSet::new();
        differences.retain(|text| seen.insert(text.clone()));
        let comments = String::from_iter(differences.iter().map(|text| format!("# - {text}\n")));
        let file = format!(
            "# From the Debezium connector {}. What differs:\n{comments}\n{}",
            quoted(&self.connect.name),
            translation.text
        );
        Plan { file, differences }
    }

    pub async fn resolved(&self) -> Result<Arc<Connector>, Fault> {
        pipeline::resolve(&self.connector).await
    }

    /// The file that Outfall runs must be about the same slot.
    pub fn require_same_slot(&self, file: &Connector) -> Result<(), Fault> {
        let place = |it: &Connector| {
            (it.postgres.slot.clone(), it.postgres.publication.clone(), it.postgres.conninfo.database.clone())
        };
        if place(file) == place(&self.connector) {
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

fn environment(defaults: &WorkerDefaults) -> Environment<'_> {
    Environment::for_file("".as_ref(), defaults)
}

fn load(
    connect: &ConnectClient,
    config: &ConnectConfig,
    defaults: &WorkerDefaults,
) -> Result<Connector, Vec<Fault>> {
    let loaded =
        config::load(config, &format!("the connector {}", quoted(&connect.name)), &environment(defaults));
    loaded.connector.filter(|_| loaded.problems.is_empty()).ok_or(loaded.problems)
}
