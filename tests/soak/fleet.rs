//! The soak test of a fleet: workers join, leave, die, freeze and reload, and their group's coordinator goes away.
//!
//! `scripts/soak fleet` runs it for longer.

use std::time::Duration;

use fastrand::Rng;

use super::env_number;
use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Event {
    Join,
    Leave,
    Kill,
    Freeze,
    /// One connector's file changes on every worker.
    Reload,
    /// No worker can reach the group's coordinator, and one of them dies meanwhile.
    CoordinatorOutage,
}

const EVENTS: [Event; 6] =
    [Event::Join, Event::Leave, Event::Kill, Event::Freeze, Event::Reload, Event::CoordinatorOutage];
const CONNECTORS: usize = 6;
const WRITE_PAUSE: Duration = Duration::from_millis(100);

#[test]
fn no_change_of_the_fleet_loses_repeats_or_reorders_an_event() {
    let random = &mut Rng::with_seed(env_number("SOAK_SEED", 1));
    let rounds = env_number("SOAK_ROUNDS", 1);
    // Only the long soak has outages that outlast a worker's session, and the last assignment.
    let longest_ms = if rounds > 1 { 40_000 } else { 4000 };
    let mut fleet = Fleet::on(Rig::with(&["wal_sender_timeout = 3s"]), CONNECTORS);
    let proxy = fleet.rig.proxy_kafka();
    let mut editions = [0; CONNECTORS];
    fleet.start_writing(WRITE_PAUSE);
    for round in 0..rounds {
        let mut events = EVENTS;
        random.shuffle(&mut events);
        for event in events {
            while fleet.workers.len() < 3 {
                fleet.add_worker();
            }
            let victim = random.usize(..fleet.workers.len());
            let duration = Duration::from_millis(random.u64(100..longest_ms));
            println!("round {round}: {event:?} of worker {victim} of {}, {duration:?}", fleet.workers.len());
            // Each sleep here is the duration of a fault, or the time until the next one.
            match event {
                Event::Join => fleet.add_worker(),
                Event::Leave => drop(fleet.workers.remove(victim).bridge.terminate().never_says("ERROR")),
                Event::Kill => drop(fleet.workers.remove(victim)),
                Event::Freeze => {
                    fleet.workers[victim].bridge.signal(libc::SIGSTOP);
                    std::thread::sleep(duration / 2);
                    fleet.workers[victim].bridge.signal(libc::SIGCONT);
                }
                Event::Reload => {
                    let index = random.usize(..CONNECTORS);
                    editions[index] += 1;
                    for worker in 0..fleet.workers.len() {
                        let text = format!("{}# edition {}", fleet.file(index), editions[index]);
                        std::fs::write(fleet.path(worker, index), text).unwrap();
                    }
                }
                Event::CoordinatorOutage => {
                    proxy.cut_off_group_coordinator();
                    drop(fleet.workers.remove(victim));
                    std::thread::sleep(duration);
                    proxy.set_hook(|_, _| Verdict::Pass);
                }
            }
            std::thread::sleep(Duration::from_millis(random.u64(..3000)));
        }
    }
    // New workers have the first edition of each file, so all go back to it.
    for (worker, index) in
        (0..fleet.workers.len()).flat_map(|worker| (0..CONNECTORS).map(move |index| (worker, index)))
    {
        std::fs::write(fleet.path(worker, index), fleet.file(index)).unwrap();
    }
    fleet.wait_until_settled();
    fleet.assert_exactly_once();
    println!("{} events", CONNECTORS as i64 * fleet.rig.pg.number("SELECT count(*) FROM outbox_0"));
    for worker in &fleet.workers {
        assert!(!worker.bridge.log().contains("ERROR"), "{}", worker.bridge.log());
    }
}

#[test]
#[ignore = "scripts/soak upgrade runs it"]
fn a_rolling_upgrade_under_writes_loses_and_repeats_nothing() {
    let mut fleet = Fleet::new(CONNECTORS);
    fleet.rig.binary = Some(std::env::var("SOAK_OLD_BINARY").unwrap());
    fleet.start_writing(WRITE_PAUSE);
    let wait_until_all_stream = |fleet: &Fleet| {
        wait_for("every connector to stream", || fleet.spread().iter().flatten().count() == CONNECTORS);
        let rows = || fleet.rig.kafka.visible_records(&fleet.name(0)).len();
        let before = rows();
        wait_for("more events", || rows() > before + 50);
    };
    for _ in 0..3 {
        fleet.add_worker();
    }
    fleet.rig.binary = None;
    for _ in 0..3 {
        wait_until_all_stream(&fleet);
        fleet.add_worker();
        wait_until_all_stream(&fleet);
        fleet.workers.remove(0).bridge.terminate().succeeds();
    }
    fleet.wait_until_settled();
    fleet.assert_exactly_once();
}
