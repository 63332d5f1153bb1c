//! What a gate is told by its environment.

use std::fmt;
use std::time::Duration;

#[derive(Clone)]
pub struct Settings {
    /// `None`: the name of the baseline's group.
    pub service: Option<String>,
    /// An id or a name. `None`: the baseline.
    pub sandbox: Option<String>,
    /// One route map, or several replicas with commas between them. `None`: every record passes.
    pub routes_url: Option<String>,
    pub token: Option<String>,
    /// How long a sandbox waits for the route map to know it.
    pub start_timeout: Duration,
}

/// Why a consumer must not start.
#[derive(Clone, Debug)]
pub struct SetupError(pub(crate) String);

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            service: None,
            sandbox: None,
            routes_url: None,
            token: None,
            start_timeout: Duration::from_secs(60),
        }
    }
}

impl Settings {
    /// From `OUTFALL_SERVICE`, `OUTFALL_SANDBOX` or else `SIGNADOT_SANDBOX_NAME`, `OUTFALL_ROUTES_URL`
    /// and `OUTFALL_API_TOKEN`.
    pub fn from_env() -> Settings {
        let read = |name| {
            std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        Settings {
            service: read("OUTFALL_SERVICE"),
            sandbox: read("OUTFALL_SANDBOX").or_else(|| read("SIGNADOT_SANDBOX_NAME")),
            routes_url: read("OUTFALL_ROUTES_URL"),
            token: read("OUTFALL_API_TOKEN"),
            ..Settings::default()
        }
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SetupError {}
