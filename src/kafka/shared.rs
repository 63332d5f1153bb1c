//! Holds a client so that its blocking calls cannot block the async runtime. `mod.rs` states the rule.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::Fault;
use rdkafka::ClientConfig;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;
use tokio::task::{block_in_place, spawn_blocking};

use super::context::Context;
use super::error::cannot_create;
use super::ffi::{ClientRef, KafkaClient, RawProducer};
use super::java_stores;
use super::settings::Settings;

/// A reference-counted client.
pub struct Shared<T: KafkaClient>(Arc<CloseInBackground<T>>);

/// A reference to a [`Shared`] client that does not keep the client open.
pub struct Weak<T: KafkaClient>(std::sync::Weak<CloseInBackground<T>>);

/// Closes the client on a new thread, because closing can wait for a dead broker.
struct CloseInBackground<T: KafkaClient>(Option<T>);

impl<T: KafkaClient> Shared<T> {
    /// Creates a client, which reads its secrets and starts its threads. It does not wait for a broker.
    ///
    /// `configure` is a function so that it reads the secrets after the [`Context`] has taken their fingerprint.
    pub fn create(settings: &Settings, configure: impl FnOnce() -> ClientConfig) -> Result<Shared<T>, Fault>
    where
        T: FromClientConfigAndContext<Context>,
    {
        let client = block_in_place(|| {
            let context = Context::new(settings);
            let mut config = configure();
            java_stores::add_to(&mut config, &settings.properties)?;
            T::from_config_and_context(&config, context).map_err(cannot_create)
        })?;
        Ok(Shared(Arc::new(CloseInBackground(Some(client)))))
    }

    /// Makes a blocking call on the runtime's blocking pool.
    /// If the caller stops waiting, the call still runs until it finishes or times out.
    pub async fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&T) -> R + Send + 'static,
    ) -> Result<R, Fault> {
        let shared = self.clone();
        spawn_blocking(move || call(shared.client())).await.map_err(|_| Fault::internal("a call to Kafka"))
    }

    /// Makes a short blocking call on this thread. The runtime's other tasks continue on another thread, but
    /// the calling task cannot be cancelled until the call returns.
    pub fn call_in_place<'a, R>(&'a self, call: impl FnOnce(&'a T) -> R) -> R {
        block_in_place(|| call(self.client()))
    }

    pub fn client_ref(&self) -> ClientRef<'_> {
        self.client().client_ref()
    }

    pub fn context(&self) -> &Context {
        self.client_ref().context()
    }

    pub fn downgrade(&self) -> Weak<T> {
        Weak(Arc::downgrade(&self.0))
    }

    /// This must stay private, since it gives access to rdkafka's blocking methods.
    fn client(&self) -> &T {
        self.0.0.as_ref().expect("the client is there until it is dropped")
    }
}

impl Shared<BaseConsumer<Context>> {
    /// Returns the next message or error, waiting in place for up to `timeout`.
    pub fn poll(&self, timeout: Duration) -> Option<KafkaResult<BorrowedMessage<'_>>> {
        // Most messages have been fetched already, and taking one of those does not block.
        let fetched = self.client().poll(Duration::ZERO);
        if fetched.is_some() || timeout.is_zero() {
            return fetched;
        }
        self.call_in_place(|consumer| consumer.poll(timeout))
    }
}

/// The producer can be used directly, because its blocking methods use `block_in_place` themselves.
impl Deref for Shared<RawProducer> {
    type Target = RawProducer;

    fn deref(&self) -> &RawProducer {
        self.client()
    }
}

impl<T: KafkaClient> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared(self.0.clone())
    }
}

impl<T: KafkaClient> Weak<T> {
    pub fn upgrade(&self) -> Option<Shared<T>> {
        self.0.upgrade().map(Shared)
    }
}

impl<T: KafkaClient> Drop for CloseInBackground<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        let _ = std::thread::Builder::new().name("kafka-close".into()).spawn(move || drop(client));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The runtime has one worker thread, so the second task can run only if the first gives that thread up.
    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_while_a_flush_waits() {
        // Without brokers, a record stays queued until it is purged.
        let settings = Settings::for_test("", &[]);
        let producer = Shared::<RawProducer>::create(&settings, ClientConfig::new).unwrap();
        let topic = producer.open_topic("events").unwrap();
        let record = crate::kafka::ffi::Outgoing {
            topic,
            partition: 0,
            key: None,
            value: None,
            timestamp_ms: 0,
            tag: 0,
        };
        assert!(producer.produce(&record, std::iter::empty()).is_ok());

        let flush = tokio::spawn(async move {
            let same_producer = producer.clone();
            tokio::spawn(async move {
                same_producer.purge();
                same_producer.drain();
            });
            producer.flush(Duration::from_secs(10))
        });
        assert!(flush.await.unwrap());
    }
}
