//! Which tables are captured, and what becomes of their old rows.

use outfall_core::capture::Pattern;

use super::chain::{self, Step};
use super::draft::{self, Draft};
use super::keys::Keys;
use super::{changes, converters, router};
use crate::config::layout::RUN_ID;

/// The include and exclude lists, as patterns over `schema.table`.
struct Lists {
    key: String,
    any_of: Vec<String>,
    none_of: Vec<String>,
}

pub fn write(keys: &mut Keys<'_>, draft: &mut Draft) {
    let prefix_key = keys.spelling(&["topic.prefix", "database.server.name"]);
    let prefix = keys.require(&prefix_key).unwrap_or_default();
    let (mut lists, chain) = (lists(keys), chain::read(keys));
    if chain.router.is_some() {
        lists.none_of.extend(heartbeat_table(keys));
    }
    let (outboxes, tables) = split(targets(&lists), chain.router.as_ref(), &prefix);
    let (flat, enveloped) = split(tables, chain.unwrap.as_ref(), &prefix);
    if outboxes.is_empty() && flat.is_empty() && enveloped.is_empty() {
        keys.refuse(&lists.key, "leaves no table to capture", "Name one there.");
    }
    if !outboxes.is_empty() && keys.list("skipped.operations").iter().any(|it| it.eq_ignore_ascii_case("c")) {
        keys.refuse(
            "skipped.operations",
            "skips inserts, which are all that an outbox has",
            "Remove c from it.",
        );
    }
    let sections = [
        (outboxes, chain.router.as_ref(), true),
        (flat, chain.unwrap.as_ref(), false),
        (enveloped, None, false),
    ];
    for (targets, step, is_outbox) in sections {
        for target in targets {
            draft.section(if is_outbox { "[[outbox]]" } else { "[[table]]" });
            target.write(draft, &lists);
            draft.text("prefix", &prefix, &prefix_key);
            match step.filter(|_| is_outbox) {
                Some(step) => router::write(keys, draft, &step.prefix),
                None => changes::write(keys, draft, step, chain.rename.as_ref()),
            }
            converters::write_formats(keys, draft);
            context_headers(keys, draft, &prefix);
            snapshot(keys, draft, is_outbox);
        }
    }
}

#[derive(Clone)]
enum TableMatch {
    Named(String),
    /// The lists, and a pattern for the topic too.
    Listed(Option<String>),
}

impl TableMatch {
    fn write(&self, draft: &mut Draft, lists: &Lists) {
        let list = |patterns: &[String]| draft::list(patterns.iter().map(|pattern| draft::literal(pattern)));
        match self {
            TableMatch::Named(name) => draft.text("table", name, &lists.key),
            TableMatch::Listed(topics) => {
                draft.set("tables", list(&lists.any_of), &lists.key);
                if !lists.none_of.is_empty() {
                    draft.set("except", list(&lists.none_of), &lists.key);
                }
                topics.iter().for_each(|pattern| draft.text("prefixed_name", pattern, "predicates"));
            }
        }
    }
}

fn lists(keys: &mut Keys<'_>) -> Lists {
    let mut read = |kind: &str, list: &str, old: &str| {
        let key = keys.spelling(&[format!("{kind}.{list}.list"), format!("{kind}.{old}")]);
        (keys.list(&key), key)
    };
    let ((mut any_of, key), (mut none_of, _)) =
        (read("table", "include", "whitelist"), read("table", "exclude", "blacklist"));
    let ((schemas, _), (other_schemas, _)) =
        (read("schema", "include", "whitelist"), read("schema", "exclude", "blacklist"));
    none_of.extend(other_schemas.iter().map(|schema| format!(r"(?:{schema})\..*")));
    none_of.extend((!schemas.is_empty()).then(|| format!(r"(?!(?:{})\.).*", schemas.join("|"))));
    any_of.extend(any_of.is_empty().then(|| ".*".to_owned()));
    Lists { key, any_of, none_of }
}

/// The table that is there only for the heartbeat's query, which would fail as an outbox. That query may
/// as well write to a real outbox, so the name must say so.
fn heartbeat_table(keys: &mut Keys<'_>) -> Option<String> {
    let query = keys.written("heartbeat.action.query").to_lowercase();
    let words = Vec::from_iter(
        query
            .split(|c: char| !c.is_alphanumeric() && c != '_' && c != '.' && c != '"')
            .filter(|word| !word.is_empty()),
    );
    let target = words.windows(2).find(|it| matches!(it[0], "into" | "update"))?[1];
    let name = target.rsplit('.').next()?.trim_matches('"');
    if !name.contains("heartbeat") || name.contains('"') {
        return None;
    }
    keys.warn(format!("the table {name}, which \"heartbeat.action.query\" writes to, is not captured."));
    Some(format!(r".*\.{name}"))
}

/// The name, if the pattern is plainly meant as one.
fn plain(pattern: &str) -> Option<String> {
    let name = pattern.trim_start_matches('^').trim_end_matches('$').replace("\\.", ".");
    let is_word =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    name.split_once('.').is_some_and(|(schema, table)| is_word(schema) && is_word(table)).then_some(name)
}

/// One for each section.
fn targets(lists: &Lists) -> Vec<TableMatch> {
    let none_of: Result<Vec<_>, _> =
        lists.none_of.iter().map(|pattern| Pattern::in_any_case(pattern)).collect();
    let names: Option<Vec<_>> = lists.any_of.iter().map(|pattern| plain(pattern)).collect();
    let (Some(mut names), Ok(none_of)) = (names, none_of) else { return vec![TableMatch::Listed(None)] };
    let mut seen = std::collections::BTreeSet::new();
    names.retain(|name| {
        seen.insert(name.to_lowercase()) && !none_of.iter().any(|pattern| pattern.matches(name))
    });
    names.into_iter().map(TableMatch::Named).collect()
}

/// Those that go through the step, and those that pass it by. Of two sections with patterns, the first has a table.
fn split(targets: Vec<TableMatch>, step: Option<&Step>, prefix: &str) -> (Vec<TableMatch>, Vec<TableMatch>) {
    let Some(step) = step else { return (Vec::new(), targets) };
    let Some(topics) = &step.topics else { return (targets, Vec::new()) };
    match (Pattern::new(topics), &targets[..]) {
        (Err(_), _) | (_, [TableMatch::Listed(_)]) => {
            (vec![TableMatch::Listed(Some(topics.clone()))], targets)
        }
        (Ok(topics), _) => targets.into_iter().partition(
            |target| matches!(target, TableMatch::Named(name) if topics.matches(&format!("{prefix}.{name}"))),
        ),
    }
}

fn context_headers(keys: &mut Keys<'_>, draft: &mut Draft, prefix: &str) {
    let key = "extended.headers.enabled";
    // A file in the spelling of 1.9 is from before these headers.
    if keys.flag(key, keys.has("topic.prefix")) {
        let headers = [
            ("connectorLogicalName", prefix),
            ("taskId", "0"),
            ("connectorName", "postgresql"),
            ("runId", RUN_ID),
        ];
        draft.set(
            "fixed_headers",
            draft::table(
                headers.map(|(name, value)| (format!("__debezium.context.{name}"), draft::literal(value))),
            ),
            key,
        );
        keys.differ("The header __debezium.context.runId is new for each process, and not for each start of a task. Debezium before 3.2 has no such headers: for that, remove `fixed_headers`.");
    }
    draft.set("position", false, key);
}

fn snapshot(keys: &mut Keys<'_>, draft: &mut Draft, is_outbox: bool) {
    let key = "snapshot.mode";
    match keys.choice(key, &["initial", "no_data", "never", "schema_only", "when_needed", "exported"]) {
        "no_data" | "never" | "schema_only" => draft.set("backfill", false, key),
        mode => {
            draft.text("backfill", "first-start", key);
            match is_outbox {
                true => draft.text("backfill_order", "ctid", key),
                false => keys.differ("A table's snapshot is read in key order while the stream flows, so a change of a row can come before its `r` record."),
            }
            if mode == "when_needed" {
                keys.warn("\"snapshot.mode\" is when_needed. Where the slot is lost, Outfall stops and asks, since a new snapshot would repeat events.".into());
            }
        }
    }
}
