//! The console's router, and its handlers for connectors, contracts and sandboxes.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use outfall_core::fault::Fault;
use serde::Deserialize;
use serde_json::{Value, json};

use super::history::History;
use super::operations::{find_connector, look_back, run_blocking_operation, run_operation};
use super::tails::{self, Tails};
use super::verifications::{self, Verifications};
use super::{dead_letters, page};
use crate::config::Connector;
use crate::config::WorkerSettings;
use crate::contracts;
use crate::http::api::{ApiError, ApiResult, not_found, ok};
use crate::ops::status::WorkerReport;
use crate::ops::tail::Start;
use crate::ops::trace::report::Wanted;
use crate::sandboxes::ledger::Sandbox;
use crate::sandboxes::remote::RouteServerClient;
use crate::worker::{TargetState, Worker};

const ROUTE_MAP_TIMEOUT: Duration = Duration::from_secs(5);
/// A registry that hangs must not keep the contracts from being listed.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(5);
/// A trace first looks at this many offsets.
const TRACE_LOOK_BACK: u64 = 100_000;
/// The overview's small charts show only this many of the latest samples.
const OVERVIEW_SAMPLES: usize = 60;

struct Console {
    worker: Arc<Worker>,
    /// `None` if the worker has no `--routes-url`. A bad URL does not stop the worker. The page shows its fault.
    route_map: Option<Result<RouteServerClient, Fault>>,
    history: History,
}

#[derive(Deserialize)]
struct ConnectorQuery {
    connector: String,
}

pub fn router(worker: Arc<Worker>, settings: &WorkerSettings) -> Router {
    let route_map_client =
        |url: &String| RouteServerClient::new(url, settings.api_token()?, ROUTE_MAP_TIMEOUT);
    let console = Console {
        worker: worker.clone(),
        route_map: settings.routes_url.as_ref().map(route_map_client),
        history: History::start_recording(worker.clone()),
    };
    let api = Router::new()
        .route("/overview", get(overview))
        .route("/connector", get(connector))
        .route("/contracts", get(list_contracts))
        .route("/sandboxes", get(list_sandboxes))
        .route("/trace", post(trace))
        .route(
            "/verification",
            get(verifications::latest)
                .post(verifications::start)
                .with_state(Arc::new(Verifications::new(worker.clone()))),
        )
        .route("/tail", get(tails::poll).with_state(Arc::new(Tails::new(worker.clone()))))
        .route("/dead-letters", get(dead_letters::list).with_state(worker.clone()))
        .route("/dead-letters/retry", post(dead_letters::retry).with_state(worker.clone()))
        .route("/dead-letters/discard", post(dead_letters::discard).with_state(worker));
    page::router().nest("/console/api", api.with_state(Arc::new(console)))
}

impl Console {
    fn describe(&self, report: &WorkerReport, sample_count: usize) -> Value {
        let shared_state = self.worker.shared_state(&report.connector);
        json!({
            "report": report,
            "can_pause": self.worker.config_topic.is_some(),
            "is_wanted": shared_state.target_state == TargetState::Running,
            "holder": shared_state.holder,
            "history": self.history.latest(&report.connector, sample_count),
        })
    }
}

async fn overview(State(console): State<Arc<Console>>) -> ApiResult {
    let reports = console.worker.reports();
    let connectors: Vec<_> =
        reports.iter().map(|report| console.describe(report, OVERVIEW_SAMPLES)).collect();
    ok(json!({
        "worker": console.worker.id,
        "workers": console.worker.worker_ids(),
        "file_problems": *console.worker.file_problems.borrow(),
        "version": env!("CARGO_PKG_VERSION"),
        "connectors": connectors,
        "problem": config_topic_problem(&console.worker),
    }))
}

/// Says why the worker's list of connectors may be incomplete.
fn config_topic_problem(worker: &Worker) -> Option<String> {
    let config_topic = worker.config_topic.as_ref()?;
    if let Some(fault) = config_topic.fault() {
        Some(ApiError::from(fault).message)
    } else if config_topic.shared_states().is_none() {
        Some("The worker is still reading the list from Kafka.".into())
    } else {
        None
    }
}

async fn connector(State(console): State<Arc<Console>>, Query(query): Query<ConnectorQuery>) -> ApiResult {
    let report =
        console.worker.report(&query.connector).ok_or_else(|| not_found("Connector", &query.connector))?;
    ok(console.describe(&report, usize::MAX))
}

#[derive(Deserialize)]
struct TraceRequest {
    connector: String,
    id: Option<String>,
    #[serde(default)]
    key: String,
    /// How many times the user has asked to look further.
    #[serde(default)]
    further: u32,
}

async fn trace(State(console): State<Arc<Console>>, Json(body): Json<TraceRequest>) -> ApiResult {
    let request = crate::ops::trace::report::Request {
        wanted: body.id.map_or(Wanted::Key(body.key), Wanted::Id),
        start: Start::LookBack(look_back(TRACE_LOOK_BACK, body.further)),
        route_map: console.route_map.clone().transpose()?,
    };
    let search = async move |connector| Ok(crate::ops::trace::trace(&connector, &request).await);
    ok(run_blocking_operation(find_connector(&console.worker, &body.connector)?, search).await?)
}

/// If the registry is unavailable, the reply still lists the contracts and their readers, without reviews.
async fn list_contracts(
    State(console): State<Arc<Console>>,
    Query(query): Query<ConnectorQuery>,
) -> ApiResult {
    let connector = find_connector(&console.worker, &query.connector)?;
    let contracts = tokio::task::block_in_place(|| connector.live_contracts.for_display());
    let connector = Arc::new(Connector { contracts, ..(*connector).clone() });
    let review = run_operation(connector.clone(), async |connector| {
        tokio::task::block_in_place(|| contracts::operations::review(&connector, false))
    });
    let (reports, problem) = match tokio::time::timeout(REVIEW_TIMEOUT, review).await {
        Ok(Ok(reports)) => (reports, None),
        Ok(Err(error)) => (Vec::new(), Some(error.message)),
        Err(_elapsed) => (
            Vec::new(),
            Some("The schema registry does not answer, so the contracts' state in it is unknown.".into()),
        ),
    };
    let entries = connector.contracts.0.iter().enumerate().map(|(index, contract)| {
        json!({
            "topic": contract.topic,
            "type": contract.event_type,
            "subject": contract.subject,
            "readers": contract.readers,
            "review": reports.get(index).map(|report| &report.review),
        })
    });
    ok(json!({ "contracts": Vec::from_iter(entries), "problem": problem }))
}

/// Replies with null if the worker has no route map.
async fn list_sandboxes(State(console): State<Arc<Console>>) -> ApiResult {
    match console.route_map.clone().transpose()? {
        Some(route_map) => ok(route_map.call::<Vec<Sandbox>>("/v1/sandboxes".into(), None).await?),
        None => ok(Value::Null),
    }
}
