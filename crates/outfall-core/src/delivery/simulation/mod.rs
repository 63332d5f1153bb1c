//! A seeded simulation of `resume`, `Overlap` and the `Committer`, against models of Postgres and Kafka.
//!
//! A crash can interrupt every action, before or after it takes effect. Workers freeze and wake up with stale
//! data, the slot rewinds, transactions interleave, and rows share LSNs.
//!
//! `servers` has the state of the two servers, `world` has the steps, and this file has the tests.

mod servers;
mod world;

use servers::Postgres;
use world::{Mode, World};

use crate::event::Lsn;
use crate::fault::Code;

/// Runs one simulation. Returns the world, the rows that a consumer sees, and the rows that were committed.
fn simulate(seed: u64, mode: Mode) -> (World, Vec<u64>, Vec<u64>) {
    let mut world = World::new(seed, mode);
    for _ in 0..seed % 20 {
        world.write_wal();
    }
    world.run_random_steps(400);
    let seen = world.catch_up();
    let committed = world.rows_below(Lsn(u64::MAX));
    (world, seen, committed)
}

#[test]
fn every_row_is_visible_once_and_in_commit_order() {
    for seed in 0..1000 {
        let (world, seen, committed) = simulate(seed, Mode::ExactlyOnce);
        assert_eq!((world.fault, seen), (None, committed), "seed {seed}");
        assert!(world.kafka.visible.is_sorted_by(|a, b| a.1 < b.1), "seed {seed}: positions must rise");
    }
}

#[test]
fn at_least_once_loses_nothing_and_repeats_with_the_same_position() {
    let mut repeats = 0;
    for seed in 0..500 {
        let (mut world, seen, committed) = simulate(seed, Mode::AtLeastOnce);
        let mut distinct = std::collections::HashSet::new();
        world.kafka.visible.retain(|event| distinct.insert(*event));
        let first_arrivals: Vec<_> = world.kafka.visible.iter().map(|(row, _)| *row).collect();
        repeats += seen.len() - first_arrivals.len();
        assert_eq!((world.fault, first_arrivals), (None, committed), "seed {seed}");
    }
    assert!(repeats > 0, "the crashes never caused a repeat");
}

#[test]
fn the_simulation_notices_when_fencing_is_left_out() {
    assert!(
        (0..100).map(|seed| simulate(seed, Mode::Unfenced)).any(|(_, seen, committed)| seen != committed)
    );
}

#[test]
fn a_restored_disk_copy_stops_the_connector_or_loses_nothing() {
    let mut stops = 0;
    for seed in 0..500 {
        let mut world = World::new(seed, Mode::ExactlyOnce);
        world.run_random_steps(100);
        let copy = Postgres { open: Vec::new(), ..world.postgres.clone() };
        world.run_random_steps(seed as usize % 100);
        world.postgres = copy;
        world.holder = None;
        world.frozen = Vec::new();
        for _ in 0..world.rng.usize(..60) {
            world.write_wal();
        }
        let seen = world.catch_up();
        match &world.fault {
            Some(fault) => {
                assert!(matches!(fault.code, Code::Restored | Code::SlotLost), "seed {seed}: {fault}");
                stops += 1;
            }
            None => assert_eq!(seen, world.rows_below(Lsn(u64::MAX)), "seed {seed}"),
        }
    }
    assert!(stops > 100, "only {stops} restores mattered");
}
