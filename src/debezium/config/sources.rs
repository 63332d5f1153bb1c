//! Decides which `[[outbox]]` and `[[table]]` sections a config becomes, and writes the keys common to both.
//!
//! Debezium has one list of tables, and predicates say which transform applies to which table. A connector
//! file has a section for each way of publishing. So the tables are split into outboxes, tables that are
//! unwrapped, and tables that keep Debezium's envelope.

use super::common_keys::CommonKeys;
use super::name_adjustment::SectionKind;
use super::option_reader::OptionReader;
use super::snapshots::{Snapshot, Snapshots};
use super::targets::{TableLists, Target, read_table_lists, take_matching, targets};
use super::toml_builder::{SectionBuilder, literals};
use super::transforms::{self, Role, Transform, Transforms};
use super::{before_router, masks, messages, ordinary_tables, outbox_router};

const SIGNAL_TABLE: &str = "signal.data.collection";

pub fn add_sections(
    reader: &mut OptionReader<'_>,
    common: &CommonKeys<'_>,
    chain: &Transforms,
    file: &mut SectionBuilder,
) {
    let prefix = &common.prefix;
    let mut lists = read_table_lists(reader);
    let signal_tables = Vec::from_iter(reader.list(SIGNAL_TABLE).iter().map(|name| name.replace('"', "")));
    lists.exclude.extend(signal_tables.iter().map(|name| fancy_regex::escape(name).into_owned()));
    let routing = chain.split_at(Role::OutboxRouter);
    if routing.is_some() {
        lists.exclude.extend(heartbeat_table_pattern(reader));
    }

    let mut remaining = targets(&lists);
    let mut take = |pattern: Option<Option<String>>| {
        pattern.map(|pattern| take_matching(&mut remaining, pattern, prefix))
    };
    let outboxes = take(routing.map(|(before, router, _)| before_router::routed_topics(before, router)))
        .unwrap_or_default();
    let unwrap = chain.find(Role::Unwrap);
    let unwrapped = take(unwrap.map(Transform::topic_pattern)).unwrap_or_default();
    if routing.is_some_and(|(_, router, _)| router.condition.is_none()) {
        // A filter before the router drops whatever is left.
        remaining.clear();
    }
    let messages = messages::section(reader, common, chain);
    if outboxes.is_empty() && unwrapped.is_empty() && remaining.is_empty() && messages.is_none() {
        reader.refuse(&lists.key, "leaves no table to capture", "Name one there.");
    }
    if !outboxes.is_empty() {
        refuse_skipped_inserts(reader);
    }
    let snapshots = Snapshots::read(reader);

    let mut outbox_sections = Vec::new();
    for (target, snapshot) in snapshots.split(outboxes, prefix) {
        let Some(routing) = routing else { break };
        let name = if let Target::Named(name) = &target { Some(name.as_str()) } else { None };
        masks::refuse_for_outbox(reader, name);
        let mut section = start_section(&target, &snapshot, &lists, common);
        let topic = name.map(|name| format!("{prefix}.{name}"));
        outbox_router::write_section(
            reader,
            &mut section,
            common,
            routing,
            (topic.as_deref(), common.context_headers.clone()),
        );
        snapshots.write(reader, &mut section, &snapshot, SectionKind::Outbox);
        outbox_sections.push(section);
    }
    file.add_sections("outbox", outbox_sections);

    let mut table_sections = Vec::new();
    for (targets, unwrap) in [(unwrapped, unwrap), (remaining, None)] {
        for (target, snapshot) in snapshots.split(targets, prefix) {
            let mut section = start_section(&target, &snapshot, &lists, common);
            ordinary_tables::write(reader, &mut section, unwrap);
            transforms::write(&mut section, &chain.0, unwrap.is_some());
            common.write(reader, &mut section, SectionKind::Table, &common.context_headers);
            snapshots.write(reader, &mut section, &snapshot, SectionKind::Table);
            table_sections.push(section);
        }
    }
    let has_tables = !table_sections.is_empty();
    table_sections.extend(signal_tables.iter().filter_map(|name| signal_section(reader, name, has_tables)));
    file.add_sections("table", table_sections);
    file.add_sections("messages", Vec::from_iter(messages));
}

/// Returns the section for a table in which users leave signals, unless they can have no effect.
fn signal_section(reader: &mut OptionReader<'_>, name: &str, has_tables: bool) -> Option<SectionBuilder> {
    if name.split('.').count() > 2 {
        reader.warn("\"signal.data.collection\" has no effect. For Postgres, it must be schema.table, without the database.");
        return None;
    }
    let channels = reader.get("signal.enabled.channels").unwrap_or("source".into()).to_lowercase();
    if channels != "source" {
        reader.warn("of \"signal.enabled.channels\", only source has an effect.");
    }
    if !has_tables || !channels.contains("source") {
        reader
            .warn("the table in \"signal.data.collection\" is not captured, and its signals have no effect.");
        return None;
    }
    reader.note_difference(
        "The signal table is not captured. Of its signals, only execute-snapshot and stop-snapshot have an effect, and only on \
         ordinary tables.",
    );
    let mut section = SectionBuilder::default();
    section.set_literal("table", name, SIGNAL_TABLE);
    section.set("signals", true, SIGNAL_TABLE);
    section.set("operations", literals(["insert"]), SIGNAL_TABLE);
    section.set_literal("if_not_ready", "wait", SIGNAL_TABLE);
    Some(section)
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
    common: &CommonKeys<'_>,
) -> SectionBuilder {
    let mut section = SectionBuilder::default();
    match target {
        Target::Named(name) => section.set_literal("table", name, &lists.key),
        Target::Patterns { topic_pattern } => {
            let narrowed = |pattern: &String| match snapshot.table_pattern() {
                Some(listed) => format!("(?=(?:{listed})$)(?:{pattern})"),
                None => pattern.clone(),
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
    common.write_prefix(&mut section, "prefix");
    section
}
