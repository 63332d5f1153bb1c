//! Debezium's `BEGIN` and `END` records. The `END` says how many events each table has had in the transaction.

use std::sync::Arc;

use indexmap::IndexMap;

use super::encoder::{SideEncoder, SideTopic, Stamp, filled, required};
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::derived::SchemaIds;
use crate::capture::table::change::EventOrder;
use crate::capture::table::envelope_field::transaction_id;
use crate::capture::transform::Shape;
use crate::capture::typed::{Datum, Schema, sort_like_hash_map};
use crate::event::{Batch, Lsn, TableName};

/// The events of one transaction so far.
#[derive(Debug, Default)]
pub struct EventCounts {
    total: u64,
    by_table: IndexMap<TableName, u64, foldhash::fast::RandomState>,
}

impl EventCounts {
    /// Counts `count` events of `table`, and returns the order of the first.
    pub fn add(&mut self, table: &TableName, count: u64) -> EventOrder {
        let earlier = self.by_table.get(table).copied().unwrap_or(0);
        let order = EventOrder { in_transaction: self.total + 1, in_table: earlier + 1 };
        self.total += count;
        match self.by_table.get_mut(table) {
            Some(known) => *known += count,
            None if count > 0 => drop(self.by_table.insert(table.clone(), count)),
            None => {}
        }
        order
    }

    /// The name under which all WAL messages are counted. Debezium prints the address of a Java object there.
    pub fn messages_table() -> TableName {
        TableName { schema: String::new(), name: "LOGICAL_DECODING_MESSAGE".into() }
    }
}

pub enum Boundary<'a> {
    Begin,
    End(&'a EventCounts),
}

#[derive(Debug)]
pub struct TransactionEncoder {
    encoder: SideEncoder,
    key: Shape,
    value: Shape,
}

impl TransactionEncoder {
    pub fn new(settings: &SideTopic, ids: Option<Arc<dyn SchemaIds>>) -> Result<TransactionEncoder, BadRow> {
        let encoder = SideEncoder::new(settings, ids)?;
        let collection = Schema::logical("struct", "event.collection".into())
            .with_fields([("data_collection", required("string")), ("event_count", required("int64"))]);
        let fields = [
            ("status", required("string")),
            ("id", required("string")),
            ("event_count", Schema::of("int64")),
            ("data_collections", Schema::array(collection)),
            ("ts_ms", required("int64")),
        ];
        Ok(TransactionEncoder {
            key: encoder.struct_shape(
                "io.debezium.connector.common.TransactionMetadataKey",
                [("id", required("string"))],
            ),
            value: encoder.struct_shape("io.debezium.connector.common.TransactionMetadataValue", fields),
            encoder,
        })
    }

    /// `lsn` is the one that Postgres has sent with the transaction's begin or commit.
    pub fn write(
        &self,
        boundary: Boundary<'_>,
        (xid, lsn): (u32, Lsn),
        stamp: Stamp,
        batch: &mut Batch,
    ) -> Result<(), Unwritten> {
        let id = Datum::text(transaction_id(xid, lsn));
        let (status, total, collections) = match boundary {
            Boundary::Begin => ("BEGIN", Datum::Null, Datum::Null),
            Boundary::End(counts) => ("END", Datum::number(counts.total), collections(counts)),
        };
        let value = [Datum::text(status), id.clone(), total, collections, Datum::number(stamp.time_ms)];
        self.encoder.write([filled(&self.key, [id]), filled(&self.value, value)], None, stamp, batch)
    }
}

fn collections(counts: &EventCounts) -> Datum<'static> {
    let named = |(table, count): (&TableName, &u64)| {
        let dot = if table.schema.is_empty() { "" } else { "." };
        (format!("{}{dot}{}", table.schema, table.name), *count)
    };
    let mut tables = Vec::from_iter(counts.by_table.iter().map(named));
    sort_like_hash_map(&mut tables, |(name, _)| name);
    let entry = |(name, count): (String, u64)| {
        Datum::Struct(vec![
            ("data_collection".into(), Datum::text(name)),
            ("event_count".into(), Datum::number(count)),
        ])
    };
    Datum::List(tables.into_iter().map(entry).collect())
}
