//! The Outbox Event Router's options, as the keys of an `[[outbox]]`.

use super::draft::{self, Draft};
use super::keys::Keys;

const ANY_VALUE: &str = "(?<routedByValue>.*)";

/// `prefix` is what the router's options start with.
pub fn write(keys: &mut Keys<'_>, draft: &mut Draft, prefix: &str) {
    let key = |name: &str| format!("{prefix}{name}");
    topic(keys, draft, prefix);
    for (own, name) in [("id", "id"), ("key", "key"), ("payload", "payload"), ("timestamp", "timestamp")] {
        let mut key = key(&format!("table.field.event.{name}"));
        if own == "key" {
            key = keys.spelling(&[key, format!("{prefix}table.field.event.payload.id")]);
        }
        keys.get(&key).inspect(|column| draft.set(own, draft::column(column), &key));
    }
    keys.spelling(
        &["table.field.event.type", "tracing.operation.name", "tracing.with.context.field.only"].map(key),
    );
    ["type", "sequence"].iter().for_each(|own| draft.set(own, false, "transforms"));
    tracing(keys, draft, &key("tracing.span.context.field"));
    placements(keys, draft, prefix);
    expansion(keys, draft, prefix);
    if keys.flag(&key("route.tombstone.on.empty.payload"), false) {
        draft.set("tombstone_on_empty", true, &key("route.tombstone.on.empty.payload"));
    }
    let on_update = keys.spelling(&["table.op.invalid.behavior", "debezium.op.invalid.behavior"].map(key));
    if keys.choice(&on_update, &["warn", "error", "fatal"]) == "fatal" {
        draft.text("on_update", "stop", &on_update);
    }
    if keys.choice("errors.tolerance", &["none", "all"]) == "all" {
        draft.text("on_error", "dead-letter", "errors.tolerance");
        keys.warn("\"errors.tolerance\" is all. A bad row is not dropped: it is kept as a dead letter in Postgres, and holds its entity's later events.".into());
    }
    keys.differ("A NULL stays null where its column has a DEFAULT. Debezium puts the default, or a zero, in its place.");
    keys.differ("A row whose primary key is updated is not published again.");
    keys.differ("Keys stay on the partitions that a topic has now, until `outfall repartition`. Records without a key are spread evenly.");
    keys.differ("WAL messages of other programs are not copied to the topic <prefix>.message.");
}

fn topic(keys: &mut Keys<'_>, draft: &mut Draft, prefix: &str) {
    let [by, regex, replacement] =
        ["by.field", "topic.regex", "topic.replacement"].map(|name| format!("{prefix}route.{name}"));
    let column = keys.get(&by).unwrap_or("aggregatetype".into());
    let pattern = keys.get(&regex).unwrap_or(ANY_VALUE.into());
    let text = keys.get(&replacement).unwrap_or("outbox.event.${routedByValue}".into());
    let is_whole = |group: &str| {
        matches!(
            (&*pattern, group),
            (ANY_VALUE, "routedByValue") | (ANY_VALUE | "(.*)", "0" | "1") | (".*", "0")
        )
    };
    let Some(parts) = parts(keys, &replacement, &text) else { return };
    if is_whole("0") && parts.iter().filter_map(|(_, group)| group.as_deref()).all(is_whole) {
        draft.text("topic", &render(&parts, |_| &column), &replacement);
    } else {
        draft.text("topic", &format!("{{{column}}}"), &by);
        rewrite(draft, &pattern, &parts, &regex);
    }
}

/// Pieces of text, each with the group that follows it.
type Parts = Vec<(String, Option<String>)>;

pub fn rewrite(draft: &mut Draft, pattern: &str, parts: &Parts, key: &str) {
    let to = render(parts, |group| group);
    draft.set(
        "topic_rewrite",
        draft::table([("pattern", draft::literal(pattern)), ("to", draft::literal(&to))]),
        key,
    );
}

fn render<'a>(parts: &'a Parts, name: impl Fn(&'a str) -> &'a str) -> String {
    let placeholder = |group: &'a Option<String>| {
        group.as_ref().map_or(String::new(), |group| format!("{{{}}}", name(group)))
    };
    parts.iter().map(|(text, group)| text.clone() + &placeholder(group)).collect()
}

pub fn parts(keys: &mut Keys<'_>, key: &str, replacement: &str) -> Option<Parts> {
    read_replacement(replacement).or_else(|| {
        keys.refuse(key, "is not a replacement", "Write a group as ${name} or $1.");
        None
    })
}

/// In Java's syntax.
fn read_replacement(replacement: &str) -> Option<Parts> {
    let (mut parts, mut text, mut characters) = (Vec::new(), String::new(), replacement.chars());
    while let Some(c) = characters.next() {
        match c {
            '\\' => text.push(characters.next().filter(|c| *c != '{')?),
            '{' => return None,
            '$' => {
                let group = match characters.next()? {
                    '{' if characters.as_str().contains('}') => {
                        characters.by_ref().take_while(|c| *c != '}').collect()
                    }
                    digit @ '0'..='9' => digit.to_string(),
                    _ => return None,
                };
                parts.push((std::mem::take(&mut text), Some(group)));
            }
            c => text.push(c),
        }
    }
    parts.push((text, None));
    Some(parts)
}

fn tracing(keys: &mut Keys<'_>, draft: &mut Draft, key: &str) {
    match keys.get(key) {
        Some(column) => {
            draft.set("metadata", draft::column(&column), key);
            draft.text("metadata_format", "properties", key);
            keys.differ("Trace headers pass as the row has them, after the other headers, with no span of Outfall's own. A routing key in their baggage gets its header.");
        }
        None => draft.set("metadata", false, key),
    }
}

fn placements(keys: &mut Keys<'_>, draft: &mut Draft, prefix: &str) {
    let key = format!("{prefix}table.fields.additional.placement");
    let (mut headers, mut envelope, mut partition) = (Vec::new(), Vec::new(), None);
    for entry in keys.list(&key) {
        let (column, place, alias) = match Vec::from_iter(entry.split(':').map(str::trim))[..] {
            [column, place] => (column, place, column),
            [column, place, alias] => (column, place, alias),
            _ => ("", "", ""),
        };
        match &*place.to_ascii_lowercase() {
            "header" => headers.push(draft::table([(alias, draft::column(column))])),
            "envelope" if envelope.iter().all(|(known, _)| known != alias) => {
                envelope.push((alias.to_owned(), draft::column(column)))
            }
            "partition" => partition = Some(draft::column(column)),
            _ => keys.refuse(
                &key,
                "has an entry that cannot be used",
                "Write each as column:header, column:envelope or column:partition, with an optional :alias.",
            ),
        }
    }
    partition.inspect(|column| draft.set("partition", column, &key));
    if !headers.is_empty() {
        draft.set("headers", draft::list(headers), &key);
    }
    let version_key = format!("{prefix}table.field.event.schema.version");
    let version = keys.get(&version_key);
    if !envelope.is_empty() {
        draft.set("envelope", draft::table(envelope), &key);
        let by = format!("{prefix}route.by.field");
        draft.set("envelope_name", draft::column(&keys.get(&by).unwrap_or("aggregatetype".into())), &by);
        version.inspect(|column| draft.set("envelope_version", draft::column(column), &version_key));
        keys.differ(
            "An envelope's schema is named after each row's own route. Debezium keeps the first that it saw.",
        );
    }
    let [new, old] = ["table.field.additional.missing", "table.fields.additional.error.on.missing"]
        .map(|name| format!("{prefix}{name}"));
    if (keys.choice(&new, &["error", "ignore"]) == "ignore") | !keys.flag(&old, true) {
        draft.text("missing_columns", "ignore", &new);
        for list in ["column.include.list", "column.exclude.list", "column.whitelist", "column.blacklist"] {
            if keys.has(list) {
                keys.refuse(
                    list,
                    "is set, and the router ignores missing columns",
                    "Take the columns that it leaves out from the placements, and remove it.",
                );
            }
        }
    }
}

fn expansion(keys: &mut Keys<'_>, draft: &mut Draft, prefix: &str) {
    let key = format!("{prefix}table.expand.json.payload");
    let mut keeps = |name: &str, choice| {
        draft::literal(
            if keys.choice(&format!("{prefix}table.json.payload.{name}.behavior"), &["ignore", choice])
                == choice
            {
                "keep"
            } else {
                "drop"
            },
        )
    };
    let members = [
        ("nulls", keeps("null", "optional_bytes")),
        ("empty_arrays", keeps("empty.array", "optional_string")),
    ];
    keys.choice(&format!("{prefix}field.name.adjustment.mode"), &["none"]);
    if keys.flag(&key, false) {
        draft.set("expand", draft::table(members), &key);
        keys.differ("Expansion keeps the digits that Debezium rounds away, and the nested members that it drops from an array's objects. Where those objects differ in shape, their members come in the order of first sight.");
    }
}
