//! Translates the options of Debezium's Outbox Event Router into the keys of an `[[outbox]]` section.
//!
//! Throughout this file, `prefix` is what the router's options start with, such as `transforms.outbox.`.

use outfall_core::capture::Template;
use toml_edit::{Array, InlineTable};

use super::common_keys::{CommonKeys, FixedHeaders};
use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::options::NULL_DIFFERENCE;
use super::toml_builder::{SectionBuilder, column, literal};
use super::transforms::{self, Transform};
use super::{before_router, older_spellings};
use crate::config::defaults::{default_outbox_topic, default_topic_column};

/// The default of `route.topic.regex`, which matches any value, and the name of its one group.
const DEFAULT_REGEX: &str = "(?<routedByValue>.*)";
const DEFAULT_GROUP: &str = "routedByValue";

/// Writes the keys that the router and the transforms around it decide. `topic` is Debezium's topic for the records before
/// any transform, if that is known. `headers` are those that the records have then.
pub fn write_section(
    reader: &mut OptionReader<'_>,
    section: &mut SectionBuilder,
    common: &CommonKeys<'_>,
    (before, router, after): (&[Transform], &Transform, &[Transform]),
    (topic, mut headers): (Option<&str>, FixedHeaders),
) {
    before_router::apply(reader, (before, router), topic, &mut headers);
    write_router(reader, section, &router.prefix);
    for transform in after {
        if transform
            .stock
            .as_ref()
            .is_some_and(|stock| stock.step.header_names().iter().any(|name| name == "id"))
        {
            let fix = "Leave that header as it is. A cutover, a repair and a consumer's inbox recognise an event by it.";
            reader.refuse(
                &transform.type_key(),
                "names a transform that adds or drops the header id of an outbox",
                fix,
            );
        }
    }
    transforms::write(section, after, false);
    common.write(reader, section, SectionKind::Outbox, &headers);
}

fn write_router(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, prefix: &str) {
    write_topic(reader, section, prefix);
    for file_key in ["id", "key", "payload", "timestamp"] {
        let key = reader.key_in_use(prefix, &format!("table.field.event.{file_key}"));
        // Debezium Server's sink drops the timestamp and the partition that the router has chosen.
        let is_dropped = file_key == "timestamp" && reader.is_from_debezium_server();
        // A default is spelt out, so that a message about the column can name the option.
        let default = [("id", "id"), ("key", "aggregateid"), ("payload", "payload")]
            .into_iter()
            .find(|(name, _)| *name == file_key);
        if let Some(name) =
            reader.get(&key).filter(|_| !is_dropped).or(default.map(|(_, column)| column.to_owned()))
        {
            section.set(file_key, column(&name), &key);
        }
    }
    for name in ["table.field.event.type", "tracing.operation.name", "tracing.with.context.field.only"] {
        reader.ignore(&format!("{prefix}{name}"));
    }
    // Debezium writes these two headers only if a placement asks for them.
    section.set("type", false, "transforms");
    section.set("sequence", false, "transforms");
    write_tracing(reader, section, prefix);
    write_placements(reader, section, prefix);
    write_missing_columns(reader, section, prefix);
    write_expansion(reader, section, prefix);

    let key = format!("{prefix}route.tombstone.on.empty.payload");
    if reader.flag(&key) == Some(true) {
        section.set("tombstone_on_empty", true, &key);
    }
    let key = reader.key_in_use(prefix, "table.op.invalid.behavior");
    if reader.choice(&key, &["warn", "error", "fatal"]) == "fatal" {
        section.set_literal("on_update", "stop", &key);
    }
    if reader.choice("errors.tolerance", &["none", "all"]) == "all" {
        section.set_literal("on_error", "dead-letter", "errors.tolerance");
        reader.warn(
            "\"errors.tolerance\" is all. A bad row is not dropped: it is kept as a dead letter in Postgres, \
             and later events with the same topic and key wait behind it.",
        );
    }
    reader.note_difference(NULL_DIFFERENCE);
    reader.note_difference("A row whose primary key is updated is not published again.");
    reader.note_difference(
        "Keys stay on the partitions that a topic has now, until you run `outfall repartition`. \
         Records without a key are spread evenly.",
    );
}

/// Writes `topic`. If the regex does more than capture the whole value, this also writes `topic_rewrite`.
fn write_topic(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, prefix: &str) {
    let column_key = format!("{prefix}route.by.field");
    let regex_key = format!("{prefix}route.topic.regex");
    let replacement_key = format!("{prefix}route.topic.replacement");
    let route_column = reader.get(&column_key).unwrap_or_else(default_topic_column);
    let regex = reader.get(&regex_key).unwrap_or(DEFAULT_REGEX.into());
    // Debezium's default topic is also Outfall's. In Java's syntax it has `${group}` in place of `{column}`.
    let text = reader
        .get(&replacement_key)
        .unwrap_or_else(|| default_outbox_topic(DEFAULT_GROUP).replace('{', "${"));
    let Some(replacement) =
        Template::from_java(&text).filter(|template| !template.literals().concat().contains('{'))
    else {
        return reader.refuse(
            &replacement_key,
            "is not a valid replacement",
            "Write a group as ${name} or $1.",
        );
    };

    let whole_value_groups: &[&str] = match regex.as_str() {
        DEFAULT_REGEX => &["0", "1", DEFAULT_GROUP],
        "(.*)" => &["0", "1"],
        ".*" => &["0"],
        _ => &[],
    };
    let matches_any_value = !whole_value_groups.is_empty();
    if matches_any_value
        && replacement.columns().iter().all(|group| whole_value_groups.contains(&&*group.text))
    {
        section.set_literal(
            "topic",
            &replacement.literals().join(&format!("{{{route_column}}}")),
            &replacement_key,
        );
    } else {
        section.set_literal("topic", &format!("{{{route_column}}}"), &column_key);
        let rewrite =
            InlineTable::from_iter([("pattern", literal(&regex)), ("to", literal(&replacement.to_string()))]);
        // The default regex is valid, so without another one any fault is in the replacement.
        section.set(
            "topic_rewrite",
            rewrite,
            if reader.is_set(&regex_key) { &regex_key } else { &replacement_key },
        );
    }
}

fn write_tracing(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, prefix: &str) {
    let key = format!("{prefix}tracing.span.context.field");
    let Some(name) = reader.get(&key) else { return section.set("metadata", false, &key) };
    section.set("metadata", column(&name), &key);
    section.set_literal("metadata_format", "properties", &key);
    reader.note_difference(
        "Trace headers are copied from the row unchanged, after the other headers, and Outfall adds no span. \
         A routing key in their baggage also gets its own header.",
    );
}

/// Translates `table.fields.additional.placement`, whose entries are `column:place` or `column:place:alias`.
fn write_placements(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, prefix: &str) {
    let key = format!("{prefix}table.fields.additional.placement");
    // Each header is a table of its own, because Debezium lets two headers have the same name.
    let mut headers = Array::new();
    let mut envelope = InlineTable::new();
    let mut partition = None;
    for entry in reader.list(&key) {
        let parts: Vec<_> = entry.split(':').map(str::trim).collect();
        let (name, place, alias) = match parts[..] {
            [name, place] => (name, place, name),
            [name, place, alias] => (name, place, alias),
            _ => ("", "", ""),
        };
        match place.to_ascii_lowercase().as_str() {
            "header" => headers.push(InlineTable::from_iter([(alias, column(name))])),
            "envelope" if !envelope.contains_key(alias) => {
                envelope.insert(alias, column(name));
            }
            "partition" => partition = Some(column(name)),
            _ => reader.refuse(
                &key,
                "has an entry that cannot be used",
                "Write each as column:header, column:envelope or column:partition, with an optional :alias.",
            ),
        }
    }
    if let Some(partition) = partition.filter(|_| !reader.is_from_debezium_server()) {
        section.set("partition", partition, &key);
    }
    if !headers.is_empty() {
        section.set("headers", headers, &key);
    }

    let version_key = format!("{prefix}table.field.event.schema.version");
    let version_column = reader.get(&version_key);
    if envelope.is_empty() {
        return;
    }
    section.set("envelope", envelope, &key);
    let route_key = format!("{prefix}route.by.field");
    let route_column = reader.get(&route_key).unwrap_or_else(default_topic_column);
    section.set("envelope_name", column(&route_column), &route_key);
    if let Some(name) = version_column {
        section.set("envelope_version", column(&name), &version_key);
    }
    reader.note_difference(
        "An envelope's schema is named after each row's own route. Debezium keeps the first name that it saw.",
    );
}

fn write_missing_columns(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, prefix: &str) {
    let key = format!("{prefix}table.field.additional.missing");
    let behavior = reader.choice(&key, &["error", "ignore"]);
    let error_on_missing = reader.flag(&format!("{prefix}{}", older_spellings::ERROR_ON_MISSING));
    if behavior != "ignore" && error_on_missing != Some(false) {
        return;
    }
    section.set_literal("missing_columns", "ignore", &key);
    // Debezium would drop a placement whose column a list leaves out. Outfall applies no column list to an
    // outbox, so it would publish that column.
    for list in
        ["column.include.list", "column.exclude.list"].into_iter().flat_map(older_spellings::all_names)
    {
        if reader.is_set(list) {
            reader.refuse(
                list,
                "is set, and the router ignores missing columns",
                "Remove this list, and remove the columns that it leaves out from the placements.",
            );
        }
    }
}

fn write_expansion(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, prefix: &str) {
    let mut expand = InlineTable::new();
    for (file_key, name, value_that_keeps) in [
        ("nulls", "table.json.payload.null.behavior", "optional_bytes"),
        ("empty_arrays", "table.json.payload.empty.array.behavior", "optional_string"),
    ] {
        let behavior = reader.choice(&format!("{prefix}{name}"), &["ignore", value_that_keeps]);
        expand.insert(file_key, if behavior == value_that_keeps { "keep" } else { "drop" }.into());
    }
    reader.allow_only(&format!("{prefix}field.name.adjustment.mode"), &["none"]);
    let key = format!("{prefix}table.expand.json.payload");
    if reader.flag(&key) == Some(true) {
        section.set("expand", expand, &key);
        reader.note_difference(
            "Expansion keeps the digits that Debezium rounds away, and the nested members that it drops from \
             an array's objects. If those objects have different members, the members are written in the \
             order in which they first appear.",
        );
    }
}
