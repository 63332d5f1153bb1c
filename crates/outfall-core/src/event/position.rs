//! An event's place in a connector's stream.
//!
//! A position is the LSN of the commit, then the LSN of the change, then an index among the changes that
//! share that LSN. This is the same every time that Postgres decodes the WAL. Two simpler choices do not work:
//!
//! - The change's LSN alone is neither unique nor ordered. All rows of one `COPY` share an LSN, and a
//!   transaction that commits later can contain lower LSNs.
//! - A count of changes since `Begin` is not stable. If the publication is altered, a second decoding can
//!   skip or add changes.

use std::fmt;
use std::str::FromStr;

use super::lsn::Lsn;

/// Positions are compared field by field. Their text has a fixed width, so it sorts in the same order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// Increases whenever the connector starts on a new WAL history, so that positions keep increasing even
    /// if the LSNs go back.
    pub generation: u16,
    pub commit_lsn: Lsn,
    /// Zero for a backfilled row.
    pub change_lsn: Lsn,
    /// Counts the changes that share `change_lsn`. For a backfilled row, this is the row's number.
    pub index: u64,
}

impl Position {
    pub const TEXT_BYTES: usize = 55;

    pub fn is_backfill(&self) -> bool {
        self.change_lsn == Lsn::ZERO
    }

    /// The position of the record that announces a transaction. No change has so low an LSN.
    pub fn of_begin(generation: u16, commit_lsn: Lsn) -> Position {
        Position { generation, commit_lsn, change_lsn: Lsn(1), index: 0 }
    }

    /// The position of the record that sums up a transaction. No change has an LSN above its commit's.
    pub fn of_end(generation: u16, commit_lsn: Lsn) -> Position {
        Position { generation, commit_lsn, change_lsn: Lsn(commit_lsn.0.saturating_add(1)), index: 0 }
    }

    /// Whether this is the position of a transaction's first or last record, which describe no row.
    pub fn is_boundary(&self) -> bool {
        [Position::of_begin, Position::of_end].iter().any(|at| *self == at(self.generation, self.commit_lsn))
    }

    /// Returns the text of the `position` header. It avoids `format!` because it runs once for each event.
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
