//! Confluent's wire format, in which a record's value starts with the id of its schema.
//!
//! | Part | Content |
//! |---|---|
//! | Magic byte | Zero. |
//! | Schema id | Four bytes, big-endian. |
//! | Message path | Protobuf only: a count, and then that many indexes. The path `[0]` is a single zero. |
//! | Body | The encoded payload. |
//!
//! A message path selects one message of a `.proto` file. For example, `[1, 0]` is the first message that is
//! nested in the file's second message. Confluent calls these the message indexes.
//!
//! If a whole Avro schema is the type `bytes`, the body is those bytes, without the length that Avro puts first.

use outfall_core::capture::derived::write_schema_id;
pub use outfall_core::capture::typed::avro::write_long;

const MAGIC_BYTE: u8 = 0;
const MAX_PATH_LENGTH: i64 = 64;
const MAX_VARINT_BYTES: usize = 10;

/// Reads a zigzag varint and advances `bytes` past it. Returns `None` if it is truncated or too long.
pub fn read_long(bytes: &mut &[u8]) -> Option<i64> {
    let length = bytes.iter().take(MAX_VARINT_BYTES).position(|byte| byte & 0x80 == 0)? + 1;
    let varint = bytes.split_off(..length)?;
    let zigzag = varint.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

/// Turns an Avro datum of the type `bytes` into a body.
pub(crate) fn without_length(mut datum: &[u8]) -> &[u8] {
    read_long(&mut datum);
    datum
}

/// Turns a body into an Avro datum of the type `bytes`.
pub(crate) fn with_length(body: &[u8]) -> Vec<u8> {
    let mut datum = Vec::new();
    write_long(body.len() as i64, &mut datum);
    datum.extend_from_slice(body);
    datum
}

/// Appends everything that comes before the body. `message_path` is empty for Avro and JSON Schema.
pub fn write_header(schema_id: u32, message_path: &[usize], out: &mut Vec<u8>) {
    write_schema_id(schema_id, out);
    match message_path {
        [] => {}
        [0] => out.push(0),
        _ => {
            write_long(message_path.len() as i64, out);
            for index in message_path {
                write_long(*index as i64, out);
            }
        }
    }
}

/// Returns the schema id and the bytes after it, or `None` if the value is not in the wire format.
pub fn read_schema_id(value: &[u8]) -> Option<(u32, &[u8])> {
    let (id, rest) = value.strip_prefix(&[MAGIC_BYTE])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), rest))
}

/// Reads a message path and advances `bytes` past it. Returns `None` if it is malformed.
pub fn read_message_path(bytes: &mut &[u8]) -> Option<Vec<usize>> {
    match read_long(bytes)? {
        0 => Some(vec![0]),
        count @ 1..=MAX_PATH_LENGTH => (0..count).map(|_| read_long(bytes)?.try_into().ok()).collect(),
        _ => None,
    }
}
