//! Chooses the partition that Kafka's Java producer would choose for a key.
//!
//! librdkafka has the same hash, but it uses the topic's current partition count. Outfall needs the pinned one.

pub fn partition(key: &[u8], partitions: i32) -> i32 {
    (hash(key) & 0x7fff_ffff) as i32 % partitions.max(1)
}

fn hash(key: &[u8]) -> u32 {
    murmur2::murmur2(key, murmur2::KAFKA_SEED)
}

#[cfg(test)]
mod tests {
    /// The expected values are those of Apache Kafka's own test of `Utils.murmur2`.
    #[test]
    fn hashes_as_java_does() {
        let cases = [
            ("21", -973932308),
            ("foobar", -790332482),
            ("a-little-bit-long-string", -985981536),
            ("abc", 479470107),
        ];
        for (key, expected) in cases {
            assert_eq!(super::hash(key.as_bytes()) as i32, expected, "{key}");
        }
    }
}
