//! How long events stay late after a restart or a crash.

use std::time::Instant;

use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::backlog::{self, TIMEOUT, receive};
use crate::report::Report;
use crate::rig::Rig;

const INSERT: &str = "INSERT INTO outbox DEFAULT VALUES";

fn follower(rig: &Rig) -> BaseConsumer {
    let topics = [rig.topic("account")];
    rig.kafka.create_topics(&topics, 1);
    backlog::follower(rig.kafka, &topics, 1, false)
}

/// From the start of the process to a consumer's receipt of the first event.
pub fn restart(report: &mut Report) {
    let rig = backlog::rig();
    let consumer = follower(&rig);
    rig.catch_up();
    let slowest = || {
        let once = |_| {
            rig.pg.execute(INSERT);
            let (began, bridge) = (Instant::now(), rig.spawn());
            receive(&consumer);
            let time = began.elapsed().as_secs_f64();
            bridge.terminate();
            time
        };
        (0..10).map(once).fold(0.0, f64::max)
    };
    rig.pg.execute(INSERT);
    rig.catch_up();
    receive(&consumer);
    report.at_most("Seconds to the first event after a restart, slowest of 10", slowest(), 1.0);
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
    report.at_most("The same behind 1M checkpoints", slowest(), 1.0);
    backlog::assert_complete(&rig);
}

/// From `kill -9` of the publishing instance to a consumer's receipt of the standby's first event.
pub fn takeover(report: &mut Report) {
    let rig = backlog::rig();
    let (consumer, mut active, mut client, mut slowest) =
        (follower(&rig), rig.start(), rig.pg.client(), 0f64);
    client.batch_execute(INSERT).unwrap();
    receive(&consumer);
    for _ in 0..10 {
        let standby = rig.spawn();
        standby.wait_for_state("standby");
        let began = Instant::now();
        active = standby;
        client.batch_execute(INSERT).unwrap();
        receive(&consumer);
        slowest = slowest.max(began.elapsed().as_secs_f64());
    }
    drop(active);
    backlog::assert_complete(&rig);
    report.at_most("Seconds to a standby's first event, slowest of 10", slowest, 1.0);
}
