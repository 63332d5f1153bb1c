//! The console's handlers that list, retry and discard a connector's dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use serde::Deserialize;
use serde_json::json;

use super::operations::{MAX_SHOWN_BYTES, find_connector, run_operation};
use crate::dead_letters;
use crate::dead_letters::correction::Correction;
use crate::dead_letters::json;
use crate::dead_letters::store::admin::{Choice, Detail, StoredDeadLetter};
use crate::http::api::{ApiError, ApiResult, ok};
use crate::worker::Worker;

const MAX_LISTED: usize = 200;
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
}

impl Request {
    fn choice(&self) -> Choice {
        self.position.clone().map_or(Choice::All, Choice::Position)
    }
}

/// Lists the waiting dead letters. When the request names a position, the reply includes that event's row.
pub async fn list(State(worker): State<Arc<Worker>>, Query(request): Query<Request>) -> ApiResult {
    let connector = find_connector(&worker, &request.connector)?;
    let detail = if request.position.is_some() { Detail::WaitingWithCells } else { Detail::Waiting };
    let operation = run_operation(connector, async move |connector| {
        // Reading one more than the limit shows whether the list is complete.
        let mut listed = Vec::new();
        let add = |dead_letter: &StoredDeadLetter| {
            listed.push(json::dead_letter(dead_letter, MAX_SHOWN_BYTES));
            listed.len() <= MAX_LISTED
        };
        dead_letters::operations::visit(&connector, &request.choice(), detail, add).await?;
        let has_more = listed.len() > MAX_LISTED;
        listed.truncate(MAX_LISTED);
        Ok(json!({ "letters": listed, "has_more": has_more }))
    });
    ok(operation.await?)
}

pub async fn retry(State(worker): State<Arc<Worker>>, Json(request): Json<Request>) -> ApiResult {
    let connector = find_connector(&worker, &request.connector)?;
    let choice = request.choice();
    let correction = Correction { payload: None, columns: request.columns.into_iter().collect() };
    let operation = run_operation(connector, async move |connector| {
        Ok(dead_letters::operations::retry(&connector, &choice, &correction).await?.describe_retry())
    });
    reply_with_outcome(operation).await
}

/// A discard takes two requests. The first changes nothing, and returns a proposal and the position of the last
/// dead letter that it covers. The second sends that position back as `last`, so that dead letters which
/// arrived while the user read the proposal are kept.
pub async fn discard(State(worker): State<Arc<Worker>>, Json(request): Json<Request>) -> ApiResult {
    let connector = find_connector(&worker, &request.connector)?;
    let choice = request.choice();
    let Some(last) = request.last else {
        let operation = run_operation(connector, async move |connector| {
            dead_letters::operations::propose_discard(&connector, &choice).await
        });
        let (proposal, last) = operation.await?;
        return ok(json!({ "proposal": proposal, "last": last }));
    };
    let operation = run_operation(connector, async move |connector| {
        Ok(dead_letters::operations::discard(&connector, &choice, &last).await?.describe_discard())
    });
    reply_with_outcome(operation).await
}

/// Replies with the operation's message. A slow operation continues in the background, and the reply says so.
async fn reply_with_outcome(operation: impl Future<Output = Result<String, ApiError>>) -> ApiResult {
    let message = match tokio::time::timeout(OUTCOME_TIMEOUT, operation).await {
        Ok(outcome) => outcome?,
        Err(_elapsed) => "That is still in progress. The list will show the result.".into(),
    };
    ok(json!({ "message": message }))
}
