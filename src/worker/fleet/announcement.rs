//! What a worker tells the others about itself: which connectors it has, and how those that it tries are doing.
//!
//! It is a record of the config topic, with the key `worker/<instance>`. This is a stored format, and
//! `tests/formats/worker-v1.json` is a sample. A record that cannot be read is ignored, so its worker is not relied on.

use std::collections::BTreeMap;
use std::sync::Arc;

use openssl::sha::sha256;
use serde::{Deserialize, Serialize};

use crate::config::Connector;
use crate::ops::status::WorkerReport;
use crate::pipeline::State;

const KEY_PREFIX: &str = "worker/";
const VERSION: u64 = 1;
/// The announcements of further workers are ignored.
const MAX_WORKERS: usize = 1000;

/// Each worker's announcement, by its [instance](super::state::Fleet::instance).
pub type Announcements = BTreeMap<String, Arc<Announcement>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Announcement {
    version: u64,
    /// The worker's id.
    pub worker: String,
    /// By name.
    pub connectors: BTreeMap<String, Entry>,
}

/// One connector of a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// A hash of the slot and the checkpoint. Unrelated connectors can have the same name.
    pub identity: u32,
    pub is_from_file: bool,
    /// A hash of the connector's file. It is short, because the file may hold a password.
    pub edition: u32,
    /// When that file was written, in seconds since 1970.
    pub written_at: u64,
    /// `None` unless the worker tries the connector.
    pub report: Option<WorkerReport>,
}

impl Entry {
    /// If the checkpoint is on the fleet's brokers, its topic identifies the connector, whatever its database's address is.
    pub fn new(connector: &Connector, shares_checkpoint: bool, report: Option<WorkerReport>) -> Entry {
        let Connector { postgres, kafka, edition, .. } = connector;
        let hosts = String::from_iter(
            postgres.conninfo.hosts.iter().filter(|_| !shares_checkpoint).map(|host| format!("{host},")),
        );
        let identity =
            [&*hosts, &postgres.conninfo.database, &postgres.slot, &kafka.checkpoint_topic].join("\0");
        Entry {
            identity: short_hash(identity.as_bytes()),
            is_from_file: !connector.origin.is_from_api,
            edition: short_hash(&edition.digest),
            written_at: edition.written_at,
            report,
        }
    }

    pub fn state(&self) -> Option<State> {
        self.report.as_ref().map(|report| report.state)
    }
}

/// A hash that is the same in every release.
pub fn short_hash(bytes: &[u8]) -> u32 {
    let [a, b, c, d, ..] = sha256(bytes);
    u32::from_be_bytes([a, b, c, d])
}

impl Announcement {
    pub fn new(worker: &str, connectors: BTreeMap<String, Entry>) -> Announcement {
        Announcement { version: VERSION, worker: worker.to_owned(), connectors }
    }

    /// Whether the two agree in all that the other workers' decisions depend on.
    pub fn has_same_duties(&self, other: &Announcement) -> bool {
        let facts = |(name, entry): (&String, &Entry)| {
            (name.clone(), entry.identity, entry.edition, entry.written_at, entry.state())
        };
        self.connectors.iter().map(facts).eq(other.connectors.iter().map(facts))
    }
}

pub fn key_of(instance: &str) -> String {
    format!("{KEY_PREFIX}{instance}")
}

/// Applies a record of the config topic. Returns `false` if it is no announcement.
pub fn apply(announcements: &mut Announcements, key: &[u8], value: Option<&[u8]>) -> bool {
    let Some(instance) = str::from_utf8(key).ok().and_then(|key| key.strip_prefix(KEY_PREFIX)) else {
        return false;
    };
    announcements.remove(instance);
    let parsed = value.and_then(|bytes| serde_json::from_slice::<Announcement>(bytes).ok());
    if let Some(announcement) = parsed.filter(|it| it.version == VERSION && announcements.len() < MAX_WORKERS)
    {
        announcements.insert(instance.to_owned(), Arc::new(announcement));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_is_read_and_a_later_version_is_ignored() {
        let sample = include_str!("../../../tests/formats/worker-v1.json");
        let mut announcements = Announcements::new();
        assert!(apply(&mut announcements, b"worker/a", Some(sample.as_bytes())));
        let states = announcements["a"].connectors.values().map(Entry::state);
        assert_eq!(Vec::from_iter(states), [None, Some(State::Streaming)]);

        let later = sample.replace(r#""version": 1"#, r#""version": 2"#);
        assert!(apply(&mut announcements, b"worker/a", Some(later.as_bytes())));
        assert!(announcements.is_empty());
        assert!(!apply(&mut announcements, b"wanted/a", None));
    }
}
