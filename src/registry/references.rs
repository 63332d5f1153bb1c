//! Converts schemas to and from the registry's form, including schemas that import other files.
//!
//! The registry stores each imported file under a subject that is named after the file. A schema then lists
//! its imports as references to particular versions of those subjects.

use std::cell::RefCell;
use std::collections::HashMap;

use outfall_contract::{Format, Schema};
use outfall_core::fault::Fault;
use serde_json::{Value, json};

use super::client::{Reference, Registry, SubjectVersion};

/// What to do about an imported file that the registry does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MissingImports {
    Register,
    Leave,
}

impl Registry {
    /// Builds the request body that describes `schema` to the registry. Returns `None` if the schema imports a
    /// file that is left unregistered, since a reference needs that file's version number.
    pub(super) fn request_body(
        &self,
        schema: &Schema,
        missing: MissingImports,
    ) -> Result<Option<Value>, Fault> {
        // Each document comes after those that it imports, and the last one is the schema itself.
        let mut versions = Vec::new();
        for (index, document) in schema.documents.iter().enumerate() {
            let to_reference = |(name, imported): &(String, usize)| Reference {
                name: name.clone(),
                subject: schema.documents[*imported].name.clone(),
                version: versions[*imported],
            };
            let references: Vec<_> = document.references.iter().map(to_reference).collect();
            let body = json!({ "schema": document.text, "schemaType": schema.format().name(), "references": references });
            if index + 1 == schema.documents.len() {
                return Ok(Some(body));
            }
            let registered = match self.look_up(&document.name, &body)? {
                Some(registered) => registered,
                None if missing == MissingImports::Register => self.add_version(&document.name, &body)?,
                None => break,
            };
            versions.push(registered.version);
        }
        Ok(None)
    }

    /// Parses a registered schema, and fetches the files that it imports. The outer error means that a request
    /// failed. The inner error says why Outfall cannot parse the schema.
    pub(super) fn load_schema(&self, registered: &SubjectVersion) -> Result<Result<Schema, String>, Fault> {
        let imports = RefCell::new(Imports { registry: self, references: HashMap::new(), fault: None });
        imports.borrow_mut().add_references_of(registered);
        let fetch_import = |path: &str| imports.borrow_mut().fetch(path);

        let mut parsed = Err("its format is unknown".to_owned());
        for (format, type_name, extension) in Format::ALL {
            // A missing type should mean Avro, but some registries omit it for every format. So each is tried.
            let is_candidate = registered.schema_type.as_deref().is_none_or(|declared| declared == type_name);
            if is_candidate && parsed.is_err() {
                let file_name = format!("registered.{extension}");
                parsed = Schema::parse(format, &file_name, &registered.schema, &fetch_import);
            }
        }
        match imports.into_inner().fault {
            Some(fault) => Err(fault),
            None => Ok(parsed),
        }
    }
}

/// Fetches the files that a registered schema imports, as the parser asks for them.
struct Imports<'a> {
    registry: &'a Registry,
    /// The references of every file that has been fetched so far, by name.
    references: HashMap<String, Reference>,
    /// The fault of a request that failed. It is kept here because the parser accepts only text as an error.
    fault: Option<Fault>,
}

impl Imports<'_> {
    fn add_references_of(&mut self, registered: &SubjectVersion) {
        for reference in registered.references.iter().flatten() {
            self.references.insert(reference.name.clone(), reference.clone());
        }
    }

    /// Returns the text of the file. An error is a message for the parser.
    fn fetch(&mut self, path: &str) -> Result<String, String> {
        let reference = self.find_reference(path).ok_or("the registry does not list among its references")?;
        match self.registry.version(&reference.subject, reference.version) {
            Ok(registered) => {
                self.add_references_of(&registered);
                Ok(registered.schema)
            }
            Err(fault) => Err(self.fault.insert(fault).cause.clone()),
        }
    }

    /// The parser gives a path relative to the main schema, whereas a reference's name is relative to the file
    /// that imports it. So this prefers the same name, then the same subject, and then the same file name.
    fn find_reference(&self, path: &str) -> Option<&Reference> {
        let file_name = path.rsplit('/').next();
        let is_match = |reference: &&Reference| {
            reference.name == path
                || reference.subject == path
                || reference.name.rsplit('/').next() == file_name
        };
        let matches = self.references.values().filter(is_match);
        matches.min_by_key(|reference| (reference.name != path, reference.subject != path))
    }
}
