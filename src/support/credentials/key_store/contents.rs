//! What a key store or a trust store holds. Each error here completes the sentence "the file ...".

use openssl::pkey::{PKey, Private};
use openssl::x509::X509;

use crate::support::credentials::tls::CertifiedKey;

pub const DAMAGED: &str = "is damaged";
pub const WRONG_PASSWORD: &str = "needs a password that is wrong or not given, or the file is damaged";
pub const WRONG_KEY_PASSWORD: &str = "holds a key whose password is wrong or not given";
pub const SEVERAL_KEYS: &str = "holds several keys, and Outfall cannot know which one to log in with \
    (`keytool -importkeystore -srcalias ALIAS` copies one to a store of its own)";

/// A password that is not given is empty.
#[derive(Clone, Copy)]
pub struct Passwords<'a> {
    pub store: &'a str,
    pub key: &'a str,
}

pub struct Contents {
    /// The certificates that are trusted if the file is used as a trust store.
    pub trusted: Vec<X509>,
    /// An error here matters only if the file is used as a key store.
    pub key: Result<Option<PKey<Private>>, &'static str>,
    /// The key's certificate and its issuers, in any order and perhaps among others.
    pub certificates: Vec<X509>,
}

impl Contents {
    pub fn into_identity(self) -> Result<Option<CertifiedKey>, String> {
        let Some(key) = self.key? else { return Ok(None) };
        match CertifiedKey::assemble(key, self.certificates) {
            Some(identity) => Ok(Some(identity)),
            None => Err("holds a key without its certificate".into()),
        }
    }
}
