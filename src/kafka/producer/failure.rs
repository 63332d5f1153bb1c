//! The ways in which publishing can fail.

use outfall_core::capture::header;
use outfall_core::event::{Event, Position};
use outfall_core::fault::Fault;

use super::topic_rules::Rule;
use crate::kafka::permissions::{Operation, Permission, Resource};

/// Completes the sentence "could not ...".
pub const PUBLISHING: &str = "publish to Kafka";

#[derive(Debug)]
pub enum Failure {
    Fault(Fault),
    /// The client or the broker refuses this one event.
    Event {
        /// The index of the event's source in its connector.
        outbox: usize,
        /// What names the event's row. See [`outfall_core::event::RowLabel`].
        id: Option<Vec<u8>>,
        position: Position,
        why: String,
        fix: &'static str,
        /// The topic, and the rule by which it would refuse similar events, if that is known.
        rule: Option<Box<(String, Rule)>>,
    },
    /// The broker refused a batch that may have held several records. A new run with batches of at most
    /// `retry_bytes` either succeeds, or comes closer to the record that is to blame.
    Batch {
        retry_bytes: usize,
    },
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Failure {
        Failure::Fault(fault)
    }
}

impl Failure {
    pub(super) fn refused(event: Event<'_>, why: String, fix: &'static str) -> Failure {
        let id = event.row_label().choose(event.header(header::ID), event.key());
        Failure::Event { outbox: event.source_index(), id, position: event.position(), why, fix, rule: None }
    }

    pub(super) fn breaks_rule(event: Event<'_>, rule: Rule) -> Failure {
        let (why, fix) = rule.explain(event.topic(), event.size_bytes());
        let id = event.row_label().choose(event.header(header::ID), event.key());
        let topic = String::from_utf8_lossy(event.topic()).into_owned();
        let rule = Some(Box::new((topic, rule)));
        Failure::Event { outbox: event.source_index(), id, position: event.position(), why, fix, rule }
    }
}

/// The fault for a topic that the producer may not write to.
pub fn write_denied(topic: &str) -> Fault {
    Permission::new(Operation::Write, Resource::topic(topic)).denied(PUBLISHING)
}
