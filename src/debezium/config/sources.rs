//! Decides which `[[outbox]]` and `[[table]]` sections a config becomes, and writes the keys common to both.
//!
//! Debezium has one list of tables, and predicates say which transform applies to which table. A connector
//! file has a section for each way of publishing. So the tables are split into outboxes, tables that are
//! unwrapped, and tables that keep Debezium's envelope.

use std::collections::BTreeSet;

use outfall_core::capture::Pattern;
use toml_edit::InlineTable;

use super::converters::Converters;
use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::release::{V3_2, V3_4};
use super::toml_builder::{SectionBuilder, literal, literals};
use super::transforms::{self, Transform};
use super::{masks, ordinary_tables, outbox_router};
use crate::config::connector_file::RUN_ID_PLACEHOLDER;

/// The include and exclude lists for tables and schemas, as patterns over `schema.table`.
struct TableLists {
    /// The key of `table.include.list`, in the spelling that the config uses.
    key: String,
    include: Vec<String>,
    exclude: Vec<String>,
}

/// The tables of one section.
#[derive(Clone)]
enum Target {
    /// One table, as `schema.table`.
    Named(String),
    /// Every table that the lists select, and whose Debezium topic matches `topic_pattern` if there is one.
    Patterns { topic_pattern: Option<String> },
}

/// Which of a target's tables a section has, and whether the first snapshot reads them.
enum Snapshot {
    All,
    /// The section has only the tables that match this pattern. A later section has the others.
    Matching(String),
    Nothing,
}

const SNAPSHOT_LIST: &str = "snapshot.include.collection.list";

/// `topic.prefix`, and the key under which the config has it.
struct TopicPrefix {
    key: String,
    value: String,
}

pub fn add_sections(reader: &mut OptionReader<'_>, converters: &Converters, file: &mut SectionBuilder) {
    let key = reader.key_in_use("", "topic.prefix");
    let prefix = TopicPrefix { value: reader.require(&key).unwrap_or_default(), key };
    let mut lists = read_table_lists(reader);
    lists.exclude.extend(signal_table_patterns(reader));
    let chain = transforms::read(reader);
    if chain.outbox_router.is_some() {
        lists.exclude.extend(heartbeat_table_pattern(reader));
    }

    let mut remaining = targets(&lists);
    let outboxes = take_matching(&mut remaining, chain.outbox_router.as_ref(), &prefix.value);
    let unwrapped = take_matching(&mut remaining, chain.unwrap.as_ref(), &prefix.value);
    if outboxes.is_empty() && unwrapped.is_empty() && remaining.is_empty() {
        reader.refuse(&lists.key, "leaves no table to capture", "Name one there.");
    }
    if !outboxes.is_empty() {
        refuse_skipped_inserts(reader);
    }

    let mut outbox_sections = Vec::new();
    if let Some(router) = &chain.outbox_router {
        for target in &outboxes {
            masks::refuse_for_outbox(
                reader,
                if let Target::Named(name) = target { Some(name) } else { None },
            );
        }
        for (target, snapshot) in split_by_snapshot(reader, outboxes) {
            let mut section = start_section(&target, &snapshot, &lists, &prefix);
            outbox_router::write(reader, &mut section, &router.prefix);
            write_common_keys(reader, &mut section, converters, &prefix, SectionKind::Outbox);
            write_backfill(reader, &mut section, &snapshot, SectionKind::Outbox);
            outbox_sections.push(section);
        }
    }
    file.add_sections("outbox", outbox_sections);

    let mut table_sections = Vec::new();
    for (targets, unwrap) in [(unwrapped, chain.unwrap.as_ref()), (remaining, None)] {
        for (target, snapshot) in split_by_snapshot(reader, targets) {
            let mut section = start_section(&target, &snapshot, &lists, &prefix);
            ordinary_tables::write(reader, &mut section, unwrap, chain.regex_router.as_ref());
            write_common_keys(reader, &mut section, converters, &prefix, SectionKind::Table);
            write_backfill(reader, &mut section, &snapshot, SectionKind::Table);
            table_sections.push(section);
        }
    }
    file.add_sections("table", table_sections);
}

fn read_table_lists(reader: &mut OptionReader<'_>) -> TableLists {
    let key = reader.key_in_use("", "table.include.list");
    let mut include = reader.list(&key);
    let mut read_list = |name| {
        let key = reader.key_in_use("", name);
        reader.list(&key)
    };
    let mut exclude = read_list("table.exclude.list");
    let included_schemas = read_list("schema.include.list");
    let excluded_schemas = read_list("schema.exclude.list");

    exclude.extend(excluded_schemas.iter().map(|schema| format!(r"(?:{schema})\..*")));
    if !included_schemas.is_empty() {
        // Excludes every table whose schema is not one of these.
        exclude.push(format!(r"(?!(?:{})\.).*", included_schemas.join("|")));
    }
    if include.is_empty() {
        include.push(".*".to_owned());
    }
    TableLists { key, include, exclude }
}

/// Returns a pattern for each table in which users leave signals for Debezium. Its rows are commands, and not data.
fn signal_table_patterns(reader: &mut OptionReader<'_>) -> Vec<String> {
    let names = reader.list("signal.data.collection");
    if !names.is_empty() {
        reader
            .warn("the table in \"signal.data.collection\" is not captured, and its signals have no effect.");
    }
    names.iter().map(|name| fancy_regex::escape(&name.replace('"', "")).into_owned()).collect()
}

/// Returns a pattern for the table that exists only for `heartbeat.action.query` to write to.
///
/// Such a table lacks an outbox's columns, so capturing it would stop the connector. The query may also write
/// to a real outbox, so a table counts only if it has "heartbeat" in its name.
fn heartbeat_table_pattern(reader: &mut OptionReader<'_>) -> Option<String> {
    let query = reader.raw("heartbeat.action.query").to_lowercase();
    let is_part_of_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '.' | '"');
    let mut words = query.split(|c| !is_part_of_name(c)).filter(|word| !word.is_empty());
    words.find(|word| matches!(*word, "into" | "update"))?;
    let qualified_name = words.next()?;
    let name = qualified_name.rsplit('.').next()?.trim_matches('"');
    if !name.contains("heartbeat") || name.contains('"') {
        return None;
    }
    reader.warn(&format!("the table {name}, which \"heartbeat.action.query\" writes to, is not captured."));
    Some(format!(r".*\.{name}"))
}

/// Returns one target for each table if the include list has only plain names, or else one target for all.
fn targets(lists: &TableLists) -> Vec<Target> {
    let exclude: Result<Vec<_>, _> =
        lists.exclude.iter().map(|pattern| Pattern::case_insensitive(pattern)).collect();
    let names: Option<Vec<_>> = lists.include.iter().map(|pattern| as_plain_name(pattern)).collect();
    let Some(names) = names else { return vec![Target::Patterns { topic_pattern: None }] };
    // An invalid pattern goes into the file as it is, and the file's parser reports it.
    let Ok(exclude) = exclude else { return vec![Target::Patterns { topic_pattern: None }] };
    let mut seen = BTreeSet::new();
    let mut targets = Vec::new();
    for name in names {
        let is_new = seen.insert(name.to_lowercase());
        if is_new && !exclude.iter().any(|pattern| pattern.matches(&name)) {
            targets.push(Target::Named(name));
        }
    }
    targets
}

/// Returns `schema.table` if a pattern such as `public.orders` or `^public\.orders$` clearly means one table.
fn as_plain_name(pattern: &str) -> Option<String> {
    let name = pattern.trim_start_matches('^').trim_end_matches('$').replace("\\.", ".");
    let is_word =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    let (schema, table) = name.split_once('.')?;
    if is_word(schema) && is_word(table) { Some(name) } else { None }
}

/// Removes the targets that `transform` applies to from `remaining`, and returns them.
fn take_matching(remaining: &mut Vec<Target>, transform: Option<&Transform>, prefix: &str) -> Vec<Target> {
    let Some(transform) = transform else { return Vec::new() };
    let Some(topic_pattern) = &transform.topic_pattern else { return std::mem::take(remaining) };
    match Pattern::new(topic_pattern) {
        Ok(pattern) if !matches!(remaining[..], [Target::Patterns { .. }]) => {
            let applies = |target: &mut Target| match target {
                Target::Named(name) => pattern.matches(&format!("{prefix}.{name}")),
                Target::Patterns { .. } => false,
            };
            remaining.extract_if(.., applies).collect()
        }
        // Patterns cannot be split without the database, so both sections get them. A table that matches two
        // sections belongs to the first. An invalid predicate also goes into the file, whose parser reports it.
        _ => vec![Target::Patterns { topic_pattern: Some(topic_pattern.clone()) }],
    }
}

/// Applies `snapshot.include.collection.list`. A target with patterns becomes two sections.
fn split_by_snapshot(reader: &mut OptionReader<'_>, targets: Vec<Target>) -> Vec<(Target, Snapshot)> {
    let listed = reader.list(SNAPSHOT_LIST);
    let any_listed = listed.join("|");
    let Ok(pattern) = Pattern::case_insensitive(&any_listed) else {
        reader.refuse(
            SNAPSHOT_LIST,
            "is not a list of regular expressions",
            "Write each like public[.]orders.",
        );
        return targets.into_iter().map(|target| (target, Snapshot::Nothing)).collect();
    };
    let mut sections = Vec::new();
    for target in targets {
        match &target {
            _ if listed.is_empty() => sections.push((target, Snapshot::All)),
            Target::Named(name) if pattern.matches(name) => sections.push((target, Snapshot::All)),
            Target::Named(_) => sections.push((target, Snapshot::Nothing)),
            Target::Patterns { .. } => {
                sections.extend([
                    (target.clone(), Snapshot::Matching(any_listed.clone())),
                    (target, Snapshot::Nothing),
                ]);
            }
        }
    }
    sections
}

fn refuse_skipped_inserts(reader: &mut OptionReader<'_>) {
    let key = "skipped.operations";
    if reader.list(key).iter().any(|letter| letter.eq_ignore_ascii_case("c")) {
        reader.refuse(key, "skips inserts, which are an outbox's only events", "Remove c from it.");
    }
}

/// Returns a section with the keys that say which tables it is about.
fn start_section(
    target: &Target,
    snapshot: &Snapshot,
    lists: &TableLists,
    prefix: &TopicPrefix,
) -> SectionBuilder {
    let mut section = SectionBuilder::default();
    match target {
        Target::Named(name) => section.set_literal("table", name, &lists.key),
        Target::Patterns { topic_pattern } => {
            let narrowed = |pattern: &String| match snapshot {
                Snapshot::Matching(listed) => format!("(?=(?:{listed})$)(?:{pattern})"),
                Snapshot::All | Snapshot::Nothing => pattern.clone(),
            };
            section.set("tables", literals(lists.include.iter().map(narrowed)), &lists.key);
            if !lists.exclude.is_empty() {
                section.set("except", literals(&lists.exclude), &lists.key);
            }
            if let Some(pattern) = topic_pattern {
                section.set_literal("prefixed_name", pattern, "predicates");
            }
        }
    }
    section.set_literal("prefix", &prefix.value, &prefix.key);
    section
}

fn write_common_keys(
    reader: &mut OptionReader<'_>,
    section: &mut SectionBuilder,
    converters: &Converters,
    prefix: &TopicPrefix,
    kind: SectionKind,
) {
    converters.write_formats(reader, section, kind);
    write_context_headers(reader, section, &prefix.value);
}

/// Adds Debezium's `__debezium.context.*` headers, and turns off the position headers that it does not write.
fn write_context_headers(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, topic_prefix: &str) {
    let key = "extended.headers.enabled";
    if reader.flag(key).unwrap_or(!reader.is_before(V3_2)) {
        let mut headers = InlineTable::from_iter([
            ("__debezium.context.connectorLogicalName", literal(topic_prefix)),
            ("__debezium.context.taskId", literal("0")),
            ("__debezium.context.connectorName", literal("postgresql")),
        ]);
        if reader.release.is_none_or(|release| release >= V3_4 || release < V3_2) {
            headers.insert("__debezium.context.runId", literal(RUN_ID_PLACEHOLDER));
            reader.note_difference(
                "The header __debezium.context.runId is new for each process, and not for each start of a task.",
            );
        }
        section.set("fixed_headers", headers, key);
        if reader.release.is_none() {
            reader.note_difference(
                "Records have the headers __debezium.context.*, which Debezium adds since 3.2. \
                 To match an earlier release, give --debezium-version.",
            );
        }
    }
    section.set("position", false, key);
}

fn write_backfill(
    reader: &mut OptionReader<'_>,
    section: &mut SectionBuilder,
    snapshot: &Snapshot,
    kind: SectionKind,
) {
    let key = "snapshot.mode";
    let mode = reader.choice(key, &["initial", "no_data", "when_needed"]);
    if mode == "no_data" || matches!(snapshot, Snapshot::Nothing) {
        return section.set("backfill", false, key);
    }
    section.set_literal("backfill", "first-start", key);
    match kind {
        // Debezium's snapshot reads a table in its physical order.
        SectionKind::Outbox => section.set_literal("backfill_order", "ctid", key),
        SectionKind::Table => reader.note_difference(
            "A table's snapshot is read in key order while changes are published, \
             so a change of a row can come before its `r` record.",
        ),
    }
    if mode == "when_needed" {
        reader.warn(
            "\"snapshot.mode\" is when_needed. If the slot is lost, Outfall stops and waits for you to \
             recover it, because a new snapshot would repeat events.",
        );
    }
}
