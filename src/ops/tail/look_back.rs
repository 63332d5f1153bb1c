//! Decides how far back to read in each partition.

use crate::kafka::{self, Range};

/// Shortens the ranges to their newest offsets, about `offsets` in all.
///
/// The partitions that Kafka's default partitioner chooses for `key` get that many for themselves. The others are still
/// read, because a converter or a repartition may have put the key elsewhere.
pub fn shorten(ranges: &mut [Range], offsets: u64, key: Option<&[u8]>) {
    let mut of_key = Vec::new();
    let mut others = Vec::new();
    for topic in ranges.chunk_by_mut(|a, b| a.topic == b.topic) {
        let key_partition = key.map(|key| kafka::partition(key, topic.len() as i32));
        for range in topic {
            if Some(range.partition) == key_partition { of_key.push(range) } else { others.push(range) }
        }
    }
    share(of_key, offsets);
    share(others, offsets);
}

/// Gives each range an equal share. What a short range does not need goes to the longer ones.
fn share(mut ranges: Vec<&mut Range>, mut offsets: u64) {
    ranges.sort_by_key(|range| range.end - range.start);
    let count = ranges.len();
    for (index, range) in ranges.into_iter().enumerate() {
        let taken = offsets.div_ceil((count - index) as u64).min((range.end - range.start) as u64);
        range.start = range.end - taken as i64;
        offsets -= taken;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes_after(sizes: &[i64], offsets: u64, key: Option<&[u8]>) -> Vec<i64> {
        let range =
            |(partition, size): (i32, &i64)| Range { topic: "t".into(), partition, start: 5, end: 5 + size };
        let mut ranges = Vec::from_iter((0..).zip(sizes).map(range));
        shorten(&mut ranges, offsets, key);
        ranges.iter().map(|range| range.end - range.start).collect()
    }

    #[test]
    fn short_partitions_leave_their_share_to_long_ones_and_a_key_has_its_own() {
        assert_eq!(sizes_after(&[0, 10, 500, 900], 110, None), [0, 10, 50, 50]);
        assert_eq!(sizes_after(&[3, 4], u64::MAX, None), [3, 4]);
        let mut expected = [30; 4];
        expected[kafka::partition(b"k", 4) as usize] = 90;
        assert_eq!(sizes_after(&[900; 4], 90, Some(b"k")), expected);
    }
}
