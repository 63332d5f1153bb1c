//! `outfall migrate` moves a connector from a running Debezium to Outfall, and back.

use std::process::Command;
use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use super::apicurio::{AS_CONFLUENT, avro};
use crate::rig::*;

/// A rig whose outbox is being published by a real Debezium connector.
pub struct Migration<'a> {
    pub rig: Rig,
    pub connect: &'a RestClient,
    _delete_on_drop: DeleteOnDrop<'a>,
}

impl<'a> Migration<'a> {
    /// Returns once Debezium is streaming. `options` are added to those of `Rig::debezium`.
    pub fn start(connect: &'a Connect, options: Value) -> Migration<'a> {
        let rig = Rig::new();
        for kind in ["account", "order"] {
            rig.kafka.create_topic(&rig.topic(kind), 3, &[]);
        }
        let _delete_on_drop = DeleteOnDrop(&connect.api, rig.name.clone());
        connect.api.add(&rig.name, &rig.debezium_config(options), &rig.pg, &rig.slot());
        Migration { rig, connect: &connect.api, _delete_on_drop }
    }

    /// Builds the command `outfall migrate WORDS...` for this connector.
    fn command(&self, words: &str) -> Command {
        let mut command = self.rig.outfall();
        command.current_dir(&self.rig.folder).arg("migrate").args(words.split(' '));
        command.args(["--connect", &self.connect.0]);
        command.args(["--connector", &self.rig.name]);
        command.args(["--brokers", &self.rig.file.brokers]);
        command
    }

    pub fn migrate(&self, words: &str) -> Finished {
        Bridge::spawn(&mut self.command(words)).finish()
    }

    /// Runs `outfall migrate WORDS...` until it kills itself at the crash point `step`.
    #[track_caller]
    fn crash_at(&self, words: &str, step: &str) {
        Bridge::spawn(self.command(words).env("OUTFALL_CRASH_AT", step)).finish().was_killed();
    }

    /// Runs `sql` while `migrate shadow` waits to compare that many events.
    fn shadow(&self, words: &str, sql: &str, events: usize) -> Finished {
        let shadow =
            Bridge::spawn(&mut self.command(format!("shadow --json --events {events} {words}").trim()));
        shadow.wait_for_log("comparing");
        self.rig.pg.execute(sql);
        shadow.finish()
    }

    /// The path of the connector file that a cutover writes.
    pub fn file(&self) -> String {
        format!("{}/{}.toml", self.rig.folder.display(), self.rig.name)
    }

    fn run_outfall(&self) -> Bridge {
        let (bridge, _) = self.rig.start_worker(&[&self.file()]);
        bridge.wait_for_state("streaming");
        bridge
    }

    /// Waits until every row is published once. Debezium writes no routing key, so none is expected.
    pub fn wait_for_exactly_once(&self) {
        self.rig.pg.execute("UPDATE ledger SET routing_key = NULL");
        self.rig.wait_for_exactly_once();
    }
}

/// Migrates to Outfall and back `rounds` times under concurrent writes. Every second round has crashes.
fn cut_over_and_roll_back(migration: &Migration<'_>, rounds: usize) {
    let writers = Writers::racing(&migration.rig);
    for round in 0..rounds {
        let with_crashes = round % 2 == 1;
        writers.wait_for_more(500);
        if with_crashes {
            for step in ["after-debezium-stop", "after-events", "after-commit"] {
                migration.crash_at("cutover --yes", step);
            }
        }
        migration.migrate("cutover --yes").succeeds();
        let bridge = migration.run_outfall();
        migration.migrate("cutover --yes").succeeds().says(&["Outfall has the slot already"]);
        wait_for("Outfall to publish", || bridge.published() > 500);
        if with_crashes {
            // Without Kafka transactions, the killed worker may have published beyond its checkpoint.
            drop(bridge);
            for step in ["after-events", "after-handing-back", "after-debezium-offset"] {
                migration.crash_at("rollback --yes", step);
            }
            migration.migrate("rollback --yes").succeeds();
        } else {
            migration.migrate("rollback --yes").succeeds();
            wait_for("Outfall to release the slot", || {
                bridge.is_in_state("failed") || bridge.is_in_state("standby")
            });
        }
        migration.connect.wait_for_stream(&migration.rig.name, &migration.rig.pg, &migration.rig.slot());
    }
    writers.wait_for_more(200);
    drop(writers);
    migration.wait_for_exactly_once();
}

#[test]
fn cutover_and_rollback_under_writes_and_kills_lose_and_repeat_nothing() {
    cut_over_and_roll_back(&Migration::start(Connect::shared(), json!({})), 2);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn many_cutovers_and_rollbacks_lose_and_repeat_nothing_in_either_mode() {
    cut_over_and_roll_back(
        &Migration::start(Connect::shared(), json!({ "producer.override.linger.ms": 200 })),
        8,
    );
    let connect = Connect::start(Kafka::shared(), JSON_CONVERTER, "exactly.once.source.support=enabled");
    cut_over_and_roll_back(&Migration::start(&connect, json!({ "exactly.once.support": "required" })), 4);
}

#[test]
fn records_published_beyond_the_offset_are_not_repeated_and_missing_ones_are_added() {
    let migration = Migration::start(Connect::shared(), json!({}));
    let rig = &migration.rig;
    rig.insert(5);
    rig.wait_for_records(5);
    migration.connect.apply_action(&rig.name, "stop");
    migration.connect.wait_for_state(&rig.name, "STOPPED");
    // Simulate a Debezium worker that died beyond its stored offset. Of rows 6 to 19, partition 1 has its
    // records, and the other partitions do not.
    for _ in 0..3 {
        rig.insert(7);
    }
    let producer: BaseProducer = rig.kafka.config().create().unwrap();
    let topic = rig.topic("account");
    let sql = "SELECT id::text, aggregateid, payload::text FROM outbox WHERE id BETWEEN 6 AND 19 ORDER BY outbox.id";
    let mut already_published = 0;
    for row in rig.pg.client().query(sql, &[]).unwrap() {
        let [id, key, payload] = [0, 1, 2].map(|column| row.get::<_, String>(column));
        if java_partition(key.as_bytes(), 3) == 1 {
            let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(&id) });
            let record = BaseRecord::to(&topic).partition(1).key(&key).payload(&payload).headers(headers);
            producer.send(record).unwrap();
            already_published += 1;
        }
    }
    producer.flush(Duration::from_secs(30)).unwrap();
    // This cutover publishes the missing records and is killed, so the next one has nothing left to publish.
    migration.crash_at("cutover --yes", "after-events");
    let added_by_cutover = rig.records().len() - 5 - already_published;
    let outcome = &migration.migrate("cutover --yes --json").succeeds().json()["outcome"];
    assert!(already_published > 0);
    assert!(added_by_cutover > 0);
    assert_eq!(outcome["published"], 0, "{outcome}");
    rig.run_with_brokers(&["run", &migration.file(), "--until-caught-up"]).succeeds();
    rig.assert_exactly_once();

    // The same in the other direction: Outfall is killed after its events and before their checkpoint.
    rig.insert(30);
    Bridge::spawn(rig.outfall().args(["run", &migration.file()]).env("OUTFALL_CRASH_AT", "after-events"))
        .finish()
        .was_killed();
    migration.migrate("rollback --yes").succeeds();
    rig.insert(3);
    migration.wait_for_exactly_once();
}

#[test]
fn plan_and_shadow_report_differences_and_cutover_refuses_if_debezium_would_drop_the_slot() {
    let migration = Migration::start(
        Connect::shared(),
        json!({
            "key.converter": null, "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false, "~table.expand.json.payload": true,
            "slot.drop.on.stop": true, "database.password": SECRET_MARKER,
        }),
    );
    let rig = &migration.rig;
    // The config names no key converter. Until there are records to infer it from, `plan` must be told.
    migration.migrate("plan").exits(2).says(&["Give --key-converter"]);
    migration.migrate("plan --key-converter json").succeeds().says(&["key_format = \"json\""]);
    rig.insert(5);
    rig.wait_for_records(5);
    migration.migrate("plan").succeeds().says(&[
        "key_format = \"json-with-schema\"",
        "${env:DB_PASSWORD}",
        "digits that Debezium rounds",
        "A cutover is refused",
    ]);

    let shadow = |sql: &str, events: usize| migration.shadow("", sql, events);
    let report = shadow("INSERT INTO outbox (aggregatetype, aggregateid, payload) SELECT 'new', n, '{\"sum\": 1.50}' FROM generate_series(1, 50) n", 50).succeeds().json();
    assert_eq!(report, json!({ "compared": 50, "equal": 50, "differences": {} }));
    // Debezium rounds this number, and Outfall does not.
    let report =
        shadow("INSERT INTO outbox (payload) VALUES ('{\"sum\": 0.1234567890123456789}'), ('{}')", 2)
            .exits(1)
            .json();
    assert_eq!(
        report,
        json!({ "compared": 2, "equal": 1, "differences": { "value": { "count": 1, "ids": ["56"] } } })
    );
    wait_for("the shadow's slot to be dropped", || rig.slot_count() == 1);

    migration.migrate("cutover --yes").exits(1).says(&["slot.drop.on.stop=true"]);
    migration.connect.wait_for_state(&rig.name, "RUNNING");
    assert_eq!(rig.records().len(), 7);
    assert_eq!(rig.slot_column("active"), "true");
}

#[test]
fn the_inserts_of_an_ordinary_table_are_published_once_across_cutover_and_rollback() {
    // Without the event router, the outbox is published as an ordinary table.
    let options = json!({ "transforms": null, "~type": null, "~route.topic.replacement": null, "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false });
    let migration = Migration::start(Connect::shared(), options);
    let rig = &migration.rig;
    let topic = rig.topic("public.outbox");
    let writers = Writers::racing(rig);
    writers.wait_for_more(300);
    migration.migrate("cutover --yes").succeeds().says(&["Ordinary tables continue from the offset"]);
    let bridge = migration.run_outfall();
    wait_for("Outfall to publish", || bridge.published() > 300);
    bridge.terminate().succeeds();
    migration.migrate("rollback --yes").succeeds();
    migration.connect.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
    writers.wait_for_more(200);
    drop(writers);
    rig.insert(1);
    let expected = rig.pg.column("SELECT id FROM ledger ORDER BY id");
    let mut ids = Vec::new();
    wait_for("the last insert", || {
        let values = rig.kafka.visible_records(&topic).into_iter().filter_map(|record| record.value);
        let envelopes = values.map(|value| serde_json::from_slice::<Value>(&value).unwrap());
        let inserts = envelopes.filter(|envelope| envelope["op"] == "c");
        ids = inserts.map(|envelope| envelope["after"]["id"].as_i64().unwrap()).collect();
        ids.sort();
        ids.len() >= expected.len()
    });
    assert_eq!(Vec::from_iter(ids.iter().map(i64::to_string)), expected);
}

/// The options that publish the outbox as an ordinary table.
fn as_table() -> Value {
    json!({ "transforms": null, "~type": null, "~route.topic.replacement": null })
}

/// Five rows, of which one is updated and one deleted. With its tombstone, that makes eight records. Without the
/// whole old row, Debezium would fill the delete with the columns' defaults.
const EIGHT_CHANGES: &str = "ALTER TABLE outbox REPLICA IDENTITY FULL; INSERT INTO outbox (id) SELECT generate_series(101, 105); \
    DELETE FROM outbox WHERE id = 102; UPDATE outbox SET type = 'Moved' WHERE id = 101";

#[test]
fn a_shadow_compares_a_tables_envelopes_without_the_fields_that_always_differ() {
    let mut options = as_table();
    options["key.converter"] = json!(JSON_CONVERTER);
    options["value.converter"] = json!(JSON_CONVERTER);
    let migration = Migration::start(Connect::shared(), options);
    // Debezium puts the column's default in place of this NULL.
    let sql = format!("INSERT INTO outbox (id, type) VALUES (1, NULL); {EIGHT_CHANGES}");
    let report = migration.shadow("", &sql, 9).exits(1).json();
    assert_eq!(
        [&report["compared"], &report["equal"], &report["differences"]["value"]["count"]],
        [9, 8, 1],
        "{report}"
    );
}

#[test]
fn a_plan_follows_the_converters_and_the_compression_of_a_tables_records() {
    let mut options = as_table();
    options["key.converter"] = Value::Null;
    options["value.converter"] = Value::Null;
    let migration = Migration::start(Connect::shared(), options.clone());
    let rig = &migration.rig;
    let topic = rig.topic("public.outbox");
    for (round, codec) in ["none", "gzip", "snappy", "zstd"].into_iter().enumerate() {
        // The records are compressed as a worker's own setting would compress them, which its API does not show.
        let mut compressing = options.clone();
        compressing["producer.override.compression.type"] = json!(codec);
        migration.connect.apply_action(&rig.name, "stop");
        migration.connect.wait_for_state(&rig.name, "STOPPED");
        let path = format!("/connectors/{}/config", rig.name);
        migration.connect.call_ok("PUT", &path, &rig.debezium_config(compressing));
        migration.connect.apply_action(&rig.name, "resume");
        rig.insert(200);
        wait_for("the records", || rig.kafka.visible_records(&topic).len() >= 200 * (round + 1));
        migration.connect.call_ok("PUT", &path, &rig.debezium_config(options.clone()));
        let line = format!("\"compression.type\" = \"{codec}\"");
        migration.migrate("plan").succeeds().says(&[&line, "payload_format = \"json-with-schema\""]);
    }
}

#[test]
fn a_refused_option_is_waived_without_reconfiguring_debezium_and_does_not_block_the_rollback() {
    let migration = Migration::start(Connect::shared(), json!({ "money.fraction.digits": 3 }));
    let waiver = "--waive money.fraction.digits";
    migration.migrate("plan").exits(2).says(&[waiver, "refused = [\"money.fraction.digits\"]", "[[outbox]]"]);
    migration.migrate("cutover --yes").exits(2).says(&[waiver]);
    migration.shadow(waiver, "INSERT INTO outbox DEFAULT VALUES", 1).succeeds();
    migration.migrate(&format!("cutover --yes {waiver}")).succeeds();
    migration.rig.insert(3);
    migration.rig.run_with_brokers(&["run", &migration.file(), "--until-caught-up"]).succeeds();
    migration.migrate("rollback --yes").succeeds();
    migration.rig.insert(3);
    migration.wait_for_exactly_once();
}

#[test]
fn a_table_keeps_apicurios_default_format_and_its_ids_through_a_whole_migration() {
    // The global id is in a header. As in Apicurio 3, each nested record is registered apart.
    let options = avro(&[("apicurio.registry.dereference-schema", "false")], as_table());
    let migration = Migration::start(Connect::shared(), options);
    let rig = &migration.rig;
    let topic = rig.topic("public.outbox");
    let wait_for_records = |count| {
        wait_for("the records", || rig.kafka.visible_records(&topic).len() >= count);
        let records = rig.kafka.visible_records(&topic);
        let keys = Vec::from_iter(records.iter().map(|record| (&record.key, record.value.is_some())));
        assert_eq!(records.len(), count, "{keys:?}");
    };
    migration.migrate("plan").succeeds().says(&["will be the first version", "id_place = \"header\""]);

    // The shadow meets both schemas before Debezium has registered them.
    let report = migration.shadow("", EIGHT_CHANGES, 8).succeeds().json();
    assert_eq!(report, json!({ "compared": 8, "equal": 8, "differences": {} }));
    let plan = migration.migrate("plan --json").succeeds().json();
    assert_eq!(plan["unchanged_schemas"].as_array().unwrap().len(), 2, "{plan}");

    migration.migrate("cutover --yes").succeeds();
    rig.pg.execute("UPDATE outbox SET type = 'Ours' WHERE id = 101");
    rig.run_with_brokers(&["run", &migration.file(), "--until-caught-up"]).succeeds();
    wait_for_records(9);
    rig.run_with_brokers(&["verify", &migration.file()]).succeeds();
    migration.migrate("rollback --yes").succeeds();
    rig.pg.execute("UPDATE outbox SET type = 'Theirs' WHERE id = 101");
    wait_for_records(10);

    // Avro writes the id 101 as these two bytes.
    let mut records = rig.kafka.visible_records(&topic);
    records.retain(|record| record.key.as_deref() == Some(&[0xca, 0x01]));
    let form = |record: &Record| {
        let headers = record.headers.iter().filter(|(name, _)| name.starts_with("apicurio."));
        (record.partition, Vec::from_iter(headers.cloned()))
    };
    assert_eq!(form(&records[0]).1.len(), 4);
    assert_eq!(Vec::from_iter(records.iter().map(form)), vec![form(&records[0]); 4]);
    assert_eq!(Registry::shared().version_count(&format!("{topic}-value")), 1);
}

#[test]
fn a_key_schema_that_would_move_keys_is_reported_and_refuses_the_cutover() {
    let mut options = avro(&AS_CONFLUENT, as_table());
    options["transforms"] = json!("outbox");
    options["~type"] = json!("io.debezium.transforms.ExtractNewRecordState");
    options["~add.fields"] = json!("op,ts_ms");
    let migration = Migration::start(Connect::shared(), options);
    let rig = &migration.rig;
    let subject = rig.topic("public.outbox-key");
    // A flat delete is one record.
    let report = migration.shadow("", EIGHT_CHANGES, 7).succeeds().json();
    assert_eq!(report, json!({ "compared": 7, "equal": 7, "differences": {} }));

    // This file gives the same keys another schema. The shadow tells that from other data, and registers nothing.
    let plan = migration.migrate("plan --json").succeeds().json();
    let edited =
        plan["file"].as_str().unwrap().replace("key_format", "key_connect_properties = false\nkey_format");
    rig.write_file("edited.toml", edited);
    let report = migration
        .shadow("--output edited.toml --patience 3s", "UPDATE outbox SET type = 'x'", 4)
        .exits(1)
        .json();
    assert_eq!(report["differences"]["key schema"]["count"], 4, "{report}");
    assert!(
        report["differences"].get("key").is_none() && report["differences"].get("value").is_none(),
        "{report}"
    );
    assert_eq!(Registry::shared().version_count(&subject), 1);

    // Debezium has published nothing since this migration, so its keys have the old id.
    rig.pg.execute("ALTER TABLE outbox ALTER id TYPE int");
    let warning = "will move to other partitions";
    migration.migrate("plan").succeeds().says(&["A cutover is refused", warning, "differs from version 1"]);
    migration.migrate("cutover --yes").exits(1).says(&[warning, "outfall contracts register"]);
    migration.connect.wait_for_state(&rig.name, "RUNNING");
    assert_eq!(Registry::shared().version_count(&subject), 1);
}

#[test]
fn an_outbox_whose_avro_converter_is_the_workers_is_cut_over_and_rolled_back_under_writes() {
    // Eight bytes of an id precede each key and value. Both topics have the same schemas, which Debezium registers only
    // for the first.
    let options = avro(
        &[("apicurio.registry.headers.enabled", "false"), ("apicurio.registry.use-id", "contentId")],
        json!({}),
    );
    let lines = options
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!("{key}={}\n", value.as_str().unwrap()));
    let properties = String::from_iter(lines);
    let connect = Connect::start(Kafka::shared(), options["key.converter"].as_str().unwrap(), &properties);
    let migration = Migration::start(&connect, json!({ "key.converter": null, "value.converter": null }));
    let rig = &migration.rig;
    rig.insert(5);
    rig.wait_for_records(5);
    migration.migrate("plan").exits(2).says(&["--connect-properties"]);

    // Properties that are not the worker's do not fit the records.
    rig.write_file("other.properties", properties.replace("headers.enabled=false", "headers.enabled=true"));
    migration
        .migrate("cutover --yes --connect-properties other.properties")
        .exits(1)
        .says(&["does not name its schema"]);

    rig.write_file(
        "worker.properties",
        format!("\u{feff}group.id = connect\n{properties}").replace('\n', " \r\n"),
    );
    let writers = Writers::racing(rig);
    let report = migration
        .shadow("--patience 5s --connect-properties worker.properties", "SELECT", 100)
        .succeeds()
        .json();
    assert_eq!(report["compared"], report["equal"]);
    migration.migrate("cutover --yes --connect-properties worker.properties").succeeds();
    let bridge = migration.run_outfall();
    wait_for("Outfall to publish", || bridge.published() > 200);
    drop(bridge);
    migration.migrate("rollback --yes").succeeds();
    migration.connect.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
    writers.wait_for_more(100);
    drop(writers);

    let expected = rig.pg.column("SELECT id::text FROM ledger ORDER BY id::text COLLATE \"C\"");
    let mut records = Vec::new();
    wait_for("every row to be published", || {
        records = Vec::from_iter(
            ["account", "order"].iter().flat_map(|kind| rig.kafka.visible_records(&rig.topic(kind))),
        );
        records.len() >= expected.len()
    });
    let mut ids = Vec::from_iter(records.iter().map(|record| record.header("id").unwrap()));
    ids.sort();
    assert_eq!(ids, expected);
    let mut prefixes = Vec::from_iter(records.iter().map(|record| &record.key.as_ref().unwrap()[..9]));
    prefixes.dedup();
    assert_eq!(prefixes.len(), 1);
}
