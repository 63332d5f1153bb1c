//! Converts schemas to and from the registry's form, including schemas that import other files.
//!
//! The registry stores each imported file under a subject that is named after the file, in the context of the
//! schema's own subject. A schema then lists its imports as references to particular versions of those subjects.

use std::cell::RefCell;

use outfall_contract::{Format, References, Schema, resolve_address};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde_json::Value;

use super::client::{Reference, Registry, SubjectVersion, body_of};
use super::subjects::{in_context_of, split_context};

/// What to do about an imported file that the registry does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MissingImports {
    Register,
    Leave,
}

/// How the files of a schema are named in the registry.
#[derive(PartialEq)]
struct Naming {
    /// The context that the references put before their subjects. Without one, the registry assumes that of the
    /// referring schema, but Confluent's Python client looks in the default context first.
    context: String,
    /// The references of each of the schema's documents.
    references: Vec<References>,
}

impl Registry {
    /// Builds the request body that describes `schema` to the registry, as a version of `subject`. Returns `None`
    /// if the schema imports a file that is left unregistered, since a reference needs that file's version number.
    ///
    /// If the registry could not store the schema's references, this fails before it registers any file.
    pub(super) fn request_body(
        &self,
        subject: &str,
        schema: &Schema,
        missing: MissingImports,
    ) -> Result<Option<Value>, Fault> {
        let [first_import, _, ..] = &schema.documents[..] else {
            return Ok(Some(body_of(schema.format(), &schema.document().text, &[])));
        };
        let context = split_context(subject).0.to_owned();
        let naming = schema.references_for_registry().map(|references| Naming { context, references });
        if let Ok(naming) = &naming
            && let Some(body) = self.registered_body(subject, schema, naming)?
        {
            return Ok(Some(body));
        }

        // The subject may have the schema with references that are just as the files spell them, and name no
        // context. That is the same schema, so it keeps its id.
        let references = schema.documents.iter().map(|document| document.references.clone()).collect();
        let as_spelled = Naming { context: String::new(), references };
        if naming.as_ref() != Ok(&as_spelled)
            && let Some(body) = self.registered_body(subject, schema, &as_spelled)?
        {
            return Ok(Some(body));
        }

        self.check_references_are_supported(subject, schema.format(), &first_import.name)?;
        let naming = naming.map_err(|why| {
            let cause = format!("the schema cannot be registered in the subject {}: {why}", quoted(subject));
            Fault::new(Code::Contract, cause, "Give each of the schema's files a name that no other has.")
        })?;
        self.build_body(subject, schema, &naming, missing)
    }

    /// Returns the request body for this naming, if the subject has a version with that body.
    fn registered_body(
        &self,
        subject: &str,
        schema: &Schema,
        naming: &Naming,
    ) -> Result<Option<Value>, Fault> {
        let Some(body) = self.build_body(subject, schema, naming, MissingImports::Leave)? else {
            return Ok(None);
        };
        Ok(self.look_up(subject, &body)?.map(|_| body))
    }

    fn build_body(
        &self,
        subject: &str,
        schema: &Schema,
        naming: &Naming,
        missing: MissingImports,
    ) -> Result<Option<Value>, Fault> {
        // Each document comes after those that it imports, and the last one is the schema itself.
        let mut versions = Vec::new();
        for (index, document) in schema.documents.iter().enumerate() {
            let to_reference = |(name, imported): &(String, usize)| Reference {
                name: name.clone(),
                subject: format!("{}{}", naming.context, schema.documents[*imported].name),
                version: versions[*imported],
            };
            let references: Vec<_> = naming.references[index].iter().map(to_reference).collect();
            let body = body_of(schema.format(), &document.text, &references);
            if index + 1 == schema.documents.len() {
                return Ok(Some(body));
            }
            let own_subject = in_context_of(subject, &document.name);
            let registered = match self.look_up(&own_subject, &body)? {
                Some(registered) => registered,
                None if missing == MissingImports::Register => self.add_version(&own_subject, &body)?,
                None => break,
            };
            versions.push(registered.version);
        }
        Ok(None)
    }

    /// Parses a registered schema, and fetches the files that it imports. The outer error means that a request
    /// failed. The inner error says why Outfall cannot parse the schema.
    pub(super) fn load_schema(&self, registered: &SubjectVersion) -> Result<Result<Schema, String>, Fault> {
        let mut parsed = Err("its format is unknown".to_owned());
        for (format, type_name, extension) in Format::ALL {
            // A missing type should mean Avro, but some registries omit it for every format. So each is tried.
            let is_candidate = registered.schema_type.as_deref().is_none_or(|declared| declared == type_name);
            if is_candidate && parsed.is_err() {
                let file_name = format!("registered.{extension}");
                let imports =
                    RefCell::new(Imports { registry: self, format, listed: Vec::new(), fault: None });
                imports.borrow_mut().add_references_of(&file_name, registered);
                let fetch_import = |path: &str| imports.borrow_mut().fetch(path);
                parsed = Schema::parse(format, &file_name, &registered.schema, &fetch_import);
                if let Some(fault) = imports.into_inner().fault {
                    return Err(fault);
                }
            }
        }
        Ok(parsed)
    }
}

/// Fetches the files that a registered schema imports, as the parser asks for them.
struct Imports<'a> {
    registry: &'a Registry,
    format: Format,
    /// The references of every file that has been fetched so far, starting with those of the schema itself.
    listed: Vec<ListedFile>,
    /// The fault of a request that failed. It is kept here because the parser accepts only text as an error.
    fault: Option<Fault>,
}

struct ListedFile {
    /// The name by which the parser asks for the file. For JSON Schema, that is its path from the main schema.
    path: String,
    /// The subject of the file that lists this one.
    parent: String,
    reference: Reference,
}

impl Imports<'_> {
    fn add_references_of(&mut self, own_path: &str, registered: &SubjectVersion) {
        for reference in registered.references.iter().flatten() {
            let path = match self.format {
                Format::Json => resolve_address(own_path, &reference.name),
                Format::Avro | Format::Protobuf => reference.name.clone(),
            };
            self.listed.push(ListedFile {
                path,
                parent: registered.subject.clone(),
                reference: reference.clone(),
            });
        }
    }

    /// Returns the text of the file. An error is a message for the parser.
    fn fetch(&mut self, path: &str) -> Result<String, String> {
        let file = self.find_file(path).ok_or("the registry does not list among its references")?;
        match self.registry.imported_version(&file.parent, &file.reference) {
            Ok(registered) => {
                self.add_references_of(path, &registered);
                Ok(registered.schema)
            }
            Err(fault) => Err(self.fault.insert(fault).cause.clone()),
        }
    }

    /// Other clients name their references in other ways. So if no file has this path, this settles for the same
    /// name, then for the same subject, and then for a JSON Schema whose URL ends in the same file name.
    fn find_file(&self, path: &str) -> Option<&ListedFile> {
        let file_name = path.rsplit('/').next();
        let find = |is_match: &dyn Fn(&ListedFile) -> bool| self.listed.iter().find(|file| is_match(file));
        find(&|file| file.path == path)
            .or_else(|| find(&|file| file.reference.name == path))
            .or_else(|| find(&|file| split_context(&file.reference.subject).1 == path))
            .or_else(|| {
                find(&|file| self.format == Format::Json && file.path.rsplit('/').next() == file_name)
            })
    }
}
