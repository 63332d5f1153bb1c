//! Finds, adds and removes the items of arrays and objects in JSON text.
//!
//! A [`Json`] value borrows from the text that it was parsed from, so its address gives its place in that text.

use std::ops::Range;

use outfall_core::json::Json;

use super::change::replaced;

/// Calls `edit` with each object in the text, outer objects first, and collects the results.
pub fn edit_each_object(text: &str, edit: impl Fn(Json<'_>) -> Option<String>) -> Vec<String> {
    let mut results = Vec::new();
    let mut pending = Vec::from_iter(Json::parse(text.as_bytes()));
    while let Some(value) = pending.pop() {
        results.extend(edit(value));
        pending.extend(children(value).into_iter().rev());
    }
    results
}

/// The items of an array, or the values of an object's members.
fn children(value: Json<'_>) -> Vec<Json<'_>> {
    match value.members() {
        Ok(members) => members.into_iter().map(|(_, value)| value).collect(),
        Err(_) => value.items().unwrap_or_default(),
    }
}

pub fn member<'a>(object: Json<'a>, name: &str) -> Option<Json<'a>> {
    let (_, value) = object.members().ok()?.into_iter().find(|(key, _)| key == name)?;
    Some(value)
}

pub fn is_string(value: Json<'_>, wanted: &str) -> bool {
    value.text().is_ok_and(|text| text == wanted)
}

pub fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The place of `value` in `text`, from which it must have been parsed.
pub fn range_of(text: &str, value: Json<'_>) -> Range<usize> {
    let start = value.raw().as_ptr().addr() - text.as_ptr().addr();
    start..start + value.raw().len()
}

/// One item of an array, or one member of an object, with its key.
pub struct Item {
    range: Range<usize>,
    /// Where the item before it ends.
    previous_end: Option<usize>,
    /// Where the item after it starts.
    next_start: Option<usize>,
}

impl Item {
    /// `value` must be a child of `parent`.
    pub fn of(text: &str, parent: Json<'_>, value: Json<'_>) -> Item {
        let wanted = range_of(text, value);
        let ends = Vec::from_iter(children(parent).into_iter().map(|child| range_of(text, child).end));
        let start_after = |offset: usize| {
            let rest = text[offset..].trim_start_matches(|c: char| c == ',' || c.is_whitespace());
            text.len() - rest.len()
        };
        let previous_end = ends.iter().copied().rfind(|end| *end < wanted.end);
        let start = start_after(previous_end.unwrap_or(range_of(text, parent).start + 1));
        let next_start = ends.iter().any(|end| *end > wanted.end).then(|| start_after(wanted.end));
        Item { range: start..wanted.end, previous_end, next_start }
    }

    /// Returns the text with another item after this one, at the same indentation.
    pub fn followed_by(&self, text: &str, item: &str) -> String {
        let before = &text[..self.range.start];
        let indentation = &before[before.trim_end().len()..];
        let separator = if indentation.is_empty() { " " } else { indentation };
        replaced(text, self.range.end..self.range.end, &format!(",{separator}{item}"))
    }

    /// Returns the text without this item and its comma.
    pub fn removed(&self, text: &str) -> String {
        replaced(text, self.range_with_comma(), "")
    }

    /// Like [`Item::removed`], but can also give another value of the same text a new text.
    pub fn removed_with_change(&self, text: &str, change: Option<(Json<'_>, String)>) -> String {
        let Some((value, replacement)) = change else { return self.removed(text) };
        let changed = range_of(text, value);
        // The later edit comes first, so that the place of the earlier one stays the same.
        if changed.start < self.range.start {
            replaced(&self.removed(text), changed, &replacement)
        } else {
            self.removed(&replaced(text, changed, &replacement))
        }
    }

    fn range_with_comma(&self) -> Range<usize> {
        match (self.previous_end, self.next_start) {
            (_, Some(next_start)) => self.range.start..next_start,
            (Some(previous_end), None) => previous_end..self.range.end,
            (None, None) => self.range.clone(),
        }
    }
}
