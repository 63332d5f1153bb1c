//! The route map's HTTP API. `docs/sandboxes.md` describes each request.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::explain::RecordLocation;
use super::ledger::{self, ParkedReport};
use super::request::{CreateRequest, ReleaseRequest, RenewRequest, validate_service, validate_topics};
use super::route_map::{PERMISSIONS, RouteMap};
use crate::http::metrics::CONTENT_TYPE;

const READY_TIMEOUT: Duration = Duration::from_secs(5);

type MapState = State<Arc<RouteMap>>;
// Handlers take axum's rejections themselves, so that a bad request gets the same JSON as any other fault.
type BodyResult<T> = Result<Json<T>, JsonRejection>;
type QueryResult<T> = Result<Query<T>, QueryRejection>;
/// A service's name, and a sandbox's name or id.
type SandboxPath = Path<(String, String)>;

#[derive(Deserialize)]
struct ListQuery {
    service: Option<String>,
    /// Whether to include released sandboxes.
    #[serde(default)]
    all: bool,
}

#[derive(Deserialize)]
struct StatusQuery {
    /// A sandbox's gate passes this when it starts.
    baseline_group: Option<String>,
}

/// Whether a request is one that consumers send. Consumers often run as another user than the route map, so
/// any local user may send these. No reply holds a payload.
pub fn is_consumer_request(method: &Method, path: &str) -> bool {
    let segments: Vec<&str> = path.split('/').collect();
    let is_parked_report = matches!(segments[..], ["", "v1", "services", _, "sandboxes", _, "parked"]);
    [Method::GET, Method::HEAD].contains(method) || is_parked_report
}

pub fn router(map: Arc<RouteMap>) -> Router {
    let service_routes = Router::new()
        .route("/snapshot", get(snapshot))
        .route("/explain", get(explain))
        .route("/reset", post(reset))
        .route("/sandboxes", post(create))
        .route("/sandboxes/{sandbox}", get(status))
        .route("/sandboxes/{sandbox}/readers", get(readers))
        .route("/sandboxes/{sandbox}/parked", post(parked))
        .route("/sandboxes/{sandbox}/renew", post(renew))
        .route("/sandboxes/{sandbox}/release", post(release));
    Router::new()
        .route("/health/live", get(async || Json(json!({ "ok": true }))))
        .route("/health/ready", get(ready))
        .route("/metrics", get(metrics))
        .route("/v1/sandboxes", get(list))
        .nest("/v1/services/{service}", service_routes)
        .with_state(map)
}

fn bad_request(why: String) -> Fault {
    Fault::new(Code::File, printable(why.as_bytes()), "Correct the request.")
}

fn require_body<T>(body: BodyResult<T>) -> Result<T, Fault> {
    body.map(|Json(body)| body).map_err(|rejection| bad_request(rejection.body_text()))
}

fn require_query<T>(query: QueryResult<T>) -> Result<T, Fault> {
    query.map(|Query(query)| query).map_err(|rejection| bad_request(rejection.body_text()))
}

/// Runs `work` if the service's name is valid, and replies with the outcome.
async fn handle<T: Serialize>(
    map: &RouteMap,
    service: &str,
    work: impl Future<Output = Result<T, Fault>>,
) -> Response {
    let outcome = match validate_service(service) {
        Ok(()) => work.await,
        Err(fault) => Err(fault),
    };
    reply(map, outcome)
}

fn reply<T: Serialize>(map: &RouteMap, outcome: Result<T, Fault>) -> Response {
    let fault = match outcome {
        Ok(value) => return Json(value).into_response(),
        Err(fault) => fault.without_file(PERMISSIONS),
    };
    let status = match fault.code {
        Code::File => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Claim => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    if status.is_server_error() {
        map.metrics.failed_requests.inc();
    }
    // The body has the fault's own fields, and the two that every error of Outfall's listener has.
    let mut body = json!(fault);
    body["error_code"] = json!(status.as_u16());
    body["message"] = json!(fault.to_string());
    (status, Json(body)).into_response()
}

async fn snapshot(
    State(map): MapState,
    Path(service): Path<String>,
    query: QueryResult<Vec<(String, String)>>,
) -> Response {
    map.metrics.snapshots.inc();
    let work = async {
        let parameters = require_query(query)?;
        let topics =
            parameters.into_iter().filter(|(name, _)| name == "topic").map(|(_, topic)| topic).collect();
        validate_topics(&topics)?;
        map.snapshot(&service, &topics).await
    };
    handle(&map, &service, work).await
}

async fn explain(
    State(map): MapState,
    Path(service): Path<String>,
    query: QueryResult<RecordLocation>,
) -> Response {
    let work = async {
        let location = require_query(query)?;
        validate_topics(&[location.topic.clone()].into())?;
        map.explain(&service, &location).await
    };
    handle(&map, &service, work).await
}

async fn reset(
    State(map): MapState,
    Path(service): Path<String>,
    body: BodyResult<serde_json::Value>,
) -> Response {
    let work = async {
        // The body is not used. Requiring JSON stops a form on another website from sending this request.
        require_body(body)?;
        map.reset(&service).await
    };
    handle(&map, &service, work).await
}

async fn create(
    State(map): MapState,
    Path(service): Path<String>,
    body: BodyResult<CreateRequest>,
) -> Response {
    let work = async {
        let request = require_body(body)?;
        let map = map.clone();
        let service = service.clone();
        // A task of its own continues if the client disconnects, so that no sandbox is left half created.
        let creation = tokio::spawn(async move { map.create(&service, &request).await });
        creation.await.map_err(|_| Fault::internal("the creation of a sandbox"))?
    };
    handle(&map, &service, work).await
}

async fn status(
    State(map): MapState,
    Path((service, name)): SandboxPath,
    query: QueryResult<StatusQuery>,
) -> Response {
    let work = async {
        if let Some(group) = require_query(query)?.baseline_group {
            map.adopt_baseline_group(&service, &name, &group).await?;
        }
        map.status(&service, &name).await
    };
    handle(&map, &service, work).await
}

async fn readers(State(map): MapState, Path((service, name)): SandboxPath) -> Response {
    handle(&map, &service, map.readers(&service, &name)).await
}

async fn parked(
    State(map): MapState,
    Path((service, name)): SandboxPath,
    body: BodyResult<ParkedReport>,
) -> Response {
    let work = async { map.report_parked(&service, &name, require_body(body)?).await };
    handle(&map, &service, work).await
}

async fn renew(
    State(map): MapState,
    Path((service, name)): SandboxPath,
    body: BodyResult<RenewRequest>,
) -> Response {
    let work = async { map.renew(&service, &name, &require_body(body)?).await };
    handle(&map, &service, work).await
}

async fn release(
    State(map): MapState,
    Path((service, name)): SandboxPath,
    body: BodyResult<ReleaseRequest>,
) -> Response {
    let work = async { map.release(&service, &name, &require_body(body)?).await };
    handle(&map, &service, work).await
}

async fn list(State(map): MapState, query: QueryResult<ListQuery>) -> Response {
    let work = async {
        let query = require_query(query)?;
        let mut sandboxes = map.list(query.service.as_deref()).await?;
        sandboxes.retain(|sandbox| query.all || sandbox.state != ledger::State::Released);
        Ok(sandboxes)
    };
    reply(&map, work.await)
}

async fn ready(State(map): MapState) -> impl IntoResponse {
    let fault_code = match tokio::time::timeout(READY_TIMEOUT, map.check()).await {
        Ok(Ok(())) => None,
        Ok(Err(fault)) => Some(fault.code),
        Err(_elapsed) => Some(Code::RouteMapUnavailable),
    };
    let status = if fault_code.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "ok": fault_code.is_none(), "fault": fault_code })))
}

async fn metrics(State(map): MapState) -> Response {
    match map.metrics.render() {
        Ok(text) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_local_user_may_read_and_report_parked_events_but_change_no_claim() {
        for (method, path, is_open) in [
            (Method::GET, "/v1/services/billing/snapshot", true),
            (Method::HEAD, "/v1/sandboxes", true),
            (Method::POST, "/v1/services/billing/sandboxes/pr-1/parked", true),
            (Method::POST, "/v1/services/billing/sandboxes", false),
            (Method::POST, "/v1/services/billing/sandboxes/parked/release", false),
            (Method::POST, "/v1/services/billing/sandboxes/pr-1/renew", false),
            (Method::POST, "/v1/services/parked/reset", false),
        ] {
            assert_eq!(is_consumer_request(&method, path), is_open, "{method} {path}");
        }
    }
}
