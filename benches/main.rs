//! The speed and memory targets, measured on real servers. `scripts/bench` runs this, and exits 1 on a miss.

#[allow(dead_code, unused_imports)]
#[path = "../tests/rig/mod.rs"]
mod rig;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use rig::*;

const ROWS: u64 = 1_000_000;
const TIMEOUT: Duration = Duration::from_secs(60);
/// About 400 bytes a row, half of them random.
const ROW: &str = "'account-' || (random() * 10000)::int, jsonb_build_object('a', md5(random()::text), 'b', md5(random()::text), \
    'c', md5(random()::text) || md5(random()::text), 'd', md5(random()::text), 'note', repeat('paid in full ', 11)), '{\"routing-key\": \"k7\"}'";

/// Prints its figures, and returns whether they meet their targets.
type Benchmark = fn() -> bool;

fn main() -> ExitCode {
    let all: [(&str, Benchmark); 6] = [
        ("verify", verify),
        ("drain", drain),
        ("memory", memory),
        ("latency", latency),
        ("restart", restart),
        ("takeover", takeover),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = wanted.iter().find(|name| all.iter().all(|(known, _)| known != name)) {
        eprintln!("There is no benchmark {unknown:?}. Choose from {:?}.", all.map(|(name, _)| name));
        return ExitCode::from(2);
    }
    let chosen =
        all.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name));
    if chosen.filter(|(_, benchmark)| !benchmark()).count() == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn judge(what: &str, figure: f64, target: f64) -> bool {
    println!(
        "{what}: {figure:.2} (target: at most {target}) {}",
        if figure <= target { "ok" } else { "MISSED" }
    );
    figure <= target
}

fn without_ledger() -> Rig {
    let rig = Rig::with(&["shared_buffers = 256MB", "max_wal_size = 8GB", "autovacuum = off"]);
    rig.pg.execute("DROP TRIGGER note ON outbox");
    rig
}

fn insert(rows: u64) -> String {
    format!(
        "INSERT INTO outbox (aggregateid, payload, metadata) SELECT {ROW} FROM generate_series(1, {rows})"
    )
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn quantile(figures: &mut [f64], share: f64) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[((figures.len() - 1) as f64 * share).round() as usize]
}

/// A backlog in transactions of 100, read in turns by `pg_recvlogical` and by Outfall.
fn drain() -> bool {
    let mut rig = without_ledger();
    let names = ["a", "b", "c"].map(|round| format!("{}{round}", rig.name));
    for name in &names {
        rig.name = name.clone();
        rig.catch_up();
        rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')"));
    }
    rig.pg.execute(&format!(
        "DO $$ BEGIN FOR n IN 1..{} LOOP {}; COMMIT; END LOOP; END $$",
        ROWS / 100,
        insert(100)
    ));
    rig.pg.execute("CHECKPOINT");
    let (end, mut ratios) = (rig.pg.text("SELECT pg_current_wal_lsn()"), Vec::new());
    for name in names {
        rig.name = name;
        let mut reader = rig.pg.tool("pg_recvlogical");
        reader.args([
            "-d",
            &rig.pg.url(),
            "--slot",
            &rig.name,
            "--start",
            "--endpos",
            &end,
            "-f",
            "/dev/null",
            "-F",
            "0",
        ]);
        reader.args(["-o", "proto_version=1", "-o", &format!("publication_names={}", rig.slot())]);
        let theirs = seconds(|| assert!(reader.status().unwrap().success()));
        let ours = seconds(|| drop(rig.catch_up().says(&["after publishing 1,000,000 events"])));
        println!("drain of {ROWS} rows: pg_recvlogical {theirs:.1} s, Outfall {ours:.1} s");
        ratios.push(ours / theirs);
    }
    judge("drain time over pg_recvlogical's, median", quantile(&mut ratios, 0.5), 1.2)
}

/// One transaction, with the brokers cut off for a while in its middle, so that every buffer fills.
fn memory() -> bool {
    let mut rig = without_ledger();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    println!("memory when idle: {:.0} MB", bridge.peak_memory_mb());
    rig.pg.execute(&insert(ROWS));
    wait_for("the first part", || bridge.published() > 0);
    proxy.set(Weather::BlackHole);
    std::thread::sleep(Duration::from_secs(5));
    proxy.set(Weather::Clear);
    wait_for("the rest", || bridge.published() == ROWS);
    judge("peak MB for one transaction of 1M rows", bridge.peak_memory_mb(), 64.0)
}

/// A `read_committed` consumer at the end of the topic.
fn follower(rig: &Rig) -> BaseConsumer {
    let (topic, consumer, mut partitions) =
        (rig.topic("account"), rig.kafka.consumer("read_committed"), TopicPartitionList::new());
    rig.kafka.create_topic(&topic, 1, &[]);
    partitions.add_partition_offset(&topic, 0, Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();
    consumer
}

fn receive(consumer: &BaseConsumer) {
    consumer.poll(TIMEOUT).expect("a record").unwrap();
}

fn latency() -> bool {
    let rig = without_ledger();
    let (consumer, _bridge, mut client) = (follower(&rig), rig.start(), rig.pg.client());
    let mut one = || {
        client.batch_execute(&insert(1)).unwrap();
        1000.0 * seconds(|| receive(&consumer))
    };
    let mut times: Vec<_> = (0..2000).map(|_| one()).skip(1000).collect();
    println!(
        "commit to consumer, one event at a time: p50 {:.1} ms, p99 {:.1} ms",
        quantile(&mut times, 0.5),
        quantile(&mut times, 0.99)
    );
    true
}

/// From the start of the process to a consumer's receipt of the first event.
fn restart() -> bool {
    let rig = without_ledger();
    let consumer = follower(&rig);
    rig.catch_up();
    let slowest = || {
        let once = |_| {
            rig.pg.execute(&insert(1));
            let (began, bridge) = (Instant::now(), rig.spawn());
            receive(&consumer);
            let time = began.elapsed().as_secs_f64();
            bridge.terminate();
            time
        };
        (0..10).map(once).fold(0.0, f64::max)
    };
    rig.pg.execute(&insert(1));
    rig.catch_up();
    receive(&consumer);
    let young = judge("seconds to the first event after a restart, slowest of 10", slowest(), 1.0);
    // Copies of the real checkpoint stand in for a million commits, which would take hours.
    let topic = rig.checkpoint_topic();
    rig.kafka.set_topic_config(&topic, "cleanup.policy", "delete");
    let last = rig.kafka.records(&topic).pop().unwrap().value.unwrap();
    let producer: BaseProducer =
        rig.kafka.config().set("transactional.id", "filler").set("compression.type", "lz4").create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    for _ in 0..100 {
        producer.begin_transaction().unwrap();
        (0..10_000)
            .for_each(|_| producer.send(BaseRecord::to(&topic).key("checkpoint").payload(&last)).unwrap());
        producer.commit_transaction(TIMEOUT).unwrap();
    }
    judge("the same after 1M uncompacted checkpoints", slowest(), 1.0) && young
}

/// From `kill -9` of the publishing instance to a consumer's receipt of the standby's first event.
fn takeover() -> bool {
    let rig = without_ledger();
    let (consumer, mut active, mut client, mut slowest) =
        (follower(&rig), rig.start(), rig.pg.client(), 0f64);
    client.batch_execute(&insert(1)).unwrap();
    receive(&consumer);
    for _ in 0..10 {
        let standby = rig.spawn();
        standby.wait_for_state("standby");
        let began = Instant::now();
        active = standby;
        client.batch_execute(&insert(1)).unwrap();
        receive(&consumer);
        slowest = slowest.max(began.elapsed().as_secs_f64());
    }
    drop(active);
    judge("seconds to a standby's first event, slowest of 10", slowest, 1.0)
}

/// `verify` on 1M rows, and then on 10M.
fn verify() -> bool {
    let (rig, mut rows, mut rates, mut peak_mb) = (without_ledger(), 0, Vec::new(), 0f64);
    let bridge = rig.start();
    for millions in [1, 10] {
        while rows < millions * ROWS {
            rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) SELECT n, jsonb_build_object('r', random()) FROM generate_series({rows} + 1, {rows} + {ROWS}) n"));
            rows += ROWS;
            wait_for("the rows to be published", || bridge.published() == rows);
        }
        rig.catch_up();
        let (began, mut verify) =
            (Instant::now(), Bridge::spawn(outfall().args(["verify", &rig.path(), "--json"])));
        peak_mb = 0.0;
        while !verify.has_exited() {
            peak_mb = peak_mb.max(verify.peak_memory_mb());
            std::thread::sleep(Duration::from_millis(20));
        }
        let time = began.elapsed().as_secs_f64();
        assert_eq!(verify.finish().succeeds().json()["counts"]["verified"], rows);
        println!("verify of {rows} rows, each with its own key: {time:.1} s, {peak_mb:.0} MB");
        rates.push(time / millions as f64);
    }
    judge("peak MB of verify at 10M rows", peak_mb, 256.0)
        & judge("its time per row over that at 1M", rates[1] / rates[0], 1.3)
}
