//! Gives the encoder the ids of its records' schemas.

use super::super::record_template::RecordTemplate;
use super::super::transforms::TableTransforms;
use super::ChangeEncoder;
use crate::capture::derived::{DerivedSchema, Part, SchemaId, SchemaIds};
use crate::event::EventWriter;
use crate::fault::Fault;

impl ChangeEncoder {
    /// Returns `None` unless a registry keeps that part's schema.
    pub fn schema(&self, part: Part) -> Option<&DerivedSchema> {
        if part == Part::Key { self.key_schema.as_ref() } else { self.value_schema.as_ref() }
    }

    /// The schemas that must have ids before a record can be written.
    pub fn schemas(&self) -> impl Iterator<Item = &DerivedSchema> {
        let transformed =
            self.transforms.iter().filter(|it| it.changes_records).flat_map(TableTransforms::schemas);
        self.key_schema.iter().chain(&self.value_schema).chain(transformed)
    }

    /// Gets the ids of [`ChangeEncoder::schemas`]. This costs nothing once it has succeeded.
    pub fn get_schema_ids(&self, ids: &dyn SchemaIds) -> Result<(), Fault> {
        let parts = [
            (&self.key_schema, self.key_template.as_ref()),
            (&self.value_schema, Some(&self.value_template)),
        ];
        for part in parts {
            if let (Some(schema), Some(template)) = part
                && template.schema_id.get().is_none()
            {
                let id = SchemaId { number: ids.id(schema)?, form: ids.form() };
                template.schema_id.get_or_init(|| id);
            }
        }
        self.transforms.as_ref().map_or(Ok(()), |transforms| transforms.get_schema_ids(ids))
    }

    /// Returns the id of the key's schema, once [`ChangeEncoder::get_schema_ids`] has got it.
    pub fn key_schema_id(&self) -> Option<SchemaId> {
        self.key_template.as_ref()?.schema_id.get().copied()
    }

    /// Adds the headers that name the record's schemas, if that is where their ids go. `value` has written its value.
    pub(super) fn write_schema_headers(
        &self,
        has_key: bool,
        value: Option<&RecordTemplate>,
        event: &mut EventWriter<'_>,
    ) {
        for (part, template) in
            [(Part::Key, self.key_template.as_ref().filter(|_| has_key)), (Part::Value, value)]
        {
            if let Some(id) = template.and_then(|template| template.schema_id.get()) {
                id.write_headers(part, event);
            }
        }
    }
}
