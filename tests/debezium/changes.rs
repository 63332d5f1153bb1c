//! A file without the router and the same changes, given to Debezium and to Outfall, make the same records.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::records::contrast;
use crate::rig::*;

const TYPES: &str = "CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('sad', 'o,k', 'glad'); CREATE DOMAIN price AS numeric(8, 3);
    CREATE DOMAIN label AS varchar(20); CREATE DOMAIN stamp AS timestamp(3)";

/// Each type with its values as text, the usual one first.
const COLUMNS: &[(&str, &[&str])] = &[
    ("bool", &["true", "false"]),
    ("int2", &["7", "-32768"]),
    ("int4", &["7", "2147483647"]),
    ("int8", &["7", "-9223372036854775808"]),
    ("float4", &["1.1", "NaN", "Infinity", "-Infinity", "3.4e38", "-0"]),
    ("float8", &["1.1", "NaN", "Infinity", "-Infinity", "1e-300", "12345678.5"]),
    ("numeric(12, 2)", &["10.50", "NaN", "-0.01", "0", "-1.28"]),
    (
        "numeric",
        &[
            "10.50",
            "NaN",
            "Infinity",
            "-Infinity",
            "123456789012345678901234567890.000000000000000001",
            "1000",
        ],
    ),
    ("money", &["10.50", "-1234567.89"]),
    ("text", &["a \"b\" \\ é 😀", "", "\t\n"]),
    ("varchar(9)", &["abc", ""]),
    ("char(5)", &["ab", ""]),
    ("date", &["2026-01-31", "infinity", "-infinity", "0214-02-05 BC", "1582-10-10", "200000-01-01"]),
    ("time", &["12:00:00.000123", "24:00:00", "00:00:00"]),
    ("time(3)", &["12:00:00.123", "23:59:59.999"]),
    ("timetz", &["12:00:00.5+02", "00:30:00+05:30", "23:00:00-08"]),
    (
        "timestamp",
        &[
            "2026-01-31 12:00:00.000123",
            "infinity",
            "-infinity",
            "0214-02-05 10:00:00 BC",
            "1969-12-31 23:59:59.999999",
            "200000-01-01",
        ],
    ),
    ("timestamp(3)", &["2026-01-31 12:00:00.123", "infinity", "1900-01-01"]),
    (
        "timestamptz",
        &[
            "2026-01-31 12:00:00.5+02",
            "infinity",
            "-infinity",
            "0214-02-05 10:00:00+00 BC",
            "1969-12-31 23:59:59.999999+00",
            "200000-01-01",
        ],
    ),
    ("interval", &["1 year 2 months 3 days 04:05:06.78", "-1 day +00:00:01", "0", "-00:00:00.5"]),
    ("uuid", &["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    ("json", &["{\"a\":  1.10}", "null"]),
    ("jsonb", &["{\"b\": [1e2], \"a\": null}", "null"]),
    ("bytea", &["\\x00fffe3e", "\\x"]),
    ("bit(10)", &["1000000001", "0000000000"]),
    ("inet", &["192.168.0.1/24"]),
    ("int4range", &["[1,5)", "empty"]),
    ("hstore", &["a=>1, b=>NULL", ""]),
    ("mood", &["glad", "sad"]),
    ("price", &["1.5", "-2"]),
    ("label", &["abc"]),
    ("stamp", &["2026-01-31 12:00:00.123"]),
    ("int4[]", &["{1,2}", "{}", "{NULL,3}", "[0:1]={5,6}"]),
    ("int8[]", &["{1,2}", "{}", "{NULL}"]),
    ("bool[]", &["{t,f}", "{}", "{NULL}"]),
    ("float8[]", &["{1.5}", "{}", "{NULL,NaN}"]),
    ("text[]", &["{a,\"b c\",\"\\\"\"}", "{}", "{NULL,\"NULL\",\"\"}"]),
    ("numeric(6, 2)[]", &["{1.5}", "{}", "{NULL,-3}"]),
    ("uuid[]", &["{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}", "{}", "{NULL}"]),
    ("date[]", &["{2026-01-31}", "{}", "{NULL}"]),
    ("timestamp[]", &["{\"2026-01-31 12:00:00.5\"}", "{}", "{NULL}"]),
    ("timestamptz[]", &["{\"2026-01-31 12:00:00.5+02\"}", "{}", "{NULL}"]),
    ("jsonb[]", &["{\"{}\",1}", "{}", "{NULL}"]),
    ("bytea[]", &["{\"\\\\x00ff\"}", "{}", "{NULL}"]),
    ("mood[]", &["{glad,sad}", "{}"]),
];
const ROWS: usize = 7;

/// Those of `docs/tables.md`, each as a setup, a field and a part of what Debezium gives.
const KNOWN: &[(&str, &str, &str)] = &[
    ("", "c_moods", r#""optional":false,"parameters""#),
    ("rewrite", "headers", r#"],["__op","d"]]"#),
    ("doubles", "blob", "null"),
    ("iso", "blob", "null"),
    ("iso", "c_time", "00:00:00Z"),
];

fn column(kind: &str) -> String {
    format!("c_{}", kind.replace("[]", "s").replace(['(', ')', ',', ' '], ""))
}

/// `types` has every value, and keeps whole old rows. `required` keeps only its key, and has large values.
fn create(rig: &Rig, schema: &str) {
    let columns = |more: &str| {
        String::from_iter(COLUMNS.iter().map(|(kind, _)| format!(", {} {kind} {more}", column(kind))))
    };
    rig.pg.execute(&format!(
        "CREATE SCHEMA {schema}; CREATE TABLE {schema}.types (id int PRIMARY KEY {}); ALTER TABLE {schema}.types REPLICA IDENTITY FULL;
         CREATE TABLE {schema}.required (id int, region text DEFAULT 'eu' {}, count int NOT NULL DEFAULT 5, PRIMARY KEY (region, id));
         CREATE TABLE {schema}.large (id serial PRIMARY KEY, words text, blob bytea, document jsonb, numbers int[], names text[]);
         CREATE TABLE {schema}.keyless (n int); ALTER TABLE {schema}.keyless REPLICA IDENTITY FULL;
         CREATE TABLE {schema}.coded (id int NOT NULL UNIQUE); ALTER TABLE {schema}.coded REPLICA IDENTITY FULL",
        columns(""),
        columns("NOT NULL")
    ));
}

fn insert(rig: &Rig, schema: &str, first: usize) {
    let values = |row: usize| {
        String::from_iter(
            COLUMNS.iter().map(|(_, all)| all.get(row).map_or(", NULL".into(), |text| format!(", '{text}'"))),
        )
    };
    let rows = Vec::from_iter((0..ROWS).map(|row| format!("({} {})", first + row, values(row)))).join(",");
    rig.pg.execute(&format!(
        "INSERT INTO {schema}.types VALUES {rows}; INSERT INTO {schema}.required VALUES ({first}, 'eu' {}); INSERT INTO {schema}.keyless VALUES ({first}); INSERT INTO {schema}.coded VALUES ({first});
         INSERT INTO {schema}.large SELECT {first}, string_agg(md5(n::text), ''), decode(string_agg(md5(n::text), ''), 'hex'), jsonb_agg(md5(n::text)),
           array_agg(hashint4(n)), array_agg(md5(n::text)) FROM generate_series(1, 1000) n",
        values(0)
    ));
}

fn setups() -> Vec<(&'static str, Value)> {
    let unwrap = |more: Value| {
        let mut options =
            json!({ "transforms": "outbox", "~type": "io.debezium.transforms.ExtractNewRecordState" });
        options.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        options
    };
    let mode = |mode: &str| unwrap(json!({ "~delete.tombstone.handling.mode": mode }));
    let schemas = || json!({ "key.converter.schemas.enable": true, "value.converter.schemas.enable": true });
    vec![
        ("envelope", schemas()),
        (
            "rewrite",
            unwrap(json!({
                "~delete.tombstone.handling.mode": "rewrite-with-tombstone", "~add.fields": "op,table,source.db:database", "~add.headers": "op,source.schema",
                "decimal.handling.mode": "string", "binary.handling.mode": "hex", "interval.handling.mode": "string", "value.converter.schemas.enable": true,
                "column.exclude.list": ".*\\.c_text,.*\\.region,c_bool",
            })),
        ),
        ("unwrap", unwrap(json!({}))),
        ("unwrap_schemas", unwrap(schemas())),
        ("drop", mode("drop")),
        ("to_tombstone", mode("delete-to-tombstone")),
        ("marked", mode("rewrite")),
        (
            "doubles",
            json!({ "decimal.handling.mode": "double", "binary.handling.mode": "base64", "time.precision.mode": "connect", "tombstones.on.delete": false }),
        ),
        (
            "iso",
            json!({ "time.precision.mode": "isostring", "binary.handling.mode": "base64-url-safe", "unavailable.value.placeholder": "n/a" }),
        ),
        (
            "micro",
            json!({ "time.precision.mode": "microseconds", "skipped.operations": "d", "message.key.columns": ".*\\.types:c_int4,id" }),
        ),
        (
            "adaptive_micro",
            json!({ "time.precision.mode": "adaptive_time_microseconds", "key.converter": STRING_CONVERTER, "column.include.list": ".*\\.(id|n|c_time.*)" }),
        ),
        (
            "nano",
            json!({ "time.precision.mode": "nanoseconds", "column.exclude.list": ".*c_timestamp3?s?,.*c_stamp" }),
        ),
    ]
}

const TABLES: [&str; 5] = ["types", "required", "large", "keyless", "coded"];

/// Without what tells of the reader, the clock or the place in the WAL.
fn comparable(record: &Record) -> Value {
    let text = |bytes: &[u8]| {
        serde_json::from_slice(bytes).unwrap_or_else(|_| json!(String::from_utf8_lossy(bytes)))
    };
    let mut value = record.value.as_deref().map_or(json!("no value"), text);
    let payload = if value.get("schema").is_some() { &mut value["payload"] } else { &mut value };
    let is_read = payload.get("op").is_some_and(|op| op == "r");
    for (parent, names) in [
        ("/source", "version sequence snapshot"),
        ("/source", if is_read { "txId lsn ts_ms ts_us ts_ns" } else { "" }),
        ("", "ts_ms ts_us ts_ns"),
    ] {
        for name in names.split(' ') {
            payload.pointer_mut(&format!("{parent}/{name}")).map(Value::take);
        }
    }
    let headers = Vec::from_iter(
        record
            .headers
            .iter()
            .filter(|(name, _)| !name.ends_with("runId"))
            .map(|(name, it)| (name, String::from_utf8_lossy(it))),
    );
    json!({ "key": record.key.as_deref().map(String::from_utf8_lossy), "value": value, "headers": headers })
}

/// Each as a path and the two values there.
fn differences(path: &str, ours: &Value, theirs: &Value, found: &mut BTreeSet<(String, String, String)>) {
    let name = path.rsplit('/').next().unwrap();
    match (ours, theirs) {
        _ if ours == theirs => {}
        (Value::Object(a), Value::Object(b)) if !name.starts_with("c_") && a.keys().eq(b.keys()) => {
            a.iter().for_each(|(name, value)| differences(&format!("{path}/{name}"), value, &b[name], found))
        }
        (Value::Array(a), Value::Array(b)) if name == "fields" && a.len() == b.len() => a
            .iter()
            .zip(b)
            .for_each(|(a, b)| differences(&format!("{path}/{}", a["field"].as_str().unwrap()), a, b, found)),
        _ => drop(found.insert((name.into(), ours.to_string(), theirs.to_string()))),
    }
}

fn compare(setups: &[(&str, Value)]) {
    let (mut rig, connect, mut unknown) = (Rig::new(), &Connect::shared().api, Vec::new());
    rig.variables.push(("SIDE", "ours".into()));
    rig.pg.execute(TYPES);
    for (setup, options) in setups {
        let name = format!("{}_{setup}", rig.name);
        let mut more = json!({
            "name": name, "topic.prefix": name, "slot.name": format!("${{env:SIDE}}_{name}"), "publication.name": name,
            "table.include.list": null, "schema.include.list": name, "skipped.operations": "none", "topic.creation.default.partitions": 1,
            "key.converter": JSON_CONVERTER, "key.converter.schemas.enable": false, "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false,
            "transforms": "", "~type": null, "~route.topic.replacement": null, "transforms.side.type": "org.apache.kafka.connect.transforms.RegexRouter",
            "transforms.side.regex": "[^.]*[.](.*)", "transforms.side.replacement": "${env:SIDE}.$1",
        });
        more.as_object_mut().unwrap().extend(options.as_object().cloned().unwrap());
        more["transforms"] =
            json!(format!("{},side", more["transforms"].as_str().unwrap()).trim_start_matches(','));
        let config = rig.debezium(more);
        let (path, _hired) =
            (rig.write(&format!("{name}.json"), config.to_string()), Hired(connect, name.clone()));
        create(&rig, &name);
        insert(&rig, &name, 10);
        connect.add(&name, &config, &rig.pg, &format!("theirs_{name}"));
        rig.with_brokers(&["run", &path, "--until-caught-up"]).succeeds();
        insert(&rig, &name, 20);
        for table in TABLES.map(|table| format!("{name}.{table}")) {
            let key = if table.ends_with("keyless") { "n" } else { "id" };
            rig.pg.execute(&format!("UPDATE {table} SET {key} = {key}; UPDATE {table} SET {key} = 1 WHERE {key} = 10; DELETE FROM {table}; TRUNCATE {table}"));
        }
        rig.with_brokers(&["run", &path, "--until-caught-up"]).succeeds();
        let mut found = BTreeSet::new();
        for table in TABLES {
            let read = |side| {
                Vec::from_iter(
                    rig.kafka
                        .visible_records(&format!("{side}.{name}.{table}"))
                        .iter()
                        .filter(|record| record.key.is_some() || record.value.is_some())
                        .map(comparable),
                )
            };
            let (ours, mut theirs) = (read("ours"), Vec::new());
            assert!(ours.len() >= 4, "{setup} {table}");
            wait_for(&format!("Debezium's {} records of {setup} {table}", ours.len()), || {
                assert!(
                    !connect.status(&name).to_string().contains("FAILED"),
                    "{setup}: {}",
                    connect.status(&name)
                );
                theirs = read("theirs");
                theirs.len() >= ours.len()
            });
            assert_eq!(ours.len(), theirs.len(), "{setup} {table}");
            ours.iter().zip(&theirs).for_each(|(ours, theirs)| differences("", ours, theirs, &mut found));
        }
        let is_known = |name: &str, theirs: &str| {
            KNOWN
                .iter()
                .any(|(of, kind, known)| setup.contains(of) && *kind == name && theirs.contains(known))
        };
        let found = found.iter().filter(|(name, _, theirs)| !is_known(name, theirs));
        unknown.extend(found.map(|(name, ours, theirs)| contrast(&format!("{setup} {name}"), ours, theirs)));
    }
    assert!(unknown.is_empty(), "{}", unknown.join("\n"));
}

#[test]
fn every_type_and_kind_of_change_comes_out_as_debeziums() {
    compare(&setups()[..2]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn so_they_do_in_every_mode() {
    compare(&setups()[2..]);
}
