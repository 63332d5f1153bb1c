//! Translates the options for Debezium's heartbeats and transaction metadata into `[heartbeat]` and `[transactions]`.

use super::common_keys::CommonKeys;
use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::toml_builder::SectionBuilder;
use super::transforms::{self, Transforms};

const MIN_INTERVAL_MS: u64 = 100;

pub fn add_sections(
    reader: &mut OptionReader<'_>,
    common: &CommonKeys<'_>,
    chain: &Transforms,
    file: &mut SectionBuilder,
) {
    let sections = [
        ("heartbeat", heartbeat(reader, &common.prefix)),
        ("transactions", transactions(reader, &common.prefix)),
    ];
    for (name, section) in sections {
        let Some(mut section) = section else { continue };
        common.write_prefix(&mut section, "prefix");
        transforms::write(&mut section, &chain.0, false);
        common.write(reader, &mut section, SectionKind::SideTopic, &Vec::new());
        file.add_section(name, section);
    }
}

fn heartbeat(reader: &mut OptionReader<'_>, prefix: &str) -> Option<SectionBuilder> {
    let key = "heartbeat.interval.ms";
    let Ok(interval_ms) = reader.get(key)?.parse::<u64>() else {
        reader.refuse(key, "is not a whole number", "Give it in milliseconds.");
        return None;
    };
    if interval_ms == 0 {
        return None;
    }
    let mut section = SectionBuilder::default();
    section.set_literal("interval", &format!("{}ms", interval_ms.max(MIN_INTERVAL_MS)), key);
    let start_key = reader.key_in_use("", "topic.heartbeat.prefix");
    let start = reader.get(&start_key).unwrap_or("__debezium-heartbeat".into());
    match reader.get("topic.heartbeat.name") {
        Some(name) => section.set_literal("topic", &name, "topic.heartbeat.name"),
        None => section.set_literal("topic", &format!("{start}.{prefix}"), &start_key),
    }
    reader.note_difference(
        "Heartbeats are written outside Kafka transactions, and only while the connector is publishing.",
    );
    Some(section)
}

fn transactions(reader: &mut OptionReader<'_>, prefix: &str) -> Option<SectionBuilder> {
    if !reader.flag_or_default("provide.transaction.metadata") {
        return None;
    }
    let mut section = SectionBuilder::default();
    // Up to Debezium 1.9, an option had the whole name.
    let older_key = "transaction.topic";
    match reader.raw(older_key).trim() {
        name if name.is_empty() || reader.is_set("topic.prefix") => {
            let key = "topic.transaction";
            section.set_literal("topic", &format!("{prefix}.{}", reader.get_or_default(key)), key);
        }
        name => section.set_literal("topic", &name.replace("${database.server.name}", prefix), older_key),
    }
    reader.note_difference(
        "A transaction that changes no source has no BEGIN and END. Their counts leave out the changes that are not published, such \
         as an outbox's deletes.",
    );
    Some(section)
}
