//! Edits a field of an Avro record.

use outfall_core::json::Json;

use super::change::{Edit, replaced};
use super::json_text::{Item, is_string, member, range_of, string};
use crate::model::MOVED_DEFAULT;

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
            let copy =
                write_field(field, new_name, &nullable(field_type, by_reference), "null", &["aliases"]);
            Item::of(text, fields, field).followed_by(text, &copy)
        }
        Edit::MakeOptionalFor(new_name) => {
            let mut default = "null".to_owned();
            if let Some(value) = member(field, "default").filter(|value| !value.is_null()) {
                default += &format!(
                    r#", "{MOVED_DEFAULT}": {{"to": {}, "value": {}}}"#,
                    string(new_name),
                    value.raw()
                );
            }
            let optional = write_field(field, name, &nullable(field_type, as_written), &default, &[]);
            replaced(text, range_of(text, field), &optional)
        }
        Edit::RemoveFor(new_name) => {
            let copy = find(new_name)?;
            let copy_type = member(copy, "type")?;
            // A later copy refers to the types that the field defines, so their definitions move to the copy.
            let takes_definitions =
                defines_type(field_type) && range_of(text, copy).start > range_of(text, field).start;
            let change = match member(field, MOVED_DEFAULT).and_then(|moved| member(moved, "value")) {
                Some(default) => {
                    // A default must be of the union's first branch, so null comes last.
                    let branches =
                        other_branches(if takes_definitions { field_type } else { copy_type }, as_written);
                    Some((
                        copy,
                        write_field(copy, new_name, &format!(r#"[{branches}, "null"]"#), default.raw(), &[]),
                    ))
                }
                None => takes_definitions.then(|| (copy_type, nullable(field_type, as_written))),
            };
            Item::of(text, fields, field).removed_with_change(text, change)
        }
    })
}

/// Writes a field that has the other attributes of `original`, except for `left_out`.
fn write_field(original: Json<'_>, name: &str, field_type: &str, default: &str, left_out: &[&str]) -> String {
    let mut text = format!(r#"{{"name": {}, "type": {field_type}, "default": {default}"#, string(name));
    for (key, value) in original.members().unwrap_or_default() {
        if !["name", "type", "default"].contains(&&*key) && !left_out.contains(&&*key) {
            text += &format!(", {}: {}", string(&key), value.raw());
        }
    }
    text + "}"
}

/// Writes a union of null and the type's other branches. Null comes first, as a default of null requires.
fn nullable(field_type: Json<'_>, write_branch: fn(Json<'_>) -> String) -> String {
    match other_branches(field_type, write_branch).as_str() {
        "" => r#"["null"]"#.into(),
        branches => format!(r#"["null", {branches}]"#),
    }
}

/// Writes the type's branches other than null, with commas between them.
fn other_branches(field_type: Json<'_>, write_branch: fn(Json<'_>) -> String) -> String {
    let branches = field_type.items().unwrap_or_else(|_| vec![field_type]);
    let others = branches.into_iter().filter(|branch| !is_string(*branch, "null"));
    Vec::from_iter(others.map(write_branch)).join(", ")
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
