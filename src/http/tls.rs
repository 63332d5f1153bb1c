//! The listener's certificate. It is reloaded when its files change, so a renewal needs no restart.

use std::path::{Path, PathBuf};

use openssl::error::ErrorStack;
use openssl::ssl::{Ssl, SslAcceptor, SslMethod};
use outfall_core::fault::{Code, Fault};

use crate::config::WorkerSettings;
use crate::support::credentials::tls::{self, CertifiedKey};
use crate::support::files::read_bytes;

const FIX: &str = "Give --tls-cert a PEM certificate, and --tls-key its key without a password.";

pub struct Acceptor {
    files: Files,
    /// The digests of the files when they were last loaded, whether or not that succeeded.
    digests: [Digest; 2],
    current: SslAcceptor,
}

struct Files {
    certificate: PathBuf,
    key: PathBuf,
}

/// The SHA-256 of a file, or `None` if it cannot be read or is not a regular file.
type Digest = Option<[u8; 32]>;

impl Acceptor {
    /// Returns `None` if the settings ask for plain HTTP.
    pub fn from_settings(settings: &WorkerSettings) -> Result<Option<Acceptor>, Fault> {
        let files = match (&settings.tls_cert, &settings.tls_key) {
            (None, None) => return Ok(None),
            (Some(certificate), Some(key)) => Files { certificate: certificate.clone(), key: key.clone() },
            _ => return Err(Fault::new(Code::File, "only one of `tls_cert` and `tls_key` is set", FIX)),
        };
        let digests = files.digests();
        let current = files.load().map_err(|cause| Fault::new(Code::File, cause, FIX))?;
        Ok(Some(Acceptor { files, digests, current }))
    }

    /// Creates the TLS state for one connection. If the files have changed, they are reloaded first.
    pub fn new_session(&mut self) -> Result<Ssl, ErrorStack> {
        let digests = self.files.digests();
        if digests != self.digests {
            self.digests = digests;
            match self.files.load() {
                Ok(renewed) => self.current = renewed,
                Err(cause) => {
                    tracing::warn!("{cause}. The listener continues to use its previous certificate.")
                }
            }
        }
        Ssl::new(self.current.context())
    }
}

impl Files {
    fn digests(&self) -> [Digest; 2] {
        [digest(&self.certificate), digest(&self.key)]
    }

    fn load(&self) -> Result<SslAcceptor, String> {
        let unusable = |stack| {
            tls::file_problem(
                "certificate",
                &self.certificate,
                &format!("cannot be used: {}", tls::first_reason(&stack)),
            )
        };
        let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).map_err(unusable)?;
        CertifiedKey::read(&self.certificate, &self.key, None)?.install(&mut builder).map_err(unusable)?;
        Ok(builder.build())
    }
}

fn digest(path: &Path) -> Digest {
    // A pipe can be read only once, so it is not read here and never counts as changed.
    if !path.is_file() {
        return None;
    }
    Some(openssl::sha::sha256(&read_bytes(path).ok()?))
}
