//! Faults that stop a command, and not a connector.

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::json;

use super::*;
use crate::debezium::migration::Migration;

#[test]
fn consumers_behind() {
    let rig = Rig::new().with_backlog();
    let topic = rig.topic("account");
    let group = rig.topic("retired");
    let consumer: BaseConsumer = rig.kafka.config().set("group.id", &group).create().unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_offset(&topic, 0, Offset::Offset(0)).unwrap();
    wait_for("the offset to be committed", || consumer.commit(&offsets, CommitMode::Sync).is_ok());
    rig.catch_up();
    rig.kafka.grow_topic(&topic, 5);
    let flags = ["--topic", &topic, "--timeout", "0s", "--yes"];
    rig.command("repartition", &flags).exits(1).says(&["[consumers-behind]", &group, "pass --ignore-group"]);
    rig.command("repartition", &[&flags[..], &["--ignore-group", &group]].concat()).succeeds();
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn route_map_unavailable_and_then_claim_and_not_found() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let holder = map.create("pr-1", "k7");
    map.kill();
    map.sandbox("list").exits(1).says(&["[route-map-unavailable]", "that the server is running"]);
    map.start_replicas();

    let create = format!("create pr-2 --topic {} --key k7", map.topic);
    map.sandbox(&create).exits(1).says(&["[claim]", &holder, "Release that sandbox"]);
    let not_found = map.sandbox("release pr1").exits(1).says(&["[not-found]"]).output();
    let list = quoted_in(&not_found, "outfall sandbox ").replace("outfall sandbox ", "");
    map.sandbox(&list).succeeds().says(&["pr-1"]);
    map.sandbox(&format!("release {holder}")).succeeds();
    map.sandbox(&create).succeeds();
}

#[test]
fn connect_and_then_handed_back() {
    let migration = Migration::start(Connect::shared(), json!({}));
    let Migration { rig, connect, .. } = &migration;
    rig.insert(5);
    migration.wait_for_exactly_once();
    let wrong_url = format!("http://127.0.0.1:{}", free_port());
    let mut cutover = rig.outfall();
    cutover.args(["migrate", "cutover", "--yes", "--connect", &wrong_url, "--connector", &rig.name]);
    Bridge::spawn(cutover.args(["--brokers", &rig.file.brokers]))
        .finish()
        .exits(1)
        .says(&["[connect]", "--connect"]);
    migration.migrate("cutover --yes").succeeds();
    let run = || Bridge::spawn(rig.outfall().args(["run", &migration.file(), "--until-caught-up"])).finish();
    run().succeeds();

    migration.migrate("rollback --yes").succeeds();
    connect.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
    rig.insert(5);
    migration.wait_for_exactly_once();
    // While Debezium holds the slot, a worker would only wait as a standby.
    connect.apply_action(&rig.name, "stop");
    rig.wait_for_free_slot();
    let handed_back = run().exits(1).says(&["code=\"handed-back\""]).output();
    let cutover = quoted_in(&handed_back, "outfall migrate cutover").replace("outfall migrate ", "");
    migration.migrate(&format!("{cutover} --yes")).succeeds();
    rig.insert(5);
    run().succeeds();
    migration.wait_for_exactly_once();
}
