//! Masks, which publish something else in place of a column's value.
//!
//! A mask works on the text that Postgres prints for the value, and its result is always a string. NULL stays NULL.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::debezium_mask::DebeziumMask;
use crate::event::{Column, ColumnType, Value};
use crate::secret::Secret;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mask {
    /// The HMAC-SHA256 of the value with this salt as its key, in hexadecimal. It depends on neither the table nor the
    /// column, so hashed columns can be joined.
    Hash(Secret),
    /// The value's first characters, up to this many.
    Truncate(usize),
    /// This text in place of every value.
    Replace(String),
    /// The value comes from the work table of a backfill, and was masked before it was stored there.
    AlreadyApplied,
    /// This kind has rules of its own, and no [`Masker`].
    Debezium(DebeziumMask),
}

impl Mask {
    /// Whether different values can get the same result. Such a column cannot be part of a key.
    pub(super) fn can_collide(&self) -> bool {
        matches!(self, Mask::Truncate(_) | Mask::Replace(_))
    }

    /// Returns a text that differs between any two masks, and that does not hold the salt.
    pub(super) fn fingerprint(&self) -> String {
        match self {
            // No value has a NUL byte, so this is not the hash of a value.
            Mask::Hash(salt) => {
                format!("hash {}", hex::encode(keyed(salt).chain_update([0]).finalize().into_bytes()))
            }
            Mask::Truncate(length) => format!("truncate {length}"),
            Mask::Replace(text) => format!("replace {text}"),
            Mask::AlreadyApplied => String::new(),
            Mask::Debezium(mask) => mask.fingerprint(),
        }
    }
}

fn keyed(salt: &Secret) -> Hmac<Sha256> {
    Hmac::new_from_slice(salt.expose().as_bytes()).expect("HMAC takes a key of any length")
}

/// Returns the column as consumers see it once it is masked. Its default and its labels would reveal values.
pub(super) fn masked_column(column: &Column) -> Column {
    let details =
        ColumnType { base: "text".into(), is_required: column.details.is_required, ..ColumnType::default() };
    Column::with_type(column.name.clone(), details)
}

/// Room for the text of one hash, so that masking allocates nothing.
pub type HashText = [u8; 64];

/// A mask that is ready to be applied.
#[derive(Debug)]
pub struct Masker(Method);

#[derive(Debug)]
enum Method {
    Hash(Box<Hmac<Sha256>>),
    Truncate(usize),
    Replace(String),
    Keep,
}

impl Masker {
    /// Returns `None` for a mask that does not work on the column's text.
    pub fn new(mask: &Mask) -> Option<Masker> {
        Some(Masker(match mask {
            Mask::Hash(salt) => Method::Hash(Box::new(keyed(salt))),
            Mask::Truncate(length) => Method::Truncate(*length),
            Mask::Replace(text) => Method::Replace(text.clone()),
            Mask::AlreadyApplied => Method::Keep,
            Mask::Debezium(_) => return None,
        }))
    }

    /// Whether the result depends on the value, apart from whether it is NULL.
    pub(super) fn needs_value(&self) -> bool {
        !matches!(self.0, Method::Replace(_))
    }

    /// Returns what is published in place of `value`.
    pub fn apply<'a>(&'a self, value: Value<'a>, buffer: &'a mut HashText) -> Value<'a> {
        match (&self.0, value) {
            (Method::Replace(text), Value::Text(_) | Value::Omitted) => Value::Text(text.as_bytes()),
            (Method::Truncate(length), Value::Text(text)) => Value::Text(first_characters(text, *length)),
            (Method::Hash(keyed), Value::Text(text)) => {
                let hash = Hmac::clone(keyed).chain_update(text).finalize().into_bytes();
                hex::encode_to_slice(hash, buffer).expect("a hash has 32 bytes");
                Value::Text(buffer)
            }
            _ => value,
        }
    }
}

/// Each byte that is not UTF-8 counts as a character, as it does in an `SQL_ASCII` database.
fn first_characters(text: &[u8], count: usize) -> &[u8] {
    // A character has at most four bytes.
    let start = &text[..text.len().min(count.saturating_mul(4))];
    let widths = start
        .utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars().map(char::len_utf8).chain(chunk.invalid().iter().map(|_| 1)));
    &text[..widths.take(count).sum()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mask_changes_only_a_value_that_is_there() {
        let hash = Mask::Hash(Secret::new("Jefe"));
        let replace = Mask::Replace("***".into());
        let text = |text: &'static str| Value::Text(text.as_bytes());
        for (mask, value, expected) in [
            // This is test case 2 of RFC 4231.
            (
                &hash,
                text("what do ya want for nothing?"),
                text("5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"),
            ),
            (&hash, Value::Null, Value::Null),
            (&hash, Value::Unsent, Value::Unsent),
            (&hash, Value::Omitted, Value::Omitted),
            (&Mask::Truncate(2), text("😀é顧客"), text("😀é")),
            (&Mask::Truncate(2), text("😀😀😀"), text("😀😀")),
            (&Mask::Truncate(9), text("ab"), text("ab")),
            (&Mask::Truncate(2), Value::Text(b"\x80\x80\x80"), Value::Text(b"\x80\x80")),
            (&Mask::Truncate(2), Value::Omitted, Value::Omitted),
            (&replace, text(""), text("***")),
            (&replace, Value::Omitted, text("***")),
            (&replace, Value::Null, Value::Null),
            (&replace, Value::Unsent, Value::Unsent),
        ] {
            assert_eq!(Masker::new(mask).unwrap().apply(value, &mut [0; 64]), expected, "{mask:?} {value:?}");
        }
    }
}
