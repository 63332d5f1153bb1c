//! Edits a field of an Avro record.

use outfall_core::json::Json;

use super::change::{Edit, replaced};
use super::json_text::{Item, is_string, member, range_of, string};

/// Returns `None` unless `record` is a record that has the field.
pub fn edit(text: &str, record: Json<'_>, name: &str, edit: Edit<'_>) -> Option<String> {
    let fields = member(record, "fields")?;
    let find = |name: &str| {
        let mut fields = fields.items().ok()?.into_iter();
        fields.find(|field| member(*field, "name").is_some_and(|found| is_string(found, name)))
    };
    let field = find(name)?;
    let field_type = member(field, "type")?;
    Some(match edit {
        Edit::AddCopy(new_name) => {
            // An alias would make a reader of the copy look for its value under another name.
            let copy = optional_field(field, new_name, &nullable(field_type, by_reference), &["aliases"]);
            Item::of(text, fields, field).followed_by(text, &copy)
        }
        Edit::MakeOptional => {
            let optional = optional_field(field, name, &nullable(field_type, as_written), &[]);
            replaced(text, range_of(text, field), &optional)
        }
        Edit::RemoveFor(new_name) => {
            let without_field = Item::of(text, fields, field).removed(text);
            let copy_type = find(new_name).and_then(|copy| member(copy, "type")).map(|it| range_of(text, it));
            match copy_type.filter(|range| range.start > range_of(text, field).end) {
                // The copy refers to the types that the field defines, so their definitions move to the copy.
                Some(range) if defines_type(field_type) => {
                    let shift = text.len() - without_field.len();
                    let range = range.start - shift..range.end - shift;
                    replaced(&without_field, range, &nullable(field_type, as_written))
                }
                _ => without_field,
            }
        }
    })
}

/// Writes a field whose default is null. It has the other attributes of `original`, except for `left_out`.
fn optional_field(original: Json<'_>, name: &str, field_type: &str, left_out: &[&str]) -> String {
    let mut text = format!(r#"{{"name": {}, "type": {field_type}, "default": null"#, string(name));
    for (key, value) in original.members().unwrap_or_default() {
        if !["name", "type", "default"].contains(&&*key) && !left_out.contains(&&*key) {
            text += &format!(", {}: {}", string(&key), value.raw());
        }
    }
    text + "}"
}

/// Writes a union of null and the type's other branches. Null comes first, as a default of null requires.
fn nullable(field_type: Json<'_>, write_branch: fn(Json<'_>) -> String) -> String {
    let branches = field_type.items().unwrap_or_else(|_| vec![field_type]);
    let others = branches.into_iter().filter(|branch| !is_string(*branch, "null")).map(write_branch);
    format!("[{}]", Vec::from_iter(std::iter::once(string("null")).chain(others)).join(", "))
}

fn as_written(avro_type: Json<'_>) -> String {
    avro_type.raw().to_owned()
}

/// Writes the type with a name in place of each definition, because a schema may define a name only once.
fn by_reference(avro_type: Json<'_>) -> String {
    if let Some(name) = defined_name(avro_type) {
        return string(&name);
    }
    let mut text = as_written(avro_type);
    for inner in inner_types(avro_type).into_iter().rev() {
        text.replace_range(range_of(avro_type.raw(), inner), &by_reference(inner));
    }
    text
}

fn defines_type(avro_type: Json<'_>) -> bool {
    defined_name(avro_type).is_some() || inner_types(avro_type).into_iter().any(defines_type)
}

/// The branches of a union, the items of an array, or the values of a map.
fn inner_types(avro_type: Json<'_>) -> Vec<Json<'_>> {
    let element = member(avro_type, "items").or_else(|| member(avro_type, "values"));
    avro_type.items().unwrap_or_else(|_| Vec::from_iter(element))
}

/// If the type defines a record, an enum or a `fixed`, the name by which a neighbouring field refers to it.
fn defined_name(avro_type: Json<'_>) -> Option<String> {
    let attribute = |key: &str| member(avro_type, key)?.text().ok();
    if !["record", "error", "enum", "fixed"].contains(&&*attribute("type")?) {
        return None;
    }
    let name = attribute("name")?;
    match attribute("namespace") {
        Some(namespace) if !namespace.is_empty() && !name.contains('.') => {
            Some(format!("{namespace}.{name}"))
        }
        _ => Some(name.into_owned()),
    }
}
