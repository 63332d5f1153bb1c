//! `outfall trace`: finds an event, or the newest events of a key, wherever they are. It changes nothing.
//!
//! It looks in the order in which an event travels: the table, the slot, the dead letters and the topics. So it does not
//! miss an event that moves on meanwhile.
//!
//! - `command`: the arguments and the output.
//! - `report`: what is wanted, what was found, and the answer that follows from it.
//! - `unpublished`: looks in Postgres.
//! - `published`: looks in Kafka, and asks who has read each record.

pub mod command;
mod published;
pub mod report;
mod unpublished;

use std::sync::Arc;

use report::{Report, Request};

use crate::config::Connector;

/// A place that cannot be searched does not end the search. The report lists its fault.
pub async fn trace(connector: &Arc<Connector>, request: &Request) -> Report {
    let mut report = Report::new(&connector.name);
    let mut wanted = request.wanted.clone();
    let likely_key = unpublished::search(connector, &mut wanted, &mut report).await;
    let request = Request { wanted, route_map: request.route_map.clone(), ..*request };
    let outcome = published::search(connector, &request, likely_key, &mut report).await;
    report.note_failure(connector, "the topics", outcome);
    report.conclude(&request.wanted);
    if report.place.is_none() && connector.has_tables() {
        report.notes.push(
            "A table's change has no id, and is found by its key as the record has it. A date or a decimal is encoded there, \
             and a masked column is masked. `outfall tail` shows such keys.".into());
    }
    report
}
