//! The value of the header that says which connector published a table's record, and under which name of the table.
//!
//! Several connectors can write to one topic, and their records can otherwise look alike. A resync relies on this
//! header to delete no key of another connector. Records keep it for ever, so the hash must never change.

use crate::event::TableName;

const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;
/// Each half of the header has 48 bits, which are 12 hex digits.
const HALF_BITS: u32 = 48;

/// A hash of what identifies a connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectorId(u64);

impl ConnectorId {
    /// `parts` must stay the same for the life of the connector, and differ from those of any other.
    pub fn new(parts: &[&str]) -> ConnectorId {
        ConnectorId(hash(parts))
    }

    /// The header's value for `table`, such as `5c1f0a9be210-07d3c4e19a55`.
    pub fn header(self, table: &TableName) -> String {
        format!("{}{:012x}", self.header_prefix(), hash(&[&table.schema, &table.name]))
    }

    /// The text with which this connector's header begins, whatever the table.
    pub fn header_prefix(self) -> String {
        format!("{:012x}-", self.0)
    }
}

/// FNV-1a over the parts, each followed by a zero byte, folded to [`HALF_BITS`].
fn hash(parts: &[&str]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.bytes().chain([0]));
    let hash = bytes.fold(FNV_OFFSET, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME));
    (hash ^ (hash >> HALF_BITS)) & ((1 << HALF_BITS) - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_text_is_fixed() {
        let table = TableName { schema: "public".into(), name: "orders".into() };
        assert_eq!(
            ConnectorId::new(&["outfall.checkpoints.shop"]).header(&table),
            "afc2a2d9bab1-d350ba1eb848"
        );
    }
}
