//! Two instances, three brokers, concurrent writers, and faults and an operator's actions drawn from a seed.
//! `scripts/soak` runs the same at full length, through `SOAK_SEED`, `SOAK_FAULTS`, `SOAK_EVENTS` and `SOAK_ACTIONS`.

mod operator;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use operator::Operator;

use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Terminate,
    Freeze,
    BrokerCrash,
    BrokerFreeze,
    LeaderChange,
    PostgresCrash,
    Promotion,
    Drop,
    Delay,
    BlackHole,
    HalfOpen,
    LostReply,
}

/// Each with its weight. Every kind comes once before any is drawn.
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

struct Soak {
    rig: Rig,
    /// In front of Postgres, and of Kafka.
    proxies: [Proxy; 2],
    bridges: [Bridge; 2],
    writers: Writers,
    operator: Operator,
    random: Rng,
    stopped_broker: Option<usize>,
    peak_memory_mb: f64,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn no_mix_of_faults_loses_repeats_or_reorders_an_event() {
    let (seed, faults, events) =
        (setting("SOAK_SEED", 1), setting("SOAK_FAULTS", 20), setting("SOAK_EVENTS", 20_000));
    // The writers spread the events over the whole run. An action takes about as long as two faults.
    let burst = events / (faults + 2 * setting("SOAK_ACTIONS", 0)) / 50;
    let (mut soak, began) = (Soak::start(seed, burst.clamp(10, 200)), Instant::now());
    let mut schedule: Vec<_> = FAULTS.iter().map(|(fault, _)| *fault).collect();
    let urn: Vec<_> = FAULTS.iter().flat_map(|(fault, weight)| vec![*fault; *weight]).collect();
    schedule.resize_with(schedule.len().max(faults as usize), || urn[soak.random.usize(..urn.len())]);
    soak.random.shuffle(&mut schedule);
    let mut actions = operator::draw(&mut soak.random, setting("SOAK_ACTIONS", 0));
    let action_count = actions.len();
    let mut counts = BTreeMap::new();
    for (number, fault) in schedule.iter().enumerate() {
        println!(
            "{:6.0} s {:9} rows  {number}: {fault:?}",
            began.elapsed().as_secs_f64(),
            soak.writers.rows()
        );
        soak.inflict(*fault);
        *counts.entry(fault).or_insert(0) += 1;
        for action in actions.split_off(action_count - action_count * (number + 1) / schedule.len()) {
            println!("{:6.0} s {action:?}", began.elapsed().as_secs_f64());
            soak.act(action);
        }
        // Now and then a fault strikes in the middle of the recovery from the last one.
        if soak.random.u32(..4) > 0 {
            soak.wait_for_progress();
        }
        if soak.random.u32(..3) == 0 {
            soak.restart_broker();
        }
    }
    soak.restart_broker();
    while soak.writers.rows() < events {
        soak.writers.wait_for_more(1000);
    }
    let Soak { rig, operator, writers, bridges, peak_memory_mb, proxies: _proxies, .. } = soak;
    drop(writers);
    rig.catch_up();
    drop(bridges);
    rig.catch_up();
    let (findings, rows) = (rig.findings(), rig.pg.number("SELECT count(*) FROM ledger"));
    println!(
        "seed {seed}: {} faults and {action_count} actions over {rows} events in {:.0?}, peak memory {peak_memory_mb:.0} MB\n{counts:?}\n{findings:?}",
        schedule.len(),
        began.elapsed()
    );
    assert_eq!(findings, Findings::default());
    operator.check(&rig);
    (0..3).for_each(|node| rig.kafka.stop(node, libc::SIGKILL));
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
        let (bridges, writers) =
            ([rig.spawn(), rig.spawn()], Writers::at_pace(&rig, burst, Duration::from_millis(100)));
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

    fn inflict(&mut self, fault: Fault) {
        let active = self.bridges.iter().position(|bridge| bridge.is_in_state("streaming")).unwrap_or(0);
        let (proxy, span) =
            (&self.proxies[self.random.usize(..2)], Duration::from_millis(self.random.u64(100..5000)));
        for bridge in &self.bridges {
            self.peak_memory_mb = self.peak_memory_mb.max(bridge.peak_memory_mb());
            assert!(
                !bridge.log().contains("ERROR") && !bridge.log().contains("panicked"),
                "no fault here needs a person"
            );
        }
        // The sleeps below are the faults' own lengths.
        match fault {
            Fault::Kill => self.bridges[active] = self.rig.spawn(),
            Fault::Terminate => {
                drop(std::mem::replace(&mut self.bridges[active], self.rig.spawn()).terminate())
            }
            Fault::Freeze => {
                self.bridges[active].signal(libc::SIGSTOP);
                std::thread::sleep(span);
                self.bridges[active].signal(libc::SIGCONT);
            }
            Fault::Drop => proxy.reset(),
            Fault::HalfOpen => proxy.abandon(),
            Fault::Delay | Fault::BlackHole => {
                proxy.set(if fault == Fault::Delay { Weather::Delay(span / 25) } else { Weather::BlackHole });
                std::thread::sleep(span);
                proxy.set(Weather::Clear);
            }
            Fault::LostReply => {
                let mut next =
                    Some(Api::Response(if self.random.bool() { Api::PRODUCE } else { Api::END_TXN }));
                self.proxies[1].hook(move |what, _| {
                    next.take_if(|next| *next == what).map_or(Verdict::Pass, |_| Verdict::Cut)
                });
            }
            Fault::BrokerCrash | Fault::BrokerFreeze | Fault::LeaderChange => self.strike_broker(fault, span),
            Fault::PostgresCrash => {
                self.rig.pg.crash();
                self.rig.pg.start();
            }
            Fault::Promotion => {
                let standby = self.rig.pg.standby_with_slots();
                self.wait_for_progress();
                standby.wait_for_replay_of(&self.rig.pg);
                // A clean shutdown sends the standby everything.
                self.rig.pg.stop();
                self.proxies[0].retarget(standby.port);
                standby.promote();
                self.writers.move_to(standby.port);
                self.rig.pg = standby;
            }
        }
    }

    /// One broker at a time, since Kafka itself promises nothing with two of three gone.
    fn strike_broker(&mut self, fault: Fault, span: Duration) {
        self.restart_broker();
        wait_for("every replica to be in sync", || self.rig.kafka.is_in_sync());
        let node = self.random.usize(..3);
        if fault == Fault::BrokerFreeze {
            self.rig.kafka.signal(node, libc::SIGSTOP);
            std::thread::sleep(span);
            return self.rig.kafka.signal(node, libc::SIGCONT);
        }
        self.rig.kafka.stop(node, if fault == Fault::BrokerCrash { libc::SIGKILL } else { libc::SIGTERM });
        self.stopped_broker = Some(node);
    }

    fn restart_broker(&mut self) {
        self.stopped_broker.take().inspect(|node| self.rig.kafka.start(*node));
    }

    fn wait_for_progress(&self) {
        let published = || self.bridges.iter().map(Bridge::published).sum::<u64>();
        let before = published();
        wait_for("more events to be published", || published() > before);
    }
}
