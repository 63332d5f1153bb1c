//! What a record holds: key, partition, value, timestamp and headers.

use crate::rig::*;

/// Returns the record's headers as `name=value`, except `position` and `commit-time`, which differ on each run.
fn headers(record: &Record) -> Vec<String> {
    let shown = record.headers.iter().filter(|(name, _)| name != "position" && name != "commit-time");
    shown.map(|(name, value)| format!("{name}={}", String::from_utf8_lossy(value))).collect()
}

#[test]
fn a_record_has_its_columns_its_metadata_and_its_commit_time() {
    let mut rig = Rig::with(&["track_commit_timestamp = on"]);
    rig.pg.execute("ALTER TABLE outbox ADD sequence int");
    rig.file.outbox = "headers = { event-id = 'id' }".into();
    rig.catch_up();
    rig.pg.execute(
        r#"INSERT INTO outbox (aggregateid, sequence, payload, metadata) VALUES ('é"1', 4, '{"a": 1}',
           '{"routingKey": "k 7", "baggage": "tenant=acme", "n": 1234567890123456789.50, "no": null, "id": "forged", "traceparent": "00-ab"}');
           INSERT INTO outbox (aggregateid, type, payload) VALUES (NULL, NULL, NULL), ('', 'Empty', '{}')"#,
    );
    rig.catch_up();
    let records = rig.wait_for_records(3);
    assert_eq!(records[0].key.as_deref(), Some("é\"1".as_bytes()));
    assert_eq!(records[0].text(), "{\"a\": 1}");
    let mut found = headers(&records[0]);
    found.sort();
    let expected = [
        "baggage=routing-key=k%207,tenant=acme",
        "event-id=1",
        "id=1",
        "n=1234567890123456789.50",
        "routing-key=k 7",
        "sequence=4",
        "traceparent=00-ab",
        "type=Moved",
    ];
    assert_eq!(found, expected);
    let committed_ms = rig.pg.number(
        "SELECT floor(extract(epoch FROM pg_xact_commit_timestamp(xmin)) * 1000) FROM outbox WHERE id = 1",
    );
    assert_eq!(records[0].header("commit-time"), Some(committed_ms.to_string()));
    assert!(records[0].timestamp_ms > committed_ms, "the timestamp is the time of publishing");

    // A NULL column gives no key, value or header.
    assert_eq!(records[1].key, None);
    assert_eq!(records[1].value, None);
    assert_eq!(headers(&records[1]), ["id=2", "event-id=2"]);

    // An empty key is still a key, and is hashed like any other.
    assert_eq!(records[2].key.as_deref(), Some(&[][..]));
    assert_eq!(records[2].partition, java_partition(b"", 3));
}

#[test]
fn the_routing_key_is_read_from_every_form_of_metadata() {
    let rig = Rig::new();
    rig.pg.execute("DROP TRIGGER note ON outbox; ALTER TABLE outbox ALTER metadata TYPE text");
    rig.catch_up();
    let tagged = [
        r#"{"routing-key": "k7"}"#,
        r#"{"SD-Routing-Key": "k7"}"#,
        r#"{"baggage": "a=b,routing_key=k7"}"#,
        "tenant=acme, routing-key=k%37",
        "k7",
        "#Fri Dec 25\nbaggage=routing-key\\=k7\n",
    ];
    let untagged = ["", "{}", "null", r#"{"routing-key": ""}"#];
    let mut client = rig.pg.client();
    for text in tagged.iter().chain(&untagged) {
        client.execute("INSERT INTO outbox (metadata) VALUES ($1)", &[text]).unwrap();
    }
    rig.catch_up();
    let keys: Vec<_> = rig.records().iter().map(|record| record.header("routing-key")).collect();
    assert_eq!(keys, [vec![Some("k7".to_owned()); tagged.len()], vec![None; untagged.len()]].concat());
}

#[test]
fn allow_lists_narrow_the_headers_and_never_drop_the_routing_key() {
    let mut rig = Rig::new();
    rig.file.outbox = "metadata_headers = ['tenant']\n[routing]\nheader = 'x-route'\nbaggage_member = 'sd-routing-key'\nbaggage_allow = ['keep']".into();
    rig.catch_up();
    rig.pg.execute(r#"INSERT INTO outbox (metadata) VALUES ('{"tenant": "t", "email": "e", "baggage": "secret=1,keep=2,routing-key=k7"}')"#);
    rig.catch_up();
    assert_eq!(
        headers(&rig.records()[0]),
        ["id=1", "type=Moved", "x-route=k7", "baggage=sd-routing-key=k7,keep=2", "tenant=t"]
    );
}

#[test]
fn keys_get_the_same_partition_as_in_java_and_keep_it_when_the_topic_grows() {
    let rig = Rig::new();
    rig.kafka.create_topic(&rig.topic("account"), 50, &[]);
    rig.catch_up();
    let insert_keys =
        "INSERT INTO outbox (aggregateid) SELECT repeat('ü', n % 5) || n FROM generate_series(1, 1000) n";
    rig.pg.execute(insert_keys);
    rig.catch_up();
    rig.kafka.grow_topic(&rig.topic("account"), 60);
    rig.pg.execute(insert_keys);
    rig.catch_up().says(&["has grown to 60 partitions"]);
    let records = rig.records();
    assert_eq!(records.len(), 2000);
    for record in records {
        assert_eq!(record.partition, java_partition(record.key.as_ref().unwrap(), 50));
    }
}

#[test]
fn payload_bytes_are_what_postgres_prints_whatever_the_type() {
    let json = r#"{"n":1234567890123456789, "d":106.000000000000000001,"a":[],"z":null}"#;
    for (column_type, value, expected) in [
        ("json", json, json.as_bytes()),
        ("text", "", b""),
        ("text", "a\tb\\n", b"a\tb\\n"),
        ("blob", r"\x00ff5c", b"\x00\xff\\"),
    ] {
        let mut rig = Rig::new();
        rig.file.outbox = "backfill = true".into();
        rig.pg.execute(&format!(
            "CREATE DOMAIN blob AS bytea; DROP TABLE outbox; CREATE TABLE outbox (id serial, aggregatetype text, aggregateid {column_type}, payload {column_type})"
        ));
        for _ in ["backfilled", "streamed"] {
            rig.pg.execute(&format!("INSERT INTO outbox VALUES (DEFAULT, 'account', '{value}', '{value}')"));
            rig.catch_up();
        }
        let found: Vec<_> =
            rig.records().into_iter().map(|record| (record.key.unwrap(), record.value.unwrap())).collect();
        assert_eq!(found, vec![(expected.to_vec(), expected.to_vec()); 2], "{column_type}");
    }
}

#[test]
fn odd_session_settings_and_special_values_change_no_byte_between_snapshot_and_stream() {
    let mut rig = Rig::new();
    let columns = [
        ("timestamptz", "2026-01-02 03:04:05+00"),
        ("timestamptz", "infinity"),
        ("date", "0214-02-05 BC"),
        ("timestamp", "200000-01-01 00:00:00"),
        ("interval", "1 day 02:00:00"),
        ("float8", "0.30000000000000004"),
        ("numeric", "NaN"),
        ("bytea", r"\x00ff"),
        ("bool", "t"),
        ("char(3)", "a  "),
        ("inet", "10.0.0.1"),
        ("money", "$1,000.50"),
    ];
    rig.file.outbox = "backfill = true".into();
    for (n, (column_type, value)) in columns.iter().enumerate() {
        rig.pg.execute(&format!("ALTER TABLE outbox ADD c{n} {column_type} DEFAULT '{value}'"));
        rig.file.outbox += &format!("\nheaders.c{n} = 'c{n}'");
    }
    rig.pg.execute("CREATE ROLE odd SUPERUSER LOGIN");
    let settings = [
        "DateStyle = 'German, DMY'",
        "TimeZone = 'Asia/Kathmandu'",
        "IntervalStyle = iso_8601",
        "bytea_output = escape",
        "extra_float_digits = -5",
        "client_encoding = LATIN1",
        "search_path = nowhere",
        "standard_conforming_strings = off",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
        "quote_all_identifiers = on",
        "statement_timeout = 200",
        "idle_in_transaction_session_timeout = 200",
    ];
    for setting in settings {
        rig.pg.execute(&format!("ALTER ROLE odd SET {setting}"));
    }
    rig.file.url = rig.file.url.replace("postgres@", "odd@");
    for _ in ["backfilled", "streamed"] {
        rig.pg.execute("INSERT INTO outbox (payload) VALUES ('\"é€\"')");
        rig.catch_up();
    }
    rig.assert_exactly_once();
    for record in rig.records() {
        let found: Vec<_> = (0..columns.len()).map(|n| record.header(&format!("c{n}")).unwrap()).collect();
        assert_eq!(found, columns.map(|(_, value)| value));
    }
}

#[test]
fn other_encodings_arrive_as_utf8_and_sql_ascii_as_its_bytes() {
    for (encoding, stored, expected) in
        [("LATIN1", r"caf\351", "café".as_bytes()), ("SQL_ASCII", r"caf\377", b"caf\xff")]
    {
        let mut rig = Rig::new();
        rig.pg.execute(&format!("CREATE DATABASE legacy ENCODING '{encoding}' TEMPLATE template0"));
        rig.pg.database = "legacy".into();
        rig.file.url = rig.pg.url();
        rig.file.outbox = "backfill = true".into();
        rig.pg.execute("CREATE TABLE outbox (id serial, aggregatetype text, aggregateid text, payload text, metadata text)");
        for _ in ["backfilled", "streamed"] {
            rig.pg.execute(&format!(
                "INSERT INTO outbox VALUES (DEFAULT, 'account', E'{stored}', E'{stored}', E'{stored}')"
            ));
            rig.catch_up();
        }
        // A repair must recognise both rows as published, whatever their encoding.
        rig.recover("--from-table").says(&["0 rows at present"]);
        let records = rig.records();
        assert_eq!(records.len(), 2);
        for record in records {
            assert_eq!(record.key.as_deref(), Some(expected), "{encoding}");
            assert_eq!(record.value.as_deref(), Some(expected), "{encoding}");
            assert!(record.headers.contains(&("routing-key".into(), expected.into())));
        }
    }
}

#[test]
fn toasted_payloads_arrive_whole_and_updates_and_deletes_are_not_published() {
    let mut rig = Rig::new();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[("max.message.bytes", "8000000")]);
    rig.pg.execute(
        "ALTER TABLE outbox ALTER payload SET STORAGE EXTERNAL; CREATE PUBLICATION everything FOR ALL TABLES",
    );
    rig.file.postgres = "publication = 'everything'".into();
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO outbox (payload) SELECT (SELECT to_jsonb(string_agg(md5(random()::text), '')) FROM generate_series(1, size)) FROM unnest('{200,150000}'::int[]) size;
         UPDATE outbox SET type = 'Changed'; INSERT INTO outbox DEFAULT VALUES; DELETE FROM outbox; TRUNCATE outbox",
    );
    rig.catch_up();
    rig.assert_exactly_once();
}
