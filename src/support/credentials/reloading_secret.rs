//! A secret that is read again each time it is used, so that rotating it needs no restart.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use outfall_core::secret::Secret;

/// Reads the current value. An error says which file cannot be used, and why.
type ReadSecret = dyn Fn() -> Result<Secret, String> + Send + Sync;

#[derive(Clone)]
pub struct ReloadingSecret {
    initial: Secret,
    /// `None` if the secret never changes.
    source: Option<Arc<Source>>,
}

struct Source {
    read: Box<ReadSecret>,
    latest: Mutex<Latest>,
}

struct Latest {
    /// The value from the most recent read that succeeded.
    value: Secret,
    /// Why the most recent read failed, if it did. This keeps the same warning from being logged repeatedly.
    error: Option<String>,
}

impl ReloadingSecret {
    pub fn fixed(text: impl Into<String>) -> ReloadingSecret {
        ReloadingSecret { initial: Secret::new(text), source: None }
    }

    pub fn new(
        initial: Secret,
        read: impl Fn() -> Result<Secret, String> + Send + Sync + 'static,
    ) -> ReloadingSecret {
        let latest = Mutex::new(Latest { value: initial.clone(), error: None });
        ReloadingSecret { initial, source: Some(Arc::new(Source { read: Box::new(read), latest })) }
    }

    /// The value that the secret had when the configuration was loaded.
    pub fn initial(&self) -> &str {
        self.initial.expose()
    }

    /// Reads the current value. If that fails, this logs a warning and returns the last good value, because a
    /// file may be missing or empty for a moment while it is replaced.
    pub fn get(&self) -> Secret {
        let Some(source) = &self.source else { return self.initial.clone() };
        let mut latest = source.latest.lock().unwrap_or_else(PoisonError::into_inner);
        match (source.read)() {
            Ok(value) => *latest = Latest { value, error: None },
            Err(error) if latest.error.as_ref() == Some(&error) => {}
            Err(error) => {
                tracing::warn!("{error}. Outfall continues to use the value that it read last.");
                latest.error = Some(error);
            }
        }
        latest.value.clone()
    }
}

impl fmt::Debug for ReloadingSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.initial.fmt(f)
    }
}
