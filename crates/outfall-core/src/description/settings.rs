//! Records which settings a table was last published with, and notices when its topic, its key or its contents change.

use super::definition::TableDefinition;
use super::protection::Rules;
use super::stored::{AppliedSettings, Staleness, TableDescription};
use crate::capture::derived::NameAdjustment;
use crate::capture::typed::Types;
use crate::capture::{Format, TableConfig};
use crate::event::{Lsn, TableName};

/// A table without a legal topic gets an empty one here. Its encoder reports the fault.
pub(super) fn without_columns(section: &TableConfig, name: &TableName) -> AppliedSettings {
    AppliedSettings {
        topic: section.topic_of(name).unwrap_or_default(),
        key: Vec::new(),
        allowed: None,
        denied: Vec::new(),
        withholds_by_topic: section.transforms.withholds_by_topic(),
        content_digest: section.content_digest(),
        encoding: encoding(section),
    }
}

/// Returns a text that changes if the same row would get other bytes as its key, or another form of its values.
fn encoding(section: &TableConfig) -> String {
    let Types { decimals, times, binary, intervals_as_text, is_lossy, .. } = section.types;
    let modes = [decimals as u8, times as u8, binary as u8, intervals_as_text.into(), is_lossy.into()];
    let key_format = Format::NAMES.iter().find(|(_, format)| *format == section.key_format);
    // A key's schema has the prefix in its name.
    let prefix = if section.key_format.has_schema() { &*section.prefix } else { "" };
    let mut text = format!("{} {} {prefix}", hex::encode(modes), key_format.map_or("", |(name, _)| name));
    let adjustments = [section.schemas.schema_names, section.schemas.field_names];
    if adjustments != [NameAdjustment::None; 2] {
        text += &format!(" {}", hex::encode(adjustments.map(|adjustment| adjustment as u8)));
    }
    if section.types.hstore_as_map {
        text += " hstore-map";
    }
    text
}

pub(super) fn of_table(rules: &Rules<'_>, definition: &TableDefinition) -> AppliedSettings {
    let names = definition.attributes.iter().map(|attribute| &*attribute.column.name);
    let key = match rules.own.key_of(&definition.name) {
        Some(columns) => {
            let indexes = columns.iter().filter_map(|column| column.find(names.clone()));
            indexes.map(|index| definition.attributes[index].number).collect()
        }
        None => definition.default_record_key().to_vec(),
    };
    let (allowed, denied) = rules.pattern_texts();
    AppliedSettings { key, allowed, denied, ..without_columns(rules.own, &definition.name) }
}

/// Marks the description as stale if the table's topic, key or contents differ from what the previous reading gave.
pub(super) fn compare(
    description: &mut TableDescription,
    rules: &Rules<'_>,
    (earlier, settings): (Option<AppliedSettings>, &AppliedSettings),
    (before, after): (&TableDefinition, &TableDefinition),
    now: Lsn,
) {
    let Some(earlier) = earlier else {
        return description.mark_stale(Staleness::of_rows_and_keys(now, "it has been out of the connector"));
    };
    let from_file =
        |reason: &str| Staleness { is_from_database: false, ..Staleness::of_rows_and_keys(now, reason) };
    if before.name != after.name && (earlier.topic != settings.topic || rules.own.key_format.has_schema()) {
        description.mark_stale(Staleness::of_rows_and_keys(now, "it was renamed"));
    } else if earlier.topic != settings.topic {
        description.mark_stale(from_file("the connector file has given it another topic"));
    }
    if earlier.key != settings.key && before == after {
        description.mark_stale(from_file("the connector file has given it another key"));
    } else if earlier.key != settings.key {
        description.mark_stale(Staleness::of_rows_and_keys(now, "its key was changed"));
    }
    if earlier.encoding != settings.encoding {
        description
            .mark_stale(from_file("the connector file has changed how its keys or values are encoded"));
    }
    if earlier.content_digest != settings.content_digest {
        description.mark_stale(from_file(
            "its masks, its filter or its transforms have changed in the connector file",
        ));
    }

    // The earlier file may have protected a column that was added in the backlog, and that no reading has seen.
    if rules.is_looser_than(&earlier) {
        for number in before.last_number() + 1..=after.last_number() {
            description.withheld_until.insert(number, now);
            if after.attribute(number).is_some() && !description.protected.contains_key(&number) {
                let reason = "the connector file has begun to publish more of its columns";
                description.mark_stale(Staleness { has_extra_keys: false, ..from_file(reason) });
            }
        }
    }
}
