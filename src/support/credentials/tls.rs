//! Certificates and keys on disk, and OpenSSL's complaints in plain words.

use std::path::Path;

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::SslContextBuilder;
use openssl::x509::X509;
use outfall_core::secret::Secret;
use outfall_core::text::quoted;

use crate::support::files::read_bytes;

/// A certificate with its intermediates, and its key.
pub struct CertifiedKey {
    pub certificate: X509,
    chain: Vec<X509>,
    key: PKey<Private>,
}

/// `why` completes "the file ...".
pub fn about(kind: &str, path: &Path, why: &str) -> String {
    format!("the {kind} file {} {why}", quoted(path.as_os_str().as_encoded_bytes()))
}

/// At least one.
pub fn certificates(kind: &str, path: &Path) -> Result<Vec<X509>, String> {
    let bytes = read_bytes(path).map_err(|why| about(kind, path, &why))?;
    let found = X509::stack_from_pem(&bytes).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| about(kind, path, "does not hold certificates in PEM form"))
}

impl CertifiedKey {
    /// The key is PEM or DER. OpenSSL is always handed a password, or it would ask on the terminal.
    pub fn read(
        certificate_file: &Path,
        key_file: &Path,
        password: Option<&Secret>,
    ) -> Result<CertifiedKey, String> {
        let mut chain = certificates("certificate", certificate_file)?;
        let (certificate, refuse) = (chain.remove(0), |why: &str| about("key", key_file, why));
        let bytes = read_bytes(key_file).map_err(|why| refuse(&why))?;
        let key =
            PKey::private_key_from_pem_passphrase(&bytes, password.map_or("", Secret::expose).as_bytes())
                .or_else(|_| PKey::private_key_from_der(&bytes))
                .map_err(|_| match memchr::memmem::find(&bytes, b"ENCRYPTED") {
                    Some(_) => refuse("is encrypted, and its password is wrong or not given"),
                    None => refuse("does not hold a private key in PEM or DER form"),
                })?;
        if !certificate.public_key().is_ok_and(|public| public.public_eq(&key)) {
            return Err(refuse("does not belong to the certificate"));
        }
        Ok(CertifiedKey { certificate, chain, key })
    }

    /// The certificates, its own first, and the key as PEM.
    pub fn into_pkcs8(self) -> (Vec<X509>, Vec<u8>) {
        (
            [vec![self.certificate], self.chain].concat(),
            self.key.private_key_to_pem_pkcs8().unwrap_or_default(),
        )
    }

    pub fn install(self, context: &mut SslContextBuilder) -> Result<(), ErrorStack> {
        context.set_certificate(&self.certificate)?;
        context.set_private_key(&self.key)?;
        self.chain.into_iter().try_for_each(|link| context.add_extra_chain_cert(link))
    }
}

/// The first reason, without OpenSSL's codes and source lines.
pub fn reason(stack: &ErrorStack) -> String {
    stack.errors().iter().find_map(|error| error.reason()).unwrap_or("OpenSSL gives no reason").to_owned()
}
