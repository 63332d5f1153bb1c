//! Turns a row that cannot be published into a dead letter, which has only the row's key and the cause.

use super::super::change::{ChangeOrigin, Op};
use super::super::row_fault;
use super::{ChangeEncoder, Record};
use crate::capture::bad_row::BadRow;
use crate::event::{Batch, DeadLetter, Entity, LetterKind, Position, Value};
use crate::fault::Fault;

impl ChangeEncoder {
    pub fn table_oid(&self) -> u32 {
        self.letter_key.shape.oid
    }

    /// Whether the table's section has `on_error = "dead-letter"`.
    pub fn keeps_bad_rows(&self) -> bool {
        self.keeps_bad_rows
    }

    /// Returns why the table's rows cannot become dead letters, if they cannot.
    pub fn dead_letter_obstacle(&self) -> Option<&'static str> {
        self.letter_key.obstacle
    }

    /// Returns the values of the row's key, in the order of the table's columns. A value that `row` lacks is `None`.
    pub fn letter_key<'a>(&'a self, row: &'a [Value<'a>]) -> impl Iterator<Item = Option<&'a [u8]>> + Clone {
        self.letter_key.indexes.iter().map(|index| match row.get(*index) {
            Some(Value::Text(text)) => Some(*text),
            _ => None,
        })
    }

    /// Returns the dead letter for `row`, which has only the row's key. If the row cannot become one, this returns
    /// `fault`, with a fix that says why not or that offers the setting.
    pub fn dead_letter(
        &self,
        row: &[Value<'_>],
        fault: Fault,
        position: Position,
        timestamp_ms: i64,
    ) -> Result<DeadLetter, Fault> {
        let values = self.letter_key(row).collect::<Option<Vec<_>>>();
        let key = match (values.ok_or("the change lacks its key"), self.letter_key.obstacle) {
            (_, Some(obstacle)) | (Err(obstacle), _) if self.keeps_bad_rows => {
                let fix =
                    format!("{} The table cannot keep it as a dead letter, because {obstacle}.", fault.fix);
                return Err(Fault { fix, ..fault });
            }
            (Ok(key), None) if self.keeps_bad_rows => key,
            (Ok(_), None) => return Err(row_fault::offering_dead_letter(fault)),
            _ => return Err(fault),
        };
        Ok(DeadLetter {
            kind: LetterKind::Row,
            position: position.to_string(),
            shape: self.letter_key.shape.clone(),
            id: Some(key.join(&b',')),
            entity: Entity { topic: Some(self.topic.clone()), key: self.record_key(row) },
            cells: key.iter().map(|value| Some(value.to_vec())).collect(),
            timestamp_ms,
            cause: Some(row_fault::reason(&fault).to_owned()),
        })
    }

    /// Returns the key of the row's records, or `None` if it has none or it cannot be encoded.
    pub fn record_key(&self, row: &[Value<'_>]) -> Option<Vec<u8>> {
        self.encode_key(row, &mut Batch::default()).ok()?
    }

    pub(super) fn encode_key(
        &self,
        row: &[Value<'_>],
        scratch: &mut Batch,
    ) -> Result<Option<Vec<u8>>, BadRow> {
        if let Some(transforms) = self.transforms.as_ref().filter(|it| it.changes_records) {
            return self.transformed_key(transforms, row);
        }
        let origin = ChangeOrigin::default();
        scratch.clear();
        let mut event = scratch.start_event(self.source_index, origin.position, 0);
        self.write_key(Record::new(Op::Read, None, Some(row), &origin).change, &mut event)?;
        event.finish();
        Ok(scratch.last_event().and_then(|event| event.key()).map(<[u8]>::to_vec))
    }
}
