//! Decides, for each row, between publishing it and keeping it as a dead letter.
//!
//! One rule keeps order: an event is published only while no earlier event of its entity waits. A
//! bad row starts the wait, and each later row of that entity joins it.

use std::collections::{BTreeMap, HashMap};

use outfall_core::capture::{BadRow, OutboxEncoder};
use outfall_core::event::{Batch, DeadLetter, Entity, Event, Mark, Position, Value};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{format_bytes, with_commas};

use super::held_entities::{HeldEntities, Hold};

pub type TopicRefusal = Box<dyn Fn(Event<'_>) -> Option<String> + Send + Sync>;

/// By default it keeps nothing, and a bad row is a fault.
#[derive(Default)]
pub struct DeadLetterFilter {
    /// For each outbox, whether its bad rows become dead letters.
    pub keeps_bad_rows: Vec<bool>,
    pub max_event_bytes: usize,
    pub limit: u64,
    /// Rows to keep whatever they look like, each with its cause.
    pub refusals: HashMap<Position, String>,
    /// Says why an event's topic is known to refuse it. It saves the restart that a broker's refusal costs.
    pub topic_refusal: Option<TopicRefusal>,
    pub held: HeldEntities,
    /// The events still to come that are dead letters already, since an operator has decided on them.
    /// They are passed over. One that still waits holds its entity from its position on.
    pub decided: BTreeMap<Position, Option<Hold>>,
    /// For a reader that only looks at rows, and has no order to keep.
    pub never_holds: bool,
    /// For a reader that wants rows and no events: a sound row becomes a letter too, without a cause.
    pub keeps_every_row: bool,
    /// They must be stored before the batch that passes over them is published.
    pub letters: Vec<DeadLetter>,
}

impl DeadLetterFilter {
    /// Adds the row's event to `batch`, or else a mark that it was passed over.
    pub fn admit(
        &mut self,
        binding: &OutboxEncoder,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if self.pass_decided(position, batch) {
            return Ok(());
        }
        let keeps_bad_rows = self.keeps_bad_rows.get(binding.source_index()) == Some(&true);
        let refusal = if self.refusals.is_empty() { None } else { self.refusals.remove(&position) };
        // Where a bad row stops the connector, Kafka has the last word.
        let cause = match (
            binding
                .write(row, position, timestamp_ms, None, batch)
                .and_then(|()| if keeps_bad_rows { self.check_last(batch) } else { Ok(()) }),
            refusal,
        ) {
            (Err(bad), None) if !keeps_bad_rows => return Err(binding.bad_row_fault(&bad, row, position)),
            (Err(BadRow(why)), _) => Some(why),
            (Ok(()), None)
                if !self.keeps_every_row
                    && !batch
                        .last_event()
                        .is_some_and(|event| self.held.holds_parts(Some(event.topic()), event.key())) =>
            {
                return Ok(());
            }
            (Ok(()), refusal) => {
                batch.remove_last();
                refusal
            }
        };
        self.keep(binding.dead_letter(row, position, timestamp_ms, cause), position, batch)
    }

    /// As [`DeadLetterFilter::admit`], for what is bad before it is a row.
    pub fn reject(
        &mut self,
        binding: &OutboxEncoder,
        row: &[Value<'_>],
        bad: BadRow,
        position: Position,
        timestamp_ms: i64,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if self.pass_decided(position, batch) {
            return Ok(());
        }
        if self.keeps_bad_rows.get(binding.source_index()) != Some(&true)
            && self.refusals.remove(&position).is_none()
        {
            return Err(binding.fault_with_fix(&bad, row, position, "Correct the program that wrote it."));
        }
        self.keep(binding.dead_letter(row, position, timestamp_ms, Some(bad.0)), position, batch)
    }

    /// Takes the batch's last event back if Kafka would refuse it.
    pub fn check_last(&self, batch: &mut Batch) -> Result<(), BadRow> {
        let Some(event) = batch.last_event() else { return Ok(()) };
        let why = if event.size_bytes() > self.max_event_bytes {
            let size = format_bytes(event.size_bytes() as u64);
            Some(format!("at {size} it is larger than \"message.max.bytes\" in [kafka.properties] allows"))
        } else {
            self.topic_refusal.as_ref().and_then(|refusal| refusal(event))
        };
        why.map_or(Ok(()), |why| {
            batch.remove_last();
            Err(BadRow(why))
        })
    }

    /// Takes up the decided letters as far as `position`. Returns whether the event there is one of them.
    fn pass_decided(&mut self, position: Position, batch: &mut Batch) -> bool {
        while let Some(first) = self.decided.first_entry().filter(|first| *first.key() <= position) {
            let (at, hold) = first.remove_entry();
            hold.inspect(|hold| self.held.add(hold));
            if at == position {
                batch.push_mark(Mark::Skipped(position));
                return true;
            }
        }
        false
    }

    /// Takes in a stored letter that waits. `entity` is the one that its row has now.
    pub fn add_stored(&mut self, letter: &DeadLetter, entity: &Entity) {
        let hold = Hold::of(letter, entity);
        match letter.position.parse().ok().and_then(|position| self.decided.get_mut(&position)) {
            Some(decided) => *decided = Some(hold),
            None => self.held.add(&hold),
        }
    }

    /// How many dead letters wait.
    pub fn waiting(&self) -> u64 {
        self.held.count + self.decided.values().flatten().count() as u64
    }

    /// Takes `held` as the entities that wait at `position`.
    pub fn restart_at(&mut self, position: Position, held: HeldEntities) {
        self.decided = self.decided.split_off(&position);
        self.held = held;
    }

    fn keep(&mut self, letter: DeadLetter, position: Position, batch: &mut Batch) -> Result<(), Fault> {
        let hold = Hold::of(&letter, &letter.entity);
        if self.held.is_stuck(&hold) && self.held.stuck >= self.limit {
            return Err(self.too_many(position));
        }
        if !self.never_holds {
            self.held.add(&hold);
        }
        self.letters.push(letter);
        batch.push_mark(Mark::Skipped(position));
        Ok(())
    }

    /// The size of `letters`.
    pub fn letter_bytes(&self) -> usize {
        self.letters.iter().map(DeadLetter::size_bytes).sum()
    }

    fn too_many(&self, position: Position) -> Fault {
        let fix = format!(
            "Look at them with `outfall dead-letters list {}`. Discard some, or raise `limit` under [dead_letters] and then retry them.",
            Fault::FILE
        );
        Fault::new(
            Code::DeadLetterLimit,
            format!("{} events wait as dead letters, which is the limit", with_commas(self.held.stuck)),
            fix,
        )
        .at_position(position)
    }
}

#[cfg(test)]
mod tests {
    use outfall_core::capture::{OutboxConfig, Routing};
    use outfall_core::event::{Column, ColumnKind, Identifier, TableShape};
    use proptest::prelude::*;

    use super::*;

    fn binding() -> OutboxEncoder {
        let columns = ["id", "aggregatetype", "aggregateid", "payload"]
            .map(|name| Column::new(name, ColumnKind::Other));
        let shape = TableShape {
            oid: 1,
            table: outfall_core::testing::table("outbox", 1).name,
            columns: columns.into(),
        };
        OutboxEncoder::new(
            0,
            &OutboxConfig::with_defaults(outfall_core::capture::SourceTarget::named(
                Identifier::new("public"),
                Identifier::new("outbox"),
            )),
            &Routing::default(),
            &shape,
        )
        .unwrap()
    }

    fn sieve(limit: u64) -> DeadLetterFilter {
        DeadLetterFilter {
            keeps_bad_rows: vec![true],
            max_event_bytes: 500,
            limit,
            ..DeadLetterFilter::default()
        }
    }

    fn admit(
        sieve: &mut DeadLetterFilter,
        batch: &mut Batch,
        index: u64,
        (topic, key, bytes): (&str, Option<&str>, usize),
    ) -> Result<(), Fault> {
        let payload = vec![b'x'; bytes];
        let row = [
            Value::Text(b"1"),
            Value::Text(topic.as_bytes()),
            key.map_or(Value::Null, |key| Value::Text(key.as_bytes())),
            Value::Text(&payload),
        ];
        sieve.admit(&binding(), &row, Position { index, ..Position::default() }, 0, batch)
    }

    #[test]
    fn past_the_limit_nothing_more_is_kept_or_passed_over() {
        let (mut sieve, mut batch) = (sieve(2), Batch::default());
        let outcomes: Vec<_> = [600, 1, 1]
            .into_iter()
            .zip(0..)
            .map(|(bytes, index)| admit(&mut sieve, &mut batch, index, ("a", Some("k"), bytes)))
            .collect();
        assert_eq!(
            outcomes.iter().map(|outcome| outcome.as_ref().err().map(|fault| fault.code)).collect::<Vec<_>>(),
            [None, None, Some(Code::DeadLetterLimit)]
        );
        assert_eq!((sieve.letters.len(), batch.entries().count(), batch.events().count()), (2, 2, 0));
    }

    #[test]
    fn a_decided_event_is_passed_over_and_holds_its_entity_only_from_its_place_on() {
        let (mut earlier, mut batch) = (sieve(9), Batch::default());
        admit(&mut earlier, &mut batch, 0, ("a", Some("k"), 600)).unwrap();
        let waiting = Some(Hold::of(&earlier.letters[0], &earlier.letters[0].entity));
        // The decided letter, its place, and which of the events at 1, 3 and 5 are published.
        for (hold, index, expected) in
            [(None, 3, &[1, 5][..]), (waiting, 3, &[1]), (waiting, 4, &[1, 3]), (None, 4, &[1, 3, 5])]
        {
            let mut sieve = sieve(9);
            let mut batch = Batch::default();
            sieve.decided.insert(Position { index, ..Position::default() }, hold);
            for index in [1, 3, 5] {
                admit(&mut sieve, &mut batch, index, ("a", Some("k"), 1)).unwrap();
            }
            assert_eq!(Vec::from_iter(batch.events().map(|event| event.position().index)), expected);
            assert_eq!(sieve.letters.len(), usize::from(hold.is_some()));
        }
    }

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        #[test]
        fn a_row_is_published_exactly_if_it_is_sound_and_nothing_of_its_entity_waits(
            rows in prop::collection::vec((prop::sample::select(vec!["a", "a", "b", "b", "no good"]), prop::option::weighted(0.9, "[k-m]"), prop::bool::weighted(0.1)), 0..30)
        ) {
            let (mut sieve, mut batch, mut waiting, mut expected) = (sieve(100), Batch::default(), Vec::new(), Vec::new());
            for ((topic, key, is_large), index) in rows.iter().zip(0..) {
                admit(&mut sieve, &mut batch, index, (topic, key.as_deref(), if *is_large { 600 } else { 1 })).unwrap();
                let is_held = key.is_some() && waiting.iter().any(|(their_topic, their_key)| *their_key == key && [*topic, "no good"].contains(their_topic));
                if is_held || *is_large || *topic == "no good" { waiting.push((*topic, key)) } else { expected.push(index) }
            }
            prop_assert_eq!(batch.events().map(|event| event.position().index).collect::<Vec<_>>(), expected);
            prop_assert_eq!(sieve.letters.len(), waiting.len());
        }
    }
}
