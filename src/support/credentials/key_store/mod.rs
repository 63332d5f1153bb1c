//! Reads the key stores and trust stores of Java programs: JKS, PKCS#12 and PEM.
//!
//! The format comes from the file's content. A config's store type is no guide, because it is `JKS` by default,
//! and Java opens a PKCS#12 file under that type too.
//!
//! - `contents`: what a store holds, in any format.
//! - `jks`, `pkcs12` and `pem`: the formats.

mod contents;
mod jks;
mod pem;
mod pkcs12;
#[cfg(test)]
mod tests;

use std::path::Path;

use contents::{Contents, Passwords};
use openssl::x509::X509;

use super::tls::{CertifiedKey, file_problem};
use crate::support::files::read_bytes;

/// Returns the certificates of a trust store, of which there is at least one. `password` may be empty.
pub fn read_trusted(path: &Path, password: &str) -> Result<Vec<X509>, String> {
    let passwords = Passwords { store: password, key: "" };
    let trusted = read_bytes(path).and_then(|bytes| parse(&bytes, passwords)).map(|store| store.trusted);
    match trusted {
        Ok(trusted) if trusted.is_empty() => Err(file_problem("trust store", path, "holds no certificate")),
        Ok(trusted) => Ok(trusted),
        Err(problem) => Err(file_problem("trust store", path, &problem)),
    }
}

/// Returns the key of a key store, with its certificates. Either password may be empty.
///
/// Returns `None` if the store has no key. A Java client then presents no certificate, and configs rely on that
/// when they name their trust store as the key store too.
pub fn read_identity(
    path: &Path,
    password: &str,
    key_password: &str,
) -> Result<Option<CertifiedKey>, String> {
    let passwords = Passwords { store: password, key: key_password };
    read_bytes(path)
        .and_then(|bytes| parse(&bytes, passwords)?.into_identity())
        .map_err(|problem| file_problem("key store", path, &problem))
}

/// An error completes the sentence "the file ...".
fn parse(bytes: &[u8], passwords: Passwords<'_>) -> Result<Contents, String> {
    if bytes.starts_with(&jks::MAGIC) {
        return jks::parse(bytes, passwords);
    }
    pkcs12::parse(bytes, passwords.store).or_else(|| pem::parse(bytes, passwords)).unwrap_or_else(|| {
        Err("is not JKS, PKCS#12 or PEM (`keytool -importkeystore` converts other types to PKCS#12)".into())
    })
}
