//! A Debezium config on its way to becoming a connector file, and the plan that shows the result.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted, shell_word};
use serde::Serialize;

use super::schemas::Review;
use crate::config::{Environment, WorkerDefaults, read_debezium_configs};
use crate::debezium::config::waivers::{self, Examination};
use crate::debezium::config::{self, BROKERS, ConnectConfig};

pub struct Draft {
    /// The connector's name.
    name: String,
    /// The file that has the config. `None` if it comes from Kafka Connect.
    path: Option<PathBuf>,
    pub config: ConnectConfig,
    pub defaults: WorkerDefaults,
    /// What the user has waived, and what the connector's recent records showed, as sentences.
    pub findings: Vec<String>,
}

#[derive(Serialize)]
pub struct Plan {
    /// The text of the equivalent connector file.
    pub file: String,
    pub differences: Vec<String>,
    /// The options that the file has no equivalent for. Outfall does not run a file that lists any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<String>,
    /// The derived schemas that are the latest versions of their subjects.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchanged_schemas: Vec<String>,
}

impl Draft {
    pub fn of_live_connector(name: &str, config: ConnectConfig, defaults: WorkerDefaults) -> Draft {
        let defaults = WorkerDefaults { slot_is_handed_over: true, ..defaults };
        Draft { name: name.to_owned(), path: None, config, defaults, findings: Vec::new() }
    }

    /// `name` chooses among the connectors of a file that has several.
    pub fn of_file(path: &Path, name: Option<&str>, defaults: WorkerDefaults) -> Result<Draft, Fault> {
        let mut configs = read_debezium_configs(path)?;
        let names = Vec::from_iter(configs.iter().map(|config| quoted(&config["name"]))).join(", ");
        configs.retain(|config| name.is_none_or(|name| config["name"].trim() == name));
        let Ok([mut config]) = <[ConnectConfig; 1]>::try_from(configs) else {
            let cause =
                format!("the connectors in {} are {names}", printable(path.as_os_str().as_encoded_bytes()));
            return Err(Fault::new(Code::File, cause, "Name one of them with --connector."));
        };
        if defaults.cluster.is_none() {
            config.entry(BROKERS.into()).or_insert("${env:OUTFALL_BROKERS}".into());
        }
        let findings = vec![
            "No server was asked. If the slot exists, this file takes it over at its own position, which repeats Debezium's \
             last events. For a connector in Kafka Connect, `outfall migrate cutover` avoids that."
                .to_owned(),
        ];
        Ok(Draft { name: config["name"].clone(), path: Some(path.to_owned()), config, defaults, findings })
    }

    /// A file is often planned on a machine that lacks its secrets.
    fn environment(&self) -> Environment<'_> {
        let environment =
            Environment::for_file(self.path.as_deref().unwrap_or(Path::new("")), &self.defaults);
        Environment { allows_missing_secrets: self.path.is_some(), ..environment }
    }

    /// Loads the config. The fix of each refusal also says how to waive it, if that is possible.
    pub fn examine(&self) -> Examination {
        let source = format!("the connector {}", quoted(&self.name));
        let mut examination = waivers::examine(&self.config, &source, &self.environment());
        for refusal in examination.refusals.iter_mut().filter(|refusal| refusal.can_be_waived) {
            refusal.fault.fix += &format!(
                " To go on without it, even if it drops or hides data, give --waive {}.",
                shell_word(&refusal.name)
            );
        }
        examination
    }

    pub fn waive(&mut self, names: &[String]) -> Result<(), Fault> {
        let refusals = self.examine().refusals;
        self.findings.extend(waivers::waive(&mut self.config, names, &refusals)?);
        Ok(())
    }

    /// Returns the connector file and the differences. With `hides_secrets`, the file has variables in place of
    /// the secrets that the config contains.
    pub fn plan(&self, hides_secrets: bool, review: &Review) -> Plan {
        let translation = config::translate(&self.config, "", &self.environment(), hides_secrets);
        let dropped_slot = config::drops_slot(&self.config).then(slot_would_be_dropped);
        let obstacles = dropped_slot.iter().chain(&review.obstacles);
        let mut differences = Vec::from_iter(
            obstacles.map(|fault| format!("A cutover is refused: {fault}").replace(Fault::FILE, "FILE")),
        );
        differences.extend([&review.differences, &self.findings].into_iter().flatten().cloned());
        differences.extend([translation.warnings, translation.differences].concat());
        let mut seen = BTreeSet::new();
        differences.retain(|text| seen.insert(text.clone()));

        let mut file = format!(
            "# From the Debezium connector {}. What differs:\n{}",
            quoted(&self.name),
            as_comments(&differences)
        );
        if !review.matches.is_empty() {
            file += &format!("# What stays the same:\n{}", as_comments(&review.matches));
        }
        let refusals = self.examine().refusals;
        let refused = Vec::from_iter(refusals.iter().map(|refusal| refusal.name.clone()));
        if !refused.is_empty() {
            let faults = Vec::from_iter(refusals.iter().map(|refusal| refusal.fault.to_string()));
            file += &format!(
                "\n# This file is incomplete, and does not run while it has the key `refused`:\n{}refused = {}\n",
                as_comments(&faults),
                toml_edit::Array::from_iter(&refused)
            );
        }
        file += &format!("\n{}", translation.text);
        Plan { file, differences, refused, unchanged_schemas: review.matches.clone() }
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
