//! The settings that a producer really has, read back from librdkafka.

use std::collections::BTreeMap;
use std::time::Duration;

use outfall_core::fault::Fault;

use super::context::Context;
use super::ffi::{self, RawProducer};
use super::producer::first_request::RequestLimits;
use super::security;
use super::settings::Settings;
use super::threads::Shared;

const MASK: &str = "********";
/// Shown even where neither Outfall nor the file sets them.
const ALWAYS: [&str; 6] = [
    "retries",
    "request.timeout.ms",
    "security.protocol",
    "enable.gapless.guarantee",
    "enable.ssl.certificate.verification",
    "ssl.endpoint.identification.algorithm",
];

/// Secrets are masked.
pub type Effective = BTreeMap<String, String>;

pub fn read(native: &RawProducer, settings: &Settings) -> Effective {
    let config = settings.producer_config(settings.batch_bytes());
    let entry = |name: &str| {
        let value =
            if security::is_secret(name) { MASK.to_owned() } else { ffi::setting(native.client(), name)? };
        Some((name.to_owned(), if name == "acks" && value == "-1" { "all".into() } else { value }))
    };
    config.config_map().into_keys().chain(ALWAYS).filter_map(entry).collect()
}

/// A setting that cannot be read counts as zero, which is the cautious value.
pub fn request_limits(native: &RawProducer, batch_bytes: usize) -> RequestLimits {
    let number = |name| ffi::setting(native.client(), name)?.parse::<f64>().ok();
    RequestLimits {
        records: number("batch.num.messages").unwrap_or(0.0) as usize,
        bytes: batch_bytes,
        linger: Duration::from_millis(number("linger.ms").unwrap_or(0.0) as u64),
    }
}

/// From a producer that is made for this alone. It needs no broker, and fences nobody.
pub fn of_new_producer(settings: &Settings) -> Result<Effective, Fault> {
    let native = Shared::new(RawProducer::new(
        &settings.producer_config(settings.batch_bytes()),
        Context::new(settings),
    )?);
    Ok(read(&native, settings))
}
