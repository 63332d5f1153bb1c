//! Tests a connector's contracts on the newest rows of its outboxes, for `outfall contracts check`.

use outfall_contract::{Contract, Contracts};
use outfall_core::capture::header;
use outfall_core::event::Event;
use outfall_core::fault::{Code, Fault};
use outfall_core::json::Violation;
use outfall_core::text::{counted, quoted, with_commas};
use serde_json::Value;

use super::operations::Report;
use crate::backfill::work_table::SnapshotSession;
use crate::config::Connector;
use crate::ops::outbox_rows;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;

/// What the recent rows have shown about one contract.
#[derive(Default)]
struct Tally {
    rows: u64,
    failures: u64,
    first_failure: Option<Failure>,
    /// The fields that a reader has declared, and that at least one row has.
    fields_seen: Vec<String>,
}

struct Failure {
    quoted_event_id: String,
    violation: Violation,
}

/// Tests up to `limit` rows of each outbox that can publish to a contract's topic, and adds the results to
/// `reports`, which has one report for each contract.
pub async fn check(connector: &Connector, limit: u64, reports: &mut [Report]) -> Result<(), Fault> {
    let contracts = &connector.contracts;
    let snapshot = SnapshotSession::open(Session::connect(&connector.postgres.conninfo).await?, None).await?;
    let mut tallies: Vec<_> = contracts.0.iter().map(|_| Tally::default()).collect();
    for (index, outbox) in connector.outboxes.iter().enumerate() {
        if !contracts.0.iter().any(|contract| outbox.topic_template().matches(&contract.topic)) {
            continue;
        }
        let table = Table::find(&snapshot.session, &outbox.target.schema, &outbox.target.table).await?;
        let is_recent = outbox_rows::is_recent(&table, limit);
        let check_row = async |row: outbox_rows::OutboxRow<'_>| {
            if let Some(event) = row.event {
                check_event(contracts, event, &mut tallies);
            }
            Ok(())
        };
        outbox_rows::visit(connector, &snapshot, (index, &table), is_recent, check_row).await?;
    }
    for ((contract, tally), report) in contracts.0.iter().zip(tallies).zip(reports) {
        tally.add_to_report(contract, report);
    }
    Ok(())
}

/// Tests an event against its contract, if it has both a contract and a payload.
fn check_event(contracts: &Contracts, event: Event<'_>, tallies: &mut [Tally]) {
    let Some(contract) = contracts.find(event.topic(), event.header(header::TYPE)) else { return };
    let Some(payload) = event.value() else { return };
    let Some(index) = contracts.0.iter().position(|other| std::ptr::eq(other, contract)) else { return };
    let tally = &mut tallies[index];
    tally.rows += 1;
    if let Err(violation) = contract.schema.encode(payload, &mut Vec::new()) {
        tally.failures += 1;
        let quoted_event_id = quoted(event.header(header::ID).unwrap_or_default());
        tally.first_failure.get_or_insert(Failure { quoted_event_id, violation });
    }
    let json: Value = serde_json::from_slice(payload).unwrap_or_default();
    for path in contract.readers.iter().flat_map(|reader| &reader.reads) {
        // A path such as `/lines/*/sku` counts as seen if the row has `/lines`.
        let before_wildcard = path.split("/*").next().unwrap_or(path);
        if !tally.fields_seen.contains(path) && json.pointer(before_wildcard).is_some() {
            tally.fields_seen.push(path.clone());
        }
    }
}

impl Tally {
    fn add_to_report(self, contract: &Contract, report: &mut Report) {
        report.rows = Some(self.rows);
        if self.rows == 0 {
            return;
        }
        let rows = counted(self.rows, "recent row");
        if let Some(Failure { quoted_event_id, violation }) = self.first_failure {
            let cause = format!(
                "the contract of {contract} fails {} of {rows}. In the one with the id {quoted_event_id}, {violation}",
                with_commas(self.failures)
            );
            let fix = "Change the schema or the producer. If the producer has changed since, look at fewer rows with --rows.";
            report.review.problems.push(Fault::new(Code::Contract, cause, fix));
        }
        for reader in &contract.readers {
            for path in reader.reads.iter().filter(|path| !self.fields_seen.contains(path)) {
                report
                    .review
                    .warnings
                    .push(format!("{reader} reads {}, which none of {rows} has.", quoted(path)));
            }
        }
    }
}
