//! Debezium's heartbeat, whose key names the connector and whose value has the time.

use std::sync::Arc;

use super::encoder::{SideEncoder, SideTopic, Stamp, filled, required};
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::derived::SchemaIds;
use crate::capture::transform::Shape;
use crate::capture::typed::Datum;
use crate::event::Batch;

#[derive(Debug)]
pub struct HeartbeatEncoder {
    encoder: SideEncoder,
    key: Shape,
    value: Shape,
    prefix: String,
}

impl HeartbeatEncoder {
    pub fn new(settings: &SideTopic, ids: Option<Arc<dyn SchemaIds>>) -> Result<HeartbeatEncoder, BadRow> {
        let encoder = SideEncoder::new(settings, ids)?;
        Ok(HeartbeatEncoder {
            key: encoder.struct_shape(
                "io.debezium.connector.common.ServerNameKey",
                [("serverName", required("string"))],
            ),
            value: encoder
                .struct_shape("io.debezium.connector.common.Heartbeat", [("ts_ms", required("int64"))]),
            prefix: settings.prefix.clone(),
            encoder,
        })
    }

    pub fn write(&self, time_ms: i64, batch: &mut Batch) -> Result<(), Unwritten> {
        let parts =
            [filled(&self.key, [Datum::text(&self.prefix)]), filled(&self.value, [Datum::number(time_ms)])];
        self.encoder.write(parts, Some(0), Stamp { time_ms, ..Stamp::default() }, batch)
    }
}
