//! Changes one field in the text of a schema file, and leaves the rest of the file as its author wrote it.
//!
//! A file can define several records that have a field of the same name, and this module does not follow the
//! references between them. It returns one edited text for each such record. The caller parses them to see which
//! is the one that it means.
//!
//! - `change` names the edits.
//! - `avro`, `json_schema` and `protobuf` each edit one format.
//! - `json_text` finds, adds and removes the items of arrays and objects in JSON text.

mod avro;
mod change;
mod json_schema;
mod json_text;
mod protobuf;

pub use change::Edit;

use crate::schema::Format;

/// Applies the edit to each record of the file that has the field, one record at a time, in the order of the file.
pub fn apply_to_each(format: Format, text: &str, field: &str, edit: Edit<'_>) -> Vec<String> {
    match format {
        Format::Avro => json_text::edit_each_object(text, |object| avro::edit(text, object, field, edit)),
        Format::Json => {
            json_text::edit_each_object(text, |object| json_schema::edit(text, object, field, edit))
        }
        Format::Protobuf => protobuf::edit_each_message(text, field, edit),
    }
}
