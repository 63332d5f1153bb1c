//! A secret that is read again each time it is used, so that rotating it needs no restart.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use outfall_core::secret::Secret;

/// Its error says which file cannot be used, and why.
type Reader = dyn Fn() -> Result<Secret, String> + Send + Sync;

#[derive(Clone)]
pub struct ReloadingSecret {
    first: Secret,
    source: Option<Arc<Source>>,
}

struct Source {
    read: Box<Reader>,
    /// The last good value, and the last complaint.
    last: Mutex<(Secret, Option<String>)>,
}

impl ReloadingSecret {
    pub fn fixed(text: impl Into<String>) -> ReloadingSecret {
        ReloadingSecret { first: Secret::new(text), source: None }
    }

    pub fn new(
        first: Secret,
        read: impl Fn() -> Result<Secret, String> + Send + Sync + 'static,
    ) -> ReloadingSecret {
        let source = Source { read: Box::new(read), last: Mutex::new((first.clone(), None)) };
        ReloadingSecret { first, source: Some(Arc::new(source)) }
    }

    /// What it was when the command started.
    pub fn first(&self) -> &str {
        self.first.expose()
    }

    /// A file may be missing or empty while it is replaced. The last value serves until it is back.
    pub fn get(&self) -> Secret {
        let Some(source) = &self.source else { return self.first.clone() };
        let mut last = source.last.lock().unwrap_or_else(PoisonError::into_inner);
        match (source.read)() {
            Ok(value) => *last = (value, None),
            Err(why) if last.1.as_ref() == Some(&why) => {}
            Err(why) => {
                tracing::warn!("{why}. Outfall keeps to what it read last.");
                last.1 = Some(why);
            }
        }
        last.0.clone()
    }
}

impl fmt::Debug for ReloadingSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.fmt(f)
    }
}
