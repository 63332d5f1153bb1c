//! `outfall migrate`, against a running Debezium.

use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::rig::*;

struct Live<'a> {
    rig: Rig,
    connect: Hired<'a>,
}

impl<'a> Live<'a> {
    fn start(connect: &'a Connect, more: Value) -> Live<'a> {
        let rig = Rig::new();
        ["account", "order"].iter().for_each(|kind| rig.kafka.create_topic(&rig.topic(kind), 3, &[]));
        let hired = Hired(&connect.api, rig.name.clone());
        connect.api.add(&rig.name, &rig.debezium(more), &rig.pg, &rig.slot());
        Live { rig, connect: hired }
    }

    fn spawn(&self, words: &str, crash_at: &str) -> Bridge {
        let mut command = self.rig.outfall();
        command.current_dir(&self.rig.folder).arg("migrate").args(words.split(' '));
        command.args([
            "--connect",
            &self.connect.0.0,
            "--connector",
            &self.rig.name,
            "--brokers",
            &self.rig.file.brokers,
        ]);
        Bridge::spawn(command.envs((!crash_at.is_empty()).then_some(("OUTFALL_CRASH_AT", crash_at))))
    }

    fn migrate(&self, words: &str) -> Finished {
        self.spawn(words, "").finish()
    }

    fn file(&self) -> String {
        format!("{}/{}.toml", self.rig.folder.display(), self.rig.name)
    }

    fn run_outfall(&self) -> Bridge {
        let (bridge, _) = self.rig.worker(&[&self.file()]);
        bridge.wait_for_state("streaming");
        bridge
    }

    /// Debezium writes no routing key.
    fn wait_for_exactly_once(&self) {
        self.rig.pg.execute("UPDATE ledger SET routing_key = NULL");
        self.rig.wait_for_exactly_once();
    }
}

fn there_and_back(live: &Live<'_>, rounds: usize) {
    let writers = Writers::racing(&live.rig);
    for round in 0..rounds {
        writers.wait_for_more(500);
        if round % 2 == 1 {
            for step in ["after-debezium-stop", "after-events", "after-commit"] {
                live.spawn("cutover --yes", step).finish().was_killed();
            }
        }
        live.migrate("cutover --yes").succeeds();
        let bridge = live.run_outfall();
        live.migrate("cutover --yes").succeeds().says(&["Outfall has the slot already"]);
        wait_for("Outfall to publish", || bridge.published() > 500);
        if round % 2 == 1 {
            // Without transactions, it has published beyond its checkpoint now and then.
            drop(bridge);
            for step in ["after-events", "after-handing-back", "after-debezium-offset"] {
                live.spawn("rollback --yes", step).finish().was_killed();
            }
            live.migrate("rollback --yes").succeeds();
        } else {
            live.migrate("rollback --yes").succeeds();
            wait_for("Outfall to give way", || bridge.is_in_state("failed") || bridge.is_in_state("standby"));
        }
        live.connect.0.wait_for_stream(&live.rig.name, &live.rig.pg, &live.rig.slot());
    }
    writers.wait_for_more(200);
    drop(writers);
    live.wait_for_exactly_once();
}

#[test]
fn cutover_and_rollback_under_writes_and_kills_lose_and_repeat_nothing() {
    there_and_back(&Live::start(Connect::shared(), json!({})), 2);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn many_cutovers_and_rollbacks_lose_and_repeat_nothing_in_either_mode() {
    there_and_back(&Live::start(Connect::shared(), json!({ "producer.override.linger.ms": 200 })), 8);
    let connect = Connect::start(Kafka::shared(), JSON_CONVERTER, "exactly.once.source.support=enabled");
    there_and_back(&Live::start(&connect, json!({ "exactly.once.support": "required" })), 4);
}

#[test]
fn what_was_published_beyond_the_offset_is_found_and_its_holes_are_filled() {
    let live = Live::start(Connect::shared(), json!({}));
    let rig = &live.rig;
    rig.insert(5);
    rig.wait_for_records(5);
    live.connect.0.order(&rig.name, "stop");
    live.connect.0.wait_for_state(&rig.name, "STOPPED");
    // As when a worker dies: one partition has its records, and the others do not.
    (0..3).for_each(|_| rig.insert(7));
    let producer: BaseProducer = rig.kafka.config().create().unwrap();
    let mut count = 0;
    for row in rig.pg.client().query("SELECT id::text, aggregateid, payload::text FROM outbox WHERE id BETWEEN 6 AND 19 ORDER BY outbox.id", &[]).unwrap() {
        let [id, key, payload] = [0, 1, 2].map(|at| row.get::<_, String>(at));
        if java_partition(key.as_bytes(), 3) == 1 {
            let (topic, headers) = (rig.topic("account"), OwnedHeaders::new().insert(Header { key: "id", value: Some(&id) }));
            producer.send(BaseRecord::to(&topic).partition(1).key(&key).payload(&payload).headers(headers)).unwrap();
            count += 1;
        }
    }
    producer.flush(Duration::from_secs(30)).unwrap();
    live.spawn("cutover --yes", "after-events").finish().was_killed();
    let holes = rig.records().len() - 5 - count;
    let outcome = &live.migrate("cutover --yes --json").succeeds().json()["outcome"];
    assert!(count > 0 && holes > 0 && outcome["published"] == 0, "{count} {holes} {outcome}");
    rig.with_brokers(&["run", &live.file(), "--until-caught-up"]).succeeds();
    rig.assert_exactly_once();
    // Outfall, in its turn, is killed between its events and their checkpoint.
    rig.insert(30);
    Bridge::spawn(rig.outfall().args(["run", &live.file()]).env("OUTFALL_CRASH_AT", "after-events"))
        .finish()
        .was_killed();
    live.migrate("rollback --yes").succeeds();
    rig.insert(3);
    live.wait_for_exactly_once();
}

#[test]
fn plan_and_shadow_show_what_differs_and_a_slot_that_would_be_dropped_is_caught() {
    let live = Live::start(
        Connect::shared(),
        json!({
            "key.converter": null, "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false, "~table.expand.json.payload": true,
            "slot.drop.on.stop": true, "database.password": MARKER,
        }),
    );
    let rig = &live.rig;
    live.migrate("plan").exits(2).says(&["Give --key-converter"]);
    live.migrate("plan --key-converter json").succeeds().says(&["key_format = \"json\""]);
    rig.insert(5);
    rig.wait_for_records(5);
    live.migrate("plan").succeeds().says(&[
        "key_format = \"json-with-schema\"",
        "${env:DB_PASSWORD}",
        "digits that Debezium rounds",
        "A cutover is refused",
    ]);

    let shadow = |sql: &str, events: usize| {
        let shadow = live.spawn(&format!("shadow --json --events {events}"), "");
        shadow.wait_for_log("comparing");
        rig.pg.execute(sql);
        shadow.finish()
    };
    let report = shadow("INSERT INTO outbox (aggregatetype, aggregateid, payload) SELECT 'new', n, '{\"sum\": 1.50}' FROM generate_series(1, 50) n", 50).succeeds().json();
    assert_eq!(report, json!({ "compared": 50, "equal": 50, "differences": {} }));
    let report =
        shadow("INSERT INTO outbox (payload) VALUES ('{\"sum\": 0.1234567890123456789}'), ('{}')", 2)
            .exits(1)
            .json();
    assert_eq!(
        report,
        json!({ "compared": 2, "equal": 1, "differences": { "value": { "count": 1, "ids": ["56"] } } })
    );
    wait_for("the shadow's slot to go", || rig.slot_count() == 1);

    live.migrate("cutover --yes").exits(1).says(&["slot.drop.on.stop=true"]);
    live.connect.0.wait_for_state(&rig.name, "RUNNING");
    assert_eq!((rig.records().len(), rig.slot_figure("active")), (7, "true".into()));
}

#[test]
fn the_changes_of_an_ordinary_table_go_there_and_back_once() {
    let more = json!({ "transforms": null, "~type": null, "~route.topic.replacement": null, "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false });
    let live = Live::start(Connect::shared(), more);
    let (rig, topic) = (&live.rig, live.rig.topic("public.outbox"));
    let writers = Writers::racing(rig);
    writers.wait_for_more(300);
    live.migrate("cutover --yes").succeeds().says(&["Ordinary tables go on from the offset"]);
    let bridge = live.run_outfall();
    wait_for("Outfall to publish", || bridge.published() > 300);
    bridge.terminate().succeeds();
    live.migrate("rollback --yes").succeeds();
    live.connect.0.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
    writers.wait_for_more(200);
    drop(writers);
    rig.insert(1);
    let (expected, mut ids) = (rig.pg.column("SELECT id FROM ledger ORDER BY id"), Vec::new());
    wait_for("the last insert", || {
        let values = rig.kafka.visible_records(&topic).into_iter().filter_map(|record| record.value);
        let envelopes = values.map(|value| serde_json::from_slice::<Value>(&value).unwrap());
        ids = envelopes.filter(|it| it["op"] == "c").map(|it| it["after"]["id"].as_i64().unwrap()).collect();
        ids.sort();
        ids.len() >= expected.len()
    });
    assert_eq!(Vec::from_iter(ids.iter().map(i64::to_string)), expected);
}
