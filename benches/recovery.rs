//! Measures how long publishing is interrupted by a restart, or by a takeover after a crash.

use std::time::Instant;

use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::backlog::{self, TIMEOUT, receive};
use crate::report::Report;
use crate::rig::Rig;

const INSERT: &str = "INSERT INTO outbox DEFAULT VALUES";

/// Creates the outbox's topic with one partition, and returns a consumer of it.
fn create_topic_and_consumer(rig: &Rig) -> BaseConsumer {
    let topics = [rig.topic("account")];
    rig.kafka.create_topics(&topics, 1);
    backlog::follower(rig.kafka, &topics, 1, false)
}

/// Starts a worker ten times, and returns the longest time until the consumer received a waiting event.
fn slowest_restart_seconds(rig: &Rig, consumer: &BaseConsumer) -> f64 {
    let mut slowest = 0f64;
    for _ in 0..10 {
        rig.pg.execute(INSERT);
        let began = Instant::now();
        let bridge = rig.spawn();
        receive(consumer);
        slowest = slowest.max(began.elapsed().as_secs_f64());
        bridge.terminate();
    }
    slowest
}

/// Measures the time from starting a worker until a consumer receives the first event.
pub fn restart(report: &mut Report) {
    let rig = backlog::rig();
    let consumer = create_topic_and_consumer(&rig);
    rig.catch_up();
    rig.pg.execute(INSERT);
    rig.catch_up();
    receive(&consumer);
    let seconds = slowest_restart_seconds(&rig, &consumer);
    report.at_most("Seconds to the first event after a restart, slowest of 10", seconds, 1.0);
    add_a_million_checkpoints(&rig);
    let seconds = slowest_restart_seconds(&rig, &consumer);
    report.at_most(
        "Seconds to the first event after a restart with 1M checkpoints, slowest of 10",
        seconds,
        1.0,
    );
    backlog::assert_complete(&rig);
}

/// Turns compaction off, and appends copies of the latest checkpoint. A million real commits would take hours.
fn add_a_million_checkpoints(rig: &Rig) {
    let topic = rig.checkpoint_topic();
    rig.kafka.set_topic_config(&topic, "cleanup.policy", "delete");
    let last = rig.kafka.records(&topic).pop().unwrap().value.unwrap();
    let producer: BaseProducer =
        rig.kafka.config().set("transactional.id", "filler").set("compression.type", "lz4").create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    for _ in 0..100 {
        producer.begin_transaction().unwrap();
        for _ in 0..10_000 {
            producer.send(BaseRecord::to(&topic).key("checkpoint").payload(&last)).unwrap();
        }
        producer.commit_transaction(TIMEOUT).unwrap();
    }
}

/// Measures the time from `kill -9` of the active worker until a consumer receives an event from the standby worker.
pub fn takeover(report: &mut Report) {
    let rig = backlog::rig();
    let consumer = create_topic_and_consumer(&rig);
    let mut active = rig.start();
    let mut client = rig.pg.client();
    let mut slowest = 0f64;
    client.batch_execute(INSERT).unwrap();
    receive(&consumer);
    for _ in 0..10 {
        let standby = rig.spawn();
        standby.wait_for_state("standby");
        let began = Instant::now();
        // This drops the active worker, which kills it.
        active = standby;
        client.batch_execute(INSERT).unwrap();
        receive(&consumer);
        slowest = slowest.max(began.elapsed().as_secs_f64());
    }
    drop(active);
    backlog::assert_complete(&rig);
    report.at_most("Seconds to the first event from a standby worker, slowest of 10", slowest, 1.0);
}
