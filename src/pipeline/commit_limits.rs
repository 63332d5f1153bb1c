//! Chooses how large and how old a connector's Kafka transactions may grow while the stream does not pause.

use std::time::Duration;

use outfall_core::delivery::{CommitLimits, IdlePolicy};

use crate::config::{CheckpointLocation, Connector};

const MIB: usize = 1024 * 1024;
/// A Postgres transaction of up to this size is never split by size.
const WHOLE_TRANSACTION_BYTES: usize = 64 * MIB;

/// `used_partitions` is the number of partitions that the run has written to.
pub fn commit_limits(connector: &Connector, used_partitions: usize) -> CommitLimits {
    let idle = match connector.checkpoints {
        CheckpointLocation::Kafka => IdlePolicy::Every(Duration::from_secs(10)),
        CheckpointLocation::Postgres => IdlePolicy::AfterWalBytes(16 * MIB as u64),
    };
    limits_for(connector.kafka.transaction_timeout(), used_partitions, idle)
}

/// The limits for a split count from the first uncommitted event, which may belong to an earlier Postgres transaction.
/// So they must lie well above the limits for a group.
fn limits_for(transaction_timeout: Duration, used_partitions: usize, idle: IdlePolicy) -> CommitLimits {
    // A commit costs the brokers a write to each partition, so many partitions call for fewer commits.
    let scale = (used_partitions / 256).clamp(1, 4);
    let group_bytes = scale * 32 * MIB;
    let split_age = transaction_timeout / 3;
    CommitLimits {
        group_bytes,
        group_age: Duration::from_millis(500 * scale as u64).min(split_age / 4),
        split_bytes: group_bytes + WHOLE_TRANSACTION_BYTES,
        split_age,
        idle,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_grow_with_the_partitions_and_always_leave_room_for_a_whole_transaction() {
        for (timeout_seconds, partitions, group_mib, group_ms) in [
            (30, 0, 32, 500),
            (30, 511, 32, 500),
            (30, 512, 64, 1000),
            (30, 9000, 128, 2000),
            (6, 1200, 128, 500),
            (3, 6, 32, 250),
        ] {
            let limits =
                limits_for(Duration::from_secs(timeout_seconds), partitions, IdlePolicy::AfterWalBytes(1));
            assert_eq!((limits.group_bytes / MIB, limits.group_age.as_millis()), (group_mib, group_ms));
            assert_eq!(limits.split_bytes - limits.group_bytes, 64 * MIB);
            assert!(limits.split_age >= 4 * limits.group_age, "{limits:?}");
        }
    }
}
