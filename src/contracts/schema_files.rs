//! Loads a schema from disk, with the files that it refers to. Those must lie within the schema's own folder.

use std::path::{Component, Path};

use outfall_contract::{Format, Schema};

use crate::support::files::read_text;

/// Loads the schema at `path`, whose extension gives the format. `message` selects a Protobuf message by name.
///
/// The error completes the sentence "the schema cannot be used: ...".
pub fn load_schema(path: &Path, message: Option<&str>) -> Result<Schema, String> {
    load_schema_with(path, message, &|_, text| text)
}

/// Sees each file that a schema asks for, with its text or with the reason why it cannot be read. What it returns is
/// used in place of that.
pub type FileHook<'a> = &'a dyn Fn(&Path, Result<String, String>) -> Result<String, String>;

/// Like [`load_schema`], for a caller that must know the schema's files, or that tries a change to one of them.
pub fn load_schema_with(path: &Path, message: Option<&str>, hook: FileHook<'_>) -> Result<Schema, String> {
    let format = format_of(path).ok_or("its name must end in .avsc, .json or .proto")?;
    let text = hook(path, read_text(path)).map_err(|why| format!("it {why}"))?;
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let resolver = |name: &str| match format {
        Format::Avro => read_avro_type(folder, name, hook),
        Format::Json | Format::Protobuf => hook(&folder.join(name), read_within(folder, name)),
    };
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let schema = Schema::parse(format, &file_name, &text, &resolver)?;
    match message {
        Some(name) => schema.with_message_named(name),
        None => Ok(schema),
    }
}

fn format_of(path: &Path) -> Option<Format> {
    let extension = path.extension()?;
    let (format, ..) = Format::ALL.into_iter().find(|(_, _, known)| extension.eq_ignore_ascii_case(known))?;
    Some(format)
}

/// Reads the file that defines an Avro type. For `bank.Money`, that is the first that exists of
/// `bank.Money.avsc`, `Money.avsc` and `money.avsc`.
fn read_avro_type(folder: &Path, full_name: &str, hook: FileHook<'_>) -> Result<String, String> {
    let short_name = full_name.rsplit('.').next().unwrap_or(full_name);
    for stem in [full_name, short_name, &short_name.to_lowercase()] {
        let file_name = format!("{stem}.avsc");
        let path = folder.join(&file_name);
        let text = hook(&path, read_within(folder, &file_name));
        if path.exists() {
            return text;
        }
    }
    Err(format!("it does not define, and there is no {short_name}.avsc beside it"))
}

/// Reads a file that must be within `folder`. Symbolic links are resolved first, so that none can lead outside.
fn read_within(folder: &Path, name: &str) -> Result<String, String> {
    let is_plain_relative_path =
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    if is_plain_relative_path
        && let Ok(path) = folder.join(name).canonicalize()
        && let Ok(folder) = folder.canonicalize()
        && path.starts_with(folder)
        && path.is_file()
    {
        return read_text(&path);
    }
    Err("is not a file within the schema's folder".into())
}
