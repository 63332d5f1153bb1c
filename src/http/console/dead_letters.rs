//! The console's calls for dead letters. Without a position, each means all of them.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use serde::Deserialize;
use serde_json::json;

use super::{SHOWN_BYTES, Shared, operate};
use crate::dead_letters;
use crate::dead_letters::correction::Correction;
use crate::dead_letters::store::admin::{Choice, Detail, StoredLetter};
use crate::debezium::connect_api::{Answer, ApiError, ok};
use crate::ops::views;

const MAX_LISTED: usize = 200;
/// Within the listener's limit on a request.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
pub struct Request {
    connector: String,
    position: Option<String>,
    /// For a retry: new values.
    #[serde(default)]
    columns: BTreeMap<String, String>,
    /// For a discard: what its proposal gave. Without it, nothing is done.
    last: Option<String>,
}

impl Request {
    fn choice(&self) -> Choice {
        self.position.clone().map_or(Choice::All, Choice::Position)
    }
}

/// One that is asked for by its position comes with its row.
pub async fn list(State(console): Shared, Query(request): Query<Request>) -> Answer {
    let detail = if request.position.is_some() { Detail::WaitingWhole } else { Detail::Waiting };
    let listed = operate(console.connector(&request.connector)?, async move |connector| {
        let mut letters = Vec::new();
        let add = |entry: &StoredLetter| {
            letters.push(views::letter(entry, SHOWN_BYTES));
            letters.len() <= MAX_LISTED
        };
        dead_letters::operations::visit(connector, &request.choice(), detail, add).await?;
        let has_more = letters.len() > MAX_LISTED;
        letters.truncate(MAX_LISTED);
        Ok(json!({ "letters": letters, "has_more": has_more }))
    });
    ok(listed.await?)
}

pub async fn retry(State(console): Shared, Json(request): Json<Request>) -> Answer {
    let (connector, choice) = (console.connector(&request.connector)?, request.choice());
    let correction = Correction { payload: None, columns: request.columns.into_iter().collect() };
    conclude(operate(connector, async move |connector| {
        Ok(dead_letters::operations::retry(connector, &choice, &correction).await?.of_retry())
    }))
    .await
}

pub async fn discard(State(console): Shared, Json(request): Json<Request>) -> Answer {
    let (connector, choice) = (console.connector(&request.connector)?, request.choice());
    let Some(last) = request.last else {
        let (proposal, last) = operate(connector, async move |connector| {
            dead_letters::operations::propose_discard(connector, &choice).await
        })
        .await?;
        return ok(json!({ "proposal": proposal, "last": last }));
    };
    conclude(operate(connector, async move |connector| {
        Ok(dead_letters::operations::discard(connector, &choice, &last).await?.of_discard())
    }))
    .await
}

async fn conclude(work: impl Future<Output = Result<String, ApiError>>) -> Answer {
    let under_way = "That is still under way. The list shows how it ends.";
    let message = tokio::time::timeout(PATIENCE, work).await.unwrap_or(Ok(under_way.into()))?;
    ok(json!({ "message": message }))
}
