//! Formats values for messages and terminals, including text that comes from outside Outfall.

use std::fmt::Write;

const MAX_QUOTED_CHARS: usize = 120;

/// Returns the bytes as one line that is safe to print on a terminal. Control characters, direction overrides
/// and invalid UTF-8 are escaped.
pub fn printable(bytes: &[u8]) -> String {
    let mut line = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                line.extend(c.escape_default());
            } else {
                line.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(line, "\\x{byte:02x}");
        }
    }
    line
}

/// Like [`printable`], but in double quotes and truncated to a length that suits a message.
pub fn quoted(text: impl AsRef<[u8]>) -> String {
    let bytes = text.as_ref();
    // A character has at most four bytes. One extra character shows whether the text must be truncated.
    let max_bytes = 4 * (MAX_QUOTED_CHARS + 1);
    let line = printable(&bytes[..bytes.len().min(max_bytes)]);
    match line.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((cut, _)) => format!("\"{}...\"", &line[..cut]),
        None => format!("\"{line}\""),
    }
}

/// Returns the candidate of which `word` is most likely a misspelling, if any is similar enough.
pub fn closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(similarity, _)| *similarity >= 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Formats `1234567` as `1,234,567`.
pub fn with_commas(number: u64) -> String {
    let digits = number.to_string();
    let mut text = String::new();
    for (i, digit) in digits.chars().enumerate() {
        if i > 0 && (digits.len() - i).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// Formats a count with its noun, such as `1 row` or `1,200 rows`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", with_commas(number), if number == 1 { "" } else { "s" })
}

/// Formats a size, such as `1.5 MiB`.
pub fn format_bytes(bytes: u64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, bits)| bytes >> bits > 0) {
        Some((unit, bits)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << bits) as f64),
        None => counted(bytes, "byte"),
    }
}

/// Quotes `word` if necessary, for a command that the user will paste into a shell.
pub fn shell_word(word: &str) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "/._-:=@,+".contains(c);
    if !word.is_empty() && word.chars().all(is_safe) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_control_a_terminal() {
        assert_eq!(printable(b"a\x1b[2Jb\n\xff"), r"a\u{1b}[2Jb\n\xff");
        assert_eq!(printable("é\u{202e}".as_bytes()), r"é\u{202e}");
        assert_eq!(quoted("é".repeat(500)), format!("\"{}...\"", "é".repeat(120)));
    }

    #[test]
    fn numbers_read_well() {
        assert_eq!([0, 999, 1000, 1234567].map(with_commas), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!(
            [1, 1023, 1536, 5 << 30].map(format_bytes),
            ["1 byte", "1,023 bytes", "1.5 KiB", "5.0 GiB"]
        );
    }

    #[test]
    fn shell_words_survive_a_paste() {
        assert_eq!(shell_word("conf/shop.toml"), "conf/shop.toml");
        assert_eq!(shell_word("it's $HOME"), r"'it'\''s $HOME'");
    }
}
