//! What workers share about a connector, and its stored form: one record for each part, under the key
//! `<part>/<name>`, with a JSON value that has a version. Parts are apart so that no write undoes another's.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::debezium::config::ConnectConfig;

const VERSION: u64 = 1;
/// Beyond it, the topic holds something else.
const MAX_NAMES: usize = 10_000;

pub type SharedStates = BTreeMap<String, SharedState>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedState {
    /// `None`: it is from a file, or has been deleted.
    pub config: Option<ConnectConfig>,
    pub wanted: Wanted,
    /// The offset of its latest config or request to restart.
    pub epoch: i64,
    /// The worker that last began to publish.
    pub holder: Option<String>,
    pub topics: BTreeSet<String>,
    /// A later release has written one of these parts. The connector must not run here.
    pub unreadable: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted {
    #[default]
    Running,
    Paused,
    Stopped,
}

pub enum Update {
    Config(ConnectConfig),
    Wanted(Wanted),
    Restart,
    Holder(String),
    Topics(BTreeSet<String>),
    Delete,
}

impl Update {
    pub(super) fn records(&self, name: &str) -> Vec<(String, Option<Vec<u8>>)> {
        let (part, value) = match self {
            Update::Config(config) => ("config", json!(config)),
            Update::Wanted(wanted) => ("wanted", json!(wanted)),
            Update::Restart => ("restart", Value::Null),
            Update::Holder(worker) => ("holder", json!(worker)),
            Update::Topics(topics) => ("topics", json!(topics)),
            Update::Delete => {
                return ["config", "wanted", "restart", "holder", "topics"]
                    .map(|part| (format!("{part}/{name}"), None))
                    .into();
            }
        };
        vec![(
            format!("{part}/{name}"),
            Some(json!({ "version": VERSION, "value": value }).to_string().into()),
        )]
    }
}

pub fn apply(listings: &mut SharedStates, offset: i64, key: &[u8], stored: Option<&[u8]>) {
    let Some((part, name)) = str::from_utf8(key).ok().and_then(|key| key.split_once('/')) else { return };
    if listings.len() >= MAX_NAMES && !listings.contains_key(name) {
        return;
    }
    let listing = listings.entry(name.to_owned()).or_default();
    let stored = stored.map(|bytes| serde_json::from_slice::<Value>(bytes).unwrap_or_default());
    let is_read = match part {
        "config" => set(&mut listing.config, stored.as_ref()),
        "wanted" => set(&mut listing.wanted, stored.as_ref()),
        "holder" => set(&mut listing.holder, stored.as_ref()),
        "topics" => set(&mut listing.topics, stored.as_ref()),
        _ => true,
    };
    if matches!(part, "config" | "restart") {
        listing.epoch = if stored.is_some() { offset + 1 } else { 0 };
    }
    if is_read || !matches!(part, "config" | "wanted") {
        listing.unreadable.remove(part);
    } else {
        listing.unreadable.insert(part.to_owned());
        listing.config = listing.config.take().or((part == "config").then(ConnectConfig::new));
    }
    if *listing == SharedState::default() {
        listings.remove(name);
    }
}

/// Returns whether it could be read.
fn set<T: Default + serde::de::DeserializeOwned>(part: &mut T, stored: Option<&Value>) -> bool {
    let read =
        |stored: &Value| T::deserialize(&stored["value"]).ok().filter(|_| stored["version"] == VERSION);
    stored.map_or(Some(T::default()), read).map(|value| *part = value).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listings(records: impl IntoIterator<Item = (String, Option<Vec<u8>>)>) -> SharedStates {
        let mut listings = SharedStates::new();
        records.into_iter().zip(0..).for_each(|((key, value), offset)| {
            apply(&mut listings, offset, key.as_bytes(), value.as_deref())
        });
        listings
    }

    fn version_one() -> Vec<(String, Option<Vec<u8>>)> {
        let sample: BTreeMap<String, Value> =
            serde_json::from_str(include_str!("../../tests/formats/connectors-v1.json")).unwrap();
        sample.into_iter().map(|(key, value)| (key, Some(value.to_string().into()))).collect()
    }

    #[test]
    fn version_one_reads_whole_and_a_delete_leaves_nothing() {
        let expected = SharedState {
            config: Some([("name".into(), "a/b".into())].into()),
            wanted: Wanted::Paused,
            epoch: 3,
            holder: Some("host:8083".into()),
            topics: ["orders".into()].into(),
            unreadable: [].into(),
        };
        assert_eq!(listings(version_one())["a/b"], expected);
        assert_eq!(listings([version_one(), Update::Delete.records("a/b")].concat()), SharedStates::new());
    }

    #[test]
    fn a_later_releases_record_is_not_guessed_at() {
        let later = vec![("wanted/a/b".to_owned(), Some(br#"{"version": 2, "value": "running"}"#.to_vec()))];
        assert_eq!(
            listings([version_one(), later.clone()].concat())["a/b"].unreadable,
            ["wanted".into()].into()
        );
        assert!(
            listings([version_one(), later, Update::Wanted(Wanted::Running).records("a/b")].concat())["a/b"]
                .unreadable
                .is_empty()
        );
    }
}
