//! The options for ordinary tables, and those of `ExtractNewRecordState`, as the keys of a `[[table]]`.

use outfall_core::event::Operation;
use outfall_core::text::quoted;

use super::chain::Step;
use super::draft::{self, Draft};
use super::keys::Keys;
use super::router;

pub fn write(keys: &mut Keys<'_>, draft: &mut Draft, unwrap: Option<&Step>, rename: Option<&Step>) {
    if let Some(Step { prefix, .. }) = rename {
        let [regex, replacement] = ["regex", "replacement"].map(|name| format!("{prefix}{name}"));
        if let Some((pattern, text)) = keys.require(&regex).zip(keys.require(&replacement))
            && let Some(parts) = router::parts(keys, &replacement, &text)
        {
            router::rewrite(draft, &pattern, &parts, &regex);
        }
    }
    operations(keys, draft);
    columns(keys, draft);
    let key = "unavailable.value.placeholder";
    keys.get(key).inspect(|text| draft.text("unavailable", text, key));
    let mut has_tombstones = keys.flag("tombstones.on.delete", true);
    if let Some(step) = unwrap {
        has_tombstones &= flat(keys, draft, &step.prefix);
    }
    draft.set("tombstones", has_tombstones, "tombstones.on.delete");
    if !keys.flag("publish.via.partition.root", false) {
        draft.text("partitioned", "refuse", "publish.via.partition.root");
    }
    draft.set("metadata", false, "table.include.list");
    if keys.choice("errors.tolerance", &["none", "all"]) == "all" {
        keys.warn("\"errors.tolerance\" is all. A table's change that cannot be published is not dropped: it stops the connector.".into());
    }
    keys.differ("A NULL stays null where its column has a DEFAULT. Debezium puts the default, or a zero, in its place.");
    keys.differ("A table whose replica identity is an index without its primary key is keyed by that index, so that its deletes have a key. Debezium keys it by the primary key.");
    keys.differ("A generated column is left out of a snapshot's rows too.");
    keys.differ("In `source`, `version` is Outfall's, `snapshot` is true or false, and `sequence` starts with the change's own commit.");
    keys.differ("A transaction's changes get routing headers where it has called `outfall.set_baggage`.");
    keys.differ("WAL messages of other programs are not copied to the topic <prefix>.message.");
}

fn operations(keys: &mut Keys<'_>, draft: &mut Draft) {
    let key = "skipped.operations";
    let skipped = if keys.has(key) { keys.list(key) } else { vec!["t".into()] };
    let is_skipped = |letter: &str| skipped.iter().any(|it| it.eq_ignore_ascii_case(letter));
    if skipped.iter().any(|it| !["c", "u", "d", "t", "none"].contains(&&*it.to_ascii_lowercase())) {
        keys.refuse(key, "is not a list of operations", "Use some of c, u, d and t, or none.");
    }
    let kept = Operation::NAMES.iter().zip(["c", "u", "d", "t"]).filter(|(_, letter)| !is_skipped(letter));
    draft.set("operations", draft::list(kept.map(|((name, _), _)| draft::literal(name))), key);
}

fn columns(keys: &mut Keys<'_>, draft: &mut Draft) {
    let mut has_lists = false;
    for (own, new, old) in
        [("columns", "include.list", "whitelist"), ("except_columns", "exclude.list", "blacklist")]
    {
        let key = keys.spelling(&[format!("column.{new}"), format!("column.{old}")]);
        if let patterns @ [_, ..] = &keys.list(&key)[..] {
            // Here a pattern must match schema.table.column, and never the column alone.
            draft.set(
                own,
                draft::list(patterns.iter().map(|it| draft::literal(&format!("(?=.*[.])(?:{it})")))),
                &key,
            );
            has_lists = true;
        }
    }
    if has_lists {
        draft.text("excluded_key", "keep", "column.exclude.list");
    }
    let (key, mut rules) = ("message.key.columns", Vec::new());
    for entry in keys.get(key).unwrap_or_default().split(';').filter(|entry| !entry.trim().is_empty()) {
        match entry.rsplit_once(':') {
            Some((tables, names)) if !names.contains(['*', '(', '[', '|', '?', '\\']) => {
                let names = draft::list(names.split(',').map(|name| draft::column(name.trim())));
                rules.push(draft::table([("tables", draft::literal(tables.trim())), ("columns", names)]));
            }
            _ => keys.refuse(
                key,
                "has an entry that cannot be used",
                "Write each as table:column,column, with no pattern for a column.",
            ),
        }
    }
    if !rules.is_empty() {
        draft.set("key", draft::list(rules), key);
    }
}

/// Returns whether a delete's tombstone stays.
fn flat(keys: &mut Keys<'_>, draft: &mut Draft, prefix: &str) -> bool {
    let key = |name: &str| format!("{prefix}{name}");
    let (mode, old) =
        (key("delete.tombstone.handling.mode"), [key("delete.handling.mode"), key("drop.tombstones")]);
    let by_old = (keys.choice(&old[0], &["drop", "rewrite", "none"]), !keys.flag(&old[1], true));
    // A file in the spelling of 1.9 is from before the newer option and its default.
    let is_old = !keys.has(&mode) && (old.iter().any(|key| keys.has(key)) || !keys.has("topic.prefix"));
    if is_old && old.iter().any(|key| keys.has(key)) {
        keys.warn(format!(
            "{} and {} count as in Debezium up to 3.1. Later ones ignore them: for that, remove them.",
            quoted(&old[0]),
            quoted(&old[1])
        ));
    }
    let (deletes, keeps_tombstones) = match keys
        .choice(&mode, &["tombstone", "drop", "rewrite", "rewrite-with-tombstone", "delete-to-tombstone"])
    {
        _ if is_old => by_old,
        "tombstone" => ("none", false),
        "delete-to-tombstone" => ("tombstone", false),
        "rewrite-with-tombstone" => ("rewrite", true),
        mode => (mode, false),
    };
    draft.text("format", "flat", "transforms");
    draft.text("deletes", &deletes.replace("rewrite", "mark").replace("none", "null"), &mode);
    for (own, name) in [("add_fields", "add.fields"), ("add_headers", "add.headers")] {
        let prefix_key = key(&format!("{name}.prefix"));
        let start = keys.get(&prefix_key).unwrap_or(if keys.is_set(&prefix_key) { "" } else { "__" }.into());
        let member = |entry: &String| {
            let (path, alias) = entry
                .split_once(':')
                .map_or((&**entry, entry.replace('.', "_")), |(path, alias)| (path, alias.trim().into()));
            (format!("{start}{alias}"), draft::literal(path.trim()))
        };
        if let entries @ [_, ..] = &keys.list(&key(name))[..] {
            draft.set(own, draft::table(entries.iter().map(member)), &key(name));
        }
    }
    keys.flag(&key("replace.null.with.default"), true);
    keys.spelling(&["drop.fields.from.key", "drop.fields.keep.schema.compatible"].map(key));
    for name in ["route.by.field", "drop.fields.header.name"] {
        if keys.get(&key(name)).is_some() {
            keys.refuse(
                &key(name),
                "would change the records, and is not supported",
                "Remove it, if the consumers can do without.",
            );
        }
    }
    keeps_tombstones
}
