//! The functions and tables that `outfall sql` installs for applications.

use crate::rig::*;

/// Returns a connector for `outfall.outbox`, which already holds one event. The SQL is installed a second time
/// after that event, which must do no harm.
fn with_schema() -> Rig {
    let mut rig = Rig::new();
    rig.install_sql();
    rig.pg.execute("SELECT outfall.emit('account', 'earlier', 'Opened', '{}')");
    rig.install_sql();
    rig.file.table = "outfall.outbox".into();
    rig.file.outbox = "backfill = true".into();
    rig
}

#[test]
fn emit_numbers_each_entity_without_gaps_in_commit_order() {
    let rig = with_schema();
    rig.catch_up();
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let mut client = rig.pg.client();
            scope.spawn(move || {
                for n in 0..100 {
                    let end = if (n + writer) % 4 == 0 { "ROLLBACK" } else { "COMMIT" };
                    let key = n % 3;
                    let sql =
                        format!("BEGIN; SELECT outfall.emit('account', 'k{key}', 'Moved', '{{}}'); {end}");
                    client.batch_execute(&sql).unwrap();
                }
            });
        }
    });
    rig.catch_up();
    let records = rig.records();
    // Three quarters of the 400 transactions commit, and there is one earlier event.
    assert_eq!(records.len(), 301);
    let mut counts = std::collections::HashMap::new();
    for record in records {
        let count = counts.entry(record.key.clone()).or_insert(0);
        *count += 1;
        assert_eq!(record.header("sequence"), Some(count.to_string()));
    }
}

#[test]
fn baggage_reaches_every_event_of_its_transaction_and_no_later_one() {
    let rig = with_schema();
    rig.catch_up();
    let mut client = rig.pg.client();
    client
        .batch_execute(
            r#"BEGIN; SELECT outfall.set_baggage('routing-key=k7,note="it''s"');
               SELECT outfall.emit('account', 'a', 'Numbered', '{}');
               SELECT outfall.emit('account', 'a', 'Unnumbered', '{}', numbered => false);
               SELECT outfall.emit('account', 'a', 'Own', '{}', '{"routing-key": "own"}');
               INSERT INTO outfall.outbox (aggregatetype, aggregateid, type, metadata) VALUES ('account', 'a', 'Plain', NULL);
               COMMIT; SELECT outfall.emit('account', 'a', 'Later', '{}')"#,
        )
        .unwrap();
    let error = client.batch_execute("SELECT outfall.emit('account', NULL, 'Keyless', '{}')").unwrap_err();
    assert!(error.as_db_error().unwrap().hint().unwrap().contains("numbered => false"));
    rig.catch_up();
    let summary = |record: &Record| {
        ["type", "sequence", "routing-key"].map(|name| record.header(name).unwrap_or("-".into())).join(" ")
    };
    let found: Vec<_> = rig.wait_for_records(6).iter().map(summary).collect();
    assert_eq!(
        found,
        ["Opened 1 -", "Numbered 1 k7", "Unnumbered - k7", "Own 2 own", "Plain - k7", "Later 3 -"]
    );
}

/// Each case has an event's own metadata, and the routing key, baggage and trace that its record must have.
const MERGES: [(&str, &str); 14] = [
    ("null", "k7 routing-key=k7,tenant=acme tx state"),
    ("{}", "k7 routing-key=k7,tenant=acme tx state"),
    (r#"{"traceparent": "own"}"#, "k7 routing-key=k7,tenant=acme own -"),
    (r#"{"routing-key": "own"}"#, "own routing-key=own,tenant=acme tx state"),
    (
        r#"{"routing-key": null, "baggage": "", "traceparent": null}"#,
        "k7 routing-key=k7,tenant=acme tx state",
    ),
    (r#"{"baggage": "tenant=own,user=1"}"#, "k7 routing-key=k7,tenant=own,user=1 tx state"),
    (r#"{"Baggage": "routing_key=own"}"#, "own routing-key=own,tenant=acme tx state"),
    ("\"\"", "k7 routing-key=k7,tenant=acme tx state"),
    (r#""own""#, "own routing-key=own,tenant=acme tx state"),
    ("\"#a comment\"", "k7 routing-key=k7,tenant=acme tx state"),
    (r#""baggage=routing_key=own""#, "own routing-key=own,tenant=acme tx state"),
    (r#""user=1""#, "k7 routing-key=k7,user=1,tenant=acme tx state"),
    (r#""traceparent=own\nuser=1""#, "k7 routing-key=k7,tenant=acme own -"),
    (r#""{\"traceparent\": \"own\"}""#, "k7 routing-key=k7,tenant=acme own -"),
];

/// The SQL is installed over that of the first release, as in an upgrade.
#[test]
fn the_transactions_context_is_merged_into_an_events_own_metadata() {
    let mut rig = Rig::new();
    rig.pg.execute(include_str!("formats/functions-v1.sql"));
    rig.install_sql();
    rig.file.table = "outfall.outbox".into();
    rig.file.extra_sections = format!("[[messages]]\ntopic = '{}'", rig.topic("account"));
    rig.catch_up();
    let writers = [
        "SELECT outfall.emit('account', 'a', 'Moved', '{}', METADATA)",
        "SELECT outfall.emit_message('account', 'a', 'Moved', '{}', METADATA)",
        "INSERT INTO outfall.outbox (aggregatetype, aggregateid, metadata) VALUES ('account', 'a', METADATA)",
    ];
    let mut expected = Vec::new();
    for (metadata, context) in MERGES {
        for writer in writers {
            let write = writer.replace("METADATA", &format!("'{metadata}'"));
            rig.pg.execute(&format!(
                "SELECT outfall.set_baggage('routing-key=k7,tenant=acme'), outfall.set_trace('tx', 'state'); {write}"
            ));
            expected.push(context);
        }
    }
    rig.catch_up();
    let context_of = |record: &Record| {
        let names = ["routing-key", "baggage", "traceparent", "tracestate"];
        names.map(|name| record.header(name).unwrap_or("-".into())).join(" ")
    };
    assert_eq!(Vec::from_iter(rig.wait_for_records(expected.len()).iter().map(context_of)), expected);
}

#[test]
fn an_application_can_emit_after_each_statement_of_an_upgrade() {
    let rig = Rig::new();
    rig.pg.execute(include_str!("formats/functions-v1.sql"));
    let upgrade = Bridge::spawn(outfall().arg("sql")).finish().succeeds().stdout;
    // Each part ends with the definition of a function.
    for part in upgrade.split_inclusive("\n$$;\n") {
        rig.pg.execute(part);
        rig.pg.execute("SELECT outfall.set_baggage('routing-key=k7'); SELECT outfall.emit('account', 'a', 'Moved', '{}')");
    }
    assert_eq!(
        rig.pg.column("SELECT DISTINCT metadata ->> 'baggage' FROM outfall.outbox"),
        ["routing-key=k7"]
    );
}

#[test]
fn a_working_table_of_a_newer_format_stops_the_connector() {
    let rig = with_schema();
    rig.pg.execute("COMMENT ON TABLE outfall.backfill IS 'Outfall format 2'");
    rig.stops_with("postgres-setup", &["outfall.backfill has format 2"]);
}
