//! Translates `column.truncate.to.N.chars`, `column.mask.with.N.chars` and `column.mask.hash[.v2].ALGORITHM.with.salt.SALT`
//! into the key `debezium_mask` of a `[[table]]` section.

use outfall_core::capture::{HashAlgorithm, Pattern};
use toml_edit::{Array, InlineTable};

use super::option_reader::OptionReader;
use super::toml_builder::{SectionBuilder, literal, qualified_columns};

const STARTS: [&str; 2] = ["column.truncate.", "column.mask."];

/// Returns the keys of the masks that list any column, in the order in which Debezium tries them on a column.
fn keys(reader: &OptionReader<'_>) -> Vec<String> {
    let keys_under =
        |start: &'static str| reader.names_under(start).into_iter().map(move |rest| format!("{start}{rest}"));
    let mut keys = Vec::from_iter(STARTS.into_iter().flat_map(keys_under).filter(|key| reader.is_set(key)));
    keys.sort_by_key(|key| (key.starts_with("column.mask.hash."), key.starts_with("column.mask.hash.v2.")));
    keys
}

pub fn write(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let keys = keys(reader);
    let mut masks = Array::new();
    let mut salts = 0;
    for key in &keys {
        let Some(mut mask) = method(reader, key, &mut salts) else {
            let fix = "Write it like column.mask.with.8.chars, column.truncate.to.8.chars or \
                       column.mask.hash.v2.SHA-256.with.salt.SALT. The algorithms are MD5, SHA-1 and those of SHA-2.";
            reader.refuse(key, "is not a mask that Outfall has", fix);
            continue;
        };
        let patterns = reader.list(key);
        if patterns.iter().any(|pattern| Pattern::case_insensitive(pattern).is_err()) {
            reader.refuse(
                key,
                "is not a list of regular expressions",
                "Write each like public[.]users[.]email.",
            );
        }
        mask.insert("columns", qualified_columns(&patterns));
        masks.push(mask);
    }
    if let Some(first_key) = keys.first() {
        section.set("debezium_mask", masks, first_key);
        reader.note_difference(
            "A masked column stays masked after it is renamed, and a large value that an update did not change stays the \
             placeholder. As in Debezium, a mask leaves the record's key alone, and has no effect on most types but text.",
        );
    }
}

/// Returns the keys of an entry that say how it masks. `salts` counts the salts so far, which each get their own variable.
fn method(reader: &OptionReader<'_>, key: &str, salts: &mut usize) -> Option<InlineTable> {
    for (start, file_key) in [("column.truncate.to.", "truncate"), ("column.mask.with.", "asterisks")] {
        if let Some(rest) = key.strip_prefix(start) {
            let length: u32 = rest.strip_suffix(".chars")?.parse().ok()?;
            let is_legal = length > 0 || file_key == "asterisks";
            return is_legal.then(|| InlineTable::from_iter([(file_key, i64::from(length))]));
        }
    }
    let (algorithm, salt) = key.strip_prefix("column.mask.hash.")?.split_once(".with.salt.")?;
    let (file_key, algorithm) =
        algorithm.strip_prefix("v2.").map_or(("hash_v1", algorithm), |name| ("hash_v2", name));
    // Java takes each name without its hyphen too.
    let is_meant = |name: &&str| name.replace('-', "").eq_ignore_ascii_case(&algorithm.replace('-', ""));
    let name = HashAlgorithm::NAMES.into_iter().map(|(name, _)| name).find(is_meant)?;
    *salts += 1;
    let salt = reader.secret_for_file(salt, &format!("MASK_SALT_{salts}"));
    Some(InlineTable::from_iter([(file_key, literal(name)), ("salt", salt.into())]))
}

/// Refuses each mask that may apply to an outbox, which would be published without it. `outbox` is `schema.table`, or
/// `None` if patterns select the outboxes.
pub fn refuse_for_outbox(reader: &mut OptionReader<'_>, outbox: Option<&str>) {
    for key in keys(reader) {
        let is_for_another_table = |pattern: &String| {
            let name = pattern.replace("\\.", ".");
            let parts = Vec::from_iter(name.splitn(3, '.'));
            let [schema, table, columns] = parts[..] else { return false };
            let is_word =
                |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
            // In `public.out.*`, the last dot is part of `.*`. And `|` could start another whole name.
            let ends_the_table = !columns.starts_with(['*', '+', '?', '{']) && !columns.contains('|');
            // A dot matches any character, so `public.order..*` also matches the columns of `public.order_outbox`.
            let start = format!("{schema}.{table}").to_lowercase();
            let is_other = |outbox: &str| match outbox.to_lowercase().strip_prefix(&start) {
                Some(rest) => !rest.is_empty() && is_word(columns),
                None => true,
            };
            is_word(schema) && is_word(table) && ends_the_table && outbox.is_some_and(is_other)
        };
        if !reader.list(&key).iter().all(is_for_another_table) {
            let fix = "Name each outbox in the table list, and each masked column as schema.table.column. \
                       If the column is an outbox's, have the application write the masked value.";
            reader.refuse(&key, "may apply to an outbox, whose columns Outfall cannot mask", fix);
        }
    }
}
