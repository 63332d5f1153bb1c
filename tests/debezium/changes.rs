//! Given the same config and the same changes to ordinary tables, Outfall writes the same records as Debezium.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::apicurio::{AS_CONFLUENT, avro};
use super::records::show_difference;
use crate::rig::*;

const CREATE_TYPES: &str = "CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('sad', 'o,k', 'glad'); CREATE DOMAIN price AS numeric(8, 3);
    CREATE DOMAIN label AS varchar(20); CREATE DOMAIN stamp AS timestamp(3)";

/// Each column type, with sample values as text. The first value is an ordinary one, and the rest are edge cases.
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
/// One more than the longest list of values in `COLUMNS`, so that every column is NULL in some row.
const ROWS: usize = 7;

/// The differences from Debezium that `docs/migration.md` documents.
///
/// Each entry is a part of a setup's name (empty for all setups), a field, and a part of Debezium's value.
const KNOWN_DIFFERENCES: &[(&str, &str, &str)] = &[
    ("", "c_moods", r#""optional":false,"parameters""#),
    ("rewrite", "headers", r#"],["__op","d"]]"#),
    ("doubles", "blob", "null"),
    ("iso", "blob", "null"),
    ("iso", "c_time", "00:00:00Z"),
];

/// The name of the column for a type. For example, `numeric(6, 2)[]` gives `c_numeric62s`.
fn column_name(column_type: &str) -> String {
    format!("c_{}", column_type.replace("[]", "s").replace(['(', ')', ',', ' '], ""))
}

/// Creates the tables of `TABLES` in a new schema.
///
/// - `types` has a nullable column of each type, and its changes include the whole old row.
/// - `required` has a `NOT NULL` column of each type, and its changes include only the old key.
/// - `large` has values that Postgres stores out of line (TOAST).
/// - `keyless` has no key, and `coded` has a unique column but no primary key.
fn create_tables(rig: &Rig, schema: &str) {
    let columns = |constraint: &str| {
        String::from_iter(
            COLUMNS
                .iter()
                .map(|(column_type, _)| format!(", {} {column_type} {constraint}", column_name(column_type))),
        )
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

/// Inserts rows into every table, with ids that start at `first`.
fn insert_rows(rig: &Rig, schema: &str, first: usize) {
    let values = |row: usize| {
        let mut sql = String::new();
        for (_, samples) in COLUMNS {
            match samples.get(row) {
                Some(text) => sql += &format!(", '{text}'"),
                None => sql += ", NULL",
            }
        }
        sql
    };
    let rows = Vec::from_iter((0..ROWS).map(|row| format!("({} {})", first + row, values(row)))).join(",");
    rig.pg.execute(&format!(
        "INSERT INTO {schema}.types VALUES {rows}; INSERT INTO {schema}.required VALUES ({first}, 'eu' {}); INSERT INTO {schema}.keyless VALUES ({first}); INSERT INTO {schema}.coded VALUES ({first});
         INSERT INTO {schema}.large SELECT {first}, string_agg(md5(n::text), ''), decode(string_agg(md5(n::text), ''), 'hex'), jsonb_agg(md5(n::text)),
           array_agg(hashint4(n)), array_agg(md5(n::text)) FROM generate_series(1, 1000) n",
        values(0)
    ));
}

/// The configurations to compare. Each is a name, and the options that it adds to those in `config_for`.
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
        (
            "masks",
            json!({
                "key.converter.schemas.enable": true, "value.converter.schemas.enable": true, "skip.messages.without.change": true,
                "column.mask.with.3.chars": ".*\\.types\\.c_.*,.*\\.region", "column.truncate.to.2.chars": ".*\\.required\\.c_(uuid|jsonb|bytea|timestamptz)",
                "column.mask.hash.SHA-256.with.salt.a.b": ".*\\.required\\.c_(text|char5|int4)", "column.mask.hash.v2.MD5.with.salt.c": ".*\\.required\\.c_(varchar9|mood|label)",
            }),
        ),
        // Outfall always cuts a `numeric` without a precision, and Debezium does not.
        (
            "truncated",
            json!({
                "column.truncate.to.12.chars": ".*\\.types\\.c_(?!numeric$).*", "column.mask.hash.v2.SHA-1.with.salt.d": ".*\\.required\\.c_.*",
                "column.mask.with.0.chars": ".*\\.words", "decimal.handling.mode": "string",
            }),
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

/// The setups that write Avro. The items of an enum array differ, and would give the whole schema another id.
fn avro_setups() -> Vec<(&'static str, Value)> {
    let with = |options: &[(&str, &str)], mut more: Value| {
        more["column.exclude.list"] = json!(".*c_moods");
        avro(&[&AS_CONFLUENT, options].concat(), more)
    };
    let flat = |mut more: Value| {
        more["transforms"] = json!("outbox");
        more["~type"] = json!("io.debezium.transforms.ExtractNewRecordState");
        more
    };
    let by_record = (
        "apicurio.registry.artifact-resolver-strategy",
        "io.apicurio.registry.serde.avro.strategy.QualifiedRecordIdStrategy",
    );
    vec![
        ("avro_envelope", with(&[], json!({}))),
        (
            "avro_flat",
            with(
                &[],
                flat(json!({
                    "~delete.tombstone.handling.mode": "rewrite", "~add.fields": "op,table,source.db:database",
                    "column.mask.with.3.chars": ".*c_text,.*c_int4", "column.truncate.to.2.chars": ".*c_varchar9",
                    "time.precision.mode": "connect", "schema.name.adjustment.mode": "avro", "field.name.adjustment.mode": "avro",
                })),
            ),
        ),
        (
            "avro_plain",
            with(&[("connect.meta.data", "false"), by_record], json!({ "decimal.handling.mode": "double" })),
        ),
        (
            "avro_unicode",
            with(
                &[],
                flat(
                    json!({ "schema.name.adjustment.mode": "avro_unicode", "field.name.adjustment.mode": "avro_unicode" }),
                ),
            ),
        ),
    ]
}

const TABLES: [&str; 5] = ["types", "required", "large", "keyless", "coded"];

/// A record as JSON, without the fields that depend on the program, the clock or the position in the WAL.
fn comparable(record: &Record) -> Value {
    let mut value = match record.value.as_deref() {
        Some(bytes @ [0, ..]) => decoded(bytes),
        Some(bytes) => {
            serde_json::from_slice(bytes).unwrap_or_else(|_| json!(String::from_utf8_lossy(bytes)))
        }
        None => json!("no value"),
    };
    let payload = if value.get("schema").is_some() { &mut value["payload"] } else { &mut value };
    let is_from_snapshot = payload.get("op").is_some_and(|op| op == "r");
    set_to_null(payload, "/source", &["version", "sequence", "snapshot"]);
    if is_from_snapshot {
        set_to_null(payload, "/source", &["txId", "lsn", "ts_ms", "ts_us", "ts_ns"]);
    }
    set_to_null(payload, "", &["ts_ms", "ts_us", "ts_ns"]);
    let headers: Vec<_> = record
        .headers
        .iter()
        .filter(|(name, _)| !name.ends_with("runId"))
        .map(|(name, bytes)| (name, String::from_utf8_lossy(bytes)))
        .collect();
    let key = record.key.as_deref().map(|key| key.escape_ascii().to_string());
    json!({ "key": key, "value": value, "headers": headers })
}

/// An Avro value, with its schema and that schema's id. Only an envelope's bytes depend on the clock.
pub fn decoded(bytes: &[u8]) -> Value {
    let registry = Registry::shared();
    let id = u32::from_be_bytes(bytes[1..5].try_into().unwrap());
    let registered = registry.try_get(&format!("/schemas/ids/{id}")).unwrap();
    let schema: Value = serde_json::from_str(registered["schema"].as_str().unwrap()).unwrap();
    let payload = registry.decode(bytes);
    let bytes = payload.get("source").is_none().then(|| bytes[5..].escape_ascii().to_string());
    json!({ "schema_id": id, "schema": schema, "payload": payload, "bytes": bytes })
}

/// Sets those of `fields` that exist to null, in the object at the JSON pointer `parent`.
fn set_to_null(payload: &mut Value, parent: &str, fields: &[&str]) {
    for field in fields {
        if let Some(value) = payload.pointer_mut(&format!("{parent}/{field}")) {
            *value = Value::Null;
        }
    }
}

/// A field for which Outfall and Debezium wrote different JSON.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Difference {
    field: String,
    ours: String,
    theirs: String,
}

impl Difference {
    fn is_known(&self, setup: &str) -> bool {
        KNOWN_DIFFERENCES.iter().any(|(known_setup, field, theirs)| {
            setup.contains(known_setup) && *field == self.field && self.theirs.contains(theirs)
        })
    }
}

/// Adds the innermost fields that differ to `found`. A column's value is compared as a whole.
fn collect_differences(path: &str, ours: &Value, theirs: &Value, found: &mut BTreeSet<Difference>) {
    if ours == theirs {
        return;
    }
    let field = path.rsplit('/').next().unwrap();
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs))
            if !field.starts_with("c_") && ours.keys().eq(theirs.keys()) =>
        {
            for (name, value) in ours {
                collect_differences(&format!("{path}/{name}"), value, &theirs[name], found);
            }
        }
        // A schema lists its fields in an array.
        (Value::Array(ours), Value::Array(theirs)) if field == "fields" && ours.len() == theirs.len() => {
            for (ours, theirs) in ours.iter().zip(theirs) {
                let name = ours["field"].as_str().or(ours["name"].as_str()).unwrap();
                collect_differences(&format!("{path}/{name}"), ours, theirs, found);
            }
        }
        // In Avro, an optional record is the second branch of a union.
        (Value::Array(ours), Value::Array(theirs)) if field == "type" && ours[0] == theirs[0] => {
            collect_differences(path, &ours[1], &theirs[1], found);
        }
        _ => {
            found.insert(Difference {
                field: field.into(),
                ours: ours.to_string(),
                theirs: theirs.to_string(),
            });
        }
    }
}

/// One config for both programs. `${env:SIDE}` gives each of them its own slot and topics.
fn config_for(rig: &Rig, name: &str, options: &Value) -> Value {
    let mut overrides = json!({
        "name": name, "topic.prefix": name, "slot.name": format!("${{env:SIDE}}_{name}"), "publication.name": name,
        "table.include.list": null, "schema.include.list": name, "skipped.operations": "none", "topic.creation.default.partitions": 1,
        "key.converter": JSON_CONVERTER, "key.converter.schemas.enable": false, "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false,
        "transforms": "", "~type": null, "~route.topic.replacement": null, "transforms.side.type": "org.apache.kafka.connect.transforms.RegexRouter",
        "transforms.side.regex": "[^.]*[.](.*)", "transforms.side.replacement": "${env:SIDE}.$1",
    });
    overrides.as_object_mut().unwrap().extend(options.as_object().cloned().unwrap());
    // The transform that renames the topics comes after any transform of the setup.
    let transforms = format!("{},side", overrides["transforms"].as_str().unwrap());
    overrides["transforms"] = json!(transforms.trim_start_matches(','));
    rig.debezium_config(overrides)
}

/// Waits until Debezium has published as many records as Outfall for each table, and compares them.
fn compare_topics(rig: &Rig, connect: &RestClient, name: &str) -> BTreeSet<Difference> {
    let mut found = BTreeSet::new();
    for table in TABLES {
        // Only Debezium writes a tombstone without a key, so those are left out.
        let read = |side| -> Vec<Value> {
            let records = rig.kafka.visible_records(&format!("{side}.{name}.{table}"));
            records
                .iter()
                .filter(|record| record.key.is_some() || record.value.is_some())
                .map(comparable)
                .collect()
        };
        let ours = read("ours");
        assert!(ours.len() >= 4, "{name} {table}");
        let mut theirs = Vec::new();
        wait_for(&format!("Debezium's {} records of {name} {table}", ours.len()), || {
            let status = connect.status(name).to_string();
            assert!(!status.contains("FAILED"), "{name}: {status}");
            theirs = read("theirs");
            theirs.len() >= ours.len()
        });
        assert_eq!(ours.len(), theirs.len(), "{name} {table}");
        for part in ["key", "value"].into_iter().filter(|_| name.contains("avro")) {
            let versions = |side| Registry::shared().version_count(&format!("{side}.{name}.{table}-{part}"));
            assert_eq!(versions("ours"), versions("theirs"), "the subject of the {part} of {name} {table}");
        }
        for (ours, theirs) in ours.iter().zip(&theirs) {
            collect_differences("", ours, theirs, &mut found);
        }
    }
    found
}

/// Runs both programs under each setup, and fails on any difference that is not documented.
fn assert_same_records(setups: &[(&str, Value)]) {
    let mut rig = Rig::new();
    let connect = &Connect::shared().api;
    let mut unexpected = Vec::new();
    rig.variables.push(("SIDE", "ours".into()));
    rig.variables.push(("OUTFALL_DEBEZIUM_VERSION", "3.7".into()));
    rig.pg.execute(CREATE_TYPES);
    for (setup, options) in setups {
        let name = format!("{}_{setup}", rig.name);
        let config = config_for(&rig, &name, options);
        let path = rig.write_file(&format!("{name}.json"), config.to_string());
        let _delete_on_drop = DeleteOnDrop(connect, name.clone());

        // Both programs read these rows in their snapshots.
        create_tables(&rig, &name);
        insert_rows(&rig, &name, 10);
        connect.add(&name, &config, &rig.pg, &format!("theirs_{name}"));
        rig.run_with_brokers(&["run", &path, "--until-caught-up"]).succeeds();

        // Both stream these inserts, updates, key changes, deletes and truncates.
        insert_rows(&rig, &name, 20);
        for table in TABLES.map(|table| format!("{name}.{table}")) {
            let key = if table.ends_with("keyless") { "n" } else { "id" };
            rig.pg.execute(&format!("UPDATE {table} SET {key} = {key}; UPDATE {table} SET {key} = 1 WHERE {key} = 10; DELETE FROM {table}; TRUNCATE {table}"));
        }
        rig.run_with_brokers(&["run", &path, "--until-caught-up"]).succeeds();

        for difference in compare_topics(&rig, connect, &name) {
            if !difference.is_known(setup) {
                let Difference { field, ours, theirs } = difference;
                unexpected.push(show_difference(&format!("{setup} {field}"), &ours, &theirs));
            }
        }
    }
    assert!(unexpected.is_empty(), "{}", unexpected.join("\n"));
}

#[test]
fn every_type_and_kind_of_change_gives_the_same_records_as_debezium() {
    assert_same_records(&setups()[..3]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_setups_give_the_same_records_as_debezium() {
    assert_same_records(&setups()[3..]);
}

#[test]
fn every_type_gives_the_same_avro_as_debezium() {
    assert_same_records(&avro_setups()[..2]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_avro_setups_give_the_same_records_as_debezium() {
    assert_same_records(&avro_setups()[2..]);
}
