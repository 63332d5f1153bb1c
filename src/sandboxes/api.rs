//! The route map's API. `docs/sandboxes.md` describes it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::explain::Place;
use super::request::{Creation, Release, Renewal, require_service, require_topics};
use super::route_map::RouteMap;
use crate::http::metrics::CONTENT_TYPE;

const READY_TIMEOUT: Duration = Duration::from_secs(5);

type Map = State<Arc<RouteMap>>;
type Body<T> = Result<Json<T>, JsonRejection>;
type Asked<T> = Result<Query<T>, QueryRejection>;
/// A service and a sandbox.
type Both = Path<(String, String)>;

#[derive(Deserialize)]
struct Filter {
    service: Option<String>,
    #[serde(default)]
    all: bool,
}

pub fn router(map: Arc<RouteMap>) -> Router {
    let of_service = Router::new()
        .route("/snapshot", get(snapshot))
        .route("/explain", get(explain))
        .route("/reset", post(reset))
        .route("/sandboxes", post(create))
        .route("/sandboxes/{sandbox}", get(standing))
        .route("/sandboxes/{sandbox}/renew", post(renew))
        .route("/sandboxes/{sandbox}/release", post(release));
    Router::new()
        .route("/health/live", get(async || Json(json!({ "ok": true }))))
        .route("/health/ready", get(ready))
        .route("/metrics", get(metrics))
        .route("/v1/sandboxes", get(list))
        .nest("/v1/services/{service}", of_service)
        .with_state(map)
}

fn wrong(why: String) -> Fault {
    Fault::new(Code::File, printable(why.as_bytes()), "Correct the request.")
}

fn body<T>(body: Body<T>) -> Result<T, Fault> {
    body.map(|Json(body)| body).map_err(|rejection| wrong(rejection.body_text()))
}

fn query<T>(query: Asked<T>) -> Result<T, Fault> {
    query.map(|Query(query)| query).map_err(|rejection| wrong(rejection.body_text()))
}

async fn answer<T: Serialize>(
    map: &RouteMap,
    service: &str,
    work: impl Future<Output = Result<T, Fault>>,
) -> Response {
    let fault = match async {
        require_service(service)?;
        work.await
    }
    .await
    {
        Ok(value) => return Json(value).into_response(),
        Err(fault) => fault.without_file(crate::sandboxes::route_map::RIGHTS),
    };
    let status = match fault.code {
        Code::File => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Claim => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    map.counts.failed_requests.fetch_add(status.is_server_error().into(), Relaxed);
    let mut reply = json!(fault);
    (reply["error_code"], reply["message"]) = (json!(status.as_u16()), json!(fault.to_string()));
    (status, Json(reply)).into_response()
}

async fn snapshot(
    State(map): Map,
    Path(service): Path<String>,
    asked: Asked<Vec<(String, String)>>,
) -> Response {
    map.counts.snapshots.fetch_add(1, Relaxed);
    let work = async {
        let topics =
            query(asked)?.into_iter().filter(|(name, _)| name == "topic").map(|(_, topic)| topic).collect();
        require_topics(&topics)?;
        map.snapshot(&service, &topics).await
    };
    answer(&map, &service, work).await
}

async fn explain(State(map): Map, Path(service): Path<String>, asked: Asked<Place>) -> Response {
    let work = async {
        let place = query(asked)?;
        require_topics(&[place.topic.clone()].into())?;
        map.explain(&service, place).await
    };
    answer(&map, &service, work).await
}

/// The body must be JSON, which no form can send.
async fn reset(State(map): Map, Path(service): Path<String>, sent: Body<serde_json::Value>) -> Response {
    answer(&map, &service, async {
        body(sent)?;
        map.reset(&service).await
    })
    .await
}

async fn create(State(map): Map, Path(service): Path<String>, sent: Body<Creation>) -> Response {
    // It goes on if the caller hangs up, so that no sandbox is left half made.
    let work = async {
        let (creation, map, service) = (body(sent)?, map.clone(), service.clone());
        tokio::spawn(async move { map.create(&service, &creation).await })
            .await
            .map_err(|_| Fault::internal("a creation"))?
    };
    answer(&map, &service, work).await
}

async fn standing(State(map): Map, Path((service, name)): Both) -> Response {
    answer(&map, &service, map.standing(&service, &name)).await
}

async fn renew(State(map): Map, Path((service, name)): Both, sent: Body<Renewal>) -> Response {
    answer(&map, &service, async { map.renew(&service, &name, &body(sent)?).await }).await
}

async fn release(State(map): Map, Path((service, name)): Both, sent: Body<Release>) -> Response {
    answer(&map, &service, async { map.release(&service, &name, &body(sent)?).await }).await
}

async fn list(State(map): Map, asked: Asked<Filter>) -> Response {
    let work = async {
        let filter = query(asked)?;
        map.list(filter.service.as_deref(), filter.all).await
    };
    answer(&map, "any", work).await
}

async fn ready(State(map): Map) -> impl IntoResponse {
    let fault = tokio::time::timeout(READY_TIMEOUT, map.check())
        .await
        .map_or(Some(Code::RouteMapUnavailable), |checked| checked.err().map(|fault| fault.code));
    let status = if fault.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "ok": fault.is_none(), "fault": fault })))
}

async fn metrics(State(map): Map) -> impl IntoResponse {
    let counters = [
        ("snapshots", "Snapshots that gates have asked for.", &map.counts.snapshots),
        ("failed_requests", "Requests that Postgres or Kafka failed.", &map.counts.failed_requests),
        (
            "failed_chores",
            "Steps of a release, an expiry or the mirror that failed.",
            &map.counts.failed_chores,
        ),
        (
            "abandoned_records",
            "Records that released sandboxes left unhandled.",
            &map.counts.abandoned_records,
        ),
    ];
    let text = counters.map(|(name, help, count)| {
        let name = format!("outfall_routes_{name}_total");
        format!("# HELP {name} {help}\n# TYPE {name} counter\n{name} {}\n", count.load(Relaxed))
    });
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], text.concat())
}
