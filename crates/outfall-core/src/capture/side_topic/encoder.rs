//! The settings of a side topic, and the way from a typed key and value to its record.

use std::sync::Arc;

use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::derived::{SchemaIds, SchemaSettings};
use crate::capture::format::Format;
use crate::capture::template::{Template, check_topic_name};
use crate::capture::transform::{Chain, Content, Formats, Output, Record, Route, Shape};
use crate::capture::typed::{Datum, Schema, Types};
use crate::event::{Batch, Header, Position, RowLabel};

#[derive(Clone, Debug)]
pub struct SideTopic {
    /// The topic before the transforms.
    pub topic: String,
    /// What the records call the connector.
    pub prefix: String,
    pub transforms: Chain,
    pub key_format: Format,
    pub value_format: Format,
    pub header_format: Format,
    pub schemas: SchemaSettings,
    pub types: Types,
    pub fixed_headers: Vec<(String, String)>,
}

impl SideTopic {
    /// Returns the topic after the transforms, as a template without placeholders.
    pub fn final_topic(&self) -> Result<Template, String> {
        let topic = self.transforms.topic_of(&self.topic)?;
        check_topic_name(topic.as_bytes())?;
        Template::parse(&topic)
    }

    pub fn needs_registry(&self) -> bool {
        self.key_format.language().or(self.value_format.language()).is_some()
    }
}

/// Where a record stands among the connector's events.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    pub source_index: usize,
    pub position: Position,
    pub time_ms: i64,
}

#[derive(Debug)]
pub struct SideEncoder {
    route: Route,
    output: Output,
    headers: Vec<Header>,
}

impl SideEncoder {
    pub fn new(settings: &SideTopic, ids: Option<Arc<dyn SchemaIds>>) -> Result<SideEncoder, BadRow> {
        let route = Route::new(&settings.transforms, &settings.topic, settings.header_format)
            .map_err(|why| BadRow(why.into()))?;
        let mut output = Output::new(Formats {
            key: settings.key_format,
            value: settings.value_format,
            schemas: settings.schemas,
            is_lossy: settings.types.is_lossy,
        });
        if let Some(ids) = ids {
            output.use_schema_ids(&ids);
        }
        Ok(SideEncoder {
            route,
            output,
            headers: settings.header_format.encode_fixed_headers(&settings.fixed_headers),
        })
    }

    /// Returns the shape of a required struct of version 1.
    pub fn struct_shape(
        &self,
        name: &str,
        fields: impl IntoIterator<Item = (&'static str, Schema)>,
    ) -> Shape {
        self.shape(Schema::logical("struct", name.into()).required().with_fields(fields))
    }

    pub fn shape(&self, schema: Schema) -> Shape {
        self.route.shape(schema)
    }

    /// Appends the record, unless a transform drops it.
    pub fn write(
        &self,
        [key, value]: [Content<'_>; 2],
        partition: Option<i32>,
        stamp: Stamp,
        batch: &mut Batch,
    ) -> Result<(), Unwritten> {
        let mut record = Record::new(key, value, self.headers.clone());
        record.partition = partition;
        let Some(record) = self.route.run(record)? else { return Ok(()) };
        let mut event = batch.start_event(stamp.source_index, stamp.position, stamp.time_ms);
        event.topic(|out| {
            out.extend_from_slice(self.route.topic.as_bytes());
            Ok::<_, BadRow>(())
        })?;
        event.label_row_by(RowLabel::Nothing);
        if let Some(partition) = partition {
            event.partition(partition);
        }
        self.output.write(&record, &mut event)?.write(&mut event);
        event.finish();
        Ok(())
    }
}

/// Returns a struct of `shape` whose fields have these values.
pub fn filled<'a>(shape: &'a Shape, values: impl IntoIterator<Item = Datum<'a>>) -> Content<'a> {
    let names = shape.schema.fields.iter().map(|(name, _)| name.as_str().into());
    Content { shape, datum: Datum::Struct(names.zip(values).collect()) }
}

pub fn required(kind: &'static str) -> Schema {
    Schema::of(kind).required()
}
