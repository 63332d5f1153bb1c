//! The signature that `outfall.emit_message` puts on a WAL message, which itself carries no role.
//!
//! The content starts with `{"signature":"<digest><code>"`. The digest is the SHA-256 of the rest of the
//! content. The code is an HMAC-SHA-256 of the transaction id, the digest and the prefix, so a copy of the
//! message counts in no other transaction. The start alone shows who wrote a message that is too large to read.

use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;
use outfall_core::event::Lsn;

const OPENING: &[u8] = br#"{"signature":""#;
const HEX_BYTES: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub struct Key(pub Vec<u8>);

#[derive(Clone, PartialEq, Eq)]
pub struct Keys {
    pub current: Key,
    /// Earlier keys, oldest first, each with the WAL position at which it was replaced.
    pub replaced: Vec<(Key, Lsn)>,
}

impl Keys {
    /// A short hash of the first key, so it stays the same when the key is replaced.
    pub fn id(&self) -> String {
        let Key(first) = self.replaced.first().map_or(&self.current, |(key, _)| key);
        hex::encode(&sha256(first)[..8])
    }

    pub fn valid_at(&self, commit_lsn: Lsn) -> impl Iterator<Item = &Key> {
        let replaced = self.replaced.iter().filter(move |(_, until)| commit_lsn < *until);
        [&self.current].into_iter().chain(replaced.map(|(key, _)| key))
    }
}

impl Key {
    /// With `is_cut`, `content` is only the message's start.
    pub fn has_signed(&self, xid: u32, prefix: &[u8], content: &[u8], is_cut: bool) -> bool {
        let parts = || {
            let (digest, rest) = content.strip_prefix(OPENING)?.split_at_checked(HEX_BYTES)?;
            Some((digest, rest.split_at_checked(HEX_BYTES)?))
        };
        let Some((digest, (code, rest))) = parts() else { return false };
        let has_code =
            self.code(xid, digest, prefix).is_some_and(|it| openssl::memcmp::eq(it.as_bytes(), code));
        has_code && (is_cut || hex::encode(sha256(rest)).as_bytes() == digest)
    }

    fn code(&self, xid: u32, digest: &[u8], prefix: &[u8]) -> Option<String> {
        let key = PKey::hmac(&self.0).ok()?;
        let signed = [format!("{xid} ").as_bytes(), digest, prefix].concat();
        Signer::new(MessageDigest::sha256(), &key).ok()?.sign_oneshot_to_vec(&signed).ok().map(hex::encode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_only_for_its_key_transaction_prefix_and_content() {
        let (key, rest) = (Key(vec![1; 32]), r#"","id":1}"#);
        let digest = hex::encode(sha256(rest.as_bytes()));
        let start = format!(r#"{{"signature":"{digest}{}"#, key.code(7, digest.as_bytes(), b"p").unwrap());
        let whole = format!("{start}{rest}");
        let altered = format!(r#"{start}","id":2}}"#);
        for (key, xid, prefix, content, is_cut, expected) in [
            (&key, 7, "p", &*whole, false, true),
            (&key, 7, "p", &start, true, true),
            (&key, 7, "p", &altered, false, false),
            (&key, 8, "p", &whole, false, false),
            (&key, 7, "q", &whole, true, false),
            (&Key(vec![2; 32]), 7, "p", &whole, false, false),
            (&key, 7, "p", &start[..100], false, false),
            (&key, 7, "p", "x", false, false),
        ] {
            assert_eq!(
                key.has_signed(xid, prefix.as_bytes(), content.as_bytes(), is_cut),
                expected,
                "{content}"
            );
        }
    }
}
