//! What a record says about its change besides the rows: Debezium's `source`, its `op` and its times.

use std::io::Write;

use super::encoder::ChangeOrigin;
use crate::capture::typed::{Datum, Schema};
use crate::event::TableName;

/// One field of the envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EnvelopeField {
    pub name: &'static str,
    pub is_in_source: bool,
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
    /// Always null, and of this type.
    Absent(&'static str),
    Snapshot,
    Sequence,
    Xid,
    Lsn,
    Op,
    /// In units of this many nanoseconds.
    CommitTime(i64),
    ReadTime(i64),
}

const fn source(name: &'static str, kind: Kind, is_required: bool) -> EnvelopeField {
    EnvelopeField { name, is_in_source: true, kind, is_required }
}

const fn outer(name: &'static str, kind: Kind, is_required: bool) -> EnvelopeField {
    EnvelopeField { name, is_in_source: false, kind, is_required }
}

pub const SOURCE: [EnvelopeField; 16] = [
    source("version", Kind::Version, true),
    source("connector", Kind::Connector, true),
    source("name", Kind::Prefix, true),
    source("ts_ms", Kind::CommitTime(1_000_000), true),
    source("snapshot", Kind::Snapshot, false),
    source("db", Kind::Database, true),
    source("sequence", Kind::Sequence, false),
    source("ts_us", Kind::CommitTime(1000), false),
    source("ts_ns", Kind::CommitTime(1), false),
    source("schema", Kind::Schema, true),
    source("table", Kind::Table, true),
    source("txId", Kind::Xid, false),
    source("lsn", Kind::Lsn, false),
    source("xmin", Kind::Absent("int64"), false),
    source("origin", Kind::Absent("string"), false),
    source("origin_lsn", Kind::Absent("int64"), false),
];

pub const OUTER: [EnvelopeField; 4] = [
    outer("op", Kind::Op, true),
    outer("ts_ms", Kind::ReadTime(1_000_000), false),
    outer("ts_us", Kind::ReadTime(1000), false),
    outer("ts_ns", Kind::ReadTime(1), false),
];

/// The names that do not change from row to row.
pub struct Names<'a> {
    pub prefix: &'a str,
    pub database: &'a str,
    pub table: &'a TableName,
}

impl EnvelopeField {
    /// Such as `op`, `source.ts_ms`, or `table` for a field that only the source has.
    pub fn parse(path: &str) -> Option<EnvelopeField> {
        let (name, outer) =
            path.trim().strip_prefix("source.").map_or((path.trim(), &OUTER[..]), |name| (name, &[]));
        outer.iter().chain(&SOURCE).find(|fact| fact.name.eq_ignore_ascii_case(name)).copied()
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
            Kind::Xid | Kind::Lsn | Kind::CommitTime(_) | Kind::ReadTime(_) => Schema::of("int64"),
            _ => Schema::of("string"),
        };
        Schema { is_optional: !self.is_required, ..schema }
    }

    /// `None`: it depends on the change.
    pub fn constant(self, names: &Names<'_>) -> Option<Datum<'static>> {
        Some(Datum::text(match self.kind {
            Kind::Version => env!("CARGO_PKG_VERSION"),
            Kind::Connector => "postgresql",
            Kind::Prefix => names.prefix,
            Kind::Database => names.database,
            Kind::Schema => &names.table.schema,
            Kind::Table => &names.table.name,
            Kind::Absent(_) => return Some(Datum::Null),
            _ => return None,
        }))
    }

    /// One that is not constant.
    pub fn write(self, origin: &ChangeOrigin<'_>, op: u8, is_json: bool, out: &mut Vec<u8>) {
        let (quote, inner) = if is_json { (&b"\""[..], "\\\"") } else { (&b""[..], "\"") };
        let text = |text: &[u8], out: &mut Vec<u8>| {
            [quote, text, quote].iter().for_each(|part| out.extend_from_slice(part))
        };
        let time = |micros: i64, unit: i64| {
            if unit == 1 { micros.saturating_mul(1000) } else { micros / (unit / 1000) }
        };
        let lsn = origin.position.change_lsn.0;
        let _ = match self.kind {
            Kind::Snapshot => return text(if op == b'r' { b"true" } else { b"false" }, out),
            Kind::Op => return text(&[op], out),
            Kind::Sequence => {
                out.extend_from_slice(quote);
                let _ = write!(out, "[{inner}{}{inner},{inner}{lsn}{inner}]", origin.position.commit_lsn.0);
                return out.extend_from_slice(quote);
            }
            Kind::Xid => write!(out, "{}", origin.xid),
            Kind::Lsn => write!(out, "{lsn}"),
            Kind::CommitTime(unit) => write!(out, "{}", time(origin.commit_time_us, unit)),
            Kind::ReadTime(unit) => write!(out, "{}", time(origin.read_at_us, unit)),
            _ => return,
        };
    }
}

pub fn source_schema() -> Schema {
    let name = "io.debezium.connector.postgresql.Source".into();
    Schema::logical("struct", name).required().with_fields(SOURCE.map(|fact| (fact.name, fact.schema())))
}

pub fn transaction_schema() -> Schema {
    let fields = [("id", "string"), ("total_order", "int64"), ("data_collection_order", "int64")];
    Schema::logical("struct", "event.block".into())
        .with_fields(fields.map(|(name, kind)| (name, Schema::of(kind).required())))
}
