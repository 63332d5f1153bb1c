//! The settings that a connector inherits from the worker that runs it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use outfall_core::secret::Secret;

use super::defaults::DEFAULT_SECRETS_FOLDER;
use crate::kafka;

/// The settings that a connector inherits from its worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerDefaults {
    /// The worker's brokers and credentials. A connector uses them if it sets no `brokers`.
    pub cluster: Option<kafka::Settings>,
    /// The settings without which a command could not load the worker's files, as in ` --brokers kafka:9092`.
    pub command_flags: String,
    /// The topic in which workers share their connectors. No event may be published to it.
    pub connectors_topic: Option<String>,
    /// The converter for a Debezium config that has no `key.converter`.
    pub key_converter: Option<Converter>,
    /// The converter for a Debezium config that has no `value.converter`.
    pub value_converter: Option<Converter>,
    /// The converters in a Kafka Connect worker's properties, with their options. The two fields above win over them.
    pub converter_options: BTreeMap<String, Secret>,
    /// The `producer.compression.type` of the Kafka Connect worker.
    pub connect_compression: Option<String>,
    /// The release whose defaults apply to a Debezium config that does not state one.
    pub debezium_release: Option<DebeziumRelease>,
    /// See [`WorkerDefaults::secrets_folder`].
    pub chosen_secrets_folder: Option<PathBuf>,
    /// The environment variables that a config from the API may read. A name that ends in `*` is a prefix.
    pub allowed_variables: Vec<String>,
    /// The folders whose files a config from the API may read.
    pub allowed_folders: Vec<PathBuf>,
    /// Whether `outfall migrate` hands Debezium's slot over, which it does at an exact event.
    /// The connector must then not adopt the slot by itself when it starts.
    pub slot_is_handed_over: bool,
}

impl WorkerDefaults {
    /// The compression for a Debezium config that names none, if the user has stated one.
    pub fn stated_compression(&self) -> Option<&str> {
        let of_cluster = || Some(self.cluster.as_ref()?.properties.get("compression.type")?.initial());
        self.connect_compression.as_deref().or_else(of_cluster)
    }

    /// The folder in which the Kubernetes Secrets and ConfigMaps of a Debezium config are mounted.
    pub fn secrets_folder(&self) -> &Path {
        self.chosen_secrets_folder.as_deref().unwrap_or(Path::new(DEFAULT_SECRETS_FOLDER))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DebeziumRelease {
    major: u32,
    minor: u32,
}

impl DebeziumRelease {
    pub const fn new(major: u32, minor: u32) -> DebeziumRelease {
        DebeziumRelease { major, minor }
    }

    /// Parses a version such as `2.7` or `v2.7.3.Final`.
    pub fn parse(version: &str) -> Option<DebeziumRelease> {
        let mut parts = version.trim().trim_start_matches(['v', 'V']).split('.');
        Some(DebeziumRelease::new(parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
    }
}

impl std::fmt::Display for DebeziumRelease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A converter that a Kafka Connect worker can have as its default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Converter {
    String,
    Json,
    JsonWithSchema,
}

impl Converter {
    /// Parses a worker setting. Letter case does not matter, and `_` is the same as `-`.
    pub fn parse(name: &str) -> Option<Converter> {
        match &*name.trim().replace('_', "-").to_ascii_lowercase() {
            "string" | "bytes" => Some(Converter::String),
            "json" => Some(Converter::Json),
            "json-with-schema" => Some(Converter::JsonWithSchema),
            _ => None,
        }
    }

    /// Returns the converter's name, which is also the name of its format in a connector file.
    pub fn name(self) -> &'static str {
        match self {
            Converter::String => "string",
            Converter::Json => "json",
            Converter::JsonWithSchema => "json-with-schema",
        }
    }
}
