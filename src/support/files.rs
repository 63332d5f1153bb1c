//! Small files, read however an editor saved them.

use std::io::Read;
use std::path::Path;

const MAX_FILE_BYTES: u64 = 1024 * 1024;

/// The error completes "the file ...".
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => "does not exist".to_owned(),
            kind => format!("cannot be read ({kind})"),
        })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("is larger than 1 MiB".into());
    }
    Ok(bytes)
}

/// The error completes "the file ...".
pub fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read_bytes(path)?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| match rest.as_chunks() {
        (units, []) => {
            char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
        }
        _ => None,
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(str::to_owned),
    };
    Ok(text.ok_or("is not text in UTF-8 or UTF-16")?.replace("\r\n", "\n").replace('\r', "\n"))
}
