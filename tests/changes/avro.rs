//! Records whose schemas are derived from a table's columns, and kept in a registry.

use serde_json::json as value;

use super::*;

/// A type's name, a value, and an SQL expression for what a reader should get. In the expression, `$` is the column.
type Column = (&'static str, &'static str, &'static str);

const COLUMNS: &[Column] = &[
    ("boolean", "true", "$"),
    ("bit", "B'1'", "$::int = 1"),
    ("bit(12)", "B'101000000001'", "'010a'::text"),
    ("varbit", "B'0010'", "$::text"),
    ("smallint", "-32768", "$"),
    ("int", "2147483647", "$"),
    ("bigint", "-9223372036854775808", "$"),
    ("oid", "4294967295", "$::bigint"),
    ("real", "1.5", "$"),
    ("float8", "-0.1", "$"),
    ("float8", "'NaN'", "$"),
    ("real", "'-Infinity'", "$"),
    ("numeric(30, 4)", "-12345678901234567890.0050", "$::text"),
    ("numeric(9, 2) NOT NULL DEFAULT 2", "0", "$::text"),
    ("numeric(3, -2)", "12700", "to_hex(($ / 100)::int)"),
    ("numeric", "1.27", "jsonb_build_object('scale', scale($), 'value', to_hex(($ * 100)::int))"),
    ("money", "1234.56", "$::numeric::text"),
    ("text", "E'é😀\\n\"'", "$"),
    ("varchar(9) NOT NULL DEFAULT 'none'", "''", "$"),
    ("char(3)", "'a'", "$"),
    ("bytea", "'\\x00ff'", "encode($, 'hex')"),
    ("uuid", "gen_random_uuid()", "$"),
    ("json", "'{\"a\":  1}'", "$::text"),
    ("jsonb NOT NULL DEFAULT '{}'", "'{}'", "$::text"),
    ("float8 NOT NULL DEFAULT '-Infinity'", "2.5", "$"),
    ("jsonb", "'[1, null]'", "$::text"),
    ("xml", "'<a/>'", "$::text"),
    ("hstore", "'a=>1'", "replace(hstore_to_json($)::text, ' ', '')"),
    ("ltree", "'a.b'", "$::text"),
    ("tsvector", "'cat'", "$::text"),
    ("inet", "'10.0.0.0/8'", "$"),
    ("int4range", "'[1,5)'", "$::text"),
    ("mood", "'glad'", "$"),
    ("cents", "7", "$"),
    (
        "point",
        "'(1.5,-2.5)'",
        "jsonb_build_object('x', $[0], 'y', $[1], 'srid', null, 'wkb', '0101000000000000000000f83f00000000000004c0')",
    ),
    ("date", "'1969-12-31'", "$ - '1970-01-01'"),
    ("time(3)", "'23:59:59.999'", "(extract(epoch FROM $) * 1000)::bigint"),
    ("timestamp(3)", "'2024-02-29 12:00:00.001'", "(extract(epoch FROM $) * 1000)::bigint"),
    ("timetz", "'12:00+02'", "$ || ':00'"),
    (
        "timestamptz",
        "'2024-02-29 12:00:00.000001+02'",
        "to_char($ AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS.US\"Z\"')",
    ),
    ("interval", "'1 day 1.5 s'", "(extract(epoch FROM $) * 1000000)::bigint"),
    ("int[]", "'{1,NULL,-3}'", "$"),
    ("text[] NOT NULL", "'{\"a,b\",\"NULL\",\"\"}'", "$"),
    ("float8[]", "'{}'", "$"),
    ("numeric(5, 2)[]", "'{1.50,NULL}'", "$::text[]"),
    ("mood[]", "'{sad}'", "$"),
];
/// `times = "connect"` would round these.
const MICROSECOND_COLUMNS: &[Column] = &[
    ("time", "'00:00:00.000001'", "(extract(epoch FROM $) * 1000000)::bigint"),
    ("timestamp", "'1900-01-01 00:00:00.000001'", "(extract(epoch FROM $) * 1000000)::bigint"),
];

/// Returns a rig that publishes `table` with these extra keys, through the shared registry.
fn publishing(sql: &str, table: &str, keys: &str) -> Rig {
    let registry = registry_at(Registry::shared().port);
    capturing(sql, &format!("[[table]]\ntable = '{table}'\nbackfill = true\n{keys}\n{registry}"))
}

fn schema_id(encoded: &Option<Vec<u8>>) -> u32 {
    u32::from_be_bytes(encoded.as_ref().unwrap()[1..5].try_into().unwrap())
}

/// Returns the new row of each record, once as Python reads it and once as Java does.
fn read_by_peers(rig: &Rig, records: &[Record], reader_schema: Option<u32>) -> [Vec<Value>; 2] {
    let lines =
        String::from_iter(records.iter().map(|record| hex::encode(record.value.as_ref().unwrap()) + "\n"));
    let file = rig.write_file("values.txt", lines);
    let mut java = servers();
    java.args(["avro-java", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/ReadAvro.java")]);
    [peer("read_avro.py"), java].map(|mut reader| {
        reader.args([&Registry::shared().url(), &file]).args(reader_schema.map(|id| id.to_string()));
        run(&mut reader).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    })
}

#[test]
fn python_and_java_read_every_type_through_added_and_dropped_columns() {
    let has_negative_scales = Postgres::new(&[]).major_version() >= 15;
    for (times, more_columns) in [("adaptive", MICROSECOND_COLUMNS), ("connect", &[])] {
        let mut columns = [COLUMNS, more_columns].concat();
        columns.retain(|(kind, ..)| has_negative_scales || *kind != "numeric(3, -2)");
        let list = |part: &dyn Fn(usize, &Column) -> String| {
            Vec::from_iter(columns.iter().enumerate().map(|(index, column)| part(index, column))).join(", ")
        };
        let definitions = list(&|index, (kind, ..)| format!("c{index} {kind}"));
        let values = list(&|_, (_, value, _)| value.to_string());
        let nulls =
            list(&|_, (kind, value, _)| if kind.contains("NOT NULL") { value } else { "NULL" }.into());
        let expected = list(&|index, (.., read)| {
            let read = read.replace('$', &format!("c{index}"));
            format!("CASE WHEN c{index} IS NOT NULL THEN {read} END AS c{index}")
        });
        let sql = format!(
            "CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN cents AS int;
             CREATE TABLE things (id int PRIMARY KEY, {definitions}, dropped text); INSERT INTO things VALUES (1, {values}, 'old')"
        );
        let rig = publishing(&sql, "things", &format!("{AVRO}\n[types]\ntimes = '{times}'"));
        rig.catch_up();
        Registry::shared().set_level(&rig.topic("public.things-value"), "FULL_TRANSITIVE");
        rig.pg.execute(&format!(
            "INSERT INTO things VALUES (2, {nulls}, NULL);
             ALTER TABLE things ADD added bigint; INSERT INTO things VALUES (3, {values}, 'old', 3);
             ALTER TABLE things DROP dropped; INSERT INTO things VALUES (4, {values}, 4)"
        ));
        rig.catch_up();
        let records = changes(&rig, "things");
        assert_eq!(Registry::shared().version_count(&rig.topic("public.things-value")), 3);

        let stored = |extra: &str| -> Vec<Value> {
            let rows = rig.pg.column(&format!(
                "SELECT to_jsonb(r) FROM (SELECT id, {expected}, {extra} FROM things ORDER BY id) r"
            ));
            rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
        };
        let dropped = "CASE WHEN id IN (1, 3) THEN 'old' END AS dropped";
        for (reader, extra) in [(&records[0], dropped), (&records[3], "added")] {
            for rows in read_by_peers(&rig, &records, Some(schema_id(&reader.value))) {
                assert_eq!(rows, stored(extra), "{times}");
            }
        }
        rig.command("verify", &[]).succeeds();
    }
}

#[test]
fn every_kind_of_change_has_the_same_content_in_each_format() {
    let formats = ["json", "avro", "json-schema"];
    let mut sql = String::new();
    let mut sections = registry_at(Registry::shared().port);
    for (index, format) in formats.iter().enumerate() {
        let flat = "format = 'flat'\ndeletes = 'mark'\nadd_fields = { __op = 'op', __snapshot = 'snapshot', __xmin = 'xmin', __db = 'db' }";
        for (shape, keys) in [("whole", ""), ("flat", flat)] {
            sql += &ORDERS.replace("orders", &format!("{shape}{index}"));
            sql += &format!("; INSERT INTO {shape}{index} VALUES (1, 'old', repeat('x', 9000));");
            sections += &format!(
                "\n[[table]]\ntable = '{shape}{index}'\nbackfill = true\nkey_format = '{format}'\npayload_format = '{format}'\n{keys}"
            );
        }
    }
    let rig = capturing(&sql, &sections);
    rig.catch_up();
    let tables = |shape| [0, 1, 2].map(|index| format!("{shape}{index}"));
    for table in tables("whole").iter().chain(&tables("flat")) {
        rig.pg.execute(&format!(
            "INSERT INTO {table} VALUES (2, NULL, 'é'); UPDATE {table} SET state = 'paid'; UPDATE {table} SET id = 3 WHERE id = 2;
             DELETE FROM {table} WHERE id = 3"
        ));
    }
    rig.catch_up();
    rig.command("verify", &[]).succeeds();
    rig.pg.execute("TRUNCATE whole0, whole1, whole2");
    rig.catch_up();

    let content = |record: &Record| {
        let mut value = json(&record.value);
        if let Some(source) = value.get("source").cloned() {
            let lsn = source["lsn"].to_string();
            assert!(source["sequence"].as_str().unwrap().ends_with(&format!(",\"{lsn}\"]")), "{source}");
            assert_eq!(source["ts_us"].as_i64().unwrap() / 1000, source["ts_ms"]);
            value = value!([
                value["before"],
                value["after"],
                value["op"],
                source["snapshot"],
                source["db"],
                source["xmin"]
            ]);
        }
        value!([json(&record.key), value, record.header("__debezium.oldkey")])
    };
    for shape in ["whole", "flat"] {
        let [plain, avro, with_schema] =
            tables(shape).map(|table| Vec::from_iter(changes(&rig, &table).iter().map(content)));
        assert!(plain.len() >= 7);
        assert_eq!(avro, plain);
        assert_eq!(with_schema, plain);
    }
}

#[test]
fn verify_resync_and_tail_read_avro_records() {
    let sql = "CREATE TABLE prices (id int PRIMARY KEY, \"unit price\" numeric(9, 2) NOT NULL);
        INSERT INTO prices SELECT n, n FROM generate_series(1, 5) n";
    let mut rig = publishing(sql, "prices", AVRO);
    rig.catch_up();
    let sections = rig.file.extra_sections.clone();
    rig.file.extra_sections = sections.replace("backfill", "operations = ['insert']\nbackfill");
    rig.pg.execute("DELETE FROM prices WHERE id = 1; UPDATE prices SET \"unit price\" = 0.5 WHERE id = 2");
    rig.catch_up();
    rig.file.extra_sections = sections;

    // The table's present schema is not registered yet, and `verify` leaves it so.
    rig.pg.execute("ALTER TABLE prices ADD note text");
    let report = &rig.command("verify", &["--json"]).exits(1).json()["tables"][0];
    assert_eq!(report["keys"], value!({ "extra": [r#"{"id":1}"#], "stale": [r#"{"id":2}"#] }));
    assert_eq!(report["stale_columns"], value!(["unit_price"]));
    assert_eq!(Registry::shared().version_count(&rig.topic("public.prices-value")), 1);

    let _bridge = rig.start();
    rig.command("resync", &["--table", "prices", "--yes"]).succeeds().says(&["deleted 1 key"]);
    rig.command("verify", &[]).succeeds();
    let tail = rig.command("tail", &["--from-beginning", "--until-end", "--key", r#"{"id":2}"#]).succeeds();
    tail.says(&[r#""unit_price":2.00"#, r#""unit_price":0.50"#]).never_says(r#""id":3"#);
}

#[test]
fn a_key_with_an_earlier_schema_is_deleted_only_if_its_row_is_gone_or_the_file_says_so() {
    for format in ["avro", "json-with-schema"] {
        let sql = "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1), (2)";
        let mut rig = publishing(sql, "orders", &format!("key_format = '{format}'"));
        rig.catch_up();
        rig.pg.execute("ALTER TABLE orders ALTER id TYPE bigint USING CASE id WHEN 2 THEN 3 ELSE id END");
        let tombstones = |rig: &Rig| {
            let keys = changes(rig, "orders")
                .into_iter()
                .filter(|record| record.value.is_none())
                .map(|record| json(&record.key));
            Vec::from_iter(keys.map(|key| key.get("payload").unwrap_or(&key)["id"].clone()))
        };
        rig.catch_up().says(&["left 1 key", "reencoded_keys"]);
        assert_eq!(tombstones(&rig), [2]);
        rig.command("status", &[]).says(&["earlier schema of their key", "reencoded_keys", "--dismiss"]);
        rig.command("verify", &[]).succeeds().says(&["1 row under an earlier schema"]);

        rig.file.extra_sections =
            rig.file.extra_sections.replace("backfill", "reencoded_keys = 'delete'\nbackfill");
        rig.command("verify", &[]).exits(1);
        rig.command("resync", &["--table", "orders", "--yes"]).succeeds();
        rig.catch_up();
        assert_eq!(tombstones(&rig), [2, 1]);
        rig.command("status", &[]).never_says("stale");
    }
}

#[test]
fn with_ids_in_headers_a_resync_deletes_no_key_of_an_earlier_schema() {
    let sql = "CREATE TABLE prices (id int PRIMARY KEY, region int NOT NULL DEFAULT 1); INSERT INTO prices VALUES (1), (2)";
    let mut rig = publishing(sql, "prices", &format!("{AVRO}\non_migration = 'ignore'"));
    let in_headers = "[registry]\nids = 'apicurio-global'\nid_place = 'header'";
    rig.file.extra_sections = rig.file.extra_sections.replace("[registry]", in_headers).replace("/v6", "");
    rig.catch_up();
    rig.pg.execute("ALTER TABLE prices DROP CONSTRAINT prices_pkey, ADD PRIMARY KEY (id, region)");
    rig.catch_up();
    let sections = rig.file.extra_sections.clone();
    rig.file.extra_sections = sections.replace("backfill", "operations = ['insert']\nbackfill");
    rig.pg.execute("INSERT INTO prices VALUES (3); DELETE FROM prices WHERE id = 3");
    rig.catch_up();
    rig.file.extra_sections = sections;

    let _bridge = rig.start();
    rig.command("resync", &["--table", "prices", "--yes"]).succeeds().says(&["deleted 1 key", "left 2 keys"]);
    let tail = rig
        .command("tail", &["--from-beginning", "--until-end", "--key", r#"{"id":3,"region":1}"#])
        .succeeds();
    tail.says(&[r#""op":"c""#, r#""op":"d""#]);
}

#[test]
fn subjects_follow_their_strategies_and_a_pipeline_can_register_them() {
    let keys = format!("{AVRO}\nkey_subject = 'record'\nsubject = 'topic-record'\ntopic = 'TOPIC'");
    let mut rig = publishing(&format!("{ORDERS}; INSERT INTO orders VALUES (1)"), "orders", &keys);
    let topic = rig.topic("all");
    rig.file.extra_sections = rig.file.extra_sections.replace("TOPIC", &topic) + "\nregister = false";
    let subjects =
        [rig.topic("public.orders.Key"), format!("{topic}-{}", rig.topic("public.orders.Envelope"))];
    let version_counts = || subjects.each_ref().map(|subject| Registry::shared().version_count(subject));

    rig.command("check", &[]).exits(1).says(&[&subjects[1], "`registry.register` is false"]);
    rig.stops_with("schema-refused", &["public.orders is blocked", "outfall contracts register"]);
    assert_eq!(version_counts(), [0, 0]);
    Bridge::spawn(rig.outfall().args(["contracts", "register", &rig.connector_path()])).finish().succeeds();
    assert_eq!(version_counts(), [1, 1]);
    rig.command("check", &[]).succeeds();
    rig.catch_up();
    assert_eq!(json(&rig.kafka.records(&topic)[0].value)["after"]["id"], 1);
}

#[test]
fn no_schema_shows_an_excluded_column_or_a_masked_default() {
    let sql = format!(
        "CREATE TABLE people (id int PRIMARY KEY, ssn text NOT NULL DEFAULT '{MARKER}', email text NOT NULL DEFAULT '{MARKER}');
         INSERT INTO people VALUES (1)"
    );
    let keys =
        format!("{AVRO}\nexcept_columns = ['ssn']\nmask = [{{ columns = ['email'], hash = 'pepper' }}]");
    let rig = publishing(&sql, "people", &keys);
    rig.catch_up();
    let schema = Registry::shared()
        .try_get(&format!("/subjects/{}/versions/1", rig.topic("public.people-value")))
        .unwrap()
        .to_string();
    assert!(schema.contains("email") && !schema.contains("ssn") && !schema.contains(MARKER), "{schema}");
    assert_nothing_leaked(&rig, &["people"]);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let mut rig = capturing("CREATE TABLE odd (id int PRIMARY KEY, \"a b\" int, \"a-b\" int)", "");
    let registry = registry_at(Registry::shared().port);
    for (keys, words) in [
        (AVRO.to_owned(), "Add a [registry]"),
        (format!("subject = 'record'\n{registry}"), "has no effect"),
        (format!("header_format = 'avro'\n{registry}"), "header_format"),
        (format!("{AVRO}\n{registry}"), "\"a b\" and \"a-b\" would both be the field \"a_b\""),
    ] {
        rig.file.extra_sections = format!("[[table]]\ntable = 'odd'\nbackfill = false\n{keys}");
        assert!(!rig.command("check", &[]).says(&[words]).status.success());
    }
    rig.file.extra_sections =
        rig.file.extra_sections.replace("backfill", "field_names = 'avro-unicode'\nbackfill");
    rig.catch_up();
    rig.pg.execute("INSERT INTO odd VALUES (1, 2, 3)");
    rig.catch_up();
    assert_eq!(new_rows(&rig, "odd"), [r#"{"a_u0020b":2,"a_u002db":3,"id":1}"#]);
}

#[test]
fn an_outbox_registers_each_payloads_schema_and_a_refused_one_is_a_bad_event() {
    let mut rig = Rig::new();
    let proxy = Proxy::plain(Registry::shared().port);
    rig.file.outbox = format!("{AVRO}\nexpand = true\non_error = 'dead-letter'");
    rig.file.extra_sections = registry_at(proxy.port());
    let emit = |key, payload| {
        rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) VALUES ('{key}', '{payload}')"))
    };
    let bridge = rig.start();
    let first = value!({ "amount": 1, "lines": [{ "sku": "a" }] });
    emit("alice", first.clone());
    rig.wait_for_records(1);
    let subject = rig.topic("account-value");
    Registry::shared().set_level(&subject, "BACKWARD");
    emit("bob", value!({ "amount": "one" }));
    bridge.wait_for_log("the field \"amount\"");

    // An outage says nothing about an event, so the connector waits for the registry.
    proxy.set(NetworkCondition::Refuse);
    emit("alice", first.clone());
    emit("carol", value!({ "amount": 5_000_000_000_i64 }));
    rig.wait_for_records(2);
    bridge.wait_for_log("registry-unavailable");
    proxy.set(NetworkCondition::Normal);
    let mut records = rig.wait_for_records(3);
    records.sort_by_key(|record| record.header("position"));
    let contents =
        Vec::from_iter(records.iter().map(|record| value!([json(&record.key), json(&record.value)])));
    assert_eq!(
        contents,
        [
            value!(["alice", first]),
            value!(["alice", first]),
            value!(["carol", { "amount": 5_000_000_000_i64 }])
        ]
    );
    assert_eq!(bridge.metric("outfall_dead_letters", ""), Some(1.0));

    Registry::shared().set_level(&subject, "NONE");
    wait_for("the retried event", || {
        Bridge::spawn(rig.outfall().args(["dead-letters", "retry", &rig.connector_path(), "--all"])).finish();
        rig.records().len() == 4
    });
    rig.command("verify", &[]).succeeds();
}
