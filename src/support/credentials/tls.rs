//! Reads certificates and private keys from files, and interprets OpenSSL's errors.

use std::ffi::c_int;
use std::path::Path;

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslContext, SslContextBuilder, SslMethod};
use openssl::x509::{X509, X509VerifyResult};
use outfall_core::secret::Secret;
use outfall_core::text::quoted;

use crate::support::files::read_bytes;

// These codes are from OpenSSL's `err.h` and `sslerr.h`. The `openssl` crate does not export them.
const ERR_LIB_SSL: c_int = 20;
const CERTIFICATE_REASONS: [c_int; 15] = [
    134,  // SSL_R_CERTIFICATE_VERIFY_FAILED
    176,  // SSL_R_NO_CERTIFICATES_RETURNED
    247,  // SSL_R_UNKNOWN_CERTIFICATE_TYPE
    383,  // SSL_R_WRONG_CERTIFICATE_TYPE
    1041, // SSL_R_SSLV3_ALERT_NO_CERTIFICATE
    1042, // SSL_R_SSLV3_ALERT_BAD_CERTIFICATE
    1043, // SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE
    1044, // SSL_R_SSLV3_ALERT_CERTIFICATE_REVOKED
    1048, // SSL_R_TLSV1_ALERT_UNKNOWN_CA
    1045, // SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED
    1046, // SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN
    1111, // SSL_R_TLSV1_CERTIFICATE_UNOBTAINABLE
    1113, // SSL_R_TLSV1_BAD_CERTIFICATE_STATUS_RESPONSE
    1114, // SSL_R_TLSV1_BAD_CERTIFICATE_HASH_VALUE
    1116, // SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED
];

/// A certificate with its intermediate certificates and its private key.
pub struct CertifiedKey {
    pub certificate: X509,
    intermediates: Vec<X509>,
    key: PKey<Private>,
}

/// Describes a problem with a file, as in `the key file "own.key" does not exist`.
pub fn file_problem(kind: &str, path: &Path, problem: &str) -> String {
    format!("the {kind} file {} {problem}", quoted(path.as_os_str().as_encoded_bytes()))
}

/// Reads a PEM file that holds at least one certificate. `kind` names the file in an error.
pub fn read_certificates(kind: &str, path: &Path) -> Result<Vec<X509>, String> {
    let bytes = read_bytes(path).map_err(|problem| file_problem(kind, path, &problem))?;
    match X509::stack_from_pem(&bytes) {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(file_problem(kind, path, "does not hold certificates in PEM form")),
    }
}

impl CertifiedKey {
    /// Reads a PEM certificate chain and a PEM or DER key, and checks that the key matches the certificate.
    pub fn read(
        certificate_file: &Path,
        key_file: &Path,
        password: Option<&Secret>,
    ) -> Result<CertifiedKey, String> {
        let mut intermediates = read_certificates("certificate", certificate_file)?;
        let certificate = intermediates.remove(0);
        let key = read_key(key_file, password).map_err(|problem| file_problem("key", key_file, &problem))?;
        if !certificate.public_key().is_ok_and(|public_key| public_key.public_eq(&key)) {
            return Err(file_problem("key", key_file, "does not belong to the certificate"));
        }
        Ok(CertifiedKey { certificate, intermediates, key })
    }

    /// Picks the key's certificate and its chain of issuers out of `certificates`, which may be in any order.
    /// Returns `None` if no certificate belongs to the key.
    pub fn assemble(key: PKey<Private>, mut certificates: Vec<X509>) -> Option<CertifiedKey> {
        let belongs_to_key = |certificate: &X509| certificate.public_key().is_ok_and(|it| it.public_eq(&key));
        let certificate = certificates.iter().find(|certificate| belongs_to_key(certificate))?.clone();
        let mut intermediates = Vec::new();
        let mut subject = certificate.clone();
        loop {
            certificates.retain(|other| *other != subject);
            match certificates.iter().find(|other| other.issued(&subject) == X509VerifyResult::OK) {
                Some(issuer) => subject = issuer.clone(),
                None => break,
            }
            intermediates.push(subject.clone());
        }
        // Comparing keys of different kinds leaves errors in this thread's queue, where a later call would find them.
        drop(ErrorStack::get());
        Some(CertifiedKey { certificate, intermediates, key })
    }

    /// The certificate, followed by its intermediates.
    pub fn full_chain(&self) -> impl Iterator<Item = &X509> {
        std::iter::once(&self.certificate).chain(&self.intermediates)
    }

    pub fn key_as_pkcs8_pem(&self) -> Result<Vec<u8>, ErrorStack> {
        self.key.private_key_to_pem_pkcs8()
    }

    /// Makes the connections of `context` present this certificate.
    pub fn install(&self, context: &mut SslContextBuilder) -> Result<(), ErrorStack> {
        context.set_certificate(&self.certificate)?;
        context.set_private_key(&self.key)?;
        for intermediate in &self.intermediates {
            context.add_extra_chain_cert(intermediate.clone())?;
        }
        Ok(())
    }

    /// Checks that OpenSSL is willing to present this certificate. It refuses a short key, for example.
    pub fn check_usable(&self) -> Result<(), ErrorStack> {
        self.install(&mut SslContext::builder(SslMethod::tls_client())?)
    }
}

/// An error completes the sentence "the file ...".
fn read_key(path: &Path, password: Option<&Secret>) -> Result<PKey<Private>, String> {
    let bytes = read_bytes(path)?;
    // OpenSSL prompts on the terminal unless it is given a password, so it always gets one.
    let password = password.map_or("", Secret::expose);
    let key = PKey::private_key_from_pem_passphrase(&bytes, password.as_bytes())
        .or_else(|_| PKey::private_key_from_der(&bytes));
    // No error code reliably means a wrong password, which can also decrypt the key into garbage. But both
    // PEM formats for encrypted keys have this word in their header.
    let is_encrypted = memchr::memmem::find(&bytes, b"ENCRYPTED").is_some();
    match key {
        Ok(key) => Ok(key),
        Err(_) if is_encrypted => Err("is encrypted, and its password is wrong or not given".into()),
        Err(_) => Err("does not hold a private key in PEM or DER form".into()),
    }
}

/// OpenSSL's first reason, without its codes and source lines. This is text for a message. To tell errors
/// apart, use their codes, as [`is_certificate_error`] does.
pub fn first_reason(stack: &ErrorStack) -> String {
    stack.errors().iter().find_map(|error| error.reason()).unwrap_or("OpenSSL gives no reason").to_owned()
}

/// Whether either side of a connection rejected the other's certificate, or required one and got none.
pub fn is_certificate_error(stack: &ErrorStack) -> bool {
    ssl_reason_codes(stack).any(|code| CERTIFICATE_REASONS.contains(&code))
}

fn ssl_reason_codes(stack: &ErrorStack) -> impl Iterator<Item = c_int> {
    stack.errors().iter().filter(|error| error.library_code() == ERR_LIB_SSL).map(|error| error.reason_code())
}
