//! The partition that a Java producer gives a key. librdkafka's own murmur2 takes its count from
//! live metadata, and ours must be the pinned one.

const SEED: u32 = 0x9747_b28c;
const MIX: u32 = 0x5bd1_e995;

pub fn partition(key: &[u8], partitions: i32) -> i32 {
    (murmur2(key) & 0x7fff_ffff) as i32 % partitions.max(1)
}

fn murmur2(key: &[u8]) -> u32 {
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = SEED ^ key.len() as u32;
    for word in words {
        let mixed = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash = hash.wrapping_mul(MIX) ^ (mixed ^ mixed >> 24).wrapping_mul(MIX);
    }
    if !tail.is_empty() {
        hash =
            (hash ^ tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte))).wrapping_mul(MIX);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MIX);
    hash ^ hash >> 15
}

#[cfg(test)]
mod tests {
    /// The figures are those of Apache Kafka's own test of `Utils.murmur2`.
    #[test]
    fn hashes_as_java_does() {
        let cases = [
            ("21", -973932308),
            ("foobar", -790332482),
            ("a-little-bit-long-string", -985981536),
            ("abc", 479470107),
        ];
        for (key, hash) in cases {
            assert_eq!(super::murmur2(key.as_bytes()) as i32, hash, "{key}");
        }
    }
}
