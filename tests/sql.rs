//! The SQL that applications use.

use crate::rig::*;

fn with_schema() -> Rig {
    let mut rig = Rig::new();
    rig.install_sql();
    rig.pg.execute("SELECT outfall.emit('account', 'earlier', 'Opened', '{}')");
    rig.install_sql();
    (rig.file.table, rig.file.outbox) = ("outfall.outbox".into(), "backfill = true".into());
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
                    client
                        .batch_execute(&format!(
                            "BEGIN; SELECT outfall.emit('account', 'k{}', 'Moved', '{{}}'); {end}",
                            n % 3
                        ))
                        .unwrap();
                }
            });
        }
    });
    rig.catch_up();
    let (records, mut counts) = (rig.records(), std::collections::HashMap::new());
    assert_eq!(records.len(), 301);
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
    let shown = |record: &Record| {
        ["type", "sequence", "routing-key"].map(|name| record.header(name).unwrap_or("-".into())).join(" ")
    };
    let found: Vec<_> = rig.wait_for_records(6).iter().map(shown).collect();
    assert_eq!(
        found,
        ["Opened 1 -", "Numbered 1 k7", "Unnumbered - k7", "Own 2 own", "Plain - k7", "Later 3 -"]
    );
}

#[test]
fn a_working_table_of_a_later_format_is_left_alone() {
    let rig = with_schema();
    rig.pg.execute("COMMENT ON TABLE outfall.backfill IS 'Outfall format 2'");
    rig.stops_with("postgres-setup", &["outfall.backfill has format 2"]);
}
