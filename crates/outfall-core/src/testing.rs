//! Fixtures for the unit tests of this crate and of the crates that use it.

use proptest::test_runner::{Config, RngSeed};

use crate::checkpoint::{Checkpoint, Publication, SlotIdentity, Stage, TrackedTable};
use crate::event::{Lsn, TableName};

/// A proptest configuration with a fixed seed, so that every run tries the same cases.
pub fn seeded() -> Config {
    Config { cases: 1000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// A table in the schema `public`.
pub fn table(name: &str, oid: u32) -> TrackedTable {
    let name = TableName { schema: "public".into(), name: name.into() };
    TrackedTable::new(name, oid, oid + 1000)
}

/// A final checkpoint of a connector with one outbox.
pub fn checkpoint(lsn: u64) -> Checkpoint {
    let source = SlotIdentity {
        system_id: "7001".into(),
        timeline: 1,
        database_oid: 5,
        database: "shop".into(),
        slot: "outfall_shop".into(),
    };
    let publication = Publication { name: "outfall_shop".into(), oid: 9 };
    Checkpoint {
        stage: Stage::Final,
        ..Checkpoint::first(Lsn(lsn), source, publication, vec![table("outbox", 20)])
    }
}
