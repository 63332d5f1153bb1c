//! Compiles a `.proto` file and its imports in memory.

use outfall_core::json::MAX_DEPTH;
use outfall_core::text::printable;
use prost_reflect::FileDescriptor;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::known_types::known_file;
use crate::documents::DocumentCollector;

/// The schema's own files, from which the compiler resolves imports. The known files fill in for missing ones.
#[derive(Default)]
struct ParsedFiles(Vec<File>);

impl FileResolver for ParsedFiles {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match self.0.iter().find(|file| file.name() == name) {
            Some(file) => Ok(file.clone()),
            None => {
                File::from_source(name, &known_file(name).ok_or_else(|| protox::Error::file_not_found(name))?)
            }
        }
    }
}

/// Compiles the current document, whose text is `text`.
pub fn compile(text: &str, documents: &mut DocumentCollector<'_>) -> Result<FileDescriptor, String> {
    let mut files = ParsedFiles::default();
    parse_with_imports(text, documents, &mut files)?;
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    resolver.add(files);

    let name = documents.current_name();
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    compiler.open_file(name).map_err(describe_error)?;
    compiler.descriptor_pool().get_file_by_name(name).ok_or_else(|| "it has no message".into())
}

/// Parses the current document and everything that it imports, and adds them to `files`.
fn parse_with_imports(
    text: &str,
    documents: &mut DocumentCollector<'_>,
    files: &mut ParsedFiles,
) -> Result<(), String> {
    // protox's parser recurses without a limit, so a deeply nested file would overflow the stack.
    if nesting_depth(text) > MAX_DEPTH {
        return Err(format!("it nests deeper than {MAX_DEPTH} levels"));
    }
    let file = File::from_source(documents.current_name(), text).map_err(describe_error)?;
    for import in &file.file_descriptor_proto().dependency {
        let is_built_in = GoogleFileResolver::new().open_file(import).is_ok();
        // A schema's own copy of a known file may differ, so it is used and registered like any other import.
        let is_left_to_registry = known_file(import).is_some() && !documents.has_file(import);
        if is_built_in || is_left_to_registry {
            continue;
        }
        if !documents.is_parsed(import) {
            parse_with_imports(&documents.open(import)?, documents, files)?;
            documents.close();
        }
        documents.add_reference(import, import);
    }
    files.0.push(file);
    Ok(())
}

/// Uses the error's `Debug` form, because its `Display` form lacks the line and the column.
fn describe_error(error: protox::Error) -> String {
    printable(format!("{error:?}").as_bytes())
}

/// Measures how deeply brackets nest in a `.proto` file, outside its comments and strings.
fn nesting_depth(text: &str) -> usize {
    let mut depth = 0usize;
    let mut deepest = 0;
    let mut remaining = text;
    while let Some(at) = remaining.find(['{', '}', '<', '>', '[', ']', '"', '\'', '/']) {
        let symbol = remaining.as_bytes()[at];
        remaining = &remaining[at + 1..];
        match symbol {
            b'{' | b'<' | b'[' => depth += 1,
            b'}' | b'>' | b']' => depth = depth.saturating_sub(1),
            b'"' | b'\'' => remaining = skip_string(remaining, symbol.into()),
            _ => remaining = skip_comment(remaining),
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Takes the text after an opening quote, and returns the text after the closing quote.
fn skip_string(text: &str, quote: char) -> &str {
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character == quote {
            break;
        }
        if character == '\\' {
            characters.next();
        }
    }
    characters.as_str()
}

/// Takes the text after a slash. If that slash starts a comment, returns the text after the comment.
fn skip_comment(text: &str) -> &str {
    let terminator = match text.as_bytes().first() {
        Some(b'/') => "\n",
        Some(b'*') => "*/",
        _ => return text,
    };
    text[1..].split_once(terminator).map_or("", |(_, after)| after)
}
