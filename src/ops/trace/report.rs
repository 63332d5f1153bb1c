//! What `outfall trace` looks for, and what it has found. The field names of a report are those of its JSON output.

use std::collections::BTreeSet;

use outfall_core::fault::Fault;
use outfall_core::text::printable;
use serde::Serialize;

use crate::config::Connector;
use crate::ops::tail::Start;
use crate::ops::tail::matching::is_same;
use crate::sandboxes::remote::RouteServerClient;

/// The most events that are listed for one place.
pub const MAX_LISTED: usize = 10;
/// An id or a key is cut to this many bytes.
const MAX_NAME_BYTES: usize = 200;

pub struct Request {
    pub wanted: Wanted,
    /// Where the search in Kafka begins.
    pub start: Start,
    pub route_map: Option<RouteServerClient>,
}

#[derive(Clone)]
pub enum Wanted {
    Id(String),
    Key(String),
}

impl Wanted {
    pub fn matches(&self, id: Option<&[u8]>, key: Option<&[u8]>) -> bool {
        match self {
            Wanted::Id(wanted) => is_same(wanted, id),
            Wanted::Key(wanted) => is_same(wanted, key),
        }
    }
}

/// Where an event is. The variants are in the order in which an event travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventLocation {
    Table,
    Slot,
    Held,
    DeadLetter,
    Discarded,
    Published,
}

#[derive(Debug, Serialize)]
pub struct Sighting {
    pub place: EventLocation,
    pub id: Option<String>,
    pub key: Option<String>,
    /// The details, as a sentence.
    pub text: String,
    /// Only a published event has this.
    pub record: Option<PublishedRecord>,
}

impl Sighting {
    pub fn new(place: EventLocation, id: Option<&[u8]>, key: Option<&[u8]>, text: String) -> Sighting {
        let show = |bytes: &[u8]| printable(&bytes[..bytes.len().min(MAX_NAME_BYTES)]);
        Sighting { place, id: id.map(show), key: key.map(show), text, record: None }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct PublishedRecord {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub routing_key: Option<String>,
    pub groups: Vec<GroupProgress>,
    /// The sandboxes that own the record. For any other service, its baseline does.
    pub sandboxes: Vec<SandboxOwner>,
}

#[derive(Debug, Serialize)]
pub struct GroupProgress {
    pub group: String,
    /// Whether the group has committed an offset after the record.
    pub has_passed: bool,
}

#[derive(Debug, Serialize)]
pub struct SandboxOwner {
    pub service: String,
    pub sandbox: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub connector: String,
    /// The place that the answer is about. It is `None` if nothing was found.
    pub place: Option<EventLocation>,
    pub answer: String,
    pub sightings: Vec<Sighting>,
    pub notes: Vec<String>,
    /// Whether every record that Kafka has was looked at.
    pub has_read_whole_topics: bool,
    /// The faults that kept a place from being searched.
    pub problems: Vec<Fault>,
}

impl Report {
    pub fn new(connector: &str) -> Report {
        Report { connector: connector.to_owned(), ..Report::default() }
    }

    /// Adds a sighting. Beyond the limit, it replaces the earliest one of its place.
    pub fn add(&mut self, sighting: Sighting) {
        let same_place = Vec::from_iter(
            (0..self.sightings.len()).filter(|at| self.sightings[*at].place == sighting.place),
        );
        if same_place.len() == MAX_LISTED {
            self.sightings.remove(same_place[0]);
        }
        self.sightings.push(sighting);
    }

    pub fn note_failure(&mut self, connector: &Connector, what: &str, outcome: Result<(), Fault>) {
        if let Err(fault) = outcome {
            let cause = format!("could not look at {what}: {}", fault.cause);
            self.problems.push(connector.explain(Fault { cause, ..fault }));
        }
    }

    /// The answer is the place that most needs attention. One event that is both in the slot and published has just moved on.
    pub fn conclude(&mut self, wanted: &Wanted) {
        use EventLocation::{DeadLetter, Discarded, Held, Published, Slot, Table};
        self.sightings.sort_by_key(|sighting| sighting.place);
        let is_seen = |place: &EventLocation| self.sightings.iter().any(|sighting| sighting.place == *place);
        let keys = BTreeSet::from_iter(self.sightings.iter().filter_map(|sighting| sighting.key.as_ref()));
        let (subject, order) = match wanted {
            Wanted::Id(_) if keys.len() > 1 => {
                self.notes.push("These have different keys, so several events may share the id.".into());
                ("An event with this id", [DeadLetter, Held, Slot, Discarded, Published, Table])
            }
            Wanted::Id(_) => ("The event", [DeadLetter, Held, Published, Discarded, Slot, Table]),
            Wanted::Key(_) => ("An event of this key", [DeadLetter, Held, Slot, Published, Discarded, Table]),
        };
        self.place = order.into_iter().find(is_seen);
        self.answer = match self.place {
            Some(Published) => format!("{subject} is published."),
            Some(Discarded) => format!("{subject} was discarded by an operator."),
            Some(DeadLetter) => format!("{subject} is a dead letter."),
            Some(Held) => format!("{subject} is held behind a dead letter."),
            Some(Slot) => format!("{subject} waits in the slot."),
            Some(Table) => format!("{subject} is in its table, and was found nowhere else."),
            None => "No such event was found.".to_owned(),
        };
        if !self.problems.is_empty() {
            self.answer += " Some places could not be searched.";
        }
        if order
            .iter()
            .any(|place| self.sightings.iter().filter(|it| it.place == *place).count() == MAX_LISTED)
        {
            self.notes.push(format!("At most {MAX_LISTED} events are listed for each place."));
        }
    }
}
