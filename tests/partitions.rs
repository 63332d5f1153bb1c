//! More partitions, and keys that are hot.

use std::collections::HashMap;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::rig::*;

/// A consumer group whose workers on the higher partitions happen to be the quicker. Kafka allows
/// that, as it orders nothing between partitions.
struct Handler<'a> {
    rig: &'a Rig,
    group: BaseConsumer,
    handled: HashMap<i32, usize>,
    last: HashMap<Vec<u8>, u64>,
    out_of_order: usize,
}

impl Handler<'_> {
    fn new<'a>(rig: &'a Rig, name: &str) -> Handler<'a> {
        let group = rig.kafka.config().set("group.id", rig.topic(name)).create().unwrap();
        Handler { rig, group, handled: HashMap::new(), last: HashMap::new(), out_of_order: 0 }
    }

    fn work(&mut self) {
        self.work_up_to(u64::MAX);
    }

    /// Handles the records of these rounds, and commits the offset after each partition's last one.
    fn work_up_to(&mut self, round: u64) {
        let (topic, mut offsets) = (self.rig.topic("account"), TopicPartitionList::new());
        let all: Vec<_> = self
            .rig
            .records()
            .into_iter()
            .filter(|record| record.text().parse::<u64>().unwrap() <= round)
            .collect();
        for records in all.chunk_by(|a, b| a.partition == b.partition).rev() {
            let last = records.last().unwrap();
            for record in &records[self.handled.insert(last.partition, records.len()).unwrap_or(0)..] {
                let number = record.text().parse().unwrap();
                self.out_of_order +=
                    usize::from(self.last.insert(record.key.clone().unwrap(), number) > Some(number));
            }
            offsets.add_partition_offset(&topic, last.partition, Offset::Offset(last.offset + 1)).unwrap();
        }
        wait_for("the offsets to be committed", || self.group.commit(&offsets, CommitMode::Sync).is_ok());
    }
}

fn write_round(rig: &Rig, round: u32) {
    rig.pg.execute(&format!(
        "INSERT INTO outbox (aggregateid, payload) SELECT 'k' || n, '{round}' FROM generate_series(1, 50) n"
    ));
}

#[test]
fn under_a_plain_producer_a_growing_topic_breaks_an_entitys_order() {
    let rig = Rig::new();
    let (topic, mut handler) = (rig.topic("account"), Handler::new(&rig, "group"));
    rig.kafka.create_topic(&topic, 3, &[]);
    for round in ["1", "2"] {
        let producer: BaseProducer = rig.kafka.config().set("partitioner", "murmur2").create().unwrap();
        (1..=50).for_each(|n| {
            producer.send(BaseRecord::to(&topic).key(&format!("k{n}")).payload(round)).unwrap()
        });
        producer.flush(Duration::from_secs(60)).unwrap();
        if round == "1" {
            rig.kafka.grow_topic(&topic, 7);
        }
    }
    handler.work();
    assert!(handler.out_of_order > 10);
}

#[test]
fn through_repartition_the_same_growth_keeps_every_entity_in_order() {
    let rig = Rig::new();
    let (topic, bridge, mut handler) = (rig.topic("account"), rig.start(), Handler::new(&rig, "group"));
    let publish = |round: u32| {
        write_round(&rig, round);
        wait_for("the round", || bridge.published() == 50 * u64::from(round));
    };
    rig.command("repartition", &["--topic", &topic, "--yes"]).exits(1).says(&["has never written to"]);
    publish(1);
    handler.work();
    rig.command("repartition", &["--topic", &topic, "--yes"]).succeeds().says(&["Add partitions first"]);
    publish(2);
    rig.kafka.grow_topic(&topic, 7);
    publish(3);
    rig.command("status", &[]).says(&["3 of 7 partitions in use", "`outfall repartition`"]);
    let group = format!("\"{}\"", rig.topic("group"));
    rig.command("repartition", &["--topic", &topic, "--timeout", "1s", "--yes"])
        .exits(1)
        .says(&["have not read the topic", &group]);

    let switch = Bridge::spawn(outfall().args(["repartition", &rig.path(), "--topic", &topic, "--yes"]));
    switch.wait_for_log(&format!("waiting for the consumer groups {group}"));
    // This round comes after the first wait began, so only the pause can wait for it.
    publish(4);
    handler.work_up_to(3);
    bridge.wait_for_state("standby");
    write_round(&rig, 5);
    handler.work();
    switch.finish().succeeds().says(&["spread over 7 partitions"]);
    wait_for("the last round", || bridge.published() == 250);
    handler.work();
    assert_eq!((handler.out_of_order, handler.handled.values().sum::<usize>()), (0, 250));
    let placed = |record: &Record| {
        java_partition(record.key.as_ref().unwrap(), if record.text() == "5" { 7 } else { 3 })
            == record.partition
    };
    assert!(rig.records().iter().all(placed));
    rig.command("verify", &[]).succeeds();
}

#[test]
fn groups_of_both_protocols_are_waited_for_unless_they_are_ignored() {
    let rig = Rig::new();
    let topic = rig.topic("account");
    rig.catch_up();
    write_round(&rig, 1);
    rig.catch_up();
    rig.kafka.grow_topic(&topic, 4);
    // The first has joined and committed nothing. The second has committed one record.
    let members = ["classic", "consumer"].map(|protocol| {
        let mut config = rig.kafka.config();
        config
            .set("group.id", rig.topic(protocol))
            .set("group.protocol", protocol)
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "earliest");
        let member: BaseConsumer = config.create().unwrap();
        member.subscribe(&[&topic]).unwrap();
        wait_for("a record", || match member.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => {
                message.key().is_some()
                    && (protocol == "classic" || member.commit_message(&message, CommitMode::Sync).is_ok())
            }
            _ => false,
        });
        member
    });
    let (classic, modern) = (rig.topic("classic"), rig.topic("consumer"));
    let flags = ["--topic", &topic, "--timeout", "0s", "--yes"];
    rig.command("repartition", &flags).exits(1).says(&[&format!("to its end: \"{classic}\", \"{modern}\"")]);
    rig.command(
        "repartition",
        &[&flags[..], &["--ignore-group", &classic, "--ignore-group", &modern]].concat(),
    )
    .succeeds();
    drop(members);
}

#[test]
fn a_lost_checkpoint_does_not_move_keys_on_a_grown_topic() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(20);
    rig.catch_up();
    rig.kafka.grow_topic(&rig.topic("account"), 7);
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.recover("--adopt-slot");
    rig.insert(20);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_key_with_three_events_in_ten_is_named_among_many() {
    let rig = Rig::new();
    rig.pg.execute("DROP TRIGGER note ON outbox; ALTER TABLE outbox DROP CONSTRAINT outbox_pkey");
    let bridge = rig.start();
    let rows = sized(143_000, 1_430_000);
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid) SELECT CASE WHEN n % 10 < 3 THEN 'whale' ELSE n::text END FROM generate_series(1, {rows}) n"));
    wait_for("every event", || bridge.published() == rows);
    let status = rig.command("status", &["--listen", &bridge.listen]).succeeds().says(&[
        "hot key      \"whale\"",
        "% of recent events",
        "skew 1.60",
    ]);
    assert_eq!(status.stdout.matches("hot key").count(), 1);
    let share = rig.command("status", &["--listen", &bridge.listen, "--json"]).json()[0]["worker"]["hot_keys"][0]["share"].as_f64().unwrap();
    assert!((0.29..=0.301).contains(&share), "{share}");
    assert!((1.55..1.65).contains(&bridge.metric("outfall_partition_skew", &rig.topic("account")).unwrap()));
}
