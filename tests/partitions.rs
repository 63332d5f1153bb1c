//! Adding partitions to a topic without breaking the order of a key, and finding hot keys.

use std::collections::HashMap;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::rig::*;

/// A consumer group that always handles the higher partitions first, and counts the records that it gets out of
/// order. Kafka allows such a consumer, because it keeps no order between partitions.
struct Handler<'a> {
    rig: &'a Rig,
    group: BaseConsumer,
    /// The number of records handled in each partition.
    handled: HashMap<i32, usize>,
    /// The round of the record that was handled last, for each key.
    last_round: HashMap<Vec<u8>, u64>,
    out_of_order: usize,
}

impl Handler<'_> {
    fn new<'a>(rig: &'a Rig, name: &str) -> Handler<'a> {
        let group = rig.kafka.config().set("group.id", rig.topic(name)).create().unwrap();
        Handler { rig, group, handled: HashMap::new(), last_round: HashMap::new(), out_of_order: 0 }
    }

    fn handle_all(&mut self) {
        self.handle_up_to(u64::MAX);
    }

    /// Handles the new records of all rounds up to `max_round`, and commits the group's offsets.
    fn handle_up_to(&mut self, max_round: u64) {
        let topic = self.rig.topic("account");
        let mut offsets = TopicPartitionList::new();
        let mut records = self.rig.records();
        records.retain(|record| round_of(record) <= max_round);
        for partition_records in records.chunk_by(|a, b| a.partition == b.partition).rev() {
            let last = partition_records.last().unwrap();
            let already_handled = self.handled.insert(last.partition, partition_records.len()).unwrap_or(0);
            for record in &partition_records[already_handled..] {
                let round = round_of(record);
                let previous_round = self.last_round.insert(record.key.clone().unwrap(), round);
                if previous_round > Some(round) {
                    self.out_of_order += 1;
                }
            }
            offsets.add_partition_offset(&topic, last.partition, Offset::Offset(last.offset + 1)).unwrap();
        }
        wait_for("the offsets to be committed", || self.group.commit(&offsets, CommitMode::Sync).is_ok());
    }
}

fn round_of(record: &Record) -> u64 {
    record.text().parse().unwrap()
}

/// Writes one event for each of 50 keys. The payload is the number of the round.
fn write_round(rig: &Rig, round: u32) {
    rig.pg.execute(&format!(
        "INSERT INTO outbox (aggregateid, payload) SELECT 'k' || n, '{round}' FROM generate_series(1, 50) n"
    ));
}

/// This is the control for the next test. It shows that `Handler` notices when keys move to other partitions.
#[test]
fn adding_partitions_under_a_plain_producer_breaks_the_order_of_entities() {
    let rig = Rig::new();
    let topic = rig.topic("account");
    let mut handler = Handler::new(&rig, "group");
    rig.kafka.create_topic(&topic, 3, &[]);
    for round in ["1", "2"] {
        let producer: BaseProducer = rig.kafka.config().set("partitioner", "murmur2").create().unwrap();
        for n in 1..=50 {
            producer.send(BaseRecord::to(&topic).key(&format!("k{n}")).payload(round)).unwrap();
        }
        producer.flush(Duration::from_secs(60)).unwrap();
        if round == "1" {
            rig.kafka.grow_topic(&topic, 7);
        }
    }
    handler.handle_all();
    assert!(handler.out_of_order > 10);
}

#[test]
fn adding_partitions_with_repartition_keeps_every_entity_in_order() {
    let rig = Rig::new();
    let topic = rig.topic("account");
    let bridge = rig.start();
    let mut handler = Handler::new(&rig, "group");
    let publish = |round: u32| {
        write_round(&rig, round);
        wait_for("the round", || bridge.published() == 50 * u64::from(round));
    };
    rig.command("repartition", &["--topic", &topic, "--yes"]).exits(1).says(&["has never written to"]);
    publish(1);
    handler.handle_all();
    rig.command("repartition", &["--topic", &topic, "--yes"]).succeeds().says(&["Add partitions first"]);
    publish(2);
    rig.kafka.grow_topic(&topic, 7);
    publish(3);
    rig.command("status", &[]).says(&["3 of 7 partitions in use", "`outfall repartition`"]);
    let group = format!("\"{}\"", rig.topic("group"));
    rig.command("repartition", &["--topic", &topic, "--timeout", "1s", "--yes"])
        .exits(1)
        .says(&["have not read the topic", &group]);

    let repartition =
        Bridge::spawn(outfall().args(["repartition", &rig.connector_path(), "--topic", &topic, "--yes"]));
    repartition.wait_for_log(&format!("waiting for the consumer groups {group}"));
    // The command first waits for the groups while the connector runs, then pauses the connector and waits again.
    // Round 4 is published after the first wait began, so only the second wait covers it.
    publish(4);
    handler.handle_up_to(3);
    bridge.wait_for_state("standby");
    write_round(&rig, 5);
    handler.handle_all();
    repartition.finish().succeeds().says(&["spread over 7 partitions"]);
    wait_for("the last round", || bridge.published() == 250);
    handler.handle_all();
    assert_eq!(handler.out_of_order, 0);
    assert_eq!(handler.handled.values().sum::<usize>(), 250);
    for record in rig.records() {
        let partitions = if record.text() == "5" { 7 } else { 3 };
        assert_eq!(record.partition, java_partition(record.key.as_ref().unwrap(), partitions));
    }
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
    // The `classic` group has a member but commits nothing. The `consumer` group commits one record.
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
    let classic = rig.topic("classic");
    let modern = rig.topic("consumer");
    let flags = ["--topic", &topic, "--timeout", "0s", "--yes"];
    rig.command("repartition", &flags).exits(1).says(&[&format!("to its end: \"{classic}\", \"{modern}\"")]);
    let ignore_both = ["--ignore-group", &classic, "--ignore-group", &modern];
    rig.command("repartition", &[&flags[..], &ignore_both].concat()).succeeds();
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
fn a_key_with_three_events_in_ten_is_reported_as_hot() {
    let rig = Rig::new();
    // Without the ledger and the index, the large insert is faster.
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
    let report = rig.command("status", &["--listen", &bridge.listen, "--json"]).json();
    let share = report[0]["worker"]["hot_keys"][0]["share"].as_f64().unwrap();
    assert!((0.29..=0.301).contains(&share), "{share}");
    // The busiest of the three partitions has the hot key's 30% and a third of the other 70%: 1.6 times the mean.
    let skew = bridge.metric("outfall_partition_skew", &rig.topic("account")).unwrap();
    assert!((1.55..1.65).contains(&skew), "{skew}");
}
