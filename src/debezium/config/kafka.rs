//! Translates the brokers, the delivery mode and topic creation into the `[kafka]` section.

use toml_edit::{Array, InlineTable};

use super::option_reader::OptionReader;
use super::providers::is_single_reference;
use super::toml_builder::{SectionBuilder, literal, literals};
use super::{producer_login, producer_overrides};
use crate::config::MISSING_SECRET;

pub const BROKERS: &str = "producer.override.bootstrap.servers";
pub const COMPRESSION: &str = "producer.override.compression.type";

pub fn section(reader: &mut OptionReader<'_>) -> SectionBuilder {
    let mut section = SectionBuilder::default();
    write_brokers(reader, &mut section);
    write_delivery(reader, &mut section);

    let mut properties = SectionBuilder::default();
    if reader.names_under("topic.creation.default.").is_empty() {
        // Kafka Connect then leaves it to the brokers to create topics.
        properties.set("allow.auto.create.topics", true, "topic.creation.default.partitions");
    } else {
        write_topic_creation(reader, &mut section);
    }

    write_inherited_compression(reader, &mut properties);
    producer_login::write(reader, &mut section, &mut properties);
    producer_overrides::write(reader, &mut properties);
    section.add_section("properties", properties);
    section
}

fn write_brokers(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let key = BROKERS;
    let environment = reader.environment;
    let worker_brokers = environment.defaults.cluster.as_ref().map(|cluster| cluster.brokers.as_str());
    if reader.is_set(key) {
        let brokers = reader.list(key).join(",");
        if environment.is_from_api && Some(brokers.as_str()) != worker_brokers {
            let fix = "Remove it, or run the connector from a file.";
            reader.refuse(key, "names another cluster than the worker's", fix);
        } else if is_single_reference(reader.raw(key)) && environment.allows_missing_secrets {
            section.set("brokers", reader.get_for_file(key, None, str::to_owned).unwrap_or_default(), key);
        } else {
            section.set_literal("brokers", &brokers, key);
        }
    } else if let Some(brokers) = worker_brokers {
        section.set_literal("brokers", brokers, key);
    } else if environment.allows_missing_secrets {
        section.set_literal("brokers", MISSING_SECRET, key);
    } else {
        let fix = "Give --brokers, or set OUTFALL_BROKERS.";
        reader.refuse(key, "is not set, and the worker has no brokers either", fix);
    }
}

/// Outfall's own default would be lz4, which some consumers and brokers cannot read. Kafka Connect's is no compression.
fn write_inherited_compression(reader: &OptionReader<'_>, properties: &mut SectionBuilder) {
    if !reader.is_set(COMPRESSION) {
        let codec = reader.environment.defaults.stated_compression().unwrap_or("none");
        properties.set_literal("compression.type", codec, COMPRESSION);
    }
}

fn write_delivery(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let key = "exactly.once.support";
    if reader.choice(key, &["requested", "required"]) == "required" {
        section.set_literal("delivery", "exactly-once", key);
    } else {
        section.set_literal("delivery", "at-least-once", key);
        reader.note_difference(
            "Delivery is at-least-once. If the Connect workers have exactly.once.source.support=enabled, \
             set `delivery = \"exactly-once\"`.",
        );
    }
}

fn write_topic_creation(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let group_names = reader.list("topic.creation.groups");
    section.set("create_topics", topic_group(reader, "default"), "topic.creation.default.partitions");
    if !group_names.is_empty() {
        let groups: Array = group_names.iter().map(|name| topic_group(reader, name)).collect();
        section.set("topic_groups", groups, "topic.creation.groups");
    }
}

/// Translates the options under `topic.creation.<group>.`.
fn topic_group(reader: &mut OptionReader<'_>, group: &str) -> InlineTable {
    let prefix = format!("topic.creation.{group}.");
    let mut settings = InlineTable::new();
    let mut topic_config = InlineTable::new();
    for name in reader.names_under(&prefix) {
        let key = format!("{prefix}{name}");
        let value = reader.get(&key).unwrap_or_default();
        match name.as_str() {
            // The default group applies to every topic.
            "include" | "exclude" if group == "default" => continue,
            // -1 asks for the broker's default.
            "partitions" | "replication.factor" if value == "-1" => continue,
            "include" => settings.insert("topics", literals(reader.list(&key))),
            "exclude" => settings.insert("except", literals(reader.list(&key))),
            "partitions" => settings.insert("partitions", literal(&value)),
            "replication.factor" => settings.insert("replication_factor", literal(&value)),
            _ => topic_config.insert(name, literal(&value)),
        };
    }
    if !topic_config.is_empty() {
        settings.insert("config", topic_config.into());
    }
    settings
}
