//! The settings that a producer really uses, read back from librdkafka.

use std::collections::BTreeMap;

use outfall_core::fault::Fault;

use super::ffi::{KafkaClient, RawProducer};
use super::security;
use super::settings::Settings;
use super::shared::Shared;

const MASK: &str = "********";
/// These are shown even if neither Outfall nor the connector file sets them.
const ALWAYS_SHOWN: [&str; 6] = [
    "retries",
    "request.timeout.ms",
    "security.protocol",
    "enable.gapless.guarantee",
    "enable.ssl.certificate.verification",
    "ssl.endpoint.identification.algorithm",
];

/// The values by name, with secrets masked.
pub type EffectiveSettings = BTreeMap<String, String>;

pub(super) fn read(producer: &RawProducer, settings: &Settings) -> EffectiveSettings {
    let config = settings.producer_config(settings.batch_bytes());
    let entry = |name: &str| {
        let value = if security::is_secret(name) {
            MASK.to_owned()
        } else if security::is_applied_by_outfall(name) {
            settings.properties.get(name)?.initial().to_owned()
        } else {
            producer.client_ref().setting(name)?
        };
        let value = if name == "acks" && value == "-1" { "all".to_owned() } else { value };
        Some((name.to_owned(), value))
    };
    let configured = settings.properties.keys().map(String::as_str);
    config.config_map().into_keys().chain(configured).chain(ALWAYS_SHOWN).filter_map(entry).collect()
}

/// Reads the settings from a temporary producer, which needs no broker and fences no other producer.
pub fn of_new_producer(settings: &Settings) -> Result<EffectiveSettings, Fault> {
    let producer: Shared<RawProducer> =
        Shared::create(settings, || settings.producer_config(settings.batch_bytes()))?;
    Ok(read(&producer, settings))
}
