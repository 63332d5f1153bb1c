//! Debezium's files, run as they are.

use serde_json::{Value, json};

use crate::rig::*;

impl Rig {
    fn catch_up_as(&self, config: &Value) -> Finished {
        self.as_file(config, &["run", "--until-caught-up"])
    }

    fn as_file(&self, config: &Value, words: &[&str]) -> Finished {
        let path = self.write(&format!("{}.json", self.name), config.to_string());
        self.with_brokers(&[words, &[&path]].concat())
    }

    fn ids(&self, kind: &str) -> Vec<String> {
        let mut ids = Vec::from_iter(
            self.kafka.records(&self.topic(kind)).iter().map(|record| record.header("id").unwrap()),
        );
        ids.sort();
        ids
    }
}

#[test]
fn a_role_with_only_debeziums_rights_is_enough_but_for_an_exactly_once_snapshot() {
    let rig = Rig::new();
    rig.pg.execute("CREATE ROLE dbz LOGIN REPLICATION; GRANT SELECT ON outbox TO dbz; CREATE PUBLICATION dbz_publication FOR ALL TABLES");
    rig.insert(20);
    let config = |support| {
        rig.debezium(json!({ "database.user": "dbz", "publication.autocreate.mode": "disabled", "exactly.once.support": support }))
    };
    rig.catch_up_as(&config("required")).exits(1).says(&["outfall.backfill"]);
    rig.catch_up_as(&config("requested")).succeeds();
    rig.insert(20);
    rig.catch_up_as(&config("required")).succeeds();
    rig.assert_exactly_once();
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_namespace WHERE nspname = 'outfall'"), 0);
}

#[test]
fn a_slot_that_is_there_is_adopted_with_no_snapshot() {
    let rig = Rig::new();
    rig.insert(1);
    rig.pg.execute("CREATE PUBLICATION dbz_publication FOR TABLE outbox");
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", rig.slot()));
    rig.insert(2);
    let config = rig.debezium(json!({ "table.field.payload": "x", "heartbeat.interval.ms": 5000 }));
    rig.as_file(&config, &["check"]).succeeds().says(&[
        "takes it over",
        "\"table.field.payload\" is unknown",
        "\"heartbeat.interval.ms\" has no effect",
    ]);
    rig.catch_up_as(&config).succeeds().says(&["over at"]);
    assert_eq!(rig.ids("account"), ["2", "3"]);
}

#[test]
fn a_new_table_that_matches_is_taken_up_from_its_first_row_and_a_dropped_one_is_named() {
    for publication in ["CREATE PUBLICATION dbz_publication FOR ALL TABLES", "SELECT"] {
        let rig = Rig::new();
        rig.pg.execute(publication);
        let config = rig
            .debezium(json!({ "table.include.list": "\\w+\\.outbox", "exactly.once.support": "required" }));
        rig.catch_up_as(&config).succeeds();
        let make = |schema: &str, id: u32| {
            format!(
                "CREATE SCHEMA {schema}; CREATE TABLE {schema}.outbox (LIKE outbox INCLUDING ALL); INSERT INTO {schema}.outbox VALUES ({id});"
            )
        };
        let (bridge, _) = rig.worker(&[rig.folder.to_str().unwrap()]);
        bridge.wait_for_state("streaming");
        rig.pg.execute(&format!(
            "INSERT INTO outbox VALUES (1); {} INSERT INTO outbox VALUES (3)",
            make("tenant", 2)
        ));
        rig.wait_for_records(3);
        bridge.terminate().succeeds();
        rig.pg.execute(&format!("{} DROP SCHEMA gone CASCADE", make("gone", 4)));
        if publication.contains("ALL") {
            rig.catch_up_as(&config).exits(1).says(&["gone.outbox", "dropped or renamed"]);
        }
        assert_eq!(rig.ids("account"), ["1", "2", "3"]);
    }
}

#[test]
fn verify_and_recover_know_records_that_are_not_their_rows_bytes() {
    let rig = Rig::new();
    let config = rig.debezium(json!({
        "key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER, "~table.expand.json.payload": true,
        "~route.topic.regex": "acc(.*)", "~route.topic.replacement": rig.topic("$1"),
    }));
    rig.insert(3);
    rig.catch_up_as(&config).succeeds();
    rig.as_file(&config, &["verify"]).succeeds();
    rig.drop_slot();
    rig.insert(2);
    rig.as_file(&config, &["recover", "--from-table", "--yes"]).succeeds().says(&["2 rows at present"]);
    rig.catch_up_as(&config).succeeds();
    assert_eq!(rig.ids("ount"), ["1", "2", "3", "4", "5"]);
}

#[test]
fn a_refused_record_is_found_without_its_position_header_and_an_update_can_be_fatal() {
    let rig = Rig::new();
    let group = |more: Value| {
        let mut config = rig.debezium(json!({
            "topic.creation.groups": "small", "topic.creation.small.include": ".*\\.small", "topic.creation.small.partitions": 1,
            "topic.creation.small.max.message.bytes": 2000, "~table.op.invalid.behavior": "fatal", "exactly.once.support": "required",
        }));
        config.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        config
    };
    rig.catch_up_as(&group(json!({}))).succeeds();
    rig.pg.execute("INSERT INTO outbox (aggregatetype, payload) SELECT 'small', to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, 200) n");
    rig.insert(1);
    rig.catch_up_as(&group(json!({}))).exits(1).says(&["the row with id \"1\"", "larger than the topic"]);
    assert_eq!(rig.kafka.partition_count(&rig.topic("small")), 1);
    rig.catch_up_as(&group(json!({ "errors.tolerance": "all" }))).succeeds();
    assert_eq!(rig.ids("account"), ["2"]);
    rig.pg.execute("UPDATE outbox SET type = 'x'");
    rig.catch_up_as(&group(json!({}))).exits(1).says(&["was updated"]);
}

#[test]
fn a_broker_that_makes_topics_makes_the_events_and_not_the_checkpoints() {
    let kafka =
        Kafka::custom(1, |_, _, _| vec!["auto.create.topics.enable=true".into(), "num.partitions=3".into()]);
    let rig = Rig::on(Postgres::new(&[]), kafka);
    rig.insert(10);
    rig.catch_up_as(&rig.debezium(json!({ "topic.creation.default.partitions": null, "topic.creation.default.replication.factor": null }))).succeeds();
    rig.assert_exactly_once();
    assert_eq!(kafka.topic_config(&rig.checkpoint_topic(), "cleanup.policy"), "compact");
    kafka.stop(0, libc::SIGKILL);
}

#[test]
fn a_key_with_a_schema_follows_its_column() {
    let rig = Rig::new();
    let path = rig.write(
        "shop.json",
        rig.debezium(json!({ "name": rig.name, "key.converter": JSON_CONVERTER })).to_string(),
    );
    let (bridge, _) = rig.worker(&[&path]);
    bridge.wait_for_state("streaming");
    rig.insert(1);
    rig.wait_for_records(1);
    rig.pg.execute("ALTER TABLE outbox ALTER aggregateid SET NOT NULL, ALTER aggregateid DROP DEFAULT");
    rig.insert(1);
    let mut keys = Vec::from_iter(
        rig.wait_for_records(2).into_iter().map(|record| String::from_utf8(record.key.unwrap()).unwrap()),
    );
    keys.sort();
    assert_eq!(
        keys,
        [
            r#"{"schema":{"type":"string","optional":false},"payload":"k1"}"#,
            r#"{"schema":{"type":"string","optional":true,"default":"k"},"payload":"k1"}"#
        ]
    );
}
