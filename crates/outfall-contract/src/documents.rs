//! Collects the files that make up a schema, as its parser follows the references between them.
//!
//! A registry stores each file separately, and can only store a file after the files that it refers to. So the
//! documents are listed in that order, and circular references between files are refused.

use outfall_core::json::check_limits;
use outfall_core::text::quoted;
use serde_json::Value;

const MAX_DOCUMENTS: usize = 100;
const MAX_REFERENCE_DEPTH: usize = 16;

/// Returns the text that a schema refers to by this name, which is an Avro type's full name or a file's name.
/// The error completes the sentence "it refers to NAME, which ...".
pub type ReferenceResolver<'a> = &'a dyn Fn(&str) -> Result<String, String>;

/// References to documents. Each is a name, and the index of an earlier document in the schema's list.
pub type References = Vec<(String, usize)>;

/// One file of a schema.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    pub name: String,
    pub text: String,
    /// The documents that this one refers to, by the names that it uses for them.
    pub references: References,
}

impl Document {
    fn new(name: &str, text: &str) -> Document {
        Document { name: name.into(), text: text.into(), references: Vec::new() }
    }
}

pub struct DocumentCollector<'a> {
    resolver: ReferenceResolver<'a>,
    /// The documents that have been parsed completely.
    closed: Vec<Document>,
    /// The documents that are being parsed. The first is the root, and the last is the current document.
    open: Vec<Document>,
}

impl<'a> DocumentCollector<'a> {
    /// Starts with the schema's root document as the current one.
    pub fn new(name: &str, text: &str, resolver: ReferenceResolver<'a>) -> DocumentCollector<'a> {
        DocumentCollector { resolver, closed: Vec::new(), open: vec![Document::new(name, text)] }
    }

    pub fn current_name(&self) -> &str {
        self.open.last().map_or("", |document| &document.name)
    }

    pub fn is_parsed(&self, name: &str) -> bool {
        self.closed.iter().any(|document| document.name == name)
    }

    /// Whether the schema has a file with this name.
    pub fn has_file(&self, name: &str) -> bool {
        self.is_parsed(name) || (self.resolver)(name).is_ok()
    }

    /// Records that the current document refers to the document `name`, by the given spelling. It does nothing
    /// if that document is still being parsed, as when a document refers to one of its own types.
    pub fn add_reference(&mut self, spelling: &str, name: &str) {
        let Some(index) = self.closed.iter().position(|document| document.name == name) else { return };
        let reference = (spelling.to_owned(), index);
        if let Some(current) = self.open.last_mut()
            && !current.references.contains(&reference)
        {
            current.references.push(reference);
        }
    }

    /// Loads a document and returns its text. It is the current document until [`DocumentCollector::close`].
    pub fn open(&mut self, name: &str) -> Result<String, String> {
        let error = |why: &str| format!("it refers to {}, which {why}", quoted(name));
        if self.open.iter().any(|document| document.name == name) {
            return Err(error("refers back to it, and a registry cannot store circular references"));
        }
        if self.open.len() + self.closed.len() >= MAX_DOCUMENTS || self.open.len() > MAX_REFERENCE_DEPTH {
            return Err(error(&format!(
                "is one too many: a schema has at most {MAX_DOCUMENTS} files, {MAX_REFERENCE_DEPTH} deep"
            )));
        }
        let text = (self.resolver)(name).map_err(|why| error(&why))?;
        self.open.push(Document::new(name, &text));
        Ok(text)
    }

    /// Marks the current document as parsed, and returns to the document that referred to it.
    pub fn close(&mut self) {
        self.closed.extend(self.open.pop());
    }

    /// Returns all the documents. The root is the last.
    pub fn finish(mut self) -> Vec<Document> {
        self.close();
        self.closed
    }

    /// Adds the current document's name to a parser's error, unless the error is in the root document.
    pub fn locate_error(&self, error: String) -> String {
        if self.open.len() > 1 { format!("in {}, {error}", quoted(self.current_name())) } else { error }
    }

    /// Turns a path that is relative to the current document into one that is relative to the root's folder.
    /// Returns `None` for a URL, an absolute path, or a path that leaves that folder.
    pub fn resolve_path(&self, relative: &str) -> Option<String> {
        let mut parts: Vec<_> = self.current_name().split('/').collect();
        parts.pop();
        for part in relative.split('/') {
            match part {
                "." => {}
                ".." => {
                    parts.pop()?;
                }
                _ if part.is_empty() || part.contains([':', '\\']) => return None,
                _ => parts.push(part),
            }
        }
        Some(parts.join("/"))
    }
}

/// Parses an Avro or JSON Schema document, after checking its size and its depth.
pub fn parse_json(text: &str) -> Result<Value, String> {
    check_limits(text.as_bytes()).map_err(|violation| format!("it {}", violation.rule))?;
    serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))
}
