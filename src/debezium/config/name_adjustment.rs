//! Translates the options with which Debezium adjusts the names of schemas and fields for Avro.

use outfall_core::capture::derived::NameAdjustment;

use super::older_spellings::SANITIZE_FIELD_NAMES;
use super::option_reader::OptionReader;
use super::release::{V2_0, V2_2};
use super::release_checks;
use super::toml_builder::SectionBuilder;

const SCHEMA_MODE: &str = "schema.name.adjustment.mode";
const FIELD_MODE: &str = "field.name.adjustment.mode";
const MODES: [&str; 3] = ["none", "avro", "avro_unicode"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SectionKind {
    Outbox,
    Table,
    /// A section whose records describe no row.
    SideTopic,
}

/// Writes `schema_names` and `field_names`. `scrubbing_option` is a converter's option that repairs names too.
pub fn write(
    reader: &mut OptionReader<'_>,
    section: &mut SectionBuilder,
    kind: SectionKind,
    has_avro: bool,
    scrubbing_option: Option<&str>,
) {
    let schema_mode = read_mode(reader, SCHEMA_MODE, has_avro && reader.is_before(V2_0));
    let sanitizes = reader.flag(SANITIZE_FIELD_NAMES);
    if sanitizes == Some(true) && !reader.is_set(FIELD_MODE) && reader.release.is_none() {
        release_checks::require(
            reader,
            SANITIZE_FIELD_NAMES,
            "renames fields up to Debezium 2.1, and is ignored by later releases",
        );
    }
    let field_mode =
        read_mode(reader, FIELD_MODE, sanitizes == Some(true) || (has_avro && reader.is_before(V2_2)));

    if schema_mode != "none" {
        section.set_literal("schema_names", &schema_mode.replace('_', "-"), SCHEMA_MODE);
    } else if has_avro {
        warn_of_illegal_prefix(reader);
    }
    // The router names an outbox's fields itself, so the names of its columns do not reach the records.
    if field_mode != "none" && kind == SectionKind::Table {
        section.set_literal("field_names", &field_mode.replace('_', "-"), FIELD_MODE);
    }
    // If Debezium adjusts every name of a table, the converter finds none to repair.
    if let Some(key) = scrubbing_option
        && (kind == SectionKind::Outbox || schema_mode == "none" || field_mode == "none")
    {
        let fix = format!(
            "Remove it, and set \"{SCHEMA_MODE}\" and \"{FIELD_MODE}\" to avro. That gives the same names, except for \
             those that start with a digit, or that have a character other than ASCII letters, digits, spaces, - and _."
        );
        reader.refuse(key, "repairs names in another way than Outfall does", &fix);
    }
}

fn read_mode(reader: &mut OptionReader<'_>, key: &str, adjusts_by_default: bool) -> &'static str {
    if adjusts_by_default && !reader.is_set(key) { "avro" } else { reader.choice(key, &MODES) }
}

/// Older releases of Avro accept any namespace, so Debezium may be running with such a prefix.
fn warn_of_illegal_prefix(reader: &mut OptionReader<'_>) {
    let prefix = reader.get("topic.prefix").unwrap_or_default();
    if NameAdjustment::Avro.schema_name(&prefix) != prefix {
        reader.warn(
            "\"topic.prefix\" is not a legal Avro namespace, so Outfall repairs it in the schemas. They then get other \
             ids than Debezium's, which moves Avro keys to other partitions.",
        );
    }
}
