//! Reads `[heartbeat]` and `[transactions]`, whose records describe no row.

use std::time::Duration;

use outfall_core::capture::side_topic::SideTopic;
use outfall_core::capture::typed::Types;
use outfall_core::capture::{Format, Routing};

use super::record_format::{PLAIN_JSON, read_fixed_headers, read_header_format, read_schema_settings};
use super::transforms::{StepRules, read_chain};
use crate::config::connector::Heartbeat;
use crate::config::duration::parse_duration;
use crate::config::section::Section;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// What every side topic takes from the rest of the file.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    /// The default for what the records call the connector.
    pub prefix: &'a str,
    pub routing: &'a Routing,
    pub types: Types,
}

pub fn read_heartbeat(mut section: Section<'_>, surroundings: Surroundings<'_>) -> Heartbeat {
    let interval = section.get("interval").and_then(|field| {
        let interval = parse_duration(&field.scalar()?).filter(|interval| *interval >= MIN_INTERVAL);
        interval.or_else(|| {
            field.refuse("is not a length of time of at least 100 ms", "Write it like \"10s\" or \"500ms\".")
        })
    });
    let topic = read_side_topic(&mut section, "prefix", surroundings, |prefix| {
        format!("__debezium-heartbeat.{prefix}")
    });
    section.finish();
    Heartbeat { interval: interval.unwrap_or(DEFAULT_INTERVAL), topic }
}

pub fn read_transactions(mut section: Section<'_>, surroundings: Surroundings<'_>) -> SideTopic {
    let topic =
        read_side_topic(&mut section, "prefix", surroundings, |prefix| format!("{prefix}.transaction"));
    section.finish();
    topic
}

/// `prefix_key` is the key that says what the records call the connector. `default_topic` builds a topic from that.
pub fn read_side_topic(
    section: &mut Section<'_>,
    prefix_key: &'static str,
    Surroundings { prefix, routing, types }: Surroundings<'_>,
    default_topic: impl FnOnce(&str) -> String,
) -> SideTopic {
    let prefix = section.text(prefix_key).unwrap_or_else(|| prefix.to_owned());
    let mut read_format =
        |key| section.get(key).and_then(|field| field.choice(&Format::NAMES)).unwrap_or(PLAIN_JSON);
    let key_format = read_format("key_format");
    let value_format = read_format("payload_format");
    let side_topic = SideTopic {
        topic: section.text("topic").unwrap_or_else(|| default_topic(&prefix)),
        transforms: read_chain(
            section,
            &StepRules { routing, has_id: false, has_position: false, is_flat: false },
        ),
        header_format: read_header_format(section),
        schemas: read_schema_settings(section, key_format, value_format),
        fixed_headers: read_fixed_headers(section),
        prefix,
        key_format,
        value_format,
        types,
    };
    if let Err(rule) = side_topic.final_topic() {
        section.report(&format!("has no legal topic: {rule}"), "Set its `topic`.");
    }
    side_topic
}
