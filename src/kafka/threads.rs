//! Keeps librdkafka's blocking calls from holding up a run that wants to end.

use std::ops::Deref;
use std::sync::Arc;

use outfall_core::fault::Fault;

/// A shared client. Closing one can wait on a dead broker, so that happens on a thread of its own.
pub struct Shared<T: Send + Sync + 'static>(Arc<Closer<T>>);

/// Does not keep the client open.
pub struct Weak<T: Send + Sync + 'static>(std::sync::Weak<Closer<T>>);

struct Closer<T: Send + 'static>(Option<T>);

impl<T: Send + Sync + 'static> Shared<T> {
    pub fn new(client: T) -> Self {
        Shared(Arc::new(Closer(Some(client))))
    }

    pub fn downgrade(&self) -> Weak<T> {
        Weak(Arc::downgrade(&self.0))
    }

    /// Makes a call that blocks. If the caller stops waiting, the call still runs to its time-out.
    pub async fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&T) -> R + Send + 'static,
    ) -> Result<R, Fault> {
        let shared = self.clone();
        tokio::task::spawn_blocking(move || call(&shared))
            .await
            .map_err(|_| Fault::internal("a call to Kafka"))
    }
}

impl<T: Send + Sync + 'static> Weak<T> {
    pub fn upgrade(&self) -> Option<Shared<T>> {
        self.0.upgrade().map(Shared)
    }
}

impl<T: Send + Sync + 'static> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.0.as_ref().expect("the client is there until it is dropped")
    }
}

impl<T: Send + 'static> Drop for Closer<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        let _ = std::thread::Builder::new().name("kafka-close".into()).spawn(move || drop(client));
    }
}
