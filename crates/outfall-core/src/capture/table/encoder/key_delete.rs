//! Writes the records that delete a key of which only the encoded bytes are known.
//!
//! A resync finds such keys in the topic. The row is gone, and the key may even be in an older encoding, so these are
//! the records of a streamed delete without anything that comes from the row.

use super::super::change::{ChangeOrigin, Op};
use super::super::flat::FlatDeletes;
use super::super::record_template::RecordTemplate;
use super::changes::TOMBSTONE_OFFSET;
use super::{ChangeEncoder, Record};
use crate::capture::bad_row::BadRow;
use crate::capture::header;
use crate::event::{Batch, Position};
use crate::fault::Fault;

/// A key as the topic has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedKey {
    pub partition: i32,
    pub bytes: Vec<u8>,
    /// The key no longer hashes to `partition`, and is only removed from there.
    pub is_stray: bool,
}

impl EncodedKey {
    /// The number of positions that the delete of one key takes.
    pub const POSITIONS: u64 = TOMBSTONE_OFFSET + 1;
}

impl ChangeEncoder {
    /// Appends the delete of `key`, and its tombstone if the settings ask for one. An envelope has a null `before`. A
    /// marked flat row would have to invent values, so a tombstone takes its place.
    pub fn write_key_delete(
        &self,
        key: &EncodedKey,
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if key.is_stray {
            return self.write_move_tombstone(&key.bytes, key.partition, origin, batch);
        }
        let mut write = |offset, value| {
            let record = Record { offset, ..Record::new(Op::Delete, None, None, origin) };
            self.write_with_key(key, record, value, batch).map_err(|_| Fault::internal("the delete of a key"))
        };
        match self.flat_deletes {
            None => write(0, Some(&self.value_template))?,
            Some(FlatDeletes::Tombstone | FlatDeletes::Null) => write(0, self.null_template.as_ref())?,
            Some(FlatDeletes::Marked | FlatDeletes::Dropped) => {}
        }
        if self.has_tombstones || self.flat_deletes == Some(FlatDeletes::Marked) {
            write(TOMBSTONE_OFFSET, None)?;
        }
        Ok(())
    }

    /// Appends the tombstone that removes `key` from a partition which it no longer hashes to. No delete event comes
    /// with it, because the row may still exist.
    pub fn write_move_tombstone(
        &self,
        key: &[u8],
        partition: i32,
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let key = EncodedKey { partition, bytes: key.to_vec(), is_stray: true };
        let record = Record::new(Op::Delete, None, None, origin);
        self.write_with_key(&key, record, None, batch).map_err(|_| Fault::internal("the move of a key"))
    }

    fn write_with_key(
        &self,
        key: &EncodedKey,
        record: Record<'_>,
        value: Option<&RecordTemplate>,
        batch: &mut Batch,
    ) -> Result<(), BadRow> {
        let origin = record.change.origin;
        let position = Position { index: origin.position.index + record.offset, ..origin.position };
        let commit_time_ms = origin.commit_time_us / 1000;
        let append = |out: &mut Vec<u8>, bytes: &[u8]| {
            out.extend_from_slice(bytes);
            Ok::<_, BadRow>(())
        };
        let mut event = batch.start_event(self.source_index, position, commit_time_ms);
        event.timestamp(self.default_timestamp.timestamp_ms(commit_time_ms));
        event.topic(|out| append(out, self.topic.as_bytes()))?;
        event.key(|out| append(out, &key.bytes))?;
        event.partition(key.partition);
        event.kind(record.change.op.record_kind(record.is_tombstone));
        if let Some(template) = value {
            event.value(|out| template.write(&self.row, record.change, out))?;
        }
        self.write_headers(record, position, &mut event)?;
        self.write_added_headers(record.change, &mut event)?;
        if key.is_stray {
            event.header(header::MOVED, b"true");
        }
        self.write_schema_headers(true, value, &mut event);
        event.finish();
        Ok(())
    }
}
