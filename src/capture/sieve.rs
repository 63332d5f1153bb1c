//! Decides, for each row, between publishing it and keeping it as a dead letter.
//!
//! One rule keeps order: an event is published only while no earlier event of its entity waits. A
//! bad row starts the wait, and each later row of that entity joins it. Entities are remembered by
//! hash, so memory does not grow with the keys' size, and a collision only holds one event too many.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use super::{BadRow, Binding};
use crate::event::text::{grouped, size};
use crate::event::{Batch, Code, Entity, Fault, Letter, Mark, Position, Value};

/// The entities that have an event waiting.
#[derive(Default)]
pub struct Held {
    hashes: HashSet<u64>,
    hasher: RandomState,
    /// Events, not entities.
    pub count: u64,
}

#[derive(Hash)]
enum Scope<'a> {
    Topic(&'a [u8]),
    /// An event without a legal topic waits, which may be meant for any.
    EveryTopic,
    SomeTopic,
}

impl Held {
    pub fn add(&mut self, entity: &Entity) {
        self.count += 1;
        self.hold(entity);
    }

    /// Holds it without counting another event.
    pub fn hold(&mut self, entity: &Entity) {
        if let Some(key) = entity.key.as_deref() {
            let scope =
                entity.topic.as_ref().map_or(Scope::EveryTopic, |topic| Scope::Topic(topic.as_bytes()));
            self.hashes.extend([scope, Scope::SomeTopic].map(|scope| self.hasher.hash_one((scope, key))));
        }
    }

    pub fn holds(&self, entity: &Entity) -> bool {
        self.holds_parts(entity.topic.as_deref().map(str::as_bytes), entity.key.as_deref())
    }

    pub fn holds_parts(&self, topic: Option<&[u8]>, key: Option<&[u8]>) -> bool {
        let Some(key) = key.filter(|_| !self.hashes.is_empty()) else { return false };
        let has = |scope| self.hashes.contains(&self.hasher.hash_one((scope, key)));
        has(Scope::SomeTopic) && topic.is_none_or(|topic| has(Scope::Topic(topic)) || has(Scope::EveryTopic))
    }
}

/// By default it keeps nothing, and a bad row is a fault.
#[derive(Default)]
pub struct Sieve {
    /// For each outbox, whether its bad rows become dead letters.
    pub keeps_bad_rows: Vec<bool>,
    pub max_event_bytes: usize,
    pub limit: u64,
    /// Rows to keep whatever they look like, each with its cause.
    pub refusals: HashMap<Position, String>,
    pub held: Held,
    /// For a reader that only looks at rows, and has no order to keep.
    pub never_holds: bool,
    /// They must be stored before the batch that passes over them is published.
    pub letters: Vec<Letter>,
}

impl Sieve {
    /// Adds the row's event to `batch`, or else a mark that it was passed over.
    pub fn admit(
        &mut self,
        binding: &Binding,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let keeps_bad_rows = self.keeps_bad_rows.get(binding.outbox()) == Some(&true);
        let refusal = if self.refusals.is_empty() { None } else { self.refusals.remove(&position) };
        // Where a bad row stops the connector, the client has the last word on size.
        let max_bytes = if keeps_bad_rows { self.max_event_bytes } else { usize::MAX };
        let cause = match (
            binding
                .write(row, position, timestamp_ms, None, batch)
                .and_then(|()| check_size(batch, max_bytes)),
            refusal,
        ) {
            (Err(bad), None) if !keeps_bad_rows => return Err(binding.bad_row(&bad, row, position)),
            (Err(BadRow(why)), _) => Some(why),
            (Ok(()), None)
                if !batch
                    .last_event()
                    .is_some_and(|event| self.held.holds_parts(Some(event.topic()), event.key())) =>
            {
                return Ok(());
            }
            (Ok(()), refusal) => {
                batch.retract();
                refusal
            }
        };
        self.keep(binding.letter(row, position, timestamp_ms, cause), position, batch)
    }

    /// As [`Sieve::admit`], for what is bad before it is a row.
    pub fn reject(
        &mut self,
        binding: &Binding,
        row: &[Value<'_>],
        bad: BadRow,
        position: Position,
        timestamp_ms: i64,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if self.keeps_bad_rows.get(binding.outbox()) != Some(&true)
            && self.refusals.remove(&position).is_none()
        {
            return Err(binding.fault(&bad, row, position, "Correct the program that wrote it."));
        }
        self.keep(binding.letter(row, position, timestamp_ms, Some(bad.0)), position, batch)
    }

    fn keep(&mut self, letter: Letter, position: Position, batch: &mut Batch) -> Result<(), Fault> {
        if self.held.count >= self.limit {
            return Err(self.too_many(position));
        }
        if !self.never_holds {
            self.held.add(&letter.entity);
        }
        self.letters.push(letter);
        batch.mark(Mark::Passed(position));
        Ok(())
    }

    /// The size of `letters`.
    pub fn letter_bytes(&self) -> usize {
        self.letters.iter().map(Letter::bytes).sum()
    }

    fn too_many(&self, position: Position) -> Fault {
        let fix = format!(
            "Look at them with `outfall dead-letters list {}`. Discard some, or raise `limit` under [dead_letters] and then retry them.",
            Fault::FILE
        );
        Fault::new(
            Code::DeadLetterLimit,
            format!("{} events wait as dead letters, which is the limit", grouped(self.held.count)),
            fix,
        )
        .at(position)
    }
}

/// Takes the batch's last event back if it is too large.
pub fn check_size(batch: &mut Batch, max_bytes: usize) -> Result<(), BadRow> {
    let Some(bytes) = batch.last_event().map(|event| event.size_bytes()).filter(|bytes| *bytes > max_bytes)
    else {
        return Ok(());
    };
    batch.retract();
    Err(BadRow(format!(
        "at {} it is larger than \"message.max.bytes\" in [kafka.properties] allows",
        size(bytes as u64)
    )))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::capture::{Outbox, Routing};
    use crate::event::{Column, ColumnKind, Identifier, Shape};

    fn binding() -> Binding {
        let columns = ["id", "aggregatetype", "aggregateid", "payload"]
            .map(|name| Column::new(name, ColumnKind::Other));
        let shape = Shape { oid: 1, table: crate::testing::table("outbox", 1).name, columns: columns.into() };
        Binding::new(
            0,
            &Outbox::with_defaults(crate::capture::Target::named(
                Identifier::new("public"),
                Identifier::new("outbox"),
            )),
            &Routing::default(),
            &shape,
        )
        .unwrap()
    }

    fn sieve(limit: u64) -> Sieve {
        Sieve { keeps_bad_rows: vec![true], max_event_bytes: 500, limit, ..Sieve::default() }
    }

    fn admit(
        sieve: &mut Sieve,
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

    proptest! {
        #![proptest_config(crate::testing::seeded())]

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
