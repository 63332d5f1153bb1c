//! Tells one version of a connector's file from another.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use openssl::sha::sha256;

/// The version of the file that a connector was loaded from. A config from the API has the default.
#[derive(Clone, Debug, Default)]
pub struct Edition {
    pub path: PathBuf,
    /// A hash of the connector's text, before its references are resolved.
    pub digest: [u8; 32],
    /// When the file was written, in seconds since 1970.
    pub written_at: u64,
}

impl Edition {
    pub(super) fn new(path: &Path, text: &str) -> Edition {
        let modified = path.metadata().and_then(|metadata| metadata.modified()).unwrap_or(UNIX_EPOCH);
        Edition {
            path: path.to_owned(),
            digest: sha256(text.as_bytes()),
            written_at: modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        }
    }
}
