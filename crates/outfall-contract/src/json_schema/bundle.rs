//! Joins a JSON Schema and the files that it refers to into one document.
//!
//! Each other file becomes an entry of the root's `definitions`, and each `$ref` is rewritten to point within
//! the bundle. For example, `money.json#/properties/amount` becomes
//! `#/definitions/file.money.json/properties/amount`.

use outfall_core::text::quoted;
use serde_json::{Map, Value};

use crate::documents::{DocumentCollector, parse_json};

/// The keywords whose values are data. A `$ref` within them is not a reference.
const DATA_KEYWORDS: [&str; 4] = ["const", "enum", "default", "examples"];
/// The keywords whose values map names to schemas. A key within them is not a keyword.
const SCHEMA_MAP_KEYWORDS: [&str; 6] =
    ["properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas"];
/// The validator may recurse once for each `$ref`, so this limit protects the stack.
const MAX_REFERENCES: usize = 500;

struct Bundler<'a, 'b> {
    documents: &'a mut DocumentCollector<'b>,
    /// The other files, by their keys in the bundle's `definitions`.
    other_files: Map<String, Value>,
}

/// Bundles the current document, whose text is `text`.
pub fn bundle(text: &str, documents: &mut DocumentCollector<'_>) -> Result<Value, String> {
    let mut bundler = Bundler { documents, other_files: Map::new() };
    let mut bundled = bundler.parse_document(text, "")?;
    if !bundler.other_files.is_empty()
        && let Some(root) = bundled.as_object_mut()
    {
        let definitions = root.entry("definitions").or_insert_with(|| Map::new().into());
        definitions
            .as_object_mut()
            .ok_or("its \"definitions\" are not an object")?
            .extend(bundler.other_files);
    }
    if references_in(&mut bundled).len() > MAX_REFERENCES {
        return Err(format!("it has more than {MAX_REFERENCES} $refs"));
    }
    Ok(bundled)
}

/// Rewrites a bundle's references, so that it can be embedded in another document at the JSON pointer `location`.
pub fn relocate(bundled: &mut Value, location: &str) {
    for reference in references_in(bundled) {
        if reference == "#" || reference.starts_with("#/") {
            reference.insert_str(1, location);
        }
    }
}

impl Bundler<'_, '_> {
    /// Parses the current document and rewrites its references. `location` is its JSON pointer in the bundle.
    fn parse_document(&mut self, text: &str, location: &str) -> Result<Value, String> {
        let mut document = parse_json(text)?;
        let id = document.as_object_mut().and_then(|root| root.remove("$id"));
        let id = id.as_ref().and_then(Value::as_str).map(|id| id.trim_end_matches('#'));
        for reference in references_in(&mut document) {
            let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
            let file_location = self.locate_file(address, id, location)?;
            let is_pointer = fragment.is_empty() || fragment.starts_with('/');
            // Any other fragment names an anchor, which does not depend on where its file is in the bundle.
            *reference =
                if is_pointer { format!("#{file_location}{fragment}") } else { format!("#{fragment}") };
        }
        Ok(document)
    }

    /// Returns the location in the bundle of the file at `address`, and adds that file if it is new.
    /// `own_id` and `own_location` are the `$id` and the location of the current document.
    fn locate_file(
        &mut self,
        address: &str,
        own_id: Option<&str>,
        own_location: &str,
    ) -> Result<String, String> {
        let name = self.documents.resolve_path(relative_to_id(address, own_id));
        let is_current_document = address.is_empty()
            || Some(address) == own_id
            || name.as_deref() == Some(self.documents.current_name());
        if is_current_document {
            return Ok(own_location.to_owned());
        }
        let Some(name) = name else {
            return Err(format!(
                "its $ref {} leads out of its folder, and nothing is fetched from there. Put a copy beside it",
                quoted(address)
            ));
        };
        let key = definition_key(&name);
        let location = format!("/definitions/{key}");
        if !self.documents.is_parsed(&name) {
            let text = self.documents.open(&name)?;
            let mut file = self.parse_document(&text, &location)?;
            if let Some(root) = file.as_object_mut() {
                root.remove("$schema");
            }
            self.other_files.insert(key, file);
            self.documents.close();
        }
        self.documents.add_reference(address, &name);
        Ok(location)
    }
}

/// Makes an address relative if it lies in the same folder as the document's `$id`. For example, with the `$id`
/// `https://example.com/order.json`, the address `https://example.com/money.json` means the file `money.json`.
fn relative_to_id<'a>(address: &'a str, id: Option<&str>) -> &'a str {
    let folder = id.and_then(|id| id.get(..=id.rfind('/')?));
    folder.and_then(|folder| address.strip_prefix(folder)).unwrap_or(address)
}

/// Gives a file a key that needs no escaping in a JSON pointer or a URI. `a/b.json` gets `file.a_2fb.json`.
fn definition_key(file_name: &str) -> String {
    let mut key = String::from("file.");
    for byte in file_name.bytes() {
        if byte.is_ascii_alphanumeric() || byte == b'.' {
            key.push(byte.into());
        } else {
            key += &format!("_{byte:02x}");
        }
    }
    key
}

/// Lists the value of every `$ref` in a schema, or in an array of schemas.
fn references_in(schema: &mut Value) -> Vec<&mut String> {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => return schemas.iter_mut().flat_map(references_in).collect(),
        _ => return Vec::new(),
    };
    let mut references = Vec::new();
    for (keyword, value) in keywords {
        if let Value::String(text) = value {
            if keyword == "$ref" {
                references.push(text);
            }
        } else if value.is_object() && SCHEMA_MAP_KEYWORDS.contains(&keyword.as_str()) {
            let schemas = value.as_object_mut().into_iter().flat_map(Map::values_mut);
            references.extend(schemas.flat_map(references_in));
        } else if !DATA_KEYWORDS.contains(&keyword.as_str()) {
            references.extend(references_in(value));
        }
    }
    references
}
