//! Given the same config and the same outbox rows, Outfall writes the same bytes as Debezium's event router.

use serde_json::{Value, json};

use super::apicurio::{AS_CONFLUENT, avro, avro_under};
use crate::rig::*;

const OUTBOX_COLUMNS: &str = "(id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL, \
    type text, payload jsonb, words text, blob bytea, account bigint, serial serial, part int, version int, is_final bool, \
    amount numeric(12, 2), at timestamp, zoned timestamptz, day date, tags text[], traceparent text, headers jsonb)";

/// Mostly edge cases of `table.expand.json.payload`, under which Debezium infers a schema from the JSON.
const PAYLOADS: [&str; 17] = [
    r#"{"amount": 10.50, "currency": "€", "note": "a \"b\" \\ / \n \u001f 😀", "big": 3000000000, "ok": true}"#,
    r#"{"nested": {"a": {"b": [1, 2]}, "none": null, "empty": [], "blank": {}}, "small": 0.00001, "large": 12345678.5}"#,
    r#"{"lines": [{"sku": "a", "count": 1}, {"sku": "b", "count": 2}]}"#,
    r#"{"a": [null, 1]}"#,
    r#"{"a": [[1], [2, 3], []]}"#,
    r#"{"a": [[], [1]]}"#,
    r#"{"a": [[{"x": 1}]]}"#,
    r#"{"a": [1, 2.5]}"#,
    r#"{"a": [1, "b"]}"#,
    r#"{"a": [null]}"#,
    r#"{"a": [[]]}"#,
    r#"{"a": 12345678901234567890}"#,
    r#"{"": 1}"#,
    "{}",
    "[1, 2]",
    "\"text\"",
    "null",
];

/// A name, and the options that differ from `Rig::debezium`. `config_text` replaces the placeholders in them.
type Setup = (&'static str, Value);

/// Adds the options for JSON values without schemas.
fn plain_json(more: Value) -> Value {
    let mut options = json!({ "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false });
    options.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
    options
}

/// A value for `table.fields.additional.placement` that puts columns of nine types into `place`.
fn typed_columns_in(place: &str) -> String {
    ["account", "is_final", "amount", "at", "zoned", "day", "tags", "blob", "headers"]
        .map(|column| format!("{column}:{place}"))
        .join(",")
}

/// The setups that the ordinary test suite compares.
fn common_setups() -> Vec<Setup> {
    vec![
        (
            "commonest",
            plain_json(json!({
                "~table.expand.json.payload": true, "~table.fields.additional.placement": "type:header:eventType, traceparent:HEADER",
                "~table.field.event.type": "type", "tombstones.on.delete": false, "snapshot.mode": "no_data", "after.state.only": true,
            })),
        ),
        (
            "inherited",
            json!({ "key.converter": null, "value.converter": null, "key.converter.schemas.enable": false, "~table.expand.json.payload": true }),
        ),
        (
            "typed_headers",
            json!({ "~table.fields.additional.placement": typed_columns_in("header") + ",type:header,id:header,type:header", "~table.field.event.timestamp": "at" }),
        ),
    ]
}

/// Setups that mainly vary how keys and values are serialised.
fn converter_setups() -> Vec<Setup> {
    let json = JSON_CONVERTER;
    let bytes = "org.apache.kafka.connect.converters.ByteArrayConverter";
    vec![
        ("strings", json!({ "extended.headers.enabled": false })),
        (
            "json_keys",
            plain_json(
                json!({ "key.converter": json, "key.converter.schemas.enable": false, "~table.expand.json.payload": true }),
            ),
        ),
        (
            "quoted_payload",
            plain_json(
                json!({ "~table.field.event.key": "account", "key.converter": json, "key.converter.schemas.enable": false }),
            ),
        ),
        (
            "schemas",
            json!({ "key.converter": json, "value.converter": json, "~table.field.event.key": "serial" }),
        ),
        (
            "uuid_key",
            json!({ "key.converter": json, "~table.field.event.key": "id", "~table.field.event.id": "serial", "~table.field.event.payload": "words" }),
        ),
        (
            "keeps_nulls",
            json!({
                "value.converter": json, "~table.expand.json.payload": true, "~table.json.payload.null.behavior": "optional_bytes",
                "~table.json.payload.empty.array.behavior": "optional_string",
            }),
        ),
        (
            "struct_text",
            json!({ "~table.expand.json.payload": true, "~table.fields.additional.placement": "type:envelope,amount:envelope,tags:envelope" }),
        ),
        (
            "envelope",
            plain_json(
                json!({ "~table.expand.json.payload": true, "~table.fields.additional.placement": typed_columns_in("envelope") + ",type:envelope:eventType" }),
            ),
        ),
        (
            "envelope_schema",
            json!({
                "value.converter": json, "~table.fields.additional.placement": typed_columns_in("envelope"), "~route.by.field": "type",
                "~table.field.event.schema.version": "version", "~route.topic.replacement": "${env:SIDE}.TABLE.order",
            }),
        ),
        ("byte_array", json!({ "value.converter": bytes, "~table.field.event.payload": "blob" })),
        (
            "binary_data",
            json!({
                "value.converter": "io.debezium.converters.BinaryDataConverter", "value.converter.delegate.converter.type": json,
                "value.converter.delegate.converter.type.schemas.enable": false, "~table.field.event.payload": "blob", "heartbeat.interval.ms": 1000,
            }),
        ),
    ]
}

/// Setups that vary type modes, routing, headers and the choice of tables.
fn option_setups() -> Vec<Setup> {
    vec![
        (
            "modes",
            plain_json(json!({
                "time.precision.mode": "connect", "decimal.handling.mode": "string", "binary.handling.mode": "hex",
                "~table.fields.additional.placement": typed_columns_in("header") + "," + &typed_columns_in("envelope"),
            })),
        ),
        (
            "tombstones",
            plain_json(
                json!({ "~route.tombstone.on.empty.payload": true, "~table.field.event.payload": "words", "~table.expand.json.payload": true }),
            ),
        ),
        (
            "regex",
            json!({ "~route.topic.regex": "(?<first>[a-z])(\\w+)", "~route.topic.replacement": "${env:SIDE}.TABLE.${first}$2" }),
        ),
        (
            "partition",
            json!({ "~table.fields.additional.placement": "part:partition,absent:header", "~table.field.additional.missing": "ignore" }),
        ),
        (
            "json_headers",
            json!({ "header.converter": JSON_CONVERTER, "~table.fields.additional.placement": "type:header,account:header,zoned:header" }),
        ),
        (
            "pattern",
            json!({
                "table.include.list": "PUBLIC\\.TAB?LE(_\\d)?", "schema.include.list": "public", "predicates": "is_outbox", "~predicate": "is_outbox",
                "predicates.is_outbox.type": "org.apache.kafka.connect.transforms.predicates.TopicNameMatches", "predicates.is_outbox.pattern": ".*\\.public\\.TABLE.*",
                "producer.override.compression.type": "gzip", "database.user": "${file:FOLDER/login:user}",
            }),
        ),
    ]
}

/// Setups that write Avro. The two programs have different subjects, so they can agree only on content ids.
fn avro_setups() -> Vec<Setup> {
    let content_id = ("apicurio.registry.use-id", "contentId");
    let delegates = ["key.converter.delegate.converter.type", "value.converter.delegate.converter.type"];
    let binary_data = "io.debezium.converters.BinaryDataConverter";
    vec![
        ("avro_headers", avro(&[content_id], json!({}))),
        (
            "avro_expanded",
            avro(
                &AS_CONFLUENT,
                json!({ "~table.expand.json.payload": true, "~table.field.event.key": "id" }),
            ),
        ),
        (
            "avro_envelope",
            avro(
                &[content_id, ("apicurio.registry.headers.enabled", "false")],
                json!({
                    "~table.expand.json.payload": true, "~table.fields.additional.placement": typed_columns_in("envelope"),
                    "~route.by.field": "type", "~route.topic.replacement": "${env:SIDE}.TABLE.order", "~table.field.event.key": "serial",
                }),
            ),
        ),
        (
            "avro_delegate",
            avro_under(
                &delegates,
                &[content_id],
                json!({
                    "key.converter": binary_data, "value.converter": binary_data, "~table.field.event.payload": "blob",
                }),
            ),
        ),
        (
            "avro_bytes",
            avro(
                &AS_CONFLUENT,
                json!({ "~table.field.event.payload": "blob", "~table.field.event.key": "account" }),
            ),
        ),
    ]
}

/// Avro has no field with an empty name, so Debezium's task would fail on that payload.
fn payloads_for(table: &str) -> impl Iterator<Item = &'static str> {
    PAYLOADS.into_iter().filter(move |payload| !(table.contains("avro") && payload.starts_with("{\"\"")))
}

/// Inserts one row for each of `PAYLOADS`, and one row in which most columns are NULL.
fn write_rows(rig: &Rig, table: &str) {
    let rows = payloads_for(table).enumerate().map(|(n, payload)| {
        format!(
            "('{}', 'k{n}é', 'Moved', '{payload}', '{}', '\\x00ff{n:02x}', {n} * 1000000007::bigint, {}, 1, {n} > 3, {n} - 2.5, now() - interval '{n} s', \
              '2026-01-31 12:00:00.{n}+02', '2026-01-31', ARRAY['a b', NULL], '00-{n}-01', '{{\"tenant\": {n}}}')",
            ["order", "invoice"][n % 2],
            if n % 5 == 0 { " " } else { payload },
            n % 3
        )
    });
    rig.pg.execute(&format!(
        "INSERT INTO {table} (aggregatetype, aggregateid, type, payload, words, blob, account, part, version, is_final, amount, at, zoned, day, tags, traceparent, headers) \
         VALUES {}; INSERT INTO {table} (aggregatetype, aggregateid, type, account, version) VALUES ('order', 'nulls', 'Moved', 0, 1)",
        Vec::from_iter(rows).join(",")
    ));
}

/// One line of text for each record that `side` has published.
///
/// The value of the `runId` header always differs, so it is left out. So is the timestamp, unless the config
/// takes it from a column (`has_timestamps`).
fn comparable_records(rig: &Rig, side: &str, name: &str, has_timestamps: bool) -> Vec<String> {
    let escape = |bytes: &[u8]| bytes.escape_ascii().to_string();
    let mut lines = Vec::new();
    for kind in ["order", "invoice"] {
        for record in rig.kafka.records(&format!("{side}.{name}.{kind}")) {
            let mut headers = Vec::new();
            for ((name, value), is_null) in record.headers.iter().zip(&record.null_headers) {
                let has_comparable_value = !is_null && !name.ends_with("runId");
                headers.push((name, has_comparable_value.then(|| escape(value))));
            }
            let timestamp = (has_timestamps && record.value.is_some()).then_some(record.timestamp_ms);
            let key = record.key.as_deref().map(escape);
            let value = record.value.as_deref().map(escape);
            lines.push(format!("{kind} {} {timestamp:?} {key:?} {value:?} {headers:?}", record.partition));
        }
    }
    lines
}

/// Shows 200 characters of both texts, starting shortly before their first difference.
pub fn show_difference(title: &str, ours: &str, theirs: &str) -> String {
    let common_prefix = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
    let excerpt =
        |text: &str| String::from_iter(text.chars().skip(common_prefix.saturating_sub(80)).take(200));
    format!("{title}:\n  ours   {}\n  theirs {}", excerpt(ours), excerpt(theirs))
}

/// One config file for both programs. `${env:SIDE}` gives each of them its own slot and topics.
///
/// `TABLE` becomes `name`, which is also the name of the setup's table. `TAB?LE` becomes the same in upper
/// case, and `FOLDER` becomes the rig's folder.
fn config_text(rig: &Rig, name: &str, options: &Value) -> String {
    let mut config = rig.debezium_config(json!({
        "name": name, "topic.prefix": name, "slot.name": "${env:SIDE}_TABLE", "publication.name": name, "table.include.list": "public.TABLE",
        "~route.topic.replacement": "${env:SIDE}.TABLE.${routedByValue}",
    }));
    let overrides = rig.debezium_config(options.clone());
    for key in options.as_object().unwrap().keys().map(|key| key.replace('~', "transforms.outbox.")) {
        config[&key] = overrides[&key].clone();
    }
    config.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    json!({ "name": name, "config": config })
        .to_string()
        .replace("TAB?LE", &name.to_uppercase())
        .replace("TABLE", name)
        .replace("FOLDER", rig.folder.to_str().unwrap())
}

/// Runs both programs under each setup, and fails on any difference between their records.
fn assert_same_records(setups: &[Setup]) {
    let mut rig = Rig::new();
    let connect = &Connect::shared().api;
    rig.variables.push(("SIDE", "ours".into()));
    rig.write_file("login", "user = postgres\n");
    let mut different = Vec::new();
    for (setup, options) in setups {
        let name = format!("{}_{setup}", rig.name);
        let config = config_text(&rig, &name, options);
        let path = rig.write_file(&format!("{name}.json"), &config);
        let _delete_on_drop = DeleteOnDrop(connect, name.clone());

        // Both programs read these rows in their snapshots, unless `snapshot.mode` is `no_data`.
        rig.pg.execute(&format!("CREATE TABLE {name} {OUTBOX_COLUMNS}"));
        write_rows(&rig, &name);
        connect.call_ok("POST", "/connectors", &serde_json::from_str(&config).unwrap());
        connect.wait_for_stream(&name, &rig.pg, &format!("theirs_{name}"));
        rig.run_with_brokers(&["run", &path, "--until-caught-up"]).succeeds();

        // Both stream these changes, of which only the inserts become records.
        rig.pg.execute(&format!("UPDATE {name} SET is_final = true; DELETE FROM {name}"));
        write_rows(&rig, &name);
        rig.run_with_brokers(&["run", &path, "--until-caught-up"]).succeeds();

        let has_timestamps = config.contains("event.timestamp");
        let ours = comparable_records(&rig, "ours", &name, has_timestamps);
        let published_writes = if config.contains("no_data") { 1 } else { 2 };
        assert_eq!(ours.len(), (payloads_for(&name).count() + 1) * published_writes, "{setup}");
        let mut theirs = Vec::new();
        wait_for(&format!("Debezium's records of {setup}"), || {
            let status = connect.status(&name).to_string();
            assert!(!status.contains("FAILED"), "{status}");
            theirs = comparable_records(&rig, "theirs", &name, has_timestamps);
            theirs.len() >= ours.len()
        });
        let mismatches = ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs);
        for (ours, theirs) in mismatches.take(3) {
            different.push(show_difference(setup, ours, theirs));
        }
    }
    assert!(different.is_empty(), "{}", different.join("\n"));
}

#[test]
fn the_common_setups_give_the_same_bytes_as_debezium() {
    assert_same_records(&common_setups());
}

#[test]
fn an_outbox_gives_the_same_avro_as_debezium() {
    assert_same_records(&avro_setups()[..2]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_avro_setups_give_the_same_bytes_as_debezium() {
    assert_same_records(&avro_setups()[2..]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_setups_give_the_same_bytes_as_debezium() {
    assert_same_records(&[converter_setups(), option_setups()].concat());
}
