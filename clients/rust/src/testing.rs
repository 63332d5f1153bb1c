//! Helpers for testing a handler without Kafka.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! use outfall_kit::{Event, baggage, testing};
//!
//! let event = Event::new("ana", r#"{"cents": 500}"#).with_type("MoneyDeposited").with_routing_key("k7");
//! let key = testing::run(&event, async |_event| baggage::routing_key()).await;
//! assert_eq!(key.as_deref(), Some("k7"));
//! # }
//! ```

use opentelemetry::context::FutureExt as _;

use crate::event::Event;
use crate::span::ConsumerTracer;

/// The consumer group that the spans name.
const GROUP: &str = "test";

/// Calls `handler` once, with the event's routing key, baggage and trace as the current context.
pub async fn run<R>(event: &Event, handler: impl AsyncFnOnce(&Event) -> R) -> R {
    let span = ConsumerTracer::new(GROUP).start_for(event);
    async { handler(event).await }.with_context(span.context()).await
}

/// Like [`run`], for a handler of `Processor::run_in`. The transaction gets the event's context first, as it does in
/// a processor. The inbox and the guard do not run, and you commit or roll back the transaction.
#[cfg(feature = "postgres")]
pub async fn run_in<R, E: From<tokio_postgres::Error>>(
    event: &Event,
    transaction: &tokio_postgres::Transaction<'_>,
    handler: impl AsyncFnOnce(&Event, &tokio_postgres::Transaction<'_>) -> Result<R, E>,
) -> Result<R, E> {
    run(event, async |event| {
        crate::transaction::set_context_for_handler(transaction).await?;
        handler(event, transaction).await
    })
    .await
}
