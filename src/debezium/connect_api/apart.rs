//! Runs work that blocks in librdkafka on one of Tokio's blocking threads.

use outfall_core::fault::Fault;

use crate::http::api::ApiError;

/// The work continues if this future is dropped, as it is when the client disconnects.
pub async fn apart<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, ApiError> {
    let runtime = tokio::runtime::Handle::current();
    let task = tokio::task::spawn_blocking(move || runtime.block_on(work()));
    let outcome = task.await.map_err(|_| Fault::internal("a request"))?;
    Ok(outcome?)
}
