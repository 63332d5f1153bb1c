//! Encodes the rows of an outbox that has transforms.

use super::super::topic::check_topic;
use super::super::transformed::OutboxTransforms;
use super::OutboxEncoder;
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::transform::{Content, Record, SchemaHeaders};
use crate::capture::typed::{Datum, Schema};
use crate::event::{Batch, EventWriter, Header, Position, Replay, Value};

impl OutboxEncoder {
    /// Writes all but the headers that come from the metadata.
    pub(super) fn write_transformed(
        &self,
        transforms: &OutboxTransforms,
        row: &[Value<'_>],
        (position, commit_time_ms): (Position, i64),
        replay: Option<&Replay>,
        event: &mut EventWriter<'_>,
    ) -> Result<SchemaHeaders, Unwritten> {
        let headers = event.collect_headers(|event| self.headers.write(row, position, replay, event))?;
        let partition = self.partition(row)?;
        let timestamp_ms = self.timestamp_ms(row)?.or(Some(commit_time_ms));
        let complete =
            |record: &mut Record<'_>| (record.partition, record.timestamp_ms) = (partition, timestamp_ms);
        self.transform(transforms, row, (self.payload.typed(row)?, headers), complete, |topic, record| {
            let record = record.ok_or_else(|| BadRow("its transform Filter drops it".into()))?;
            let replay_topic = replay.and_then(|replay| replay.topic.as_deref());
            let topic = replay_topic.unwrap_or(topic).as_bytes();
            event.topic(|out| check_topic(topic).map(|()| out.extend_from_slice(topic)))?;
            // The row's partition number applies only to the row's own topic.
            if let Some(partition) = partition.filter(|_| replay_topic.is_none()) {
                event.partition(partition);
            }
            transforms.output.write(&record, event)
        })?
    }

    /// Whether a `Filter` drops the row's record. `row` need not be extended.
    pub(super) fn is_filtered_out(&self, row: &[Value<'_>]) -> bool {
        let Some(transforms) = self.transforms.as_ref().filter(|it| it.may_drop_records()) else {
            return false;
        };
        self.paths.with_extended(row, |row, failure| {
            // A bad payload must not pass for a tombstone.
            let Some(value) = self.payload.typed(row).ok().filter(|_| failure.is_none()) else {
                return false;
            };
            self.try_out(transforms, row, value, |_, record| record.is_none()).unwrap_or(false)
        })
    }

    /// Returns the key that the row has after the transforms. This works for many bad rows too.
    pub(super) fn transformed_key(
        &self,
        transforms: &OutboxTransforms,
        row: &[Value<'_>],
    ) -> Option<Vec<u8>> {
        let key = |topic: &str, record: Option<Record<'_>>| transforms.output.key_bytes(&record?, topic);
        let with_value = self.payload.typed(row).and_then(|value| self.try_out(transforms, row, value, key));
        // The steps for a value pass over a tombstone, and so cannot hide the key of a row whose payload is bad.
        with_value.or_else(|_| self.try_out(transforms, row, (Schema::default(), Datum::Null), key)).ok()?
    }

    /// Runs the chain for a record that is not going to be written.
    fn try_out<T>(
        &self,
        transforms: &OutboxTransforms,
        row: &[Value<'_>],
        value: (Schema, Datum<'_>),
        read: impl FnOnce(&str, Option<Record<'_>>) -> T,
    ) -> Result<T, BadRow> {
        let position = Position::default();
        let mut scratch = Batch::default();
        let mut event = scratch.start_event(self.source_index, position, 0);
        let headers = event.collect_headers(|event| self.headers.write(row, position, None, event))?;
        let complete = |record: &mut Record<'_>| {
            record.partition = self.partition(row).ok().flatten();
            record.timestamp_ms = self.timestamp_ms(row).ok().flatten().or(Some(1));
            record.is_lenient = true;
            record.is_never_written = true;
        };
        self.transform(transforms, row, (value, headers), complete, read)
    }

    /// Calls `read` with the topic and the record after the chain. `complete` can change the record before the chain.
    fn transform<T>(
        &self,
        transforms: &OutboxTransforms,
        row: &[Value<'_>],
        ((schema, value), headers): ((Schema, Datum<'_>), Vec<Header>),
        complete: impl FnOnce(&mut Record<'_>),
        read: impl FnOnce(&str, Option<Record<'_>>) -> T,
    ) -> Result<T, BadRow> {
        let mut topic = Vec::new();
        self.topic.render_template(row, &mut topic)?;
        let entrance = transforms.entrance(topic, schema)?;
        let key = match &self.key {
            Some(cell) => cell.datum_alone(cell.text(row)?)?,
            None => Datum::Null,
        };
        let mut record = Record::new(
            Content { shape: &entrance.key, datum: key },
            Content { shape: &entrance.value, datum: value },
            headers,
        );
        complete(&mut record);
        Ok(read(&entrance.route.topic, entrance.route.run(record)?))
    }
}
