//! How the sequence guard treats records with a routing key. `clients/vectors/inbox.json` has the single cases.

use serde_json::{Value, json};

use crate::rig::*;

/// `deliver` does what a kit does with one record of the entity `key`. The handler fails if `fails` is set.
fn install_deliver(rig: &Rig, consumer: &Value) {
    rig.pg.execute(&format!(
        "CREATE OR REPLACE FUNCTION deliver(key text, id text, sequence int, routing_key text, fails bool) RETURNS void
         LANGUAGE plpgsql AS $$ DECLARE a record; e record; due record; BEGIN
            IF fails THEN INSERT INTO poisons VALUES (id); END IF;
            SELECT * INTO a FROM outfall.admit('{consumer}', CASE WHEN fails THEN 'park' ELSE 'handle' END, 't', 0, 0, 0,
                key::bytea, NULL, ARRAY['id', id, 'sequence', sequence::text, 'routing-key', routing_key]::bytea[]);
            IF a.verdict = 'handle' THEN INSERT INTO journal (account, id, routing_key) VALUES (key, id, routing_key); END IF;
            IF fails THEN PERFORM outfall.bury(a.entity, a.number, 'failed'); END IF;
            LOOP
                SELECT p.* INTO due FROM outfall.entities t JOIN outfall.parked p ON p.number = t.next WHERE t.entity = a.entity;
                EXIT WHEN NOT FOUND;
                IF encode(outfall.header(due.headers, 'id'), 'escape') IN (TABLE poisons) THEN
                    PERFORM outfall.bury(a.entity, due.number, 'failed');
                ELSE
                    INSERT INTO journal (account, id, routing_key)
                    SELECT deliver.key, encode(outfall.header(t.headers, 'id'), 'escape'), encode(outfall.header(t.headers, 'routing-key'), 'escape')
                    FROM outfall.take(a.entity) t;
                END IF;
            END LOOP;
         END $$"
    ));
}

fn consumer(service: &str, has_inbox: bool, first: Option<i64>, on_gap: &str) -> Value {
    json!({
        "service": service, "sandbox": "", "inbox": has_inbox, "guard": true, "first": first,
        "on_gap": on_gap, "gap_timeout_ms": 0, "max_parked": 10_000,
    })
}

#[test]
fn the_guard_finds_a_routing_key_exactly_where_the_gates_do() {
    let rig = Rig::for_consumers();
    let vectors: Value = serde_json::from_str(include_str!("../clients/vectors/headers.json")).unwrap();
    let literal = |part: &Value| match part {
        Value::Null => "NULL".to_owned(),
        Value::String(text) => format!("convert_to($text${text}$text$, 'UTF8')"),
        _ => format!("decode('{}', 'hex')", part["hex"].as_str().unwrap()),
    };
    for case in vectors["cases"].as_array().unwrap() {
        let headers = case["headers"].as_array().unwrap().iter().flat_map(|pair| pair.as_array().unwrap());
        let sql = format!(
            "SELECT outfall.is_tagged(ARRAY[{}]::bytea[])",
            Vec::from_iter(headers.map(literal)).join(", ")
        );
        assert_eq!(rig.pg.text(&sql) == "t", !case["key"].is_null(), "{}", case["name"]);
    }
}

/// Real events arrive in order, some of them twice. Between them come tagged records with random numbers, of which
/// some fail. Only a tagged record that is in its turn never fails here, because that one may block its entity.
#[test]
fn no_tagged_record_out_of_turn_holds_back_or_replaces_a_real_event() {
    let rig = Rig::for_consumers();
    let mut random = fastrand::Rng::with_seed(23);
    for (round, (has_inbox, first)) in
        [(true, Some(1)), (false, Some(1)), (true, None), (false, None)].into_iter().enumerate()
    {
        install_deliver(&rig, &consumer(&format!("s{round}"), has_inbox, first, "wait"));
        for entity in 0..15 {
            let key = format!("{round}.{entity}");
            // Without `first`, the consumer joins an entity in the middle of its events.
            let start = first.unwrap_or(5);
            let mut sql = String::new();
            for real in start..start + 8 {
                for _ in 0..random.usize(..3) {
                    let id = format!("test-{}", random.u64(..));
                    let number = random.i64(1..16);
                    let fails = number < real && real > start && random.bool();
                    sql += &format!("SELECT deliver('{key}', '{id}', {number}, 'k7', {fails});")
                        .repeat(random.usize(1..3));
                }
                sql += &format!("SELECT deliver('{key}', '{key}:{real}', {real}, NULL, false);")
                    .repeat(random.usize(1..3));
            }
            rig.pg.execute(&sql);
            let handled = rig.pg.column(&format!(
                "SELECT id FROM journal WHERE account = '{key}' AND routing_key IS NULL ORDER BY n"
            ));
            assert_eq!(
                handled,
                Vec::from_iter((start..start + 8).map(|real| format!("{key}:{real}"))),
                "{sql}"
            );
        }
    }
    assert_eq!(rig.pg.number("SELECT count(*) - count(DISTINCT id) FROM journal"), 0);
    assert!(rig.pg.number("SELECT count(*) FROM outfall.parked WHERE state = 'aside'") > 0);
}

#[test]
fn a_gap_before_a_tagged_record_neither_stops_the_baseline_nor_skips_real_events() {
    let rig = Rig::for_consumers();
    for on_gap in ["fail", "skip"] {
        let consumer = consumer(on_gap, true, Some(1), on_gap);
        install_deliver(&rig, &consumer);
        rig.pg.execute(&format!("SELECT deliver('{on_gap}', 'test', 4, 'k7', false)"));
        let complaints =
            format!("SELECT count(complaint) FROM outfall.sweep('{consumer}', '{{t/0}}', '{{t/0}}')");
        assert_eq!(rig.pg.number(&complaints), i64::from(on_gap == "skip"));
        rig.pg.execute(&format!(
            "SELECT deliver('{on_gap}', n::text, n, NULL, false) FROM unnest(ARRAY[1, 3, 2, 4, 5]) n"
        ));
        let tagged = format!("SELECT count(*) FROM journal WHERE account = '{on_gap}' AND id = 'test'");
        assert_eq!(rig.pg.number(&tagged), 1);
        let real =
            format!("SELECT id FROM journal WHERE account = '{on_gap}' AND routing_key IS NULL ORDER BY n");
        assert_eq!(rig.pg.column(&real), ["1", "2", "3", "4", "5"], "{on_gap}");
    }
}

#[test]
fn a_tagged_record_blocks_nothing_once_a_real_event_has_its_number() {
    let rig = Rig::for_consumers();
    install_deliver(&rig, &consumer("s", true, Some(1), "wait"));
    for test_number in [2, 3] {
        let key = format!("k{test_number}");
        // The real number 2 fails until it is retried, and the tagged record always fails.
        rig.pg.execute(&format!(
            "SELECT deliver('{key}', '{key}-1', 1, NULL, false); SELECT deliver('{key}', '{key}-2', 2, NULL, true);
             SELECT deliver('{key}', '{key}-test', {test_number}, 'k7', true); SELECT deliver('{key}', '{key}-3', 3, NULL, false);
             DELETE FROM poisons WHERE id = '{key}-2';
             SELECT outfall.resolve(number, true) FROM outfall.parked WHERE state = 'dead';
             SELECT deliver('{key}', '{key}-4', 4, NULL, false)"
        ));
        assert_eq!(
            rig.pg.number(&format!("SELECT count(*) FROM journal WHERE account = '{key}'")),
            4,
            "{key}"
        );
    }
}

#[test]
fn a_tagged_record_that_was_put_aside_blocks_nothing_when_its_retry_fails() {
    let rig = Rig::for_consumers();
    install_deliver(&rig, &consumer("s", true, Some(1), "wait"));
    rig.pg.execute(
        "SELECT deliver('ana', 'a', 1, NULL, false); SELECT deliver('ana', 'test', 1, 'k7', true);
         SELECT outfall.resolve(number, true) FROM outfall.parked; SELECT deliver('ana', 'b', 2, NULL, false)",
    );
    assert_eq!(rig.pg.column("SELECT id FROM journal ORDER BY n"), ["a", "b"]);
    assert_eq!(rig.pg.column("SELECT state FROM outfall.parked"), ["aside"]);
}
