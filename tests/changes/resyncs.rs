//! Resyncs, which make a table's topic equal to the table again: on request, or by themselves after a migration.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

const SECTION: &str = "[[table]]\ntable = 'orders'\nbackfill = true";
const FIVE_ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY, state text); \
    INSERT INTO orders SELECT generate_series(1, 5), 'old'";
const PARTITIONED: &str = "CREATE TABLE orders (id int PRIMARY KEY, state text) PARTITION BY RANGE (id); \
    CREATE TABLE low PARTITION OF orders FOR VALUES FROM (0) TO (3); \
    CREATE TABLE high PARTITION OF orders FOR VALUES FROM (3) TO (10); \
    INSERT INTO orders SELECT generate_series(1, 5), 'old'";
/// Creates a function that returns more than Kafka accepts in one record, even compressed.
const LARGE_TEXT: &str = "CREATE FUNCTION large() RETURNS text \
    RETURN (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 100000) n)";

/// Returns a rig that has published the first snapshot.
fn after_snapshot(sql: &str, sections: &str) -> Rig {
    let rig = capturing(sql, sections);
    rig.catch_up();
    rig
}

fn resync(rig: &Rig, flags: &[&str]) -> Finished {
    rig.command("resync", &[&["--table", "orders", "--yes"], flags].concat())
}

fn status(rig: &Rig) -> Value {
    rig.command("status", &["--json", "--listen", "off"]).json()[0].clone()
}

fn stale_reasons(rig: &Rig) -> Vec<Value> {
    status(rig)["stale_tables"].as_array().unwrap().iter().map(|table| table["reason"].clone()).collect()
}

/// Runs `sql` and the connector. Returns the outline of the records that this has added to `orders`, sorted.
fn added_by(rig: &Rig, sql: &str) -> Vec<String> {
    let before = outline(rig, "orders").len();
    rig.pg.execute(sql);
    rig.catch_up();
    let mut added = outline(rig, "orders").split_off(before);
    added.sort();
    added
}

/// Runs `sql` so that the topic does not learn of it, by publishing only truncates until it has passed.
fn behind_the_topic(rig: &mut Rig, sql: &str) {
    let sections = rig.file.extra_sections.clone();
    rig.file.extra_sections = sections.replacen("backfill", "operations = ['truncate']\nbackfill", 1);
    rig.pg.execute(sql);
    rig.catch_up();
    rig.file.extra_sections = sections;
}

#[test]
fn missing_stale_and_extra_keys_are_repaired_under_load_and_kills() {
    let sql = "CREATE TABLE orders (id int PRIMARY KEY, state text); \
        INSERT INTO orders SELECT generate_series(1, 6000), 'old'";
    let mut rig = after_snapshot(sql, SECTION);
    behind_the_topic(
        &mut rig,
        "DELETE FROM orders WHERE id % 2 = 0; UPDATE orders SET state = 'new' WHERE id % 3 = 0; \
         INSERT INTO orders SELECT generate_series(6001, 7000), 'missing'",
    );
    resync(&rig, &[]).succeeds().says(&["The request is stored"]);
    let is_done = AtomicBool::new(false);
    let mut client = rig.pg.client();
    std::thread::scope(|scope| {
        // The writer keeps bringing back keys that the resync is about to delete.
        scope.spawn(|| {
            let began = std::time::Instant::now();
            while !is_done.load(Ordering::Relaxed) && began.elapsed().as_secs() < 120 {
                let write = "INSERT INTO orders VALUES (random() * 6000, 'back') ON CONFLICT (id) DO UPDATE SET state = 'again'; \
                    DELETE FROM orders WHERE id = (SELECT (random() * 6000)::int); SELECT pg_sleep(0.01)";
                client.batch_execute(write).unwrap();
            }
        });
        for step in ["after-chunk:2", "after-commit:2", "after-events:2", "after-comparison"] {
            rig.crash_at(step);
        }
        rig.catch_up();
        is_done.store(true, Ordering::Relaxed);
    });
    rig.catch_up();
    assert_folds_to_table(&rig, "orders");
    assert_eq!(status(&rig)["snapshots"], serde_json::json!([]));
}

#[test]
fn a_key_that_comes_back_before_its_delete_is_left_alone() {
    let mut rig = after_snapshot(FIVE_ORDERS, SECTION);
    behind_the_topic(&mut rig, "DELETE FROM orders WHERE id > 3");
    resync(&rig, &[]).succeeds();
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-comparison")]);
    bridge.wait_until_frozen();
    rig.pg.execute("INSERT INTO orders VALUES (4, 'back')");
    bridge.signal(libc::SIGCONT);
    bridge.wait_for_log("has deleted 1 key");
    bridge.terminate();
    assert_eq!(outline(&rig, "orders")[8..], ["c4", "d5", "-5"]);
}

#[test]
fn a_migration_that_changes_rows_starts_a_resync_and_a_vacuum_does_not() {
    let rig = after_snapshot(FIVE_ORDERS, SECTION);
    let all_rows = ["r1", "r2", "r3", "r4", "r5"];
    assert_eq!(added_by(&rig, "VACUUM FULL orders"), [""; 0]);
    assert_eq!(added_by(&rig, "ALTER TABLE orders ADD code int NOT NULL DEFAULT 7"), all_rows);
    assert_eq!(added_by(&rig, "ALTER TABLE orders ALTER code TYPE int USING id * 10"), all_rows);
    assert_folds_to_table(&rig, "orders");
    let added = added_by(&rig, "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (code)");
    assert_eq!(added.join(" "), "-1 -2 -3 -4 -5 d1 d2 d3 d4 d5 r10 r20 r30 r40 r50");
    assert_folds_to_table(&rig, "orders");
    assert_eq!(stale_reasons(&rig), [""; 0]);
}

#[test]
fn an_attached_partition_is_published_and_a_dropped_one_is_deleted() {
    let rig = after_snapshot(PARTITIONED, &format!("{SECTION}\nremoved_partitions = 'delete'"));
    let attach = "CREATE TABLE more (LIKE orders); INSERT INTO more VALUES (11, 'a'), (12, 'b'); \
        ALTER TABLE orders ATTACH PARTITION more FOR VALUES FROM (10) TO (20)";
    assert_eq!(added_by(&rig, attach), ["r11", "r12"]);
    assert_eq!(added_by(&rig, "DROP TABLE low"), ["-1", "-2", "d1", "d2"]);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_truncate_of_flat_rows_gives_tombstones_for_the_rows_that_are_gone() {
    for deletes in ["tombstone", "mark"] {
        let rig = after_snapshot(FIVE_ORDERS, &format!("{SECTION}\nformat = 'flat'\ndeletes = '{deletes}'"));
        rig.pg.execute(
            "INSERT INTO orders VALUES (6, 'new'); TRUNCATE orders; INSERT INTO orders VALUES (2, 'new')",
        );
        rig.catch_up();
        let tombstones = changes(&rig, "orders").into_iter().filter(|record| record.value.is_none());
        let mut ids = Vec::from_iter(tombstones.map(|record| json(&record.key)["id"].as_i64().unwrap()));
        ids.sort();
        assert_eq!(ids, [1, 3, 4, 5, 6], "{deletes}");
    }
}

#[test]
fn a_table_that_may_not_be_read_shows_as_stale_while_the_stream_goes_on() {
    let mut rig = after_snapshot(FIVE_ORDERS, SECTION);
    rig.pg.execute(
        "CREATE ROLE bridge LOGIN REPLICATION PASSWORD 'secret'; ALTER TABLE orders ADD code int DEFAULT 7",
    );
    rig.file.url = format!("postgres://bridge:secret@{}", rig.file.url.split_once('@').unwrap().1);
    let bridge = rig.spawn();
    bridge.wait_for_log("the resync of public.orders has failed");
    rig.pg.execute("INSERT INTO orders VALUES (6)");
    wait_for("the insert", || bridge.published() == 1);
    assert_eq!(bridge.metric("outfall_table_stale", "public.orders"), Some(1.0));
    assert_eq!(bridge.metric("outfall_table_resyncing", "public.orders"), None);
    let words =
        ["is stale, because its column \"code\" was added", "permission denied", "--table public.orders"];
    rig.command("status", &["--listen", &bridge.listen]).succeeds().says(&words);

    rig.pg.execute("GRANT SELECT ON orders TO bridge");
    wait_for("the next attempt", || bridge.metric("outfall_table_stale", "public.orders").is_none());
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn an_ignored_migration_leaves_the_table_stale_until_an_operator_asks() {
    let rig = after_snapshot(FIVE_ORDERS, &format!("{SECTION}\non_migration = 'ignore'"));
    assert_eq!(added_by(&rig, "ALTER TABLE orders ADD code int DEFAULT 7"), [""; 0]);
    let bridge = rig.start();
    bridge.wait_for_log("No resync starts by itself, because its section has `on_migration = \"ignore\"`");
    rig.pg
        .execute(&format!("SELECT pg_logical_emit_message(true, 'outfall.signal', 'resync {}')", rig.slot()));
    resync(&rig, &["--where", "id IN (2, 4) -- two rows"])
        .succeeds()
        .says(&["Read 2 rows, and deleted 0 keys"]);
    assert_eq!(outline(&rig, "orders")[5..], ["r2", "r4"], "a signal without a request does nothing");
    assert_eq!(stale_reasons(&rig).len(), 1);

    let path = format!("/connectors/{}/resyncs", rig.name);
    let post = |body: &str| {
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}", body.len());
        bridge.send(&format!("{head}\r\ncontent-type: application/json\r\n\r\n{body}")).unwrap().0
    };
    assert_eq!(post(r#"{"table": "orders", "where": "true"}"#), 400);
    assert_eq!(post(r#"{"table": "absent"}"#), 400);
    assert_eq!(post(r#"{"table": "public.orders"}"#), 202);
    wait_for("the resync", || bridge.get(&path).unwrap().1 == r#"{"snapshots":[],"stale_tables":[]}"#);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_condition_changes_nothing_and_its_errors_quote_no_value() {
    let sql = format!("{FIVE_ORDERS}; CREATE SEQUENCE counter; UPDATE orders SET state = 'hidden-marker'");
    let rig = after_snapshot(&sql, &format!("{SECTION}\nexcept_columns = ['state']"));
    let bridge = rig.start();
    for condition in ["nonsense", "true) OR (true", "true; SELECT 1"] {
        resync(&rig, &["--where", condition]).exits(2).says(&["the condition of --where is wrong"]);
    }
    resync(&rig, &["--where", "nextval('public.counter') > 0"]).exits(1).says(&["SQLSTATE 25006"]);
    resync(&rig, &["--where", "state::int > 0"])
        .exits(1)
        .says(&["SQLSTATE 22P02"])
        .never_says("hidden-marker");
    resync(&rig, &["--where", "state = 'hidden-marker'"]).succeeds().says(&["Read 5 rows"]);
    bridge.terminate().succeeds().never_says("hidden-marker");
    assert_never_stored(&rig, "hidden-marker");
}

fn assert_never_stored(rig: &Rig, marker: &str) {
    for record in rig.kafka.records(&rig.checkpoint_topic()) {
        assert!(!String::from_utf8_lossy(&record.value.unwrap_or_default()).contains(marker));
    }
}

#[test]
fn a_table_with_an_excluded_key_of_an_extension_type_is_resynced_and_no_key_is_stored() {
    let sql = "CREATE EXTENSION citext; \
        CREATE TABLE orders (region int, mail citext, id int, PRIMARY KEY (region, mail)); \
        ALTER TABLE orders REPLICA IDENTITY FULL; \
        INSERT INTO orders SELECT n % 2, (ARRAY['a', 'B', 'c'])[n % 3 + 1] || n || 'hidden-marker', n FROM generate_series(1, 300) n";
    let rig = after_snapshot(sql, &format!("{SECTION}\nkey = ['id']\nexcept_columns = ['mail']"));
    let mut added = added_by(&rig, "ALTER TABLE orders ADD code int DEFAULT 7");
    assert_eq!(added.len(), 300);
    added.dedup();
    assert_eq!(added.len(), 300);
    assert_never_stored(&rig, "hidden-marker");
}

#[test]
fn no_deletes_are_sent_where_they_could_destroy_good_data() {
    let other = "CREATE TABLE others (id int PRIMARY KEY)";
    let shared = "topic = 'TOPIC'\n[[table]]\ntable = 'others'\ntopic = 'TOPIC'";
    for (setting, flags, words) in [
        ("", &["--where", "true"][..], "With --where, no deletes are sent"),
        (shared, &[], "it shares its topic with public.others"),
        ("format = 'flat'\ndeletes = 'drop'", &[], "its section publishes no deletes"),
        ("position = false", &[], "It has left 1 key that the table lacks"),
    ] {
        let mut rig = capturing(&format!("{FIVE_ORDERS}; {other}"), "");
        let topic = rig.topic("public.orders");
        rig.file.extra_sections = format!("{SECTION}\n{}", setting.replace("TOPIC", &topic));
        rig.catch_up();
        behind_the_topic(&mut rig, "DELETE FROM orders WHERE id = 5");
        let _bridge = rig.start();
        resync(&rig, flags).succeeds().says(&[words, "Read 4 rows, and deleted 0 keys"]);
        assert_eq!(rig.kafka.records(&topic).len(), 9, "{words}");
    }
}

#[test]
fn kept_rows_are_deleted_only_when_an_operator_gives_them_up() {
    let mut rig = after_snapshot(PARTITIONED, &format!("{SECTION}\nremoved_partitions = 'keep'"));
    assert_eq!(added_by(&rig, "DROP TABLE low"), [""; 0]);
    resync(&rig, &["--delete-kept-rows"]).exits(2).says(&["removed_partitions"]);
    rig.file.extra_sections = format!("{SECTION}\nremoved_partitions = 'delete'");
    let _bridge = rig.start();
    resync(&rig, &[]).succeeds().says(&["keeps the rows of a removed partition", "deleted 0 keys"]);
    resync(&rig, &["--delete-kept-rows"]).succeeds().says(&["deleted 2 keys"]);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_table_without_a_key_cannot_be_resynced_and_can_be_dismissed() {
    let sql = "CREATE TABLE orders (id int); ALTER TABLE orders REPLICA IDENTITY FULL; INSERT INTO orders VALUES (1)";
    let rig = after_snapshot(sql, SECTION);
    assert_eq!(added_by(&rig, "ALTER TABLE orders ADD code int DEFAULT 7"), [""; 0]);
    rig.command("status", &["--listen", "off"]).says(&["its records have no key", "--dismiss"]);
    resync(&rig, &[]).exits(2).says(&["its records have no key"]);
    resync(&rig, &["--dismiss"]).succeeds();
    rig.catch_up();
    assert_eq!(stale_reasons(&rig), [""; 0]);
}

#[test]
fn a_locked_table_holds_up_neither_the_stream_nor_another_resync() {
    let sql =
        format!("{FIVE_ORDERS}; CREATE TABLE others (id int PRIMARY KEY); INSERT INTO others VALUES (1)");
    let rig = after_snapshot(&sql, &format!("{SECTION}\n[[table]]\ntable = 'others'\nbackfill = true"));
    rig.pg.execute("ALTER TABLE orders ADD code int DEFAULT 7; ALTER TABLE others ADD code int DEFAULT 7");
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "before-snapshot")]);
    bridge.wait_until_frozen();
    let mut migration = rig.pg.client();
    migration.batch_execute("BEGIN; LOCK orders").unwrap();
    bridge.signal(libc::SIGCONT);
    rig.pg.execute("INSERT INTO others VALUES (2)");
    bridge.wait_for_log("the resync of public.others has been read");
    assert!(!bridge.log().contains("the resync of public.orders has been read"));
    migration.batch_execute("COMMIT").unwrap();
    wait_for("both resyncs", || bridge.metric("outfall_table_stale", "public.orders").is_none());
    assert_folds_to_table(&rig, "orders");
    assert_folds_to_table(&rig, "others");
}

#[test]
fn a_snapshot_follows_a_renamed_table_and_ends_with_a_dropped_one() {
    let create = |name: &str| {
        format!(
            "CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} SELECT generate_series(1, 500);"
        )
    };
    let sql = ["t_a", "t_b", "t_plain"].map(create).concat();
    // After the first chunk, the snapshot of `t_a` is under way, and that of `t_b` has not begun.
    for (dropped, renamed) in [("t_a", "t_b"), ("t_b", "t_a")] {
        let rig = capturing(&sql, "[[table]]\ntables = 'public\\.t_.*'\nbackfill = true");
        let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-chunk")]);
        bridge.wait_until_frozen();
        // The frozen worker may already be reading the next chunk, and its lock would block the migration.
        rig.pg.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE relation = 't_a'::regclass");
        rig.pg.execute(&format!("DROP TABLE {dropped}; ALTER TABLE {renamed} RENAME TO t_new"));
        bridge.signal(libc::SIGCONT);
        bridge.wait_for_state("streaming");
        assert_folds_to_table(&rig, "t_new");
        assert_folds_to_table(&rig, "t_plain");
    }
}

#[test]
fn a_snapshot_whose_topic_is_missing_stops_and_names_it() {
    let mut rig = capturing(FIVE_ORDERS, SECTION);
    rig.file.create_topics = false;
    let topic = rig.topic("public.orders");
    rig.stops_with("topic", &[&topic]).never_says("--dead-letter");
    let bridge = rig.spawn();
    bridge.wait_for_state("failed");
    assert_eq!(bridge.get("/health/ready").unwrap().0, 503);
    drop(bridge);
    rig.kafka.create_topic(&topic, 1, &[]);
    rig.catch_up();
    assert_eq!(assert_folds_to_table(&rig, "orders").len(), 5);
}

#[test]
fn a_row_that_cannot_be_published_stops_a_snapshot_and_only_fails_a_resync() {
    let large = format!("{LARGE_TEXT}; UPDATE orders SET state = large() WHERE id = 3");
    capturing(&format!("{FIVE_ORDERS}; {large}"), SECTION)
        .stops_with("bad-event", &["orders", "max.message.bytes"]);

    let bad_metadata = "ALTER TABLE orders ALTER state TYPE text USING CASE id WHEN 3 THEN '[]' END";
    let section = format!("{SECTION}\nmetadata = 'state'");
    capturing(&format!("{FIVE_ORDERS}; {bad_metadata}"), &section).stops_with("bad-event", &["orders"]);

    let rig = after_snapshot(FIVE_ORDERS, &section);
    assert_eq!(added_by(&rig, &format!("{bad_metadata}; INSERT INTO orders VALUES (6)")), ["c6", "r1", "r2"]);
    assert_eq!(stale_reasons(&rig).len(), 1);

    let rig = after_snapshot(FIVE_ORDERS, SECTION);
    rig.pg.execute(&format!(
        "{LARGE_TEXT}; ALTER TABLE orders ALTER state TYPE text USING CASE id WHEN 3 THEN large() END"
    ));
    rig.pg.execute("INSERT INTO orders VALUES (6)");
    rig.catch_up().says(&["the resync of public.orders has failed", "max.message.bytes"]);
    assert_eq!(outline(&rig, "orders")[5], "c6");
    assert_eq!(stale_reasons(&rig).len(), 1);
}

#[test]
fn the_policy_serves_a_resync_and_without_its_read_permission_only_the_deletes_wait() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    rig.pg.execute(FIVE_ORDERS);
    rig.file.table.clear();
    rig.file.extra_sections = SECTION.into();
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    let acls = secure.apply_policy(&rig, &[]);
    let topics = rig.topic("");
    let read = acls.iter().find(|acl| acl.operation() == "Read" && acl.resource() == ("topic", &topics));
    let read = read.unwrap();
    rig.catch_up();

    secure.revoke(read);
    assert_eq!(
        added_by(&rig, "ALTER TABLE orders ALTER id TYPE int USING id + 4").join(" "),
        "r5 r6 r7 r8 r9"
    );
    assert_eq!(stale_reasons(&rig).len(), 1);
    secure.grant(read);
    assert_eq!(added_by(&rig, "").join(" "), "-1 -2 -3 -4 d1 d2 d3 d4");

    resync(&rig, &[]).exits(1).says(&["outfall.resyncs", "--operator"]);
    rig.pg.execute(&rig.command("policy", &["--format", "postgres", "--operator"]).succeeds().stdout);
    let _bridge = rig.start();
    resync(&rig, &[]).succeeds().says(&["Read 5 rows"]);
}

#[test]
fn kept_rows_survive_a_swap_and_a_truncate_that_a_rewrite_has_hidden() {
    let create = |name: &str| {
        format!(
            "CREATE TABLE {name} (id int PRIMARY KEY) PARTITION BY LIST (id);
            CREATE TABLE {name}_1 PARTITION OF {name} FOR VALUES IN (1); CREATE TABLE {name}_2 PARTITION OF {name} FOR VALUES IN (2)"
        )
    };
    let section = "[[table]]\ntable = 't'\nbackfill = true\nremoved_partitions = 'keep'";
    let rig = capturing(&format!("{}; INSERT INTO t VALUES (1), (2)", create("t")), section);
    rig.catch_up();
    rig.pg.execute("TRUNCATE t_1");
    rig.pg.execute("VACUUM FULL t");
    rig.catch_up();
    rig.pg
        .execute(&format!("{}; INSERT INTO n TABLE t; DROP TABLE t; ALTER TABLE n RENAME TO t", create("n")));
    rig.catch_up().says(&["keeps the rows of a removed partition"]);
    assert_eq!(outline(&rig, "t"), ["r1", "r2", "r2"]);
}

#[test]
fn a_shadow_table_that_shared_the_topic_leaves_none_of_the_old_keys_after_it_takes_over() {
    let sql = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2);
        CREATE TABLE t_new (id int PRIMARY KEY); INSERT INTO t_new VALUES (2)";
    let mut rig = capturing(sql, "");
    let topic = rig.topic("public.t");
    rig.file.extra_sections =
        format!("[[table]]\ntables = 'public[.]t.*'\nbackfill = true\ntopic = '{topic}'");
    rig.catch_up();
    rig.pg.execute("DROP TABLE t; ALTER TABLE t_new RENAME TO t");
    rig.catch_up();
    assert_folds_to_table(&rig, "t");
}
