//! JKS, Java's own format for stores.
//!
//! A file has a version, a number of entries, the entries, and a SHA-1 checksum that depends on the store's
//! password. An entry is a trusted certificate, or an encrypted key with its chain. Certificates are not encrypted.

use openssl::pkey::{PKey, Private};
use openssl::sha::sha1;
use openssl::x509::X509;

use super::contents::{Contents, DAMAGED, Passwords, SEVERAL_KEYS, WRONG_KEY_PASSWORD, WRONG_PASSWORD};

pub const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
/// The only version that Java has written since release 1.2.
const VERSION: usize = 2;
const KEY_ENTRY: usize = 1;
const CERTIFICATE_ENTRY: usize = 2;
const DATE_BYTES: usize = 8;
const SHA1_BYTES: usize = 20;
/// The format hashes these words between the password and the content.
const CHECKSUM_WORDS: &[u8] = b"Mighty Aphrodite";

#[derive(Default)]
struct Entries<'a> {
    trusted: Vec<X509>,
    encrypted_keys: Vec<&'a [u8]>,
    chains: Vec<X509>,
}

pub fn parse(bytes: &[u8], passwords: Passwords<'_>) -> Result<Contents, String> {
    let (content, checksum) = bytes.split_last_chunk::<SHA1_BYTES>().ok_or(DAMAGED)?;
    // As in Java, the checksum is not checked without a password.
    if !passwords.store.is_empty()
        && sha1(&[&utf16(passwords.store)[..], CHECKSUM_WORDS, content].concat()) != *checksum
    {
        return Err(WRONG_PASSWORD.into());
    }
    let Entries { trusted, encrypted_keys, chains } = read_entries(content).ok_or(DAMAGED)?;
    let key = match encrypted_keys[..] {
        [] => Ok(None),
        [encrypted] => {
            let key =
                decrypt_key(encrypted, passwords.key).or_else(|| decrypt_key(encrypted, passwords.store));
            key.map(Some).ok_or(WRONG_KEY_PASSWORD)
        }
        _ => Err(SEVERAL_KEYS),
    };
    Ok(Contents { trusted, key, certificates: chains })
}

fn read_entries(content: &[u8]) -> Option<Entries<'_>> {
    let mut reader = Reader(content.strip_prefix(&MAGIC)?);
    if reader.number(4)? != VERSION {
        return None;
    }
    let mut entries = Entries::default();
    for _ in 0..reader.number(4)? {
        let kind = reader.number(4)?;
        let _alias = reader.with_length(2)?;
        reader.take(DATE_BYTES)?;
        match kind {
            CERTIFICATE_ENTRY => entries.trusted.push(reader.certificate()?),
            KEY_ENTRY => {
                entries.encrypted_keys.push(reader.with_length(4)?);
                let chain: Vec<_> =
                    (0..reader.number(4)?).map(|_| reader.certificate()).collect::<Option<_>>()?;
                // Java trusts the certificate of a key, but not that certificate's issuers.
                entries.trusted.extend(chain.first().cloned());
                entries.chains.extend(chain);
            }
            _ => return None,
        }
    }
    Some(entries)
}

/// Decrypts a PKCS#8 `EncryptedPrivateKeyInfo`, whose cipher is Java's own.
///
/// The data is a salt, the key and a checksum. The key is XORed with a series of hashes, each of the password and
/// the hash before it. The salt starts the series.
fn decrypt_key(encrypted: &[u8], password: &str) -> Option<PKey<Private>> {
    let mut members = Reader(Reader(encrypted).der_value()?);
    let _algorithm = members.der_value()?;
    let (salt, rest) = members.der_value()?.split_first_chunk::<SHA1_BYTES>()?;
    let (ciphertext, checksum) = rest.split_last_chunk::<SHA1_BYTES>()?;

    let password = utf16(password);
    let hash_with_password = |bytes: &[u8]| sha1(&[&password[..], bytes].concat());
    let mut hash = *salt;
    let mut key = Vec::new();
    for block in ciphertext.chunks(SHA1_BYTES) {
        hash = hash_with_password(&hash);
        key.extend(block.iter().zip(hash).map(|(byte, mask)| byte ^ mask));
    }
    if hash_with_password(&key) != *checksum {
        return None;
    }
    PKey::private_key_from_pkcs8(&key).ok()
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// The bytes that have not been read yet. Each method returns `None` if there are too few.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// Reads a big-endian number of `width` bytes.
    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, byte| (number << 8) | usize::from(*byte)))
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn with_length(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length)
    }

    fn certificate(&mut self) -> Option<X509> {
        let _type_name = self.with_length(2)?;
        X509::from_der(self.with_length(4)?).ok()
    }

    /// Reads one DER value of any type, and returns its content.
    fn der_value(&mut self) -> Option<&'a [u8]> {
        let _tag = self.take(1)?;
        match self.number(1)? {
            length @ 0..0x80 => self.take(length),
            marked_width => self.with_length(marked_width - 0x80),
        }
    }
}
