//! Verifies the signature that `outfall.emit_message` puts on a WAL message.
//!
//! The content starts with `{"signature":"<digest><mac>`, where both parts are 64 hexadecimal digits:
//!
//! - The digest is the SHA-256 of the rest of the content.
//! - The MAC is an HMAC-SHA-256 of the transaction id, the digest and the prefix. So a copy of the message is not
//!   valid in another transaction, or under another prefix.
//!
//! The MAC can be verified from the start of the content alone. That shows whether a message is genuine even if it
//! is too large to read in full.

use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;
use outfall_core::event::Lsn;

const OPENING: &[u8] = br#"{"signature":""#;
/// The length of a SHA-256 value in hexadecimal.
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
    /// Identifies this series of keys. It is a short hash of the oldest key, so replacing the key does not change it.
    pub fn id(&self) -> String {
        let Key(first) = self.replaced.first().map_or(&self.current, |(key, _)| key);
        hex::encode(&sha256(first)[..8])
    }

    /// The keys that may have signed a message with this commit: the current one, and those replaced after it.
    pub fn valid_at(&self, commit_lsn: Lsn) -> impl Iterator<Item = &Key> {
        let replaced = self.replaced.iter().filter(move |(_, until)| commit_lsn < *until);
        [&self.current].into_iter().chain(replaced.map(|(key, _)| key))
    }
}

impl Key {
    /// Whether this key signed the message. With `is_cut`, `content` is only the message's start, and the digest is
    /// not compared with it.
    pub fn has_signed(&self, xid: u32, prefix: &[u8], content: &[u8], is_cut: bool) -> bool {
        let Some(signed) = content.strip_prefix(OPENING) else { return false };
        let Some((signature, rest)) = signed.split_at_checked(2 * HEX_BYTES) else { return false };
        let (digest, mac) = signature.split_at(HEX_BYTES);
        let Some(expected_mac) = self.mac(xid, digest, prefix) else { return false };
        openssl::memcmp::eq(expected_mac.as_bytes(), mac)
            && (is_cut || hex::encode(sha256(rest)).as_bytes() == digest)
    }

    /// Returns the MAC in hexadecimal, or `None` if OpenSSL fails.
    fn mac(&self, xid: u32, digest: &[u8], prefix: &[u8]) -> Option<String> {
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
        let key = Key(vec![1; 32]);
        let rest = r#"","id":1}"#;
        let digest = hex::encode(sha256(rest.as_bytes()));
        let start = format!(r#"{{"signature":"{digest}{}"#, key.mac(7, digest.as_bytes(), b"p").unwrap());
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
