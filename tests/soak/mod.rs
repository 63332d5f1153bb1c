//! The soak test: two workers, three brokers and concurrent writers, under a seeded random schedule of faults.
//!
//! This file injects the faults. `operator` performs an operator's actions between them. `scripts/soak` runs
//! the same test for longer, by setting `SOAK_SEED`, `SOAK_FAULTS`, `SOAK_EVENTS` and `SOAK_ACTIONS`. `fleet` is a soak test of its
//! own, for many connectors.

mod fleet;
mod operator;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use operator::Operator;

use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// The active worker gets SIGKILL, and is replaced.
    Kill,
    /// The active worker gets SIGTERM, and is replaced.
    Terminate,
    /// The active worker is suspended for a while.
    Freeze,
    BrokerCrash,
    BrokerFreeze,
    /// A broker shuts down cleanly, which moves the leadership of its partitions.
    LeaderChange,
    PostgresCrash,
    /// Postgres fails over to a new replica.
    Promotion,
    /// A proxy closes its open connections.
    Drop,
    /// A proxy delays all traffic for a while.
    Delay,
    /// A proxy forwards nothing for a while.
    BlackHole,
    /// A proxy leaves its open connections half-open.
    HalfOpen,
    /// Kafka handles a produce or commit request, but the connection is cut before the reply arrives.
    LostReply,
}

/// Each fault with its weight in the random draw. Each also happens once regardless of its weight.
const FAULTS: [(Fault, usize); 13] = [
    (Fault::Kill, 30),
    (Fault::Terminate, 5),
    (Fault::Freeze, 10),
    (Fault::BrokerCrash, 3),
    (Fault::BrokerFreeze, 1),
    (Fault::LeaderChange, 2),
    (Fault::PostgresCrash, 2),
    (Fault::Promotion, 0),
    (Fault::Drop, 20),
    (Fault::Delay, 8),
    (Fault::BlackHole, 8),
    (Fault::HalfOpen, 3),
    (Fault::LostReply, 8),
];

/// Indexes into `Soak::proxies`.
const POSTGRES_PROXY: usize = 0;
const KAFKA_PROXY: usize = 1;

struct Soak {
    rig: Rig,
    proxies: [Proxy; 2],
    bridges: [Bridge; 2],
    writers: Writers,
    operator: Operator,
    random: Rng,
    /// The broker that a fault has stopped, until it is restarted.
    stopped_broker: Option<usize>,
    peak_memory_mb: f64,
}

fn env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Returns every fault once, plus weighted random faults until there are `count`, in random order.
fn draw_faults(random: &mut Rng, count: u64) -> Vec<Fault> {
    let mut faults: Vec<_> = FAULTS.iter().map(|(fault, _)| *fault).collect();
    let weighted: Vec<_> = FAULTS.iter().flat_map(|(fault, weight)| vec![*fault; *weight]).collect();
    faults.resize_with(faults.len().max(count as usize), || weighted[random.usize(..weighted.len())]);
    random.shuffle(&mut faults);
    faults
}

#[test]
fn no_mix_of_faults_loses_repeats_or_reorders_an_event() {
    let seed = env_number("SOAK_SEED", 1);
    let min_faults = env_number("SOAK_FAULTS", 20);
    let min_events = env_number("SOAK_EVENTS", 20_000);
    let min_actions = env_number("SOAK_ACTIONS", 0);
    // The writers spread the events over the whole run. An action takes about as long as two faults.
    let burst = min_events / (min_faults + 2 * min_actions) / 50;
    let mut soak = Soak::start(seed, burst.clamp(10, 200));
    let began = Instant::now();
    let schedule = draw_faults(&mut soak.random, min_faults);
    let mut actions = operator::draw_actions(&mut soak.random, min_actions);
    let action_count = actions.len();
    let mut counts = BTreeMap::new();
    for (number, fault) in schedule.iter().enumerate() {
        println!(
            "{:6.0} s {:9} rows  {number}: {fault:?}",
            began.elapsed().as_secs_f64(),
            soak.writers.rows()
        );
        soak.inject(*fault);
        *counts.entry(fault).or_insert(0) += 1;
        // The actions are spread evenly between the faults.
        let actions_due = action_count * (number + 1) / schedule.len();
        for action in actions.split_off(action_count - actions_due) {
            println!("{:6.0} s {action:?}", began.elapsed().as_secs_f64());
            soak.act(action);
        }
        // One time in four, the next fault comes while the connector is still recovering from this one.
        if soak.random.u32(..4) > 0 {
            soak.wait_for_progress();
        }
        if soak.random.u32(..3) == 0 {
            soak.restart_broker();
        }
    }
    soak.restart_broker();
    while soak.writers.rows() < min_events {
        soak.writers.wait_for_more(1000);
    }
    // The proxies must stay alive, because the connector file still points at them.
    let Soak { rig, operator, writers, bridges, peak_memory_mb, proxies: _proxies, .. } = soak;
    drop(writers);
    rig.catch_up();
    drop(bridges);
    rig.catch_up();
    let findings = rig.findings();
    let rows = rig.pg.number("SELECT count(*) FROM ledger");
    println!(
        "seed {seed}: {} faults and {action_count} actions over {rows} events in {:.0?}, peak memory {peak_memory_mb:.0} MB\n{counts:?}\n{findings:?}",
        schedule.len(),
        began.elapsed()
    );
    assert_eq!(findings, Findings::default());
    operator.check(&rig);
    for node in 0..3 {
        rig.kafka.stop(node, libc::SIGKILL);
    }
}

impl Soak {
    fn start(seed: u64, burst: u64) -> Soak {
        let mut rig = Rig::on(
            Postgres::new(&["wal_sender_timeout = 3s", "checkpoint_timeout = 30s"]),
            Kafka::cluster(3),
        );
        rig.file.kafka = "properties.'transaction.timeout.ms' = 10000".into();
        let operator = Operator::new(&mut rig);
        rig.catch_up();
        let proxies = [rig.proxy_postgres(), rig.proxy_kafka()];
        let bridges = [rig.spawn(), rig.spawn()];
        let writers = Writers::at_pace(&rig, burst, Duration::from_millis(100));
        Soak {
            rig,
            proxies,
            bridges,
            writers,
            operator,
            random: Rng::with_seed(seed),
            stopped_broker: None,
            peak_memory_mb: 0.0,
        }
    }

    fn inject(&mut self, fault: Fault) {
        let active = self.bridges.iter().position(|bridge| bridge.is_in_state("streaming")).unwrap_or(0);
        let proxy = &self.proxies[self.random.usize(..2)];
        let duration = Duration::from_millis(self.random.u64(100..5000));
        for bridge in &self.bridges {
            self.peak_memory_mb = self.peak_memory_mb.max(bridge.peak_memory_mb());
            assert!(
                !bridge.log().contains("ERROR") && !bridge.log().contains("panicked"),
                "the connector must recover from every fault without an operator"
            );
        }
        // Each sleep below is the duration of a fault, and does not wait for anything.
        match fault {
            // Dropping the old bridge kills it.
            Fault::Kill => self.bridges[active] = self.rig.spawn(),
            Fault::Terminate => {
                let old = std::mem::replace(&mut self.bridges[active], self.rig.spawn());
                old.terminate();
            }
            Fault::Freeze => {
                self.bridges[active].signal(libc::SIGSTOP);
                std::thread::sleep(duration);
                self.bridges[active].signal(libc::SIGCONT);
            }
            Fault::Drop => proxy.reset(),
            Fault::HalfOpen => proxy.leave_half_open(),
            Fault::Delay | Fault::BlackHole => {
                proxy.set(if fault == Fault::Delay {
                    NetworkCondition::Delay(duration / 25)
                } else {
                    NetworkCondition::BlackHole
                });
                std::thread::sleep(duration);
                proxy.set(NetworkCondition::Normal);
            }
            Fault::LostReply => {
                let api = if self.random.bool() { Api::PRODUCE } else { Api::END_TXN };
                let mut is_pending = true;
                self.proxies[KAFKA_PROXY].set_hook(move |message, _| {
                    if is_pending && message == Api::Response(api) {
                        is_pending = false;
                        return Verdict::Cut;
                    }
                    Verdict::Pass
                });
            }
            Fault::BrokerCrash | Fault::BrokerFreeze | Fault::LeaderChange => {
                self.inject_broker_fault(fault, duration)
            }
            Fault::PostgresCrash => {
                self.rig.pg.crash();
                self.rig.pg.start();
            }
            Fault::Promotion => {
                let replica = self.rig.pg.start_replica_with_slots();
                self.wait_for_progress();
                replica.wait_for_replay_of(&self.rig.pg);
                // A clean shutdown sends all remaining WAL to the replica.
                self.rig.pg.stop();
                self.proxies[POSTGRES_PROXY].retarget(replica.port);
                replica.promote();
                self.writers.move_to(replica.port);
                self.rig.pg = replica;
            }
        }
    }

    /// Freezes or stops one broker. The other two must be healthy, because Kafka guarantees nothing when two
    /// of three are down.
    fn inject_broker_fault(&mut self, fault: Fault, duration: Duration) {
        self.restore_kafka();
        let node = self.random.usize(..3);
        if fault == Fault::BrokerFreeze {
            self.rig.kafka.signal(node, libc::SIGSTOP);
            std::thread::sleep(duration);
            self.rig.kafka.signal(node, libc::SIGCONT);
            return;
        }
        self.rig.kafka.stop(node, if fault == Fault::BrokerCrash { libc::SIGKILL } else { libc::SIGTERM });
        self.stopped_broker = Some(node);
    }

    /// Restarts the stopped broker, if there is one.
    fn restart_broker(&mut self) {
        if let Some(node) = self.stopped_broker.take() {
            self.rig.kafka.start(node);
        }
    }

    /// Returns once all three brokers are running and in sync.
    fn restore_kafka(&mut self) {
        self.restart_broker();
        wait_for("every replica to be in sync", || self.rig.kafka.is_in_sync());
    }

    fn wait_for_progress(&self) {
        let published = || self.bridges.iter().map(Bridge::published).sum::<u64>();
        let before = published();
        wait_for("more events to be published", || published() > before);
    }
}
