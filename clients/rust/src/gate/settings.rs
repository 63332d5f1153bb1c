//! The settings that tell a gate which version it is, and where the route map is.

use std::fmt;
use std::time::Duration;

/// Which version of a service this consumer is, and how it reaches the route map. The default is a baseline
/// without a route map.
#[derive(Clone)]
pub struct Settings {
    /// The service's name in the route map. `None` means the name of the baseline's consumer group.
    pub service: Option<String>,
    /// The sandbox's id or name. `None` means that this consumer is the baseline.
    pub sandbox: Option<String>,
    /// The route map's URL, or a comma-separated list of its instances. With `None`, a baseline handles every
    /// record, and a sandbox refuses to start.
    pub routes_url: Option<String>,
    /// The route map's API token, if it requires one.
    pub token: Option<String>,
    /// How long a starting sandbox waits to appear in the route map. The default is 60 s.
    pub start_timeout: Duration,
}

/// The reason why a consumer cannot start. The message gives the cause and the fix.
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
    /// Reads `OUTFALL_SERVICE`, `OUTFALL_SANDBOX`, `OUTFALL_ROUTES_URL` and `OUTFALL_API_TOKEN`. An empty
    /// variable counts as unset. `SIGNADOT_SANDBOX_NAME` is used if `OUTFALL_SANDBOX` is unset.
    pub fn from_env() -> Settings {
        // A value that is not UTF-8 must not count as unset, or a sandbox could start as the baseline.
        let read = |name| {
            let text = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
            if text.is_empty() { None } else { Some(text) }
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
