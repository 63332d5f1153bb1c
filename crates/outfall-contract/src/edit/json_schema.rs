//! Edits a property of a JSON Schema.

use outfall_core::json::Json;

use super::change::Edit;
use super::json_text::{Item, is_string, member, string};

/// Returns `None` unless `schema` has the property.
pub fn edit(text: &str, schema: Json<'_>, name: &str, edit: Edit<'_>) -> Option<String> {
    let properties = member(schema, "properties")?;
    let property = member(properties, name)?;
    Some(match edit {
        Edit::AddCopy(new_name) => {
            let copy = format!("{}: {}", string(new_name), without_default(property));
            Item::of(text, properties, property).followed_by(text, &copy)
        }
        Edit::MakeOptionalFor(_) => {
            without_requirement(text, schema, name).unwrap_or_else(|| text.to_owned())
        }
        Edit::RemoveFor(new_name) => {
            let copy = member(properties, new_name);
            let new_copy =
                copy.zip(member(property, "default")).and_then(|(copy, it)| with_default(copy, it));
            Item::of(text, properties, property).removed_with_change(text, copy.zip(new_copy))
        }
    })
}

/// Returns `None` if the property has a default already, or is not an object.
fn with_default(property: Json<'_>, default: Json<'_>) -> Option<String> {
    if member(property, "default").is_some() {
        return None;
    }
    let text = property.raw();
    let new_member = format!("\"default\": {}", default.raw());
    Some(match property.members().ok()?.last() {
        Some((_, last)) => Item::of(text, property, *last).followed_by(text, &new_member),
        None => format!("{{{new_member}}}"),
    })
}

/// Some code generators fill in a `default`, and a reader could then not tell that the property was absent.
fn without_default(property: Json<'_>) -> String {
    let text = property.raw();
    match member(property, "default") {
        Some(default) => Item::of(text, property, default).removed(text),
        None => text.to_owned(),
    }
}

/// Returns `None` if the schema does not require the property.
fn without_requirement(text: &str, schema: Json<'_>, name: &str) -> Option<String> {
    let required = member(schema, "required")?;
    let names = required.items().ok()?;
    let entry = names.iter().find(|entry| is_string(**entry, name))?;
    // Draft 4 does not allow an empty list.
    let item =
        if names.len() == 1 { Item::of(text, schema, required) } else { Item::of(text, required, *entry) };
    Some(item.removed(text))
}
