//! Runs the console's operations on a connector, and limits how many run at once.

use std::sync::Arc;

use axum::http::StatusCode;
use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use tokio::sync::Semaphore;

use crate::config::Connector;
use crate::http::api::{ApiError, bad_request, not_found};
use crate::ops::audit::Attribution;
use crate::pipeline;
use crate::worker::{Member, Worker};

/// The page shows at most this much of a key, a value or a column.
pub const MAX_SHOWN_BYTES: usize = 8 * 1024;
/// Each operation holds a connection. A live tail counts as an operation.
const MAX_OPERATIONS: usize = 16;

static PERMITS: Semaphore = Semaphore::const_new(MAX_OPERATIONS);

/// Returns the offsets to read, once the user has asked `further` times to look further back.
pub fn look_back(first: u64, further: u32) -> u64 {
    first.saturating_mul(10u64.saturating_pow(further))
}

pub fn find_member(worker: &Worker, name: &str) -> Result<Member, ApiError> {
    worker.member(name).ok_or_else(|| match worker.report(name) {
        Some(report) => {
            let message = format!(
                "This worker does not have the connector's file. Ask the worker {}.",
                quoted(&report.worker)
            );
            ApiError::new(StatusCode::CONFLICT, message)
        }
        None => not_found("Connector", name),
    })
}

pub fn find_connector(worker: &Worker, name: &str) -> Result<Arc<Connector>, ApiError> {
    let member = find_member(worker, name)?;
    member.connector.ok_or_else(|| bad_request("This worker cannot read the connector's config."))
}

/// Runs an operation in the background and waits for its result. The operation continues if this future is
/// dropped, as it is when the browser disconnects or the request times out.
pub async fn run_operation<T: Send + 'static, F: Future<Output = Result<T, Fault>> + Send + 'static>(
    connector: Arc<Connector>,
    operation: impl FnOnce(Arc<Connector>) -> F,
) -> Result<T, ApiError> {
    let Ok(permit) = PERMITS.try_acquire() else {
        let message =
            format!("The console is already running {MAX_OPERATIONS} operations. Try again in a moment.");
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
    };
    let work = Attribution::current().scope(operation(connector.clone()));
    let task = tokio::spawn(async move {
        let _permit = permit;
        work.await.map_err(|fault| connector.complete_fix(fault))
    });
    Ok(task.await.map_err(|_| Fault::internal("a request"))??)
}

/// Like [`run_operation`], for work that blocks, as on temporary files. It gets a thread of its own, and the connector with
/// its table patterns resolved.
pub async fn run_blocking_operation<T: Send + 'static>(
    connector: Arc<Connector>,
    operation: impl AsyncFnOnce(Arc<Connector>) -> Result<T, Fault> + Send + 'static,
) -> Result<T, ApiError> {
    let on_own_thread = async move |connector| {
        let resolved = pipeline::resolve(&connector).await?;
        let runtime = tokio::runtime::Handle::current();
        let thread = tokio::task::spawn_blocking(move || runtime.block_on(operation(resolved)));
        thread.await.map_err(|_| Fault::internal("a request"))?
    };
    run_operation(connector, on_own_thread).await
}
