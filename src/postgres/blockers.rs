//! Lets a connector's status show the open transaction for which the connector is waiting.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

tokio::task_local! {
    static BLOCKERS: Blockers;
}

/// The waits of one connector, each as a sentence that names the transaction.
#[derive(Clone, Debug, Default)]
pub struct Blockers(Arc<Mutex<Vec<String>>>);

impl Blockers {
    /// Collects the waits that `work` announces. A task that `work` spawns needs a call of its own.
    pub fn collect<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        BLOCKERS.scope(self, work)
    }

    pub fn list(&self) -> Vec<String> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A wait, which is listed until this is dropped.
pub struct Wait {
    pub text: String,
    blockers: Blockers,
}

impl Wait {
    /// Logs the wait, and lists it if the current task belongs to a connector.
    pub fn announce(text: String) -> Wait {
        tracing::warn!("{text}");
        let blockers = BLOCKERS.try_with(Blockers::clone).unwrap_or_default();
        blockers.lock().push(text.clone());
        Wait { text, blockers }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.blockers.lock().retain(|text| *text != self.text);
    }
}
