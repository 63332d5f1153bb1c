//! Reads the text of a `java.util.Properties`, in which Debezium's outbox library stores trace context.
//!
//! The `java-properties` crate cannot be used here, because it decodes one fixed character set and fails on a
//! broken escape. These values come from end users, so bytes must pass unchanged and parsing must never fail.

use super::member::Member;

/// Returns the name and the value of each property, in order.
pub fn members(text: &[u8]) -> Vec<Member<'static>> {
    let mut members = Vec::new();
    let mut lines = text
        .split(|b| *b == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|b| *b == b'\r'));
    while let Some(first) = lines.next() {
        let mut line = first.trim_ascii_start().to_vec();
        if matches!(line.first(), None | Some(b'#' | b'!')) {
            continue;
        }
        // An odd number of backslashes at the end of a line continues it on the next line.
        while line.iter().rev().take_while(|b| **b == b'\\').count() % 2 == 1 {
            line.pop();
            line.extend_from_slice(lines.next().unwrap_or_default().trim_ascii_start());
        }
        let (name, rest) = line.split_at(name_length(&line));
        let rest = rest.trim_ascii_start();
        let value = rest.strip_prefix(b"=").or(rest.strip_prefix(b":")).unwrap_or(rest).trim_ascii_start();
        members.push((unescape(name).into(), Some(unescape(value).into())));
    }
    members
}

/// The length of a line's name, which ends at the first unescaped `=`, `:` or whitespace.
fn name_length(line: &[u8]) -> usize {
    let mut escaped = false;
    let ends_name = |b: &u8| {
        let ends = !escaped && (matches!(b, b'=' | b':') || b.is_ascii_whitespace());
        escaped = !escaped && *b == b'\\';
        ends
    };
    line.iter().position(ends_name).unwrap_or(line.len())
}

fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    loop {
        // A surrogate pair takes two escapes, so consecutive escapes are decoded together.
        let mut units = Vec::new();
        while let Some((unit, rest)) = unicode_escape(text) {
            units.push(unit);
            text = rest;
        }
        out.extend_from_slice(String::from_utf16_lossy(&units).as_bytes());
        let (byte, rest) = match text {
            [] => return out,
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', b'f', rest @ ..] => (b'\x0c', rest),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
        };
        out.push(byte);
        text = rest;
    }
}

/// Reads a `\uXXXX` at the start of `text`. Returns the UTF-16 code unit and the text after it.
fn unicode_escape(text: &[u8]) -> Option<(u16, &[u8])> {
    let (digits, rest) = text.strip_prefix(b"\\u")?.split_at_checked(4)?;
    let mut unit = [0; 2];
    hex::decode_to_slice(digits, &mut unit).ok()?;
    Some((u16::from_be_bytes(unit), rest))
}
