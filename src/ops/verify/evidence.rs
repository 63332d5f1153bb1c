//! Collects what is known about each id and each key, and has it judged.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use outfall_core::capture::header;
use outfall_core::event::{Event, Identifier, Position};
use outfall_core::fault::Fault;
use outfall_core::text::printable;

use super::spill::{Item, Spill};
use super::tally::{Fact, Verdict, judge};
use crate::config::Connector;
use crate::kafka::Record;

/// Stands for the topic of a row that has none.
const NO_TOPIC: u64 = 0;

pub struct Evidence {
    /// Keyed anew for each run, so that no payload can be made to look like another.
    hasher: RandomState,
    routing_header: String,
    /// Only then do all events of one key on one topic share a sequence.
    has_one_sequence: bool,
    shares_ids: bool,
    by_id: Spill,
    by_key: Spill,
}

pub type Findings = (BTreeMap<Verdict, u64>, BTreeMap<Verdict, Vec<String>>);

impl Evidence {
    pub fn new(connector: &Connector) -> Result<Evidence, Fault> {
        let is_kind =
            |column: &Identifier| column.text.replace('_', "").eq_ignore_ascii_case("aggregatetype");
        let has_one_sequence =
            matches!(&connector.outboxes[..], [outbox] if outbox.topic.columns().iter().any(is_kind));
        let routing_header = connector.routing.header.clone();
        Ok(Evidence {
            hasher: RandomState::new(),
            routing_header,
            has_one_sequence,
            shares_ids: connector.outboxes.len() > 1,
            by_id: Spill::new()?,
            by_key: Spill::new()?,
        })
    }

    fn add(&mut self, id: Option<&[u8]>, fact: Fact) -> Result<(), Fault> {
        let (kind, numbers) = match fact {
            Fact::Row { outbox, topic, content, may_have_expired } => {
                (u8::from(may_have_expired), [outbox, topic, content])
            }
            Fact::Record { topic, content, is_new } => (2 + u8::from(is_new), [0, topic, content]),
            Fact::OutOfOrder => (4, [0; 3]),
            Fact::Variant { content, variant } => (6, [0, variant, content]),
            Fact::Excuse { outbox, verdict } => (5, [outbox, verdict as u64, 0]),
        };
        // Without an id, only equal content can pair a row with its record.
        let stand_in = id.is_none().then(|| format!("(no id) {:016x}", numbers[2]));
        let id = id.or(stand_in.as_ref().map(String::as_bytes)).unwrap_or_default();
        self.by_id.push(self.hasher.hash_one(id), kind, numbers, id)
    }

    pub fn excuse(&mut self, outbox: usize, id: Option<&[u8]>, verdict: Verdict) -> Result<(), Fault> {
        id.map_or(Ok(()), |id| self.add(Some(id), Fact::Excuse { outbox: outbox as u64, verdict }))
    }

    /// `variants` are the other values that its record may have.
    pub fn row(
        &mut self,
        event: Event<'_>,
        variants: &[Vec<u8>],
        may_have_expired: bool,
    ) -> Result<(), Fault> {
        let hash = |value| self.hasher.hash_one((event.key(), value, event.header(&self.routing_header)));
        let (content, variants) =
            (hash(event.value()), Vec::from_iter(variants.iter().map(|value| hash(Some(&**value)))));
        for variant in variants {
            self.add(event.header(header::ID), Fact::Variant { content, variant })?;
        }
        self.add(
            event.header(header::ID),
            Fact::Row {
                outbox: event.source_index() as u64,
                topic: self.hasher.hash_one(event.topic()),
                content,
                may_have_expired,
            },
        )
    }

    /// A row that makes no event as it is.
    pub fn bad_row(&mut self, outbox: usize, id: Option<&[u8]>) -> Result<(), Fault> {
        self.add(
            id,
            Fact::Row { outbox: outbox as u64, topic: NO_TOPIC, content: 0, may_have_expired: false },
        )
    }

    pub fn record(&mut self, record: &Record, is_new: bool) -> Result<(), Fault> {
        let (id, topic) = (record.header(header::ID), self.hasher.hash_one(record.topic.as_bytes()));
        let content = self.hasher.hash_one((
            record.key.as_deref(),
            record.value.as_deref(),
            record.header(&self.routing_header),
        ));
        self.add(id, Fact::Record { topic, content, is_new })?;
        let text = |name| str::from_utf8(record.header(name)?).ok();
        let (Some(key), Some(id)) = (&record.key, id) else { return Ok(()) };
        let position =
            text(header::POSITION).and_then(|text| text.parse::<Position>().ok()).unwrap_or_default();
        let sequence = text(header::SEQUENCE)
            .and_then(|text| text.parse().ok())
            .filter(|_| self.has_one_sequence)
            .unwrap_or(0);
        let entity = self.hasher.hash_one((topic, record.partition, key));
        // The position goes in front of the id, big-endian, so that bytes compare as positions do.
        let numbers = [position.commit_lsn.0, position.change_lsn.0, position.index].map(u64::to_be_bytes);
        self.by_key.push(
            entity,
            0,
            [entity, sequence, 0],
            &[&position.generation.to_be_bytes(), numbers.as_flattened(), id].concat(),
        )
    }

    /// Notes each record that stands behind a later one of its key. Zero stands for "none" in both orders.
    fn find_disorder(&mut self) -> Result<(), Fault> {
        let by_key = std::mem::replace(&mut self.by_key, Spill::new()?);
        for group in by_key.groups() {
            let mut latest = HashMap::<u64, ([u8; 26], u64)>::new();
            for item in group {
                let Item { numbers: [entity, sequence, _], text, .. } = item?;
                let Some((position, id)) = text.split_first_chunk() else { continue };
                let (last_position, last_sequence) = latest.entry(entity).or_default();
                if (*position != [0; 26] && position < last_position)
                    || (sequence != 0 && sequence < *last_sequence)
                {
                    self.add(Some(id), Fact::OutOfOrder)?;
                }
                (*last_position, *last_sequence) =
                    (*position.max(last_position), sequence.max(*last_sequence));
            }
        }
        Ok(())
    }

    pub fn judge(&mut self, is_narrowed: bool, max_ids: usize) -> Result<Findings, Fault> {
        self.find_disorder()?;
        let (mut counts, mut ids): Findings =
            (Verdict::ALL.map(|verdict| (verdict, 0)).into(), BTreeMap::new());
        for group in self.by_id.groups() {
            let mut facts = HashMap::<Vec<u8>, Vec<Fact>>::new();
            for item in group {
                let Item { kind, numbers: [outbox, topic, content], text } = item?;
                facts.entry(text).or_default().push(match kind {
                    0 | 1 => Fact::Row { outbox, topic, content, may_have_expired: kind == 1 },
                    2 | 3 => Fact::Record { topic, content, is_new: kind == 3 },
                    4 => Fact::OutOfOrder,
                    6 => Fact::Variant { content, variant: topic },
                    _ => Fact::Excuse { outbox, verdict: Verdict::ALL[topic as usize % Verdict::ALL.len()] },
                });
            }
            for (id, verdict) in facts.iter().flat_map(|(id, facts)| {
                judge(facts, is_narrowed, self.shares_ids).into_iter().map(move |verdict| (id, verdict))
            }) {
                *counts.entry(verdict).or_default() += 1;
                if !verdict.passes() && counts[&verdict] <= max_ids as u64 {
                    ids.entry(verdict).or_default().push(printable(id));
                }
            }
        }
        ids.values_mut().for_each(|ids| ids.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b))));
        Ok((counts, ids))
    }
}
