//! The listener's certificate. It follows its files, so a renewal needs no restart.

use std::path::{Path, PathBuf};

use openssl::error::ErrorStack;
use openssl::ssl::{Ssl, SslAcceptor, SslMethod};
use outfall_core::fault::{Code, Fault};

use crate::config::WorkerSettings;
use crate::support::credentials::tls::{self, CertifiedKey};
use crate::support::files::read_bytes;

const FIX: &str = "Give --tls-cert a PEM certificate, and --tls-key its key without a password.";

pub struct Acceptor {
    /// The certificate's, then the key's.
    files: [PathBuf; 2],
    /// Of the files, as last read.
    digests: Digests,
    current: SslAcceptor,
}

type Digests = [Option<[u8; 32]>; 2];

impl Acceptor {
    /// `None`: the settings ask for plain HTTP.
    pub fn of(settings: &WorkerSettings) -> Result<Option<Acceptor>, Fault> {
        let files = match (&settings.tls_cert, &settings.tls_key) {
            (None, None) => return Ok(None),
            (Some(certificate), Some(key)) => [certificate.clone(), key.clone()],
            _ => return Err(Fault::new(Code::File, "only one of `tls_cert` and `tls_key` is set", FIX)),
        };
        let digests = digests(&files);
        let current = build(&files[0], &files[1]).map_err(|cause| Fault::new(Code::File, cause, FIX))?;
        Ok(Some(Acceptor { files, digests, current }))
    }

    /// For one connection.
    pub fn session(&mut self) -> Result<Ssl, ErrorStack> {
        let digests = digests(&self.files);
        if std::mem::replace(&mut self.digests, digests) != digests {
            match build(&self.files[0], &self.files[1]) {
                Ok(renewed) => self.current = renewed,
                Err(cause) => tracing::warn!("{cause}. The listener keeps to the certificate that it has."),
            }
        }
        Ssl::new(self.current.context())
    }
}

/// A pipe can be read only once, so it never counts as changed.
fn digests(files: &[PathBuf; 2]) -> Digests {
    files.each_ref().map(|path| {
        path.is_file().then(|| read_bytes(path).ok()).flatten().map(|bytes| openssl::sha::sha256(&bytes))
    })
}

fn build(certificate: &Path, key: &Path) -> Result<SslAcceptor, String> {
    let refuse =
        |stack| tls::about("certificate", certificate, &format!("cannot be used: {}", tls::reason(&stack)));
    let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).map_err(refuse)?;
    CertifiedKey::read(certificate, key, None)?.install(&mut builder).map_err(refuse)?;
    Ok(builder.build())
}
