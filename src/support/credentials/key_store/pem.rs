//! A store that is PEM text: certificates, and perhaps a private key.

use memchr::memmem;
use openssl::pkey::PKey;
use openssl::x509::X509;

use super::contents::{Contents, DAMAGED, Passwords, WRONG_KEY_PASSWORD};

/// Returns `None` if the bytes are not PEM.
pub fn parse(bytes: &[u8], passwords: Passwords<'_>) -> Option<Result<Contents, String>> {
    memmem::find(bytes, b"-----BEGIN ")?;
    let Ok(certificates) = X509::stack_from_pem(bytes) else { return Some(Err(DAMAGED.into())) };
    let key = if memmem::find(bytes, b"PRIVATE KEY-----").is_some() {
        let key = PKey::private_key_from_pem_passphrase(bytes, passwords.key.as_bytes());
        key.map(Some).map_err(|_| WRONG_KEY_PASSWORD)
    } else {
        Ok(None)
    };
    Some(Ok(Contents { trusted: certificates.clone(), key, certificates }))
}
