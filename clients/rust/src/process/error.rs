//! The errors that a handler returns, and the error with which a processor ends.

use std::fmt;

/// Any error that a handler or a connect function can return.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The reason why a processor stopped or did not start.
///
/// If the message names a record, its offset was not committed, so Kafka delivers it again after a restart.
/// The message never includes the handler's error, which can quote the payload. That error is the
/// [`source`](std::error::Error::source).
pub struct Stopped {
    message: String,
    source: Option<BoxError>,
}

impl Stopped {
    pub(super) fn new(message: impl fmt::Display) -> Stopped {
        Stopped { message: message.to_string(), source: None }
    }

    pub(super) fn with_source(message: impl fmt::Display, source: BoxError) -> Stopped {
        Stopped { message: message.to_string(), source: Some(source) }
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Prints the message and its source as a sentence, because a `main` that fails prints its error with
/// `Debug`.
impl fmt::Debug for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(source) = &self.source {
            write!(f, " ({source})")?;
        }
        Ok(())
    }
}

impl std::error::Error for Stopped {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &**source as _)
    }
}
