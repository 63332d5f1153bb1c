//! What workers share about a connector, and how it is stored in the config topic.
//!
//! Each part of the state is a separate record with the key `<part>/<connector>`, so that two workers that write
//! different parts cannot overwrite each other. The value is JSON with a version. For example, the key
//! `wanted/shop` can have the value `{"version": 1, "value": "paused"}`.
//!
//! This is a stored format. `tests/formats/connectors-v1.json` is a sample.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::debezium::config::ConnectConfig;

const VERSION: u64 = 1;
const PARTS: [&str; 5] = ["config", "wanted", "restart", "holder", "topics"];
/// Further names are ignored. A topic with more of them is not a config topic, and must not exhaust memory.
const MAX_CONNECTORS: usize = 10_000;

/// The state of each connector, by name.
pub type SharedStates = BTreeMap<String, SharedState>;

/// A record's key and value. A value of `None` is a tombstone.
pub type StoredRecord = (String, Option<Vec<u8>>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedState {
    /// The config that was sent to the API. `None` if the connector is from a file, or has been deleted.
    pub config: Option<ConnectConfig>,
    pub target_state: TargetState,
    /// One more than the offset of the latest config or restart request. A change restarts the connector.
    pub epoch: i64,
    /// The id of the worker that most recently began to publish.
    pub holder: Option<String>,
    /// The topics to which the connector has published.
    pub topics: BTreeSet<String>,
    /// Which of the parts `config` and `wanted` this release cannot read, because a later release wrote them.
    /// If there are any, the connector must not run on this worker.
    pub unreadable: BTreeSet<String>,
}

/// The state that a user has asked for. Kafka Connect calls this the target state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetState {
    #[default]
    Running,
    Paused,
    Stopped,
}

/// A change to a connector's [`SharedState`].
pub enum Update {
    Config(ConnectConfig),
    TargetState(TargetState),
    /// Restarts the connector on every worker.
    Restart,
    Holder(String),
    Topics(BTreeSet<String>),
    /// Deletes every part.
    Delete,
}

impl Update {
    /// The records that store this update for the connector `name`.
    pub(super) fn records(&self, name: &str) -> Vec<StoredRecord> {
        let key = |part: &str| format!("{part}/{name}");
        let (part, value) = match self {
            Update::Config(config) => ("config", json!(config)),
            Update::TargetState(target_state) => ("wanted", json!(target_state)),
            Update::Restart => ("restart", Value::Null),
            Update::Holder(worker_id) => ("holder", json!(worker_id)),
            Update::Topics(topics) => ("topics", json!(topics)),
            Update::Delete => return PARTS.map(|part| (key(part), None)).into(),
        };
        let stored = json!({ "version": VERSION, "value": value });
        vec![(key(part), Some(stored.to_string().into()))]
    }
}

/// Applies one record of the config topic. A record with an unknown kind of key is ignored.
pub fn apply(states: &mut SharedStates, offset: i64, key: &[u8], value: Option<&[u8]>) {
    let Some((part, name)) = str::from_utf8(key).ok().and_then(|key| key.split_once('/')) else { return };
    if states.len() >= MAX_CONNECTORS && !states.contains_key(name) {
        return;
    }
    let state = states.entry(name.to_owned()).or_default();
    let stored = value.map(|bytes| serde_json::from_slice::<Value>(bytes).unwrap_or_default());
    let is_readable = match part {
        "config" => set_part(&mut state.config, stored.as_ref()),
        "wanted" => set_part(&mut state.target_state, stored.as_ref()),
        "holder" => set_part(&mut state.holder, stored.as_ref()),
        "topics" => set_part(&mut state.topics, stored.as_ref()),
        _ => true,
    };
    if matches!(part, "config" | "restart") {
        state.epoch = if stored.is_some() { offset + 1 } else { 0 };
    }
    let is_needed_to_run = matches!(part, "config" | "wanted");
    if is_needed_to_run && !is_readable {
        state.unreadable.insert(part.to_owned());
        // An empty config makes the worker list the connector, and report that it cannot read it.
        if part == "config" && state.config.is_none() {
            state.config = Some(ConnectConfig::new());
        }
    } else {
        state.unreadable.remove(part);
    }
    if *state == SharedState::default() {
        states.remove(name);
    }
}

/// Sets `part` to the stored value, or to its default for a tombstone. Returns `false`, and changes nothing, if
/// the value has another version or shape.
fn set_part<T: Default + DeserializeOwned>(part: &mut T, stored: Option<&Value>) -> bool {
    let Some(stored) = stored else {
        *part = T::default();
        return true;
    };
    if stored["version"] != VERSION {
        return false;
    }
    let Ok(value) = T::deserialize(&stored["value"]) else { return false };
    *part = value;
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn states_after(records: &[StoredRecord]) -> SharedStates {
        let mut states = SharedStates::new();
        for ((key, value), offset) in records.iter().zip(0..) {
            apply(&mut states, offset, key.as_bytes(), value.as_deref());
        }
        states
    }

    fn version_one_records() -> Vec<StoredRecord> {
        let sample: BTreeMap<String, Value> =
            serde_json::from_str(include_str!("../../tests/formats/connectors-v1.json")).unwrap();
        sample.into_iter().map(|(key, value)| (key, Some(value.to_string().into()))).collect()
    }

    #[test]
    fn every_part_of_version_one_is_read_and_a_delete_leaves_nothing() {
        let expected = SharedState {
            config: Some([("name".into(), "a/b".into())].into()),
            target_state: TargetState::Paused,
            epoch: 3,
            holder: Some("host:8083".into()),
            topics: ["orders".into()].into(),
            unreadable: [].into(),
        };
        let mut records = version_one_records();
        assert_eq!(states_after(&records)["a/b"], expected);

        records.extend(Update::Delete.records("a/b"));
        assert_eq!(states_after(&records), SharedStates::new());
    }

    #[test]
    fn a_part_from_a_later_release_is_unreadable_until_it_is_overwritten() {
        let mut records = version_one_records();
        records.push(("wanted/a/b".to_owned(), Some(br#"{"version": 2, "value": "running"}"#.to_vec())));
        assert_eq!(states_after(&records)["a/b"].unreadable, ["wanted".into()].into());

        records.extend(Update::TargetState(TargetState::Running).records("a/b"));
        assert!(states_after(&records)["a/b"].unreadable.is_empty());
    }
}
