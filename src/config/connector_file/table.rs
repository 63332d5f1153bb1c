//! Reads a `[[table]]` section, which publishes the changes of ordinary tables.

use outfall_core::capture::derived::{NameAdjustment, SchemaSettings};
use outfall_core::capture::typed::Types;
use outfall_core::capture::{
    DefaultTimestamp, EnvelopeField, FlatDeletes, FlatRows, Format, KeyRule, OldRows, OnMigration, Pattern,
    RemovedPartitions, Routing, TableConfig, Template, header,
};
use outfall_core::event::{Identifier, Operation};

use super::masks::read_masks;
use super::record_format::{PLAIN_JSON, read_fixed_headers, read_header_format, read_schema_settings};
use super::source_keys::{
    column_patterns, read_backfill, read_filter, read_metadata_format, read_optional_column, read_target,
    read_topic_template,
};
use super::transforms::{StepRules, read_chain};
use crate::config::defaults::{
    DEFAULT_UNAVAILABLE_PLACEHOLDER, default_outbox, default_table_prefix, default_table_topic,
};
use crate::config::section::{Field, Section};

pub fn read_table(
    mut section: Section<'_>,
    connector_name: &str,
    routing: &Routing,
    types: Types,
) -> Option<TableConfig> {
    let prefix_field = section.get("prefix");
    let prefix =
        prefix_field.as_ref().and_then(Field::text).unwrap_or_else(|| default_table_prefix(connector_name));
    let target = read_target(&mut section, &prefix, "table = \"public.orders\"");
    let topic = match section.get("topic") {
        Some(field) => read_topic(&field),
        None => topic_from_prefix(&prefix).or_else(|| {
            let fix = "Use letters, digits, '.', '_' and '-', or set `topic`.";
            prefix_field?.refuse("cannot start a topic's name", fix)
        }),
    };
    let flat = read_flat_format(&mut section);
    let value_format =
        section.get("payload_format").and_then(|field| match field.choice(&Format::NAMES)? {
            Format::Raw => field.refuse("is \"raw\", but a row has several columns", "Set it to \"json\"."),
            format => Some(format),
        });
    let value_format = value_format.unwrap_or(PLAIN_JSON);
    let key_format =
        section.get("key_format").and_then(|field| field.choice(&Format::NAMES)).unwrap_or(PLAIN_JSON);
    // The other keys are read even if these two are bad, so that all problems are reported together.
    let is_usable = target.is_some() && topic.is_some();
    let has_position = section.flag("position") != Some(false);
    let has_signals = section.flag("signals").unwrap_or(false);
    let rules = StepRules { routing, has_id: has_position, has_position, is_flat: flat.is_some() };
    let table = TableConfig {
        target: target.unwrap_or_default(),
        topic: topic.unwrap_or_default(),
        transforms: read_chain(&mut section, &rules),
        keys: section.get("key").map(|field| read_key_rules(&field)).unwrap_or_default(),
        columns: read_column_patterns(&mut section, "columns"),
        except_columns: read_column_patterns(&mut section, "except_columns").unwrap_or_default(),
        masks: read_masks(&mut section),
        filter: section.get("where").and_then(|field| read_filter(&field)),
        reveal_columns: read_column_patterns(&mut section, "reveal_columns").unwrap_or_default(),
        keeps_excluded_key: section.choose("excluded_key", &[("refuse", false), ("keep", true)]),
        refuses_partitioned: section.choose("partitioned", &[("as-one", false), ("refuse", true)]),
        waits_until_ready: section.choose("if_not_ready", &[("stop", false), ("wait", true)]),
        accepts_publication_filter: section
            .choose("filtered_publication", &[("refuse", false), ("accept", true)]),
        operations: section
            .get("operations")
            .and_then(|field| read_operations(&field))
            .unwrap_or(Operation::NAMES.map(|(_, operation)| operation).into()),
        has_tombstones: section.flag("tombstones").unwrap_or(flat.is_none()),
        flat,
        skips_unchanged: section.choose("unchanged_updates", &[("publish", false), ("skip", true)]),
        metadata: read_optional_column(&mut section, "metadata", default_outbox().metadata),
        metadata_format: read_metadata_format(&mut section),
        metadata_headers: section.list("metadata_headers"),
        old_rows: if has_signals { OldRows::Leave } else { read_backfill(&mut section) },
        backfill_where: section.text("backfill_where"),
        has_signals,
        keeps_bad_rows: section.choose("on_error", &[("stop", false), ("dead-letter", true)]),
        on_migration: section
            .choose("on_migration", &[("resync", OnMigration::Resync), ("ignore", OnMigration::Ignore)]),
        removed_partitions: read_removed_partitions(&mut section),
        deletes_reencoded_keys: section.choose("reencoded_keys", &[("keep", false), ("delete", true)]),
        key_format,
        value_format,
        header_format: read_header_format(&mut section),
        schemas: SchemaSettings {
            field_names: section.choose("field_names", &NameAdjustment::NAMES),
            ..read_schema_settings(&mut section, key_format, value_format)
        },
        placeholder: section
            .get("unavailable")
            .and_then(|field| read_placeholder(&field))
            .unwrap_or(DEFAULT_UNAVAILABLE_PLACEHOLDER.into()),
        fixed_headers: read_fixed_headers(&mut section),
        added_headers: read_envelope_fields(&mut section, "add_headers", &header::ALL),
        default_timestamp: section.choose("default_timestamp", &DefaultTimestamp::NAMES),
        has_position,
        has_transaction_block: false,
        prefix,
        types,
    };
    section.finish();
    is_usable.then_some(table)
}

fn read_removed_partitions(section: &mut Section<'_>) -> RemovedPartitions {
    let choices = [("delete", RemovedPartitions::Delete), ("keep", RemovedPartitions::Keep)];
    let choice = section.get("removed_partitions").and_then(|field| field.choice(&choices));
    choice.unwrap_or(RemovedPartitions::Undecided)
}

fn read_topic(field: &Field<'_>) -> Option<Template> {
    let template = read_topic_template(field)?;
    let is_allowed = |name: &Identifier| {
        name.text.eq_ignore_ascii_case("schema") || name.text.eq_ignore_ascii_case("table")
    };
    if !template.columns().iter().all(is_allowed) {
        return field.refuse(
            "has a placeholder other than {schema} and {table}",
            "Use only those two. A table's topic cannot depend on a column, because a delete lacks most columns.",
        );
    }
    Some(template)
}

/// Returns the default topic, or `None` if `prefix` is illegal in a topic or has a placeholder of its own.
fn topic_from_prefix(prefix: &str) -> Option<Template> {
    Template::parse(&default_table_topic(prefix)).ok().filter(|template| template.columns().len() == 2)
}

/// Reads `format` and the keys of the flat format. Returns `None` if records have Debezium's envelope.
fn read_flat_format(section: &mut Section<'_>) -> Option<FlatRows> {
    let is_flat = section.choose("format", &[("envelope", false), ("flat", true)]);
    if !is_flat {
        for field in ["deletes", "add_fields"].into_iter().filter_map(|key| section.get(key)) {
            field.report("has no effect on an envelope", "Remove it, or set `format = \"flat\"`.");
        }
        return None;
    }
    let deletes = [
        ("tombstone", FlatDeletes::Tombstone),
        ("null", FlatDeletes::Null),
        ("mark", FlatDeletes::Marked),
        ("drop", FlatDeletes::Dropped),
    ];
    Some(FlatRows {
        deletes: section.choose("deletes", &deletes),
        added_fields: read_envelope_fields(section, "add_fields", &[FlatRows::DELETED_FIELD]),
    })
}

/// Reads a table such as `{ operation = "op" }`, which gives new names to fields of Debezium's envelope.
fn read_envelope_fields(
    section: &mut Section<'_>,
    key: &'static str,
    reserved_names: &[&str],
) -> Vec<(String, EnvelopeField)> {
    let mut fields = Vec::new();
    for (name, field) in section.get(key).iter().flat_map(Field::leaves) {
        let Some(path) = field.text() else { continue };
        let name = name.trim();
        if name.is_empty() || name.contains('\0') || reserved_names.contains(&name) {
            field.report("is not an available name", "Choose another.");
        } else if let Some(envelope_field) = EnvelopeField::parse(&path) {
            fields.push((name.to_owned(), envelope_field));
        } else {
            field.report(
                "is not a field of the envelope",
                "Write it like \"op\", \"ts_ms\" or \"source.table\".",
            );
        }
    }
    fields
}

/// Reads `key`, which is a list of columns, `false` for no key, or a list of rules for different tables.
fn read_key_rules(field: &Field<'_>) -> Vec<KeyRule> {
    if field.items().any(|item| item.is_section()) {
        return field.items().filter_map(|item| read_key_rule(&item)).collect();
    }
    let columns = if field.is_false() { Some(Vec::new()) } else { read_column_names(field) };
    match columns {
        Some(columns) => vec![KeyRule { tables: None, columns }],
        None => Vec::new(),
    }
}

fn read_key_rule(item: &Field<'_>) -> Option<KeyRule> {
    const EXAMPLE: &str = "key = [{ tables = 'public[.]orders', columns = ['number'] }]";
    let mut section = item.section()?;
    let tables = section.require("tables", EXAMPLE);
    let columns = section.require("columns", EXAMPLE);
    section.finish();
    let tables = tables?.patterns(Pattern::case_insensitive)?.pop()?;
    Some(KeyRule { tables: Some(tables), columns: read_column_names(&columns?)? })
}

fn read_column_names(field: &Field<'_>) -> Option<Vec<Identifier>> {
    Some(field.list()?.iter().map(|name| Identifier::new(name)).collect())
}

fn read_column_patterns(section: &mut Section<'_>, key: &'static str) -> Option<Vec<Pattern>> {
    column_patterns(&section.get(key)?)
}

fn read_operations(field: &Field<'_>) -> Option<Vec<Operation>> {
    let parse = |name: &String| {
        let (_, operation) = Operation::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        Some(*operation)
    };
    let operations: Option<Vec<_>> = field.list()?.iter().map(parse).collect();
    match operations {
        Some(operations) if !operations.is_empty() => Some(operations),
        _ => field.refuse("is not a list of operations", "Use some of: insert, update, delete, truncate."),
    }
}

/// Reads `unavailable`, which is text, or bytes that are written like `hex:00ff`.
fn read_placeholder(field: &Field<'_>) -> Option<Vec<u8>> {
    let text = field.text()?;
    let Some(digits) = text.strip_prefix("hex:") else { return Some(text.into_bytes()) };
    match hex::decode(digits) {
        Ok(bytes) => Some(bytes),
        Err(_) => field.refuse("starts with hex:, but is not hexadecimal", "Give two digits for each byte."),
    }
}
