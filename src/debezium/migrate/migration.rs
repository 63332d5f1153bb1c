//! Reads a live Debezium connector from Kafka Connect, and translates it into an Outfall connector.

use std::collections::BTreeSet;
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::connect_client::ConnectClient;
use super::schemas::{self, Review};
use super::worker_converters;
use crate::config::{Connector, Environment, WorkerDefaults};
use crate::debezium::config::older_spellings::{DELETE_HANDLING_MODE, DROP_TOMBSTONES, SANITIZE_FIELD_NAMES};
use crate::debezium::config::{self, ConnectConfig};
use crate::pipeline;

/// The options of a transform that Debezium ignores since its release 3.2.
const IGNORED_SINCE_3_2: [&str; 2] = [DELETE_HANDLING_MODE, DROP_TOMBSTONES];

/// A live Debezium connector, and its translation.
pub struct Migration {
    pub connect: ConnectClient,
    pub config: ConnectConfig,
    pub connector: Arc<Connector>,
    defaults: WorkerDefaults,
    /// What the connector's recent records showed, as sentences for the user.
    findings: Vec<String>,
}

#[derive(Serialize)]
pub struct Plan {
    /// The text of the equivalent connector file.
    pub file: String,
    pub differences: Vec<String>,
    /// The derived schemas that are the latest versions of their subjects.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchanged_schemas: Vec<String>,
}

impl Migration {
    pub async fn open(connect: ConnectClient, defaults: WorkerDefaults) -> Result<Migration, Vec<Fault>> {
        let as_list = |fault| vec![fault];
        let mut config = connect.config().await.map_err(as_list)?;
        let mut defaults = WorkerDefaults { slot_is_handed_over: true, ..defaults };
        // The translation must give the records of the release that is running.
        let version = connect.debezium_version().await.map_err(as_list)?;
        if version.is_some_and(|version| version >= (2, 2)) {
            config.remove(SANITIZE_FIELD_NAMES);
        }
        match version {
            Some(version) if version < (3, 2) => {
                config.entry("extended.headers.enabled".into()).or_insert("false".into());
            }
            Some(_) => config.retain(|key, _| !is_ignored_since_3_2(key)),
            None => {}
        }
        // The first translation is needed to find the topics. The second uses the converters that they show.
        let draft = load(&connect, &config, &defaults)?;
        let findings =
            worker_converters::infer(&connect, &config, &draft, &mut defaults).await.map_err(as_list)?;
        let connector = Arc::new(load(&connect, &config, &defaults)?);
        Ok(Migration { connect, config, connector, defaults, findings })
    }

    /// Compares the derived schemas with their subjects. A plan is still useful without the database or the registry, so
    /// a fault becomes part of the result.
    pub async fn review_schemas(&self) -> Review {
        if self.connector.derived_schemas.is_none() {
            return Review::default();
        }
        let review = async { schemas::review(&self.connect, &*self.resolved().await?).await };
        review.await.unwrap_or_else(|fault| {
            let cause = format!("the schemas could not be compared with their subjects: {}", fault.cause);
            Review { obstacles: vec![Fault { cause, ..fault }], ..Review::default() }
        })
    }

    /// Returns the connector file and the differences. With `hides_secrets`, the file has variables in place of
    /// the secrets that the config contains.
    pub fn plan(&self, hides_secrets: bool, review: &Review) -> Plan {
        let translation = config::translate(&self.config, "", &environment(&self.defaults), hides_secrets);
        let dropped_slot = config::drops_slot(&self.config).then(slot_would_be_dropped);
        let obstacles = dropped_slot.iter().chain(&review.obstacles);
        let refusals =
            obstacles.map(|fault| format!("A cutover is refused: {fault}").replace(Fault::FILE, "FILE"));
        let mut differences = Vec::from_iter(refusals);
        differences.extend([&review.differences, &self.findings].into_iter().flatten().cloned());
        differences.extend([translation.warnings, translation.differences].concat());
        let mut seen = BTreeSet::new();
        differences.retain(|text| seen.insert(text.clone()));
        let mut comments = as_comments(&differences);
        if !review.matches.is_empty() {
            comments += &format!("# What stays the same:\n{}", as_comments(&review.matches));
        }
        let file = format!(
            "# From the Debezium connector {}. What differs:\n{comments}\n{}",
            quoted(&self.connect.name),
            translation.text
        );
        Plan { file, differences, unchanged_schemas: review.matches.clone() }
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

/// Returns the fault that refuses the cutover of a connector which drops its slot when it stops.
pub fn slot_would_be_dropped() -> Fault {
    Fault::new(
        Code::Connect,
        "the connector has slot.drop.on.stop=true, so stopping it would drop its slot and all that it has not published",
        "Changing that option also restarts the connector, which drops the slot. So pause the application's writes, \
         let the connector catch up, set the option to false, and resume the writes.",
    )
}

fn as_comments(texts: &[String]) -> String {
    String::from_iter(texts.iter().map(|text| format!("# - {}\n", text.replace(char::is_control, " "))))
}

fn is_ignored_since_3_2(key: &str) -> bool {
    IGNORED_SINCE_3_2.iter().any(|option| key.ends_with(&format!(".{option}")))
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
    match loaded.connector {
        Some(connector) if loaded.problems.is_empty() => Ok(connector),
        _ => Err(loaded.problems),
    }
}
