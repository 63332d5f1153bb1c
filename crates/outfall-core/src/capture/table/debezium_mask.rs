//! The masks of Debezium's `column.mask.*` and `column.truncate.*`, for consumers that already read their results.
//!
//! They protect less than Outfall's own. They leave the record's key alone, and they keep the column's type, so each
//! works only on some types. They apply to the typed value, after the column's text has been converted.

use sha2::Digest;

use crate::capture::typed::{Datum, Schema};
use crate::event::ColumnType;
use crate::secret::Secret;

/// Postgres's modifier of `varchar(n)` and `char(n)` is this much more than `n`.
const LENGTH_MODIFIER_OFFSET: i32 = 4;
/// Debezium publishes these types as plain strings, but does not take them for character types. The same goes for ranges.
const OTHER_STRING_TYPES: [&str; 7] = ["inet", "cidr", "macaddr", "macaddr8", "numeric", "money", "bytea"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DebeziumMask {
    /// This many asterisks in place of every value of a character type, and of NULL.
    Asterisks(usize),
    /// The start of any string, in Java's characters, or the start of a `bytea`.
    Truncate(usize),
    /// The digest of a value of a character type, in hexadecimal, cut to the column's length.
    Hash(SaltedHash),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaltedHash {
    pub algorithm: HashAlgorithm,
    pub salt: Secret,
    /// Debezium's first version hashes the string as Java serializes it. Its second hashes the UTF-8.
    pub is_serialized: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashAlgorithm {
    Md5,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl HashAlgorithm {
    /// The names that Java gives them.
    pub const NAMES: [(&str, HashAlgorithm); 6] = [
        ("md5", HashAlgorithm::Md5),
        ("sha-1", HashAlgorithm::Sha1),
        ("sha-224", HashAlgorithm::Sha224),
        ("sha-256", HashAlgorithm::Sha256),
        ("sha-384", HashAlgorithm::Sha384),
        ("sha-512", HashAlgorithm::Sha512),
    ];

    fn hex_digest(self, bytes: &[u8]) -> String {
        match self {
            HashAlgorithm::Md5 => hex::encode(md5::Md5::digest(bytes)),
            HashAlgorithm::Sha1 => hex::encode(sha1::Sha1::digest(bytes)),
            HashAlgorithm::Sha224 => hex::encode(sha2::Sha224::digest(bytes)),
            HashAlgorithm::Sha256 => hex::encode(sha2::Sha256::digest(bytes)),
            HashAlgorithm::Sha384 => hex::encode(sha2::Sha384::digest(bytes)),
            HashAlgorithm::Sha512 => hex::encode(sha2::Sha512::digest(bytes)),
        }
    }
}

/// A mask that has an effect on one column.
#[derive(Debug)]
pub struct BoundDebeziumMask {
    mask: DebeziumMask,
    column_length: usize,
}

impl DebeziumMask {
    /// Marks the column's `schema` as Debezium does. Returns `None` if the mask leaves the column's values as they are.
    pub(super) fn bind(&self, column: &ColumnType, schema: &mut Schema) -> Option<BoundDebeziumMask> {
        let column_length = length_of(column);
        let has_effect = match self {
            DebeziumMask::Truncate(length) => {
                let is_cut = schema.kind == "string" || (schema.kind == "bytes" && column.base == "bytea");
                let has_effect = is_cut && column_length > *length;
                schema.parameters.extend(has_effect.then(|| ("truncateLength", length.to_string())));
                has_effect
            }
            DebeziumMask::Asterisks(_) | DebeziumMask::Hash(_) => {
                schema.parameters.push(("masked", "true".into()));
                is_character_type(column, schema)
            }
        };
        has_effect.then(|| BoundDebeziumMask { mask: self.clone(), column_length })
    }

    /// Returns a text that differs between any two masks, and that does not hold the salt.
    pub(super) fn fingerprint(&self) -> String {
        match self {
            DebeziumMask::Asterisks(count) => format!("asterisks {count}"),
            DebeziumMask::Truncate(length) => format!("cut {length}"),
            // No value has a NUL, so this is not the hash of a value.
            DebeziumMask::Hash(hash) => format!("digest {}", hash.of("\0")),
        }
    }
}

/// The length that Debezium gives a column. For `numeric` that is its precision.
fn length_of(column: &ColumnType) -> usize {
    let modifier =
        column.modifier.and_then(|it| usize::try_from(it.saturating_sub(LENGTH_MODIFIER_OFFSET)).ok());
    match &*column.base {
        "varchar" | "bpchar" => modifier.unwrap_or(usize::MAX),
        "numeric" => modifier.map_or(usize::MAX, |precision_and_scale| precision_and_scale >> 16),
        _ => usize::MAX,
    }
}

/// A type that Debezium does not know counts too. Debezium leaves such a column out, and Outfall would show its text.
fn is_character_type(column: &ColumnType, schema: &Schema) -> bool {
    let is_plain_string = schema.kind == "string" && (schema.name.is_none() || column.base == "enum");
    is_plain_string && !OTHER_STRING_TYPES.contains(&&*column.base) && !column.base.ends_with("range")
}

impl BoundDebeziumMask {
    /// Whether the result is the same for every value, so that it also stands for one that Postgres did not send.
    pub fn is_constant(&self) -> bool {
        matches!(self.mask, DebeziumMask::Asterisks(_))
    }

    /// Returns what is published in place of `value`, or `None` if that is `value` itself.
    pub fn apply(&self, value: &Datum<'_>) -> Option<Datum<'static>> {
        Some(match (&self.mask, value) {
            (DebeziumMask::Asterisks(count), _) => Datum::text("*".repeat(*count)),
            (_, Datum::Null) => return None,
            (DebeziumMask::Hash(hash), Datum::Text(text)) => {
                let mut digest = hash.of(&String::from_utf8_lossy(text));
                digest.truncate(self.column_length);
                Datum::text(digest)
            }
            (DebeziumMask::Truncate(length), Datum::Text(text)) => {
                Datum::text(java_prefix(&String::from_utf8_lossy(text), *length))
            }
            (DebeziumMask::Truncate(length), Datum::Bytes(bytes)) => {
                Datum::Bytes(bytes.iter().copied().take(*length).collect())
            }
            // Only a value that its type cannot express has another form. It must not get past the mask.
            _ => Datum::text(""),
        })
    }
}

/// Returns the first `length` UTF-16 units. Half a character becomes `?`, as it does when Java encodes it.
fn java_prefix(text: &str, length: usize) -> String {
    char::decode_utf16(text.encode_utf16().take(length)).map(|character| character.unwrap_or('?')).collect()
}

impl SaltedHash {
    fn of(&self, text: &str) -> String {
        let mut input = Vec::from(self.salt.expose());
        if self.is_serialized {
            serialize_as_java(text, &mut input);
        } else {
            input.extend_from_slice(text.as_bytes());
        }
        self.algorithm.hex_digest(&input)
    }
}

/// Appends what Java's `ObjectOutputStream` writes for a string: a header, the length, and each UTF-16 unit encoded on its own.
fn serialize_as_java(text: &str, out: &mut Vec<u8>) {
    const STREAM_HEADER: [u8; 4] = [0xac, 0xed, 0x00, 0x05];
    const SHORT_STRING: u8 = 0x74;
    const LONG_STRING: u8 = 0x7c;
    let mut encoded = Vec::new();
    for unit in text.encode_utf16() {
        let six_bits = |shift: u32| 0x80 | ((unit >> shift) as u8 & 0x3f);
        match unit {
            0x01..0x80 => encoded.push(unit as u8),
            0x00 | 0x80..0x800 => encoded.extend([0xc0 | (unit >> 6) as u8, six_bits(0)]),
            _ => encoded.extend([0xe0 | (unit >> 12) as u8, six_bits(6), six_bits(0)]),
        }
    }
    out.extend(STREAM_HEADER);
    if let Ok(length) = u16::try_from(encoded.len()) {
        out.push(SHORT_STRING);
        out.extend(length.to_be_bytes());
    } else {
        out.push(LONG_STRING);
        out.extend((encoded.len() as u64).to_be_bytes());
    }
    out.extend(encoded);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::typed::{Field, Notation, Types};

    #[test]
    fn each_mask_changes_only_the_types_that_debezium_masks() {
        let md5 = DebeziumMask::Hash(SaltedHash {
            algorithm: HashAlgorithm::Md5,
            salt: Secret::new("a"),
            is_serialized: false,
        });
        let asterisks = DebeziumMask::Asterisks(2);
        let truncate = DebeziumMask::Truncate(2);
        for (mask, base, modifier, text, expected) in [
            // RFC 1321 gives the digest of "abc".
            (&md5, "text", None, Some("bc"), Some("\"900150983cd24fb0d6963f7d28e17f72\"")),
            (&md5, "varchar", Some(9), Some("bc"), Some("\"90015\"")),
            (&md5, "text", None, None, None),
            (&asterisks, "text", None, None, Some("\"**\"")),
            (&asterisks, "citext", None, Some("a"), Some("\"**\"")),
            (&asterisks, "int4", None, Some("1"), None),
            (&asterisks, "jsonb", None, Some("1"), None),
            (&truncate, "jsonb", None, Some("[1]"), Some("\"[1\"")),
            (&truncate, "text", None, Some("é😀"), Some("\"é?\"")),
            (&truncate, "bytea", None, Some("\\x000000"), Some("\"AAA=\"")),
            (&truncate, "varchar", Some(6), Some("ab"), None),
        ] {
            let column = ColumnType { base: base.into(), modifier, ..ColumnType::default() };
            let mut field = Field::new(&column, Types::default(), false);
            let value =
                text.map_or(Datum::Null, |text: &str| field.read(text.as_bytes(), Notation::Json).unwrap());
            let masked = mask.bind(&column, &mut field.schema).and_then(|bound| bound.apply(&value));
            let json = masked.map(|datum| String::from_utf8(datum.to_json()).unwrap());
            assert_eq!(json.as_deref(), expected, "{mask:?} {base}");
        }
    }
}
