//! Moving a table's keys to their new partitions, after `outfall repartition`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::*;

const SECTION: &str = "[[table]]\ntable = 'orders'\nbackfill = true";
const MOVED: &str = "outfall-moved";
const PARTITIONS: i32 = 7;

/// Returns a rig that has published `rows` orders to three partitions, and whose topic has since grown.
fn grown(rows: u32, sections: &str) -> Rig {
    let rig = capturing(ORDERS, sections);
    rig.catch_up();
    rig.pg.execute(&format!(
        "INSERT INTO orders SELECT n, 'old', repeat('x', CASE WHEN n <= 20 THEN 5000 ELSE 1 END) FROM generate_series(1, {rows}) n"
    ));
    rig.catch_up();
    rig.kafka.grow_topic(&rig.topic("public.orders"), PARTITIONS);
    rig
}

fn repartition(rig: &Rig, flags: &[&str]) -> Finished {
    rig.command("repartition", &[&["--topic", &rig.topic("public.orders"), "--yes"], flags].concat())
}

fn is_outside_home(record: &Record) -> bool {
    java_partition(record.key.as_ref().unwrap(), PARTITIONS) != record.partition
}

/// Asserts that compaction would leave one record for each row, in the partition that its key hashes to.
#[track_caller]
fn assert_keys_are_at_home(rig: &Rig) {
    let mut compacted = BTreeMap::new();
    for record in changes(rig, "orders") {
        compacted.insert((record.key.unwrap(), record.partition), record.value);
    }
    compacted.retain(|_, value| value.is_some());
    let mut ids = Vec::new();
    for (key, partition) in compacted.into_keys() {
        let home = java_partition(&key, PARTITIONS);
        let id = json(&Some(key))["id"].as_i64().unwrap();
        assert_eq!(partition, home, "{id}");
        ids.push(id);
    }
    ids.sort();
    assert_eq!(
        Vec::from_iter(ids.iter().map(i64::to_string)),
        rig.pg.column("SELECT id FROM orders ORDER BY id")
    );
}

#[test]
fn only_the_keys_that_change_their_partition_are_moved_and_no_delete_is_invented() {
    let rig = grown(40, &format!("{SECTION}\non_migration = 'ignore'"));
    repartition(&rig, &[]).succeeds().says(&[
        "Let the connector move",
        "JDBC sink",
        "public.orders as stale",
    ]);
    rig.pg.execute("DELETE FROM orders WHERE id <= 10; UPDATE orders SET state = 'new' WHERE id <= 20");
    rig.catch_up();
    assert_keys_are_at_home(&rig);
    assert_folds_to_table(&rig, "orders");

    let records = changes(&rig, "orders");
    let mut expected = Vec::new();
    for id in records[..40]
        .iter()
        .filter(|record| is_outside_home(record))
        .map(|record| json(&record.key)["id"].as_i64().unwrap())
    {
        expected.push(format!("-{id}"));
        expected.extend((id > 10).then(|| format!("r{id}")));
    }
    // The deleted keys come first, in no particular order.
    let mut found = outline(&rig, "orders").split_off(70);
    let deleted = expected.iter().position(|line| line.starts_with('r')).unwrap() - 1;
    found[..deleted].sort();
    expected[..deleted].sort();
    assert_eq!(found, expected);
    for (index, record) in records.iter().enumerate() {
        assert_eq!(record.header(MOVED).is_some(), index >= 70 && record.value.is_none());
    }
    assert!(!rig.command("status", &["--listen", "off"]).succeeds().stdout.contains("stale"));
}

#[test]
fn keys_are_moved_whole_under_load_and_kills() {
    let rig = grown(5000, SECTION);
    repartition(&rig, &[]).succeeds();
    let is_done = AtomicBool::new(false);
    let mut client = rig.pg.client();
    std::thread::scope(|scope| {
        // The keys from 19 to 30 change so often that no read of them is the latest.
        scope.spawn(|| {
            let began = Instant::now();
            while !is_done.load(Ordering::Relaxed) && began.elapsed().as_secs() < 120 {
                let write = "UPDATE orders SET state = random() WHERE id BETWEEN 19 AND 30; \
                    INSERT INTO orders VALUES (31 + random() * 4000, 'back') ON CONFLICT (id) DO UPDATE SET state = 'again'; \
                    DELETE FROM orders WHERE id = (SELECT (31 + random() * 4000)::int); SELECT pg_sleep(0.005)";
                client.batch_execute(write).unwrap();
            }
        });
        for step in ["after-comparison", "after-chunk:2", "after-events:2", "after-commit:3"] {
            rig.crash_at(step);
        }
        rig.catch_up();
        is_done.store(true, Ordering::Relaxed);
    });
    rig.catch_up();
    assert_keys_are_at_home(&rig);
    assert_folds_to_table(&rig, "orders");
    rig.command("verify", &[]).succeeds();
}

/// Without Kafka transactions, a crash can leave a move's tombstone without its row.
#[test]
fn a_move_that_was_interrupted_after_its_tombstone_is_completed() {
    let rig = grown(40, SECTION);
    repartition(&rig, &[]).succeeds();
    let topic = rig.topic("public.orders");
    let row = changes(&rig, "orders").into_iter().find(is_outside_home).unwrap();
    let headers = row.headers.iter().fold(OwnedHeaders::new(), |headers, (key, value)| {
        headers.insert(Header { key, value: Some(value) })
    });
    let tombstone = BaseRecord::<_, ()>::to(&topic).key(row.key.as_ref().unwrap()).partition(row.partition);
    let producer: BaseProducer = rig.kafka.config().create().unwrap();
    producer.send(tombstone.headers(headers)).unwrap();
    producer.flush(Duration::from_secs(60)).unwrap();
    rig.command("verify", &[]).exits(1).says(&["missing"]);
    rig.catch_up();
    rig.command("verify", &[]).succeeds();
}

#[test]
fn a_running_connector_moves_flat_rows_and_reports_no_outage() {
    let rig = grown(40, "[[table]]\ntable = 'orders'\nbackfill = false\nformat = 'flat'");
    let bridge = rig.start();
    repartition(&rig, &[]).succeeds();
    bridge.wait_for_log("has deleted 0 keys");
    let finished = bridge.terminate();
    assert!(!finished.stderr.contains("postgres-unavailable"), "{}", finished.stderr);
    rig.catch_up();
    assert_keys_are_at_home(&rig);
}

#[test]
fn keys_that_cannot_be_moved_are_left_only_on_purpose_and_a_later_resync_moves_them() {
    let mut rig = grown(40, SECTION);
    for (setting, why) in [
        ("position = false", "`position = false`"),
        ("operations = ['insert', 'update']", "publishes no deletes"),
        ("tombstones = false", "publishes no tombstones"),
    ] {
        rig.file.extra_sections = format!("{SECTION}\n{setting}");
        repartition(&rig, &[]).exits(1).says(&["would stay in their old partitions", why, "--leave-keys"]);
    }
    // This leaves the topic as a repartition by an older Outfall did.
    repartition(&rig, &["--leave-keys"]).succeeds().says(&["With --leave-keys", "spread over 7 partitions"]);
    rig.file.extra_sections = SECTION.into();
    rig.pg.execute("DELETE FROM orders WHERE id <= 10; UPDATE orders SET state = 'new' WHERE id <= 20");
    rig.catch_up();
    assert_eq!(changes(&rig, "orders").len(), 70);

    rig.command("resync", &["--table", "orders", "--yes"]).succeeds();
    rig.catch_up();
    assert_keys_are_at_home(&rig);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_key_that_is_not_provably_ours_gets_no_tombstone() {
    let mut rig = grown(40, &format!("{SECTION}\nposition = false"));
    rig.file.extra_sections = SECTION.into();
    rig.pg.execute("INSERT INTO orders SELECT generate_series(41, 60)");
    rig.catch_up();
    repartition(&rig, &[]).exits(1).says(&["nothing proves that this connector published"]);
    repartition(&rig, &["--leave-keys"]).succeeds();
    rig.catch_up().says(&["in their old partitions, because nothing proves"]);
    let mut records = rig.kafka.records(&rig.topic("public.orders"));
    records.retain(|record| record.value.is_none());
    assert!(!records.is_empty());
    assert!(records.iter().all(|record| json(&record.key)["id"].as_i64() > Some(40)));
}

#[test]
fn a_missing_permission_is_reported_before_the_repartition() {
    let mut rig = grown(40, SECTION);
    rig.pg.execute("CREATE ROLE bridge LOGIN REPLICATION PASSWORD 'secret'");
    rig.file.url = format!("postgres://bridge:secret@{}", rig.file.url.split_once('@').unwrap().1);
    repartition(&rig, &[]).exits(1).says(&["a permission is missing", "Nothing was changed"]);
}
