//! Finds every option of a config that Outfall refuses, and takes out those whose difference the user accepts.
//!
//! To waive an option is to translate the config as if it did not have that option.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::connect_config::ConnectConfig;
use super::providers;
use super::server_names::name_in_file;
use super::translate::{load, translate};
use crate::config::{Connector, Environment};

/// Without an option that starts like this, Outfall would publish data that the config hides, connect less safely, or read
/// another slot. Without a part of a predicate, it would refuse the rest.
const INDISPENSABLE: [&str; 19] = [
    "slot.name",
    "publication.name",
    "predicates.",
    "producer.override.sasl.",
    "column.mask.",
    "column.truncate.",
    "column.include.list",
    "column.exclude.list",
    "column.whitelist",
    "column.blacklist",
    "table.",
    "schema.include.list",
    "schema.exclude.list",
    "database.",
    "driver.",
    "producer.override.ssl.",
    "producer.override.security.",
    "connector.class",
    "debezium.sink.type",
];

/// The stock transforms whose purpose is to hide fields.
const HIDING_TRANSFORMS: [&str; 2] = ["MaskField", "ReplaceField"];

pub struct RefusedOption {
    /// The option's key in the config.
    pub key: String,
    /// What the user calls the option.
    pub name: String,
    pub fault: Fault,
    pub can_be_waived: bool,
}

pub struct Examination {
    pub refusals: Vec<RefusedOption>,
    /// The connector without the refused options, if those were all that kept it from loading. If there are refusals, it
    /// says where the connector reads and writes, and must not publish anything.
    pub connector: Option<Connector>,
}

impl Examination {
    pub fn faults(self) -> Vec<Fault> {
        self.refusals.into_iter().map(|refusal| refusal.fault).collect()
    }
}

/// Loads a config again and again without the options that were refused, because one problem can hide another.
pub fn examine(config: &ConnectConfig, source: &str, environment: &Environment<'_>) -> Examination {
    let mut remaining = config.clone();
    let mut refusals = Vec::<RefusedOption>::new();
    for key in translate(config, source, environment, true).incomplete_options {
        let name = name_in_file(config, &key);
        let cause = format!("{source}: {} needs a variable or a file that is missing here", quoted(&name));
        let fault = Fault::new(Code::File, cause, "Set the variable or provide the file, and plan again.");
        remaining.remove(&key);
        refusals.push(RefusedOption { key, name, fault, can_be_waived: false });
    }
    loop {
        let loaded = load(&remaining, source, environment);
        if loaded.problems.is_empty() {
            return Examination { refusals, connector: loaded.connector };
        }
        let size_before = remaining.len();
        for (key, fault) in loaded.problem_options.into_iter().zip(loaded.problems) {
            let can_be_waived = remaining.get(&key).is_some_and(|value| is_dispensable(&key, value));
            remove(&mut remaining, &key);
            if refusals.iter().all(|refusal| refusal.key != key) {
                refusals.push(RefusedOption { name: name_in_file(config, &key), key, fault, can_be_waived });
            }
        }
        if remaining.len() == size_before {
            return Examination { refusals, connector: None };
        }
    }
}

/// An option with a reference may be refused only because that cannot be read here.
fn is_dispensable(key: &str, value: &str) -> bool {
    let hides_fields =
        transform_alias(key).is_some() && HIDING_TRANSFORMS.iter().any(|class| value.contains(class));
    !hides_fields
        && key != "transforms"
        && !providers::has_reference(value)
        && !INDISPENSABLE.iter().any(|start| key.starts_with(start))
}

/// Takes the options with these names out of `config`, and returns a sentence about each for the plan.
pub fn waive(
    config: &mut ConnectConfig,
    names: &[String],
    refusals: &[RefusedOption],
) -> Result<Vec<String>, Fault> {
    let mut sentences = Vec::new();
    for name in names.iter().map(|name| name.trim()) {
        let cannot = |why: &str, fix: &str| {
            Fault::new(Code::File, format!("--waive names {}, {why}", quoted(name)), fix)
        };
        let Some(refusal) = refusals.iter().find(|refusal| refusal.name == name) else {
            return Err(cannot(
                "which is not a refused option",
                "Name an option that `outfall migrate plan` lists as refused.",
            ));
        };
        if !refusal.can_be_waived {
            return Err(cannot("which Outfall cannot safely do without", &refusal.fault.fix));
        }
        remove(config, &refusal.key);
        sentences.push(match transform_alias(&refusal.key) {
            Some(alias) => format!(
                "The transform {} is waived. Records are published without it, with anything that it would drop or hide.",
                quoted(alias)
            ),
            None => format!("{} is waived. Outfall runs as if it were not set.", quoted(name)),
        });
    }
    Ok(sentences)
}

/// Returns `x` for `transforms.x.type`.
fn transform_alias(key: &str) -> Option<&str> {
    key.strip_prefix("transforms.")?.strip_suffix(".type")
}

/// Removes an option and those below it. A transform's type stands for the whole transform.
fn remove(config: &mut ConnectConfig, key: &str) {
    if config.remove(key).is_none() {
        return;
    }
    let mut start = format!("{key}.");
    if let Some(alias) = transform_alias(key) {
        start = format!("transforms.{alias}.");
        if let Some(chain) = config.get_mut("transforms") {
            *chain = Vec::from_iter(chain.split(',').filter(|item| item.trim() != alias)).join(",");
        }
    }
    config.retain(|name, _| !name.starts_with(&start));
}
