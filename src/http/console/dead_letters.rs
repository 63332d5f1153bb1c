//! The console's handlers that list, retry and discard a connector's dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use serde::Deserialize;
use serde_json::{Value, json};

use super::operations::{MAX_SHOWN_BYTES, find_connector, run_operation};
use crate::cli::shared_arguments::reason;
use crate::dead_letters;
use crate::dead_letters::correction::Correction;
use crate::dead_letters::json;
use crate::dead_letters::operations::Discard;
use crate::dead_letters::store::admin::{Choice, Detail, StoredDeadLetter};
use crate::http::api::{ApiError, ApiResult, bad_request, ok};
use crate::ops::audit::Attribution;
use crate::worker::Worker;

const MAX_LISTED: usize = 50;
/// How long a request waits for a retry or a discard to end. This must be less than the guard's request timeout.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
pub struct Request {
    connector: String,
    /// The position of one dead letter. Without it, the request applies to all of them.
    position: Option<String>,
    /// For a retry, the columns to correct and their new values.
    #[serde(default)]
    columns: BTreeMap<String, String>,
    /// For a discard, the `last` that came with the proposal. See [`discard`].
    last: Option<String>,
    /// For a discard, whether the held events are discarded too.
    #[serde(default)]
    includes_held: bool,
    /// For the audit record.
    reason: Option<String>,
    /// For a list, the position after which it starts.
    #[serde(default)]
    after: String,
    /// For a list, whether it leaves out the held events.
    #[serde(default)]
    bad_only: bool,
}

impl Request {
    fn choice(&self) -> Choice {
        self.position.clone().map_or(Choice::All, Choice::Position)
    }

    fn attribution(&self) -> Result<Attribution, ApiError> {
        let checked = self.reason.as_deref().filter(|text| !text.trim().is_empty()).map(reason).transpose();
        Ok(Attribution::with_reason(
            checked.map_err(|why| bad_request(format!("The reason is refused, because {why}.")))?,
        ))
    }
}

/// Lists the waiting dead letters. When the request names a position, the reply includes that event's row.
pub async fn list(State(worker): State<Arc<Worker>>, Query(request): Query<Request>) -> ApiResult {
    let connector = find_connector(&worker, &request.connector)?;
    let detail = match request {
        Request { position: Some(_), .. } => Detail::WaitingWithCells,
        Request { bad_only: true, .. } => Detail::Bad,
        _ => Detail::Waiting,
    };
    let operation = run_operation(connector, async move |connector| {
        // Reading one more than the limit shows whether the list is complete.
        let mut listed = Vec::new();
        let add = |dead_letter: &StoredDeadLetter| {
            listed.push(json::dead_letter(dead_letter, MAX_SHOWN_BYTES));
            listed.len() <= MAX_LISTED
        };
        dead_letters::operations::visit(&connector, &request.choice(), detail, request.after.clone(), add)
            .await?;
        let has_more = listed.len() > MAX_LISTED;
        listed.truncate(MAX_LISTED);
        let (bad, held) = dead_letters::operations::count(&connector).await?;
        Ok(json!({ "letters": listed, "has_more": has_more, "bad": bad, "held": held }))
    });
    ok(operation.await?)
}

pub async fn retry(State(worker): State<Arc<Worker>>, Json(request): Json<Request>) -> ApiResult {
    let connector = find_connector(&worker, &request.connector)?;
    let choice = request.choice();
    let attribution = request.attribution()?;
    let correction = Correction { payload: None, columns: request.columns.into_iter().collect() };
    let operation = run_operation(connector, async move |connector| {
        let outcome =
            attribution.scope(dead_letters::operations::retry(&connector, &choice, &correction)).await?;
        Ok(json!({ "message": outcome.describe_retry(), "has_failed": outcome.has_retry_failed() }))
    });
    reply_with_outcome(operation).await
}

/// A discard takes two requests. The first changes nothing, and returns a proposal and the position of the last
/// dead letter that it covers. The second sends that position back as `last`, so that dead letters which
/// arrived while the user read the proposal are kept.
pub async fn discard(State(worker): State<Arc<Worker>>, Json(request): Json<Request>) -> ApiResult {
    let connector = find_connector(&worker, &request.connector)?;
    let attribution = request.attribution()?;
    let discard = Discard { choice: request.choice(), includes_held: request.includes_held };
    let Some(last) = request.last else {
        let operation = run_operation(connector, async move |connector| {
            dead_letters::operations::propose_discard(&connector, &discard).await
        });
        let (proposal, last) = operation.await?;
        return ok(json!({ "proposal": proposal, "last": last }));
    };
    let operation = run_operation(connector, async move |connector| {
        let outcome =
            attribution.scope(dead_letters::operations::discard(&connector, &discard, &last)).await?;
        Ok(json!({ "message": outcome.describe_discard() }))
    });
    reply_with_outcome(operation).await
}

/// Replies with the operation's message. A slow operation continues in the background, and the reply says so.
async fn reply_with_outcome(operation: impl Future<Output = Result<Value, ApiError>>) -> ApiResult {
    match tokio::time::timeout(OUTCOME_TIMEOUT, operation).await {
        Ok(outcome) => ok(outcome?),
        Err(_elapsed) => {
            ok(json!({ "message": "That is still in progress. The list will show the result." }))
        }
    }
}
