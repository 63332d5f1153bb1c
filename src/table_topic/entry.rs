//! What is kept of one record until its key is folded, and how that is written to the temporary file.

use outfall_core::event::{Lsn, Position};

use super::authorship::{Claim, Owner};
use super::value::{Digest, Effect};

/// How many numbers an entry has in the temporary file.
pub const NUMBERS: usize = 7;

const EFFECTS: [Effect; 4] = [Effect::Insert, Effect::Update, Effect::Delete, Effect::Truncate];
const CLAIMS: [Claim; 4] = [
    Claim::Known(Owner::Ours),
    Claim::Known(Owner::Unproven),
    Claim::Known(Owner::Foreign),
    Claim::OursUnlessShared,
];

/// Everything that shows when a record was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub partition: i32,
    pub offset: i64,
    pub position: Option<Position>,
    /// The envelope's `source.lsn`. Postgres's locks keep these in order for one key, and around a truncate.
    pub lsn: Option<u64>,
    pub timestamp_ms: i64,
}

impl Stamp {
    /// Orders two records of one key, or a record and a truncate, by the best evidence that both have.
    pub fn is_before(&self, other: &Stamp) -> bool {
        if self.partition == other.partition {
            return self.offset < other.offset;
        }
        match (self.position.zip(other.position), self.lsn.zip(other.lsn)) {
            (Some((own, others)), _) => own < others,
            (_, Some((own, others))) if own != others => own < others,
            _ => self.timestamp_ms < other.timestamp_ms,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub stamp: Stamp,
    pub effect: Effect,
    pub claim: Claim,
    /// The record was written after the read of the table had begun.
    pub is_recent: bool,
    pub digests: Vec<Digest>,
}

impl Entry {
    /// Returns everything but the digests.
    pub fn numbers(&self) -> [u64; NUMBERS] {
        let Stamp { partition, offset, position, lsn, timestamp_ms } = self.stamp;
        let Position { generation, commit_lsn, change_lsn, index } = position.unwrap_or_default();
        let effect = EFFECTS.iter().position(|effect| *effect == self.effect).unwrap_or_default() as u8;
        let claim = CLAIMS.iter().position(|claim| *claim == self.claim).unwrap_or_default() as u8;
        let flags = u8::from(self.is_recent) | u8::from(position.is_some()) << 1 | claim << 2;
        let [p0, p1, p2, p3] = partition.to_le_bytes();
        let [g0, g1] = generation.to_le_bytes();
        let small_fields = u64::from_le_bytes([p0, p1, p2, p3, g0, g1, effect, flags]);
        let lsn = lsn.unwrap_or(u64::MAX);
        [small_fields, offset as u64, timestamp_ms as u64, lsn, commit_lsn.0, change_lsn.0, index]
    }

    pub fn from_numbers(numbers: [u64; NUMBERS], digests: Vec<Digest>) -> Entry {
        let [small_fields, offset, timestamp_ms, lsn, commit_lsn, change_lsn, index] = numbers;
        let [p0, p1, p2, p3, g0, g1, effect, flags] = small_fields.to_le_bytes();
        let generation = u16::from_le_bytes([g0, g1]);
        let position =
            Position { generation, commit_lsn: Lsn(commit_lsn), change_lsn: Lsn(change_lsn), index };
        let stamp = Stamp {
            partition: i32::from_le_bytes([p0, p1, p2, p3]),
            offset: offset as i64,
            position: (flags & 2 != 0).then_some(position),
            lsn: (lsn != u64::MAX).then_some(lsn),
            timestamp_ms: timestamp_ms as i64,
        };
        Entry {
            stamp,
            effect: EFFECTS[usize::from(effect) % EFFECTS.len()],
            claim: CLAIMS[usize::from(flags >> 2) % CLAIMS.len()],
            is_recent: flags & 1 != 0,
            digests,
        }
    }
}

/// Writes an item's bytes to `out`: the number of digests, the digests, and then the key.
pub fn pack(digests: &[Digest], key: &[u8], out: &mut Vec<u8>) {
    out.clear();
    out.extend((digests.len() as u16).to_le_bytes());
    out.extend(digests.iter().flat_map(|digest| digest.to_le_bytes()));
    out.extend_from_slice(key);
}

/// The reverse of [`pack`].
pub fn unpack(bytes: &[u8]) -> Option<(Vec<Digest>, &[u8])> {
    let (count, rest) = bytes.split_first_chunk()?;
    let (digests, key) =
        rest.split_at_checked(usize::from(u16::from_le_bytes(*count)) * size_of::<Digest>())?;
    Some((digests.as_chunks().0.iter().map(|digest| Digest::from_le_bytes(*digest)).collect(), key))
}
