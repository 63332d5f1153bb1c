//! Decides which release of Debezium a config is for. Releases differ in their defaults, and in the options that they have.

use outfall_core::text::quoted;

use super::connect_config::ConnectConfig;
use super::older_spellings::{DELETE_HANDLING_MODE, DROP_TOMBSTONES, SANITIZE_FIELD_NAMES};
use crate::config::{DebeziumRelease, WorkerDefaults};

/// Kafka Connect's option that chooses among several installed releases.
pub const PLUGIN_VERSION: &str = "connector.plugin.version";

const V1_9: DebeziumRelease = DebeziumRelease::new(1, 9);
/// This release requires `topic.prefix`, drops the old names of the lists, and no longer adjusts schema names for Avro.
pub const V2_0: DebeziumRelease = DebeziumRelease::new(2, 0);
/// This release no longer adjusts field names for Avro.
pub const V2_2: DebeziumRelease = DebeziumRelease::new(2, 2);
/// This release adds the context headers, and `ExtractNewRecordState` no longer drops deletes by default.
pub const V3_2: DebeziumRelease = DebeziumRelease::new(3, 2);
/// This release adds the context header `runId`.
pub const V3_4: DebeziumRelease = DebeziumRelease::new(3, 4);

/// Options that change the records, each with the first release that has it. A transform's options lack their prefix.
const ADDED: [(&str, DebeziumRelease); 5] = [
    ("field.name.adjustment.mode", V2_2),
    ("skip.messages.without.change", DebeziumRelease::new(2, 3)),
    ("delete.tombstone.handling.mode", DebeziumRelease::new(2, 5)),
    ("extended.headers.enabled", V3_2),
    ("table.json.payload.empty.array.behavior", DebeziumRelease::new(3, 7)),
];
/// Options that change the records, each with the first release that ignores it.
const REMOVED: [(&str, DebeziumRelease); 3] =
    [(SANITIZE_FIELD_NAMES, V2_2), (DELETE_HANDLING_MODE, V3_2), (DROP_TOMBSTONES, V3_2)];

fn has_topic_prefix(config: &ConnectConfig) -> bool {
    config.get("topic.prefix").is_some_and(|prefix| !prefix.trim().is_empty())
}

/// Returns the release that the config or the worker states, unless that release could not run the config.
fn stated(config: &ConnectConfig, defaults: &WorkerDefaults) -> Option<DebeziumRelease> {
    let in_config = config.get(PLUGIN_VERSION).and_then(|version| DebeziumRelease::parse(version));
    in_config.or(defaults.debezium_release).filter(|release| *release < V2_0 || has_topic_prefix(config))
}

/// Returns the config's release, if it is known. Only a config for Debezium 1.9 or earlier can lack `topic.prefix`.
pub fn of(config: &ConnectConfig, defaults: &WorkerDefaults) -> Option<DebeziumRelease> {
    stated(config, defaults).or((!has_topic_prefix(config)).then_some(V1_9))
}

/// Removes the options that the stated release ignores, and returns a warning for each.
pub fn remove_ignored_options(config: &mut ConnectConfig, defaults: &WorkerDefaults) -> Vec<String> {
    let Some(release) = stated(config, defaults) else { return Vec::new() };
    let too_new = ADDED.iter().filter(|(_, added)| release < *added);
    let too_old = REMOVED.iter().filter(|(_, removed)| release >= *removed);
    let names = Vec::from_iter(too_new.chain(too_old).map(|(name, _)| *name));
    let is_ignored = |key: &String, _: &mut String| {
        let in_transform = key.strip_prefix("transforms.").and_then(|rest| rest.split_once('.'));
        names.contains(&in_transform.map_or(key.as_str(), |(_, name)| name))
    };
    let warning =
        |(key, _): (String, String)| format!("{} is ignored, as it is by Debezium {release}.", quoted(key));
    config.extract_if(.., is_ignored).map(warning).collect()
}
