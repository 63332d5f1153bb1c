//! Reads Debezium's lists of tables, and splits them by topic.

use std::collections::BTreeSet;

use outfall_core::capture::Pattern;

use super::option_reader::OptionReader;

/// The include and exclude lists for tables and schemas, as patterns over `schema.table`.
pub struct TableLists {
    /// The key of `table.include.list`, in the spelling that the config uses.
    pub key: String,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

/// The tables of one section.
#[derive(Clone)]
pub enum Target {
    /// One table, as `schema.table`.
    Named(String),
    /// Every table that the lists select, and whose Debezium topic matches `topic_pattern` if there is one.
    Patterns { topic_pattern: Option<String> },
}

pub fn read_table_lists(reader: &mut OptionReader<'_>) -> TableLists {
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

/// Returns one target for each table if the include list has only plain names, or else one target for all.
pub fn targets(lists: &TableLists) -> Vec<Target> {
    if lists.exclude.iter().any(|pattern| pattern == ".*") {
        return Vec::new();
    }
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

/// Removes the targets whose topics match from `remaining`, and returns them. Without a pattern, all topics match.
pub fn take_matching(
    remaining: &mut Vec<Target>,
    topic_pattern: Option<String>,
    prefix: &str,
) -> Vec<Target> {
    let Some(topic_pattern) = &topic_pattern else { return std::mem::take(remaining) };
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
