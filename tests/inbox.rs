//! The SQL of the inbox and the sequence guard, and the `outfall inbox` command. All kits share these.

use serde_json::json;

use crate::rig::*;

#[test]
fn an_event_that_the_connector_discards_can_be_skipped_before_the_consumer_sees_the_gap() {
    let mut rig = Rig::for_consumers();
    rig.file.table = "outfall.outbox".into();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    let bank = Bank::new(&rig, "account", 1, json!({ "inbox": true, "guard": true }));
    let _bridge = rig.start();
    let emit = |metadata: &str| {
        rig.pg.text(&format!("SELECT outfall.emit('account', 'ann', 'Moved', '{{}}', '{metadata}')"))
    };
    // `emit` returns the id of the event. The second event is bad, because its metadata is an array.
    let [first, bad, third] = ["{}", "[]", "{}"].map(emit);
    rig.catch_up();
    let dead_letters = |words: &[&str]| {
        Bridge::spawn(rig.outfall().arg("dead-letters").args(words).arg(rig.connector_path()))
            .finish()
            .succeeds()
    };
    assert_eq!(dead_letters(&["show", "--all", "--json"]).json()[0]["row"]["sequence"], "2");
    bank.inbox(&format!("skip --topic {} --key ann --sequence 2 --yes", bank.topic)).succeeds();
    dead_letters(&["discard", "--id", &bad, "--yes"]);
    let _driver = bank.start(Kit::Rust);
    bank.wait_for_journal("ann", &format!("{first} {third}"));
}

#[test]
fn at_the_limit_of_parked_events_the_consumer_stops_and_loses_nothing() {
    let rig = Rig::for_consumers();
    let mut bank = Bank::new(&rig, "account", 1, json!({ "guard": true, "max_parked": 3 }));
    // Three events arrive before number 1, which is within the limit. Four arrive before number 5.
    for sequence in [2, 3, 4, 1, 9, 8, 7, 6, 5] {
        bank.send_event("ann", sequence, 1);
    }
    bank.start(Kit::Rust).process.finish().exits(1).says(&["3 events are parked", "max_parked"]);
    assert_eq!(bank.journal("ann"), "ann-1 ann-2 ann-3 ann-4");
    bank.setup["options"]["max_parked"] = json!(4);
    let _driver = bank.start(Kit::Rust);
    let all_ids: Vec<_> = (1..10).map(|number| format!("ann-{number}")).collect();
    bank.wait_for_journal("ann", &all_ids.join(" "));
}

#[test]
fn ids_are_scoped_by_service_sandbox_and_topic_and_prune_deletes_only_a_services_old_ones() {
    let rig = Rig::for_consumers();
    let bank = Bank::on(&rig, "billing", "unused", json!({}));
    // Offers the id 7 to the inbox, and returns whether it was new.
    let accept = |[service, sandbox, topic]: [&str; 3]| {
        let consumer = json!({ "service": service, "sandbox": sandbox });
        rig.pg.text(&format!("SELECT outfall.accept('{consumer}', '{topic}', 0, 0, '{{id,7}}')")) == "t"
    };
    let scopes = [["billing", "", "a"], ["billing", "pr-1", "a"], ["billing", "", "b"], ["mailing", "", "a"]];
    assert_eq!(scopes.map(accept), [true; 4]);
    assert_eq!(scopes.map(accept), [false; 4]);

    rig.pg.execute(
        "INSERT INTO outfall.inbox SELECT 'billing', '', 'a', int4send(n), '' FROM generate_series(1, 25000) n;
         UPDATE outfall.inbox SET accepted_at = now() - interval '15 days' WHERE topic = 'a'",
    );
    assert_eq!(bank.inbox("prune --keep 14d --json").succeeds().json(), json!({ "ids": 25_002 }));
    assert_eq!(scopes.map(accept), [true, true, false, false]);

    // The command explains a misspelled service, a retry of nothing, and tables of a later format.
    Bank::on(&rig, "biling", "unused", json!({}))
        .inbox("list")
        .succeeds()
        .says(&["Did you mean \"billing\""]);
    bank.inbox("retry").exits(2).says(&["--all"]);
    bank.inbox("retry --all").exits(1).says(&["no such event"]);
    rig.pg.execute("COMMENT ON TABLE outfall.parked IS 'Outfall format 2'");
    bank.inbox("list").exits(1).says(&["has format 2"]);
}

/// Offers a record to the sequence guard of the service `sample-bank`, and returns the verdict.
/// `commit_time` is an SQL expression. `sql/008_inbox.sql` lists the intents and the verdicts.
fn admit(rig: &Rig, intent: &str, key: &str, sequence: u32, timestamp_ms: i64, commit_time: &str) -> String {
    let consumer = json!({ "service": "sample-bank", "sandbox": "", "inbox": true, "guard": true, "first": 1, "max_parked": 100 });
    // Each record gets a new id, as if the inbox had been pruned, so only the guard can detect a repeat.
    rig.pg.text(&format!(
        "SELECT verdict FROM outfall.admit('{consumer}', '{intent}', 'sample.bank', 0, 0, {timestamp_ms}, '{key}', NULL,
            ARRAY['id', gen_random_uuid()::text::bytea, 'sequence', '{sequence}', 'commit-time', {commit_time}]::bytea[])"
    ))
}

#[test]
fn the_guard_tells_a_repeat_from_a_reused_number_by_commit_time() {
    let rig = Rig::for_consumers();
    for (key, intent, sequence, first_verdict) in
        [("handled", "handle", 1, "handle"), ("passed", "pass", 1, "done"), ("parked", "handle", 2, "done")]
    {
        assert_eq!(admit(&rig, intent, key, sequence, 5000, "'1000'"), first_verdict, "{key}");
        assert_eq!(
            admit(&rig, "handle", key, sequence, 9000, "'1000'"),
            "done",
            "a repeat of the {key} event"
        );
        assert_eq!(
            admit(&rig, "handle", key, sequence, 4000, "'1001'"),
            "aside",
            "a reuse of the {key} number"
        );
    }
    // A parked record keeps both its own timestamp and its commit time, for the handler to read.
    let parked = "SELECT timestamp_ms || ' ' || encode(outfall.header(headers, 'commit-time'), 'escape')
                  FROM outfall.parked WHERE state = 'waiting'";
    assert_eq!(rig.pg.column(parked), ["5000 1000"]);
}

#[test]
fn the_timestamp_stands_in_for_a_commit_time_that_is_missing_or_malformed() {
    let rig = Rig::for_consumers();
    let headers =
        ["NULL", "''", "'soon'", "'-1'", "'1.5'", "' 7'", "E'7\\n'", "'\\xff00'", "'99999999999999999999'"];
    for (number, header) in headers.into_iter().enumerate() {
        let verdicts = [5000, 5000, 5001]
            .map(|timestamp| admit(&rig, "handle", &format!("k{number}"), 1, timestamp, header));
        assert_eq!(verdicts, ["handle", "done", "aside"], "{header}");
    }
}

#[test]
fn a_stored_entity_compares_its_timestamp_with_later_commit_times() {
    let rig = Rig::new();
    rig.pg.execute(include_str!("formats/tables-v1.sql"));
    rig.pg.execute(include_str!("formats/functions-v1.sql"));
    rig.install_sql();
    let stored_ms = rig.pg.number("SELECT newest_ms FROM outfall.entities WHERE name = 'cy'");
    let offer =
        |commit_ms: i64| admit(&rig, "handle", "cy", 1, stored_ms + 60_000, &format!("'{commit_ms}'"));
    assert_eq!(offer(stored_ms), "done");
    assert_eq!(offer(stored_ms + 1), "aside");
}

#[test]
fn the_printed_permissions_are_enough_for_dead_letters_and_each_is_needed() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    rig.variables.clear();
    let mut bank = Bank::new(
        &rig,
        "account",
        1,
        json!({ "inbox": true, "guard": true, "attempts": 1, "dead_letter_topic": "" }),
    );
    let group = bank.service.clone();
    let dead_letter_topic = bank.dead_letter_topic.clone();
    bank.start(Kit::Rust).process.finish().exits(1).says(&["the database cannot be used", "outfall policy"]);
    let acls = secure.apply_policy(&rig, &["--consumer", &group, "--dead-letter-topic", &dead_letter_topic]);
    let sql = rig.command("policy", &["--format", "postgres", "--consumer", &group]).succeeds().stdout;
    // The handler fails on the event bob-1. The policy's SQL is applied twice, which must be harmless.
    rig.pg.execute(&format!("{BANK_SCHEMA}; INSERT INTO poisons VALUES ('bob-1'); {sql}; {sql}"));
    bank.log_in(secure);
    for (key, sequence) in [("ann", 2), ("ann", 1), ("bob", 1), ("bob", 2)] {
        bank.send_event(key, sequence, 1);
    }

    let write_dead_letters = &acls[2];
    secure.revoke(write_dead_letters);
    for kit in [Kit::Rust, Kit::Python, Kit::Java] {
        bank.start(kit).process.finish().exits(1).says(&[
            "cannot write to the dead-letter topic",
            "--dead-letter-topic",
            "uthoriz",
        ]);
    }
    secure.grant(write_dead_letters);

    for permission in [
        "INSERT ON outfall.inbox",
        "INSERT ON outfall.entities",
        "UPDATE ON outfall.entities",
        "INSERT ON outfall.parked",
        "SELECT ON outfall.parked",
    ] {
        rig.pg.execute(&format!("REVOKE {permission} FROM \"{group}\""));
        let table = permission.rsplit('.').next().unwrap();
        bank.start(Kit::Rust).process.finish().exits(1).says(&["permission denied", table]);
        rig.pg.execute(&format!("GRANT {permission} TO \"{group}\""));
    }

    let _driver = bank.start(Kit::Rust);
    bank.wait_until_caught_up();
    assert_eq!(bank.journal("ann"), "ann-1 ann-2");
    assert_eq!(rig.kafka.records(&dead_letter_topic).len(), 1);

    // `outfall inbox` needs the further permissions of an operator.
    bank.inbox("list").exits(1).says(&["permission denied", "--operator"]);
    let operator_policy =
        rig.command("policy", &["--format", "postgres", "--consumer", &group, "--operator"]);
    rig.pg.execute(&operator_policy.succeeds().stdout);
    bank.inbox("prune --keep 1d").succeeds();
    bank.inbox("discard --all --yes").succeeds();
    bank.wait_for_journal("bob", "bob-2");
}

/// Two Postgres sessions deliver each event twice, in random order, with random failures and rollbacks.
#[test]
fn random_deliveries_are_handled_once_and_in_sequence() {
    let rig = Rig::for_consumers();
    let mut random = fastrand::Rng::with_seed(20_261_225);
    let consumer = json!({ "service": "s", "sandbox": "", "inbox": true, "guard": true, "first": 1, "max_parked": 10_000 });
    let mut deliveries: Vec<_> =
        (0..20).flat_map(|key| (1..=20).flat_map(move |number| [(key, number); 2])).collect();
    random.shuffle(&mut deliveries);
    // The procedure does what a kit does with one record. Every fifth number belongs to another version
    // of the consumer, so it is never handled.
    rig.pg.execute(&format!(
        "CREATE PROCEDURE deliver(key text, number int) LANGUAGE plpgsql AS $$ DECLARE a record; e record; BEGIN
            LOOP
                SELECT * INTO a FROM outfall.admit('{consumer}', CASE WHEN number % 5 = 0 THEN 'pass' WHEN random() < 0.2 THEN 'park' ELSE 'handle' END,
                    't', 0, 0, 0, key::bytea, NULL, ARRAY['id', key || number, 'sequence', number::text]::bytea[]);
                IF a.verdict = 'handle' THEN INSERT INTO journal (account, balance) VALUES (key, number); END IF;
                IF random() < 0.5 THEN PERFORM outfall.bury(a.entity, a.number, 'failed'); END IF;
                IF random() < 0.8 THEN COMMIT; EXIT; END IF;
                ROLLBACK;
            END LOOP;
            FOR e IN SELECT * FROM outfall.take(a.entity) LOOP INSERT INTO journal (account, balance) VALUES (key, e.sequence); END LOOP;
            IF random() < 0.2 THEN ROLLBACK; END IF;
        END $$"
    ));
    std::thread::scope(|scope| {
        for half in deliveries.chunks(deliveries.len() / 2) {
            let mut client = rig.pg.client();
            client.batch_execute("SELECT setseed(0.5)").unwrap();
            scope.spawn(move || {
                for (key, number) in half {
                    // Two sessions that deliver the same event may deadlock. A kit then tries again too.
                    wait_for("a delivery", || {
                        client.batch_execute(&format!("CALL deliver('k{key}-', {number})")).is_ok()
                    });
                }
            });
        }
    });

    // Retry the events that failed, and then handle everything that is still parked.
    let retried = rig.pg.number("SELECT count(*) FILTER (WHERE outfall.resolve(number, true)) FROM outfall.parked WHERE state = 'dead'");
    assert!(retried > 0);
    let drain = "WITH done AS (INSERT INTO journal (account, balance) SELECT encode(t.key, 'escape'), t.sequence FROM outfall.entities e, outfall.take(e.entity) t RETURNING 1) SELECT count(*) FROM done";
    while rig.pg.number(drain) > 0 {}
    let histories =
        rig.pg.column("SELECT string_agg(balance::text, ' ' ORDER BY n) FROM journal GROUP BY account");
    assert_eq!(histories, ["1 2 3 4 6 7 8 9 11 12 13 14 16 17 18 19"; 20]);
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.parked"), 0);
}
