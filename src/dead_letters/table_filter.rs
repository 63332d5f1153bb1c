//! Decides for each change and each read row of an ordinary table whether it is published. It does no I/O.
//!
//! A row that cannot be published becomes a dead letter, and its key is then held. The key's later changes are dropped,
//! because an update may lack the large values that it left alone, and a consumer would take them from a stale row.
//!
//! A record that needs nothing from earlier ones can release the key. These are tried:
//!
//! - a delete;
//! - a row that a retry, a snapshot or a resync has read;
//! - once a retry is requested, a change that has the whole row. It may supersede the row that the retry reads.

use std::ops::RangeInclusive;

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, EncodedKey, row_fault};
use outfall_core::event::{Batch, Mark, Position, RowChange, Value};
use outfall_core::fault::Fault;

use super::filter::DeadLetterFilter;
use super::held_rows::RowId;

/// A change of a key has the positions of a delete and its tombstone, and then that of an insert.
const INSERT_OFFSET: u64 = 2;
const LACKS_VALUES: &str = "its key was changed, and its large values are only in the records of the old key";

/// The records for one key, which are published or dropped together.
struct Attempt<'a> {
    encoder: &'a ChangeEncoder,
    row: &'a [Value<'a>],
    /// The positions that the records can have, apart from those that the checkpoint covers.
    positions: RangeInclusive<Position>,
    timestamp_ms: i64,
    content: Content,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    /// An update that lacks a value which it did not change.
    PartOfRow,
    WholeRow,
    Delete,
    /// The present row, as a query has found it.
    ReadRow,
    /// A query has found no row, or one that the row filter drops.
    MissingRow,
}

impl<'a> Attempt<'a> {
    fn new(
        encoder: &'a ChangeEncoder,
        (row, content): (&'a [Value<'a>], Content),
        origin: &ChangeOrigin<'_>,
        position_count: u64,
    ) -> Attempt<'a> {
        let at = |offset| Position { index: origin.position.index + offset, ..origin.position };
        let positions = at(origin.published_positions)..=at(position_count - 1);
        Attempt { encoder, row, positions, timestamp_ms: origin.commit_time_us / 1000, content }
    }

    fn of_change(encoder: &'a ChangeEncoder, change: &'a RowChange<'a>, origin: &ChangeOrigin<'_>) -> Self {
        let content = match change {
            RowChange::Delete(_) => Content::Delete,
            _ if change.row().contains(&Value::Unsent) => Content::PartOfRow,
            _ => Content::WholeRow,
        };
        Attempt::new(encoder, (change.row(), content), origin, change.max_events())
    }

    fn id(&self) -> RowId {
        row_id(self.encoder, self.row)
    }

    fn fault(&self, why: &str) -> Fault {
        self.encoder.fault(
            self.row,
            why,
            *self.positions.start(),
            "Change the row, or the limit that it breaks.",
        )
    }
}

impl DeadLetterFilter {
    /// Adds the records of `change` to `batch`, apart from those of a key that is or becomes held. `write` appends the
    /// records of a change.
    pub fn admit_change(
        &mut self,
        encoder: &ChangeEncoder,
        change: &RowChange<'_>,
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
        write: impl Fn(&RowChange<'_>, &ChangeOrigin<'_>, &mut Batch) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (old, new) = match change {
            RowChange::Truncate => return write(change, origin, batch),
            _ if origin.published_positions >= change.max_events() => return Ok(()),
            RowChange::Update(Some(old), new) if changes_key(encoder, &old.values, new) => (old, new),
            _ => {
                let attempt = Attempt::of_change(encoder, change, origin);
                return self.admit_key(&attempt, batch, |batch| write(change, origin, batch));
            }
        };
        let whole = Attempt::of_change(encoder, change, origin);
        let is_decided = self.rows.is_decided_within(&whole.positions);
        self.rows.reach_up_to(origin.position);
        let is_held = |row| self.rows.concerns(encoder.table_oid()) && self.rows.holds(row_id(encoder, row));
        if !is_decided && !is_held(&old.values) && !is_held(new) {
            match self.try_records(&whole, batch, |batch| write(change, origin, batch)) {
                Err(_) if encoder.keeps_bad_rows() && encoder.dead_letter_obstacle().is_none() => {}
                Err(fault) => return self.keep_row(&whole, fault),
                Ok(()) => return Ok(()),
            }
        }

        // Each key now has its own fate, so the records must not refer to each other.
        let delete = RowChange::Delete(old.clone());
        if origin.published_positions < INSERT_OFFSET {
            let attempt = Attempt::of_change(encoder, &delete, origin);
            self.admit_key(&attempt, batch, |batch| write(&delete, origin, batch))?;
        }
        let position = Position { index: origin.position.index + INSERT_OFFSET, ..origin.position };
        let origin = ChangeOrigin { position, published_positions: 0, ..*origin };
        let insert = RowChange::Insert(new.clone());
        let attempt = Attempt::of_change(encoder, &insert, &origin);
        self.admit_key(&attempt, batch, |batch| match attempt.content {
            Content::PartOfRow => Err(attempt.fault(LACKS_VALUES)),
            _ => write(&insert, &origin, batch),
        })
    }

    /// Like [`DeadLetterFilter::admit_change`], for a row that a query has read. The batch gets no mark.
    pub fn admit_read_row(
        &mut self,
        encoder: &ChangeEncoder,
        row: &[Value<'_>],
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let attempt = Attempt::new(encoder, (row, Content::ReadRow), origin, 1);
        let refusal = self.take_refused_key(&attempt);
        self.admit_key(&attempt, batch, |batch| match refusal {
            Some(cause) => Err(attempt.fault(&cause)),
            None => encoder.write_snapshot_row(row, origin, batch),
        })
    }

    /// The same, for a key for which a query has found no row. `row` has only that key.
    pub fn admit_missing_row(
        &mut self,
        encoder: &ChangeEncoder,
        row: &[Value<'_>],
        origin: &ChangeOrigin<'_>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let attempt = Attempt::new(encoder, (row, Content::MissingRow), origin, EncodedKey::POSITIONS);
        let refusal = self.take_refused_key(&attempt);
        self.admit_key(&attempt, batch, |batch| match refusal {
            Some(cause) => Err(attempt.fault(&cause)),
            None => encoder.write_missing_row(row, origin, batch),
        })
    }

    /// Returns why Kafka has refused the row in an earlier run. A retry must really be sent, so it gets no answer.
    fn take_refused_key(&mut self, attempt: &Attempt<'_>) -> Option<String> {
        if self.refused_keys.is_empty() {
            return None;
        }
        let key = attempt.encoder.record_key(attempt.row)?;
        let cause = self.refused_keys.remove(&(attempt.encoder.table_oid(), key))?;
        (!self.rows.is_retried(attempt.id())).then_some(cause)
    }

    fn admit_key(
        &mut self,
        attempt: &Attempt<'_>,
        batch: &mut Batch,
        write: impl FnOnce(&mut Batch) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let entries_before = batch.len();
        self.rows.reach_up_to(*attempt.positions.start());
        let is_decided = self.rows.is_decided_within(&attempt.positions);
        let id = self.rows.concerns(attempt.encoder.table_oid()).then(|| attempt.id());
        match id.filter(|id| self.rows.holds(*id)) {
            _ if is_decided => {}
            Some(id) if self.may_release(id, attempt.content) => {
                match self.try_records(attempt, batch, write) {
                    Ok(()) => match batch.events_from(entries_before).next() {
                        Some(first) => self.rows.release(id, first.position()),
                        // The section publishes no deletes.
                        None if attempt.content == Content::MissingRow => {
                            self.rows.release(id, *attempt.positions.start())
                        }
                        // The row is outside the row filter, and the topic may still have a version from inside it.
                        None => {}
                    },
                    Err(fault) => self.rows.fail_retry(id, row_fault::reason(&fault)),
                }
            }
            Some(_) => {}
            None => match self.try_records(attempt, batch, write) {
                Ok(()) => return Ok(()),
                Err(fault) => self.keep_row(attempt, fault)?,
            },
        }
        let is_streamed = !matches!(attempt.content, Content::ReadRow | Content::MissingRow);
        if is_streamed && batch.len() == entries_before {
            batch.push_mark(Mark::Skipped(*attempt.positions.end()));
        }
        Ok(())
    }

    fn may_release(&self, id: RowId, content: Content) -> bool {
        match content {
            Content::Delete | Content::ReadRow | Content::MissingRow => true,
            Content::WholeRow => self.rows.is_retried(id),
            Content::PartOfRow => false,
        }
    }

    /// Appends the attempt's records. If one of them is bad, it appends none.
    fn try_records(
        &self,
        attempt: &Attempt<'_>,
        batch: &mut Batch,
        write: impl FnOnce(&mut Batch) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let entries_before = batch.len();
        let mut outcome = write(batch);
        // If a bad row would stop the connector, the filter predicts nothing, and leaves the decision to Kafka.
        let predicts = attempt.encoder.keeps_bad_rows();
        if outcome.is_ok() && (predicts || !self.refusals.is_empty()) {
            let cause = batch.events_from(entries_before).find_map(|event| {
                let known =
                    if self.refusals.is_empty() { None } else { self.refusals.get(&event.position()) };
                known.cloned().or_else(|| self.predicted_refusal(event).filter(|_| predicts))
            });
            outcome = cause.map_or(Ok(()), |cause| Err(attempt.fault(&cause)));
        }
        if outcome.is_err() {
            batch.truncate(entries_before);
        }
        outcome
    }

    /// Keeps the row as a new dead letter, and holds its key. Fails if the row cannot become one.
    fn keep_row(&mut self, attempt: &Attempt<'_>, fault: Fault) -> Result<(), Fault> {
        let position = *attempt.positions.start();
        let letter = attempt.encoder.dead_letter(attempt.row, fault, position, attempt.timestamp_ms)?;
        if self.never_holds {
            return Ok(());
        }
        if self.stuck_count() >= self.limit {
            return Err(self.limit_fault(position));
        }
        self.rows.add(&letter);
        self.new_dead_letters.push(letter);
        Ok(())
    }
}

fn row_id(encoder: &ChangeEncoder, row: &[Value<'_>]) -> RowId {
    RowId::new(encoder.table_oid(), encoder.letter_key(row))
}

/// A key column whose old value is not in the WAL counts as unchanged.
fn changes_key(encoder: &ChangeEncoder, old: &[Value<'_>], new: &[Value<'_>]) -> bool {
    encoder.letter_key(old).zip(encoder.letter_key(new)).any(|(old, new)| old.is_some() && old != new)
}
