//! The names and values in metadata, and the choice among several routing keys.

use std::borrow::Cow;

/// Signadot's name for the routing key.
pub const SIGNADOT_KEY: &str = "sd-routing-key";

pub type Bytes<'a> = Cow<'a, [u8]>;

/// The name and the value of a member of a JSON object or a Properties text. The value is `None` for a JSON
/// null.
pub type Member<'a> = (Bytes<'a>, Option<Bytes<'a>>);

/// Compares two names, ignoring ASCII letter case.
pub fn is_named(name: &[u8], expected: &str) -> bool {
    name.eq_ignore_ascii_case(expected.as_bytes())
}

pub fn is_any_of(name: &[u8], expected: &[impl AsRef<str>]) -> bool {
    expected.iter().any(|expected| is_named(name, expected.as_ref()))
}

/// The best routing key so far, with the rank of its name. The lowest rank wins, and among equal ranks the
/// last key wins. An empty key never counts.
#[derive(Default)]
pub struct BestKey<'a>(Option<(usize, Bytes<'a>)>);

impl<'a> BestKey<'a> {
    pub fn offer(&mut self, rank: usize, key: Bytes<'a>) {
        if !key.is_empty() && self.0.as_ref().is_none_or(|(best, _)| rank <= *best) {
            self.0 = Some((rank, key));
        }
    }

    pub fn into_key(self) -> Option<Bytes<'a>> {
        self.0.map(|(_, key)| key)
    }
}
