//! The commands `init`, `tail` and `drop`, the example files, and one worker with several connectors.

use crate::rig::*;

#[test]
fn init_writes_a_file_that_runs_and_hides_the_password() {
    let rig = Rig::new();
    let url = rig.pg.url().replace("postgres@", "postgres:pass-marker@");
    let brokers = rig.kafka.brokers();
    let init = || {
        Bridge::spawn(outfall().args(["init", &url, "--brokers", &brokers, "--name", &rig.name]))
            .finish()
            .succeeds()
            .never_says("pass-marker")
    };

    // Without an outbox, `init` shows how to create one.
    rig.pg.execute("DROP TABLE outbox");
    init().says(&["CREATE TABLE IF NOT EXISTS outfall.outbox"]);

    // `init` must find an outbox with unusual names, and ignore a table that is only named like one.
    rig.pg.execute(&format!(
        r#"CREATE TABLE "OutboxEvents" ("EventId" uuid PRIMARY KEY, aggregate_type text, aggregate_id text, body text, created_at timestamptz);
           CREATE TABLE outbox_lock (id int); INSERT INTO "OutboxEvents" VALUES (gen_random_uuid(), '{}', 'k', 'hello', now())"#,
        rig.name
    ));
    let file = init()
        .says(&[
            "already holds 1 row.",
            "isolation.level=read_committed",
            "Spring Messaging",
            "backfill_order",
        ])
        .stdout;

    // The connector keeps the name that `init` gave it, whatever its file is called.
    let path = rig.folder.join("other-stem.toml");
    let uncommented =
        file.replace("# backfill = true", "backfill = true").replace("# create_topics", "create_topics");
    std::fs::write(&path, uncommented).unwrap();
    Bridge::spawn(outfall().args(["run", "--until-caught-up"]).arg(&path).env("DB_PASSWORD", "x"))
        .finish()
        .succeeds();
    assert_eq!(rig.kafka.records(&format!("outbox.event.{}", rig.name))[0].text(), "hello");
    assert_eq!(rig.slot_column("plugin"), "pgoutput");
}

#[test]
fn every_example_file_runs() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/connectors"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let sql = Bridge::spawn(outfall().arg("sql")).finish().stdout;
    let mut tried = 0;
    for path in examples {
        let rig = Rig::new();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let emit =
            format!("SELECT outfall.emit('{name}', 'k', 'Made', '{{}}', '{{\"routing-key\": \"k7\"}}')");
        // For each example: SQL that writes one event with the routing key k7, and the topic that it goes to.
        let (insert, topic) = match name {
            "minimal" | "write-only" | "bank" => (emit, format!("outbox.event.{name}")),
            "debezium-table" => (
                format!(
                    "INSERT INTO outbox (aggregatetype, tracingspancontext) VALUES ('{name}', E'#\\nrouting-key=k7\\n')"
                ),
                format!("outbox.event.{name}"),
            ),
            "two-outboxes" => (
                "INSERT INTO billing.events VALUES (1, 'k', '\\x00', 'acme', 'routing-key=k7')".into(),
                "billing.events".into(),
            ),
            "tables" => (
                "SELECT outfall.set_baggage('routing-key=k7'); INSERT INTO orders VALUES (1, '4111')".into(),
                "store.public.orders".into(),
            ),
            _ => panic!("no test knows the example {name}"),
        };
        rig.pg.execute(&sql);
        rig.pg.execute("ALTER TABLE outbox ADD tracingspancontext text; CREATE SCHEMA billing; CREATE TABLE billing.events (event_id int, customer text, body bytea, tenant text, context text); CREATE TABLE orders (id int PRIMARY KEY, card_number text)");
        rig.kafka.create_topic(&topic, 1, &[]);
        let variables = [("DATABASE_URL", rig.pg.url()), ("KAFKA_BROKERS", rig.kafka.brokers())];
        let catch_up = || {
            Bridge::spawn(outfall().args(["run", "--until-caught-up"]).arg(&path).envs(variables.clone()))
                .finish()
                .succeeds()
        };
        catch_up();
        rig.pg.execute(&insert);
        catch_up();
        let keys: Vec<_> =
            rig.kafka.records(&topic).iter().map(|record| record.header("routing-key")).collect();
        assert_eq!(keys, [Some("k7".into())], "{name}");
        tried += 1;
    }
    assert_eq!(tried, 6);
}

#[test]
fn tail_filters_records_escapes_control_characters_and_follows_new_topics() {
    let rig = Rig::new();
    rig.catch_up();
    rig.pg.execute(r#"INSERT INTO outbox (aggregateid, type, metadata) VALUES ('a', E'\x1b[2J', '{"routing-key": "k7"}'), ('a', 'Second', NULL), ('b', 'Third', NULL)"#);
    rig.catch_up();
    let tail = |flags: &[&str]| {
        rig.command("tail", &[&["--from-beginning", "--until-end"], flags].concat()).succeeds()
    };
    tail(&["--routing-key", "k7"])
        .says(&["key=a", "routing-key: k7", "type: \\u{1b}[2J"])
        .never_says("\x1b")
        .never_says("Second");
    let record = tail(&["--key", "b", "--json"]).json();
    assert_eq!(record["headers"]["type"], "Third");
    assert_eq!(record["value"], "{}");

    // Without --from-beginning, `tail` shows only new records, also those of a topic that is created later.
    let follower = Bridge::spawn(outfall().args(["tail", &rig.connector_path()]));
    follower.wait_for_log("following 1 topic");
    // "Fourth" has the key of "Third". So if `tail` showed old records, "Third" would come before it.
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, aggregateid, type) VALUES ('account', 'b', 'Fourth'), ('new', 'b', 'Fifth')",
    );
    rig.catch_up();
    wait_for("both records", || ["Fourth", "Fifth"].iter().all(|word| follower.stdout().contains(word)));
    assert!(!follower.stdout().contains("Third"));
}

#[test]
fn one_failed_connector_leaves_the_others_running_and_logs_are_json() {
    let good = Rig::new();
    let mut bad = Rig::new();
    bad.file.table = "absent".into();
    // Put both connector files into one folder. `path` writes the file.
    std::fs::copy(bad.connector_path(), good.folder.join("bad.toml")).unwrap();
    good.connector_path();
    let spawn_worker = |flags: &[&str]| {
        Bridge::spawn(outfall().arg("run").arg(&good.folder).args(flags).env("OUTFALL_LOG_FORMAT", "json"))
    };
    let bridge = spawn_worker(&[]);
    bridge.wait_for_log("streaming");
    good.insert(5);
    good.wait_for_exactly_once();
    let log = bridge.terminate().succeeds().stderr;
    let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "ERROR" && line["code"] == "table" && line["connector"] == "bad"),
        "{lines:?}"
    );

    // The failed connector decides the exit code, but the other one still catches up.
    good.insert(5);
    spawn_worker(&["--until-caught-up"]).finish().exits(1);
    good.assert_exactly_once();
}

#[test]
fn drop_asks_first_refuses_a_running_connector_and_leaves_only_an_audit_record() {
    let publication_count = |rig: &Rig| rig.pg.number("SELECT count(*) FROM pg_publication");
    let mut rig = Rig::new();
    let bridge = rig.start();
    rig.command("drop", &["--yes"]).exits(1).says(&["is in use"]);
    bridge.terminate();
    rig.wait_for_free_slot();
    rig.command("drop", &[]).exits(1).says(&["1. Drop the replication slot", "Nothing was changed"]);
    assert_eq!(rig.slot_count(), 1);

    // An interrupted drop can be run again.
    Bridge::spawn(
        outfall().args(["drop", &rig.connector_path(), "--yes"]).env("OUTFALL_CRASH_AT", "after-slot-drop"),
    )
    .finish()
    .was_killed();
    rig.stops_with("slot-lost", &[]);
    assert_eq!(rig.command("drop", &["--yes", "--json"]).succeeds().json()["done"], true);
    assert_eq!(rig.slot_count(), 0);
    assert_eq!(publication_count(&rig), 0);
    let last_record = rig.kafka.records(&rig.checkpoint_topic()).pop().unwrap();
    assert!(last_record.text().contains("\"command\":\"drop\""));
    rig.command("drop", &[]).succeeds().says(&["Nothing to do"]);

    // A publication that Outfall did not create is kept.
    rig.pg.execute("CREATE PUBLICATION theirs FOR TABLE outbox");
    rig.file.postgres = "publication = 'theirs'".into();
    rig.catch_up();
    rig.wait_for_free_slot();
    rig.command("drop", &["--yes"]).succeeds().says(&["\"theirs\" stays"]);
    assert_eq!(rig.slot_count(), 0);
    assert_eq!(publication_count(&rig), 1);
}

#[test]
fn wrong_arguments_and_missing_files_give_exit_code_two() {
    for arguments in [
        &["run"][..],
        &["run", "absent.toml"],
        &["check", "absent.toml"],
        &["recover", "x.toml"],
        &["run", "x.toml", "--listen", "nonsense"],
    ] {
        Bridge::spawn(outfall().args(arguments)).finish().exits(2);
    }
}
