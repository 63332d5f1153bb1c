//! Debezium's record for a WAL message, with the content as it is or decoded from JSON.

use std::sync::Arc;

use super::encoder::{SideEncoder, SideTopic, Stamp, filled};
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::derived::{NameAdjustment, SchemaIds};
use crate::capture::outbox::expand::Expand;
use crate::capture::table::change::{ChangeOrigin, Op};
use crate::capture::table::envelope_field::{self, SOURCE_FIELDS, SourceNames, TRANSACTION_FIELDS};
use crate::capture::transform::{Content, Shape};
use crate::capture::typed::{Datum, Field, Notation, Schema};
use crate::event::{Batch, ColumnType, TableName};

/// The name of the schema of a message's value.
pub const VALUE_NAME: &str = "io.debezium.connector.postgresql.MessageValue";

#[derive(Clone, Copy, Debug)]
pub enum MessageForm {
    /// The key has the prefix, and the value has the prefix and the content's bytes.
    Bytes,
    /// As after `DecodeLogicalDecodingMessageContent`: there is no key, and `after` has the members of the content.
    Decoded(Expand),
}

#[derive(Debug)]
pub struct MessageEncoder {
    encoder: SideEncoder,
    form: MessageForm,
    /// Converts the content as if it were a `bytea` column.
    content: Field,
    key: Shape,
    value: Shape,
    source_name: String,
    database: String,
}

impl MessageEncoder {
    pub fn new(
        settings: &SideTopic,
        form: MessageForm,
        database: &str,
        ids: Option<Arc<dyn SchemaIds>>,
    ) -> Result<MessageEncoder, BadRow> {
        let encoder = SideEncoder::new(settings, ids)?;
        let content =
            Field::new(&ColumnType { base: "bytea".into(), ..ColumnType::default() }, settings.types, true);
        let message = Schema::logical("struct", "io.debezium.connector.postgresql.Message".into())
            .required()
            .with_fields([("prefix", Schema::of("string")), ("content", content.schema.clone())]);
        Ok(MessageEncoder {
            key: encoder.struct_shape(
                "io.debezium.connector.postgresql.MessageKey",
                [("prefix", Schema::of("string"))],
            ),
            value: encoder.struct_shape(VALUE_NAME, value_fields(("message", message))),
            encoder,
            form,
            content,
            source_name: settings.prefix.clone(),
            database: database.to_owned(),
        })
    }

    pub fn write(
        &self,
        source_index: usize,
        (prefix, content): (&[u8], &[u8]),
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Unwritten> {
        let stamp = Stamp { source_index, position: origin.position, time_ms: origin.commit_time_us / 1000 };
        let table = &TableName { schema: String::new(), name: String::new() };
        let names = SourceNames {
            prefix: &self.source_name,
            database: &self.database,
            table,
            adjustment: NameAdjustment::None,
        };
        let source = envelope_field::block(&SOURCE_FIELDS, &names, origin, Op::Create);
        let transaction = origin
            .order
            .map_or(Datum::Null, |_| envelope_field::block(&TRANSACTION_FIELDS, &names, origin, Op::Create));
        let time = Datum::number(origin.read_at_us / 1000);
        let MessageForm::Decoded(expand) = self.form else {
            let hex = format!("\\x{}", hex::encode(content));
            let content = self
                .content
                .read(hex.as_bytes(), Notation::Json)
                .map_err(|_| BadRow("its content is unreadable".into()))?;
            let prefix = Datum::Text(prefix.into());
            let message = Datum::Struct(vec![("prefix".into(), prefix.clone()), ("content".into(), content)]);
            let parts = [
                filled(&self.key, [prefix]),
                filled(&self.value, [Datum::text("m"), time, source, transaction, message]),
            ];
            return self.encoder.write(parts, None, stamp, batch);
        };
        let expanded = expand.apply(content).map_err(|why| BadRow(format!("its content {why}")))?;
        let (after, inferred) = expanded.ok_or_else(|| {
            BadRow("its content is not a JSON object whose arrays each have one type".into())
        })?;
        let schema = Schema::record(Some(format!("{VALUE_NAME}.Envelope")), Vec::new()).required();
        let value = self.encoder.shape(schema.with_fields(value_fields(("after", inferred.schema(None)))));
        let no_key = self.encoder.shape(Schema::default());
        let parts = [
            Content { shape: &no_key, datum: Datum::Null },
            filled(&value, [Datum::text("c"), time, source, transaction, after]),
        ];
        self.encoder.write(parts, None, stamp, batch)
    }
}

fn value_fields(last: (&'static str, Schema)) -> [(&'static str, Schema); 5] {
    [
        ("op", Schema::of("string").required()),
        ("ts_ms", Schema::of("int64")),
        ("source", envelope_field::source_schema()),
        ("transaction", envelope_field::transaction_schema()),
        last,
    ]
}
