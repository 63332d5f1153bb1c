//! The references `${env:NAME}`, `${file:PATH}` and `${properties:PATH:KEY}` in a connector file's strings.
//!
//! `$${` stands for a literal `${`. The text that a reference brings in is not searched for more references.

use std::path::{Path, PathBuf};

use outfall_core::capture::read_properties;
use outfall_core::text::quoted;

use super::environment::{Environment, MISSING_SECRET, ReferenceError};
use crate::support::files::read_text;

/// Escapes a value for the place where it is inserted, such as the password of a URL.
/// The arguments are the text before that place, and the value.
pub type Escape = fn(&str, &str) -> String;

/// The [`Escape`] that leaves a value unchanged.
pub fn verbatim(_before: &str, value: &str) -> String {
    value.to_owned()
}

/// Returns `text` as it must be written in a connector file so that no part of it counts as a reference.
pub fn escape_references(text: &str) -> String {
    text.replace("${", "$${")
}

/// A string, split at its references. Variables are read once, and files each time that it is rendered.
pub struct Interpolation {
    pieces: Vec<Piece>,
}

enum Piece {
    Literal(String),
    /// The value of a variable, or the stand-in for a missing secret.
    Value(String),
    /// A whole file, or one key of a Java Properties file.
    File {
        path: PathBuf,
        key: Option<String>,
    },
}

/// What an empty file means.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EmptyFile {
    IsEmptyValue,
    IsBeingReplaced,
}

impl Interpolation {
    pub fn parse(text: &str, environment: &Environment<'_>) -> Result<Interpolation, ReferenceError> {
        let mut pieces = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            pieces.push(Piece::Literal(before.to_owned()));
            if before.ends_with('$') {
                // This is `$${`, and `before` already has the one `$` that stays.
                pieces.push(Piece::Literal("{".into()));
                rest = after;
                continue;
            }
            let (reference, after) =
                after.split_once('}').ok_or_else(|| syntax_error("has a ${ without a }"))?;
            pieces.push(parse_reference(reference, environment)?);
            rest = after;
        }
        pieces.push(Piece::Literal(rest.to_owned()));
        Ok(Interpolation { pieces })
    }

    /// Returns whether the string refers to files, and all of them can be read again. A pipe cannot.
    pub fn can_reload(&self) -> bool {
        let mut has_files = false;
        for piece in &self.pieces {
            if let Piece::File { path, .. } = piece {
                if !path.is_file() {
                    return false;
                }
                has_files = true;
            }
        }
        has_files
    }

    /// Reads the files and returns the whole string. The error completes a sentence that starts with the key.
    pub fn render(&self, escape: Escape) -> Result<String, String> {
        self.render_with(escape, EmptyFile::IsEmptyValue)
    }

    /// Like [`Interpolation::render`], but an empty file is an error, because it is in the middle of a rotation.
    pub fn reload(&self, escape: Escape) -> Result<String, String> {
        self.render_with(escape, EmptyFile::IsBeingReplaced)
    }

    fn render_with(&self, escape: Escape, empty_file: EmptyFile) -> Result<String, String> {
        let mut rendered = String::new();
        for piece in &self.pieces {
            match piece {
                Piece::Literal(text) => rendered += text,
                Piece::Value(value) => rendered += &escape(&rendered, value),
                Piece::File { path, key } => {
                    let value = read_value(path, key.as_deref(), empty_file).map_err(|why| {
                        format!("needs the file {}, which {why}", quoted(path.as_os_str().as_encoded_bytes()))
                    })?;
                    rendered += &escape(&rendered, &value);
                }
            }
        }
        Ok(rendered)
    }
}

/// Parses the text between `${` and `}`.
fn parse_reference(reference: &str, environment: &Environment<'_>) -> Result<Piece, ReferenceError> {
    let (kind, argument) = reference.split_once(':').unwrap_or_default();
    let argument = argument.trim();
    match (&*kind.trim().to_ascii_lowercase(), argument.split_once(':')) {
        ("env", _) => variable_piece(argument, environment),
        ("file", _) => file_piece(argument, None, environment),
        ("properties", Some((path, key))) => file_piece(path, Some(key), environment),
        _ => Err(syntax_error("has a ${...} of an unknown kind")),
    }
}

fn variable_piece(name: &str, environment: &Environment<'_>) -> Result<Piece, ReferenceError> {
    environment.check_variable_access(name)?;
    match (environment.variable)(name) {
        Some(value) => Ok(Piece::Value(value)),
        None if environment.allows_missing_secrets => Ok(Piece::Value(MISSING_SECRET.to_owned())),
        None => Err(ReferenceError {
            cause: format!("needs the environment variable {}, which is not set", quoted(name)),
            fix: "Set it for Outfall's process.",
        }),
    }
}

fn file_piece(path: &str, key: Option<&str>, environment: &Environment<'_>) -> Result<Piece, ReferenceError> {
    let path = environment.folder.join(path);
    environment.check_file_access(&path)?;
    if environment.allows_missing_secrets && read_text(&path).is_err() {
        return Ok(Piece::Value(MISSING_SECRET.to_owned()));
    }
    Ok(Piece::File { path, key: key.map(str::to_owned) })
}

fn syntax_error(cause: &str) -> ReferenceError {
    ReferenceError {
        cause: cause.to_owned(),
        fix: "Write ${env:NAME}, ${file:PATH} or ${properties:PATH:KEY}, or $${ for a plain ${.",
    }
}

/// Reads a file, or one of its properties, without trailing newlines. The error completes "the file ...".
fn read_value(path: &Path, key: Option<&str>, empty_file: EmptyFile) -> Result<String, String> {
    let mut text = read_text(path)?;
    if let Some(key) = key {
        // As in Java, the last of several lines with the same key wins.
        let property =
            read_properties(text.as_bytes()).into_iter().rfind(|(name, _)| *name == key.as_bytes());
        let Some((_, Some(value))) = property else { return Err(format!("has no key {}", quoted(key))) };
        text = String::from_utf8_lossy(&value).into_owned();
    }
    let value = text.trim_end_matches('\n');
    if value.is_empty() && empty_file == EmptyFile::IsBeingReplaced {
        return Err("is empty".into());
    }
    if value.contains('\0') {
        return Err("contains a NUL character".into());
    }
    Ok(value.to_owned())
}
