//! Schemas that are derived from a table's columns, and that are kept in a schema registry.
//!
//! A record in such a format starts with the id of its schema. Each schema is the one that Confluent's converter makes
//! of Debezium's record, so the subjects and the readers of a company that runs Debezium keep working.
//!
//! - `avro_schema` and `json_schema` write a Kafka Connect schema in the registry's two languages.
//! - `id_form` writes and reads the id, in Confluent's way or in one of Apicurio's.
//! - `names` adjusts the names that Avro does not allow.
//! - `registered` writes a key or a value whose schema is known only when the record is written.
//! - `subject` names the subject that a schema belongs to.

mod avro_schema;
mod id_form;
mod json_schema;
mod names;
mod registered;
mod subject;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

pub use id_form::{IdForm, IdKind, IdPlace, SchemaId, write_schema_id};
pub use names::NameAdjustment;
pub(super) use names::legal_avro_name;
pub(super) use registered::RegisteredWriter;
pub use subject::{Part, SubjectStrategy};

use super::typed::Schema;
use crate::fault::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Avro,
    JsonSchema,
}

/// A source's settings for the names of its schemas and their subjects.
#[derive(Clone, Copy, Debug, Default)]
pub struct SchemaSettings {
    pub key_subject: SubjectStrategy,
    pub value_subject: SubjectStrategy,
    pub schema_names: NameAdjustment,
    pub field_names: NameAdjustment,
    /// The key's Avro schema has no `connect.*` properties.
    pub has_plain_key_schema: bool,
    pub has_plain_value_schema: bool,
    /// A key or a value that is a struct counts as required. Apicurio takes a record's schema from the record itself, so it
    /// never sees that the record was optional.
    pub requires_records: bool,
}

/// A schema as a registry stores it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DerivedSchema {
    pub topic: String,
    pub part: Part,
    pub subject: String,
    pub language: Language,
    pub text: String,
}

/// Gives each schema its id. The first call for a schema may wait for the registry.
pub trait SchemaIds: Debug + Send + Sync {
    fn id(&self, schema: &DerivedSchema) -> Result<u32, Fault>;

    /// How records carry the ids.
    fn form(&self) -> IdForm {
        IdForm::default()
    }
}

/// Everything besides its schema that decides how one part of a source's records is registered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Derivation {
    language: Language,
    part: Part,
    strategy: SubjectStrategy,
    is_plain: bool,
    /// The schema is Confluent's even where readers would reject it, or where it contradicts the values.
    is_lossy: bool,
}

impl Derivation {
    pub fn new(language: Language, part: Part, settings: SchemaSettings, is_lossy: bool) -> Derivation {
        let (strategy, is_plain) = match part {
            Part::Key => (settings.key_subject, settings.has_plain_key_schema),
            Part::Value => (settings.value_subject, settings.has_plain_value_schema),
        };
        Derivation { language, part, strategy, is_plain, is_lossy }
    }

    /// An error is a clause about the source, such as "its key is not a record".
    pub fn derive(self, schema: &Schema, topic: &str) -> Result<DerivedSchema, String> {
        let (text, record_name) = match self.language {
            Language::Avro => {
                let style = avro_schema::Style { is_lossy: self.is_lossy, is_plain: self.is_plain };
                (avro_schema::text(schema, style)?, avro_schema::record_name(schema))
            }
            Language::JsonSchema => (
                json_schema::text(schema, self.is_lossy),
                schema.name.clone().filter(|_| !schema.is_optional),
            ),
        };
        let subject = self.strategy.subject(topic, self.part, record_name.as_deref())?;
        Ok(DerivedSchema { topic: topic.to_owned(), part: self.part, subject, language: self.language, text })
    }
}
