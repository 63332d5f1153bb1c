//! Confluent's wire format: a zero, the schema's id, for Protobuf the message's place in its file, and the body.

const MAX_PATH: i64 = 64;

/// Zigzag and then seven bits a byte, as Avro and the message indexes both have it.
pub fn write_long(number: i64, out: &mut Vec<u8>) {
    let mut rest = ((number << 1) ^ (number >> 63)) as u64;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

pub fn read_long(bytes: &mut &[u8]) -> Option<i64> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let number =
        bytes.split_off(..length)?.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
    Some((number >> 1) as i64 ^ -((number & 1) as i64))
}

/// `path` is empty for the formats that have none.
pub fn write_head(id: u32, path: &[usize], out: &mut Vec<u8>) {
    out.push(0);
    out.extend(id.to_be_bytes());
    match path {
        [] => {}
        [0] => out.push(0),
        _ => [path.len()].iter().chain(path).for_each(|index| write_long(*index as i64, out)),
    }
}

/// With what follows it.
pub fn read_id(value: &[u8]) -> Option<(u32, &[u8])> {
    let (id, rest) = value.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), rest))
}

pub fn read_path(bytes: &mut &[u8]) -> Option<Vec<usize>> {
    match read_long(bytes)? {
        0 => Some(vec![0]),
        count @ 1..=MAX_PATH => (0..count).map(|_| read_long(bytes)?.try_into().ok()).collect(),
        _ => None,
    }
}
