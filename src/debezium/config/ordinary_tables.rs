//! Translates the options for ordinary tables, and those of `ExtractNewRecordState`, into
//! the keys of a `[[table]]` section.

use toml_edit::{Array, InlineTable};

use super::masks;
use super::older_spellings::{DELETE_HANDLING_MODE, DROP_TOMBSTONES};
use super::option_reader::OptionReader;
use super::options::{self, NULL_DIFFERENCE};
use super::release::V3_2;
use super::release_checks;
use super::toml_builder::{SectionBuilder, column, literal, literals, qualified_columns};
use super::transforms::Transform;

/// Each operation's letter in `skipped.operations`, and its name in a connector file.
const OPERATIONS: [(&str, &str); 4] = [("c", "insert"), ("u", "update"), ("d", "delete"), ("t", "truncate")];

const DIFFERENCES: [&str; 8] = [
    NULL_DIFFERENCE,
    "If a table's replica identity is an index that lacks the primary key, records are keyed by that index, \
     so that deletes have a key. Debezium keys them by the primary key.",
    "A table without a replica identity is not added to the publication, because its updates and deletes would then fail. \
     Outfall warns, and publishes it once it has one.",
    "A generated column is left out of a snapshot's rows, as it is left out of changes.",
    "In `source`, `version` is Outfall's, `snapshot` is true or false, and `sequence` starts with the \
     change's own commit.",
    "A transaction's changes get routing headers if it has called `outfall.set_baggage`.",
    "A migration that changes rows without WAL starts no resync, and a removed partition's rows stay in the topic, \
     as in Debezium. `outfall status` then shows the table as stale, and `outfall resync` repairs its topic.",
    "An excluded column stays excluded after it is renamed. Debezium would publish it.",
];

pub fn write(reader: &mut OptionReader<'_>, section: &mut SectionBuilder, unwrap: Option<&Transform>) {
    write_operations(reader, section);
    write_column_lists(reader, section);
    masks::write(reader, section);
    write_key_columns(reader, section);
    let key = "skip.messages.without.change";
    if reader.flag_or_default(key) {
        section.set_literal("unchanged_updates", "skip", key);
    }
    let key = "unavailable.value.placeholder";
    if let Some(placeholder) = reader.get(key) {
        section.set_literal("unavailable", &placeholder, key);
    }
    let mut has_tombstones = reader.flag_or_default("tombstones.on.delete");
    if let Some(unwrap) = unwrap {
        let delete_handling = read_delete_handling(reader, &unwrap.prefix);
        write_flat_format(reader, section, &unwrap.prefix, delete_handling.deletes);
        // A predicate that is not about the topic keeps tombstones away from the transform.
        has_tombstones &= delete_handling.keeps_tombstones
            || (unwrap.condition.is_some() && unwrap.topic_pattern().is_none());
    }
    section.set("tombstones", has_tombstones, "tombstones.on.delete");
    if !reader.flag_or_default("publish.via.partition.root") {
        section.set_literal("partitioned", "refuse", "publish.via.partition.root");
    }
    section.set_literal("if_not_ready", "wait", "table.include.list");
    section.set("metadata", false, "table.include.list");
    section.set_literal("on_migration", "ignore", "table.include.list");
    section.set_literal("removed_partitions", "keep", "table.include.list");
    if reader.choice("errors.tolerance", &["none", "all"]) == "all" {
        reader.warn(
            "\"errors.tolerance\" is all. A table's change that cannot be published is not dropped: \
             it stops the connector.",
        );
    }
    for difference in DIFFERENCES {
        reader.note_difference(difference);
    }
}

fn write_operations(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let key = "skipped.operations";
    let skipped: Vec<String> = if reader.is_set(key) {
        reader.list(key).iter().map(|letter| letter.to_ascii_lowercase()).collect()
    } else {
        options::default_value(key).into_iter().map(str::to_owned).collect()
    };
    let is_known = |item: &String| item == "none" || OPERATIONS.iter().any(|(letter, _)| item == letter);
    if !skipped.iter().all(is_known) {
        reader.refuse(key, "is not a list of operations", "Use some of c, u, d and t, or none.");
    }
    let published = OPERATIONS.iter().filter(|(letter, _)| !skipped.iter().any(|item| item == letter));
    section.set("operations", literals(published.map(|(_, name)| name)), key);
}

fn write_column_lists(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let mut has_list = false;
    for (file_key, name) in [("columns", "column.include.list"), ("except_columns", "column.exclude.list")] {
        let key = reader.key_in_use("", name);
        let patterns = reader.list(&key);
        if patterns.is_empty() {
            continue;
        }
        section.set(file_key, qualified_columns(&patterns), &key);
        has_list = true;
    }
    if has_list {
        section.set_literal("excluded_key", "keep", "column.exclude.list");
    }
}

/// Translates `message.key.columns`, which is written like `public.orders:region,number;public.users:email`.
fn write_key_columns(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    const PATTERN_CHARACTERS: [char; 6] = ['*', '(', '[', '|', '?', '\\'];
    let key = "message.key.columns";
    let mut rules = Array::new();
    for entry in reader.get(key).unwrap_or_default().split(';').filter(|entry| !entry.trim().is_empty()) {
        match entry.rsplit_once(':') {
            Some((tables, names)) if !names.contains(PATTERN_CHARACTERS) => {
                let columns = names.split(',').map(|name| column(name.trim())).collect();
                rules
                    .push(InlineTable::from_iter([("tables", literal(tables.trim())), ("columns", columns)]));
            }
            _ => reader.refuse(
                key,
                "has an entry that cannot be used",
                "Write each as table:column,column, with no pattern for a column.",
            ),
        }
    }
    if !rules.is_empty() {
        section.set("key", rules, key);
    }
}

/// What `ExtractNewRecordState` does with a delete.
struct DeleteHandling {
    /// The value of the key `deletes`.
    deletes: &'static str,
    /// Whether the tombstone that follows a delete is published too.
    keeps_tombstones: bool,
}

const DELETE_MODE: &str = "delete.tombstone.handling.mode";

fn read_delete_handling(reader: &mut OptionReader<'_>, prefix: &str) -> DeleteHandling {
    let key = format!("{prefix}{DELETE_MODE}");
    let older_mode_key = format!("{prefix}{DELETE_HANDLING_MODE}");
    let older_tombstones_key = format!("{prefix}{DROP_TOMBSTONES}");
    let by_older_options = DeleteHandling {
        deletes: match reader.choice(&older_mode_key, &["drop", "rewrite", "none"]) {
            "rewrite" => "mark",
            "none" => "null",
            _ => "drop",
        },
        keeps_tombstones: reader.flag(&older_tombstones_key) == Some(false),
    };
    if !reader.is_set(&key) {
        let is_like_newer_default = by_older_options.deletes == "null" && !by_older_options.keeps_tombstones;
        if reader.release.is_none() && !is_like_newer_default {
            let difference =
                "is not set, and what becomes of a delete then differs between Debezium 3.1 and 3.2";
            release_checks::require(reader, &key, difference);
        }
        let has_older_options = reader.is_set(&older_mode_key) || reader.is_set(&older_tombstones_key);
        if has_older_options || reader.is_before(V3_2) {
            return by_older_options;
        }
    }
    match reader
        .choice(&key, &["tombstone", "drop", "rewrite", "rewrite-with-tombstone", "delete-to-tombstone"])
    {
        "tombstone" => DeleteHandling { deletes: "null", keeps_tombstones: false },
        "delete-to-tombstone" => DeleteHandling { deletes: "tombstone", keeps_tombstones: false },
        "rewrite" => DeleteHandling { deletes: "mark", keeps_tombstones: false },
        "rewrite-with-tombstone" => DeleteHandling { deletes: "mark", keeps_tombstones: true },
        _ => DeleteHandling { deletes: "drop", keeps_tombstones: false },
    }
}

/// Translates `ExtractNewRecordState`, whose options start with `prefix`.
fn write_flat_format(
    reader: &mut OptionReader<'_>,
    section: &mut SectionBuilder,
    prefix: &str,
    deletes: &str,
) {
    section.set_literal("format", "flat", "transforms");
    section.set_literal("deletes", deletes, &format!("{prefix}{DELETE_MODE}"));
    write_added_fields(reader, section, "add_fields", &format!("{prefix}add.fields"));
    write_added_fields(reader, section, "add_headers", &format!("{prefix}add.headers"));

    // These three options have no effect.
    reader.flag(&format!("{prefix}replace.null.with.default"));
    reader.ignore(&format!("{prefix}drop.fields.from.key"));
    reader.ignore(&format!("{prefix}drop.fields.keep.schema.compatible"));
    for name in ["route.by.field", "drop.fields.header.name"] {
        let key = format!("{prefix}{name}");
        if reader.get(&key).is_some() {
            reader.refuse(
                &key,
                "would change the records, and is not supported",
                options::REMOVE_IF_UNNEEDED,
            );
        }
    }
}

/// Translates `add.fields` or `add.headers`, whose entries are `source.table` or `source.table:alias`.
fn write_added_fields(
    reader: &mut OptionReader<'_>,
    section: &mut SectionBuilder,
    file_key: &str,
    key: &str,
) {
    let prefix_key = format!("{key}.prefix");
    // An empty value turns the prefix off.
    let default_prefix = if reader.is_present(&prefix_key) { "" } else { "__" };
    let name_prefix = reader.get(&prefix_key).unwrap_or(default_prefix.into());
    let mut fields = InlineTable::new();
    for entry in reader.list(key) {
        let (path, alias) = match entry.split_once(':') {
            Some((path, alias)) => (path, alias.trim().to_owned()),
            None => (entry.as_str(), entry.replace('.', "_")),
        };
        if fields.insert(format!("{name_prefix}{alias}"), literal(path.trim())).is_some() {
            reader.refuse(
                key,
                "has two entries with the same name",
                "Remove one, or give it another :alias.",
            );
        }
    }
    if !fields.is_empty() {
        section.set(file_key, fields, key);
    }
}
