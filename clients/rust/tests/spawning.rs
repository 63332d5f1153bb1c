//! Applications spawn the kit's futures on a runtime with several threads, so the futures must be `Send`.
#![cfg(all(feature = "kafka", feature = "postgres"))]

use outfall_kit::{BoxError, GatedConsumer, Options, OutboxEvent, Processor};
use rdkafka::{ClientConfig, Message};
use serde_json::Value;

/// The compiler does the checking, so the future is never polled.
fn assert_send(_: impl Future + Send) {}

#[test]
fn the_futures_of_consumers_are_send() {
    assert_send(async {
        let mut consumer = GatedConsumer::new(&ClientConfig::new(), &["orders"]).await.unwrap();
        consumer.run(async |message| usize::try_from(message.offset()).map(drop)).await
    });
    let processor = || Processor::new(&ClientConfig::new(), &["orders"], Options::default());
    assert_send(processor().run(async |_event| Ok(())));
    assert_send(processor().run_in(
        async || Err(BoxError::from("no database")),
        async |_event, transaction| {
            outfall_kit::set_baggage(transaction).await?;
            outfall_kit::emit(transaction, OutboxEvent::new("invoice", "i", "Made", Value::Null)).await?;
            Ok(())
        },
    ));
}
