//! PKCS#12, which OpenSSL decodes.

use std::ffi::c_int;
use std::sync::LazyLock;

use memchr::memmem;
use openssl::error::ErrorStack;
use openssl::pkcs12::{ParsedPkcs12_2, Pkcs12};
use openssl::provider::Provider;

use super::contents::{Contents, SEVERAL_KEYS, WRONG_PASSWORD};
use crate::support::credentials::tls::first_reason;

// These codes are from OpenSSL's `err.h` and `pkcs12err.h`. The `openssl` crate does not export them.
const ERR_LIB_PKCS12: c_int = 35;
const PKCS12_R_MAC_VERIFY_FAILURE: c_int = 113;

/// The object identifier that precedes each encrypted key (1.2.840.113549.1.12.10.1.2), in DER.
const KEY_BAG: [u8; 13] = [0x06, 0x0b, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x0c, 0x0a, 0x01, 0x02];

/// Older releases of Java and of OpenSSL encrypt a store's certificates with RC2, which OpenSSL 3 has only in this
/// module. It is loaded when a store first needs it.
static LEGACY_CIPHERS: LazyLock<Option<Provider>> =
    LazyLock::new(|| Provider::try_load(None, "legacy", true).ok());

/// Returns `None` if the bytes are not PKCS#12.
pub fn parse(bytes: &[u8], password: &str) -> Option<Result<Contents, String>> {
    let archive = Pkcs12::from_der(bytes).ok()?;
    // OpenSSL returns the first key, and does not say whether there are more.
    let has_several_keys = memmem::find_iter(bytes, &KEY_BAG).count() > 1;
    Some(decrypt(&archive, password).map(|parsed| {
        let certificates = Vec::from_iter(parsed.cert.into_iter().chain(parsed.ca.into_iter().flatten()));
        let key = if has_several_keys { Err(SEVERAL_KEYS) } else { Ok(parsed.pkey) };
        Contents { trusted: certificates.clone(), key, certificates }
    }))
}

fn decrypt(archive: &Pkcs12, password: &str) -> Result<ParsedPkcs12_2, String> {
    match archive.parse2(password) {
        Ok(parsed) => Ok(parsed),
        // Java opens a store that has no password with any password.
        Err(error) if is_wrong_password(&error) => archive.parse2("").map_err(|_| WRONG_PASSWORD.into()),
        Err(_) if LEGACY_CIPHERS.is_none() => Err(
            "cannot be decrypted, and OpenSSL's module \"legacy\", which older stores need, is not installed"
                .into(),
        ),
        Err(_) => archive
            .parse2(password)
            .map_err(|error| format!("cannot be decrypted ({})", first_reason(&error))),
    }
}

fn is_wrong_password(stack: &ErrorStack) -> bool {
    stack.errors().iter().any(|error| {
        error.library_code() == ERR_LIB_PKCS12 && error.reason_code() == PKCS12_R_MAC_VERIFY_FAILURE
    })
}
