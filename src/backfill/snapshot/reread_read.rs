//! Reads the rows that have some given keys, as one chunk, and turns that chunk into records.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use outfall_core::capture::{ChangeOrigin, EncodedKey};
use outfall_core::checkpoint::TableSnapshot;
use outfall_core::description::WantedKey;
use outfall_core::event::{Batch, Value};
use outfall_core::fault::{Code, Fault};

use super::chunk::{Chunk, ChunkReader};
use super::publish::TableEncoders;
use super::table_session::Hindrance;
use super::window::NewerChanges;
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline::decoder::ReceivedSignal;

/// The keys that one read asks for.
pub struct KeyGroup {
    /// The numbers of the key's columns.
    pub columns: Vec<u16>,
    pub keys: Vec<WantedKey>,
}

impl KeyGroup {
    /// Reads the rows, and sends a signal with `token`. It first waits for the table's writers, for up to `wait_limit`.
    pub async fn read(
        &self,
        reader: &mut ChunkReader,
        (oid, encoders): (u32, &TableEncoders),
        token: u64,
        wait_limit: Duration,
    ) -> Result<Chunk, Hindrance> {
        let snapshot = TableSnapshot::new(oid, encoders.description.name.clone(), None);
        let began = Instant::now();
        loop {
            match reader.session.pass_earlier_writers(&snapshot).await {
                Err(Hindrance::Busy(Some(_))) if began.elapsed() < wait_limit => {}
                outcome => break outcome?,
            }
        }
        let chunk =
            reader.read_keys(snapshot, (&self.columns, &self.keys), |it| encoders.record_columns(it)).await?;
        chunk.check_size()?;
        reader.session.signal(&chunk.table, token).await?;
        Ok(chunk)
    }

    /// Appends the records for a chunk that has every row of these keys. The newer changes are given once by the key
    /// that identifies a row, and once by the record key.
    pub fn records(
        &self,
        chunk: &Chunk,
        (newer_rows, newer_keys): (&NewerChanges<'_>, &NewerChanges<'_>),
        encoders: &TableEncoders,
        signal: &ReceivedSignal,
        (filter, batch): (&mut DeadLetterFilter, &mut Batch),
    ) -> Result<(), Fault> {
        let table = &*chunk.table.definition;
        let encoder = encoders.build_writer(table)?;
        let index_of = |number: &u16| table.streamed_attributes().position(|it| it.number == *number);
        let Some(indexes) = self.columns.iter().map(index_of).collect::<Option<Vec<_>>>() else {
            let cause = format!("{} has lost a column of its key", table.name);
            return Err(Fault::new(Code::Table, cause, "Resync the table."));
        };
        let time_us = chunk.table.time_us;
        let mut origin = ChangeOrigin {
            position: signal.first,
            xid: signal.xid,
            commit_time_us: time_us,
            read_at_us: time_us,
            ..ChangeOrigin::default()
        };
        let mut rows = Vec::new();
        let mut row_counts = HashMap::<_, usize>::new();
        for index in 0..chunk.len() {
            let mut row = Vec::from_iter(chunk.row(index));
            let key = Vec::from_iter(indexes.iter().map(|index| text_of(row[*index])));
            // A row that the row filter cannot judge fails when it is written.
            if encoder.admits(&row, origin.position).unwrap_or(true) {
                *row_counts.entry(key.clone()).or_default() += 1;
            }
            if newer_rows.bring_up_to_date(&mut row) {
                rows.push((key, row));
            }
        }
        let unique_keys =
            HashSet::<_>::from_iter(self.keys.iter().filter(|key| key.must_be_unique).map(texts_of));
        rows.retain(|(key, _)| {
            !unique_keys.contains(key) || row_counts.get(key).is_none_or(|count| *count == 1)
        });

        // The deletes come first, because a key that Postgres now prints differently may still have the same encoding.
        for key in self.keys.iter().filter(|key| key.may_be_extra) {
            let texts = texts_of(key);
            let mut row = vec![Value::Null; chunk.is_read.len()];
            for (index, text) in indexes.iter().zip(&texts) {
                row[*index] = text.map_or(Value::Null, Value::Text);
            }
            if !row_counts.contains_key(&texts) && !newer_keys.has_changed(&row) {
                filter.admit_missing_row(&encoder, &row, &origin, batch)?;
                origin.position.index += EncodedKey::POSITIONS;
            }
        }
        for (_, row) in rows {
            filter.admit_read_row(&encoder, &row, &origin, batch)?;
            origin.position.index += 1;
        }
        Ok(())
    }
}

fn text_of(value: Value<'_>) -> Option<&[u8]> {
    match value {
        Value::Text(text) => Some(text),
        _ => None,
    }
}

fn texts_of(key: &WantedKey) -> Vec<Option<&[u8]>> {
    key.values.iter().map(|value| value.as_deref().map(str::as_bytes)).collect()
}
