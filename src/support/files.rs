//! Reads small files, such as connector files, passwords and keys.
//!
//! Each error completes the sentence "the file ...", for example with "does not exist".

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

const MAX_FILE_BYTES: u64 = 1024 * 1024;

pub fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)).map_err(
        |error| match error.kind() {
            ErrorKind::NotFound => "does not exist".to_owned(),
            kind => format!("cannot be read ({kind})"),
        },
    )?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("is larger than 1 MiB".into());
    }
    Ok(bytes)
}

/// Reads a file as UTF-8, or as UTF-16 if its byte order mark says so. The result has no byte order mark,
/// and every line ending in it is `\n`.
pub fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read_bytes(path)?;
    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err("is not text in UTF-8 or UTF-16".into());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), bytes).unwrap();
        read_text(file.path())
    }

    #[test]
    fn text_is_the_same_in_every_encoding_and_with_every_line_ending() {
        let with_mark = "\u{feff}é\r\n😀\rz\n";
        for bytes in [
            "é\n😀\nz\n".as_bytes().to_vec(),
            with_mark.as_bytes().to_vec(),
            with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            with_mark.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ] {
            assert_eq!(read(&bytes).as_deref(), Ok("é\n😀\nz\n"), "{bytes:?}");
        }
    }

    #[test]
    fn malformed_text_is_refused_rather_than_repaired() {
        let latin1 = b"caf\xe9".as_slice();
        let half_a_code_unit = b"\xff\xfea\0b";
        let lone_surrogate = b"\xff\xfe\x00\xd8";
        for bytes in [latin1, half_a_code_unit, lone_surrogate] {
            assert_eq!(read(bytes).unwrap_err(), "is not text in UTF-8 or UTF-16", "{bytes:?}");
        }
    }
}
