//! Outfall runs Debezium's JSON config files unchanged.

use serde_json::{Value, json};

use crate::rig::*;

impl Rig {
    /// Runs a Debezium config until it has caught up. The caller checks the exit code.
    fn catch_up_with_config(&self, config: &Value) -> Finished {
        self.command_with_config(config, &["run", "--until-caught-up"])
    }

    /// Writes a Debezium config to a file, and runs `outfall WORDS... FILE`.
    fn command_with_config(&self, config: &Value, words: &[&str]) -> Finished {
        let path = self.write_file(&format!("{}.json", self.name), config.to_string());
        self.run_with_brokers(&[words, &[&path]].concat())
    }

    /// The ids of the events in the topic for one aggregate type, sorted as text.
    fn sorted_ids(&self, kind: &str) -> Vec<String> {
        let mut ids = Vec::from_iter(
            self.kafka.records(&self.topic(kind)).iter().map(|record| record.header("id").unwrap()),
        );
        ids.sort();
        ids
    }
}

#[test]
fn debeziums_permissions_are_enough_except_for_an_exactly_once_snapshot() {
    let rig = Rig::new();
    rig.pg.execute("CREATE ROLE dbz LOGIN REPLICATION; GRANT SELECT ON outbox TO dbz; CREATE PUBLICATION dbz_publication FOR ALL TABLES");
    rig.insert(20);
    let config = |support| {
        rig.debezium_config(json!({ "database.user": "dbz", "publication.autocreate.mode": "disabled", "exactly.once.support": support }))
    };
    rig.catch_up_with_config(&config("required")).exits(1).says(&["outfall.backfill"]);
    rig.catch_up_with_config(&config("requested")).succeeds();
    rig.insert(20);
    rig.catch_up_with_config(&config("required")).succeeds();
    rig.assert_exactly_once();
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_namespace WHERE nspname = 'outfall'"), 0);
}

#[test]
fn an_existing_slot_is_adopted_without_a_snapshot() {
    let rig = Rig::new();
    rig.insert(1);
    rig.pg.execute("CREATE PUBLICATION dbz_publication FOR TABLE outbox");
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", rig.slot()));
    rig.insert(2);
    let config =
        rig.debezium_config(json!({ "table.field.payload": "x", "heartbeat.action.query": "SELECT 1" }));
    rig.command_with_config(&config, &["check"]).succeeds().says(&[
        "takes it over",
        "\"table.field.payload\" is unknown",
        "\"heartbeat.action.query\" has no effect",
    ]);
    rig.catch_up_with_config(&config).succeeds().says(&["over at"]);
    assert_eq!(rig.sorted_ids("account"), ["2", "3"]);
}

#[test]
fn a_new_matching_table_is_published_from_its_first_row_and_a_dropped_one_is_reported() {
    // The bare `SELECT` does nothing, so in that case Outfall creates the publication itself.
    for publication in ["CREATE PUBLICATION dbz_publication FOR ALL TABLES", "SELECT"] {
        let rig = Rig::new();
        rig.pg.execute(publication);
        let config = rig.debezium_config(
            json!({ "table.include.list": "\\w+\\.outbox", "exactly.once.support": "required" }),
        );
        rig.catch_up_with_config(&config).succeeds();
        let create_outbox = |schema: &str, id: u32| {
            format!(
                "CREATE SCHEMA {schema}; CREATE TABLE {schema}.outbox (LIKE outbox INCLUDING ALL); INSERT INTO {schema}.outbox VALUES ({id});"
            )
        };
        let (bridge, _) = rig.start_worker(&[rig.folder.to_str().unwrap()]);
        bridge.wait_for_state("streaming");
        rig.pg.execute(&format!(
            "INSERT INTO outbox VALUES (1); {} INSERT INTO outbox VALUES (3)",
            create_outbox("tenant", 2)
        ));
        rig.wait_for_records(3);
        bridge.terminate().succeeds();
        rig.pg.execute(&format!("{} DROP SCHEMA gone CASCADE", create_outbox("gone", 4)));
        // Only a publication of all tables sends the row of a table that came and went while no worker ran.
        if publication.contains("ALL") {
            rig.catch_up_with_config(&config).exits(1).says(&["gone.outbox", "dropped or renamed"]);
        }
        assert_eq!(rig.sorted_ids("account"), ["1", "2", "3"]);
    }
}

#[test]
fn verify_and_recover_recognise_records_that_were_converted_and_rerouted() {
    let rig = Rig::new();
    let config = rig.debezium_config(json!({
        "key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER, "~table.expand.json.payload": true,
        "~route.topic.regex": "acc(.*)", "~route.topic.replacement": rig.topic("$1"),
    }));
    rig.insert(3);
    rig.catch_up_with_config(&config).succeeds();
    rig.command_with_config(&config, &["verify"]).succeeds();
    rig.drop_slot();
    rig.insert(2);
    rig.command_with_config(&config, &["recover", "--from-table", "--yes"])
        .succeeds()
        .says(&["2 rows at present"]);
    rig.catch_up_with_config(&config).succeeds();
    // The regex routes `account` to `ount`.
    assert_eq!(rig.sorted_ids("ount"), ["1", "2", "3", "4", "5"]);
}

#[test]
fn a_refused_record_is_found_without_its_position_header_and_an_update_can_be_fatal() {
    let rig = Rig::new();
    // Topics that end in `.small` are created with one partition and a limit of 2,000 bytes.
    let config = |more: Value| {
        let mut config = rig.debezium_config(json!({
            "topic.creation.groups": "small", "topic.creation.small.include": ".*\\.small", "topic.creation.small.partitions": 1,
            "topic.creation.small.max.message.bytes": 2000, "~table.op.invalid.behavior": "fatal", "exactly.once.support": "required",
        }));
        config.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        config
    };
    rig.catch_up_with_config(&config(json!({}))).succeeds();
    rig.pg.execute("INSERT INTO outbox (aggregatetype, payload) SELECT 'small', to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, 200) n");
    rig.insert(1);
    rig.catch_up_with_config(&config(json!({})))
        .exits(1)
        .says(&["the row with id \"1\"", "larger than the topic"]);
    assert_eq!(rig.kafka.partition_count(&rig.topic("small")), 1);
    rig.catch_up_with_config(&config(json!({ "errors.tolerance": "all" }))).succeeds();
    assert_eq!(rig.sorted_ids("account"), ["2"]);
    rig.pg.execute("UPDATE outbox SET type = 'x'");
    rig.catch_up_with_config(&config(json!({}))).exits(1).says(&["was updated"]);
}

#[test]
fn the_broker_may_auto_create_event_topics_but_not_the_checkpoint_topic() {
    let kafka =
        Kafka::custom(1, |_, _, _| vec!["auto.create.topics.enable=true".into(), "num.partitions=3".into()]);
    let rig = Rig::on(Postgres::new(&[]), kafka);
    rig.insert(10);
    rig.catch_up_with_config(&rig.debezium_config(json!({ "topic.creation.default.partitions": null, "topic.creation.default.replication.factor": null }))).succeeds();
    rig.assert_exactly_once();
    assert_eq!(kafka.topic_config(&rig.checkpoint_topic(), "cleanup.policy"), "compact");
    kafka.stop(0, libc::SIGKILL);
}

#[test]
fn the_schema_of_a_key_changes_when_its_column_is_altered() {
    let rig = Rig::new();
    let path = rig.write_file(
        "shop.json",
        rig.debezium_config(json!({ "name": rig.name, "key.converter": JSON_CONVERTER })).to_string(),
    );
    let (bridge, _) = rig.start_worker(&[&path]);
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

#[test]
fn a_config_with_one_of_confluents_converters_registers_its_schemas() {
    for class in ["avro.AvroConverter", "json.JsonSchemaConverter"] {
        let rig = Rig::new();
        let registry = Registry::shared();
        let mut options = json!({ "transforms": null, "~type": null, "~route.topic.replacement": null });
        for part in ["key", "value"] {
            options[format!("{part}.converter")] = json!(format!("io.confluent.connect.{class}"));
            options[format!("{part}.converter.schema.registry.url")] = json!(registry.url());
        }
        options["key.converter.key.subject.name.strategy"] =
            json!("io.confluent.kafka.serializers.subject.RecordNameStrategy");
        let config = rig.debezium_config(options);
        // The second run finds the schemas of the first. The table's `jsonb` column has the default '{}'.
        for _ in 0..2 {
            rig.insert(1);
            rig.catch_up_with_config(&config).succeeds();
        }
        let records = rig.kafka.visible_records(&rig.topic("public.outbox"));
        assert_eq!(records.len(), 2);
        for record in records {
            let key = registry.decode(&record.key.unwrap());
            assert_eq!(registry.decode(&record.value.unwrap())["after"]["id"], key["id"].as_i64().unwrap());
        }
        for subject in ["public.outbox.Key", "public.outbox-value"] {
            assert_eq!(registry.version_count(&rig.topic(subject)), 1, "{class} {subject}");
        }
    }
}

impl Rig {
    /// A config for ordinary tables, whose values are plain JSON.
    fn config_for_tables(&self, tables: &str, snapshot_mode: &str) -> Value {
        self.debezium_config(json!({
            "transforms": null, "~type": null, "~route.topic.replacement": null, "table.include.list": tables,
            "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false, "snapshot.mode": snapshot_mode,
        }))
    }

    /// The ids of the rows that the records of a table in the schema `public` give, in order.
    fn ids_in_envelopes(&self, table: &str) -> Vec<i64> {
        let records = self.kafka.visible_records(&self.topic(&format!("public.{table}")));
        let envelopes =
            records.iter().filter_map(|record| serde_json::from_slice::<Value>(record.value.as_ref()?).ok());
        let mut ids = Vec::from_iter(envelopes.filter_map(|envelope| envelope["after"]["id"].as_i64()));
        ids.sort();
        ids
    }
}

#[test]
fn a_listed_table_that_does_not_exist_yet_is_published_from_its_first_row() {
    for publication in ["CREATE PUBLICATION dbz_publication FOR ALL TABLES", "SELECT"] {
        let rig = Rig::new();
        rig.pg.execute(publication);
        let config = rig.config_for_tables("public.first,public.second", "no_data");
        let create =
            |table| format!("CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)");
        rig.catch_up_with_config(&config).succeeds().says(&["public.first does not exist"]);

        // One table appears while no worker runs, and the other under a running one.
        rig.pg.execute(&create("first"));
        let (bridge, _) = rig.start_worker(&[rig.folder.to_str().unwrap()]);
        wait_for("the first table", || rig.ids_in_envelopes("first") == [1]);
        rig.pg.execute(&create("second"));
        wait_for("the second table", || rig.ids_in_envelopes("second") == [1]);
        bridge.terminate().succeeds();
        rig.pg.execute("UPDATE first SET id = 2; UPDATE second SET id = 2");
        rig.catch_up_with_config(&config).succeeds();
        assert_eq!(
            [rig.ids_in_envelopes("first"), rig.ids_in_envelopes("second")],
            [[1, 2], [1, 2]],
            "{publication}"
        );
    }
}

#[test]
fn a_table_without_a_key_stops_neither_the_other_tables_nor_its_own_updates() {
    let rig = Rig::new();
    rig.pg.execute(
        "CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE keyless (id int);
         INSERT INTO keyed VALUES (1); INSERT INTO keyless VALUES (1)",
    );
    let config = rig.config_for_tables("public.keyed,public.keyless", "initial");
    rig.catch_up_with_config(&config)
        .succeeds()
        .says(&["public.keyless is not captured", "REPLICA IDENTITY FULL"]);
    assert_eq!(rig.ids_in_envelopes("keyed"), [1]);
    rig.pg.execute("UPDATE keyless SET id = 2; ALTER TABLE keyless REPLICA IDENTITY FULL");
    rig.catch_up_with_config(&config).succeeds();
    assert_eq!(rig.ids_in_envelopes("keyless"), [2]);
}

#[test]
fn each_listed_partition_has_its_own_topic_and_a_parent_alone_stops_nothing() {
    let rig = Rig::new();
    rig.pg.execute(
        "CREATE TABLE log (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1);
         CREATE TABLE parent (id int PRIMARY KEY) PARTITION BY LIST (id); INSERT INTO log VALUES (1)",
    );
    let config = rig.config_for_tables("public.log.*,public.parent", "initial");
    rig.catch_up_with_config(&config)
        .succeeds()
        .says(&["public.parent is not captured", "publish.via.partition.root"]);
    rig.pg.execute("CREATE TABLE log_2 PARTITION OF log FOR VALUES IN (2, 3); INSERT INTO log VALUES (2)");
    rig.catch_up_with_config(&config).succeeds();
    rig.pg.execute("INSERT INTO log VALUES (3)");
    rig.catch_up_with_config(&config).succeeds();
    assert_eq!([rig.ids_in_envelopes("log_1"), rig.ids_in_envelopes("log_2")], [vec![1], vec![2, 3]]);
}

#[test]
fn a_table_that_is_missing_when_a_slot_is_taken_over_is_published_with_its_first_rows() {
    let rig = Rig::new();
    rig.pg.execute(
        "CREATE TABLE first (id int PRIMARY KEY); CREATE PUBLICATION dbz_publication FOR TABLE first",
    );
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", rig.slot()));
    let config = rig.config_for_tables("public.first,public.second", "initial");
    rig.catch_up_with_config(&config).succeeds().says(&["over at", "public.second does not exist"]);
    rig.pg.execute("CREATE TABLE second (id int PRIMARY KEY); INSERT INTO second VALUES (1)");
    rig.catch_up_with_config(&config).succeeds();
    assert_eq!(rig.ids_in_envelopes("second"), [1]);
}
