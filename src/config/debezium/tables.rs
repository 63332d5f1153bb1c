//! Which tables are captured, and what becomes of their old rows.

use super::chain::{self, Step};
use super::draft::{self, Draft};
use super::keys::Keys;
use super::{converters, router};
use crate::capture::Pattern;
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
    let (lists, chain) = (lists(keys), chain::read(keys));
    let Some(step) = chain.router else {
        return keys.refuse(
            "transforms",
            "does not name the Outbox Event Router",
            "Add io.debezium.transforms.outbox.EventRouter.",
        );
    };
    if keys.list("skipped.operations").iter().any(|operation| operation.eq_ignore_ascii_case("c")) {
        keys.refuse(
            "skipped.operations",
            "skips inserts, which are all that an outbox has",
            "Remove c from it.",
        );
    }
    let targets = targets(keys, &lists, &prefix, &step);
    if targets.is_empty() {
        keys.refuse(&lists.key, "leaves no table for the Outbox Event Router", "Name the outbox there.");
    }
    for target in targets {
        draft.section("[[outbox]]");
        target.iter().for_each(|(key, value)| draft.set(key, value, &lists.key));
        draft.text("prefix", &prefix, &prefix_key);
        router::write(keys, draft, &step.prefix);
        converters::write_formats(keys, draft);
        context_headers(keys, draft, &prefix);
        snapshot(keys, draft);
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
    // Outfall does not run the heartbeat's query, so its table stays quiet.
    let query = keys.written("heartbeat.action.query").to_lowercase();
    let words = Vec::from_iter(
        query.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()),
    );
    let table = words
        .windows(3)
        .find(|it| matches!(it[0], "into" | "update"))
        .map(|it| format!(r"{0}\.{1}|.*\.{0}", it[1], it[2]));
    none_of.extend(table);
    Lists { key, any_of, none_of }
}

/// The name, if the pattern is plainly meant as one.
fn plain(pattern: &str) -> Option<String> {
    let name = pattern.trim_start_matches('^').trim_end_matches('$').replace("\\.", ".");
    let is_word =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    name.split_once('.').is_some_and(|(schema, table)| is_word(schema) && is_word(table)).then_some(name)
}

/// For each section, the keys that name its tables.
fn targets(
    keys: &mut Keys<'_>,
    lists: &Lists,
    prefix: &str,
    step: &Step,
) -> Vec<Vec<(&'static str, String)>> {
    let none_of: Result<Vec<_>, _> =
        lists.none_of.iter().map(|pattern| Pattern::in_any_case(pattern)).collect();
    let names: Option<Vec<_>> = lists.any_of.iter().map(|pattern| plain(pattern)).collect();
    let (Some(mut names), Ok(none_of), Ok(topics)) =
        (names, none_of, step.topics.as_deref().map(Pattern::new).transpose())
    else {
        let list = |patterns: &[String]| draft::list(patterns.iter().map(|pattern| draft::literal(pattern)));
        let except = (!lists.none_of.is_empty()).then(|| ("except", list(&lists.none_of)));
        let prefixed = step.topics.as_ref().map(|pattern| ("prefixed_name", draft::literal(pattern)));
        return vec![[("tables", list(&lists.any_of))].into_iter().chain(except).chain(prefixed).collect()];
    };
    let mut seen = std::collections::BTreeSet::new();
    names.retain(|name| {
        seen.insert(name.to_lowercase()) && !none_of.iter().any(|pattern| pattern.matches(name))
    });
    if names
        .iter()
        .any(|name| topics.as_ref().is_some_and(|topics| !topics.matches(&format!("{prefix}.{name}"))))
    {
        keys.refuse(
            &lists.key,
            "names a table that does not go through the Outbox Event Router",
            "Remove it.",
        );
    }
    names.iter().map(|name| vec![("table", draft::literal(name))]).collect()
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

fn snapshot(keys: &mut Keys<'_>, draft: &mut Draft) {
    let key = "snapshot.mode";
    match keys.choice(key, &["initial", "no_data", "never", "schema_only", "when_needed", "exported"]) {
        "no_data" | "never" | "schema_only" => draft.set("backfill", false, key),
        mode => {
            draft.text("backfill", "first-start", key);
            draft.text("backfill_order", "ctid", key);
            if mode == "when_needed" {
                keys.warn("\"snapshot.mode\" is when_needed. Where the slot is lost, Outfall stops and asks, since a new snapshot would repeat events.".into());
            }
        }
    }
}
