//! Where an event stands in a connector's history.
//!
//! A row's own LSN will not do: all rows of one `COPY` share it, and a transaction that commits
//! later may hold lower ones. A count of changes since `Begin` will not do either, because altering
//! the publication can make a second decoding skip or add changes. The commit's LSN, then the
//! change's LSN, then a count among the changes that share it, is the same on every decoding.

use std::fmt;
use std::str::FromStr;

use super::lsn::Lsn;

/// Ordered field by field. Its text has a fixed width, so it sorts the same way as bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// Rises whenever a new history starts, so positions keep rising even if LSNs fall back.
    pub generation: u16,
    pub commit_lsn: Lsn,
    /// Zero for a backfilled row.
    pub change_lsn: Lsn,
    /// Counts the changes that share `change_lsn`; for a backfilled row, its number.
    pub index: u64,
}

impl Position {
    pub const TEXT_BYTES: usize = 55;

    pub fn is_backfill(&self) -> bool {
        self.change_lsn == Lsn::ZERO
    }

    /// Written by hand because it runs once per event.
    pub fn to_text(&self) -> [u8; Self::TEXT_BYTES] {
        let mut text = [b'-'; Self::TEXT_BYTES];
        write_hex(&mut text[..4], self.generation.into());
        write_hex(&mut text[5..21], self.commit_lsn.0);
        write_hex(&mut text[22..38], self.change_lsn.0);
        write_hex(&mut text[39..], self.index);
        text
    }
}

fn write_hex(digits: &mut [u8], mut value: u64) {
    for digit in digits.iter_mut().rev() {
        *digit = b"0123456789ABCDEF"[(value & 15) as usize];
        value >>= 4;
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_text()))
    }
}

impl FromStr for Position {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut fields = text.trim().split('-');
        let mut next = |width: usize| {
            fields
                .next()
                .filter(|field| field.len() == width && field.bytes().all(|b| b.is_ascii_hexdigit()))
                .and_then(|field| u64::from_str_radix(field, 16).ok())
        };
        match (next(4), next(16), next(16), next(16), fields.next()) {
            (Some(generation), Some(commit), Some(change), Some(index), None) => Ok(Position {
                generation: generation as u16,
                commit_lsn: Lsn(commit),
                change_lsn: Lsn(change),
                index,
            }),
            _ => Err("a position looks like 0001-00000000016B3748-00000000016B3590-0000000000000000"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn positions() -> impl Strategy<Value = Position> {
        let field = || prop_oneof![0..3u64, any::<u64>()];
        (0..3u16, field(), field(), field()).prop_map(|(generation, commit, change, index)| Position {
            generation,
            commit_lsn: Lsn(commit),
            change_lsn: Lsn(change),
            index,
        })
    }

    #[test]
    fn the_header_text_is_fixed() {
        let position =
            Position { generation: 1, commit_lsn: Lsn(0x16B_3748), change_lsn: Lsn(0x16B_3590), index: 10 };
        assert_eq!(position.to_string(), "0001-00000000016B3748-00000000016B3590-000000000000000A");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn text_sorts_like_the_position_and_reads_back(a in positions(), b in positions()) {
            prop_assert_eq!(a.to_text().cmp(&b.to_text()), a.cmp(&b));
            prop_assert_eq!(a.to_string().parse(), Ok(a));
        }
    }
}
