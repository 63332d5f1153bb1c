//! One file and the same rows, given to Debezium and to Outfall, make the same records.

use serde_json::{Value, json};

use crate::rig::*;

const TABLE: &str = "(id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL, \
    type text, payload jsonb, words text, blob bytea, account bigint, serial serial, part int, version int, is_final bool, \
    amount numeric(12, 2), at timestamp, zoned timestamptz, day date, tags text[], traceparent text, headers jsonb)";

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

/// Each is a name and the options that differ from the rig's. `TABLE` stands for the setup's own.
fn setups() -> Vec<(&'static str, Value)> {
    let (json, bytes) = (JSON_CONVERTER, "org.apache.kafka.connect.converters.ByteArrayConverter");
    let plain_json = |more: Value| {
        let mut options = json!({ "value.converter": json, "value.converter.schemas.enable": false });
        options.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        options
    };
    let typed = |place: &str| {
        ["account", "is_final", "amount", "at", "zoned", "day", "tags", "blob", "headers"]
            .map(|column| format!("{column}:{place}"))
            .join(",")
    };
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
            json!({ "~table.fields.additional.placement": typed("header") + ",type:header,id:header,type:header", "~table.field.event.timestamp": "at" }),
        ),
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
                json!({ "~table.expand.json.payload": true, "~table.fields.additional.placement": typed("envelope") + ",type:envelope:eventType" }),
            ),
        ),
        (
            "envelope_schema",
            json!({
                "value.converter": json, "~table.fields.additional.placement": typed("envelope"), "~route.by.field": "type",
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
        (
            "modes",
            plain_json(json!({
                "time.precision.mode": "connect", "decimal.handling.mode": "string", "binary.handling.mode": "hex",
                "~table.fields.additional.placement": typed("header") + "," + &typed("envelope"),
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
            json!({ "header.converter": json, "~table.fields.additional.placement": "type:header,account:header,zoned:header" }),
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

fn write_rows(rig: &Rig, table: &str) {
    let rows = PAYLOADS.iter().enumerate().map(|(n, payload)| {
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

/// Timestamps are the same only where a column gives them, and `runId` never is.
fn comparable(rig: &Rig, side: &str, name: &str, has_timestamps: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for kind in ["order", "invoice"] {
        for record in rig.kafka.records(&format!("{side}.{name}.{kind}")) {
            let text = |bytes: &Option<Vec<u8>>| bytes.as_ref().map(|bytes| bytes.escape_ascii().to_string());
            let headers = record.headers.iter().zip(&record.null_headers).map(|((name, value), is_null)| {
                (name, text(&Some(value.clone()).filter(|_| !is_null && !name.ends_with("runId"))))
            });
            let timestamp = (has_timestamps && record.value.is_some()).then_some(record.timestamp_ms);
            lines.push(format!(
                "{kind} {} {timestamp:?} {:?} {:?} {:?}",
                record.partition,
                text(&record.key),
                text(&record.value),
                Vec::from_iter(headers)
            ));
        }
    }
    lines
}

/// Both texts, from a little before their first difference.
pub fn contrast(what: &str, ours: &str, theirs: &str) -> String {
    let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
    let part = |text: &str| String::from_iter(text.chars().skip(same.saturating_sub(80)).take(200));
    format!("{what}:\n  ours   {}\n  theirs {}", part(ours), part(theirs))
}

fn compare(setups: &[(&str, Value)]) {
    let (mut rig, connect) = (Rig::new(), &Connect::shared().api);
    rig.variables.push(("SIDE", "ours".into()));
    rig.write("login", "user = postgres\n");
    let mut different = Vec::new();
    for (setup, options) in setups {
        let name = format!("{}_{setup}", rig.name);
        let mut config = rig.debezium(json!({
            "name": name, "topic.prefix": name, "slot.name": "${env:SIDE}_TABLE", "publication.name": name, "table.include.list": "public.TABLE",
            "~route.topic.replacement": "${env:SIDE}.TABLE.${routedByValue}",
        }));
        let own = rig.debezium(options.clone());
        for key in options.as_object().unwrap().keys().map(|key| key.replace('~', "transforms.outbox.")) {
            config[&key] = own[&key].clone();
        }
        config.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let text = json!({ "name": name, "config": config })
            .to_string()
            .replace("TAB?LE", &name.to_uppercase())
            .replace("TABLE", &name);
        let text = text.replace("FOLDER", rig.folder.to_str().unwrap());
        let (path, _hired) = (rig.write(&format!("{name}.json"), &text), Hired(connect, name.clone()));
        rig.pg.execute(&format!("CREATE TABLE {name} {TABLE}"));
        write_rows(&rig, &name);
        connect.must("POST", "/connectors", &serde_json::from_str(&text).unwrap());
        connect.wait_for_stream(&name, &rig.pg, &format!("theirs_{name}"));
        rig.with_brokers(&["run", &path, "--until-caught-up"]).succeeds();
        rig.pg.execute(&format!("UPDATE {name} SET is_final = true; DELETE FROM {name}"));
        write_rows(&rig, &name);
        rig.with_brokers(&["run", &path, "--until-caught-up"]).succeeds();
        let has_timestamps = text.contains("event.timestamp");
        let (ours, mut theirs) = (comparable(&rig, "ours", &name, has_timestamps), Vec::new());
        assert_eq!(
            ours.len(),
            (PAYLOADS.len() + 1) * if text.contains("no_data") { 1 } else { 2 },
            "{setup}"
        );
        wait_for(&format!("Debezium's records of {setup}"), || {
            assert!(!connect.status(&name).to_string().contains("FAILED"), "{}", connect.status(&name));
            theirs = comparable(&rig, "theirs", &name, has_timestamps);
            theirs.len() >= ours.len()
        });
        different.extend(
            ours.iter()
                .zip(&theirs)
                .filter(|(ours, theirs)| ours != theirs)
                .take(3)
                .map(|(ours, theirs)| contrast(setup, ours, theirs)),
        );
    }
    assert!(different.is_empty(), "{}", different.join("\n"));
}

#[test]
fn the_commonest_setups_give_debeziums_bytes() {
    compare(&setups()[..3]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_setups_give_debeziums_bytes() {
    compare(&setups()[3..]);
}
