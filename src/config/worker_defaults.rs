//! The settings that a connector inherits from the worker that runs it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outfall_core::secret::Secret;

use crate::kafka;

/// The settings that a connector inherits from its worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerDefaults {
    /// The worker's brokers and credentials. A connector uses them if it sets no `brokers`.
    pub cluster: Option<kafka::Settings>,
    /// The topic in which workers share their connectors. No event may be published to it.
    pub connectors_topic: Option<String>,
    /// The converter for a Debezium config that has no `key.converter`.
    pub key_converter: Option<Converter>,
    /// The converter for a Debezium config that has no `value.converter`.
    pub value_converter: Option<Converter>,
    /// The converters in a Kafka Connect worker's properties, with their options. The two fields above win over them.
    pub converter_options: BTreeMap<String, Secret>,
    /// The environment variables that a config from the API may read. A name that ends in `*` is a prefix.
    pub allowed_variables: Vec<String>,
    /// The folders whose files a config from the API may read.
    pub allowed_folders: Vec<PathBuf>,
    /// Whether `outfall migrate` hands Debezium's slot over, which it does at an exact event.
    /// The connector must then not adopt the slot by itself when it starts.
    pub slot_is_handed_over: bool,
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
