//! The fields of Debezium's envelope other than the rows: `op`, the times, and the fields of `source` and
//! `transaction`.

use super::change::{ChangeOrigin, Op};
use crate::capture::derived::NameAdjustment;
use crate::capture::typed::{Datum, Notation, Schema, avro};
use crate::event::{Lsn, Position, TableName};

/// One field of the envelope. A flat row or a header can include it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EnvelopeField {
    pub name: &'static str,
    /// The struct that has the field, which is `source` or `transaction`. `None` at the top level.
    pub block: Option<&'static str>,
    kind: Kind,
    is_required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Version,
    Connector,
    Prefix,
    Database,
    Schema,
    Table,
    /// A field that is always null. This holds the name of its Kafka Connect type.
    Absent(&'static str),
    Snapshot,
    Sequence,
    Xid,
    Lsn,
    Op,
    CommitTime(TimeUnit),
    ReadTime(TimeUnit),
    TransactionId,
    OrderInTransaction,
    OrderInTable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TimeUnit {
    Milli,
    Micro,
    Nano,
}

impl TimeUnit {
    fn convert(self, micros: i64) -> i64 {
        match self {
            TimeUnit::Milli => micros / 1000,
            TimeUnit::Micro => micros,
            TimeUnit::Nano => micros.saturating_mul(1000),
        }
    }
}

const fn source(name: &'static str, kind: Kind, is_required: bool) -> EnvelopeField {
    EnvelopeField { name, block: Some("source"), kind, is_required }
}

const fn top_level(name: &'static str, kind: Kind, is_required: bool) -> EnvelopeField {
    EnvelopeField { name, block: None, kind, is_required }
}

const fn transaction(name: &'static str, kind: Kind) -> EnvelopeField {
    EnvelopeField { name, block: Some("transaction"), kind, is_required: false }
}

/// The fields of `source`, in Debezium's order.
pub const SOURCE_FIELDS: [EnvelopeField; 16] = [
    source("version", Kind::Version, true),
    source("connector", Kind::Connector, true),
    source("name", Kind::Prefix, true),
    source("ts_ms", Kind::CommitTime(TimeUnit::Milli), true),
    source("snapshot", Kind::Snapshot, false),
    source("db", Kind::Database, true),
    source("sequence", Kind::Sequence, false),
    source("ts_us", Kind::CommitTime(TimeUnit::Micro), false),
    source("ts_ns", Kind::CommitTime(TimeUnit::Nano), false),
    source("schema", Kind::Schema, true),
    source("table", Kind::Table, true),
    source("txId", Kind::Xid, false),
    source("lsn", Kind::Lsn, false),
    source("xmin", Kind::Absent("int64"), false),
    source("origin", Kind::Absent("string"), false),
    source("origin_lsn", Kind::Absent("int64"), false),
];

/// The fields of `transaction`, in Debezium's order.
pub const TRANSACTION_FIELDS: [EnvelopeField; 3] = [
    transaction("id", Kind::TransactionId),
    transaction("total_order", Kind::OrderInTransaction),
    transaction("data_collection_order", Kind::OrderInTable),
];

/// The fields that follow `transaction`, in Debezium's order.
pub const TOP_LEVEL_FIELDS: [EnvelopeField; 4] = [
    top_level("op", Kind::Op, true),
    top_level("ts_ms", Kind::ReadTime(TimeUnit::Milli), false),
    top_level("ts_us", Kind::ReadTime(TimeUnit::Micro), false),
    top_level("ts_ns", Kind::ReadTime(TimeUnit::Nano), false),
];

/// The names that are the same in every record of a table.
pub struct SourceNames<'a> {
    pub prefix: &'a str,
    pub database: &'a str,
    pub table: &'a TableName,
    pub adjustment: NameAdjustment,
}

impl SourceNames<'_> {
    /// The name of one of the table's schemas, such as `shop.public.orders.Key` for the suffix `Key`.
    pub fn schema_name(&self, suffix: &str) -> String {
        self.adjustment
            .schema_name(&format!("{}.{}.{}.{suffix}", self.prefix, self.table.schema, self.table.name))
    }
}

impl EnvelopeField {
    /// Finds a field by a path such as `op` or `source.ts_ms`. The struct's name can be left out if no
    /// top-level field has the same name, as in `table`.
    pub fn parse(path: &str) -> Option<EnvelopeField> {
        let (block, name) =
            path.trim().split_once('.').map_or((None, path.trim()), |(block, name)| (Some(block), name));
        let mut fields = TOP_LEVEL_FIELDS.into_iter().chain(SOURCE_FIELDS).chain(TRANSACTION_FIELDS);
        fields
            .find(|field| field.name.eq_ignore_ascii_case(name) && (block.is_none() || block == field.block))
    }

    /// The field as a flat row has it.
    pub(super) fn optional(self) -> EnvelopeField {
        EnvelopeField { is_required: false, ..self }
    }

    /// Whether a template writes the field as null. A change with a `transaction` is not written by a template.
    pub(super) fn is_null_in_templates(self) -> bool {
        matches!(self.kind, Kind::Absent(_)) || self.block == Some("transaction")
    }

    /// Whether Debezium and Outfall give this field different values for the same change.
    pub fn depends_on_writer(self) -> bool {
        matches!(self.kind, Kind::Version | Kind::Snapshot | Kind::Sequence | Kind::ReadTime(_))
    }

    pub fn schema(self) -> Schema {
        let schema = match self.kind {
            Kind::Snapshot => Schema {
                default: Some(b"\"false\"".into()),
                ..Schema::logical("string", "io.debezium.data.Enum".into()).with(
                    "allowed",
                    "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental",
                )
            },
            Kind::Absent(kind) => Schema::of(kind),
            _ if self.is_number() => Schema::of("int64"),
            _ => Schema::of("string"),
        };
        Schema { is_optional: !self.is_required, ..schema }
    }

    fn is_number(self) -> bool {
        matches!(
            self.kind,
            Kind::Xid
                | Kind::Lsn
                | Kind::CommitTime(_)
                | Kind::ReadTime(_)
                | Kind::OrderInTransaction
                | Kind::OrderInTable
        )
    }

    /// Returns the field's value for one change.
    pub fn datum(self, names: &SourceNames<'_>, origin: &ChangeOrigin<'_>, op: Op) -> Datum<'static> {
        match (self.kind, origin.order) {
            (Kind::TransactionId, Some(_)) => {
                Datum::text(transaction_id(origin.xid, origin.position.change_lsn))
            }
            (Kind::OrderInTransaction, Some(order)) => Datum::number(order.in_transaction),
            (Kind::OrderInTable, Some(order)) => Datum::number(order.in_table),
            _ => self.constant(names).unwrap_or_else(|| {
                let mut text = Vec::new();
                self.write(origin, op, Notation::String, &mut text);
                if self.is_number() { Datum::Literal(text.into()) } else { Datum::Text(text.into()) }
            }),
        }
    }

    /// Returns the field's value if it is the same in every record that a template writes.
    pub fn constant(self, names: &SourceNames<'_>) -> Option<Datum<'static>> {
        Some(Datum::text(match self.kind {
            Kind::Version => env!("CARGO_PKG_VERSION"),
            Kind::Connector => "postgresql",
            Kind::Prefix => names.prefix,
            Kind::Database => names.database,
            Kind::Schema => &names.table.schema,
            Kind::Table => &names.table.name,
            _ if self.is_null_in_templates() => return Some(Datum::Null),
            _ => return None,
        }))
    }

    /// Appends the value of a field that depends on the change. For a constant field, this writes nothing.
    pub(super) fn write(self, origin: &ChangeOrigin<'_>, op: Op, notation: Notation, out: &mut Vec<u8>) {
        let Position { commit_lsn, change_lsn, .. } = origin.position;
        match self.kind {
            Kind::Snapshot => write_word(if op == Op::Read { b"true" } else { b"false" }, notation, out),
            Kind::Op => write_word(op.code(), notation, out),
            Kind::Sequence => write_sequence([commit_lsn.0, change_lsn.0], notation, out),
            Kind::Xid => write_integer(origin.xid.into(), notation, out),
            Kind::Lsn => write_integer(change_lsn.0 as i64, notation, out),
            Kind::CommitTime(unit) => write_integer(unit.convert(origin.commit_time_us), notation, out),
            Kind::ReadTime(unit) => write_integer(unit.convert(origin.read_at_us), notation, out),
            _ => {}
        }
    }
}

/// Appends a string that needs no escapes.
pub(super) fn write_word(word: &[u8], notation: Notation, out: &mut Vec<u8>) {
    write_joined_word([word], notation, out);
}

/// Like [`write_word`], for a string that consists of these parts.
fn write_joined_word<const N: usize>(parts: [&[u8]; N], notation: Notation, out: &mut Vec<u8>) {
    match notation {
        Notation::Avro => avro::write_long(parts.iter().map(|part| part.len() as i64).sum(), out),
        Notation::Json => out.push(b'"'),
        Notation::Header | Notation::String => {}
    }
    for part in parts {
        out.extend_from_slice(part);
    }
    if notation == Notation::Json {
        out.push(b'"');
    }
}

/// The value of `sequence` is a string that itself holds a JSON array of two strings.
fn write_sequence([first, second]: [u64; 2], notation: Notation, out: &mut Vec<u8>) {
    let quote = if notation == Notation::Json { "\\\"" } else { "\"" };
    let mut first_digits = itoa::Buffer::new();
    let mut second_digits = itoa::Buffer::new();
    let first = first_digits.format(first);
    let second = second_digits.format(second);
    let parts = ["[", quote, first, quote, ",", quote, second, quote, "]"];
    write_joined_word(parts.map(str::as_bytes), notation, out);
}

fn write_integer(number: i64, notation: Notation, out: &mut Vec<u8>) {
    match notation {
        Notation::Avro => avro::write_long(number, out),
        _ => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
    }
}

pub fn source_schema() -> Schema {
    let name = "io.debezium.connector.postgresql.Source".into();
    Schema::logical("struct", name)
        .required()
        .with_fields(SOURCE_FIELDS.map(|field| (field.name, field.schema())))
}

pub fn transaction_schema() -> Schema {
    Schema::logical("struct", "event.block".into())
        .with_fields(TRANSACTION_FIELDS.map(|field| (field.name, field.schema().required())))
}

/// Debezium's id for a transaction. Its second part is the LSN of the record that has the id, and so it varies.
pub fn transaction_id(xid: u32, lsn: Lsn) -> String {
    format!("{xid}:{}", lsn.0)
}

/// Returns a struct of `fields`, with their values for one change.
pub fn block(
    fields: &[EnvelopeField],
    names: &SourceNames<'_>,
    origin: &ChangeOrigin<'_>,
    op: Op,
) -> Datum<'static> {
    Datum::Struct(fields.iter().map(|field| (field.name.into(), field.datum(names, origin, op))).collect())
}
