//! Writes the keys that every section with records has: the formats, the prefix and Debezium's context headers.

use toml_edit::InlineTable;

use super::converters::Converters;
use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::release::{V3_2, V3_4};
use super::toml_builder::{SectionBuilder, literal};
use crate::config::connector_file::RUN_ID_PLACEHOLDER;

const EXTENDED_HEADERS: &str = "extended.headers.enabled";

/// The name and the value of each header that is the same on every record.
pub type FixedHeaders = Vec<(String, String)>;

pub struct CommonKeys<'a> {
    converters: &'a Converters,
    /// The value of `topic.prefix`, and the key under which the config has it.
    pub prefix: String,
    prefix_key: String,
    /// Debezium's headers `__debezium.context.*`, which only the records of a table have.
    pub context_headers: FixedHeaders,
}

impl<'a> CommonKeys<'a> {
    pub fn read(reader: &mut OptionReader<'_>, converters: &'a Converters) -> CommonKeys<'a> {
        let prefix_key = reader.key_in_use("", "topic.prefix");
        let prefix = reader.require(&prefix_key).unwrap_or_default();
        CommonKeys { converters, context_headers: context_headers(reader, &prefix), prefix, prefix_key }
    }

    pub fn write_prefix(&self, section: &mut SectionBuilder, file_key: &str) {
        section.set_literal(file_key, &self.prefix, &self.prefix_key);
    }

    /// Writes the formats and `headers`, and turns off the position headers that Debezium does not write.
    pub fn write(
        &self,
        reader: &mut OptionReader<'_>,
        section: &mut SectionBuilder,
        kind: SectionKind,
        headers: &FixedHeaders,
    ) {
        self.converters.write_formats(reader, section, kind);
        if !headers.is_empty() {
            let table =
                InlineTable::from_iter(headers.iter().map(|(name, value)| (name.as_str(), literal(value))));
            section.set("fixed_headers", table, EXTENDED_HEADERS);
        }
        if kind != SectionKind::SideTopic {
            section.set("position", false, EXTENDED_HEADERS);
        }
    }
}

fn context_headers(reader: &mut OptionReader<'_>, topic_prefix: &str) -> FixedHeaders {
    if !reader.flag(EXTENDED_HEADERS).unwrap_or(!reader.is_before(V3_2)) {
        return Vec::new();
    }
    let mut headers =
        vec![("connectorLogicalName", topic_prefix), ("taskId", "0"), ("connectorName", "postgresql")];
    if reader.release.is_none_or(|release| release >= V3_4 || release < V3_2) {
        headers.push(("runId", RUN_ID_PLACEHOLDER));
        reader.note_difference(
            "The header __debezium.context.runId is new for each process, and not for each start of a task.",
        );
    }
    if reader.release.is_none() {
        reader.note_difference(
            "Records have the headers __debezium.context.*, which Debezium adds since 3.2. \
             To match an earlier release, give --debezium-version.",
        );
    }
    headers
        .into_iter()
        .map(|(name, value)| (format!("__debezium.context.{name}"), value.to_owned()))
        .collect()
}
