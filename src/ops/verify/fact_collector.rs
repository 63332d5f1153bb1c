//! Gathers the facts about each event id, checks the order of each key's records, and counts the verdicts.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use outfall_core::capture::header;
use outfall_core::event::{Event, Identifier, Position};
use outfall_core::fault::Fault;
use outfall_core::text::printable;

use super::verdict::{Fact, Verdict, judge, keep_outbox};
use crate::config::Connector;
use crate::config::defaults::default_topic_column;
use crate::kafka::Record;
use crate::support::spill::{Item, Spill};

/// The topic hash of a row that cannot become an event.
const NO_TOPIC: u64 = 0;
/// The sequence number of a record that has none, or whose number cannot be compared.
const NO_SEQUENCE: u64 = 0;

/// A position as big-endian bytes, which sort as positions do.
type SortablePosition = [u8; 26];
const NO_POSITION: SortablePosition = [0; 26];

/// The values of [`Item::kind`] for the facts in a spill file.
mod kind {
    pub const ROW: u8 = 0;
    pub const ROW_THAT_MAY_HAVE_EXPIRED: u8 = 1;
    pub const RECORD: u8 = 2;
    pub const NEW_RECORD: u8 = 3;
    pub const OUT_OF_ORDER: u8 = 4;
    pub const EXCUSE: u8 = 5;
    pub const VARIANT: u8 = 6;
}

pub struct FactCollector {
    /// It has a random key, so nobody can craft a payload whose hash equals another's.
    hasher: RandomState,
    routing_header: String,
    /// Whether all events of one key on one topic are numbered in one sequence. That is certain only for a
    /// single outbox whose topic depends on the aggregate type.
    has_one_sequence: bool,
    /// Whether there are several outboxes, which may use the same id for different events.
    shares_ids: bool,
    by_id: Spill<3>,
    /// The position, the sequence number and the id of each record, grouped by entity.
    by_entity: Spill<3>,
}

pub struct Findings {
    pub counts: BTreeMap<Verdict, u64>,
    /// Some ids for each verdict that does not pass.
    pub ids: BTreeMap<Verdict, Vec<String>>,
}

impl FactCollector {
    pub fn new(connector: &Connector) -> Result<FactCollector, Fault> {
        let aggregate_type = default_topic_column();
        let is_aggregate_type =
            |column: &Identifier| column.text.replace('_', "").eq_ignore_ascii_case(&aggregate_type);
        let has_one_sequence = matches!(&connector.outboxes[..], [outbox] if outbox.topic.columns().iter().any(is_aggregate_type));
        Ok(FactCollector {
            hasher: RandomState::new(),
            routing_header: connector.routing.header.clone(),
            has_one_sequence,
            shares_ids: connector.outboxes.len() > 1,
            by_id: Spill::new()?,
            by_entity: Spill::new()?,
        })
    }

    fn add(&mut self, id: Option<&[u8]>, fact: Fact) -> Result<(), Fault> {
        let (kind, numbers) = encode(fact);
        let substitute;
        let id = match id {
            Some(id) => id,
            // Without an id, only equal content can pair a row with its record.
            None => {
                let [.., content] = numbers;
                substitute = format!("(no id) {content:016x}");
                substitute.as_bytes()
            }
        };
        self.by_id.push(self.hasher.hash_one(id), kind, numbers, id)
    }

    /// Adds a reason why the row with this id may have no equal record. A row without an id cannot be excused.
    pub fn add_excuse(&mut self, outbox: usize, id: Option<&[u8]>, verdict: Verdict) -> Result<(), Fault> {
        if id.is_none() {
            return Ok(());
        }
        self.add(id, Fact::Excuse { outbox: outbox as u64, verdict })
    }

    /// Adds a row of an outbox. `variants` are the other values that its record may have.
    pub fn add_row(
        &mut self,
        event: Event<'_>,
        variants: &[Vec<u8>],
        may_have_expired: bool,
    ) -> Result<(), Fault> {
        let id = event.header(header::ID);
        let routing_key = event.header(&self.routing_header);
        let content = self.hash_content(event.key(), event.value(), routing_key);
        for value in variants {
            let variant = self.hash_content(event.key(), Some(value), routing_key);
            self.add(id, Fact::Variant { content, variant })?;
        }
        let topic = self.hasher.hash_one(event.topic());
        self.add(id, Fact::Row { outbox: event.source_index() as u64, topic, content, may_have_expired })
    }

    /// Adds a row that cannot become an event.
    pub fn add_bad_row(&mut self, outbox: usize, id: Option<&[u8]>) -> Result<(), Fault> {
        self.add(
            id,
            Fact::Row { outbox: outbox as u64, topic: NO_TOPIC, content: 0, may_have_expired: false },
        )
    }

    /// Adds a record. The records of a partition must come in order. For `is_new`, see [`Fact::Record`].
    pub fn add_record(&mut self, record: &Record, is_new: bool) -> Result<(), Fault> {
        let id = record.header(header::ID);
        let topic = self.hasher.hash_one(record.topic.as_bytes());
        let routing_key = record.header(&self.routing_header);
        let content = self.hash_content(record.key.as_deref(), record.value.as_deref(), routing_key);
        self.add(id, Fact::Record { topic, content, is_new })?;

        let (Some(key), Some(id)) = (&record.key, id) else { return Ok(()) };
        let header_text = |name| str::from_utf8(record.header(name)?).ok();
        let position: Position =
            header_text(header::POSITION).and_then(|text| text.parse().ok()).unwrap_or_default();
        let sequence = match header_text(header::SEQUENCE) {
            Some(text) if self.has_one_sequence => text.parse().unwrap_or(NO_SEQUENCE),
            _ => NO_SEQUENCE,
        };
        let entity = self.hasher.hash_one((topic, record.partition, key));
        let numbers = [position.commit_lsn.0, position.change_lsn.0, position.index].map(u64::to_be_bytes);
        let position_and_id = [&position.generation.to_be_bytes(), numbers.as_flattened(), id].concat();
        self.by_entity.push(entity, 0, [sequence, 0, 0], &position_and_id)
    }

    fn hash_content(&self, key: Option<&[u8]>, value: Option<&[u8]>, routing_key: Option<&[u8]>) -> u64 {
        self.hasher.hash_one((key, value, routing_key))
    }

    /// Adds a fact for each record that follows a record of its entity with a higher position or sequence number.
    fn find_out_of_order_records(&mut self) -> Result<(), Fault> {
        let mut entities = std::mem::replace(&mut self.by_entity, Spill::new()?).into_groups()?;
        while let Some(records) = entities.next_group() {
            let mut highest_position = NO_POSITION;
            let mut highest_sequence = 0;
            for item in records {
                let Item { numbers: [sequence, ..], bytes, .. } = item?;
                let Some((position, id)) = bytes.split_first_chunk() else { continue };
                if (*position != NO_POSITION && *position < highest_position)
                    || (sequence != NO_SEQUENCE && sequence < highest_sequence)
                {
                    self.add(Some(id), Fact::OutOfOrder)?;
                }
                highest_position = highest_position.max(*position);
                highest_sequence = sequence.max(highest_sequence);
            }
        }
        Ok(())
    }

    /// Judges every id, or those of `only_outbox`. `is_narrowed` says that `--where` has left rows out. This blocks on
    /// the temporary files.
    pub fn judge(
        mut self,
        only_outbox: Option<usize>,
        is_narrowed: bool,
        max_ids: usize,
    ) -> Result<Findings, Fault> {
        self.find_out_of_order_records()?;
        let mut counts = BTreeMap::from(Verdict::ALL.map(|verdict| (verdict, 0)));
        let mut ids = BTreeMap::<Verdict, Vec<String>>::new();
        let mut groups = self.by_id.into_groups()?;
        while let Some(group) = groups.next_group() {
            let mut facts_by_id = HashMap::<Vec<u8>, Vec<Fact>>::new();
            for item in group {
                let Item { kind, numbers, bytes: id } = item?;
                facts_by_id.entry(id).or_default().push(decode(kind, numbers));
            }
            for (id, facts) in &mut facts_by_id {
                if let Some(outbox) = only_outbox {
                    keep_outbox(facts, outbox as u64);
                }
                for verdict in judge(facts, is_narrowed || only_outbox.is_some(), self.shares_ids) {
                    let count = counts.entry(verdict).or_default();
                    *count += 1;
                    if !verdict.passes() && *count <= max_ids as u64 {
                        ids.entry(verdict).or_default().push(printable(id));
                    }
                }
            }
        }
        // Shorter ids go first, so that numbers are in numeric order.
        for ids in ids.values_mut() {
            ids.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        }
        Ok(Findings { counts, ids })
    }
}

/// Returns a fact's kind and numbers. If the fact has a content hash, that is the last number.
fn encode(fact: Fact) -> (u8, [u64; 3]) {
    match fact {
        Fact::Row { outbox, topic, content, may_have_expired } => (
            if may_have_expired { kind::ROW_THAT_MAY_HAVE_EXPIRED } else { kind::ROW },
            [outbox, topic, content],
        ),
        Fact::Record { topic, content, is_new } => {
            (if is_new { kind::NEW_RECORD } else { kind::RECORD }, [0, topic, content])
        }
        Fact::OutOfOrder => (kind::OUT_OF_ORDER, [0; 3]),
        Fact::Variant { content, variant } => (kind::VARIANT, [0, variant, content]),
        Fact::Excuse { outbox, verdict } => (kind::EXCUSE, [outbox, verdict as u64, 0]),
    }
}

fn decode(kind: u8, numbers: [u64; 3]) -> Fact {
    match (kind, numbers) {
        (kind::ROW | kind::ROW_THAT_MAY_HAVE_EXPIRED, [outbox, topic, content]) => {
            Fact::Row { outbox, topic, content, may_have_expired: kind == kind::ROW_THAT_MAY_HAVE_EXPIRED }
        }
        (kind::RECORD | kind::NEW_RECORD, [_, topic, content]) => {
            Fact::Record { topic, content, is_new: kind == kind::NEW_RECORD }
        }
        (kind::OUT_OF_ORDER, _) => Fact::OutOfOrder,
        (kind::VARIANT, [_, variant, content]) => Fact::Variant { content, variant },
        (_, [outbox, verdict, _]) => {
            Fact::Excuse { outbox, verdict: Verdict::ALL[verdict as usize % Verdict::ALL.len()] }
        }
    }
}
