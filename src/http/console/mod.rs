//! The console: a page that is built into the binary, and the calls that it makes. Those are no stable
//! interface. It pauses, resumes and restarts through Kafka Connect's API.

mod dead_letters;
mod history;
mod page;
mod tails;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use outfall_core::fault::Fault;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::config::{Connector, WorkerSettings};
use crate::contracts;
use crate::debezium::connect_api::{Answer, ApiError, apart, bad_request, not_found, ok};
use crate::ops::status::WorkerReport;
use crate::sandboxes::ledger::Sandbox;
use crate::sandboxes::remote::Remote;
use crate::worker::{Member, Wanted, Worker};

const ROUTES_TIMEOUT: Duration = Duration::from_secs(5);
/// Each holds a thread and a connection. Tails count too.
const MAX_OPERATIONS: usize = 16;
const OVERVIEW_SAMPLES: usize = 60;
/// Of a key, a value or a cell.
const SHOWN_BYTES: usize = 8 * 1024;

struct Console {
    worker: Arc<Worker>,
    routes: Option<Result<Remote, Fault>>,
    history: history::History,
    tails: tails::Tails,
}

type Shared = State<Arc<Console>>;

#[derive(Deserialize)]
struct Named {
    connector: String,
}

pub fn router(worker: Arc<Worker>, settings: &WorkerSettings) -> Router {
    let remote = |url: &String| Remote::new(url, settings.api_token()?, ROUTES_TIMEOUT);
    let console = Console {
        routes: settings.routes_url.as_ref().map(remote),
        history: history::History::follow(worker.clone()),
        tails: tails::Tails::default(),
        worker,
    };
    let calls = Router::new()
        .route("/overview", get(overview))
        .route("/connector", get(connector))
        .route("/tail", get(tails::read))
        .route("/dead-letters", get(dead_letters::list))
        .route("/dead-letters/retry", post(dead_letters::retry))
        .route("/dead-letters/discard", post(dead_letters::discard))
        .route("/contracts", get(list_contracts))
        .route("/sandboxes", get(sandboxes));
    page::router().nest("/console/api", calls.with_state(Arc::new(console)))
}

impl Console {
    fn member(&self, name: &str) -> Result<Member, ApiError> {
        self.worker.member(name).ok_or_else(|| not_found("Connector", name))
    }

    fn connector(&self, name: &str) -> Result<Arc<Connector>, ApiError> {
        self.member(name)?
            .connector
            .ok_or_else(|| bad_request("This worker cannot read the connector's config."))
    }

    fn describe(&self, member: &Member, samples: usize) -> Value {
        let (status, listing) = (member.status.get(), self.worker.listing(&member.name));
        json!({
            "report": WorkerReport::new(&member.name, &status),
            "can_pause": self.worker.board.is_some(),
            "is_wanted": listing.wanted == Wanted::Running,
            "holder": listing.holder,
            "retained_bytes": status.slot.as_ref().map(|slot| slot.retained_bytes),
            "safe_wal_bytes": status.slot.as_ref().and_then(|slot| slot.safe_wal_bytes),
            "backfill_remaining": status.backfill_remaining,
            "dead_letters": status.dead_letters,
            "is_cleanup_failing": status.is_cleanup_failing,
            "skews": status.skews,
            "history": self.history.latest(&member.name, samples),
        })
    }
}

/// Runs an operation on a thread that may block. It goes on if the caller hangs up.
async fn operate<T: Send + 'static>(
    connector: Arc<Connector>,
    work: impl AsyncFnOnce(&Connector) -> Result<T, Fault> + Send + 'static,
) -> Result<T, ApiError> {
    static TURNS: Semaphore = Semaphore::const_new(MAX_OPERATIONS);
    let turn = TURNS.try_acquire().map_err(|_| {
        let why =
            format!("The console waits for {MAX_OPERATIONS} operations already. Try again in a moment.");
        ApiError(StatusCode::TOO_MANY_REQUESTS, why)
    })?;
    apart(async move || {
        let _turn = turn;
        work(&connector).await.map_err(|fault| fault.for_file(&connector.file))
    })
    .await
}

async fn overview(State(console): Shared) -> Answer {
    let members = console.worker.members();
    let connectors = Vec::from_iter(members.iter().map(|member| console.describe(member, OVERVIEW_SAMPLES)));
    let problem = console.worker.board.as_ref().and_then(|board| match board.fault() {
        Some(fault) => Some(ApiError::from(fault).1),
        None => board.listings().is_none().then(|| "The worker is still reading the list from Kafka.".into()),
    });
    let (worker, version) = (&console.worker.id, env!("CARGO_PKG_VERSION"));
    ok(json!({ "worker": worker, "version": version, "connectors": connectors, "problem": problem }))
}

async fn connector(State(console): Shared, Query(named): Query<Named>) -> Answer {
    ok(console.describe(&console.member(&named.connector)?, usize::MAX))
}

/// The readers are shown even while the registry is away.
async fn list_contracts(State(console): Shared, Query(named): Query<Named>) -> Answer {
    let connector = console.connector(&named.connector)?;
    let reports =
        operate(connector.clone(), async |connector| contracts::operations::review(connector, false)).await;
    let (reports, problem) =
        reports.map_or_else(|ApiError(_, why)| (Vec::new(), Some(why)), |all| (all, None));
    let entries = connector.contracts.0.iter().enumerate().map(|(at, contract)| {
        json!({
            "topic": contract.topic,
            "type": contract.event_type,
            "subject": contract.subject,
            "readers": contract.readers,
            "review": reports.get(at).map(|report| &report.review),
        })
    });
    ok(json!({ "contracts": Vec::from_iter(entries), "problem": problem }))
}

/// Null: the worker knows of no route map.
async fn sandboxes(State(console): Shared) -> Answer {
    match console.routes.clone().transpose()? {
        Some(remote) => ok(remote.call::<Vec<Sandbox>>("/v1/sandboxes".into(), None).await?),
        None => ok(Value::Null),
    }
}
