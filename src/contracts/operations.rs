//! `outfall contracts`: holding a connector's schemas against the registry, their readers and recent rows.

use outfall_contract::asyncapi::{self, Application, Channel};
use outfall_contract::{Contract, Contracts};
use outfall_core::capture::{Template, header};
use outfall_core::event::Event;
use outfall_core::fault::{Code, Fault};
use outfall_core::json::Violation;
use outfall_core::text::{counted, grouped, quoted};
use serde::Serialize;

use crate::backfill::work_table::SnapshotSession;
use crate::config::{Connector, STAND_IN};
use crate::ops::rows;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::registry::{self, Registry, Review};

#[derive(Debug, Serialize)]
pub struct Report {
    pub topic: String,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub subject: Option<String>,
    #[serde(flatten)]
    pub review: Review,
    /// How many recent rows came under it. `None`: none was looked at.
    pub rows: Option<u64>,
}

/// What recent rows have shown of one contract.
#[derive(Default)]
struct Trial {
    rows: u64,
    failures: u64,
    first: Option<(String, Violation)>,
    /// The fields that somebody reads, and that a row has had.
    seen: Vec<String>,
}

/// One for each contract. With `registers`, each is registered if all of them pass. It blocks.
pub fn review(connector: &Connector, registers: bool) -> Result<Vec<Report>, Fault> {
    let registry = connector.registry.as_ref().map(Registry::new).transpose()?;
    registry.iter().try_for_each(Registry::check)?;
    let each = |step: fn(&Registry, &Contract, &str) -> Result<Review, Fault>| {
        let report = |contract: &Contract| {
            let review = match registry
                .as_ref()
                .zip(contract.subject.as_ref())
                .map(|(registry, subject)| step(registry, contract, subject))
            {
                Some(Err(fault)) if fault.code == Code::Contract => {
                    Review { problems: vec![fault], ..Review::default() }
                }
                outcome => outcome.unwrap_or_else(|| Ok(Review::alone(contract)))?,
            };
            let Contract { topic, event_type, subject, .. } = contract;
            Ok(Report {
                topic: topic.clone(),
                event_type: event_type.clone(),
                subject: subject.clone(),
                review,
                rows: None,
            })
        };
        connector.contracts.0.iter().map(report).collect::<Result<Vec<_>, Fault>>()
    };
    let reports = each(Registry::review)?;
    if registers && reports.iter().all(|report| report.review.problems.is_empty()) {
        each(Registry::admit)
    } else {
        Ok(reports)
    }
}

/// What would stop a run, and the warnings. It blocks.
pub fn forecast(connector: &Connector) -> Result<(Vec<Fault>, Vec<String>), Fault> {
    let (mut problems, mut warnings) = (Vec::new(), Vec::new());
    for (Report { review, .. }, contract) in
        review(connector, false)?.into_iter().zip(&*connector.contracts.0)
    {
        if let (Some(subject), None, Some(registry::Settings { registers: false, .. })) =
            (&contract.subject, review.id, &connector.registry)
        {
            problems.push(registry::unregistered(contract, subject));
        }
        problems.extend(review.problems);
        warnings.extend(review.warnings);
    }
    Ok((problems, warnings))
}

/// Tries the contracts on the newest rows of each outbox that can publish under one.
pub async fn try_rows(connector: &Connector, count: u64, reports: &mut [Report]) -> Result<(), Fault> {
    let contracts = &connector.contracts;
    let view = SnapshotSession::open(Session::connect(&connector.postgres.conninfo).await?, None).await?;
    let mut trials = Vec::from_iter(contracts.0.iter().map(|_| Trial::default()));
    for (index, outbox) in connector.outboxes.iter().enumerate() {
        if !contracts.0.iter().any(|contract| outbox.topics().matches(&contract.topic)) {
            continue;
        }
        let table = Table::find(&view.session, &outbox.target.schema, &outbox.target.table).await?;
        let newest = format!(
            "(tableoid, ctid) IN (SELECT tableoid, ctid FROM {} ORDER BY age(xmin), ctid DESC LIMIT {count})",
            table.name.sql()
        );
        let each = async |row: rows::Visit<'_>| {
            row.event.inspect(|event| try_event(contracts, *event, &mut trials));
            Ok(())
        };
        rows::visit(connector, &view, (index, &table), newest, each).await?;
    }
    trials
        .into_iter()
        .zip(&*contracts.0)
        .zip(reports)
        .for_each(|((trial, contract), report)| trial.conclude(contract, report));
    Ok(())
}

fn try_event(contracts: &Contracts, event: Event<'_>, trials: &mut [Trial]) {
    let Some((found, payload)) = contracts.find(event.topic(), event.header(header::TYPE)).zip(event.value())
    else {
        return;
    };
    let Some((_, trial)) =
        contracts.0.iter().zip(trials).find(|(contract, _)| std::ptr::eq(*contract, found))
    else {
        return;
    };
    trial.rows += 1;
    if let Err(breach) = found.schema.encode(payload, &mut Vec::new()) {
        trial.failures += 1;
        trial.first.get_or_insert((quoted(event.header(header::ID).unwrap_or_default()), breach));
    }
    let json: serde_json::Value = serde_json::from_slice(payload).unwrap_or_default();
    for path in found.readers.iter().flat_map(|reader| &reader.reads) {
        let above_items = path.split("/*").next().unwrap_or(path);
        if !trial.seen.contains(path) && json.pointer(above_items).is_some() {
            trial.seen.push(path.clone());
        }
    }
}

impl Trial {
    fn conclude(self, contract: &Contract, report: &mut Report) {
        let rows = counted(self.rows, "recent row");
        report.rows = Some(self.rows);
        if let Some((id, breach)) = self.first {
            let cause = format!(
                "the contract of {contract} fails {} of {rows}. In the one with the id {id}, {breach}",
                grouped(self.failures)
            );
            let fix = "Change the schema or the producer. If the producer has changed since, look at fewer rows with --rows.";
            report.review.problems.push(Fault::new(Code::Contract, cause, fix));
        }
        for reader in contract.readers.iter().filter(|_| self.rows > 0) {
            let absent = reader.reads.iter().filter(|path| !self.seen.contains(path));
            report.review.warnings.extend(
                absent.map(|path| format!("{reader} reads {}, which none of {rows} has.", quoted(path))),
            );
        }
    }
}

pub fn asyncapi(connector: &Connector) -> serde_json::Value {
    let channel = |address: String, parameters: Vec<String>| {
        let is_its = |template: &Template| {
            template.to_string() == address || (parameters.is_empty() && template.matches(&address))
        };
        let outboxes = || connector.sections().filter(|outbox| is_its(outbox.topics()));
        let standard = [
            (header::ID, "The event's id, which a repeat has too."),
            (header::TYPE, "The event's type."),
            (header::SEQUENCE, "Its number within its entity, where the outbox gives one."),
            (
                header::POSITION,
                "Its place in the database's history. As bytes, positions rise within a partition.",
            ),
            (header::BAGGAGE, "W3C baggage, with the routing key first."),
            (header::REPLAY_ID, "Only on a deliberate replay."),
            (&connector.routing.header, "The routing key of the request that caused it."),
        ];
        let own = outboxes()
            .flat_map(|outbox| &outbox.headers)
            .map(|(name, column)| (name.clone(), format!("The column {}.", column.name)));
        let headers =
            standard.into_iter().map(|(name, about)| (name.into(), about.into())).chain(own).collect();
        let tables = outboxes().map(|outbox| (outbox.target.to_string(), outbox.key.to_string())).collect();
        Channel { address, parameters, tables, headers }
    };
    let named = connector.contracts.0.iter().map(|contract| (contract.topic.clone(), Vec::new()));
    let templates = connector.sections().map(|outbox| {
        (
            outbox.topics().to_string(),
            Vec::from_iter(outbox.topics().columns().iter().map(ToString::to_string)),
        )
    });
    let protocol = connector
        .kafka
        .properties
        .get("security.protocol")
        .map(|protocol| protocol.first().to_ascii_lowercase());
    asyncapi::document(&Application {
        name: &connector.name,
        brokers: connector.kafka.brokers.split(',').filter(|broker| !broker.contains(STAND_IN)).collect(),
        is_secure: connector.kafka.signer.is_some()
            || protocol.is_some_and(|protocol| protocol.contains("ssl")),
        registry_url: connector
            .registry
            .iter()
            .flat_map(|registry| &registry.urls)
            .map(|url| &**url)
            .find(|url| !url.contains(STAND_IN)),
        channels: std::collections::BTreeMap::from_iter(named.chain(templates))
            .into_iter()
            .map(|(address, parameters)| channel(address, parameters))
            .collect(),
        contracts: &connector.contracts,
    })
}
