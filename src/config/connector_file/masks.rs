//! Reads the keys `mask` and `debezium_mask` of a `[[table]]` section.

use outfall_core::capture::{DebeziumMask, HashAlgorithm, Mask, Pattern, SaltedHash};
use outfall_core::secret::Secret;

use super::source_keys::column_patterns;
use crate::config::section::{Field, Section};

const MAX_ASTERISKS: i32 = 100_000;

/// Returns each pattern with its mask. Outfall's own masks come first, and so win.
pub fn read_masks(table: &mut Section<'_>) -> Vec<(Pattern, Mask)> {
    let mut masks = Vec::new();
    for item in table.get("mask").iter().flat_map(Field::items) {
        masks.extend(read_entry(&item, read_own_mask).unwrap_or_default());
    }
    for item in table.get("debezium_mask").iter().flat_map(Field::items) {
        masks.extend(read_entry(&item, read_debezium_mask).unwrap_or_default());
    }
    masks
}

fn read_entry(
    item: &Field<'_>,
    read_mask: fn(&Field<'_>, &mut Section<'_>) -> Option<Mask>,
) -> Option<Vec<(Pattern, Mask)>> {
    let mut section = item.section()?;
    let columns = section.require("columns", "mask = [{ columns = ['zip'], truncate = 3 }]");
    let mask = read_mask(item, &mut section);
    section.finish();
    let mask = mask?;
    let columns = columns?;
    let patterns = column_patterns(&columns)?;
    if patterns.is_empty() {
        return columns.refuse("is empty", "List the columns to mask.");
    }
    Some(patterns.into_iter().map(|pattern| (pattern, mask.clone())).collect())
}

fn read_own_mask(item: &Field<'_>, entry: &mut Section<'_>) -> Option<Mask> {
    Some(match ["hash", "truncate", "replace"].map(|key| entry.get(key)) {
        [Some(salt), None, None] => Mask::Hash(Secret::new(salt.text()?)),
        [None, Some(length), None] => Mask::Truncate(length.count(i32::MAX)? as usize),
        [None, None, Some(text)] => Mask::Replace(text.scalar()?),
        _ => return item.refuse("must have exactly one of `hash`, `truncate` and `replace`", "Choose one."),
    })
}

fn read_debezium_mask(item: &Field<'_>, entry: &mut Section<'_>) -> Option<Mask> {
    let hash = |algorithm: Field<'_>, salt: Field<'_>, is_serialized| {
        let algorithm = algorithm.choice(&HashAlgorithm::NAMES)?;
        Some(DebeziumMask::Hash(SaltedHash { algorithm, salt: Secret::new(salt.scalar()?), is_serialized }))
    };
    let mask = match ["asterisks", "truncate", "hash_v1", "hash_v2", "salt"].map(|key| entry.get(key)) {
        // Debezium's way to publish an empty string is a mask of no characters.
        [Some(count), None, None, None, None] if count.scalar()? == "0" => DebeziumMask::Asterisks(0),
        [Some(count), None, None, None, None] => {
            DebeziumMask::Asterisks(count.count(MAX_ASTERISKS)? as usize)
        }
        [None, Some(length), None, None, None] => DebeziumMask::Truncate(length.count(i32::MAX)? as usize),
        [None, None, Some(algorithm), None, Some(salt)] => hash(algorithm, salt, true)?,
        [None, None, None, Some(algorithm), Some(salt)] => hash(algorithm, salt, false)?,
        _ => {
            let cause = "must have exactly one of `asterisks`, `truncate`, `hash_v1` and `hash_v2`";
            return item.refuse(cause, "Choose one. A hash also needs `salt`.");
        }
    };
    Some(Mask::Debezium(mask))
}
