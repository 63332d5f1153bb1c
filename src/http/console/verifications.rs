//! Runs `outfall verify` for the console, and keeps each connector's latest result until the worker ends.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};

use super::operations::{find_connector, run_blocking_operation};
use crate::http::api::{ApiError, ApiResult, ok};
use crate::ops::verify::{command, report};
use crate::worker::Worker;

/// The most ids or keys that a result lists for each kind of problem.
const MAX_IDS: usize = 20;

#[derive(Deserialize)]
pub struct Request {
    connector: String,
}

#[derive(Clone, Serialize)]
struct Verification {
    started_at: String,
    /// `None` while the verification runs.
    result: Option<Outcome>,
}

#[derive(Clone, Serialize)]
struct Outcome {
    passed: bool,
    /// What the command would print.
    text: String,
}

pub struct Verifications {
    worker: Arc<Worker>,
    by_connector: Mutex<HashMap<String, Verification>>,
}

impl Verifications {
    pub fn new(worker: Arc<Worker>) -> Verifications {
        Verifications { worker, by_connector: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Verification>> {
        self.by_connector.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn latest(State(all): State<Arc<Verifications>>, Query(request): Query<Request>) -> ApiResult {
    ok(serde_json::json!({ "verification": all.lock().get(&request.connector) }))
}

/// Starts a verification. A worker runs one at a time, because each needs much memory.
pub async fn start(
    State(all): State<Arc<Verifications>>,
    axum::Json(request): axum::Json<Request>,
) -> ApiResult {
    let connector = find_connector(&all.worker, &request.connector)?;
    let mut by_connector = all.lock();
    if by_connector.values().any(|verification| verification.result.is_none()) {
        return Err(ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "This worker is already verifying. Wait until that has ended.",
        ));
    }
    by_connector.insert(
        request.connector.clone(),
        Verification { started_at: jiff::Timestamp::now().to_string(), result: None },
    );
    let operation = run_blocking_operation(connector, async |connector| {
        let request =
            report::Request { file: &connector.file, table: None, condition: None, max_ids: MAX_IDS };
        let report = report::verify(&connector, &request).await?;
        Ok(Outcome { passed: report.passed, text: command::describe(&report) })
    });
    let results = all.clone();
    tokio::spawn(async move {
        let outcome = operation.await.unwrap_or_else(|error| Outcome { passed: false, text: error.message });
        results
            .lock()
            .entry(request.connector)
            .and_modify(|verification| verification.result = Some(outcome));
    });
    ok(())
}
