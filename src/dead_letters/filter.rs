//! Decides for each outbox row whether it is published or becomes a dead letter. Every outbox event comes through
//! here, even if the connector keeps no dead letters. The filter first encodes the row into the batch, because only
//! that gives its topic, key and size. It removes the event again if the row becomes a dead letter.
//!
//! One rule keeps each entity's events in order: an event is published only if no earlier event of its entity is
//! waiting. So once a row is bad, each later row of the same entity becomes a dead letter too.

use std::collections::{BTreeMap, HashMap};

use outfall_core::capture::{BadRow, OutboxEncoder};
use outfall_core::event::{Batch, DeadLetter, Entity, Event, Mark, Position, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{format_bytes, with_commas};

use super::held_entities::{HeldEntities, Hold};
use super::held_rows::HeldRows;

/// Returns the reason if an event's topic is already known to reject the event.
pub type TopicRefusal = Box<dyn Fn(Event<'_>) -> Option<String> + Send + Sync>;

/// Why Kafka has refused rows that a query had read, by the table's OID and the record's key. Such a row gets a new
/// position in each run, so a position cannot name it.
pub type RefusedKeys = BTreeMap<(u32, Vec<u8>), String>;

/// The default filter keeps no dead letters, so every bad row is a fault.
#[derive(Default)]
pub struct DeadLetterFilter {
    /// For each source, by its index, whether its bad rows become dead letters.
    pub keeps_bad_rows: Vec<bool>,
    pub max_event_bytes: usize,
    /// The maximum number of bad events, plus the events held behind them.
    pub limit: u64,
    /// The events that become dead letters even if they look valid, each with its cause. Kafka rejected them in an
    /// earlier run, or an operator set them aside.
    pub refusals: HashMap<Position, String>,
    /// Catches an event that a broker would reject. That saves time, because a real rejection ends the run.
    pub topic_refusal: Option<TopicRefusal>,
    pub held: HeldEntities,
    /// The held keys of ordinary tables. `table_filter` has the methods for their rows.
    pub rows: HeldRows,
    /// The rows that become dead letters when a snapshot next reads them.
    pub refused_keys: RefusedKeys,
    /// The events that the stream has yet to bring, but that are already stored as dead letters because an operator
    /// has retried, corrected or discarded them. The filter skips these events. One that is still waiting has a
    /// [`Hold`], which takes effect only when the stream reaches the event's position.
    pub decided: BTreeMap<Position, Option<Hold>>,
    /// If set, a dead letter holds no later events. This is for a command that only inspects rows.
    pub never_holds: bool,
    /// If set, a valid row becomes a dead letter too, without a cause. This is for a command that needs the rows
    /// rather than their events.
    pub keeps_every_row: bool,
    /// The new dead letters. They must be stored before the batch that skips their events is published.
    pub new_dead_letters: Vec<DeadLetter>,
}

impl DeadLetterFilter {
    /// Adds the row's event to `batch`. If the row becomes a dead letter, or `where` leaves it out, adds a mark that its
    /// position was skipped.
    pub fn admit(
        &mut self,
        encoder: &OutboxEncoder,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if self.skip_if_decided(position, batch) {
            return Ok(());
        }
        let keeps_bad_rows = self.keeps_bad_rows_of(encoder);
        // Checking for an empty map first saves hashing the position of every event.
        let refusal = if self.refusals.is_empty() { None } else { self.refusals.remove(&position) };
        let mut written = match encoder.admits(row) {
            Ok(true) => encoder.write(row, position, timestamp_ms, None, batch)?,
            Ok(false) => {
                batch.push_mark(Mark::Skipped(position));
                return Ok(());
            }
            Err(bad) => Err(bad),
        };
        // If a bad row would stop the connector, the filter predicts nothing, and leaves the decision to Kafka.
        if written.is_ok() && keeps_bad_rows {
            written = self.check_last_event(batch);
        }
        let cause = match written {
            Err(bad) if refusal.is_none() && !keeps_bad_rows => {
                return Err(encoder.bad_row_fault(&bad, row, position));
            }
            Err(BadRow(cause)) => Some(cause),
            Ok(()) if refusal.is_none() && !self.keeps_every_row && !self.holds_last_event(batch) => {
                return Ok(());
            }
            Ok(()) => {
                batch.remove_last();
                refusal
            }
        };
        self.keep(encoder.dead_letter(row, position, timestamp_ms, cause), position, batch)
    }

    /// Like [`DeadLetterFilter::admit`], for an event that is known to be bad before it is encoded, such as a WAL
    /// message that cannot be parsed.
    pub fn reject(
        &mut self,
        encoder: &OutboxEncoder,
        row: &[Value<'_>],
        bad: BadRow,
        position: Position,
        timestamp_ms: i64,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if self.skip_if_decided(position, batch) {
            return Ok(());
        }
        if !self.keeps_bad_rows_of(encoder) && self.refusals.remove(&position).is_none() {
            return Err(encoder.fault_with_fix(&bad, row, position, "Correct the program that wrote it."));
        }
        self.keep(encoder.dead_letter(row, position, timestamp_ms, Some(bad.0)), position, batch)
    }

    /// If Kafka would reject the batch's last event, removes that event and returns the cause.
    pub fn check_last_event(&self, batch: &mut Batch) -> Result<(), BadRow> {
        let cause = batch.last_event().and_then(|event| self.predicted_refusal(event));
        let Some(cause) = cause else { return Ok(()) };
        batch.remove_last();
        Err(BadRow(cause))
    }

    /// Returns the cause if Kafka would reject `event`.
    pub(super) fn predicted_refusal(&self, event: Event<'_>) -> Option<String> {
        if event.size_bytes() > self.max_event_bytes {
            let size = format_bytes(event.size_bytes() as u64);
            return Some(format!(
                "at {size} it is larger than \"message.max.bytes\" in [kafka.properties] allows"
            ));
        }
        self.topic_refusal.as_ref().and_then(|refusal| refusal(event))
    }

    /// Registers a waiting dead letter that an earlier run stored. `current_entity` is the entity that its row has
    /// under the current connector file. Fill `decided` before calling this.
    pub fn add_stored(&mut self, dead_letter: &DeadLetter, current_entity: &Entity) {
        let hold = Hold::of(dead_letter, current_entity);
        let position = dead_letter.position.parse().ok();
        match position.and_then(|position| self.decided.get_mut(&position)) {
            Some(decided) => *decided = Some(hold),
            None => self.held.add(&hold),
        }
    }

    /// Returns how many dead letters are waiting.
    pub fn waiting_count(&self) -> u64 {
        self.held.count + self.decided.values().flatten().count() as u64 + self.rows.count()
    }

    /// Returns how many dead letters count towards the limit.
    pub(super) fn stuck_count(&self) -> u64 {
        self.held.stuck + self.rows.count()
    }

    /// Whether anything must be stored before the current batch is queued.
    pub fn has_unstored(&self) -> bool {
        !self.new_dead_letters.is_empty() || !self.rows.outcomes.is_empty()
    }

    /// Continues after a sweep that ended at `position`. `held` replaces all that the filter knew about the dead
    /// letters before that position.
    pub fn resume_after_sweep(&mut self, position: Position, held: HeldEntities) {
        self.decided = self.decided.split_off(&position);
        self.held = held;
    }

    /// Returns the size of the dead letters that have yet to be stored.
    pub fn unstored_bytes(&self) -> usize {
        self.new_dead_letters.iter().map(DeadLetter::size_bytes).sum()
    }

    fn keeps_bad_rows_of(&self, encoder: &OutboxEncoder) -> bool {
        self.keeps_bad_rows.get(encoder.source_index()) == Some(&true)
    }

    fn holds_last_event(&self, batch: &Batch) -> bool {
        batch.last_event().is_some_and(|event| self.held.holds_key(Some(event.topic()), event.key()))
    }

    /// Applies the holds of the decided dead letters up to and including `position`. If the event at `position` is
    /// one of them, marks it as skipped and returns true.
    fn skip_if_decided(&mut self, position: Position, batch: &mut Batch) -> bool {
        while let Some(first) = self.decided.first_entry().filter(|first| *first.key() <= position) {
            let (decided_position, hold) = first.remove_entry();
            if let Some(hold) = hold {
                self.held.add(&hold);
            }
            if decided_position == position {
                batch.push_mark(Mark::Skipped(position));
                return true;
            }
        }
        false
    }

    /// Keeps a new dead letter and marks its position as skipped. At the limit, it fails and changes nothing.
    fn keep(&mut self, dead_letter: DeadLetter, position: Position, batch: &mut Batch) -> Result<(), Fault> {
        let hold = Hold::of(&dead_letter, &dead_letter.entity);
        if self.held.is_stuck(&hold) && self.stuck_count() >= self.limit {
            return Err(self.limit_fault(position));
        }
        if !self.never_holds {
            self.held.add(&hold);
        }
        self.new_dead_letters.push(dead_letter);
        batch.push_mark(Mark::Skipped(position));
        Ok(())
    }

    pub(super) fn limit_fault(&self, position: Position) -> Fault {
        let cause =
            format!("{} events wait as dead letters, which is the limit", with_commas(self.stuck_count()));
        let fix = format!(
            "List them with `outfall dead-letters list {}`. \
             Discard some, or raise `limit` under [dead_letters] and then retry them.",
            Fault::FILE
        );
        Fault::new(Code::DeadLetterLimit, cause, fix).at_position(position)
    }
}

#[cfg(test)]
mod tests {
    use outfall_core::capture::{OutboxConfig, Routing, SourceTarget};
    use outfall_core::event::{Column, ColumnKind, Identifier, TableShape};
    use proptest::prelude::*;

    use super::*;

    /// The test filter accepts an event with a payload of this size.
    const SMALL: usize = 1;
    /// A payload of this size makes a bad event.
    const TOO_LARGE: usize = 600;
    const ILLEGAL_TOPIC: &str = "no good";

    fn encoder() -> OutboxEncoder {
        let columns = ["id", "aggregatetype", "aggregateid", "payload"]
            .map(|name| Column::new(name, ColumnKind::Other));
        let shape = TableShape {
            oid: 1,
            table: outfall_core::testing::table("outbox", 1).name,
            columns: columns.into(),
        };
        let target = SourceTarget::named(Identifier::new("public"), Identifier::new("outbox"));
        OutboxEncoder::new(0, &OutboxConfig::with_defaults(target), &Routing::default(), &shape).unwrap()
    }

    fn filter_with_limit(limit: u64) -> DeadLetterFilter {
        DeadLetterFilter {
            keeps_bad_rows: vec![true],
            max_event_bytes: 500,
            limit,
            ..DeadLetterFilter::default()
        }
    }

    fn admit(
        filter: &mut DeadLetterFilter,
        batch: &mut Batch,
        index: u64,
        topic: &str,
        key: Option<&str>,
        payload_bytes: usize,
    ) -> Result<(), Fault> {
        let payload = vec![b'x'; payload_bytes];
        let row = [
            Value::Text(b"1"),
            Value::Text(topic.as_bytes()),
            key.map_or(Value::Null, |key| Value::Text(key.as_bytes())),
            Value::Text(&payload),
        ];
        filter.admit(&encoder(), &row, Position { index, ..Position::default() }, 0, batch)
    }

    fn published_indexes(batch: &Batch) -> Vec<u64> {
        batch.events().map(|event| event.position().index).collect()
    }

    #[test]
    fn a_row_over_the_limit_is_neither_kept_nor_skipped() {
        let mut filter = filter_with_limit(2);
        let mut batch = Batch::default();
        let mut fault_codes = Vec::new();
        for (index, payload_bytes) in [(0, TOO_LARGE), (1, SMALL), (2, SMALL)] {
            let outcome = admit(&mut filter, &mut batch, index, "a", Some("k"), payload_bytes);
            fault_codes.push(outcome.err().map(|fault| fault.code));
        }
        assert_eq!(fault_codes, [None, None, Some(Code::DeadLetterLimit)]);
        assert_eq!(filter.new_dead_letters.len(), 2);
        assert_eq!(batch.entries().count(), 2);
        assert_eq!(batch.events().count(), 0);
    }

    #[test]
    fn a_decided_event_is_skipped_and_holds_its_entity_only_from_its_position_on() {
        let mut earlier_run = filter_with_limit(9);
        admit(&mut earlier_run, &mut Batch::default(), 0, "a", Some("k"), TOO_LARGE).unwrap();
        let dead_letter = &earlier_run.new_dead_letters[0];
        let waiting = Some(Hold::of(dead_letter, &dead_letter.entity));
        // Each case has the decided dead letter's hold, its index, and which of the events 1, 3 and 5 are published.
        for (hold, index, expected) in
            [(None, 3, &[1, 5][..]), (waiting, 3, &[1]), (waiting, 4, &[1, 3]), (None, 4, &[1, 3, 5])]
        {
            let mut filter = filter_with_limit(9);
            let mut batch = Batch::default();
            filter.decided.insert(Position { index, ..Position::default() }, hold);
            for index in [1, 3, 5] {
                admit(&mut filter, &mut batch, index, "a", Some("k"), SMALL).unwrap();
            }
            assert_eq!(published_indexes(&batch), expected);
            assert_eq!(filter.new_dead_letters.len(), usize::from(hold.is_some()));
        }
    }

    /// Generates rows as a topic, a key, and whether the payload is too large.
    fn rows() -> impl Strategy<Value = Vec<(&'static str, Option<String>, bool)>> {
        let topic = prop::sample::select(vec!["a", "a", "b", "b", ILLEGAL_TOPIC]);
        let key = prop::option::weighted(0.9, "[k-m]");
        prop::collection::vec((topic, key, prop::bool::weighted(0.1)), 0..30)
    }

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        #[test]
        fn a_row_is_published_exactly_if_it_is_valid_and_no_event_of_its_entity_waits(rows in rows()) {
            let mut filter = filter_with_limit(100);
            let mut batch = Batch::default();
            let mut waiting = Vec::new();
            let mut expected = Vec::new();
            for ((topic, key, is_large), index) in rows.iter().zip(0..) {
                let payload_bytes = if *is_large { TOO_LARGE } else { SMALL };
                admit(&mut filter, &mut batch, index, topic, key.as_deref(), payload_bytes).unwrap();
                let is_held = key.is_some()
                    && waiting.iter().any(|(waiting_topic, waiting_key)| {
                        *waiting_key == key && [*topic, ILLEGAL_TOPIC].contains(waiting_topic)
                    });
                if is_held || *is_large || *topic == ILLEGAL_TOPIC {
                    waiting.push((*topic, key));
                } else {
                    expected.push(index);
                }
            }
            prop_assert_eq!(published_indexes(&batch), expected);
            prop_assert_eq!(filter.new_dead_letters.len(), waiting.len());
        }
    }
}
