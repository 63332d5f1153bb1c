//! `outfall check`: finds everything that would stop a connector, in one pass and without changing anything.
//!
//! - `command`: the arguments and the output.
//! - `report`: the problems, warnings and notes for one connector file.
//! - `postgres`: checks the server, the tables, the slot and the checkpoint.
//! - `ordinary_tables`: explains what the records of each ordinary table will contain.
//! - `schemas`: asks the registry about the schemas that are derived from the tables.
//! - `topics`: checks the Kafka credentials, the topics and the permissions on them.

pub mod command;
mod ordinary_tables;
mod postgres;
mod report;
mod schemas;
mod topics;

use std::collections::BTreeSet;
use std::sync::Arc;

use outfall_core::fault::Fault;
use report::Report;
use topics::Cluster;

use crate::config::{CheckpointLocation, Connector, Loaded};
use crate::{contracts, pipeline};

async fn check(loaded: Loaded) -> Report {
    let mut report = Report { file: loaded.file, problems: loaded.problems, ..Report::default() };
    if let Some(connector) = loaded.connector.map(Arc::new) {
        let connector = report.ok(pipeline::resolve(&connector).await).unwrap_or(connector);
        check_connector(&connector, &mut report).await;
        report.problems = report.problems.into_iter().map(|problem| connector.explain(problem)).collect();
    }
    let mut seen = BTreeSet::new();
    report.problems.retain(|problem| seen.insert(problem.cause.clone()));
    report.problems = report.problems.into_iter().map(|problem| problem.for_file(&report.file)).collect();
    report
}

async fn check_connector(connector: &Connector, report: &mut Report) {
    report.connector = Some(connector.name.clone());
    report.warnings.extend(connector.warnings().chain(connector.table_warnings()));
    check_contracts(connector.clone(), report).await;
    let cluster = Cluster::open(connector, report).await;
    let can_read_checkpoint = connector.checkpoints == CheckpointLocation::Postgres
        || cluster.as_ref().is_some_and(|cluster| cluster.can_read_checkpoint_topic);
    let needed_topics = postgres::check(connector, can_read_checkpoint, report).await;
    if let Some(cluster) = cluster {
        let outcome = cluster.check_event_topics(&needed_topics.unwrap_or_default(), report).await;
        report.ok(outcome);
    }
}

async fn check_contracts(connector: Connector, report: &mut Report) {
    let task = tokio::task::spawn_blocking(move || contracts::operations::check_before_run(&connector));
    let outcome = task.await.unwrap_or_else(|_| Err(Fault::internal("the check of the contracts")));
    if let Some((problems, warnings)) = report.ok(outcome) {
        report.problems.extend(problems);
        report.warnings.extend(warnings);
    }
}
