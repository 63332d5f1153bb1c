//! Tests a connector's contracts on the newest rows of its outboxes, for `outfall contracts check`.
//!
//! An outbox keeps rows that were published under earlier versions of a schema, and those need not fit the present
//! one. A row counts as a failure if it fits no version at all, or if it fits the latest version and the schema
//! that is about to replace that version breaks it.

use outfall_contract::{Contract, Contracts, History};
use outfall_core::capture::{BadRow, header};
use outfall_core::event::Event;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted, with_commas};
use serde_json::Value;

use super::operations::Report;
use crate::backfill::work_table::SnapshotSession;
use crate::config::Connector;
use crate::ops::outbox_rows;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::registry::Registry;

/// What the recent rows have shown about one contract.
#[derive(Default)]
struct Tally {
    /// The subject's other versions.
    history: History,
    /// Whether the contract's schema is still to be registered.
    is_new_schema: bool,
    rows: u64,
    /// How many rows fit only versions that the subject has left behind.
    earlier_rows: u64,
    /// How many more rows fit such a version, but would be bad events if the connector met them now.
    stranded_rows: u64,
    violations: Failures,
    /// The rows that no contract covers. They are counted for the first contract of their topic.
    without_contract: Failures,
    /// The fields that a reader has declared, and that at least one row has.
    fields_seen: Vec<String>,
}

#[derive(Default)]
struct Failures {
    count: u64,
    /// Names one of the rows, and says what is wrong with it.
    example: Option<String>,
}

impl Failures {
    fn add(&mut self, event: Event<'_>, why: impl std::fmt::Display) {
        self.count += 1;
        let id = quoted(event.header(header::ID).unwrap_or_default());
        self.example.get_or_insert_with(|| format!("In the one with the id {id}, {why}"));
    }
}

/// Tests up to `limit` rows of each outbox that can publish to a contract's topic, and adds the results to
/// `reports`, which has one report for each contract.
pub async fn check(connector: &Connector, limit: u64, reports: &mut [Report]) -> Result<(), Fault> {
    let contracts = &connector.contracts;
    let registry = connector.registry.as_ref().map(Registry::new).transpose()?;
    let mut tallies = Vec::new();
    for (contract, report) in contracts.0.iter().zip(&*reports) {
        let history = match (&registry, &contract.subject) {
            (Some(registry), Some(subject)) => registry.history(contract, subject, report.review.id)?,
            _ => Vec::new(),
        };
        let history = History::new(&contract.schema, history);
        tallies.push(Tally { history, is_new_schema: report.review.id.is_none(), ..Tally::default() });
    }
    visit(connector, limit, |event| check_event(contracts, event, &mut tallies)).await?;
    for ((contract, tally), report) in contracts.0.iter().zip(tallies).zip(reports) {
        tally.add_to_report(contract, report);
    }
    Ok(())
}

/// Calls `each` with the events of the newest `limit` rows of each outbox that can publish to a contract's topic.
/// The events are not encoded, and come in no particular order.
pub async fn visit(connector: &Connector, limit: u64, mut each: impl FnMut(Event<'_>)) -> Result<(), Fault> {
    let snapshot = SnapshotSession::open(Session::connect(&connector.postgres.conninfo).await?, None).await?;
    for (index, outbox) in connector.outboxes.iter().enumerate() {
        if !connector.contracts.0.iter().any(|contract| outbox.topic_template().matches(&contract.topic)) {
            continue;
        }
        let table = Table::find(&snapshot.session, &outbox.target.schema, &outbox.target.table).await?;
        let is_recent = outbox_rows::is_recent(&table, limit);
        let check_row = async |row: outbox_rows::OutboxRow<'_>| {
            if let Some(event) = row.event {
                each(event);
            }
            Ok(())
        };
        outbox_rows::visit(connector, &snapshot, (index, &table), is_recent, check_row).await?;
    }
    Ok(())
}

/// Tests an event that has a payload against its contract, or checks that it needs none.
fn check_event(contracts: &Contracts, event: Event<'_>, tallies: &mut [Tally]) {
    let Some(payload) = event.value() else { return };
    let event_type = event.header(header::TYPE);
    let mut tallies = contracts.0.iter().zip(tallies);
    let Some(contract) = contracts.find(event.topic(), event_type) else {
        if let Err(BadRow(why)) = contracts.check_unchecked(event.topic(), event_type)
            && let Some((_, tally)) = tallies.find(|(other, _)| other.topic.as_bytes() == event.topic())
        {
            tally.without_contract.add(event, why);
        }
        return;
    };
    let Some((_, tally)) = tallies.find(|(other, _)| other.covers_same_events(contract)) else { return };
    tally.rows += 1;
    if let Err(violation) = contract.schema.encode(payload, &mut Vec::new()) {
        let newest_fitting = tally.history.versions().position(|version| version.fits(payload));
        match newest_fitting {
            Some(0) if tally.is_new_schema => tally.violations.add(event, violation),
            Some(_) if tally.history.version_for(payload).is_some() => tally.earlier_rows += 1,
            Some(_) => tally.stranded_rows += 1,
            None => tally.violations.add(event, violation),
        }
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
        if let Some(example) = self.without_contract.example {
            let cause = format!(
                "no contract covers {}. {example}",
                counted(self.without_contract.count, "recent row")
            );
            let fix = "Correct the producer, add a [[contract]] for that type, or list the type in `unchecked_types`. \
                       If the producer has changed since, look at fewer rows with --rows.";
            report.review.problems.push(Fault::new(Code::Contract, cause, fix));
        }
        if self.rows == 0 {
            return;
        }
        let rows = counted(self.rows, "recent row");
        if self.earlier_rows > 0 {
            report.review.warnings.push(format!(
                "an earlier version was needed for {} of {rows}. A producer that still writes such payloads will cause bad events.",
                with_commas(self.earlier_rows)
            ));
        }
        if self.stranded_rows > 0 {
            report.review.warnings.push(format!(
                "the connector would refuse {} of {rows}, because a reader of this schema would misread their version, \
                 as after a rename. If any is not published yet, let the connector catch up under the earlier schema first.",
                with_commas(self.stranded_rows)
            ));
        }
        if let Some(example) = self.violations.example {
            let cause = format!(
                "the contract of {contract} fails {} of {rows}. {example}",
                with_commas(self.violations.count)
            );
            let fix = "Change the schema or the producer. If the producer has changed since, look at fewer rows with --rows.";
            report.review.problems.push(Fault::new(Code::Contract, cause, fix));
        }
        for reader in &contract.readers {
            for path in reader
                .reads
                .iter()
                .filter(|path| !self.fields_seen.contains(path) && !reader.is_optional(path))
            {
                report
                    .review
                    .warnings
                    .push(format!("{reader} reads {}, which none of {rows} has.", quoted(path)));
            }
        }
    }
}
